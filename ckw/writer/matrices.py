"""Matrix products by a whole group, and the asynchronous copies that feed them.

On the nvidia path these are tensor-core instructions and `cp.async`. Elsewhere they are ordinary tile code.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ckw.cl.split import lane_stride
from ckw.errors import TraceError
from ckw.ir import build
from ckw.ir.arguments import element_type
from ckw.ir.node import Node, index
from ckw.ir.ops import Op
from ckw.ir.statements import Pointer
from ckw.ir.types import F16, F32, F64, U8, U32
from ckw.writer.arrays import matmul, zeros
from ckw.writer.groups import WARP, Groups
from ckw.writer.layout import flatten
from ckw.writer.operands import as_index, as_tile
from ckw.writer.region import region
from ckw.writer.tensor import Tensor
from ckw.writer.tile import Tile, TileLike, check_shape

_CHUNK_BYTES = 16  # What one asynchronous copy moves, and one row of an ldmatrix.
_SWIZZLED_DEPTH = 64  # Rows of 128 bytes, which is the layout that wgmma reads fastest.
_WARPGROUP = 128


def _pointer(tensor: Tensor, *at: TileLike, writable: bool = False) -> Pointer:
    return Pointer(tensor.buffer, tensor.layout.address([as_tile(each).row(0) for each in at]), writable)


class Matrices(Groups):
    def operand(self, dtype: DTypeLike, shape: Sequence[int], name: str = "operand") -> Tensor:
        """A local tensor of (buffers, rows, depth) for `accumulator`, laid out against bank conflicts."""
        self._needs_groups("w.operand")
        type = element_type(dtype)
        if type.kind != "f" or len(shape) != 3 or shape[2] % 16:
            raise TraceError(
                f"an operand cannot be {type}{list(shape)}; "
                "make it floats of (buffers, rows, depth), the depth a multiple of 16"
            )
        buffers, rows, depth = shape
        swizzled = self.target.nvidia >= 80 and type is F16 and depth == _SWIZZLED_DEPTH
        stored = self._array(
            "local", name, type, (buffers, rows, depth if swizzled else depth + _CHUNK_BYTES // type.size)
        )
        sizes = stored.layout.sizes

        def locate(at: Sequence[Node]) -> Node:
            column, eight = at[2], index(8)
            if swizzled:  # Each row's 16-byte chunks are permuted by the row's number.
                chunk = build.binary(Op.XOR, build.floordiv(column, eight), build.mod(at[1], eight))
                column = build.add(build.mul(chunk, eight), build.mod(column, eight))
            return flatten((at[0], at[1], column), sizes)

        buffer = replace(stored.buffer, alignment=1024) if swizzled else stored.buffer
        return Tensor(
            self._recorder, buffer, type, replace(stored.layout, sizes=(*sizes[:2], index(depth)), locate=locate)
        )

    def copy_async(
        self,
        target: Tensor,
        target_at: TileLike,
        source: Tensor,
        source_at: TileLike,
        width: int,
        where: TileLike = None,
    ) -> None:
        """Starts `target.store(source.load(source_at, width, where=where), target_at)`, from global to local memory.

        It is done at some time before the `wait_copies` that covers it. Copies of 16 aligned bytes are the fast ones.
        """
        if (target.buffer.space, source.buffer.space) != ("local", "global") or target.dtype != source.dtype:
            raise TraceError(
                f"cannot copy '{source.name}' to '{target.name}' like this; "
                "copy from a global tensor to a local one of its dtype"
            )

        def copy_now() -> None:
            target.store(source.load(source_at, width, where=where), target_at)

        ends = [
            (each, region(each.name, each.layout.sizes, at, check_shape(width), None, 1).rows[0])
            for each, at in ((target, target_at), (source, source_at))
        ]
        offsets = [tensor.layout.address(row.coordinates) for tensor, row in ends]
        wanted = as_tile(True if where is None else where).astype(bool)
        whole = (
            width * source.dtype.itemsize == _CHUNK_BYTES
            and wanted.size == 1
            and all(lane_stride(each) == 1 for each in offsets)
        )
        if self.target.nvidia < 80 or not whole:
            return copy_now()
        # The offsets are a ramp, so the lanes between are inside if the first and last are.
        inside = build.all_of(build.take(row.mask, [lane]) for _, row in ends for lane in (0, width - 1))
        with self.if_(Tile([inside], ()) & wanted):
            first, second = (build.take(each, [0]) for each in offsets)
            self._intrinsic(
                "copy_async",
                source.buffer.type,
                Pointer(target.buffer, first, True),
                Pointer(source.buffer, second, False),
                lanes=width,
            )
        with self.else_():
            copy_now()
        return None

    def commit_copies(self) -> None:
        """Ends a batch of `copy_async`s. A batch may be empty."""
        if self.target.nvidia >= 80:
            self._intrinsic("commit_copies", U8)

    def wait_copies(self, pending: int = 0) -> None:
        """A barrier, after which all of the group's committed batches are done, except perhaps the last `pending`."""
        if not isinstance(pending, int) or pending < 0:
            raise TraceError(f"pending={pending!r} is not a number of batches; give a Python int of 0 or more")
        if self.target.nvidia >= 80:
            self._intrinsic("wait_copies", U8, lanes=pending + 1)
        self.barrier()

    def accumulator(self, a: Tensor, b: Tensor) -> Accumulator:
        """Zeros of (rows of a, rows of b), spread over the group, to which products of two `operand`s are added."""
        item, count = self._group("w.accumulator")
        if not all(
            isinstance(x, Tensor) and x.ndim == 3 and x.buffer.space == "local" and x.layout.locate for x in (a, b)
        ) or ((a.dtype, a.dim(0), a.dim(2)) != (b.dtype, b.dim(0), b.dim(2))):
            raise TraceError(
                "these cannot be multiplied; make both with w.operand, with one dtype, number of buffers and depth"
            )
        rows, cols = a.dim(1), b.dim(1)
        if self.target.nvidia >= 80 and a.dtype == np.float16 and count % WARP == 0:
            groups, rest = divmod(count, _WARPGROUP)
            if (
                self.target.wgmma
                and a.dim(2) == _SWIZZLED_DEPTH
                and not rest
                and rows % (64 * groups) == cols % 32 == 0
                and cols <= 256
            ):
                return _WarpgroupCores(self, a, b, item, groups)
            if split := _split(rows, cols, count // WARP, 16):
                return _WarpCores(self, a, b, item, split)
        if (split := _split(rows, cols, count, 1)) is None:
            raise TraceError(f"{count} work-items cannot share a {rows} x {cols} product evenly; use powers of two")
        return _Plain(self, a, b, item, split)


def _split(rows: int, cols: int, workers: int, multiple: int) -> tuple[int, int] | None:
    """Workers down and across, such that their blocks are as square as can be, which takes the fewest loads."""
    options = [(down, workers // down) for down in range(1, workers + 1) if workers % down == 0]
    even = [(down, across) for down, across in options if rows % (down * multiple) == cols % (across * multiple) == 0]
    return min(even, key=lambda pair: rows // pair[0] + cols // pair[1], default=None)


class Accumulator:
    """float32 sums, or float64 for float64 operands. Which work-item holds which element is up to the device."""

    def __init__(self, w: Matrices, a: Tensor, b: Tensor) -> None:
        self._w, self._a, self._b = w, a, b

    def add_product(self, buffer: TileLike = 0) -> None:
        """Adds `a[buffer] @ b[buffer].T`, with `buffer` wrapping. The whole group must call it, with one `buffer`."""
        self._w._meet("add_product")
        self._add(as_index(buffer, "a buffer's number") % self._a.dim(0))

    def _add(self, buffer: Tile) -> None:
        raise NotImplementedError

    def tiles(self) -> Iterator[tuple[Tile, Any, Any]]:
        """This work-item's part, as (tile, row, column): each tile is a run of one row, starting at that column."""
        raise NotImplementedError


class _Plain(Accumulator):
    def __init__(self, w: Matrices, a: Tensor, b: Tensor, item: Tile, split: tuple[int, int]) -> None:
        super().__init__(w, a, b)
        height, width = a.dim(1) // split[0], b.dim(1) // split[1]
        self._row, self._down = item // split[1], split[0]
        self._column = item % split[1] * width
        self._sums = w.var(zeros((height, width), F64.dtype if a.dtype == np.float64 else F32.dtype))

    def _add(self, buffer: Tile) -> None:
        height, width = self._sums.shape
        with self._w.loop(0, self._a.dim(2), 4) as k:
            a = self._a.load((buffer, self._row, k), (height, 4), step=(self._down, 1))
            b = self._b.load((buffer, self._column, k), (width, 4))
            self._sums.set(matmul(a, b.astype(self._sums.dtype).T, self._sums))

    def tiles(self) -> Iterator[tuple[Tile, Any, Any]]:
        for number, row in enumerate(self._sums):
            yield row, self._row + number * self._down, self._column


def _fragment_tiles(fragment: Tile, lane: Tile, row: Any, column: Any) -> Iterator[tuple[Tile, Any, Any]]:
    """Of each 16 x 8 block of results, a lane holds two neighbours in one row and two more eight rows down."""
    for half in range(2):
        yield fragment[2 * half : 2 * half + 2], row + lane // 4 + 8 * half, column + lane % 4 * 2


class _WarpCores(Accumulator):
    """`mma.sync`: each warp multiplies 16 x 16 by 16 x 8, from registers that `ldmatrix` fills."""

    def __init__(self, w: Matrices, a: Tensor, b: Tensor, item: Tile, split: tuple[int, int]) -> None:
        super().__init__(w, a, b)
        self._height, self._width = a.dim(1) // split[0], b.dim(1) // split[1]
        warp, self._lane = item // WARP, item % WARP
        self._row, self._column = warp // split[1] * self._height, warp % split[1] * self._width
        self._sums = {
            (m, n): w.var(zeros(4, np.float32)) for m in range(0, self._height, 16) for n in range(0, self._width, 8)
        }

    def _fragments(self, operand: Tensor, *at: TileLike) -> Tile:
        """Lane l gives the address of row l % 8 of the 8 x 8 block number l // 8."""
        words = self._w.var(zeros(4, np.uint32))
        self._w._intrinsic("load_matrices", U32, words, _pointer(operand, *at), lanes=4)
        return words[...]

    def _add(self, buffer: Tile) -> None:
        lane = self._lane
        for k in range(0, self._a.dim(2), 16):
            a = {
                m: self._fragments(self._a, buffer, self._row + m + lane % 16, k + lane // 16 * 8)
                for m in range(0, self._height, 16)
            }
            for n in range(0, self._width, 16):
                b = self._fragments(
                    self._b, buffer, self._column + n + lane // 16 * 8 + lane % 8, k + lane // 8 % 2 * 8
                )
                for m, words in a.items():
                    self._w._intrinsic("mma", F32, self._sums[m, n], words, b[:2], lanes=4)
                    self._w._intrinsic("mma", F32, self._sums[m, n + 8], words, b[2:], lanes=4)

    def tiles(self) -> Iterator[tuple[Tile, Any, Any]]:
        for (m, n), fragment in self._sums.items():
            yield from _fragment_tiles(fragment, self._lane, self._row + m, self._column + n)


class _WarpgroupCores(Accumulator):
    """`wgmma`: four warps multiply 64 rows by all columns, straight from local memory."""

    def __init__(self, w: Matrices, a: Tensor, b: Tensor, item: Tile, groups: int) -> None:
        super().__init__(w, a, b)
        height = a.dim(1) // groups
        self._item, self._row = item, item // _WARPGROUP * height
        self._sums = {m: [w.var(zeros(16, np.float32)) for _ in range(b.dim(1) // 32)] for m in range(0, height, 64)}

    def _add(self, buffer: Tile) -> None:
        for m, sums in self._sums.items():
            places = _pointer(self._a, buffer, self._row + m, 0), _pointer(self._b, buffer, 0, 0)
            self._w._intrinsic("wgmma", F32, *sums, *places, lanes=self._b.dim(1))

    def tiles(self) -> Iterator[tuple[Tile, Any, Any]]:
        row = self._row + self._item % _WARPGROUP // WARP * 16
        for m, sums in self._sums.items():
            for n in range(0, self._b.dim(1), 8):
                fragment = sums[n // 32][n % 32 // 2 :][:4]
                yield from _fragment_tiles(fragment, self._item % WARP, row + m, n)
