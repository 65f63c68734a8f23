"""Python functions, NumPy's factorisations and users' kernels between a fused function's own kernels."""

import copy
import functools

import numpy as np
import pytest
import scipy.fft
import scipy.linalg

import ckw
from tests.fusion.agree import agree, agree_at_each, floats, same, twin
from tests.fusion.interpreted import interpreting
from tests.fusion.test_steps import definite

thorough = pytest.mark.thorough


@pytest.fixture
def interpreted():
    with interpreting():
        yield


class Spy:
    """Keeps the arguments of each call."""

    def __init__(self, function):
        self.function, self.calls = function, []

    def __call__(self, *args):
        self.calls.append(copy.deepcopy(args))
        return self.function(*args)


def agree_with_spy(make, function, calls):
    """The function gets just the calls that it gets without the decorator."""
    ours, theirs = Spy(function), Spy(function)
    fused, plain = ckw.fuse(make(ours)), make(theirs)
    for args in calls:
        mine, others = [*map(twin, args)], [*map(twin, args)]
        same(fused(*mine), plain(*others))
        same(mine, others)
        same(ours.calls, theirs.calls)
    return fused


def test_outside_a_fused_function_it_only_calls():
    assert ckw.on_host(divmod, 7, 2) == (3, 1)
    with pytest.raises(ckw.ArgumentError, match="takes a function"):
        ckw.on_host(3)


def test_it_runs_once_for_each_call_and_shapes_may_depend_on_the_data():
    def make(host):
        return lambda x: ckw.on_host(host, x * 2)[::-1] + 1

    calls = [(np.array(each),) for each in ([1, 1, 2, 2], [3, 3, 4, 4], [1, 2, 3, 4], [5, 5, 5, 5])]
    fused = agree_with_spy(make, np.unique, calls)
    assert any("Spy runs on the host" in each for each in ckw.context().advisories)
    assert "call Spy on the host" in fused.explain(*calls[0])


def in_a_loop(host):
    def function(x, n):
        for step in range(n):
            y, top = ckw.on_host(host, x, step)
            x[1:] += y[:-1] / top
        return x.sum()

    return function


def in_a_branch(host):
    def function(x, n):
        for step in range(n):
            x = x * 0.9 + 1
            if x.sum() > 60 and step % 7 == 0:
                x = x - ckw.on_host(host, x, step)[0]
        return x

    return function


def on_both_sides(host):
    def function(x, n):
        if x.sum() > 0:  # noqa: SIM108
            y = ckw.on_host(host, x, n)[0]
        else:
            y = ckw.on_host(host, -x, n + 1)[0] * 2
        return y + 1

    return function


def in_a_while(host):
    def function(x, n):
        while x.max() < n:
            x = ckw.on_host(host, x, 1)[0] + abs(x) * 2
        return x

    return function


def for_its_effect(host):
    def function(x, n):
        for step in range(n):
            x += 1
            if step % 8 == 0:
                ckw.on_host(host, x, step)

    return function


def on_a_growing_part(host):
    def function(x, n):
        for step in range(1, 20):
            x[:step] += ckw.on_host(host, x[:step], step)[0] / n

    return function


@thorough
@pytest.mark.parametrize("make", [in_a_loop, in_a_branch, on_both_sides, in_a_while, for_its_effect, on_a_growing_part])
def test_in_loops_and_branches(make):
    x = floats(20, dtype=np.float64)
    fused = agree_with_spy(make, lambda x, step: (np.sort(x), step + 2.0), [(x, 30), (-x, 30), (x[:19], 40)])
    assert fused.explain(x, 30).count("call Spy") <= 2  # No loop is unrolled.


@thorough
def test_what_it_returns_may_change_between_calls():
    values = [np.float32([1, 2]), np.float64([1, 2]), np.ones((2, 2)), 3, np.int8(3), np.float32([1, 2])]
    fused = ckw.fuse(lambda x, at: x * ckw.on_host(values.__getitem__, at))
    for at, each in enumerate(values):
        same(fused(np.float32([3, 4]), at), np.float32([3, 4]) * each)


@thorough
def test_a_shape_that_follows_from_a_number():
    def make(host):
        def function(x):
            for _ in range(30):
                x = x / 2 + ckw.on_host(host, len(x))
            return x

        return function

    agree_with_spy(make, np.arange, [(np.ones(size),) for size in (5, 6, 7, 8, 5)])


