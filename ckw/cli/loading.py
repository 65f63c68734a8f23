"""Reads `FILE:KERNEL` and arguments such as `f32[128,?]` from the command line."""

from __future__ import annotations

import argparse
import ast
import importlib
import re
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ckw.cl.kernel import Kernel
from ckw.errors import ArgumentError, Error
from ckw.fusion.api import Fused
from ckw.ir.arguments import TensorInfo
from ckw.ir.types import BF16, BY_NAME, kind_of
from ckw.runtime.device.context import context

_TYPES = {
    name: type for type in BY_NAME.values() for name in (type.name, f"{'b' * (type is BF16)}{type.kind}{8 * type.size}")
}
_TENSOR = re.compile(r"(\w+)\[([^\]]*)")

_HELP = (
    "a tensor such as 'f32[128,?]' or 'u8[rows,3]' (? and names are dynamic), a .npy file, a scalar type such as f32, "
    "a number, None, or NAME=VALUE for a constant or choice"
)


@contextmanager
def users_code() -> Iterator[None]:
    """Turns an exception in the user's Python into a message with its line."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = (
            str(Path(__file__).parent.parent),
            "<frozen",
            str(Path(np.__file__).parent),
            contextmanager.__code__.co_filename,
        )
        place = traceback.format_list([frame for frame in frames if not frame.filename.startswith(own)][-1:])
        raise Error("".join([*traceback.format_exception_only(error), *place]).rstrip()) from None


def load(reference: str) -> Any:
    where, _, name = reference.rpartition(":")
    if not where:
        raise ArgumentError(
            f"'{reference}' names no kernel; write FILE:KERNEL, as in kernels.py:scale or ckw.ops:matmul"
        )
    is_file = where.endswith(".py") or Path(where).is_file()
    if is_file and not Path(where).is_file():
        raise ArgumentError(f"there is no file {where}")
    sys.path.insert(0, str(Path(where).parent) if is_file else "")
    with users_code():
        names = runpy.run_path(where, run_name=Path(where).stem) if is_file else vars(importlib.import_module(where))
    kernels = {
        key: value
        for key, value in names.items()
        if not isinstance(value, type) and (hasattr(value, "emit") or hasattr(value, "entries"))
    }
    if name not in kernels:
        raise ArgumentError(f"{where} has no kernel named '{name}'; it has {', '.join(kernels) or 'none'}")
    return kernels[name]


def _value(text: str) -> Any:
    if text in _TYPES:
        return _TYPES[text].dtype.type
    if text.endswith(".npy"):
        try:
            return np.load(text)
        except (OSError, ValueError, EOFError) as error:
            raise ArgumentError(f"cannot read {text}: {error}") from None
    if found := _TENSOR.match(text.replace(" ", "")):
        axes = found[2].split(",") if found[2] else []
        if (
            found[1] not in _TYPES
            or not text.endswith("]")
            or not all(axis == "?" or axis.isdecimal() or axis.isidentifier() for axis in axes)
        ):
            raise ArgumentError(
                f"'{text}' is not a tensor; write a dtype such as f32, i8 or bool, then sizes, names or ? in brackets"
            )
        return TensorInfo(
            _TYPES[found[1]].dtype, [None if axis == "?" else int(axis) if axis.isdecimal() else axis for axis in axes]
        )
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def parse(texts: Sequence[str]) -> tuple[list[Any], dict[str, Any]]:
    pairs = [text.partition("=") for text in texts]
    keywords = {name: _value(value) for name, equals, value in pairs if equals}
    return [_value(text) for text, equals, _ in pairs if not equals], keywords


def with_data(values: Sequence[Any]) -> list[Any]:
    """Makes up seeded data for each described tensor: floats in [0, 1), and integers below 100."""
    rng = np.random.default_rng(0)

    def real(value: Any) -> Any:
        if isinstance(value, type):
            return value(1)
        if not isinstance(value, TensorInfo):
            return value
        shape = [size for size in value.shape if isinstance(size, int)]
        if len(shape) < len(value.shape):
            raise ArgumentError(f"running a kernel takes real sizes, but {value.shape} has a dynamic one")
        scale = 1 if kind_of(value.dtype) in "fc" else 2 if value.dtype.kind == "b" else 100
        numbers = rng.random(shape, np.float32) * scale
        return np.asarray(numbers if scale == 1 else np.floor(numbers), value.dtype)

    return [real(value) for value in values]


def add_call(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kernel", metavar="FILE:KERNEL", help="a Python file or module, and a kernel's name in it")
    parser.add_argument("arguments", nargs="*", metavar="ARGUMENT", help=_HELP)


def call(options: argparse.Namespace) -> tuple[Any, list[Any], dict[str, Any]]:
    """The kernel that the options name, its arguments and its keywords."""
    if getattr(options, "device", False):
        context()
    subject = load(options.kernel)
    if isinstance(subject, Kernel) and options.arguments:
        raise ArgumentError(f"{options.kernel} has been emitted already, so it takes no arguments here")
    values, keywords = parse(options.arguments)
    if isinstance(subject, Fused):  # It would take a type for a dtype.
        values = [each(1) if isinstance(each, type) else each for each in values]
    return subject, values, keywords


def runnable(options: argparse.Namespace) -> tuple[Any, list[Any], dict[str, Any]]:
    """The same, with data for each tensor."""
    subject, values, keywords = call(options)
    if isinstance(subject, Kernel):
        raise ArgumentError(
            f"{options.kernel} has been emitted already; name a @ckw.kernel, a fused function or an operator"
        )
    with users_code():
        return subject, with_data(values), keywords
