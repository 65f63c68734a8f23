"""NumPy's functions that take complex arrays apart. Those of a real array have their own meanings too."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ckw.fusion import graph
from ckw.fusion.tracing.array import Storage, Traced, as_copy, result, traced
from ckw.fusion.tracing.handlers import Table
from ckw.fusion.tracing.storage import PartLens


def _part(number: int, val: Traced) -> Any:
    if val.dtype.kind == "c":
        return result(graph.part(val.node, number)) if val.is_scalar else val.viewed(PartLens(val.sizes, None, number))
    if not number:
        return val
    zeros = Storage(graph.const(0, val.dtype, val.sizes), as_copy(val, "A"))
    return Traced(zeros, writeable=False, is_scalar=val.is_scalar)


def _angle(z: Any, deg: bool = False) -> Any:
    z = traced(z)
    radians = np.arctan2(z.imag if z.dtype.kind == "c" else 0, z.real)
    return radians * (180 / math.pi) if deg else radians


TABLE: Table = {
    np.real: functools.partial(_part, 0),
    np.imag: functools.partial(_part, 1),
    np.angle: _angle,
    np.iscomplexobj: lambda x: x.dtype.kind == "c",
    np.isrealobj: lambda x: x.dtype.kind != "c",
    np.iscomplex: lambda x: x.imag != 0,
    np.isreal: lambda x: x.imag == 0,
}
