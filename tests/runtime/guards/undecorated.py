"""Runs a program twice, with and without `ckw.fuse`, and compares what it yields."""

import types

import numpy as np

import ckw

X = np.ones(4, np.float32)
NS = types.SimpleNamespace


class Box:
    def __init__(self, s=2.0):
        self.s = s


def double(x):
    return x * 2.0


def triple(x):
    return x * 3.0


def as_undecorated(program):
    def results(fuse):
        return [each.tolist() if isinstance(each, np.ndarray) else repr(each) for each in program(fuse)]

    def test():
        assert results(ckw.fuse) == results(lambda function: function) != []

    return test
