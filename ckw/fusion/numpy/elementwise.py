"""Ufuncs, and NumPy's other functions that work element by element."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ckw.fusion import graph
from ckw.fusion.graph import BOOL, INT64, DType, GraphNode, MapFunction, layouts
from ckw.fusion.mistakes import BadValueError
from ckw.fusion.numpy.coordinates import Coordinate
from ckw.fusion.numpy.lengths import as_shape
from ckw.fusion.numpy.special import composed
from ckw.fusion.tracing.array import (
    Traced,
    array,
    as_copy,
    following,
    letter,
    node_of,
    result,
    supported,
    traced,
    weak,
)
from ckw.fusion.tracing.handlers import Table
from ckw.fusion.tracing.numbers import Number, as_number, is_on_device, static
from ckw.fusion.tracing.trace import current
from ckw.ir.arguments import element_type
from ckw.ir.types import BF16, kind_of
from ckw.writer.tile import UFUNCS

_COMPARISONS = frozenset({np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal})


def loop_dtypes(
    ufunc: np.ufunc, operands: list[Any], outs: tuple[Any, ...], dtype: Any, casting: Any
) -> tuple[DType, ...]:
    """Those that the ufunc takes its operands in and gives its results in."""
    kinds = [x.dtype if type(x) is Traced else x.__class__ for x in operands]
    for each in outs:
        kinds.append(None if each is None else each.dtype)
    return _resolved(ufunc, None if dtype is None else np.dtype(dtype), casting, *kinds)


@functools.lru_cache(maxsize=4096, typed=True)
def _resolved(ufunc: np.ufunc, dtype: DType | None, casting: Any, *kinds: Any) -> tuple[DType, ...]:
    options: Any = {} if dtype is None else {"signature": (*[None] * ufunc.nin, *[dtype] * ufunc.nout)}
    return tuple(map(supported, ufunc.resolve_dtypes(kinds, casting=casting, **options)))


def _compared(value: Any, dtype: DType) -> GraphNode:
    """A Python int is compared by value, even if the other side's dtype cannot hold it."""
    if not weak(value) or kind_of(dtype) in "fc":
        return node_of(value, dtype)
    if is_on_device(value):
        return node_of(value, INT64)
    if type(value) is not Number and dtype.kind != "b" and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
        return node_of(value, dtype)
    return node_of(
        value, INT64 if -(2**63) <= value < 2**63 else np.dtype(np.uint64 if 0 < value < 2**64 else np.float32)
    )


def _refuse_negative_powers(base: Any, exponent: Any, where: Any) -> None:
    message = "integers to negative integer powers are not allowed"
    if weak(exponent):
        if is_on_device(is_negative := exponent < 0):
            current().raise_if(node_of(is_negative), BadValueError, message)
        elif is_negative:
            raise ValueError(message)
    elif exponent.dtype.kind == "i" and (weak(base) or 0 not in base.sizes):
        current().raise_if(node_of(np.logical_and(exponent < 0, where).any()), BadValueError, message)


def call(
    ufunc: np.ufunc, *inputs: Any, out: Any = None, where: Any = True, dtype: Any = None, casting: str = "same_kind"
) -> Any:
    special = None if ufunc in UFUNCS else composed(ufunc)
    if type(inputs[-1]) is Coordinate:
        return NotImplemented
    operands = [each if type(each) is Traced or weak(each) else traced(each) for each in inputs]
    outs = out or (None,) * ufunc.nout
    loop = loop_dtypes(ufunc, operands, outs, dtype, casting)
    if ufunc is np.power and loop[1].kind == "i":
        _refuse_negative_powers(operands[0], operands[1], where)
    convert = _compared if ufunc in _COMPARISONS else node_of
    nodes = [*map(convert, operands, loop)]
    whole = special and node_of(special(*map(array, nodes)), loop[-1])
    if out is None and ufunc.nout == 1:
        node = whole or graph.apply(MapFunction(ufunc), loop[-1], *nodes)
        return result(node, None, following(node.shape, *operands))
    results = []
    for number, (target, own) in enumerate(zip(outs, loop[ufunc.nin :], strict=True)):
        node = whole or graph.apply(MapFunction(ufunc, output=number if ufunc.nout > 1 else None), own, *nodes)
        if where is not True and isinstance(target, Traced):
            node = graph.select(node_of(where, BOOL), graph.cast(node, target.dtype), target.node)
        results.append(result(node, target, following(node.shape, *operands)))
    return tuple(results) if ufunc.nout > 1 else results[0]


def _ufunc_outer(ufunc: np.ufunc, a: Any, b: Any, **options: Any) -> Any:
    a, b = traced(a), traced(b)
    return ufunc(a.reshape(a.sizes + (1,) * b.ndim), b, **options)


