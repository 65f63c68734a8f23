"""The order in which each array lies in memory. Like NumPy's, a result follows its operands where they agree."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ckw.fusion.graph import nodes as graph
from ckw.fusion.graph.indices import Index, address, axis_vars
from ckw.fusion.graph.nodes import Node, Op, Shape
from ckw.runtime.values.arguments import c_strides


def order(strides: Sequence[int]) -> list[int]:
    """The axes from outermost to innermost."""
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def dense(shape: Shape, *models: Shape) -> Shape:
    """Strides with no gaps, ordered as the models are. C order wins where they disagree or do not say."""
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    for position in range(len(axes) - 2, -1, -1):
        axis, place = axes[position], position
        for later in range(position + 1, len(axes)):
            votes = [abs(each[axis]) < abs(each[axes[later]]) for each in models if each[axis] and each[axes[later]]]
            if not all(votes):
                break
            place = later if votes else place
        axes.insert(place, axes.pop(position))
    steps = dict(zip(axes, c_strides([shape[axis] for axis in axes]), strict=True))
    return tuple(steps.get(axis, usual) for axis, usual in enumerate(c_strides(shape)))


def by_order(shape: Shape, outermost_first: Sequence[int]) -> Shape:
    steps = dict(zip(outermost_first, c_strides([shape[axis] for axis in outermost_first]), strict=True))
    return tuple(steps[axis] for axis in range(len(shape)))


def is_contiguous(shape: Shape, strides: Shape, letter: str) -> bool:
    """In order "C" or "F"."""
    wanted = copied(shape, strides, letter)
    return 0 in shape or all(size == 1 or a == b for size, a, b in zip(shape, strides, wanted, strict=True))


def resolved(shape: Shape, strides: Shape, letter: str | None) -> str:
    """NumPy's `order` for this array as "C", "F" or "K"."""
    if (letter := (letter or "K").upper()) not in ("C", "F", "A", "K"):
        raise ValueError(f"order must be one of 'C', 'F', 'A', or 'K', not {letter!r}")
    if letter != "A":
        return letter
    return "F" if is_contiguous(shape, strides, "F") and not is_contiguous(shape, strides, "C") else "C"


def copied(shape: Shape, strides: Shape, letter: str = "K") -> Shape:
    """The strides that NumPy gives a copy with this `order`."""
    axes = range(len(shape))
    return by_order(shape, {"C": axes, "F": axes[::-1], "K": order(strides)}[resolved(shape, strides, letter)])


def viewed(strides: Shape, shape: Shape, coordinates: Sequence[Index]) -> Shape | None:
    """The strides of a reindexed array, if it has any."""
    position = address(coordinates, strides)
    return tuple(position.terms.get(var, 0) for var in axis_vars(shape)) if position.linear else None


def strides_of(node: Node, known: Mapping[Node, Shape]) -> Shape:
    """Given those of its operands."""
    match node.op:
        case Op.INPUT:
            strides: Shape = node.arg.strides
            return strides
        case Op.REINDEX:
            return viewed(known[node.args[0]], node.shape, node.indices) or c_strides(node.shape)
        case Op.MAP | Op.SELECT:
            return dense(node.shape, *(known[each] for each in node.args if each.shape))
        case Op.REDUCE:
            return dense(node.shape, tuple(known[node.args[0]][axis] for axis in graph.kept(node)))
        case Op.TEST | Op.INDEX:
            return (0,) * node.ndim
    return c_strides(node.shape)


def infer(roots: Sequence[Node], known: dict[Node, Shape]) -> dict[Node, Shape]:
    """Extends `known` to everything behind the roots."""
    for node in graph.postorder(roots, known):
        known[node] = strides_of(node, known)
    return known
