"""Loops that become whole-array steps, grids and lanes, and those that must not."""

import itertools
from unittest import mock

import numpy as np
import pytest

import ckw
from benchmarks.programs import PROGRAMS
from benchmarks.programs.catalogue import copies
from ckw.fusion import graph
from ckw.fusion.graph import MicroOp, steps
from ckw.fusion.graph.steps import Assign, Leave, Repeat
from ckw.fusion.jit import fused
from ckw.fusion.jit.driving.driven import Driven
from ckw.fusion.lowering import stages
from ckw.fusion.reordering import independence, products, wavefronts
from ckw.fusion.reordering.inequalities import impossible
from ckw.ir.local_sizes import NO_LEAST
from ckw.ir.sizes import Assumptions, Symbol
from tests.fusion import random_loops
from tests.fusion.by_hand import agrees
from tests.fusion.interpreted import Interpreted

N = 24


def arrays(*shapes, dtype=np.float64):
    rng = np.random.default_rng(0)
    return [(rng.random(shape) * (1 if np.dtype(dtype).kind == "f" else 9)).astype(dtype) for shape in shapes]


def compare(function, *arguments):
    ours, theirs = copies(arguments), copies(arguments)
    got, wanted = ckw.fuse(function)(*ours), function(*theirs)
    got, wanted = (each if isinstance(each, tuple) else (each,) * (wanted is not None) for each in (got, wanted))
    for a, b in zip([*got, *ours], [*wanted, *theirs], strict=True):
        np.testing.assert_allclose(a, b, rtol=2e-5 if np.asarray(b).dtype == np.float32 else 1e-9, atol=1e-12)


def reordered(function, *arguments):
    """Its steps at every depth, once they are seen to give NumPy's results."""
    made = []
    with mock.patch.object(fused, "compiled", lambda work, pinned: made.append(Interpreted(work)) or made[-1]):
        compare(function, *arguments)
    return [*steps.walk(made[-1].reordered.steps)]


def loops(found):
    """A letter for each: P if it is independent, and else S."""
    return "".join("S" if each.private is None else "P" for each in found if isinstance(each, Repeat))


def calls(found):
    return sum(x.op is MicroOp.CALL for x in graph.postorder([x for each in found for x in steps.graphs(each)]))


def test_no_system_with_a_solution_is_said_to_have_none():
    rng, unknowns, proofs = np.random.default_rng(0), [Symbol(name, NO_LEAST) for name in "ijk"], 0
    points = np.array([(*each, 1) for each in itertools.product(range(-4, 5), repeat=3)])
    for _ in range(400):
        rows = rng.integers(-3, 4, (rng.integers(2, 7), 4))
        terms = [{key: int(x) for key, x in zip([*zip(unknowns), ()], row, strict=True) if x} for row in rows]
        values = points @ rows.T
        with Assumptions():
            proven = impossible(terms[:1], terms[1:])
        assert not (proven and ((values[:, 0] == 0) & (values >= 0).all(1)).any()), rows
        proofs += proven
    assert proofs > 50


def grid_points(a, b):
    for i in range(1, N - 1):
        for j in range(1, N - 1):
            if (i + j) % 2 == 0 and a[i, j] > 0.2:
                a[i, j] = a[i - 1, j] + a[i, j + 1] * b[j, i]


