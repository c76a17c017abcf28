"""p-norms and normalize, and their gradients."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .arguments import (
    HALVES,
    as_dims,
    as_dtype,
    check_float,
    check_number,
    is_surely,
    math_dtype,
    wrap_dims,
)
from .axes import (
    along_axes,
    empty_after_step,
    empty_in_layout,
    in_layout,
    reduce_axes,
    reduced_shape,
)
from .registry import Operator, define_kernel

_FAMILY = "norm"

# Kernels hold p and its reciprocal in float32.
_SMALLEST_P, _LARGEST_P = 1e-30, 1e30


def _like_x(x: Tensor, *args: Any) -> Tensor:
    return x.new_empty(x.shape)


_norm_kernel = define_kernel(
    _FAMILY,
    "_p_norm(Tensor x, float p, int dim, ScalarType dtype) -> Tensor",
    lambda x, p, dim, dtype: empty_after_step(x, dim, dtype),
)
# Elementwise. It gives every tie under an infinite p the whole of `grad`.
_slope_kernel = define_kernel(
    _FAMILY, "_p_norm_backward(Tensor x, Tensor grad, Tensor norm, float p) -> Tensor", _like_x
)
# Computes the norm again, and so can count ties and avoid a rounded norm.
_afresh_kernel = define_kernel(
    _FAMILY, "_p_norm_backward_afresh(Tensor x, Tensor grad, float p, int dim) -> Tensor", _like_x
)


def _check_order(op: str, p: float, x: Tensor, dims: list[int]) -> float:
    if p != 0 and not (_SMALLEST_P <= abs(p) <= _LARGEST_P or math.isinf(p)):
        raise ValueError(
            f"fastops.{op}: p must be 0, infinite, or between {_SMALLEST_P} and {_LARGEST_P} in "
            f"magnitude, but is {p}"
        )
    if (p < 0 or p == math.inf) and x.dim() and any(is_surely(x.size(dim) == 0) for dim in dims):
        raise RuntimeError(
            f"fastops.{op}: p is {p}, which has no norm over an empty axis, but x has shape "
            f"{list(x.shape)} and dim is {dims}"
        )
    return float(p)


def _norm(x: Tensor, p: float, dims: list[int], keepdim: bool, dtype: torch.dtype) -> Tensor:
    # The norm of norms is the norm, but counts must be added.
    return reduce_axes(
        x,
        dims,
        keepdim,
        dtype,
        lambda x, dim, dtype: _norm_kernel(x, p, dim, dtype),
        lambda x, dim, dtype: _norm_kernel(x, p or 1.0, dim, dtype),
    )


def _reference_norm(x: Tensor, p: float, dims: list[int]) -> Tensor:
    """With keepdim. Scaled, because torch's overflows."""
    if p == 0:  # a count whose gradient is 0, where torch's has none
        return x.abs().nan_to_num(1).sign().sum(dims, keepdim=True)
    if math.isinf(p) or x.numel() == 0:
        return torch.linalg.vector_norm(x, p, dims, True)
    peak = torch.linalg.vector_norm(x.detach(), math.copysign(math.inf, p), dims, True)
    scale = peak.where((peak > 0) & (peak < math.inf), 1)
    return torch.linalg.vector_norm(x / scale, p, dims, True) * scale


def _reference_slope(x: Tensor, norm: Tensor, p: float, dims: list[int]) -> Tensor:
    """The derivative of `norm` by x."""
    if p in (0, 1):
        return x.sign() * p
    if math.isinf(p):
        ties = x.abs() == norm
        return x.sign() * ties / ties.sum(dims, keepdim=True).clamp(min=1)
    # Masked on both sides of the power, so that no derivative is NaN either.
    flat = norm == 0 if p == 2 else (x == 0) | (norm == 0)
    ratio = x.masked_fill(flat, 1) / norm.masked_fill(norm == 0, 1)
    return (ratio if p == 2 else ratio.sign() * ratio.abs() ** (p - 1)).masked_fill(flat, 0)


class _Gradient(Operator):
    """The gradient for its first argument, in that argument's layout."""

    def check(self, *args: Any) -> tuple[Any, ...]:
        return args

    def fake(self, *args: Any) -> Tensor:
        return empty_in_layout(args[0], args[0].dtype)


