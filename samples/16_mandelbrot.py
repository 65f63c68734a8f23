"""Each lane its own way: the loop is written as for one point, and runs on a tile of them until all have escaped."""

import numpy as np

import ckw


@ckw.kernel(contract=True)
def mandelbrot(w, counts, left, top, pitch, limit):
    on_cpu = w.target.path == "cpu"
    rows = w.choice("rows", 3 if on_cpu else 1, 1, 2, 3, 4)
    cols = w.choice("cols", w.target.vector_width(np.float32) if on_cpu else 1, 1, 4, 8, 16)
    i, j = w.grid(ckw.cdiv(counts.dim(0), rows), ckw.cdiv(counts.dim(1), cols))
    cx = left + (j * cols + ckw.arange(cols)) * pitch
    cy = top + (i * rows + ckw.arange(rows)[:, None]) * pitch
    x, y = (w.var(ckw.zeros((rows, cols), np.float32)) for _ in range(2))
    steps = w.var(ckw.zeros((rows, cols), np.int32))
    with w.loop(limit):
        with w.if_(x * x + y * y > 4):
            w.break_()
        next_x = x * x - y * y + cx
        y.set(2 * x * y + cy)
        x.set(next_x)
        steps += 1
    counts.store(steps, (i * rows, j * cols))


def reference(shape, left, top, pitch, limit):
    i, j = np.indices(shape, np.float32)
    c = (left + j * pitch) + 1j * (top + i * pitch)
    z, steps = np.zeros_like(c), np.zeros(shape, np.int32)
    for _ in range(limit):
        inside = abs(z) <= 2
        z, steps = np.where(inside, z * z + c, z), steps + inside
    return steps


if __name__ == "__main__":
    counts, view = np.empty((31, 45), np.int32), (-2.1, -1.0, 0.0625, 30)
    mandelbrot(counts, *view)
    assert (counts == reference(counts.shape, *view)).mean() > 0.99  # On the set's edge, rounding decides.
    print(mandelbrot.source(counts, *view))
