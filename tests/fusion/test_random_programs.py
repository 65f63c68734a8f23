"""Random NumPy programs, shapes, dtypes and layouts, against the undecorated function."""

from random import Random

import pytest
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st

import ckw
from tests.fusion.agree import agree
from tests.fusion.programs import function, program


@pytest.mark.slow
@pytest.mark.parametrize("paths", ["cpu", "gpu"])
@settings(max_examples=25, phases=[Phase.generate])
@given(seed=st.integers(0, 2**32))
def test_a_random_program_gives_numpys_results(paths, seed):
    source, arguments = program(Random(f"{paths}{seed}"))
    note(f"{source}\n{[(each.dtype.name, each.shape, each.strides) for each in arguments]}")
    with ckw.Context(paths=paths):
        agree(function(source), *arguments, loosen=0)
