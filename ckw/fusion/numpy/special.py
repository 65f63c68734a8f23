"""SciPy's special functions, written with NumPy's. They go by name, since SciPy is not imported.

Where a function has cases, each is given operands that are harmless outside it, so that its gradient has no NaNs.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ckw.fusion.mistakes import ELSEWHERE, unsupported
from ckw.fusion.numpy.applied import apply
from ckw.fusion.tracing.array import result, traced
from ckw.fusion.tracing.handlers import Table
from ckw.writer import api as tiles

_LOG_ROOT_TAU = math.log(math.tau) / 2
_LARGE = 10  # From here on, Stirling's series is good to the last bit.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # The second, the fourth and so on.


def logistic(x: Any) -> Any:
    # The exponential never overflows, so neither does the gradient.
    small = np.exp(np.where(x < 0, x, -x))
    return np.where(x < 0, small, 1) / (1 + small)


def _logit(p: Any) -> Any:
    """Near a half, the odds are near 1 and have lost digits."""
    is_near, odds = abs(p - 0.5) < 0.25, p / (1 - p)
    return np.where(is_near, np.log1p((2 * p - 1) / (1 - p)), np.log(odds))


def _ndtr(x: Any) -> Any:
    return 0.5 * apply(tiles.erfc, x * -math.sqrt(0.5))


def _times_log(log: np.ufunc, x: Any, y: Any) -> Any:
    """0 where `x` is, unless `y` is a NaN."""
    is_moot = (x == 0) & ~np.isnan(y) & ~(np.isfinite(y) & (y.real > (0 if log is np.log else -1)))
    return x * log(np.where(is_moot, 1, y)) + 0


def _rel_entr(x: Any, y: Any) -> Any:
    is_plain = (x > 0) & (y > 0)
    a, b = np.where(is_plain, x, 1), np.where(is_plain, y, 1)
    ratio, info = a / b, np.finfo(x.dtype)
    is_usual, is_near = (ratio > info.tiny) & (ratio < np.inf), (ratio > 0.5) & (ratio < 2)
    logs = np.where(is_usual, np.log(np.where(is_usual, ratio, 1)), np.log(a) - np.log(b))
    logs = np.where(is_near, np.log1p(np.where(is_near, (a - b) / b, 0)), logs)
    found = np.where(is_plain | ((x == 0) & (y >= 0)), a * logs, np.inf)
    return np.where(np.isnan(x) | np.isnan(y), np.nan, found)


def _exprel(x: Any) -> Any:
    is_tiny = abs(x) < np.finfo(x.dtype).eps
    return np.where(is_tiny | (x == np.inf), 1 + x / 2, np.expm1(x) / np.where(is_tiny, 1, x))


def _series(coefficients: Sequence[float], x: Any) -> Any:
    """They start with the constant."""
    return functools.reduce(lambda total, each: total * x + each, coefficients[::-1])


def _zeta_less_one(power: int, terms: int = 20) -> float:
    """The rest of the sum is by the formula of Euler and Maclaurin."""
    rest = [
        number / math.factorial(2 * k) * math.prod(range(power, power + 2 * k - 1)) / terms ** (power + 2 * k - 1)
        for k, number in enumerate(_BERNOULLI, 1)
    ]
    return math.fsum([*(n**-power for n in range(2, terms)), (terms / (power - 1) + 0.5) * terms**-power, *rest])


@functools.cache
def _about_two(itemsize: int) -> list[float]:
    """Taylor's series for the logarithm of the gamma function. Within a half of 2, each term gains two bits."""
    return [0, 1 - np.euler_gamma, *((-1) ** k * _zeta_less_one(k) / k for k in range(2, 3 * itemsize + 3))]


def _reduced(z: Any) -> tuple[Any, Any, Any]:
    """For 0 <= z <= _LARGE, the gamma function is `exp(first) * second / third`."""
    whole = np.rint(z)
    t = z - whole
    above = functools.reduce(np.multiply, (np.where(whole > n, t + n, 1) for n in range(2, _LARGE)))
    below = np.where(whole > 1, 1, np.where(whole == 1, z, z * (z + 1)))
    return _series(_about_two(z.itemsize), t), above, below


def _stirling(z: Any) -> Any:
    """What the logarithm of the gamma function has beyond its leading terms."""
    inverse = 1 / z
    return _series([each / (2 * k * (2 * k - 1)) for k, each in enumerate(_BERNOULLI, 1)], inverse * inverse) * inverse


def _cases(x: Any) -> tuple[Any, Any, Any, Any]:
    """Whether its magnitude is small, and that as a small and as a large one. Last, its distance from an integer."""
    is_small = (z := abs(x)) < _LARGE
    return is_small, np.where(is_small, z, 1), np.where(is_small, _LARGE, z), np.where(x < 0, x - np.rint(x), 0.5)


def gammaln(x: Any) -> Any:
    is_small, small, large, part = _cases(x)
    near, above, below = _reduced(small)
    log = np.log(np.where(is_small, above * below, large))  # One of the two factors is 1.
    far = (large - 0.5) * (log - 1) + (_LOG_ROOT_TAU - 0.5) + _stirling(large)
    own = np.where(is_small, near + np.where(small < 1.5, -log, log), far)
    mirror = np.log(abs(np.sin(math.pi * part))) + np.log(np.where(x < 0, -x, 1)) - math.log(math.pi)
    return np.where(np.isinf(x), x, np.where(x < 0, -mirror - own, own))


