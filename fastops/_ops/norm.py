"""The operators p_norm and normalize, and their gradients."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .core import layout
from .core.arguments import HALF_DTYPES, check_float, guard_or_false, opmath_dtype, wrap_dims
from .core.layout import along_axes, empty_like_first, in_layout, reduced_shape
from .core.registry import define_kernel
from .core.rows import RowOperator

_FAMILY = "norm"

# Kernels hold p and its reciprocal in float32.
_SMALLEST_P, _LARGEST_P = 1e-30, 1e30


def _kernel(name: str, arguments: str, fake: Any = empty_like_first) -> Any:
    return define_kernel(_FAMILY, f"{name}(Tensor x, {arguments}) -> Tensor", fake)


_norm_kernel = _kernel("_p_norm", "int dim, ScalarType dtype, float p", layout.empty_after_step)
# Pointwise. It gives every tie under an infinite p the whole of `grad`.
_pointwise_backward = _kernel("_p_norm_backward", "Tensor grad, Tensor norm, float p")
# Computes the norm again, and so can count ties and avoid a rounded norm.
_recomputing_backward = _kernel("_p_norm_backward_recompute", "Tensor grad, float p, int dim")
_normalize_kernel = _kernel("_normalize", "float p, int dim, float eps")
_normalize_backward = _kernel(
    "_normalize_backward", "Tensor grad, Tensor norm, float p, int dim, float eps"
)


def _check_p_and_dims(op: str, x: Tensor, p: float, dims: Any) -> tuple[float, list[int]]:
    if not x.is_complex():
        check_float(op, "the dtype of input x", x.dtype)
    dims = wrap_dims(op, dims, x.dim())
    if p != 0 and not (_SMALLEST_P <= abs(p) <= _LARGEST_P or math.isinf(p)):
        raise ValueError(
            f"fastops.{op}: p must be 0, infinite, or between {_SMALLEST_P} and {_LARGEST_P} in "
            f"magnitude, but is {p}"
        )
    if (
        (p < 0 or p == math.inf)
        and x.dim()
        and any(guard_or_false(x.size(dim) == 0) for dim in dims)
    ):
        raise RuntimeError(
            f"fastops.{op}: p is {p}, which has no norm over an empty axis, but x has shape "
            f"{list(x.shape)} and dim is {dims}"
        )
    return float(p), dims


def _norm(x: Tensor, p: float, dims: list[int], keepdim: bool, dtype: torch.dtype) -> Tensor:
    # The norm of norms is the norm, but counts must be added.
    first, later = (lambda *a: _norm_kernel(*a, p)), (lambda *a: _norm_kernel(*a, p or 1.0))
    return layout.reduce_axes(x, dims, keepdim, dtype, first, later)


def _reference_norm(x: Tensor, p: float, dims: list[int]) -> Tensor:
    """With keepdim. Scaled, because torch's overflows."""
    if p == 0:  # a count whose gradient is 0, where torch's has none
        return x.abs().nan_to_num(1).sign().sum(dims, keepdim=True)
    if math.isinf(p) or x.numel() == 0:
        return torch.linalg.vector_norm(x, p, dims, True)
    extreme = torch.linalg.vector_norm(x.detach(), math.copysign(math.inf, p), dims, True)
    scale = extreme.where((extreme > 0) & (extreme < math.inf), 1)
    return torch.linalg.vector_norm(x / scale, p, dims, True) * scale


def _reference_gradient(x: Tensor, norm: Tensor, p: float, dims: list[int]) -> Tensor:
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


class _InInputLayout(RowOperator):
    def fake(self, x: Tensor, *_: Any) -> Tensor:
        return layout.empty_in_layout(x, x.dtype)


