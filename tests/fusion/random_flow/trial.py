"""Compares a random program, fused, with the undecorated function."""

import re
import traceback
from dataclasses import dataclass

import numpy as np

import ckw
from ckw.fusion.mistakes import UnsupportedError
from tests.fusion.agree import same
from tests.fusion.interpreted import interpreting
from tests.fusion.random_flow.cases import ERRORS
from tests.fusion.random_flow.pretences import pretending

# NumPy's `ufunc.at` writes to a read-only array if it has a quick loop for it.
_REFUSALS = ("both written and overlap", ".at: assignment destination is read-only")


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


def compare(function, fused, make):
    """One call, whose arguments `make` gives afresh."""
    ours, theirs = make(), make()
    with np.errstate(all="ignore"):
        want, expected = attempt(function, theirs)
    got, error = attempt(fused, ours)
    if error and not (expected and kind_of(error) is kind_of(expected)):
        details = "".join(traceback.format_exception(error, limit=-6))
        if isinstance(error, UnsupportedError) or any(each in str(error) for each in _REFUSALS):
            return Verdict("refused", summary(error), details)
        frames = traceback.extract_tb(error.__traceback__)
        if (
            expected
            and isinstance(error, ckw.Error)
            and any(x.filename == function.__code__.co_filename for x in frames)
        ):
            return Verdict("agreed", "on failing, but tracing met another mistake first")
        where = frames[-1].name
        cause = f"{type(error).__name__} in {where}{' for another error' * bool(expected)}: {summary(error)}"
        return Verdict("FAILED", cause, f"{details}NumPy: {expected!r}")
    if expected and not error:
        return Verdict("FAILED", f"no {type(expected).__name__}: {summary(expected)}", repr(expected))
    if error:  # A failed call leaves its arguments as they were, or as far as NumPy got.
        is_tidy = not attempt(same, [ours, make()])[1] or not attempt(same, [ours, theirs])[1]
        return Verdict("agreed", "on an error") if is_tidy else Verdict("FAILED", "arguments written before an error")
    if fault := difference("arguments", ours, theirs):
        return fault
    got, want = (each if isinstance(each, tuple) else (each,) for each in (got, want))
    # `1j + np.float64(1)` is a Python complex, only because float64 is a subclass of float.
    got, want = ([np.complex128(x) if type(x) is complex else x for x in each] for each in (got, want))
    if not (fault := difference("results", got, want)):
        return Verdict("agreed")
    if len(got) == len(want) and not difference("results", got, tuple(map(widened, want, got))):
        return Verdict("agreed", "but for a wider type")
    return fault


def widened(value, other):
    """Where paths meet, a number takes a type that holds what each of them brings, and so does what is made from it."""
    if any(np.asarray(each).dtype.kind not in "biufc" for each in (value, other)) or np.shape(value) != np.shape(other):
        return value
    dtype = np.result_type(*(x if isinstance(x, np.ndarray | np.generic) else type(x)() for x in (value, other)))
    made = np.asarray(value).astype(dtype)
    return made if isinstance(value, np.ndarray) else made[()] if isinstance(other, np.generic) else made.item()


def difference(name, got, want):
    if len(got) != len(want):
        return Verdict("FAILED", f"wrong number of {name}", f"{got!r}\nNumPy: {want!r}")
    for at, pair in enumerate(zip(got, want, strict=True)):
        if attempt(same, pair)[1]:
            types = {(type(each), getattr(each, "dtype", None)) for each in pair}
            cause = f"wrong {'types' if len(types) > 1 else 'values'} in {name}"
            return Verdict("FAILED", cause, f"at {at}: {pair[0]!r}\nNumPy: {pair[1]!r}")
    return None


def judge(case):
    """One fused function takes each call in turn."""
    function = case.function()
    fused = ckw.fuse(function)
    verdicts = []
    with pretending(case.pretence):
        for call in case.calls:
            verdicts.append(compare(function, fused, call.arguments))
            if verdicts[-1].outcome != "agreed":
                return verdicts[-1]
    return verdicts[0]
