"""What a graph means, in NumPy. It serves where Python needs the values of an array while tracing."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckw.fusion.graph import shapes
from ckw.fusion.graph.calls import worked_from
from ckw.fusion.graph.indices import Data, Div, Index, LoopVar, Ramp, axis_vars
from ckw.fusion.graph.nodes import COMBINE, INT64, GraphNode, MicroOp, astype, const, identity, view
from ckw.ir.node import postorder
from ckw.ir.sizes import Size, Symbol, example, symbols


def _ordinal(x: Any) -> Any:
    bits = np.where(x == 0, 0, x.view(f"i{x.itemsize}"))
    largest = np.iinfo(bits.dtype).max
    return np.where(x != x, largest, np.where(bits < 0, bits ^ largest, bits))


# The writer's functions that stand for one of NumPy's or SciPy's.
_BY_NAME: dict[str, Callable[..., Any]] = {
    "length": np.sqrt,
    "ordinal": _ordinal,
    "real": np.real,
    "imag": np.imag,
    "complex": np.vectorize(complex, [complex]),
    "erf": np.vectorize(math.erf, [float]),
    "erfc": np.vectorize(math.erfc, [float]),
}


def _on_arrays(node: GraphNode) -> Callable[..., Any] | None:
    function: Callable[..., Any] = node.arg.on_tiles
    if function is np.power and node.dtype.kind == "i":  # A negative exponent has failed a check, or is not selected.
        return lambda base, exponent: base ** np.maximum(exponent, 0)
    if isinstance(function, np.ufunc) or (function in (astype, view) and len(node.arg.options) == 1):
        return function
    return _BY_NAME.get(node.arg.name) if str(getattr(function, "__module__", "")).startswith("ckw.") else None


def _is_product(node: GraphNode) -> bool:
    """Whether it is a sum of products, whose terms may be far too many to store."""
    if node.op is not MicroOp.REDUCE or node.arg[0] != "sum" or (terms := node.args[0]).op is not MicroOp.MAP:
        return False
    return terms.arg.on_tiles is np.multiply and all(each.shape for each in terms.args)


def _operands(node: GraphNode) -> tuple[GraphNode, ...]:
    return node.args[0].args if _is_product(node) else worked_from(node)


def needs(root: GraphNode) -> list[GraphNode] | None:
    """The inputs and scalars that its values follow from. None if only the device can work it out."""
    order = postorder([root], children=_operands)
    if any(node.op is MicroOp.MAP and _on_arrays(node) is None for node in order):
        return None
    return [node for node in order if node.op in (MicroOp.INPUT, MicroOp.SCALAR)]


def symbols_in(root: GraphNode) -> list[Symbol]:
    """Those that its values follow from."""
    return symbols(size for node in postorder([root]) for size in sizes_of(node))


def sizes_of(node: GraphNode) -> list[Size]:
    """Those in its own shape and indices."""
    return [*node.shape, *(size for index in node.indices for size in index.sizes())]


def evaluate(root: GraphNode, given: Mapping[GraphNode, Any]) -> NDArray[Any]:
    """At the symbols' examples. `given` has the values of what it `needs`."""
    values = dict(given)
    with np.errstate(all="ignore"):
        for node in postorder([root], values, _operands):
            found = np.asarray(_compute(node, values)).astype(node.dtype, copy=False)
            values[node] = np.broadcast_to(found, shapes.examples(node.shape))
    return np.asarray(values[root])


def _compute(node: GraphNode, values: Mapping[GraphNode, Any]) -> Any:
    operands = [values[each] for each in _operands(node)]
    match node.op:
        case MicroOp.CONST:
            return node.arg
        case MicroOp.CALL if node.arg.meaning:
            return node.arg.meaning(*operands, **node.arg.options)
        case MicroOp.COPY | MicroOp.CALL:
            return operands[0]
        case MicroOp.MAP:
            function = _on_arrays(node)
            assert function is not None
            result = function(*operands, **dict(node.arg.options))
            return result if node.arg.output is None else result[node.arg.output]
        case MicroOp.SELECT:
            return np.where(*operands)
        case MicroOp.INDEX:
            return _at(node.indices[0], node, values)
        case MicroOp.TEST:
            return np.all(np.broadcast_arrays(*(_at(each, node, values) >= 0 for each in node.indices)), 0)
        case MicroOp.REINDEX if not operands[0].size:
            return 0
        case MicroOp.REINDEX:
            pairs = zip(node.indices, operands[0].shape, strict=True)
            return operands[0][tuple(np.clip(_at(each, node, values), 0, size - 1) for each, size in pairs)]
        case MicroOp.REDUCE if _is_product(node):
            axes = list(range(node.args[0].ndim))
            return np.einsum(operands[0], axes, operands[1], axes, [each for each in axes if each not in node.arg[1]])
        case MicroOp.REDUCE:
            start = {} if operands[0].size else {"initial": identity(node.arg[0], node.dtype).arg}
            return COMBINE[node.arg[0]].reduce(operands[0], node.arg[1], node.dtype, **start)
        case MicroOp.PACK:
            return np.resize(operands[0][operands[1]], shapes.examples(node.shape))
    return _scatter(node, values)


def _scatter(node: GraphNode, values: Mapping[GraphNode, Any]) -> Any:
    terms, base, wanted = (values[each] for each in node.args[:3])
    total, combine = base.copy(), node.arg.combine
    places = [np.broadcast_to(_at(each, node.args[0], values), terms.shape) for each in node.indices]
    wanted = wanted & np.all([(at >= 0) & (at < size) for at, size in zip(places, total.shape, strict=True)], 0)
    chosen = tuple(at[wanted] for at in places)
    if combine is None:
        total[chosen] = terms[wanted]
    else:
        combine.at(total, chosen, *[terms[wanted]] * (combine.nin - 1))
    return total


def at_examples(index: Index) -> Any:
    """The value of one that has neither loop variables nor data."""
    return _at(index, const(0, INT64), {})


def _at(index: Index, over: GraphNode, values: Mapping[GraphNode, Any]) -> Any:
    """An index's value for each element of an array."""
    grid = dict(zip(axis_vars(over.shape), np.indices(shapes.examples(over.shape), sparse=True), strict=True))

    def value(of: Index) -> Any:
        total: Any = example(of.constant)
        for atom, factor in of.terms.items():
            if isinstance(atom, LoopVar | Data):
                part = grid[atom] if isinstance(atom, LoopVar) else values[atom.node].astype(np.int64)
            elif isinstance(atom, Ramp):
                part = np.maximum(value(atom.inner), 0)
            else:
                part = divmod(value(atom.inner), example(atom.by))[not isinstance(atom, Div)]
            total = total + part * example(factor)
        return total

    return np.asarray(value(index))
