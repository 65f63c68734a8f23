"""Stages that are written once and launched several times, on other tensors and numbers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal

from ckw.errors import TraceError
from ckw.ir.arguments import Component, element_type
from ckw.ir.node import Node, leaf
from ckw.ir.ops import Op
from ckw.ir.program import Bindings, Requirement
from ckw.ir.statements import Buffer
from ckw.ir.validate import validate
from ckw.writer.layout import Layout
from ckw.writer.operands import as_tile
from ckw.writer.recorder import Recorder, StageDraft
from ckw.writer.tensor import Tensor
from ckw.writer.tile import Tile


def _strides(tensor: Tensor) -> tuple[Node, ...]:
    return tuple(as_tile(tensor.stride(axis)).row(0) for axis in range(tensor.ndim))


class Routine:
    """It is told the arguments of all its calls first, so that what they have in common still folds.

    Ask for placeholders, write stages over them inside `body`, and then make each `call` where it belongs. Within a
    stage, a placeholder that is written must not be given the same memory as another.
    """

    def __init__(self, recorder: Recorder, parameters: set[Node]) -> None:
        self._recorder, self._parameters = recorder, parameters
        self._buffers: dict[Buffer, list[Buffer]] = {}
        self._numbers: dict[Node, Sequence[Node]] = {}
        self._stages: list[StageDraft] = []
        self._scratch: list[Buffer] = []
        self._required: list[Requirement] = []

    def tensor(self, name: str, tensors: Sequence[Tensor]) -> Tensor:
        """Stands for one tensor of each call. They are in global memory, and have one dtype and rank."""
        first, position = tensors[0], len(self._buffers)
        if any((each.dtype, each.ndim, each.buffer.space) != (first.dtype, first.ndim, "global") for each in tensors):
            raise TraceError(f"'{name}' cannot stand for these tensors; give global ones of one dtype and rank")
        buffer = Buffer(name, first.buffer.type, "global", position)
        self._buffers[buffer] = [each.buffer for each in tensors]

        def by_axis(kind: Literal["dim", "stride"], values: Iterable[Sequence[Node]]) -> tuple[Node, ...]:
            axes = enumerate(zip(*values, strict=True))
            return tuple(self._placeholder(Component(f"{name}_{kind}{at}", position, kind, at), x) for at, x in axes)

        sizes, strides = by_axis("dim", (x.layout.sizes for x in tensors)), by_axis("stride", map(_strides, tensors))
        start = self._placeholder(Component(f"{name}_offset", position, "offset"), [x.layout.offset for x in tensors])
        return Tensor(self._recorder, buffer, element_type(first.dtype), Layout(sizes, strides, start))

    def number(self, numbers: Sequence[Tile]) -> Tile:
        """Stands for one number of each call. They have one type, and the host knows them."""
        first = numbers[0].row(0)
        component = Component(str(first.arg) if first.op is Op.PARAM else "number", len(self._buffers), "value")
        return Tile([self._placeholder(component, [each.row(0) for each in numbers])], (), numbers[0].weak)

    def _placeholder(self, component: Component, values: Sequence[Node]) -> Node:
        if all(each is values[0] or (each.poly and each.poly == values[0].poly) for each in values):
            return values[0]
        flags = functools.reduce(operator.or_, (each.flags for each in values))
        within = min(each.lo for each in values), max(each.hi for each in values)
        node = leaf(Op.PARAM, values[0].type, component, flags, within=within)
        self._numbers[node] = values
        return node

    @contextmanager
    def body(self) -> Iterator[None]:
        """Takes the stages, scratch and requirements that are written inside it."""
        recorder = self._recorder
        stages, scratch, required = len(recorder.stages), len(recorder.scratch), len(recorder.requirements)
        yield
        self._stages, recorder.stages[stages:] = recorder.stages[stages:], []
        self._scratch, recorder.scratch[scratch:] = recorder.scratch[scratch:], []
        self._required, recorder.requirements[required:] = recorder.requirements[required:], []
        for draft in self._stages:
            validate(draft.finished(draft.name), self._parameters | self._numbers.keys())

    def call(self, number: int, rename: Callable[[str], str]) -> None:
        """Adds the stages of one call. It gets scratch of its own, so what follows from constants can be kept."""
        numbers = {node: values[number] for node, values in self._numbers.items()}
        buffers = {buffer: real[number] for buffer, real in self._buffers.items()}
        bindings = Bindings(None, tuple(self._required), buffers, numbers)
        buffers |= {each: replace(each, size=each.size and bindings.value(each.size)) for each in self._scratch}
        self._recorder.requirements += [replace(x, condition=bindings.value(x.condition)) for x in self._required]
        self._recorder.stages += [
            replace(draft, name=rename(draft.name), bindings=replace(bindings, body=draft.bindings.body))
            for draft in self._stages
        ]
