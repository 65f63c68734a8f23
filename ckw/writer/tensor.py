"""Tensors: arguments, scratch, and local and private arrays. No access can leave one."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from ckw.errors import Location, TraceError
from ckw.ir import build, formulas
from ckw.ir.formulas import TileAccess
from ckw.ir.node import LOADED, TRUE, ZERO, Node, symbol
from ckw.ir.statements import Access, Atomic, Buffer, Load, Prefetch, Statement, Store
from ckw.ir.types import BOOL, Type
from ckw.writer.large.tile import LargeTile
from ckw.writer.layout import Layout, product
from ckw.writer.masking import Spot
from ckw.writer.operands import as_index, as_tile, broadcast_shapes, host_index, rows_as
from ckw.writer.packing import packed_runs
from ckw.writer.reach import keep_inside
from ckw.writer.recorder import Recorder
from ckw.writer.region import Region, Row, region
from ckw.writer.standins import need_static, number
from ckw.writer.tile import Shape, Tile, TileLike, check_shape

ATOMICS = ("add", "min", "max", "exchange", "and", "or", "xor", "compare_exchange")

# Turns a product of dimensions into one parameter: (kind, name, product) -> node.
Hoist = Callable[[str, str, Node], Node]


class Tensor:
    """Memory with a shape. A static component is a Python int; a dynamic one is a traced value that acts like one."""

    def __init__(
        self, recorder: Recorder, buffer: Buffer, type: Type, layout: Layout, hoist: Hoist | None = None
    ) -> None:
        self.buffer, self.layout, self._type, self._recorder = buffer, layout, type, recorder
        self._hoist: Hoist = hoist or (lambda kind, name, node: node)
        self._declared, self._is_view = layout, False
        self._axes: tuple[tuple[int, ...], ...] = tuple(
            (axis,) for axis in range(len(layout.sizes))
        )  # The declared axes behind each of this view's.

    @property
    def name(self) -> str:
        return self.buffer.name

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._type.dtype

    @property
    def ndim(self) -> int:
        return len(self._axes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(number, self.layout.sizes))

    @property
    def size(self) -> int:
        return self.dim(*range(self.ndim))

    @property
    def offset(self) -> Any:
        """Where the first element lies in its buffer, in elements."""
        offset = self.layout.offset
        return Tile([offset], (), weak=True) if offset.flags else offset.arg

    @property
    def contiguous(self) -> bool:
        """Whether it is declared in C order, so that merging axes costs nothing."""
        return self.layout.strides is None and self.layout.locate is None

    def __repr__(self) -> str:
        need_static(*self.shape)
        return f"<Tensor {self.name}: {self.dtype}{list(self.layout.sizes)}>"

    def __getitem__(self, key: object) -> NoReturn:
        raise TraceError(f"a tensor is not indexed with []; write {self.name}.load(at, shape)")

    def __len__(self) -> NoReturn:
        raise TraceError(f"a tensor's length may be dynamic, which len() cannot give; write {self.name}.dim(0)")

    def __bool__(self) -> bool:
        return True

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise TraceError(f"a tensor is not indexed with []; write {self.name}.store(tile, at)")

    def _not_a_value(self, *_: object, **__: object) -> NoReturn:
        raise TraceError(
            f"'{self.name}' is a tensor, not a value; "
            f"compute on {self.name}.load(at, shape), or pass a number for a scalar"
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _not_a_value
    __matmul__ = __pow__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = __array_ufunc__ = _not_a_value

    def _axis(self, axis: int) -> int:
        if not hasattr(axis, "__index__") or not -self.ndim <= axis < self.ndim:
            raise TraceError(
                f"'{self.name}' has no axis {axis!r}; it has {self.ndim}, counted from 0, or from -1 at the end"
            )
        return operator.index(axis) % self.ndim

    def _product(self, axes: Iterable[int]) -> Node:
        declared = sorted(each for axis in axes for each in self._axes[self._axis(axis)])
        total = product([self._declared.sizes[axis] for axis in declared])
        return (
            self._hoist("dim", f"{self.name}_{'x'.join(f'dim{axis}' for axis in declared)}", total)
            if len(declared) > 1
            else total
        )

    def dim(self, *axes: int) -> int:
        """The size of an axis, or the product of several, which is one parameter unless they are all static."""
        size: int = number(self._product(axes))
        return size

    def stride(self, axis: int) -> Any:
        """The distance between neighbours along an axis, in elements."""
        axis, layout = self._axis(axis), self.layout
        if layout.locate is not None:
            raise TraceError(
                f"'{self.name}' has no strides, as a merged view or an operand; "
                "load and store at its coordinates, or ask the tensor that a view was made from"
            )
        if layout.strides is not None:
            return number(layout.strides[axis])
        innermost = self._axes[axis][-1]
        return number(
            self._hoist("stride", f"{self.name}_stride{innermost}", product(self._declared.sizes[innermost + 1 :]))
        )

    def merge(self, *axes: int) -> Tensor:
        """A view in which neighbouring axes are one."""
        run = [self._axis(axis) for axis in axes]
        if not run or run != list(range(run[0], run[-1] + 1)):
            raise TraceError(
                f"axes {axes} are not neighbours; list consecutive axes in order, as in {self.name}.merge(1, 2)"
            )
        view = copy.copy(self)
        view._is_view = True
        view.layout = self.layout.merge(run[0], run[-1], self._product(run))
        view._axes = (*self._axes[: run[0]], sum((self._axes[axis] for axis in run), ()), *self._axes[run[-1] + 1 :])
        return view

    def as_strided(self, shape: Sequence[TileLike], strides: Sequence[TileLike], offset: TileLike = 0) -> Tensor:
        """A view with these sizes and strides, starting `offset` elements from this tensor's first.

        It must stay between this tensor's lowest and highest element, which the host checks where they are dynamic.
        As in NumPy, it addresses memory, which includes any gaps between a strided tensor's elements.
        """
        sizes, steps, (start,), own = (
            tuple(host_index(each, "a view's size, stride or offset") for each in numbers)
            for numbers in (shape, strides, [offset], map(self.stride, range(self.ndim)))
        )
        keep_inside(self._recorder, self.name, (sizes, steps), start, (self.layout.sizes, own))
        view = Tensor(
            self._recorder, self.buffer, self._type, Layout(sizes, steps, build.add(self.layout.offset, start))
        )
        view._is_view = True
        return view

    def inside(self, at: TileLike, shape: Shape | int = (), *, axes: Any = None, step: Any = 1) -> Tile:
        """Which elements of such a tile lie inside the tensor."""
        area = region(self.name, self.layout.sizes, at, check_shape(shape), axes, step, loops=self._loops(False))
        return area.tile([row.mask for row in area.rows])

    def load(
        self,
        at: TileLike,
        shape: Shape | int = (),
        *,
        axes: Any = None,
        step: Any = 1,
        where: TileLike = None,
        edge: str = "fill",
        fill: TileLike = 0,
    ) -> Tile:
        """The tile of `shape` that starts at the coordinates `at` and spans `axes`, by default the last ones.

        `step` dilates it. A coordinate that is itself a tile is used as it is, with no offset added. Outside the
        tensor, `edge` decides: "fill", "clamp", "reflect" or "wrap". Where `where` is false the result is `fill`.
        """
        area = self._region(at, check_shape(shape), axes, step, edge, False, where, fill)
        fills = area.values(as_tile(fill), self._type)
        if area.is_large:
            value = formulas.array_symbol(self.buffer.type, self.name)
            self._recorder.emit(Load(value, self._whole(area, where), build.cast(fills[0], value.type)))
            return area.tile([build.cast(formulas.element(value, *formulas.coordinates(area.shape)), self._type)])
        statements: list[Statement] = []
        rows = [
            self._load_row(row, area.width, wanted, filler, statements)
            for (row, wanted), filler in zip(self._masked(area, where), fills, strict=True)
        ]
        self._recorder.emit(*statements)
        return Tile(rows, area.shape)

    def store(
        self,
        tile: TileLike,
        at: TileLike,
        *,
        axes: Any = None,
        step: Any = 1,
        where: TileLike = None,
        stream: bool = False,
    ) -> None:
        """Writes a tile, cast to the tensor's dtype. Elements outside, or where `where` is false, are dropped.

        `stream=True` is advice to bypass the caches. It pays when an output larger than they are is written in order.
        """
        value = self._to_write(tile)
        shape = value.shape or (() if where is None else as_tile(where).shape)
        area = self._region(at, shape, axes, step, "fill", True, value, where)
        values = area.values(value, self._type)
        if area.is_large:
            self._write_whole(area, Store(self._whole(area, where), build.cast(values[0], self.buffer.type), stream))
            return
        pairs = zip(self._masked(area, where), values, strict=True)
        statements = [
            (number, replace(each, stream=True) if stream and isinstance(each, Store) else each)
            for number, ((row, wanted), node) in enumerate(pairs)
            for each in self._store_row(row, area.width, wanted, node)
        ]
        self._recorder.emit_writes(area.shape, statements)

    def store_packed(self, tile: TileLike, at: TileLike, *, where: TileLike = True, axis: int = -1) -> Tile:
        """Writes `tile[where]` along an axis, side by side from `at`. Returns their count, even of any outside."""
        value, mask, axis = self._to_write(tile), as_tile(where), self._axis(axis)
        shape = broadcast_shapes(value.shape, mask.shape)
        value, mask = (
            Tile(rows_as(x, type, shape), shape).reshape(-1) for x, type in ((value, self._type), (mask, BOOL))
        )
        starts = [as_index(each, "a coordinate") for each in (at if isinstance(at, tuple | list) else (at,))]
        if len(starts) != self.ndim or any(start.shape for start in starts):
            raise TraceError(f"store_packed needs one place to start; give {self.ndim} coordinates that are not tiles")
        total = Tile([ZERO], ())
        with self._recorder.masking_by_hand(shape) as on:
            for piece, wanted, count in packed_runs(value, mask & on.reshape(-1), self._recorder.target):
                place = (*starts[:axis], starts[axis] + total, *starts[axis + 1 :])
                self.store(piece, place, axes=axis, where=wanted)
                total = total + count
        return total

    def prefetch(self, at: TileLike) -> None:
        """Advice to bring the cache line of this element close, ahead of its use. It may lie outside the tensor."""
        (row, *_) = region(self.name, self.layout.sizes, at, (), None, 1).rows
        if self._recorder.target.clang_vectors and self.buffer.space == "global":
            self._recorder.emit(Prefetch(self.buffer, build.take(self.layout.address(row.coordinates), [0])))

    def atomic(
        self,
        kind: str,
        tile: TileLike,
        at: TileLike,
        *,
        axes: Any = None,
        step: Any = 1,
        where: TileLike = None,
        expected: TileLike = None,
    ) -> Tile:
        """Applies "add", "min", "max", "and", "or", "xor", "exchange" or "compare_exchange" to each element.

        Returns the old values, 0 where dropped. "compare_exchange" writes only over the bits of `expected`.
        """
        if kind not in ATOMICS:
            raise TraceError(f"{kind!r} is not an atomic operation; use one of {', '.join(map(repr, ATOMICS))}")
        if self._type.size < 4 or self.buffer.space not in ("global", "local"):
            raise TraceError(
                f"'{self.name}' is {self.buffer.space} {self.dtype}; "
                "atomics need a global or local tensor of a 32- or 64-bit dtype"
            )
        if kind in ("and", "or", "xor") and not self._type.is_integer:
            raise TraceError(f"'{self.name}' is {self.dtype}; an atomic {kind!r} needs a tensor of integers")
        if (kind == "compare_exchange") != (expected is not None):
            raise TraceError("give expected= to an atomic 'compare_exchange', and to no other kind")
        values = [self._to_write(each) for each in ([tile] if expected is None else [expected, tile])]
        shape = broadcast_shapes(*(value.shape for value in values))
        area = self._region(at, shape, axes, step, "fill", True, *values, where)
        columns = [area.values(value, self._type) for value in values]
        if area.is_large:
            array = formulas.array_symbol(self._type, "old")
            self._write_whole(area, Atomic(array, kind, self._whole(area, where), build.pack(x[0] for x in columns)))
            return area.tile([formulas.element(array, *formulas.coordinates(area.shape))])
        rows: list[Node] = []
        for (row, wanted), *nodes in zip(self._masked(area, where), *columns, strict=True):
            whole = self._access(row, area.width, wanted)
            olds = [symbol(self._type, "old", flags=LOADED) for _ in range(area.width)]
            for lane, old in enumerate(olds):
                offset, mask = (build.take(each, [lane]) for each in (whole.offset, whole.mask))
                operand = build.gather([(node, lane) for node in nodes])
                atomic = Atomic(old, kind, replace(whole, offset=offset, lanes=1, mask=mask), operand)
                self._recorder.emit_writes(area.shape, [(len(rows), atomic)], lane)
            rows.append(build.pack(olds))
        return Tile(rows, area.shape)

    def _to_write(self, tile: TileLike) -> Tile:
        """Integers of 32 bits or more outgrow float32, so that is not guessed for them where no argument has it."""
        value = as_tile(tile)
        outgrows = self._type.is_integer and self._type.size >= 4 and not self._recorder.floats
        return value.wide if outgrows and value.wide is not None else value

    def _loops(self, writes: bool, *values: TileLike) -> Callable[[Shape, list[Tile]], bool]:
        """Whether an access is a loop. A tile that is written out already is stored as it is."""

        def loops(shape: Shape, starts: list[Tile]) -> bool:
            is_large = formulas.is_large(shape) and not writes
            wanted = is_large or any(isinstance(each, LargeTile) for each in (*values, *starts))
            return wanted and self.buffer.space != "image"

        return loops

    def _whole(self, area: Region, where: TileLike) -> TileAccess:
        ((row, wanted),) = self._masked(area, where)
        return TileAccess(**vars(self._access(row, 1, wanted)), extent=formulas.extent(area.shape))

    def _write_whole(self, area: Region, statement: Statement) -> None:
        self._recorder.emit_spots({statement: Spot(area.shape, *formulas.coordinates(area.shape), Location.here())})

    def _region(
        self, at: TileLike, shape: Shape, axes: Any, step: Any, edge: str, writes: bool, *values: TileLike
    ) -> Region:
        area = region(self.name, self.layout.sizes, at, shape, axes, step, edge, self._loops(writes, *values))
        simple = not self._is_view and not self._recorder.in_loop
        self._recorder.footprints.record(self.buffer, area.box if simple else None, writes)
        return area

    def _masked(self, area: Region, where: TileLike) -> Iterator[tuple[Row, Node]]:
        wanted = [TRUE] * len(area.rows) if where is None else area.values(as_tile(where), BOOL)
        if (listener := self._recorder.listener) is not None:
            listener.accessed(self, area, wanted)
        return zip(area.rows, wanted, strict=True)

    def _access(self, row: Row, width: int, wanted: Node) -> Access:
        offset, mask = self.layout.address(row.coordinates), build.all_of([row.mask, wanted])
        return Access(self.buffer, offset, width, mask, row.interior, location=Location.here())

    def _load_row(self, row: Row, width: int, wanted: Node, fill: Node, out: list[Statement]) -> Node:
        access = self._access(row, width, wanted)
        lanes = max(access.offset.lanes, access.mask.lanes, fill.lanes)
        value = symbol(self.buffer.type, self.name, lanes, flags=LOADED)
        out.append(Load(value, replace(access, lanes=lanes), build.cast(fill, value.type)))
        return build.cast(value, self._type)

    def _store_row(self, row: Row, width: int, wanted: Node, value: Node) -> list[Statement]:
        return [Store(self._access(row, width, wanted), build.cast(value, self.buffer.type))]