@thorough
def test_closures_keywords_methods_and_writes():
    history = []

    def function(x, k, weights):
        y = x * 2
        ckw.on_host(history.append, y + 1)
        ckw.on_host(lambda part: part.sort(), x[2:])
        ckw.on_host(y.sort)
        found = ckw.on_host(lambda a: {"rolled": np.roll(a, k) * y, "name": "text", "count": len(a)}, x)
        total = ckw.on_host(functools.partial(np.sum, axis=0), weights["w"], keepdims=True)
        return found["rolled"] * found["count"] + total, found["name"]

    fused = ckw.fuse(function)
    for k in (1, 2, 3):
        x, weights = floats(9, seed=k), {"w": floats(3, 9, seed=k)}
        same(fused(ours := x.copy(), k, weights), function(theirs := x.copy(), k, weights))
        same([ours, history[-2]], [theirs, history[-1]])
    assert len(history) == 6


@thorough
def test_a_function_with_effects_of_its_own_has_them_once():
    def make(host):
        rng, state = np.random.default_rng(0), {"calls": 0}

        def function(x):
            state["calls"] += 1
            y = ckw.on_host(host, x + rng.integers(5, size=x.shape))
            for _ in range(20):
                x = ckw.on_host(np.sort, x)[::-1] + 1
            return y.sum() + state["calls"], x

        return function

    agree_with_spy(make, np.unique, [(np.arange(6),)] * 4)


@thorough
def test_an_error_on_the_host_leaves_the_arguments_unchanged():
    def function(a):
        for _ in range(20):
            a -= np.eye(3)
            a[0, 0] += np.linalg.cholesky(a)[0, 0] / 100

    fused, a = ckw.fuse(function), np.eye(3) * 10
    with pytest.raises(np.linalg.LinAlgError, match="not positive definite"):
        fused(a)
    same(a, np.eye(3) * 10)
    agree(function, np.eye(3) * 30)


def test_an_error_on_the_host_can_be_caught(interpreted):
    def function(a):
        try:
            return np.linalg.cholesky(a)
        except np.linalg.LinAlgError:
            return a

    agree_at_each(function, [(np.eye(3) * 4,), (-np.eye(3),), (np.eye(3) * 9,)])


def _changes_a_list(x):
    found = []
    ckw.on_host(found.append, x)
    return found


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (_changes_a_list, "changed a list"),
        (lambda x: ckw.on_host(lambda _: object(), x), "must return arrays, numbers or None"),
        (lambda x: ckw.on_host(lambda a: a.astype(str), x), "dtype <U"),
        (ckw.grad(lambda x: ckw.on_host(np.sin, x).sum()), "gradient through np.sin"),
        (lambda x: np.linalg.inv(x[:, :2]), "must be square"),
        (lambda x: np.linalg.solve(x, x[0, :2]), r"size 2 is different from 3"),
    ],
)
def test_mistakes(function, message):
    with pytest.raises(ckw.Error, match=message):
        ckw.fuse(function)(np.eye(3))


la = np.linalg
LIBRARY = [
    *(la.inv, la.pinv, la.cholesky, la.qr, la.svd, la.svdvals, la.eigh, la.eigvalsh, la.det, la.slogdet, la.cond),
    *(la.matrix_rank, np.fft.fft, np.fft.ifft2, np.fft.fftn, np.fft.hfft, np.fft.irfft, np.fft.irfftn, np.fft.fftshift),
    lambda a: la.solve(a, a[0, 0]),
    lambda a: la.solve(a[0], a[..., :1]),
    lambda a: la.qr(a[..., :3], "complete").Q,
    lambda a: la.qr(a[..., :3, :], mode="r"),
    lambda a: la.svd(a[..., 1:], full_matrices=False),
    lambda a: la.svd(a[0, 1:], compute_uv=False),
    lambda a: la.pinv(a[..., 2:], rcond=1e-5),
    lambda a: la.det(a[0]),
    lambda a: la.det(a[0, :0, :0]),
    lambda a: la.matrix_power(a, -2),
    lambda a: [la.norm(a, order, (0, 2), keepdims) for order in (2, -2, "nuc") for keepdims in (False, True)],
    lambda a: la.norm(a[0], 2),
    lambda a: np.fft.rfft(a.real, 9, 1, "ortho"),
    lambda a: np.fft.rfft2(a.real),
    lambda a: np.fft.ihfft(a.real, axis=0),
    lambda a: np.fft.irfft2(a, (3, 7)),
    lambda a: np.fft.fftn(a, (2, 6, 4), (0, -1, 0)),
    lambda a: np.fft.ifftshift(a, 1),
    lambda a: np.fft.fft(a, out=np.empty(a.shape, np.result_type(a, 1j))),
]


