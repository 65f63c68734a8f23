"""Fits the math templates' polynomials: `python -m tests.templates.fit` rewrites `ckw/templates/math/constants.j2`."""

import itertools
import textwrap
from pathlib import Path

import mpmath as mp
import numpy as np

mp.mp.dps = 80
TABLE = Path(__file__).parents[2] / "ckw/templates/math/constants.j2"
GRID = 300
LN2, ROOT2 = mp.log(2), mp.sqrt(2)


def remez(points, values, weights, terms):
    """The coefficients, lowest first, with the least greatest weighted error on these points."""
    chosen = [round(k * (len(points) - 1) / terms) for k in range(terms + 1)]
    for _ in range(30):
        rows = [[points[i] ** k for k in range(terms)] + [(-1) ** n / weights[i]] for n, i in enumerate(chosen)]
        *found, level = mp.lu_solve(mp.matrix(rows), [values[i] for i in chosen])
        errors = [(mp.polyval(found[::-1], x) - y) * w for x, y, w in zip(points, values, weights, strict=True)]
        sizes = [abs(error) for error in errors]
        if max(sizes) < 1.02 * abs(level):
            return found, max(sizes)
        runs = itertools.groupby(range(len(points)), lambda i, errors=errors: errors[i] > 0)
        chosen = [max(run, key=sizes.__getitem__) for _, run in runs]
        while len(chosen) > terms + 1:
            chosen.pop(0 if sizes[chosen[0]] < sizes[chosen[-1]] else -1)
    raise ArithmeticError("the fit does not settle")


def fit(dtype, terms, low, high, whole, rest=lambda x: 0, factor=lambda x: 1, scale=None):
    """P, such that `rest + factor * P` is `whole`, with errors measured against `scale` (by default, `whole`).

    The lowest coefficients matter most, so each is rounded in turn and the others make up for it.
    """
    points = [low + (high - low) * mp.sin(mp.pi * (k + 0.5) / (2 * GRID)) ** 2 for k in range(GRID)]
    values = [(whole(x) - rest(x)) / factor(x) for x in points]
    weights = [abs(factor(x) / (scale or whole)(x)) for x in points]
    found, error = remez(points, values, weights, terms)
    for k in range(3 if low >= 0 else 0):
        found[k] = mp.mpf(float(dtype(found[k])))
        values = [(y - found[k]) / x for x, y in zip(points, values, strict=True)]
        weights = [w * x for x, w in zip(points, weights, strict=True)]
        if k + 1 < terms:
            found[k + 1 :], error = remez(points, values, weights, terms - k - 1)
    print(f"{terms} terms, {float(error / np.finfo(dtype).eps):.3f} eps")
    return found


def polynomials(dtype):
    single = dtype is np.float32

    def series(terms, *args, **options):
        return fit(dtype, terms[not single], *args, **options)

    def odd(terms, reach, function):
        """`function(x)` is x + x^3 P(x^2)."""
        return series(terms, 0, reach**2, lambda z: function(mp.sqrt(z)) / mp.sqrt(z), lambda z: 1, lambda z: z)

    def erfc_ratio(u):
        x = 2 * (0.5 + u) / (0.5 - u)
        return mp.erfc(x) * mp.exp(x * x) / (0.5 - u)

    def log_series(z):
        return 2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z)

    near, quarter, ratio = LN2 / 2 * 1.001, mp.pi / 4 * 1.02, (ROOT2 - 1) / (ROOT2 + 1)
    erf_end, erfc_end = (4, 10.2) if single else (6, 27.4)
    yield "exp", series((5, 10), -near, near, mp.expm1, lambda r: r, lambda r: r * r)
    yield "exp2", series((6, 11), -0.5, 0.5, lambda f: 2**f - 1, factor=lambda f: f)
    if single:
        yield "log", fit(dtype, 8, 1 / ROOT2 - 1, ROOT2 - 1, mp.log1p, lambda f: f - f * f / 2, lambda f: f**3)
        yield "pow", fit(dtype, 4, 0, ratio**2, log_series, lambda z: 2, lambda z: z)
    else:
        yield "log", fit(dtype, 7, 0, ratio**2, log_series, lambda z: 2, lambda z: z)
        yield "pow", fit(dtype, 7, 0, ratio**2, log_series, lambda z: 2 + 2 * z / 3, lambda z: z * z)
    yield "sin", odd((3, 6), quarter, mp.sin)
    yield "cos", series((3, 6), 0, quarter**2, lambda z: mp.cos(mp.sqrt(z)), lambda z: 1 - z / 2, lambda z: z * z)
    yield "asin", odd((5, 12), 0.5, mp.asin)
    yield "atan", odd((8, 20), 1, mp.atan)
    yield "sinh", odd((3, 7), 1, mp.sinh)
    yield "cbrt", series((4, 10), 1 / ROOT2 - 1, ROOT2 - 1, lambda f: mp.cbrt(1 + f))
    yield "erf", series(
        (8, 22), 0, erf_end, lambda x: mp.log(mp.erfc(x), 2), factor=lambda x: x,
        scale=lambda x: mp.erf(x) / mp.erfc(x) / LN2,
    )  # fmt: skip
    yield "erfc", series((9, 23), -0.5, erfc_end / (erfc_end + 2) - 0.5, erfc_ratio, lambda u: 1, lambda u: u + 0.5)


def pieces(value, *bits):
    """Numbers of these many bits that add up to `value`, then what is left."""
    for count in bits:
        unit = mp.mpf(2) ** (mp.frexp(value)[1] - count)
        yield (piece := mp.floor(value / unit) * unit)
        value -= piece
    yield value


def constants(dtype):
    digits = np.finfo(dtype).nmant + 1
    half = digits // 2
    yield "ln2", pieces(LN2, digits - np.finfo(dtype).nexp)
    yield "log10_2", pieces(mp.log10(2), half)
    yield "log2_e", pieces(1 / LN2, half)
    yield "log10_e", pieces(mp.log10(mp.e), half)
    yield "half_pi", pieces(mp.pi / 2, digits, digits)
    yield "short_half_pi", pieces(mp.pi / 2, *[half] * 4)
    yield from polynomials(dtype)


def spelled(dtype):
    for name, numbers in constants(dtype):
        yield name, [str(dtype(number)) + ("f" if dtype is np.float32 else "") for number in numbers]
    if dtype is np.float32:
        yield "two_over_pi", [f"{int(2 / mp.pi * 2 ** (32 * word)) % 2**32:#010x}u" for word in range(1, 8)]


def main():
    lines = ["{# Written by tests/templates/fit.py. Polynomials start at their lowest coefficient. #}"]
    for dtype in (np.float32, np.float64):
        lines.append(f"{{% set {dtype.__name__} = {{")
        for name, numbers in spelled(dtype):
            text = " ".join(numbers)
            print(dtype.__name__, name)
            lines += textwrap.wrap(
                f'"{name}": "{text}",', 120, initial_indent=" " * 4, subsequent_indent=" " * 8, break_on_hyphens=False
            )
        lines.append("} %}")
    TABLE.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
