"""Large tiles are arrays and loops: their source is short, and they mean what small ones do."""

import inspect
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import ckw
from ckw.cl.target import Target

ATTENTION = runpy.run_path(Path(__file__).parents[2] / "samples" / "24_flash_attention.py")["attention"]
TARGETS = [
    Target(),
    Target(paths=("gpu",)),
    Target(paths=("cpu",), vector_bytes=32, clang_vectors=True, x86=frozenset({"avx2", "fma"})),
    Target(paths=("cpu",), vector_bytes=64, clang_vectors=True, x86=frozenset({"avx2", "avx512", "fma"})),
]


def source(body, target, *shapes, **constants):
    """Without the helpers."""
    w = ckw.KernelWriter("k", target)
    named = zip(list(inspect.signature(body).parameters)[1:], shapes, strict=False)
    body(w, *(w.tensor(name, ckw.TensorInfo(np.float32, shape)) for name, shape in named), **constants)
    text = w.emit().source
    return text[text.index("__kernel") :]


def product(w, a, b, out, size=1):
    i, j = w.grid(ckw.cdiv(out.dim(0), 32 * size), ckw.cdiv(out.dim(1), 64))
    acc = w.var(ckw.zeros((32 * size, 64), out.dtype))
    with w.loop(0, a.dim(1), 128) as k:
        left, right = a.load((i * 32 * size, k), (32 * size, 128)), b.load((k, j * 64), (128, 64))
        acc += left @ right
    out.store(acc, (i * 32 * size, j * 64))


@pytest.mark.parametrize("target", TARGETS)
def test_a_product_is_short_whatever_its_size(target):
    small, large = (source(product, target, ("m", "k"), ("k", "n"), ("m", "n"), size=size) for size in (1, 10))
    assert small.count("\n") <= 80 and large.count("\n") <= small.count("\n") + 5
    assert all(f"float {name}[" in small for name in ("acc", "left", "right"))


@pytest.mark.parametrize("target", TARGETS)
def test_flash_attention_is_short(target):
    text = source(ATTENTION.__wrapped__, target, *[(8, 1000, 64)] * 4)
    assert text.count("\n") <= 150
    assert all(f"float {name}[" in text for name in ("queries", "peak", "total", "acc", "scores", "weights", "k_T"))


@pytest.mark.parametrize(("rows", "keys"), [(1, 16), (4, 16), (16, 16), (32, 32)])
def test_small_tiles_that_feed_a_long_product_are_arrays_too(rows, keys):
    text = ATTENTION.source(*[ckw.TensorInfo(np.float32, (8, 512, 64))] * 4, BM=rows, BN=keys)
    assert text[text.index("__kernel") :].count("\n") <= 150


@pytest.mark.memory
def test_attention_with_small_ragged_tiles(path, rng):
    q, k, v = rng.standard_normal((3, 1, 21, 50), np.float32)
    out, weights = np.empty_like(q), np.exp(q[0] @ k[0].T / 50**0.5)
    ATTENTION(q, k, v, out, BM=5, BN=16)
    np.testing.assert_allclose(out[0], weights / weights.sum(1, keepdims=True) @ v[0], atol=1e-5)


def test_a_kernel_that_changes_python_state_is_traced_once():
    traces = []

    @ckw.kernel
    def counted(w, x):
        traces.append(None)
        x.store(x.load((0, 0), (4, 64)) @ x.load((0, 0), (64, 64)), (0, 0))

    counted.source(ckw.TensorInfo(np.float32, (64, 64)))
    assert len(traces) == 1


def everything(w, x, out, counts, h, n):
    tile = x.load((w.grid(1), 1), (h, n), edge="reflect")
    v = w.var(ckw.exp(tile) + ckw.arange(n))
    with w.while_(lambda: v < 100):
        v *= 2
    v[1:, ::2] = tile[:-1, ::2].astype(np.int8)
    wide = ckw.concatenate([v, tile.T.reshape(h, n)], 1)
    out.store(wide - wide.sum(0) / wide.max(1, keepdims=True), (0, 0), where=wide > 0)
    out.store(ckw.roll(tile.cumsum(0), 3, 1).cumprod(1) + tile.argmax(1)[:, None], (0, n))
    out.store(counts.atomic("add", tile, (0, 0)), (h, 0))


