"""Dynamic programming, checksums and sparse matrices."""

import numpy as np

from benchmarks.programs.catalogue import Program


def local_alignment(a, b, match, mismatch, gap):
    score = np.zeros((len(a) + 1, len(b) + 1), np.int32)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            pair = match if a[i - 1] == b[j - 1] else mismatch
            score[i, j] = max(0, score[i - 1, j - 1] + pair, score[i - 1, j] - gap, score[i, j - 1] - gap)
    return score.max()


def knapsack(weights, values, capacity):
    best = np.zeros(capacity + 1, np.int64)
    for weight, value in zip(weights, values, strict=True):
        best[weight:] = np.maximum(best[weight:], best[:-weight] + value)
    return best


def viterbi(transition, emission, observed):
    """The likeliest hidden states. The two tables hold logarithms."""
    length = len(observed)
    came_from = np.zeros((length, len(transition)), np.int64)
    score = emission[:, observed[0]]
    for t in range(1, length):
        options = score[:, None] + transition
        came_from[t] = options.argmax(axis=0)
        score = options.max(axis=0) + emission[:, observed[t]]
    states = np.zeros(length, np.int64)
    states[-1] = score.argmax()
    for t in range(length - 1, 0, -1):
        states[t - 1] = came_from[t, states[t]]
    return states


def crc32(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= int(byte)
        for _ in range(8):
            if crc & 1:
                crc = (crc >> 1) ^ 0xEDB88320
            else:
                crc >>= 1
    return crc ^ 0xFFFFFFFF


def sparse_product(starts, columns, values, x):
    y = np.zeros(len(starts) - 1)
    for row in range(len(y)):
        begin, end = starts[row], starts[row + 1]
        y[row] = values[begin:end] @ x[columns[begin:end]]
    return y


def page_rank(source, target, pages, tolerance):
    links = np.maximum(np.bincount(source, minlength=pages), 1)
    rank = np.full(pages, 1 / pages)
    while True:
        new = 0.15 / pages + 0.85 * np.bincount(target, weights=(rank / links)[source], minlength=pages)
        if np.abs(new - rank).sum() < tolerance:
            return new
        rank = new


def markov(rng, states, length):
    return np.log(rng.random((states, states))), np.log(rng.random((states, 20))), rng.integers(0, 20, length)


def sparse(rng, rows):
    starts = np.concatenate([[0], np.cumsum(rng.integers(0, 30, rows))]).astype(np.int32)
    columns = rng.integers(0, rows, starts[-1], np.int32)
    return starts, columns, rng.random(starts[-1]), rng.random(rows)


PROGRAMS = [
    Program(
        local_alignment,
        lambda rng, m, n: (rng.integers(0, 4, m, np.uint8), rng.integers(0, 4, n, np.uint8), 2, -1, 2),
        (9, 19),
        (120, 130),
        (1200, 1300),
    ),
    Program(
        knapsack,
        lambda rng, n, capacity: (*rng.integers(1, capacity // 4, (2, n)), capacity),
        (20, 30),
        (1200, 20_000),
        (12_000, 150_000),
    ),
    Program(viterbi, markov, (4, 21), (24, 1500), (64, 70_000)),
    Program(crc32, lambda rng, n: (rng.integers(0, 256, n, np.uint8),), (21,), (15_000,), (1_500_000,)),
    Program(sparse_product, sparse, (21,), (4500,), (400_000,)),
    Program(
        page_rank,
        lambda rng, pages: (*rng.integers(0, pages, (2, 8 * pages)), pages, 1e-8),
        (20,),
        (10_000,),
        (400_000,),
    ),
]
