"""What the operators should give, in float64 NumPy that shares no code with them."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def windows(x, size, stride, padding, dilation=(1, 1), fill=0.0):
    """(N, OH, OW, C, KH, KW). `padding` is ((top, bottom), (left, right))."""
    padded = np.pad(np.asarray(x, np.float64), ((0, 0), *padding, (0, 0)), constant_values=fill)
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(size, dilation, strict=True)]
    return sliding_window_view(padded, spans, (1, 2))[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]]


def conv2d(x, w, bias=None, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1), groups=1):
    inputs = np.split(windows(x, w.shape[1:3], stride, padding, dilation), groups, axis=3)
    filters = np.split(np.asarray(w, np.float64), groups)
    parts = [np.tensordot(part, own, ((4, 5, 3), (1, 2, 3))) for part, own in zip(inputs, filters, strict=True)]
    return np.concatenate(parts, axis=-1) + (0 if bias is None else bias)


def pool2d(x, kind, size, stride, padding, exclude_padding=False):
    if kind == "max":
        return windows(x, size, stride, padding, fill=-np.inf).max(axis=(4, 5))
    powers = np.asarray(x, np.float64) ** (2 if kind == "l2" else 1)
    counted = windows(np.ones(x.shape), size, stride, padding, fill=float(not exclude_padding)).sum(axis=(4, 5))
    mean = windows(powers, size, stride, padding).sum(axis=(4, 5)) / counted
    return np.sqrt(mean) if kind == "l2" else mean


def resize(x, size, method, sampling):
    """`sampling` is "center", "top_left" or "corners"."""
    result = np.asarray(x, np.float64)
    for axis, new in zip((1, 2), size, strict=True):
        old, i = x.shape[axis], np.arange(new)
        places = {
            "center": (i + 0.5) * old / new - 0.5,
            "top_left": i * old / new,
            "corners": i * (old - 1) / max(new - 1, 1),
        }[sampling]
        if method == "nearest":
            picks = np.floor(places + 1e-9 + (0 if sampling == "top_left" else 0.5)).astype(int)
            result = np.take(result, picks, axis)
        else:
            result = np.apply_along_axis(
                lambda line, at=places: np.interp(at, np.arange(len(line)), line), axis, result
            )
    return result


def close(got, expected, dtype=np.float32, slack=1):
    """To within a few roundings of the largest result. NaN and infinities must be in the same places."""
    assert (got.shape, got.dtype) == (np.shape(expected), dtype)
    scale = np.abs(expected, where=np.isfinite(expected), out=np.zeros(got.shape)).max(initial=0)
    tolerance = {2: 1e-3, 4: 3e-6, 8: 1e-14}[got.itemsize]
    np.testing.assert_allclose(got, expected, rtol=0, atol=slack * tolerance * scale)


def normal(rng, shape, dtype=np.float32):
    return np.asarray(rng.standard_normal(shape)).astype(dtype)
