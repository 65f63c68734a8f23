"""NumPy's functions that call one of the user's. They are traced as if the user had written them, so loops are kept."""

from __future__ import annotations

from typing import Any

import numpy as np

from ckw.fusion.mistakes import ELSEWHERE, unsupported
from ckw.fusion.tracing.handlers import Table


def _apply_along_axis(func1d: Any, axis: Any, arr: Any, *args: Any, **kwargs: Any) -> Any:
    lines = np.moveaxis(np.asarray(arr), axis, -1)
    outer, place = lines.shape[:-1], axis % lines.ndim
    if any(size == 0 for size in outer):
        raise ValueError("Cannot apply_along_axis when any iteration dimensions are 0")
    rows = np.atleast_2d(lines) if lines.ndim < 3 else lines.reshape(-1, lines.shape[-1])
    first = np.asarray(func1d(rows[0], *args, **kwargs))
    out = np.empty((len(rows), *first.shape), first.dtype)
    out[0] = first
    for row in range(1, len(rows)):
        out[row] = func1d(rows[row], *args, **kwargs)
    own = [*range(-first.ndim, 0)]
    return np.moveaxis(out.reshape((*outer, *first.shape)), own, [*range(place, place + first.ndim)])


def _apply_over_axes(func: Any, a: Any, axes: Any) -> Any:
    for axis in [axes] if np.isscalar(axes) else [*axes]:
        found = func(a, axis % a.ndim)
        if not 0 <= a.ndim - found.ndim <= 1:
            raise ValueError("function is not returning an array of the correct shape")
        a = found if found.ndim == a.ndim else np.expand_dims(found, axis % a.ndim)
    return a


def _piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Any:
    x = np.asarray(x)
    is_one = not isinstance(condlist, (list, tuple)) and np.ndim(condlist) == x.ndim
    masks = [np.asarray(each, bool) for each in ([condlist] if is_one else condlist)]
    if len(funclist) == len(masks) + 1:
        masks.append(~np.any(np.stack(masks), 0))
    if len(funclist) != len(masks):
        raise ValueError(
            f"with {len(masks)} condition(s), either {len(masks)} or {len(masks) + 1} functions are expected"
        )
    out = np.zeros_like(x)
    for mask, piece in [*zip(masks, funclist, strict=True)]:
        out[mask] = piece(x[mask], *args, **kw) if callable(piece) else piece
    return out


def _vectorized(function: Any, *args: Any, **keywords: Any) -> Any:
    """A call of an `np.vectorize`. Its function gets Python's numbers. The first result sets the default dtype."""
    if function.signature is not None or function.excluded or keywords:
        unsupported("np.vectorize with a signature, excluded arguments or keywords", ELSEWHERE)
    arrays = np.broadcast_arrays(*[np.asarray(each) for each in args])
    lines, python = [each.ravel() for each in arrays], function.pyfunc
    if (dtypes := function.otypes) is None:
        if not arrays[0].size:
            raise ValueError("cannot call `vectorize` on size 0 inputs unless `otypes` is set")
        first = python(*[each[0] for each in lines])
        dtypes = [np.asarray(each).dtype for each in (first if isinstance(first, tuple) else (first,))]
    outs = [np.empty(len(lines[0]), dtype) for dtype in dtypes]
    for at in range(len(lines[0])):
        found = python(*[each[at].item() for each in lines])
        for out, value in [*zip(outs, found if len(outs) > 1 else (found,), strict=True)]:
            out[at] = value
    shaped = [each.reshape(arrays[0].shape) for each in outs]
    return tuple(shaped) if len(shaped) > 1 else shaped[0]


DEFINITIONS: Table = {
    np.apply_along_axis: _apply_along_axis,
    np.apply_over_axes: _apply_over_axes,
    np.piecewise: _piecewise,
    np.vectorize: _vectorized,
}
