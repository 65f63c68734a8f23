"""The operands and sums of a group's matrix product: ordinary tile code, or either generation of tensor cores."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ckw.errors import TraceError
from ckw.ir.statements import Pointer
from ckw.ir.types import F32, F64, U8, U32
from ckw.writer.arrays import matmul, zeros
from ckw.writer.groups import WARP, Groups
from ckw.writer.operands import as_index, as_tile, scalar_node
from ckw.writer.tensor import Tensor
from ckw.writer.tile import Tile, TileLike

_WARPGROUP = 128


class Operand(Tensor):
    """Local memory of (buffers, rows, depth), or of (buffers, depth, rows) if it is `depth_first`."""

    depth_first: bool
    swizzled: bool

    @property
    def rows(self) -> Any:
        return self.dim(2 if self.depth_first else 1)

    @property
    def depth(self) -> Any:
        return self.dim(1 if self.depth_first else 2)

    def pointer(self, buffer: Tile, row: Any, k: Any, line: Any = 0) -> Pointer:
        """To the element that is `line` lines of memory after this one."""
        at = (buffer, k + line, row) if self.depth_first else (buffer, row + line, k)
        return Pointer(self.buffer, self.layout.address([as_tile(each).row(0) for each in at]), False)

    def quads(self, buffer: Tile, row: Any, k: Any, count: int, step: int = 1) -> Tile:
        """Four steps of the depth, for each of `count` rows."""
        if self.depth_first:
            return self.load((buffer, k, row), (4, count), step=(1, step)).T
        return self.load((buffer, row, k), (count, 4), step=(step, 1))


def accumulator(w: Groups, a: Operand, b: Operand) -> Accumulator:
    """The fastest kind that suits these operands and the group."""
    item, count = w._group("w.accumulator")
    if w.target.nvidia >= 80 and a.dtype == np.float16 and count % WARP == 0:
        groups, rest = divmod(count, _WARPGROUP)
        fits = not rest and a.rows % (64 * groups) == b.rows % 32 == 0 and b.rows <= 256
        if w.target.wgmma and a.swizzled and b.swizzled and fits:
            return _WarpgroupCores(w, a, b, item, groups)
        if split := _split(a.rows, b.rows, count // WARP, 16):
            return _WarpCores(w, a, b, item, split)
    if (split := _split(a.rows, b.rows, count, 1)) is None:
        raise TraceError(f"{count} work-items cannot share a {a.rows} x {b.rows} product evenly; use powers of two")
    return _Plain(w, a, b, item, split)


def check_pending(pending: int, what: str) -> None:
    if not isinstance(pending, int) or pending < 0:
        raise TraceError(f"pending={pending!r} is not a number of {what}; give a Python int of 0 or more")


def _split(rows: int, cols: int, workers: int, multiple: int) -> tuple[int, int] | None:
    """Workers down and across, such that their blocks are as square as can be, which takes the fewest loads."""
    options = [(down, workers // down) for down in range(1, workers + 1) if workers % down == 0]
    even = [(down, across) for down, across in options if rows % (down * multiple) == cols % (across * multiple) == 0]
    return min(even, key=lambda pair: rows // pair[0] + cols // pair[1], default=None)


class Accumulator:
    """float32 sums, or float64 for float64 operands. Which work-item holds which element is up to the device."""

    def __init__(self, w: Groups, a: Operand, b: Operand) -> None:
        self._w, self._a, self._b = w, a, b
        self._leaves_pending = self._is_read_by_some = False

    def add_product(self, buffer: TileLike = 0, pending: int = 0) -> None:
        """Adds `a[buffer] @ b[buffer].T`, with `buffer` wrapping. The whole group must call it, with one `buffer`.

        The last `pending` products may still be reading their buffers when it returns, and even after a barrier.
        """
        check_pending(pending, "products")
        self._w._meet("add_product")
        self._leaves_pending |= pending > 0
        self._check_readers()
        number = scalar_node(as_index(buffer, "a buffer's number"), "a buffer's number")
        self._add(Tile([number], ()) % self._a.dim(0))
        self._wait(pending)

    def tiles(self) -> Iterator[tuple[Tile, Any, Any]]:
        """This work-item's part, as (tile, row, column): each tile is a run of one row, starting at that column."""
        if any(frame.varying for frame in self._w._recorder.frames):
            self._is_read_by_some = True
            self._check_readers()
        else:
            self._wait(0)
        return self._tiles()

    def _check_readers(self) -> None:
        """A warp can only wait for its products as a whole. In a loop, a read may follow a product written after it."""
        if self._leaves_pending and self._is_read_by_some:
            raise TraceError(
                "tiles() waits for the pending products, which takes the whole group; call it outside this block"
            )

    def _wait(self, pending: int) -> None:
        """Only `wgmma` runs in the background."""

    def _add(self, buffer: Tile) -> None:
        raise NotImplementedError

    def _tiles(self) -> Iterator[tuple[Tile, Any, Any]]:
        raise NotImplementedError


