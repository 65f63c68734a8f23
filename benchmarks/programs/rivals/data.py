import numpy as np
from numba import prange

from benchmarks.programs.rivals import built, helper, python
from benchmarks.programs.rivals.dense import dot

f32 = np.float32
PARTS = 8


def sigma_clip(flux, sigmas):
    """What is kept is always an interval, so no mask is stored."""
    low, high, before, mean, spread = -1e308, 1e308, -1, 0.0, 0.0
    for round_ in range(21):
        count, total, squares = 0, 0.0, 0.0
        for i in prange(len(flux)):
            inside = (flux[i] > low) & (flux[i] < high)
            value = flux[i] if inside else 0.0
            count += inside
            total += value
            squares += value * value
        if count == before or round_ == 20:
            break
        before, mean = count, total / count
        spread = np.sqrt(squares / count - mean * mean)
        low, high = max(low, mean - sigmas * spread), min(high, mean + sigmas * spread)
    rejected, end = np.empty(len(flux) - count + 1), 0
    for value in flux:
        rejected[end] = value
        end += (value <= low) | (value >= high)
    return mean, spread, rejected[:end]


def binned_profile(x, y, brightness, bins):
    n, counts, totals = len(x), np.zeros((PARTS, bins + 16), np.int64), np.zeros((PARTS, bins + 16))
    for part in prange(PARTS):
        count, total = counts[part], totals[part]
        for i in range(np.uint64(part * n // PARTS), np.uint64((part + 1) * n // PARTS)):
            at = np.uint32(min(np.sqrt(x[i] * x[i] + y[i] * y[i]) * (bins / 3), bins))
            count[at] += 1
            total[at] += brightness[i]
    counted = counts.sum(0)[:bins]
    return counted, totals.sum(0)[:bins] / np.maximum(counted, 1)


def drawdown_risk(returns):
    worst, final = np.empty(len(returns)), np.empty(len(returns))
    for path in prange(len(returns)):
        row, wealth, peak, least = returns[path], 1.0, 0.0, 1.0
        for day in range(len(row)):
            wealth *= 1 + row[day]
            peak = max(peak, wealth)
            least = min(least, wealth / peak)
        worst[path], final[path] = 1 - least, wealth
    limit = np.percentile(worst, 95)
    return limit, worst[worst > limit].mean(), np.median(final)


def widest_gap(first, second):
    i, j, widest = 0, 0, 0.0
    while i < len(first) and j < len(second):
        a, b = first[i], second[j]
        i, j = i + (a <= b), j + (b <= a)
        widest = max(widest, abs(i / len(first) - j / len(second)))
    return widest


merge = built(widest_gap, parallel=False)


@python
def kolmogorov_smirnov(first, second):
    """NumPy sorts many times faster than Numba does."""
    return merge(np.sort(first), np.sort(second))


def k_means(points, k, rounds):
    (n, m), centres, labels = points.shape, points[:k].copy(), np.empty(len(points), np.int64)
    turned, blocks = points.T.copy(), (n + 511) // 512
    for _ in range(rounds):
        sums = np.zeros((blocks, k, m + 1))
        for block in prange(blocks):
            first = 512 * np.int64(block)
            label = labels[first : first + 512]
            best, distance = np.full(len(label), 1e300), np.zeros(len(label))
            for c in range(k):
                for axis in range(m):
                    along, centre = turned[axis, first:], centres[c, axis]
                    for i in range(len(label)):
                        distance[i] += (along[i] - centre) ** 2
                for i in range(len(label)):
                    held = label[i]
                    label[i] = c if distance[i] < best[i] else held
                    best[i], distance[i] = min(best[i], distance[i]), 0.0
            for i in range(len(label)):
                sums[block, label[i], m] += 1
                for axis in range(m):
                    sums[block, label[i], axis] += points[first + i, axis]
        total = sums.sum(0)
        for c in range(k):
            centres[c] = total[c, :m] / total[c, m]
    return centres, labels


@helper
def tanh(x):
    """Lambert's continued fraction, to within 1e-4. It vectorises, where the C library's function does not."""
    x = min(max(x, f32(-4.97)), f32(4.97))
    s = x * x
    return (
        x
        * (f32(135135) + s * (f32(17325) + s * (f32(378) + s)))
        / (f32(135135) + s * (f32(62370) + s * (f32(3150) + s * f32(28))))
    )


@helper
def descend(weights, rate, slope):
    weights, slope = weights.ravel(), slope.ravel()
    for i in range(len(weights)):
        weights[i] -= rate * slope[i]


def train_classifier(x, labels, w1, w2, rate, batch):
    losses = np.zeros(len(x) // batch, f32)
    for step in range(len(losses)):
        xb, yb = x[step * batch : (step + 1) * batch], labels[step * batch : (step + 1) * batch]
        hidden = xb @ w1
        flat = hidden.ravel()
        for i in range(len(flat)):
            flat[i] = tanh(flat[i])
        p = hidden @ w2
        for i in range(batch):
            row, total = p[i], f32(0)
            top = row.max()
            for c in range(len(row)):
                row[c] = np.exp(row[c] - top)
                total += row[c]
            for c in range(len(row)):
                row[c] /= total
            losses[step] -= np.log(row[yb[i]]) / batch
            row[yb[i]] -= 1
        back = p @ w2.T
        slopes = back.ravel()
        for i in range(len(flat)):
            slopes[i] *= f32(1) - flat[i] * flat[i]
        descend(w2, f32(rate / batch), hidden.T @ p)
        descend(w1, f32(rate / batch), xb.T @ back)
    return losses


def echo_state(inputs, w_in, w, leak):
    n, turned = len(w), w_in.T.copy()
    state, drive, states = np.zeros(n, f32), np.empty(n, f32), np.empty((len(inputs), n), f32)
    for t in range(len(inputs)):
        np.dot(w, state, drive)
        for k in range(len(turned)):
            for i in range(n):
                drive[i] += turned[k, i] * inputs[t, k]
        for i in range(n):
            states[t, i] = state[i] = f32(1 - leak) * state[i] + f32(leak) * tanh(drive[i])
    return states


def echo_state_by_rows(inputs, w_in, w, leak):
    n = len(w)
    state, drive, states = np.zeros(n, f32), np.empty(n, f32), np.empty((len(inputs), n), f32)
    for t in range(len(inputs)):
        for i in prange(n):
            drive[i] = dot(w[i], state) + dot(w_in[i], inputs[t])
        for i in range(n):
            states[t, i] = state[i] = f32(1 - leak) * state[i] + f32(leak) * tanh(drive[i])
    return states


def convolution_layer(images, filters, bias):
    """Two rows of patches at a time, times the filters, by BLAS."""
    (n, height, width, channels), size = images.shape, len(filters)
    rows, columns, span = (height - size + 1) // 2, width - size + 1, size * channels
    out, matrix = np.zeros((n, rows, columns // 2, len(bias)), f32), filters.reshape(size * span, -1)
    lines = images.reshape(n, height, -1)
    for image in prange(n):
        patches, sums = np.empty((2 * columns, size * span), f32), np.empty((2 * columns, len(bias)), f32)
        for i in range(rows):
            for at in range(2 * columns):
                for di in range(size):
                    line = lines[image, 2 * i + at // columns + di, at % columns * channels :]
                    patch = patches[at, di * span :]
                    for k in range(span):
                        patch[k] = line[k]
            np.dot(patches, matrix, sums)
            for at in range(2 * columns):
                to = out[image, i, at % columns // 2]
                for f in range(len(bias)):
                    to[f] = max(to[f], sums[at, f] + bias[f])
    return out
