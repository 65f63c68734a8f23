import numpy as np
import pytest

import ckw
from ckw import ops
from tests.ops.reference import close, normal

IMPLEMENTATIONS = [("cpu", "tiled"), ("cpu", "packed"), ("cpu", "skinny"), ("gpu", "blocked"), ("gpu", "skinny")]


@pytest.fixture(params=IMPLEMENTATIONS, ids="-".join)
def implementation(request):
    with ckw.Context(paths=request.param[0]):
        yield request.param[1]


def check(a, b, implementation=None):
    expected = a.astype(np.float64) @ b.astype(np.float64)
    out = np.full(expected.shape, np.nan, np.result_type(a, b))
    ops.matmul(a, b, out=out, implementation=implementation)
    close(out, expected, out.dtype)


@pytest.mark.memory
def test_ragged_edges(rng, implementation):
    check(normal(rng, (7, 21)), normal(rng, (21, 19)), implementation)


@pytest.mark.memory
def test_transposed_stacks_broadcast(rng, implementation):
    check(normal(rng, (2, 1, 9, 5)).swapaxes(-1, -2), normal(rng, (3, 6, 9)).swapaxes(-1, -2), implementation)


@pytest.mark.thorough
@pytest.mark.slow
def test_a_depth_of_several_passes_or_parts(rng, implementation):
    check(normal(rng, (13, 9001))[::-1], normal(rng, (9001, 140))[:, ::2], implementation)


@pytest.mark.slow
def test_float16_is_summed_in_float32(implementation):
    a, b = np.ones((3, 4096), np.float16), np.ones((4096, 5), np.float16)
    close(ops.matmul(a, b, implementation=implementation), np.full((3, 5), 4096.0), np.float16, slack=0)


@pytest.mark.slow
def test_float64(rng, implementation):
    check(normal(rng, (11, 35), np.float64), normal(rng, (35, 41), np.float64), implementation)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((70,), (70,)),
        ((3,), (3,)),
        ((45, 70), (70,)),
        ((70,), (2, 70, 45)),
        ((2, 3, 5), (5,)),
        ((3, 50, 20), (20, 150)),
    ],
    ids=str,
)
def test_vectors_and_stacks(rng, path, left, right):
    check(normal(rng, left), normal(rng, right))


@pytest.mark.memory
@pytest.mark.parametrize("name", ["skinny", "blocked"])
def test_split_depth(rng, name):
    a, b = normal(rng, (2, 150)), normal(rng, (150, 5))
    with ckw.Context(paths="gpu"):
        split = ops.matmul.pin(**{f"{name}_SPLIT": 3})
        assert "add_parts" in split.source(a, b, implementation=name)
        close(split(a, b, implementation=name), a.astype(np.float64) @ b)


@pytest.mark.memory
def test_passes_keep_their_sums(rng):
    a, b = normal(rng, (9, 40)), normal(rng, (40, 37))
    with ckw.Context(paths="cpu"):
        close(ops.matmul.pin(tiled_KC=16, tiled_NV=1)(a, b, implementation="tiled"), a.astype(np.float64) @ b)


@pytest.mark.slow
def test_a_long_sum_does_not_stall(path):
    ones = np.broadcast_to(np.float32(1), 2**25)
    assert ops.matmul(ones, ones) == 2**25


def test_integers_wrap_and_dtypes_mix(rng):
    a, b = rng.integers(-(2**31), 2**31, (9, 12), np.int32), rng.integers(-128, 128, (12, 20), np.int8)
    np.testing.assert_array_equal(ops.matmul(a, b), a @ b, strict=True)
    np.testing.assert_array_equal(ops.matmul(b.T, b), b.T @ b, strict=True)


def test_empty_operands():
    out = np.full((3, 4), np.nan, np.float32)
    ops.matmul(np.ones((3, 0), np.float32), np.ones((0, 4), np.float32), out=out)
    assert not out.any()
    assert ops.matmul(np.ones((0, 3), np.float32), np.ones((3, 4), np.float32)).shape == (0, 4)


