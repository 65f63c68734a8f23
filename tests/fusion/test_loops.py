"""Loops that are kept as loops, and those that cannot be."""

import dataclasses
import itertools
import math
import types

import numpy as np
import pytest

import ckw
from ckw.fusion.graph.steps import Assign, Check, Let, Repeat
from tests.fusion.flows import agrees, count, traced_steps
from tests.fusion.interpreted import interpreting

rng = np.random.default_rng(0)
X, Y, A = rng.random(40), rng.random(40, np.float32), rng.random((20, 20)) + 20 * np.eye(20)
INTS, BYTES = rng.integers(-20, 40, 40), rng.integers(0, 256, 40, np.uint8)
KEPT = []


def kept(*args):
    return lambda function: KEPT.append(pytest.param(function, args, id=function.__name__)) or function


@kept(Y)
def a_python_zero_takes_the_dtype_of_what_is_added(x):
    total = 0
    for value in x:
        total += value
    return total


@kept(X)
def python_numbers_stay_python_numbers(x):
    t, steps, odd, z = 0.0, 0, False, 1j
    for i in range(len(x)):
        x[i] *= math.sin(t) + i / 3 + z.imag
        t, steps, odd, z = t + 0.1, steps + i % 3, not odd, z * 1j
    return t, steps, odd, z, i


@kept(X, Y)
def reversed_enumerate_and_zip(x, y):
    for i, (a, b) in enumerate(zip(reversed(x[:30]), y, strict=False), 2):
        y[i - 2] = a * b + i
    for i in reversed(range(3, 38, 2)):
        x[i] += x[i + 2]


@kept(A)
def rows_are_views(a):
    for row in a:
        row /= row.sum()
    for i, j in itertools.product(range(20), range(1, 20)):
        a[i, j] += a[i, j - 1]
    for i, j in np.ndindex(a.shape):
        a[i, j] *= i - j


@kept(A)
def cholesky(a):
    for i in range(len(a)):
        for j in range(i):
            a[i, j] = (a[i, j] - a[i, :j] @ a[j, :j]) / a[j, j]
        a[i, i] = np.sqrt(a[i, i] - sum(a[i, k] ** 2 for k in range(i)))


@kept(X / 50)
def durbin(r):
    y, alpha, beta = np.empty_like(r), -r[0], 1.0
    y[0] = -r[0]
    for k in range(1, len(r)):
        beta *= 1 - alpha * alpha
        alpha = -(r[k] + np.dot(np.flip(r[:k]), y[:k])) / beta
        y[:k] += alpha * np.flip(y[:k])
        y[k] = alpha
    return y


@kept(rng.random((20, 20)), X[:20])
def elimination_with_pivots(a, b):
    for k in range(len(a)):
        p = k + np.argmax(np.abs(a[k:, k]))
        if p != k:
            row = a[k].copy()
            a[k] = a[p]
            a[p] = row
            b[k], b[p] = b[p], b[k]
        a[k + 1 :] -= np.outer(a[k + 1 :, k] / a[k, k], a[k])


@kept(X, np.sort(rng.integers(0, 41, 25)), INTS)
def bounds_from_data(x, starts, columns):
    out = np.zeros(len(starts) - 1)
    for r in range(len(out)):
        part = slice(starts[r], starts[r + 1])
        out[r] = x[part] @ x[columns[part]]
        for k in range(starts[r], starts[r + 1]):
            out[r] += x[k]
    return out


