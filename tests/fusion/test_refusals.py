"""What a fused function cannot do ends in an error of ours, with the user's line and advice that fits."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.signal
import scipy.special

import ckw
from tests.fusion.agree import floats
from tests.fusion.interpreted import interpreting

FRAME = pd.DataFrame(np.ones((6, 8)))


def assign(array, key, value):
    array[key] = value


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: scipy.signal.convolve2d(x, x), "scipy.signal.convolve2d .* ckw.on_host"),
        (lambda x: scipy.special.j0(x), "j0 .* ckw.on_host"),
        (lambda x: np.i0(x), "np.i0 .* ckw.on_host"),
        (lambda x: pd.cut(x[0], 3), "pandas.*cut .* ckw.on_host"),
        (lambda x: pd.Series(x[0]), "pandas.*Series .* ckw.on_host"),
        (lambda x: FRAME * x, "'FRAME' is a pandas DataFrame.*to_numpy"),
        (lambda x: np.random.default_rng(0).normal(x), "normal .* ckw.on_host"),
        (lambda x: np.ma.masked_less(x, 0), "masked_less .* ckw.on_host"),
        (lambda x: f"{x.sum():.3f}", "formatting a traced value.*format the result"),
        (lambda x: np.zeros(2000) * (x.sum() * np.ones(2000)).tolist(), "keep them an array"),
        (lambda x: json.dumps(x.sum()), "json.dumps"),
        (lambda x: pickle.dumps(x), "pickle.dumps"),
        (lambda x: memoryview(x), "memoryview"),
        (lambda x: {0: 1, 1: 2}[x.argmax() % 2], "key of a dict.*index an array"),
        (lambda x: [0] * x.argmax(), "Python"),
        (lambda x: assign(np.ma.zeros(3), 0, x.sum()), "MaskedArray"),
        (lambda x: assign(np.zeros(6, [("a", "f8")]), "a", x[:, 0]), "one for each field"),
        (lambda x: assign(np.zeros(3, np.longdouble), 0, x.sum()), "dtype"),
        (lambda x: assign(np.zeros(3), 3, x.sum()), "index 3 is out of bounds"),
        (lambda x: np.array([x[0], x[0, 1:]]), "same shape"),
        (lambda x: setattr(x.flags, "writeable", False), "flags"),
    ],
)
def test_the_error_has_the_users_line_and_advice(function, words):
    with interpreting(), pytest.raises(ckw.Error, match=words) as caught:
        ckw.fuse(function)(floats(6, 8))
    assert f'File "{__file__}", line' in str(caught.value)


def test_text_about_a_traced_value_is_not_returned():
    with pytest.raises(ckw.Error, match="returning text"):
        ckw.fuse(lambda x: {"total": str(x.sum())})(floats(3))


def test_a_librarys_own_error_is_left_as_it_is():
    with pytest.raises(json.JSONDecodeError):
        ckw.fuse(lambda x: x * json.loads("{"))(floats(3))
