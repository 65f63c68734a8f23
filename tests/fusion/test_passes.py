"""What each pass does to a program. Nothing is built or run."""

import numpy as np
import pytest

import ckw
from ckw.fusion.graph import MicroOp
from ckw.fusion.jit import program
from ckw.fusion.jit.explain import traffic
from ckw.fusion.lowering import partition
from ckw.fusion.lowering.loops import AxisGroups

CPU = ckw.Target(("cpu", "portable"), compute_units=4, vector_bytes=32)


def planned(function, *shapes, target=CPU):
    job = ckw.fuse(function).bind(*(ckw.TensorInfo(np.float32, shape) for shape in shapes)).layout.job
    return program.plan(job, target, lambda name, default, *others: default)


def nests(function, *shapes):
    return [step.nest for step in planned(function, *shapes).steps]


def sizes(variables):
    return [each.size for each in variables]


def work(nest):
    return [node.arg.name for node in nest.nodes if node.op is MicroOp.MAP]


def temporaries(plan):
    return sum(max(each.span for each in block) for block in plan.scratch)


def test_groups_join_transitively():
    groups = AxisGroups()
    for pair in ["ab", "cd", "db", "xy"]:
        groups.join(*pair)
    assert groups.split("abcdxyz") == [[*"abcd"], [*"xy"], ["z"]]


def test_axes_that_step_together_become_one_loop():
    def checked(a, b):
        assert a.shape == b.shape
        return a + b

    assert sizes(nests(checked, (7, 11, 30), (7, 11, 30))[0].rows) == [2310]
    assert sizes(nests(np.add, (7, 11, 32), (32,))[0].rows) == [77, 32]
    assert sizes(nests(lambda a, b: a.T + b.T, (70, 110), (70, 110))[0].rows) == [7700]
    assert sizes(nests(lambda a: a.reshape(11, 70) * 2, (7, 110))[0].rows) == [770]


def test_work_and_stores_that_no_output_needs_are_dropped():
    def wasteful(a, b):
        np.exp(b).sum()
        out = np.sin(a)
        out[:] = a + 1
        return out

    (nest,) = nests(wasteful, (100,), (100,))
    assert (work(nest), [each.name for each in nest.reads]) == (["add"], ["a"])


def test_only_the_assigned_part_of_an_argument_is_written():
    def corner(x):
        x[2, 10:50] = 1

    reads, writes = traffic(*nests(corner, (1000, 1000)))
    assert (reads, sum(writes.values())) == ({}, 160)


def test_boundaries_are_written_apart():
    def edges(u):
        u[:2] = u[-1] = 0

    assert [sum(traffic(nest)[1].values()) for nest in nests(edges, (1000, 1000))] == [8000, 4000]


def test_nests_with_matching_bounds_merge():
    assert len(nests(lambda a, b: (a + b, a * b), (50, 60), (50, 60))) == 1
    assert len(nests(lambda x: (x.min(1), x.max(1)), (500, 600))) == 1
    assert len(nests(lambda x: (x.mean(1), x / x.std(1, keepdims=True)), (500, 600))) == 1


def test_loops_are_reordered_to_merge():
    (nest,) = nests(lambda x: (x.sum(2).T * 2).copy(), (40, 50, 600))
    assert (sorted(sizes(nest.rows)), sizes(nest.sweep)) == ([40, 50], [600])


def test_nests_never_merge_across_a_dependency():
    def shifted(x):
        x[1:] += x[:-1]

    assert len(nests(lambda x: x - x.sum(1)[::-1, None], (500, 600))) == 2
    assert len(nests(lambda x: x - x.sum(1), (600, 600))) == 2
    assert len(nests(shifted, (1000,))) == 2


