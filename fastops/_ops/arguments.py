"""Checks that the families share. The exception types are those that torch raises."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, *HALVES, torch.float64)


def math_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that sums are kept in."""
    return torch.float32 if dtype in HALVES else dtype


def is_surely(claim: bool | torch.SymBool) -> bool:
    """False for a claim about a size that data decide, while a graph is traced."""
    return claim if isinstance(claim, bool) else claim.node.guard_or_false("", 0)


def differ(sizes: Sequence[int], others: Sequence[int]) -> bool:
    return len(sizes) != len(others) or any(map(is_surely, map(operator.ne, sizes, others)))


def check_float(op: str, name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOATS:
        raise NotImplementedError(
            f"fastops.{op}: {name} must be float16, bfloat16, float32 or float64, but is {dtype}"
        )


def check_alike(op: str, names: str, a: Tensor, b: Tensor) -> None:
    if a.shape != b.shape or a.dtype != b.dtype or a.device != b.device:
        first, second = (f"{t.dtype}{list(t.shape)} on {t.device}" for t in (a, b))
        raise RuntimeError(
            f"fastops.{op}: {names} must agree in dtype, shape and device, "
            f"but are {first} and {second}"
        )


def check_number(op: str, name: str, value: float) -> float:
    """For public functions: the dispatcher would take a tensor's value, and drop its gradient."""
    if type(value) is not float and (isinstance(value, Tensor) or not hasattr(value, "__float__")):
        raise TypeError(f"fastops.{op}: {name} must be a number, but is {value!r}")
    return value


def check_int(op: str, name: str, value: int) -> int:
    """For public functions: the dispatcher would take a misplaced flag for 0 or 1."""
    if type(value) is not int and (type(value) is bool or not hasattr(value, "__index__")):
        raise TypeError(f"fastops.{op}: {name} must be an int, but is {value!r}")
    return value


def as_dtype(op: str, dtype: Any) -> torch.dtype | None:
    """For public functions. As in torch, Python's `float` is float64."""
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype
    if dtype is not float:
        raise TypeError(f"fastops.{op}: dtype must be a torch.dtype, but is {dtype!r}")
    return torch.float64


def check_divisor(op: str, name: str, divisor: float) -> None:
    # Kernels multiply by the reciprocal, in float32.
    if not 1e-30 <= divisor <= 1e30:
        raise ValueError(
            f"fastops.{op}: {name} must be positive, from 1e-30 to 1e+30, but is {divisor}"
        )


def check_size(op: str, name: str, size: int) -> None:
    if is_surely(size < 0):
        raise RuntimeError(f"fastops.{op}: {name} must not be negative, but is {size}")


def as_dims(op: str, dim: int | Sequence[int] | None) -> list[int]:
    """For public functions. None is no dims, and so all of them."""
    dims = [] if dim is None else dim if isinstance(dim, Sequence) else [dim]
    return [check_int(op, "dim", axis) for axis in dims]


def wrap_dim(op: str, dim: int, rank: int) -> int:
    """Counts `dim` from the front. As in torch, a 0-d tensor has one axis for this purpose."""
    axes = rank or 1
    if not -axes <= dim < axes:
        raise IndexError(
            f"fastops.{op}: dim must be in [{-axes}, {axes - 1}] for a {rank}-d tensor, "
            f"but is {dim}"
        )
    return int(dim) % axes  # a direct call may bring it in a tensor


def wrap_dims(op: str, dims: Sequence[int], rank: int) -> list[int]:
    """Sorted, and counted from the front. No dims means all of them."""
    wrapped = sorted(wrap_dim(op, dim, rank) for dim in dims)
    if len(set(wrapped)) < len(wrapped):
        raise RuntimeError(f"fastops.{op}: dim must not repeat an axis, but is {list(dims)}")
    return wrapped or list(range(rank or 1))
