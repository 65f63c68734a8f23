"""Recognises what consumes a row of scores: a reduction, a product with values, or a softmax and such a product."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ckw.fusion import graph
from ckw.fusion.algorithms.sweeps.folds import Extreme, Fold, Softmax
from ckw.fusion.graph import GraphNode, MapFunction, MicroOp
from ckw.fusion.graph.indices import Index, LoopVar, as_index, axes, axis_vars
from ckw.fusion.lowering.sweeps import calls
from ckw.fusion.lowering.sweeps.formulas import (
    Element,
    Space,
    depth_of,
    factors,
    is_matmul,
    is_product,
    leaf,
    leaves,
    operands,
    summed,
)
from ckw.ir.sizes import example
from ckw.ir.types import computed_dtype, kind_of

_MOST_EXTRAS, _MOST_PRODUCTS = 12, 3


@dataclass(frozen=True)
class Found:
    """A sweep, and what takes the place of each node that it computes."""

    call: GraphNode
    products: Sequence[GraphNode]
    replaced: dict[GraphNode, GraphNode]


def _is_usable(score: GraphNode, space: Space) -> bool:
    """Whether it has products, none of which a sweep would compute over and over."""
    products, moving = leaves(score, MicroOp.RESULT), {var for var in space.vars if var.size != 1}
    return (
        0 < len(products) <= _MOST_PRODUCTS
        and len(leaves(score, MicroOp.SCALAR)) <= _MOST_EXTRAS
        and all(moving <= each.arg.left.vars | each.arg.right.vars for each in products)
        and all(each.dtype.kind != "c" for each in graph.postorder([score]))
    )


def _found(call: GraphNode, score: GraphNode, replaced: dict[GraphNode, GraphNode]) -> Found:
    return Found(call, [each.arg.node for each in leaves(score, MicroOp.RESULT)], replaced)


def _reduces(formula: GraphNode, kind: str, score: GraphNode, space: Space) -> bool:
    """Whether the formula is just that reduction of the row's scores."""
    if formula.op is not MicroOp.SCALAR or (node := formula.arg.node).op is not MicroOp.REDUCE:
        return False
    is_along_keys = node.arg[0] == kind and len(node.arg[1]) == 1 and depth_of(node) == space.key.size
    if not is_along_keys or space.key in formula.arg.vars:
        return False
    return space.formula(summed(formula.arg, as_index(space.key))) is score


def _opened(formula: GraphNode, space: Space) -> GraphNode:
    is_computed = formula.op is MicroOp.SCALAR and formula.arg.node.op in (MicroOp.MAP, MicroOp.SELECT)
    return space.opened(formula.arg) if is_computed else formula


def _peak_behind(shift: GraphNode, score: GraphNode, space: Space, steps: int = 2) -> GraphNode | None:
    if _reduces(shift, "max", score, space):
        return shift
    inner = _opened(shift, space).args if steps else ()
    return next(filter(None, (_peak_behind(each, score, space, steps - 1) for each in inner)), None)


def _uncast(formula: GraphNode) -> GraphNode:
    inner = operands(formula, graph.astype)
    is_plain = inner and len(formula.arg.options) == 1 and kind_of(inner[0].dtype) == "f"
    return inner[0] if is_plain else formula


def _quotient(formula: GraphNode, space: Space) -> Sequence[GraphNode]:
    """The numerator and the denominator, if it has them."""
    for top, factor in itertools.permutations(operands(formula, np.multiply), 2):
        inverse = _opened(factor, space)
        sides = operands(inverse, np.divide)
        if operands(inverse, np.reciprocal) or (sides and sides[0] is graph.const(1, factor.dtype)):
            return top, inverse.args[-1]
    return operands(formula, np.divide)


def _softmax(powers: GraphNode, total: GraphNode, space: Space) -> tuple[GraphNode, Softmax] | None:
    """The score and the fold, if `powers / total` is a softmax."""
    if not operands(powers, np.exp) or not _reduces(total, "sum", powers, space):
        return None
    sides = operands(powers.args[0], np.subtract)
    shifted = bool(sides) and _reduces(sides[1], "max", sides[0], space)
    return sides[0] if shifted else powers.args[0], Softmax(powers.dtype, shifted=shifted)


def _permuted(node: GraphNode, order: Sequence[int], extra: int = 0) -> GraphNode:
    """With its axes in this order, and then so many of length 1."""
    shape = (*(node.shape[axis] for axis in order), *[1] * extra)
    return graph.reindex(node, shape, [axes(shape)[order.index(axis)] for axis in range(node.ndim)])


def _restored(call: GraphNode, order: Sequence[int], *last: int) -> GraphNode:
    """Undoes `_permuted`, and picks among the last axes."""
    shape = tuple(call.shape[order.index(axis)] for axis in range(len(order)))
    return graph.reindex(call, shape, [*(axes(shape)[axis] for axis in order), *map(as_index, last)])