class _PNormGradient(_InInputLayout):
    """`grad` and `norm` have the shape of the result under keepdim."""

    def __init__(self) -> None:
        super().__init__(
            "_p_norm_gradient(Tensor x, Tensor grad, Tensor norm, float p, int[] dim) -> Tensor"
        )

    def run(self, x: Tensor, grad: Tensor, norm: Tensor, p: float, dims: list[int]) -> Tensor:
        def compute(dims: list[int], x: Tensor, grad: Tensor, norm: Tensor) -> Tensor:
            is_one_run = dims[-1] - dims[0] < len(dims) and (len(dims) == 1 or x.is_contiguous())
            # The power would magnify the rounding of a 16-bit norm, which may also have overflowed.
            is_rounded = norm.dtype in HALF_DTYPES and p not in (0, 1) and math.isfinite(p)
            if is_one_run and (math.isinf(p) or is_rounded):
                rows = x.flatten(dims[0], dims[-1])
                return _recomputing_backward(rows, grad, p, dims[0]).resize_(x.shape)
            if is_rounded:
                grad, norm = grad.float(), _norm(x, p, dims, True, torch.float32)
            elif math.isinf(p):
                norm = norm.to(opmath_dtype(x.dtype))
                signs = _pointwise_backward(x, torch.ones_like(norm), norm, p)
                grad = grad / _norm(signs, 0.0, dims, True, norm.dtype)
                del signs
            return _pointwise_backward(x, grad, norm, p)

        if norm.dtype not in (x.dtype, opmath_dtype(x.dtype)):
            return self.run(x.to(norm.dtype), grad, norm, p, dims).to(x.dtype)
        return in_layout(compute, dims, x, grad, norm)

    def reference(self, x: Tensor, grad: Tensor, _: Tensor, p: float, dims: list[int]) -> Tensor:
        wide = x.to(opmath_dtype(grad.dtype))
        return (grad * _reference_gradient(wide, _reference_norm(wide, p, dims), p, dims)).to(
            x.dtype
        )


class _PNorm(RowOperator):
    widens_under_autocast = True

    def __init__(self) -> None:
        super().__init__(
            "p_norm(Tensor x, float p=2.0, int[1]? dim=None, bool keepdim=False, "
            "ScalarType? dtype=None) -> Tensor"
        )
        self._backward = _PNormGradient().op

    def check(self, x: Tensor, p: float, dims: Any, keepdim: bool, dtype: Any) -> tuple[Any, ...]:
        p, dims = _check_p_and_dims(self.name, x, p, dims)
        if dtype is not None and (
            dtype.is_complex != x.is_complex() or torch.promote_types(x.dtype, dtype) != dtype
        ):
            raise RuntimeError(
                f"fastops.p_norm: dtype must be {x.dtype}, as x is, or a wider one of its kind, "
                f"but is {dtype}"
            )
        return x, p, dims, keepdim, dtype or x.dtype

    def fake(self, x: Tensor, p: float, dims: list[int], keepdim: bool, dtype: Any) -> Tensor:
        return x.new_empty(reduced_shape(x.shape, dims, keepdim), dtype=dtype)

    def run(self, x: Tensor, p: float, dims: list[int], keepdim: bool, dtype: Any) -> Tensor:
        return _norm(x.double() if dtype == torch.float64 else x, p, dims, keepdim, dtype)

    def reference(self, x: Tensor, p: float, dims: list[int], keepdim: bool, dtype: Any) -> Tensor:
        norm = _reference_norm(x.to(opmath_dtype(dtype)), p, dims)
        norm = norm if dtype.is_complex else norm.to(dtype)
        return norm.reshape(reduced_shape(x.shape, dims, keepdim)).contiguous()

    def save(self, ctx: Any, result: Tensor, *args: Any) -> None:
        x, ctx.p, ctx.dims, *_ = args
        ctx.save_for_backward(x, result)

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        x, norm = ctx.saved_tensors
        kept = reduced_shape(x.shape, ctx.dims, True)
        return (self._backward(x, grad.reshape(kept), norm.detach().view(kept), ctx.p, ctx.dims),)


