"""Local memory: a transpose in which neighbouring work-items read neighbouring elements, and also write them."""

import numpy as np

import ckw


@ckw.kernel
def transpose(w, x, out, *, SIDE=ckw.choice(16, 32, 8, 4, 1)):
    rows, cols = x.shape
    w.require((out.dim(0) == cols) & (out.dim(1) == rows), "out must have the transposed shape of x")
    # On a device that cannot hold SIDE * SIDE work-items, the default gives way to the next value that fits.
    top, left = (group * SIDE for group in w.groups(ckw.cdiv(rows, SIDE), ckw.cdiv(cols, SIDE)))
    r, c = w.items(SIDE, SIDE)
    block = w.local(
        x.dtype, (SIDE, SIDE + 1), name="block"
    )  # The spare column puts a column's elements in different banks.
    block.store(x.load((top + r, left + c)), (r, c))
    w.barrier()
    out.store(block.load((c, r)), (left + r, top + c))


if __name__ == "__main__":
    x = np.random.default_rng(0).random((37, 50), np.float32)
    out = np.empty((50, 37), np.float32)
    transpose(x, out)
    np.testing.assert_array_equal(out, x.T)
    print(transpose.source(x, out))
