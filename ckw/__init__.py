"""ckw: write a kernel once in Python, and get OpenCL C that is readable, checked, tuned and run on any device."""

from ckw import ops as ops  # Importing it also registers the built-in operators, before anything is fused.
from ckw import random as random
from ckw import testing as testing
from ckw.fusion.api import *
from ckw.ops.quantizing import quantize as quantize
from ckw.runtime.api import *
from ckw.runtime.values.quantized import Quantized as Quantized
from ckw.writer.api import *

__version__ = "0.1.0.dev0"
