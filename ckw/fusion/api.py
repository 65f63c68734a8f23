"""Fusion's part of the `ckw` namespace."""

from ckw.fusion.jit.fused import Fused, fuse
from ckw.fusion.jit.gradients import grad, value_and_grad, vjp
from ckw.fusion.jit.operators import Operator, operator
from ckw.fusion.lowering.candidates import Operand
from ckw.fusion.numpy.applied import apply
from ckw.fusion.numpy.hosted.calls import on_host
from ckw.fusion.numpy.reindexing import reindex
from ckw.ir.sizes import example

__all__ = [
    "Fused",
    "Operand",
    "Operator",
    "apply",
    "example",
    "fuse",
    "grad",
    "on_host",
    "operator",
    "reindex",
    "value_and_grad",
    "vjp",
]
