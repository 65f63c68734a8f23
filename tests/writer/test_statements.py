"""Variables, loops, conditionals, stages and raw code."""

import subprocess
import sys

import numpy as np
import pytest

import ckw
from tests.support import compute, info, writer


def test_reading_a_variable_takes_a_snapshot():
    def fibonacci(w):
        a, b = w.var(0), w.var(1)
        first = a + 0
        with w.loop(10):
            old = a + 0
            a.set(b)
            b += old
        return [first, a + 0, b + 0]

    assert compute(fibonacci) == [0, 55, 89]


def test_functions_that_change_nothing_still_take_a_snapshot():
    def program(w):
        v = w.var(np.uint8(5))
        before = [v.copy(), +v, v**1, abs(v), ckw.clip(v, 0, 255), ckw.round(v), round(v)]
        v += 1
        return before

    assert compute(program) == [5] * 7


def test_parts_of_variables(path):
    def program(make, x):
        v = make(x)
        v[1] += 100
        v[0, 2:19] = x[2, :17]
        v[:, 20] *= 2
        v[...] = v[::-1, ::-1] - v
        flags = make(x > 30)
        flags[1, :4] = True
        flags ^= v > 0
        return [v[...], flags[...]]

    x = np.arange(63, dtype=np.float32).reshape(3, 21)
    for ours, theirs in zip(compute(lambda w, tile: program(w.var, tile), x), program(np.copy, x), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_set_casts_like_assignment():
    def program(w, x):
        v = w.var(ckw.zeros(2, np.int8))
        v.set(x)
        return [v + 0]

    assert compute(program, np.array([2.9, -3.9], np.float32))[0].tolist() == [2, -3]


@pytest.mark.parametrize("unroll", [None, 4, True])
def test_loops_are_pythons_ranges(unroll):
    ranges = [(0, 10, 1), (3, 20, 4), (10, -5, -3), (5, 5, 1), (7, 2, 2), (2, 7, -1), (-9, -1, 2), (4, 5, 9)]

    def hashes(w, bounds):
        for number, static in enumerate(ranges):
            for chosen in (static, tuple(bounds[number]), (*static[:2], ckw.maximum(bounds[number, 2], 0))):
                total = w.var(0)
                with w.loop(*chosen, unroll=unroll) as k:
                    total.set(total * 3 + k)
                yield total + 0

    def expected(values):
        return sum(k * 3**power for power, k in enumerate(reversed(values)))

    wanted = [
        expected(range(*each) if positive or each[2] > 0 else ()) for each in ranges for positive in (True, True, False)
    ]
    assert compute(hashes, np.array(ranges, np.int32)) == wanted


def test_conditionals_while_break_and_return(path):
    @ckw.kernel
    def collatz(w, x, steps, kinds):
        i = w.grid(x.dim(0))
        n, count = w.var(x.load(i)), w.var(0)
        with w.if_(n == 0):
            w.return_()
        with w.while_(lambda: n != 1):
            with w.if_(count >= 20):
                w.break_()
            with w.if_(n % 2):
                n.set(3 * n + 1)
            with w.else_():
                n //= 2
            count += 1
        steps.store(count, i)
        with w.if_(count == 20):
            kinds.store(1, i)
        with w.elif_(x.load(i) > 9):
            kinds.store(2, i)
        with w.elif_(count > 5):
            kinds.store(3, i)
        with w.else_():
            kinds.store(4, i)

    steps, kinds = np.full((2, 5), -1)
    collatz(np.array([0, 1, 6, 27, 16], np.int32), steps, kinds)
    assert (steps.tolist(), kinds.tolist()) == ([-1, 0, 8, 20, 4], [-1, 4, 3, 1, 2])


def test_break_leaves_a_loop_over_edges():
    @ckw.kernel(fold=False)
    def prefix(w, x, out):
        total = w.var(0.0)
        with w.loop(-4, x.dim(0) + 4, 4) as k:
            tile = x.load(k, 4, fill=1)
            with w.if_((tile < 0).any()):
                w.break_()
            total += tile.sum()
        out.store(total, 0)

    x, out = np.ones(18, np.float32), np.zeros(1, np.float32)
    x[9] = -1
    prefix(x, out)
    assert out == 12


def test_a_guarded_division_stays_behind_its_guard():
    @ckw.kernel(fold=False)
    def divide(w, out, n):
        i = w.grid(out.dim(0))
        for column in range(2):
            with w.if_(n > 0):
                out.store(i // n, (i, column))
            w.comment("between")

    out = np.full((5, 2), -1)
    divide(out, 0)
    assert (out == -1).all()
    divide(out, 2)
    assert out.T.tolist() == [[0, 0, 1, 1, 2]] * 2
    body = divide.source(out, 2).split("__kernel")[1]
    assert body.index("/ n") > body.index("n > 0")


@pytest.mark.memory
@pytest.mark.parametrize("fold", [True, False])
def test_stages_run_in_order_through_scratch(fold, rng):
    @ckw.kernel(fold=fold)
    def total(w, x, out):
        partial = w.scratch(x.dtype, ckw.cdiv(x.dim(0), 8))
        with w.stage("chunks"):
            i = w.grid(partial.dim(0))
            partial.store(x.load(i * 8, 8).sum(), i)
        with w.stage("finish"):
            result = w.var(ckw.zeros((), x.dtype))
            with w.loop(partial.dim(0)) as k:
                result += partial.load(k)
            out.store(result, 0)

    for size in (0, 1, 100):
        x, out = rng.integers(0, 9, size), np.ones(1, np.int64)
        total(x, out)
        assert out == x.sum()


def test_raw_code_and_its_effects(path):
    @ckw.kernel
    def bump(w, x, source, out):
        i = w.grid(x.dim(0))
        before = x.load(i)
        t = w.var(source.load((i, 0), 4))
        old = t.sum()
        w.raw(
            """
            const float t = {{ source | read_only }}[{{ i * source.stride(0) }}];
            {% for _ in range(times) %}
            {{ x }}[{{ i }}] += t;
            {% endfor %}
            if (t >= 0) { {{ v }} *= {{ before + 1 }}; }
            """,
            x=x, source=source, i=i, v=t, before=before, times=2,
        )  # fmt: skip
        out.store(ckw.stack([before, x.load(i), old, t.sum()]), (i, 0))

    x, source, out = np.ones(2, np.float32), np.arange(8, dtype=np.float32).reshape(2, 4), np.zeros((2, 4), np.float32)
    source.flags.writeable = False
    bump(x, source, out)
    assert out.tolist() == [[1, 1, 6, 12], [1, 9, 22, 44]]


HOSTILE = [
    "*/ int x;",
    "%s %n",
    '"quoted"',
    "{{ 7 * 7 }} {0}",
    "trigraph ??/",
    "two\nlines",
    "ends \\",
    "ends \\ ",
    "größe\r\0",
]


def test_text_in_comments_and_names_stays_text():
    w = writer(HOSTILE[0])
    out = np.zeros(len(HOSTILE), np.int32)
    target = w.tensor(HOSTILE[1], info(out))
    i = w.grid(1)
    for number, text in enumerate(HOSTILE):
        w.comment(text)
        target.store(w.let(text, target.load(number) + 1 + i), number)
    kernel = w.emit()
    ckw.launch(kernel, out)
    assert (out == 1).all()
    assert "// {{ 7 * 7 }} {0}" in kernel.source


def test_printed_text_stays_text():
    script = f"""
import numpy as np, ckw
w = ckw.KernelWriter("speak")
for text in {HOSTILE[:-1]!r} + ["größe"]:
    w.print(text)
n = w.scalar("n", np.uint64)
w.print("tiles:", ckw.arange(4).reshape(2, 2), ckw.array([0.5, 2], np.float16), n, np.int8(-3), True)
ckw.launch(w.emit(), 2**63)
ckw.context().finish()
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout.decode()
    assert printed == "\n".join([*HOSTILE[:-1], "größe", f"tiles: [[0, 1], [2, 3]] [0.5, 2] {2**63} -3 1", ""])


@pytest.mark.parametrize("title", ["kernel", "main", "dot", "größe", "2d"])
def test_any_name_builds(title):
    names = [
        "kernel",
        "local",
        "half",
        "max",
        "main",
        "größe",
        "x_dim0",
        "x_ptr",
        "float4",
        "M_PI",
        "NAN",
        "__x",
        "exp",
        "vload4",
        "",
        "日本",
    ]
    w = writer(title)
    x = w.tensor("x", ckw.TensorInfo(np.float32, (None,)))
    for number, name in enumerate(names):
        x.store(ckw.exp(w.let(name, w.scalar(name, np.float32) * x.load(number))) * 0 + number, number)
    data = np.zeros(len(names), np.float32)
    ckw.launch(w.emit(), data, *range(len(names)))
    assert data.tolist() == list(range(len(names)))


def test_a_variables_name_may_be_reused_where_that_means_the_same():
    @ckw.kernel
    def reuse(w, out):
        total, k = w.var(1), w.var(5)
        total += k
        with w.loop(3) as k:
            total += k
        with w.if_(total > 0):
            total = total * 2
            out.store(total, 0)

    out = np.zeros(1, np.int64)
    reuse(out)
    assert out[0] == 18


def test_variables_that_start_as_ints_wrap_as_int64_does():
    def checks(value):
        return [(value + value) // 2, (value + value + value) % 7, value + 0x7E3779B97F4A7C15 > value]

    def grow(w):
        value = w.var(3)
        with w.loop(61):
            value += value
        return checks(value)

    assert compute(grow) == [each.item() for each in checks(np.int64([3 << 61]))]
