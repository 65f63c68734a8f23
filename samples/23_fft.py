"""Complex tiles: a batched FFT. Each group takes one row through a few passes of Stockham's algorithm.

The row goes back and forth between two local arrays, so its length is a power of 2 that fits there twice.
"""

import numpy as np

import ckw


def turned(z, turns):
    """`z` times a constant root of unity. Two of those need no arithmetic."""
    return z if turns == 0 else ckw.complex(z.imag, -z.real) if turns == 0.25 else z * (-1j) ** (4 * turns)


def small_fft(rows):
    """The transform down a list of tiles. Python's recursion leaves straight-line code."""
    if len(rows) == 1:
        return rows
    even, odd = small_fft(rows[::2]), [turned(z, k / len(rows)) for k, z in enumerate(small_fft(rows[1::2]))]
    return [a + b for a, b in zip(even, odd, strict=True)] + [a - b for a, b in zip(even, odd, strict=True)]


@ckw.kernel(contract=True, fold=True)
def fft(w, x, out):
    count, n = w.same_shape(x, out)
    w.require(n > 1 and n & (n - 1) == 0, "the length must be a power of 2")
    on_cpu, most = w.target.path == "cpu", min(w.choice("radix", 16, 4, 8, 32), n)
    lanes = min(w.target.vector_width(x.dtype), most, n // most) if on_cpu else 1
    stream = w.choice("stream", count * n > 2**20, count * n <= 2**20)
    # Each pass joins `radix` transforms of length `span`.
    passes = [(most**k, min(most, n // most**k)) for k in range(n.bit_length()) if most**k < n]
    twiddles = w.scratch(x.dtype, 2 * n, "twiddles")
    with w.stage("twiddles"):
        i = w.grid(n)
        for span, radix in passes[1:]:
            size = span * radix
            twiddles.store(ckw.exp(-2j * np.pi / size * (i // span * (i % span))), size + i, where=i < size)
    with w.stage("passes"):
        items = 1 if on_cpu else min(n // most, w.target.max_items)
        row, item = w.groups(count), w.items(items)
        halves = [w.local(x.dtype, (1, n), name) for name in ("ping", "pong")]
        places = [(x, row), *((halves[k % 2], 0) for k in range(len(passes) - 1)), (out, row)]
        for (span, radix), (source, old), (target, new) in zip(passes, places, places[1:], strict=False):
            if span > 1:
                w.barrier()
            with w.loop(item * lanes, n // radix, items * lanes) as j:
                for k in range(0, radix * lanes, 8) if on_cpu and span == most else ():
                    x.prefetch((row + 1, j * radix + k))  # The next row arrives meanwhile.
                rows = [source.load((old, j + k * (n // radix)), lanes) for k in range(radix)]
                if span == 1:
                    target.store(ckw.stack(small_fft(rows), 1).reshape(-1), (new, j * radix))
                else:
                    rows[1:] = [rows[k] * twiddles.load(span * (radix + k) + j % span, lanes) for k in range(1, radix)]
                    for k, z in enumerate(small_fft(rows)):
                        target.store(z, (new, (j // span * radix + k) * span + j % span), stream=stream)


if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((3, 1024), np.float32).view(np.complex64)
    out = np.empty_like(x)
    fft(x, out)
    np.testing.assert_allclose(out, np.fft.fft(x), atol=1e-4)
    print(fft.source(x, out))
