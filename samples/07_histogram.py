"""Atomics: each group counts its share of the bytes in local memory, then adds its counts to the result."""

import numpy as np

import ckw

BINS = 256
SHARE = 2**14


@ckw.kernel
def histogram(w, data, counts):
    items = min(64, w.target.max_items)
    group, item = w.groups(ckw.cdiv(data.dim(0), SHARE)), w.items(items)
    partial = w.local(np.int32, BINS, name="partial")
    with w.loop(item, BINS, items) as level:
        partial.store(0, level)
    w.barrier()
    with w.loop(group * SHARE + item, ckw.minimum((group + 1) * SHARE, data.dim(0)), items) as k:
        partial.atomic("add", 1, data.load(k))
    w.barrier()
    with w.loop(item, BINS, items) as level:
        counts.atomic("add", partial.load(level), level)


if __name__ == "__main__":
    data = np.random.default_rng(0).integers(0, BINS, 20_000, np.uint8)
    counts = np.zeros(BINS, np.int32)
    histogram(data, counts)
    np.testing.assert_array_equal(counts, np.bincount(data, minlength=BINS))
    print(histogram.source(data, counts))
