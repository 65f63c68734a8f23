"""Stream compaction, `x[x > threshold]`: count in blocks, scan the counts, and store each block's share packed."""

import numpy as np

import ckw

WIDTH = 16


@ckw.kernel
def compact(w, x, threshold, out, total):
    block = w.choice("block", 8192 if w.target.path == "cpu" else 128, 128, 1024, 8192)
    blocks = ckw.cdiv(x.dim(0), block)
    counts = w.scratch(np.int64, blocks, name="counts")

    def tiles_of(b):
        return w.loop(b * block, ckw.minimum((b + 1) * block, x.dim(0)), WIDTH)

    def tile_at(k):
        tile = x.load(k, WIDTH)
        return tile, (tile > threshold) & x.inside(k, WIDTH)

    with w.stage("count"):
        b = w.grid(blocks)
        found = w.var(ckw.zeros(WIDTH, np.int32))
        with tiles_of(b) as k:
            found += tile_at(k)[1]
        counts.store(found.sum(), b)
    with w.stage("scan"):
        items = min(256, w.target.max_items)
        item, before = w.items(items), w.var(0)
        with w.loop(0, blocks, items) as first:
            count = counts.load(first + item)
            counts.store(before + w.group_scan("sum", count, exclusive=True), first + item)
            before += w.group_reduce("sum", count)
        total.store(before, (), where=item == 0)
    with w.stage("pack"):
        b = w.grid(blocks)
        end = w.var(counts.load(b))
        with tiles_of(b) as k:
            tile, wanted = tile_at(k)
            end += out.store_packed(tile, end, where=wanted)


if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal(10_001, np.float32)
    out, total = np.empty_like(x), np.zeros((), np.int64)
    compact(x, -0.5, out, total)
    np.testing.assert_array_equal(out[:total], x[x > -0.5])
    print(compact.source(x, -0.5, out, total))
