"""`@ckw.fuse`."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import itertools
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from types import MethodType
from typing import TYPE_CHECKING, Any, Concatenate, Generic, Self, overload

from ckw.cl.compile import generate
from ckw.cl.folder import is_anonymous
from ckw.errors import ArgumentError, DeviceError
from ckw.fusion.graph.steps import FailedError
from ckw.fusion.jit import binding
from ckw.fusion.jit.binding import Bound
from ckw.fusion.jit.compile import Runnable, heft
from ckw.fusion.jit.crowding import compiled
from ckw.fusion.jit.driving.parts import is_whole, names_a_part
from ckw.fusion.jit.explain import describe
from ckw.fusion.jit.layout import FusedKernel
from ckw.fusion.jit.recording import Recording, record
from ckw.fusion.jit.setting import Folding, Learning, Pinned
from ckw.fusion.jit.surveys import Survey, as_one_kernel, survey
from ckw.fusion.mistakes import BeyondDeviceError, UnsupportedError
from ckw.fusion.numpy.hosted import journal
from ckw.fusion.numpy.hosted.journal import Surprise
from ckw.fusion.tracing import trees
from ckw.fusion.tracing.trace import active, current
from ckw.runtime.api import Constant, Context, KernelFunction, context
from ckw.runtime.device.context import existing_context
from ckw.runtime.guards import unobserved
from ckw.runtime.jit.dispatch import Jit, Keywords, NewTrace
from ckw.runtime.jit.signatures import P, Q, R
from ckw.runtime.values.quantized import Quantized
from ckw.writer.api import Kernel, TensorInfo

if TYPE_CHECKING:
    from ckw.runtime.tools.debug import Item
    from ckw.runtime.tools.findings import Debug
    from ckw.runtime.tools.profile import Profile


def _is_described(value: Any) -> bool:
    return type(value) is TensorInfo


def _is_dynamic(value: Any) -> bool:
    return type(value) is TensorInfo and value.has_dynamic_axes


class Fused(Jit, Generic[P, R]):
    """What `@ckw.fuse` returns. Every method takes the arguments of a call."""

    _follows_tuning = False
    _unrolled: frozenset[object] = frozenset()  # The loops that are never kept.

    def __init__(self, function: Callable[P, R], name: str | None = None, contract: bool = False) -> None:
        if not callable(function):
            raise ArgumentError(f"ckw.fuse takes a function, but got {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self.wrapped, self._contract = function, contract
        self.__name__ = name or getattr(function, "__name__", "fused").replace("<lambda>", "fused")
        self._pinned: dict[str, Any] | None = None
        self._start()

    def _start(self) -> None:
        super()._start()
        self._last: Runnable | None = None  # What served the latest call.
        self._has_only_doubts: bool | None = None  # Over all its traces. None before the first.
        self._twins: dict[frozenset[object], Self] = {}  # By the loops that each unrolls.

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        learnt = "_last", "_has_only_doubts", "_parameters", "_twins"
        return {name: value for name, value in state.items() if name not in learnt}

    def __repr__(self) -> str:
        return f"<fused {self.__name__}>"

    @overload
    def __get__(self, instance: None, owner: Any = None) -> Self: ...
    @overload
    def __get__(self: Fused[Concatenate[Any, Q], R], instance: object, owner: Any = None) -> Callable[Q, R]: ...
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def pin(self, **choices: Any) -> Self:
        """A new function with these choices fixed, and a kernel for each shape. `emit(...).choices` lists them."""
        made = copy.copy(self)
        made._pinned = {**(self._pinned or {}), **choices}
        return made

    def __call__(self, *args: P.args, **keywords: P.kwargs) -> R:
        try:
            return self._call(args, keywords) if active.get() is None else self._body(*args, **keywords)  # type: ignore[no-any-return]
        except Surprise as surprise:
            if active.get() is not None:
                raise
            return journal.again(surprise, functools.partial(self._call_anew, args, keywords))  # type: ignore[no-any-return]
        except BeyondDeviceError as error:
            if not error.loops or active.get() is not None:
                raise
            with contextlib.suppress(UnsupportedError):
                return self._unrolling(error.loops)(*args, **keywords)
            raise

    def _unrolling(self, loops: frozenset[object]) -> Self:
        """The same function, but that Python runs these loops, and so computes their numbers."""
        if loops not in self._twins:
            twin = copy.copy(self)
            twin._unrolled = self._unrolled | loops
            self._twins[loops] = twin
        return self._twins[loops]

    def _call_anew(self, args: Sequence[Any], keywords: Keywords) -> Any:
        self._entries.clear()
        return self._call(args, keywords)

    def _first_call(self, current: Context, args: Sequence[Any], keywords: Keywords) -> Any:
        with journal.kept() as kept:
            kept.is_always_traced = bool(self._has_only_doubts)
            return super()._first_call(current, args, keywords)

    def _body(self, *args: Any, **keywords: Any) -> Any:
        """What is traced."""
        seen = current().seen
        return seen.call(seen.attribute(self, "wrapped"), *args, **keywords)

    @functools.cached_property
    def _parameters(self) -> list[str]:
        """The names of the positional ones."""
        try:
            parameters = inspect.signature(self.wrapped).parameters.values()
        except ValueError:
            return []
        return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]

    def _record(self, setting: Folding, args: Sequence[Any], keywords: Keywords, proving: bool = False) -> Recording:
        names = self._parameters
        return record(self, self._body, names, setting, args, keywords, self._contract, proving, self._unrolled)

    def _setting(self, current: Context, family: object, folds: Callable[[Any], bool]) -> Folding:
        return Learning(current, self._history, family, folds) if self._pinned is None else Pinned(current)

    def _trace(self, current: Context, args: Sequence[Any], keywords: Keywords) -> NewTrace:
        # Calls with other options are likely to come from another place in the program, with shapes of its own.
        given = (*args, *keywords.values())
        layer = self._history.layer(tuple([each.shape for each in given if type(each) in (Constant, Quantized)]))
        family = *(each for each in given if type(each) in (str, bool, type(None))), *keywords, layer
        folds = functools.partial(self._ledger.folds, current)

        def record(keeps_loops: bool) -> Recording:
            setting = self._setting(current, family, folds)
            return self._record(setting.keeping(keeps_loops), args, keywords, proving=not self._has_only_doubts)

        recording = as_one_kernel(record).recording if is_whole(self._pinned or {}) else record(True)
        self._has_only_doubts = self._has_only_doubts is not False and recording.doubt is not None
        if (kept := journal.active.get()) is not None:
            kept.doubt = recording.doubt
        work, result = recording.outcome.work.computation, recording.outcome.result
        code, count = compiled(work, self._pinned or {}), len(work.inputs) + len(work.scalars) + len(work.symbols)
        if work.symbols and recording.doubt is None:
            self._ledger.heft = heft(work)
        loops = recording.loops_to_unroll

        def run(values: Sequence[Any]) -> Any:
            self._last = code
            try:
                return result.make(code.run(current, values[:count]), values[count:])
            except FailedError as failure:
                error = result.errors[failure.number - 1]()
            if isinstance(error, BeyondDeviceError):
                error.loops = loops
            raise error

        return recording.traced(run)

    def _recorded(self, args: Sequence[Any], keywords: Keywords, keeps_loops: bool = True) -> Recording:
        """For the tools, which take descriptions too."""
        args, keywords = self._converted(args, keywords) or (args, keywords)
        found, dynamic = existing_context(), trees.holds((args, keywords), _is_dynamic)
        if trees.holds((args, keywords), _is_described):  # Each place gets an array of its own.
            args, keywords = trees.transform(lambda each: each, (args, dict(keywords)))
        elif found is None:
            with contextlib.suppress(DeviceError):
                found = context()
        with unobserved():
            return journal.calmly(lambda: self._record(Folding(found, dynamic).keeping(keeps_loops), args, keywords))

    def _survey(self, args: Sequence[Any], keywords: Keywords) -> Survey:
        """As a call would run."""
        record = functools.partial(self._recorded, args, keywords)
        return replace(as_one_kernel(record), cut=None) if is_whole(self._pinned or {}) else survey(record())

    def _bind(self, found: Survey, alone: bool = False, workspace: float = math.inf) -> Bound:
        recording, pinned = found.recording, self._pinned or {}
        if alone and recording.placement:
            recording.placement.check_apart()
        setting, pinned = recording.setting, {name: pinned[name] for name in pinned if not names_a_part(name)}
        alone |= setting.assumptions.described
        bound = binding.bind(found.work, recording.seen.trace, setting, pinned, alone, workspace)
        bound.function.definition.anonymous = self.__name__.endswith("fused") and is_anonymous(self.wrapped)
        return bound

    def _as_one(self, args: Sequence[Any], keywords: Keywords, alone: bool = False) -> Bound:
        return self._bind(as_one_kernel(functools.partial(self._recorded, args, keywords)), alone)

    def _kernels(self, found: Survey) -> list[FusedKernel]:
        """One for each part."""
        return [*found.showing(self._pinned or {}).kernels.values()] if found.cut else [self._bind(found).emit()]

    def bind(self, *args: Any, **keywords: Any) -> Bound:
        """The kernel function behind a call, and its arguments: the arrays it uses, new outputs, then numbers."""
        return self._as_one(args, keywords)

    def emit(self, *args: Any, **keywords: Any) -> FusedKernel:
        """One kernel with a stage for each launch. The arguments may be `TensorInfo`s, and then no device is needed."""
        return self._as_one(args, keywords).emit()

    def source(self, *args: Any, **keywords: Any) -> str:
        """The OpenCL C of `emit`, or where Python drives the call, that of each part."""
        found = self._survey(args, keywords)
        return found.showing(self._pinned or {}).source() if found.cut else self._bind(found).emit().source

    def export(self, folder: str | os.PathLike[str], /, *args: Any, **keywords: Any) -> list[Path]:
        """Writes what a kernel's `export` does, and each captured array as NAME.bin, as the kernel reads it."""
        bound = self._as_one(args, keywords, alone=True)
        return bound.function.export_with(folder, bound.arguments, {}, bound.data())

    def kernels(self, *args: Any, **keywords: Any) -> list[Kernel]:
        """One for each launch, in order. Those that a loop repeats come once."""
        return [
            generate(replace(whole.program, stages=(stage,)), whole.target, whole.choices)
            for whole in self._kernels(self._survey(args, keywords))
            for stage in (whole.program.stages if whole.plan.steps else ())
        ]

    def explain(self, *args: Any, **keywords: Any) -> str:
        """The kernels as text: their loops, what was fused into each, the bytes they move, and what drives them."""
        found = self._survey(args, keywords)
        if found.cut is not None:
            return found.showing(self._pinned or {}).text()
        return describe(self.__name__, self._bind(found).emit())

    def debug(self, *args: Any, item: Item = 0, **keywords: Any) -> Debug:
        """Does what a kernel's `debug` does, for the launches of this call.

        Beside each line of the function it shows the arrays that the line makes, at the first elements that the
        work-item writes.
        """
        from ckw.fusion.jit.glimpses import with_arrays

        given = self._converted(args, keywords) or (args, keywords)
        whole = as_one_kernel(functools.partial(self._recorded, args, keywords), has_to_unroll=True)
        bound, setting = self._bind(whole), Folding(context()).keeping(whole.recording.setting.keeps_loops)
        found = bound.function.debug(*bound.arguments, item=item)
        with unobserved():
            return with_arrays(found, self.wrapped, setting, lambda: self._record(setting, *given))

    def profile(self, *args: Any, **keywords: Any) -> Profile:
        """Times each launch of this call, and counts its bytes and operations, as a kernel's `profile` does."""
        if (found := self._survey(args, keywords)).cut is not None:
            from ckw.fusion.jit.driving import measuring  # Most processes measure nothing.

            return self._measured(measuring.profile, found, args, keywords)  # type: ignore[no-any-return]
        bound = self._bind(found)
        return bound.function.profile(*bound.arguments)

    def _measured(self, measure: Callable[..., Any], found: Survey, args: Sequence[Any], keywords: Keywords) -> Any:
        """What it makes of a call that Python drives."""
        surveys = itertools.chain([found], (self._survey(args, keywords) for _ in itertools.count()))

        def attempt() -> Any:
            if (latest := next(surveys)).is_described:
                raise ArgumentError(f"'{self.__name__}' runs on arrays and numbers; a TensorInfo is only for .source()")
            try:
                with unobserved():
                    return measure(context(), latest.cut, latest.values, self._pinned or {})
            except FailedError as failure:
                raise latest.work.errors[failure.number - 1]() from None

        return journal.calmly(attempt)

    def assembly(self, *args: Any, **keywords: Any) -> str:
        """The machine code that the driver makes of `emit`'s kernel, or its PTX."""
        context()  # Described arguments are then lowered for the device too.
        if (found := self._survey(args, keywords)).cut is not None:
            from ckw.runtime.tools.assembly import of_kernel

            return "\n".join(of_kernel(context(), each) for each in self._kernels(found))
        bound = self._bind(found)
        return bound.function.assembly(*bound.arguments)

    def tune(self, *args: Any, workspace: float | None = None, **keywords: Any) -> Any:
        """Finds the fastest schedules and implementations for this call, and stores them. The arguments are only read.

        Implementations that need more than `workspace` bytes are left out. `mode`, `budget` and the other options
        are those of a kernel's `tune`, unless the function has a parameter of that name.
        """
        own = inspect.signature(self.wrapped).parameters
        known = [name for name in inspect.signature(KernelFunction.tune).parameters if name not in own]
        options = {name: keywords.pop(name) for name in known if name in keywords}
        found, workspace = self._survey(args, keywords), math.inf if workspace is None else workspace
        if self._history.forget_numbers():  # They are constants in what is tuned, and must be so in the next call.
            self._entries.clear()
        if found.cut is not None:
            from ckw.fusion.jit.driving import measuring

            tune = functools.partial(measuring.tune, workspace=workspace, options=options)
            return self._measured(tune, found, args, keywords)
        bound = self._bind(found, workspace=workspace)
        if "reference" not in options and not bound.layout.is_idle:
            options["reference"] = self._reference(args, keywords)
        return bound.function.tune(*bound.arguments, **options)

    def _reference(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """What tuning checks its candidates against, if not the default configuration."""
        return None


@overload
def fuse(function: Callable[P, R], *, contract: bool = False) -> Fused[P, R]: ...
@overload
def fuse(*, contract: bool = False) -> Callable[[Callable[P, R]], Fused[P, R]]: ...
def fuse(function: Callable[..., Any] | None = None, *, contract: bool = False) -> Any:
    """Runs a NumPy function as a few kernels, with the same shapes, dtypes and values.

    With `contract`, any `a * b + c` may round once, not twice as in NumPy.

    >>> import numpy as np
    >>> @fuse
    ... def softmax(x):
    ...     e = np.exp(x - x.max(axis=-1, keepdims=True))
    ...     return e / e.sum(axis=-1, keepdims=True)
    >>> softmax(np.float32([[1000, 1000, -np.inf]]))
    array([[0.5, 0.5, 0. ]], dtype=float32)
    >>> len(softmax.kernels(np.ones((64, 100), np.float32)))
    1
    """
    decorate = functools.partial(Fused, contract=contract)
    return decorate if function is None else decorate(function)
