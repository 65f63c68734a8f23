"""Heat, flow and waves on grids."""

import numpy as np

from benchmarks.programs.catalogue import Program


def heat_plate(u, alpha, steps):
    new = u.copy()
    for _ in range(steps):
        new[1:-1, 1:-1] = u[1:-1, 1:-1] + alpha * (
            u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        )
        u, new = new, u
    return u


def heat_block(t, source, dt, steps):
    for _ in range(steps):
        centre = t[1:-1, 1:-1, 1:-1]
        txx = t[2:, 1:-1, 1:-1] - 2 * centre + t[:-2, 1:-1, 1:-1]
        tyy = t[1:-1, 2:, 1:-1] - 2 * centre + t[1:-1, :-2, 1:-1]
        tzz = t[1:-1, 1:-1, 2:] - 2 * centre + t[1:-1, 1:-1, :-2]
        t[1:-1, 1:-1, 1:-1] += dt * (txx + tyy + tzz + source[1:-1, 1:-1, 1:-1])
        t[0] = t[1]  # The floor is insulated.


def poisson(rho, tolerance):
    phi = np.zeros_like(rho)
    change, sweeps = 1.0, 0
    while change > tolerance and sweeps < 5000:
        old = phi.copy()
        phi[1:-1, 1:-1] = (old[2:, 1:-1] + old[:-2, 1:-1] + old[1:-1, 2:] + old[1:-1, :-2] + rho[1:-1, 1:-1]) / 4.02
        change = np.abs(phi - old).max()
        sweeps += 1
    return phi, sweeps


def gauss_seidel(u, omega, sweeps):
    rows, columns = u.shape
    for _ in range(sweeps):
        for i in range(1, rows - 1):
            for j in range(1, columns - 1):
                mean = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j + 1] + u[i, j - 1])
                u[i, j] += omega * (mean - u[i, j])


def relax_stream(psi, w, h, sweeps):
    for _ in range(sweeps):
        psi[1:-1, 1:-1] = 0.25 * (
            psi[2:, 1:-1] + psi[:-2, 1:-1] + psi[1:-1, 2:] + psi[1:-1, :-2] + h**2 * w[1:-1, 1:-1]
        )


def driven_cavity(psi, w, nu, dt, steps):
    h = 1 / (len(psi) - 1)
    for _ in range(steps):
        relax_stream(psi, w, h, 20)
        w[0, :] = -2 * psi[1, :] / h**2
        w[-1, :] = -2 * psi[-2, :] / h**2 - 2 / h
        w[:, 0] = -2 * psi[:, 1] / h**2
        w[:, -1] = -2 * psi[:, -2] / h**2
        u = (psi[2:, 1:-1] - psi[:-2, 1:-1]) / (2 * h)
        v = (psi[1:-1, :-2] - psi[1:-1, 2:]) / (2 * h)
        wx = (w[1:-1, 2:] - w[1:-1, :-2]) / (2 * h)
        wy = (w[2:, 1:-1] - w[:-2, 1:-1]) / (2 * h)
        laplacian = (w[2:, 1:-1] + w[:-2, 1:-1] + w[1:-1, 2:] + w[1:-1, :-2] - 4 * w[1:-1, 1:-1]) / h**2
        w[1:-1, 1:-1] += dt * (nu * laplacian - u * wx - v * wy)


def shock_tube(rho, momentum, energy, end):
    dx, gamma, t = 1 / len(rho), 1.4, 0.0
    q = np.array([rho, momentum, energy])
    while t < end:
        u = q[1] / q[0]
        p = (gamma - 1) * (q[2] - 0.5 * q[1] * u)
        speed = np.abs(u) + np.sqrt(gamma * p / q[0])
        dt = min(0.8 * dx / speed.max(), end - t)
        f = np.array([q[1], q[1] * u + p, (q[2] + p) * u])
        flux = 0.5 * (f[:, 1:] + f[:, :-1] - np.maximum(speed[1:], speed[:-1]) * (q[:, 1:] - q[:, :-1]))
        q[:, 1:-1] -= dt / dx * (flux[:, 1:] - flux[:, :-1])
        t += dt
    return q


CX = (0, 1, 0, -1, 0, 1, -1, -1, 1)
CY = (0, 0, 1, 0, -1, 1, 1, -1, -1)
OPPOSITE = (0, 3, 4, 1, 2, 7, 8, 5, 6)
WEIGHTS = (4 / 9, 1 / 9, 1 / 9, 1 / 9, 1 / 9, 1 / 36, 1 / 36, 1 / 36, 1 / 36)


