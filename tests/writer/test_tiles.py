"""Shapes of tiles: views, joins, reductions and products."""

import numpy as np
import pytest

import ckw
from tests.support import awkward, compute, same_as_numpy


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.float32, np.int64])
def test_views_and_joins(dtype, path, rng):
    def views(xp, x):
        yield from (
            x[1],
            x[-1, 3],
            x[1:4, 2:19],
            x[1:4, 2:19][1:, ::3][0],
            x[::-1, ::-2],
            x[:, 5],
            x[2][None],
            x[:, 0, None],
        )
        yield from (
            x[..., :1],
            x[[0, 3]],
            x.T,
            x[:4, :8].T,
            x[0].T,
            x.reshape(21, 5),
            x.reshape(-1)[7:50],
            x[0, :1].reshape(()),
        )
        yield from (xp.stack([x[0], x[1]]), xp.stack([x[0], x[1]], axis=1), xp.stack([x[0, 0], x[3, 4], x[1, 1]]))
        yield from (
            xp.concatenate([x[0, :3], x[1], x[2, 5:]]),
            xp.concatenate([x[:2], x[3:]], axis=1),
            xp.broadcast_to(x[0], (2, 21)),
        )
        yield from (x == x[0], x != x[:, :1], xp.where(x[:, :1] == x[0], x, x[1, 1]), xp.stack(list(x)[::2]))

    same_as_numpy(views, awkward(dtype, (5, 21), rng))


@pytest.mark.parametrize("shape", [(4, 4), (8, 8), (16, 16), (8, 24), (32, 16)])
def test_transposes_by_shuffling(shape, path, rng):
    same_as_numpy(lambda xp, x: [x.T, x.T[1, 2], x.T.T + x], rng.random(shape, np.float32))


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint16, np.int64, np.float16, np.float32])
def test_reductions(dtype, path, rng):
    def reductions(xp, x):
        for name in ("sum", "prod", "max", "min", "any", "all"):
            yield from (getattr(x, name)(axis) for axis in (None, 0, -1))
            yield getattr(x[0], name)()
        yield from (x.sum(1, keepdims=True), x.sum((0, 1), keepdims=True), x[0, 0].sum(), x.sum(0, dtype=np.int16))

    values = rng.choice([-2, -1, -1, 1, 1, 1, 1, 2] if dtype != np.bool_ else [0, 1, 1, 1], (3, 23)).astype(dtype)
    same_as_numpy(reductions, values, rtol=1e-3)


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.int32, np.float16, np.float32])
def test_matmul_in_all_forms(dtype, rng):
    def products(xp, a, b, at, bt):
        yield from (
            a @ b,
            at.T @ b,
            a @ bt.T,
            at.T @ bt.T,
            a[0] @ b,
            a @ b[:, 0],
            a[0] @ b[:, 0],
            xp.matmul(a[:1], b[:, :1]),
        )

    a, b = rng.integers(-9, 9, (3, 5)).astype(dtype), rng.integers(-9, 9, (5, 6)).astype(dtype)
    same_as_numpy(products, a, b, a.T.copy(), b.T.copy())


def test_matmul_accumulates_in_the_dtype_of_acc(rng):
    a, b = awkward(np.int8, (2, 7), rng), awkward(np.uint8, (7, 4), rng)
    (got,) = compute(lambda w, x, y: [ckw.matmul(x, y, ckw.ones((2, 4), np.int32))], a, b)
    np.testing.assert_array_equal(got, 1 + a.astype(np.int32) @ b, strict=True)


def test_float16_dot_accumulates_in_float32():
    assert compute(lambda w, x: [ckw.concatenate([x] * 64) @ ckw.ones(4096, np.float16)], np.ones(64, np.float16)) == [
        4096
    ]


def test_constants_joined_to_parts_of_a_vector(path, rng):
    def joins(xp, x):
        zeros, ramp = xp.zeros(8, np.float32), np.arange(8, dtype=np.float32)
        yield from (
            xp.concatenate([zeros, x[8:]]),
            xp.concatenate([ramp, x[8:]]),
            xp.concatenate([zeros, x[:1], x[9:]]),
        )

    same_as_numpy(joins, rng.random(16, np.float32))


def test_constant_tiles():
    def constants(w, x):
        yield from (
            ckw.arange(5),
            ckw.arange(10, 0, -3, np.uint8),
            ckw.arange(3)[:, None] * 10 + ckw.arange(2),
            ckw.arange(4) ** 2,
        )
        yield from (
            ckw.array([[1, 2.5], [3, 4]]),
            ckw.array([x[1], 7], np.int8),
            ckw.full((2, 2), x[0]),
            ckw.zeros_like(x),
            x * [1, -1],
        )

    got = compute(constants, np.array([1.5, 2], np.float32))
    assert [each.tolist() for each in got] == [
        [0, 1, 2, 3, 4], [10, 7, 4, 1], [[0, 1], [10, 11], [20, 21]], [0, 1, 4, 9],
        [[1, 2.5], [3, 4]], [2, 7], [[1.5, 1.5], [1.5, 1.5]], [0, 0], [1.5, -2],
    ]  # fmt: skip
    assert [each.dtype for each in got[:6]] == [np.int64, np.uint8, np.int64, np.int64, np.float32, np.int8]


def test_numpys_own_functions_take_tiles(rng):
    def functions(xp, x):
        yield from (
            np.sum(x, axis=0),
            np.max(x),
            np.any(x > 3),
            np.where(x > 1, x, 0),
            np.clip(x, 1, 5),
            np.transpose(x),
        )
        yield from (
            np.stack([x[0], x[1]]),
            np.dot(x, x[0]),
            np.reshape(x, -1),
            x[0][xp.arange(4) ^ 1],
            x * [x[0, 0], 1, 2, x[1, 1]],
        )

    same_as_numpy(functions, rng.integers(0, 9, (2, 4)))


def test_stacked_columns_are_turned_in_whole_vectors_even_if_flattened():
    w = ckw.KernelWriter("interleave", ckw.Target(clang_vectors=True))
    x, out = (w.tensor(name, ckw.TensorInfo(np.float32, 256)) for name in ("x", "out"))
    out.store(ckw.stack([x.load(16 * k, 16) for k in range(16)], 1).reshape(-1), 0)
    assert w.emit().source.count("__builtin_shufflevector") == 16 * 4
