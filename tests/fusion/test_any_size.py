"""Once a size has varied, one trace and one kernel serve every other. What Python takes from a size is guarded."""

import math
import sys

import numpy as np
import pytest

import ckw
from ckw import ops
from ckw.runtime.jit import ledger
from tests.fusion.agree import floats, same
from tests.traces import count_traces

WEIGHTS, FILTERS = floats(40, 24), floats(5, 3, 3, 4)
FACTOR = 2


@pytest.fixture(autouse=True)
def never_earning_a_kernel(monkeypatch):
    monkeypatch.setattr(ledger, "BUILD_SECONDS", 1e9)


def builds(fused, function, shapes):
    """How many kernels these calls took. Each must be right."""
    stats = ckw.context().stats
    count = 0
    for shape in shapes:
        ours, theirs, before = floats(*shape), floats(*shape), stats.builds
        got = fused(ours)
        count += stats.builds - before
        same((got, ours), (function(theirs), theirs))
    return count


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def update(x):
    x[:, 3:] += x[:, :-3]


def turned(x):
    return np.concatenate([x.T[::-1], x.T[:2] * 2]).argmax(0), np.pad(x, ((0, 0), (2, 1)), "reflect")


@pytest.mark.thorough
@pytest.mark.memory
@pytest.mark.parametrize("function", [softmax, update, turned, lambda x: np.maximum(x @ WEIGHTS, 0)])
def test_one_kernel_serves_any_number_of_rows(function, path):
    fused = ckw.fuse(function)
    builds(fused, function, [(2, 40), (64, 40)])
    assert builds(fused, function, [(67, 40), (90, 40), (50, 40)]) == 0


def standardise(x):
    return (x - x.mean()) / x.std()


@pytest.mark.parametrize(
    ("function", "rank"), [(standardise, 1), (softmax, 3), (lambda x: x.T @ x / len(x), 2), (lambda x: x[1:].sum(0), 2)]
)
def test_a_hundred_sizes_take_few_builds_and_no_more_traces(function, rank):
    fused = ckw.fuse(function)
    traces, shapes = count_traces(fused), np.random.default_rng(rank).integers(3, 3000 ** (1 / rank) + 40, (100, rank))
    assert builds(fused, function, shapes.tolist()) <= 4
    assert len(traces) <= 4


def test_an_int_may_be_an_offset_or_a_length():
    def batch(x, i):
        return x[i * 32 : (i + 1) * 32].sum(0)

    def attend(cache, query, length):
        return softmax(cache[:length] @ query) @ cache[:length]

    x, query, stats = floats(640, 8), floats(8), ckw.context().stats
    for function, args in ((batch, ()), (attend, (query,))):
        fused, before = ckw.fuse(function), stats.builds
        traces = count_traces(fused)
        for number in range(1, 20):
            same(fused(x, *args, number), function(x, *args, number))
        assert stats.builds - before <= 3
        assert len(traces) <= 3
    for number in (-1, -3, 20, 25, 0):
        same(ckw.fuse(batch)(x, number), batch(x, number))


def test_ints_of_one_name_are_two_sizes():
    fused, x = ckw.fuse(lambda x, part, x_dim0: x[part][:x_dim0] * 2), floats(50)
    for start, stop, count in ((8, 12, 2), (12, 17, 3), (1, 30, 9), (3, sys.maxsize, 4), (-(2**70), 9, 5)):
        same(fused(x := x[1:], slice(start, stop), count), x[start:stop][:count] * 2)


def test_a_view_of_a_growing_cache_may_have_an_axis_of_one():
    fused = ckw.fuse(lambda cache: cache.sum(2))
    for batch, heads, length, room in ((2, 3, 5, 16), (3, 2, 6, 32), (2, 1, 7, 32)):
        same(fused(view := floats(batch, heads, room, 4)[:, :, :length]), view.sum(2))


