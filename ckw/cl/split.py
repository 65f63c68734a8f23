"""Splits vectors of any width into those that OpenCL has, and picks the form of each memory access.

Width 3 is never made: some drivers read four elements for it. Where the target has them, bytes and shorts stay in
vectors of 32 or 64 lanes, from a load or a variable up to the first operation that needs OpenCL's own types.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ckw.cl.target import MAX_LANES, Target
from ckw.ir import build, poly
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
from ckw.ir.types import BOOL

# Up to this stride, loading the gaps too and shuffling beats loading lane by lane.
_MAX_SHUFFLED_STRIDE = 4

_MOST_SHUFFLED = 4  # The whole registers that one may draw on, as for the colours of a pixel.
_Lanes = list[tuple[Node, int]]


@functools.cache
def chunks(lanes: int, most: int = MAX_LANES) -> tuple[range, ...]:
    """Consecutive runs of `most` lanes, and then of smaller powers of two, widest first."""
    widths = [most] * (lanes // most) + [width for width in (32, 16, 8, 4, 2, 1) if lanes % most & width]
    return tuple(itertools.starmap(range, itertools.pairwise(itertools.accumulate(widths, initial=0))))


def _by_lane(offset: Node) -> list[tuple[poly.Monomial, int]]:
    """The terms that differ between lanes."""
    return [(term, value) for term, value in offset.poly.items() if any(atom.lanes > 1 for atom in term)]


def lane_stride(offset: Node) -> int | None:
    """The constant difference between neighbouring lanes, if there is one."""
    if not (varying := _by_lane(offset)):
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
        self._most: dict[Node, int] = {}  # For a node whose parts may have more than 16 lanes, how many.
        self._narrower: dict[tuple[Node, int], tuple[Node, ...]] = {}  # A wide load, loaded in smaller parts.
        self._variables: dict[Variable, list[Variable]] = {}

    def parts(self, root: Node, lanes: int, most: int = MAX_LANES) -> tuple[Node, ...]:
        """One node for each chunk of `lanes`."""
        self._visit(root)
        return self._in_chunks(root, most) * (len(chunks(lanes, most)) if root.lanes == 1 else 1)

    def _visit(self, root: Node) -> None:
        for node in postorder((root,), self._parts):
            self._parts[node] = parts = self._split(node)
            if node.hint is not None:
                for number, part in enumerate(parts):
                    if part.hint is None and part.flags and part.args:
                        part.hint = f"{node.hint}_{number}" if len(parts) > 1 else node.hint

    def _in_chunks(self, node: Node, most: int) -> tuple[Node, ...]:
        if chunks(node.lanes, most) == chunks(node.lanes, self._most.get(node, MAX_LANES)):
            return self._parts[node]
        return self._narrower.get((node, most)) or _regather([self._lane(node, at) for at in range(node.lanes)], most)

    def scalar(self, node: Node) -> Node:
        return self.parts(node, 1)[0]

    def _split(self, node: Node) -> tuple[Node, ...]:
        if (most := self._widest(node)) > MAX_LANES:
            self._most[node] = most
        runs = chunks(node.lanes, most)
        if node.op is Op.REGROUP:
            return tuple(self._regroup(node, run) for run in runs)
        if len(runs) == 1 and all(self._parts[x] == (x,) and x.lanes <= MAX_LANES for x in node.args):
            return (node,)
        if node.op is Op.IOTA:
            return tuple(build.add(iota(len(run)), index(run.start)) for run in runs)
        if node.op is Op.SHUFFLE:
            return _regather([self._lane(node.args[operand], lane, most) for operand, lane in node.arg], most)
        operands = [self._in_chunks(x, most) * (len(runs) if x.lanes == 1 else 1) for x in node.args]
        return tuple(build.rebuild(node, args) for args in zip(*operands, strict=True))

    def _widest(self, node: Node) -> int:
        """The most lanes that a part of it may have."""
        if node.lanes < 2 * MAX_LANES or not _needs_only_operators(node):
            return MAX_LANES
        own = self._target.most_lanes(node.type)
        if node.op is Op.REGROUP or not node.flags:
            return own
        most = min([own, *(self._most.get(x, MAX_LANES) for x in node.args if x.lanes > 1)])
        if node.op is Op.SHUFFLE and most > MAX_LANES:  # A machine shuffles two vectors of one size at a time.
            for run in chunks(node.lanes, most):
                sources = {self._lane(node.args[at], lane, most)[0] for at, lane in node.arg[run.start : run.stop]}
                if len(sources) > _MOST_SHUFFLED or {source.lanes for source in sources} != {most}:
                    return MAX_LANES
        return most

    def _lane(self, node: Node, lane: int, wanted: int = 0) -> tuple[Node, int]:
        """The part that has a lane, and its place there. A load may have parts of the `wanted` width too."""
        parts = self._narrower.get((node, wanted))
        most = wanted if parts else self._most.get(node, MAX_LANES)
        runs, number = chunks(node.lanes, most), lane // most
        while lane not in runs[number]:
            number += 1
        return (parts or self._parts[node])[number], lane - runs[number].start

    def _regroup(self, node: Node, run: range) -> Node:
        """Each piece must be a legal vector both before and after."""
        (source,) = node.args
        first, end = (at * node.type.size // source.type.size for at in (run.start, run.stop))
        picks = []
        for part in chunks(end - first, self._target.most_lanes(source.type)):
            lanes = [self._lane(source, first + at if source.lanes > 1 else 0, len(part)) for at in part]
            piece = build.regroup(build.gather(lanes), len(part), node.type)
            picks += [(piece, lane) for lane in range(len(part) * source.type.size // node.type.size)]
        return build.gather(picks)

    def _widest_variable(self, variable: Variable) -> int:
        return MAX_LANES if variable.type is BOOL else self._target.most_lanes(variable.type)

    def _widest_access(self, access: Access) -> int:
        is_plain = access.lanes >= 2 * MAX_LANES and access.mask.lanes == 1 and lane_stride(access.offset) == 1
        return self._target.most_lanes(access.buffer.type) if is_plain else MAX_LANES

    def _split_variable(self, variable: Variable) -> list[Variable]:
        if variable not in self._variables:
            runs = chunks(variable.lanes, self._widest_variable(variable))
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
                yield from self._loads(symbol, access, fill)
            case Store(access, value, stream):
                self._visit(value)
                most = self._widest_access(access)
                most = most if value.lanes == 1 else min(most, self._most.get(value, MAX_LANES))
                values = self.parts(value, access.lanes, most)
                for part, part_value in zip(self._accesses(access, most), values, strict=True):
                    for piece, lanes in _pieces(part):
                        yield Store(piece, build.take(part_value, lanes), stream)
            case Atomic(symbol, kind, access, value):
                yield Atomic(symbol, kind, self._accesses(access)[0], scalar(value))
            case Read(symbol, variable):
                reads = [Read(twin(symbol, part.lanes), part) for part in self._split_variable(variable)]
                self._parts[symbol] = tuple(read.symbol for read in reads)
                self._most[symbol] = self._widest_variable(variable)
                yield from reads
            case Assign(variable, value, declares):
                values = self.parts(value, variable.lanes, self._widest_variable(variable))
                for piece_of, part_value in zip(self._split_variable(variable), values, strict=True):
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

    def _loads(self, symbol: Node, access: Access, fill: Node) -> list[Statement]:
        """In each width that its users may want. Those that none does are dead code."""
        out: list[Statement] = []
        widest = self._widest_access(access)
        for most in (each for each in (MAX_LANES, 2 * MAX_LANES, 4 * MAX_LANES) if each <= widest):
            pairs = zip(self._accesses(access, most), self.parts(fill, access.lanes, most), strict=True)
            self._narrower[symbol, most] = tuple([self._load(symbol, *pair, out) for pair in pairs])
        self._parts[symbol], self._most[symbol] = self._narrower[symbol, widest], widest
        if access.lanes >= 2 * MAX_LANES and (most := self._target.most_lanes(symbol.type)) > widest:
            self._parts[symbol], self._most[symbol] = self._in_chunks(symbol, most), most
        return out

    def _accesses(self, access: Access, most: int = MAX_LANES) -> list[Access]:
        if most > MAX_LANES:  # A vector of so many offsets has no type.
            first, mask = self.scalar(build.take(access.offset, [0])), self.scalar(access.mask)
            return [
                replace(access, offset=build.add(first, index(run.start)), lanes=len(run), mask=mask, contiguous=True)
                for run in chunks(access.lanes, most)
            ]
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
        if self._target.x86 and access.lanes >= 8 and access.mask.lanes == 1 and (clamp := _clamp(access.offset)):
            first, last = (
                load(replace(access, offset=build.take(access.offset, [lane]), lanes=1), const(fill.type, 0))
                for lane in (0, access.lanes - 1)
            )
            inside = build.all_of([access.mask, build.invert(clamp.below), build.invert(clamp.above)])
            ends = build.select(access.mask, build.select(clamp.below, first, last), fill)
            return self._load(symbol, replace(access, offset=clamp.ramp, mask=inside), ends, out)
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


class _Clamp(NamedTuple):
    """Offsets that follow a `ramp` of neighbours, but stand still in the lanes `below` and `above` a stretch of it."""

    ramp: Node
    below: Node
    above: Node


def _clamp(offset: Node) -> _Clamp | None:
    """Such a load is a masked one and its two end lanes, which costs far less than each lane does."""
    varying = _by_lane(offset)
    if len(varying) != 1 or len(varying[0][0]) != 1 or varying[0][1] != 1 or lane_stride(offset) == 1:
        return None
    inner, bounds = varying[0][0][0], {}
    if not inner.flags:  # Folding has left only its values.
        values = constant_lanes(inner, inner.lanes)
        start = values[0] - values.count(values[0]) + 1
        if values != [min(max(start + lane, values[0]), values[-1]) for lane in range(inner.lanes)]:
            return None
        inner, bounds = (
            build.add(iota(inner.lanes), index(start)),
            {Op.MAX: index(values[0]), Op.MIN: index(values[-1])},
        )
    for op in (Op.MIN, Op.MAX):
        if inner.op is op and inner.args[1].lanes == 1:
            inner, bounds[op] = inner.args
    if not bounds or lane_stride(inner) != 1:
        return None
    base = build.from_poly(poly.combine(offset.poly, dict(varying), -1))
    below = build.less(inner, bounds[Op.MAX]) if Op.MAX in bounds else FALSE
    above = build.less(bounds[Op.MIN], inner) if Op.MIN in bounds else FALSE
    return _Clamp(build.add(base, inner), below, above)


def _is_read_only(buffer: Buffer, written: set[Place]) -> bool:
    return buffer.space == "global" and buffer not in written


def _regather(lanes: _Lanes, most: int) -> tuple[Node, ...]:
    return tuple(build.gather(lanes[run.start : run.stop]) for run in chunks(len(lanes), most))


def _needs_only_operators(node: Node) -> bool:
    """Whether it is spelled with no function, and so on vectors of any width."""
    if node.op in (Op.FLOORDIV, Op.MOD):
        dividend, divisor = node.args
        return divisor.lo > 0 and (dividend.lo >= 0 or (divisor.op is Op.CONST and divisor.arg.bit_count() == 1))
    return node.op is not Op.CALL and not (node.op is Op.SHUFFLE and node.type is BOOL)


def _pieces(access: Access) -> Iterator[tuple[Access, Sequence[int]]]:
    """The accesses that do the work of one of a legal width, each with the lanes it covers."""
    everything: Sequence[int] = range(access.lanes)
    if access.mask is FALSE:
        return
    if access.lanes == 1 or access.contiguous or access.buffer.space == "image":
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
