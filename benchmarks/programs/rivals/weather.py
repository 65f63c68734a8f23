import numpy as np
from numba import prange

from benchmarks.programs.rivals import helper


@helper
def minmod(ahead, behind):
    return max(min(ahead, behind), 0.0) + min(max(ahead, behind), 0.0)


@helper
def outflow(a, b, c, d, e, wind_behind, wind):
    """Of the middle one of five cells in a line."""
    behind, here, ahead = minmod(c - b, b - a), minmod(d - c, c - b), minmod(e - d, d - c)
    leaving = c + 0.5 * (1 - wind) * here if wind > 0 else d - 0.5 * (1 + wind) * ahead
    entering = b + 0.5 * (1 - wind_behind) * behind if wind_behind > 0 else c - 0.5 * (1 + wind_behind) * here
    return wind * leaving - wind_behind * entering


def tracer_transport(q, cx, cy):
    nx, ny, nz = q.shape
    out = np.empty_like(q)
    for row in prange(nx):
        i = np.int64(row)
        for j in range(ny):
            c, to = q[i, j], out[i, j]
            a, b, d, e, u0, u = q[i - 2, j], q[i - 1, j], q[(i + 1) % nx, j], q[(i + 2) % nx, j], cx[i - 1, j], cx[i, j]
            for k in range(nz):
                to[k] = c[k] - outflow(a[k], b[k], c[k], d[k], e[k], u0[k], u[k])
            a, b, d, e, u0, u = q[i, j - 2], q[i, j - 1], q[i, (j + 1) % ny], q[i, (j + 2) % ny], cy[i, j - 1], cy[i, j]
            for k in range(nz):
                to[k] -= outflow(a[k], b[k], c[k], d[k], e[k], u0[k], u[k])
    return out


def vertical_mixing(theta, diffusivity, dt):
    """A row of columns at a time, so that their divisions overlap."""
    nx, ny, nz = theta.shape
    for i in prange(nx):
        upper, rhs = np.zeros((nz + 1, 16)), np.zeros((nz + 1, 16))
        for first in range(0, ny, 16):
            t, d = theta[i, first : first + 16], diffusivity[i, first : first + 16]
            for k in range(nz):
                for j in range(len(t)):
                    below, above = dt * d[j, k], dt * d[j, k + 1]
                    pivot = 1 / (1 + below + above + below * upper[k, j])
                    upper[k + 1, j], rhs[k + 1, j] = -above * pivot, (t[j, k] + below * rhs[k, j]) * pivot
            for k in range(nz - 1, 0, -1):
                for j in range(16):
                    rhs[k, j] -= upper[k, j] * rhs[k + 1, j]
            for j in range(len(t)):
                for k in range(nz):
                    t[j, k] = rhs[k + 1, j]


def rainfall(t, q, pressure, steps):
    levels, ny, nx = t.shape
    total = np.zeros((ny, nx))
    for i in prange(ny):
        for _ in range(steps):
            rain = np.zeros(nx)
            for k in range(levels):
                warm, wet, scale = t[k, i], q[k, i], 0.622 * 611.2 / pressure[k]
                for j in range(nx):
                    excess = wet[j] - scale * np.exp(17.67 * (warm[j] - 273.15) / (warm[j] - 29.65))
                    change = 0.2 * excess if excess > 0 else max(0.05 * excess, -rain[j])
                    wet[j] -= change
                    warm[j] += 2490 * change
                    rain[j] += change
            for j in range(nx):
                total[i, j] += rain[j]
    return total
