"""Runs fused functions through the graph's interpreter, which checks traces and their guards without any build."""

import contextlib
from unittest import mock

import numpy as np

from ckw.fusion.graph.evaluate import evaluate
from ckw.fusion.graph.nodes import MicroOp, make
from ckw.fusion.graph.shapes import examples
from ckw.fusion.jit import fused
from ckw.ir.sizes import Assumptions


class Interpreted:
    plan = None

    def __init__(self, work):
        self.work = work

    def run(self, context, values):
        work = self.work
        leaves = [*work.inputs, *(make(MicroOp.SCALAR, dtype, (), arg=at) for at, dtype in enumerate(work.scalars))]
        given = dict(zip(leaves, values, strict=False))
        with Assumptions(dict(zip(work.symbols, values[len(leaves) :], strict=True))):
            results = [np.array(evaluate(node, given)) for node in work.results]
            for update, new in [(each, np.array(evaluate(each.values, given))) for each in work.updates]:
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
