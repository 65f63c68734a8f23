import numpy as np
from numba import prange

from benchmarks.programs.fluids import CX, CY, OPPOSITE, WEIGHTS
from benchmarks.programs.rivals import built, helper, python

f32 = np.float32


def heat_plate(u, alpha, steps):
    new = u.copy()
    for _ in range(steps):
        for i in prange(1, len(u) - 1):
            up, row, down, out = u[i - 1], u[i], u[i + 1], new[i]
            for j in range(len(row) - 2):
                out[j + 1] = row[j + 1] + alpha * (down[j + 1] + up[j + 1] + row[j + 2] + row[j] - 4 * row[j + 1])
        u, new = new, u
    return u


def heat_block(t, source, dt, steps):
    a, b = t, t.copy()
    for _ in range(steps):
        for i in prange(1, a.shape[0] - 1):
            for j in range(1, a.shape[1] - 1):
                row, out, heat = a[i, j], b[i, j], source[i, j]
                below, above, front, back = a[i - 1, j], a[i + 1, j], a[i, j - 1], a[i, j + 1]
                for k in range(len(row) - 2):
                    around = below[k + 1] + above[k + 1] + front[k + 1] + back[k + 1] + row[k] + row[k + 2]
                    out[k + 1] = row[k + 1] + dt * (around - 6 * row[k + 1] + heat[k + 1])
        for j in range(a.shape[1]):
            for k in range(a.shape[2]):
                b[0, j, k] = b[1, j, k]
        a, b = b, a
    if steps % 2:
        t[:] = a


@helper
def relax_row(up, row, down, charge, out, tolerance):
    for j in range(len(row) - 2):
        out[j + 1] = (down[j + 1] + up[j + 1] + row[j + 2] + row[j] + charge[j + 1]) * (1 / 4.02)
    count = 0
    for j in range(len(row)):
        count += abs(out[j] - row[j]) > tolerance
    return count


def poisson(rho, tolerance):
    old, phi = np.zeros_like(rho), np.zeros_like(rho)
    moving, sweeps = 1, 0
    while moving and sweeps < 5000:
        old, phi = phi, old
        moving = 0  # A count vectorises, where a maximum does not.
        for i in prange(1, len(rho) - 1):
            moving += relax_row(old[i - 1], old[i], old[i + 1], rho[i], phi[i], tolerance)
        sweeps += 1
    return phi, sweeps


def gauss_seidel(u, omega, sweeps):
    for _ in range(sweeps):
        for i in range(1, len(u) - 1):
            up, row, down = u[i - 1], u[i], u[i + 1]
            left = row[0]
            for j in range(len(row) - 2):
                rest = (1 - omega) * row[j + 1] + 0.25 * omega * (up[j + 1] + down[j + 1] + row[j + 2])
                left = rest + 0.25 * omega * left
                row[j + 1] = left


def driven_cavity(psi, w, nu, dt, steps):
    n = len(psi)
    h = 1 / (n - 1)
    a, b, old, new = psi, psi.copy(), w, w.copy()
    for step in range(steps):
        for _ in range(20):
            for i in prange(1, n - 1):
                up, row, down, out, spin = a[i - 1], a[i], a[i + 1], b[i], old[i]
                for j in range(n - 2):
                    out[j + 1] = 0.25 * (down[j + 1] + up[j + 1] + row[j + 2] + row[j] + h * h * spin[j + 1])
            a, b = b, a
        for j in range(n):
            old[0, j] = new[0, j] = -2 * a[1, j] / h**2
            old[-1, j] = new[-1, j] = -2 * a[-2, j] / h**2 - 2 / h
        for j in range(n):
            old[j, 0] = new[j, 0] = -2 * a[j, 1] / h**2
            old[j, -1] = new[j, -1] = -2 * a[j, -2] / h**2
        for i in prange(1, n - 1):
            up, row, down, out = old[i - 1], old[i], old[i + 1], new[i]
            north, here, south = a[i - 1], a[i], a[i + 1]
            for j in range(n - 2):
                carried = (south[j + 1] - north[j + 1]) * (row[j + 2] - row[j])
                carried += (here[j] - here[j + 2]) * (down[j + 1] - up[j + 1])
                laplacian = down[j + 1] + up[j + 1] + row[j + 2] + row[j] - 4 * row[j + 1]
                out[j + 1] = row[j + 1] + dt / h**2 * (nu * laplacian - 0.25 * carried)
        old, new = new, old
        if step == steps - 1 and steps % 2:
            w[:] = old


