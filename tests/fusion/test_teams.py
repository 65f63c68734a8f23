"""Loops whose steps the cores of a CPU share, inside one kernel."""

import dataclasses
from unittest import mock

import numpy as np
import pytest

import ckw
from ckw.fusion.emit import serial
from tests.fusion.agree import agree, agree_at_each, floats
from tests.fusion.random_flow.pretences import pretending


def context_with(units):
    context = ckw.Context(paths="cpu")
    if not context.target.teams:
        pytest.skip("this driver has no teams")
    context.target = dataclasses.replace(context.target, compute_units=units)
    return context


@pytest.fixture
def team():
    """Any work is shared, and among more groups than most machines that run the tests have threads."""
    with context_with(5), pretending("much work"):
        yield


def relax(u, source):
    change, sweeps = 1.0, 0
    while change > 1e-2:
        old = u.copy()
        u[1:-1, 1:-1] = (old[2:, 1:-1] + old[:-2, 1:-1] + old[1:-1, 2:] + old[1:-1, :-2] + source[1:-1, 1:-1]) / 5
        u[0] = u[1]
        change = np.abs(u - old).max()
        sweeps += 1
    return sweeps


def eliminate(a, b):
    for k in range(len(a) - 1):
        pivot = k + np.argmax(np.abs(a[k:, k]))
        a[[k, pivot]] = a[[pivot, k]]
        a[k + 1 :, k:] -= np.outer(a[k + 1 :, k] / a[k, k], a[k, k:])
        b[k] = a[k:].sum(axis=0)


def shift(a, b):
    """Each element must be read before it is written."""
    for k in range(1, len(a)):
        a[0, k:] = np.maximum(a[0, k:], a[0, :-k] + b[k, 0])
        a[1] += a[0] * b[k]


def recur(a, b):
    """The leader's loop of scalars tells the others how far to go."""
    total = 0.0
    for k in range(len(a)):
        for j in range(1, a.shape[1]):
            a[k, j] += 0.5 * a[k, j - 1]
            total += a[k, j]
            if total > 3:
                break
        b[:j] = b[:j] * 0.5 + total
        total -= b.mean()
    return total


def solve_rows(a, b):
    """Each iteration of the shared loop has an array of its own."""
    for _ in range(9):
        for i in range(len(a)):
            row = np.sort(a[i]) + b[i]
            for j in range(1, len(row)):
                row[j] += 0.1 * row[j - 1]
            a[i] = row
        b[...] = a[::-1] - a.mean()


@pytest.mark.parametrize(
    "program", [relax, recur, *(pytest.param(x, marks=pytest.mark.thorough) for x in (eliminate, shift, solve_rows))]
)
def test_a_team_gives_numpys_results(team, program):
    arguments = floats(21, 23, dtype=np.float64), floats(21, 23, dtype=np.float64, seed=1)
    assert "shared by 5 cores" in agree(program, *arguments, loosen=100).explain(*arguments)


@pytest.mark.thorough
@pytest.mark.parametrize("program", [relax, eliminate, shift])
def test_parts_may_be_short_or_empty(team, program):
    shapes = [(30, 31), (21, 23), (3, 4), (6, 170), (2, 2)]
    agree_at_each(program, [[floats(*x, dtype=np.float64, seed=seed) for seed in (0, 1)] for x in shapes], loosen=100)


@pytest.mark.thorough
@pytest.mark.parametrize("bad", [None, 0, 57])
def test_a_check_that_fails_for_the_leader_ends_the_call(team, bad):
    def walk(x, steps):
        for k in range(len(steps)):
            for j in range(1, 5):
                x[j] += x[steps[k] + j] * 0.1
            x[...] = x / np.abs(x).max()

    steps = np.arange(60) % 30
    if bad is not None:
        steps[bad] = 37
    agree_at_each(walk, [(floats(40, dtype=np.float64), steps)] * 2)


@pytest.mark.thorough
def test_the_bits_of_a_sum_do_not_depend_on_who_comes(team):
    def normalise(x):
        for _ in range(20):
            x = x / x.sum() + x[::-1]
        return x

    x = np.abs(floats(1001))
    with mock.patch.object(serial, "patience", return_value=0), context_with(5):
        mostly_alone = ckw.fuse(normalise)(x)
    fused = ckw.fuse(normalise)
    for _ in range(20):
        np.testing.assert_array_equal(fused(x), mostly_alone)


@pytest.mark.thorough
def test_many_sums_and_numbers_fit_in_a_kernels_arguments(team):
    def moments(x, out):
        for k in range(20):
            for power in iter(range(70)):
                x = x - x.mean() / (2 + power)
                out[k, power] = x[0]

    agree(moments, floats(50, dtype=np.float64), np.zeros((20, 70)))


@pytest.mark.thorough
def test_the_tools_take_a_team(team):
    arguments = floats(21, 23, dtype=np.float64), floats(21, 23, dtype=np.float64, seed=1)
    fused = ckw.fuse(relax)
    found = fused.debug(*arguments)
    assert not (found.undefined or found.outside or found.races)
    assert "steps0_roll" in str(fused.profile(*arguments))
    assert "ckw_meet" not in fused.pin(steps0_team=False).source(*arguments)


def steps(u, count):
    for _ in range(count):
        u[1:-1] = (u[2:] + u[:-2] + u[1:-1]) / 3


def mirror(u, count):
    for _ in range(count):
        u += 0.1 * u[::-1]


@pytest.mark.parametrize(
    ("program", "length", "count", "is_shared"),
    [(steps, 50_000, 1000, True), (steps, 500, 100_000, False), (steps, 20_000, 5, False), (mirror, 8000, 1000, False)],
)
def test_a_team_is_gathered_only_for_enough_work_that_stays_on_its_core(program, length, count, is_shared):
    with context_with(2):
        assert ("shared by 2 cores" in ckw.fuse(program).explain(np.zeros(length), count)) == is_shared
