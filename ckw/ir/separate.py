"""Makes a program real: complex variables, memory and the statements on them become those of the two parts.

An argument is interleaved, as NumPy's arrays are. The kernel's own arrays become two each, which need no shuffles.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ckw.errors import TraceError
from ckw.ir import build
from ckw.ir.arguments import TensorArgument
from ckw.ir.node import Node, index, iota, postorder, symbol
from ckw.ir.pairs import SUFFIXES, interleaved, paired
from ckw.ir.program import Program, Stage
from ckw.ir.statements import (
    Access,
    Assign,
    Atomic,
    Block,
    Buffer,
    Load,
    Place,
    Prefetch,
    Read,
    Statement,
    Store,
    Variable,
    blocks,
    mapped,
    reads,
    walk,
    with_blocks,
    writes,
)  # fmt: skip

_TWO = index(2)


def _places(statement: Statement) -> tuple[Place, ...]:
    return (statement.buffer,) if isinstance(statement, Prefetch) else reads(statement) + writes(statement)


def _is_complex(statement: Statement) -> bool:
    return any(place.type.kind == "c" for place in _places(statement))


class Separator:
    """For one program: each stage's body goes through `body`, and then the whole through `program`."""

    def __init__(self, program: Program) -> None:
        # A placeholder may stand for an argument in one stage and for scratch in another.
        self._bound = {each for stage in program.stages for pair in stage.bindings.buffers.items() for each in pair}
        self._nodes: dict[Node, Node] = {}
        self._interleaved: dict[Buffer, Buffer] = {}
        self._planes: dict[Place, list[Any]] = {}

    def body(self, body: Block) -> Block:
        return self._block(body) if any(map(_is_complex, walk(body))) else body

    def program(self, program: Program) -> Program:
        real = self._as_reals

        def stage(old: Stage) -> Stage:
            buffers = {real(placeholder): real(buffer) for placeholder, buffer in old.bindings.buffers.items()}
            return replace(old, bindings=replace(old.bindings, buffers=buffers)) if buffers else old

        arguments = (
            replace(x, buffer=real(x.buffer)) if isinstance(x, TensorArgument) else x for x in program.arguments
        )
        in_place = frozenset((real(source), real(target)) for source, target in program.in_place)
        return replace(program, arguments=tuple(arguments), stages=tuple(map(stage, program.stages)), in_place=in_place)

    def _is_interleaved(self, buffer: Buffer) -> bool:
        return buffer.argument is not None or buffer in self._bound

    def _as_reals(self, buffer: Buffer) -> Buffer:
        if buffer.type.kind == "c" and buffer not in self._interleaved:
            size = buffer.size and build.mul(buffer.size, _TWO)
            self._interleaved[buffer] = replace(buffer, type=buffer.type.part, size=size, parts=2)
        return self._interleaved.get(buffer, buffer)

    def _two(self, place: Place) -> list[Any]:
        if place not in self._planes:
            label = "hint" if isinstance(place, Variable) else "name"
            names: list[Any] = [{label: f"{getattr(place, label) or 'var'}_{each}"} for each in SUFFIXES]
            self._planes[place] = [replace(place, type=place.type.part, **each) for each in names]
        return self._planes[place]

    def _block(self, block: Block) -> Block:
        out: list[Statement] = []
        for old in block:
            new = mapped(with_blocks(old, [(), ()]), self._expression)
            out += self._separated(new) if _is_complex(new) else [with_blocks(new, [*map(self._block, blocks(old))])]
        return tuple(out)

    def _expression(self, root: Node) -> Node:
        """In terms of the symbols that have been separated so far."""
        new = self._nodes
        for node in postorder([root], new):
            args = tuple(new[each] for each in node.args)
            made = new[node] = node if args == node.args else build.rebuild(node, args)
            if made.hint is None and made.flags and made.args:
                made.hint = node.hint
        return new[root]

    def _define(self, old: Node) -> list[Node]:
        """Two new symbols, which from now on stand for a complex one."""
        both = [symbol(old.type.part, f"{old.arg}_{each}", old.lanes, flags=old.flags) for each in SUFFIXES]
        self._stand_for(old, build.pair(*both))
        return both

    def _stand_for(self, old: Node, value: Node) -> None:
        self._nodes[old] = value
        for part, suffix in zip(build.parts(value), SUFFIXES, strict=True):
            part.hint = part.hint or (old.hint and f"{old.hint}_{suffix}")

    def _separated(self, statement: Statement) -> Iterator[Statement]:
        match statement:
            case Read(value, variable):
                yield from map(Read, self._define(value), self._two(variable))
            case Assign(variable, value, declares):
                pairs = zip(self._two(variable), build.parts(value), strict=True)
                yield from (Assign(*each, declares) for each in pairs)
            case Prefetch(buffer, offset) if self._is_interleaved(buffer):
                yield Prefetch(self._as_reals(buffer), build.mul(offset, _TWO))
            case Prefetch(buffer, offset):
                yield from (Prefetch(each, offset) for each in self._two(buffer))
            case Load(value, access, fill) if runs := self._runs(access):
                loaded = []
                for run, lanes in runs:
                    loaded.append(symbol(value.type.part, value.arg, run.lanes, flags=value.flags))
                    yield Load(loaded[-1], run, interleaved(build.take(fill, lanes), len(lanes)))
                whole = build.gather([(each, lane) for each in loaded for lane in range(each.lanes)])
                self._stand_for(value, paired(whole, access.lanes))
            case Load(value, access, fill):
                yield from map(Load, self._define(value), self._by_parts(access), build.parts(fill))
            case Store(access, value) if runs := self._runs(access):
                for run, lanes in runs:
                    yield replace(statement, access=run, value=interleaved(build.take(value, lanes), len(lanes)))
            case Store(access, value):
                for each, part in zip(self._by_parts(access), build.parts(value), strict=True):
                    yield replace(statement, access=each, value=part)
            case Atomic(old, "add", access, value):
                for new, each, part in zip(self._define(old), self._by_parts(access), build.parts(value), strict=True):
                    yield replace(statement, symbol=new, access=each, value=part)
            case _:
                location = getattr(getattr(statement, "access", statement), "location", None)
                raise TraceError("this does not take complex numbers; keep their .real and .imag apart", location)

    def _runs(self, access: Access) -> list[tuple[Access, range]]:
        """Accesses to neighbouring parts that do the work of this one, with its lanes that each covers. May be none."""
        count, first = access.lanes, build.take(access.offset, [0])
        if not self._is_interleaved(access.buffer):
            return []
        if build.add(first, iota(count)).poly == access.offset.poly:
            runs = [range(count)]
        else:
            runs = [range(lane, lane + 1) for lane in range(count)] if access.mask.lanes == 1 else []
        return [(self._run(access, lanes), lanes) for lanes in runs]

    def _run(self, access: Access, lanes: range) -> Access:
        offset = build.add(build.mul(build.take(access.offset, [lanes.start]), _TWO), iota(2 * len(lanes)))
        mask = build.take(access.mask, [lane for lane in lanes for _ in SUFFIXES])
        return replace(access, buffer=self._as_reals(access.buffer), offset=offset, lanes=2 * len(lanes), mask=mask)

    def _by_parts(self, access: Access) -> list[Access]:
        """One access to the real parts and one to the imaginary."""
        if not self._is_interleaved(access.buffer):
            return [replace(access, buffer=each) for each in self._two(access.buffer)]
        buffer, offset = self._as_reals(access.buffer), build.mul(access.offset, _TWO)
        return [replace(access, buffer=buffer, offset=build.add(offset, index(each))) for each in (0, 1)]
