"""Matrix products by a whole group, and the asynchronous copies that feed them.

On the nvidia path these are tensor-core instructions and `cp.async`. Elsewhere they are ordinary tile code.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from numpy.typing import DTypeLike

from ckw.cl.split import lane_stride
from ckw.errors import TraceError
from ckw.ir import build
from ckw.ir.arguments import element_type
from ckw.ir.node import ZERO, Node, index
from ckw.ir.ops import Op
from ckw.ir.statements import Pointer
from ckw.ir.types import F16, I32, U8
from ckw.writer.accumulators import Accumulator, Operand, accumulator, check_pending
from ckw.writer.groups import Groups
from ckw.writer.layout import flatten
from ckw.writer.operands import as_tile
from ckw.writer.region import region
from ckw.writer.tensor import Tensor
from ckw.writer.tile import Tile, TileLike, check_shape
from ckw.writer.ufunc import cast
from ckw.writer.workitems import static_sizes

_CHUNK_BYTES = 16  # What one asynchronous copy moves, and one row of an ldmatrix.
_PANEL = 64  # Lines of 128 bytes, which is the layout that wgmma reads fastest.


def _swizzled(at: Sequence[Node], sizes: Sequence[Node]) -> Node:
    """A buffer is cut into panels, and each of their lines has its 16-byte chunks permuted by its number."""
    (buffer, line, column), eight = at, index(8)
    chunk, panels = build.floordiv(column, eight), index(sizes[2].arg // _PANEL)
    panel, chunk = (ZERO, chunk) if panels.arg == 1 else (build.floordiv(chunk, eight), build.mod(chunk, eight))
    chunk = build.binary(Op.XOR, chunk, build.mod(line, eight))
    return flatten((buffer, panel, line, chunk, build.mod(column, eight)), (sizes[0], panels, sizes[1], eight, eight))


class Matrices(Groups):
    def operand(
        self, dtype: DTypeLike, shape: Sequence[int], name: str = "operand", *, depth_first: bool = False
    ) -> Operand:
        """A local tensor of (buffers, rows, depth) for `accumulator`, laid out against bank conflicts.

        With `depth_first` its shape is (buffers, depth, rows), as suits the right side of `a @ b`.
        """
        self._needs_groups("w.operand")
        type, axes = element_type(dtype), "(buffers, depth, rows)" if depth_first else "(buffers, rows, depth)"
        shape = [size.arg for size in static_sizes(shape, 1, "an operand")]
        if type.kind != "f" or len(shape) != 3 or (depth := shape[1 if depth_first else 2]) % 16:
            raise TraceError(
                f"an operand cannot be {type}{shape}; make it floats of {axes}, the depth a multiple of 16"
            )
        buffers, lines, length = shape
        swizzled = self.target.nvidia >= 80 and type is F16 and depth == _PANEL and length % _PANEL == 0
        padding = 0 if swizzled else _CHUNK_BYTES // type.size
        stored = self._array("local", name, type, (buffers, lines, length + padding))
        sizes, locate = stored.layout.sizes, _swizzled if swizzled else flatten
        layout = replace(stored.layout, sizes=(*sizes[:2], index(length)), locate=lambda at: locate(at, sizes))
        made = Operand(
            self._recorder, replace(stored.buffer, alignment=1024) if swizzled else stored.buffer, type, layout
        )
        made.depth_first, made.swizzled = depth_first, swizzled
        return made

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
        if not (isinstance(target, Tensor) and isinstance(source, Tensor)):
            raise TraceError("w.copy_async takes a local tensor, a place in it, a global tensor and a place in that")
        if (target.buffer.space, source.buffer.space) != ("local", "global") or target.dtype != source.dtype:
            raise TraceError(
                f"cannot copy '{source.name}' to '{target.name}' like this; "
                "copy from a global tensor to a local one of its dtype"
            )

        def copy_now() -> None:
            target.store(source.load(source_at, width, where=where), target_at)

        to, out_of = (
            region(each.name, each.layout.sizes, at, check_shape(width), None, 1).rows[0]
            for each, at in ((target, target_at), (source, source_at))
        )
        offsets = target.layout.address(to.coordinates), source.layout.address(out_of.coordinates)
        wanted = as_tile(True if where is None else where).astype(bool)
        runs = all(lane_stride(each) == 1 for each in (*offsets, *out_of.coordinates[-1:]))
        if self.target.nvidia < 80 or width * source.dtype.itemsize != _CHUNK_BYTES or wanted.size > 1 or not runs:
            return copy_now()
        # The instruction reads so many elements from the first, and writes zeros for the rest.
        first = build.take(out_of.coordinates[-1], [0])
        count = build.minimum(build.sub(source.layout.sizes[-1], first), index(width))
        count = build.select(build.all_of([build.take(out_of.mask, [0]), wanted.row(0)]), count, ZERO)
        suits = [build.take(to.mask, [0]), build.take(to.mask, [width - 1]), build.less_equal(ZERO, first)]
        with self.if_(Tile([build.all_of(suits)], ())):
            into = Pointer(target.buffer, build.take(offsets[0], [0]), True)
            start = Pointer(source.buffer, build.take(offsets[1], [0]), False)
            self._intrinsic("copy_async", source.buffer.type, into, start, cast(Tile([count], ()), I32), lanes=width)
        with self.else_():
            copy_now()
        return None

    def commit_copies(self) -> None:
        """Ends a batch of `copy_async`s. A batch may be empty."""
        if self.target.nvidia >= 80:
            self._intrinsic("commit_copies", U8)

    def wait_copies(self, pending: int = 0) -> None:
        """A barrier, after which all of the group's committed batches are done, except perhaps the last `pending`."""
        check_pending(pending, "batches")
        if self.target.nvidia >= 80:
            self._intrinsic("wait_copies", U8, lanes=pending + 1)
        self.barrier()

    def accumulator(self, a: Tensor, b: Tensor) -> Accumulator:
        """Zeros of (rows of a, rows of b), spread over the group, to which products of two `operand`s are added."""
        self._group("w.accumulator")
        if not (isinstance(a, Operand) and isinstance(b, Operand) and a.ndim == b.ndim == 3) or (
            (a.dtype, a.dim(0), a.depth) != (b.dtype, b.dim(0), b.depth)
        ):
            raise TraceError(
                "these cannot be multiplied; make both with w.operand, with one dtype, number of buffers and depth"
            )
        return accumulator(self, a, b)
