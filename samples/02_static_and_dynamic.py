"""Static dimensions fold into constants, and dynamic ones become parameters.

This uses `KernelWriter` directly, which needs no device until the launch.
"""

import numpy as np

import ckw


def scale(shape):
    w = ckw.KernelWriter("scale")
    x = w.tensor("x", ckw.TensorInfo(np.float32, shape))
    alpha = w.scalar("alpha", np.float32)
    rows = x.merge(1, 2)  # The same memory, seen with two axes.
    i, j = w.grid(x.dim(0), ckw.cdiv(x.dim(1, 2), 4))
    rows.store(rows.load((i, j * 4), 4) * alpha, (i, j * 4))
    return w.emit()


if __name__ == "__main__":
    for shape in [(5, 16, 3), ("rows", 16, 3), ("rows", None, 3)]:
        kernel = scale(shape)
        print(f"// {shape} takes {[parameter.name for parameter in kernel.parameters]}")
        print(kernel.source)
        data = np.ones((5, 16, 3), np.float32)
        ckw.launch(kernel, data, 2.0)
        np.testing.assert_array_equal(data, 2)
