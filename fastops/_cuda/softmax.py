"""softmax, log_softmax and logsumexp, forward and backward, on the reduction kernel."""

import math
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from .arithmetic import divide, exp, quick_exp
from .reduction_plan import Reduction, empty_like, reduce, reduce_to_lanes


@triton.jit
def height(x, options):
    return x


@triton.jit
def rescale(peak, top, options):
    # Equal infinities would subtract to NaN.
    return tl.where(peak == top, 1.0, exp(peak - top, options.scale, options.PRECISE))


@triton.jit
def exp_term(x, y, peak, options):
    return rescale(x, peak, options)


@triton.jit
def quick_rescale(peak, top, options):
    # A logarithm hides the error of the quick exponential.
    return tl.where(peak == top, 1.0, quick_exp(peak - top, options.scale))


@triton.jit
def quick_term(x, y, peak, options):
    return quick_rescale(x, peak, options)


@triton.jit
def _finish_softmax(x, y, per_lane, peak, total, options):
    # `peak - peak` makes the whole lane NaN when its peak is infinite.
    reciprocal = divide(peak - peak + 1.0, total)
    term = exp_term(x, y, peak, options)
    result = term * reciprocal
    if options.PRECISE:  # undoes the rounding of the reciprocal
        result = tl.fma(tl.fma(-result, total, term), reciprocal, result)
    return result


@triton.jit
def _finish_log_softmax(x, y, per_lane, peak, total, options):
    # Halved, x - peak cannot overflow before a temperature above 1 has shrunk it.
    return (0.5 * x - 0.5 * peak) * (2.0 * options.scale) - (tl.log(total) + (peak - peak))


@triton.jit
def _finish_logsumexp(x, y, per_lane, peak, total, options):
    return peak + tl.log(total)


@triton.jit
def _finish_weighted_softmax(x, y, weight, peak, total, options):
    return exp(x - peak, options.scale, options.PRECISE) * divide(weight, total)


@triton.jit
def _grad_term(grad, output, peak, options):
    return grad


@triton.jit
def _weighted_grad_term(grad, output, peak, options):
    return grad * output


@triton.jit
def _finish_softmax_backward(grad, output, per_lane, peak, total, options):
    return (grad - total) * output * options.scale


@triton.jit
def _finish_log_softmax_backward(grad, output, per_lane, peak, total, options):
    return (grad - exp(output, 1.0, options.PRECISE) * total) * options.scale


_SOFTMAX = Reduction(exp_term, _finish_softmax, height, rescale, -math.inf)
_WEIGHTED_SOFTMAX = replace(_SOFTMAX, finish=_finish_weighted_softmax)
_LOG_SOFTMAX = Reduction(quick_term, _finish_log_softmax, height, quick_rescale, -math.inf)
_LOGSUMEXP = replace(_LOG_SOFTMAX, finish=_finish_logsumexp, reduces=True)
_SOFTMAX_BACKWARD = Reduction(_weighted_grad_term, _finish_softmax_backward, inputs=2)
_LOG_SOFTMAX_BACKWARD = Reduction(_grad_term, _finish_log_softmax_backward, inputs=2)


def _forward(op: Reduction, x: Tensor, dim: int, dtype: torch.dtype, temperature: float) -> Tensor:
    out = empty_like(x, dtype)
    widens = dtype == torch.float32 and x.dtype in (torch.float16, torch.bfloat16)
    if x.dtype != dtype and not widens:
        x = out.copy_(x)
    return reduce(op, dim, out, x, scale=1 / temperature)


def softmax(x: Tensor, dim: int, dtype: torch.dtype, temperature: float) -> Tensor:
    return _forward(_SOFTMAX, x, dim, dtype, temperature)


def log_softmax(x: Tensor, dim: int, dtype: torch.dtype, temperature: float) -> Tensor:
    return _forward(_LOG_SOFTMAX, x, dim, dtype, temperature)


def softmax_backward(
    grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype, temperature: float
) -> Tensor:
    out = empty_like(grad, dtype)
    return reduce(_SOFTMAX_BACKWARD, dim, out, grad, output, scale=1 / temperature)


def log_softmax_backward(
    grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype, temperature: float
) -> Tensor:
    out = empty_like(grad, dtype)
    return reduce(_LOG_SOFTMAX_BACKWARD, dim, out, grad, output, scale=1 / temperature)


def logsumexp(x: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return reduce_to_lanes(_LOGSUMEXP, dim, dtype, x, empty=-math.inf)


def weighted_softmax(x: Tensor, weight: Tensor, dim: int) -> Tensor:
    return reduce(_WEIGHTED_SOFTMAX, dim, empty_like(x), x, per_lane=weight.contiguous())
