"""`@ckw.kernel`: declares a kernel's arguments from the call, specialises it, and caches it."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, overload

from ckw.cl.kernel import Kernel
from ckw.cl.target import Target
from ckw.errors import ArgumentError, DeviceError, LimitError, RequirementError
from ckw.ir.arguments import TensorInfo
from ckw.runtime import advisories
from ckw.runtime.arguments import is_tensor, normalise, signature
from ckw.runtime.caches import Cache
from ckw.runtime.choices import Config, Space, first_valid
from ckw.runtime.context import Context, context, existing_context
from ckw.runtime.keys import value_key
from ckw.runtime.plan import Plan
from ckw.runtime.specialise import Declaration, History, all_axes, declare, family, loosen
from ckw.runtime.tracing import Definition
from ckw.runtime.watch import Watch
from ckw.writer.tile import NotStaticError

# About what a build takes. A shape whose calls have cost more has earned a kernel of its own.
_BUILD_SECONDS = 0.3


@dataclass(slots=True)
class _Ready:
    plan: Plan
    watch: Watch
    credit: float | None  # The seconds left until this shape is folded, if it is not yet.
    complete: bool  # No argument is None. One that is does not reach the kernel.


class KernelFunction:
    """What `@ckw.kernel` returns. Call it with arrays and numbers; keywords are constants or pin choices."""

    def __init__(self, definition: Definition, fold: bool | None, pinned: Config) -> None:
        functools.update_wrapper(self, definition.function)
        self.definition, self._fold, self._pinned = definition, fold, pinned
        self._ready: Cache[object, _Ready] = Cache(2048)
        self._kernels: Cache[object, tuple[Kernel, Watch]] = Cache(128)
        self._histories: Cache[object, History] = Cache(128)
        self._lock = threading.RLock()

    def __repr__(self) -> str:
        return f"<kernel {self.definition.name}>"

    def pin(self, **values: Any) -> KernelFunction:
        """A new kernel with these choices, constants or `work_group` fixed."""
        return KernelFunction(self.definition, self._fold, {**self._pinned, **values})

    def __call__(self, *args: Any, **keywords: Any) -> None:
        current = context()
        if keywords and not self.definition.argument_names.isdisjoint(keywords):
            return self._call(current, args, keywords)
        ready = self._ready.get((current, signature(args), _keywords_key(keywords) if keywords else None))
        if ready is not None and ready.credit is None and not ready.watch.changed():
            try:
                return ready.plan.run(args if ready.complete else [each for each in args if each is not None])
            except RequirementError:  # Nothing has run, and another choice may suit these scalars.
                return self._call(current, args, keywords, replan=True)
        return self._call(current, args, keywords)

    def _bind(self, args: Sequence[Any], keywords: dict[str, Any]) -> tuple[list[str], list[Any], dict[str, Any]]:
        names, values, options = self.definition.bind(args, keywords)
        values = [
            each if isinstance(each, TensorInfo | type) else normalise(each, name)
            for name, each in zip(names, values, strict=True)
        ]
        return names, values, options

    def _call(self, current: Context, args: Sequence[Any], keywords: dict[str, Any], replan: bool = False) -> None:
        names, values, options = self._bind(args, keywords)
        key = (current, signature(values), _keywords_key(options) if options else None)
        if key[1] is None:
            raise ArgumentError(
                f"'{self.definition.name}' runs on arrays and numbers; a TensorInfo or type is only for .source()"
            )
        builds = current.stats.builds
        with self._lock:
            ready = self._ready.get(key)
            earned = ready is not None and ready.credit is not None and ready.credit < 0
            if ready is None or replan or earned or ready.watch.changed():
                ready = self._ready.put(key, self._prepare(current, names, values, {**self._pinned, **options}, earned))
        start = time.perf_counter()
        try:
            ready.plan.run([value for value in values if value is not None])
        except RequirementError:
            if replan:
                raise
            return self._call(current, args, keywords, replan=True)
        if ready.credit is not None:
            ready.credit -= max(time.perf_counter() - start, ready.plan.estimated_seconds)
        if current.stats.builds != builds:
            current.advisories = (*current.advisories, advisories.about_rebuild(self.definition.name))
        return None

    def _prepare(self, current: Context, names: list[str], values: list[Any], pinned: Config, fold: bool) -> _Ready:
        folded = tuple(
            declare(value, name, current.shares_host_memory) for name, value in zip(names, values, strict=True)
        )

        def attempt(config: Config, space: Space) -> _Ready:
            constants = {name: value for name, value in config.items() if name != "work_group"}
            kernel, watch, declarations = self._specialise(current.target, names, folded, constants, space, fold)
            self.definition.check_keywords(pinned, space)
            plan = Plan(current, kernel, [value for value in values if value is not None], config.get("work_group"))
            credit = _BUILD_SECONDS if declarations != folded and self._fold is None else None
            return _Ready(plan, watch, credit, None not in folded)

        return first_valid(attempt, pinned)

    def _specialise(
        self,
        target: Target,
        names: list[str],
        folded: tuple[Declaration, ...],
        config: Config,
        space: Space,
        fold: bool,
    ) -> tuple[Kernel, Watch, tuple[Declaration, ...]]:
        key = (target, family(folded), _keywords_key(config))
        history = self._histories.get(key) or self._histories.put(key, History())
        if self._fold is False:
            dynamic, strided = all_axes(folded), frozenset(range(len(folded)))
        else:
            dynamic, strided = (frozenset(), frozenset()) if fold or self._fold else history.observe(folded)
        while (declarations := loosen(folded, dynamic - history.needed_static, strided)) != folded:
            try:
                return *self._trace(target, names, declarations, config, space), declarations
            except (RequirementError, LimitError):
                raise
            except Exception as error:  # Whatever else fails here gets its say again with everything folded.
                needs = error.components if isinstance(error, NotStaticError) else ()
                positions = [at for at, each in enumerate(folded) if each is not None]
                axes = {(positions[each.argument], each.axis) for each in needs if each.kind == "dim"}
                if axes <= history.needed_static:
                    break
                history.needed_static |= axes
        return *self._trace(target, names, folded, config, space), folded

    def _trace(
        self, target: Target, names: list[str], declarations: tuple[Declaration, ...], config: Config, space: Space
    ) -> tuple[Kernel, Watch]:
        key = (target, declarations, _keywords_key(config))
        found = self._kernels.get(key)
        if found is None or found[1].changed():
            kernel = self.definition.trace(target, names, declarations, config, space)
            found = self._kernels.put(key, (kernel, Watch([self.definition.function, *config.values()])))
        space.update(found[0].choices)
        return found

    def emit(self, *args: Any, **keywords: Any) -> Kernel:
        """The kernel for these arguments, which may be `TensorInfo`s and scalar types as well as arrays and numbers.

        It is written for the current context. If there is none yet, arrays make one where a driver exists, and
        otherwise the kernel is portable.
        """
        names, values, options = self._bind(args, keywords)
        current = existing_context()
        if current is None and any(map(is_tensor, values)):
            try:
                current = context()
            except DeviceError:
                current = None
        target, shares = (current.target, current.shares_host_memory) if current else (Target(), True)
        folded = tuple(declare(value, name, shares) for name, value in zip(names, values, strict=True))
        pinned = {name: value for name, value in {**self._pinned, **options}.items() if name != "work_group"}

        def attempt(config: Config, space: Space) -> Kernel:
            kernel = self._specialise(target, names, folded, config, space, fold=True)[0]
            self.definition.check_keywords(pinned, space)
            return kernel

        with self._lock:
            return first_valid(attempt, pinned)

    def source(self, *args: Any, **keywords: Any) -> str:
        """The OpenCL C of `emit`."""
        return self.emit(*args, **keywords).source


def _keywords_key(keywords: Config) -> object:
    return tuple([(name, value_key(value)) for name, value in keywords.items()])


@overload
def kernel(function: Callable[..., Any], /) -> KernelFunction: ...
@overload
def kernel(
    *, fold: bool | None = None, images: Collection[str] = (), identity: str | None = None
) -> Callable[[Callable[..., Any]], KernelFunction]: ...
def kernel(
    function: Callable[..., Any] | None = None,
    /,
    *,
    fold: bool | None = None,
    images: Collection[str] = (),
    identity: str | None = None,
) -> Any:
    """Makes a kernel of a function that takes a writer and then the kernel's arguments.

    Each new shape is folded into the source until eight have been seen, and then the axes that varied turn dynamic.
    `fold=True` always folds and `fold=False` never does. `images` names the arguments to store as 2-D images.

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
    if function is None:
        return lambda later: KernelFunction(Definition(later, images, identity), fold, {})
    return KernelFunction(Definition(function, images, identity), fold, {})
