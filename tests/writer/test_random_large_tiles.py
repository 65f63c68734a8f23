"""Random programs on large tiles match NumPy: views, reductions, products, variables, and memory that changes."""

import os

import numpy as np
import pytest

import ckw
from tests.support import PAD_MODES, all_tiles_large

MARGIN = 2000
# As for the other random tests, HYPOTHESIS_PROFILE=explore draws new cases.
FIRST = np.random.default_rng().integers(10**6) if os.environ.get("HYPOTHESIS_PROFILE") == "explore" else 0
SEEDS = range(FIRST, FIRST + 8)


class Array:
    """A tensor, in NumPy."""

    def __init__(self, data):
        self.data = data

    def _places(self, at, shape, step):
        return [start + step * np.arange(size) for start, size in zip(at, shape, strict=True)]

    def load(self, at, shape, step=1, edge="fill", where=True):
        tables = [np.pad(np.arange(1, size + 1), MARGIN, PAD_MODES[edge]) for size in self.data.shape]
        places = (table[each + MARGIN] for table, each in zip(tables, self._places(at, shape, step), strict=True))
        return np.where(where, np.pad(self.data, (1, 0))[np.ix_(*places)], 0)

    def store(self, tile, at, step=1, where=True):
        rows, columns = np.broadcast_arrays(*np.ix_(*self._places(at, tile.shape, step)))
        wanted = (rows >= 0) & (rows < len(self.data)) & (columns >= 0) & (columns < self.data.shape[1]) & where
        self.data[rows[wanted], columns[wanted]] = tile[wanted]


class InNumPy:
    xp, on = np, True

    def var(self, tile):
        return tile.copy()

    def set(self, variable, key, value):
        variable[key] = np.where(np.broadcast_to(self.on, variable.shape)[key], value, variable[key])

    def repeat(self, count, body):
        for k in range(count):
            body(k)

    def branch(self, condition, body):
        outer, self.on = self.on, self.on & condition
        if np.any(self.on):
            body(1)
        self.on = outer

    def store(self, tensor, tile, at, step, where):
        tensor.store(tile, at, step, where & self.on)


class InKernel:
    xp = ckw

    def __init__(self, w):
        self.w, self.var = w, w.var

    def set(self, variable, key, value):
        if key is Ellipsis:
            variable.set(value)
        else:
            variable[key] = value

    def repeat(self, count, body):
        with self.w.loop(count) as k:
            body(k)

    def branch(self, condition, body):
        with self.w.if_(condition):
            body(1)

    def store(self, tensor, tile, at, step, where):
        tensor.store(tile, at, step=step, where=None if where is True else where)


