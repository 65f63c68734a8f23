"""The cpu path's sweep. Vectors run across a *panel* of rows, so that folding a row never crosses lanes.

A work-item turns its panels once. It then copies a block of keys at a time into its cache, where each panel meets it.
A *deep* product is made a run of its depth at a time, for all the panels, which then lie in scratch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from ckw.fusion.algorithms.sweeps import skipping
from ckw.fusion.algorithms.sweeps.folds import Softmax, State
from ckw.fusion.algorithms.sweeps.results import Results
from ckw.fusion.algorithms.sweeps.sweep import Position, Step, Sweep, is_column_major, multiply_add, varies
from ckw.fusion.graph import DType
from ckw.ir.powers import power_of_two_above
from ckw.ir.sizes import example
from ckw.ir.types import computed_dtype
from ckw.writer import api as ckw

# What a work-item's copies may take, and what they had better take, of its core's second-level cache.
_MOST_BYTES = 3 * 2**18
_GOOD_BYTES = 5 * 2**17
# The longest run of a line that is multiplied in one go.
_RUN = 256
# Every height of a register tile divides the keys in a block.
_LEAST_KEYS = 12
# The fewest multiplications that are worth a part of their own.
_PART_WORK = 2**22
_PART_KEYS = 512


def room(size: int) -> int:
    """A static length that holds this one. For a dynamic one, that is checked in every call."""
    if type(size) is int:
        return size
    most = power_of_two_above(max(example(size), 64))
    return most if size <= most else int(size)


def _is_deep(depth: int) -> bool:
    return example(depth) > _RUN


def _line(depths: Sequence[int], features: int) -> int:
    """The elements that a work-item keeps for each row, and for each key."""
    return sum(_RUN if _is_deep(each) else room(each) for each in depths) + room(features)


def fits(depths: Sequence[int], features: int, dtype: DType, target: ckw.Target) -> bool:
    return _line(depths, features) * dtype.itemsize * (target.vector_width(dtype) + 16) <= _MOST_BYTES


@dataclass(frozen=True)
class _Blocks:
    """A work-item has so many `panels` of `width` rows, and takes so many `keys` at a time."""

    width: int
    panels: int
    keys: int


def _blocks(w: ckw.KernelWriter, sweep: Sweep) -> _Blocks:
    summed = [*(pair.dtype for pair in sweep.pairs), *([] if sweep.values is None else [sweep.out.dtype])]
    dtype = max(summed, key=lambda each: each.itemsize)
    lanes, rows, cores = w.target.vector_width(dtype), example(sweep.rows), w.target.compute_units
    line = _line([pair.depth for pair in sweep.pairs], sweep.features) * dtype.itemsize
    is_deep = any(_is_deep(pair.depth) for pair in sweep.pairs)
    vectors = 4 if w.target.vector_bytes == 64 else 2
    if type(sweep.rows) is int:
        vectors = ckw.cdiv(rows, lanes * ckw.cdiv(rows, lanes * vectors))
    panels = ckw.cdiv(rows, lanes * vectors)
    # More panels make better use of a block of keys. The cores must all have work, though parts of the keys will do.
    shared = panels * example(math.prod(sweep.stack)) // (2 * cores)
    most = min(8 if is_deep else 4, max(shared, 1 if sweep.hidden else example(sweep.keys) // (_PART_KEYS * cores), 1))
    blocks = _Blocks(lanes * vectors, ckw.cdiv(panels, ckw.cdiv(panels, most)), 96)
    if line * (blocks.width + blocks.keys) > _GOOD_BYTES // 2:
        blocks = replace(blocks, keys=48)
    while blocks.panels > 1 and line * (blocks.width * blocks.panels + blocks.keys) > _GOOD_BYTES:
        blocks = replace(blocks, panels=blocks.panels - 1)
    while line * (blocks.width + max(blocks.keys, 16)) > _MOST_BYTES and blocks.width > lanes:
        is_long = blocks.keys > _LEAST_KEYS
        blocks = replace(blocks, keys=_LEAST_KEYS) if is_long else replace(blocks, width=blocks.width - lanes)
    return _Blocks(
        blocks.width, w.choice("PANELS", blocks.panels, 1, 2, 4, 8), w.choice("KEYS", blocks.keys, 48, 96, 192)
    )


class _Copy:
    """Parts of a matrix, in a work-item's own memory. If it is `turned`, vectors run down the matrix's columns."""

    def __init__(self, w: ckw.KernelWriter, memory: ckw.Tensor, turned: bool, lead: Sequence[Position] = ()) -> None:
        self._w, self._memory, self._turned, self._lead = w, memory, turned, lead
        self._lanes = w.target.vector_width(memory.dtype)

    @staticmethod
    def private(
        w: ckw.KernelWriter, dtype: DType, count: int, shape: tuple[int, int], turned: bool, name: str
    ) -> _Copy:
        outer, inner = shape[::-1] if turned else shape
        padded = ckw.round_up(inner, w.target.vector_width(dtype))
        return _Copy(w, w.private(dtype, (count, outer, padded), name=name), turned)

    def fill(
        self, number: Position, read: Callable[..., ckw.Tile], is_column_major: bool, rows: Position, columns: Position
    ) -> None:
        w, lanes = self._w, self._lanes
        height = 1 if is_column_major == self._turned else min(lanes, 8)
        outer, inner = (columns, rows) if self._turned else (rows, columns)
        with w.loop(0, outer, height) as i, w.loop(0, inner, lanes) as j:
            tile = read(j, i, (lanes, height)).T if self._turned else read(i, j, (height, lanes))
            self._memory.store(tile, (*self._lead, number, i, j))

    def element(self, row: Position, column: Position) -> ckw.Tile:
        return self._memory.load((0, column, row) if self._turned else (0, row, column))

    def column(self, number: Position, column: Position, rows: int) -> ckw.Tile:
        """Of one that is turned."""
        return self._memory.load((*self._lead, number, column, 0), rows)


class _Item:
    """It is at this place in the grid: the stack, then the part and the block. `turned` has scratch for deep pairs."""

    def __init__(
        self,
        w: ckw.KernelWriter,
        sweep: Sweep,
        blocks: _Blocks,
        place: Sequence[Position],
        turned: Mapping[int, ckw.Tensor],
    ) -> None:
        self._w, self._sweep, self._stack, self._width, self._deep = w, sweep, place[:-2], blocks.width, turned.keys()
        width, panels, keys, dtype = blocks.width, blocks.panels, blocks.keys, computed_dtype(sweep.out.dtype)

        def by_key(tensor: ckw.Tensor, dtype: DType, length: int, name: str) -> _Copy:
            return _Copy.private(w, dtype, 1, (keys, length), is_column_major(tensor), name)

        self._lefts, self._rights, self._products = [], [], []
        for number, pair in enumerate(sweep.pairs):
            is_deep = number in turned
            run = _RUN if is_deep else room(pair.depth)
            own = _Copy(w, turned[number], True, place) if is_deep else None
            self._lefts.append(own or _Copy.private(w, pair.dtype, panels, (width, run), True, "rows"))
            self._rights.append(by_key(pair.right, pair.dtype, run, "keys"))
            self._products.append(w.private(pair.dtype, (panels if is_deep else 1, keys, width), name="products"))
        self._extras = {
            number: _Copy.private(w, each.dtype, 1, (width, keys), True, "extra")
            for number, each in enumerate(sweep.extras)
            if isinstance(each, ckw.Tensor) and varies(each, -1) and varies(each, -2)
        }
        self._scores, self._weights = (self._array(each, keys) for each in (sweep.fold.dtype, dtype))
        self._states = w.private(sweep.fold.dtype, (panels, 2, width), name="states")
        if sweep.values is not None:
            length = ckw.round_up(room(sweep.features), self._value_height)
            self._values = by_key(sweep.values, dtype, length, "values")
            self._sums = w.private(dtype, (panels, length, width), name="sums")

    @property
    def _value_height(self) -> int:
        return 4 if self._w.target.vector_bytes == 64 else 6

    def _array(self, dtype: DType, keys: int) -> ckw.Tensor:
        """A number for each score, which takes the place of the first product if it can."""
        first = self._products[0]
        return first if first.dtype == dtype else self._w.private(dtype, (1, keys, self._width), name="scores")

    def _fill(
        self, copy: _Copy, number: Position, tensor: ckw.Tensor, at: Sequence[Position], *sizes: Position
    ) -> None:
        def read(row: Position, column: Position, shape: tuple[int, int]) -> ckw.Tile:
            return self._sweep.read(tensor, self._stack, at[0] + row, at[1] + column, shape)

        copy.fill(number, read, is_column_major(tensor), *sizes)

    def state(self, panel: Position, row: Position = 0, width: int | None = None) -> State:
        first, second = self._states.load((panel, 0, row), (2, width or self._width))
        return first, second

    def start(self, panel: Position, top: Position, key: Position) -> None:
        for pair, copy in zip(self._sweep.pairs, self._lefts, strict=True):
            self._fill(copy, panel, pair.left, (top, 0), self._width, pair.depth)
        self._states.store(ckw.stack(self._sweep.fold.start(self._width, key)), (panel, 0, 0))
        if self._sweep.values is not None:
            with self._w.loop(self._sums.dim(1)) as feature:
                self._sums.store(ckw.zeros(self._width, self._sums.dtype), (panel, feature, 0))

    def fetch(self, key: Position, count: Position, panels: Position) -> None:
        """Whole register tiles are filled, so that no arithmetic is on stale memory."""
        w, whole = self._w, ckw.round_up(count, _LEAST_KEYS)
        for number, (pair, copy) in enumerate(zip(self._sweep.pairs, self._rights, strict=True)):
            if number not in self._deep:
                self._fill(copy, 0, pair.right, (key, 0), whole, pair.depth)
                continue
            with w.loop(0, pair.depth, _RUN) as first:
                self._fill(copy, 0, pair.right, (key, first), whole, run := ckw.minimum(_RUN, pair.depth - first))
                with w.loop(panels) as panel:
                    self._multiply(number, panel, count, first, run)
        if (values := self._sweep.values) is not None:
            self._fill(self._values, 0, values, (key, 0), count, ckw.round_up(values.dim(-1), self._value_height))

    def _tile(
        self,
        lines: Callable[[Position], ckw.Tile],
        number: Callable[[int, Position], ckw.Tile],
        depth: Position,
        shape: tuple[int, DType],
        step: Step,
    ) -> ckw.Var:
        """The inner loop, which keeps so many lines of sums in registers."""
        w, (height, dtype) = self._w, shape
        acc = w.var(ckw.zeros((height, self._width), dtype))
        with w.loop(depth, unroll=2) as k:
            line = lines(k)
            for at in range(height):
                acc[at] = step(acc[at], line, number(at, k))
        return acc

    def _slot(self, number: int, panel: Position) -> Position:
        return panel if number in self._deep else 0

    def _multiply(self, number: int, panel: Position, count: Position, first: Position, run: Position) -> None:
        pair, left, right = self._sweep.pairs[number], self._lefts[number], self._rights[number]
        height, products = 6 if pair.step is multiply_add else 4, self._products[number]
        with self._w.loop(0, count, height) as key:
            tile = self._tile(
                lambda k: left.column(panel, first + k, self._width),
                lambda at, k: right.element(key + at, k),
                run,
                (height, pair.dtype),
                pair.step,
            )
            place = self._slot(number, panel), key, 0
            if number in self._deep:
                with self._w.if_(first > 0):
                    tile += products.load(place, tile.shape)
            products.store(tile, place)

    def _score(self, panel: Position, top: Position, key: Position, at: Position) -> ckw.Tile:
        sweep, shape = self._sweep, (1, self._width)
        extras = [
            self._extras[number].column(0, at, self._width)
            if number in self._extras
            else sweep.extra(each, self._stack, top, key + at, shape)
            for number, each in enumerate(sweep.extras)
        ]
        products = [each.load((self._slot(number, panel), at, 0), shape) for number, each in enumerate(self._products)]
        return sweep.scores(sweep.point(products, self._stack, top, key + at, extras))[0]

    def meet(self, panel: Position, top: Position, key: Position, count: Position) -> None:
        """Folds `count` keys of the block into a panel's state."""
        w, sweep, fold, width = self._w, self._sweep, self._sweep.fold, self._width
        for number, pair in enumerate(sweep.pairs):
            if number not in self._deep:
                self._multiply(number, panel, count, 0, pair.depth)
        for number, copy in self._extras.items():
            self._fill(copy, 0, sweep.extras[number], (top, key), width, count)
        first, second = (w.var(each) for each in fold.start(width, key))
        with w.loop(count) as at:
            score = self._score(panel, top, key, at)
            for variable, value in zip((first, second), fold.add((first, second), score, key + at), strict=True):
                variable.set(value)
            if isinstance(fold, Softmax) or sweep.values is not None:
                (self._scores if isinstance(fold, Softmax) else self._weights).store(score, (0, at, 0))
        old, fade = self.state(panel), None
        state = fold.joined(old, (first, second))
        if isinstance(fold, Softmax):
            with w.loop(count) as at:
                weight = fold.weight(self._scores.load((0, at, 0), width), state[0])
                second += weight
                if sweep.values is not None:
                    self._weights.store(weight, (0, at, 0))
            fade = fold.weight(old[0], state[0])
            state = state[0], old[1] * fade + second
        self._states.store(ckw.stack(state), (panel, 0, 0))
        if sweep.values is not None:
            self._add_values(panel, count, fade)

    def _add_values(self, panel: Position, count: Position, fade: ckw.Tile | None) -> None:
        height, width, dtype = self._value_height, self._width, self._sums.dtype
        with self._w.loop(0, self._sweep.features, height) as feature:
            tile = self._tile(
                lambda k: self._weights.load((0, k, 0), width),
                lambda at, k: self._values.element(k, feature + at),
                count,
                (height, dtype),
                multiply_add,
            )
            old = self._sums.load((panel, feature, 0), (height, width))
            new = tile + old if fade is None else multiply_add(tile, old, fade.astype(dtype))
            self._sums.store(new, (panel, feature, 0))

    def finish(self, panel: Position, top: Position, part: Position, results: Results) -> None:
        w, lanes = self._w, self._w.target.vector_width(results.dtype)
        results.keep_state(self._stack, part, top, self.state(panel))
        if self._sweep.values is not None:
            height = math.gcd(self._width, 8)
            with w.loop(0, self._width, height) as row, w.loop(0, self._sweep.features, lanes) as feature:
                sums = self._sums.load((panel, feature, row), (lanes, height)).T
                results.keep_sums(self._stack, part, top + row, feature, sums, self.state(panel, row, height))


