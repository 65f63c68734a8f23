"""The gallery's peers in Numba, written as its manual advises: parallel, with fastmath, in the dtypes that ckw uses."""

import numba
import numpy as np
from numba import prange

jit = numba.njit(parallel=True, fastmath=True)


@jit
def mandelbrot(counts, left, top, pitch, limit):
    for i in prange(counts.shape[0]):
        for j in range(counts.shape[1]):
            cx, cy = left + np.float32(j) * pitch, top + np.float32(i) * pitch
            x = y = np.float32(0)
            steps = 0
            while steps < limit and x * x + y * y <= np.float32(4):
                x, y = x * x - y * y + cx, (x + x) * y + cy
                steps += 1
            counts[i, j] = steps
