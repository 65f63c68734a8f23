"""`@ckw.kernel`: declares a kernel's arguments from the call."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, overload

from ckw.cl.export import export
from ckw.cl.kernel import Kernel
from ckw.cl.target import Target
from ckw.errors import ArgumentError, DeviceError
from ckw.ir.arguments import TensorInfo
from ckw.runtime.caches import Cache
from ckw.runtime.device.context import Context, context, existing_context
from ckw.runtime.guards import Observer, unobserved
from ckw.runtime.jit import configure
from ckw.runtime.jit.configure import Request
from ckw.runtime.jit.definition import Declaration, Definition, FunctionDefinition
from ckw.runtime.jit.dispatch import Jit, Keywords, NewTrace, close_call, open_call
from ckw.runtime.jit.folding import Family, Forms, check_arithmetic
from ckw.runtime.jit.signatures import KernelCalls, P
from ckw.runtime.launch.refusals import RefusalError
from ckw.runtime.script import Script, listed
from ckw.runtime.tuning.choices import Config
from ckw.runtime.tuning.identity import text
from ckw.runtime.values import forms, overlap
from ckw.runtime.values.arguments import is_tensor
from ckw.runtime.values.keys import value_key

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from ckw.runtime.tools.debug import Item
    from ckw.runtime.tools.findings import Debug
    from ckw.runtime.tools.profile import Profile
    from ckw.runtime.tools.rehearsal import Rehearsal
    from ckw.runtime.tuning.report import Report
    from ckw.runtime.tuning.verification import Check
    from ckw.writer.writer import KernelWriter


@dataclass(frozen=True)
class _Variable:
    """An argument, as a match has it."""

    name: str


def _is_described(value: Any) -> bool:
    return isinstance(value, TensorInfo | type)


def _declare(value: Any, name: str, shares_host_memory: bool) -> Declaration:
    if value is None or _is_described(value):
        declared: Declaration = value
        return declared
    return forms.folded(value, name, shares_host_memory).info if is_tensor(value) else type(value)


class KernelFunction(Jit, KernelCalls[P]):
    """What `@ckw.kernel` returns. Call it with arrays and numbers; keywords are constants or pin choices."""

    def __init__(self, definition: Definition, fold: bool | None, pinned: Config) -> None:
        if isinstance(definition, FunctionDefinition):
            functools.update_wrapper(self, definition.function, updated=())
        self.__name__ = definition.name
        self.definition, self._fold, self._pinned = definition, fold, pinned
        self._start()

    def _start(self) -> None:
        super()._start()
        self._families: Cache[object, Family] = Cache(128)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_families": None}

    def __repr__(self) -> str:
        return f"<kernel {self.definition.name}>"

    def pin(self, **values: Any) -> KernelFunction:
        """A new kernel with these choices, constants or `work_group` fixed."""
        made: KernelFunction[Any] = copy.copy(self)
        made._pinned = {**self._pinned, **values}
        return made

    if not TYPE_CHECKING:

        def __call__(self, *args: Any, **keywords: Any) -> None:
            try:
                return self._call(args, keywords)
            except RefusalError as refusal:  # The next trace passes over this configuration.
                self._entries.clear()
                if not refusal.may_repeat:
                    raise
            return self(*args, **keywords)

    def _request(self, current: Context | None, args: Sequence[Any], keywords: Keywords) -> Request:
        names, given, options = self.definition.bind(args, keywords)
        values = [
            each if _is_described(each) else self.definition.convert(name, each)
            for name, each in zip(names, given, strict=True)
        ]
        shares = current is None or current.shares_host_memory
        declarations = [_declare(each, name, shares) for name, each in zip(names, values, strict=True)]
        return Request(self.definition, names, values, declarations, {**self._pinned, **options})

    def _concrete(self, current: Context, args: Sequence[Any], keywords: Keywords) -> Request:
        request = self._request(current, args, keywords)
        if any(map(_is_described, request.values)):
            raise ArgumentError(
                f"'{self.definition.name}' runs on arrays and numbers; a TensorInfo or type is only for .source()"
            )
        return request

    def _trace(self, current: Context, args: Sequence[Any], keywords: Keywords) -> NewTrace:
        request = self._concrete(current, args, keywords)
        stored = configure.stored(current, request, may_tune=True)
        pairs = [pair for pair in zip(request.values, request.names, strict=True) if pair[0] is not None]
        folded = [forms.folded(*pair, current.shares_host_memory) if is_tensor(pair[0]) else None for pair in pairs]
        family = self._family(current, request)
        loose = family.loose(folded, self._fold, functools.partial(self._ledger.folds, current))
        with Observer() as seen:
            script = seen.script
            positional, named = open_call(script, current, args, keywords)
            start = len(script.lines)
            self._read_constants(seen, request.pinned, named)
            prepare = functools.partial(configure.prepare, current, best=stored.best)
            ready, found, steps = family.prepare(request, folded, loose, prepare)
        dynamic = [at for at, form in enumerate(found) if form and not form.is_static]
        any_shapes, dynamic = bool(dynamic), dynamic if self._fold is None else []
        if seen.doubt is not None:
            return NewTrace(ready.run, request.present, dynamic, None, seen.doubt)
        state, script.lines[start:] = script.lines[start:], []  # Arguments differ more often, so they are tested first.
        variables = self._check_arguments(script, (args, keywords), (positional, named), found)
        check_arithmetic(script, found, steps)
        if stored.by_aliasing:
            aliasing = script.call(overlap.aliasing, listed(variables))
            script.give_up(f"{aliasing} != {script.name(overlap.aliasing(request.present))}")
        script.lines += state
        return NewTrace(
            ready.run, request.present, dynamic, close_call(seen, variables, ready.run, dynamic, any_shapes), None
        )

    def _family(self, current: Context, request: Request) -> Family:
        kinds = [(x.dtype, len(x.shape)) if isinstance(x, TensorInfo) else x for x in request.declarations]
        constants = [
            (name, text(x) if isinstance(x, int | float | str) else type(x)) for name, x in request.pinned.items()
        ]
        key = current.target, *kinds, *constants
        return self._families.get(key) or self._families.put(key, Family())

    def _read_constants(self, seen: Observer, pinned: Config, variables: dict[str, str]) -> None:
        for name, value in pinned.items():
            value_key(value)  # Refuses what cannot be a constant.
            if name in variables:
                seen.read(variables[name], value, name)
            else:
                seen.adopt(value, name)
        seen.use(pinned.get("work_group"))

    def _check_arguments(
        self,
        script: Script,
        call: tuple[Sequence[Any], Keywords],
        variables: tuple[Sequence[str], dict[str, str]],
        found: Forms,
    ) -> list[str]:
        """Returns the variables of those that are not None."""
        names, given, _ = self.definition.bind(*call)
        named = {name: _Variable(each) for name, each in variables[1].items()}
        places = self.definition.bind([*map(_Variable, variables[0])], named)[1]
        present, remaining = [], iter(found)
        for name, value, place in zip(names, given, places, strict=True):
            variable = place.name if isinstance(place, _Variable) else script.let(script.name(place))
            if value is None:
                script.give_up(f"{variable} is not None")
            else:
                present.append(
                    forms.check(
                        script, variable, value, next(remaining), functools.partial(self.definition.convert, name)
                    )
                )
        return present

    def is_tuned(self, *args: Any, **keywords: Any) -> bool:
        """Whether a stored tuning result applies to this call."""
        return configure.stored(context(), self._request(context(), args, keywords)).best is not None

    def tune(
        self,
        *args: Any,
        mode: str = "normal",
        budget: float | None = None,
        reference: Any = None,
        check: Check | None = None,
        executor: Executor | None = None,
        progress: Callable[[int, int], object] | None = None,
        timeout: float | None = None,
        **keywords: Any,
    ) -> Report:
        """Finds the fastest choices and work-group sizes for this call, and stores them. The arguments are only read.

        `mode` is "rapid", "normal" or "exhaustive", and `budget` limits the seconds spent. Every candidate's outputs
        must match the default configuration's, or `reference`: the right outputs, or a function that takes NumPy
        copies of the arguments and writes or returns them. `check(got, expected)` replaces the comparison of each
        output. `executor` spreads the work over other machines, `progress(done, total)` hears of it, and `timeout`
        is the seconds after which one candidate is taken to hang.

        >>> import numpy as np, ckw
        >>> @kernel
        ... def increment(w, x, *, VEC=ckw.choice(4, 16)):
        ...     i = w.grid(ckw.cdiv(x.dim(0), VEC)) * VEC
        ...     x.store(x.load(i, VEC) + 1, i)
        >>> x = np.zeros(64)
        >>> report = increment.tune(x, mode="rapid", work_group=1)
        >>> sorted(trial["VEC"] for trial in report.trials), x.any().item()
        ([4, 16], False)
        """
        options = {"reference": reference, "check": check, "executor": executor, "progress": progress}
        request = self._concrete(context(), args, keywords)
        with unobserved():
            return configure.tune(context(), request, mode=mode, budget=budget, timeout=timeout, **options)

    def _described(self, args: Sequence[Any], keywords: Keywords) -> tuple[Target, Request, Context | None]:
        """What to write for, and the context whose limits and stored results apply, if these are a real call's."""
        current = existing_context()
        if current is None and any(map(is_tensor, self._request(None, args, keywords).values)):
            with contextlib.suppress(DeviceError):
                current = context()
        request = self._request(current, args, keywords)
        concrete = not any(map(_is_described, request.values))
        return current.target if current else Target(), request, current if concrete else None

    def emit(self, *args: Any, **keywords: Any) -> Kernel:
        """The kernel for these arguments, which may be `TensorInfo`s and scalar types as well as arrays and numbers.

        It is written for the current context. If there is none yet, arrays make one where a driver exists, and
        otherwise the kernel is portable. With arrays, a stored tuning result applies as it does to a call.
        """
        with unobserved():
            return configure.emit(*self._described(args, keywords))[0]

    def export(self, folder: str | os.PathLike[str], /, *args: Any, **keywords: Any) -> list[Path]:
        """Writes the kernel of `emit` as OpenCL C, a JSON manifest and a C header, and returns their paths.

        Given arrays, it records the work-group sizes that a call would use. Given `TensorInfo`s, it needs no device,
        and records only those that are pinned.
        """
        return self.export_with(folder, args, keywords)

    def export_with(
        self, folder: str | os.PathLike[str], args: Sequence[Any], keywords: Keywords, data: Keywords | None = None
    ) -> list[Path]:
        """`export`, with the memory of some arguments by name, which goes into .bin files."""
        with unobserved():
            kernel, sizes, config = configure.for_export(*self._described(args, keywords))
        return export(kernel, folder, sizes, config, data=data, anonymous=self.definition.anonymous)

    def source(self, *args: Any, **keywords: Any) -> str:
        """The OpenCL C of `emit`."""
        return self.emit(*args, **keywords).source

    def _rehearsal(self, request: Request) -> Rehearsal:
        from ckw.runtime.tools.rehearsal import Rehearsal  # Most processes use no tool, and need not import them.

        with unobserved():
            kernel, config = configure.emit(context().target, request, context(), builds=True)
        return Rehearsal(context(), kernel, request.present, config)

    def debug(self, *args: Any, item: Item = 0, **keywords: Any) -> Debug:
        """Runs this call on copies, and shows the values of one work-item beside the lines of the kernel.

        It also lists, for the whole launch, accesses that fell outside a tensor, reads of memory that nothing had
        written, and output elements that were never written. `item` is the work-item's coordinates: those that
        `w.grid` gives it, or those of `w.groups` and then of `w.items`. An int counts work-items in C order, and a
        dict has one for each stage by name.

        >>> import numpy as np
        >>> @kernel
        ... def shift(w, x, out):
        ...     i = w.grid(out.dim(0))
        ...     value = x.load(i + 1)
        ...     out.store(value, i)
        >>> seen = shift.debug(np.arange(4), np.zeros(4, int), item=2)
        >>> seen.values("value"), seen.outside[0].at
        ([np.int64(3)], (4,))
        """
        from ckw.runtime.tools.debug import debug

        request = self._concrete(context(), args, keywords)
        rehearsal = self._rehearsal(request)
        with unobserved():
            return debug(rehearsal, lambda: request.trace(rehearsal.kernel.target, rehearsal.config, {}), item)

    def profile(self, *args: Any, **keywords: Any) -> Profile:
        """Times each stage of this call, and counts its bytes and operations. The arguments are only read.

        The result prints as a table that says what limits each stage, and its `plot` draws a roofline.
        """
        from ckw.runtime.tools.profile import profile

        return profile(self._rehearsal(self._concrete(context(), args, keywords)))

    def assembly(self, *args: Any, **keywords: Any) -> str:
        """The machine code that the driver makes of `emit`'s kernel, or its PTX. The arguments are only read."""
        from ckw.runtime.tools import assembly

        request = self._request(context(), args, keywords)
        if any(map(_is_described, request.values)):
            return assembly.of_kernel(context(), self.emit(*args, **keywords))
        return assembly.of_call(self._rehearsal(request))


