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


def writer(plain):
    """`plain` is OpenCL C alone, with none of the compiler's own builtins."""
    target = ckw.context().target
    if plain:
        target = dataclasses.replace(target, clang_vectors=False, x86=frozenset())
    return ckw.KernelWriter("functions", target)


def emitted(w, plain):
    """A plain kernel also fuses nothing."""
    kernel = w.emit()
    return dataclasses.replace(kernel, source="#pragma OPENCL FP_CONTRACT OFF\n" * plain + kernel.source)


def evaluator(names, dtype, lanes, plain=False):
    """A function from x and y to a row of results for each name."""
    w = writer(plain)
    x, y = (w.tensor(name, ckw.TensorInfo(dtype, ("count",))) for name in "xy")
    out = w.tensor("out", ckw.TensorInfo(dtype, (len(names), "count")))
    at = w.grid(ckw.cdiv(x.dim(0), lanes)) * lanes
    w.require(x.dim(0) % lanes == 0, "whole vectors only")
    values = x.load((at,), lanes), y.load((at,), lanes)
    for row, name in enumerate(names):
        out.store(getattr(ckw, name)(*values[: 1 + (name in BINARY)]), (row, at))
    kernel = emitted(w, plain)

    def evaluate(x, y):
        padded = [np.pad(each, (0, -len(x) % lanes)) for each in (x, y)]
        results = np.empty((len(names), len(padded[0])), dtype)
        ckw.launch(kernel, *padded, results)
        return results[:, : len(x)]

    return evaluate


def worst_sampled(name, dtype, lanes, plain, rounds):
    evaluate, rng = evaluator([name], dtype, lanes, plain), np.random.default_rng(1)
    pairs = (arguments(dtype, 10_000, rng) for _ in range(rounds))
    return max(ulps(evaluate(x, y)[0], reference(name, x, y)).max() for x, y in pairs)


def worst_of_every_float32(name, lanes, plain):
    """Measured on the device, against the same function in float64, which the sampled measure vouches for."""
    w, items = writer(plain), 4096
    out = w.tensor("out", ckw.TensorInfo(np.float64, (items,)))
    item, worst = w.grid(items), w.var(ckw.zeros(lanes, np.float64))
    with w.loop(0, 2**32 // items, lanes) as step:
        x = (item * (2**32 // items) + step + ckw.arange(lanes)).astype(np.uint32).view(np.float32)
        found, exact = getattr(ckw, name)(x), getattr(ckw, name)(x.astype(np.float64))
        power = (ckw.clip(abs(exact), 2.0**-126, 2.0**127).view(np.int64) & (2047 << 52)).view(np.float64)
        same = (ckw.isinf(found) & (found == exact.astype(np.float32))) | (ckw.isnan(found) & ckw.isnan(exact))
        worst.set(ckw.maximum(worst, ckw.where(same, 0, abs(found - exact) / power * 2**23)))
    out.store(worst.max(), (item,))
    errors = np.empty(items)
    ckw.launch(emitted(w, plain), errors)
    return errors.max()


def main():
    parser = argparse.ArgumentParser(description="Prints each function's worst error on the cpu path, in ulp.")
    parser.add_argument("dtype", choices=["float32", "float64"])
    parser.add_argument("names", nargs="*", default=list(BOUNDS))
    parser.add_argument("--rounds", type=int, default=20, help="batches of 90,000 random arguments")
    parser.add_argument("--every", action="store_true", help="give functions of one float32 every bit pattern instead")
    parser.add_argument("--plain", action="store_true", help="use plain OpenCL C, with no fused multiply-add")
    options = parser.parse_args()
    dtype = np.dtype(options.dtype)
    with ckw.Context(paths="cpu") as context:
        lanes = context.target.vector_width(dtype)
        for name in options.names:
            if options.every and dtype == np.float32 and name not in BINARY:
                error = worst_of_every_float32(name, lanes, options.plain)
            else:
                error = worst_sampled(name, dtype, lanes, options.plain, options.rounds)
            print(f"{name:9}{error:6.2f} of {BOUNDS[name]}", flush=True)


if __name__ == "__main__":
    main()