def common_dtype(*values: Any) -> DType:
    def described(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return traced(value).dtype
        return value.__class__(0) if type(value) is Number else value.dtype if isinstance(value, Traced) else value

    return np.result_type(*map(described, values))


def _where(condition: Any, *sides: Any) -> Any:
    if not sides:
        return np.nonzero(condition)
    if len(sides) != 2:
        raise ValueError("either both or neither of x and y should be given")
    sides = tuple(each if weak(each) else traced(each) for each in sides)
    dtype = supported(common_dtype(*sides))
    # NumPy wraps a Python int here, where a ufunc would refuse it.
    a, b = (graph.cast(node_of(each, None if dtype.kind in "iu" else dtype), dtype) for each in sides)
    node = graph.select(node_of(condition := traced(condition), BOOL), a, b)
    return array(node, following(node.shape, condition, *sides))


def _clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None) -> Any:
    x = traced(a)
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if x.dtype.kind in "iu" and not is_on_device(low) and not is_on_device(high):
        low = None if low.__class__ is int and low <= np.iinfo(x.dtype).min else low
        high = None if high.__class__ is int and high >= np.iinfo(x.dtype).max else high
    limits = [
        (kind, each if weak(each) else traced(each)) for kind, each in (("max", low), ("min", high)) if each is not None
    ]
    dtype = supported(common_dtype(x, *(each for _, each in limits)))
    if len(limits) == 2 and element_type(dtype) is BF16:  # ml_dtypes has no clip of its own.
        dtype = BF16.computed.dtype
    node = node_of(x, dtype)
    for kind, limit in limits:
        node = graph.combine(kind, [node, node_of(limit, dtype)])
    return result(node, out, following(node.shape, x, *(each for _, each in limits)))


def _round(a: Any, decimals: int = 0, out: Any = None) -> Any:
    x, decimals = traced(a), static(decimals)
    scale = 10.0 ** abs(decimals)
    if x.dtype.kind == "c":
        return result(graph.pair(*(_round(each, decimals).node for each in (x.real, x.imag))), out, as_copy(x))
    if x.dtype.kind in "iu" and decimals >= 0:
        return result(x.node, out, as_copy(x))
    rounded = (
        np.rint(x) if decimals == 0 else np.rint(x * scale) / scale if decimals > 0 else np.rint(x / scale) * scale
    )
    steps = as_copy(x, "A") if decimals else following(x.sizes, x)
    return result(node_of(rounded, x.dtype if x.dtype.kind in "iu" else None), out, steps)


def _nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    x = _copy(x) if copy or x.is_scalar else x
    if x.dtype.kind == "c":
        x.assign(graph.pair(*(_nan_to_num(each, True, nan, posinf, neginf).node for each in (x.real, x.imag))))
    elif np.issubdtype(x.dtype, np.floating):  # NumPy leaves bfloat16 as it is.
        node = x.node
        largest = float(np.finfo(x.dtype).max)
        for found, value, usual in (
            (np.isnan(x), nan, 0),
            (x == np.inf, posinf, largest),
            (x == -np.inf, neginf, -largest),
        ):
            node = graph.select(found.node, node_of(usual if value is None else value, x.dtype), node)
        x.assign(node)
    return x if x.sizes else x[()]


def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    a, b = a if weak(a) else traced(a), b * 1.0 if weak(b) else traced(b) * 1.0
    close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return close | np.isnan(a) & np.isnan(b) if equal_nan else close


def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    chosen = array(node_of(default, supported(common_dtype(*choicelist, default))))
    for condition, choice in reversed([*zip(condlist, choicelist, strict=True)]):
        chosen = _where(condition, choice, chosen)
    return array(chosen.node)


def _astype(x: Any, dtype: Any, *, copy: bool = True) -> Any:
    return x.astype(dtype, copy=copy)


def _copy(a: Any, order: str = "K") -> Any:
    order, node = letter(a, order), a.node
    if order == "F":
        return _copy(array(a.T.node), "C").T
    moves = order == "C" and layouts.dense(a.sizes, current().strides(node)) != layouts.dense(a.sizes)
    return array(graph.copy(node) if moves else node, as_copy(a, order))


def _copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    if not np.can_cast(own := common_dtype(dst, src) if weak(src) else traced(src).dtype, dst.dtype, casting):
        raise TypeError(f"cannot cast from {own} to {dst.dtype} according to the rule {casting!r}")
    result(graph.select(node_of(where, BOOL), node_of(src, dst.dtype), node_of(dst)), dst)


def _full_like(
    a: Any, fill_value: Any, dtype: Any = None, order: str = "K", subok: bool = True, shape: Any = None
) -> Any:
    size = a.sizes if shape is None else as_shape(shape)
    filled = array(graph.const(0, supported(a.dtype if dtype is None else dtype), size))
    filled.assign(node_of(fill_value, filled.dtype))
    order = letter(a, order)
    return array(filled.node, as_copy(a, "C" if order == "K" and len(size) != a.ndim else order, size))


def _equals_infinity(infinity: float, x: Any) -> Any:
    if x.dtype.kind == "c":
        raise TypeError(f"the sign of an infinite {x.dtype} is ambiguous")
    return x == infinity


def _filled_with(value: int, a: Any, *args: Any, **options: Any) -> Any:
    return _full_like(a, value, *args, **options)


TABLE: Table = {
    (np.ufunc, "__call__"): call,
    (np.ufunc, "outer"): _ufunc_outer,
    np.result_type: common_dtype,
    np.where: _where,
    np.clip: _clip,
    np.round: _round,
    np.around: _round,
    np.nan_to_num: _nan_to_num,
    np.isclose: _isclose,
    np.select: _select,
    np.astype: _astype,
    np.copy: _copy,
    np.copyto: _copyto,
    np.full_like: _full_like,
    np.zeros_like: functools.partial(_filled_with, 0),
    np.empty_like: functools.partial(_filled_with, 0),
    np.ones_like: functools.partial(_filled_with, 1),
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: a.size if axis is None else as_number(a.sizes[axis]),
    np.fix: np.trunc,
    np.isposinf: functools.partial(_equals_infinity, np.inf),
    np.isneginf: functools.partial(_equals_infinity, -np.inf),
}
