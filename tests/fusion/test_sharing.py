"""Arrays of one call that share memory give what the undecorated function gives."""

import gc
import weakref

import numpy as np
import pytest

import ckw
from tests.traces import count_traces


def write_then_read(a, b):
    before = b.copy()
    a += 1
    return b * 2 + before


VIEWS = {
    "same": lambda x: (x, x),
    "shifted": lambda x: (x[1:], x[:-1]),
    "transposed": lambda x: (x, x.T),
    "reversed part": lambda x: (x[4:0:-1, 1:5:2], x[::-1]),
    "one element": lambda x: (x[2, 3, ...], x[2]),
    "broadcast": lambda x: (x[:, 0], np.broadcast_to(x[1], (3, 6))),
}


@pytest.mark.parametrize("views", VIEWS.values(), ids=VIEWS)
def test_a_read_sees_a_write_through_another_argument(path, views):
    x, y = (np.arange(36.0).reshape(6, 6) for _ in range(2))
    assert ckw.fuse(write_then_read)(*views(x)).tolist() == write_then_read(*views(y)).tolist()
    assert x.tolist() == y.tolist()


@pytest.mark.parametrize("on_device", [False, True])
def test_each_call_is_checked_however_warm(on_device):
    fused, expected = ckw.fuse(write_then_read), [np.arange(24, dtype=np.float32) for _ in range(2)]
    arrays = [ckw.to_device(each) if on_device else each.copy() for each in expected]
    for other, start in [(1, 0)] * 4 + [(0, 0)] * 4 + [(1, 0), (0, 3), (0, 16), (0, 0)]:
        got = fused(arrays[0][:8], arrays[other][start : start + 8])
        wanted = write_then_read(expected[0][:8], expected[other][start : start + 8])
        assert (got.get() if on_device else got).tolist() == wanted.tolist()


def test_captured_arrays_share_memory_with_arguments_and_with_each_other():
    state = np.zeros(4)
    head = state[:2]

    @ckw.fuse
    def reads_state(a):
        a += 1
        return state * 2

    @ckw.fuse
    def writes_state(b):
        state[...] += 1
        return b * 2, head * 2

    assert [reads_state(each).tolist() for each in (np.zeros(4), state)] == [[0] * 4, [2] * 4]
    assert [each.tolist() for each in writes_state(np.zeros(4))] == [[0] * 4, [4] * 2]
    assert [each.tolist() for each in writes_state(state)] == [[6] * 4, [6] * 2]


def test_reads_that_precede_the_write_need_no_second_trace():
    add = ckw.fuse(lambda a, b, c: np.add(a, b, out=c))
    x, y, traces = np.ones(4), np.ones(4), count_traces(add)
    add(x, y, np.empty(4))
    assert add(x, x, x) is x
    assert (x.tolist(), len(traces)) == ([2] * 4, 1)


def test_an_array_of_a_class_may_be_an_argument_too():
    class Settings:
        table = np.zeros(4)

    @ckw.fuse
    def through_a_class(a):
        a += 1
        return a + Settings.table * 2

    assert through_a_class(np.zeros(4)).tolist() == [1] * 4
    assert through_a_class(Settings.table).tolist() == [3] * 4


def test_sharing_that_cannot_be_followed_is_refused(tmp_path):
    x, fused = np.zeros(4), ckw.fuse(write_then_read)
    for attempt in (
        lambda: fused(x, x.view(np.int64)),
        lambda: fused.export(tmp_path, x, x),
    ):
        with pytest.raises(ckw.ArgumentError, match="shares? memory"):
            attempt()
    assert not x.any()


def test_a_trace_keeps_no_argument_alive():
    fused, x = ckw.fuse(write_then_read), np.zeros(4)
    fused(x, x)
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None
