"""OpenCL C that you already have gets the same launch, caches and tuner. Its choices arrive as defines."""

import numpy as np

import ckw

SOURCE = """
kernel void transpose(global const float *x, global float *out, int rows, int cols)
{
    int top = get_global_id(1) * BLOCK, left = get_global_id(0) * BLOCK;
    for (int j = left; j < min(left + BLOCK, cols); j++)
        for (int i = top; i < min(top + BLOCK, rows); i++)
            out[j * rows + i] = x[i * cols + j];
}
"""

transpose = ckw.SourceKernel(
    SOURCE,  # Or a pathlib.Path.
    "transpose",
    arguments={
        "x": ckw.TensorInfo(np.float32, ("rows", "cols")),
        "out": ckw.TensorInfo(np.float32, ("cols", "rows")),
        "rows": np.int32,
        "cols": np.int32,
    },
    outputs=["out"],
    choices={"BLOCK": (1, 4, 16)},
    require=lambda x, rows, cols: (x.dim(0) == rows) & (x.dim(1) == cols),
    grid=lambda rows, cols, BLOCK: (ckw.cdiv(rows, BLOCK), ckw.cdiv(cols, BLOCK)),
    padded=True,  # The source checks its own bounds, so a work-group need not divide the grid.
)

if __name__ == "__main__":
    x = np.random.default_rng(0).random((701, 503), np.float32)
    out = np.empty((503, 701), np.float32)

    print(transpose.tune(x, out, *x.shape, mode="rapid", reference=x.T))

    transpose(x, out, *x.shape)
    np.testing.assert_array_equal(out, x.T)
