"""What the kernels check for themselves, so that no direct call reads outside its tensors.

The operators have checked their own arguments already, with better messages. Only the values of
indices are left to the device.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


def require(holds: bool, message: str) -> None:
    if not holds:
        raise RuntimeError(f"fastops: {message}")


def check_dim(x: Tensor, dim: int) -> None:
    if not 0 <= dim < max(x.dim(), 1):
        raise RuntimeError(f"fastops: bad dim {dim}")


def overwritten(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `x`, once it is sure that a result of that dtype can take its place."""
    fits = x.is_contiguous() and x.dtype == dtype
    require(fits, "only a contiguous input in the result's dtype can be overwritten")
    return x


def check_indices(index: Tensor) -> None:
    is_integer = index.dtype in (torch.int64, torch.int32)
    require(index.dim() == 1 and is_integer, "indices must be a vector of int32 or int64")


@triton.jit
def as_row(index, mask, rows, WRAPS: tl.constexpr):
    """The row that `index` names, and `mask` without the rows that do not exist."""
    row = tl.where(index < 0, index + rows, index) if WRAPS else index
    return row, mask & (row >= 0) & (row < rows)


@triton.jit
def assert_in_range(is_in_range):
    tl.device_assert(is_in_range, "fastops: index out of range")
