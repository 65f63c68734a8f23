"""`@ckw.kernel`: declares a kernel's arguments from the call, and caches a plan for each kind of call."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from ckw.cl.export import export
from ckw.cl.folder import is_anonymous
from ckw.cl.kernel import Kernel
from ckw.cl.target import Target
from ckw.errors import ArgumentError, DeviceError, Error, LimitError, RequirementError
from ckw.ir.arguments import TensorInfo
from ckw.runtime.caches import Cache
from ckw.runtime.device.context import Context, context, existing_context
from ckw.runtime.guards.watch import Watch
from ckw.runtime.jit.definition import Declaration, Definition
from ckw.runtime.jit.specialise import BUILD_SECONDS, Axes, Specialiser, declare
from ckw.runtime.launch import advisories
from ckw.runtime.launch.call import Call, gridded_stages, pinned_groups
from ckw.runtime.launch.plan import Plan
from ckw.runtime.tuning.choices import Config, Space, Wishes, first_valid, granted
from ckw.runtime.tuning.identity import text
from ckw.runtime.tuning.key import tuning_key
from ckw.runtime.tuning.store import Store
from ckw.runtime.tuning.trial import Point, work_group
from ckw.runtime.values import overlap
from ckw.runtime.values.arguments import is_tensor, normalise, signature
from ckw.runtime.values.keys import keywords_key

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from ckw.runtime.tuning.report import Report
    from ckw.runtime.tuning.verification import Check

_NONE: Mapping[str, Any] = {}


@dataclass(slots=True)
class _Ready:
    plan: Plan
    watch: Watch
    credit: float | None = None  # The seconds left until this shape is folded, if it is not yet.
    by_aliasing: bool = False  # Which stored result applies depends on how the arguments overlap.


@dataclass(frozen=True)
class _Request:
    """One call, bound. `values` has every argument, while `present` leaves out those that are None."""

    names: list[str]
    values: list[Any]
    pinned: Config

    @property
    def present(self) -> list[Any]:
        return [value for value in self.values if value is not None]

    @property
    def constants(self) -> Config:
        return _without_group(self.pinned)

    def declarations(self, shares_host_memory: bool) -> tuple[Declaration, ...]:
        return tuple(
            declare(value, name, shares_host_memory) for name, value in zip(self.names, self.values, strict=True)
        )


def _without_group(config: Config) -> Config:
    return {name: value for name, value in config.items() if name != "work_group"}


class KernelFunction:
    """What `@ckw.kernel` returns. Call it with arrays and numbers; keywords are constants or pin choices."""

    def __init__(self, definition: Definition, fold: bool | Axes | None, pinned: Config) -> None:
        functools.update_wrapper(self, definition.function)
        self.definition, self._fold, self._pinned = definition, fold, pinned
        self._specialiser = Specialiser(definition, fold)
        self._ready: Cache[object, _Ready] = Cache(2048, holds_plans=True)
        self._recent: Cache[Context, _Ready] = Cache(4, holds_plans=True)
        self._lock = threading.RLock()

    def __repr__(self) -> str:
        return f"<kernel {self.definition.name}>"

    def pin(self, **values: Any) -> KernelFunction:
        """A new kernel with these choices, constants or `work_group` fixed."""
        return KernelFunction(self.definition, self._fold, {**self._pinned, **values})

    def __call__(self, *args: Any, **keywords: Any) -> None:
        self.run(context(), args, keywords)

    def run(self, current: Context, args: Sequence[Any], keywords: Mapping[str, Any] = _NONE) -> None:
        """A call, for a caller that has the current context already."""
        recent = self._recent.get(current)  # Checking the last call's plan is quicker than looking one up.
        if recent is not None and not keywords and not recent.watch.changed() and recent.plan.direct(args):
            return None
        ready = None
        if not keywords or self.definition.argument_names.isdisjoint(keywords):
            ready = self._ready.get((current, signature(args), keywords_key(keywords) if keywords else None))
        if ready is None or ready.by_aliasing or (ready.credit or 0) < 0 or ready.watch.changed():
            return self._call(current, args, keywords)
        present = [each for each in args if each is not None]
        if ready is not recent and ready.credit is None and not keywords and len(present) == len(args):
            self._recent.put(current, ready)
        try:
            return _run(ready, present)
        except RequirementError:  # Nothing has run, and another choice may suit these scalars.
            return self._call(current, args, keywords, replan=True)

    def _bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[_Request, object]:
        names, values, options = self.definition.bind(args, keywords)
        values = [
            each if isinstance(each, TensorInfo | type) else normalise(each, name)
            for name, each in zip(names, values, strict=True)
        ]
        return _Request(names, values, {**self._pinned, **options}), keywords_key(options) if options else None

    def _signature(self, request: _Request) -> object:
        if (found := signature(request.values)) is None:
            raise ArgumentError(
                f"'{self.definition.name}' runs on arrays and numbers; a TensorInfo or type is only for .source()"
            )
        return found

    def _call(self, current: Context, args: Sequence[Any], keywords: Mapping[str, Any], replan: bool = False) -> None:
        request, options = self._bind(args, keywords)
        key: object = (current, self._signature(request), options)
        builds = current.stats.builds
        with self._lock:
            ready = self._ready.get(key)
            if ready is not None and ready.by_aliasing:
                key = key, overlap.aliasing(request.values)
                ready = self._ready.get(key)
            earned = ready is not None and (ready.credit or 0) < 0
            if ready is None or replan or earned or ready.watch.changed():
                self._recent.clear()
                ready = self._ready.put(key, self._prepare(current, request, earned))
        try:
            _run(ready, request.present)
        except RequirementError:
            if replan:
                raise
            return self._call(current, args, keywords, replan=True)
        if current.stats.builds != builds:
            current.advisories = (*current.advisories, advisories.about_rebuild(self.definition.name))
        return None

    def _prepare(self, current: Context, request: _Request, fold: bool) -> _Ready:
        folded = request.declarations(current.shares_host_memory)
        best, by_aliasing = self._stored(current, request)
        if best is None and current.tuning != "off":
            self._tune(current, request, mode=current.tuning)
            best, by_aliasing = self._stored(current, request)
        if best is not None and (tuned := self._tuned(current, request, best)) is not None:
            group = work_group(tuned[0], request.pinned.get("work_group"), best)
            with _giving_way():
                return _Ready(Plan(current, tuned[0], request.present, group), tuned[1], None, by_aliasing)

        def attempt(config: Config, space: Space) -> _Ready:
            kernel, watch, declarations = self._specialiser.specialise(
                current.target, request.names, folded, _without_group(config), space, fold
            )
            self.definition.check_keywords(request.pinned, space)
            plan = Plan(current, kernel, request.present, config.get("work_group"))
            credit = BUILD_SECONDS if declarations != folded and self._fold is None else None
            return _Ready(plan, watch, credit, by_aliasing)

        return first_valid(attempt, request.pinned)

    def _stored(self, current: Context, request: _Request) -> tuple[Point | None, bool]:
        """The configuration, and whether it depends on how the arguments overlap."""
        self.definition.fingerprint()  # Taken before any tracing, which may change what the function refers to.
        store = Store(current.cache_dir)
        if not store.knows(self.definition.name):
            return None, False
        key = tuning_key(current, self.definition, request.values, request.pinned)
        return store.best(key), store.has_aliased(key)

    def is_tuned(self, *args: Any, **keywords: Any) -> bool:
        """Whether a stored tuning result applies to this call."""
        return self._stored(context(), self._bind(args, keywords)[0])[0] is not None

    def _trace(self, current: Context, request: _Request, wishes: Wishes, space: Space) -> tuple[Kernel, Watch]:
        folded = request.declarations(current.shares_host_memory)
        return self._specialiser.specialise(
            current.target, request.names, folded, request.constants, space, True, wishes
        )[:2]

    def _tuned(self, current: Context, request: _Request, best: Point) -> tuple[Kernel, Watch] | None:
        """None if the kernel no longer offers the stored configuration."""
        space = Space()
        with _giving_way():
            traced = self._trace(current, request, best.choices, space)
            if all(wish in map(text, space.get(name, ())) for name, wish in best.choices):
                return traced
        return None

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
        request = self._bind(args, keywords)[0]
        self._signature(request)
        options = {"reference": reference, "check": check, "executor": executor, "progress": progress}
        return self._tune(context(), request, mode=mode, budget=budget, timeout=timeout, **options)

    def _tune(self, current: Context, request: _Request, **options: Any) -> Report:
        from ckw.runtime.tuning import lab, search  # Most processes never tune, and need not import all that.

        checked = search.Options(**options)
        key = tuning_key(current, self.definition, request.values, request.pinned)

        def trace(wishes: Wishes, space: Space) -> Kernel:
            with self._lock:
                return self._trace(current, request, wishes, space)[0]

        def attempt(config: Config, space: Space) -> Wishes:
            wishes = tuple((name, text(value)) for name, value in config.items() if name not in request.pinned)
            call = Call(current, trace(wishes, space), request.present)
            self.definition.check_keywords(request.pinned, space)
            call.recipe(call.numbers(request.present), config.get("work_group"))
            return wishes

        candidates = lab.Candidates(current, trace, request.present, request.pinned)
        default = Point(candidates.survey(first_valid(attempt, request.pinned)).choices)
        candidates.job(default)  # Raises whatever is wrong with the arguments themselves.
        return search.tune(current, key, candidates, default, request.values, checked)

    def emit(self, *args: Any, **keywords: Any) -> Kernel:
        """The kernel for these arguments, which may be `TensorInfo`s and scalar types as well as arrays and numbers.

        It is written for the current context. If there is none yet, arrays make one where a driver exists, and
        otherwise the kernel is portable. With arrays, a stored tuning result applies as it does to a call.
        """
        return self._emit(self._bind(args, keywords)[0])[0]

    def _emit(self, request: _Request) -> tuple[Kernel, Config]:
        """The kernel, and the keywords that would pin a call to it."""
        current = existing_context()
        if current is None and any(map(is_tensor, request.values)):
            with contextlib.suppress(DeviceError):
                current = context()
        target, shares = (current.target, current.shares_host_memory) if current else (Target(), True)
        folded = request.declarations(shares)

        concrete = current if current is not None and signature(request.values) is not None else None

        def attempt(config: Config, space: Space, device: Context | None = None) -> tuple[Kernel, Config]:
            kernel = self._specialiser.specialise(target, request.names, folded, _without_group(config), space, True)[0]
            self.definition.check_keywords(request.pinned, space)
            if device is not None:
                call = Call(device, kernel, request.present)
                call.recipe(call.numbers(request.present), config.get("work_group"))
            return kernel, {name: values[0] for name, values in space.items()} | dict(config)

        with self._lock:
            if concrete is not None:
                best = self._stored(concrete, request)[0]
                if best is not None and (tuned := self._tuned(concrete, request, best)) is not None:
                    kernel, wishes = tuned[0], dict(best.choices)
                    chosen = {name: granted(values, wishes.get(name)) for name, values in kernel.choices.items()}
                    group = work_group(kernel, request.pinned.get("work_group"), best)
                    return kernel, {**chosen, **request.pinned, "work_group": group}
                with contextlib.suppress(LimitError, RequirementError, ArgumentError):  # Source is of use even then.
                    return first_valid(functools.partial(attempt, device=concrete), request.pinned)
            return first_valid(attempt, request.pinned)

    def export(self, folder: str | os.PathLike[str], /, *args: Any, **keywords: Any) -> list[Path]:
        """Writes the kernel of `emit` as OpenCL C, a JSON manifest and a C header, and returns their paths.

        Given arrays, it records the work-group sizes that a call would use. Given `TensorInfo`s, it needs no device,
        and records only those that are pinned.
        """
        kernel, sizes, config = self.for_export(args, keywords)
        return export(kernel, folder, sizes, config, anonymous=is_anonymous(self.definition.function))

    def for_export(self, args: Sequence[Any], keywords: Mapping[str, Any] = _NONE) -> tuple[Kernel, Config, Config]:
        """The kernel, its work-group sizes by stage, and its configuration."""
        request = self._bind(args, keywords)[0]
        kernel, config = self._emit(request)
        sizes = pinned_groups(kernel, config.get("work_group"))
        if (current := existing_context()) is not None and signature(request.values) is not None:
            call = Call(current, kernel, request.present)
            recipe = call.recipe(call.numbers(request.present), config.get("work_group"))
            sizes |= {
                each.step.stage: each.group
                for each in recipe.build(current)
                if each.step.stage in gridded_stages(kernel)
            }
        return kernel, sizes, _without_group(config)

    def source(self, *args: Any, **keywords: Any) -> str:
        """The OpenCL C of `emit`."""
        return self.emit(*args, **keywords).source


def _run(ready: _Ready, values: Sequence[Any]) -> None:
    if ready.credit is None:
        return ready.plan.run(values)
    start = time.perf_counter()
    ready.plan.run(values)
    ready.credit -= max(time.perf_counter() - start, ready.plan.estimated_seconds)
    return None


def _giving_way() -> contextlib.suppress:
    """A stored configuration that these scalars, or a new version of the kernel, do not allow yields to the default."""
    return contextlib.suppress(Error)


@overload
def kernel(function: Callable[..., Any], /) -> KernelFunction: ...
@overload
def kernel(
    *, fold: bool | None = None, images: Collection[str] = (), identity: str | None = None, contract: bool = False
) -> Callable[[Callable[..., Any]], KernelFunction]: ...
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
        return KernelFunction(Definition(function, images, identity, contract), fold, {})

    return decorate if function is None else decorate(function)
