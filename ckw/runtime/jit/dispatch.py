"""The one way from a call to the code that serves it, for kernels and fused functions alike."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from ckw.errors import RequirementError
from ckw.runtime import caches
from ckw.runtime.caches import Cache
from ckw.runtime.device.context import Context, context
from ckw.runtime.guards import Observer, observer, unobserved
from ckw.runtime.jit.ledger import Ledger
from ckw.runtime.launch import advisories
from ckw.runtime.script import Script, listed
from ckw.runtime.values.arguments import is_array_type
from ckw.runtime.values.forms import History

Keywords = Mapping[str, Any]
# From a call's context, arguments and keywords to the values that its code takes, or to None if it needs other code.
Match = Callable[[Context, Sequence[Any], Keywords], Sequence[Any] | None]

_MAX_RIVALS = 64
# An entry that keeps this much for comparing with takes the room of many.
_HEAVY_BYTES, _HEAVY = 2**16, 16


@dataclass(frozen=True, slots=True)
class KeptTrace:
    """One trace that may be used again. `dynamic` has the positions of the values whose sizes it leaves open."""

    match: Match
    run: Callable[[Sequence[Any]], Any]
    dynamic: Sequence[int] = ()
    any_shapes: bool = False
    weight: int = 1


@dataclass(frozen=True)
class NewTrace:
    """What a trace leaves: how to run this call's `values`, and either an entry for later calls or a `doubt`."""

    run: Callable[[Sequence[Any]], Any]
    values: Sequence[Any]
    dynamic: Sequence[int]
    entry: KeptTrace | None
    doubt: str | None


_NOTHING = KeptTrace(lambda current, args, keywords: None, lambda values: None)


def open_call(
    script: Script, current: Context | None, args: Sequence[Any], keywords: Keywords
) -> tuple[list[str], dict[str, str]]:
    """Starts a match, for calls with this many arguments and these keywords. Returns the variables that hold them."""
    named = f"tuple(keywords) != {script.name(tuple(keywords))}" if keywords else "keywords"
    script.give_up(f"len(args) != {len(args)}", named, f"context is not {script.name(current)}")
    variables = [f"a{at}" for at in range(len(args))]
    script.lines.append(f"[{', '.join(variables)}] = args")
    return variables, {name: script.let(f"keywords[{script.name(name)}]") for name in keywords}


def close_call(
    seen: Observer, values: Sequence[str], run: Callable[..., Any], dynamic: Sequence[int], any_shapes: bool
) -> KeptTrace:
    """Ends a match, with expressions for the values."""
    seen.script.lines.append(f"return {listed(values)}")
    seen.script.attempt()
    match = seen.script.function("context", "args", "keywords")
    return KeptTrace(match, run, dynamic, any_shapes, _HEAVY if seen.kept_bytes > _HEAVY_BYTES else 1)


class _KeptTraces:
    """Those for exact shapes are found by the arguments' shapes, and come before those for any."""

    def __init__(self, follows_tuning: bool) -> None:
        self.latest = _NOTHING
        self._by_shapes: Cache[object, list[KeptTrace]] = Cache(2048, clearable=False)
        self._for_any: list[KeptTrace] = []
        caches.register(self, holds_plans=follows_tuning)

    def clear(self) -> None:
        self.latest, self._for_any = _NOTHING, []
        self._by_shapes.clear()

    def __len__(self) -> int:
        return len(self._for_any) + sum(map(len, self._by_shapes.values()))

    def candidates(self, args: Sequence[Any]) -> Iterator[KeptTrace]:
        yield from self._by_shapes.get(_shapes(args), ())
        yield from self._for_any

    def add(self, args: Sequence[Any], entry: KeptTrace) -> None:
        rivals = [entry, *(self._for_any if entry.any_shapes else self._by_shapes.get(_shapes(args), ()))]
        while sum(each.weight for each in rivals) > _MAX_RIVALS:
            rivals.pop()
        if entry.any_shapes:
            self._for_any = rivals
        else:
            self._by_shapes.put(_shapes(args), rivals)


def _shapes(args: Sequence[Any]) -> object:
    return tuple([each.shape for each in args if is_array_type(type(each))])


