import numpy as np
from numba import prange

PARTS = 8


def star_cluster(position, velocity, mass, dt, steps):
    n, kinetic, p = len(mass), np.zeros(steps), position.T.copy()
    for step in range(steps):
        for i in range(n):
            for axis in range(3):
                p[axis, i] += 0.5 * dt * velocity[i, axis]
        for i in prange(n):
            ax = ay = az = 0.0
            for j in range(n):
                dx, dy, dz = p[0, j] - p[0, i], p[1, j] - p[1, i], p[2, j] - p[2, i]
                r2 = dx * dx + dy * dy + dz * dz + 0.01
                pull = mass[j] / (r2 * np.sqrt(r2))
                ax, ay, az = ax + dx * pull, ay + dy * pull, az + dz * pull
            velocity[i, 0] += dt * ax
            velocity[i, 1] += dt * ay
            velocity[i, 2] += dt * az
        for i in range(n):
            for axis in range(3):
                p[axis, i] += 0.5 * dt * velocity[i, axis]
                kinetic[step] += 0.5 * mass[i] * velocity[i, axis] ** 2
    position[:] = p.T
    return kinetic


def lennard_jones(position, box, cutoff):
    n, p = len(position), position.T.copy()
    forces, energies = np.zeros((PARTS, n, 3)), np.zeros(PARTS)
    for part in prange(PARTS):
        force, r2 = forces[part], np.empty(n)
        for i in range(part, n - 1, PARTS):
            xs, ys, zs, x, y, z = p[0, i + 1 :], p[1, i + 1 :], p[2, i + 1 :], p[0, i], p[1, i], p[2, i]
            for j in range(len(xs)):
                dx, dy, dz = xs[j] - x, ys[j] - y, zs[j] - z
                dx, dy, dz = dx - box * np.rint(dx / box), dy - box * np.rint(dy / box), dz - box * np.rint(dz / box)
                r2[j] = dx * dx + dy * dy + dz * dz
            for j in range(len(xs)):
                if r2[j] < cutoff * cutoff:
                    inverse = 1 / r2[j]
                    inverse6 = inverse * inverse * inverse
                    energies[part] += 4 * inverse6 * (inverse6 - 1)
                    for axis in range(3):
                        apart = p[axis, i + 1 + j] - p[axis, i]
                        push = 24 * inverse6 * (2 * inverse6 - 1) * inverse * (apart - box * np.rint(apart / box))
                        force[i, axis] -= push
                        force[i + 1 + j, axis] += push
    return forces.sum(0), energies.sum()


def particle_in_cell(x, v, cells, dt, steps):
    """One pass a step: a particle is deposited as soon as it has moved."""
    n, field = len(x), np.zeros(cells + 1)
    for step in range(steps + 1):
        densities = np.zeros((PARTS, cells + 16))
        for part in prange(PARTS):
            xs, vs = x[part * n // PARTS : (part + 1) * n // PARTS], v[part * n // PARTS :]
            density = densities[part]
            for i in range(len(xs)):
                at = xs[i]
                if step:
                    left = np.uint32(at)
                    vs[i] -= dt * (field[left] + (field[left + 1] - field[left]) * (at - left))
                    at += dt * vs[i]
                    xs[i] = at = at - cells * np.floor(at / cells)
                left = np.uint32(at)
                density[left] += 1 - (at - left)
                density[left + 1] += at - left
        if step < steps:
            total = densities.sum(0)
            total[0] += total[cells]
            summed = np.cumsum(1 - total[:cells] * cells / n)
            field[:cells] = summed - summed.mean()
            field[cells] = field[0]
    return field[:cells]