def test_a_value_used_where_it_is_made_gets_no_memory():
    def softmax(x):
        e = np.exp(x - x.max(-1, keepdims=True))
        return e / e.sum(-1, keepdims=True)

    def adam(p, m, v, g):
        m += 0.1 * (g - m)
        v += 0.01 * (g * g - v)
        p -= 0.1 * m / (np.sqrt(v) + 1e-8)

    for plan in planned(softmax, (500, 600)), planned(adam, *[(500, 600)] * 4):
        assert (len(plan.steps), plan.scratch) == (1, [])


@pytest.mark.parametrize("target", [CPU, ckw.Target(("gpu", "portable"), compute_units=100)])
@pytest.mark.parametrize("axis", [None, 0, 1, 2, (0, 2)])
def test_a_reduction_never_stores_its_broadcast(target, axis):
    plan = planned(lambda a, b: ((a[:, None] - b) ** 2).sum(axis), (3000, 500), (2000, 500), target=target)
    assert temporaries(plan) < 3000 * 500


@pytest.mark.parametrize("features", [3, 8, 50])
def test_all_pairs_are_not_stored_between_two_reductions(features):
    def nearest(x, centres):
        return ((x[:, None] - centres) ** 2).sum(-1).argmin(1)

    def forces(x, centres):
        gaps = x[:, None] - centres
        return (gaps * ((gaps * gaps).sum(-1, keepdims=True) + 0.01) ** -1.5).sum(1)

    for function in nearest, forces:
        assert temporaries(planned(function, (30_000, features), (20_000, features))) <= 30_000 * (features + 8)


def test_dead_temporaries_share_memory():
    def chain(x):
        for _ in range(10):
            x = np.einsum("ij,jk", x, x)
        return x

    assert temporaries(planned(chain, (300, 300))) == 2 * 300 * 300


def test_bounds_checks_that_ranges_decide_are_dropped():
    def checks(function):
        return sum(
            len(node.indices) for nest in nests(function, (50, 60)) for node in nest.nodes if node.op is MicroOp.TEST
        )

    assert checks(lambda x: np.pad(x, 1)) == 4
    assert checks(lambda x: np.pad(x, 1)[1:-1, 1:]) == 1
    assert checks(lambda x: np.concatenate([x, -x])[50:]) == 0
    assert checks(lambda x: ckw.reindex(x, (25, 20), lambda i, j: (2 * i, 3 * j + 2))) == 0


def test_kernels_are_capped_in_size_and_arguments():
    def long(x):
        for step in iter(range(2000)):  # It is unrolled.
            x = x * step + 1
        return x

    assert all(len(nest.nodes) <= partition.MAX_NODES + 2 for nest in nests(long, (100,)))
    many = nests(lambda *arrays: sum(arrays), *[(100,)] * 300)
    assert len(many) < 10
    assert all(len(nest.reads) <= partition.MAX_LEAVES for nest in many)


def test_what_is_dearer_than_a_store_is_computed_once():
    assert len(nests(lambda x, row: x * (row + 1), (1000, 1000), (1000,))) == 1
    assert [work(nest) for nest in nests(lambda x, row: x * np.sin(row), (1000, 1000), (1000,))] == [
        ["sin"],
        ["multiply"],
    ]


def test_a_chain_of_stencils_stays_linear_in_size():
    def smooth(x):
        for _ in iter(range(30)):
            x = x[:-2] + x[1:-1] + x[2:]
        return x

    assert sum(len(nest.nodes) for nest in nests(smooth, (1000,))) < 30 * 60


def test_a_last_axis_of_three_does_not_waste_the_vector():
    for function in (lambda x, w: (x * w).sum(-1), np.multiply, lambda x, w: x.sum((0, 1))):
        assert planned(function, (300, 400, 3), (3,)).steps[0].vector.size > 1000


def test_explain_names_the_kernels_the_work_and_the_bytes():
    infos = [ckw.TensorInfo(np.float32, (512, 512))] * 2
    text = ckw.fuse(lambda a, b: np.exp(a + b)).explain(*infos)
    assert "became 1 kernel, moving 3 MiB with 0 B of temporaries" in text
    assert "add, exp" in text
    assert "a (1 MiB), b (1 MiB)" in text