def test_out_may_be_an_operand(rng, path):
    a = normal(rng, (40, 40))
    expected = a.astype(np.float64) @ a
    ops.matmul(a, a, out=a)
    close(a, expected)


def test_only_a_constant_is_packed_once(rng):
    a, b = normal(rng, (20, 30)), normal(rng, (30, 40))
    with ckw.Context(paths="cpu") as context:
        frozen, before = ckw.constant(b), a.astype(np.float64) @ b
        ops.matmul(a, frozen)
        ops.matmul(a, b, implementation="packed")
        b *= 2
        close(ops.matmul(a, b, implementation="packed"), 2 * before)
        launches = context.stats.launches
        close(ops.matmul(a, frozen), before)
        assert (ops.matmul.last_implementation, context.stats.launches - launches) == ("packed", 1)


def test_following_work_joins_the_product(rng, path):
    @ckw.fuse
    def dense(x, w, bias, residual):
        return (ops.relu(x @ w + bias) + residual).astype(np.float16)

    x, w, bias, residual = (normal(rng, shape) for shape in [(2, 21, 17), (17, 35), 35, (2, 21, 35)])
    close(dense(x, w, bias, residual), np.maximum(x.astype(np.float64) @ w + bias, 0) + residual, np.float16)
    assert len(dense.kernels(x, w, bias, residual)) == 1


@pytest.mark.slow
def test_gradient(rng):
    a, b, weights = normal(rng, (10, 20)), normal(rng, (20, 30)), normal(rng, (10, 30))
    left, right = ckw.grad(lambda a, b: (ops.matmul(a, b) * weights).sum(), argnums=(0, 1))(a, b)
    close(left, weights.astype(np.float64) @ b.T)
    close(right, a.T.astype(np.float64) @ weights)


