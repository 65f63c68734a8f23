"""Random NumPy programs, shapes, dtypes and layouts, against the undecorated function. Each gets several sizes."""

from random import Random

import pytest
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st

import ckw
from tests.fusion.agree import agree_at_each
from tests.fusion.interpreted import interpreting
from tests.fusion.programs import function, program


def check(seed, others):
    source, *calls = program(Random(seed), others)
    note(f"{source}\n{[[(each.dtype.name, each.shape, each.strides) for each in call] for call in calls]}")
    agree_at_each(function(source), calls, loosen=0)


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("paths", ["cpu", "gpu"])
@settings(max_examples=8, phases=[Phase.generate])
@given(seed=st.integers(0, 2**32))
def test_a_random_program_gives_numpys_results(paths, seed):
    with ckw.Context(paths=paths):
        check(f"{paths}{seed}", 3)


@pytest.mark.slow
@settings(max_examples=40, phases=[Phase.generate])
@given(seed=st.integers(0, 2**32))
def test_a_random_programs_traces_hold_wherever_their_guards_do(seed):
    with interpreting():
        check(seed, 5)
