"""p-norms and normalize, forward and backward."""

import functools
import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor, dtype

from . import powers
from .arithmetic import divide
from .broadcast import broadcast
from .reduction_plan import Reduction, empty_like, reduce, reduce_to_lanes


@triton.jit
def _finish_norm(x, y, per_lane, peak, total, options):
    return powers.norm(peak, total, 1.0, options)


@triton.jit
def _finish_norm_backward(x, y, grad, peak, total, options):
    weight = divide(grad, total) if options.ORDER <= powers.LARGEST else grad
    return powers.slope(x, powers.norm(peak, total, 1.0, options), weight, options)


@triton.jit
def _finish_normalize(x, y, per_lane, peak, total, options):
    shrink = tl.where(tl.abs(peak) > 2.0**64, 2.0**-64, 1.0).to(x.dtype)
    norm, eps = powers.norm(peak, total, shrink, options), options.scale * shrink
    return divide(x * shrink, tl.where(norm < eps, eps, norm), options.PRECISE)


@triton.jit
def _dot_term(x, grad, peak, options):
    return x * powers.unit(peak) * grad


@triton.jit
def _dot_rescale(peak, top, options):
    return powers.anchor(peak) * powers.unit(top)


@triton.jit
def _finish_normalize_backward(x, grad, norm, peak, total, options):
    eps = options.scale
    along_result = tl.where(norm < eps, 0.0, divide(total, norm * powers.unit(peak)))
    across = grad - along_result * powers.slope(x, norm, tl.full((), 1, x.dtype), options)
    return divide(across, tl.where(norm < eps, eps, norm), options.PRECISE)


# Plans are kept by the identity of the `Reduction`, which orders of one kind so share.
_reduction = functools.cache(Reduction)


@functools.lru_cache
def _sum_of_powers(finish: Any, p: float, reduces: bool = False) -> Reduction:
    height, rescale = (None, None) if p == 0 else (powers.height, powers.rescale)
    pad, order = math.inf if p < 0 else 0.0, powers.order_of(p)
    return _reduction(powers.term, finish, height, rescale, pad, order, reduces=reduces)


@functools.lru_cache
def _normalize_backward(p: float) -> Reduction:
    functions = _dot_term, _finish_normalize_backward, powers.binade, _dot_rescale
    return _reduction(*functions, order=powers.order_of(p), inputs=2)


def p_norm(x: Tensor, p: float, dim: int, dtype: dtype) -> Tensor:
    return reduce_to_lanes(_sum_of_powers(_finish_norm, p, True), dim, dtype, x, empty=0.0, p=p)


def p_norm_backward(x: Tensor, grad: Tensor, norm: Tensor, p: float) -> Tensor:
    return broadcast(powers.slope, empty_like(x), x, norm, grad, p, powers.order_of(p))


def p_norm_backward_afresh(x: Tensor, grad: Tensor, p: float, dim: int) -> Tensor:
    op = _sum_of_powers(_finish_norm_backward, p)
    return reduce(op, dim, empty_like(x), x, per_lane=grad.contiguous(), p=p)


def normalize(x: Tensor, p: float, dim: int, eps: float) -> Tensor:
    return reduce(_sum_of_powers(_finish_normalize, p), dim, empty_like(x), x, scale=eps, p=p)


def normalize_backward(
    x: Tensor, grad: Tensor, norm: Tensor, p: float, dim: int, eps: float
) -> Tensor:
    return reduce(_normalize_backward(p), dim, empty_like(x), x, grad, norm.contiguous(), eps, p)
