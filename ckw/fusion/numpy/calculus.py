"""NumPy's functions of sampled curves and of polynomials: differences, integrals and convolutions."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ckw.fusion import graph
from ckw.fusion.graph import shapes
from ckw.fusion.graph.indices import axes
from ckw.fusion.mistakes import BadValueError
from ckw.fusion.numpy.makers import TABLE as MAKE
from ckw.fusion.numpy.views import rearranged
from ckw.fusion.tracing.array import array, node_of, supported, traced, weak
from ckw.fusion.tracing.handlers import Table
from ckw.fusion.tracing.numbers import as_number, static
from ckw.fusion.tracing.trace import current
from ckw.ir.sizes import Size, holds, is_local, prefer
from ckw.ir.types import computed_dtype, kind_of

# Up to this many, a convolution's taps are written out, so that it fuses with the work round it.
_UNROLLED_TAPS = 16


def _require_length(x: Any, least: int, message: str) -> None:
    if is_local(x.sizes[0]):
        current().flow.require([x.sizes[0] - least], BadValueError, message)
    elif not holds(x.sizes[0] - least):
        raise ValueError(message)


def _even_slopes(f: Any, dx: Any, edge_order: int) -> list[Any]:
    """Along the first axis: at the start, inside and at the end."""
    inside = (f[2:] - f[:-2]) / (2.0 * dx)
    if edge_order == 1:
        return [(f[1:2] - f[:1]) / dx, inside, (f[-1:] - f[-2:-1]) / dx]
    first = -1.5 / dx * f[:1] + 2.0 / dx * f[1:2] + -0.5 / dx * f[2:3]
    return [first, inside, 0.5 / dx * f[-3:-2] + -2.0 / dx * f[-2:-1] + 1.5 / dx * f[-1:]]


def _uneven_slopes(f: Any, dx: Any, edge_order: int) -> list[Any]:
    """Those of the parabola through three neighbours."""

    def at_end(near: Any, far: Any, end: Any, middle: Any, other: Any) -> Any:
        span = near + far
        return -(near + span) / (near * span) * end + span / (near * far) * middle - near / (far * span) * other

    before, after = dx[:-1], dx[1:]
    span = before + after
    inside = -after / (before * span) * f[:-2] + (after - before) / (before * after) * f[1:-1]
    inside = inside + before / (after * span) * f[2:]
    if edge_order == 1:
        return [(f[1:2] - f[:1]) / dx[:1], inside, (f[-1:] - f[-2:-1]) / dx[-1:]]
    first = at_end(dx[:1], dx[1:2], f[:1], f[1:2], f[2:3])
    return [first, inside, -at_end(dx[-1:], dx[-2:-1], f[-1:], f[-2:-1], f[-3:-2])]


def _inexact(x: Any) -> Any:
    return x if kind_of(x.dtype) in "fc" else x.astype(np.float64)


def _slope(f: Any, axis: int, spacing: Any, edge_order: int) -> Any:
    f = np.moveaxis(f, axis, 0)
    _require_length(f, edge_order + 1, "the array is too short for a gradient: it needs edge_order + 1 elements")
    if weak(spacing) or not (spacing := traced(spacing)).ndim:
        pieces = _even_slopes(f, spacing, edge_order)
    elif shapes.same(spacing.sizes, f.sizes[:1]):
        pieces = _uneven_slopes(f, np.diff(_inexact(spacing))[:, *[None] * (f.ndim - 1)], edge_order)
    else:
        raise ValueError("distances must be scalars, or have one axis that matches the array's")
    return np.concatenate([np.moveaxis(each, 0, axis).astype(f.dtype) for each in pieces], axis)


def _gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    x = _inexact(traced(f))
    over = range(x.ndim) if axis is None else normalize_axis_tuple(static(axis), x.ndim)
    if len(varargs) < 2 and (not varargs or weak(varargs[0]) or not traced(varargs[0]).ndim):
        varargs = (varargs or (1.0,)) * len(over)
    if len(varargs) != len(over):
        raise TypeError("invalid number of arguments")
    if edge_order > 2:
        raise ValueError("'edge_order' greater than 2 not supported")
    slopes = tuple(_slope(x, *each, static(edge_order)) for each in zip(over, varargs, strict=True))
    return slopes[0] if len(slopes) == 1 else slopes


def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Any:
    y = traced(y)
    before = (slice(None),) * (at := normalize_axis_index(static(axis), y.ndim))
    if x is not None:
        x = traced(x)
        dx = np.diff(x)[:, *[None] * (y.ndim - 1 - at)] if x.ndim == 1 else np.diff(x, axis=static(axis))
    return (dx * (y[*before, 1:] + y[*before, :-1]) / 2.0).sum(static(axis))


def _ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    flat = traced(ary).flatten()
    parts = [traced(each).flatten() for each in (to_begin, flat[1:] - flat[:-1], to_end) if each is not None]
    return np.concatenate(parts, dtype=flat.dtype)


def _unwrap(p: Any, discont: Any = None, axis: Any = -1, *, period: Any = 2 * math.pi) -> Any:
    p = rearranged(np.moveaxis, p, axis, -1)
    steps = np.diff(p)
    is_whole = np.result_type(steps, period).kind in "iu"
    high = period // 2 if is_whole else period / 2
    wrapped = (steps + high) % period - high
    if not is_whole or period % 2 == 0:
        wrapped = np.where((wrapped == -high) & (steps > 0), high, wrapped)
    jumps = np.where(abs(steps) < (period / 2 if discont is None else discont), 0, wrapped - steps)
    return np.moveaxis(np.concatenate([p[..., :1].astype(jumps.dtype), p[..., 1:] + jumps.cumsum(-1)], -1), -1, axis)


def _sliding_sums(signal: Any, taps: Any, first: Size, count: Size, is_inside: bool) -> Any:
    """Element `i` is the sum of `signal[first + i + k] * taps[k]`, over the `k` for which there is such a product."""
    (size,), (width,) = signal.sizes, taps.sizes

    def terms(shape: Any, tap: Any) -> Any:
        at = axes(shape)[0] + tap + first
        factors = [graph.reindex(signal.node, shape, [at]), graph.reindex(taps.node, shape, [at * 0 + tap])]
        wanted = graph.test(shape, [] if is_inside else [at, size - 1 - at])
        return graph.select(wanted, graph.combine("prod", factors), graph.const(0, taps.dtype))

    if isinstance(width, int) and width <= _UNROLLED_TAPS:
        return array(graph.combine("sum", [terms((count,), tap) for tap in range(width)]))
    return array(graph.reduce("sum", terms((count, width), axes((count, width))[1]), [1]))


def _slide(flips: bool, a: Any, v: Any, mode: str) -> Any:
    a, v = (np.atleast_1d(traced(each)) if flips else traced(each) for each in (a, v))
    if a.ndim != 1 or v.ndim != 1:
        raise ValueError("each array must have one axis")
    for each in (a, v):
        _require_length(each, 1, "neither array may be empty")
    if mode not in ("full", "same", "valid"):
        raise ValueError(f"mode must be one of 'valid', 'same', or 'full', but is {mode!r}")
    final = supported(np.result_type(a.dtype, v.dtype))
    a, v = (each.astype(computed_dtype(final)) for each in (a, v if flips else v.conj()[::-1]))
    swaps = prefer(v.sizes[0] - a.sizes[0] - 1) if mode == "full" else not holds(a.sizes[0] - v.sizes[0])
    signal, taps = (v, a[::-1]) if swaps else (a, v[::-1])
    (size,), (width,) = signal.sizes, taps.sizes
    # A correlation with its longer array second is centred on the other side.
    before = {"full": width - 1, "same": (width - (swaps and not flips)) // 2, "valid": 0}[mode]
    count = {"full": size + width - 1, "same": size, "valid": size - width + 1}[mode]
    return _sliding_sums(signal, taps, -before, shapes.extent(count), mode == "valid").astype(final)


def _polyval(p: Any, x: Any) -> Any:
    p, x = traced(p), traced(x)
    total = np.zeros_like(x)
    for coefficient in p:
        total = total * x + coefficient
    return total


def _polyadd(combine: np.ufunc, a1: Any, a2: Any) -> Any:
    a, b = (np.atleast_1d(traced(each)) for each in (a1, a2))
    size = max(len(a), len(b))
    return combine(*(np.pad(each, (size - len(each), 0)) for each in (a, b)))


def _polyder(p: Any, m: Any = 1) -> Any:
    if m < 0:
        raise ValueError("Order of derivative must be positive (see polyint)")
    for _ in range(int(m)):
        p = p[:-1] * MAKE[np.arange](p.length() - 1, 0, -1)
    return p


def _vander(x: Any, N: Any = None, increasing: bool = False) -> Any:
    if (x := traced(x)).ndim != 1:
        raise ValueError("x must be a one-dimensional array or sequence.")
    x = x.astype(np.promote_types(x.dtype, int))
    count = as_number(x.sizes[0]) if N is None else N
    if N is None or not 0 < N <= _UNROLLED_TAPS:
        powers = x[:, None] ** MAKE[np.arange](count, dtype=np.uint32 if x.dtype.kind in "iu" else x.real.dtype)
    else:
        columns = [np.ones_like(x)]
        for _ in range(N - 1):
            columns.append(columns[-1] * x)
        powers = np.stack(columns, 1)
    return array(node_of(powers if increasing else powers[:, ::-1]))


def _sinc(x: Any) -> Any:
    angle = math.pi * traced(x)
    angle = np.where(angle == 0, np.finfo(angle.dtype).eps if angle.dtype.kind == "f" else 1e-20, angle)
    return np.sin(angle) / angle


TABLE: Table = {
    np.gradient: _gradient,
    np.trapezoid: _trapezoid,
    np.ediff1d: _ediff1d,
    np.unwrap: _unwrap,
    np.convolve: lambda a, v, mode="full": _slide(True, a, v, mode),
    np.correlate: lambda a, v, mode="valid": _slide(False, a, v, mode),
    np.polyval: _polyval,
    np.polyadd: functools.partial(_polyadd, np.add),
    np.polysub: functools.partial(_polyadd, np.subtract),
    np.polyder: _polyder,
    np.vander: _vander,
    np.sinc: _sinc,
}