class _Plain(Accumulator):
    def __init__(self, w: Groups, a: Operand, b: Operand, item: Tile, split: tuple[int, int]) -> None:
        super().__init__(w, a, b)
        height, width = a.rows // split[0], b.rows // split[1]
        self._row, self._down = item // split[1], split[0]
        self._column = item % split[1] * width
        self._sums = w.var(zeros((height, width), F64.dtype if a.dtype == np.float64 else F32.dtype))

    def _add(self, buffer: Tile) -> None:
        height, width = self._sums.shape
        with self._w.loop(0, self._a.depth, 4) as k:
            a = self._a.quads(buffer, self._row, k, height, self._down)
            b = self._b.quads(buffer, self._column, k, width)
            self._sums.set(matmul(a, b.astype(self._sums.dtype).T, self._sums))

    def _tiles(self) -> Iterator[tuple[Tile, Any, Any]]:
        for number, row in enumerate(self._sums):
            yield row, self._row + number * self._down, self._column


def _fragment_tiles(fragment: Tile, lane: Tile, row: Any, column: Any) -> Iterator[tuple[Tile, Any, Any]]:
    """Of each 16 x 8 block of results, a lane holds two neighbours in one row and two more eight rows down."""
    for half in range(2):
        yield fragment[2 * half : 2 * half + 2], row + lane // 4 + 8 * half, column + lane % 4 * 2


class _WarpCores(Accumulator):
    """`mma.sync`: each warp multiplies 16 x 16 by 16 x 8, from registers that `ldmatrix` fills."""

    def __init__(self, w: Groups, a: Operand, b: Operand, item: Tile, split: tuple[int, int]) -> None:
        super().__init__(w, a, b)
        self._height, self._width = a.rows // split[0], b.rows // split[1]
        warp, self._lane = item // WARP, item % WARP
        self._row, self._column = warp // split[1] * self._height, warp % split[1] * self._width
        self._sums = {
            (m, n): w.var(zeros(4, np.float32)) for m in range(0, self._height, 16) for n in range(0, self._width, 8)
        }

    def _fragments(self, operand: Operand, buffer: Tile, row: Any, k: Any) -> Tile:
        """Four blocks of 8 x 8. Each eight lanes give the corner of one, and each lane the address of one line."""
        words, place = self._w.var(zeros(4, np.uint32)), operand.pointer(buffer, row, k, self._lane % 8)
        self._w._intrinsic("load_matrices", U32, words, place, lanes=4, variant="turned" * operand.depth_first)
        return words[...]

    def _add(self, buffer: Tile) -> None:
        second, upper = self._lane // 8 % 2 * 8, self._lane // 16 * 8
        for k in range(0, self._a.depth, 16):
            a = {
                m: self._fragments(self._a, buffer, self._row + m + second, k + upper)
                for m in range(0, self._height, 16)
            }
            for n in range(0, self._width, 16):
                b = self._fragments(self._b, buffer, self._column + n + upper, k + second)
                for m, words in a.items():
                    self._w._intrinsic("mma", F32, self._sums[m, n], words, b[:2], lanes=4)
                    self._w._intrinsic("mma", F32, self._sums[m, n + 8], words, b[2:], lanes=4)

    def _tiles(self) -> Iterator[tuple[Tile, Any, Any]]:
        for (m, n), fragment in self._sums.items():
            yield from _fragment_tiles(fragment, self._lane, self._row + m, self._column + n)


class _WarpgroupCores(Accumulator):
    """`wgmma`: four warps multiply 64 rows by all columns, straight from local memory."""

    def __init__(self, w: Groups, a: Operand, b: Operand, item: Tile, groups: int) -> None:
        super().__init__(w, a, b)
        height = a.rows // groups
        self._item, self._row = item, item // _WARPGROUP * height
        self._sums = {m: [w.var(zeros(16, np.float32)) for _ in range(b.rows // 32)] for m in range(0, height, 64)}

    def _add(self, buffer: Tile) -> None:
        # The axis along which each operand's memory runs.
        order = ("m" if self._a.depth_first else "k") + ("n" if self._b.depth_first else "k")
        for m, sums in self._sums.items():
            places = self._a.pointer(buffer, self._row + m, 0), self._b.pointer(buffer, 0, 0)
            self._w._intrinsic("wgmma", F32, *sums, *places, lanes=self._b.rows, variant=order)

    def _wait(self, pending: int) -> None:
        self._w._intrinsic("wait_products", U8, lanes=pending + 1)

    def _tiles(self) -> Iterator[tuple[Tile, Any, Any]]:
        for sums in self._sums.values():
            for each in sums:
                self._w._intrinsic("settle", F32, each, lanes=16)
        row = self._row + self._item % _WARPGROUP // WARP * 16
        for m, sums in self._sums.items():
            for n in range(0, self._b.rows, 8):
                fragment = sums[n // 32][n % 32 // 2 :][:4]
                yield from _fragment_tiles(fragment, self._item % WARP, row + m, n)
