"""What generated code may assume of a device and its compiler."""

from __future__ import annotations

from dataclasses import dataclass

from numpy.typing import DTypeLike

from ckw.ir.arguments import element_type
from ckw.ir.types import Type

PATHS = ("portable", "cpu", "gpu", "subgroups", "nvidia")
MAX_LANES = 16


@dataclass(frozen=True)
class Target:
    """A device, as the writer sees it. The defaults are portable OpenCL C 1.2.

    >>> Target().path, Target().vector_width("float32")
    ('portable', 4)
    """

    paths: tuple[str, ...] = ("portable",)
    compute_units: int = 1
    max_items: int = 256
    local_bytes: int = 32768
    vector_bytes: int = 16
    line_bytes: int = 64  # Of a cache.
    float64: bool = True
    int64_atomics: bool = True
    images: bool = True

    # The device has sub-groups, and the "subgroups" path is on.
    subgroups: bool = False
    # It also has cl_khr_subgroup_shuffle.
    subgroup_shuffle: bool = False
    # On the "nvidia" path, the compute capability as in sm_90; else 0. Inline PTX is then accepted.
    nvidia: int = 0
    # The driver takes a binary that has been retargeted to sm_90a, which wgmma needs.
    wgmma: bool = False

    # A GPU numbers work-items in 32 bits and some groups in 16, so a large launch is cut into pieces.
    short_ids: bool = False
    # PoCL gets some vector builtins wrong, and its tanh stops short of 1. Portable code may run there.
    faulty_builtins: bool = True
    # PoCL miscompiles some loops that have barriers between long stretches of one work-item's own work.
    faulty_barriers: bool = False
    # Clang's vector builtins exist. They compile to single instructions, where library functions may stay calls.
    clang_vectors: bool = False
    # The x86 extensions that the compiler has turned on, among "avx2", "avx512", "f16c" and "fma".
    x86: frozenset[str] = frozenset()
    # The processor's dot products, among "avx_vnni", "avx512_vnni" and "avx512_bf16", which its compiler may not know.
    # Or "khr", for cl_khr_integer_dot_product.
    dots: frozenset[str] = frozenset()
    # Each work-group is a thread of an x86 Linux system, so those that have started can wait for each other.
    teams: bool = False
    # Intel's Clang writes SPIR, so it has no builtins for them. The source defines those, from LLVM's intrinsics.
    lacks_x86_builtins: bool = False
    # Intel's compiler makes vectors of work-items unless told that they have their own, and takes seconds over it.
    vectorises_items: bool = False
    # Intel's compiler writes out long loops and moves their prefetches together, where they wait for each other.
    bunches_prefetches: bool = False

    @property
    def long_counters(self) -> bool:
        """LLVM often fails to widen a 32-bit counter for a 64-bit CPU, and then extends every address in the loop."""
        return self.clang_vectors

    @property
    def byte_dots(self) -> bool:
        """Whether `dot_quads` is an instruction of this CPU."""
        return ("avx512" in self.x86 and "avx512_vnni" in self.dots) or ("avx2" in self.x86 and "avx_vnni" in self.dots)

    @property
    def bfloat16_dots(self) -> bool:
        """Whether `dot_bfloat16` is one."""
        return "avx512" in self.x86 and "avx512_bf16" in self.dots

    @property
    def path(self) -> str:
        """The family of code shapes to write: "cpu", "gpu" or "portable"."""
        return next(("cpu" if path == "cpu" else "gpu" for path in self.paths if path != "portable"), "portable")

    def vector_width(self, dtype: DTypeLike, full: bool = False) -> int:
        """How many elements one natural vector holds. Each counts as the real type that it is computed in.

        That is at most 16, as in OpenCL's own types, unless `full` asks for a whole register of bytes or shorts.
        """
        type = element_type(dtype).part
        return max(1, min(self.most_lanes(type) if full else MAX_LANES, self.vector_bytes // type.computed.size))

    def most_lanes(self, type: Type) -> int:
        """The widest vector type. Clang has them beyond OpenCL's, which bytes and shorts need to fill a register."""
        extended = "avx2" in self.x86 and type.kind in "biu"
        return max(MAX_LANES, self.vector_bytes // type.size) if extended else MAX_LANES
