"""Random programs with loops, branches, masks and scatters. `scripts/random_programs.py` runs and shrinks any seed."""

import inspect
from unittest import mock

import pytest

import ckw
from tests.fusion.random_flow.cases import LONG, SHORT, Call, Case, case, is_fit
from tests.fusion.random_flow.shrink import shrunk
from tests.fusion.random_flow.trial import judge, way

CALL = Call(("float64",) * 6, layout=0, n=4, m=3, data=0)


def check(seeds, reach):
    for seed in seeds:
        verdict = judge(program := case(seed, reach))
        assert verdict.outcome != "FAILED", f"seed {seed}: {verdict.cause}\n{program}\n{verdict.details}"


def written(*lines):
    return "\n    ".join(["def f(a, b, c, A, B, C, z, p, q, k):", *lines])


@pytest.mark.parametrize("first", range(0, 120, 30))
def test_the_steps_of_random_programs_give_numpys_results(first):
    with way("interpreted"):
        check(range(first, first + 30), SHORT)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(10))
def test_the_kernels_of_random_programs_give_numpys_results(seed, path):
    check([f"{seed} {path}"], LONG)


@pytest.mark.parametrize("line", ["a += 0.1", "return a * 1000", "while k: pass", "return z // 0"])
def test_a_program_that_rounds_or_runs_on_is_not_compared(line):
    assert is_fit(written("a += 0.5"), CALL, 100)
    assert not is_fit(written("k = 1", line), CALL, 100)


def test_a_planted_fault_is_found_and_shrunk():
    def faulty(function):
        return Case(inspect.getsource(function).replace("c[1]", "c[1] * 0 + 9"), (), 0).function()

    program = Case(written("a += b", "for i in range(3):", "    A[i] = B[i] + c[1] * 2", "return (z,)"), (CALL,), 100)
    with mock.patch.object(ckw, "fuse", faulty):
        small, verdict = shrunk(program, judge(program))
    assert verdict.cause == "wrong values in arguments"
    assert len(small.source.splitlines()) <= 3
    assert small.source.endswith("= c[1]")
