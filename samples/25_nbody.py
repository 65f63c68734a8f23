"""Gravity between every pair of bodies. Each lane is one body, and takes the pull of all the others in turn.

`contract=True` lets any product fuse with a sum. `ckw.rsqrt` is quicker than a root, and leaves the divider free.
"""

import numpy as np

import ckw


@ckw.kernel(contract=True)
def gravity(w, places, masses, out, softening):
    axes, count = w.same_shape(places, out)
    lanes = w.target.vector_width(out.dtype)
    BODIES = w.choice("BODIES", 2 * lanes if w.target.path == "cpu" else 1, 1, lanes, 2 * lanes, 4 * lanes)
    first = w.grid(ckw.cdiv(count, BODIES)) * BODIES
    mine = places.load((0, first), (axes, BODIES))
    pull = w.var(ckw.zeros_like(mine))
    with w.loop(count) as other:
        apart = places.load((0, other), (axes, 1)) - mine
        squared = sum(apart * apart, softening**2)
        pull += apart * (masses.load(other) / squared * ckw.rsqrt(squared))
    out.store(pull, (0, first))


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    places, masses = rng.standard_normal((3, 1000), np.float32), rng.random(1000, np.float32)
    out = np.empty_like(places)
    gravity(places, masses, out, 0.1)
    apart = places[:, None, :] - places[:, :, None].astype(np.float64)
    expected = (apart * masses / ((apart**2).sum(0) + 0.1**2) ** 1.5).sum(2)
    np.testing.assert_allclose(out, expected, atol=1e-3)
    print(gravity.source(places, masses, out, 0.1))
