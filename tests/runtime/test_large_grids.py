"""Launches beyond a GPU's limits. On a GPU they really run; elsewhere the device is made to have those limits."""

import dataclasses
import math

import numpy as np
import pyopencl as cl
import pytest

import ckw
from ckw.cl import pieces

# As NVIDIA's compiler has them.
SHORT_IDS = "".join(f"#define get_{x}(axis) ((int)get_{x}(axis))\n" for x in ("global_id", "global_offset", "group_id"))


@pytest.fixture
def launches(monkeypatch):
    """The global size of each that the driver has been given."""
    seen, enqueue = [], cl.enqueue_nd_range_kernel

    def strictly(queue, kernel, size, group, offset=None, waits=None):
        assert max(size) < 2**31
        assert max(offset or [0]) < 2**31
        assert all(items <= 65535 * each for items, each in zip(size[1:], group[1:], strict=True))
        seen.append(size)
        return enqueue(queue, kernel, size, group, offset, waits)

    with ckw.Context(paths="gpu") as context:
        if context.is_cpu:
            build, context.target = context.build, dataclasses.replace(context.target, short_ids=True)
            context.build = lambda name, source, options=(): build(name, SHORT_IDS + source, options)
        monkeypatch.setattr(cl, "enqueue_nd_range_kernel", strictly)
        yield seen


def count_visits(w, x, *, in_groups):
    at = w.groups(x.shape) if in_groups else w.grid(x.shape)
    x.store(x.load(at) + 1, at, where=w.items(2) == 1 if in_groups else None)


@pytest.mark.parametrize("in_groups", [False, True])
@pytest.mark.parametrize("fold", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_more_groups_than_an_axis_takes(launches, in_groups, fold):
    visit = ckw.kernel(fold=fold)(count_visits).pin(in_groups=in_groups, work_group=None if in_groups else (1, 1, 2))
    for shape, count in [((2, 65535, 3), 1), ((2, 65536, 3), 2), ((140_000, 2, 3), 3)]:
        x = ckw.to_device(np.zeros(shape, np.int8))
        launches.clear()
        for _ in range(4):  # The last are warm.
            visit(x)
        assert (x.get() == 4).all()
        assert len(launches) == 4 * count


@pytest.mark.thorough
def test_a_fused_function_with_many_rows(launches, rng):
    softmax = ckw.fuse(lambda x, bias: (e := np.exp(x + bias)) / e.sum(-1, keepdims=True))
    x, bias = rng.random((70_000, 2, 40), np.float32), rng.random((70_000, 1, 40), np.float32)
    np.testing.assert_allclose(softmax(x, bias), softmax.__wrapped__(x, bias), rtol=1e-5)
    assert len(launches) > 1


@ckw.kernel(fold=False)
def sample_ids(w, out, count, *, in_groups):
    """Every 2**27th work-item counts itself, and so does the last."""
    at = w.groups(ckw.cdiv(count, 128)) * 128 + w.items(128) if in_groups else w.grid(count)
    with w.if_((at % 2**27 == 0) | (at == count - 1)):
        out.atomic("add", 1, ckw.cdiv(at, 2**27))


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.parametrize("in_groups", [False, True])
def test_more_items_than_32_bits_number(launches, in_groups):
    out = ckw.to_device(np.zeros(40, np.int32))
    for count in [2**31 + 77] if ckw.context().is_cpu else [2**31 - 2**17, 2**31 + 77, *[2**32 + 77] * 3]:
        out.fill(0)
        sample_ids(out, count, in_groups=in_groups)
        np.testing.assert_array_equal(out.get(), np.arange(40) <= math.ceil((count - 1) / 2**27))
    assert len(launches) > 1


def test_the_authors_own_ids_are_never_cut_or_wrapped(launches):
    @ckw.kernel
    def raw(w, out):
        w.grid(2**31)
        w.raw("{{ out }}[get_global_id(0) >> 31] = 1;", out=out)

    source = "kernel void own(global int *out) { out[get_global_id(0) >> 31] = 1; }"
    own = ckw.SourceKernel(source, "own", arguments={"out": ckw.TensorInfo("i4", 2)}, outputs=["out"], grid=(2**31,))
    for kernel in (raw, own):
        with pytest.raises(ckw.LimitError, match="2147483648 work-items along one axis"):
            kernel(np.zeros(2, np.int32))
    assert launches == []


@pytest.mark.parametrize("offsets", ["items", "runs"])
@pytest.mark.parametrize("group", [(1, 1, 1), (24, 5, 2), (1024, 1, 1)])
def test_pieces_cover_the_whole_once(offsets, group):
    whole = tuple(count * items for count, items in zip((2**33 // group[0], 65536, 131070), group, strict=True))
    found = list(pieces.pieces(whole, group, offsets))
    assert sum(math.prod(size) for size, _ in found) == math.prod(whole)
    for axis, items in enumerate(group):
        unit = items * pieces.RUN if offsets == "runs" else 1
        starts, sizes = zip(*sorted({(offset[axis] * unit, size[axis]) for size, offset in found}), strict=True)
        assert [*starts, whole[axis]] == [0, *np.cumsum(sizes)]
        assert all(size % items == 0 for size in sizes)
    assert not any(pieces.is_too_large(size, group) for size, _ in found)
