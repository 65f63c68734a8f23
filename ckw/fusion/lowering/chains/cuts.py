"""Follows one loop through the nests of a chain, and proves how much of each array a step of it needs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from ckw.fusion.graph.indices import Index, LoopVar, as_index
from ckw.fusion.lowering.chains.margins import margin, piece
from ckw.fusion.lowering.chains.producers import Charted
from ckw.fusion.lowering.nests import Allocation, Nest, typical
from ckw.fusion.lowering.partition import Coordinates
from ckw.ir.sizes import Size, example, prefer
from ckw.writer.api import cdiv

_MOST_RATE = 16


@dataclass(frozen=True)
class Window:
    """An array of which only a part exists at a time. One `writer` stores it, `at` these coordinates."""

    place: Charted
    writer: Nest
    at: Coordinates


Windows = Mapping[Allocation, Window]


@dataclass(frozen=True)
class Span:
    """Step s needs the positions from `rate * s + lo` to `rate * s + hi`."""

    rate: int
    lo: int
    hi: int

    def length(self, steps: int) -> int:
        return self.rate * (steps - 1) + self.hi - self.lo + 1


@dataclass(frozen=True, eq=False)
class Cut:
    """A direction in which a chain can be done in steps. Positions are modulo the `period`, if it has one.

    Each nest has a variable that runs that way, and each window an axis. If the steps are taken in order, each need
    only add `rate` positions to a ring that has the `depths`.
    """

    steps: Size
    period: Size | None
    variables: dict[Nest, LoopVar]
    needed: dict[Nest, Span]
    axes: dict[Allocation, int]
    held: dict[Allocation, Span]
    depths: dict[Allocation, int]

    @property
    def halo(self) -> int:
        """The most steps by which the needs of neighbouring steps overlap."""
        return max(cdiv(each.length(1), each.rate) - 1 for each in self.needed.values())


class _NoCutError(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _NoCutError


def _taps(nest: Nest, windows: Windows) -> Iterator[tuple[Allocation, Coordinates]]:
    return ((each.arg, each.indices[1:]) for each in nest.loads if each.arg in windows)


def _longest(nest: Nest, at: Index) -> LoopVar | None:
    return max((var for var in nest.rows if var in at.vars), key=lambda var: typical(var.size), default=None)


def _followed(
    nests: Sequence[Nest], windows: Windows, var: LoopVar
) -> tuple[dict[Nest, LoopVar], dict[Allocation, int]]:
    """What corresponds to this variable of the last nest. It is only a guess, which the offsets have to bear out."""
    uses = [(nest, *tap) for nest in nests for tap in _taps(nest, windows)]
    uses += [(window.writer, buffer, window.at) for buffer, window in windows.items()]
    variables, axes, known = {nests[-1]: var}, dict[Allocation, int](), 0
    while known < (known := len(variables) + len(axes)):
        for nest, buffer, at in uses:
            if nest in variables and (found := [axis for axis, x in enumerate(at) if variables[nest] in x.vars]):
                axes.setdefault(buffer, found[0])
            elif nest not in variables and buffer in axes and (own := _longest(nest, at[axes[buffer]])):
                variables[nest] = own
    _require(known == len(nests) + len(windows))
    return variables, axes


@dataclass(frozen=True)
class _Reach:
    """Iteration i of a nest reads a window from `scale * i + lo` to `scale * i + hi`, perhaps only if that `wraps`."""

    scale: int
    lo: int
    hi: int
    wraps: bool


def _reaches(nest: Nest, var: LoopVar, windows: Windows, axes: Mapping[Allocation, int]) -> dict[Allocation, _Reach]:
    """From the interior of the loop, and from each iteration at its ends."""
    width = margin(nest, var)
    inner, scales = LoopVar(var.name, var.size - 2 * width), dict[Allocation, int]()
    gaps: list[tuple[Allocation, Index, bool]] = []
    for buffer, at in _taps(piece(nest, var, width, var.size - width), windows):
        scale = at[axes[buffer]].slope(inner)
        if not isinstance(scale, int) or scale < 1 or scales.setdefault(buffer, scale) != scale:
            raise _NoCutError
        gaps.append((buffer, at[axes[buffer]] - (as_index(inner) + width) * scale, False))
    for end in (each for step in range(width) for each in (step, var.size - 1 - step)):
        for buffer, at in _taps(piece(nest, var, end, end + 1), windows):
            gaps.append((buffer, at[axes[buffer]] - end * scales.setdefault(buffer, 1), True))
    found: dict[Allocation, _Reach] = {}
    for buffer, gap, is_end in gaps:
        size = windows[buffer].place.shape[axes[buffer]]
        turns = round(example(gap.lo) / typical(size)) * is_end
        lo, hi = gap.lo - turns * size, gap.hi - turns * size
        if gap.data or not isinstance(lo, int) or not isinstance(hi, int):
            raise _NoCutError
        old = found.get(buffer, _Reach(scales[buffer], lo, hi, False))
        found[buffer] = _Reach(old.scale, min(old.lo, lo), max(old.hi, hi), old.wraps or bool(turns))
    return found


def _group(window: Window, axis: int, var: LoopVar) -> int:
    """How many positions each iteration of its writer fills."""
    count = window.at[axis].slope(var)
    if not isinstance(count, int) or count < 1:
        raise _NoCutError
    rest = window.at[axis] - as_index(var) * count
    _require((rest.lo, rest.hi) == (0, count - 1))
    return count


def _rates(last: Nest, links: Sequence[tuple[Nest, Nest, Fraction]]) -> dict[Nest, int]:
    """The iterations in a step. A link has a reader, a writer, and how much faster the writer has to go."""
    rates, known = {last: Fraction(1)}, 0
    while known < (known := len(rates)):
        for reader, writer, ratio in links:
            if reader in rates:
                _require(rates.setdefault(writer, rates[reader] * ratio) == rates[reader] * ratio)
            elif writer in rates:
                rates[reader] = rates[writer] / ratio
    whole = math.lcm(*(each.denominator for each in rates.values()))
    _require(max(rates.values()) * whole <= _MOST_RATE)
    return {nest: int(rate * whole) for nest, rate in rates.items()}


def _cut(nests: Sequence[Nest], windows: Windows, var: LoopVar) -> Cut:
    variables, axes = _followed(nests, windows, var)
    reaches = {nest: _reaches(nest, variables[nest], windows, axes) for nest in nests}
    groups = {buffer: _group(each, axes[buffer], variables[each.writer]) for buffer, each in windows.items()}
    reads = [(nest, buffer, reach) for nest in nests for buffer, reach in reaches[nest].items()]
    rates = _rates(nests[-1], [(nest, windows[x].writer, Fraction(reach.scale, groups[x])) for nest, x, reach in reads])
    _require(len(rates) == len(nests) and {buffer for _, buffer, _ in reads} == windows.keys())
    writers = {each.writer for each in windows.values()}
    needed = {nest: Span(rates[nest], 0, rates[nest] - 1) for nest in nests if nest not in writers}
    steps = max((cdiv(variables[nest].size, rates[nest]) for nest in needed), key=example)
    _require(all(prefer(steps * rates[nest] - variables[nest].size) for nest in needed))
    oldest: dict[Allocation, int] = {}
    for nest, buffer, reach in reversed(reads):
        own, writer = needed[nest], windows[buffer].writer
        lo, hi = ((reach.scale * at + gap) // groups[buffer] for at, gap in ((own.lo, reach.lo), (own.hi, reach.hi)))
        old = needed.get(writer, Span(rates[writer], lo, hi))
        needed[writer] = Span(old.rate, min(old.lo, lo), max(old.hi, hi, min(old.lo, lo) + old.rate - 1))
        first = reach.scale * (own.hi - own.rate + 1) + reach.lo
        oldest[buffer] = min(first, oldest.get(buffer, first))
    held, depths = {}, {}
    for buffer, group in groups.items():
        own = needed[windows[buffer].writer]
        held[buffer] = span = Span(own.rate * group, own.lo * group, (own.hi + 1) * group - 1)
        depths[buffer] = max(span.hi + 1 - oldest[buffer], span.rate)
    period = var.size if any(reach.wraps for *_, reach in reads) else None
    if period is not None:
        _require({*rates.values(), *groups.values()} == {1})
        lengths = [variables[nest].size for nest in nests]
        _require(all(prefer(each - period) and prefer(period - each) for each in lengths))
        _require(all(prefer(period - each.length(1)) for each in held.values()))
    return Cut(steps, period, variables, needed, axes, held, depths)


def cuts(nests: Sequence[Nest], windows: Windows) -> list[Cut]:
    """From the outermost in memory to the innermost. A nest writes either windows or arrays, and not both."""
    found: list[Cut] = []
    for var in nests[-1].rows:
        try:
            cut = _cut(nests, windows, var)
        except _NoCutError:
            continue
        shared = (x.axes.items() & cut.axes.items() or x.variables.items() & cut.variables.items() for x in found)
        found += [] if any(shared) else [cut]
    return found
