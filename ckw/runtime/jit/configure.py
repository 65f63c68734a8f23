"""Settles a definition's choices for one call: the stored ones, or the first that work, or by tuning."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

from ckw.cl.kernel import Kernel
from ckw.cl.target import Target
from ckw.errors import ArgumentError, BuildError, DeviceError, Error, LimitError, RequirementError
from ckw.runtime.device.context import Context
from ckw.runtime.guards import Observer, observer
from ckw.runtime.jit.definition import Declaration, Definition
from ckw.runtime.jit.fallback import Found, Search
from ckw.runtime.launch import advisories
from ckw.runtime.launch.call import Call, gridded_stages, pinned_groups
from ckw.runtime.launch.executable import Executable, executable
from ckw.runtime.launch.recipe import Command, Recipe
from ckw.runtime.tuning.choices import Config, Space, Wishes, first_valid, granted
from ckw.runtime.tuning.identity import text
from ckw.runtime.tuning.key import tuning_key
from ckw.runtime.tuning.store import ResultStore
from ckw.runtime.tuning.trial import Point, fitted, work_group

if TYPE_CHECKING:
    from ckw.runtime.tuning.report import Report

T = TypeVar("T")
# Checks or builds a kernel that has been written with a configuration.
Use = Callable[[Kernel, Config], T]


@dataclass(frozen=True)
class Request:
    """One call, bound. `values` has every argument, and may have descriptions if nothing is to run."""

    definition: Definition
    names: Sequence[str]
    values: Sequence[Any]
    declarations: Sequence[Declaration]
    pinned: Config

    @property
    def present(self) -> list[Any]:
        return [value for value in self.values if value is not None]

    def key(self, current: Context) -> dict[str, Any]:
        return tuning_key(current, self.definition.name, self.definition.fingerprint(), self.values, self.pinned)

    def trace(self, target: Target, config: Config, space: Space, wishes: Wishes = ()) -> Kernel:
        space.clear()
        with contextlib.nullcontext() if observer() else Observer(), _without_collecting():
            return self.definition.trace(target, self.names, self.declarations, _without_group(config), space, wishes)

    def checked_trace(self, target: Target, config: Config, space: Space) -> Kernel:
        kernel = self.trace(target, config, space)
        self.definition.check_keywords(self.pinned, space)
        return kernel


@dataclass(frozen=True)
class Stored:
    """`by_aliasing` says that which result applies depends on how the arguments overlap."""

    best: Point | None = None
    by_aliasing: bool = False


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Writing a kernel makes many objects that last. Each full collection walks the whole heap, and frees none."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _without_group(config: Config) -> Config:
    return {name: value for name, value in config.items() if name != "work_group"}


def stored(current: Context, request: Request, may_tune: bool = False) -> Stored:
    store, found = ResultStore(current.cache_dir), Stored()
    if store.knows(request.definition.name):
        key = request.key(current)
        found = Stored(store.best(key), store.has_aliased(key))
    if found.best is None and may_tune and current.tuning != "off":
        tune(current, request, patient=True, mode=current.tuning)
        return stored(current, request)
    return found


def _stored_choices(current: Context, request: Request, best: Point, use: Use[T]) -> Found[T]:
    def write(target: Target, config: Config, _: Space) -> Kernel:
        kernel = request.trace(target, config, space := Space(), best.choices)
        offered = all(wish in map(text, space.get(name, ())) for name, wish in best.choices)
        if not offered and not request.definition.mixes_choices:
            raise LimitError("the kernel needs the whole stored configuration, and no longer offers it")
        return kernel

    def with_groups(kernel: Kernel) -> Config:
        point = fitted(best, kernel) if request.definition.mixes_choices else best
        chosen = {name: granted(values, dict(best.choices).get(name)) for name, values in kernel.choices.items()}
        return {**chosen, **request.pinned, "work_group": work_group(kernel, request.pinned.get("work_group"), point)}

    found = Search(current, write, lambda kernel, _: use(kernel, with_groups(kernel))).run(request.pinned)
    return replace(found, config=with_groups(found.kernel))


def _default_choices(current: Context, request: Request, use: Use[T], patient: bool = True) -> Found[T]:
    return Search(current, request.checked_trace, use, patient).run(request.pinned, request.definition.plainest)


def _settle(current: Context, request: Request, best: Point | None, use: Use[T]) -> Found[T]:
    """A stored configuration that these scalars, or a new version of the kernel, do not allow yields to the default."""
    if best is not None:
        with contextlib.suppress(Error):
            return _stored_choices(current, request, best, use)
    return _default_choices(current, request, use)


def prepare(current: Context, request: Request, best: Point | None, new: Sequence[int] = ()) -> Executable:
    """Builds the kernel that serves the call, and writes nothing. The arrays at the `new` positions overlap nothing."""

    def use(kernel: Kernel, config: Config) -> Executable:
        return executable(current, kernel, request.present, config.get("work_group"), new)

    found = _settle(current, request, best, use)
    if found.refusal is not None:
        found.result.advisories = (advisories.about_refusal(found.kernel.name, found.refusal),)
    return found.result


def _check(current: Context, request: Request, kernel: Kernel, config: Config) -> Recipe:
    """Raises whatever a call would before it builds."""
    call = Call(current, kernel, request.present)
    return call.recipe(call.numbers(request.present), config.get("work_group"))


def _build(current: Context, request: Request, kernel: Kernel, config: Config) -> list[Command]:
    return _check(current, request, kernel, config).build(current)


def _start_of_tuning(current: Context, request: Request, patient: bool) -> Found[Any]:
    """What a call would use, so that the others can be held to it. If nothing builds, the tuner is left to say so."""
    try:
        return _default_choices(current, request, functools.partial(_build, current, request), patient)
    except BuildError:
        return _default_choices(current, request, functools.partial(_check, current, request))


def tune(current: Context, request: Request, patient: bool = False, **options: Any) -> Report:
    """An author who tunes a kernel is told of a mistake in its default. For others, who are `patient`, it gives way."""
    from ckw.runtime.tuning import lab, search  # Most processes never tune, and need not import all that.

    checked, key = search.Options(**options), request.key(current)
    start = _start_of_tuning(current, request, patient or request.definition.mixes_choices)
    first = tuple((name, text(value)) for name, value in start.config.items() if name not in request.pinned)
    kernels = {first: start.kernel}

    def trace(wishes: Wishes, space: Space) -> Kernel:
        if wishes not in kernels:
            if len(kernels) >= lab.KEPT_KERNELS:
                del kernels[next(iter(kernels))]
            kernels[wishes] = request.trace(start.kernel.target, request.pinned, space, wishes)
        space.update(kernels[wishes].choices)
        return kernels[wishes]

    candidates = lab.Candidates(current, trace, request.present, request.pinned)
    default = Point(candidates.survey(first).choices)
    candidates.job(default)  # Raises whatever is wrong with the arguments themselves.
    return search.tune(current, key, candidates, default, request.values, checked)


def _whole(kernel: Kernel, config: Config) -> tuple[Kernel, Config]:
    return kernel, {name: values[0] for name, values in kernel.choices.items()} | dict(config)


def emit(target: Target, request: Request, device: Context | None, builds: bool = False) -> tuple[Kernel, Config]:
    """The kernel, and the keywords that would pin a call to it.

    With a `device`, it is the one that a call uses. Unless it `builds`, it knows only of the refusals met so far.
    """
    if device is not None:
        use = functools.partial(_build if builds else _check, device, request)
        # Source is of use even then.
        with contextlib.suppress(LimitError, RequirementError, ArgumentError, BuildError, DeviceError):
            found = _settle(device, request, stored(device, request).best, use)
            return _whole(found.kernel, found.config)
    return first_valid(
        lambda config, space: _whole(request.checked_trace(target, config, space), config), request.pinned
    )


def for_export(target: Target, request: Request, device: Context | None) -> tuple[Kernel, Config, Config]:
    """The kernel, its work-group sizes by stage, and its configuration."""
    kernel, config = emit(target, request, device, builds=True)
    if "wgmma" in kernel.features:  # Only ckw's runtime can load it.
        return for_export(replace(target, wgmma=False), request, None)
    sizes = pinned_groups(kernel, config.get("work_group"))
    if device is not None:
        commands = _build(device, request, kernel, config)
        sizes |= {each.step.stage: each.group for each in commands if each.step.stage in gridded_stages(kernel)}
    return kernel, sizes, _without_group(config)
