"""Compares functions that loop and branch with their undecorated selves."""

import copy

import numpy as np
import pytest

import ckw
from ckw.fusion.graph import steps
from tests.fusion.interpreted import interpreting


def same(got, wanted):
    assert type(got) is type(wanted)
    if isinstance(wanted, tuple | list | dict):
        pairs = zip(*(x.values() if isinstance(x, dict) else x for x in (got, wanted)), strict=True)
        for pair in pairs:
            same(*pair)
    elif isinstance(wanted, np.ndarray | np.generic | float | complex):
        np.testing.assert_allclose(got, wanted, rtol=2e-5, atol=1e-9, strict=True)
    else:
        assert got == wanted


def agrees(function, *args, fused=None):
    """In its results, its writes to the arguments and the kind of its error."""
    ours, theirs, fused = copy.deepcopy(args), copy.deepcopy(args), fused or ckw.fuse(function)
    try:
        wanted = function(*theirs)
    except Exception as error:
        with pytest.raises(type(error)):
            fused(*ours)
        same(ours, args)
    else:
        same(fused(*ours), wanted)
        same(ours, theirs)


def traced_steps(function, *args):
    """All of them, once they have been shown to give NumPy's results."""
    with interpreting() as traces:
        agrees(function, *args)
    return list(steps.walk(traces.call_args.args[0].steps))


def count(kind, found):
    return sum(isinstance(each, kind) for each in found)
