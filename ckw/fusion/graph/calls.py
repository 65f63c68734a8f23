"""What tracing records of an operator's call."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ckw.fusion.graph.nodes import DType, GraphNode, MicroOp
from ckw.ir.sizes import Symbolic

DEFINITION = "definition"


@dataclass(frozen=True, eq=False)
class Implementation:
    name: str
    write: Callable[..., Any]
    paths: Collection[str] | None = None
    dtypes: Collection[DType] | None = None
    serves: Callable[..., bool] | None = None
    workspace: Callable[..., int] | None = None
    priority: float | Callable[..., float] = 0
    takes_empty: bool = False


@dataclass(frozen=True)
class OperatorCall:
    """The `arg` of a CALL. `kinds` says of each input whether it is an "array", a "number" or "none"."""

    name: str
    implementations: tuple[Implementation, ...]
    kinds: tuple[str, ...]
    key: object  # Equal for equal options of one operator.
    options: Mapping[str, Any] = field(compare=False)
    forced: str | None = None
    normalise: Callable[..., Mapping[str, Any]] | None = None
    gradient: Callable[..., Any] | None = None
    required: frozenset[Symbolic] = frozenset()  # The guards on described sizes that hold once it has been defined.
    # The operator on NumPy's arrays, if its definition is too slow for anything but a last resort.
    meaning: Callable[..., Any] | None = None
    # Whether it treats each line along its option `axis` on its own, in arrays that all have the same other axes.
    by_lines: bool = False

    def __repr__(self) -> str:
        return f"{self.name}{self.kinds}{self.forced}"

    def stacked(self) -> OperatorCall:
        """One that works `by_lines`, for arrays with a further axis in front."""
        options = {**self.options, "axis": self.options["axis"] + 1}
        return replace(self, key=tuple(options.items()), options=options)

    def spread(self, values: Sequence[Any]) -> list[Any]:
        """One for each input, given one for each that is not None."""
        remaining = iter(values)
        return [None if kind == "none" else next(remaining) for kind in self.kinds]


def worked_from(node: GraphNode) -> tuple[GraphNode, ...]:
    """The operands that show what a node takes to compute. For a CALL that is its definition, unless it is slow."""
    if node.op is not MicroOp.CALL:
        return node.args
    return node.args[1:] if node.arg.meaning else node.args[:1]
