"""Keeps a strided view inside the memory of the tensor that it is made from."""

from __future__ import annotations

from collections.abc import Sequence

from ckw.errors import TraceError
from ckw.ir import build, poly
from ckw.ir.facts import Facts
from ckw.ir.node import FALSE, ONE, TRUE, ZERO, Node
from ckw.writer.recorder import Recorder

# Sizes and strides.
Steps = tuple[Sequence[Node], Sequence[Node]]


def _at_most(a: Node, b: Node, facts: Facts) -> Node:
    """The test, or TRUE if it is proven."""
    return TRUE if facts.nonnegative(poly.combine(b.poly, a.poly, -1)) else build.less_equal(a, b)


def _ends(steps: Steps, offset: Node, facts: Facts) -> tuple[Node, Node]:
    """The lowest element and the highest, if there are any."""
    lowest = highest = offset
    for size, stride in zip(*steps, strict=True):
        far = build.mul(build.sub(size, ONE), stride)
        if _at_most(ZERO, stride, facts) is TRUE:
            highest = build.add(highest, far)
        elif _at_most(stride, ZERO, facts) is TRUE:
            lowest = build.add(lowest, far)
        else:
            lowest, highest = build.add(lowest, build.minimum(far, ZERO)), build.add(highest, build.maximum(far, ZERO))
    return lowest, highest


def keep_inside(recorder: Recorder, name: str, view: Steps, offset: Node, whole: Steps) -> None:
    """Whatever is not proven becomes a requirement."""
    facts = Facts(recorder.required)
    valid = build.all_of(_at_most(ZERO, size, facts) for size in view[0])
    if len(view[0]) != len(view[1]) or valid is FALSE:
        shape, strides = map(tuple, view)
        raise TraceError(f"shape {shape} and strides {strides} are not a view; give a size and a stride for each axis")
    recorder.require(valid, f"the sizes of a view of '{name}' must not be negative")
    filled = build.all_of(_at_most(ONE, size, facts) for size in view[0])
    if filled is FALSE:
        return
    facts.assume(filled)
    (lowest, highest), (first, last) = _ends(view, offset, facts), _ends(whole, ZERO, facts)
    pairs = [*((ONE, size) for size in whole[0]), (first, lowest), (highest, last)]
    inside = build.all_of(_at_most(*pair, facts) for pair in pairs)
    if inside is FALSE and filled is TRUE:
        raise TraceError(f"this view reaches elements {lowest} to {highest}, outside '{name}'; make it smaller")
    recorder.require(build.select(filled, inside, TRUE), f"a view of '{name}' must stay inside it")
