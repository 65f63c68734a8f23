"""Compares a random program, fused, with the undecorated function."""

import contextlib
import re
import traceback
from dataclasses import dataclass

import numpy as np

import ckw
from tests.fusion.agree import same
from tests.fusion.interpreted import interpreting
from tests.fusion.random_flow.cases import ERRORS


@dataclass(frozen=True)
class Verdict:
    """`outcome` is "agreed", "refused" or "FAILED". Faults with one `cause` are likely to be one fault."""

    outcome: str
    cause: str = ""
    details: str = ""


def way(name):
    """A context in which fused functions are "interpreted", or else built for the path of that name."""
    return interpreting() if name == "interpreted" else ckw.Context(paths=name)


def kind_of(error):
    return next((each for each in ERRORS if isinstance(error, each)), None)


def summary(error):
    return re.sub(r"'\w+'|`\w+`|-?\d+", "_", str(error).strip().partition("\n")[0])[:100]


def attempt(function, arguments):
    try:
        return function(*arguments), None
    except Exception as error:
        return None, error


def settled(result):
    """`1j + np.float64(1)` is a Python complex, only because float64 is a subclass of float."""
    if isinstance(result, tuple):
        return tuple(map(settled, result))
    return np.complex128(result) if type(result) is complex else result


def compare(function, fused, make):
    """One call, whose arguments `make` gives afresh."""
    ours, theirs = make(), make()
    with np.errstate(all="ignore"):
        want, expected = attempt(function, theirs)
    got, error = attempt(fused, ours)
    if error and not (expected and kind_of(error) is kind_of(expected)):
        details = "".join(traceback.format_exception(error, limit=-6))
        if isinstance(error, ckw.Error) and not kind_of(error):
            return Verdict("refused", summary(error), details)
        where = traceback.extract_tb(error.__traceback__)[-1].name
        cause = f"{type(error).__name__} in {where}{' for another error' * bool(expected)}: {summary(error)}"
        return Verdict("FAILED", cause, f"{details}NumPy: {expected!r}")
    if expected and not error:
        return Verdict("FAILED", f"no {type(expected).__name__}: {summary(expected)}", repr(expected))
    checks = (
        [("arguments after an error", ours, make())] if error else [("results", settled(got), settled(want)), ("arguments", ours, theirs)]
    )
    for name, *sides in checks:
        try:
            same(*sides)
        except (AssertionError, ValueError):
            if error:
                with contextlib.suppress(AssertionError):  # As far as NumPy got is right too.
                    same(ours, theirs)
                    continue
            return Verdict("FAILED", *difference(name, *sides))
    return Verdict("agreed")


def difference(name, got, want):
    for at, pair in enumerate(zip(got, want, strict=False) if isinstance(want, tuple | list) else [(got, want)]):
        if attempt(same, pair)[1]:
            types = [(type(each), getattr(each, "dtype", None)) for each in pair]
            return (
                f"wrong {'values' if types[0] == types[1] else 'types'} in {name}",
                f"at {at}: {pair[0]!r}\nNumPy: {pair[1]!r}",
            )
    return f"wrong {name}", f"{got!r}\nNumPy: {want!r}"


def judge(case):
    """One fused function takes each call in turn."""
    function = case.function()
    fused = ckw.fuse(function)
    for call in case.calls:
        if (verdict := compare(function, fused, call.arguments)).outcome != "agreed":
            break
    return verdict
