"""Shuffles, team reductions and group products mean the same on every path."""

import functools
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import ckw
from tests.support import awkward, info
from tests.writer import nvidia

SAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "samples/09_group_matmul.py"))["matmul_transposed"].__wrapped__


def emit(function, target, *arrays, **constants):
    w = ckw.KernelWriter("group", target)
    function(w, *(w.tensor(f"x{number}", info(array)) for number, array in enumerate(arrays)), **constants)
    return w.emit()


def run(function, where, *arrays, **constants):
    """On the device's own paths, or on the emulation of a compute capability."""
    if where == "device":
        return ckw.launch(emit(function, ckw.context().target, *arrays, **constants), *arrays)
    return ckw.launch(
        nvidia.emulated(emit(function, nvidia.target(90, where == "wgmma"), *arrays, **constants)), *arrays
    )


def exchange(w, x, moved, sums, peaks, *, team):
    item = w.items(x.dim(0))
    tile = x.load((item, 0), 2)
    moved.store(w.shuffle(tile, 3 * item - 1, team), (item, 0))
    sums.store(w.group_reduce("sum", [item, item * item], team), (item, 0))
    peaks.store(w.group_reduce("max", tile, team), (item, 0))


@pytest.mark.thorough
@pytest.mark.memory
@pytest.mark.parametrize("where", ["device", "mma"])
@pytest.mark.parametrize(
    ("items", "team", "dtype"), [(64, 8, "f4"), (64, None, "f8"), (128, 64, "f2"), (8, None, "i1"), (12, 3, "?")]
)
def test_shuffles_and_team_reductions(where, items, team, dtype, rng):
    x = awkward(dtype, (items, 2), rng)
    moved, sums, peaks = np.zeros_like(x), np.zeros(x.shape, np.int64), np.zeros_like(x)
    run(exchange, where, x, moved, sums, peaks, team=team)
    size, item = team or items, np.arange(items)
    teams = x.reshape(-1, size, 2)
    np.testing.assert_array_equal(moved, x[item // size * size + (3 * item - 1) % size])
    np.testing.assert_array_equal(sums, np.stack([item, item * item], 1).reshape(teams.shape).sum(1).repeat(size, 0))
    np.testing.assert_array_equal(peaks, teams.max(1).repeat(size, 0))


SCANS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum, "any": np.logical_or}


def scan(w, x, out, *, kind, team):
    item = w.items(x.dim(0))
    for exclusive in (False, True):
        total = w.group_scan(kind, x.load((item, 0), 3), exclusive, team)
        assert total.dtype == out.dtype
        out.store(total, (int(exclusive), item, 0))


@pytest.mark.memory
@pytest.mark.parametrize(
    "where", ["cpu", "gpu", *(pytest.param(each, marks=pytest.mark.thorough) for each in ("device", "mma"))]
)
@pytest.mark.parametrize(
    ("items", "team", "kind", "dtype"),
    [
        (64, None, "sum", "i1"),
        *(
            pytest.param(*each, marks=pytest.mark.thorough)
            for each in [(128, 64, "max", "f2"), (12, 3, "prod", "u4"), (16, 4, "any", "f4"), (5, 1, "min", "i8")]
        ),
    ],
)
def test_scans(where, items, team, kind, dtype, rng):
    x = awkward(dtype, (items, 3), rng)
    inclusive = SCANS[kind].accumulate(x.reshape(-1, team or items, 3), 1)
    exclusive = np.roll(inclusive, 1, 1)
    exclusive[:, 0] = {"max": -np.inf, "min": 2**63 - 1}.get(kind, SCANS[kind].identity)
    out = np.zeros((2, *x.shape), inclusive.dtype)
    with ckw.Context(paths=where if where in ("cpu", "gpu") else None):
        run(scan, "mma" if where == "mma" else "device", x, out, kind=kind, team=team)
    np.testing.assert_array_equal(out, np.reshape([inclusive, exclusive], out.shape))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "side", "dtype"),
    [("device", 32, "f4"), ("device", 16, "f8"), ("device", 64, "f2"), ("mma", 32, "f2"), ("wgmma", 64, "f2")],
)
def test_group_products(where, side, dtype, rng):
    a, b = (rng.integers(-4, 5, (rows, 203)).astype(dtype) for rows in (70, 45))
    out = np.zeros((70, 45), np.float32)
    run(SAMPLE, where, a, b, out, SIDE=side, BUFFERS=2)
    np.testing.assert_array_equal(out, a.astype(np.float32) @ b.astype(np.float32).T)


@pytest.mark.skipif(nvidia.MISSING, reason="needs clang and ptxas")
@pytest.mark.parametrize(
    ("target", "dtype", "instructions"),
    [
        (nvidia.target(80), "f2", ["mma.sync", "ldmatrix", "cp.async.cg"]),
        (nvidia.target(90, wgmma=True), "f2", ["\nwgmma.mma_async", "cp.async.cg", "fence.proxy"]),
        (nvidia.target(90, wgmma=True), "f4", ["cp.async.cg", "ld.shared.v4.f32"]),
    ],
)
def test_the_ptx_of_a_product_assembles(target, dtype, instructions, tmp_path):
    a = np.broadcast_to(np.zeros((), dtype), (4096, 4096))
    ptx = nvidia.assemble(emit(SAMPLE, target, a, a, a, SIDE=128, BUFFERS=2), tmp_path)
    assert [each for each in instructions if each not in ptx] == []
    assert "trap" not in ptx
    assert ("mma" in ptx) == (dtype == "f2")  # float32 never drops to a lower precision.


