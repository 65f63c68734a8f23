"""NumPy's evenly spaced numbers, between bounds or in counts that are traced or dynamic."""

from __future__ import annotations

from typing import Any

import numpy as np

from ckw.fusion.graph import INT64
from ckw.fusion.mistakes import BadValueError
from ckw.fusion.numpy.elementwise import common_dtype
from ckw.fusion.numpy.lengths import as_shape, size_operand
from ckw.fusion.numpy.makers import counting
from ckw.fusion.numpy.views import rearranged
from ckw.fusion.tracing.array import array, node_of, result, supported
from ckw.fusion.tracing.handlers import Table
from ckw.fusion.tracing.trace import current


def _bounds(*given: Any) -> list[Any]:
    return [array(node_of(each, supported(common_dtype(*given, 1.0)))) for each in given]


def _places(num: Any, rank: int) -> tuple[Any, Any]:
    """Each number's position, along a first axis, and the last of those."""
    (count,) = as_shape([num])
    return counting((count, *[1] * rank)), array(node_of(size_operand(count - 1), INT64))


def _finished(values: Any, dtype: Any, axis: Any) -> Any:
    return rearranged(np.moveaxis, array(node_of(values, None if dtype is None else supported(dtype))), 0, axis)


def _linspace(
    start: Any, stop: Any, num: Any = 50, endpoint: Any = True, retstep: bool = False, dtype: Any = None, axis: Any = 0
) -> Any:
    """It has NumPy's bits."""
    low, high = _bounds(start, stop)
    at, last = _places(num, (span := high - low).ndim)
    gaps = last if endpoint else last + 1
    counted, divisor = at.astype(span.dtype), np.maximum(gaps, 1).astype(span.dtype)
    step = span / divisor
    values = np.where((step == 0).any(), counted / divisor * span, counted * step) + low
    values = np.where((at == last) & (last > 0), high, values) if endpoint else values
    values = _finished(np.floor(values) if np.dtype(dtype).kind in "iu" else values, dtype, axis)
    return (values, result(node_of(np.where(gaps > 0, step, np.nan)))) if retstep else values


def _logspace(
    start: Any, stop: Any, num: Any = 50, endpoint: Any = True, base: Any = 10.0, dtype: Any = None, axis: Any = 0
) -> Any:
    lifted = np.zeros(np.shape(base) if hasattr(base, "shape") else (), bool)
    return _finished(base ** _linspace(start + lifted if lifted.ndim else start, stop, num, endpoint), dtype, axis)


def _geomspace(start: Any, stop: Any, num: Any = 50, endpoint: Any = True, dtype: Any = None, axis: Any = 0) -> Any:
    low, high = (each.astype(np.result_type(each.dtype, np.dtype(dtype))) for each in _bounds(start, stop))
    current().raise_if(((low == 0) | (high == 0)).any().node, BadValueError, "Geometric sequence cannot include zero")
    sign = np.sign(low)
    low, high = low / sign, high / sign
    at, last = _places(num, max(low.ndim, high.ndim))
    values = np.where(at == 0, low, _logspace(np.log10(low), np.log10(high), num, endpoint))
    values = np.where((at == last) & (last > 0), high, values) if endpoint else values
    return _finished(values * sign, dtype, axis)


TABLE: Table = {np.linspace: _linspace, np.logspace: _logspace, np.geomspace: _geomspace}
