"""Pieces of an atmospheric model: horizontal stencils, and sweeps up and down each column."""

import numpy as np

from benchmarks.programs.catalogue import Program


def limited_slope(q, axis):
    ahead, behind = np.roll(q, -1, axis) - q, q - np.roll(q, 1, axis)
    return np.where(ahead * behind > 0, np.sign(ahead) * np.minimum(np.abs(ahead), np.abs(behind)), 0.0)


def tracer_transport(q, cx, cy):
    """One step of an upwind scheme with a minmod limiter, on a periodic domain. The axes are x, y and height."""
    tendency = np.zeros(q.shape)
    for axis, c in enumerate((cx, cy)):
        slope = limited_slope(q, axis)
        from_behind = q + 0.5 * (1 - c) * slope
        from_ahead = np.roll(q, -1, axis) - 0.5 * (1 + c) * np.roll(slope, -1, axis)
        flux = c * np.where(c > 0, from_behind, from_ahead)
        tendency -= flux - np.roll(flux, 1, axis)
    return q + tendency


def vertical_mixing(theta, diffusivity, dt):
    """Implicit diffusion in each column, by Thomas's algorithm. Height is the last axis."""
    nz = theta.shape[2]
    upper, rhs = np.empty_like(theta), np.empty_like(theta)
    above = dt * diffusivity[:, :, 1]
    upper[:, :, 0] = -above / (1 + above)
    rhs[:, :, 0] = theta[:, :, 0] / (1 + above)
    for k in range(1, nz):
        below, above = dt * diffusivity[:, :, k], dt * diffusivity[:, :, k + 1]
        pivot = 1 / (1 + below + above + below * upper[:, :, k - 1])
        upper[:, :, k] = -above * pivot
        rhs[:, :, k] = (theta[:, :, k] + below * rhs[:, :, k - 1]) * pivot
    theta[:, :, -1] = rhs[:, :, -1]
    for k in reversed(range(nz - 1)):
        theta[:, :, k] = rhs[:, :, k] - upper[:, :, k] * theta[:, :, k + 1]


def saturation(t, p):
    return 0.622 * 611.2 * np.exp(17.67 * (t - 273.15) / (t - 29.65)) / p


def rainfall(t, q, pressure, steps):
    """Condenses vapour, and lets the rain evaporate as it falls. Height is the first axis, from the top."""
    total = np.zeros(t.shape[1:])
    for _ in range(steps):
        rain = np.zeros(t.shape[1:])
        for k, p in enumerate(pressure):
            excess = q[k] - saturation(t[k], p)
            change = np.where(excess > 0, 0.2 * excess, np.maximum(0.05 * excess, -rain))
            q[k] -= change
            t[k] += 2490 * change
            rain += change
        total += rain
    return total


def winds(rng, n, levels):
    return rng.random((n, n, levels)), *rng.uniform(-0.4, 0.4, (2, n, n, levels))


def columns(rng, n, levels):
    diffusivity = rng.random((n, n, levels + 1))
    diffusivity[:, :, [0, -1]] = 0
    return 280 + rng.random((n, n, levels)), diffusivity, 2.0


def sounding(rng, n, levels, steps):
    pressure = np.linspace(3e4, 1e5, levels)
    t = np.linspace(240, 295, levels)[:, None, None] + rng.random((levels, n, n))
    return t, saturation(t, pressure[:, None, None]) * rng.uniform(0.7, 1.3, t.shape), pressure, steps


PROGRAMS = [
    Program(tracer_transport, winds, (6, 3), (90, 40), (280, 64)),
    Program(vertical_mixing, columns, (4, 21), (96, 60), (400, 80)),
    Program(rainfall, sounding, (4, 21, 3), (48, 40, 8), (256, 60, 25)),
]
