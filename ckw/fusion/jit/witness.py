"""Tells whether a fused function still computes what it did, for a gradient that is taken some time after its call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ckw.fusion.jit.fused import Fused
from ckw.fusion.tracing import trees
from ckw.runtime.api import Constant, Context, context
from ckw.runtime.jit.dispatch import Keywords, Match
from ckw.runtime.launch.entry import to_host
from ckw.runtime.values.arguments import is_tensor, normalise
from ckw.runtime.values.keys import value_key


def _contents(value: Any) -> object:
    if isinstance(value, Constant):
        return value.serial
    return to_host(value).tobytes() if is_tensor(value) else value_key(value)


def _by_tracing(fused: Fused, args: Sequence[Any], keywords: Keywords) -> object:
    bound = fused.bind(*args, **keywords)
    captured = [_contents(bound.arguments[at]) for at in bound.captured.values()]
    return bound.layout.job.roots, captured, value_key(bound.arguments[len(bound.layout.forms) :])


def _by_matching(match: Match, current: Context, args: Sequence[Any], keywords: Keywords) -> object:
    """The values that a kept trace takes, other than the arguments' arrays. None if the trace no longer serves."""
    own = [normalise(each, "argument") for each in trees.leaves((args, keywords)) if trees.is_array(each)]

    def is_argument(value: Any) -> bool:
        if isinstance(value, np.ndarray):
            return any(isinstance(x, np.ndarray) and x.__array_interface__ == value.__array_interface__ for x in own)
        return any(each is value for each in own)

    values = match(current, args, keywords)
    return None if values is None else [_contents(each) for each in values if not is_argument(each)]


def witness(fused: Fused, args: Sequence[Any], keywords: Keywords) -> Callable[[Sequence[Any], Keywords], bool]:
    """For a call that has just been made. Given the same arguments later, it says if all else is the same too."""
    current = context()
    matches = (functools.partial(_by_matching, each.match, current) for each in fused._entries.candidates(args))
    states = ((read, read(args, keywords)) for read in (*matches, functools.partial(_by_tracing, fused)))
    read, before = next(each for each in states if each[1] is not None)
    return lambda args, keywords: bool(read(args, keywords) == before)
