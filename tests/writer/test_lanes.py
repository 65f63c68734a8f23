"""Branches, loops and jumps on tiles do what each lane would do alone."""

import numpy as np
import pytest

import ckw
from tests.support import compute, info, writer


def collatz(start):
    steps = 0
    while start > 1:
        start, steps = start // 2 if start % 2 == 0 else 3 * start + 1, steps + 1
    return steps


@pytest.mark.memory
def test_a_loop_ends_for_each_lane_and_never_starts_for_those_that_are_off(path, rng):
    starts = rng.integers(-5, 40, (2, 7), np.int32)

    def program(w, start):
        n, steps = w.var(start), w.var(ckw.zeros(start.shape, np.int32))
        with w.if_(start > 0):
            with w.while_(lambda: n != 1):  # It would never end from 0.
                with w.if_(n % 2 == 0):
                    n //= 2
                with w.else_():
                    n.set(3 * n + 1)
                steps += 1
        with w.elif_(start == 0):
            steps -= 1
        return [steps]

    np.testing.assert_array_equal(compute(program, starts)[0], np.vectorize(collatz)(starts) - (starts == 0))


@pytest.mark.memory
def test_stores_and_atomics_are_masked_before_a_break_and_after_a_return(path):
    @ckw.kernel
    def kernel(w, limits, trail, counts):
        limit = limits.load(0, 5)
        with w.if_(limit < 0):
            w.return_()
        with w.loop(4) as k:
            trail.store(ckw.full(5, k + 1), (k, 0))
            with w.if_(k == limit):
                w.break_()
            with w.if_(k == 1):
                w.continue_()
            counts.atomic("add", 1, limit % 2)
        trail.store(limit, (4, 0))

    trail, counts = np.zeros((5, 5), np.int32), np.zeros(2, np.int32)
    kernel(np.array([0, 2, -1, 9, 1], np.int32), trail, counts)
    assert trail.T.tolist() == [[1, 0, 0, 0, 0], [1, 2, 3, 0, 2], [0] * 5, [1, 2, 3, 4, 9], [1, 2, 0, 0, 1]]
    assert counts.tolist() == [1, 4]


@pytest.mark.thorough
def test_a_condition_broadcasts_to_what_it_masks(rng):
    values = rng.standard_normal((3, 20)).astype(np.float32)

    def program(w, tile):
        by_column, by_row, part, guessed = w.var(tile), w.var(tile), w.var(tile), w.var(ckw.zeros(20))
        with w.if_(tile[0] > 0):
            count = w.var(0)  # It is the block's own, so it needs no lanes.
            with w.loop(3):
                count += 1
            by_column *= count
            part[1, 3:9] = 7
            guessed += 0.1
        with w.if_(tile[:, :1] > 0):
            by_row.set(0)
        return by_column, by_row, part, guessed.astype(np.float64)

    by_column, by_row, part, guessed = compute(program, values)
    np.testing.assert_array_equal(by_column, np.where(values[0] > 0, values * 3, values))
    np.testing.assert_array_equal(by_row, np.where(values[:, :1] > 0, 0, values))
    np.testing.assert_array_equal(guessed, np.where(values[0] > 0, 0.1, 0))
    values[1, 3:9][values[0, 3:9] > 0] = 7
    np.testing.assert_array_equal(part, values)


