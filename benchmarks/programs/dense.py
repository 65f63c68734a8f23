"""Linear algebra as the textbooks spell it out."""

import numpy as np

from benchmarks.programs.catalogue import Program


def gauss_solve(a, b):
    """Elimination with partial pivoting, in place."""
    n = len(b)
    for k in range(n - 1):
        p = k + np.argmax(np.abs(a[k:, k]))
        if p != k:
            a[[k, p]] = a[[p, k]]
            b[k], b[p] = b[p], b[k]
        factors = a[k + 1 :, k] / a[k, k]
        a[k + 1 :, k:] -= np.outer(factors, a[k, k:])
        b[k + 1 :] -= factors * b[k]
    x = np.zeros(n)
    for i in range(n - 1, -1, -1):
        x[i] = (b[i] - a[i, i + 1 :] @ x[i + 1 :]) / a[i, i]
    return x


def doolittle(a):
    n = a.shape[0]
    lower, upper = np.eye(n), np.zeros((n, n))
    for i in range(n):
        for j in range(i, n):
            upper[i, j] = a[i, j] - lower[i, :i] @ upper[:i, j]
        for j in range(i + 1, n):
            lower[j, i] = (a[j, i] - lower[j, :i] @ upper[:i, i]) / upper[i, i]
    return lower, upper


def cholesky(a):
    n = len(a)
    low = np.zeros_like(a)
    for i in range(n):
        for j in range(i + 1):
            rest = a[i, j] - np.dot(low[i, :j], low[j, :j])
            if i == j:
                low[i, j] = np.sqrt(rest)
            else:
                low[i, j] = rest / low[j, j]
    return low


def orthonormalise(v):
    """The columns, by modified Gram-Schmidt."""
    q = v.copy()
    for i in range(q.shape[1]):
        q[:, i] /= np.linalg.norm(q[:, i])
        for j in range(i + 1, q.shape[1]):
            q[:, j] -= (q[:, i] @ q[:, j]) * q[:, i]
    return q


def conjugate_gradients(a, b, tolerance):
    x = np.zeros_like(b)
    r = b.copy()
    p = r.copy()
    rr = r @ r
    for _ in range(len(b)):
        ap = a @ p
        alpha = rr / (p @ ap)
        x += alpha * p
        r -= alpha * ap
        latest = r @ r
        if np.sqrt(latest) < tolerance:
            break
        p = r + latest / rr * p
        rr = latest
    return x


def shortest_paths(distance):
    for k in range(len(distance)):
        distance = np.minimum(distance, distance[:, k, None] + distance[None, k, :])
    return distance


def logistic_newton(x, y, steps):
    beta = np.zeros(x.shape[1])
    for _ in range(steps):
        p = 1 / (1 + np.exp(-x @ beta))
        hessian = x.T @ (x * (p * (1 - p))[:, None]) + 1e-3 * np.eye(len(beta))
        beta += np.linalg.solve(hessian, x.T @ (y - p) - 1e-3 * beta)
    return beta


def definite(rng, n, margin=1.0):
    """Symmetric, with eigenvalues from about `margin` to 2 more."""
    a = rng.standard_normal((n, n))
    return (a + a.T) / np.sqrt(8 * n) + (1 + margin) * np.eye(n)


def trial(rng, n, features, steps):
    x = rng.standard_normal((n, features))
    return x, (x[:, 0] + 2 * rng.standard_normal(n) > 0).astype(float), steps


PROGRAMS = [
    Program(gauss_solve, lambda rng, n: (rng.standard_normal((n, n)), rng.random(n)), (19,), (280,), (1300,)),
    Program(doolittle, lambda rng, n: (definite(rng, n),), (19,), (90,), (800,)),
    Program(cholesky, lambda rng, n: (definite(rng, n),), (19,), (140,), (1300,)),
    Program(orthonormalise, lambda rng, m, n: (rng.standard_normal((m, n)),), (25, 19), (200, 90), (900, 660)),
    Program(
        conjugate_gradients,
        lambda rng, n: (definite(rng, n, 0.02), rng.random(n), 1e-9),
        (40,),
        (1000,),
        (4500,),
    ),
    Program(shortest_paths, lambda rng, n: (rng.integers(1, 1000, (n, n), np.int32),), (19,), (320,), (1300,)),
    Program(logistic_newton, trial, (60, 3, 8), (30_000, 14, 12), (400_000, 24, 18)),
]
