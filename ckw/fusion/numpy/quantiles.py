"""NumPy's medians, quantiles and percentiles, with and without NaN."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ckw.fusion import graph
from ckw.fusion.graph import INT64, DType, shapes
from ckw.fusion.mistakes import BadValueError, unsupported
from ckw.fusion.numpy.lengths import size_operand
from ckw.fusion.numpy.selections import ranked
from ckw.fusion.numpy.views import rearranged
from ckw.fusion.tracing.array import Traced, array, has_shape, result, supported, traced, weak
from ckw.fusion.tracing.handlers import Table
from ckw.fusion.tracing.numbers import is_number, static
from ckw.fusion.tracing.trace import current
from ckw.ir.types import computed_dtype, kind_of


def _between(alpha: float, beta: float) -> Callable[[Any, Any], Any]:
    """Hyndman and Fan's family."""
    return lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1


def _halfway_at_steps(n: Any, q: Any) -> Any:
    return (np.ceil(n * q - 1) + np.floor(n * q)) / 2


# Where each method finds the quantile `q` among `n` sorted values. Those in the first table take one of the values.
_PICKING: dict[str, Callable[[Any, Any], Any]] = {
    "inverted_cdf": lambda n, q: np.ceil(n * q - 1),
    "closest_observation": lambda n, q: np.rint(n * q) - 1,
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: np.rint((n - 1) * q),
}
_BLENDING: dict[str, Callable[[Any, Any], Any]] = {
    "linear": lambda n, q: (n - 1) * q,
    "midpoint": lambda n, q: (np.floor((n - 1) * q) + np.ceil((n - 1) * q)) / 2,
    "averaged_inverted_cdf": _halfway_at_steps,
    "interpolated_inverted_cdf": _between(0, 1),
    "hazen": _between(0.5, 0.5),
    "weibull": _between(0, 0),
    "median_unbiased": _between(1 / 3, 1 / 3),
    "normal_unbiased": _between(3 / 8, 3 / 8),
}


class _Sample:
    """The values along some axes, for each place on the others. `count` is how many there are to choose from."""

    def __init__(self, a: Any, axis: Any, skips_nan: bool) -> None:
        self.x = x = traced(a)
        self._over = over = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(static(axis), x.ndim)
        self.shape = tuple(size for each, size in enumerate(x.sizes) if each not in over)
        self._lines, self._axis = x, over[0] if len(over) == 1 else len(self.shape)
        length = shapes.count([x.sizes[each] for each in over])
        if len(over) != 1:
            moved = rearranged(np.moveaxis, x, sorted(over), range(-len(over), 0))
            self._lines = array(graph.reshape(moved.node, (*self.shape, length)))
        self._is_inexact, self._skips_nan = kind_of(x.dtype) in "fc", skips_nan
        self.count = (x == x).sum(over) if skips_nan and self._is_inexact else traced(size_operand(length))

    def at(self, *ranks: Any) -> Any:
        """The values with so many before them, or the nearest, stacked. Ranks may have further axes in front."""
        shape = (len(ranks), *shapes.common(ranks[0].sizes, self.shape))
        stacked: Any = np.stack([array(graph.broadcast(each.astype(INT64).node, shape[1:])) for each in ranks])
        wanted = np.maximum(np.minimum(stacked, self.count - 1), 0).node
        flat = array(graph.reshape(wanted, (shapes.count(shape[: len(shape) - len(self.shape)]), *self.shape)))
        found = ranked(self._lines, rearranged(np.moveaxis, flat, 0, self._axis), self._axis)
        return array(graph.reshape(rearranged(np.moveaxis, found, self._axis, 0).node, shape))

    def finish(self, values: Any, dtype: DType, keepdims: Any, out: Any) -> Traced:
        values = values.astype(dtype)
        if kind_of(dtype) in "fc":
            if self._is_inexact and not self._skips_nan:
                values = np.where((self.x != self.x).any(self._over), np.nan, values)
            values = np.where(self.count == 0, np.nan, values)
        shape = values.sizes
        if static(keepdims):
            kept = (1 if each in self._over else size for each, size in enumerate(self.x.sizes))
            shape = (*shape[: len(shape) - len(self.shape)], *kept)
        if out is not None and not has_shape(out, shape):
            raise ValueError(f"out must be an array of shape {shapes.examples(shape)}")
        return result(graph.reshape(values.node, shape), out)

    def dtype(self, function: Callable[..., Any], *args: Any, **options: Any) -> DType:
        """That of NumPy's result. It also raises NumPy's errors."""
        with warnings.catch_warnings(action="ignore"):
            probe = np.ones(int(0 not in self._lines.sizes[self._axis :][:1]), self.x.dtype)
            return supported(np.asarray(function(probe, *args, **options)).dtype)


def _median(
    function: Any, a: Any, axis: Any = None, out: Any = None, overwrite_input: Any = False, keepdims: Any = False
) -> Traced:
    sample = _Sample(a, axis, function is np.nanmedian)
    dtype, count = sample.dtype(function), sample.count
    is_odd = count.node.op is graph.MicroOp.CONST and count.node.arg % 2
    middle = sample.at(count // 2) if is_odd else sample.at((count - 1) // 2, count // 2)
    low, high = (each.astype(computed_dtype(dtype)) for each in (middle[0], middle[-1]))
    return sample.finish(np.where(count % 2 == 1, low, (low + high) / 2), dtype, keepdims, out)


def _fractions(q: Any, whole: int) -> Any:
    message = f"{'Percentiles' if whole > 1 else 'Quantiles'} must be in the range [0, {whole}]"
    given = traced(q)
    if is_number(q) or (isinstance(q, list | tuple) and all(type(each) in (int, float) for each in q)):
        if not all(0 <= each <= whole for each in ([q] if is_number(q) else q)):
            raise ValueError(message)
    else:
        current().raise_if((~((given >= 0) & (given <= whole))).any().node, BadValueError, message)
    return given / whole


def _quantile(
    function: Any,
    a: Any,
    q: Any,
    axis: Any = None,
    out: Any = None,
    overwrite_input: Any = False,
    method: Any = "linear",
    keepdims: Any = False,
    *,
    weights: Any = None,
) -> Traced:
    if weights is not None:
        unsupported(f"np.{function.__name__} with weights", "use np.argsort, np.cumsum and np.searchsorted")
    sample = _Sample(a, axis, function in (np.nanquantile, np.nanpercentile))
    like = q.__class__(0) if weak(q) else np.zeros([1] * traced(q).ndim, traced(q).dtype)
    dtype = sample.dtype(function, like, method=method)
    q = _fractions(q, 100 if function in (np.percentile, np.nanpercentile) else 1)
    q = array(graph.reshape(q.node, (*q.sizes, *[1] * len(sample.shape))))
    place = (_PICKING | _BLENDING)[method](sample.count.astype(q.dtype), q)
    takes_one = method in _PICKING or (
        method == "linear" and function is np.quantile and np.asarray(like).dtype.kind != "f"
    )
    if takes_one:
        return sample.finish(sample.at(place)[0], dtype, keepdims, out)
    rank = np.floor(place)
    low, high = sample.at(rank, rank + 1)
    share, gap = place - rank, (high - low).astype(dtype)
    blend = np.where(share < 0.5, low + gap * share.astype(dtype), high - gap * (1 - share).astype(dtype))
    return sample.finish(blend, dtype, keepdims, out)


TABLE: Table = {
    **{each: functools.partial(_median, each) for each in (np.median, np.nanmedian)},
    **{
        each: functools.partial(_quantile, each)
        for each in (np.quantile, np.nanquantile, np.percentile, np.nanpercentile)
    },
}
