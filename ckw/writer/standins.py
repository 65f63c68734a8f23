"""Dimensions and strides that the runtime leaves dynamic, though the author is promised Python ints.

In a trial, each is a `StandIn`, which does only what it can do as the int would. Any other use of one ends the trial,
and the runtime folds that axis. Its arithmetic is recorded, so that each new shape can be checked against Python's.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckw.ir.evaluate import evaluate
from ckw.ir.node import Node, postorder
from ckw.ir.ops import Op
from ckw.ir.types import BOOL, INDEX
from ckw.writer.operands import as_tile
from ckw.writer.tile import NotStaticError, Tile, refusals


@dataclass(frozen=True)
class Scalar:
    """A Python number if it is weak, and otherwise one of NumPy's."""

    node: Node
    weak: bool

    def holding(self, value: Any) -> Any:
        if not self.weak:
            return self.node.type.dtype.type(value)
        return bool(value) if self.node.type is BOOL else value


@dataclass(frozen=True)
class SizeStep:
    """The trace took `function(*operands)` to be `results`."""

    function: Callable[..., Any]
    operands: tuple[Scalar, ...]
    results: tuple[Scalar, ...]

    @property
    def nodes(self) -> list[Node]:
        return [each.node for each in (*self.operands, *self.results)]


_steps: ContextVar[list[SizeStep] | None] = ContextVar("steps", default=None)


@contextmanager
def trial(active: bool) -> Iterator[list[SizeStep]]:
    """Gives the arithmetic that was done. It fails if Python wanted a value, even if the kernel caught that error."""
    steps: list[SizeStep] = []
    refused: list[NotStaticError] = []
    tokens = _steps.set(steps if active else None), refusals.set(refused if active else None)
    try:
        yield steps
    finally:
        _steps.reset(tokens[0])
        refusals.reset(tokens[1])
    for error in refused:
        if error.components and all(each.kind in ("dim", "stride") for each in error.components):
            raise error


def agrees_with_python(steps: Sequence[SizeStep], arguments: Sequence[Any]) -> bool:
    """Whether a trial's steps hold for arguments with these descriptions, with no integer beyond 64 bits."""
    nodes = [node for step in steps for node in step.nodes]
    known: dict[Node, Any] = {}
    for leaf in (node for node in postorder(nodes) if node.op is Op.PARAM):
        info = arguments[leaf.arg.argument]
        known[leaf] = (info.shape if leaf.arg.kind == "dim" else info.strides)[leaf.arg.axis]
        if not isinstance(known[leaf], int):  # The author asked for this one to be dynamic.
            return True
    try:
        with np.errstate(all="raise"):
            return all(_holds(step, known) for step in steps)
    except (ArithmeticError, ValueError, TypeError):  # The folded kernel raises it for the author.
        return False


def _holds(step: SizeStep, known: dict[Node, Any]) -> bool:
    evaluate(step.nodes, known)
    wanted = _as_tuple(step.function(*(each.holding(known[each.node]) for each in step.operands)))
    got = [each.holding(known[each.node]) for each in step.results]
    fit = all(INDEX.lo <= known[node] <= INDEX.hi for node in step.nodes if node.type is INDEX)
    return fit and all(type(a) is type(b) and a == b for a, b in zip(got, wanted, strict=True))


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def number(node: Node, weak: bool = True) -> Any:
    """A dimension or stride, or what Python makes of those, as the author sees it: Python's own if it is static."""
    if node.op is Op.CONST:
        return Scalar(node, weak).holding(node.arg)
    return (Tile if _steps.get() is None else StandIn)([node], (), weak)


def need_static(*values: Any) -> None:
    """Ends the trial, if there is one and any of these is a stand-in."""
    for value in values:
        if isinstance(value, StandIn) and _steps.get() is not None:
            raise value.not_static("Python needs the value of this dimension")


def as_python_would(in_python: Callable[..., Any], on_tiles: Callable[..., Any], *values: Any) -> Any:
    """One function in two forms: for Python's numbers, and for when any of the values is a tile."""
    if not any(isinstance(each, Tile) for each in values):
        return in_python(*values)
    steps = _steps.get()
    if steps is None or _has_true_tile(values):
        return on_tiles(*values)
    if not all(type(each) in (StandIn, bool, int, float) or isinstance(each, np.generic) for each in values):
        need_static(*values)
    tiles = [as_tile(each) for each in values]
    result = on_tiles(*tiles)
    operands, results = (tuple(Scalar(x.row(0), x.weak) for x in each) for each in (tiles, _as_tuple(result)))
    steps.append(SizeStep(in_python, operands, results))
    numbers = tuple(number(each.node, each.weak) for each in results)
    return numbers if isinstance(result, tuple) else numbers[0]


def _has_true_tile(values: Sequence[Any]) -> bool:
    return any(isinstance(each, Tile) and not isinstance(each, StandIn) for each in values)


class StandIn(Tile):
    """A number that depends on dimensions and strides alone. Its operators are added below."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # So that isinstance(n, int) says what it does when the axis is folded.
        return type(Scalar(self.row(0), self.weak).holding(self.dtype.type(0).item()))

    def __getattr__(self, name: str) -> Any:
        if hasattr(int, name) or hasattr(float, name):
            need_static(self)
        return super().__getattr__(name)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return as_python_would(ufunc, functools.partial(super().__array_ufunc__, ufunc, method, **options), *inputs)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, options: Any) -> Any:
        if all(each is StandIn or not issubclass(each, Tile) for each in types):
            need_static(self)
        return super().__array_function__(function, types, args, options)


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    in_python, on_tiles = divmod if name == "divmod" else getattr(operator, f"__{name}__"), getattr(Tile, f"__{name}__")

    def method(self: StandIn, *others: Any) -> Any:
        if len(others) > 1:  # A power with a modulus.
            need_static(self)
        return as_python_would(in_python, on_tiles, *((*others, self) if reflected else (self, *others)))

    return method


def _static_use(name: str) -> Callable[..., Any]:
    def method(self: StandIn, *args: Any) -> Any:
        need_static(self)
        return getattr(super(StandIn, self), name)(*args)

    return method


_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "divmod", "pow", "and", "or", "xor", "lshift", "rshift")
for _name in _BINARY:
    setattr(StandIn, f"__{_name}__", _operator(_name))
    setattr(StandIn, f"__i{_name}__", _operator(_name))
    setattr(StandIn, f"__r{_name}__", _operator(_name, reflected=True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert"):
    setattr(StandIn, f"__{_name}__", _operator(_name))
for _name in ("repr", "format", "hash", "round", "trunc", "len", "iter", "getitem"):
    setattr(StandIn, f"__{_name}__", _static_use(f"__{_name}__"))
