"""A segment: part of a graph of PyTorch's operators, traced through the table as one fused function."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from ckw.fusion import graph
from ckw.fusion.graph import layouts, shapes
from ckw.fusion.jit.fused import Fused
from ckw.fusion.jit.setting import Declared, Folding
from ckw.fusion.tracing.array import array
from ckw.fusion.tracing.trace import current
from ckw.runtime.api import Context
from ckw.runtime.values.foreign import tensor_of
from ckw.torch import table
from ckw.torch.splitting import Part
from ckw.torch.tensors import array_of, inverse

Reader = Callable[[Any], Any]


def _symbolic_axes(node: Node) -> dict[int, object]:
    """With the expression that PyTorch has for the size of each."""
    sizes = enumerate(getattr(node.meta.get("val"), "shape", ()))
    return {
        axis: size.node.expr for axis, size in sizes if isinstance(size, torch.SymInt) and size.node.expr.free_symbols
    }


def _laid_out(value: Any, order: tuple[int, ...] | None) -> Any:
    """A new array. Given an order, its axes are turned to that, and it is in C order."""
    if order is None:
        return array(value.node)
    node = value.transpose(order).node
    is_right = layouts.dense(node.shape, current().strides(node)) == shapes.c_strides(node.shape)
    return array(node if is_right else graph.copy(node))


def _blamed(make: Callable[[], Any], node: Node) -> Any:
    """A failed check's error, with the operator and the model's line in place of our own."""
    error = make()
    error.args = (f"{node.target}: {error.reason}\n{node.meta.get('stack_trace') or ''}".rstrip(),)
    return error


class _Function(Fused[..., Any]):
    """Takes an array or a number for each of the part's inputs, and then the seeds, if it needs any."""

    def __init__(self, name: str, part: Part) -> None:
        super().__init__(self._body, name)
        self._part = part
        self._parameters = [*(each.name for each in part.inputs), "seeds"]
        self._axes = {each.name: _symbolic_axes(each) for each in part.inputs}
        self.random = [each for each in part.nodes if table.is_random(each)]

    def _setting(self, current: Context, family: object, folds: Callable[[Any], bool]) -> Folding:
        return Declared(current, self._axes, folds)

    def _body(self, *args: Any, **_: Any) -> Any:
        given = [current().seen.use(each) for each in args]
        values = dict(zip(self._part.inputs, given, strict=False))
        # A size that is an array's own needs no test that the two are equal.
        sizes = {size: x.shape[axis] for node, x in values.items() for axis, size in self._axes[node.name].items()}
        seeds = {node: given[-1][at] for at, node in enumerate(self.random)}
        errors = current().flow.errors
        for node in (*self._part.inputs, *self._part.nodes):
            if isinstance(size := node.meta.get("val"), torch.SymInt) and size.node.expr in sizes:
                values[node] = sizes[size.node.expr]
            elif node not in values:
                checked = len(errors)
                values[node] = table.compute(node, values.__getitem__, seeds.get(node))
                errors[checked:] = [functools.partial(_blamed, each, node) for each in errors[checked:]]
        return [_laid_out(values[node], order) for node, order in self._part.outputs.items()]


class Segment:
    """Takes and returns tensors. `readers` has another way to read some of the inputs, which are weights."""

    def __init__(self, name: str, part: Part, readers: Mapping[Node, Reader]) -> None:
        self.__name__, self._function = name, _Function(name, part)
        self._readers = [readers.get(each, _read) for each in part.inputs]
        self._turns = [None if order is None else inverse(order) for order in part.outputs.values()]

    def __call__(self, *values: Any) -> Sequence[Any]:
        arguments = [*map(operator.call, self._readers, values)]
        if count := len(self._function.random):
            arguments.append(array_of(torch.randint(np.iinfo(np.int64).max, (count,), device="cpu")))
        results = zip(self._function(*arguments), self._turns, strict=True)
        return [
            tensor_of(each if turn is None else np.asarray(each, order="C").transpose(turn)) for each, turn in results
        ]


def _read(value: Any) -> Any:
    return array_of(value) if isinstance(value, torch.Tensor) else value