def shock_tube(rho, momentum, energy, end):
    n, t = len(rho), 0.0
    q, f, speed, flux = np.stack((rho, momentum, energy)), np.empty((3, n)), np.empty(n), np.empty(n)
    bits, top = speed.view(np.int64), np.empty(1, np.int64)  # Positive floats order as integers, which vectorise.
    while t < end:
        for i in range(n):
            inverse = 1 / q[0, i]
            u = q[1, i] * inverse
            p = 0.4 * (q[2, i] - 0.5 * q[1, i] * u)
            speed[i] = abs(u) + np.sqrt(1.4 * p * inverse)
            f[0, i], f[1, i], f[2, i] = q[1, i], q[1, i] * u + p, (q[2, i] + p) * u
        most = 0
        for i in range(n):
            most = max(most, bits[i])
        top[0] = most
        dt = min(0.8 / n / top.view(np.float64)[0], end - t)
        for c in range(3):
            qc, fc = q[c], f[c]
            for i in range(n - 1):
                flux[i] = 0.5 * (fc[i + 1] + fc[i] - max(speed[i + 1], speed[i]) * (qc[i + 1] - qc[i]))
            for i in range(n - 2):
                qc[i + 1] -= dt * n * (flux[i + 1] - flux[i])
        t += dt
    return q


@helper
def collide_row(f, out, solid, y, tau):
    height, width = solid.shape
    rho, ux, uy, line = np.empty(width), np.empty(width), np.empty(width), np.empty(width)
    for x in range(width):
        east, west = f[1, y, x] + f[5, y, x] + f[8, y, x], f[3, y, x] + f[6, y, x] + f[7, y, x]
        rho[x] = east + west + f[0, y, x] + f[2, y, x] + f[4, y, x]
        ux[x] = (east - west) / rho[x]
        uy[x] = (f[2, y, x] + f[5, y, x] + f[6, y, x] - f[4, y, x] - f[7, y, x] - f[8, y, x]) / rho[x]
    for k in range(9):
        mine, other, wall, to = f[k, y], f[OPPOSITE[k], y], solid[y], out[k, (y + CY[k]) % height]
        cx, cy, weight = 3.0 * CX[k], 3.0 * CY[k], WEIGHTS[k]
        for x in range(width):
            cu = cx * ux[x] + cy * uy[x]
            equilibrium = weight * rho[x] * (1 + cu + 0.5 * cu * cu - 1.5 * (ux[x] * ux[x] + uy[x] * uy[x]))
            bounced, relaxed = other[x], mine[x] + (equilibrium - mine[x]) / tau
            line[x] = bounced if wall[x] else relaxed
        shifted = to[1 + CX[k] :]
        for x in range(width - 2):
            shifted[x] = line[x + 1]
        to[CX[k] % width], to[(CX[k] - 1) % width] = line[0], line[-1]


def lattice_boltzmann(f, solid, tau, steps):
    a, b = f, np.empty_like(f)
    for _ in range(steps):
        for y in prange(len(solid)):
            collide_row(a, b, solid, np.int64(y), tau)
        a, b = b, a
    if steps % 2:
        f[:] = a


def seismic_shot(courant, wavelet):
    nz, nx = courant.shape
    before, now, record = np.zeros((nz, nx), f32), np.zeros((nz, nx), f32), np.empty((len(wavelet), nx), f32)
    for it in range(len(wavelet)):
        for i in prange(2, nz - 2):
            up2, up, row, down, down2, out, c = (
                now[i - 2],
                now[i - 1],
                now[i],
                now[i + 1],
                now[i + 2],
                before[i],
                courant[i],
            )
            for j in range(nx - 4):
                near = up[j + 2] + down[j + 2] + row[j + 1] + row[j + 3]
                far = up2[j + 2] + down2[j + 2] + row[j] + row[j + 4]
                laplacian = f32(4 / 3) * near - f32(1 / 12) * far - f32(5) * row[j + 2]
                out[j + 2] = f32(2) * row[j + 2] - out[j + 2] + c[j + 2] * laplacian
        before[4, nx // 2] += wavelet[it]
        before, now = now, before
        for j in range(nx):
            record[it, j] = now[3, j]
    return record


def kick(psi, potential, dt):
    for i in prange(len(psi)):
        for j in range(psi.shape[1]):
            z = psi[i, j]
            angle = dt * (z.real * z.real + z.imag * z.imag - potential[j])
            psi[i, j] = z * complex(np.cos(angle), np.sin(angle))


kicks = built(kick, parallel=False), built(kick, parallel=True)


@python
def split_step(psi, potential, dt, steps):
    drift = np.exp(-0.5j * dt * (2 * np.pi * np.fft.fftfreq(psi.shape[1], 0.1)) ** 2)
    psi = psi.copy()
    for _ in range(steps):
        kicks[psi.size > 10_000](psi, potential, dt)
        np.fft.fft(psi, out=psi)
        psi *= drift
        np.fft.ifft(psi, out=psi)
    return psi
