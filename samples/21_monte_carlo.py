"""Prices an Asian call option by simulation. Each lane is a path, whose random numbers follow from its own number."""

import math

import numpy as np

import ckw

DRAWS = 4  # One call of the generator gives this many.


@ckw.kernel(contract=True)
def asian_call(w, payoffs, seed, spot, strike, drift, spread, *, steps):
    """`drift` and `spread` are the mean and the deviation of one step in the logarithm of the price."""
    w.require(steps % DRAWS == 0, f"steps must be a multiple of {DRAWS}")
    width = w.choice("width", 2 * w.target.vector_width(np.float32) if w.target.path == "cpu" else 1, 1, 4, 16, 32)
    first = w.grid(ckw.cdiv(payoffs.dim(0), width)) * width
    paths = first + ckw.arange(width)
    growth, total = (w.var(ckw.zeros(width, np.float32)) for _ in range(2))
    with w.loop(0, steps, DRAWS) as step:
        for shock in ckw.random.normal(seed, paths * steps + step, draws=DRAWS):
            growth += drift + spread * shock
            total += ckw.exp(growth)
    payoffs.store(ckw.maximum(total * (spot / steps) - strike, 0), first)


def market(steps, rate=0.05, volatility=0.2):
    """The drift and the spread for one year in so many steps."""
    return (rate - volatility**2 / 2) / steps, volatility / math.sqrt(steps)


if __name__ == "__main__":
    payoffs, steps = np.empty(2000, np.float32), 8
    asian_call(payoffs, 1, 100.0, 100.0, *market(steps), steps=steps)
    prices = 100 * np.exp(np.random.default_rng(0).normal(*market(steps), (100_000, steps)).cumsum(1))
    expected = np.maximum(prices.mean(1) - 100, 0)
    assert abs(payoffs.mean() - expected.mean()) < 3 * expected.std() / math.sqrt(len(payoffs))
    print(asian_call.source(payoffs, 1, 100.0, 100.0, *market(steps), steps=steps))