def _side_by_side(first: GraphNode, second: GraphNode) -> GraphNode:
    shape = (*first.shape[:-1], 2)
    return graph.select(graph.test(shape, [axes(shape)[-1] - 1]), graph.broadcast(second, shape), first)


def _is_own(formula: GraphNode, at: Sequence[Index]) -> bool:
    """Whether a reduction that the formula reads has the axes of the one at hand."""
    return bool(formula.arg.at == tuple(at))


def _position(node: GraphNode, formula: GraphNode, space: Space, order: Sequence[int]) -> Found | None:
    """`argmax` or `argmin`, which is the least position that has the extreme or a NaN."""
    key = graph.make(MicroOp.INDEX, node.dtype, (), indices=[as_index(space.key)])
    if formula.op is not MicroOp.SELECT or formula.args[1:] != (key, graph.identity("min", node.dtype)):
        return None
    tests = operands(formula.args[0], np.bitwise_or)
    if (
        not tests
        or not (sides := operands(tests[0], np.equal))
        or operands(tests[1], np.not_equal) != (sides[0], sides[0])
    ):
        return None
    (score, best), at = sides, _coordinates(space, order)
    kind = next((each for each in ("max", "min") if _reduces(best, each, score, space)), None)
    if kind is None or not _is_own(best, at) or kind_of(score.dtype) != "f" or not _is_usable(score, space):
        return None
    both = _side_by_side(*(_permuted(graph.cast(x, score.dtype), order, 1) for x in (best.arg.node, node)))
    call = calls.call(space, score, Extreme(score.dtype, kind), both)
    where = graph.cast(_restored(call, order, 1), node.dtype)
    return _found(call, score, {best.arg.node: _restored(call, order, 0), node: where})


def _total(node: GraphNode, formula: GraphNode, space: Space, order: Sequence[int]) -> Found | None:
    """The sum of `exp(score - shift)`, where the shift follows from the row's peak. One pass finds both."""
    if not operands(formula, np.exp) or not (sides := operands(formula.args[0], np.subtract)):
        return None
    (score, shift), at = sides, _coordinates(space, order)
    if shift.op is not MicroOp.SCALAR or space.key in shift.arg.vars or not _is_usable(score, space):
        return None
    if (peak := _peak_behind(shift, score, space)) is None or not _is_own(peak, at):
        return None

    def on(function: np.ufunc, *args: GraphNode) -> GraphNode:
        return graph.apply(MapFunction(function), graph.BOOL if function is np.isinf else node.dtype, *args)

    highest, scores = peak.arg.node, peak.arg.node.args[0]
    shape = tuple(1 if axis in highest.arg[1] else size for axis, size in enumerate(scores.shape))
    total = graph.reduce("sum", on(np.exp, on(np.subtract, scores, graph.reshape(highest, shape))), highest.arg[1])
    both = _side_by_side(_permuted(highest, order, 1), _permuted(total, order, 1))
    call = calls.call(space, score, Softmax(node.dtype), both)
    top, total = _restored(call, order, 0), _restored(call, order, 1)
    own = dict(zip(space.vars, (axes(node.shape)[axis] for axis in order), strict=False))
    by = graph.reindex(shift.arg.node, node.shape, [each.substitute(own) for each in shift.arg.at])
    total = graph.select(on(np.isinf, top), graph.const(1, node.dtype), total)
    return _found(call, score, {highest: top, node: on(np.multiply, total, on(np.exp, on(np.subtract, top, by)))})


def _coordinates(space: Space, order: Sequence[int], *more: LoopVar) -> list[Index]:
    """Of the array that has the space's stack and rows, and `more`, in this order."""
    named = (*space.vars[:-1], *more)
    return [as_index(named[order.index(axis)]) for axis in range(len(order))]


def _reduction(node: GraphNode, products: Collection[GraphNode]) -> Iterator[Found | None]:
    source, (kind, over) = node.args[0], node.arg
    if len(over) > 1:  # A sweep for one axis, and an ordinary reduction for the rest.
        for axis in over[::-1]:
            first = graph.reduce(kind, source, [axis])
            for found in filter(None, _reduction(first, products) if first.op is MicroOp.REDUCE else ()):
                rest = graph.reduce(kind, found.replaced[first], [x - (x > axis) for x in over if x != axis])
                yield Found(found.call, found.products, {node: rest})
        return
    for row in sorted(range(node.ndim), key=lambda axis: (-example(node.shape[axis]), -axis)):
        order = [*(axis for axis in range(node.ndim) if axis != row), row]
        space = Space((*(node.shape[axis] for axis in order), depth_of(node)), products)
        formula = space.formula(summed(Element(node, tuple(_coordinates(space, order))), as_index(space.key)))
        if special := {"min": _position, "sum": _total}.get(kind):
            yield special(node, formula, space, order)
        if _is_usable(formula, space):
            call = calls.call(space, formula, calls.fold_of(Fold, kind, node.dtype), _permuted(node, order, 1))
            yield _found(call, formula, {node: _restored(call, order, 0)})


