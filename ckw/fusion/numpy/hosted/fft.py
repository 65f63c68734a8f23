"""NumPy's Fourier transforms, which run on the host."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ckw.fusion.graph import GraphNode, Shape
from ckw.fusion.numpy.hosted import library
from ckw.fusion.tracing.array import traced
from ckw.fusion.tracing.handlers import Table
from ckw.fusion.tracing.numbers import as_number, as_size, static
from ckw.ir.sizes import Size

_FROM_REAL = ("rfft", "rfft2", "rfftn", "ihfft")
_TO_REAL = ("irfft", "irfft2", "irfftn", "hfft")
_OTHERS = ("fft", "fft2", "fftn", "ifft", "ifft2", "ifftn")


def _shape(name: str, shape: Shape, options: dict[str, Any]) -> Shape:
    if "axis" in options:
        axes, lengths = [options["axis"]], [options["n"]]
    else:
        axes, lengths = options["axes"], options["s"]
        axes = [*range(-len(shape if lengths is None else lengths), 0)] if axes is None else axes
        lengths = [None] * len(axes) if lengths is None else lengths
    found = list(shape)
    pairs = [*zip((normalize_axis_index(each, len(shape)) for each in axes), lengths, strict=True)]
    wanted: list[Size] = [shape[axis] if n is None or n == -1 else as_size(n) for axis, n in pairs]
    if pairs and name in _FROM_REAL:
        wanted[-1] = wanted[-1] // 2 + 1
    elif pairs and name in _TO_REAL and pairs[-1][1] is None:
        wanted[-1] = 2 * (wanted[-1] - 1)
    # Where an axis comes twice, the transform that NumPy does last decides.
    for (axis, _), size in [*zip(pairs, wanted, strict=True)][:: 1 if name in _TO_REAL else -1]:
        found[axis] = size
    return tuple(found)


def _transform(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    bound = inspect.signature(function).bind(*args, **keywords)
    bound.apply_defaults()
    options = dict(bound.arguments)
    x = options.pop("a")
    options |= {key: static(options[key]) for key in ("axis", "axes", "s") if key in options}

    def forms(_: Callable[..., Any], nodes: Sequence[GraphNode]) -> tuple[Any, list[Shape]]:
        shape = _shape(function.__name__, nodes[0].shape, options)
        plain = {key: value for key, value in options.items() if key in ("axis", "axes", "norm")}
        return function(np.ones((2,) * len(shape), nodes[0].dtype), **plain), [shape]

    # NumPy gives `out` to each pass of a transform over several axes, so they must all have its shape and dtype.
    takes_out = "axis" in options or (
        function.__name__ in _OTHERS and options["s"] is None and options["axes"] in (None, (-2, -1)) and np.ndim(x) > 0
    )
    return library.call(function, [x], options, forms, takes_out)


def _shift(sign: int, x: Any, axes: Any = None) -> Any:
    x, axes = traced(x), static(axes)
    axes = tuple(range(x.ndim) if axes is None else [axes] if isinstance(axes, int | np.integer) else axes)
    return np.roll(x, [as_number(x.sizes[each] // 2) * sign for each in axes], axes)


TABLE: Table = {
    **{(each := getattr(np.fft, x)): functools.partial(_transform, each) for x in (*_FROM_REAL, *_TO_REAL, *_OTHERS)},
    np.fft.fftshift: functools.partial(_shift, 1),
    np.fft.ifftshift: functools.partial(_shift, -1),
}
