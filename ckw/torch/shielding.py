"""Keeps `torch.compile` from tracing ckw's own Python, where a model calls a kernel or a fused function."""

from __future__ import annotations

from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy

from ckw.fusion.api import Fused
from ckw.runtime.api import KernelFunction, SourceKernel, launch


def shield() -> None:
    """What `torch.compiler.disable` does, but with no wrapper to slow the calls that are made elsewhere."""
    for function in Fused.__call__, KernelFunction.__call__, SourceKernel.__call__, launch:
        vars(function)["_torchdynamo_disable"] = True
        set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