def red_points(a, b):
    for i in range(1, N - 1):
        a[i, 0] = b[i, 0]
    for i in range(N // 2 - 1):
        for j in range(N):
            b[2 * i + 1, j] = b[2 * i, j] + b[2 * i + 2, j]


def flat_points(a, b):
    flat, n = a.reshape(-1), len(a)
    for i in range(n):
        for j in range(n):
            flat[i * n + j] += b[j, i]


def reads_ahead(a, b):
    for i in range(N):
        for j in range(N):
            b[i, j] += a[i + 1 :, i] @ b[i + 1 :, j]


def in_other_order(a, b):
    for i in range(1, N):
        a[i] = b[i - 1] * 2
        b[i] = i + 0.5


def exchanged(a, b):
    for i in range(N):
        for j in range(i):
            a[i, j], a[j, i] = a[j, i], a[i, j]


def totals(a, b):
    total, largest, count = 0.0, -1.0, 0
    for i in range(N):
        for j in range(i + 1, N):
            if a[i, j] < 0.3:
                continue
            gap = a[i, j] - b[j, i]
            total -= gap * gap
            largest = max(largest, gap)
            count += 1
    return total, largest, count


def both_ways(a, b):
    for i in range(N):
        for j in range(i + 1, N):
            push = a[i, :3] - a[j, :3] * 2
            b[i, :3] += push
            b[j, :3] -= push


@pytest.mark.parametrize("function", [red_points, flat_points, reads_ahead, in_other_order, totals, both_ways])
def test_loops_become_steps_on_whole_arrays(function):
    assert not loops(reordered(function, *arrays((N, N), (N, N))))


def test_a_loop_is_widened_on_each_side_of_its_pivot():
    def shortest(d):
        for k in range(N):
            for i in range(N):
                for j in range(N):
                    if d[i, k] + d[k, j] - 0.01 < d[i, j]:
                        d[i, j] = d[i, k] + d[k, j] - 0.01

    assert loops(reordered(shortest, *arrays((N, N)))) == "S"


def substituted(a):
    for j in range(N):
        a[-1, j] = (a[-1, j] - a[-1, :j] @ a[:j, j]) / 9


def revised(a):
    for j in range(N):
        a[-1, j] = (a[-1, j] - a[-1, :j] @ a[:j, j]) / 9
        a[-1, 0] += 1


@pytest.mark.parametrize("function", [substituted, revised])
def test_a_sum_down_a_column_is_turned_if_its_terms_stay(function):
    assert calls(reordered(function, *arrays((N + 1, N)))) == (function is revised)


def behind(a, b):
    for i in range(1, N):
        a[i, i] = a[i - 1, i - 1] + b[i, i]


def mirrored(a, b):
    for i in range(N):
        a[0, i] += a[0, N - 1 - i]


def by_data(a, b):
    for i in range(N):
        a[0, int(b[0, i] * 5)] = i


def keeps_last(a, b):
    for i in range(N):
        if b[0, i] > 0.5:
            a[0, 0] = i


def halved(a, b):
    for i in range(N):
        a[0, i // 2] = a[0, i // 2] * 2 + b[0, i]


@pytest.mark.parametrize("function", [behind, mirrored, by_data, keeps_last, halved])
def test_dependent_loops_stay_in_order(function):
    assert loops(reordered(function, *arrays((N, N), (N, N)))) == "S"


@pytest.mark.parametrize("function", [grid_points, exchanged])
def test_subtle_dependences_keep_their_results(function):
    assert len(loops(reordered(function, *arrays((N, N), (N, N))))) < 2


def test_a_nan_is_passed_over_as_pythons_max_does():
    def extremes(x):
        first = second = -1.0
        for each in x:
            first, second = max(first, each), max(each, second)
        return first, second

    (x,) = arrays(N)
    x[[3, N - 4]] = np.nan
    reordered(extremes, x)


def triple(a, b):
    c = np.zeros((N, N))
    for i in range(N):
        for k in range(N):
            for j in range(N):
                c[i, j] += 2 * a[i, k] * b[k, j]
    return c


def lower_half(a, b):
    for i in range(N):
        for k in range(N):
            b[i, : i + 1] += a[i, k] * a[: i + 1, k]


def upper_half(a, b):
    for i in range(N):
        b[i:, i] = b[i, i:] = a[:, i] @ a[:, i:]


@pytest.mark.parametrize("function", [triple, lower_half, upper_half])
def test_products_reach_the_operator(function):
    found = reordered(function, *arrays((N, N), (N, N)))
    assert (loops(found), calls(found)) == ("", 1)


def test_what_a_triangle_leaves_out_may_be_infinite(eager):
    a, b = arrays((N, N), (N, N))
    assert calls(reordered(reads_ahead, a, b)) == 1
    a[np.triu_indices(N)] = np.inf
    reordered(reads_ahead, a, b)
    b[3] = np.inf
    reordered(reads_ahead, a, b)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("julia_by_pixel", "PPS"),
        ("sparse_product", "P"),
        ("recursive_blur", "PSSPSS"),
        ("orthonormalise", "S"),
        ("cholesky", "SS"),
    ],
)
def test_which_loops_are_independent(name, expected):
    program = PROGRAMS[name]
    sizes = {"julia_by_pixel": (20, 19, 20), "recursive_blur": (21, 23)}.get(name, program.tiny)
    assert loops(reordered(program.function, *program.inputs(np.random.default_rng(0), *sizes))) == expected


def escapes(c):
    z, counts = np.zeros_like(c), np.zeros(c.shape, int)
    for n in range(20):
        inside = np.abs(z) < 2
        counts[inside] = n
        z[inside] = z[inside] ** 2 + c[inside]
    return counts


