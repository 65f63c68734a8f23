"""What one micro-op takes to compute, in additions for each element."""

from __future__ import annotations

from ckw.fusion.graph.nodes import GraphNode, MicroOp

_CHEAP = frozenset(
    "add subtract multiply negative positive absolute fabs maximum minimum fmax fmin square astype sign copysign equal "  # noqa: SIM905
    "not_equal less less_equal greater greater_equal logical_and logical_or logical_xor logical_not bitwise_and "
    "bitwise_or bitwise_xor invert left_shift right_shift isnan isinf isfinite signbit floor ceil trunc rint "
    "real imag complex conjugate".split()
)
_COSTS = {
    "divide": 4,
    "reciprocal": 4,
    "sqrt": 4,
    "length": 4,
    "rsqrt": 4,
    "exp": 10,
    "exp2": 10,
    "log": 14,
    "tanh": 14,
    "erf": 14,
}
_POWERS = {0.5: 1, 2: 1, 3: 1, 4: 1, -1: 4, 1.5: 8, 2.5: 8, -0.5: 12, -1.5: 12, -2.5: 12}
DEAR = 40


def own_cost(node: GraphNode) -> int:
    if node.op is not MicroOp.MAP:
        return int(node.op in (MicroOp.SELECT, MicroOp.TEST, MicroOp.INPUT, MicroOp.LOAD))
    if node.arg.name == "power" and node.args[1].op is MicroOp.CONST:
        return _POWERS.get(node.args[1].arg, DEAR)
    return 1 if node.arg.name in _CHEAP else _COSTS.get(node.arg.name, DEAR)
