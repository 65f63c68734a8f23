"""Arguments that are lengths or offsets, as sizes, and sizes as operands."""

from __future__ import annotations

from typing import Any

import numpy as np

from ckw.fusion import graph
from ckw.fusion.graph import Shape, shapes
from ckw.fusion.numpy import changing
from ckw.fusion.tracing.array import array, node_of
from ckw.fusion.tracing.numbers import as_number, as_size
from ckw.ir.sizes import Size, holds, is_local


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim > 0)


def as_sizes(value: Any) -> Shape:
    """One integer, or a sequence of them."""
    return tuple(map(as_size, value)) if is_sequence(value) else (as_size(value),)


def as_shape(value: Any) -> Shape:
    """A `shape` argument."""
    message = "negative dimensions are not allowed"
    given = [changing.positive(each, message, 0) if is_local(each) else each for each in as_sizes(value)]
    if not all(map(holds, given)):
        raise ValueError(message)
    return tuple(map(shapes.extent, given))


def size_operand(size: Size) -> Any:
    """A size as an operand of arithmetic on int64 arrays."""
    return size if isinstance(size, int) else array(node_of(as_number(size), graph.INT64))
