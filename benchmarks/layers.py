"""What 16 equal layers cost beside one: the first call, in a new process with an empty driver cache, and the source.

The target is one layer plus at most half, which is a ratio of 0.67.
"""

import json
import sys
import time

import numpy as np

import ckw
from benchmarks.harness import Row, elsewhere

DEPTH = 16
ROUNDS = 3


def dense(x, w, b):
    return np.maximum(x @ w + b, 0)


def residual(x, w, b):
    return x + dense((x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5), w, b)


def softmax(x, w, b):
    y = x @ w + b
    e = np.exp(y - y.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def convolution(x, w, b):
    return np.maximum(ckw.ops.conv2d(x, w, b, padding=1), 0)


def first_call(name, weights, depth):
    layer, depth, rng = globals()[name], int(depth), np.random.default_rng(0)
    shapes = ((2, 16, 16, 32), (32, 3, 3, 32)) if layer is convolution else ((64, 256), (256, 256))
    x = rng.standard_normal(shapes[0], np.float32)
    w, b = (rng.standard_normal((depth, *shape), np.float32) / 16 for shape in (shapes[1], shapes[1][:1]))
    keep = {"separate": np.copy, "constant": ckw.constant, "device": ckw.to_device}.get(weights)
    arrays = [[keep(each) for each in stack] if keep else stack for stack in (w, b)]

    def network(x, w, b):
        for i in range(depth):
            x = layer(x, w[i], b[i])
        return x

    ckw.fuse(np.negative)(x)  # Starting the driver and its compiler is no layer's cost.
    fused, start = ckw.fuse(network), time.perf_counter()
    got = fused(x, *arrays)
    ckw.context().finish()
    seconds = time.perf_counter() - start
    want = network(x, w, b)
    np.testing.assert_allclose(got.get() if weights == "device" else got, want, atol=1e-3 * abs(want).max())
    return {"seconds": seconds, "lines": fused.source(x, *arrays).count("\n")}


def run():
    cases = [(dense, each) for each in ("separate", "stacked", "constant", "device")]
    for layer, weights in [*cases, (residual, "separate"), (softmax, "stacked"), (convolution, "constant")]:
        rounds = [[elsewhere(first_call, layer.__name__, weights, n) for n in (1, DEPTH)] for _ in range(ROUNDS)]
        one, many = (min(runs, key=lambda each: each["seconds"]) for runs in zip(*rounds, strict=True))
        work = f"{DEPTH} {layer.__name__} layers, {weights} weights"
        note = f"{many['lines']} lines of source, against {one['lines']}"
        yield Row(work, many["seconds"], {"one layer": one["seconds"]}, 0.67, note=note)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
