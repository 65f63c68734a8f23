"""Steps that Python drives, as launches, read-backs and calls on the host."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import ckw
from ckw.fusion import graph
from ckw.fusion.graph import MicroOp
from ckw.fusion.graph.indices import Data, as_index
from ckw.fusion.graph.steps import Assign, External, FailedError, Let, Repeat
from ckw.fusion.jit.driving import costs, swapping
from ckw.fusion.jit.driving.cutting import cut
from ckw.fusion.jit.driving.driven import Driven
from ckw.fusion.jit.driving.tree import Run, Swap, driven
from ckw.ir.sizes import Assumptions, Symbol, symbolic
from tests.fusion import test_steps as programs
from tests.fusion.agree import agree
from tests.fusion.by_hand import InNumPy, Value, agrees, computation
from tests.fusion.test_steps import CPU, definite


@pytest.fixture
def launched():
    """Every loop is driven, however small."""
    free = costs._Prices(1, 0, 0, 0)
    prices = mock.patch.multiple(costs, _CPU=free, _GPU=free, most_members=lambda target: 1)
    with prices, mock.patch.object(swapping, "LEAST_SWAPPED", 1):
        yield


def tree_of(program, *arrays):
    with Assumptions():
        made = cut(computation(program, arrays)[0], CPU)
    return made and [type(each) for each in driven(made.tree)]


def heat(m, a):
    u, v = m.var(a), m.var(a * 2)
    with m.scope() as done:
        for _ in m.range():
            v[...] = (u[::-1] + u + v) / 4
            t = m.var(u)
            u[...] = v
            v[...] = t
            a[...] = (a[:, ::-1] + u) / 2
            for _ in m.when(u.max() < 1e-3):
                m.leave(done)
    return u, u, a


def test_large_bodies_are_launched_and_small_ones_stay_in_the_kernel():
    assert tree_of(programs.shortest_paths, np.ones((20, 20))) is None
    assert tree_of(programs.shortest_paths, np.ones((1000, 1000))) == [Repeat, Run]
    assert tree_of(programs.cholesky, np.ones((1000, 1000))) is None


def test_copies_of_dead_arrays_are_swaps():
    with Assumptions():
        made = cut(computation(heat, [np.ones((1000, 1000))])[0], CPU)
    (loop,) = [each for each in driven(made.tree) if isinstance(each, Repeat)]
    assert isinstance(loop.body[1], Swap)
    assert not any(each.values.op is MicroOp.INPUT for each in loop.body[0].body)


@pytest.mark.memory
@pytest.mark.parametrize("program", [heat, programs.elimination])
def test_launched_loops(launched, program):
    agrees(program, definite(37), code=Driven, dynamic=program is heat)


@pytest.mark.thorough
@pytest.mark.parametrize("program", [heat, *programs.PROGRAMS])
def test_every_loop_can_be_launched(launched, path, program):
    agrees(program, definite(21), code=Driven)


@pytest.mark.thorough
def test_no_build_for_each_value_of_a_counter(launched):
    work, _ = computation(programs.elimination, [definite(70)], dynamic=True)
    code, current = Driven(work, {}), ckw.context()
    before = current.stats.builds
    for size in (70, 0, 1, 50):
        a, expected = definite(size), definite(size)
        code.run(current, [a, size])
        programs.elimination(InNumPy(), expected)
        np.testing.assert_allclose(a, expected)
    assert current.stats.builds - before <= 2


@pytest.mark.thorough
@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("is_launched", [False, True])
def test_a_failure_leaves_the_arguments_unchanged(request, rng, is_launched, on_device):
    request.getfixturevalue("launched") if is_launched else None
    starts, values = np.array([0, 5, 5, 40, 9000, 9999]), rng.random(10_000)
    agrees(programs.segments, starts, values, code=Driven)
    starts[4], before = 3, values.copy()
    work, arguments = computation(programs.segments, [starts, values])
    arguments = [*map(ckw.to_device, arguments)] if on_device else arguments
    work = replace(work, forms=tuple(replace(x, kind=type(arguments[0])) for x in work.forms))
    with pytest.raises(FailedError) as failure:
        Driven(replace(work, on_device=on_device), {}).run(ckw.context(), arguments)
    assert failure.value.number == 3
    np.testing.assert_array_equal(arguments[1].get() if on_device else values, before)


@pytest.mark.thorough
def test_device_arrays_with_an_offset_are_swapped_and_put_back(launched):
    a = definite(21)
    work, _ = computation(heat, [a])
    whole = ckw.to_device(np.vstack([a[:1] * 0, a]))
    code = Driven(replace(work, on_device=True), {})
    for _ in range(3):
        results = code.run(ckw.context(), [whole[1:]])
        for got, wanted in zip([*results, whole], [*heat(InNumPy(), a), np.vstack([a[:1] * 0, a])], strict=True):
            np.testing.assert_allclose(got.get(), wanted)


@pytest.mark.thorough
def test_an_array_that_the_host_shrinks_in_a_loop():
    def program(m, a):
        now, later = (Symbol(name, 0) for name in ("now", "later"))
        x, kept = (
            graph.make(MicroOp.INPUT, a.dtype, (symbolic(size),), arg=graph.Input(slot, (1,)))
            for slot, size in enumerate((now, later), 200)
        )
        count = m.var(a.shape[0])
        m.variables += [x, kept]
        m.steps.append(Assign(x, a.node))
        for _ in m.range(4):
            m.steps.append(Let(now, as_index(Data(count.node))))
            m.steps.append(External(lambda x: [x[x > x.mean()]], (x,), (kept,), (later,)))
            m.steps.append(Assign(x, (Value(m, kept) * 2).node))
            count[...] = symbolic(later)
        m.steps.append(Let(now, as_index(Data(count.node))))
        return (Value(m, x) + 1,)

    x = np.random.default_rng(0).random(500)
    (got,) = Driven(computation(program, [x])[0], {}).run(ckw.context(), [x])
    for _ in range(4):
        x = x[x > x.mean()] * 2
    np.testing.assert_array_equal(got, x + 1)


@pytest.mark.thorough
def test_sizes_from_an_argument_that_is_only_read_need_no_read_back(launched):
    def knapsack(weights, capacity):
        best = np.zeros(capacity + 1, np.int64)
        for at in range(len(weights)):
            weight = weights[at]
            best[weight:] = np.maximum(best[weight:], best[:-weight] + at)
        return best

    weights = np.random.default_rng(0).integers(1, 90, 60).astype(">i4")[::-2]
    fused = agree(knapsack, weights, 300)
    assert "repeated launches" in (text := fused.explain(weights, 300))
    assert "read back" not in text
    np.testing.assert_array_equal(fused(ckw.to_device(weights), 300).get(), knapsack(weights, 300))
    weights[7] = 0
    with pytest.raises(ValueError, match="lengths"):
        fused(weights, 300)


@pytest.mark.thorough
def test_bounds_from_data_that_a_launched_loop_needs(launched):
    def function(a, bounds):
        bounds += 1
        for row in range(bounds[0], bounds[1]):
            a[row] += a[row - 1] * 2
        while len(a) > 3:
            a = a[a[:, 0] > a[:, 0].min()]
        return a

    agree(function, np.random.default_rng(0).random((30, 9)), np.array([2, 25]))
