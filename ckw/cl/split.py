"""Splits vectors of any width into those that OpenCL has, and picks the form of each memory access.

Width 3 is never made: some drivers read four elements for it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ckw.cl.target import MAX_LANES, Target
from ckw.ir import build
from ckw.ir.evaluate import constant_lanes
from ckw.ir.node import FALSE, TRUE, Node, const, index, iota, postorder, twin
from ckw.ir.ops import Op
from ckw.ir.statements import (
    Access,
    Assign,
    Atomic,
    Block,
    Buffer,
    Forever,
    If,
    Load,
    Loop,
    Place,
    Prefetch,
    Print,
    Raw,
    Read,
    Statement,
    Store,
    Variable,
    walk,
    writes,
)  # fmt: skip

# Up to this stride, loading the gaps too and shuffling beats loading lane by lane.
_MAX_SHUFFLED_STRIDE = 4

_Lanes = list[tuple[Node, int]]


@functools.cache
def chunks(lanes: int) -> tuple[range, ...]:
    """Consecutive runs of 16, 8, 4, 2 and 1 lanes, widest first."""
    widths = [MAX_LANES] * (lanes // MAX_LANES) + [width for width in (8, 4, 2, 1) if lanes & width]
    return tuple(itertools.starmap(range, itertools.pairwise(itertools.accumulate(widths, initial=0))))


def lane_stride(offset: Node) -> int | None:
    """The constant difference between neighbouring lanes, if there is one."""
    varying = [(term, value) for term, value in offset.poly.items() if any(atom.lanes > 1 for atom in term)]
    if not varying:
        return 0
    return varying[0][1] if [term for term, _ in varying] == [(iota(offset.lanes),)] else None


def split_mask(mask: Node) -> tuple[Node, Node]:
    """The part that is the same for all lanes, and the rest."""
    if mask.lanes == 1:
        return mask, TRUE
    tests = build.conjuncts(mask)
    return build.all_of(x for x in tests if x.lanes == 1), build.all_of(x for x in tests if x.lanes > 1)


def split_vectors(body: Block, target: Target) -> Block:
    written = {place for statement in walk(body) for place in writes(statement)}
    return _Splitter(target, written).block(body)


class _Splitter:
    def __init__(self, target: Target, written: set[Place]) -> None:
        self._target, self._written = target, written
        self._parts: dict[Node, tuple[Node, ...]] = {}
        self._variables: dict[Variable, list[Variable]] = {}

    def parts(self, root: Node, lanes: int) -> tuple[Node, ...]:
        """One node for each chunk of `lanes`."""
        for node in postorder((root,), self._parts):
            self._parts[node] = parts = self._split(node)
            if node.hint is not None:
                for number, part in enumerate(parts):
                    if part.hint is None and part.flags and part.args:
                        part.hint = f"{node.hint}_{number}" if len(parts) > 1 else node.hint
        return self._parts[root] * (len(chunks(lanes)) if root.lanes == 1 else 1)

    def scalar(self, node: Node) -> Node:
        return self.parts(node, 1)[0]

    def _split(self, node: Node) -> tuple[Node, ...]:
        runs, parts = chunks(node.lanes), self._parts
        if len(runs) == 1 and all(parts[operand] == (operand,) for operand in node.args):
            return (node,)
        if node.op is Op.IOTA:
            return tuple(build.add(iota(len(run)), index(run.start)) for run in runs)
        if node.op is Op.SHUFFLE:
            return _regather([self._lane(node.args[operand], lane) for operand, lane in node.arg])
        return tuple(
            build.rebuild(node, tuple(parts[x][number if x.lanes > 1 else 0] for x in node.args))
            for number in range(len(runs))
        )

    def _lane(self, node: Node, lane: int) -> tuple[Node, int]:
        runs, number = chunks(node.lanes), lane // MAX_LANES
        while lane not in runs[number]:
            number += 1
        return self._parts[node][number], lane - runs[number].start

    def _split_variable(self, variable: Variable) -> list[Variable]:
        if variable not in self._variables:
            runs = chunks(variable.lanes)
            self._variables[variable] = [
                Variable(variable.type, len(run), f"{variable.hint or 'var'}_{number}") if len(runs) > 1 else variable
                for number, run in enumerate(runs)
            ]
        return self._variables[variable]

    def block(self, block: Block) -> Block:
        return tuple(new for statement in block for new in self._statement(statement))

    def _statement(self, statement: Statement) -> Iterator[Statement]:
        scalar = self.scalar
        match statement:
            case Load(symbol, access, fill):
                values = []
                for part, part_fill in zip(self._accesses(access), self.parts(fill, access.lanes), strict=True):
                    loads: list[Statement] = []
                    values.append(self._load(symbol, part, part_fill, loads))
                    yield from loads
                self._parts[symbol] = tuple(values)
            case Store(access, value, stream):
                for part, part_value in zip(self._accesses(access), self.parts(value, access.lanes), strict=True):
                    for piece, lanes in _pieces(part):
                        yield Store(piece, build.take(part_value, lanes), stream)
            case Atomic(symbol, kind, access, value):
                yield Atomic(symbol, kind, self._accesses(access)[0], scalar(value))
            case Read(symbol, variable):
                reads = [Read(twin(symbol, part.lanes), part) for part in self._split_variable(variable)]
                self._parts[symbol] = tuple(read.symbol for read in reads)
                yield from reads
            case Assign(variable, value, declares):
                for piece_of, part_value in zip(
                    self._split_variable(variable), self.parts(value, variable.lanes), strict=True
                ):
                    yield Assign(piece_of, part_value, declares)
            case If(condition, then, otherwise):
                yield If(scalar(condition), self.block(then), self.block(otherwise))
            case Loop(symbol, start, stop, step, body, unroll):
                yield Loop(symbol, scalar(start), scalar(stop), scalar(step), self.block(body), unroll)
            case Forever(body):
                yield Forever(self.block(body))
            case Prefetch() | Print() | Raw():
                yield statement.map(scalar)
            case _:
                yield statement

    def _accesses(self, access: Access) -> list[Access]:
        offsets, masks = self.parts(access.offset, access.lanes), self.parts(access.mask, access.lanes)
        return [
            replace(access, offset=offset, lanes=len(run), mask=mask)
            for offset, mask, run in zip(offsets, masks, chunks(access.lanes), strict=True)
        ]

    def _load(self, symbol: Node, access: Access, fill: Node, out: list[Statement]) -> Node:
        def load(piece: Access, piece_fill: Node) -> Node:
            out.append(Load(new := twin(symbol, piece.lanes), piece, piece_fill))
            return new

        stride = lane_stride(access.offset)
        if stride is not None and self._reads_gaps(access, stride):
            span, first = (access.lanes - 1) * stride + 1, build.take(access.offset, [0])
            starts = [min(start, span - access.lanes) for start in range(0, span, access.lanes)]
            vectors = [
                load(replace(access, offset=build.add(first, index(start)), contiguous=True), fill) for start in starts
            ]
            return build.gather(
                [(vectors[at // access.lanes], at - starts[at // access.lanes]) for at in range(0, span, stride)]
            )
        result = [(fill, lane) for lane in range(access.lanes)]
        for piece, lanes in _pieces(access):
            loaded = load(piece, const(fill.type, 0) if piece.mask is TRUE else build.take(fill, lanes))
            for position, lane in enumerate(lanes):
                result[lane] = (loaded, position)
        return build.gather(result)

    def _reads_gaps(self, access: Access, stride: int) -> bool:
        """The gaps lie between two elements of the tensor, and are safe to read if nobody writes them."""
        worthwhile = self._target.path == "cpu" and 1 < stride <= _MAX_SHUFFLED_STRIDE and access.lanes >= 2 * stride
        return worthwhile and access.mask is TRUE and _is_read_only(access.buffer, self._written)


def _is_read_only(buffer: Buffer, written: set[Place]) -> bool:
    return buffer.space == "global" and buffer not in written


def _regather(lanes: _Lanes) -> tuple[Node, ...]:
    return tuple(build.gather(lanes[run.start : run.stop]) for run in chunks(len(lanes)))


def _pieces(access: Access) -> Iterator[tuple[Access, Sequence[int]]]:
    """The accesses that do the work of one of a legal width, each with the lanes it covers."""
    everything: Sequence[int] = range(access.lanes)
    if access.mask is FALSE:
        return
    if access.lanes == 1 or access.buffer.space == "image":
        yield access, everything
        return
    stride = lane_stride(access.offset)
    shared, each = split_mask(access.mask)
    if each.flags:
        first = build.take(access.offset, [0]) if stride == 1 else access.offset
        yield replace(access, offset=first, contiguous=stride == 1), everything
        return
    enabled = constant_lanes(each, access.lanes)
    for wanted, group in itertools.groupby(everything, enabled.__getitem__):
        lanes = list(group)[:: -1 if stride == -1 else 1]
        runs = chunks(len(lanes)) if stride in (1, -1) else [range(at, at + 1) for at in range(len(lanes))]
        for run in runs if wanted else ():
            first = build.take(access.offset, [lanes[run.start]])
            yield (
                replace(access, offset=first, lanes=len(run), mask=shared, contiguous=True),
                lanes[run.start : run.stop],
            )
