"""Measures the math functions' errors. `python -m tests.templates.accuracy --help` runs it at length."""

import argparse
import dataclasses
import math

import numpy as np

import ckw

# OpenCL 1.2's bounds for float, in units in the last place. The tests hold double to the same; 0.5 is correct rounding.
BOUNDS = {
    "exp": 3, "exp2": 3, "expm1": 3, "log": 3, "log2": 3, "log10": 3, "log1p": 2, "power": 16,
    "sin": 4, "cos": 4, "tan": 5, "arcsin": 4, "arccos": 4, "arctan": 5, "arctan2": 6,
    "sinh": 4, "cosh": 4, "tanh": 5, "arcsinh": 4, "arccosh": 4, "arctanh": 5, "erf": 16, "erfc": 16,
    "sqrt": 3, "rsqrt": 2, "cbrt": 2, "hypot": 4,
    "fmod": 0, "fabs": 0, "copysign": 0, "rint": 0, "floor": 0, "ceil": 0, "trunc": 0,
}  # fmt: skip
BINARY = ("power", "arctan2", "hypot", "fmod", "copysign")
_OTHERS = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": lambda x: np.fromiter(map(math.erf, x.astype(float).tolist()), float),
    "erfc": lambda x: np.fromiter(map(math.erfc, x.astype(float).tolist()), float),
}


def reference(name, x, y):
    """The function in the next wider type. erf and erfc stay in double, so the C library's error adds to ours."""
    wide = np.float64 if x.dtype == np.float32 else np.longdouble
    with np.errstate(all="ignore"):
        return (_OTHERS.get(name) or getattr(np, name))(*(each.astype(wide) for each in (x, y)[: 1 + (name in BINARY)]))


def ulps(found, exact):
    """Each error in units in the last place; infinite for a wrong NaN, or a zero of the wrong sign."""
    info = np.finfo(found.dtype)
    with np.errstate(all="ignore"):
        rounded = exact.astype(found.dtype)
        exponent = np.frexp(np.clip(abs(exact), info.tiny, info.max))[1]
        error = abs(found - exact) / np.ldexp(np.ones_like(exact), exponent - 1 - info.nmant)
    error[(np.isinf(found) & (found == rounded)) | (np.isnan(found) & np.isnan(exact))] = 0
    error[np.isnan(error) | ((found == 0) & (np.signbit(found) != np.signbit(exact)))] = np.inf
    return error


def special_values(dtype):
    info = np.finfo(dtype)
    edges = [info.smallest_subnormal, 3 * info.smallest_subnormal, info.tiny, info.eps, 1 - info.epsneg, 1 + info.eps]
    whole = 2.0**info.nmant
    positive = np.array([0, 0.5, 1, 1.5, 2, 2.5, 3, 10, whole - 0.5, whole + 1, 2 * whole, *edges, info.max, np.inf])
    return np.concatenate([positive, -positive, [np.nan]]).astype(dtype)


def arguments(dtype, count, rng):
    """Every pair of special values, then `count` pairs from each region in which some function is hard."""
    info = np.finfo(dtype)
    reach = math.log(info.max) * 1.2

    def signed(values):
        return values * rng.choice([-1, 1], count)

    def spread(low, high):
        return signed(2 ** rng.uniform(low, high, count))

    def patterns():
        return np.frombuffer(rng.bytes(count * info.bits // 8), dtype)

    def with_exponent(x):
        """Powers that cover the whole range of results."""
        return x, rng.uniform(-reach, reach, count) / np.log(abs(x))

    with np.errstate(all="ignore"):
        regions = [
            [each.ravel() for each in np.meshgrid(*[special_values(dtype)] * 2)],
            (patterns(), patterns()),
            (spread(-8, 5), spread(-8, 5)),
            (rng.uniform(-1, 1, count), rng.uniform(-1, 1, count)),
            (rng.uniform(-reach, reach, count), rng.integers(-20, 20, count)),
            (spread(info.minexp - info.nmant, info.minexp + 30), spread(info.minexp - info.nmant, info.minexp + 30)),
            (np.rint(spread(0, 40)) * (np.pi / 2), spread(-2, 2)),
            with_exponent(signed(1 + spread(-info.nmant, 0)).astype(dtype)),
            with_exponent(rng.uniform(0.5, 2, count)),
            with_exponent(abs(patterns())),
        ]
        return [np.concatenate([each.astype(dtype) for each in side]) for side in zip(*regions, strict=True)]


def evaluator(names, dtype, lanes, plain=False):
    """A function from x and y to a row of results for each name. `plain` is OpenCL C alone, with nothing fused."""
    target = ckw.context().target
    if plain:
        target = dataclasses.replace(target, clang_vectors=False, x86=frozenset())
    w = ckw.KernelWriter("functions", target)
    x, y = (w.tensor(name, ckw.TensorInfo(dtype, ("count",))) for name in "xy")
    out = w.tensor("out", ckw.TensorInfo(dtype, (len(names), "count")))
    at = w.grid(ckw.cdiv(x.dim(0), lanes)) * lanes
    w.require(x.dim(0) % lanes == 0, "whole vectors only")
    values = x.load((at,), lanes), y.load((at,), lanes)
    for row, name in enumerate(names):
        out.store(getattr(ckw, name)(*values[: 1 + (name in BINARY)]), (row, at))
    kernel = w.emit()
    if plain:
        kernel = dataclasses.replace(kernel, source="#pragma OPENCL FP_CONTRACT OFF\n" + kernel.source)

    def evaluate(x, y):
        padded = [np.pad(each, (0, -len(x) % lanes)) for each in (x, y)]
        results = np.empty((len(names), len(padded[0])), dtype)
        ckw.launch(kernel, *padded, results)
        return results[:, : len(x)]

    return evaluate


def batches(dtype, rounds, stride):
    rng = np.random.default_rng(1)
    for _ in range(rounds):
        yield arguments(dtype, 10_000, rng)
    for start in range(0, 2**32, stride << 16) if stride else ():
        x = np.arange(start, min(start + (stride << 16), 2**32), stride).astype(np.uint32).view(np.float32)
        yield x, rng.permutation(x)


def main():
    parser = argparse.ArgumentParser(description="Prints each function's worst error on the cpu path.")
    parser.add_argument("dtype", choices=["float32", "float64"])
    parser.add_argument("names", nargs="*", default=list(BOUNDS))
    parser.add_argument("--rounds", type=int, default=1, help="batches of 90,000 random arguments")
    parser.add_argument("--stride", type=int, default=0, help="also try every such float32 bit pattern")
    parser.add_argument("--plain", action="store_true", help="use plain OpenCL C, with no fused multiply-add")
    options = parser.parse_args()
    dtype = np.dtype(options.dtype)
    worst = dict.fromkeys(options.names, (0, 0, 0))
    with ckw.Context(paths="cpu") as context:
        evaluate = evaluator(options.names, dtype, context.target.vector_width(dtype), options.plain)
        for x, y in batches(dtype, options.rounds, options.stride):
            for name, found in zip(options.names, evaluate(x, y), strict=True):
                errors = ulps(found, reference(name, x, y))
                at = errors.argmax()
                worst[name] = max(worst[name], (errors[at], x[at], y[at]), key=lambda each: each[0])
    for name, (error, x, y) in worst.items():
        print(f"{name:9}{error:6.2f} of {BOUNDS[name]:2} at {x!s}" + (f", {y!s}" if name in BINARY else ""))


if __name__ == "__main__":
    main()