@dataclass(frozen=True)
class _Weighted:
    """A product of weights with values. In this `order`, its axes are the stack, the rows and the features."""

    space: Space
    order: list[int]
    at: list[Index]
    weights: GraphNode
    values: GraphNode


def _as_weighted(node: GraphNode, products: Collection[GraphNode]) -> Iterator[_Weighted]:
    if not is_product(node) or not (is_matmul(node) or operands(node.args[0], np.multiply)):
        return
    axes_ = range(node.ndim)[-2 if is_matmul(node) else 0 :]
    for row, feature in sorted(itertools.permutations(axes_, 2), key=lambda each: (-each[1], -each[0])):
        order = [*(axis for axis in range(node.ndim) if axis not in (row, feature)), row, feature]
        space = Space((*(node.shape[axis] for axis in order[:-1]), depth_of(node)), products)
        at = _coordinates(space, order, var := LoopVar("feature", node.shape[feature]))
        sides = [each.resolved for each in factors(Element(node, tuple(at)), as_index(space.key))]
        for weights, values in itertools.permutations(sides):
            if var not in weights.vars and space.row not in values.vars and values.at:
                yield _Weighted(space, order, at, space.formula(weights), space.array(values, (space.key, var)))


def _weighted(node: GraphNode, products: Collection[GraphNode]) -> Iterator[Found]:
    for each in _as_weighted(node, products):
        sides = _quotient(_uncast(each.weights), each.space)
        found = _softmax(sides[0], sides[1], each.space) if sides else None
        score, fold = found or (each.weights, Fold(computed_dtype(node.dtype)))
        if _is_usable(score, each.space):
            call = calls.call(each.space, score, fold, _permuted(node, each.order), each.values)
            yield _found(call, score, {node: _restored(call, each.order)})


def may_normalise(node: GraphNode) -> bool:
    sides = operands(node, np.divide) or operands(node, np.multiply)
    return any(is_product(Element(each, axes(each.shape)).resolved.node) for each in sides)


def _normalised(node: GraphNode, products: Collection[GraphNode]) -> Iterator[Found]:
    """`powers @ values / total`."""
    own = Space((*node.shape, 1, 1), ())
    sides = _quotient(own.opened(Element(node, tuple(map(as_index, own.stack)))), own)
    if not sides or any(each.op is not MicroOp.SCALAR for each in sides):
        return
    top, bottom = (each.arg for each in sides)
    named = [each for each in top.at if each != Index()]
    if sorted(map(str, named)) != sorted(str(var) for var in own.stack if var.size != 1):
        return
    if any(x != y for x, y in zip((each.hi + 1 for each in top.at), top.node.shape, strict=True)):
        return
    for each in _as_weighted(top.node, products):
        moved = {var: at for index, at in zip(top.at, each.at, strict=True) for var in index.vars}
        total = leaf(node.dtype, Element(bottom.node, tuple(index.substitute(moved) for index in bottom.at)))
        if (found := _softmax(each.weights, total, each.space)) and _is_usable(found[0], each.space):
            shape = tuple(top.node.shape[axis] for axis in each.order)
            there = {var: axes(shape)[each.order.index(axis)] for axis, x in enumerate(top.at) for var in x.vars}
            definition = graph.reindex(node, shape, [there.get(var, Index()) for var in own.stack])
            call = calls.call(each.space, *found, definition, each.values)
            back = dict(zip(own.stack, map(as_index, axis_vars(node.shape)), strict=True))
            result = graph.reindex(call, node.shape, [top.at[axis].substitute(back) for axis in each.order])
            yield _found(call, found[0], {node: result})


def _with_a_vector(node: GraphNode, products: Collection[GraphNode]) -> Iterator[Found]:
    """A product with a vector is the sum that defines it."""
    if (definition := node.args[0]).op is MicroOp.REDUCE:
        for found in filter(None, _reduction(definition, products)):
            yield Found(found.call, found.products, {node: found.replaced[definition]})


def sweep_for(node: GraphNode, products: Collection[GraphNode]) -> Found | None:
    """One that computes the node, without storing some of these products."""
    ways: list[Iterator[Found | None]] = []
    if may_normalise(node):
        ways = [_normalised(node, products)]
    elif node.op is MicroOp.REDUCE:
        ways = [_weighted(node, products), _reduction(node, products)]
    elif is_matmul(node):
        ways = [_weighted(node, products) if is_product(node) else _with_a_vector(node, products)]
    return next(filter(None, itertools.chain(*ways)), None)
