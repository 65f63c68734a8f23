"""Compares what a `SourceKernel` declares with the parameters that the compiler found in its function."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckw.cl.kernel import Handwritten, Kernel, merged
from ckw.errors import BuildError
from ckw.ir import records
from ckw.ir.arguments import TensorArgument
from ckw.ir.handles import Sampler
from ckw.ir.types import kind_of
from ckw.runtime.device import driver
from ckw.runtime.device.build import BuiltFunction

_VALUE, _POINTER, _LOCAL, _SAMPLER = "a value", "a global pointer", "a local pointer", "a sampler"
_IMAGES = {2: "a 2-D image", 3: "a 3-D image"}
_NAMED_KINDS = {"sampler_t": _SAMPLER, "image2d_t": _IMAGES[2], "image3d_t": _IMAGES[3]}
_DECLARATIONS = {_VALUE: "a dtype", _POINTER: "ckw.TensorInfo", _LOCAL: "ckw.Local", _SAMPLER: "ckw.Sampler"}
_ELEMENTS = {"char": "i1", "short": "i2", "int": "i4", "long": "i8", "half": "f2", "float": "f4", "double": "f8"}
_BUILT_IN = re.compile(rf"(?:u|unsigned )?({'|'.join(_ELEMENTS)})(2|3|4|8|16)?\s*\*?")


@dataclass(frozen=True)
class Declared:
    """One parameter. `row` is the size of an array's last axis, if that is static."""

    name: str
    kind: str
    dtype: np.dtype[Any] | None = None
    row: int | None = None


def declared(kernel: Kernel) -> tuple[Declared, ...]:
    """In the order of the C function. Generated source needs no check, and so has none."""
    if not isinstance(kernel, Handwritten):
        return ()
    own = []
    for argument, parameter in zip(kernel.program.arguments, kernel.entries[0].parameters, strict=True):
        if not isinstance(argument, TensorArgument):
            own.append(Declared(argument.name, _VALUE, parameter.dtype))
        elif argument.buffer.space == "image":
            own.append(Declared(argument.name, _IMAGES[argument.pixels.axes]))
        else:
            rows = [size if isinstance(size, int) else None for size in argument.info.shape[1:]]
            own.append(Declared(argument.name, _POINTER, parameter.dtype, rows[-1] if rows else None))
    others = {
        position: Declared(each.name, _SAMPLER if isinstance(each.value, Sampler) else _LOCAL)
        for position, each in kernel.supplied.items()
    }
    return merged(own, others)


def check(function: BuiltFunction, parameters: Sequence[Declared]) -> None:
    """A driver takes any bytes of the right count for a parameter, and some do not even count them."""
    for at, (parameter, (name, type, space)) in enumerate(zip(parameters, function.prototype, strict=False), 1):
        if fault := _fault(parameter, type, space):
            raise BuildError(f"parameter {at} of '{function.kernel.function_name}' is `{type} {name}`, but {fault}")


def _kinds(type: str, space: int) -> list[str]:
    """What a parameter may be, the likeliest first. The driver does not say what a typedef stands for."""
    spaces = driver.cl.kernel_arg_address_qualifier
    if type in _NAMED_KINDS:
        return [_NAMED_KINDS[type]]
    if space == spaces.LOCAL:
        return [_LOCAL]
    if space == spaces.PRIVATE:
        return [_VALUE] if _BUILT_IN.fullmatch(type) else [_VALUE, _SAMPLER]
    return [_POINTER] if type.endswith("*") else [_POINTER, *_IMAGES.values()]


def _fault(parameter: Declared, type: str, space: int) -> str | None:
    kinds = _kinds(type, space)
    if parameter.kind not in kinds:
        remedy = _DECLARATIONS.get(kinds[0], "ckw.ImageInfo")
        return f"'{parameter.name}' is declared as {parameter.kind}; this is {kinds[0]}, so give {remedy}"
    found, dtype = _BUILT_IN.fullmatch(type), parameter.dtype
    if found is None or dtype is None:
        return None
    element, lanes = np.dtype(_ELEMENTS[found[1]]), int(found[2] or 1)
    if parameter.kind == _VALUE:
        fits = _is_value_of(dtype, element, lanes)
    elif lanes == 3 == parameter.row and not dtype.names:
        return f"'{parameter.name}' has rows of 3; a vector of three takes the room of four, so pad its rows to 4"
    else:
        fits = _is_array_of(dtype, element, lanes)
    return None if fits else f"'{parameter.name}' is declared with {dtype}; declare the dtype that the source has"


def _leaf(dtype: np.dtype[Any]) -> tuple[bool, int]:
    """Whether its first number is a float, and the size of that number."""
    while dtype.names:
        dtype = next(iter(records.members(dtype).values()))
    return kind_of(dtype) in "fc", dtype.itemsize // (2 if dtype.kind == "c" else 1)


def _is_value_of(dtype: np.dtype[Any], element: np.dtype[Any], lanes: int) -> bool:
    """A sign does not change an integer's bits, and a `half` is passed as its bits."""
    size = element.itemsize * 2 ** math.ceil(math.log2(lanes))
    return dtype.itemsize == size and (element == np.float16 or _leaf(dtype) == _leaf(element))


def _is_array_of(dtype: np.dtype[Any], element: np.dtype[Any], lanes: int) -> bool:
    """Sources read floats as integers, and anything as bytes or packed words, on purpose. These two are slips."""
    is_float, size = _leaf(dtype)
    if is_float and element.kind == "f":
        return size == element.itemsize or bool(dtype.names)
    return not (dtype.kind in "iu" and size == 8 and element == np.int32 and lanes == 1)
