"""The Python state that loops and branches may change: variables, and what lists, dicts and objects hold."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from types import CellType
from typing import Any

from ckw.fusion.tracing.trace import current

UNBOUND: Any = type("Unbound", (), {"__repr__": lambda self: "nothing"})()


@dataclass(frozen=True, eq=False)
class Lost:
    """What a variable has where paths have met that gave it different forms. To the function it is unbound."""

    reason: str


@dataclass(frozen=True, eq=False)
class Maybe:
    """What a variable has where paths have met that gave it None and something else. `present` is a traced bool."""

    present: Any
    value: Any


@dataclass(frozen=True, eq=False)
class Cell:
    name: str
    cell: CellType

    @property
    def key(self) -> int:
        return id(self.cell)

    def get(self) -> Any:
        try:
            return self.cell.cell_contents
        except ValueError:
            return current().flow.lost.get(self.key, (self, UNBOUND))[1]

    def set(self, value: Any) -> None:
        if value is not UNBOUND and type(value) is not Lost:
            self.cell.cell_contents = value
        else:
            current().flow.lost[self.key] = self, value
            with contextlib.suppress(ValueError):
                del self.cell.cell_contents


@dataclass(frozen=True, eq=False)
class Contents:
    """A container's items, as a tuple or a new dict."""

    name: str
    container: Any

    @property
    def key(self) -> int:
        return id(self.container)

    def get(self) -> Any:
        items = self.container
        return dict(dict.items(items)) if isinstance(items, dict) else tuple(_base(items).__iter__(items))

    def set(self, value: Any) -> None:
        base = _base(self.container)
        base.clear(self.container)
        (base.extend if hasattr(base, "extend") else base.update)(self.container, value)


def _base(container: Any) -> Any:
    kinds = (collections.OrderedDict, dict, list, set, collections.deque)
    return next(each for each in kinds if isinstance(container, each))


Holder = Cell | Contents


def cells(names: tuple[str, ...] | None, *functions: Callable[..., Any] | None) -> list[Cell]:
    """Those of these functions' closures that have the names, or all."""
    found = {
        name: Cell(name, cell)
        for each in filter(None, functions)
        for name, cell in zip(each.__code__.co_freevars, each.__closure__ or (), strict=True)
    }
    return [each for name, each in found.items() if names is None or name in names]
