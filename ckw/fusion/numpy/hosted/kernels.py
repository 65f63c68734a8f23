"""A user's kernel inside a fused function."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckw.errors import ArgumentError
from ckw.fusion.graph import shapes
from ckw.fusion.mistakes import BadValueError, unsupported, users_line
from ckw.fusion.numpy.hosted import templates
from ckw.fusion.numpy.hosted.calls import packed, write_back
from ckw.fusion.numpy.hosted.templates import Hole, Template
from ckw.fusion.tracing.array import Traced
from ckw.fusion.tracing.handlers import Table
from ckw.fusion.tracing.numbers import Number
from ckw.fusion.tracing.trace import current, outside_the_trace
from ckw.ir.arguments import TensorArgument
from ckw.runtime.api import KernelFunction
from ckw.writer.api import TensorInfo


@dataclass(frozen=True)
class KernelCall:
    """Each result is what becomes of one of the operands `written`. The operands `numbers` are passed as such."""

    name: str
    call: Template
    written: tuple[int, ...]
    numbers: frozenset[int]
    place = "on the device"

    def __call__(self, *operands: Any) -> Sequence[Any]:
        arrays = [np.copy(each) if at in self.written else each for at, each in enumerate(operands)]
        self.in_place(arrays)
        return [arrays[at] for at in self.written]

    def in_place(self, arrays: Sequence[Any]) -> None:
        """The arrays may be on the device."""
        kernel, args, keywords = templates.fill(self.call, templates.from_arrays(arrays))
        outside_the_trace(kernel, *args, **keywords)


def _call(kernel: KernelFunction, *args: Any, **keywords: Any) -> None:
    name = kernel.__name__
    names, given, options = kernel.definition.bind(args, keywords)
    constants = {key: _constant(name, key, each) for key, each in options.items()}
    call, packing = packed(name, kernel, given, constants)
    if packing.new:
        current().seen.cannot_prove(f"gives '{name}' a new {packing.new.__name__}")

    def described(hole: Hole) -> Any:
        node = packing.nodes[hole.position]
        return hole.kind or TensorInfo(node.dtype, [max(each, 0) for each in shapes.examples(node.shape)])

    _, declared, _ = templates.fill(call, described)
    written_names = outside_the_trace(_written, kernel, declared, constants)
    holes = call.parts[2].parts[1:]  # type: ignore[union-attr]
    written = [
        hole.position for key, hole in zip(names, holes, strict=True) if key in written_names and isinstance(hole, Hole)
    ]
    if len({*written}) < len(written):
        raise ArgumentError(f"'{name}' writes one array as two of its arguments; pass separate arrays")
    if any(type(each := packing.values[at]) is Traced and not each.writeable for at in written):
        raise BadValueError(f"'{name}' writes an array that is read-only; pass a writable one", users_line())
    function = KernelCall(
        name, call, tuple(written), frozenset(range(len(packing.nodes))).difference(templates.arrays_in(call))
    )
    results = [(packing.nodes[at].dtype, packing.nodes[at].shape) for at in written]
    for at, node in zip(
        written, current().flow.external(function, packing.nodes, results, (), not written), strict=True
    ):
        write_back(packing.values[at], node)


def _constant(kernel: str, name: str, value: Any) -> Any:
    if type(value) is Traced and (value := value.known_values()) is None:
        unsupported(f"a traced value for the constant '{name}' of '{kernel}'", "make that a positional parameter")
    if type(value) in (tuple, list):
        return type(value)(_constant(kernel, name, each) for each in current().seen.iterate(value))
    return value.fix() if type(value) is Number else value


def _written(kernel: KernelFunction, declared: Sequence[Any], constants: dict[str, Any]) -> set[str]:
    """The names of the arguments that it may write."""
    emitted = kernel.emit(*declared, **constants)
    buffers = {buffer for entry in emitted.entries for buffer in entry.writes}
    return {x.name for x in emitted.program.arguments if isinstance(x, TensorArgument) and x.buffer in buffers}


TABLE: Table = {KernelFunction: _call}
