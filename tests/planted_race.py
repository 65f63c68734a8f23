"""A race that `make oclgrind` must catch, to show that the job can fail. Its name keeps it out of ordinary runs."""

import numpy as np

import ckw


def test_a_missing_barrier():
    @ckw.kernel
    def reverse(w, out):
        item, shared = w.items(4), w.local(np.int32, 4)
        shared.store(item, item)
        out.store(shared.load(3 - item) == 99, item)

    out = np.ones(4, np.int32)
    reverse(out)
    assert out.max() <= 1
