"""Stars, atoms and electrons."""

import numpy as np

from benchmarks.programs.catalogue import Program


def gravity(position, mass, softening):
    apart = position[None, :, :] - position[:, None, :]
    cubed = (np.sum(apart**2, axis=-1) + softening**2) ** 1.5
    return np.sum(apart * (mass / cubed)[:, :, None], axis=1)


def star_cluster(position, velocity, mass, dt, steps):
    kinetic = np.empty(steps)
    for step in range(steps):
        position += 0.5 * dt * velocity
        velocity += dt * gravity(position, mass, 0.1)
        position += 0.5 * dt * velocity
        kinetic[step] = 0.5 * np.sum(mass * np.sum(velocity**2, axis=1))
    return kinetic


def lennard_jones(position, box, cutoff):
    force, energy = np.zeros_like(position), 0.0
    for i in range(len(position) - 1):
        apart = position[i + 1 :] - position[i]
        apart -= box * np.round(apart / box)
        r2 = (apart**2).sum(axis=1)
        near = r2 < cutoff**2
        inverse6 = 1 / r2[near] ** 3
        energy += np.sum(4 * inverse6 * (inverse6 - 1))
        push = (24 * inverse6 * (2 * inverse6 - 1) / r2[near])[:, None] * apart[near]
        force[i] -= push.sum(axis=0)
        force[i + 1 :][near] += push
    return force, energy


def particle_in_cell(x, v, cells, dt, steps):
    """An electrostatic plasma on a ring, whose cells have length 1."""
    for _ in range(steps):
        left = np.floor(x).astype(int)
        share = x - left
        right = (left + 1) % cells
        density = np.bincount(left, weights=1 - share, minlength=cells)
        np.add.at(density, right, share)
        field = np.cumsum(1 - density * cells / len(x))
        field -= field.mean()
        v -= dt * (field[left] * (1 - share) + field[right] * share)
        x += dt * v
        x %= cells
    return field


def cluster(rng, n, steps):
    return *rng.standard_normal((2, n, 3)), rng.random(n) / n, 0.01, steps


def crystal(rng, side):
    sites = 1.1 * np.indices((side,) * 3).reshape(3, -1).T
    return np.ascontiguousarray(sites + rng.normal(0, 0.04, sites.shape)), 1.1 * side, 2.5


def beams(rng, n, cells, steps):
    return rng.uniform(0, cells, n), rng.choice([-1.0, 1.0], n) + rng.normal(0, 0.1, n), cells, 0.05, steps


PROGRAMS = [
    Program(star_cluster, cluster, (6, 20), (100, 20), (600, 55)),
    Program(lennard_jones, crystal, (3,), (7,), (20,)),
    Program(particle_in_cell, beams, (50, 8, 20), (15_000, 64, 40), (500_000, 512, 100)),
]
