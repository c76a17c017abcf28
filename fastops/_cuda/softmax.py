"""softmax, log_softmax and logsumexp, forward and backward, on the reduction kernel."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launcher import Reduction, launch

_LOG2_E = tl.constexpr(1.4426950408889634)
_LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def _exp(x, scale, PRECISE: tl.constexpr):
    """exp(x * scale), for x <= 0."""
    if x.dtype == tl.float64:
        result = tl.exp(x * scale)
    elif PRECISE:
        # Rounding the base-2 exponent costs about |x| ulp. Put that remainder back.
        x = tl.maximum(x * scale, -200.0, propagate_nan=tl.PropagateNan.ALL)
        exponent = x * _LOG2_E
        power = tl.exp2(exponent)
        result = tl.fma(power, tl.fma(exponent, -_LN_2, x), power)
    else:
        result = tl.exp2(x * (scale * _LOG2_E))
    return result


@triton.jit
def _divide(a, b):
    # Triton's `/` on float32 is an approximation, good to 2 ulp.
    return a / b if b.dtype == tl.float64 else tl.div_rn(a, b)


@triton.jit
def _exp_terms(x, y):
    return x, tl.full(x.shape, 1.0, x.dtype)


@triton.jit
def _exp_rescale(peak, top, scale, PRECISE: tl.constexpr):
    # Equal infinities would subtract to NaN.
    return tl.where(peak == top, 1.0, _exp(peak - top, scale, PRECISE))


@triton.jit
def _quick_rescale(peak, top, scale, PRECISE: tl.constexpr):
    # A logarithm hides the error of the quick exponential.
    return _exp_rescale(peak, top, scale, False)


@triton.jit
def _finish_softmax(x, y, per_lane, peak, total, scale, PRECISE: tl.constexpr):
    # `peak - peak` makes the whole lane NaN when its peak is infinite.
    reciprocal = _divide(peak - peak + 1.0, total)
    term = _exp_rescale(x, peak, scale, PRECISE)
    result = term * reciprocal
    if PRECISE:  # undoes the rounding of the reciprocal
        result = tl.fma(tl.fma(-result, total, term), reciprocal, result)
    return result


@triton.jit
def _finish_log_softmax(x, y, per_lane, peak, total, scale, PRECISE: tl.constexpr):
    # Halved, x - peak cannot overflow before a temperature above 1 has shrunk it.
    return (0.5 * x - 0.5 * peak) * (2.0 * scale) - (tl.log(total) + (peak - peak))


@triton.jit
def _finish_logsumexp(x, y, per_lane, peak, total, scale, PRECISE: tl.constexpr):
    return peak + tl.log(total)


@triton.jit
def _finish_weighted_softmax(x, y, weight, peak, total, scale, PRECISE: tl.constexpr):
    return _exp(x - peak, scale, PRECISE) * _divide(weight, total)


@triton.jit
def _grad_terms(grad, output):
    return tl.zeros_like(grad), grad


@triton.jit
def _weighted_grad_terms(grad, output):
    return tl.zeros_like(grad), grad * output


@triton.jit
def _finish_softmax_backward(grad, output, per_lane, peak, total, scale, PRECISE: tl.constexpr):
    return (grad - total) * output * scale


@triton.jit
def _finish_log_softmax_backward(grad, output, per_lane, peak, total, scale, PRECISE: tl.constexpr):
    return (grad - _exp(output, 1.0, PRECISE) * total) * scale


_SOFTMAX = Reduction(_exp_terms, _exp_rescale, _finish_softmax, -math.inf)
_LOG_SOFTMAX = Reduction(_exp_terms, _quick_rescale, _finish_log_softmax, -math.inf)
_LOGSUMEXP = Reduction(_exp_terms, _quick_rescale, _finish_logsumexp, -math.inf, reduces=True)
_SOFTMAX_BACKWARD = Reduction(_weighted_grad_terms, None, _finish_softmax_backward, 0.0, inputs=2)
_LOG_SOFTMAX_BACKWARD = Reduction(_grad_terms, None, _finish_log_softmax_backward, 0.0, inputs=2)
_WEIGHTED_SOFTMAX = Reduction(_exp_terms, _exp_rescale, _finish_weighted_softmax, -math.inf)


def _empty_like(x: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def _forward(op: Reduction, x: Tensor, dim: int, dtype: torch.dtype, temperature: float) -> Tensor:
    out = _empty_like(x, dtype)
    widens = dtype == torch.float32 and x.dtype in (torch.float16, torch.bfloat16)
    if x.dtype != dtype and not widens:
        x = out.copy_(x)
    return launch(op, dim, out, x, scale=1 / temperature)


def softmax(x: Tensor, dim: int, dtype: torch.dtype, temperature: float) -> Tensor:
    return _forward(_SOFTMAX, x, dim, dtype, temperature)


def log_softmax(x: Tensor, dim: int, dtype: torch.dtype, temperature: float) -> Tensor:
    return _forward(_LOG_SOFTMAX, x, dim, dtype, temperature)


def softmax_backward(
    grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype, temperature: float
) -> Tensor:
    out = _empty_like(grad, dtype)
    return launch(_SOFTMAX_BACKWARD, dim, out, grad, output, scale=1 / temperature)


def log_softmax_backward(
    grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype, temperature: float
) -> Tensor:
    out = _empty_like(grad, dtype)
    return launch(_LOG_SOFTMAX_BACKWARD, dim, out, grad, output, scale=1 / temperature)


def logsumexp(x: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    out = x.new_empty((*x.shape[:dim], 1, *x.shape[dim + 1 :]), dtype=dtype)
    if x.shape[dim] == 0:
        return out.fill_(-math.inf)
    return launch(_LOGSUMEXP, dim, out, x)


def weighted_softmax(x: Tensor, weight: Tensor, dim: int) -> Tensor:
    return launch(_WEIGHTED_SOFTMAX, dim, _empty_like(x, x.dtype), x, per_lane=weight.contiguous())