def test_arrays_that_have_to_be_copied_share_a_kernel_too():
    fused, before = ckw.fuse(lambda x: x * 5 - 11), ckw.context().stats.builds
    for size in range(2, 9):
        packed = np.zeros(size, "u1,i4")["f1"]
        packed[:] = np.arange(size)
        same(fused(packed), packed * 5 - 11)
    assert ckw.context().stats.builds - before <= 2


@pytest.mark.thorough
def test_layers_take_any_batch(path):
    def layers(x):
        return ops.pool2d(ops.conv2d(x, FILTERS, padding=1), "max", 2)

    fused, x = ckw.fuse(layers), floats(40, 8, 8, 4)
    reference = ops.conv2d(x.astype(np.float64), FILTERS, padding=1, implementation="definition")
    reference = reference.reshape(40, 4, 2, 4, 2, 5).max((2, 4)).astype(np.float32)
    before = ckw.context().stats.builds
    for count in (2, 17, 33, 20):
        same(fused(x[:count]), reference[:count])
    assert ckw.context().stats.builds <= before + 2


USING_THE_COUNT = {
    "a count in Python": lambda x: x / len(x),
    "a branch on the count": lambda x: x * 5 if 4 <= len(x) <= 6 else x * 3,
    "a count in a function of tiles": lambda x: ckw.apply(lambda t: t / len(x), x),
    "a sum over rows": lambda x: x - x.mean(0),
    "reversed rows": lambda x: x[::-1] * 1,
    "the row's number": lambda x: np.triu(x) + np.arange(len(x), dtype=x.dtype)[:, None],
    "all pairs": lambda x: x @ x.T,
    "a slice of the rows": lambda x: x[:4] * 2,
    "a loop over the rows": lambda x: sum(row for row in x),
    "the count as text": lambda x: x * int(f"{len(x)}1"),
}


@pytest.mark.parametrize("name", USING_THE_COUNT)
def test_what_python_takes_from_a_size_holds_for_every_call(name):
    function = USING_THE_COUNT[name]
    reference = USING_THE_COUNT["a count in Python"] if "tiles" in name else function
    builds(ckw.fuse(function), reference, [(3, 6), (5, 6), (7, 6), (6, 6), (2, 6)])


def test_each_layer_starts_with_a_kernel_of_its_own():
    layer = ckw.fuse(lambda x, w: x * w)
    for size in (5, 6):
        same(layer(x := floats(size), ckw.constant(x)), x * x)
        assert [step.nest.rows[0].size for step in layer._last.plan.steps] == [size]


def test_a_busy_shape_gets_a_kernel_of_its_own(monkeypatch):
    def function(x):
        return x * 3 - 1

    fused = ckw.fuse(function)
    assert [builds(fused, function, [(count,)]) for count in (111, 112, 113, 114, 111)] == [1, 1, 0, 0, 0]
    assert builds(fused.pin(), function, [(117,), (118,)]) == 2
    monkeypatch.setattr(ledger, "BUILD_SECONDS", 1e-7)
    assert builds(fused, function, [(116,)] * 3) == 1


def test_a_tuned_shape_keeps_its_own_kernel_and_tuning_keeps_the_traces():
    fused, x = ckw.fuse(lambda x: x * 5 + 2), floats(300)
    for size in (301, 302):
        fused(floats(size))
    fused.tune(x, mode="rapid", budget=0.01)
    traces = count_traces(fused)
    for size, count in ((301, 0), (303, 0), (300, 1), (300, 1)):
        same(fused(x := floats(size)), x * 5 + 2)
        assert len(traces) == count


def test_tuning_serves_a_call_whose_int_has_varied():
    fused, x = ckw.fuse(lambda x, n: x[:n] * 5 + 2), floats(400)
    for n in (100, 200, 300):
        fused(x, n)
    fused.tune(x, 300, mode="rapid", budget=0.01)
    fused(x, 300)
    assert [step.nest.rows[0].size for step in fused._last.plan.steps] == [300]