@pytest.mark.parametrize("target", TARGETS[1::2])
def test_source_does_not_grow_with_the_tile(target):
    shapes = [("a", "b"), ("c", "d"), ("e", "f")]
    small, *larger = (source(everything, target, *shapes, h=h, n=n) for h, n in ((32, 64), (320, 64), (32, 640)))
    assert all(each.count("\n") < 1.3 * small.count("\n") for each in larger)


@pytest.mark.thorough
@pytest.mark.parametrize("choices", [{}, {"BM": 4, "BN": 16}])
def test_debug_follows_attention(choices):
    q = np.ones((1, 64, 64), np.float32)
    assert "weights" in str(ATTENTION.debug(q, q.copy(), q.copy(), q.copy(), **choices))


def test_register_tiles_stay_in_registers():
    def blocked(w, a, b, out):
        acc = w.var(ckw.zeros((12, 64), out.dtype))
        with w.loop(a.dim(1)) as k:
            acc += a.load((0, k), (12, 1)) * b.load((k, 0), 64)
        out.store(acc, (0, 0))

    assert "aligned(" not in source(blocked, TARGETS[-1], (12, 100), (100, 64), (12, 64))


def test_what_is_only_passed_along_needs_no_array():
    def scale(w, x, out):
        at = w.grid(ckw.cdiv(x.dim(0), 4096)) * 4096
        out.store(ckw.exp(x.load(at, 4096)) * 2, at)

    text = source(scale, TARGETS[-1], ("n",), ("n",))
    assert "aligned(" not in text and text.count("exp") == 1


def test_constants_are_still_known_to_python():
    ramp = ckw.arange(2000) * 2 + ckw.ones((3, 2000), np.int64)
    assert int(ramp.sum()) == 3 * 2000**2
    np.testing.assert_array_equal(np.asarray(ramp.T[5:9]), np.full((3, 1), 1).T + np.arange(10, 18, 2)[:, None])
    np.testing.assert_array_equal(np.asarray(ckw.sin(ckw.arange(900, dtype=np.float64))), np.sin(np.arange(900.0)))


@pytest.mark.memory
def test_loads_see_memory_as_it_was(path):
    @ckw.kernel
    def shuffle(w, x, y):
        w.grid(1)
        before = x.load((0, 0), (40, 40))
        x.store(before.T, (0, 0))
        v = w.var(before)
        first = v.copy()
        with w.loop(2):
            v[1:] = v[:-1]
            v.set(v @ v % 7)
            y.store(y.load((0, 0), (40, 40))[::-1] + before, (0, 0))
        x.store(x.load((0, 0), (40, 40)) + first - v, (0, 0))

    x, y = np.random.default_rng(0).integers(0, 9, (2, 40, 40), np.int32)
    v, expected = x.copy(), y[::-1] + x
    for _ in range(2):
        v[1:] = v[:-1].copy()
        v = v @ v % 7
    expected = x.T + x - v, expected[::-1] + x
    shuffle(x, y)
    np.testing.assert_array_equal([x, y], expected)


@pytest.mark.memory
@pytest.mark.parametrize("turned", [False, True])
def test_an_output_may_be_its_input(turned):
    @ckw.kernel
    def twice(w, x, out):
        at = (w.grid(2) * 48, 0)
        tile = x.load(at, (48, 48))
        out.store((tile.T if turned else tile[::-1]) * 2 + tile, at)

    x = np.arange(96 * 48, dtype=np.float32).reshape(96, 48)
    expected = np.concatenate([(half.T if turned else half[::-1]) * 2 + half for half in np.split(x, 2)])
    twice(x, x)
    np.testing.assert_array_equal(x, expected)