def resumes(c):
    z = c.real.copy()
    for n in range(20):
        z = np.where(z < n / 10, z + 0.3, z)
    return z


@pytest.mark.parametrize("function", [escapes, resumes])
def test_an_element_is_left_only_once_it_can_change_no_more(function):
    found = reordered(function, np.linspace(-2, 0.5, 9) + 1j * np.linspace(-1, 1, 8)[:, None])
    assert loops(found) == "PPS"
    assert any(isinstance(each, Leave) for each in found) == (function is escapes)


@pytest.mark.parametrize("test", [np.less, np.less_equal, np.greater, np.greater_equal])
def test_a_radius_is_compared_as_its_root_is(test):
    def counted(z):
        count = np.zeros(len(z))
        for _ in range(20):
            count = count / 2 + test(np.abs(z), 5.0)
            z = z.conj()
        return count

    edge = [3 + 4j, 5, np.nextafter(5, 6), np.nextafter(5, 4), 1e300, 1e-300j]
    reordered(counted, np.array([*edge, complex(np.inf, np.nan), complex(np.nan, 1), complex(np.nan, 9)]))


def solved(a):
    work = np.empty(N)
    for row in range(N):
        work[0] = a[row, 0]
        for i in range(1, N):
            work[i] = work[i - 1] / 2 + a[row, i]
        a[row] = work[::-1]


def carried(a):
    work = np.zeros(N)
    for row in range(N):
        work[0] = a[row, 0]
        for i in range(1, N - 1):
            work[i] = work[i - 1] / 2 + work[i + 1]
        a[row] = work


@pytest.mark.parametrize(("function", "expected"), [(solved, "PS"), (carried, "SS")])
def test_a_reused_array_is_private_only_if_each_iteration_fills_it(function, expected):
    assert loops(reordered(function, *arrays((N, N)))) == expected


def test_dear_values_are_computed_ahead_of_a_recurrence():
    def recurrent(w, x):
        state, level = np.zeros(N), 0.0
        for row in x:
            state = np.tanh(w @ row - state)
            level = level / 2 + np.exp(np.sin(row[0]))
        return state, level

    (loop,) = [each for each in reordered(recurrent, *arrays((N, N), (40, N))) if isinstance(each, Repeat)]
    nodes = graph.postorder([each.values for each in loop.body])
    assert not calls(loop.body)
    assert "exp" not in [each.arg.name for each in nodes if each.op is MicroOp.MAP]


def relaxed(u):
    for _ in range(20):
        u[1:-1, 1:-1] = (u[2:, 1:-1] + u[1:-1, :-2] + u[:-2, 2:]) / 3
        u[:, -1] = u[:, -2]


def compared(u):
    for _ in range(20):
        old = u.copy()
        u[1:-1, 1:-1] = (old[2:, 1:-1] + old[1:-1, :-2]) / 2
        u[0, 3] += np.abs(u - old).max()


@pytest.mark.parametrize("function", [relaxed, compared])
def test_a_time_loop_swaps_its_arrays(function):
    (loop,) = [each for each in reordered(function, *arrays((N, N))) if isinstance(each, Repeat)]
    assert sum(isinstance(each, Assign) and each.values.op is MicroOp.INPUT for each in loop.body) == 3


@pytest.fixture
def eager():
    """Rewrites that would not pay at these sizes are made too."""
    with (
        np.errstate(over="ignore"),
        mock.patch.multiple(independence, _PARTS=2, _LEAST_WORK=0),
        mock.patch.object(wavefronts, "_LEAST_SIDE", 2),
        mock.patch.object(stages, "_FEW", 0),
        mock.patch.multiple(products, _LEAST_DEPTH=2, _LEAST_SIDE=2, _LEAST_REUSE=2, _LEAST_MASKED=0),
    ):
        yield


def stencil(seed):
    """For `by_hand`: it reads random neighbours, goes either way along each axis, and may start each row as a whole."""
    rng = np.random.default_rng(seed)
    near, along, (up, back, is_own, has_rows) = (
        rng.integers(-2, 3, (3, 2)),
        int(rng.integers(-1, 2)),
        rng.integers(0, 2, 4),
    )
    near = [(0, -1), *near.tolist()]

    def sweeps(m, a, b):
        (rows, columns), u, total = a.shape, m.var(a * 2) if is_own else a, m.var(0)
        for _ in m.range(2):
            for row in m.range(2, rows - 2):
                i = rows - 1 - row if up else row
                if has_rows:
                    u[i, 2:-2] = u[i, 2 + along : columns - 2 + along] - u[i - 1, 1:-3]
                for column in m.range(2, columns - 2):
                    j = columns - 1 - column if back else column
                    u[i, j] = sum((u[i + di, j + dj] for di, dj in near), b[i, j])
                    total[...] = total + u[i, j]
        return m.var(u), total

    return sweeps


