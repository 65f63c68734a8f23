"""Makes variables that a computation does not have, and says in what form kernels take each."""

from __future__ import annotations

import itertools

from ckw.fusion import graph
from ckw.fusion.graph import DType, GraphNode, Input, MicroOp, Shape, shapes
from ckw.fusion.graph.computation import Computation
from ckw.runtime.api import Constant
from ckw.runtime.device import driver
from ckw.runtime.values.forms import Form


class NewVariables:
    def __init__(self, work: Computation) -> None:
        self._slots = itertools.count(1 + max((x.arg.slot for x in (*work.inputs, *work.variables)), default=0))

    def __call__(self, dtype: DType, shape: Shape, strides: Shape | None = None) -> GraphNode:
        place = Input(next(self._slots), shapes.c_strides(shape) if strides is None else strides)
        return graph.make(MicroOp.INPUT, dtype, shape, arg=place)


def form_of(work: Computation, variable: GraphNode) -> Form:
    """Whatever it was in the call, by then it is in the device's memory. Those that can be swapped have one form."""
    own = work.forms[work.inputs.index(variable)] if variable in work.inputs else None
    if own is not None and own.kind is Constant:
        return own
    has_offset = work.on_device or (own is not None and own.dynamic_offset)
    return Form(driver.Array, variable.dtype, variable.shape, variable.arg.strides, dynamic_offset=has_offset)
