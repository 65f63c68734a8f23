"""Which types an operation computes in: NumPy's rules, with indices and no uninvited float64."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ckw.errors import TraceError
from ckw.ir.types import BOOL, BY_NAME, F32, F64, I64, INDEX, Type

# An operand's type, and whether it is weak like a Python scalar.
Kind = tuple[Type, bool]

# An index stays an index through these when it meets a small integer, as they cannot take it near overflow.
_KEEP_INDEX = {np.add, np.subtract, np.minimum, np.maximum, np.floor_divide, np.remainder}
_ARITHMETIC = {np.add, np.subtract, np.multiply, np.negative}


@functools.cache
def resolve(ufunc: np.ufunc, kinds: tuple[Kind, ...], narrow: bool = True) -> tuple[Type, ...]:
    """The types that the inputs are cast to. Unless `narrow`, float64 comes in wherever NumPy brings it."""
    all_weak = all(weak for _, weak in kinds)
    meets_float = any(type.is_inexact and not weak for type, weak in kinds)
    described: list[Any] = []
    for type, weak in kinds:
        if type is BOOL and all_weak and ufunc in _ARITHMETIC:  # Python's bools count.
            described.append(I64.dtype)
        elif type is INDEX and (weak or meets_float) and not all_weak:
            described.append(int)
        elif type.part is F64 and weak and not all_weak:
            described.append(float if type is F64 else complex)
        else:
            described.append(type.dtype)
    try:
        loop = [BY_NAME[dtype.name] for dtype in ufunc.resolve_dtypes((*described, *[None] * ufunc.nout))[: ufunc.nin]]
    except (TypeError, KeyError):
        names = " and ".join(str(type.dtype) for type, _ in kinds)
        raise TraceError(f"{ufunc.__name__} is not defined for {names}; convert with .astype() first") from None
    if narrow and not all_weak and not any(type.part is F64 and not weak for type, weak in kinds):
        loop = [type.with_part(F32) if type.part is F64 else type for type in loop]
    others = [type for type, _ in kinds if type not in (INDEX, BOOL)]
    stays = (all_weak or any(type is INDEX for type, _ in kinds)) and (
        not others or (ufunc in _KEEP_INDEX and all(type.size < 8 for type in others))
    )
    return tuple(INDEX if type is I64 and stays else type for type in loop)


def accumulator(kind: str, type: Type) -> Type:
    """The result type of a reduction."""
    if kind in ("any", "all"):
        return BOOL
    if kind in ("max", "min") or type is INDEX:
        return type
    return BY_NAME[np.zeros(1, type.dtype).sum().dtype.name]
