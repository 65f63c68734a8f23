"""Specialising, rebinding, and choices that give way."""

import numpy as np
import pytest

import ckw
from ckw.runtime.jit import ledger
from tests.runtime import helpers

FACTOR = 2


def factor():
    return FACTOR


def recording(body=helpers.scale, **options):
    """A kernel, and the shapes that it has been traced with. A dynamic size is None."""
    shapes = []

    @ckw.kernel(**options)
    def recorded(w, x, *rest):
        body(w, x, *rest)
        shapes.append(tuple(None if isinstance(size, ckw.Tile) else size for size in x.shape))

    return recorded, shapes


def nothing(w, x):
    """Launches nothing, so it needs no build."""
    w.grid(0)


def test_after_eight_shapes_the_axes_that_varied_turn_dynamic():
    kernel, shapes = recording(nothing)
    for rows in [*range(1, 13), 3]:
        kernel(np.zeros((rows, 5)))
    assert shapes == [*((rows, 5) for rows in range(1, 9)), (None, 5)]
    kernel(np.zeros((20, 6)))
    kernel(np.zeros((20, 6), np.int8))
    assert shapes[9:] == [(None, None), (20, 6)]


@pytest.mark.parametrize(("fold", "expected"), [(True, [(n, 5) for n in range(1, 11)]), (False, [(None, None)])])
def test_fold_overrides_the_history(fold, expected):
    kernel, shapes = recording(nothing, fold=fold)
    for rows in range(1, 11):
        kernel(np.zeros((rows, 5)))
    assert shapes == expected


def test_a_dimension_used_as_an_int_stays_static():
    kernel, shapes = recording(lambda w, x: (range(x.dim(1)), w.grid(0)))
    for size in range(1, 11):
        kernel(np.zeros((size, size)))
    assert shapes[8:] == [(None, 9), (None, 10)]


def test_offsets_scalars_and_aliasing_cause_no_new_trace(fresh):
    kernel, shapes = recording()
    x = ckw.to_device(np.ones(12, np.float32))
    for start, by in enumerate([2.0, 3.0, 5.0, 7.0]):
        kernel(x[3 * start : 3 * start + 3], by)
    assert x.get().tolist() == np.repeat([2, 3, 5, 7], 3).tolist()
    host = np.ones(6, np.float32)
    for array in (host[:3], host[3:], host[:3].copy()):
        kernel(array, 2.0)
    # On the gpu path, all offsets that are not aligned share one more build. A copy to the device is aligned.
    builds = 3 + fresh.shares_host_memory if fresh.target.path == "gpu" else 2
    assert (len(shapes), fresh.stats.builds, fresh.stats.launches) == (2, builds, 7)


def test_a_shape_is_folded_again_once_its_calls_have_cost_more_than_a_build(monkeypatch):
    monkeypatch.setattr(ledger, "BUILD_SECONDS", 1e-12)
    kernel, shapes = recording(nothing)
    for size in [*range(1, 10), 9, 9, 9]:
        kernel(np.zeros(size))
    assert shapes[8:] == [(None,), (9,)]


def test_a_scalar_that_steers_the_grid_is_followed():
    @ckw.kernel
    def mark(w, x, count):
        i = w.grid(count)
        x.store(x.load(i) + 1, i)

    x = np.zeros(7, np.int32)
    for count in (4, 4, 4, 5, 4, 6, 6, 6, 0, 7):
        mark(x, count)
    assert x.tolist() == [9, 9, 9, 9, 5, 4, 1]


def test_rebinding_a_global_a_helper_or_a_cell_is_noticed(monkeypatch):
    offset = 0

    @ckw.kernel
    def put(w, x):
        x.store(factor() + offset, 0)

    def result():
        x = np.zeros(1, np.int32)
        for _ in range(4):
            put(x)
        return x[0]

    assert result() == 2
    monkeypatch.setitem(globals(), "FACTOR", 3)
    assert result() == 3
    offset = 10
    assert result() == 13
    monkeypatch.setitem(globals(), "factor", lambda: -7)
    assert result() == 3


def test_constants_that_compare_equal_are_told_apart():
    seen = []

    @ckw.kernel
    def note(w, x, *, value):
        seen.append(repr(value))
        w.grid(0)

    values = [0.0, -0.0, 0, False, 1, 1.0, True, (1,), (1.0,), np.float32(1)]
    for value in values * 2:
        note(np.zeros(1), value=value)
    assert seen == list(map(repr, values))


def test_a_changed_build_option_rebuilds(fresh, monkeypatch):
    kernel = ckw.SourceKernel(
        "kernel void put(global int *x) { *x = VALUE; }",
        "put",
        arguments={"x": ckw.TensorInfo(np.int32, 1)},
        outputs="x",
        grid=1,
    )
    x = np.zeros(1, np.int32)
    for value in (1, 2):
        monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", f"-DVALUE={value}")
        with ckw.Context():
            kernel(x)
        assert x[0] == value


def test_defaults_give_way_to_requirements_and_limits():
    @ckw.kernel
    def choose(w, x, n, *, STEP=ckw.choice(4, 3, 1), ITEMS=ckw.choice(2**20, 1)):
        w.require(n % STEP == 0, "STEP must divide n")
        w.groups(1), w.items(ITEMS)
        x.store(STEP, 0)

    x = np.zeros(1, np.int32)
    for n, step in [(12, 4), (12, 4), (12, 4), (9, 3), (13, 1)]:
        choose(x, n)
        assert x[0] == step
        assert choose.source(x, n) == choose.source(x, n, STEP=step, ITEMS=1)
    with pytest.raises(ckw.RequirementError, match=r"STEP must divide n \(got n = 13\)"):
        choose(x, 13, STEP=4)
    with pytest.raises(ckw.LimitError, match="work-groups of"):
        choose.pin(ITEMS=2**20)(x, 12)


def test_pinning_makes_a_new_kernel():
    add, x = ckw.kernel(helpers.add), np.zeros(64, np.float32)
    assert add.pin(VEC=8).source(x, x, x) == add.source(x, x, x, VEC=8) != add.source(x, x, x)


def test_clearing_caches_frees_kernels_and_programs(fresh):
    kernel, shapes = recording()
    x = np.ones(3, np.float32)
    for _ in range(2):
        for _ in range(4):
            kernel(x, 2.0)
        ckw.clear_caches()
    assert (len(shapes), fresh.stats.builds, x[0]) == (2, 2, 256)


def test_caches_stay_bounded_over_many_shapes():
    kernel, _ = recording(nothing, fold=False)
    x = np.zeros(3000)
    for size in range(len(x)):
        kernel(x[:size])
    assert len(kernel._entries) < len(x)
