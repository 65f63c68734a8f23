"""Tensors stored as 2-D images. Four elements of the last axis make a pixel, and the other axes make the rows."""

from __future__ import annotations

from collections.abc import Sequence

from ckw.cl.split import lane_stride
from ckw.errors import Location, TraceError
from ckw.ir import build
from ckw.ir.node import ZERO, Node, const, index, symbol
from ckw.ir.statements import Access, Assume, Load, Statement, Store
from ckw.ir.types import F32
from ckw.writer.layout import flatten, product, unflatten
from ckw.writer.region import Row, within
from ckw.writer.tensor import Tensor
from ckw.writer.tile import TileLike

PIXEL = index(4)


class Image(Tensor):
    def as_strided(self, shape: Sequence[TileLike], strides: Sequence[TileLike], offset: TileLike = 0) -> Tensor:
        raise TraceError(f"image '{self.name}' has no addresses to stride over; store it in a buffer")

    def _pixel(self, row: Row, lane: int, wanted: Node | None = None) -> tuple[Access, Node]:
        """The access to the pixel that holds a lane, and the lane's channel in it."""
        at = [build.take(coordinate, [lane]) for coordinate in row.coordinates]
        sizes = self._declared.sizes
        if len(self._axes[-1]) == 1:
            line, column = flatten(at[:-1], self.layout.sizes[:-1]), at[-1]
        else:
            line, column = unflatten(flatten(at, self.layout.sizes), (product(sizes[:-1]), sizes[-1]))
        x = build.floordiv(column, PIXEL)
        # Testing the pixel, not the element, gives its four lanes one and the same read.
        tests = [test for pair in zip(at[:-1], self.layout.sizes, strict=False) for test in within(*pair)]
        tests += within(build.floordiv(at[-1], PIXEL), build.floordiv(self.layout.sizes[-1], PIXEL))
        mask = build.all_of(tests if wanted is None else [*tests, wanted])
        return Access(self.buffer, build.pack([x, line]), 4, mask, row.interior, location=Location.here()), build.mod(
            column, PIXEL
        )

    def _load_row(self, row: Row, width: int, wanted: Node, fill: Node, out: list[Statement]) -> Node:
        values = []
        for lane in range(width):
            access, channel = self._pixel(row, lane)
            out.append(Load(pixel := symbol(F32, self.name, 4), access, const(F32, 0)))
            value = build.take(pixel, [3])
            for number in (2, 1, 0):
                value = build.select(build.equal(channel, index(number)), build.take(pixel, [number]), value)
            values.append(value)
        return build.select(build.all_of([row.mask, wanted]), build.cast(build.pack(values), self._type), fill)

    def _store_row(self, row: Row, width: int, wanted: Node, value: Node) -> list[Statement]:
        reason = (
            f"image '{self.name}' is written in whole pixels; store rows along its last axis whose start and width are "
            "multiples of 4, with one `where` for each row"
        )
        along_last = lane_stride(row.coordinates[-1]) == 1 and all(each.lanes == 1 for each in row.coordinates[:-1])
        if width % 4 or wanted.lanes > 1 or not along_last:
            raise TraceError(reason)
        aligned = build.equal(build.mod(build.take(row.coordinates[-1], [0]), PIXEL), ZERO)
        stores = [
            Store(self._pixel(row, lane, wanted)[0], build.cast(build.take(value, range(lane, lane + 4)), F32))
            for lane in range(0, width, 4)
        ]
        return [Assume(aligned, (reason, Location.here())), *stores]
