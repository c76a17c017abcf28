"""What the kernels check for themselves, so that no direct call reads outside its tensors.

The operators have checked their own arguments already, with better messages.
"""

import torch
from torch import Tensor


def require(holds: bool, message: str) -> None:
    if not holds:
        raise RuntimeError(f"fastops: {message}")


def check_dim(x: Tensor, dim: int) -> None:
    if not 0 <= dim < max(x.dim(), 1):
        raise RuntimeError(f"fastops: bad dim {dim}")


def check_indices(index: Tensor) -> None:
    is_integer = index.dtype in (torch.int64, torch.int32)
    require(index.dim() == 1 and is_integer, "indices must be a vector of int32 or int64")
