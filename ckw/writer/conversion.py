"""Casts that saturate or round in a chosen direction, and bit casts."""

from __future__ import annotations

import numpy as np

from ckw.errors import TraceError
from ckw.ir import build
from ckw.ir.build import binary, cast, less, select
from ckw.ir.node import Node, const
from ckw.ir.ops import Function, Op
from ckw.ir.pairs import interleaved, paired
from ckw.ir.types import BOOL, I64, INDEX, SIGNED, U8, Type

# OpenCL's suffixes, and NumPy's names for the same.
_ROUNDINGS = {"rte": "rint", "rtz": "trunc", "rtp": "ceil", "rtn": "floor", "nearest": "rint"}
_ROUNDINGS |= {name: name for name in _ROUNDINGS.values()}


def convert(node: Node, type: Type, saturate: bool, rounding: str | None) -> Node:
    if rounding is not None and rounding not in _ROUNDINGS:
        raise TraceError(f"rounding={rounding!r} is not known; use one of {', '.join(map(repr, _ROUNDINGS))}")
    mode = _ROUNDINGS.get(rounding or "")
    if node.type is type or BOOL in (node.type, type):
        return cast(node, type)
    if type.kind == "c":
        return build.pair(*(convert(each, type.part, saturate, rounding) for each in build.parts(node)))
    if node.type.kind == "c":
        return convert(build.parts(node)[0], type, saturate, rounding)
    node = cast(node, node.type.computed)
    if type.kind == "f":
        result = cast(node, type) if mode in (None, "rint") else _directed(node, type, mode)
        return _finite(result) if saturate else result
    if node.type.kind == "f" and mode not in (None, "trunc"):
        node = build.make(Op.CALL, node.type, (node,), Function(str(mode), getattr(np, str(mode))))
    return _saturated(node, type) if saturate else cast(node, type)


def _finite(node: Node) -> Node:
    largest = float(node.type.finfo.max)
    return cast(_clip(cast(node, node.type.computed), -largest, largest), node.type)


def _clip(node: Node, lo: float, hi: float) -> Node:
    return build.minimum(build.maximum(node, const(node.type, lo)), const(node.type, hi))


def _saturated(node: Node, type: Type) -> Node:
    source = node.type
    if source.kind != "f":
        return cast(_clip(node, max(source.lo, type.lo), min(source.hi, type.hi)), type)
    top = source.dtype.type(type.hi)
    exact = int(top) == type.hi
    number = select(build.equal(node, node), node, const(source, 0))
    result = cast(_clip(number, type.lo, top if exact else np.nextafter(top, 0)), type)
    return result if exact else select(build.less_equal(const(source, top), node), const(type, type.hi), result)


def _directed(node: Node, type: Type, mode: str | None) -> Node:
    """The nearest float, moved one step if it lies on the wrong side."""
    near, source = cast(node, type), node.type
    wide = cast(near, type.computed)
    back = cast(wide, source) if source.kind == "f" else _saturated(wide, source)
    above, below = less(node, back), less(back, node)
    if source.kind != "f":  # Saturation hides a result beyond the integer's range.
        above = binary(Op.OR, above, build.less_equal(const(wide.type, source.hi + 1), wide))
        below = binary(Op.OR, below, less(wide, const(wide.type, source.lo)))
    negative = less(node, const(source, 0))
    wrong = above if mode == "floor" else below if mode == "ceil" else select(negative, below, above)
    bits = SIGNED[type.size]
    away_from_zero = select(negative, above, below)
    step = select(wrong, select(away_from_zero, const(bits, 1), const(bits, -1)), const(bits, 0))
    return build.make(Op.BITCAST, type, (build.add(build.make(Op.BITCAST, bits, (near,)), step),))


def reinterpret(node: Node, lanes: int, type: Type) -> Node:
    """The bytes of a row, read as another type."""
    if node.type.kind == "c":
        return reinterpret(interleaved(node, lanes), 2 * lanes, type)
    if type.kind == "c":
        return paired(reinterpret(node, lanes, type.part), lanes * node.type.size // type.size)
    if type is BOOL:
        return cast(reinterpret(node, lanes, U8), BOOL)
    node = cast(node, {BOOL: U8, INDEX: I64}.get(node.type, node.type))
    if node.type.size == type.size:
        return build.make(Op.BITCAST, type, (node,))
    return build.regroup(node, lanes, type)
