"""A radix sort of uint32 keys. For each digit: count it in blocks, scan the counts, and move the keys in order."""

import numpy as np

import ckw


def sort_by_digit(w, source, target, shift, digits):
    size = source.dim(0)
    blocks = 2 * w.target.compute_units if w.target.path == "cpu" else ckw.cdiv(size, 1024)
    share = ckw.cdiv(size, blocks)
    counts = w.scratch(np.uint32, (digits, blocks), name="counts")

    def start(first):
        """A table with an entry for each digit, and the range of this work-item's keys."""
        block, table = w.grid(blocks), w.private(np.uint32, digits, name="table")
        with w.loop(digits) as digit:
            table.store(first((digit, block)), digit)
        return block, table, w.loop(block * share, ckw.minimum((block + 1) * share, size))

    def take(table, key):
        digit = (key >> shift) % digits
        table.store((before := table.load(digit)) + 1, digit)
        return before

    with w.stage("count"):
        block, table, keys = start(lambda at: 0)
        with keys as k:
            take(table, source.load(k))
        with w.loop(digits) as digit:
            counts.store(table.load(digit), (digit, block))
    with w.stage("scan"):
        flat, before = counts.merge(0, 1), w.var(np.uint32(0))
        with w.loop(0, flat.size, 16) as k:
            tile = flat.load(k, 16)
            ends = before + tile.cumsum(dtype=np.uint32)
            flat.store(ends - tile, k)
            before.set(ends[-1])
    with w.stage("move"):
        _, table, keys = start(counts.load)
        with keys as k:
            key = source.load(k)
            place = take(table, key)
            target.store(key, place)
            target.prefetch(place + 16)


@ckw.kernel
def radix_sort(w, keys, out):
    bits = w.choice("bits", 11 if w.target.path == "cpu" else 6, 4, 6, 8, 11)
    spare = w.scratch(np.uint32, w.same_shape(keys, out), name="spare")
    for shift in range(0, 32, bits):
        target = spare if (31 - shift) // bits % 2 else out
        sort_by_digit(w, keys, target, shift, 2**bits)
        keys = target


if __name__ == "__main__":
    keys = np.random.default_rng(0).integers(0, 2**32, 3001, np.uint32)
    out = np.empty_like(keys)
    radix_sort(keys, out)
    np.testing.assert_array_equal(out, np.sort(keys))
    print(radix_sort.source(keys, out))
