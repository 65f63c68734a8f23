"""PyTorch on OpenCL devices: `torch.compile(model, backend="ckw")`, and fused functions that PyTorch differentiates."""

from ckw.torch.compiling import backend
from ckw.torch.functions import function

__all__ = ["backend", "function"]