@pytest.mark.thorough
def test_a_large_tile_is_masked_as_a_small_one_is(path, rng):
    starts = rng.integers(1, 30, (24, 80), np.int32)

    def program(w, start):
        n, steps = w.var(start), w.var(ckw.zeros(start.shape, np.int32))
        with w.while_(lambda: n != 1):
            n.set(ckw.where(n % 2, 3 * n + 1, n // 2))
            steps += 1
        return [steps]

    np.testing.assert_array_equal(compute(program, starts)[0], np.vectorize(collatz)(starts))


def test_each_lane_has_its_own_range(rng):
    bounds = rng.integers(-6, 7, (3, 19), np.int32)

    def program(w, tile):
        total = w.var(ckw.zeros(19, np.int64))
        with w.loop(*tile) as k:
            total.set(total * 3 + k + 7)
        return [total]

    ranges = [range(*each) if each[2] else () for each in bounds.T.tolist()]
    expected = [sum((k + 7) * 3**power for power, k in enumerate(each[::-1])) for each in ranges]
    assert compute(program, bounds)[0].tolist() == expected


def test_continue_on_a_scalar(path):
    def program(w, x):
        total, once, k = w.var(0), w.var(0), w.var(0)
        with w.loop(x[0]) as step:
            with w.if_(step % 3 == 0):
                w.continue_()
            total += step
        with w.loop(1):  # The simplifier would write this one out.
            with w.if_(x[0] > 0):
                w.continue_()
            once += 1
        with w.while_(lambda: k < x[0]):
            k += 1
            with w.if_(k > 2):
                w.continue_()
            once += 10
        return total, once

    assert compute(program, np.array([10])) == [27, 20]


def scalar_variable(w, x, tile):
    count = w.var(0)
    with w.loop(4):
        count += 1  # here
        with w.if_(tile > 0):
            w.break_()


def variable_of_other_lanes(w, x, tile):
    other = w.var(ckw.zeros(8))
    with w.if_(tile > 0):
        other += 1  # here


def scalar_store(w, x, tile):
    with w.if_(tile > 0):
        x.store(1, 0)  # here


def scalar_atomic(w, x, tile):
    with w.while_(lambda: x.load(0, 4) > 0):
        x.atomic("add", -1, 0)  # here


def nested_shapes(w, x, tile):
    with w.if_(tile > 0):
        with w.if_(tile[:3] > 1):  # here
            w.comment("")


def jumps_of_two_shapes(w, x, tile):
    with w.while_(lambda: x.load(0, 4) > 0):
        with w.if_(tile[:3] > 1):  # here
            w.break_()


def barrier(w, x, tile):
    with w.if_(tile > 0):
        w.barrier()  # here


def reduction_after_a_return(w, x, tile):
    w.items(2)
    with w.if_(tile > 0):
        w.return_()
    w.group_reduce("sum", tile)  # here


def raw_code(w, x, tile):
    with w.if_(tile > 0):
        w.raw("{{ x }}[0] = 1;", x=x)  # here


def packed(w, x, tile):
    with w.if_(tile > 0):
        count = x.store_packed(tile, 0)
        with w.if_(tile > 1):
            x.store(count, 7)  # here


def image(w, x, tile):
    picture = w.tensor("picture", ckw.TensorInfo(np.float32, (2, 4)), storage="image2d")
    with w.if_(tile > 0):
        picture.store(tile, (0, 0))  # here


MISTAKES = {
    scalar_variable: r"a variable of shape \(\) cannot follow lanes of shape \(4,\).*w.var\(ckw.zeros",
    variable_of_other_lanes: r"a variable of shape \(8,\)",
    scalar_store: r"a store or atomic of shape \(\).*\.any\(\)",
    scalar_atomic: r"a store or atomic of shape \(\)",
    nested_shapes: r"lanes of shape \(3,\) are among lanes of shape \(4,\)",
    jumps_of_two_shapes: "give the conditions one shape",
    barrier: "a barrier or group operation cannot be where lanes go their own ways",
    reduction_after_a_return: "a barrier or group operation",
    raw_code: "raw code cannot be masked",
    packed: r"a store or atomic of shape \(\)",
    image: "whole pixels",
}


@pytest.mark.parametrize("program", MISTAKES)
def test_mistakes_show_their_line(program):
    w = writer()
    x = w.tensor("x", info(np.zeros(8, np.int32)))
    with pytest.raises(ckw.TraceError, match=f"(?s){MISTAKES[program]}.*# here"):
        program(w, x, x.load(0, 4))
        w.emit()