@pytest.mark.memory
def test_work_items_share_large_tiles(path):
    """What follows from loads that a group shares may decide on a barrier, and a load does not pass one."""

    @ckw.kernel
    def swap(w, x, out):
        item, shared = w.items(2), w.local(np.int32, (2, 1000))
        shared.store(x.load((item, 0), 1000), (item, 0))
        with w.if_(w.var(x.load((0, 0), 1000)).max() > 0):
            w.barrier()
            other = shared.load((1 - item, 0), 1000)
            w.barrier()
            shared.store(ckw.zeros(1000, np.int32), (item, 0))
            w.barrier()
            out.store(other + w.group_reduce("sum", other.sum()) + shared.load((0, 0)), (item, 0))

    x = np.arange(2000, dtype=np.int32).reshape(2, 1000)
    out = np.zeros_like(x)
    swap(x, out)
    np.testing.assert_array_equal(out, x[::-1] + x.sum())


@pytest.mark.memory
def test_gathers_and_atomics(path):
    @ckw.kernel
    def count(w, x, table, counts, ranks):
        bins = table.load(x.load(0, 1000), 1000, fill=3)
        ranks.store(counts.atomic("add", ckw.ones(1000, np.int32), bins), 0)
        counts.atomic("compare_exchange", -ckw.arange(1000), 0, expected=0)

    x, table = np.random.default_rng(0).integers(-2, 50, 999), np.arange(50) % 7
    counts, ranks = np.zeros(9, np.int32), np.empty(999, np.int32)
    count(x, table, counts, ranks)
    bins = np.append(np.where(x < 0, 3, table[x]), 0)
    assert counts.tolist() == [*np.bincount(bins), -7, -8]
    assert ranks.tolist() == [(bins[:at] == bins[at]).sum() for at in range(999)]


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.complex64, np.uint8, bool])
def test_reductions_and_products_in_each_kind(path, dtype, rng):
    def results(a, b):
        return [a.sum(0), a.max(1), a.min(), a.any(1), (a[:, :3] * a[:, 3:6]).prod(1), a @ b, b.T @ a[0], a[1] @ b]

    @ckw.kernel
    def reduce(w, a, b, *outs):
        for out, tile in zip(outs, results(a.load((0, 0), (70, 37)), b.load((0, 0), (37, 50))), strict=True):
            assert tile.dtype == out.dtype
            out.store(tile, (0,) * out.ndim)

    a, b = (rng.integers(0, 4, shape).astype(dtype) for shape in ((70, 37), (37, 50)))
    if a.dtype.kind in "fc":
        a[5, 36] = np.nan
        b *= 1 + 2j if a.dtype.kind == "c" else -1
    expected = [np.array(each) for each in results(a, b)]
    outs = [np.zeros_like(each) for each in expected]
    reduce(a, b, *outs)
    for ours, theirs in zip(outs, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.thorough
def test_long_sums_stay_accurate(path):
    @ckw.kernel
    def sums(w, x, out):
        tile = x.load(0, 65536)
        out.store(ckw.stack([tile.sum(), tile.reshape(-1, 16).sum(), tile.reshape(-1, 16).sum(0)[3] * 16]), 0)

    out = np.empty(3, np.float32)
    sums(np.full(65536, 0.1, np.float32), out)
    np.testing.assert_allclose(out, 6553.6, rtol=2e-6)


@pytest.mark.thorough
def test_a_guessed_float_is_still_one(path):
    @ckw.kernel
    def tenths(w, out):
        v = w.var(ckw.zeros((40, 40)))
        with w.loop(3) as k:
            v += (ckw.arange(40) + k) * 0.1
        out.store(v.T + v.max(1), (0, 0))

    out, steps = np.empty((40, 40)), np.arange(40)
    tenths(out)
    total = steps * 0.1 + (steps + 1) * 0.1 + (steps + 2) * 0.1
    np.testing.assert_allclose(out, np.tile(total[:, None] + total.max(), 40), rtol=1e-15)
    assert "double" not in tenths.source(out.astype(np.float32))


@pytest.mark.thorough
def test_many_large_tiles_fit_in_private_memory():
    """Twenty of 128 KiB would not, side by side. Nor would one of 16 KiB for each of many work-items."""

    @ckw.kernel
    def chain(w, x):
        tile = x.load((0, 0), (128, 256))
        for _ in range(10):
            tile = (tile * 3 + 1).T[::-1]
        x.store(tile, (0, 0))

    @ckw.kernel
    def crowded(w, x):
        item = w.items(min(256, w.target.max_items))
        x.store(x.load((item, 0), 1040)[::-1], (item, 0))

    x = expected = np.arange(128 * 256, dtype=np.int32).reshape(128, 256)
    for _ in range(10):
        expected = (expected * 3 + 1).T[::-1]
    chain(x)
    np.testing.assert_array_equal(x, expected)
    x = np.arange(2 * 1040).reshape(2, 1040)
    crowded(x)
    np.testing.assert_array_equal(x, np.arange(2 * 1040).reshape(2, 1040)[:, ::-1])


def outer_products(w, a, b, out, h):
    acc = w.var(ckw.zeros((h, 64), out.dtype))
    with w.loop(a.dim(1)) as k:
        acc += a.load((0, k), (h, 1)) * b.load((k, 0), 64)
    out.store(acc, (0, 0))


@pytest.mark.parametrize(("h", "loops"), [(16, 6), (160, 0)])
def test_a_variable_that_nearly_fits_in_registers_is_unrolled(h, loops):
    assert source(outer_products, TARGETS[-1], (h, 100), (100, 64), (h, 64), h=h).count("#pragma unroll") == loops


def test_a_gpu_indexes_short_arrays_only_by_constants():
    def column(w, x):
        v = w.var(x.load((0, 0), (32, 1)))
        x.store(v * v, (0, 0))

    text = source(column, TARGETS[1], (32, 1))
    assert text.count("#pragma unroll") == text.count("for (") > 0


def shuffling(w, x, pairs, triples, n):
    v = w.var(x.load(0, n))
    with w.loop(2):
        even, odd = v[::2], v[1::2]
        v[::2], v[1::2] = even + odd, even - odd
        v[3::4] = 7
    pairs.store(ckw.stack([v, v * 2], -1).reshape(-1), 0)
    triples.store(ckw.stack([v, -v, v + 1], -1).reshape(-1), 0)


def test_strides_and_interleaving_move_whole_vectors():
    text = source(shuffling, TARGETS[-1], (1024,), (2048,), (3072,), n=1024)
    assert not re.search(r"(?<!float16\()(?<!float8\()(?<!float )\b(v|joined\w*)\[", text)
    assert ".even" not in text


@pytest.mark.memory
@pytest.mark.parametrize("n", [1024, pytest.param(1002, marks=pytest.mark.thorough)])
def test_strides_and_interleaving(path, n, rng):
    v = rng.integers(-99, 99, n, np.int32)
    pairs, triples = np.empty(2 * n, np.int32), np.empty(3 * n - 5, np.int32)
    ckw.kernel(lambda w, x, pairs, triples: shuffling(w, x, pairs, triples, n))(v, pairs, triples)
    for _ in range(2):
        v[::2], v[1::2] = v[::2] + v[1::2], v[::2] - v[1::2]
        v[3::4] = 7
    np.testing.assert_array_equal(pairs, np.stack([v, v * 2], -1).ravel())
    np.testing.assert_array_equal(triples, np.stack([v, -v, v + 1], -1).ravel()[:-5])


def test_a_group_whose_arrays_would_not_fit_has_fewer():
    @ckw.kernel
    def chain(w, x):
        top = w.items(16) * 32
        tile = x.load((top, 0), (32, 32))
        for _ in range(9):
            tile = (tile + 1).T[::-1]
        x.store(tile, (top, 0))

    @ckw.kernel
    def columns(w, x):
        top = w.items(128) * 64
        for at, v in enumerate([w.var(x.load((top, at), (64, 1))) for at in range(17)]):
            x.store(v + 1, (top, at))

    with ckw.Context(paths="cpu"):
        shared, written_out = (k.emit(ckw.TensorInfo(np.float64, (8192, 32))).entries[0] for k in (chain, columns))
    assert 0 < 16 * shared.private_bytes <= 2**20 and written_out.private_bytes == 0


def test_a_work_group_gives_way_to_private_memory():
    @ckw.kernel
    def flipped(w, x):
        top = w.grid(128) * 32
        x.store(x.load((top, 0), (32, 128))[::-1], (top, 0))

    x = np.arange(2.0**19).reshape(128, 32, 128)
    expected = x[:, ::-1].copy()
    flipped(x.reshape(-1, 128), work_group=(64,))
    np.testing.assert_array_equal(x, expected)
