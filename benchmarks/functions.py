"""Each math function on a million values, NumPy arrays in and out, against NumPy (or SciPy) with `out=`."""

import statistics

import numpy as np

import ckw
from benchmarks.harness import Row, compare, optional

COUNT = 2**20
# The functions, by the range that their first argument is drawn from.
DOMAINS = {
    (-10, 10): "exp exp2 expm1 sin cos tan arctan arctan2 sinh cosh tanh arcsinh cbrt hypot fmod remainder logaddexp "
    "fabs copysign rint floor ceil trunc sign fmax heaviside nextafter spacing reciprocal degrees",
    (-4, 4): "erf erfc",
    (-1, 1): "arcsin arccos arctanh",
    (1, 100): "log log2 log10 log1p arccosh sqrt rsqrt power",
}
rng = np.random.default_rng(0)


def peer(name):
    if name == "rsqrt":
        return "NumPy", lambda x, out: np.divide(1, np.sqrt(x, out=out), out=out)
    if name in ("erf", "erfc"):
        return "SciPy", optional("scipy") and getattr(optional("scipy.special"), name)
    return "NumPy", getattr(np, name)


def mapped(function):
    @ckw.kernel
    def each(w, x, y, out):
        width = 4 * w.target.vector_width(x.dtype)
        at = (w.grid(ckw.cdiv(w.same_shape(x, y, out)[0], width)) * width,)
        out.store(function(x.load(at, width), y.load(at, width)), at)

    return each


def measure(work, function, library, theirs, inputs, dtype):
    kernel, out, expected = mapped(lambda *tiles: function(*tiles[: len(inputs)])), *np.empty((2, COUNT), dtype)
    contenders = {
        "ckw": lambda: kernel(inputs[0], inputs[-1], out),
        library: theirs and (lambda: theirs(*inputs, out=expected)),
    }
    times = compare(contenders, seconds=0.02, rounds=2, pause=0)
    if theirs:
        np.testing.assert_allclose(out, expected, rtol=32 * np.finfo(dtype).eps, atol=np.finfo(dtype).eps)
    return Row(work, times.pop("ckw"), times, 1)


def functions(dtype):
    for (low, high), names in DOMAINS.items():
        inputs = rng.uniform(low, high, COUNT).astype(dtype), rng.uniform(-4, 4, COUNT).astype(dtype)
        for name in names.split():
            count = getattr(getattr(np, name, None), "nin", 1)
            yield measure(f"{name}, {dtype}", getattr(ckw, name), *peer(name), inputs[:count], dtype)


def run():
    for dtype in ("float32", "float64"):
        rows = list(functions(dtype))
        yield from rows
        timed = [row for row in rows if row.ratio]
        ours = statistics.geometric_mean(row.seconds for row in timed)
        theirs = statistics.geometric_mean(row.seconds * row.ratio for row in timed)
        yield Row(f"geometric mean, {dtype}", ours, {"peers": theirs}, 2)
    for work, source, dtype in (("float16 loads", "float16", "float32"), ("float16 stores", "float32", "float16")):
        inputs = (rng.standard_normal(COUNT).astype(source),)
        yield measure(work, lambda x: x, "NumPy", lambda x, out: np.copyto(out, x), inputs, dtype)
