"""Tuning: declare choices, call `.tune`, and every later call with these shapes uses the winner, in any process.

The tuner works on copies, so a kernel that updates its argument in place is safe to tune. It also holds each
candidate's output against the reference, and so rejects the shortcut planted here, however fast it is.
"""

import numpy as np

import ckw


@ckw.kernel
def decay(w, x, rate, *, VEC=ckw.choice(1, 4, 16), TAIL=ckw.choice(True, False)):
    rows, cols = x.shape
    i, j = w.grid(rows, ckw.cdiv(cols, VEC) if TAIL else cols // VEC)  # Without the tail, a ragged row is cut short.
    at = (i, j * VEC)
    x.store(x.load(at, VEC) * ckw.exp(-rate * x.load(at, VEC)), at)


if __name__ == "__main__":
    x = np.random.default_rng(0).random((500, 1003), np.float32)
    expected = x * np.exp(-0.5 * x)

    print(decay.tune(x, 0.5, mode="rapid", reference=expected))

    decay(x, 0.5)
    np.testing.assert_allclose(x, expected, rtol=1e-5)
