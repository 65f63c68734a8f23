"""NumPy's statistics that are made of plain reductions: those that skip NaNs, weighted means, and covariances."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ckw.fusion.graph import shapes
from ckw.fusion.mistakes import BadDivisionError, BadValueError
from ckw.fusion.numpy.applied import apply
from ckw.fusion.numpy.derivatives import length
from ckw.fusion.numpy.reductions import TABLE as PLAIN
from ckw.fusion.numpy.reductions import squared_size
from ckw.fusion.tracing.array import node_of, result, supported, traced
from ckw.fusion.tracing.handlers import Table
from ckw.fusion.tracing.numbers import static
from ckw.fusion.tracing.trace import current
from ckw.ir.sizes import equal
from ckw.ir.types import kind_of


def _may_be_nan(x: Any) -> bool:
    return kind_of(x.dtype) in "fc"


def _without_nans(x: Any, fill: Any) -> Any:
    return np.where(np.isnan(x), x.dtype.type(fill), x) if _may_be_nan(x) else x


def _total(function: Callable[..., Any], neutral: int, a: Any, *args: Any, **options: Any) -> Any:
    return function(_without_nans(traced(a), neutral), *args, **options)


def _extreme(
    function: Callable[..., Any],
    far: float,
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    x: Any = traced(a)
    found = function(_without_nans(x, far), axis, keepdims=keepdims, initial=initial, where=where)
    if _may_be_nan(x) and initial is None:
        found = np.where(np.isnan(x).all(axis, keepdims=keepdims), x.dtype.type(np.nan), found)
    return result(found.node, out)


def _position(
    function: Callable[..., Any], far: float, a: Any, axis: Any = None, out: Any = None, *, keepdims: bool = False
) -> Any:
    x: Any = traced(a)
    if _may_be_nan(x):
        current().raise_if(np.isnan(x).all(axis).any().node, BadValueError, "All-NaN slice encountered")
    return function(_without_nans(x, far), axis, out, keepdims=keepdims)


def _counted(x: Any, dtype: Any, where: Any) -> tuple[Any, Any]:
    """The values in the dtype of their mean, and which of them count."""
    wanted = np.broadcast_to(traced(where), x.shape)
    final = supported(dtype if dtype is not None else x.dtype if _may_be_nan(x) else np.float64)
    return x.astype(final), wanted.astype(bool)


def _ratio(terms: Any, wanted: Any, axis: Any, keepdims: bool, ddof: Any = 0) -> Any:
    """The sum of the wanted terms over their count. A float16 sum could overflow."""
    wide = np.promote_types(terms.dtype, np.float32)
    total = np.where(wanted, terms, terms.dtype.type(0)).sum(axis, wide, keepdims=keepdims)
    # A count in the sum's dtype shares its vectors, but float32 stops counting at 2**24.
    count = wanted.sum(axis, np.float64 if total.real.dtype == np.float64 else np.int64, keepdims=keepdims)
    return total / np.maximum(count - ddof, 0).astype(total.real.dtype)


def _mean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
) -> Any:
    x, wanted = _counted(traced(a), dtype, where)
    return result(node_of(_ratio(x, wanted, axis, keepdims), x.dtype), out)


def _spread(
    root: bool,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
    skips_nans: bool = False,
) -> Any:
    x, wanted = _counted(traced(a), dtype, where)
    wanted, ddof = wanted & ~np.isnan(x) if skips_nans else wanted, ddof if correction is None else correction
    gap = np.where(wanted, x - (_ratio(x, wanted, axis, True) if mean is None else mean), 0)
    variance = _ratio(squared_size(gap), wanted, axis, keepdims, ddof)
    if skips_nans and _may_be_nan(traced(a)):
        variance = np.where(wanted.sum(axis, keepdims=keepdims) > ddof, variance, np.nan)
    final = x.real.dtype if dtype is None else x.dtype
    return result(node_of(apply(length, variance) if root else variance, final), out)


def _of_some(function: Any, general: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """For a reduction that has a quicker way if every element counts."""
    return (general if options.keys() & {"where", "mean"} else PLAIN[function])(*args, **options)


def _nanmean(a: Any, *args: Any, where: Any = True, **options: Any) -> Any:
    return _mean(x := traced(a), *args, where=~np.isnan(x) & where, **options)


def _weights_along(weights: Any, x: Any, axis: Any) -> Any:
    """In a shape that broadcasts against `x`."""
    if weights.ndim == x.ndim and all(map(equal, weights.sizes, x.sizes)):
        return weights
    if axis is None:
        raise TypeError("Axis must be specified when shapes of a and weights differ.")
    over = normalize_axis_tuple(static(axis), x.ndim)
    if not shapes.same(weights.sizes, [x.sizes[each] for each in over]):
        raise ValueError("Shape of weights must be consistent with shape of a along specified axis.")
    return np.expand_dims(weights.transpose(np.argsort(over).tolist()), [*{*range(x.ndim)} - {*over}])


def _average(a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False) -> Any:
    x: Any = traced(a)
    if weights is None:
        mean = x.mean(axis, keepdims=keepdims)
        scale = traced(x.size / mean.size).astype(mean.dtype) if returned else None
    else:
        weights = _weights_along(traced(weights), x, axis)
        dtype = np.result_type(x.dtype, weights.dtype, *([] if _may_be_nan(x) else [np.float64]))
        scale = weights.sum(axis, dtype, keepdims=keepdims)
        message = "Weights sum to zero, can't be normalized"
        current().raise_if((scale == 0).any().node, BadDivisionError, message)
        mean = np.multiply(x, weights, dtype=dtype).sum(axis, keepdims=keepdims) / scale
    return (mean, result(np.broadcast_to(scale, mean.shape).node)) if returned else mean  # type: ignore[arg-type,attr-defined]


def _variables(m: Any, dtype: Any, transposes: Callable[[Any], bool]) -> Any:
    """With one in each row."""
    if m.ndim > 2:
        raise ValueError("the array has more than 2 dimensions")
    rows: Any = np.atleast_2d(m).astype(dtype)
    return rows.T if transposes(rows) else rows


def _observed(weights: Any, name: str, count: Any) -> Any:
    """One weight for each observation."""
    weights = traced(weights).astype(float)
    if not shapes.same(weights.sizes, (count,)):
        raise ValueError(f"incompatible numbers of samples and {name}")
    wrong = weights < 0 if name == "aweights" else (weights < 0) | (weights != np.rint(weights))
    kind = "numbers" if name == "aweights" else "integers"
    current().raise_if(wrong.any().node, BadValueError, f"{name} must be {kind} of 0 or more")
    return weights


def _cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    if ddof is not None and ddof != int(ddof):
        raise ValueError("ddof must be integer")
    given = [traced(each) for each in (m, y) if each is not None]
    dtype = np.result_type(np.float64, *(each.dtype for each in given)) if dtype is None else dtype
    x = _variables(given[0], dtype, lambda _: not rowvar and given[0].ndim != 1)
    if y is not None:
        x = np.concatenate([x, _variables(given[1], dtype, lambda rows: not rowvar and not equal(rows.sizes[0], 1))])
    ddof = int(not bias) if ddof is None else ddof
    named = {"fweights": fweights, "aweights": aweights}
    each = {name: _observed(value, name, x.sizes[1]) for name, value in named.items() if value is not None}
    if each:
        weights = functools.reduce(np.multiply, each.values())
        mean, total = _average(x, 1, weights, True, keepdims=True)
        total = total[0, 0].real
        freedom = total - (ddof if aweights is None else ddof * (weights * each["aweights"]).sum() / total)
    else:
        mean, freedom = x.mean(1, keepdims=True), traced(x.shape[1] - ddof).astype(x.real.dtype)
    gaps = (x - mean).astype(dtype)
    products = gaps @ (gaps * weights if each else gaps).T.conj()
    return (products * (1 / np.maximum(freedom, 0))).squeeze()


def _corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    c = _cov(x, y, rowvar, dtype=dtype)
    if not c.ndim:
        return c / c
    deviation = np.sqrt(c.diagonal().real)
    c = c / deviation[:, None] / deviation
    for part in (c.real, c.imag) if c.dtype.kind == "c" else (c,):
        np.clip(part, -1, 1, out=part)
    return c


def _array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    a, b = traced(a1), traced(a2)
    if a.ndim != b.ndim or not all(map(equal, a.sizes, b.sizes)):
        return False
    return ((a == b) | np.isnan(a) & np.isnan(b) if equal_nan else a == b).all().item()


def _array_equiv(a1: Any, a2: Any) -> Any:
    try:
        return (traced(a1) == traced(a2)).all().item()
    except ValueError:
        return False


TABLE: Table = {
    np.nansum: functools.partial(_total, np.sum, 0),
    np.nanprod: functools.partial(_total, np.prod, 1),
    np.nanmax: functools.partial(_extreme, np.max, -np.inf),
    np.nanmin: functools.partial(_extreme, np.min, np.inf),
    np.nanargmax: functools.partial(_position, np.argmax, -np.inf),
    np.nanargmin: functools.partial(_position, np.argmin, np.inf),
    np.nanmean: _nanmean,
    np.nanvar: functools.partial(_spread, False, skips_nans=True),
    np.nanstd: functools.partial(_spread, True, skips_nans=True),
    np.mean: functools.partial(_of_some, np.mean, _mean),
    np.var: functools.partial(_of_some, np.var, functools.partial(_spread, False)),
    np.std: functools.partial(_of_some, np.std, functools.partial(_spread, True)),
    np.average: _average,
    np.cov: _cov,
    np.corrcoef: _corrcoef,
    np.allclose: lambda a, b, *args, **options: np.isclose(a, traced(b), *args, **options).all().item(),
    np.array_equal: _array_equal,
    np.array_equiv: _array_equiv,
}