class _PNormBackward(_Gradient):
    """`grad` and `norm` have the shape of the result under keepdim."""

    def __init__(self) -> None:
        super().__init__(
            "_p_norm_gradient(Tensor x, Tensor grad, Tensor norm, float p, int[] dim) -> Tensor"
        )

    def run(self, x: Tensor, grad: Tensor, norm: Tensor, p: float, dims: list[int]) -> Tensor:
        def compute(dims: list[int], x: Tensor, grad: Tensor, norm: Tensor) -> Tensor:
            is_one_run = dims[-1] - dims[0] < len(dims) and (len(dims) == 1 or x.is_contiguous())
            # The power would magnify the rounding of a 16-bit norm, which may also have overflowed.
            is_rounded = norm.dtype in HALVES and p not in (0, 1) and math.isfinite(p)
            if is_one_run and (math.isinf(p) or is_rounded):
                lanes = x.flatten(dims[0], dims[-1])
                return _afresh_kernel(lanes, grad, p, dims[0]).resize_(x.shape)
            if is_rounded:
                grad, norm = grad.float(), _norm(x, p, dims, True, torch.float32)
            elif math.isinf(p):
                norm = norm.to(math_dtype(x.dtype))
                signs = _slope_kernel(x, torch.ones_like(norm), norm, p)
                grad = grad / _norm(signs, 0.0, dims, True, norm.dtype)
                del signs
            return _slope_kernel(x, grad, norm, p)

        if norm.dtype not in (x.dtype, math_dtype(x.dtype)):
            return self.run(x.to(norm.dtype), grad, norm, p, dims).to(x.dtype)
        return in_layout(compute, dims, x, grad, norm)

    def reference(self, x: Tensor, grad: Tensor, _: Tensor, p: float, dims: list[int]) -> Tensor:
        wide = x.to(math_dtype(grad.dtype))
        return (grad * _reference_slope(wide, _reference_norm(wide, p, dims), p, dims)).to(x.dtype)

    def batched(self, x: Tensor, grad: Tensor, norm: Tensor, p: float, dims: list[int]) -> Tensor:
        tensors = (t.unsqueeze(-1) for t in (x, grad, norm))
        return self.op(*tensors, p, [dim + 1 for dim in dims]).squeeze(-1)


