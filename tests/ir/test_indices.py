"""Random index expressions mean the same after simplification, and their ranges and magnitudes hold. No device."""

import itertools
import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from ckw.ir import build
from ckw.ir.arguments import Component
from ckw.ir.evaluate import evaluate
from ckw.ir.facts import Facts
from ckw.ir.node import ZERO, index, iota, leaf, postorder, symbol
from ckw.ir.ops import PLAIN, Op
from ckw.ir.program import Axis, Stage
from ckw.ir.simplify import simplify
from ckw.ir.statements import If, Loop, Print, walk
from ckw.ir.types import INDEX

LANES = 3
ARITHMETIC = {
    Op.ADD: operator.add, Op.SUB: operator.sub, Op.MUL: operator.mul, Op.MIN: min, Op.MAX: max,
    Op.FLOORDIV: lambda a, b: a // b if b else 0, Op.MOD: lambda a, b: a % b if b else 0,
    Op.AND: operator.and_, Op.OR: operator.or_, Op.XOR: operator.xor,
}  # fmt: skip
TESTS = {Op.LT: operator.lt, Op.LE: operator.le, Op.EQ: operator.eq, Op.NE: operator.ne}
COMMON = [Op.ADD, Op.ADD, Op.SUB, Op.MUL, Op.FLOORDIV, Op.MOD]


def trees(names, leaves=7):
    constants = st.sampled_from([-3, -1, 0, 1, 2, 3, 4, 7, 8])
    return st.recursive(
        st.sampled_from(names) | constants,
        lambda inner: (
            st.tuples(st.sampled_from([*COMMON, *ARITHMETIC]), inner, inner)
            | st.tuples(st.sampled_from(COMMON), inner, constants)
            | st.tuples(st.just(Op.SELECT), st.tuples(st.sampled_from(list(TESTS)), inner, inner), inner, inner)
        ),
        max_leaves=leaves,
    )


def conditions(names):
    return st.tuples(st.sampled_from(list(TESTS)), trees(names, 3), trees(names, 3))


def as_node(tree, leaves):
    if not isinstance(tree, tuple):
        return leaves[tree] if isinstance(tree, str) else index(tree)
    operands = [as_node(each, leaves) for each in tree[1:]]
    return build.select(*operands) if tree[0] is Op.SELECT else build.binary(tree[0], *operands)


def meaning(tree, values):
    if not isinstance(tree, tuple):
        return values[tree] if isinstance(tree, str) else tree
    operands = [meaning(each, values) for each in tree[1:]]
    return operands[1 if operands[0] else 2] if tree[0] is Op.SELECT else (ARITHMETIC | TESTS)[tree[0]](*operands)


def lanes_of(value):
    return list(value) if isinstance(value, tuple) else [value] * LANES


def check(node, tree, known, named):
    values = evaluate([node], dict(known))
    assert lanes_of(values[node]) == [meaning(tree, {**named, "lane": lane}) for lane in range(LANES)]
    for each in postorder([node]):
        assert all(each.lo <= value <= each.hi for value in lanes_of(values[each])), each
        if each.arg == PLAIN:
            assert min(lanes_of(values[each.args[0]])) >= 0 < min(lanes_of(values[each.args[1]]))


@settings(max_examples=400)
@given(trees(["a", "b", "c", "lane"], 10))
def test_rules_keep_meaning_and_ranges_hold(tree):
    spans = {"a": (0, 9), "b": (-4, 4), "c": (1, 5)}
    leaves = {name: symbol(INDEX, name, within=span) for name, span in spans.items()}
    node = as_node(tree, {**leaves, "lane": iota(LANES)})
    for point in itertools.product((0, 1, 4, 7, 9), (-4, -1, 0, 3, 4), (1, 2, 5)):
        check(node, tree, dict(zip(leaves.values(), point, strict=True)), dict(zip(spans, point, strict=True)))


@settings(max_examples=400)
@given(
    count=trees(["n", "m"], 3),
    start=trees(["n", "i"], 2),
    stop=trees(["n", "m", "i"], 3),
    step=st.sampled_from([1, 2, 4]),
    guard=conditions(["n", "m", "i", "k"]),
    trees=st.lists(trees(["n", "m", "i", "k", "lane"]) | conditions(["n", "i", "k", "lane"]), min_size=4, max_size=4),
)
def test_facts_keep_meaning(count, start, stop, step, guard, trees):
    """for i in grid(count): for k in range(start, stop, step): if guard: use(trees) else: use(trees)"""
    leaves = {name: leaf(Op.PARAM, INDEX, Component(name, 0, "dim"), 0, within=(0, 2**20)) for name in "nm"}
    size = as_node(count, leaves)
    leaves |= {"i": symbol(INDEX, "i", within=(0, max(size.hi - 1, 0))), "lane": iota(LANES)}
    first, end = as_node(start, leaves), as_node(stop, leaves)
    leaves["k"] = symbol(INDEX, "k", within=(first.lo, max(first.lo, end.hi - 1)))
    use = Print(tuple(as_node(tree, leaves) for tree in trees))
    body = (Loop(leaves["k"], first, end, index(step), (If(as_node(guard, leaves), (use,), (use,)),)),)
    simplified = simplify(Stage("", body, (Axis(leaves["i"], size),)), ()).body

    def run(block, known):
        for statement in block:
            if isinstance(statement, Loop):
                values = evaluate([statement.start, statement.stop], dict(known))
                for k in range(values[statement.start], values[statement.stop], step):
                    yield from run(statement.body, {**known, statement.symbol: k})
            elif isinstance(statement, If):
                holds = evaluate([statement.condition], dict(known))[statement.condition]
                yield from run(statement.then if holds else statement.otherwise, known)
            else:
                yield statement, known

    for n, m in [(0, 3), (1, 1), (4, 0), (5, 2), (8, 3)]:
        for i in range(min(meaning(count, {"n": n, "m": m}), 6)):
            named = {"n": n, "m": m, "i": i}
            steps = range(meaning(start, named), meaning(stop, named), step)[:8]
            reached = list(itertools.islice(run(simplified, {leaves[name]: value for name, value in named.items()}), 8))
            for k, (statement, known) in zip(steps, reached, strict=True):
                for node, tree in zip(statement.parts, trees, strict=True):
                    check(node, tree, known, {**named, "k": k})
    assert all(isinstance(each, Loop | If | Print) for each in walk(simplified))


def test_what_the_prover_proves():
    n, m = (leaf(Op.PARAM, INDEX, Component(name, 0, "dim"), 0, within=(0, 2**40)) for name in "nm")
    tiles, total = build.ceildiv(n, index(8)), build.mul(n, m)
    i, flat = (symbol(INDEX, name, within=(0, 2**40)) for name in ("i", "flat"))
    facts = Facts()
    facts.assume(build.all_of([build.less(i, tiles), build.less(ZERO, total), build.less(flat, total)]))
    start = build.mul(i, index(8))
    whole_tile = build.less(build.add(start, iota(8)), n)
    assert facts.decide(build.less(start, n)) is True
    assert facts.decide(build.less(build.floordiv(flat, m), n)) is True
    assert facts.decide(build.less(build.mod(flat, m), m)) is True
    assert facts.decide(build.less_equal(n, start)) is False
    assert facts.decide(whole_tile) is None
    facts.assume(build.equal(build.mod(n, index(8)), ZERO))
    assert facts.decide(whole_tile) is True
