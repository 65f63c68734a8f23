"""Settles a definition's choices for one call: the stored ones, or the first that work, or by tuning."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ckw.cl.kernel import Kernel
from ckw.cl.target import Target
from ckw.errors import ArgumentError, Error, LimitError, RequirementError
from ckw.runtime.device.context import Context
from ckw.runtime.guards import Observer, observer
from ckw.runtime.jit.definition import Declaration, Definition
from ckw.runtime.launch.call import Call, gridded_stages, pinned_groups
from ckw.runtime.launch.executable import Executable, executable
from ckw.runtime.tuning.choices import Config, Space, Wishes, first_valid, granted
from ckw.runtime.tuning.identity import text
from ckw.runtime.tuning.key import tuning_key
from ckw.runtime.tuning.store import ResultStore
from ckw.runtime.tuning.trial import Point, fitted, work_group

if TYPE_CHECKING:
    from ckw.runtime.tuning.report import Report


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
        with contextlib.nullcontext() if observer() else Observer():
            return self.definition.trace(target, self.names, self.declarations, _without_group(config), space, wishes)


@dataclass(frozen=True)
class Stored:
    """`by_aliasing` says that which result applies depends on how the arguments overlap."""

    best: Point | None = None
    by_aliasing: bool = False


def _without_group(config: Config) -> Config:
    return {name: value for name, value in config.items() if name != "work_group"}


def _giving_way() -> contextlib.suppress:
    """A stored configuration that these scalars, or a new version of the kernel, do not allow yields to the default."""
    return contextlib.suppress(Error)


def stored(current: Context, request: Request, may_tune: bool = False) -> Stored:
    store, found = ResultStore(current.cache_dir), Stored()
    if store.knows(request.definition.name):
        key = request.key(current)
        found = Stored(store.best(key), store.has_aliased(key))
    if found.best is None and may_tune and current.tuning != "off":
        tune(current, request, mode=current.tuning)
        return stored(current, request)
    return found


def _tuned(current: Context, request: Request, best: Point | None) -> tuple[Kernel, Any] | None:
    """The kernel and its work-group sizes. None if it needs the whole stored configuration and no longer offers it."""
    space = Space()
    if best is not None:
        with _giving_way():
            kernel = request.trace(current.target, request.pinned, space, best.choices)
            if request.definition.mixes_choices:
                return kernel, work_group(kernel, request.pinned.get("work_group"), fitted(best, kernel))
            if all(wish in map(text, space.get(name, ())) for name, wish in best.choices):
                return kernel, work_group(kernel, request.pinned.get("work_group"), best)
    return None


def prepare(current: Context, request: Request, best: Point | None, new: Sequence[int] = ()) -> Executable:
    """Builds the kernel that serves the call, and writes nothing. The arrays at the `new` positions overlap nothing."""
    if (tuned := _tuned(current, request, best)) is not None:
        with _giving_way():
            return executable(current, tuned[0], request.present, tuned[1], new)

    def attempt(config: Config, space: Space) -> Executable:
        kernel = request.trace(current.target, config, space)
        request.definition.check_keywords(request.pinned, space)
        return executable(current, kernel, request.present, config.get("work_group"), new)

    return first_valid(attempt, request.pinned)


def _check(current: Context, request: Request, kernel: Kernel, config: Config) -> Any:
    """Raises whatever a call would before it builds. Returns the recipe."""
    call = Call(current, kernel, request.present)
    return call.recipe(call.numbers(request.present), config.get("work_group"))


def tune(current: Context, request: Request, **options: Any) -> Report:
    from ckw.runtime.tuning import lab, search  # Most processes never tune, and need not import all that.

    checked, key = search.Options(**options), request.key(current)
    kernels: dict[Wishes, Kernel] = {}

    def trace(wishes: Wishes, space: Space) -> Kernel:
        if wishes not in kernels:
            if len(kernels) >= lab.KEPT_KERNELS:
                del kernels[next(iter(kernels))]
            kernels[wishes] = request.trace(current.target, request.pinned, space, wishes)
        space.update(kernels[wishes].choices)
        return kernels[wishes]

    def attempt(config: Config, space: Space) -> Wishes:
        wishes = tuple((name, text(value)) for name, value in config.items() if name not in request.pinned)
        kernel = trace(wishes, space)
        request.definition.check_keywords(request.pinned, space)
        _check(current, request, kernel, config)
        return wishes

    candidates = lab.Candidates(current, trace, request.present, request.pinned)
    default = Point(candidates.survey(first_valid(attempt, request.pinned)).choices)
    candidates.job(default)  # Raises whatever is wrong with the arguments themselves.
    return search.tune(current, key, candidates, default, request.values, checked)


def emit(target: Target, request: Request, device: Context | None) -> tuple[Kernel, Config]:
    """The kernel, and the keywords that would pin a call to it. With a `device`, it is the one that a call uses."""

    def attempt(config: Config, space: Space, checked: Context | None = None) -> tuple[Kernel, Config]:
        kernel = request.trace(target, config, space)
        request.definition.check_keywords(request.pinned, space)
        if checked is not None:
            _check(checked, request, kernel, config)
        return kernel, {name: values[0] for name, values in space.items()} | dict(config)

    if device is not None:
        best = stored(device, request).best
        if best is not None and (tuned := _tuned(device, request, best)) is not None:
            chosen = {name: granted(values, dict(best.choices).get(name)) for name, values in tuned[0].choices.items()}
            return tuned[0], {**chosen, **request.pinned, "work_group": tuned[1]}
        with contextlib.suppress(LimitError, RequirementError, ArgumentError):  # Source is of use even then.
            return first_valid(functools.partial(attempt, checked=device), request.pinned)
    return first_valid(attempt, request.pinned)


def for_export(target: Target, request: Request, device: Context | None) -> tuple[Kernel, Config, Config]:
    """The kernel, its work-group sizes by stage, and its configuration."""
    kernel, config = emit(target, request, device)
    sizes = pinned_groups(kernel, config.get("work_group"))
    if device is not None:
        commands = _check(device, request, kernel, config).build(device)
        sizes |= {each.step.stage: each.group for each in commands if each.step.stage in gridded_stages(kernel)}
    return kernel, sizes, _without_group(config)
