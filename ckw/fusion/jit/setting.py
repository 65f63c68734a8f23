"""What a fused function's trace is made in: NumPy's functions, the operators, and which sizes are dynamic."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from ckw.errors import ArgumentError
from ckw.fusion.graph import GraphNode, shapes
from ckw.fusion.graph.steps import FailedError, targets, walk
from ckw.fusion.jit.crowding import compiled
from ckw.fusion.jit.registry import REGISTRY
from ckw.fusion.mistakes import unsupported
from ckw.fusion.numpy import HANDLERS, MAKERS
from ckw.fusion.numpy.callbacks import DEFINITIONS
from ckw.fusion.tracing.outcome import work
from ckw.fusion.tracing.trace import Trace
from ckw.ir.sizes import Assumptions
from ckw.runtime.api import Constant, Context
from ckw.runtime.guards import unobserved
from ckw.runtime.launch.entry import duplicate, to_host
from ckw.runtime.values.forms import Form, History, Symbols, folded
from ckw.writer.api import TensorInfo

# What heuristics take a described size to be, as there is no telling. Each gets another, so that none look equal.
_EXAMPLE, _EXAMPLE_STEP = 256, 16


class Folding:
    """For a kernel of just these arguments. Only the axes that are described as dynamic are so."""

    handlers, makers, definitions, operators = HANDLERS, MAKERS, DEFINITIONS, REGISTRY
    keeps_loops = True

    def __init__(self, current: Context | None, described: bool = False) -> None:
        self.context, self._described = current, described
        self.start_again()

    def keeping(self, keeps_loops: bool) -> Self:
        self.keeps_loops = keeps_loops
        return self

    def start_again(self) -> None:
        self.assumptions = Assumptions(described=self._described)
        self._symbols = Symbols(self.assumptions, 0 if self._described else 1)

    def form(self, name: str, array: Any) -> Form:
        if type(array) is not TensorInfo:
            return folded(array, name, self.context is None or self.context.shares_host_memory)
        if None in (array.strides or ()):
            raise ArgumentError(f"'{name}' has a dynamic stride, and a fused function is written for static ones")
        shape = tuple(self._size(size, f"{name}_dim{axis}") for axis, size in enumerate(array.shape))
        strides: Any = array.strides or shapes.c_strides(shape)
        return Form(np.ndarray, array.dtype, shape, strides, dynamic_offset=array.dynamic_offset)

    def _size(self, described: int | str | None, name: str) -> Any:
        example = _EXAMPLE + _EXAMPLE_STEP * len(self.assumptions.examples)
        return described if isinstance(described, int) else self._symbols.new(described or name, example, described)

    def has_varied(self, name: object, number: Any) -> bool:
        return False

    def run(self, trace: Trace, nodes: Sequence[GraphNode], in_full: bool = False) -> list[Any]:
        part = work("part", trace, nodes, () if in_full else None)
        if self.context is None or any(type(each.value) is TensorInfo for each in part.sources):
            unsupported("giving a described array's values to code that cannot be followed", "pass real arrays")
        values, written = part.values(trace), {x for step in walk(part.computation.steps) for x in targets(step)}
        for at, source in enumerate(part.sources):
            values[at] = duplicate(self.context, source.value) if source.node in written else source.value
        try:
            with unobserved():
                results = [*map(to_host, compiled(part.computation, {}).run(self.context, values))]
            if len(results) > len(nodes) and (failed := int(results.pop())):
                raise FailedError(failed)
        except FailedError as failure:
            raise part.errors[failure.number - 1]() from None
        return results


class Pinned(Folding):
    """For a call that is to have a kernel of its own."""

    def form(self, name: str, array: Any) -> Form:
        if type(array) is TensorInfo:
            raise ArgumentError(f"'{name}' is a TensorInfo, which is only for .source() and the like; pass an array")
        return super().form(name, array)


class Loosening(Pinned):
    """For a call as it would be traced once the arrays' sizes had all differed. Equal ones are one symbol."""

    def form(self, name: str, array: Any) -> Form:
        form = super().form(name, array)
        if 0 in form.shape or form.kind is Constant:
            return form
        axes: dict[int, object] = {at: size for at, size in enumerate(form.shape) if size != 1}
        return self._symbols.loosen(form, name, axes, {*axes})


class Learning(Pinned):
    """For a call. An axis turns dynamic once it has differed, unless the array's shape `folds`."""

    def __init__(self, current: Context, history: History, family: object, folds: Callable[[Any], bool]) -> None:
        super().__init__(current)
        self._history, self._family, self._folds = history, family, folds

    def start_again(self) -> None:
        super().start_again()
        self._names: collections.Counter[str] = collections.Counter()

    def form(self, name: str, array: Any) -> Form:
        form = super().form(name, array)
        self._names[name] += 1
        past = self._history.of_array(self._family, (name, self._names[name]), form)
        if not (past.varied_axes or past.varied_strides) or 0 in form.shape or self._folds(form.shape):
            return form
        # An axis of 1 may be there to broadcast. Those that have always been equal are one symbol.
        axes = {at: (past.lineages[at], form.shape[at]) for at in past.varied_axes if form.shape[at] != 1}
        return self._symbols.loosen(form, name, dict(axes), past.varied_strides)

    def has_varied(self, name: object, number: Any) -> bool:
        return self._history.has_varied(self._family, name, number)


class Declared(Pinned):
    """For a call whose dynamic `axes` are known beforehand, for each array by name. Those with one key are equal."""

    def __init__(
        self, current: Context, axes: Mapping[str, Mapping[int, object]], folds: Callable[[Any], bool]
    ) -> None:
        super().__init__(current)
        self._axes, self._folds = axes, folds

    def form(self, name: str, array: Any) -> Form:
        form = super().form(name, array)
        axes = {at: (key, form.shape[at]) for at, key in self._axes.get(name, {}).items() if form.shape[at] != 1}
        if not axes or 0 in form.shape or form.kind is Constant or self._folds(form.shape):
            return form
        return self._symbols.loosen(form, name, dict(axes), {*range(len(form.shape))})

    def has_varied(self, name: object, number: Any) -> bool:
        return True
