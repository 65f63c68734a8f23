"""The order in which each array lies in memory. Like NumPy's, a result follows its operands where they agree."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ckw.fusion.graph import nodes as graph
from ckw.fusion.graph.indices import Index, address, axis_vars
from ckw.fusion.graph.nodes import GraphNode, MicroOp, Shape
from ckw.fusion.graph.shapes import c_strides
from ckw.ir.sizes import Size, equal, is_local, magnitude, proven

# What strides are compared by. `magnitude` needs no guards, and `abs` is exact.
Measure = Callable[[Any], Any]


def order(strides: Sequence[Size], measure: Measure = magnitude) -> list[int]:
    """The axes from outermost to innermost."""
    return sorted(range(len(strides)), key=lambda axis: -measure(strides[axis]))


def dense(shape: Shape, *models: Shape, measure: Measure = magnitude) -> Shape:
    """Strides with no gaps, ordered as the models are. C order wins where they disagree or do not say."""
    axes = [axis for axis, size in enumerate(shape) if size not in (0, 1)]
    for position in range(len(axes) - 2, -1, -1):
        axis, place = axes[position], position
        for later in range(position + 1, len(axes)):
            pairs = [(each[axis], each[axes[later]]) for each in models]
            votes = [measure(own) < measure(other) for own, other in pairs if own != 0 and other != 0]
            if not all(votes):
                break
            place = later if votes else place
        axes.insert(place, axes.pop(position))
    steps = dict(zip(axes, c_strides(tuple(shape[axis] for axis in axes)), strict=True))
    return tuple(steps.get(axis, usual) for axis, usual in enumerate(c_strides(shape)))


@functools.lru_cache(maxsize=1024)
def _descends(shape: Shape, strides: Shape) -> bool:
    """True only if they are in C order in every call."""
    steps = [x if proven(x) else -x for size, x in zip(shape, strides, strict=True) if size not in (0, 1) and x != 0]
    return all(proven(a - b) for a, b in itertools.pairwise([*steps, 0]))


def natural(shape: Shape, *operands: tuple[Shape, Shape]) -> Shape:
    """The strides that NumPy gives a result, from the shapes and strides of operands that broadcast to it."""
    if all(itertools.starmap(_descends, operands)):
        return c_strides(shape)
    models = [
        (0,) * (len(shape) - len(own))
        + tuple(step if is_local(size) or size > 1 else 0 for size, step in zip(own, steps, strict=True))
        for own, steps in operands
    ]
    return dense(tuple(1 if not is_local(size) and equal(size, 1) else size for size in shape), *models, measure=abs)


def by_order(shape: Shape, outermost_first: Sequence[int]) -> Shape:
    steps = dict(zip(outermost_first, c_strides(tuple(shape[axis] for axis in outermost_first)), strict=True))
    return tuple(steps[axis] for axis in range(len(shape)))


def is_contiguous(shape: Shape, strides: Shape, letter: str) -> bool:
    """In order "C" or "F"."""
    wanted = copied(shape, strides, letter)
    return 0 in shape or all(
        size == 1 or equal(a, b) or equal(size, 1) for size, a, b in zip(shape, strides, wanted, strict=True)
    )


def resolved(shape: Shape, strides: Shape, letter: str | None) -> str:
    """NumPy's `order` for this array as "C", "F" or "K"."""
    if (letter := (letter or "K").upper()) not in ("C", "F", "A", "K"):
        raise ValueError(f"order must be one of 'C', 'F', 'A', or 'K', not {letter!r}")
    if letter != "A":
        return letter
    return "F" if is_contiguous(shape, strides, "F") and not is_contiguous(shape, strides, "C") else "C"


def copied(shape: Shape, strides: Shape, letter: str = "K") -> Shape:
    """The strides that NumPy gives a copy with this `order`."""
    axes, letter = range(len(shape)), resolved(shape, strides, letter)
    return by_order(shape, order(strides, abs) if letter == "K" else axes if letter == "C" else axes[::-1])


def viewed(strides: Shape, shape: Shape, coordinates: Sequence[Index]) -> Shape | None:
    """The strides of a reindexed array, if it has any."""
    position = address(coordinates, strides)
    return tuple(position.terms.get(var, 0) for var in axis_vars(shape)) if position.linear else None


def reshaped(source: Shape, strides: Shape, shape: Shape) -> Shape | None:
    """The strides of a reshaped array, or None if NumPy would have to copy it."""
    if strides == c_strides(source):
        return tuple(0 if size == 1 else step for size, step in zip(shape, c_strides(shape), strict=True))
    if (plain := viewed(strides, shape, graph.reshape_coordinates(source, shape))) is not None:
        return plain
    runs: list[tuple[Size, Size]] = []  # The length and step of each stretch with no gaps, the innermost last.
    for size, step in zip(source, strides, strict=True):
        if not equal(size, 1):
            runs.append((runs.pop()[0] * size if runs and equal(runs[-1][1], size * step) else size, step))
    steps: list[Size] = []
    used: Size = 1
    for size in reversed(shape):
        steps.append(runs[-1][1] * used if runs and size != 1 else 0)
        used *= size
        if runs and equal(used, runs[-1][0]):
            used, _ = 1, runs.pop()
    return None if runs else tuple(reversed(steps))


def strides_of(node: GraphNode, known: Mapping[GraphNode, Shape]) -> Shape:
    """Given those of its operands."""
    match node.op:
        case MicroOp.INPUT:
            strides: Shape = node.arg.strides
            return strides
        case MicroOp.REINDEX:
            return viewed(known[node.args[0]], node.shape, node.indices) or c_strides(node.shape)
        case MicroOp.MAP | MicroOp.SELECT:
            return dense(node.shape, *(known[each] for each in node.args if each.shape))
        case MicroOp.REDUCE:
            return dense(node.shape, tuple(known[node.args[0]][axis] for axis in graph.kept(node)))
        case MicroOp.SCATTER:
            return dense(node.shape, known[node.args[1]])
        case MicroOp.TEST | MicroOp.INDEX:
            return (0,) * node.ndim
    return c_strides(node.shape)


def infer(roots: Sequence[GraphNode], known: dict[GraphNode, Shape]) -> dict[GraphNode, Shape]:
    """Extends `known` to everything behind the roots."""
    for node in graph.postorder(roots, known):
        known[node] = strides_of(node, known)
    return known
