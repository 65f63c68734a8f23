"""NumPy functions for the sweep, each with arguments of its own."""

import numpy as np

rng = np.random.default_rng(0)


def data(*shape, dtype=np.float32):
    """A short random run, repeated: drawing a hundred million numbers would take longer than the timing."""
    return np.resize(rng.uniform(1, 100, 100_003).astype(dtype), shape)


def softmax(x, axis=-1):
    e = np.exp((x - x.max(axis, keepdims=True)) / 16)  # The data would otherwise give subnormal results.
    return e / e.sum(axis, keepdims=True)


def add(a, b):
    return a + b


def update(x, y):
    x += y


def blur(x):
    padded, (height, width, _) = np.pad(x, ((1, 1), (1, 1), (0, 0)), "edge"), x.shape
    return sum(padded[i : i + height, j : j + width] for i, j in np.ndindex(3, 3)) / 9


def cases():
    """Each is a name, a function, and a function that makes its arguments."""
    for dtype in ("uint8", "int64", "float16", "float64"):
        square = lambda dtype=dtype: [data(1009, 1013, dtype=dtype) for _ in "ab"]  # noqa: E731
        yield f"a + b, {dtype}", add, square
        yield f"max, {dtype}", lambda a, b: a.max(), square
        yield f"argmax, {dtype}", lambda a, b: a.argmax(), square
    for last in (3, 10, 17, 100):
        rows = lambda last=last: (data(1_200_007 // last, last), data(last))  # noqa: E731
        yield f"x + bias, last axis {last}", add, rows
        yield f"row sum, last axis {last}", lambda x, _: x.sum(-1), rows
        yield f"column sum, last axis {last}", lambda x, _: x.sum(0), rows
        yield f"row argmax, last axis {last}", lambda x, _: x.argmax(-1), rows
        yield f"softmax, last axis {last}", lambda x, _: softmax(x), rows
    square = lambda: (data(1499, 1499), data(1499, 1499))  # noqa: E731
    for name, function in {
        "a + b.T": lambda a, b: a + b.T,
        "a.T + b.T": lambda a, b: a.T + b.T,
        "a[::2, ::2] + b[1::2, 1::2]": lambda a, b: a[:-1:2, :-1:2] + b[1::2, 1::2],
        "a[::-1, ::-1] + b": lambda a, b: a[::-1, ::-1] + b,
        "x += y": update,
        "copy": lambda a, b: a.copy(),
        "sum": lambda a, b: a.sum(),
        "any": lambda a, b: (a > 200).any(),
        "argmax": lambda a, b: a.argmax(),
        "row argmax": lambda a, b: a.argmax(1),
        "column argmax": lambda a, b: a.argmax(0),
        "std": lambda a, b: a.std(),
        "column softmax": lambda a, b: softmax(a, 0),
        "sin": lambda a, b: np.sin(a),
        "a ** b": lambda a, b: a ** (b / 50),
        "a % b": lambda a, b: a % b,
        "a > b": lambda a, b: a > b,
        "to uint8": lambda a, b: a.astype(np.uint8),
        "concatenate rows": lambda a, b: np.concatenate([a, b]),
        "concatenate columns": lambda a, b: np.concatenate([a, b], 1),
        "stack last": lambda a, b: np.stack([a, b, a], -1),
        "pad": lambda a, b: np.pad(a, 3),
        "pad reflect": lambda a, b: np.pad(a, 3, "reflect"),
        "roll": lambda a, b: np.roll(a, 5, 1),
        "repeat": lambda a, b: np.repeat(a, 2, 1),
        "flatten transposed": lambda a, b: a.T.reshape(-1),
        "outer": lambda a, b: np.outer(a[0], b[0]),
        "matrix-vector": lambda a, b: np.einsum("ij,j", a, b[0]),
        "moving mean": lambda a, b: np.lib.stride_tricks.sliding_window_view(a, 7, 1).mean(-1),
    }.items():
        yield name, function, square
    image = lambda dtype="f4": (data(701, 709, 3, dtype=dtype),)  # noqa: E731
    yield "channels first", lambda x: x.transpose(2, 0, 1).copy(), image
    yield "channels last", lambda x: x.reshape(3, 701, 709).transpose(1, 2, 0).copy(), image
    yield "RGB to BGR, uint8", lambda x: x[..., ::-1].copy(), lambda: image("u1")
    yield "grey, uint8", lambda x: (x @ np.float32([0.3, 0.6, 0.1])).astype(np.uint8), lambda: image("u1")
    yield "middle sum", lambda x: x.sum(1), lambda: (data(101, 103, 107),)
    yield "batch statistics", lambda x: x.var((0, 2, 3)), lambda: (data(32, 67, 23, 23),)
    yield "2x2 max pool", lambda x: x.reshape(-1, 2, 701, 2).max((1, 3)), lambda: (data(1402, 1402),)
    yield "gather rows", lambda x, i: x[i], lambda: (data(10007, 101), rng.integers(0, 10007, 20011))
    yield "gather elements", lambda x, i: x[i], lambda: (data(10007), rng.integers(0, 10007, 1_000_003))
    yield "tensordot", lambda a, b: np.tensordot(a, b, 2), lambda: (data(1301, 21, 31), data(21, 31, 403))
    yield "attention", lambda q, k, v: softmax(q @ k.mT / 1e4) @ v, lambda: [data(11, 509, 61)] * 3
    yield "many 4x4 products", lambda a, b: a @ b, lambda: [data(70_001, 4, 4)] * 2
    yield (
        "nearest centre",
        lambda x, c: ((x[:, None] - c) ** 2).sum(-1).min(1),
        lambda: (data(10_007, 100), data(9, 100)),
    )
    yield "z-scores", lambda x: (x - x.mean(0, np.float64)) / x.std(0, np.float64), lambda: (data(100_003, 29),)
    yield "40 pieces joined", lambda x: np.concatenate([row * 2 for row in x]), lambda: (data(40, 30_011),)
    yield "blur with clamped edges", blur, image
    for dtype in ("uint8", "int32", "int64"):
        yield f"x // 7 at run time, {dtype}", lambda x, k: x // k, lambda d=dtype: (data(2003, 1009, dtype=d), 7)
