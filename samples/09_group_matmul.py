"""A group-level product, `a @ b.T`: tensor cores on the nvidia path, and ordinary code everywhere else.

While the group multiplies one block of the operands, the copies of the next ones are under way.
"""

import numpy as np

import ckw

DEPTH = 64


@ckw.kernel
def matmul_transposed(w, a, b, out, *, SIDE=ckw.choice(128, 64, 32, 16), BUFFERS=ckw.choice(3, 2)):
    w.require((a.dim(1) == b.dim(1)) & (out.dim(0) == a.dim(0)) & (out.dim(1) == b.dim(0)), "a @ b.T must fit out")
    corner = [group * SIDE for group in w.groups(ckw.cdiv(out.dim(0), SIDE), ckw.cdiv(out.dim(1), SIDE))]
    items = min(2 * SIDE, w.target.max_items)
    item = w.items(items)
    blocks = [w.operand(x.dtype, (BUFFERS, SIDE, DEPTH), name=f"{x.name}_block") for x in (a, b)]
    width = 16 // a.dtype.itemsize

    def fetch(step):
        with w.loop(0, SIDE * DEPTH // width, items, unroll=True) as first:
            row, column = divmod(first + item, DEPTH // width)
            for block, x, top in zip(blocks, (a, b), corner, strict=True):
                w.copy_async(
                    block, (step % BUFFERS, row, column * width), x, (top + row, step * DEPTH + column * width), width
                )
        w.commit_copies()

    total = w.accumulator(*blocks)
    for step in range(BUFFERS - 1):
        fetch(step)
    with w.loop(ckw.cdiv(a.dim(1), DEPTH)) as step:
        w.wait_copies(BUFFERS - 2)  # Block `step` has arrived, and nobody still reads the one before it.
        fetch(step + BUFFERS - 1)
        total.add_product(step)
    for tile, row, column in total.tiles():
        out.store(tile, (corner[0] + row, corner[1] + column))


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((rows, 150)).astype(np.float16) for rows in (20, 27))
    out = np.empty((20, 27), np.float32)
    matmul_transposed(a, b, out, SIDE=16)
    np.testing.assert_allclose(out, a.astype(np.float32) @ b.astype(np.float32).T, atol=1e-4)
    print(matmul_transposed.source(a, b, out, SIDE=16))