def write(w: ckw.KernelWriter, sweep: Sweep) -> None:
    blocks = _blocks(w, sweep)
    width, height = blocks.width, blocks.width * blocks.panels
    count = ckw.cdiv(sweep.rows, height)
    items, work = example(count * math.prod(sweep.stack)), example(sweep.keys * sweep.pairs[0].depth) * height
    skips = skipping.Skipping(w, sweep, skipping.pays(sweep))
    wanted = 1 if skips.hidden else min(4 * w.target.compute_units / items, work / _PART_WORK)
    results = Results(w, sweep, wanted, blocks.keys)
    turned = {
        number: w.scratch(
            pair.dtype, (*sweep.stack, results.parts, count, blocks.panels, pair.depth, width), name="rows"
        )
        for number, pair in enumerate(sweep.pairs)
        if _is_deep(pair.depth)
    }
    with w.stage("sweep"):
        place = w.groups(*sweep.stack, results.parts, count)
        *stack, part, block = place
        w.items(1)
        if skips.hidden:  # Long and short ones take turns, so that any run of them is a fair share.
            block = ckw.where(block % 2 == 0, count - 1 - block // 2, block // 2)
        item, (start, stop), top = _Item(w, sweep, blocks, place, turned), results.keys(part), block * height
        panels = ckw.minimum(blocks.panels, ckw.cdiv(sweep.rows - top, width))
        with skips.attempts() as reach:
            with w.loop(panels) as panel:
                item.start(panel, top + panel * width, start)
            with w.loop(start, end := skipping.last_key(stop, top + height, reach), blocks.keys) as key:
                item.fetch(key, ckw.minimum(blocks.keys, end - key), panels)
                with w.loop(panels) as panel:
                    left = skipping.last_key(stop, top + (panel + 1) * width, reach) - key
                    with w.if_(left > 0):
                        item.meet(panel, top + panel * width, key, ckw.minimum(blocks.keys, left))
            if skips.hidden:
                settled = w.var(ckw.array(True))
                with w.loop(panels) as panel:
                    row = top + panel * width
                    settled &= skips.is_settled(row, item.state(panel)[0], skips.safe_peak(stack, row, width))
                with w.if_(settled):
                    w.break_()
        with w.loop(panels) as panel:
            item.finish(panel, top + panel * width, part, results)
    results.merge()
