"""The spelling of types, literals, strings and comments."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from ckw.ir.types import BF16, BOOL, F16, F32, F64, I32, I64, SIGNED, U32, U64, UNSIGNED, Type

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_NAMES = {
    BOOL: "bool",
    F32: "float",
    F64: "double",
    **{SIGNED[size]: name for size, name in _INTEGERS.items()},
    **{UNSIGNED[size]: f"u{name}" for size, name in _INTEGERS.items()},
}
_SUFFIXES = {I32: "", U32: "u", I64: "L", U64: "UL"}
# In the names of the functions that convert them, on the device and in an exported header.
NARROW_NAMES = {F16: "half", BF16: "bfloat"}


def type_name(type: Type, lanes: int = 1) -> str:
    name = _NAMES[type.stored if type.is_narrow else type]
    return f"{name}{lanes}" if lanes > 1 else name


def widest_vector(code: str) -> int:
    """The size in bytes of the widest of OpenCL's vector types that the code names, or 1. Three lanes take four."""
    sizes = {name: type.size for type, name in _NAMES.items()} | {"half": 2}
    found = set(re.findall(r"(char|short|int|long|half|float|double)(2|3|4|8|16)\b", code))
    return max((sizes[name] * (4 if lanes == "3" else int(lanes)) for name, lanes in found), default=1)


def extended_vectors(code: str) -> list[tuple[str, int]]:
    """The element and lanes of each vector type that the code names, and OpenCL lacks."""
    found = re.findall(r"(?:\b|as_)(u?char|u?short)(32|64)\b", code)
    return sorted({(name, int(lanes)) for name, lanes in found})


def literal(type: Type, value: Any) -> str:
    """A scalar of exactly this type and value."""
    if type is BOOL:
        return "true" if value else "false"
    if type.is_narrow:
        return f"(ushort){type.bits(value):#06x}"
    if type.kind == "f":
        if math.isfinite(value):
            return f"{np.float32(value)!s}f" if type is F32 else repr(value)
        name = f"{'-' if math.copysign(1, value) < 0 else ''}{'NAN' if math.isnan(value) else 'INFINITY'}"
        return name if type is F32 else f"(double){name}"
    if type not in _SUFFIXES:
        return f"({_NAMES[type]}){value}"
    if value == type.lo < 0:  # C has no literal for it: the minus sign is an operator.
        return f"({value + 1}{_SUFFIXES[type]} - 1)"
    return f"{value}{_SUFFIXES[type]}"


def _escape(text: str) -> str:
    escapes = {ord('"'): '\\"', ord("\\"): "\\\\", ord("?"): "\\?", ord("\n"): "\\n", 0: "\\\\0"}
    return "".join(
        escapes.get(byte) or (chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}")
        for byte in text.encode(errors="backslashreplace")
    )


def string_literal(text: str) -> str:
    return f'"{_escape(text)}"'


def format_text(text: str) -> str:
    """The part of a printf format that prints `text`."""
    return _escape(text.replace("%", "%%"))


def comment_lines(text: str) -> list[str]:
    """Lines that are safe after `//`: none ends in a backslash or holds a trigraph, which could join the next line."""
    lines = ("".join(char if char.isprintable() else " " for char in line).rstrip() for line in text.splitlines())
    return [re.sub(r"\\$", r"\\.", re.sub(r"\?(?=\?)", "? ", line)) for line in lines]
