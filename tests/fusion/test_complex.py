"""Fused functions of complex arrays."""

import numpy as np
import pytest

import ckw
from tests.fusion.agree import agree, agree_at_each, floats, same
from tests.traces import count_traces


def numbers(*shape, dtype=np.complex64, seed=0):
    return floats(*shape, 2, dtype=np.finfo(dtype).dtype, seed=seed).view(dtype)[..., 0].copy()


@pytest.mark.memory
def test_elementwise_work_is_one_kernel(path):
    agree(lambda z, x: np.where(x > 0, z * z.conj() + 2j, np.exp(1j * x) / z), numbers(5, 19), floats(19), kernels=1)


def test_complex_numbers_are_parameters():
    def function(x, c, d):
        return x * c + c.conjugate() * d - c.imag + np.sqrt(c)

    traces, x = count_traces(fused := ckw.fuse(function)), floats(9)
    for c in (1j, 2 - 3j, -0.5 + 0j):
        same(fused(x, c, np.complex64(c * c)), function(x, c, np.complex64(c * c)))
    assert len(traces) == 1


@pytest.mark.thorough
@pytest.mark.memory
def test_parts_are_views(path):
    def function(z, x):
        real = z.real[1:]
        z *= 2j
        z.imag[::2] = x[::2]
        z.T.real += real.sum(0)[:, None]
        made = np.zeros_like(z)
        made.imag = x
        return real + 0, made, z[0, 0].imag

    agree(function, numbers(4, 6), floats(4, 6))


def reductions(z):
    yield from (z.sum(), z.sum(0), z[:, :5].prod(1), z.mean(1), z.var(), z.std(0), z.max(1), z.min(), z.argmax(1))
    yield from (np.linalg.norm(z), np.linalg.norm(z, 1, 0), z.any(), np.trace(z), np.count_nonzero(z, 0))


def products(a, b):
    yield from (a @ b.T, a @ b[0], a.real @ b.T, np.vdot(a, b), np.vecdot(a, b), np.outer(a[0], b[1]))
    yield from (np.einsum("ij,kj->ki", a, b), ckw.ops.matmul(a.T, b) if type(a) is not np.ndarray else a.T @ b)


def others(z, x):
    yield from (np.angle(z, deg=True), np.angle(x), abs(z), np.round(z, 1), np.sign(z), z**2, z**x, np.isclose(z, x))
    yield from (np.nan_to_num(z / (x > 0)), np.pad(z, 1), np.concatenate([z, x]), z[[2, 0]], z.T.copy(), np.isreal(z))
    yield from (np.full_like(x, 1j, complex), np.clip(z, -1, 1j), z + np.array([1j]), np.exp(1j * np.arange(5)), x > 1j)
    yield from (np.eye(3, dtype=z.dtype), np.iscomplexobj(z), np.zeros(3, z.dtype).real, x.astype(z.dtype), np.diff(z))


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_numpy_functions(dtype):
    a, b = numbers(21, 37, dtype=dtype), numbers(21, 37, dtype=dtype, seed=1)
    with ckw.Context(paths="cpu" if dtype is np.complex64 else "gpu"):
        agree(lambda z: [*reductions(z)], a)
        agree(lambda a, b: [*products(a, b)], a, b)
        agree(lambda z, x: [*others(z, x)], a[:3, :5], floats(3, 5))


@pytest.mark.thorough
def test_sizes_that_vary_transposes_and_long_sums(path):
    calls = [(numbers(rows, 70), numbers(70, rows)) for rows in (33, 300)]
    agree_at_each(lambda a, b: (a.T * b, (a * b.T).sum(), a - a.mean(1, keepdims=True), b @ a), calls)


@pytest.mark.thorough
def test_casting_to_real_warns_as_numpy_does():
    with pytest.warns(np.exceptions.ComplexWarning):
        same(ckw.fuse(lambda z: z.astype(np.float32))(z := numbers(5)), z.real)


def test_what_has_no_meaning_is_refused():
    z = numbers(5)
    for function in (
        lambda z: z.real.fill(1j),
        lambda z: z // 2,
        np.floor,
        np.isposinf,
        lambda z: np.add(z, 1, out=z.real),
    ):
        with pytest.raises(TypeError):
            ckw.fuse(lambda z, function=function: function(z))(z)
    for call in (
        ckw.ops.softmax,
        lambda z: ckw.ops.leaky_relu(z.real, z),
        lambda z: ckw.ops.resize(z[None, None, None], 2),
    ):
        with pytest.raises(ckw.ArgumentError, match="complex64"):
            call(z)


def test_gradients_say_what_they_cannot_do():
    with pytest.raises(ckw.ArgumentError, match="real floats, but an argument is complex64"):
        ckw.grad(lambda z: abs(z).sum())(numbers(5))
    with pytest.raises(ckw.TraceError, match="gradient through complex numbers"):
        ckw.grad(lambda x: abs(x * 1j + 1).sum())(floats(5))
    with pytest.raises(ckw.TraceError, match="gradient through complex numbers"):
        ckw.grad(lambda x: (x * 1j).imag.sum())(floats(5))
    same(ckw.grad(lambda x, z: (x * abs(z)).sum())(floats(5), z := numbers(5)), abs(z))


@pytest.mark.parametrize("kind", [complex, np.complex64, np.dtype(np.float32)])
def test_a_type_is_no_number(kind):
    with pytest.raises(ckw.Error, match="pass a number of that type"):
        ckw.fuse(lambda z, a: z * a).source(ckw.TensorInfo(np.complex64, "n"), kind)
