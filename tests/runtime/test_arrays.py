"""Views, overlap, empties, byte order and limits. Calls are repeated, since later ones take the generated path."""

import numpy as np
import pytest

import ckw
from ckw.runtime.device import driver
from tests.runtime import helpers
from tests.runtime.helpers import broadcast, device_view

add = ckw.kernel(fold=False)(helpers.add)
scale = ckw.kernel(fold=False)(helpers.scale)

VIEWS = {
    "c": lambda base: base[:35].reshape(5, 7),
    "fortran": lambda base: base[3:38].reshape(7, 5).T,
    "reversed": lambda base: base[1:36].reshape(5, 7)[::-1, ::-1],
    "stepped": lambda base: base[:70].reshape(5, 14)[:, ::2],
    "sparse": lambda base: base.reshape(5, 40)[:, 3:10],
}


@pytest.mark.parametrize("name", VIEWS)
def test_host_views_as_inputs_and_outputs(memory, name, rng):
    for _ in range(3):
        first, second, third = rng.random((3, 200), np.float32)
        a, b, out, expected = VIEWS[name](first), VIEWS["c"](second), VIEWS[name](third), third.copy()
        VIEWS[name](expected)[...] = a + b
        add(a, b, out)
        np.testing.assert_array_equal(third, expected)


@pytest.mark.memory
@pytest.mark.parametrize("name", VIEWS)
def test_device_views_as_inputs_and_outputs(name, rng):
    for _ in range(3):
        bases = rng.random((3, 200), np.float32)
        views = [VIEWS[each](base) for each, base in zip((name, "c", name), bases, strict=True)]
        owners = [ckw.to_device(base) for base in bases]
        add(*map(device_view, owners, bases, views))
        views[2][...] = views[0] + views[1]
        np.testing.assert_array_equal(owners[2].get(), bases[2])


def test_broadcasts_are_read_but_never_written(memory):
    row, out = np.arange(7, dtype=np.float32), np.zeros((5, 7), np.float32)
    add(np.broadcast_to(row, (5, 7)), broadcast(np.float32([2]), (5, 7)), out)
    np.testing.assert_array_equal(out, np.broadcast_to(row + 2, (5, 7)))
    repeated = np.lib.stride_tricks.as_strided(row, (5, 7), (0, 4))
    with pytest.raises(ckw.ArgumentError, match="'out'.*elements overlap"):
        add(out, out, repeated)


def test_a_broadcast_of_more_than_two_billion_elements():
    @ckw.kernel
    def row_sums(w, x, out):
        i, total = w.grid(x.dim(0)), w.var(ckw.zeros(64, np.int32))
        with w.loop(0, x.dim(1), 64) as j:
            total += x.load((i, j), 64)
        out.store(total.sum(), i)

    out = np.zeros(65537, np.int64)
    row_sums(broadcast(np.uint8([1]), (65537, 32768)), out)
    assert out.sum() == 2147516416


@pytest.mark.memory
def test_neighbours_of_a_view_are_untouched_at_any_offset(memory):
    for start in (1, 1, 1, 0, 3):
        host = np.arange(24, dtype=np.float32)
        device, expected = ckw.to_device(host), host.copy()
        expected[start : start + 17] *= 2
        scale(host[start : start + 17], 2.0)
        scale(device[start : start + 17], 2.0)
        np.testing.assert_array_equal([host, device.get()], [expected, expected])


def test_an_offset_reaches_a_kernel_that_declares_none():
    w = ckw.KernelWriter("plain")
    helpers.scale(w, w.tensor("x", ckw.TensorInfo(np.int32, 4)), 2)
    kernel, x = w.emit(), ckw.to_device(np.ones(8, np.int32))
    for start in (0, 0, 0, 4):
        ckw.launch(kernel, x[start : start + 4])
    assert x.get().tolist() == [8] * 4 + [2] * 4
    assert "copied into the layout" in ckw.context().advisories[0]


OVERLAPS = {
    "shifted": (np.s_[:-1], np.s_[1:], np.s_[1:]),
    "behind": (np.s_[1:], np.s_[1:], np.s_[:-1]),
    "reversed": (np.s_[::-1], np.s_[:], np.s_[:]),
    "interleaved": (np.s_[::2], np.s_[::2], np.s_[1::2]),
    "same": (np.s_[:], np.s_[:], np.s_[:]),
}


@pytest.mark.parametrize("name", OVERLAPS)
def test_overlap_is_as_if_inputs_were_copied_first(memory, name):
    for _ in range(3):
        host = np.arange(2000, dtype=np.float32)
        device, expected, views = ckw.to_device(host), host.copy(), [host[each] for each in OVERLAPS[name]]
        expected[OVERLAPS[name][2]] = views[0] + views[1]
        add(*(view.copy() for view in views))
        add(*(device_view(device, host, view) for view in views))
        add(*views)
        np.testing.assert_array_equal([host, device.get()], [expected, expected])


@ckw.kernel
def reverse(w, x, out):
    i = w.grid(x.dim(0))
    out.store(x.load(x.dim(0) - 1 - i), i)


