"""A matrix of 4-bit weights times a vector. Each lane is a row, and each 32-bit word holds eight of its weights."""

import numpy as np

import ckw

GROUP = 128  # So many weights of a row share a scale.
PANEL = 64  # So many rows are stored side by side.


@ckw.kernel(contract=True)
def int4_matvec(w, words, scales, x, out):
    width = w.choice("width", 4 * w.target.vector_width(np.float32) if w.target.path == "cpu" else 1, 1, 4, 16, 64)
    panel, j = w.grid(words.dim(0), PANEL // width)
    total = w.var(ckw.zeros(width, np.float32))
    with w.loop(scales.dim(1)) as group:
        excess = 8 * x.load(group * GROUP, GROUP).sum()  # Weights are stored 8 too high.
        partials = [w.var(ckw.full(width, start, np.float32)) for start in (-excess, 0)]
        with w.loop(group * (GROUP // 8), (group + 1) * (GROUP // 8)) as k:
            word = words.load((panel, k, j * width), width)
            for nibble in range(8):
                # A weight stays where it lies in its half of the word, and its factor is made smaller to match.
                half, place = divmod(4 * nibble, 16)
                weight = (word >> 16 * half) & (15 << place)
                partials[half] += weight.astype(np.float32) * (x.load(8 * k + nibble) / 2**place)
        total += sum(partials) * scales.load((panel, group, j * width), width)
    out.store(total, panel * PANEL + j * width)


def pack(weights, scales):
    """Weights from -8 to 7, of shape (rows, columns), and their scales, in the layout that the kernel reads."""
    nibbles = (weights + 8).astype(np.uint32).reshape(-1, PANEL, weights.shape[1] // 8, 8)
    words = (nibbles << np.arange(0, 32, 4, np.uint32)).sum(-1, np.uint32).view(np.int32)
    return words.mT.copy(), scales.reshape(len(words), PANEL, -1).mT.copy()


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    weights, scales = rng.integers(-8, 8, (128, 256)), rng.random((128, 256 // GROUP), np.float32)
    x, out = rng.standard_normal(256, np.float32), np.empty(128, np.float32)
    int4_matvec(*pack(weights, scales), x, out)
    np.testing.assert_allclose(out, (weights * scales.repeat(GROUP, 1)) @ x, atol=1e-3)
    print(int4_matvec.source(*pack(weights, scales), x, out))