def stored_product(w, a, b, out):
    item, blocks = w.items(128), [w.operand(np.float16, (1, 64, 64)) for _ in range(2)]
    total = w.accumulator(*blocks)
    for block, x in zip(blocks, (a, b), strict=True):
        with w.loop(item % 2 * 8, 64, 16) as k:
            block.store(x.load((item // 2, k), 8), (0, item // 2, k))
    w.barrier()
    total.add_product()
    for tile, row, column in total.tiles():
        out.store(tile, (row, column))


@pytest.mark.parametrize("target", [nvidia.target(90, wgmma=True), nvidia.target(0)], ids=["wgmma", "plain"])
def test_only_a_whole_group_waits_for_products(target):
    def every_other(w, out, *, pending):
        item, block = w.items(128), w.operand(np.float16, (1, 64, 64))
        block.store(1, (0, item // 2, 0))
        total = w.accumulator(block, block)
        total.add_product(0, pending)
        with w.if_(item % 2 == 0):
            for tile, row, column in total.tiles():
                out.store(tile, (row, column))

    out = np.zeros((64, 64), np.float32)
    assert "wait_products" not in emit(every_other, target, out, pending=0).source.partition("% 2 == 0")[2]
    with pytest.raises(ckw.TraceError, match="takes the whole group"):
        emit(every_other, target, out, pending=1)


def test_wgmma_sees_plain_stores(rng):
    a, b = rng.integers(-4, 5, (2, 64, 64)).astype(np.float16)
    out = np.zeros((64, 64), np.float32)
    source = emit(stored_product, nvidia.target(90, wgmma=True), a, b, out).source
    assert re.search(r"fence\.proxy\.async.*\n\s*barrier\(.*\n\s*ckw_wgmma", source)
    assert "fence.proxy" not in emit(stored_product, nvidia.target(80), a, b, out).source
    run(stored_product, "device", a, b, out)
    np.testing.assert_array_equal(out, a @ b.T)


@pytest.mark.skipif(nvidia.MISSING, reason="needs clang and ptxas")
def test_the_ptx_of_shuffles_assembles(tmp_path):
    x = np.zeros((256, 2), np.float32)
    assert "shfl.sync" in nvidia.assemble(emit(exchange, nvidia.target(80), x, x, x, x, team=32), tmp_path)


@pytest.mark.memory
def test_what_was_loaded_before_a_barrier_keeps_its_value():
    def twice(w, x, y):
        item = w.items(8)
        first, second = (w.shuffle(each.load(item), item ^ 1) for each in (x, y))
        mirrored = y.load(7 - item)
        w.barrier()
        y.store(-1, item)
        w.barrier()
        x.store(first + 10 * second + 100 * mirrored, item)

    x, y, item = np.arange(8), np.arange(8, 0, -1), np.arange(8)
    expected = x[item ^ 1] + 10 * y[item ^ 1] + 100 * y[::-1]
    run(twice, "device", x, y)
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("shape", [(16,), (4, 4)])
def test_sub_groups_shuffle_like_local_memory(shape):
    def rotate(w, x):
        at = w.items(shape)
        x.store(w.shuffle(x.load(at), (at[0] * 4 + at[1] if len(shape) > 1 else at) + 5), at)

    x = np.arange(16.0).reshape(shape)
    with ckw.Context(paths="subgroups") as context:
        assert ("sub_group_shuffle" in emit(rotate, context.target, x).source) == context.target.subgroup_shuffle
        run(rotate, "device", x)
    np.testing.assert_array_equal(x.ravel(), np.roll(np.arange(16), -5))


@pytest.mark.parametrize("meeting", ["barrier", "wait_copies", "raw"])
def test_what_other_items_wrote_is_loaded_again_after_a_barrier(path, rng, meeting):
    @ckw.kernel
    def smooth(w, x, shared_x):
        item, shared = w.items(64), w.local(np.float32, 66)
        raw = functools.partial(w.raw, "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);")
        meet = raw if meeting == "raw" else getattr(w, meeting)
        shared.store(shared_x.load(2 * item, 2), 2 * item)
        meet()
        with w.loop(10):
            means = [(each.load(item) + each.load(item + 2)) / 2 for each in (x, shared)]
            meet()
            x.store(means[0], item + 1)
            shared.store(means[1], item + 1)
            meet()
        shared_x.store(shared.load(item + 1), item + 1)

    expected = rng.random(66, np.float32)
    results = expected.copy(), expected.copy()
    smooth(*results)
    for _ in range(10):
        expected[1:-1] = (expected[:-2] + expected[2:]) / 2
    np.testing.assert_array_equal(results, [expected, expected])


def test_only_what_others_may_write_loses_restrict():
    w = ckw.KernelWriter("k")
    x, count, out = (w.tensor(name, ckw.TensorInfo(np.int32, 8)) for name in ("x", "count", "out"))
    out.store(count.atomic("add", x.load(0), 0), w.grid(8))
    assert re.findall(r"restrict (\w+)", w.emit().source) == ["x_ptr"]
