"""Long programs are right, and their cost grows with their length and no faster."""

import sys

import numpy as np
import pytest

import ckw


def chain(w, x, i, length):
    y = x.load(i, 4)
    for step in range(length):
        y = y * 3 + step
    x.store(y, i)


def doubling(w, x, i, length):
    y = x.load(i, 4)
    for _ in range(length):
        y = y + y
    x.store(y, i)


def index_chain(w, x, i, length):
    at = i
    for step in range(length):
        at = (at * 5 + step) % x.dim(0)
    x.store(1, at)


def accesses(w, x, i, length):
    for step in range(length // 4):
        x.store(x.load(i + step, 4) + 1, i - step)


def conditionals(w, x, i, length):
    y, total = x.load(i), w.var(0)
    for step in range(length // 4):
        y = y * 3 + 1
        with w.if_(i > step):
            total += y
    x.store(total, i)


def exits(w, x, i, length):
    for step in range(length // 4):
        with w.if_(x.load(i + step) == 7):
            w.return_()
    x.store(1, i)


def loops(w, x, i, length):
    total = w.var(ckw.zeros(4, np.int32))
    for step in range(length // 20):
        with w.loop(x.dim(0)) as k:
            total += x.load(k + step, 4)
    x.store(total, i)


def emit(program, length):
    w = ckw.KernelWriter("long_program")
    x = w.tensor("x", ckw.TensorInfo(np.int32, (None,)))
    program(w, x, w.grid(1 + x.dim(0) // 2**40) * 4, length)
    return w.emit()


def cost(program, length):
    """Python's own count of lines run, which unlike a clock gives the same answer every time."""
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        lines += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        size = len(emit(program, length).source)
    finally:
        sys.settrace(before)
    return np.array([lines, size])


@pytest.mark.parametrize("program", [chain, doubling, index_chain, accesses, conditionals, exits, loops])
def test_ten_times_the_length_is_about_ten_times_the_work(program):
    emit(program, 20)
    assert (cost(program, 400) / cost(program, 40) < 12).all()


@pytest.mark.parametrize(("program", "length"), [(chain, 2000), (doubling, 30)])
def test_long_chains_are_right(program, length):
    x = np.arange(4, dtype=np.int32)
    expected = x.copy()
    for step in range(length):
        expected = expected * 3 + step if program is chain else expected + expected
    ckw.launch(emit(program, length), x)
    np.testing.assert_array_equal(x, expected)


@pytest.mark.slow
def test_adding_300_tensors():
    @ckw.kernel
    def add_all(w, out, *terms):
        i = w.grid(out.dim(0))
        out.store(sum(term.load(i) for term in terms), i)

    out = np.zeros(3, np.float32)
    add_all(out, *(np.full(3, value, np.float32) for value in range(300)))
    assert (out == sum(range(300))).all()
