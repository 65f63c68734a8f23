"""Choices, and the order in which their combinations are tried when the defaults do not work."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from ckw.errors import LimitError, RequirementError
from ckw.runtime.tuning.identity import text

T = TypeVar("T")
Config = Mapping[str, Any]
Space = dict[str, tuple[Any, ...]]
# Choices' names, each with the `text` of a value. Unlike values, texts can be stored.
Wishes = tuple[tuple[str, str], ...]

_MAX_ATTEMPTS = 512


@dataclass(frozen=True)
class Choice:
    values: tuple[Any, ...]


def choice(default: T, *others: T) -> T:
    """As the default of a kernel's keyword-only argument, makes it tunable. The first value is used until tuned."""
    return Choice((default, *others))  # type: ignore[return-value]


def granted(values: tuple[T, ...], wish: str | None) -> T:
    """The value that is wished for, or the default if it is not among them."""
    return values[0] if wish is None else next((value for value in values if text(value) == wish), values[0])


def first_valid(attempt: Callable[[Config, Space], T], pinned: Config) -> T:
    """Tries the defaults, then combinations ever further from them. `attempt` fills in the choices that it meets."""
    waiting: deque[dict[str, Any]] = deque([{}])
    seen: list[dict[str, Any]] = []
    failures: list[Exception] = []
    while waiting and len(failures) < _MAX_ATTEMPTS:
        changes, space = waiting.popleft(), Space()
        try:
            return attempt({**pinned, **changes}, space)
        except (RequirementError, LimitError) as error:
            failures.append(error)
        for name, values in space.items():
            current = changes.get(name, values[0])
            later = values[values.index(current) + 1 :] if current in values else values
            if later and name not in pinned and (step := {**changes, name: later[0]}) not in seen:
                seen.append(step)
                waiting.append(step)
    raise failures[0]
