"""Lowers the thresholds of heuristics, so that small programs take the ways that large ones do."""

import contextlib
from unittest import mock

from ckw.fusion.jit.driving import costs, swapping
from ckw.fusion.lowering import teams
from ckw.fusion.reordering import copies, hoisting, independence, interchange, products, wavefronts
from ckw.fusion.tracing.flow import unrolling

_FREE_LAUNCHES = costs._Prices(1, 0, 0, 0)
_KEPT = {unrolling: {"SHORT": 0}}
_REORDERED = _KEPT | {
    copies: {"_LEAST_TRIPS": 2, "_LEAST_ELEMENTS": 2},
    independence: {"_PARTS": 2, "_LEAST_WORK": 0},
    interchange: {"_LEAST_LENGTH": 2, "_LEAST_TRIPS": 2},
    products: {"_LEAST_DEPTH": 2, "_LEAST_SIDE": 2, "_LEAST_REUSE": 2, "_LEAST_MASKED": 0},
    hoisting: {"_LEAST_TRIPS": 2, "_LEAST_COST": 2, "_LEAST_TERMS": 2},
    wavefronts: {"_LEAST_SIDE": 2, "_MOST_WASTE": 50},
}
_LAUNCHED = {
    costs: {"_CPU": _FREE_LAUNCHES, "_GPU": _FREE_LAUNCHES, "most_members": lambda target: 1},
    swapping: {"LEAST_SWAPPED": 1},
}
_TEAMS = {teams: {"_LEAST_PART": 0, "_LEAST_STEPS": 1, "GATHERING": 0, "gain": lambda code, members: members << 60}}
PRETENCES = {"none": {}, "long loops": _KEPT, "much work": _REORDERED | _TEAMS, "large arrays": _REORDERED | _LAUNCHED}


@contextlib.contextmanager
def pretending(name):
    with contextlib.ExitStack() as stack:
        for module, values in PRETENCES[name].items():
            stack.enter_context(mock.patch.multiple(module, **values))
        yield