def lattice_boltzmann(f, solid, tau, steps):
    for _ in range(steps):
        rho = f.sum(axis=0)
        ux = (f[1] + f[5] + f[8] - f[3] - f[6] - f[7]) / rho
        uy = (f[2] + f[5] + f[6] - f[4] - f[7] - f[8]) / rho
        out = np.empty_like(f)
        for k in range(9):
            cu = 3 * (CX[k] * ux + CY[k] * uy)
            equilibrium = WEIGHTS[k] * rho * (1 + cu + 0.5 * cu**2 - 1.5 * (ux**2 + uy**2))
            out[k] = f[k] + (equilibrium - f[k]) / tau
            out[k, solid] = f[OPPOSITE[k], solid]
        for k in range(9):
            f[k] = np.roll(out[k], (CY[k], CX[k]), axis=(0, 1))


def seismic_shot(courant, wavelet):
    nz, nx = courant.shape
    before, now = np.zeros((nz, nx), np.float32), np.zeros((nz, nx), np.float32)
    record = np.empty((len(wavelet), nx), np.float32)
    for it in range(len(wavelet)):
        near = now[1:-3, 2:-2] + now[3:-1, 2:-2] + now[2:-2, 1:-3] + now[2:-2, 3:-1]
        far = now[:-4, 2:-2] + now[4:, 2:-2] + now[2:-2, :-4] + now[2:-2, 4:]
        laplacian = 4 / 3 * near - 1 / 12 * far - 5 * now[2:-2, 2:-2]
        before[2:-2, 2:-2] = 2 * now[2:-2, 2:-2] - before[2:-2, 2:-2] + courant[2:-2, 2:-2] * laplacian
        before[4, nx // 2] += wavelet[it]
        before, now = now, before
        record[it] = now[3]
    return record


def split_step(psi, potential, dt, steps):
    """Schrödinger's nonlinear equation, for a batch of pulses."""
    k = 2 * np.pi * np.fft.fftfreq(psi.shape[1], 0.1)
    drift = np.exp(-0.5j * dt * k**2)
    for _ in range(steps):
        psi = psi * np.exp(-1j * dt * (potential - np.abs(psi) ** 2))
        psi = np.fft.ifft(drift * np.fft.fft(psi))
    return psi


def tube(rng, n, steps):
    left = np.arange(n) < n // 2
    return np.where(left, 1.0, 0.125), np.zeros(n), np.where(left, 2.5, 0.25), 0.37 * steps / n


def channel(rng, n, steps):
    y, x = np.mgrid[:n, : 2 * n]
    f = np.array(WEIGHTS)[:, None, None] * (1 + 0.01 * rng.random((9, n, 2 * n)))
    f[1] += 0.02
    return f, np.hypot(y - n / 2, x - n / 2) < n / 6, 0.7, steps


def survey(rng, n, steps):
    t = (np.arange(steps) - 20) / 8
    wavelet = (1 - 2 * t**2) * np.exp(-np.minimum(t**2, 30))
    return rng.uniform(0.1, 0.25, (n, n)).astype(np.float32), wavelet.astype(np.float32)


def pulses(rng, count, n, steps):
    x = 0.1 * (np.arange(n) - n / 2)
    return np.exp(1j * rng.random((count, 1)) * x) / (1 + x**2), 0.01 * np.cos(x), 0.002, steps


PROGRAMS = [
    Program(heat_plate, lambda rng, n, steps: (rng.random((n, n)), 0.2, steps), (9, 21), (150, 200), (600, 400)),
    Program(heat_block, lambda rng, n, steps: (*rng.random((2, n, n, n)), 0.1, steps), (7, 20), (30, 80), (100, 80)),
    Program(poisson, lambda rng, n, digits: (rng.random((n, n)), 10.0**-digits), (9, 2), (64, 3), (420, 5)),
    Program(gauss_seidel, lambda rng, n, sweeps: (rng.random((n, n)), 1.5, sweeps), (7, 3), (45, 8), (200, 35)),
    Program(
        driven_cavity,
        lambda rng, n, steps: (np.zeros((n, n)), np.zeros((n, n)), 0.1, 0.5 / n**2, steps),
        (9, 4),
        (51, 40),
        (201, 480),
    ),
    Program(shock_tube, tube, (30, 9), (1000, 380), (16_000, 6000)),
    Program(lattice_boltzmann, channel, (8, 9), (40, 30), (200, 170)),
    Program(seismic_shot, survey, (12, 25), (120, 200), (550, 1300)),
    Program(split_step, pulses, (2, 16, 20), (4, 512, 180), (32, 2048, 650)),
]