def _gamma(x: Any) -> Any:
    is_small, small, large, part = _cases(x)
    near, above, below = _reduced(small)
    large = np.minimum(large, 25 * x.itemsize)  # Beyond this, the result is out of range.
    half = large ** (large / 2 - 0.25)
    first = np.where(is_small, np.exp(near) * above, half * np.exp(-large) * np.exp(_stirling(large) + _LOG_ROOT_TAU))
    second = np.where(is_small, 1 / below, half)
    sine = np.sin(math.pi * part) * (1 - 2 * (np.rint(x) % 2))
    mirrored = np.where(part == 0, np.nan, math.pi / sine / first / (np.where(x < 0, -x, 1) * second))
    return np.where(x == 0, 1 / np.where(x == 0, x, 1), np.where(x < 0, mirrored, first * second))


def digamma(x: Any) -> Any:
    z = np.where(x < 0, 1 - x, x)
    part, inverse = np.where(x < 0, x - np.rint(x), 0.5), 1 / (z + _LARGE)
    terms = _series([0, *(each / (2 * k) for k, each in enumerate(_BERNOULLI, 1))], inverse * inverse)
    own = np.log(z + _LARGE) - inverse / 2 - terms - sum(1 / (z + n) for n in range(_LARGE - 1, 0, -1)) - 1 / z
    return np.where(x < 0, np.where(part == 0, np.nan, own - math.pi / np.tan(math.pi * part)), own)


_ON_COMPLEX: dict[str, Callable[..., Any]] = {
    "xlogy": functools.partial(_times_log, np.log),
    "expm1": np.expm1,
}
_UFUNCS: dict[str, Callable[..., Any]] = {
    **_ON_COMPLEX,
    "xlog1py": functools.partial(_times_log, np.log1p),
    "log1p": np.log1p,
    "erf": functools.partial(apply, tiles.erf),
    "erfc": functools.partial(apply, tiles.erfc),
    "expit": logistic,
    "log_expit": lambda x: -np.logaddexp(0, -x),
    "logit": _logit,
    "ndtr": _ndtr,
    "entr": lambda x: np.where(x < 0, -np.inf, 0 - _times_log(np.log, x, abs(x))),
    "rel_entr": _rel_entr,
    "exprel": _exprel,
    "gammaln": gammaln,
    "gamma": _gamma,
    "psi": digamma,
    "cbrt": np.cbrt,
    "exp2": np.exp2,
    "exp10": lambda x: 10**x,
}


def composed(ufunc: np.ufunc) -> Callable[..., Any]:
    """What one of SciPy's ufuncs does to arrays of the dtype that it computes in."""
    name = ufunc.__name__
    if name not in _UFUNCS or getattr(sys.modules.get("scipy.special"), name, None) is not ufunc:
        unsupported(f"the ufunc {name}", ELSEWHERE)

    def function(*operands: Any) -> Any:
        if operands[0].dtype.kind == "c" and name not in _ON_COMPLEX:
            unsupported(f"scipy.special.{name} of complex numbers", ELSEWHERE)
        return _UFUNCS[name](*operands)

    return function


def _inexact(x: Any) -> Any:
    return x if (x := traced(x)).dtype.kind not in "biu" else x.astype(np.float64)


def _peak(x: Any, axis: Any) -> Any:
    """What to subtract so that no exponential overflows."""
    peak = x.real.max(axis, keepdims=True, initial=-np.inf)
    return np.where(np.isfinite(peak), peak, 0)


def _softmax(x: Any, axis: Any = None) -> Any:
    powers = np.exp((x := traced(x)) - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _log_softmax(x: Any, axis: Any = None) -> Any:
    x = traced(x).astype(np.promote_types(traced(x).dtype, np.float16))
    gaps = x - _peak(x, axis)
    return gaps - np.log(np.exp(gaps).sum(axis, keepdims=True))


def logsumexp(a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False) -> Any:
    x = np.atleast_1d(_inexact(a))
    if b is not None:
        x = np.where(b == 0, -np.inf, x.astype(np.result_type(x, b)))
    peak = _peak(x, axis)
    total = (np.exp(x - peak) * (1 if b is None else b)).sum(axis, keepdims=True)
    found = [np.log(abs(total) if return_sign else total) + peak, np.sign(total)]
    found = [each if keepdims else result(each.squeeze(axis).node) for each in found]
    return tuple(found) if return_sign else found[0]


def _normal(function: Callable[..., Any], x: Any, loc: Any = 0, scale: Any = 1) -> Any:
    """A method of `scipy.stats.norm`, which computes in float64."""
    scale = traced(scale).astype(np.float64)
    scale = np.where(scale > 0, scale, np.nan)
    return function((traced(x).astype(np.float64) - loc) / scale, scale)


_OF_NORMAL: dict[str, Callable[..., Any]] = {
    "cdf": lambda z, scale: _ndtr(z),
    "sf": lambda z, scale: _ndtr(-z),
    "pdf": lambda z, scale: np.exp(-z * z / 2) / math.sqrt(math.tau) / scale,
    "logpdf": lambda z, scale: -z * z / 2 - _LOG_ROOT_TAU - np.log(scale),
}

# Those that are written in Python, by the module that exports them, and their names there.
TABLE: Table = {
    ("scipy.special", "softmax"): _softmax,
    ("scipy.special", "log_softmax"): _log_softmax,
    ("scipy.special", "logsumexp"): logsumexp,
    **{
        ("scipy.stats", f"norm.{name}", ELSEWHERE): functools.partial(_normal, each)
        for name, each in _OF_NORMAL.items()
    },
}
