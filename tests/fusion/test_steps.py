"""Steps inside one kernel."""

import numpy as np
import pytest

import ckw
from ckw.fusion.emit.serial import SerialPlan
from ckw.fusion.graph.steps import FailedError, Repeat
from ckw.fusion.jit import program as programs
from ckw.fusion.jit.compile import Compiled
from ckw.fusion.jit.layout import lay_out
from ckw.fusion.lowering.nests import Nest
from ckw.fusion.lowering.stages import fits_in_kernel
from ckw.ir.sizes import Assumptions
from tests.fusion.by_hand import InNumPy, agrees, computation

CPU = ckw.Target(("cpu", "portable"), compute_units=4, vector_bytes=32)


def definite(n, dtype=np.float64):
    a = np.random.default_rng(n).random((n, n))
    return (a @ a.T + n * np.eye(n)).astype(dtype)


def planned(program, *arrays):
    with Assumptions():
        job = lay_out(computation(program, arrays)[0]).job
        return programs.plan(job, CPU, lambda name, default, *others: default)


def cholesky(m, a):
    for i in m.range(a.shape[0]):
        for j in m.range(i):
            a[i, j] = (a[i, j] - a[i, :j] @ a[j, :j]) / a[j, j]
        a[i, i] = np.sqrt(a[i, i] - a[i, :i] @ a[i, :i])


def elimination(m, a):
    for k in m.range(a.shape[0]):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= a[k + 1 :, k, None] * a[k, k + 1 :]


def columns(m, a):
    for i in m.range(a.shape[0]):
        a[i, i:] -= a[i, :i] @ a[:i, i:] / 2**20
        a[i:, i] -= a[i:, :i] @ a[:i, i] / 2**20
        a[i, i] -= a[i, :i] @ a[:i, i] / 2**20


def shortest_paths(m, a):
    for k in m.range(a.shape[0]):
        a[...] = np.minimum(a, a[:, k, None] + a[k, :] - 1e-3)


def durbin(m, a):
    y, alpha = m.var(a[0] * 0), m.var(0.5)
    for k in m.range(1, a.shape[0]):
        alpha[...] = -(a[1, k] + a[1, :k][::-1] @ y[:k]) / 1000
        y[:k] += alpha * y[:k][::-1]
        y[k] = alpha
    return y, alpha


def seidel(m, a):
    for i in m.range(1, a.shape[0] - 1):
        a[i, 1:-1] += a[i - 1, :-2] + a[i, 2:] + a[i + 1, 1:-1]
        for j in m.range(1, a.shape[0] - 1):
            a[i, j] = (a[i, j] + a[i, j - 1]) / 5


def leapfrog(m, a):
    u, v = m.var(a), m.var(a * 2)
    for _ in m.range(5):
        u[1:-1] = u[1:-1] + (v[2:] - v[:-2]) / 4
        t = m.var(u)
        u[...] = v
        v[...] = t
        a[...] = (a[::-1] + u[:, ::-1]) / 2
    return u, v + 1


def jumps(m, a):
    seen, total = m.var(0), m.var(0.0)
    with m.scope() as everything:
        for i in m.range():
            with m.scope() as row:
                for j in m.range(a.shape[0]):
                    with m.scope() as element:
                        for _ in m.when(a[1, j] < a[1, 0]):
                            m.leave(element)
                        seen[...] = seen + 1
                        for _ in m.when(seen % 7 == 0):
                            m.leave(row)
                        for _ in m.when(seen > 40):
                            m.leave(everything)
                        with m.scope() as rest:
                            for _ in m.when(seen % 2 == 0):
                                m.leave(rest)
                            total[...] = total + a[j].max()
                        total[...] = total + i
                total[...] = total * 1.25
            a[2] += total / 1000
        total[...] = 0
    return seen, total


def normalised_rows(m, a):
    for _ in m.range(3):
        top = m.var(np.exp(a / a.max()))
        a[...] = top / top.sum(1)[:, None]
        a[::2] += a.sum(0) * 0.5


def shifts(m, a):
    for i in m.range(1, a.shape[0]):
        a[i, i:] = a[i, i:] / 2 + a[i, : a.shape[0] - i]
        a[:-1, i] = a[1:, i] / 4
        a[1:] = a[:-1] / 2 + a[1:] / 4
        a[0, 1:-1] = (a[0, :-2] + a[0, 2:]) / 2


def recurrences(m, a):
    for i in m.range(3, a.shape[0]):
        for j in m.range(i, a.shape[0]):
            a[i, j] = a[i, j] / 8 + a[i, j - 1] / 2 - a[i, j - 3] / 4 + a[i - 1, j - 1] / 8
        for j in m.range(1, i):
            for _ in m.when(a[j - 1, i] < a[j, 0]):
                a[j, i] = a[j - 1, i] + 1


def outermost(m, a):
    b = m.var(a * 2)
    b[1:-1, 1:] += b[2:, :-1]
    b[0] = b[1] + b.sum(0)
    c = m.var(b)
    c[:, 3] /= c[2, 3]
    a[1::2] = a[1::2] + c[1::2]
    a[1] = a[:, 2] * 1
    return c, a.sum(1)


PROGRAMS = [cholesky, elimination, columns, shortest_paths, durbin, seidel, leapfrog, jumps, normalised_rows]
PROGRAMS += [shifts, recurrences, outermost]


@pytest.mark.memory
@pytest.mark.parametrize("program", [elimination, durbin, leapfrog, jumps])
def test_small_programs(path, program):
    agrees(program, definite(13), dynamic=program is elimination)


@pytest.mark.thorough
@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize(("size", "dtype", "dynamic"), [(21, np.float32, True), (300, np.float64, False)])
def test_programs(path, program, size, dtype, dynamic):
    agrees(program, definite(size, np.float64 if program in (durbin, jumps) else dtype), dynamic=dynamic)


