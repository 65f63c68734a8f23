"""A time loop does several rounds in each pass over memory, and gives what single rounds give."""

import numpy as np
import pytest

import ckw
from ckw.fusion.jit.driving import blocking
from ckw.fusion.jit.driving.costs import Costs
from ckw.fusion.lowering import stages
from ckw.fusion.lowering.chains import producers
from tests.fusion.agree import same
from tests.fusion.time_loops import TIME_LOOPS, grids, insulated, plate, swapped

SHAPES = {1: (2003,), 2: (45, 71), 3: (30, 19, 21)}


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    for module in (producers, blocking, stages):
        monkeypatch.setattr(module, "LEAST_ELEMENTS", 1024)
    monkeypatch.setattr(producers, "_LEAST_SAVED", {})
    monkeypatch.setattr(blocking, "_LEAST_BYTES", 0)
    monkeypatch.setattr(Costs, "is_worth_driving", lambda self, step: True)


def check(fused, function, shape, steps):
    ours, theirs = ([each.copy() for each in grids(function, *shape)] for _ in range(2))
    same(fused(*ours, steps), function(*theirs, steps))
    same(ours, theirs)
    return "in cache" in fused.explain(*ours, steps)


@pytest.mark.parametrize(
    "function", [pytest.param(each, marks=() if each is plate else pytest.mark.thorough) for each in TIME_LOOPS]
)
def test_rounds_are_done_in_blocks(function):
    with ckw.Context(paths="cpu"):
        assert check(ckw.fuse(function), function, SHAPES[TIME_LOOPS[function]], 23)


@pytest.mark.memory
@pytest.mark.thorough
def test_borders_are_kept_on_each_path(path):
    assert check(ckw.fuse(insulated), insulated, (37, 40), 18)


@pytest.mark.thorough
def test_any_count_and_size_leaves_both_arrays_right(path):
    fused = ckw.fuse(swapped)
    for shape, steps in (((40, 50), 20), ((45, 71), 22), ((52, 43), 24), ((45, 71), 27), ((45, 71), 1), ((45, 71), 0)):
        check(fused, swapped, shape, steps)


@pytest.mark.thorough
def test_rounds_that_need_a_whole_array_stay_single():
    def normalised(u, steps):
        for _ in range(steps):
            u[1:-1] = (u[2:] + u[:-2]) / np.abs(u).max()

    def mirrored(u, steps):
        for _ in range(steps):
            u[1:-1, 1:-1] = 0.3 * (u[2:, 1:-1] + u[1:-1, 2:] + u.T[1:-1, :-2])

    assert not check(ckw.fuse(normalised), normalised, (40, 40), 20)
    assert not check(ckw.fuse(mirrored), mirrored, (40, 40), 20)
