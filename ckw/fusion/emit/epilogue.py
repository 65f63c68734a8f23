"""Runs an operator's implementation, so that the elementwise work after it happens before its store."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckw.fusion.emit.frames import Body, LoopFrame
from ckw.fusion.emit.memory import Memory
from ckw.fusion.emit.sized import sized
from ckw.fusion.emit.stages import stage
from ckw.fusion.graph import DType, GraphNode, MicroOp
from ckw.fusion.lowering.nests import Nest, Place
from ckw.ir.dimension import fixed
from ckw.ir.sizes import current
from ckw.runtime.guards import observed
from ckw.writer import api as tiles
from ckw.writer.api import KernelWriter, Target, Tensor, TensorInfo


class Prefixed:
    """The writer, with a prefix on the names of stages and choices so that several operators can share it.

    A configuration whose scratch takes more than `workspace` bytes gives way to another.
    """

    def __init__(self, w: KernelWriter, prefix: str, workspace: float, status: Tensor | None = None) -> None:
        self._w, self._prefix, self._status = w, prefix, status
        self._room: Any = None if workspace == math.inf else int(workspace)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._w, name)

    def stage(self, name: str) -> Any:
        return stage(self._w, f"{self._prefix}_{name}", self._status)

    def scratch(self, dtype: Any, shape: Any, name: str = "scratch") -> Tensor:
        tensor = sized(self._w.scratch(dtype, shape, name), shape if isinstance(shape, tuple | list) else [shape])
        if self._room is not None:
            self._room -= tensor.size * tensor.dtype.itemsize
            self._w.require(bool(self._room >= 0), f"'{self._prefix}' needs more workspace than is allowed")
        return tensor

    def same_shape(self, *tensors: Any) -> tuple[Any, ...]:
        self._w.same_shape(*tensors)
        shape: tuple[Any, ...] = tensors[0].shape
        return shape

    def choice(self, name: str, *values: Any) -> Any:
        return self._w.choice(f"{self._prefix}_{name}", *fixed(values))


@dataclass(frozen=True)
class Output:
    """What an implementation gets as `out`. `views` has every array that a store touches, in the result's shape."""

    body: Body
    dtype: DType
    views: Mapping[GraphNode, Tensor]

    @property
    def _model(self) -> Tensor:
        return next(iter(self.views.values()))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._model.shape

    @property
    def ndim(self) -> int:
        return self._model.ndim

    @property
    def size(self) -> Any:
        return self._model.size

    def dim(self, *axes: int) -> Any:
        return self._model.dim(*axes)

    def merge(self, *axes: int) -> Output:
        return replace(self, views={node: view.merge(*axes) for node, view in self.views.items()})

    def store(self, tile: Any, at: Any, *, axes: Any = None, step: Any = 1, **options: Any) -> None:
        nest, frame = self.body.nest, LoopFrame(self.body, {})
        result = tiles.array(tile, self.dtype)
        for node in nest.nodes:
            if node.op is MicroOp.RESULT:
                frame.known[node] = result
            elif node.op is MicroOp.LOAD:
                frame.known[node] = self.views[node].load(at, result.shape, axes=axes, step=step)
        for store in nest.stores:
            value = frame.value(store.value)
            value = tiles.broadcast_to(value, result.shape) if result.shape else value
            self.views[store.target].store(value, at, axes=axes, step=step, **options)


def write_call(w: KernelWriter, memory: Memory, nest: Nest, prefixed: Callable[[str], Prefixed]) -> None:
    """`prefixed` gives the writer that the implementation sees."""
    call, body = nest.call, Body(w, memory, nest)
    assert call is not None

    def tensor(place: Place) -> Tensor:
        return sized(memory.tensor(place), place.shape, place.strides)

    inputs = [
        tensor(each) if isinstance(each, Place) else each and LoopFrame(body, {}).value(each) for each in call.inputs
    ]
    touched = [*(store.target for store in nest.stores), *nest.loads]
    out = Output(body, call.dtype, {each: tensor(Place.over(each.arg, each.indices[0], nest.rows)) for each in touched})
    prefix = "_".join(filter(None, (call.name, call.implementation.name)))
    observed(call.implementation.write)(prefixed(prefix), *inputs, out=out, **call.options)


def rehearse(nest: Nest, target: Target) -> None:
    """Writes a call into a kernel that is thrown away, to learn what it asks of the current symbols.

    Its buffers and numbers are numbered by their position among its inputs, and its result comes last.
    """
    w, assumptions = KernelWriter("rehearsal", target), current()
    assert nest.call is not None
    arguments: list[Any] = []
    for number, each in enumerate(nest.call.inputs):
        if isinstance(each, Place):
            arguments.append(w.tensor(f"x{number}", TensorInfo(each.buffer.dtype, None)))
        else:
            arguments.append(each and w.scalar(f"x{number}", each.dtype))
    arguments.append(w.tensor("out", TensorInfo(nest.call.dtype, None)))
    for number, symbol in enumerate(assumptions.examples):
        assumptions.nodes[symbol] = w.scalar(f"size{number}", int).row(0)
    write_call(w, Memory(w, arguments, arguments, []), nest, lambda prefix: Prefixed(w, prefix, math.inf))