class _NormalizeGradient(_InInputLayout):
    def __init__(self) -> None:
        super().__init__(
            "_normalize_gradient(Tensor x, Tensor grad, float p, int[] dim, float eps) -> Tensor"
        )

    def run(self, x: Tensor, grad: Tensor, p: float, dims: list[int], eps: float) -> Tensor:
        def compute(dim: int, x: Tensor, grad: Tensor) -> Tensor:
            # The kernel keeps one sum. Ties need a second, and a count must not read the first.
            if p == 0 or math.isinf(p):
                return self.reference(x, grad, p, [dim], eps).contiguous()
            norm = _norm_kernel(x, dim, opmath_dtype(x.dtype), p)
            return _normalize_backward(x, grad, norm, p, dim, eps)

        return in_layout(partial(along_axes, compute), dims, x, grad)

    def reference(self, x: Tensor, grad: Tensor, p: float, dims: list[int], eps: float) -> Tensor:
        wide = x.to(opmath_dtype(x.dtype))
        norm = _reference_norm(wide, p, dims)
        divisor = norm.masked_fill(norm < eps, eps)
        projection = (grad * (wide / divisor)).sum(dims, keepdim=True)
        projection = projection.masked_fill((norm < eps) | (p == 0), 0)
        rest = grad - projection * _reference_gradient(wide, norm, p, dims)
        return (rest / divisor).to(x.dtype)


class _Normalize(_InInputLayout):
    widens_under_autocast = True

    def __init__(self) -> None:
        super().__init__(
            "normalize(Tensor x, float p=2.0, int[1] dim=1, float eps=1e-12) -> Tensor"
        )
        self._backward = _NormalizeGradient().op

    def check(self, x: Tensor, p: float, dims: list[int], eps: float) -> tuple[Any, ...]:
        if math.isnan(eps):
            raise ValueError("fastops.normalize: eps must be a number, but is nan")
        return x, *_check_p_and_dims(self.name, x, p, dims), float(eps)

    def run(self, x: Tensor, p: float, dims: list[int], eps: float) -> Tensor:
        return in_layout(
            partial(along_axes, lambda dim, x: _normalize_kernel(x, p, dim, eps)), dims, x
        )

    def reference(self, x: Tensor, p: float, dims: list[int], eps: float) -> Tensor:
        wide = x.to(opmath_dtype(x.dtype))
        norm = _reference_norm(wide, p, dims)
        # Not `clamp`, whose gradient at eps differs between versions of torch.
        return (wide / norm.masked_fill(norm < eps, eps)).to(x.dtype)

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return (self._backward(*ctx.saved_tensors, grad, *ctx.options),)


P_NORM = _PNorm()
_normalize = _Normalize()


def p_norm(
    input: Tensor,
    p: float = 2.0,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`torch.linalg.vector_norm`, without overflow, underflow or drift.

    Args:
        input: Of any shape, in float16, bfloat16, float32 or float64, or complex.
        p: 0, `inf`, `-inf`, or from 1e-30 to 1e30 in magnitude. Under 0 the gradient is zero.
        dim: One axis or several. `None` and `[]` mean all.
        keepdim: Whether the result keeps those axes, with size 1.
        dtype: That of the result, which must not be narrower than the input.

    Raises:
        IndexError for `dim`, NotImplementedError for integers, and ValueError for `p`.

    >>> fastops.p_norm(torch.tensor([3e20, 4e20]))
    tensor(5.0000e+20)
    """
    return P_NORM(input, p, dim, keepdim, dtype)


def normalize(
    input: Tensor, p: float = 2.0, dim: int | Sequence[int] | None = 1, eps: float = 1e-12
) -> Tensor:
    """`input / max(norm, eps)`, as `torch.nn.functional.normalize` gives it, in one kernel.

    Args:
        input: Of any shape, in a float or complex dtype. The result is alike, in layout too.
        p: The order of the norm, as for `p_norm`.
        dim: One axis or several. `None` and `[]` mean all.
        eps: The smallest divisor.

    Raises:
        IndexError for `dim`, NotImplementedError for integers, and ValueError for `p` or `eps`.

    >>> fastops.normalize(torch.tensor([[3.0, 4.0]]))
    tensor([[0.6000, 0.8000]])
    """
    return _normalize(input, 2.0 if p == "fro" else p, dim, eps)
