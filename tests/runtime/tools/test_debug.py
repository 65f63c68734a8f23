"""`debug`: one work-item's values, and the faults of a whole launch."""

import sys

import numpy as np
import pytest

import ckw
from ckw.errors import ArgumentError
from tests.support import DTYPES, awkward

thorough = pytest.mark.thorough


def floats(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def beside(found, code):
    """What is printed beside the first line with this text."""
    return next(line for line in str(found).splitlines() if code in line).partition("| ")[2]


def summary(accesses):
    return [(each.method, each.tensor, each.count, each.item, each.at) for each in accesses]


def is_clean(found):
    return not (found.outside or found.undefined or found.unwritten) and "no faults" in str(found)


@ckw.kernel
def smooth(w, x, out, by):
    i = w.grid(x.dim(0) // 4) * 4
    left, right = x.load(i - 1, 4), x.load(i + 1, 4)
    total = w.var(left * by)
    with w.loop(100) as k:
        total += k
    with w.if_(i > 100):
        total.set(0)
    with w.elif_(x.load(i) > 3):
        total[1] = 5
    out.store(total + right, i)


@pytest.mark.memory
def test_values_and_faults(path):
    x, out, tracer = floats(18), np.zeros(18, np.float32), sys.gettrace()
    found = smooth.debug(x, out, 0.5, item=1)
    assert (found.values("i"), found.values("k")) == ([4], [*range(63), 99])
    np.testing.assert_array_equal(found.values("left"), [x[3:7]], strict=True)
    np.testing.assert_array_equal(found.values("total")[-1], [4951.5, 5, 4952.5, 4953])
    assert beside(found, "left, right") == "left = x[3] = [3.0 4.0 5.0 6.0]"
    assert beside(found, "w.loop(100)") == "k = 0, 1, 2, ... 96 more, 99"
    assert beside(found, "w.if_(i > 100)") == "condition = False"
    assert beside(found, "total.set(0)") == "(not reached)"
    assert beside(found, "out.store(") == "out[4] <- [4956.5 11.0 4959.5 4961.0]"
    assert summary(found.outside) == [("load", "x", 1, (0,), (-1,))]
    assert "2 of 18 elements of 'out' never written: out[16:18]" in str(found)
    assert found.wrote["out"].tolist() == [[4], [5], [6], [7]]
    assert "out[4] &lt;- " in found._repr_html_()
    assert not out.any()
    assert sys.gettrace() is tracer


@ckw.kernel
def through_scratch(w, x, out):
    kept = w.scratch(x.dtype, x.shape, name="kept")
    with w.stage("fill"):
        i, j = w.grid(x.dim(0) - 1, x.dim(1))
        kept.store(x.load((i, j)), (i, j))
    with w.stage("drain"):
        row = w.grid(x.dim(0))
        out.store(kept.load((row, 0), 8), (row, 0))


@pytest.mark.memory
def test_reads_of_unwritten_scratch():
    found = through_scratch.debug(floats(3, 5), floats(3, 5), item={"fill": (1, 2), "drain": -1})
    assert summary(found.undefined) == [("load", "kept", 5, (2,), (2, 0))]
    assert summary(found.outside) == [("load", "kept", 9, (0,), (0, 5)), ("store", "out", 9, (0,), (0, 5))]
    assert (found.values("j"), found.values("row"), found.unwritten) == ([2], [2], ())


@pytest.mark.parametrize("item", [10, (0, 5), (0, 0, 0), "first", 1.5, {"fill": 0, "pour": 0}, {"drain": 3}])
def test_a_work_item_that_does_not_exist(item):
    with pytest.raises(ArgumentError, match="no work-item"):
        through_scratch.debug(floats(3, 5), floats(3, 5), item=item)


@thorough
def test_edges_and_masks_that_the_author_asked_for_are_no_faults(path):
    @ckw.kernel
    def careful(w, x, out):
        i = w.grid(2) * 4
        wanted = x.inside(i, 4)
        out.store(x.load(i - 1, 4, edge="clamp") + x.load(i, 4, where=wanted), i, where=wanted)

    assert is_clean(careful.debug(floats(6), floats(6)))


@thorough
@pytest.mark.parametrize("make", [lambda x: x, ckw.to_device], ids=["host", "device"])
def test_strided_arguments_and_updates_in_place(make):
    @ckw.kernel
    def all_but_a_column(w, x):
        i, j = w.grid(x.dim(0), x.dim(1) - 1)
        old = x.load((i, j))
        x.store(old * 2, (i, j))

    whole = make(floats(6, 8))
    found = all_but_a_column.debug(whole[::-2, 1:5], item=(1, 2))
    assert found.values("old") == [floats(6, 8)[3, 3]]
    assert str(found.unwritten[0]) == "3 of 12 elements of 'x' never written: x[0:3, 3]"
    np.testing.assert_array_equal(whole.get() if make is ckw.to_device else whole, floats(6, 8))


@thorough
def test_local_and_private_memory_and_group_operations(path):
    @ckw.kernel
    def reverse(w, out):
        group, item = w.groups(2), w.items(8)
        shared, own = w.local(np.int32, 8), w.private(np.int32, 2)
        shared.store(item, item, where=(group == 0) | (item < 7))
        own.store(1, 0)
        w.barrier()
        total = w.group_reduce("sum", item)
        out.store(shared.load(7 - item) + own.load(item // 7), (group, item))
        assert total.shape == ()

    found = reverse.debug(np.zeros((2, 8), np.int32), item=((1,), (3,)))
    assert summary(found.undefined) == [("load", "shared", 1, (1, 0), (7,)), ("load", "own", 2, (0, 7), (1,))]
    assert (found.values("total"), found.outside) == ([28], ())


@thorough
@pytest.mark.parametrize("shape", [(), (4,), (32, 32)], ids=str)
@pytest.mark.parametrize(("missing", "step"), [(None, 1), ("first", -1), ("second", -1), ("second", 1)])
def test_a_missing_barrier_is_a_race_even_where_the_result_is_right(missing, step, shape):
    @ckw.kernel
    def pass_along(w, out):
        group, item = w.groups(2), w.items(4)
        shared, corner = w.local(np.int32, (4, *shape), name="shared"), (0,) * len(shape)
        shared.store(ckw.full(shape, item), (item, *corner))
        if missing != "first":
            w.barrier()
        theirs = shared.load((item + step, *corner), shape, edge="clamp").sum()
        if missing != "second":
            w.barrier()
        shared.store(ckw.full(shape, theirs), (item, *corner))
        out.store(w.group_scan("sum", shared.load((item, *corner))) + w.group_reduce("max", item), (group, item))

    found = pass_along.debug(np.zeros((2, 4), np.int32))
    assert {each.tensor for each in found.races} == ({"shared"} if missing else set())
    assert ("with no barrier between" in str(found)) == bool(missing) != is_clean(found)


@thorough
def test_lanes_that_are_off_show_no_value_and_make_no_fault(path):
    @ckw.kernel
    def count_down(w, x, out):
        left, at = w.var(x.load(0, 4)), ckw.arange(4)
        with w.while_(lambda: left > 0):
            left -= 1
        with w.if_(at < 2):
            ahead = x.load(2, 4)
            left += ahead
        with w.if_(at > 5):
            left += 100
        out.store(left, 0)

    found = count_down.debug(np.int32([0, 1, 2, 3]), np.zeros(4, np.int32))
    assert is_clean(found)
    assert beside(found, "left -= 1") == "left = [- 0 1 2]"
    assert beside(found, "ahead =") == "ahead = x[2] = [2 3 - -]"
    assert beside(found, "left += 100") == "(not reached)"
    assert len(found.values("left")) == 1 + 3 + 1


@thorough
def test_every_dtype_comes_back_as_it_was(rng):
    @ckw.kernel
    def load_all(w, *tensors):
        tiles = [each.load((0, 0), (2, 3)) for each in tensors]
        assert tiles

    arrays = [awkward(dtype, (2, 3), rng) for dtype in DTYPES]
    found = load_all.debug(*arrays)
    for number, array in enumerate(arrays):
        np.testing.assert_array_equal(found.values(f"tiles[{number}]")[0], array, strict=True)


@thorough
def test_large_tiles_helpers_and_python_loops(rng):
    def twice(tile):
        return tile + tile

    @ckw.kernel
    def product(w, a, b, out):
        total = w.var(a.load((0, 0), (32, 64)) @ b.load((0, 0), (64, 32)))
        for power in range(2):
            total.set(twice(total) + power)
        out.store(total, (1, 0))

    a, b = (rng.integers(0, 5, shape).astype(np.float32) for shape in ((32, 64), (64, 32)))
    found = product.debug(a, b, floats(32, 32))
    np.testing.assert_array_equal(found.values("total"), [a @ b, 2 * a @ b, 4 * a @ b + 1])
    np.testing.assert_array_equal(found.values("result")[0], 2 * a @ b)
    assert beside(found, "for power") == "power = 0, 1"
    assert summary(found.outside) == [("store", "out", 32, (), (32, 0))]
    assert str(found.unwritten[0]).endswith("out[0, 0:32]")


@thorough
def test_large_tiles_through_scratch_and_lanes_of_their_own(path):
    @ckw.kernel
    def relay(w, x, out):
        kept = w.scratch(x.dtype, (64, 64), name="kept")
        with w.stage("fill"):
            tile = x.load((0, 0), (64, 64))
            with w.if_(tile < 4000):
                beyond = x.load((1, 0), (64, 64))
                kept.store(beyond, (0, 0))
        with w.stage("drain"):
            out.store(kept.load((0, 0), (64, 64)), (0, 1))

    x = floats(64, 64)
    found = relay.debug(x, x.copy())
    (beyond,) = (each for each in found.seen if "beyond" in each.names)
    np.testing.assert_array_equal(beyond.on, x < 4000)
    np.testing.assert_array_equal(beyond.value[:63], x[1:])
    assert summary(found.undefined) == [("load", "kept", 96, (), (62, 32))]
    assert summary(found.outside) == [("store", "out", 64, (), (0, 64))]
    assert str(found.unwritten[0]).endswith("out[0:64, 0]")


@thorough
def test_complex_numbers_bfloat16_and_packed_stores():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16

    @ckw.kernel
    def mix(w, z, b, out):
        turned, twice = z.load(1, 4) * 1j, b.load(0, 4) * 2
        count = out.store_packed(turned, 0, where=twice > 2)
        assert count.shape == ()

    z, b = np.arange(4, dtype=np.complex64) + 1j, np.arange(4).astype(bfloat16)
    found = mix.debug(z, b, z.copy())
    np.testing.assert_array_equal(found.values("turned")[0], np.append(z[1:], np.complex64(0)) * 1j, strict=True)
    np.testing.assert_array_equal(found.values("twice")[0], b + b, strict=True)
    assert beside(found, "store_packed") == "out[0] <- packed [- - -1+3j 0+0j]"
    assert (found.values("count"), summary(found.outside)) == ([2], [("load", "z", 1, (), (4,))])
    assert str(found.unwritten[0]).endswith("out[2:4]")


@thorough
def test_atomics_raw_code_and_many_axes():
    @ckw.kernel
    def histogram(w, x, counts, other):
        at = w.grid(*x.shape)
        counts.atomic("add", 1, x.load(at))
        w.raw("{{ other }}[0] = 1;", other=other)

    x = np.zeros((2, 3, 2, 2), np.int32)
    x[1, 2, 0, 1] = x[1, 2, 1, 1] = 9
    found = histogram.debug(x, np.zeros(4, np.int32), floats(2), item=(1, 1, 0, 1))
    assert [found.values(f"at[{axis}]") for axis in range(4)] == [[1], [1], [0], [1]]
    assert summary(found.outside) == [("atomic", "counts", 2, (1, 2, 0, 1), (9,))]
    assert (found.unwritten, list(found.unchecked)) == ((), ["other"])


@thorough
def test_images_and_batches():
    @ckw.kernel(images=["out"])
    def paint(w, x, out):
        i = w.grid(2)
        out.store(x.load((i, 4), 4), (i, 4))

    @ckw.kernel
    def batched(w, x, out):
        x, out = w.batches(4, x, out)
        row = w.grid(3)
        out.store(x.load((row, 0), 2), (row, 0))

    if ckw.context().target.images:
        assert str(paint.debug(floats(2, 8), floats(2, 8)).unwritten[0]).endswith("out[0:2, 0:4]")
    found = batched.debug(floats(10, 2), floats(10, 2), item=(1, 2))
    assert beside(found, "out.store") == "x[2, 0] = [12.0 13.0]"
    assert str(found.unwritten[0]).endswith("out[3, 0:2], out[7, 0:2]")


def test_a_fused_function_shows_arrays_that_are_never_stored(rng):
    @ckw.fuse
    def softmax(x):
        e = np.exp(x - x.max(-1, keepdims=True))
        e *= 2
        return e / e.sum(-1, keepdims=True)

    x = rng.random((40, 32), np.float32)
    found = softmax.debug(x, item=-1)
    row, column = found.wrote["out"][0]
    e = np.exp(x[row] - x[row].max())
    np.testing.assert_allclose(found.values("e"), [e[column:][:8], 2 * e[column:][:8]], 1e-5)
    assert beside(found, "return e /").startswith(f"result[{row}, {column}:")
    assert not (found.undefined or found.unwritten)


@thorough
def test_a_fused_update_is_left_undone():
    @ckw.fuse
    def step(x, rate):
        x -= rate * x.sum()

    x = floats(8)
    assert step.debug(x, 0.5).values("x")[0][0] == -14
    np.testing.assert_array_equal(x, floats(8))
    assert not ckw.ops.relu.debug(floats(0)).unwritten


@thorough
def test_a_fused_index_out_of_range_is_a_fault():
    take = ckw.fuse(lambda x, at: x[at])
    assert is_clean(take.debug(floats(5), np.array([1, 4])))
    assert "a call would raise: " in str(take.debug(floats(5), np.array([1, 5])))


@thorough
def test_an_operators_own_implementation():
    @ckw.operator
    def doubled(x):
        return x * 2

    @doubled.implementation("short", priority=1)
    def _(w, x, out):
        with w.stage("add"):
            i = w.grid(x.dim(0) - 1)
            value = x.load(i)
            out.store(value + value, i)

    found = doubled.debug(floats(5), item=3)
    assert (found.values("value"), found.unwritten[0].count) == ([3], 1)


@thorough
def test_layers_that_share_a_function(path):
    @ckw.fuse
    def layers(x, weights):
        for each in weights:
            x = each * x.sum()
        return x

    found = layers.debug(np.ones(32, np.float32), [np.ones(32, np.float32) for _ in range(3)])
    assert [each[0] for each in found.values("x")] == [32, 32**2, 32**3]
    assert not (found.undefined or found.unwritten)


@thorough
def test_a_loop_that_writes_an_argument():
    @ckw.fuse
    def grow(x):
        for i in range(1, len(x)):
            x[i] += x[i - 1]
        doubled = 2 * x
        return doubled

    x = np.ones(40, np.float32)
    assert grow.debug(x).values("doubled")[0].tolist() == [2, 4, 6, 8, 10, 12, 14, 16]
    assert (x == 1).all()


def test_handwritten_source_has_no_lines():
    arguments = {"x": ckw.TensorInfo("int32", 1)}
    one = ckw.SourceKernel(
        "kernel void one(global int *x) { *x = 1; }", "one", arguments=arguments, outputs="x", grid=1
    )
    with pytest.raises(ArgumentError, match="no Python lines"):
        one.debug(np.zeros(1, np.int32))
