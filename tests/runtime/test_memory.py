import numpy as np
import pytest

import ckw
from ckw.runtime.device import driver
from tests.runtime import helpers

SHAPE = (256, 256)
add = ckw.kernel(fold=False)(helpers.add)


def test_a_steady_loop_allocates_nothing_new(fresh):
    assert len({fresh.pool.empty_host(SHAPE, np.float32).ctypes.data for _ in range(20)}) == 1
    held = []
    for _ in range(20):
        fresh.pool.empty_device(SHAPE, np.float32)
        held.append(fresh.pool.held_bytes)
    assert len(set(held)) == 1


@pytest.mark.parametrize(
    "view", [lambda x: x[3:5], lambda x: x.T[::2], memoryview, np.from_dlpack, lambda x: x.view(np.uint8).ravel()[7:]]
)
def test_host_memory_that_any_view_holds_is_not_reused(fresh, view):
    result = fresh.pool.empty_host(SHAPE, np.float32)
    result[...] = 0
    kept = view(result)
    del result
    fresh.pool.empty_host(SHAPE, np.float32)[...] = np.nan
    assert not np.asarray(kept).any()


def test_device_memory_that_a_view_holds_is_not_reused(fresh):
    kept = [ckw.to_device(np.full(SHAPE, value, np.float32))[3] for value in range(3)]
    assert [each.get()[0] for each in kept] == [0, 1, 2]


def test_cloned_device_arrays_are_like_constructed_ones(fresh):
    first, second = (fresh.pool.empty_device((2, 3), np.int16) for _ in range(2))
    first.fill(1), second.fill(2)
    assert vars(first).keys() == vars(second).keys()
    assert (first + second * 2).T.shape == (3, 2)
    assert (first + second * 2).get().tolist() == [[5] * 3] * 2


def test_unused_memory_is_bounded_and_can_be_cleared(fresh):
    fresh.pool.limit = 2**20
    for make in (fresh.pool.empty_host, fresh.pool.empty_device):
        arrays = [make((2**18,), np.uint8) for _ in range(16)]
        del arrays
        make((2**18,), np.uint8)
        assert 0 < fresh.pool.held_bytes <= 2**20
        ckw.clear_caches()
        assert fresh.pool.held_bytes == 0


def test_an_array_that_another_queue_is_still_reading_is_not_reused(fresh):
    ones = np.ones(8, np.float32)
    x, gate = ckw.to_device(ones), driver.cl.UserEvent(fresh.cl_context)
    with ckw.Context() as other:
        out = ckw.to_device(ones)
        add(x, x, out)
        other.finish()
        out.events.append(gate)
        try:
            add(x, x, out)
            del x
            fresh.pool.empty_device((8,), np.float32).set(ones * 100)
        finally:
            gate.set_status(driver.cl.command_execution_status.COMPLETE)
        assert out.get().tolist() == [2] * 8


def test_warm_calls_wait_for_the_events_of_their_arrays(fresh):
    cl, ones = driver.cl, np.ones(8, np.float32)
    x, out = ckw.to_device(ones), ckw.to_device(ones)
    for _ in range(4):
        add(x, x, out)
    fresh.finish()
    gate, elsewhere = cl.UserEvent(fresh.cl_context), cl.CommandQueue(fresh.cl_context)
    x.events.append(cl.enqueue_fill_buffer(elsewhere, x.base_data, np.float32(5), 0, 32, wait_for=[gate]))
    elsewhere.flush()
    add(x, x, out)
    gate.set_status(cl.command_execution_status.COMPLETE)
    assert out.get(elsewhere).tolist() == [10] * 8
