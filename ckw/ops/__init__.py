"""Operators: each is a definition in NumPy, plus tiled implementations written on the public writer.

Images are NHWC, and filters are (O, H, W, I / groups). Every operator takes `out=` and `implementation=`.
"""

from ckw.ops import narrow as narrow  # It registers a way for `matmul` to go.
from ckw.ops.attending import attention
from ckw.ops.convolution import conv2d
from ckw.ops.elementwise import bounded_relu, cast, gelu, layer_norm, leaky_relu, relu, relu6, sigmoid, softmax, tanh
from ckw.ops.pooling import pool2d
from ckw.ops.products import matmul, qmatmul
from ckw.ops.resizing import resize

__all__ = [
    "attention", "bounded_relu", "cast", "conv2d", "gelu", "layer_norm", "leaky_relu", "matmul", "pool2d", "qmatmul",
    "relu", "relu6", "resize", "sigmoid", "softmax", "tanh",
]  # fmt: skip
