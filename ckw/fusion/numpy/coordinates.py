"""What the function given to `ckw.reindex` computes with."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ckw.fusion.graph.indices import Index, as_index, maximum, minimum
from ckw.fusion.mistakes import unsupported
from ckw.fusion.tracing.numbers import as_size
from ckw.ir.sizes import Size, equal

_ON_INDICES: dict[np.ufunc, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.negative: operator.neg,
    np.absolute: abs,
    np.maximum: lambda a, b: maximum(as_index(a), b),
    np.minimum: lambda a, b: minimum(as_index(a), b),
}


_SCALING = (np.multiply, np.floor_divide, np.remainder)


def term(value: Any) -> Index | Size | None:
    """A coordinate or an integer as part of an index."""
    if isinstance(value, Coordinate):
        return value.index
    return as_size(value) if isinstance(value, int | np.integer) else None


class Coordinate(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, index: Index) -> None:
        self.index = index

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None) -> Any:
        operands: list[Any] = [*map(term, inputs)]
        if ufunc is np.multiply and not isinstance(operands[0], Index):
            operands.reverse()
        scaled = ufunc not in _SCALING or not isinstance(operands[1], Index)
        if method != "__call__" or ufunc not in _ON_INDICES or not scaled or None in operands:
            unsupported(
                f"this np.{ufunc.__name__} of coordinates",
                "add and subtract them, use *, // and % with ints, or np.minimum, np.maximum, np.clip and abs",
            )
        if ufunc in _SCALING and equal(operands[1], 0):
            operands[1] = 0
        return Coordinate(_ON_INDICES[ufunc](*operands))

    def clip(self, min: Any = None, max: Any = None, out: None = None) -> Any:
        raised: Any = self
        raised = raised if min is None else np.maximum(raised, min)
        return raised if max is None else np.minimum(raised, max)
