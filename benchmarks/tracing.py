"""What Python state costs a call: tracing again, checking what was read, and nothing for what was not."""

import numpy as np

import ckw
from benchmarks.harness import Row, compare, race

RETRACE_LIMIT = 300e-6


def ten_operations(x, y, rate):
    a = x * rate + y
    b = np.exp(-a * a) / 2
    c = np.maximum(b, y) - x
    return (c * c).sum()


class Model:
    def __init__(self, layers, unread_bytes):
        self.layers = [{"scale": 1.0 + number, "bias": np.ones(1000, np.float32)} for number in range(layers)]
        self.unread = np.ones(unread_bytes, np.uint8)

    @ckw.fuse
    def forward(self, x):
        for layer in self.layers:
            x = x * layer["scale"] + layer["bias"]
        return x


@ckw.fuse
def forward(x, scales, biases):
    for scale, bias in zip(scales, biases, strict=True):
        x = x * scale + bias
    return x


def run():
    rng = np.random.default_rng(0)
    x, y = rng.random((2, 1000), np.float32)
    noisy, plain = ckw.fuse(lambda x, y: ten_operations(x, y, rng.normal())), ckw.fuse(ten_operations)
    assert noisy(x, y) != noisy(x, y)
    cause = ckw.context().advisories[-1].partition("because ")[2].partition(";")[0]
    times = compare({"noisy": lambda: noisy(x, y), "plain": lambda: plain(x, y, rng.normal())})
    peers = {"the limit": RETRACE_LIMIT, "with the number passed in": times["plain"]}
    yield Row("ten operations, traced on each call", times["noisy"], peers, 1, ("the limit",), cause)

    heavy, light = Model(1, 512 * 10**6), Model(1, 0)
    np.testing.assert_array_equal(heavy.forward(x), x + 1)
    yield race(
        "a method beside an unread 512 MB array", lambda: heavy.forward(x), {"none": lambda: light.forward(x)}, 0.9
    )

    deep = Model(16, 0)
    passed = [[layer[name] for layer in deep.layers] for name in ("scale", "bias")]
    np.testing.assert_array_equal(deep.forward(x), forward(x, *passed))
    yield race("16 layers of captured state", lambda: deep.forward(x), {"as arguments": lambda: forward(x, *passed)})