class Jit:
    """A function that is traced, with the traces that it keeps. Copying or pickling it leaves those behind."""

    __name__: str
    # Whether a new tuning result makes its traces out of date.
    _follows_tuning = True

    def _start(self) -> None:
        self._entries, self._lock = _KeptTraces(self._follows_tuning), threading.RLock()
        self._history, self._ledger = History(), Ledger(self.__name__)

    def _trace(self, current: Context, args: Sequence[Any], keywords: Keywords) -> NewTrace:
        raise NotImplementedError

    def _converted(self, args: Sequence[Any], keywords: Keywords) -> tuple[Sequence[Any], Keywords] | None:
        """The arguments in the form in which they are traced, if that is another."""
        return None

    def _call(self, args: Sequence[Any], keywords: Keywords) -> Any:
        current, entry = context(), self._entries.latest
        if (values := entry.match(current, args, keywords)) is not None:
            try:
                return entry.run(values)
            except RequirementError as error:  # Other choices may suit these numbers.
                if error.is_final:
                    raise
        return self._search(current, args, keywords)

    def _search(self, current: Context, args: Sequence[Any], keywords: Keywords) -> Any:
        for entry in self._entries.candidates(args):
            if (values := entry.match(current, args, keywords)) is None:
                continue
            if entry.dynamic and all(self._ledger.folds(current, values[at].shape) for at in entry.dynamic):
                break
            self._entries.latest = _NOTHING if entry.dynamic else entry
            try:
                return self._run(current, entry, values)
            except RequirementError as error:
                if error.is_final:
                    raise
        if (converted := self._converted(args, keywords)) is not None:
            return self._search(current, *converted)
        return self._first_call(current, args, keywords)

    def _run(self, current: Context, code: KeptTrace | NewTrace, values: Sequence[Any]) -> Any:
        builds, start = current.stats.builds, time.perf_counter()
        result = code.run(values)
        if current.stats.builds != builds:
            advisories.note_builds(current, builds, self.__name__)
        elif code.dynamic:
            self._ledger.charge([values[at] for at in code.dynamic], time.perf_counter() - start)
        return result

    def _first_call(self, current: Context, args: Sequence[Any], keywords: Keywords) -> Any:
        if observer() is not None:  # Another trace is running this for its values, and has no proof already.
            with unobserved():
                return self._first_call(current, args, keywords)
        builds = current.stats.builds
        with self._lock:
            traced = self._trace(current, args, keywords)
            doubt = traced.doubt
            if traced.entry is not None and traced.entry.match(current, args, keywords) is None:
                doubt = "reads something that is new each time"
            elif traced.entry is not None:
                self._entries.add(args, traced.entry)
        built = current.stats.builds
        result = self._run(current, traced, traced.values)
        if current.stats.builds == built:
            advisories.note_builds(current, builds, self.__name__)
        if doubt is not None:
            current.advisories = (*current.advisories, advisories.about_tracing(self.__name__, doubt))
        return result

    def __copy__(self) -> Self:
        made = object.__new__(type(self))
        vars(made).update(vars(self))
        made._start()
        return made

    def __reduce__(self) -> Any:
        if _found_by_name(self) is self:
            return self.__qualname__
        return object.__new__, (type(self),), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        own = ("_entries", "_lock", "_history", "_ledger")
        return {name: portable(value) for name, value in vars(self).items() if name not in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()


def _found_by_name(value: Any) -> Any:
    found: Any = sys.modules.get(getattr(value, "__module__", ""))
    for part in getattr(value, "__qualname__", "?").split("."):
        found = getattr(found, part, None)
    return found


@dataclass(frozen=True)
class _Decorated:
    decorated: Jit

    def __reduce__(self) -> Any:
        return getattr, (self.decorated, "__wrapped__")


def portable(value: Any) -> Any:
    """For pickling. A function that was decorated has lost its name to the result, and is found through that."""
    found = _found_by_name(value) if callable(value) else None
    return _Decorated(found) if isinstance(found, Jit) and getattr(found, "__wrapped__", None) is value else value