def formulas(xp, h, w):
    """Each takes three int32 tiles of shape (h, w), and gives another."""
    i4 = np.int32
    order = (np.arange(w) * 7 + 1) % w
    return [
        lambda a, b, c: a + b * c,
        lambda a, b, c: a // (b | 1) - c % 7,
        lambda a, b, c: xp.where(a > b, c, a ^ b),
        lambda a, b, c: a[::-1] - b[:, ::-1],
        lambda a, b, c: (a * b + c).T.reshape(h, w),
        lambda a, b, c: a.reshape(w, h).T + b,
        lambda a, b, c: (a // 3).reshape(-1)[::-1].reshape(h, w) + a // 3,
        lambda a, b, c: a + b[h // 2] * c[:, w // 2, None] + b[0, -1],
        lambda a, b, c: a[:, order] + 1,
        lambda a, b, c: a - b.max(1, keepdims=True) + c.min(0),
        lambda a, b, c: (a * b).sum(0, dtype=i4) + c.sum(1, dtype=i4)[:, None] + a.sum(dtype=i4),
        lambda a, b, c: a + (b | 1).prod(1, dtype=i4, keepdims=True).sum(0, dtype=i4),
        lambda a, b, c: a + (b > c).any(1, keepdims=True) - (a > -50).all(0),
        lambda a, b, c: a + b.max(1, keepdims=True).min(1)[:, None] + c[:1].sum(0, dtype=i4),
        lambda a, b, c: a @ b.T @ c,
        lambda a, b, c: a + b @ (c.T @ a) if w < 200 else a,
        lambda a, b, c: a + (b @ c[0])[:, None] + a[:, 0] @ b + b @ c[:1].T,
        lambda a, b, c: xp.concatenate([a[:, w // 3 :], b[:, : max(w // 3, 1)]], 1)[:, :w],
        lambda a, b, c: xp.concatenate([a[h // 2 :] // 5, b], 0)[:h] + xp.stack([a[0], b[-1]], 1).T[1],
        lambda a, b, c: xp.where(xp.arange(h)[:, None] * 2 <= xp.arange(w) + 1, a, b),
        lambda a, b, c: (a % 100).astype(np.float32).astype(np.float16).astype(i4) + b.astype(np.uint8),
        lambda a, b, c: (xp.sqrt((a % 64).astype(np.float32)) * 8).view(i4) + b.view(np.int16)[:, ::2],
        lambda a, b, c: (a * b).cumsum(1, dtype=i4) + (c | 1).cumprod(0, dtype=i4),
        lambda a, b, c: a.cumsum(dtype=i4).reshape(h, w) - b[:, :1].cumsum(0, dtype=i4),
        lambda a, b, c: a + (b.argmax(1)[:, None] - c.argmin(0) + a.argmax()).astype(i4),
        lambda a, b, c: xp.roll(a, (1, -2), (0, 1)) + xp.roll(b, c[0, 0], 1),
        lambda a, b, c: xp.roll(a, (b + c)[0, -1], 1)[h // 2, :3].sum(dtype=i4) + xp.roll(a, c.max(), 0)[0] + b,
        lambda a, b, c: a[(np.arange(h) * 5 + 1) % h] + b[np.ix_(np.arange(h) // 2, order)],
        lambda a, b, c: xp.sort(a // 3, 1) + xp.argsort(a // 3, 1, stable=True).astype(i4) if w < 70 else a,
        lambda a, b, c: xp.zeros((h, w), i4) + a[0],
    ]


def program(seed, do, shape, memory, out):
    """The same steps on either side. `out` gets each value that is left at the end."""
    rng, (h, w) = np.random.default_rng(seed), shape
    steps = formulas(do.xp, h, w)
    keys = [Ellipsis, Ellipsis, Ellipsis, np.s_[h // 2 :], np.s_[:, w // 2 :], np.s_[::-1, ::2], h - 1, np.s_[:, 0]]

    def pick(options):
        return options[rng.integers(len(options))]

    def block(values, variables, length, depth, k=0):
        for _ in range(length):
            a, b, c = (pick(values + variables) for _ in range(3))
            at, step, tensor = (pick([0, 0, 1, -2]) + k, pick([0, 0, 3, -5])), pick([1, 1, 1, 2, -1]), pick(memory)
            where = pick([True, True, b > c])
            match pick(["compute"] * 4 + ["load", "load", "store", "set", "set", "keep", "var", "repeat", "branch"]):
                case "compute":
                    values = [*values, pick(steps)(a, b, c)]
                case "load":
                    values = [*values, tensor.load(at, shape, step=step, edge=pick(list(PAD_MODES)), where=where)]
                case "store":
                    do.store(tensor, pick([a, a + 1, tensor.load(at, shape) * 3]), at, step, where)
                case "set":
                    variable, key = pick(variables), pick(keys)
                    do.set(variable, key, pick([a, pick(steps)(variable, b, c), pick(steps)(a, b, variable)])[key])
                case "keep":
                    values = [*values, pick(variables).copy()]
                case "var":
                    variables = [*variables, do.var(a)]
                case "repeat" | "branch" as kind if depth < 2:
                    inner(kind, pick([a > b, a[0] > 0, a.max() > b[0, 0]]), values, variables, depth + 1)
        return values + variables

    def inner(kind, condition, values, variables, depth):
        nonlocal rng
        outer, own = rng, rng.integers(2**32)

        def body(k):
            nonlocal rng
            rng = np.random.default_rng(own)
            block(values, variables, 4, depth, k)

        do.repeat(2, body) if kind == "repeat" else do.branch(condition, body)
        rng = outer

    first = [tensor.load((0, 0), shape) for tensor in memory]
    for number, value in enumerate(block(first, [do.var(first[0])], 12, 0)[2:]):
        out.store(value + 0, (number * h, 0))


def check(seed, shape):
    rng = np.random.default_rng(seed)
    memory = [rng.integers(-99, 99, np.add(shape, rng.integers(0, 4, 2)), np.int32) for _ in range(2)]
    ours = [*memory, np.zeros((14 * shape[0], shape[1]), np.int32)]
    theirs = [Array(each.copy()) for each in ours]
    program(seed, InNumPy(), shape, theirs[:2], theirs[2])

    @ckw.kernel(fold=bool(seed // 2 % 2))
    def random_program(w, x, y, out):
        program(seed, InKernel(w), shape, [x, y], out)

    with ckw.Context(paths=("cpu", "gpu")[seed % 2]):
        random_program(*ours)
    for result, expected in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(result, expected.data)


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_large_tiles(seed):
    shapes = [(32, 64), (37, 41), (70, 5), (2, 515), (17, 100), (300, 1), (1, 900)]
    check(seed, shapes[seed % len(shapes)])


@pytest.mark.thorough
@pytest.mark.memory
@pytest.mark.parametrize("seed", SEEDS)
def test_small_tiles_as_if_large(seed):
    rng = np.random.default_rng(seed)
    with all_tiles_large():
        check(seed + 1000, (int(rng.choice([1, 2, 3, 5, 8, 18])), int(rng.choice([1, 2, 3, 4, 7, 16, 21]))))