@overload
def kernel(function: Callable[Concatenate[KernelWriter, P], Any], /) -> KernelFunction[P]: ...
@overload
def kernel(
    *, fold: bool | None = None, images: Collection[str] = (), identity: str | None = None, contract: bool = False
) -> Callable[[Callable[Concatenate[KernelWriter, P], Any]], KernelFunction[P]]: ...
def kernel(
    function: Callable[..., Any] | None = None,
    /,
    *,
    fold: bool | None = None,
    images: Collection[str] = (),
    identity: str | None = None,
    contract: bool = False,
) -> Any:
    """Makes a kernel of a function that takes a writer and then the kernel's arguments.

    Each new shape is folded into the source until eight have been seen, and then the axes that varied turn dynamic.
    `fold=True` always folds and `fold=False` never does. `images` names the arguments to store as 2-D images.
    `identity` is a text that stands for the function's code in the keys of its tuning results.
    With `contract`, any `a * b + c` may round once, not twice as in NumPy.

    >>> import numpy as np
    >>> @kernel
    ... def double(w, x):
    ...     i = w.grid(x.dim(0))
    ...     x.store(x.load(i) * 2, i)
    >>> x = np.arange(3)
    >>> double(x)
    >>> x
    array([0, 2, 4])
    """

    def decorate(function: Callable[..., Any]) -> KernelFunction:
        return KernelFunction(FunctionDefinition(function, images, identity, contract), fold, {})

    return decorate if function is None else decorate(function)