class _PNorm(Operator):
    def __init__(self) -> None:
        super().__init__(
            "p_norm(Tensor x, float p=2.0, int[1]? dim=None, bool keepdim=False, "
            "ScalarType? dtype=None) -> Tensor"
        )
        self._backward = _PNormBackward().op

    def check(
        self,
        x: Tensor,
        p: float = 2.0,
        dims: Sequence[int] | None = None,
        keepdim: bool = False,
        dtype: torch.dtype | None = None,
    ) -> tuple[Any, ...]:
        if not x.is_complex():
            check_float(self.name, "the dtype of input x", x.dtype)
        if dtype is not None and (
            dtype.is_complex != x.is_complex() or torch.promote_types(x.dtype, dtype) != dtype
        ):
            raise RuntimeError(
                f"fastops.p_norm: dtype must be {x.dtype}, as x is, or a wider one of its kind, "
                f"but is {dtype}"
            )
        dims = wrap_dims(self.name, dims or (), x.dim())
        return x, _check_order(self.name, p, x, dims), dims, keepdim, dtype or x.dtype

    def fake(self, *args: Any) -> Tensor:
        x, _, dims, keepdim, dtype = args
        return x.new_empty(reduced_shape(x.shape, dims, keepdim), dtype=dtype)

    def run(
        self, x: Tensor, p: float, dims: list[int], keepdim: bool, dtype: torch.dtype
    ) -> Tensor:
        if dtype == torch.float64:
            x = x.double()
        return _norm(x, p, dims, keepdim, dtype)

    def reference(
        self, x: Tensor, p: float, dims: list[int], keepdim: bool, dtype: torch.dtype
    ) -> Tensor:
        norm = _reference_norm(x.to(math_dtype(dtype)), p, dims)
        norm = norm if dtype.is_complex else norm.to(dtype)
        return norm.reshape(reduced_shape(x.shape, dims, keepdim)).contiguous()

    def batched(
        self,
        x: Tensor,
        p: float = 2.0,
        dims: Sequence[int] | None = None,
        keepdim: bool = False,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        dims = [dim + 1 for dim in wrap_dims(self.name, dims or (), x.dim() - 1)]
        norm = self.op(x.unsqueeze(-1), p, dims, True, dtype)
        return norm.view(reduced_shape(x.shape, dims, keepdim))

    def autocast(
        self,
        x: Tensor,
        p: float = 2.0,
        dims: Sequence[int] | None = None,
        keepdim: bool = False,
        dtype: torch.dtype | None = None,
    ) -> tuple[Any, ...]:
        return x, p, dims, keepdim, dtype or math_dtype(x.dtype)

    def save(self, ctx: Any, result: Tensor, *args: Any) -> None:
        x, ctx.p, ctx.dims, *_ = args
        ctx.save_for_backward(x, result)

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        x, norm = ctx.saved_tensors
        kept = reduced_shape(x.shape, ctx.dims, True)
        return (self._backward(x, grad.reshape(kept), norm.detach().view(kept), ctx.p, ctx.dims),)


class _NormalizeBackward(_Gradient):
    def __init__(self) -> None:
        super().__init__(
            "_normalize_gradient(Tensor x, Tensor grad, float p, int[] dim, float eps) -> Tensor"
        )
        self._kernel = define_kernel(
            _FAMILY,
            "_normalize_backward(Tensor x, Tensor grad, Tensor norm, float p, int dim, float eps) "
            "-> Tensor",
            _like_x,
        )

    def run(self, x: Tensor, grad: Tensor, p: float, dims: list[int], eps: float) -> Tensor:
        def compute(dim: int, x: Tensor, grad: Tensor) -> Tensor:
            # The kernel keeps one sum. Ties need a second, and a count must not read the first.
            if p == 0 or math.isinf(p):
                return self.reference(x, grad, p, [dim], eps).contiguous()
            norm = _norm_kernel(x, p, dim, math_dtype(x.dtype))
            return self._kernel(x, grad, norm, p, dim, eps)

        return in_layout(partial(along_axes, compute), dims, x, grad)

    def reference(self, x: Tensor, grad: Tensor, p: float, dims: list[int], eps: float) -> Tensor:
        wide = x.to(math_dtype(x.dtype))
        norm = _reference_norm(wide, p, dims)
        divisor = norm.masked_fill(norm < eps, eps)
        along_result = (grad * (wide / divisor)).sum(dims, keepdim=True)
        along_result = along_result.masked_fill((norm < eps) | (p == 0), 0)
        across = grad - along_result * _reference_slope(wide, norm, p, dims)
        return (across / divisor).to(x.dtype)

    def batched(self, x: Tensor, grad: Tensor, p: float, dims: list[int], eps: float) -> Tensor:
        dims = [dim + 1 for dim in dims]
        return self.op(x.unsqueeze(-1), grad.unsqueeze(-1), p, dims, eps).squeeze(-1)


class _Normalize(Operator):
    widens_under_autocast = True

    def __init__(self) -> None:
        super().__init__(
            "normalize(Tensor x, float p=2.0, int[1] dim=1, float eps=1e-12) -> Tensor"
        )
        self._backward = _NormalizeBackward().op
        self._kernel = define_kernel(
            _FAMILY, "_normalize(Tensor x, float p, int dim, float eps) -> Tensor", _like_x
        )

    def check(
        self, x: Tensor, p: float = 2.0, dims: Sequence[int] = (1,), eps: float = 1e-12
    ) -> tuple[Any, ...]:
        if not x.is_complex():
            check_float(self.name, "the dtype of input x", x.dtype)
        if math.isnan(eps):
            raise ValueError("fastops.normalize: eps must be a number, but is nan")
        dims = wrap_dims(self.name, dims, x.dim())
        return x, _check_order(self.name, p, x, dims), dims, float(eps)

    def fake(self, *args: Any) -> Tensor:
        return empty_in_layout(args[0], args[0].dtype)

    def run(self, x: Tensor, p: float, dims: list[int], eps: float) -> Tensor:
        return in_layout(partial(along_axes, lambda dim, x: self._kernel(x, p, dim, eps)), dims, x)

    def reference(self, x: Tensor, p: float, dims: list[int], eps: float) -> Tensor:
        wide = x.to(math_dtype(x.dtype))
        norm = _reference_norm(wide, p, dims)
        # Not `clamp`, whose gradient at eps differs between versions of torch.
        return (wide / norm.masked_fill(norm < eps, eps)).to(x.dtype)

    def batched(
        self, x: Tensor, p: float = 2.0, dims: Sequence[int] = (1,), eps: float = 1e-12
    ) -> Tensor:
        dims = [dim + 1 for dim in wrap_dims(self.name, dims, x.dim() - 1)]
        return self.op(x.unsqueeze(-1), p, dims, eps).squeeze(-1)

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return (self._backward(*ctx.saved_tensors, grad, *ctx.options),)


_p_norm = _PNorm()
_normalize = _Normalize()


def p_norm(
    input: Tensor,
    p: float = 2.0,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """As `torch.linalg.vector_norm`, without overflow, underflow or drift."""
    p, dims = check_number("p_norm", "p", p), as_dims("p_norm", dim)
    return _p_norm(input, p, dims or None, keepdim, as_dtype("p_norm", dtype))


def normalize(
    input: Tensor, p: float = 2.0, dim: int | Sequence[int] | None = 1, eps: float = 1e-12
) -> Tensor:
    """`input / max(norm, eps)`, as `torch.nn.functional.normalize`, in one kernel."""
    p = 2.0 if p == "fro" else check_number("normalize", "p", p)
    return _normalize(input, p, as_dims("normalize", dim), check_number("normalize", "eps", eps))
