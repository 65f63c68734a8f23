"""The options that a source is built with. The runtime and an exported header both go by this one table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

# What may be true of a device: that it can divide and take roots with correct rounding, and its major version.
Fact = Literal["rounds_correctly", "opencl_2", "opencl_3"]
# Lets the driver tell the parameters of each function.
PROTOTYPES = "-cl-kernel-arg-info"


@dataclass(frozen=True)
class BuildOption:
    text: str
    needs: Fact


def build_options(source: str, given: Sequence[str] = ()) -> list[BuildOption]:
    """Those to add to the `given` ones, each on a device that has what it needs."""
    found = [BuildOption("-cl-fp32-correctly-rounded-divide-sqrt", "rounds_correctly")]
    # Sub-groups belong to OpenCL C 2.0 and later, while a compiler's default is 1.2.
    # So do the packed dot products, which need 3.0.
    if any(each in source for each in ("cl_khr_subgroups : enable", "dot_4x8packed_")) and not any(
        "-cl-std" in each for each in given
    ):
        found += [BuildOption("-cl-std=CL2.0", "opencl_2"), BuildOption("-cl-std=CL3.0", "opencl_3")]
    return found
