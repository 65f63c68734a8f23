"""Conditions and integers that Python works out itself, from sizes and from scalars that it reads back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import numpy as np

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp
from ckw.fusion.graph.computation import Computation
from ckw.fusion.graph.indices import Data, Div, Index, Ramp
from ckw.fusion.graph.nodes import astype
from ckw.fusion.jit.driving import uses
from ckw.ir.sizes import proven
from ckw.runtime.script import Script, listed

# They give what a kernel would, to the bit, and never warn.
_EXACT = frozenset(
    {np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal, np.isnan, np.isfinite, np.isinf}
    | {np.logical_and, np.logical_or, np.logical_not, np.logical_xor}
    | {np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert}
)
_ON_INTEGERS = frozenset({np.add, np.subtract, np.multiply, np.negative, np.minimum, np.maximum, np.absolute})
_LEAVES = (MicroOp.INPUT, MicroOp.SCALAR, MicroOp.CONST)


def _is_simple(node: GraphNode) -> bool:
    if node.shape or node.dtype.kind not in "biuf":
        return False
    if node.op is not MicroOp.MAP:
        return node.op in (*_LEAVES, MicroOp.INDEX, MicroOp.TEST, MicroOp.SELECT)
    function, whole = node.arg.on_tiles, all(each.dtype.kind in "biu" for each in node.args)
    if function is astype:
        return len(node.arg.options) == 1 and np.can_cast(node.args[0].dtype, node.dtype) | (node.dtype.kind == "b")
    if function in (np.remainder, np.floor_divide):
        return whole and node.args[1].op is MicroOp.CONST and node.args[1].arg > 0
    return isinstance(function, np.ufunc) and (function in _EXACT or (whole and function in _ON_INTEGERS))


class Host:
    """The NumPy arrays that a computation only reads are `at_hand`: Python can look at their elements at any time."""

    def __init__(self, work: Computation) -> None:
        written = uses.written(work.steps)
        given = zip(work.inputs, work.forms, strict=True)
        self.at_hand = frozenset(x for x, form in given if form.kind is np.ndarray and x.shape and x not in written)

    def _operands(self, node: GraphNode) -> Sequence[GraphNode]:
        return node.args[1:] if self._is_element(node) else node.args

    def _is_element(self, node: GraphNode) -> bool:
        is_scalar = node.op is MicroOp.REINDEX and not node.shape and node.dtype.kind in "biuf"
        return is_scalar and node.args[0] in self.at_hand and all(proven(each - 1) for each in node.args[0].shape)

    def order(self, root: GraphNode, done: Collection[GraphNode] = ()) -> list[GraphNode]:
        return graph.postorder([root], done, self._operands)

    def can_compute(self, root: GraphNode) -> bool:
        return all(self._is_element(each) or _is_simple(each) for each in self.order(root))

    def reads_back(self, *roots: GraphNode) -> set[GraphNode]:
        """The variables that it has to wait for."""
        return {each for root in roots for each in self.order(root) if each.op is MicroOp.INPUT}

    def knows(self, *roots: GraphNode) -> bool:
        """Whether it needs no device for them."""
        return all(map(self.can_compute, roots)) and not self.reads_back(*roots)


class Speller:
    """`leaf` gives an expression for the NumPy scalar in a variable or from the call, or for an array at hand."""

    def __init__(self, script: Script, host: Host, leaf: Callable[[GraphNode], str]) -> None:
        self._script, self._host, self._leaf = script, host, leaf
        self._known: dict[GraphNode, str] = {}

    def value(self, root: GraphNode) -> str:
        for node in self._host.order(root, self._known):
            self._known[node] = self._script.let(self._spelled(node))
        return self._known[root]

    def _spelled(self, node: GraphNode) -> str:
        script = self._script
        if node.op is MicroOp.REINDEX:  # Outside the array, any value will do.
            pairs = zip(node.indices, node.args[0].shape, strict=True)
            return f"{self._leaf(node.args[0])}[{listed(f'{self.index(at)} % {script.size(n)}' for at, n in pairs)}]"
        operands = [self._known[each] for each in node.args]
        match node.op:
            case MicroOp.CONST:
                return script.name(node.arg)
            case MicroOp.INDEX:
                return script.call(np.int64, self.index(node.indices[0])) + f".astype({script.name(node.dtype)})" * (
                    node.dtype != np.int64
                )
            case MicroOp.TEST:
                return " and ".join(f"{self.index(each)} >= 0" for each in node.indices)
            case MicroOp.SELECT:
                return "{1} if {0} else {2}".format(*operands)
            case MicroOp.MAP:
                return script.call(node.dtype.type if node.arg.on_tiles is astype else node.arg.on_tiles, *operands)
        return self._leaf(node)

    def index(self, index: Index) -> str:
        """As a Python int."""
        size, parts = self._script.size, []
        for atom, factor in index.terms.items():
            if isinstance(atom, Data):
                part = f"int({self.value(atom.node)})"
            elif isinstance(atom, Ramp):
                part = f"max({self.index(atom.inner)}, 0)"
            else:
                part = f"({self.index(atom.inner)} {'//' if isinstance(atom, Div) else '%'} {size(atom.by)})"  # type: ignore[union-attr]
            parts.append(f"{part} * {size(factor)}")
        return f"({' + '.join([*parts, size(index.constant)])})"
