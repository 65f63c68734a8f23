"""Random numbers as a function of a seed and a counter, by Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011)."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ckw.errors import TraceError
from ckw.ir.arguments import element_type
from ckw.ir.types import F32, F64, Type
from ckw.writer.math import cos, log, sin, sqrt
from ckw.writer.operands import as_tile
from ckw.writer.tile import Tile, TileLike
from ckw.writer.ufunc import builtin

_ROUNDS = 10
_MULTIPLIERS = np.uint32(0xD2511F53), np.uint32(0xCD9E8D57)
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def _high_half(a: np.uint32, b: np.uint32) -> int:
    return int(a) * int(b) >> 32


_mul_hi = builtin("mul_hi", _high_half)


def _integer(value: TileLike, role: str, dtype: DTypeLike) -> Tile:
    tile = as_tile(value)
    if not tile.type.is_integer:
        raise TraceError(f"a random {role} must be an integer, not {tile.dtype}; convert it with .astype() or .view()")
    return tile.astype(dtype)


def philox(key: Sequence[TileLike], counter: Sequence[TileLike]) -> tuple[Tile, ...]:
    """The generator itself: four uint32 words, from the two words of a key and the four of a counter.

    >>> [hex(word) for word in philox((0, 0), (0, 0, 0, 0))]
    ['0x6627e8d5', '0xe169c58d', '0xbc57ac4c', '0x9b00dbd8']
    """
    if not all(isinstance(words, tuple | list) for words in (key, counter)) or (len(key), len(counter)) != (2, 4):
        raise TraceError("philox takes a tuple of two words as its key, and one of four as its counter")
    keys = [_integer(word, "key", np.uint32) for word in key]
    a, b, c, d = (_integer(word, "counter", np.uint32) for word in counter)
    first, second = map(as_tile, _MULTIPLIERS)
    for done in range(_ROUNDS):
        low, high = (word + step * done % 2**32 for word, step in zip(keys, _KEY_STEPS, strict=True))
        a, b, c, d = _mul_hi(c, second) ^ b ^ low, c * second, _mul_hi(a, first) ^ d ^ high, a * first
    return a, b, c, d


def _words(seed: TileLike, counter: TileLike) -> Iterator[Tile]:
    """The endless stream of one seed and counter, each of which is taken as 64 bits."""
    key, count = _integer(seed, "seed", np.uint64), _integer(counter, "counter", np.uint64)
    for block in itertools.count():
        yield from philox((key, key >> 32), (count, count >> 32, block, 0))


def _uniforms(words: Iterator[Tile], type: Type) -> Iterator[Tile]:
    for word in words:
        if type is F32:
            yield (word >> 8).astype(np.int32).astype(np.float32) * 2.0**-24
        else:
            yield ((word >> 5).astype(np.float64) * 2.0**26 + (next(words) >> 6).astype(np.float64)) * 2.0**-53


def _normals(uniforms: Iterator[Tile]) -> Iterator[Tile]:
    """Box and Muller's transform."""
    for uniform in uniforms:
        radius, angle = sqrt(-2 * log(1 - uniform)), next(uniforms) * math.tau
        yield from (radius * cos(angle), radius * sin(angle))


def _float_type(dtype: DTypeLike) -> Type:
    if (type := element_type(dtype)) not in (F32, F64):
        raise TraceError(f"random floats are float32 or float64, not {type}; convert them with .astype()")
    return type


def _drawn(stream: Iterator[Tile], draws: int | None) -> Any:
    if draws is not None and (not isinstance(draws, int) or draws < 1):
        raise TraceError(f"draws={draws!r} is not a number of tiles; give a Python int of 1 or more")
    return next(stream) if draws is None else tuple(itertools.islice(stream, draws))


def bits(seed: TileLike, counter: TileLike, *, draws: int | None = None) -> Any:
    """A uint32 for each counter. With `draws`, a tuple of so many independent tiles, four of which cost as much as one.

    >>> hex(bits(0, 0))
    '0x6627e8d5'
    """
    return _drawn(_words(seed, counter), draws)


def uniform(seed: TileLike, counter: TileLike, dtype: DTypeLike = np.float32, *, draws: int | None = None) -> Any:
    """A float in [0, 1) for each counter. `draws` is as for `bits`.

    >>> round(float(uniform(0, 0)), 4)
    0.399
    """
    return _drawn(_uniforms(_words(seed, counter), _float_type(dtype)), draws)


def normal(seed: TileLike, counter: TileLike, dtype: DTypeLike = np.float32, *, draws: int | None = None) -> Any:
    """A float of mean 0 and variance 1 for each counter. `draws` is as for `bits`.

    >>> round(float(normal(0, 0)), 3)
    0.738
    """
    return _drawn(_normals(_uniforms(_words(seed, counter), _float_type(dtype))), draws)
