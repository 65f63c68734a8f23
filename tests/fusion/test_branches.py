"""`if`, `and`, `or`, `min` and `max` on values that only the device has."""

import math
from pathlib import Path

import numpy as np
import pytest

import ckw
from ckw.fusion.graph.steps import Branch
from tests.fusion.flows import agrees, count, traced_steps
from tests.fusion.interpreted import interpreting

X = np.random.default_rng(0).random(8, np.float32)
INPUTS = X, -X, X - 0.5, X * 3, np.where(X > 0.5, np.nan, X)


def picks(x):
    if x.sum() > 0 and not x[0] > 2:
        y, scale = x * 2, 1
    elif 0 < -x[1] < 0.3 or x[2] < -1:
        y, scale = -x, x[0]
    else:
        y, scale = x + 1, 0.5
    return y * scale


def sign(value):
    if value > 0:
        return 1
    if value < 0:
        return -1
    return 0


def builtins(x):
    first, last = x[0], x[-1]
    found = sign(first), min(first, last), max(last, first, x[2]), abs(first), first > 0 and last > 0, bool(first)
    return *found, float(last), any(x > 1), all(each > 0 for each in x)


def whole_numbers(x):
    return int(x[1] * 10), math.floor(x[2] * 10), round(x[3] * 10), divmod(int(x[2] * 100), 7), x[int(x[3])]


def writes(x):
    if x[0] > 0:
        x[:4] = x[4:]
        if x[1] > 2:
            return x.sum()
    else:
        x *= 2
    x[-1] = 7
    return x.max()


def skips_dear_work(x):
    return (x[:, None] * x) @ x if x[0] > 0 else x


def raises(x):
    if x[0] < 0:
        raise ValueError("negative")
    if x[0] < 1:
        return x * 2
    return x[100] * x


def leaves_a_short_loop(x):
    for k, limit in enumerate([0.5, 1.0, 2.0]):
        if x[k] < 0:
            continue
        if x.max() < limit:
            break
        x = x / 2
    return x + 0, k


class Base:
    def scaled(self, x):
        return x * 2


class Derived(Base):
    __offset = 3

    def scaled(self, x):
        if (first := x[0]) > 0:
            __own = super().scaled(x)
            __own += 1
        else:
            __own = x + self.__offset
        return __own * first


@pytest.mark.parametrize(
    "function", [picks, builtins, whole_numbers, writes, skips_dear_work, raises, leaves_a_short_loop, Derived().scaled]
)
def test_one_trace_serves_every_outcome(function):
    fused = ckw.fuse(function)
    with interpreting() as traces:
        for x in INPUTS:
            agrees(function, x, fused=fused)
    assert traces.call_count == 1


@pytest.mark.parametrize("function", [writes, raises, leaves_a_short_loop])
def test_branches_run_on_the_device(function, path):
    fused = ckw.fuse(function)
    for x in INPUTS:
        agrees(function, x, fused=fused)


def test_only_dear_work_and_writes_need_a_branch():
    assert not traced_steps(picks, X) and not traced_steps(builtins, X)
    assert count(Branch, traced_steps(skips_dear_work, X)) == 1


def two_ranks(x):
    y = x
    if x[0] > 0:
        y = x[None]
    return y


def may_be_the_argument(x):
    y = x if x[0] > 0 else -x
    y += 1
    return y


def grows_a_list(x):
    found = []
    if x[0] > 0:
        found.append((x, 1))
    return found


def draws(x):
    return x + (np.random.rand() if x[0] > 0 else 0)


def catches(x):
    try:
        return raises(x)
    except ValueError:
        return x


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (two_ranks, r"(?s)'y' is .* on one path .*return y"),
        (may_be_the_argument, r"(?s)\.copy\(\).*y \+= 1"),
        (grows_a_list, r"(?s)a list.*found.append"),
        (draws, r"(?s)traced branch.*np.random.rand"),
        (catches, "catching an error"),
    ],
)
def test_what_cannot_be_followed_is_refused_at_its_line(function, words):
    with pytest.raises(ckw.TraceError, match=words):
        ckw.fuse(function)(X.copy())


def test_a_traceback_has_only_the_functions_own_name():
    def fails(x):
        for k in range(2):
            if k:
                return {}[k] * x

    with pytest.raises(KeyError) as caught:
        ckw.fuse(fails)(X)
    assert {each.name for each in caught.traceback if each.path == Path(__file__)} == {
        "fails",
        caught.traceback[0].name,
    }
