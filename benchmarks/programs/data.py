"""Statistics with masks, histograms, scans and sorts, and small networks."""

import numpy as np

from benchmarks.programs.catalogue import Program


def sigma_clip(flux, sigmas):
    keep = np.isfinite(flux)
    for _ in range(20):
        mean, spread = flux[keep].mean(), flux[keep].std()
        inside = keep & (np.abs(flux - mean) < sigmas * spread)
        if inside.sum() == keep.sum():
            break
        keep = inside
    return mean, spread, flux[~keep]


def binned_profile(x, y, brightness, bins):
    radius = np.hypot(x, y)
    counts, _ = np.histogram(radius, bins=bins, range=(0, 3))
    totals, _ = np.histogram(radius, bins=bins, range=(0, 3), weights=brightness)
    return counts, totals / np.maximum(counts, 1)


def drawdown_risk(returns):
    wealth = np.cumprod(1 + returns, axis=1)
    peak = np.maximum.accumulate(wealth, axis=1)
    worst = (1 - wealth / peak).max(axis=1)
    limit = np.percentile(worst, 95)
    return limit, worst[worst > limit].mean(), np.median(wealth[:, -1])


def kolmogorov_smirnov(first, second):
    first, second = np.sort(first), np.sort(second)
    both = np.concatenate([first, second])
    below_first = np.searchsorted(first, both, side="right") / len(first)
    below_second = np.searchsorted(second, both, side="right") / len(second)
    return np.abs(below_first - below_second).max()


def k_means(points, k, rounds):
    centres = points[:k].copy()
    for _ in range(rounds):
        labels = ((points[:, None, :] - centres) ** 2).sum(axis=2).argmin(axis=1)
        for c in range(k):
            centres[c] = points[labels == c].mean(axis=0)
    return centres, labels


def train_classifier(x, labels, w1, w2, rate, batch):
    losses = np.zeros(len(x) // batch, np.float32)
    for step in range(len(losses)):
        xb, yb = x[step * batch : (step + 1) * batch], labels[step * batch : (step + 1) * batch]
        hidden = np.tanh(xb @ w1)
        logits = hidden @ w2
        p = np.exp(logits - logits.max(axis=1, keepdims=True))
        p /= p.sum(axis=1, keepdims=True)
        losses[step] = -np.log(p[np.arange(batch), yb]).mean()
        p[np.arange(batch), yb] -= 1
        back = (p @ w2.T) * (1 - hidden**2)
        w2 -= rate / batch * (hidden.T @ p)
        w1 -= rate / batch * (xb.T @ back)
    return losses


def echo_state(inputs, w_in, w, leak):
    state = np.zeros(len(w), np.float32)
    states = np.empty((len(inputs), len(w)), np.float32)
    for t, u in enumerate(inputs):
        state = (1 - leak) * state + leak * np.tanh(w_in @ u + w @ state)
        states[t] = state
    return states


def convolution_layer(images, filters, bias):
    """With a ReLU and 2 x 2 pooling. Channels are last."""
    n, height, width, _ = images.shape
    size = len(filters)
    out = np.empty((n, height - size + 1, width - size + 1, len(bias)), np.float32)
    for i in range(out.shape[1]):
        for j in range(out.shape[2]):
            patch = images[:, i : i + size, j : j + size, :, None]
            out[:, i, j] = (patch * filters).sum(axis=(1, 2, 3)) + bias
    out = np.maximum(out, 0)
    return out.reshape(n, out.shape[1] // 2, 2, out.shape[2] // 2, 2, -1).max(axis=(2, 4))


def singles(rng, *shape, scale=1.0):
    return rng.standard_normal(shape, np.float32) * np.float32(scale)


def lessons(rng, steps, batch, features, hidden):
    x = singles(rng, steps * batch, features)
    weights = singles(rng, features, hidden, scale=0.1), singles(rng, hidden, 10, scale=0.1)
    return x, x[:, :10].argmax(axis=1), *weights, 0.05, batch


def reservoir(rng, steps, n):
    return singles(rng, steps, 3), singles(rng, n, 3), singles(rng, n, n, scale=0.8 / n**0.5), 0.3


def layer(rng, n, side, channels, filters):
    return singles(rng, n, side, side, channels), singles(rng, 3, 3, channels, filters), singles(rng, filters)


PROGRAMS = [
    Program(sigma_clip, lambda rng, n: (rng.standard_t(3, n), 3.0), (200,), (250_000,), (6_000_000,)),
    Program(binned_profile, lambda rng, n: (*rng.standard_normal((3, n)), 50), (200,), (250_000,), (16_000_000,)),
    Program(
        drawdown_risk,
        lambda rng, n, days: (rng.uniform(-0.02, 0.021, (n, days)),),
        (30, 9),
        (4000, 250),
        (70_000, 250),
    ),
    Program(
        kolmogorov_smirnov, lambda rng, n: (rng.random(n), rng.random(n + n // 3)), (30,), (100_000,), (7_000_000,)
    ),
    Program(
        k_means, lambda rng, n, k, rounds: (rng.random((n, 4)), k, rounds), (40, 3, 9), (3000, 8, 10), (80_000, 16, 20)
    ),
    Program(train_classifier, lessons, (20, 4, 12, 5), (300, 32, 32, 64), (2000, 192, 160, 256)),
    Program(echo_state, reservoir, (21, 6), (2200, 100), (100_000, 300)),
    Program(convolution_layer, layer, (2, 8, 2, 3), (8, 34, 3, 16), (32, 90, 16, 32)),
]