def test_a_rebound_helper_is_noticed(monkeypatch):
    def scaled(tile):
        return tile * FACTOR

    fused = ckw.fuse(lambda x: ckw.apply(scaled, x))
    for size in (5, 6, 7):
        assert fused(np.ones(size)).tolist() == [FACTOR] * size
        monkeypatch.setitem(globals(), "FACTOR", size)


def launched(function, described, *values):
    """The result of the kernel that is written for these descriptions, as an export is."""
    expected = function(*values)
    arrays, numbers = ([x for x in values if isinstance(x, np.ndarray) == kind] for kind in (True, False))
    out = np.empty_like(expected, order="C")
    ckw.launch(ckw.fuse(function).emit(*described), *arrays, out, *numbers)
    same(out, expected)


def test_any_described_axes_become_parameters():
    def info(*shape):
        return ckw.TensorInfo("f4", shape)

    described = info(2, "n", 8), info(2, None, 1), 2.0
    launched(lambda x, y, scale: (x + y).sum(-1) * scale, described, floats(2, 9, 8), floats(2, 9, 1), 0.5)
    launched(softmax, [info("n", "m")], floats(3, 1000))
    launched(lambda a, b: a @ b, [info("m", "k"), info("k", "n")], floats(5, 70), floats(70, 33))
    launched(lambda x: x - x.mean(0) / len(x), [info(None, 6)], floats(100, 6))
    launched(lambda x, s: x * (1 / s + len(x) ** -0.5), [info("n"), 2.0], floats(100), 8.0)
    with pytest.raises(ckw.ArgumentError, match="dynamic stride"):
        ckw.fuse(softmax).source(ckw.TensorInfo("f4", (3, 8), strided=True))


def test_a_function_of_tiles_takes_a_described_size():
    kernel = ckw.fuse(lambda x: ckw.apply(lambda t: t / len(x), x)).emit(ckw.TensorInfo("f4", "n"))
    x, out = floats(100), np.empty(100, np.float32)
    ckw.launch(kernel, x, out)
    same(out, x / 100)


def test_a_branch_on_a_described_size_or_number_becomes_a_requirement():
    def by_rows(x):
        return x * 5 if 16 <= len(x) <= 4096 else x * 3

    def by_sign(x, a):
        return x * a if a > 0 else x + a

    described = ckw.TensorInfo("f4", "n")
    launched(by_rows, [described], floats(100))
    launched(by_sign, [described, 2.0], floats(100), 3.0)
    for attempt in (
        lambda: launched(by_rows, [described], floats(5)),
        lambda: launched(by_rows, [described], floats(5000)),
        lambda: launched(by_sign, [described, 2.0], floats(100), -1.0),
    ):
        with pytest.raises(ckw.RequirementError):
            attempt()


@pytest.mark.parametrize(
    ("number", "good", "bad"),
    [(lambda i: 7 // i, 2, 0), (lambda r: 1 / r, 0.5, 0.0), (math.sqrt, 4.0, -1.0), (int, 2.5, 1e20)],
)
def test_an_export_refuses_numbers_for_which_its_arithmetic_is_not_pythons(number, good, bad, tmp_path):
    fused, x = ckw.fuse(lambda x, given: x * number(given)), floats(4)
    assert fused.export(tmp_path, x, good)
    with pytest.raises(ckw.RequirementError, match="outside its range"):
        ckw.launch(fused.emit(ckw.TensorInfo("f4", "n"), good), x, x.copy(), bad)


@pytest.mark.parametrize("function", [lambda x: sum(row for row in x), lambda x: x * int(f"{len(x) / 2:.0f}")])
def test_python_cannot_have_the_value_of_a_described_size(function):
    with pytest.raises(ckw.ArgumentError, match="needs the value"):
        ckw.fuse(function).source(ckw.TensorInfo(np.float32, ("rows", 6)))