@pytest.mark.parametrize("place", [np.array, ckw.to_device])
def test_a_warm_call_notices_overlap(place):
    x, out = place(np.arange(1024, dtype=np.int32)), place(np.zeros(1024, np.int32))
    for _ in range(4):
        reverse(x, out)
    reverse(x, x)
    assert any("overlaps" in each for each in ckw.context().advisories)
    assert np.asarray(ckw.constant(x)).tolist() == list(range(1024))[::-1]


@pytest.mark.parametrize("way", ["sub-buffer", "second wrapper", "host pointer"])
def test_overlap_through_different_buffer_objects(way):
    cl, current = driver.cl, ckw.context()
    host = np.arange(2048, dtype=np.int32)
    flag = cl.mem_flags.USE_HOST_PTR if way == "host pointer" else cl.mem_flags.COPY_HOST_PTR
    buffer = cl.Buffer(current.cl_context, flag, hostbuf=host)
    start = 512 if way == "sub-buffer" else 0
    other = buffer.get_sub_region(4 * start, 4096) if way == "sub-buffer" else cl.Buffer.from_int_ptr(buffer.int_ptr)
    x, out = (driver.Array(current.queue, 1024, np.int32, data=each) for each in (buffer, other))
    for _ in range(3):
        reverse(x, ckw.to_device(host[:1024]))
    reverse(host[:1024] if way == "host pointer" else x, out)
    assert any("overlaps" in each for each in current.advisories)
    assert out.get().tolist() == list(range(1024))[::-1]


def test_two_outputs_may_interleave_but_not_overlap(memory):
    @ckw.kernel
    def pair(w, first, second):
        i = w.grid(first.dim(0))
        first.store(1, i)
        second.store(2, i)

    x = np.zeros(8, np.int32)
    with pytest.raises(ckw.ArgumentError, match="'first' and 'second' are both written"):
        pair(x[::2], x[::2])
    assert not x.any()
    pair(x[::2], x[1::2])
    assert x.tolist() == [1, 2] * 4


@pytest.mark.parametrize("place", [np.asarray, ckw.to_device])
def test_empty_arrays_launch_nothing(fresh, place):
    empty = place(np.zeros((3, 0), np.float32))
    for _ in range(3):
        add(empty, ckw.constant(empty), empty)
    assert fresh.stats.launches == 0


def test_an_empty_input_beside_a_full_output(memory):
    @ckw.kernel(fold=False)
    def first(w, x, out):
        out.store(x.load(0, fill=7), w.grid(out.dim(0)))

    out = np.zeros(3, np.float32)
    for place in (np.asarray, ckw.to_device, ckw.constant):
        out[:] = 0
        first(place(np.zeros(0, np.float32)), out)
        assert out.tolist() == [7, 7, 7]


def test_byte_swapped_unaligned_and_read_only(memory):
    values = np.arange(35, dtype=np.float32).reshape(5, 7)
    for _ in range(3):
        unaligned = np.zeros(141, np.uint8)[1:].view(np.float32).reshape(5, 7)
        swapped, frozen = values.astype(values.dtype.newbyteorder()), np.broadcast_to(values, (5, 7))
        add(swapped, frozen, unaligned)
        add(unaligned, frozen, swapped)
        np.testing.assert_array_equal([unaligned, swapped], [2 * values, 3 * values])


def test_an_output_that_turns_read_only_is_refused():
    x = np.ones(8, np.float32)
    for _ in range(3):
        scale(x, 2.0)
    x.flags.writeable = False
    for output in (x, [1.0, 2.0], ckw.constant(x)):
        with pytest.raises(ckw.ArgumentError, match="'x' is written"):
            scale(output, 2.0)
    assert x[0] == 8


def test_anything_that_numpy_or_dlpack_can_view():
    class Exporter:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    x, out = np.ones(8, np.float32), np.zeros(8, np.float32)
    add(Exporter(x), memoryview(x), memoryview(out))
    assert out.tolist() == [2] * 8


def test_an_allocation_above_the_limit_is_refused_with_both_sizes():
    largest = ckw.context().device.max_mem_alloc_size
    huge = broadcast(np.uint8([1]), (largest + 1,))

    @ckw.kernel
    def hoard(w, x, count):
        spare = w.scratch(np.uint8, count)
        with w.stage("fill"):
            spare.store(1, 0)
        with w.stage("read"):
            x.store(spare.load(0), 0)

    x = np.zeros(1, np.uint8)
    for attempt in (lambda: ckw.to_device(huge), lambda: hoard(x, largest + 1), lambda: ckw.constant(huge)):
        with pytest.raises(ckw.LimitError, match=f"{largest + 1} bytes.*{largest}"):
            attempt()
    hoard(x, 1)
    assert x[0] == 1


@pytest.mark.parametrize("step", [1, 2])
def test_an_image_output_is_complete_on_return(memory, step):
    @ckw.kernel(images="out")
    def paint(w, out, value):
        i, j = w.grid(out.dim(0), out.dim(1) // 4)
        out.store(ckw.full(4, value, np.float32), (i, j * 4))

    out = np.zeros((512, 1024 * step), np.float32)[:, ::step]
    for value in range(5):
        paint(out, float(value))
        assert out[-1, -1] == value
        assert (out == value).all()
