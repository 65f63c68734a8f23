"""The benchmark's programs at their tiny sizes, against the undecorated functions."""

import numpy as np
import pytest

import ckw
from benchmarks.programs import PROGRAMS
from benchmarks.programs.catalogue import copies
from benchmarks.programs.report import row, summary
from tests.fusion.interpreted import interpreting


def check(program):
    arguments = program.arguments("tiny")
    ours, theirs = copies(arguments), copies(arguments)
    program.check(ckw.fuse(program.function)(*ours), program.function(*theirs))
    program.check(ours, theirs)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_programs_steps_give_numpys_results(name):
    with interpreting():
        check(PROGRAMS[name])


@pytest.mark.thorough
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_programs_kernels_give_numpys_results(name, path):
    check(PROGRAMS[name])


@pytest.mark.parametrize(
    "wrong", [np.array([1, 2.001]), np.array([1, np.nan]), np.float32([1, 2]), np.array([[1.0, 2]])]
)
def test_the_benchmark_notices_a_wrong_result(wrong):
    with pytest.raises(AssertionError):
        PROGRAMS["heat_plate"].check((wrong,), (np.array([1.0, 2]),))


def test_a_refused_program_is_shown_and_counted():
    ran, refused = {"NumPy": 8, "ckw": 2, "first": 1}, {"NumPy": 8, "failure": "refused: why"}
    shown = row("b", "small", refused, ["NumPy"])
    assert (shown.ratio, shown.note) == (None, "refused: why")
    mean, *_ = summary({("a", "small"): ran, ("b", "small"): refused}, ["NumPy"])
    assert (mean.ratio, mean.note) == (pytest.approx(4), "1 of 2 ran")
