"""A radix sort of uint32 keys. For each digit: count it in blocks, scan the counts, and move the keys in order.

A CPU does that once, for the top byte. This leaves buckets that fit its caches, each sorted by one work-item.
"""

import numpy as np

import ckw


def take(table, key, shift):
    """The entry for the key's digit, which then goes up by one."""
    digit = (key >> shift) % table.size
    table.store((before := table.load(digit)) + 1, digit)
    return before


def new_table(w, digits, entry=lambda digit: 0):
    table = w.private(np.uint32, digits, name="table")
    with w.loop(digits) as digit:
        table.store(entry(digit), digit)
    return table


def scan(w, counts, first=0):
    """Turns counts into the places where they start."""
    before = w.var(first, np.uint32)
    with w.loop(0, counts.size, 16) as k:
        tile = counts.load(k, 16)
        ends = before + tile.cumsum(dtype=np.uint32)
        counts.store(ends - tile, k)
        before.set(ends[-1])


def sort_by_digit(w, source, target, shift, digits, blocks):
    share = ckw.cdiv(source.size, blocks)
    counts = w.scratch(np.uint32, (digits, blocks), name="counts")

    def keys_of(block):
        return w.loop(block * share, ckw.minimum((block + 1) * share, source.size), unroll=8)

    with w.stage("count"):
        block, table = w.grid(blocks), new_table(w, digits)
        with keys_of(block) as k:
            take(table, source.load(k), shift)
        with w.loop(digits) as digit:
            counts.store(table.load(digit), (digit, block))
    with w.stage("scan"):
        scan(w, counts.merge(0, 1))
    with w.stage("move"):
        block = w.grid(blocks)
        table = new_table(w, digits, lambda digit: counts.load((digit, block)))
        with keys_of(block) as k:
            key = source.load(k)
            place = take(table, key, shift)
            target.store(key, place)
            target.prefetch(place + 16)
    return counts


def sort_bucket(w, source, target, start, end):
    """By the three low bytes, to and fro."""
    tables = {shift: new_table(w, 256) for shift in (0, 8, 16)}
    with w.loop(start, end, unroll=8) as k:
        for shift, table in tables.items():
            take(table, source.load(k), shift)
        source.prefetch(k + 512)
        target.prefetch(k)
    for shift, table in tables.items():
        scan(w, table, start)
        with w.loop(start, end, unroll=8) as k:
            key = source.load(k)
            target.store(key, take(table, key, shift))
        source, target = target, source


@ckw.kernel
def radix_sort(w, keys, out):
    spare = w.scratch(np.uint32, w.same_shape(keys, out), name="spare")
    if w.target.path == "cpu":
        starts = sort_by_digit(w, keys, spare, 24, 256, 2 * w.target.compute_units)
        with w.stage("buckets"):
            top = w.grid(256)
            sort_bucket(w, spare, out, starts.load((top, 0)), starts.load((top + 1, 0), fill=keys.size))
        return
    bits = w.choice("bits", 6, 4, 8, 11)
    for shift in range(0, 32, bits):
        target = spare if (31 - shift) // bits % 2 else out
        sort_by_digit(w, keys, target, shift, 2**bits, ckw.cdiv(keys.size, 1024))
        keys = target


if __name__ == "__main__":
    keys = np.random.default_rng(0).integers(0, 2**32, 3001, np.uint32)
    out = np.empty_like(keys)
    radix_sort(keys, out)
    np.testing.assert_array_equal(out, np.sort(keys))
    print(radix_sort.source(keys, out))
