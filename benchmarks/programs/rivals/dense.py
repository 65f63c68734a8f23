import numpy as np
from numba import prange

from benchmarks.programs.rivals import helper


@helper
def dot(a, b):
    total = a.dtype.type(0)
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@helper
def subtract(y, factor, x):
    for i in range(len(y)):
        y[i] -= factor * x[i]


def gauss_solve(a, b):
    n = len(b)
    for k in range(n - 1):
        p = k
        for i in range(k + 1, n):
            if abs(a[i, k]) > abs(a[p, k]):
                p = i
        for j in range(n):
            a[k, j], a[p, j] = a[p, j], a[k, j]
        b[k], b[p] = b[p], b[k]
        for i in prange(k + 1, n):
            factor = a[i, k] / a[k, k]
            subtract(a[i, k:], factor, a[k, k:])
            b[i] -= factor * b[k]
    x = np.zeros(n)
    for i in range(n - 1, -1, -1):
        x[i] = (b[i] - dot(a[i, i + 1 :], x[i + 1 :])) / a[i, i]
    return x


def doolittle(a):
    n = len(a)
    lower, turned = np.eye(n), np.zeros((n, n))
    for i in range(n):
        turned[i, i] = a[i, i] - dot(lower[i, :i], turned[i, :i])
        for j in prange(i + 1, n):
            turned[j, i] = a[i, j] - dot(lower[i, :i], turned[j, :i])
            lower[j, i] = (a[j, i] - dot(lower[j, :i], turned[i, :i])) / turned[i, i]
    return lower, turned.T


def cholesky(a):
    n = len(a)
    low = np.zeros((n, n))
    for j in range(n):
        low[j, j] = np.sqrt(a[j, j] - dot(low[j, :j], low[j, :j]))
        for i in prange(j + 1, n):
            low[i, j] = (a[j, i] - dot(low[i, :j], low[j, :j])) / low[j, j]
    return low


def orthonormalise(v):
    q = v.T.copy()
    for i in range(len(q)):
        scale = 1 / np.sqrt(dot(q[i], q[i]))
        for k in range(q.shape[1]):
            q[i, k] *= scale
        for j in prange(i + 1, len(q)):
            subtract(q[j], dot(q[i], q[j]), q[i])
    return q.T


def conjugate_gradients(a, b, tolerance):
    x, r, p, ap = np.zeros_like(b), b.copy(), b.copy(), np.empty_like(b)
    rr = dot(r, r)
    for _ in range(len(b)):
        for i in prange(len(b)):
            ap[i] = dot(a[i], p)
        alpha = rr / dot(p, ap)
        subtract(x, -alpha, p)
        subtract(r, alpha, ap)
        latest = dot(r, r)
        if np.sqrt(latest) < tolerance:
            break
        for i in range(len(b)):
            p[i] = r[i] + latest / rr * p[i]
        rr = latest
    return x


def shortest_paths(distance):
    out = distance.copy()
    for k in range(len(out)):
        onward = out[k].copy()
        for i in prange(len(out)):
            row, there = out[i], out[i, k]
            for j in range(len(row)):
                row[j] = min(row[j], np.int32(there + onward[j]))
    return out


def logistic_newton(x, y, steps):
    """A block of rows at a time, which stays in the cache for BLAS."""
    n, m = x.shape
    beta, blocks = np.zeros(m), (n + 255) // 256
    hessians, slopes = np.empty((blocks, m, m)), np.empty((blocks, m))
    for _ in range(steps):
        for block in prange(blocks):
            part, wanted = x[block * 256 : block * 256 + 256], y[block * 256 : block * 256 + 256]
            weighted, miss = np.empty_like(part), part @ beta
            for i in range(len(part)):
                p = 1 / (1 + np.exp(-miss[i]))
                miss[i] = wanted[i] - p
                for j in range(m):
                    weighted[i, j] = part[i, j] * p * (1 - p)
            np.dot(part.T, weighted, hessians[block])
            np.dot(miss, part, slopes[block])
        beta = beta + np.linalg.solve(hessians.sum(0) + 1e-3 * np.eye(m), slopes.sum(0) - 1e-3 * beta)
    return beta
