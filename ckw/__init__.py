"""ckw: write a kernel once in Python, and get OpenCL C that is readable, checked, tuned and run on any device."""

import importlib as _importlib
import typing as _typing

from ckw import ops as ops  # Importing it also registers the built-in operators, before anything is fused.
from ckw import random as random
from ckw import testing as testing
from ckw.fusion.api import *
from ckw.ops.quantizing import quantize as quantize
from ckw.runtime.api import *
from ckw.runtime.values.quantized import Quantized as Quantized
from ckw.writer.api import *

__version__ = "0.1.0.dev0"

if _typing.TYPE_CHECKING:
    from ckw import torch as torch
else:

    def __getattr__(name: str) -> object:
        """`ckw.torch` is imported when it is first used, as it needs PyTorch."""
        if name != "torch":
            raise AttributeError(f"module 'ckw' has no attribute {name!r}")
        return _importlib.import_module("ckw.torch")
