"""`attention`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ckw.errors import ArgumentError
from ckw.fusion.algorithms.sweeps import decoding, groups, panels
from ckw.fusion.algorithms.sweeps.folds import Softmax
from ckw.fusion.algorithms.sweeps.sweep import Hidden, Pair, Point, Sweep
from ckw.fusion.api import operator, reindex
from ckw.fusion.graph import shapes
from ckw.ir.sizes import example, plain
from ckw.ir.types import computed_dtype, kind_of
from ckw.ops import checks
from ckw.ops.checks import Array, described
from ckw.writer import api as ckw


def _check(q: Array, k: Array, v: Array) -> None:
    checks.floating(q=q, k=k, v=v)
    three = f"'q' is {described(q)}, 'k' is {described(k)} and 'v' is {described(v)}"
    if min(q.ndim, k.ndim, v.ndim) < 2:
        raise ArgumentError(f"{three}; each needs the shape (..., length, features)")
    if not q.dtype == k.dtype == v.dtype:
        raise ArgumentError(f"{three}; they must have one dtype")
    if not checks.same(checks.shape(q)[-1:], checks.shape(k)[-1:]):
        raise ArgumentError(f"{three}; 'q' and 'k' must have as many features")
    if not checks.same(checks.shape(k)[-2:-1], checks.shape(v)[-2:-1]):
        raise ArgumentError(f"{three}; 'k' and 'v' must have one length")
    try:
        shapes.common(*(each.sizes[:-2] for each in (q, _for_each_head(k, q), _for_each_head(v, q))))
    except ValueError:
        raise ArgumentError(
            f"{three}; their leading axes must broadcast, except that the heads of 'k' and 'v' may divide those of 'q'"
        ) from None


def _group(x: Array, q: Array) -> Any:
    """How many heads of `q` share each of `x`, if broadcasting does not see to that."""
    own, heads = (checks.shape(each)[-3] if each.ndim > 2 else 1 for each in (x, q))
    return heads // own if 1 < example(own) < example(heads) and heads % own == 0 else None


def _for_each_head(x: Array, q: Array) -> Array:
    if (group := _group(x, q)) is None:
        return x
    group = int(group)
    return reindex(x, (*x.shape[:-3], q.shape[-3], *x.shape[-2:]), lambda *at: (*at[:-3], at[-3] // group, *at[-2:]))


def _factor(q: Array, scale: Any) -> Array:
    if scale is None:
        scale = 1 / math.sqrt(q.shape[-1]) if q.shape[-1] else 1
    number = checks.as_array(scale)
    if number.ndim or kind_of(number.dtype) not in "fiu":
        raise ArgumentError(f"'scale' is {described(number)}; expected a real number")
    return scale if isinstance(scale, int | float) and not isinstance(scale, np.generic) else number.astype(_wide(q))


def _wide(x: Array) -> np.dtype[Any]:
    return computed_dtype(x.dtype)


def _masked(scores: Any, mask: Any) -> Any:
    """For arrays and tiles alike."""
    return np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask.astype(scores.dtype)


def _weights(q: Array, k: Array, mask: Array, causal: bool, scale: Any) -> Array:
    scores = q.astype(_wide(q)) @ k.astype(_wide(k)).mT * _factor(q, scale)
    rows, keys = scores.shape[-2:]
    scores = scores if mask is None else _masked(scores, mask)
    if causal:
        # Unlike `np.tri`, this makes no array as it is traced.
        hidden = reindex(np.ones(1, bool), (rows, keys), lambda i, j: np.minimum(i - j + (keys - rows), 0)) == 0
        scores = np.where(hidden, -np.inf, scores)
    peak = scores.max(axis=-1, keepdims=True, initial=-np.inf)
    powers = np.exp(scores - np.where(peak == -np.inf, 0, peak))
    total = powers.sum(axis=-1, keepdims=True)
    return powers * (1 / np.where(total == 0, 1, total))


@operator(inputs=("q", "k", "v", "mask", "scale"))
def attention(q: Array, k: Array, v: Array, mask: Array = None, *, causal: bool = False, scale: Any = None) -> Array:
    """`softmax(q @ k.mT * scale + mask) @ v`, for arrays of shape (..., heads, length, features).

    `k` and `v` may have fewer heads, each shared by neighbours in `q`. A boolean `mask` is True where a key is seen.
    With `causal`, the last query sees every key, and each before it one fewer. A query that sees none gives zeros.

    >>> x = np.float32([[0, 0], [0, 0], [0, 0]])
    >>> attention(x, x, np.float32([[2], [4], [9]]), causal=True).round(3).tolist()
    [[2.0], [3.0], [5.0]]
    """
    _check(q, k, v)
    k, v = _for_each_head(k, q), _for_each_head(v, q)
    if mask is not None:
        checks.given(mask=mask)
        scores = (*shapes.common(q.sizes[:-2], k.sizes[:-2], v.sizes[:-2]), q.sizes[-2], k.sizes[-2])
        if kind_of(mask.dtype) not in "bf" or not shapes.fits(mask.sizes, scores):
            wanted = list(shapes.examples(scores))
            raise ArgumentError(f"'mask' is {described(mask)}; expected bools or floats that broadcast to {wanted}")
    return (_weights(q, k, mask, checks.flag("causal", causal), scale) @ v.astype(_wide(v))).astype(q.dtype)


@attention.gradient
def _from_the_weights(g: Array, q: Array, k: Array, v: Array, mask: Array, scale: Array, *, causal: bool) -> Any:
    """The fuser makes a sweep of each product here, which computes the weights again."""
    dtype, keys, values = _wide(q), _for_each_head(k, q), _for_each_head(v, q)
    weights, g = _weights(q, keys, mask, causal, scale), g.astype(dtype)
    wide = [each.astype(dtype) for each in (q, k, v)]
    centre = (g * attention(wide[0], wide[1], wide[2], mask, causal=causal, scale=scale)).sum(axis=-1, keepdims=True)
    of_scores = weights * (g @ values.astype(dtype).mT - centre)
    of_q, factor = of_scores @ keys.astype(dtype), _factor(q, scale)

    def gathered(each: Array, x: Array) -> Array:
        group = _group(x, q)
        return each if group is None else each.reshape(*each.shape[:-3], x.shape[-3], -1, *x.shape[-2:]).sum(axis=-3)

    of_k, of_v = gathered(of_scores.mT @ wide[0], k), gathered(weights.mT @ g, v)
    return of_q * factor, of_k * factor, of_v, of_scores, (of_q * wide[0]).sum()


def _sweep(q: Any, k: Any, v: Any, mask: Any, scale: Any, out: Any, causal: bool) -> Sweep:
    dtype, diagonal = _wide(q), k.dim(-2) - q.dim(-2)

    def score(point: Point) -> ckw.Tile:
        usual = 1 / ckw.sqrt(ckw.maximum(ckw.zeros((), dtype) + q.dim(-1), 1))
        scores = point.products[0] * (usual if scale is None else ckw.array(point.extras[-1], dtype))
        scores = scores if mask is None else _masked(scores, point.extras[0])
        return ckw.where(point.at[-1] <= point.at[-2] + diagonal, scores, -math.inf) if causal else scores

    if mask is not None:  # A dynamic size of 1 broadcasts too.
        sizes = zip(mask.shape[::-1], (k.dim(-2), q.dim(-2)), strict=False)
        ones = [
            mask.ndim - 1 - at for at, (own, whole) in enumerate(sizes) if plain(own) != plain(whole) and own != whole
        ]
        strides = [0 if axis in ones else mask.stride(axis) for axis in range(mask.ndim)]
        mask = mask.as_strided(mask.shape, strides) if ones else mask
    hidden = Hidden(diagonal, lambda _: ckw.full((), -math.inf, dtype)) if causal else None
    fold = Softmax(dtype, zero_if_empty=True)
    return Sweep([Pair(q, k, dtype)], [each for each in (mask, scale) if each is not None], score, fold, out, v, hidden)


def _register(name: str, write: Callable[[ckw.KernelWriter, Sweep], None], **declared: Any) -> None:
    @attention.implementation(name, takes_empty=True, **declared)
    def _(w: ckw.KernelWriter, *inputs: Any, **options: Any) -> None:
        write(w, _sweep(*inputs, **options))


def _fits(q: Array, k: Array, v: Array, *_: Any, **__: Any) -> bool:
    return panels.fits([q.shape[-1]], v.shape[-1], _wide(q), q.target)


_register("panels", panels.write, paths=("cpu",), serves=_fits, priority=1)
_register("groups", groups.write, paths=("gpu", "portable"), priority=1)
_register("decoding", decoding.write, serves=lambda q, *_, **__: decoding.suits(q.shape[-2]), priority=2)
