"""The operator's call that runs a formula as a sweep."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckw.fusion import graph
from ckw.fusion.algorithms.sweeps import decoding, groups, panels
from ckw.fusion.algorithms.sweeps.folds import Extreme, Fold, Softmax
from ckw.fusion.algorithms.sweeps.sweep import Hidden, Pair, Point, Sweep, multiply_add
from ckw.fusion.graph import DType, GraphNode, MicroOp
from ckw.fusion.graph.calls import Implementation, OperatorCall
from ckw.fusion.graph.indices import LoopVar
from ckw.fusion.lowering.sweeps import hiding
from ckw.fusion.lowering.sweeps.formulas import Space, leaf, leaves
from ckw.ir.dimension import dimension
from ckw.ir.sizes import Size, requirements
from ckw.ir.types import computed_dtype
from ckw.writer import api as tiles
from ckw.writer.arithmetic import accumulate


@dataclass(frozen=True, eq=True)
class Recipe:
    """A call's inputs are two for each term, then the extras, then any values. Formulas have their leaves numbered."""

    score: GraphNode
    terms: tuple[GraphNode | None, ...]
    vars: tuple[LoopVar, ...]
    fold: Fold
    has_values: bool
    hidden: tuple[Size, GraphNode] | None


def _on_tiles(formula: GraphNode, point: Point, at: Mapping[Any, Any]) -> Any:
    known: dict[GraphNode, Any] = {}
    for node in graph.postorder([formula]):
        indices = [tiles.array(each.evaluate(at.__getitem__, tiles.maximum)) for each in node.indices]
        match node.op:
            case MicroOp.CONST:
                known[node] = tiles.full((), node.arg)
            case MicroOp.SCALAR | MicroOp.RESULT:
                known[node] = (point.extras if node.op is MicroOp.SCALAR else point.products)[node.arg].astype(
                    node.dtype
                )
            case MicroOp.INDEX:
                known[node] = indices[0].astype(node.dtype)
            case MicroOp.TEST:
                known[node] = functools.reduce(operator.and_, [each >= 0 for each in indices])
            case _:
                known[node] = graph.on_tiles(node, [known[each] for each in node.args])
    return known[formula]


def _pair(left: tiles.Tensor, right: tiles.Tensor, term: GraphNode | None) -> Pair:
    def step(total: tiles.Tile, *sides: tiles.Tile) -> tiles.Tile:
        assert term is not None
        return accumulate(total, _on_tiles(term, Point((), sides, ()), {}))

    return Pair(left, right, computed_dtype(left.dtype), multiply_add if term is None else step)


def _sweep(inputs: Sequence[Any], out: Any, recipe: Recipe) -> Sweep:
    def scorer(formula: GraphNode) -> Callable[[Point], tiles.Tile]:
        return lambda point: _on_tiles(formula, point, dict(zip(recipe.vars, point.at, strict=True)))

    pairs = [_pair(*inputs[2 * at : 2 * at + 2], term) for at, term in enumerate(recipe.terms)]  # type: ignore[call-arg]
    extras, values = inputs[2 * len(pairs) : len(inputs) - recipe.has_values], inputs[-1] if recipe.has_values else None
    hidden = Hidden(dimension(recipe.hidden[0]), scorer(recipe.hidden[1])) if recipe.hidden else None
    return Sweep(pairs, extras, scorer(recipe.score), recipe.fold, out, values, hidden)


def _is_exact(*inputs: Any, recipe: Recipe, **_: Any) -> bool:
    """A key's number is kept as a score."""
    return not isinstance(recipe.fold, Extreme) or recipe.fold.dtype.itemsize > 4 or inputs[1].shape[-2] <= 2**24


def _fits(*inputs: Any, out: Any, recipe: Recipe) -> bool:
    lefts, features = inputs[: 2 * len(recipe.terms) : 2], out.shape[-1] if recipe.has_values else 0
    widest = max((computed_dtype(each.dtype) for each in (*lefts, out)), key=lambda each: each.itemsize)
    return _is_exact(*inputs, recipe=recipe) and panels.fits([x.shape[-1] for x in lefts], features, widest, out.target)


def _decodes(*inputs: Any, out: Any, recipe: Recipe) -> bool:
    is_attention = isinstance(recipe.fold, Softmax) and recipe.has_values and recipe.terms == (None,)
    return is_attention and decoding.suits(inputs[0].shape[-2])


def _implementation(name: str, kernel: Callable[..., None], **declared: Any) -> Implementation:
    def write(w: tiles.KernelWriter, *inputs: Any, out: Any, recipe: Recipe) -> None:
        kernel(w, _sweep(inputs, out, recipe))

    return Implementation(name, write, takes_empty=True, **declared)


_IMPLEMENTATIONS = (
    _implementation("panels", panels.write, paths=("cpu",), serves=_fits, priority=1),
    _implementation("groups", groups.write, paths=("gpu", "portable"), serves=_is_exact, priority=1),
    _implementation("decoding", decoding.write, serves=_decodes, priority=2),
)


def is_sweep(node: GraphNode) -> bool:
    return node.op is MicroOp.CALL and node.arg.implementations is _IMPLEMENTATIONS


def fold_of(kind: type[Fold], name: str, dtype: DType) -> Fold:
    """Bools are folded as integers."""
    return kind(graph.INT64 if dtype == graph.BOOL else computed_dtype(dtype), name)


def call(
    space: Space, score: GraphNode, fold: Fold, definition: GraphNode, values: GraphNode | None = None
) -> GraphNode:
    """Its result has the definition's shape: the stack, the rows, and the features or the numbers of the fold."""
    products, extras = leaves(score, MicroOp.RESULT), leaves(score, MicroOp.SCALAR)
    numbers = {x: leaf(x.dtype, at, x.op) for group in (products, extras) for at, x in enumerate(group)}

    def numbered(formula: GraphNode) -> GraphNode:
        return graph.rewrite([formula], lambda node: numbers.get(node, node))[0]

    inputs = [
        *(
            space.array(side, (var, each.arg.depth))
            for each in products
            for side, var in ((each.arg.left, space.row), (each.arg.right, space.key))
        ),
        *(space.array(each.arg, (space.row, space.key), whole=False) for each in extras),
        *([] if values is None else [values]),
    ]
    hidden = hiding.hidden(score, space) if isinstance(fold, Softmax) else None
    terms, has_values = tuple(each.arg.term for each in products), values is not None
    recipe = Recipe(numbered(score), terms, space.vars, fold, has_values, hidden and (hidden[0], numbered(hidden[1])))
    name = "attention" if has_values and isinstance(fold, Softmax) else "fold"
    kinds = tuple("number" if each.op is MicroOp.SCALAR else "array" for each in inputs)
    made = OperatorCall(name, _IMPLEMENTATIONS, kinds, recipe, {"recipe": recipe}, required=requirements())
    return graph.make(MicroOp.CALL, definition.dtype, definition.shape, (definition, *inputs), made)
