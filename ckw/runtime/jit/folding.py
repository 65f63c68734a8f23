"""Which dimensions and strides of a call fold into a `@ckw.kernel`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from ckw.errors import LimitError, RequirementError
from ckw.ir import sizes
from ckw.ir.sizes import Assumptions
from ckw.runtime.caches import Cache
from ckw.runtime.jit.configure import Request
from ckw.runtime.script import Script
from ckw.runtime.values.arguments import View
from ckw.runtime.values.forms import Form, History, Symbols
from ckw.writer.standins import SizeStep, agrees_with_python, trial
from ckw.writer.tile import NotStaticError

T = TypeVar("T")

FOLDED_SHAPES = 8

# One for each argument that is not None, and None for a number.
Forms = Sequence[Form | None]
# For the position of each array, its axes and the axes of its strides that are to be dynamic.
Loose = dict[int, tuple[set[int], set[int]]]


class Family:
    """Calls with the same dtypes, ranks and constants."""

    def __init__(self) -> None:
        self._history = History()
        self._folded: list[object] = []
        self._needed_static: set[tuple[int, int]] = set()  # The kernel uses these axes as Python ints.

    def loose(self, forms: Forms, fold: bool | None, folds: Callable[[Any], bool]) -> Loose:
        """What to leave dynamic in this call. `folds` tells whether a shape is to have a kernel of its own."""
        arrays = {at: form for at, form in enumerate(forms) if form is not None}
        if fold is not None:
            return {} if fold else {at: ({*range(len(x.shape))}, {*range(len(x.shape))}) for at, x in arrays.items()}
        pasts = {at: self._history.of_array(None, str(at), form) for at, form in arrays.items()}
        layouts = [(form.shape, form.strides) for form in arrays.values()]
        if layouts not in self._folded and len(self._folded) < FOLDED_SHAPES:
            self._folded.append(layouts)
        loose = {at: (x.varied_axes, x.varied_strides) for at, x in pasts.items() if x.varied_axes or x.varied_strides}
        return {} if layouts in self._folded or all(folds(arrays[at].shape) for at in loose) else loose

    def prepare(
        self, request: Request, folded: Forms, loose: Loose, prepare: Callable[[Request], T]
    ) -> tuple[T, Forms, list[SizeStep]]:
        """The kernel with as much of that dynamic as it allows, its forms, and its arithmetic on dimensions."""
        names = [name for name, value in zip(request.names, request.values, strict=True) if value is not None]
        while (forms := self._loosened(names, folded, loose)) != list(folded):
            infos = iter(forms)
            loosened = [each and getattr(next(infos), "info", each) for each in request.declarations]
            try:
                with trial(True) as steps:
                    ready = prepare(replace(request, declarations=loosened))
                if agrees_with_python(steps, folded):
                    return ready, forms, steps
                break
            except (RequirementError, LimitError):
                raise
            except Exception as error:  # Whatever else fails here gets its say again with everything folded.
                needs = error.components if isinstance(error, NotStaticError) else ()
                axes = {(each.argument, each.axis) for each in needs if each.kind == "dim"}
                if axes <= self._needed_static:
                    break
                self._needed_static |= axes
        return prepare(request), folded, []

    def _loosened(self, names: Sequence[str], folded: Forms, loose: Loose) -> list[Form | None]:
        symbols, forms = Symbols(Assumptions(), 0), list(folded)
        for at, (axes, strides) in loose.items():
            free = dict.fromkeys(axis for axis in axes if (at, axis) not in self._needed_static)
            forms[at] = (form := folded[at]) and symbols.loosen(form, names[at], free, strides)
        return forms


def check_arithmetic(script: Script, forms: Forms, steps: Sequence[SizeStep]) -> None:
    """Has the script give up for sizes at which the kernel's arithmetic on them is not Python's."""
    symbols = list(script.symbols)
    verdicts: Cache[tuple[int, ...], bool] = Cache(4096, clearable=False)

    def agrees(*values: int) -> bool:
        if values not in verdicts:
            evaluate = functools.partial(sizes.evaluate, values=dict(zip(symbols, values, strict=True)))
            views = [x and View(tuple(map(evaluate, x.shape)), tuple(map(evaluate, x.strides))) for x in forms]
            return verdicts.put(values, agrees_with_python(steps, views))
        return verdicts[values]

    if steps:
        script.give_up(f"not {script.call(agrees, *script.symbols.values())}")
