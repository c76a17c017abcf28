"""The checks of arguments that the families share. The exception types are those of torch."""

import operator
from collections.abc import Sequence
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import is_tensor_like

HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (torch.float32, *HALF_DTYPES, torch.float64)


def opmath_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the arithmetic."""
    return torch.float32 if dtype in HALF_DTYPES else dtype


def guard_or_false(claim: bool | torch.SymBool) -> bool:
    """While a graph is traced, a claim about a size that data decide counts as false."""
    if isinstance(claim, bool):
        return claim
    from torch.fx.experimental import symbolic_shapes  # which imports SymPy

    return symbolic_shapes.guard_or_false(claim)


def shapes_differ(a: Sequence[int], b: Sequence[int]) -> bool:
    return len(a) != len(b) or any(map(guard_or_false, map(operator.ne, a, b)))


def check_float(op: str, name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOAT_DTYPES:
        raise NotImplementedError(
            f"fastops.{op}: {name} must be float16, bfloat16, float32 or float64, but is {dtype}"
        )


def check_has_axis(op: str, name: str, x: Tensor, axis: str) -> None:
    if x.dim() == 0:
        raise IndexError(f"fastops.{op}: {name} must have an axis {axis}, but is 0-d")


def check_divisor(op: str, name: str, divisor: float) -> None:
    # Kernels multiply by the reciprocal, in float32.
    if not 1e-30 <= divisor <= 1e30:
        raise ValueError(
            f"fastops.{op}: {name} must be positive, from 1e-30 to 1e+30, but is {divisor}"
        )


def check_size(op: str, name: str, size: int) -> None:
    if guard_or_false(size < 0):
        raise RuntimeError(f"fastops.{op}: {name} must not be negative, but is {size}")


def wrap_dim(op: str, dim: int, rank: int) -> int:
    """Counts `dim` from the front. As in torch, a 0-d tensor has one axis for this purpose."""
    axes = rank or 1
    if not -axes <= dim < axes:
        raise IndexError(
            f"fastops.{op}: dim must be in [{-axes}, {axes - 1}] for a {rank}-d tensor, "
            f"but is {dim}"
        )
    return dim % axes


def wrap_dims(op: str, dims: Sequence[int] | int | None, rank: int) -> list[int]:
    """Sorted, and counted from the front. No dims means all of them."""
    if isinstance(dims, int):
        return [wrap_dim(op, dims, rank)]
    dims = dims or []
    wrapped = sorted(wrap_dim(op, dim, rank) for dim in dims)
    if len(set(wrapped)) < len(wrapped):
        raise RuntimeError(f"fastops.{op}: dim must not repeat an axis, but is {list(dims)}")
    return wrapped or list(range(rank or 1))


def as_tensor(label: str, value: Any) -> Any:
    if not is_tensor_like(value):
        raise TypeError(f"{label} must be a tensor, but is of type {type(value).__name__}")
    return value


def _is_foreign(number: Any) -> bool:
    """As a NumPy scalar is, which Dynamo would pass on as a tensor."""
    return not isinstance(
        number, (int, float, torch.SymInt, torch.SymFloat, Tensor, torch.fx.Proxy)
    )


def _as_number(label: str, value: Any) -> Any:
    """The dispatcher would take a tensor's value, and drop its gradient."""
    if isinstance(value, Tensor) or not hasattr(value, "__float__"):
        raise TypeError(f"{label} must be a number, but is {value!r}")
    return float(value) if _is_foreign(value) else value


def _as_int(label: str, value: Any) -> Any:
    """The dispatcher would take a misplaced flag for 0 or 1."""
    if type(value) is not int and (type(value) is bool or not hasattr(value, "__index__")):
        raise TypeError(f"{label} must be an int, but is {value!r}")
    return operator.index(value) if _is_foreign(value) else value


def _as_ints(label: str, value: Any) -> Any:
    items = [] if value is None else value if isinstance(value, (list, tuple, range)) else [value]
    return [_as_int(label, item) for item in items]


def _as_dtype(label: str, value: Any) -> Any:
    """As in torch, Python's `float` is float64."""
    if value is not float:
        raise TypeError(f"{label} must be a torch.dtype, but is {value!r}")
    return torch.float64


# By the schema's name for a type: the Python types that need no converting, and how others convert.
_TYPES: dict[str, tuple[tuple[type, ...], Any]] = {
    "Tensor": ((Tensor,), as_tensor),
    "bool": ((bool,), None),
    "str": ((str,), None),
    "int": ((int,), _as_int),
    "float": ((float, int), _as_number),
    "List[int]": ((list, tuple, torch.Size), _as_ints),
    "ScalarType": ((torch.dtype,), _as_dtype),
}


class Parameter:
    """How a public function takes one argument of its op's schema."""

    def __init__(self, op: str, argument: torch.Argument) -> None:
        name = str(argument.real_type).replace("SymInt", "int")
        is_optional = name.startswith("Optional[")
        types, self._convert = _TYPES[name.removeprefix("Optional[")[:-1] if is_optional else name]
        takes_one_int = argument.N == 1  # type: ignore[attr-defined]
        self.plain_types = types + (NoneType,) * is_optional + (int,) * takes_one_int
        self._label = f"fastops.{op}: {argument.name}"

    def convert(self, value: Any) -> Any:
        if self._convert is None or (
            type(value) in self.plain_types and self._convert is not _as_ints
        ):
            return value
        return self._convert(self._label, value)