def segments(m, starts, values):
    count = m.let(starts[1], values.shape[0])
    for i in m.range(starts.shape[0] - 1):
        m.check(starts[i + 1] < starts[i], 3)
        first, length = m.let(starts[i], values.shape[0]), m.let(starts[i + 1] - starts[i], values.shape[0])
        values[first : first + length] -= values[first : first + length].sum()
    values[...] = values * 2
    values[starts[2]] = values[:count].sum()
    return (values + 1,)


def test_sizes_from_data_and_a_check_that_stops_later_stages(path, rng):
    starts, values = np.array([0, 5, 5, 40, 9000, 9999]), rng.random(10_000)
    agrees(segments, starts, values)
    starts[1], before = -1, values.copy()
    work, arguments = computation(segments, [starts, values])
    with pytest.raises(FailedError) as failure:
        Compiled(work, {}).run(ckw.context(), arguments)
    assert failure.value.number == 3
    np.testing.assert_array_equal(values, before)


@pytest.mark.thorough
def test_scatters_in_place(path, rng):
    def program(m, places, x):
        counts = m.var(x * 0)
        m.add_at(counts, places[0], x[:20])
        for i in m.range(places.shape[0]):
            m.add_at(x, places[i, :i], x[:i] + counts[:i])
            counts[...] = counts + x
        return (counts,)

    agrees(program, rng.integers(0, 30, (15, 20)), rng.random(30))


@pytest.mark.thorough
def test_one_kernel_serves_empty_arrays(path):
    work, _ = computation(elimination, [definite(20)], dynamic=True)
    compiled = Compiled(work, {})
    for size in (20, 0, 1, 2):
        a, expected = definite(size), definite(size)
        compiled.run(ckw.context(), [a, size])
        elimination(InNumPy(), expected)
        np.testing.assert_allclose(a, expected)


def nests(plan):
    (stage,) = [step.stage for step in plan.steps if isinstance(step, SerialPlan)]
    return [each for each in stage.items if isinstance(each, Nest)]


def test_a_write_that_reads_only_other_parts_is_in_place():
    plan = planned(elimination, definite(200))
    assert len(nests(plan)) == 2
    assert not plan.scratch


def test_a_shift_needs_no_copy_unless_it_goes_both_ways():
    assert len(nests(planned(shifts, definite(200)))) == 5


def test_a_recurrence_does_not_load_what_it_has_just_stored():
    loads = [each.arg.name for nest in nests(planned(recurrences, definite(200))) for each in nest.loads]
    assert {"x0_1_ago", "x0_3_ago"} <= {*loads}


def test_a_column_that_meets_every_row_is_packed():
    def program(m, a):
        for i in m.range(200):
            a[i:, i] = a[i:, :i] @ a[:i, i]

    pack, product, _ = nests(planned(program, definite(200)))
    assert [each.arg for each in product.loads] == [pack.reads[0], pack.writes[0]]


def test_a_row_is_set_aside_sooner_than_the_whole_result():
    assert [len(nest.rows) for nest in nests(planned(shortest_paths, definite(200)))] == [1, 1, 2]


def test_swapped_arrays_are_not_copied_in_the_loop():
    (stage,) = [step.stage for step in planned(leapfrog, definite(200)).steps if isinstance(step, SerialPlan)]
    (loop,) = [each for each in stage.items if isinstance(getattr(each, "step", None), Repeat)]
    assert sum(isinstance(each, Nest) for each in loop.blocks[0]) == 2


def test_a_variable_that_ends_as_a_result_lives_in_the_output():
    def program(m, a):
        b = m.var(a * 2)
        b[1] = 0
        return (m.var(b),)

    plan = planned(program, definite(400))
    assert [step.nest.height for step in plan.steps] == [160_000, 400]
    assert not plan.scratch


def test_an_array_with_no_bound_does_not_fit_in_a_kernel():
    def program(m, starts, values, most):
        for i in m.range(2):
            length = m.let(starts[i], most)
            values[:length] = m.var(values[:length] * 2)[::-1]

    for most in (None, 9):
        work, _ = computation(lambda m, a, b: program(m, a, b, most), [np.arange(3), np.ones(9)])  # noqa: B023
        with Assumptions():
            assert fits_in_kernel(work.steps) == (most is not None)


def sorted_rows(a):
    for i in range(1, len(a)):
        a[i] = np.sort(a[i] - a[i - 1]) / 2
        a[:i, i] = np.cumsum(a[i, :i]) / 64


def medians(a):
    out = np.zeros(len(a))
    for i in range(len(a)):
        out[i] = np.sort(a[i, i:])[0] + np.median(a[i])
    return out


@pytest.mark.memory
@pytest.mark.parametrize("function", [sorted_rows, pytest.param(medians, marks=pytest.mark.thorough)])
def test_scans_and_sorts_in_a_loop(path, function):
    ours, theirs = definite(40), definite(40)
    got, wanted = ckw.fuse(function)(ours), function(theirs)
    np.testing.assert_allclose(ours, theirs)
    assert got is wanted or np.allclose(got, wanted)


@pytest.mark.thorough
def test_the_diagonals_of_a_large_table_stay_in_one_kernel(path, rng):
    def warping(a, b):
        table = np.zeros((len(a) + 1, len(b) + 1))
        for i in range(len(a)):
            for j in range(len(b)):
                table[i + 1, j + 1] = abs(a[i] - b[j]) + min(table[i, j + 1], table[i + 1, j], table[i, j])
        return table[-1, -1]

    a, b = rng.random((2, 500))
    assert ckw.fuse(warping)(a, b) == warping(a, b)
    assert ckw.context().stats.launches < 10
