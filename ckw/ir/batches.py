"""Repeats stages that were written for a fixed number of rows over any number of them, side by side."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckw.errors import LimitError
from ckw.ir import build
from ckw.ir.node import ONE, VARYING, ZERO, Node, index, postorder, symbol
from ckw.ir.ops import Op
from ckw.ir.program import Axis, Stage
from ckw.ir.statements import Access, Buffer, Pointer, mapped, reads, walk, writes
from ckw.ir.types import INDEX


@dataclass(frozen=True)
class BatchWindow:
    """The first batch is the `span` elements from `start` in `buffer`, and each other follows the one before.

    `row` is the length of a row, or None for scratch, whose last batch is whole.
    """

    buffer: Buffer
    start: Node
    span: Node
    row: int | None


@dataclass(frozen=True)
class Batches:
    """`windows` says where each stand-in for one batch of an argument really lies."""

    size: int
    rows: Node
    windows: Mapping[Buffer, BatchWindow]

    def repeat(self, stages: Sequence[Stage]) -> tuple[Stage, ...]:
        """Those that touch a batch get one more axis, and each batch gets its own part of the scratch they write."""
        stages = [unshared(stage) for stage in stages]
        count, windows = build.ceildiv(self.rows, index(self.size)), dict(self.windows)
        written = [{place for each in walk(stage.body) for place in writes(each)} for stage in stages]
        read = [{place for each in walk(stage.body) for place in reads(each)} for stage in stages]
        repeated: set[int] = set()
        while found := {at for at in range(len(stages)) if not (written[at] | read[at]).isdisjoint(windows)} - repeated:
            repeated |= found
            for place in (place for at in found for place in written[at] if place not in windows):
                if isinstance(place, Buffer) and place.space == "global" and place.size is not None:
                    windows[place] = BatchWindow(
                        replace(place, size=build.mul(count, place.size)), ZERO, place.size, None
                    )
        return tuple(self._stage(each, count, windows) if at in repeated else each for at, each in enumerate(stages))

    def _stage(self, stage: Stage, count: Node, windows: Mapping[Buffer, BatchWindow]) -> Stage:
        in_groups = bool(stage.groups or stage.items)
        axes = stage.groups if in_groups else stage.grid
        shares = len(axes) == 3  # OpenCL has no fourth axis.
        inner = axes[0].count if shares else ONE
        total = build.mul(count, inner)
        outer = symbol(INDEX, "batch", 1, (0, max(total.hi - 1, 0)), VARYING * (not in_groups))
        batch = build.floordiv(outer, inner)
        new = {axes[0].symbol: build.mod(outer, inner)} if shares else {}
        left = build.sub(self.rows, build.mul(batch, index(self.size)))
        whole = build.less_equal(index(self.size), left)

        def change(root: Node) -> Node:
            for node in postorder([root], new) if shares else ():
                new[node] = build.rebuild(node, tuple(new[each] for each in node.args)) if node.args else node
                if new[node].args and new[node].flags:
                    new[node].hint = new[node].hint or node.hint
            return new.get(root, root)

        def moved(window: BatchWindow, offset: Node) -> Node:
            return build.add(build.add(window.start, build.mul(batch, window.span)), offset)

        def place(part: Any) -> Any:
            window = windows.get(getattr(part, "buffer", None))  # type: ignore[arg-type]
            if window is None:
                return part
            if isinstance(part, Pointer):
                if window.row is not None:
                    raise LimitError(f"a pointer into '{window.buffer.name}' cannot be kept inside its last batch")
                return replace(part, buffer=window.buffer, node=moved(window, part.node))
            if isinstance(part, Access) and window.row is not None:
                inside = build.binary(Op.OR, whole, build.less(part.offset, build.mul(left, index(window.row))))
                mask, interior = build.all_of([part.mask, inside]), build.all_of([whole, part.interior])
                part = replace(part, mask=mask, interior=interior)
            return replace(part, buffer=window.buffer, offset=moved(window, part.offset))

        body, axes = mapped(stage.body, change, place), (Axis(outer, total), *axes[shares:])
        return replace(stage, body=body, groups=axes) if in_groups else replace(stage, body=body, grid=axes)


def unshared(stage: Stage) -> Stage:
    """With a body of its own, since stages that share one may lie in different windows."""
    bindings = stage.bindings
    if not bindings:
        return stage
    body = mapped(stage.body, bindings.value, lambda part: replace(part, buffer=bindings.buffer(part.buffer)))
    grid, groups = (tuple(Axis(x.symbol, bindings.value(x.count)) for x in axes) for axes in (stage.grid, stage.groups))
    return Stage(stage.name, body, grid, groups, stage.items)
