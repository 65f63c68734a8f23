"""The runtime's part of the `ckw` namespace."""

from ckw.ir.handles import Sampler
from ckw.runtime.caches import clear_caches
from ckw.runtime.device.context import Context, context
from ckw.runtime.jit.kernel import KernelFunction, kernel
from ckw.runtime.jit.parameters import ImageInfo, Local
from ckw.runtime.jit.source import SourceKernel
from ckw.runtime.launch.entry import constant, launch, to_device
from ckw.runtime.tuning.choices import choice
from ckw.runtime.tuning.store import clear_tuning, export_tuning, import_tuning, tuning_results
from ckw.runtime.tuning.trial import TuningWarning
from ckw.runtime.values.constants import Constant, constant_cache

__all__ = [
    "Constant", "Context", "ImageInfo", "KernelFunction", "Local", "Sampler", "SourceKernel", "TuningWarning", "choice",
    "clear_caches", "clear_tuning", "constant", "constant_cache", "context", "export_tuning", "import_tuning",
    "kernel", "launch", "to_device", "tuning_results",
]  # fmt: skip
