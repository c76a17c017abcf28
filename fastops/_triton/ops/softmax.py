"""The GPU kernels of softmax, log_softmax and logsumexp, forward and backward."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..checks import overwritten
from ..launcher import empty_like
from ..math import divide, exp
from ..reduce.plan import reduce, reduce_and_map
from ..reducer import LOGSUMEXP, SUM, SUM_EXP, Reducer


@triton.jit
def _softmax(x, y, row_max, row_sum, params, OP: tl.constexpr):
    # `row_max - row_max` makes the whole row NaN when its max is infinite.
    reciprocal = divide(row_max - row_max + 1.0, row_sum)
    summand = OP.summand(x, y, row_max, params, OP)
    result = summand * reciprocal
    if OP.precise:  # undoes the rounding of the reciprocal
        result = tl.fma(tl.fma(-result, row_sum, summand), reciprocal, result)
    return result


@triton.jit
def _log_softmax(x, y, row_max, row_sum, params, OP: tl.constexpr):
    # Halved, x - max cannot overflow before a temperature above 1 has shrunk it.
    return (0.5 * x - 0.5 * row_max) * (2.0 * params.scale) - (
        tl.log(row_sum) + (row_max - row_max)
    )


@triton.jit
def _logsumexp_backward(x, y, row_max, row_sum, params, OP: tl.constexpr):
    return exp(x - row_max, params.scale, OP.precise) * divide(params.per_row, row_sum)


@triton.jit
def _product(grad, output, row_max, params, OP: tl.constexpr):
    return grad * output


@triton.jit
def _softmax_backward(grad, output, row_max, dot, params, OP: tl.constexpr):
    return (grad - dot) * output * params.scale


@triton.jit
def _log_softmax_backward(grad, output, row_max, row_sum, params, OP: tl.constexpr):
    return (grad - exp(output, 1.0, OP.precise) * row_sum) * params.scale


def _forward(op: Reducer, x: Tensor, dim: int, dtype: torch.dtype, temperature: float) -> Tensor:
    out = empty_like(x, dtype)
    widens = dtype == torch.float32 and x.dtype in (torch.float16, torch.bfloat16)
    if x.dtype != dtype and not widens:
        x = out.copy_(x)
    return reduce_and_map(op, dim, out, x, scale=1 / temperature)


def _backward(
    op: Reducer, grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype, temperature: float
) -> Tensor:
    return reduce_and_map(op, dim, empty_like(grad, dtype), grad, output, scale=1 / temperature)


def _in_place(op: Reducer, x: Tensor, *args: Any) -> None:
    *others, dim, dtype, temperature = args
    reduce_and_map(op, dim, overwritten(x, dtype), x, *others, scale=1 / temperature)


_SOFTMAX = replace(SUM_EXP, apply=_softmax)
_LOG_SOFTMAX = replace(LOGSUMEXP, apply=_log_softmax)
_SOFTMAX_BACKWARD = Reducer(_product, apply=_softmax_backward, inputs=2)
_LOG_SOFTMAX_BACKWARD = replace(SUM, apply=_log_softmax_backward, inputs=2)

softmax = partial(_forward, _SOFTMAX)
softmax_ = partial(_in_place, _SOFTMAX)
log_softmax = partial(_forward, _LOG_SOFTMAX)
log_softmax_ = partial(_in_place, _LOG_SOFTMAX)
softmax_backward = partial(_backward, _SOFTMAX_BACKWARD)
softmax_backward_ = partial(_in_place, _SOFTMAX_BACKWARD)
log_softmax_backward = partial(_backward, _LOG_SOFTMAX_BACKWARD)
log_softmax_backward_ = partial(_in_place, _LOG_SOFTMAX_BACKWARD)
logsumexp = partial(reduce, LOGSUMEXP)

_LOGSUMEXP_BACKWARD = replace(SUM_EXP, apply=_logsumexp_backward)


def logsumexp_backward(x: Tensor, grad: Tensor, dim: int) -> Tensor:
    return reduce_and_map(_LOGSUMEXP_BACKWARD, dim, empty_like(x), x, per_row=grad)
