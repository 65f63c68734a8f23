"""The proof that a trace may be used again: a path to each object that it read, and a check of what it found there.

A path starts at an argument or at something that lasts, such as a module. So the checks keep no user's object alive,
and hold for any object that reads the same. An object with no path was made during the trace.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from types import BuiltinFunctionType
from typing import Any, TypeVar

from ckw.runtime.guards import purity
from ckw.runtime.script import Script, listed
from ckw.runtime.values.keys import value_key

T = TypeVar("T")

# Beyond this, checking takes about as long as tracing again.
_MAX_LINES = 40_000


@dataclass(slots=True)
class Path:
    """`variable` holds the object in the script, and `label` names it to people."""

    value: Any
    variable: str
    label: str


def same_values(these: Iterable[Any], those: tuple[Any, ...]) -> bool:
    these = tuple(these)
    return len(these) == len(those) and (all(map(operator.is_, these, those)) or value_key(these) == value_key(those))


class Reads:
    def __init__(self) -> None:
        self.script = Script()
        self.doubt: str | None = None  # Why there is no proof, if there is none.
        self.proving = True  # Once there can be no proof, writing its checks would only take time.
        self.effect: str | None = None  # The first change that was made to an object with a path.
        self.kept_bytes = 0  # In copies of arrays that the checks compare with.
        self._paths: dict[int, Path] = {}
        self._found: dict[str, tuple[Any, Any]] = {}  # By expression: what was there, and what the function got.
        self._checked: set[str] = set()
        self._written: set[int] = set()

    def close(self) -> None:
        """Lets go of the user's objects."""
        self._paths, self._found = {}, {}

    def cannot_prove(self, reason: str) -> None:
        self.doubt, self.proving = self.doubt or reason, False

    def check(self, failure: str) -> None:
        if failure not in self._checked:
            self._checked.add(failure)
            self.script.give_up(failure)

    def path(self, value: Any) -> Path | None:
        return self._paths.get(id(value))

    def place_of(self, value: Any) -> str | None:
        """The variable that holds it in later calls, if they bring their own."""
        return path.variable if (path := self._paths.get(id(value))) is not None else None

    def same_object(self, value: Any) -> None:
        """Checks that later calls find this very object, which is kept alive for that."""
        if (path := self._paths.get(id(value))) is not None and path.variable != (name := self.script.name(value)):
            self.check(f"{path.variable} is not {name}")

    def lasting(self, value: Any, label: str = "") -> Path:
        """A path for an object that may be kept alive, and that needs none from the arguments."""
        if id(value) not in self._paths:
            self._paths[id(value)] = Path(value, self.script.name(value), label)
        return self._paths[id(value)]

    def read(self, expression: str, value: Any, label: str, replace: bool = True, owner: Any = None) -> Any:
        """Notes what an expression gave. Returns what the function should see, which may be a stand-in."""
        known = self._found.get(expression)
        if known is None or not (known[0] is value or (type(value) in _REMADE and known[0] == value)):
            if self.proving and len(self.script.lines) > _MAX_LINES:
                self.cannot_prove(f"reads more than {_MAX_LINES // 2} values")
            given = self._replaced(expression, value, label, owner) if replace else None
            if given is None:
                self._admit(expression, value, label)
            known = self._found[expression] = value, value if given is None else given
        return known[1] if replace else known[0]

    def _replaced(self, expression: str, value: Any, label: str, owner: Any) -> Any:
        """A stand-in that is handed out in place of a value, with checks of its own. None for most values."""
        return None

    def follow(self, owner: Any, form: str, value: Any, name: object = "", replace: bool = True) -> Any:
        """Notes that `form`, with the owner in place of `{}`, gave this value."""
        if (path := self._paths.get(id(owner))) is None:
            return value
        self.reading(path)
        label = f"{path.label}_{name}" if path.label and name != "" else path.label or str(name)
        return self.read(form.format(path.variable), value, label, replace, owner)

    def reading(self, path: Path) -> None:
        if id(path.value) in self._written:
            self.cannot_prove(f"changes '{path.label}'")

    def writing(self, owner: Any, name: str = "") -> None:
        if (path := self._paths.get(id(owner))) is not None:
            self._written.add(id(owner))
            self.effect = self.effect or f"changes '{'.'.join(filter(None, (path.label, name)))}'"

    def _admit(self, expression: str, value: Any, label: str) -> None:
        script, kind = self.script, type(value)
        if not self.proving:
            if not purity.is_plain(kind) and id(value) not in self._paths:
                self._paths[id(value)] = Path(value, f"o{len(self._paths)}", label)
        elif purity.is_plain(kind):
            script.give_up(self.differs(expression, value))
        elif (known := self._paths.get(id(value))) is not None:
            script.give_up(f"{expression} is not {known.variable}")
        elif purity.is_constant(value):
            differs = "!=" if kind is BuiltinFunctionType else "is not"
            script.give_up(f"{expression} {differs} {self.lasting(value, label).variable}")
        else:
            variable = script.let(expression)
            script.give_up(f"type({variable}) is not {self.lasting(kind, kind.__name__).variable}")
            if kind is BuiltinFunctionType:
                script.give_up(f"{variable}.__name__ != {script.name(value.__name__)}")
            self._paths[id(value)] = Path(value, variable, label)

    def differs(self, expression: str, value: Any) -> str:
        """The condition that an expression's value can be told from this plain one."""
        script, kind = self.script, type(value)
        if value is None or kind is bool:
            return f"{expression} is not {value}"
        name = script.name(value)
        if kind is int or kind is str:
            return f"(type(x := {expression}) is not {script.name(kind)} or x != {name})"
        return (
            f"((x := {expression}) is not {name} and {script.call(value_key, 'x')} != {script.name(value_key(value))})"
        )

    def all_plain(self, owner: Any, form: str, values: Iterable[Any]) -> bool:
        """Whether these values, which `form` gives of the owner, are all plain. One check then covers them."""
        values = tuple(values)
        if not all(map(purity.is_plain, {*map(type, values)})):
            return False
        if (path := self.path(owner)) is not None and (expression := form.format(path.variable)) not in self._checked:
            self.reading(path)
            self._checked.add(expression)
            self.script.give_up(f"not {self.script.call(same_values, expression, self.script.name(values))}")
        return True

    def spell(self, value: Any) -> str:
        """An expression for a key or an argument, in later calls."""
        if (path := self.path(value)) is not None:
            return path.variable
        if type(value) is tuple:
            return listed(map(self.spell, value))
        if not purity.is_plain(type(value)) and not purity.is_constant(value):
            self.cannot_prove(f"looks something up by a new {type(value).__name__}")
        return self.script.name(value)

    def adopt(self, value: T, label: str) -> T:
        """Notes that a value belongs to the user, if the trace could take it for one of its own."""
        if not purity.is_plain(type(value)):
            self.lasting(value, label)
        return value


# Each look at a method makes a new object.
_REMADE = (type(Reads().close), BuiltinFunctionType)
