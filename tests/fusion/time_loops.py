"""Time loops over grids in plain NumPy. Each takes its arrays, and then a number of steps."""

import numpy as np

from benchmarks.programs.fluids import heat_block, heat_plate


def jacobi_line(a, b, steps):
    for _ in range(steps):
        b[1:-1] = 0.33333 * (a[:-2] + a[1:-1] + a[2:])
        a[1:-1] = 0.33333 * (b[:-2] + b[1:-1] + b[2:])


def with_copy(u, steps):
    for _ in range(steps):
        old = u.copy()
        u[1:-1, 1:-1] = 0.25 * (old[2:, 1:-1] + old[:-2, 1:-1] + old[1:-1, 2:] + old[1:-1, :-2])
    return old


def insulated(u, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] += 0.1 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])
        u[0], u[-1] = u[1], u[-2]
        u[:, 0] = 1


def periodic(u, steps):
    for _ in range(steps):
        u = 0.6 * u + 0.1 * (np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1))
    return u


def fdtd(ex, ey, hz, steps):
    source = hz[0] * 2
    for t in range(steps):
        ey[0, :] = source[t]
        ey[1:, :] -= 0.5 * (hz[1:, :] - hz[:-1, :])
        ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
        hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])


def wave(old, now, steps):
    for _ in range(steps):
        around = now[2:, 1:-1] + now[:-2, 1:-1] + now[1:-1, 2:] + now[1:-1, :-2] - 4 * now[1:-1, 1:-1]
        old[1:-1, 1:-1] = 2 * now[1:-1, 1:-1] - old[1:-1, 1:-1] + 0.2 * around
        old, now = now, old
    return now * 1


def swapped(u, new, steps):
    for _ in range(steps):
        new[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
        u, new = new, u


def plate(u, steps):
    return heat_plate(u, 0.2, steps)


def block(t, source, steps):
    heat_block(t, source, 0.1, steps)


# With the number of their axes.
TIME_LOOPS = {jacobi_line: 1, block: 3} | dict.fromkeys((plate, with_copy, insulated, periodic, fdtd, wave, swapped), 2)


def grids(function, *shape):
    return [*np.random.default_rng(shape).random((function.__code__.co_argcount - 1, *shape))]
