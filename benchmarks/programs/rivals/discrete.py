import numpy as np
from numba import prange

PARTS = 2


def local_alignment(a, b, match, mismatch, gap):
    row, best = np.zeros(len(b), np.int32), 0
    for i in range(len(a)):
        corner = left = 0
        for j in range(len(b)):
            above = row[j]
            left = max(max(0, corner + (match if a[i] == b[j] else mismatch), above - gap), left - gap)
            row[j], corner, best = left, above, max(best, left)
    return np.array([best], np.int32)[:1].reshape(())


def knapsack(weights, values, capacity):
    best, new = np.zeros(capacity + 1, np.int64), np.zeros(capacity + 1, np.int64)
    for item in range(len(weights)):
        weight, value = weights[item], values[item]
        for c in range(weight):
            new[c] = best[c]
        without, to = best[weight:], new[weight:]
        for c in prange(len(to)):
            to[c] = max(without[c], best[c] + value)
        best, new = new, best
    return best


def viterbi(transition, emission, observed):
    length, n = len(observed), len(transition)
    came_from, score, best = np.zeros((length, n), np.int64), emission[:, observed[0]].copy(), np.empty(n)
    for t in range(1, length):
        choice = came_from[t]
        for j in range(n):
            best[j] = score[0] + transition[0, j]
        for i in range(1, n):
            row, before = transition[i], score[i]
            for j in range(n):
                option, held, chosen = before + row[j], best[j], choice[j]
                best[j], choice[j] = max(option, held), (i if option > held else chosen)
        for j in range(n):
            score[j] = best[j] + emission[j, observed[t]]
    states = np.zeros(length, np.int64)
    states[-1] = score.argmax()
    for t in range(length - 1, 0, -1):
        states[t - 1] = came_from[t, states[t]]
    return states


def crc32(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0xEDB88320 & -(crc & 1))
    return crc ^ 0xFFFFFFFF


def sparse_product(starts, columns, values, x):
    y = np.empty(len(starts) - 1)
    for row in prange(len(y)):
        total = 0.0
        for k in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            total += values[k] * x[np.uint32(columns[k])]
        y[row] = total
    return y


def page_rank(source, target, pages, tolerance):
    links, rank, n = np.maximum(np.bincount(source, minlength=pages), 1), np.full(pages, 1 / pages), len(source)
    shares, sums, change = rank / links, np.zeros((PARTS, pages)), np.inf
    while change >= tolerance:
        for part in prange(PARTS):
            total = sums[part]
            for k in range(np.uint64(part * n // PARTS), np.uint64((part + 1) * n // PARTS)):
                total[np.uint64(target[k])] += shares[np.uint64(source[k])]
        change = 0.0
        for page in prange(pages):
            new = 0.15 / pages
            for each in range(PARTS):
                new += 0.85 * sums[each, page]
                sums[each, page] = 0
            change += abs(new - rank[page])
            rank[page], shares[page] = new, new / links[page]
    return rank
