"""Other libraries' arrays: NumPy's view of each, and whether a write through it reaches the array that was passed.

None of these libraries is imported. A value can belong to one only if the program has imported it already.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckw.errors import ArgumentError
from ckw.ir.types import BF16


def host_view(value: Any, name: str) -> NDArray[Any]:
    """The value as a plain array, which is read-only unless writes to it are writes to the value."""
    if isinstance(value, np.ma.MaskedArray):
        raise ArgumentError(f"'{name}' is a masked array, whose mask would be ignored; pass its .filled() or .data")
    if is_pytorchs(value) and _has_tangent(value):
        raise ArgumentError(f"'{name}' is a dual tensor, whose tangent would be ignored; pass its .detach()")
    if is_pytorchs(value) and value.requires_grad and sys.modules["torch"].is_grad_enabled():
        remedy = ".detach() it, or pass it as an argument through ckw.torch.function"
        raise ArgumentError(f"'{name}' requires a gradient, which would be lost; {remedy}")
    try:
        array = _convert(value)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise ArgumentError(f"'{name}' cannot be viewed as an array in host memory ({error})") from None
    if array.flags.writeable and not _takes_writes(value, array):
        array = array.view()
        array.flags.writeable = False
    return array


def is_pytorchs(value: Any) -> bool:
    return _belongs(value, "torch", "Tensor")


def tensor_of(array: NDArray[Any]) -> Any:
    """PyTorch's view of a new array."""
    torch = sys.modules["torch"]
    if array.dtype == BF16.dtype:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def report_write(array: NDArray[Any]) -> None:
    """If the memory is a tensor's, tells PyTorch, which then refuses a gradient that needs the old values."""
    owner: Any = array.base
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if is_pytorchs(owner):
        sys.modules["torch"].autograd.graph.increment_version(owner)


def _belongs(value: Any, module: str, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


def _has_tangent(tensor: Any) -> bool:
    return sys.modules["torch"].autograd.forward_ad.unpack_dual(tensor).tangent is not None


def _convert(value: Any) -> NDArray[Any]:
    if is_pytorchs(value) and value.dtype is sys.modules["torch"].bfloat16 and not value.requires_grad:
        return np.asarray(value.view(sys.modules["torch"].int16)).view(BF16.dtype)  # PyTorch knows no such NumPy dtype.
    only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
    return np.from_dlpack(value) if only_dlpack else np.asarray(value)


def _takes_writes(value: Any, array: NDArray[Any]) -> bool:
    if isinstance(value, np.ndarray):
        return True
    if is_pytorchs(value) and value.is_inference():
        return bool(sys.modules["torch"].is_inference_mode_enabled())
    # An Index is immutable, though it may hand out a writable array that it keeps.
    if isinstance(value, list | tuple) or _belongs(value, "pandas", "Index"):
        return False
    return (
        not array.size or _convert(value).ctypes.data == array.ctypes.data
    )  # Two copies that are both alive lie apart.
