"""ckw: write a kernel once in Python, and get OpenCL C that is readable, checked, tuned and run on any device."""

from ckw.cl.kernel import Kernel
from ckw.cl.target import Target
from ckw.errors import ArgumentError, BuildError, DeviceError, Error, LimitError, RequirementError, TraceError
from ckw.ir.arguments import TensorInfo
from ckw.runtime.caches import clear_caches
from ckw.runtime.choices import choice
from ckw.runtime.context import Context, context
from ckw.runtime.jit import KernelFunction, kernel
from ckw.runtime.launch import launch, to_device
from ckw.writer.arithmetic import (
    abs, absolute, add, bitwise_and, bitwise_invert, bitwise_left_shift, bitwise_not, bitwise_or,
    bitwise_right_shift, bitwise_xor, cdiv, clip, divide, divmod, equal, float_power, floor_divide, fma, fmod,
    greater, greater_equal, invert, left_shift, less, less_equal, logical_and, logical_not, logical_or, logical_xor,
    maximum, minimum, mod, multiply, negative, not_equal, positive, pow, power, remainder, right_shift, round_up,
    subtract, true_divide, where,
)  # fmt: skip
from ckw.writer.arrays import (
    arange, array, broadcast_to, concatenate, full, full_like, matmul, ones, ones_like, stack, zeros, zeros_like,
)  # fmt: skip
from ckw.writer.math import (
    acos, acosh, arccos, arccosh, arcsin, arcsinh, arctan, arctan2, arctanh, asin, asinh, atan, atan2, atanh,
    bitwise_count, cbrt, ceil, conj, conjugate, copysign, cos, cosh, deg2rad, degrees, erf, erfc, exp, exp2, expm1,
    fabs, floor, fmax, fmin, frexp, gcd, heaviside, hypot, isfinite, isinf, isnan, lcm, ldexp, log, log10, log1p,
    log2, logaddexp, logaddexp2, modf, nextafter, rad2deg, radians, reciprocal, rint, round, rsqrt, sign, signbit,
    sin, sinh, spacing, sqrt, square, tan, tanh, trunc,
)  # fmt: skip
from ckw.writer.tensor import Tensor
from ckw.writer.tile import Tile
from ckw.writer.variable import Var
from ckw.writer.writer import KernelWriter

__all__ = [
    "ArgumentError", "BuildError", "Context", "DeviceError", "Error", "Kernel", "KernelFunction", "KernelWriter",
    "LimitError", "RequirementError", "Target", "Tensor", "TensorInfo", "Tile", "TraceError", "Var", "abs",
    "absolute", "acos", "acosh", "add", "arange", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2",
    "arctanh", "array", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_and", "bitwise_count", "bitwise_invert",
    "bitwise_left_shift", "bitwise_not", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "broadcast_to", "cbrt",
    "cdiv", "ceil", "choice", "clear_caches", "clip", "concatenate", "conj", "conjugate", "context", "copysign",
    "cos", "cosh", "deg2rad", "degrees", "divide", "divmod", "equal", "erf", "erfc", "exp", "exp2", "expm1", "fabs",
    "float_power", "floor", "floor_divide", "fma", "fmax", "fmin", "fmod", "frexp", "full", "full_like", "gcd",
    "greater", "greater_equal", "heaviside", "hypot", "invert", "isfinite", "isinf", "isnan", "kernel", "launch",
    "lcm", "ldexp", "left_shift", "less", "less_equal", "log", "log10", "log1p", "log2", "logaddexp", "logaddexp2",
    "logical_and", "logical_not", "logical_or", "logical_xor", "matmul", "maximum", "minimum", "mod", "modf",
    "multiply", "negative", "nextafter", "not_equal", "ones", "ones_like", "positive", "pow", "power", "rad2deg",
    "radians", "reciprocal", "remainder", "right_shift", "rint", "round", "round_up", "rsqrt", "sign", "signbit",
    "sin", "sinh", "spacing", "sqrt", "square", "stack", "subtract", "tan", "tanh", "to_device", "true_divide",
    "trunc", "where", "zeros", "zeros_like",
]  # fmt: skip
