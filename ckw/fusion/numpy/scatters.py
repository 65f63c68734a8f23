"""NumPy's functions that write to places that arrays give."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ckw.fusion import graph
from ckw.fusion.graph import BOOL, DType, GraphNode, Shape, packs, shapes
from ckw.fusion.graph.indices import axes
from ckw.fusion.graph.scatters import Landing
from ckw.fusion.mistakes import BadValueError, unsupported
from ckw.fusion.numpy.elementwise import loop_dtypes
from ckw.fusion.numpy.indexing import assign, gather, key_parts, picked, picked_along, placed
from ckw.fusion.numpy.lengths import size_operand
from ckw.fusion.numpy.views import seen_as
from ckw.fusion.tracing.array import Traced, array, node_of, traced
from ckw.fusion.tracing.handlers import Table
from ckw.fusion.tracing.storage import Lens
from ckw.fusion.tracing.trace import current
from ckw.ir.sizes import equal, holds
from ckw.ir.types import kind_of
from ckw.writer.tile import UFUNCS

# Narrowing their operand first changes an integer result not at all, and a float one only by rounding.
_RING = (np.add, np.subtract, np.multiply, np.bitwise_and, np.bitwise_or, np.bitwise_xor)
_ON_BOOLS = {np.add: np.maximum, np.logical_or: np.maximum, np.multiply: np.minimum, np.logical_and: np.minimum}


def _target(a: Any) -> Traced:
    if not isinstance(a, Traced):
        unsupported("writing traced values into an array that cannot be followed", "pass it as an argument")
    if a.is_scalar:
        raise TypeError(f"the target must be an array, not a {a.dtype} scalar")
    return a


def _flat(a: Traced) -> Traced:
    """It can be written to, whatever the layout."""
    return a.viewed(Lens((shapes.count(a.sizes),)))


def _family(dtype: DType) -> str:
    return kind_of(dtype).replace("u", "i")


def _at(ufunc: Any, a: Any, indices: Any, b: Any = None) -> None:
    x = _target(a)
    if ufunc.nout != 1 or (b is None) != (ufunc.nin == 1):
        raise ValueError(f"needs a ufunc with one result, and {'a' if b is None else 'no'} second operand")
    operands = [x] if b is None else [x, traced(b)]
    *loop, _ = loop_dtypes(ufunc, operands, (None,), None, "unsafe")
    if ufunc not in UFUNCS or loop[0] != loop[-1] or (ufunc is np.power and loop[0].kind == "i"):
        unsupported(f"np.{ufunc.__name__}.at on {x.dtype}")
    values = graph.const(0, loop[0]) if b is None else node_of(operands[1], loop[0])
    if (ufunc in _RING and _family(x.dtype) == _family(values.dtype)) or (
        ufunc in (np.maximum, np.minimum) and kind_of(x.dtype) == "f"
    ):
        values = graph.cast(values, x.dtype)
    if ufunc is np.subtract:
        ufunc, values = np.add, node_of(-array(values))
    assign(picked(x, key_parts(indices)), values, Landing(_ON_BOOLS.get(ufunc, ufunc) if loop[0] == BOOL else ufunc))


def _cycled(values: Any, dtype: DType, shape: Shape) -> GraphNode | None:
    """Repeated or cut short to fill the shape. None if there are none."""
    flat = array(node_of(values, dtype)).ravel()
    (length,), count = flat.sizes, shapes.count(shape)
    if length == count:
        return graph.reshape(flat.node, shape)
    if equal(length, 0):
        return None
    return graph.reindex(flat.node, shape, [packs.numbered(shape).indices[0] % length])


def _put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    x = _flat(_target(a))
    index = placed(traced(ind).ravel(), x.sizes[0], mode)
    if (values := _cycled(v, x.dtype, index.sizes)) is not None:
        x[index] = array(values)


def _put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    x = _target(arr)
    x, axis = (_flat(x), 0) if axis is None else (x, normalize_axis_index(axis, x.ndim))
    assign(picked_along(x, traced(indices), axis), node_of(values, x.dtype))


def _mask_for(x: Traced, mask: Any) -> GraphNode:
    if not shapes.same([(wanted := node_of(mask, BOOL)).size], [shapes.count(x.sizes)]):
        raise ValueError("mask and data must be the same size")
    return graph.reshape(wanted, x.sizes)


def _putmask(a: Any, /, mask: Any, values: Any) -> None:
    wanted = _mask_for(x := _target(a), mask)
    if isinstance(values, Traced) and not values.is_scalar and not np.can_cast(values.dtype, x.dtype):
        raise TypeError(f"cannot cast from {values.dtype} to {x.dtype} according to the rule 'safe'")
    if (new := _cycled(values, x.dtype, x.sizes)) is not None:
        x.assign(graph.select(wanted, new, x.node))


def _place(arr: Any, mask: Any, vals: Any) -> None:
    wanted: Any = array(_mask_for(x := _target(arr), mask))
    values = array(node_of(vals, x.dtype)).ravel()
    if equal(values.sizes[0], 0):
        current().raise_if(wanted.any().node, BadValueError, "cannot insert from an empty array")
    else:
        at = (wanted.cumsum(dtype=packs.counter(wanted.node.size)) - 1) % size_operand(values.sizes[0])
        x.assign(graph.select(wanted.node, gather(values, x.sizes, [at.reshape(x.shape).node]), x.node))


def _fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    x = _target(a)
    if x.ndim < 2:
        raise ValueError("array must be at least 2-d")
    if x.ndim > 2 and not shapes.same(x.sizes[1:], x.sizes[:-1]):
        raise ValueError("all dimensions of input must be of equal length")
    rows, columns = x.sizes[:2]
    if (is_wide := holds(columns - rows)) or not wrap:
        shape = (rows if is_wide else columns,)
        diagonal = seen_as(x, shape, axes(shape) * x.ndim)
    else:
        diagonal = _flat(x)[:: columns + 1]
    if (values := _cycled(val, x.dtype, diagonal.sizes)) is not None:
        diagonal.assign(values)


TABLE: Table = {
    (np.ufunc, "at"): _at,
    np.put: _put,
    np.put_along_axis: _put_along_axis,
    np.putmask: _putmask,
    np.place: _place,
    np.fill_diagonal: _fill_diagonal,
}
