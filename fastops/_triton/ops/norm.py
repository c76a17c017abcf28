"""The GPU kernels of p-norms and normalize, forward and backward. powers.py has their reducer."""

import functools
from dataclasses import replace
from typing import Any

import triton
import triton.language as tl
from torch import Tensor, dtype

from ..launcher import empty_like
from ..math import divide
from ..pointwise import Pointwise, broadcast
from ..reduce.plan import reduce, reduce_and_map
from ..reducer import Reducer
from . import powers


@triton.jit
def _norm_backward(x, y, row_max, row_sum, params, OP: tl.constexpr):
    # Under an infinite p the sum counts the ties, which share the gradient.
    grad = divide(params.per_row, row_sum) if OP.constants <= powers.INF else params.per_row
    return powers.gradient(
        x, powers.scaled_norm(row_max, row_sum, 1.0, params, OP), grad, params, OP
    )


@triton.jit
def _normalize(x, y, row_max, row_sum, params, OP: tl.constexpr):
    # A huge row is scaled down, so that its norm fits.
    scale = tl.where(tl.abs(row_max) > 2.0**64, 2.0**-64, 1.0).to(x.dtype)
    norm, eps = powers.scaled_norm(row_max, row_sum, scale, params, OP), params.scale * scale
    return divide(x * scale, tl.where(norm < eps, eps, norm), OP.precise)


@triton.jit
def _scaled_product(x, grad, row_max, params, OP: tl.constexpr):
    return x * powers.reciprocal(row_max) * grad


@triton.jit
def _rescale_product(row_max, new_max, params, OP: tl.constexpr):
    return powers.divisor(row_max) * powers.reciprocal(new_max)


@triton.jit
def _normalize_backward(x, grad, row_max, dot, params, OP: tl.constexpr):
    eps, norm = params.scale, params.per_row
    projection = tl.where(norm < eps, 0.0, divide(dot, norm * powers.reciprocal(row_max)))
    rest = grad - projection * powers.gradient(x, norm, tl.full((), 1, x.dtype), params, OP)
    return divide(rest, tl.where(norm < eps, eps, norm), OP.precise)


# Plans are cached by the identity of the op, so these three make one for each kind of p.
@functools.cache
def _norm_op(kind: int, apply: Any = None) -> Reducer:
    return replace(powers.reducer(kind), apply=apply)


@functools.cache
def _gradient_op(kind: int) -> Pointwise:
    return Pointwise(powers.gradient, kind)


@functools.cache
def _normalize_backward_op(kind: int) -> Reducer:
    functions = _scaled_product, powers.binade, _rescale_product
    return Reducer(*functions, constants=kind, apply=_normalize_backward, inputs=2)


def p_norm(x: Tensor, dim: int, dtype: dtype, p: float) -> Tensor:
    return reduce(_norm_op(powers.kind_of(p)), x, dim, dtype, p=p)


def p_norm_backward(x: Tensor, grad: Tensor, norm: Tensor, p: float) -> Tensor:
    return broadcast(_gradient_op(powers.kind_of(p)), empty_like(x), x, norm, grad, p)


def p_norm_backward_recompute(x: Tensor, grad: Tensor, p: float, dim: int) -> Tensor:
    op = _norm_op(powers.kind_of(p), _norm_backward)
    return reduce_and_map(op, dim, empty_like(x), x, per_row=grad, p=p)


def normalize(x: Tensor, p: float, dim: int, eps: float) -> Tensor:
    op = _norm_op(powers.kind_of(p), _normalize)
    return reduce_and_map(op, dim, empty_like(x), x, scale=eps, p=p)


def normalize_backward(
    x: Tensor, grad: Tensor, norm: Tensor, p: float, dim: int, eps: float
) -> Tensor:
    op = _normalize_backward_op(powers.kind_of(p))
    return reduce_and_map(op, dim, empty_like(x), x, grad, norm, eps, p)
