"""Small programs in which loops, branches and sizes meet awkwardly. The named ones once failed."""

from pathlib import Path

import pytest

from tests.fusion.random_flow.cases import Call, Case
from tests.fusion.random_flow.trial import judge, way

PROGRAMS = {
    "a bound that is the least of a varying number and another": "return B[min(k, 1)], A[: max(m, 0)]",
    "the type of a maximum that follows its values": "return z * max(k * 0.5, 1)",
    "a short generator with a traced filter": "return sum(a[g] for g in range(3) if b[g] > 0)",
    "a bad index in a loop that may have no rounds": "for i in range(q[1], 1):\n    a += A[:, 99]",
    "a loop with a break and a count from data": "for i in range(q[2]):\n    if a[i]: break\n    b[i] = 1\nc += 1",
    "scans of nothing": "v = z[b > 9]\nreturn tuple(x.accumulate(v) for x in (np.minimum, np.fmax, np.bitwise_and))",
    "updating a made array by a number": "v = np.ones((3, 2))\nv[1] += k\nnp.add(v, k, out=v)\nreturn v",
    "rolling what a mask leaves": "return np.roll(a[b > 1], 2), np.roll(a[b > 9], k), np.roll(A[q[1] :], z[0], 0)",
    "an axis of one element that is written in a loop": "for i in range(n):\n    A.T[m - 1 :] = 1",
    "a loop over the places of a mask": "for i, j in zip(*np.nonzero(B > 3)):\n    B[i, j] = i - j",
    "repeating by a count from data": "return np.repeat(c, np.argmax(a)), np.repeat(A, z[0], 0)",
    "a return from a loop that swaps": "for t in range(n):\n    A[1] = t\n    A, B = B, A\n    if a[t] > 2: return 1",
    "returning an array that is swapped": (
        "for t in range(30):\n    b[1:] = a[:-1] + 1\n    a, b = b, a\n    if a.sum() > 9 * k: return a\nreturn b"
    ),
    "a return from a loop inside one that swaps": (
        "while a[0] < 20:\n    b[:] = a + 1\n    a, b = b, a\n    for i in range(n):\n"
        "        if a[i] > 12 + 3 * z[0]: return i\n    if b[1] > 17: break\nelse:\n    c += 1\nreturn -1"
    ),
    "a swap that only a return ends": "while True:\n    b[:] = a + 1\n    a, b = b, a\n    if a[0] > 9: return b[1]",
    "a continue inside two tests": (
        "s = 0.5\nfor i in range(n):\n    if i:\n        if a[i] > 0: continue\n    s = a[i]\nreturn s"
    ),
    "a continue in the else of an inner loop": (
        "s = -1\nfor i in range(n):\n    for j in range(m):\n        if A[i, j] > 3: break\n    else:\n"
        "        continue\n    s = i\nreturn s"
    ),
    "a sort of a part, inside an inner loop": (
        "for j in range(m):\n    for i in range(n):\n        while C.max() > 1:\n"
        "            A[i::2, j] = np.maximum(np.sort(z[i::2]), 1)\n            C[...] = 1"
    ),
    "a step that an array decides, which the loop then writes": (
        "v, i = 2 * np.arange(n), -1\nwhile True:\n    i += 1 + int(v[-1]) % 2\n    if i >= n: break\n"
        "    a[i] = v[i]\n    v[n - i :] = 1"
    ),
    "a write that a counter takes outside": "for i in range(0, n, 3):\n    C[2 * i], C[max(i - 1, 0)] = i, 1",
}
# These failed only in the kernels, or in what drives them.
BUILT = {
    "a result whose start is found by a loop": "lo = 0\nwhile lo < n and q[lo] < k:\n    lo += 1\nreturn q[lo:]",
    "a product after a check": "for i in range(n):\n    C[i] = a = (B @ A[p[i]] + a) % 3",
    "flattening a transposed part": "for i in range(n):\n    a[i] = np.outer(b[:i], c).T.reshape(-1)[::2].sum()",
    "an array that is last made in a loop": "for i in range(m):\n    v = a[a > i]\n    if v.size < 2: break\nreturn v",
}
# More bodies, between blank lines: aliases, changing lengths, and loops that only look independent.
AWKWARD = (Path(__file__).parent / "random_flow" / "awkward.txt").read_text().split("\n\n")
SIZES = [(5, 4), (5, 4), (7, 3), (9, 9), (4, 6), (4, 6)]


def case_of(text, sizes=SIZES):
    lines = ["def f(a, b, c, A, B, C, z, p, q, k):", "n, m = A.shape", *text.splitlines()]
    calls = [Call(("float64",) * 6, 0, n, m, data) for data, (n, m) in enumerate(sizes)]
    return Case("\n    ".join(lines), tuple(calls), 0, "much work")


@pytest.mark.parametrize("name", PROGRAMS)
def test_its_steps_give_numpys_results(name):
    with way("interpreted"):
        verdict = judge(case_of(PROGRAMS[name]))
    assert verdict.outcome == "agreed", verdict.details


def test_arguments_that_swap_under_a_test_are_refused_without_unrolling_the_loop():
    text = "for t in range(10**6):\n    b[:] = a[::-1] / 2\n    if b.max() < a.max():\n        a, b = b, a"
    with way("interpreted"):
        assert "as after a swap under an `if`" in judge(case_of(text)).details


@pytest.mark.thorough
@pytest.mark.parametrize("name", BUILT)
def test_its_kernels_give_numpys_results(name, path):
    verdict = judge(case_of(BUILT[name], [(9, 17)]))
    assert verdict.outcome == "agreed", verdict.details


@pytest.mark.thorough
@pytest.mark.parametrize("number", range(len(AWKWARD)))
def test_an_awkward_programs_steps_give_numpys_results(number):
    with way("interpreted"):
        verdict = judge(case_of(AWKWARD[number], SIZES[1:3]))
    assert verdict.outcome == "agreed", f"{AWKWARD[number]}\n{verdict.details}"


@pytest.mark.thorough
def test_a_shift_from_data_is_not_taken_to_overflow_at_other_sizes():
    verdict = judge(case_of("return np.roll(A, int(k + z[0]) % n, 0), A[int(z[1]) % n :].sum(0)", SIZES[1:3]))
    assert verdict.outcome == "agreed", verdict.details
