"""Wide vectors of bytes and shorts, gathers and scatters give the same on each set of instructions."""

import dataclasses

import numpy as np
import pytest

import ckw
from tests.support import awkward, compute, instruction_sets, same_as_numpy

AVX512 = ckw.Target(("cpu", "portable"), vector_bytes=64, clang_vectors=True, x86=frozenset({"avx2", "avx512"}))
AVX2 = dataclasses.replace(AVX512, vector_bytes=32, x86=frozenset({"avx2"}))


def source(target, dtype, width, program):
    w = ckw.KernelWriter("test", target)
    x, out = (w.tensor(name, ckw.TensorInfo(dtype, 1024)) for name in ("x", "out"))
    out.store(program(x, x.load(0, width)), 0)
    return w.emit().source


@pytest.mark.parametrize(
    ("target", "dtype", "name"), [(AVX512, "u1", "uchar64"), (AVX512, "i2", "short32"), (AVX2, "i1", "char32")]
)
def test_narrow_integers_fill_a_register(target, dtype, name):
    code = source(target, dtype, target.vector_width(dtype, full=True), lambda x, t: ckw.where(t > 3, t + 1, t >> 1))
    assert f"typedef {name[:-2]} {name} " in code and "16" not in code


def test_wide_vectors_are_not_made_to_be_taken_apart_or_where_the_target_lacks_them():
    assert "char64" not in source(AVX512, np.uint8, 64, lambda x, t: t.astype(np.float32) * 0.5)
    assert "char64" not in source(ckw.Target(), np.uint8, 64, lambda x, t: t + 1)


@pytest.mark.parametrize(("target", "instruction"), [(AVX512, "gathersiv16si"), (AVX2, "gatherd_d256")])
def test_a_gather_is_an_instruction(target, instruction):
    code = source(target, np.int32, 16, lambda x, t: x.load(t))
    assert instruction in code and "if (" not in code


def narrow_programs(xp, a, b):
    mixed = xp.where((a > b) & (a != 3), a - b, xp.maximum(a, b) >> 1) ^ (a * 3)
    yield from (mixed, a <= b, (a & 63) // 7, a // b, mixed.max(), mixed[::-1], mixed[5], mixed[1:] + mixed[:-1])
    yield from (mixed.astype(np.int16) * 5 + b, mixed.astype(np.float32), mixed.astype(np.int32).astype(a.dtype) + a)
    yield xp.where(a.astype(np.float32) > 2, a, b) + xp.arange(a.shape[0]).astype(a.dtype)
    yield (mixed[:32].view(np.uint32) + 1).view(np.uint8) + 1
    yield xp.concatenate([mixed, b])[::2] - a


@pytest.mark.parametrize(
    ("dtype", "width"),
    [(np.uint8, 117), *(pytest.param(*each, marks=pytest.mark.thorough) for each in [(np.int8, 64), (np.int16, 50)])],
)
def test_wide_arithmetic(dtype, width, rng):
    for _ in instruction_sets():
        same_as_numpy(narrow_programs, *awkward(dtype, (2, width), rng))


@pytest.mark.memory
def test_wide_variables_edges_and_streams(rng):
    @ckw.kernel
    def brightest(w, x, out):
        j = w.grid(ckw.cdiv(x.dim(1), 64)) * 64
        best = w.var(ckw.zeros(64, x.dtype))
        with w.loop(x.dim(0)) as i:
            best.set(ckw.maximum(best, x.load((i, j), 64)))
        out.store(best, j, stream=True)

    x, out = rng.integers(0, 256, (3, 203), np.uint8), np.zeros(235, np.uint8)
    brightest(x, out[16:-16])
    np.testing.assert_array_equal(out, np.pad(x.max(0), 16))


@pytest.mark.thorough
@pytest.mark.memory
@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.int64])
def test_gathers_and_scatters(dtype, rng):
    values = rng.integers(1, 99, 31).astype(dtype)
    picks = np.stack([rng.integers(-4, 35, 31), rng.integers(0, 31, 31)])
    picks[0, ::7] += 2**32

    def program(w, values, picks):
        for at in (picks[0], picks[1], picks[0].astype(np.int32), picks[1].astype(np.int32)):
            own = w.private(dtype, 31)
            own.store(values, 0)
            yield own.load(at, fill=7)
            own.store(values, at)
            yield own.load(0, 31)

    expected = []
    for at in (*picks, *picks.astype(np.int32)):
        inside, scattered = (at >= 0) & (at < 31), values.copy()
        scattered[at[inside]] = values[inside]
        expected += [np.where(inside, values[at % 31], 7), scattered]
    for _ in instruction_sets():
        np.testing.assert_array_equal(compute(program, values, picks), expected)


@pytest.mark.memory
@pytest.mark.parametrize("dtype", [np.uint8, pytest.param(np.float32, marks=pytest.mark.thorough)])
def test_clamped_rows(dtype, rng):
    """They may hang over either end, both, or lie wholly outside."""

    @ckw.kernel
    def windows(w, x, out):
        i = w.grid(out.dim(0))
        out.store(x.load((i % 3 - 1, i - 30), 24, edge="clamp", where=i != 29, fill=9), (i, 0))

    x, out = rng.integers(10, 99, (2, 13)).astype(dtype), np.zeros((50, 24), dtype)
    windows(x, out)
    i = np.arange(50)[:, None]
    np.testing.assert_array_equal(
        out, np.where(i == 29, 9, x[(i % 3 - 1).clip(0), (i - 30 + np.arange(24)).clip(0, 12)])
    )


@pytest.mark.thorough
def test_clamped_rows_at_known_places(rng):
    def program(w, tile):
        own = w.private(np.uint8, 40)
        own.store(tile, 0)
        return [own.load(start, 48, edge="clamp") for start in (-20, -1, 30)]

    x = rng.integers(0, 256, 40, np.uint8)
    np.testing.assert_array_equal(compute(program, x), x[(np.c_[[-20, -1, 30]] + np.arange(48)).clip(0, 39)])
