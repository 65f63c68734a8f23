"""Which of a guessed float's two widths counts where it meets no float dtype, as in a comparison.

A kernel with a float64 argument takes float64 there. Any other must be free of doubles, so it takes float32.
"""

from __future__ import annotations

from contextvars import ContextVar

import numpy as np

from ckw.errors import Location, TraceError
from ckw.ir import build
from ckw.ir.node import Node, postorder
from ckw.ir.ops import Function, Op
from ckw.ir.program import Program
from ckw.ir.statements import operands, walk
from ckw.ir.types import F64

# Whether the kernel that is being written has a float64 argument.
in_float64: ContextVar[bool] = ContextVar("in_float64", default=False)


class Losses:
    """Marks float64 values that have been through float32. They are harmless unless the finished kernel uses one."""

    def __init__(self) -> None:
        self._marks: dict[str, Location] = {}

    def widen(self, row: Node) -> Node:
        if row.type.kind == "c":
            return build.pair(*map(self.widen, build.parts(row)))
        name = f"rounded_{len(self._marks)}"
        self._marks[name] = Location.here()
        return build.make(Op.CALL, F64, (build.cast(row, F64),), Function(name, np.float64))

    def check(self, optimised: Program) -> None:
        if not self._marks:
            return
        used = postorder(node for stage in optimised.stages for each in walk(stage.body) for node in operands(each))
        for node in used:
            if node.op is Op.CALL and node.arg.name in self._marks:
                raise TraceError(
                    "this group operation rounds to float32, but its result is needed as float64; "
                    "give its operand a dtype, with .astype(np.float64) or .astype(np.float32)",
                    self._marks[node.arg.name],
                )