@kept(X)
def negative_indices_wrap_and_slices_are_cut_short(x):
    out = np.zeros(40)
    for i in range(40):
        out[i] = x[i - 3] + x[(i + 1) % 40] + x[i - 2 : i + 5].sum() + x[max(i - 2, 0) : min(i + 3, 40)].mean()
        out[-i - 1] += x[i::-3].sum() + len(x[i // 2 : i : 2])
    return out


@kept(X)
def an_index_that_runs_off_the_end(x):
    for i in range(40):
        x[i] = x[i + 1]


@kept(X, INTS * 2)
def an_index_from_data_that_is_outside(x, at):
    for i in at:
        x[i] += 1


@kept(X)
def the_maximum_of_nothing(x):
    for i in range(40):
        x[i] = x[:i].max()


@kept(X)
def lengths_that_differ(x):
    for i in range(2, 30):
        x[:i] += x[i : 2 * i]


@kept(X)
def break_continue_and_else(x):
    found = []
    for limit in (0.5, 2.0):
        last = -1
        for i in range(len(x)):
            if x[i] < 0.2:
                continue
            if i > 5 and x[i] > limit:
                break
            last = i
            x[i] *= 0.9
        else:
            last = -last
        found.append((last, i))
    return found


def first_above(x, limit):
    for i in range(len(x)):
        for j in range(i):
            if x[i] + x[j] > limit:
                return i, j
    return -1, -1


@kept(X)
def an_early_return_from_a_helper(x):
    return first_above(x, 1.7), first_above(x, 3)


@kept(X, 1e-6)
def newton(x, tolerance):
    root, steps = np.ones_like(x), 0
    while np.abs(root * root - x).max() > tolerance:
        root = (root + x / root) / 2
        steps += 1
    return root, steps


@kept(INTS + 21)
def a_while_for_each_element(starts):
    out = np.zeros(len(starts), np.int32)
    for i, n in enumerate(starts):
        while True:
            if n == 1:
                break
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            out[i] += 1
    return out


@kept(X)
def insertion_sort(x):
    for i in range(1, len(x)):
        key, j = x[i], i - 1
        while j >= 0 and x[j] > key:
            x[j + 1] = x[j]
            j -= 1
        x[j + 1] = key


@kept(BYTES)
def crc(data):
    value = 0xFFFF
    for byte in data:
        value ^= int(byte)
        for _ in range(8):
            value = (value >> 1) ^ 0x8408 if value & 1 else value >> 1
    return value


@kept(X, X[::-1].copy(), 21)
@kept(X, X[::-1].copy(), 20)
def swapped_arguments(u, v, steps):
    for _ in range(steps):
        v[1:-1] = (u[2:] + u[:-2]) / 2
        u, v = v, u
    u[0] = 5
    return u + 0


@kept(X)
def arrays_that_trade_names_until_they_converge(u):
    older, new = u.copy(), np.zeros_like(u)
    while np.abs(older - new).max() > 0.2:
        new[1:-1] = (u[2:] + u[:-2] + older[1:-1]) / 4
        older, u, new = u, new, older
    return u + 0


@kept(X)
def the_first_round_writes_the_argument(u):
    for _ in range(30):
        u[0] += 1
        u = np.roll(u, 1) * 0.5
    return u


@kept(Y, X)
def what_is_carried_changes_its_form_once(y, x):
    before, total = None, 0
    for i in range(30):
        y = y + x * i
        if before is not None:
            total = total + (y - before)
        before = y
    return total


@kept(X, X)
def containers_and_objects_carry_arrays(x, v):
    state, weights, box, calls = (x, v), {"w": [x + 1, v * 2]}, types.SimpleNamespace(t=0.0), 0

    def force(x):
        nonlocal calls
        calls += 1
        return -x

    for _ in range(30):
        pieces = []
        pieces.append(state[1] + 0.1 * force(state[0]))
        state = state[0] + 0.1 * pieces[0], pieces[0]
        weights["w"][0] = weights["w"][0] - state[0]
        box.t += 0.5
    return state, weights["w"][0], box.t, calls


@kept(X)
def a_value_from_before_is_not_overwritten(x):
    twice, first = x * 2, x[0]
    for i in range(40):
        old = x[i - 1] if i else first
        x[i] = twice[39 - i]
        x[0] += old
    return twice, first


@kept(A)
def tables_that_the_function_makes(a):
    shifts, flags = np.array([0, 1, -1]), np.zeros(2)
    for _ in range(30):
        scratch = np.ones(3)
        for k in range(3):
            scratch[k] += k
            a[k] = np.roll(a[k], shifts[k]) * scratch[k] / 3
        if flags[0] > 3:
            a += 1
        flags[0] += 1


@kept(X)
def builtins_over_generators(x):
    best = max(x[i] - x[i - 1] for i in range(1, 40) if x[i] < 0.9)
    return best, any(v > 0.9 for v in x), all(v > 0.1 for v in x), sum(x), min(x), sum([i * v for i, v in enumerate(x)])


@kept(X, INTS)
def counters_as_operands(x, n):
    weights, at, total = [0.5, 2.0, 3.0, 1.0, 4.0], 0, 0.0
    for i, scale in enumerate([0.1 * each for each in range(70)]):
        if i not in (1, 2) and i in range(0, 60, 3):
            x[[i % 40, 0]] += weights[i % 5] * scale + (x, -x)[i % 2][3].item()
        total += np.append(x[: i % 7], np.arange(at % 5)).sum() + np.diag(np.outer(x, x), i - 5).sum() + (n != i).sum()
        at += 2
    return total, at


@kept(X[:3])
def a_trajectory_in_lists(y):
    ys, times = [y], [0]
    for _ in range(50):
        ys.append(ys[-1] + 0.1 * np.sin(ys[-1]) * len(ys))
        times.append(times[-1] + 0.5)
    ys.append(y * 2)
    return np.array(ys), np.stack(ys, 1), np.concatenate(ys), np.hstack(ys), ys[3], times, max(times), np.mean(times)


@kept(X)
def some_items_are_appended(x):
    peaks, pairs = [], []
    for i in range(1, 39):
        if x[i - 1] < x[i] > x[i + 1]:
            peaks.append(i)
        for j in range(i):
            if abs(x[i] - x[j]) < 0.01 and pairs:
                pairs.append(x[j] + pairs[-1])
            elif j == 5:
                pairs.append(x[j])
    return peaks, x[peaks], sum(x[i] for i in peaks), np.array(pairs), len(pairs)


@kept(X)
def a_history_of_unknown_length(x):
    errors = []
    while (error := np.abs(x).max()) > 1e-3:
        errors.append(error)
        x = x * 0.97
    return errors


@kept(A)
def comprehensions(a):
    return np.array([np.array([a[i, :j].sum() * i for j in range(20)]) for i in range(20)]), [
        v for v in a[0] if v > 0.5
    ]


def first_index(x, limit):
    for i in range(len(x)):
        if x[i] > limit:
            return i
    return None


@kept(A, 0.1)
@kept(A, 1e-9)
def none_until_something_is_found(a, limit):
    best, where = None, None
    for i, row in enumerate(a):
        if row.min() < limit and (best is None or row.sum() > best.sum()):
            best, where = row.copy(), (i, row.argmin())
    found = first_index(a[0], 100 * limit)
    return best, where, found, -1 if found is None else found * 2, not found


@kept(X)
def using_what_is_still_none(x):
    return first_index(x, 2) + 1


@kept(X * 3)
def arrays_that_shrink(z):
    at, steps = np.arange(40), np.zeros(40, int)
    for i in range(30):
        if not len(z):
            break
        z = z * 1.2
        steps[at[z > 4]] = i
        z, at = z[z <= 4], at[z <= 4]
    return steps, z


@kept(X + 1j * X[::-1])
def complex_parts(z):
    for i in range(1, 40):
        z.real[i] = abs(z[i - 1]) / 2
        z[i] *= complex(1, i / 40)


@kept(X)
def errors_that_python_raises(x):
    for i in range(40):
        x[i] = 1 / (i - 30)


@kept(X)
def a_number_outside_a_functions_domain(x):
    for i in range(40):
        x[i] = math.sqrt(x[i] - 0.1)


@kept(BYTES)
def a_counter_that_the_dtype_cannot_hold(x):
    for i in range(40):
        x[i] = i * 8


@kept(X)
def the_functions_own_error(x):
    for i in range(40):
        assert x[i] >= 0, f"element {i} is {x[i]:.2f}"
        if x[i] > 0.9:
            raise KeyError(f"element {i}")
        x[i] = 0


@kept(X)
def progress_is_not_printed(x):
    for i in range(1000):
        x *= 1.001
        if i % 100 == 0:
            print(f"{i}: {x.sum():.3f}")


@pytest.mark.parametrize(("function", "args"), KEPT)
def test_a_loop_is_kept(function, args, capsys):
    found = traced_steps(function, *args)
    assert count(Repeat, found) and count(Assign, found) < 40
    assert "traced" not in capsys.readouterr().out


@pytest.mark.thorough
@pytest.mark.parametrize(("function", "args"), KEPT)
def test_a_kept_loop_runs_on_the_device(function, args, path):
    agrees(function, *args)


def test_ranges_that_are_proven_need_no_checks():
    found = traced_steps(cholesky, A)
    assert (count(Repeat, found), count(Check, found), count(Let, found)) == (3, 0, 0)


def test_a_length_from_data_that_no_round_changes_is_found_once():
    def spread(at, x):
        for _ in range(30):
            x = np.bincount(at, x, len(x)) - x
        return x

    found = traced_steps(spread, abs(INTS), X)
    assert {type(each) for each in found[[*map(type, found)].index(Repeat) + 1 :]} == {Assign}
    traced_steps(spread, abs(INTS) + 5, X)


def test_an_int_that_grows_evenly_is_a_counter():
    def fill(x):
        at = 1
        for i in range(19):
            x[at] = i
            at += 2

    assert [type(each) for each in traced_steps(fill, X)] == [Repeat, Assign]


def test_other_counts_and_sizes_share_a_trace():
    fused = ckw.fuse(swapped_arguments)
    with interpreting() as traces:
        for size, steps in [(30, 20), (31, 22), (32, 40), (39, 2), (33, 3), (20, 51)]:
            agrees(swapped_arguments, X[:size], X[-size:], steps, fused=fused)
        assert traces.call_count == 3
        agrees(swapped_arguments, X, X, 0, fused=fused)


def short(x):
    for k in range(3):
        for j in range(3):
            x = x * 0.5 + k * j
    return x


def of_python_numbers(x):
    table, size = np.zeros(40), 1
    for i in range(40):
        table[i] = math.factorial(i % 5)
    while size < 30:
        size *= 2
    return x[:size] * table[:size]


def appends_pairs(x):
    rows = []
    for i in range(30):
        rows.append((x * i, i))
    return rows


def appends_what_it_goes_on_to_write(x):
    rows = []
    for _ in range(30):
        x += 1
        rows.append(x)
    return np.array(rows)


def sorts_its_list(x):
    rows = [x * i for i in range(30)]
    rows.reverse()
    return rows[0]


def looks_up_by_name(x):
    scales = {f"w{i}": i + 1 for i in range(20)}
    for i in range(30):
        x = x * scales.get(f"w{i}", 0.5)
    return x


def halves(x):
    x = x[:32]
    while len(x) > 1:
        x = x[::2] + x[1::2]
    return x


def needs_the_count_afterwards(x):
    k = 0
    for i in range(30):
        x, k = x + 1, k + i % 2
    return x * {15: 2.0}[k]


def advances_an_iterator(x):
    scales = iter(range(100))
    for _ in range(30):
        x = x + next(scales)
    return x


def catches_an_index_error(x):
    for i in range(40):
        try:
            x[i] += x[i + 1]
        except IndexError:
            x[i] = 0


def carries_a_view_of_what_it_writes(x):
    before = x[:2]
    for i in range(1, 20):
        x[2 * i - 1 : 2 * i + 1] += 1
        x[2 * i : 2 * i + 2] += before
        before = x[2 * i : 2 * i + 2]


@pytest.mark.parametrize(
    "function",
    [
        *(short, of_python_numbers, appends_pairs, looks_up_by_name, halves, needs_the_count_afterwards),
        *(appends_what_it_goes_on_to_write, sorts_its_list),
        *(advances_an_iterator, catches_an_index_error, carries_a_view_of_what_it_writes),
    ],
)
def test_a_loop_is_unrolled(function):
    assert not traced_steps(function, X)


def test_arguments_that_overlap_are_followed():
    def shift(a, b):
        for i in range(30):
            a[i] = b[i] + 1

    ours, theirs, fused = X.copy(), X.copy(), ckw.fuse(shift)
    with interpreting():
        fused(X[1:].copy(), X[:-1].copy())
        fused(ours[1:], ours[:-1])
    shift(theirs[1:], theirs[:-1])
    np.testing.assert_array_equal(ours, theirs)


def test_a_long_loop_that_cannot_be_kept_is_refused_with_its_reason():
    rounds = []

    def noisy(x):
        for i in range(10**6):
            x = x + rng.normal()
            rounds.append(i)
        return x

    with pytest.raises(ckw.TraceError, match=r"(?s)calls .*normal.*x = x \+ rng.*for i in range\(10\*\*6\)"):
        ckw.fuse(noisy)(X)
    assert rounds == list(range(len(rounds))) and len(rounds) < 5


def test_an_int_that_outgrows_64_bits_is_an_error():
    def product(x):
        total = 1
        for value in x:
            total *= int(value) + 2
        return total

    with interpreting(), pytest.raises(OverflowError, match="64 bits"):
        ckw.fuse(product)(BYTES)


def test_a_gradient_goes_through_a_counted_loop():
    def loss(x):
        for _ in range(30):
            x = x * 1.1
        return x.sum()

    with interpreting():
        np.testing.assert_allclose(ckw.grad(loss)(X), np.full(40, 1.1**30))
        with pytest.raises(ckw.TraceError, match="gradient"):
            ckw.grad(lambda x: newton(x, 1e-3)[0].sum())(X)


def test_a_device_without_float64_unrolls_a_loop_that_would_need_it(monkeypatch):
    def ramp(x):
        for i in range(30):
            x = x + 0.1 * i
        return x

    context = ckw.context()
    monkeypatch.setattr(context, "target", dataclasses.replace(context.target, float64=False))
    assert not traced_steps(ramp, Y)
    assert count(Repeat, traced_steps(a_python_zero_takes_the_dtype_of_what_is_added, Y))


def factorials(x, n):
    total, factorial = 0, 1
    for k in range(1, n):
        factorial *= k
        x[0] += 1
        total = total + x**k / factorial
    return total


def halves(x, n):
    for k in range(n):
        x = x + 2 ** (25 - k) + abs((25 - k) ** 0.5) + 1 / (1 << 3 * k)
    return x


@pytest.mark.parametrize("function", [factorials, halves])
def test_python_computes_the_numbers_that_the_device_cannot(function):
    fused = ckw.fuse(function)
    with interpreting():
        for n in 30, 18, 30, 31:
            agrees(function, X, n, fused=fused)
        with pytest.raises((OverflowError, ValueError), match="64 bits|power"):
            fused(X.copy(), 10**6)


def test_a_call_that_has_acted_is_not_made_again():
    log = []

    def logged(x):
        ckw.on_host(log.append, x[0])
        return factorials(x, 30)

    with interpreting(), pytest.raises(OverflowError, match="64 bits"):
        ckw.fuse(logged)(X.copy())
    assert len(log) == 1


def test_whether_a_carried_array_is_still_the_first():
    def function(x):
        y = x
        for _ in range(50):
            y = y + 5 if y is x else y * 0.99
        return y

    assert not count(Repeat, traced_steps(function, X))


def scaled(x):
    for k in range(10**9):
        yield x * k


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sum(scaled(x)),
        lambda x: sum(x[i] * x[j] for i in range(len(x)) for j in range(i)),
        lambda x: list(map(lambda value: value * 2, x)),  # noqa: C417
    ],
)
def test_loops_that_are_no_statements_have_the_same_limit(function):
    with pytest.raises(ckw.Error, match=r"(?s)too long to be unrolled.*with `for` statements.*test_loops"):
        ckw.fuse(function)(np.ones(10**6))


@pytest.mark.parametrize("key", [np.s_[::-1], np.s_[-3:], np.s_[1:], np.s_[:0], np.s_[2:99:2]], ids=str)
@pytest.mark.parametrize("limit", [0.5, 2])
def test_a_slice_of_a_list_that_has_grown(key, limit):
    def function(x):
        found, rows = [-1], [x[:2] * 1]
        for i in range(len(x)):
            if x[i] > limit:
                found.append(i)
                rows.append(x[:2] * i)
        return found[key], sum(found[key]), rows[key]

    traced_steps(function, X)


def test_a_list_whose_items_settle_late():
    def adaptive(y):
        t, h, times = 0, 0.1, [0]
        while t < 3:
            error = abs(y[0] * h)
            if error < 0.1:
                t += h
                times.append(t)
            h *= min(2, max(0.2, 0.9 * (0.1 / error) ** 0.5))
        return np.array(times)

    assert count(Repeat, traced_steps(adaptive, X))
