"""NumPy's functions that put an array together from others, by joining, spreading and leaving out."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ckw.fusion import graph
from ckw.fusion.graph import shapes
from ckw.fusion.graph.indices import axes
from ckw.fusion.mistakes import unsupported
from ckw.fusion.numpy.makers import TABLE as MAKE
from ckw.fusion.numpy.views import position
from ckw.fusion.tracing.array import Traced, array, traced
from ckw.fusion.tracing.handlers import Table
from ckw.fusion.tracing.numbers import as_number, as_size, is_number, static
from ckw.ir.sizes import holds


def _lifted(x: Any, rank: int) -> Any:
    return array(x.node)[(None,) * (rank - x.ndim)] if rank > x.ndim else x


def _meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    if indexing not in ("xy", "ij"):
        raise ValueError("Valid values for `indexing` are 'xy' and 'ij'.")
    places = [*range(len(xi))]
    places[:2] = places[1::-1] if indexing == "xy" else places[:2]
    grids: Any = [
        traced(x).reshape([-1 if axis == place else 1 for axis in range(len(xi))])
        for x, place in zip(xi, places, strict=True)
    ]
    grids = grids if sparse else np.broadcast_arrays(*grids)
    return tuple(array(each.node) if copy else each for each in grids)


def _ix(*args: Any) -> Any:
    lines = [traced(each) for each in args]
    if any(each.ndim != 1 for each in lines):
        raise ValueError("Cross index must be 1 dimensional")
    return _meshgrid(*(np.nonzero(x)[0] if x.dtype == bool else x for x in lines), sparse=True, indexing="ij")


def _kron(a: Any, b: Any) -> Any:
    a, b = traced(a), traced(b)
    rank = max(a.ndim, b.ndim)
    a, b = _lifted(a, rank), _lifted(b, rank)
    product = np.expand_dims(a, tuple(range(1, 2 * rank, 2))) * np.expand_dims(b, tuple(range(0, 2 * rank, 2)))
    return product.reshape([x * y for x, y in zip(a.sizes, b.sizes, strict=True)])


def _diag(v: Any, k: Any = 0) -> Any:
    if (v := traced(v)).ndim == 2:
        return v.diagonal(k)
    if v.ndim != 1:
        raise ValueError("Input must be 1- or 2-d.")
    offset = as_size(k)
    is_above = holds(offset)
    row, column = axes(shape := (v.sizes[0] + (offset if is_above else -offset),) * 2)
    on_it = graph.test(shape, [column - row - offset, row - column + offset])
    return array(
        graph.select(on_it, graph.reindex(v.node, shape, [row if is_above else column]), graph.const(0, v.dtype))
    )


def _diagflat(v: Any, k: Any = 0) -> Any:
    return _diag(traced(v).ravel(), k)


def _append(arr: Any, values: Any, axis: Any = None) -> Any:
    return np.concatenate([traced(arr), traced(values)], axis)


def _along(arr: Any, axis: Any) -> tuple[Any, int]:
    x = traced(arr)
    return (x.ravel(), 0) if axis is None else (x, normalize_axis_index(static(axis), x.ndim))


def _places(obj: Any, name: str) -> Any:
    """Several positions, which must be known, since NumPy works out what goes where."""
    if type(obj) is slice:
        return slice(*static((obj.start, obj.stop, obj.step)))
    if (known := traced(obj).known_values()) is None:
        unsupported(f"{name} at several places that follow from the arguments", "index with a mask or an array")
    return known if known.size else known.astype(int)


def _insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    x, axis = _along(arr, axis)
    new, size, before = _lifted(traced(values).astype(x.dtype), x.ndim), x.sizes[axis], (slice(None),) * axis
    if is_number(obj):
        new, at = np.moveaxis(new, 0, axis), as_size(obj)
        at = at if holds(at) and holds(size - at) else position(at, size, axis)
        count = new.sizes[axis]
    else:
        places = _places(obj, "np.insert")
        places = np.arange(int(size))[places] if type(places) is slice else places
        if not places.ndim:
            return _insert(x, int(places), values, axis)
        places = np.flatnonzero(places) if places.dtype == bool else places
        count = new.sizes[axis] if places.size == 1 else places.size
    new = np.broadcast_to(new, (*x.sizes[:axis], count, *x.sizes[axis + 1 :]))
    if is_number(obj):
        return np.concatenate([x[*before, :at], new, x[*before, at:]], axis)
    order = np.insert(np.arange(int(size)), places, np.arange(int(size), int(size + count)))
    return np.concatenate([x, new], axis).take(order, axis, mode="clip")


def _delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    x, axis = _along(arr, axis)
    size, before = x.sizes[axis], (slice(None),) * axis
    if is_number(obj):
        at = position(as_size(obj), size, axis)
        return np.concatenate([x[*before, :at], x[*before, at + 1 :]], axis)
    if type(obj) is Traced and obj.dtype == bool:
        return x[*before, ~obj]
    if type(obj) is Traced and not obj.ndim:
        kept = MAKE[np.arange](as_number(size - 1))
        return x.take(kept + (kept >= MAKE[np.arange](as_number(size))[obj]), axis, mode="clip")
    if type(obj) is not slice and traced(obj).known_values() is None:
        stays = array(graph.const(True, graph.BOOL, (size,)))
        stays[traced(obj)] = False
        return x[*before, stays]
    return x.take(np.delete(np.arange(int(size)), _places(obj, "np.delete")), axis, mode="clip")


def _depths(blocks: Any) -> set[int]:
    if type(blocks) is tuple:
        raise TypeError("only lists can be used to arrange blocks")
    return {1 + depth for each in blocks for depth in _depths(each)} if type(blocks) is list else {0}


def _leaves(blocks: Any) -> Any:
    return itertools.chain.from_iterable(map(_leaves, blocks)) if type(blocks) is list else [blocks]


def _block(arrays: Any) -> Any:
    if len(depths := _depths(arrays)) != 1:
        raise ValueError("List depths are mismatched")
    rank = max(*depths, *map(np.ndim, _leaves(arrays)))

    def joined(blocks: Any, depth: int) -> Any:
        if not depth:
            return _lifted(traced(blocks), rank)
        return np.concatenate([joined(each, depth - 1) for each in blocks], -depth)

    return array(joined(arrays, *depths).node)


def _diagonal_indices(arr: Any) -> Any:
    if arr.ndim < 2 or not shapes.same(arr.sizes, arr.sizes[:1] * arr.ndim):
        raise ValueError("the array must have at least two axes, all of one length")
    return (MAKE[np.arange](arr.shape[0]),) * arr.ndim


def _triangle_indices(function: Any, arr: Any, k: Any = 0) -> Any:
    if arr.ndim != 2:
        raise ValueError("input array must be 2-d")
    return function(len(arr), static(k), int(arr.shape[1]))


TABLE: Table = {
    np.meshgrid: _meshgrid,
    np.ix_: _ix,
    np.kron: _kron,
    np.diag: _diag,
    np.diagflat: _diagflat,
    np.append: _append,
    np.insert: _insert,
    np.delete: _delete,
    np.block: _block,
    np.diag_indices_from: _diagonal_indices,
    np.tril_indices_from: functools.partial(_triangle_indices, np.tril_indices),
    np.triu_indices_from: functools.partial(_triangle_indices, np.triu_indices),
}