def test_random_stencils_keep_their_results_by_diagonals(eager):
    skewed = 0
    for seed in range(40):
        code = []
        given = arrays((9, 12), (9, 12), dtype=int)
        agrees(stencil(seed), *given, code=lambda work, _, code=code: code.append(Interpreted(work)) or code[0])
        skewed += any(isinstance(x, Repeat) and "front" in x.counter.name for x in steps.walk(code[0].reordered.steps))
    assert 10 < skewed < 40


@pytest.mark.memory
@pytest.mark.thorough
@pytest.mark.parametrize(("name", "sizes"), [("local_alignment", (35, 50)), ("gauss_seidel", (37, 3))])
def test_diagonals_in_kernels(path, name, sizes):
    compare(PROGRAMS[name].function, *PROGRAMS[name].inputs(np.random.default_rng(0), *sizes))


def counted(x, bins):
    for each in x:
        bins[each] += 1


def test_a_histogram_is_made_in_parts(eager):
    assert loops(reordered(counted, *arrays(99, 9, dtype=int))) == "PS"


@pytest.mark.parametrize("first", [0, *(pytest.param(each, marks=pytest.mark.thorough) for each in (60, 120))])
def test_random_loops_keep_their_results(eager, first):
    for seed in range(first, first + 60):
        function, given = random_loops.program(seed)
        agrees(function, *given, code=lambda work, pinned: Interpreted(work), dynamic=seed % 2 == 1)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", [6, 71, 83])
def test_random_loops_keep_their_results_in_kernels(eager, path, seed):
    function, given = random_loops.program(seed)
    agrees(function, *given, code=Driven, dynamic=seed % 2 == 1)


def swept(a):
    for j in range(1, a.shape[1]):
        a[:, j] += a[:, j - 1] / 2
    for i in range(1, len(a)):
        a[i] -= a[i - 1] / 2


def collatz(x):
    lengths, total = np.zeros_like(x), 0
    for i in range(len(x)):
        n, length = x[i] + 1, 0
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            length += 1
        lengths[i] = length
        total += length
    return lengths, total


def smoothed(a):
    for i in range(len(a)):
        row = a[i].copy()
        for _ in range(i % 3 + 1):
            row[1:-1] = (row[2:] + row[:-2]) / row.sum()
        a[i] = np.sort(row)


@pytest.mark.memory
@pytest.mark.parametrize(
    ("function", "given"), [(swept, arrays((37, 41), dtype=np.float32)), (collatz, arrays(37, dtype=int))]
)
def test_lanes_end_with_their_loop(eager, path, function, given):
    compare(function, *given)


@pytest.mark.thorough
@pytest.mark.memory
def test_each_worker_has_its_own_arrays(eager, path):
    compare(smoothed, *arrays((21, 150)))


@pytest.mark.thorough
def test_sweeps_of_any_size(path):
    function = ckw.fuse(swept)
    for shape in (40, 50), (33, 70), (64, 17), (1, 40):
        (a,) = arrays(shape)
        function(ours := a.copy())
        swept(a)
        np.testing.assert_allclose(ours, a, atol=1e-12)


@pytest.mark.thorough
def test_an_error_in_one_iteration_is_raised(eager, path):
    program = PROGRAMS["sparse_product"]
    starts, columns, values, x = program.inputs(np.random.default_rng(0), 500)
    compare(program.function, starts, columns, values, x)
    columns[1234] = 500
    with pytest.raises(IndexError):
        ckw.fuse(program.function)(starts, columns, values, x)


@pytest.mark.parametrize("writes", [False, True])
def test_columns_that_are_read_again_and_again_become_rows_unless_they_change(writes):
    def descent(x, residual):
        for _ in range(5):
            for j in range(N):
                residual -= x.T[j] * (x[::-1, j] @ residual) / 50
                if writes:
                    x[j, j] = residual[0]

    found = reordered(descent, *arrays((40, N), 40))
    assert any(isinstance(each, Assign) and each.target.shape == (N, 40) for each in found) != writes