@pytest.mark.parametrize(("items", "local_bytes"), [(1024, 49152), (256, 32768), (64, 4096), (1, 1024)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_default_blocks_fit_the_device(items, local_bytes, dtype):
    w = ckw.KernelWriter("product", ckw.Target(("gpu",), compute_units=80, max_items=items, local_bytes=local_bytes))
    a, b, out = (w.tensor(name, ckw.TensorInfo(dtype, (4096, 4096))) for name in ("a", "b", "out"))
    ops.tiled.matmul.blocked(w, a, b, out=out)
    (entry,) = w.emit().entries
    assert min(items, 256) / 2 <= entry.items[0] <= items
    assert entry.local_bytes <= local_bytes


@pytest.mark.slow
def test_the_largest_block(rng):
    a, b = normal(rng, (130, 50)), normal(rng, (50, 260))
    with ckw.Context(paths="gpu"):
        largest = ops.matmul.pin(blocked_BM=128, blocked_BN=128, blocked_TM=8, blocked_TN=8, blocked_BK=8)
        close(largest(a, b), a.astype(np.float64) @ b)


@pytest.mark.parametrize(
    ("left", "right", "message"),
    [
        ((2, 3), (4, 5), r"'a' is float32\[2, 3\] and 'b' is float32\[4, 5\].*as many columns"),
        ((), (4, 5), "at least one axis"),
        ((2, 3, 4), (3, 4, 5), "do not broadcast"),
    ],
)
def test_shapes_that_do_not_fit(left, right, message):
    with pytest.raises(ckw.ArgumentError, match=message):
        ops.matmul(np.ones(left, np.float32), np.ones(right, np.float32))


def quantised(rng, shape, dtype):
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)


@pytest.mark.memory
@pytest.mark.parametrize(
    ("path", "name"), [("cpu", "pairs"), ("cpu", "packed"), ("gpu", "pairs"), ("cpu", "definition")]
)
def test_qmatmul_is_exact(rng, path, name):
    a, b = quantised(rng, (2, 7, 37), np.uint8), quantised(rng, (37, 19), np.int8)
    a_zero, b_zero, bias = quantised(rng, (7, 1), np.uint8), quantised(rng, 19, np.int8), quantised(rng, 19, np.int16)
    with ckw.Context(paths=path):
        got = ops.qmatmul(a, b, a_zero=a_zero, b_zero=b_zero, bias=bias, implementation=name)
    expected = (a.astype(np.int32) - a_zero) @ (b.astype(np.int32) - b_zero) + bias
    np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.thorough
@pytest.mark.slow
def test_qmatmul_extremes_do_not_saturate(path):
    a, b = np.full((3000, 3), 255, np.uint8).T, np.full((70, 3000), -128, np.int8).T
    assert (ops.qmatmul(a, b, b_zero=127) == -255 * 255 * 3000).all()
    assert ops.qmatmul(b[:, 0], b[:, 0], a_zero=127, b_zero=127) == 255 * 255 * 3000


@pytest.mark.thorough
@pytest.mark.slow
def test_qmatmul_scales_sums_that_do_not_fit_int32(path):
    a = np.full((2, 40000), 255, np.uint8)
    assert ops.qmatmul(a, a.T, b_zero=np.uint8([0, 5]), scale=2.0**-25, dtype=np.int8).tolist() == [[78, 76]] * 2
    assert ops.qmatmul(a[0, :2], a[0, :2], bias=2**31 - 1, dtype=np.int64) == 2 * 255**2 + 2**31 - 1


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.float32])
def test_qmatmul_requantises_each_channel(rng, dtype):
    a, b = quantised(rng, (9, 16), np.int8), quantised(rng, (16, 33), np.uint8)
    scale = np.float32(2.0) ** -rng.integers(1, 10, 33).astype(np.float32)  # Powers of two make ties.
    expected = ((a.astype(np.int64) + 3) @ (b.astype(np.int64) - 120)) * scale.astype(np.float64)
    if dtype is np.float32:
        expected += 5
    else:
        expected = np.clip(np.rint(expected) + 5, np.iinfo(dtype).min, np.iinfo(dtype).max)
    got = ops.qmatmul(a, b, a_zero=-3, b_zero=120, scale=scale, out_zero=5, dtype=dtype)
    np.testing.assert_array_equal(got, expected.astype(dtype), strict=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"a": np.ones((2, 3), np.float32)}, r"'a' is float32\[2, 3\]; expected int8"),
        ({"a_zero": 0.5}, "'a_zero' is float"),
        ({"scale": np.ones(3, np.float32)}, r"'scale' is float32\[3\].*4 columns"),
        ({"dtype": complex}, "dtype="),
    ],
)
def test_qmatmul_refuses(options, message):
    with pytest.raises(ckw.ArgumentError, match=message):
        ops.qmatmul(**{"a": np.ones((2, 3), np.int8), "b": np.ones((3, 4), np.int8), **options})


@pytest.mark.memory
def test_dot_pairs_at_every_width(rng):
    @ckw.kernel
    def dots(w, a, b, out):
        w.grid(1)
        out.store(ckw.dot_pairs(a.load(0, 31), b.load(0, 31)), 0)

    a, b, out = quantised(rng, 62, np.int16), quantised(rng, 62, np.int16), np.empty(31, np.int32)
    a[:2] = b[:2] = a[-2:] = b[-2:] = -(2**15)  # The one sum that wraps.
    dots(a.view(np.int32), b.view(np.int32), out)
    np.testing.assert_array_equal(out, (a.astype(np.int32) * b).reshape(31, 2).sum(axis=1, dtype=np.int32))
    with pytest.raises(ckw.TraceError, match="int32 words"):
        dots(a, b, out)


def test_a_ragged_depth_is_not_split(path):
    assert len(ops.matmul.kernels(np.zeros((1009, 203), np.float32), np.zeros(203, np.float32))) == 1


def test_a_team_that_stores_ragged_rows_in_a_loop(rng):
    """PoCL aborted the process on this kernel."""
    x = rng.random((7, 45))
    with ckw.Context(paths="gpu"):
        close(ckw.fuse(lambda x: x @ x.T)(x), x @ x.T, x.dtype)
