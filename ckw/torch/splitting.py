"""Divides a graph of PyTorch's operators into segments that ckw runs, and operators that PyTorch runs between them.

Each node has a *level*, which is even for PyTorch's and odd for ours, and is as low as its operands allow. A level of
ours is one segment. Views and arithmetic on sizes are *free*: each side that needs one works it out for itself.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ckw.torch import table
from ckw.torch.tensors import in_order, is_dense, memory_order


@dataclass(frozen=True)
class Part:
    """The work of one segment. Each output has the `memory_order` that PyTorch expects of it, or None for any."""

    inputs: Sequence[Node]
    nodes: Sequence[Node]
    outputs: Mapping[Node, tuple[int, ...] | None]


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


class Split:
    """The first `visible` results of the graph go to the user, and the rest to our own backward graph.

    Those keep whatever layout suits us. So in a graph that `takes_saved` tensors, an input may have any.
    """

    def __init__(self, module: GraphModule, has_float64: bool, visible: int | None, takes_saved: bool) -> None:
        self._module, self._takes_saved = module, takes_saved
        self._nodes: list[Node] = [*module.graph.nodes]
        self._levels: dict[Node, int] = {}
        self._free: set[Node] = set()
        self._theirs: list[Node] = []
        self._latest = 0  # The level of PyTorch's last operator. They keep their order, as they may have effects.
        for node in self._nodes[:-1]:
            self._place(node, has_float64)
        results = [each if isinstance(each, Node) else None for each in self._nodes[-1].args[0]]
        self._saved = {*filter(None, results[visible:])} - {*results[:visible]} if visible is not None else set()
        needed = [operand for node in self._theirs for operand in node.all_input_nodes]
        needed += [each for each in results if each and (each not in self._saved or each in self._free)]
        self._exact = set(self._through_free(needed))

    def _place(self, node: Node, has_float64: bool) -> None:
        level = max((self._levels[each] for each in node.all_input_nodes), default=0)
        if node.op != "call_function":
            pass
        elif node.target is operator.getitem:
            if (whole := node.args[0]) in self._free:
                self._free.add(node)
            elif not self._is_ours(whole):
                self._theirs.append(node)
        elif not table.serves(node, has_float64):
            level = self._latest = max(level + level % 2, self._latest)
            self._theirs.append(node)
        elif table.is_free(node):
            self._free.add(node)
        else:
            level += 1 - level % 2
        self._levels[node] = level

    def _is_ours(self, node: Node) -> bool:
        return self._levels[node] % 2 == 1 and node not in self._free

    def _through_free(self, nodes: Iterable[Node]) -> list[Node]:
        """These, and all that the free ones among them are made from."""
        found = [*dict.fromkeys(nodes)]
        seen = set(found)
        for node in found:
            if node in self._free:
                found += (new := [each for each in node.all_input_nodes if each not in seen])
                seen.update(new)
        return found

    @property
    def has_segments(self) -> bool:
        return any(map(self._is_ours, self._levels))

    @property
    def lacking(self) -> list[str]:
        """The operators on tensors that PyTorch runs."""
        working = (x for x in self._theirs if x.target is not operator.getitem and not getattr(x.target, "is_view", 0))
        names = {str(x.target) for x in working if any(map(_is_tensor, (x, *x.all_input_nodes)))}
        return sorted(each for each in names if not each.startswith("aten.sym_"))

    def _parts(self) -> dict[int, Part]:
        members: dict[int, list[Node]] = {}
        for node in filter(self._is_ours, self._nodes[:-1]):
            members.setdefault(self._levels[node], []).append(node)
        inputs, inside = {}, {}
        for level, own in members.items():
            reached = set(self._through_free(operand for node in own for operand in node.all_input_nodes))
            inside[level] = {*own} | (reached & self._free)
            inputs[level] = [each for each in self._nodes if each in reached and each not in inside[level]]
        leaving = self._exact | self._saved | {each for nodes in inputs.values() for each in nodes}
        return {
            level: Part(
                inputs[level],
                [each for each in self._nodes if each in inside[level]],
                {x: memory_order(x.meta["val"]) if x in self._exact else None for x in own if x in leaving},
            )
            for level, own in members.items()
        }

    def joined(self, compile_part: Callable[[Part], Callable[..., Sequence[Any]]]) -> GraphModule:
        """The same graph, with one call for each segment."""
        graph, parts = Graph(), self._parts()
        made: dict[Node, Node] = {}

        def value(node: Node) -> Node:
            if node not in made:
                made[node] = graph.node_copy(node, value)
            return made[node]

        placeholders = {each: value(each) for each in self._nodes if each.op == "placeholder"}
        for node, given in placeholders.items():
            if self._takes_saved and node in self._exact and _is_tensor(node) and is_dense(node.meta["val"]):
                made[node] = graph.call_function(in_order, (given, memory_order(node.meta["val"])))
        for level in range(max(self._levels.values(), default=0) + 1):
            if (part := parts.get(level)) is not None:
                operands = tuple(placeholders.get(each) or value(each) for each in part.inputs)
                call = graph.call_function(compile_part(part), operands)
                made |= {
                    each: graph.call_function(operator.getitem, (call, at)) for at, each in enumerate(part.outputs)
                }
            for node in self._theirs:
                if self._levels[node] == level:
                    value(node)
        graph.output(torch.fx.map_arg(self._nodes[-1].args[0], value))
        return GraphModule(self._module, graph)
