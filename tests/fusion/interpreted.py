"""Runs fused functions through the graph's interpreter, which checks traces and their guards without any build."""

import contextlib
import itertools
from unittest import mock

import numpy as np

from ckw.errors import ArgumentError
from ckw.fusion.graph.evaluate import _at, evaluate
from ckw.fusion.graph.nodes import INT64, MicroOp, const, make, postorder
from ckw.fusion.graph.shapes import examples
from ckw.fusion.graph.steps import (
    Assign,
    Branch,
    Check,
    External,
    FailedError,
    Leave,
    Let,
    Repeat,
    Scope,
    targets,
    walk,
)
from ckw.fusion.jit import fused
from ckw.fusion.jit.registry import REGISTRY
from ckw.fusion.reordering.passes import reordered
from ckw.ir.sizes import Assumptions, as_symbol, example
from ckw.runtime.api import Constant


def _value(node, held):
    return evaluate(node, {x: held[x] for x in postorder([node]) if x.op in (MicroOp.INPUT, MicroOp.SCALAR)})


def _run(block, held, known):
    """Returns the label of the scope that it leaves, if any. Independent loops run backwards."""
    for step in block:
        match step:
            case Assign(target, values, None):
                new = np.array(_value(values, held))
                if target.arg.slot < 0:
                    held[target] = new
                else:
                    held[target][...] = new
            case Assign(target, values, at):
                new = np.array(_value(values, held))
                data = {node: _value(node, held) for index in at for node in index.data}
                if target.arg.slot < 0 and held[target].shape != examples(target.shape):  # Its size is local.
                    del held[target]
                places = tuple(np.broadcast_to(_at(each, values, data), new.shape) for each in at)
                assert all(((x >= 0) & (x < size)).all() for x, size in zip(places, held[target].shape, strict=True))
                held[target][places] = new if places else new.reshape(())
            case Let(symbol, value, most):
                data = {node: _value(node, held) for node in value.data}
                known[symbol] = int(_at(value, const(0, INT64), data))
                assert symbol.lo <= known[symbol] <= (2**63 if most is None else example(most)), step
            case Check(wrong, number) if _value(wrong, held):
                raise FailedError(number)
            case Leave(label):
                return label
            case External():
                _call(step, held, known)
            case Repeat(counter, count, body, _, private):
                order = itertools.count() if count is None else range(example(count))
                for known[counter] in order if private is None else reversed(order):
                    for each in private or ():
                        held.pop(each, None)
                    if (left := _run(body, held, known)) is not None:
                        return left
            case Branch(condition, then, otherwise):
                if (left := _run(then if _value(condition, held) else otherwise, held, known)) is not None:
                    return left
            case Scope(label, body) if (left := _run(body, held, known)) not in (None, label):
                return left
    return None


def _call(step, held, known):
    results = step.function(*[np.array(_value(each, held)) for each in step.operands])
    for variable, values in zip(step.results, results, strict=True):
        held[variable] = values
        known |= {x: y for x, y in zip(map(as_symbol, variable.shape), values.shape, strict=True) if x in step.names}


class _Held(dict):
    """A variable that is written only in parts starts with values that no test expects."""

    def __missing__(self, node):
        return self.setdefault(node, np.full(examples(node.shape), 77).astype(node.dtype))


class Interpreted:
    plan = reordered = None

    def __init__(self, work):
        self.work = work

    def run(self, context, values):
        work = self.work
        known = dict(zip(work.symbols, values[len(work.inputs) + len(work.scalars) :], strict=True))
        if work.steps:
            with Assumptions(known):
                work = self.reordered = reordered(work, REGISTRY["matmul"]._in_graph)
        leaves = [*work.inputs, *(make(MicroOp.SCALAR, dtype, (), arg=at) for at, dtype in enumerate(work.scalars))]
        given = _Held((x, np.asarray(y) if type(y) is Constant else y) for x, y in zip(leaves, values, strict=False))
        written = {x for step in walk(work.steps) for x in targets(step) if x in work.inputs}
        changed = {*map(work.inputs.index, written), *(each.position for each in work.updates)}
        if any(np.shares_memory(values[a], values[b]) for a, b in itertools.combinations(changed, 2)):
            raise ArgumentError("two arrays are both written and overlap")
        given |= {each: np.array(given[each]) for each in written}
        with Assumptions(known) as assumptions:
            _run(work.steps, given, assumptions.examples)
            results = [np.array(_value(node, given)) for node in work.results]
            updates = [(each, np.array(_value(each.values, given))) for each in work.updates]
            for each in written:
                values[work.inputs.index(each)][...] = given[each]
            for update, new in updates:
                sides = zip(examples(update.starts), examples(update.steps), new.shape, strict=True)
                values[update.position][np.ix_(*(start + step * np.arange(count) for start, step, count in sides))] = (
                    new
                )
        return results


@contextlib.contextmanager
def interpreting():
    """Gives a mock whose `call_count` is the number of traces."""
    with mock.patch.object(fused, "compiled", side_effect=lambda work, pinned: Interpreted(work)) as traces:
        yield traces
