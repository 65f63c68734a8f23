"""PyTorch on OpenCL devices: `torch.compile(model, backend="ckw")`, and fused functions that PyTorch differentiates."""

from ckw.torch.compiling import backend
from ckw.torch.functions import function
from ckw.torch.shielding import shield

__all__ = ["backend", "function"]

shield()
