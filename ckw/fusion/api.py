"""Fusion's part of the `ckw` namespace."""

from ckw.fusion.calls import Operand
from ckw.fusion.elementwise import apply
from ckw.fusion.fused import Fused, fuse
from ckw.fusion.gradients import grad, value_and_grad, vjp
from ckw.fusion.indexing import reindex
from ckw.fusion.operators import Operator, operator

__all__ = ["Fused", "Operand", "Operator", "apply", "fuse", "grad", "operator", "reindex", "value_and_grad", "vjp"]