@pytest.mark.parametrize("dtype", [np.float32, np.complex128, np.int64])
@pytest.mark.parametrize("at", range(len(LIBRARY)))
def test_numpys_factorisations_and_transforms(interpreted, at, dtype):
    calls = [(np.stack([definite(size, dtype), definite(size, dtype) * 2]),) for size in (5, 6, 4, 7)]
    agree_at_each(lambda a: LIBRARY[at](a), calls, 10)


@thorough
@pytest.mark.parametrize(
    "function",
    [
        lambda a: la.eig(a + 1),
        lambda a: la.lstsq(a[:, :2] * 2, a[0]),
        lambda a: la.tensorinv(a.reshape(4, 2, 2) + np.eye(4).reshape(4, 2, 2), 1),
        lambda a: scipy.linalg.lu_solve(scipy.linalg.lu_factor(a + np.eye(4)), a[0]),
        lambda a: scipy.fft.dct(scipy.linalg.expm(a), norm="ortho"),
    ],
)
def test_those_whose_results_depend_on_the_data(function):
    turning = np.roll(np.eye(4), 1, 0) * 3
    agree_at_each(function, [(definite(4),), (turning,), (definite(4),), (np.ones((4, 4)),)], 100)


def test_transforms_that_ignore_their_out_still_give_results():
    agree(lambda a: [each(a) for each in (np.fft.ifft2, np.fft.fft2, np.fft.ifftn)], definite(4), loosen=10)


@thorough
def test_a_spectral_solver_on_the_host_and_on_the_device():
    def function(u, a):
        k = np.fft.rfftfreq(len(u))
        for step in range(1, 30):
            u = np.fft.irfft(np.fft.rfft(u - u**3 / 50) * np.exp(-k * k), len(u))
            u[:step] += la.solve(a[:step, :step], u[:step]) * abs(la.eigvals(u[:4].reshape(2, 2))).max()
        return u

    u, a = floats(64, dtype=np.float64), definite(30)
    fused = agree(function, u, a, loosen=100)
    same(fused(ckw.to_device(u), ckw.constant(a)).get(), function(u, a), 100)


@ckw.kernel
def axpy(w, x, y, factor, *, SHIFT=0):
    i = w.grid(x.dim(0))
    y.store(y.load(i) + x.load(i) * factor + SHIFT, i)


SCALE = ckw.SourceKernel(
    "kernel void scale(global float *x, float by) { x[get_global_id(0)] *= by; }",
    "scale",
    arguments={"x": ckw.TensorInfo("float32", "n"), "by": "float32"},
    updates=["x"],
    grid=lambda x: x.shape,
)


@thorough
def test_a_kernel_writes_an_array_that_the_function_made():
    def function(x, factor):
        y = np.ones(x.shape, x.dtype)
        axpy(x * x, y, factor, SHIFT=1)
        return y.sum()

    agree_at_each(function, [(floats(40), 2.0), (floats(40, seed=1), 0.5)])


@thorough
@pytest.mark.parametrize("on_device", [False, True])
def test_kernels_in_a_loop_on_views_and_numbers(on_device):
    def function(a, x):
        for row in range(1, len(a)):
            axpy(a[row - 1], y=a[row], factor=x.max() / 8)
            SCALE(a[::-1, row], 1 / row)
            axpy(a[0], x, row)
        return x * 2

    fused, a, x = ckw.fuse(function), floats(20, 20), floats(20) / 100
    for _ in range(2):
        ours = [ckw.to_device(each) if on_device else each.copy() for each in (a, x)]
        got = [each.get() if on_device else each for each in (fused(*ours), *ours)]
        same(got, [function(*(theirs := [a.copy(), x.copy()])), *theirs], 10)
    assert "call axpy on the device" in fused.explain(a, x)
    assert not any("on the host" in each for each in ckw.context().advisories)
