"""The takeovers of softmaxes, reductions along axes, and bias adds."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._ops import bias, norm, softmax
from .._ops.core.arguments import HALF_DTYPES
from .._ops.core.layout import reduce_axes
from . import cost
from .takeover import Plan, are_floats, aten, axis_of, has_plain_strides, takes_over

# Which entry of the table stands for a norm. Torch calls `pow` for any other order.
_NORMS = {1: "p_norm_1", 2: "p_norm_2", math.inf: "p_norm_inf"}


def _long_axis(x: Tensor, dim: int) -> int | None:
    """The table has no axis of one element, for which torch has shortcuts."""
    axis = axis_of(x, dim)
    return None if axis is None or x.size(axis) == 1 else axis


def _softmax(name: str, op: Any, x: Tensor, dim: int, half_to_float: bool) -> Plan | None:
    may_widen = x.is_cuda and x.dtype == torch.float16
    if not are_floats(x) or (axis := _long_axis(x, dim)) is None or half_to_float > may_widen:
        return None
    dtype = torch.float32 if half_to_float else x.dtype
    estimate = cost.dense(name, x, [axis], 2, is_copied=True)
    return Plan(x, estimate, lambda: op.run(x.contiguous(), axis, dtype, 1.0))


def _softmax_backward(
    name: str, op: Any, grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype
) -> Plan | None:
    narrows = grad.is_cuda and (grad.dtype, dtype) == (torch.float32, torch.float16)
    fits = are_floats(grad, output) and grad.shape == output.shape
    if not (fits and (dtype == grad.dtype or narrows)) or (axis := _long_axis(grad, dim)) is None:
        return None
    estimate = cost.dense(name, grad, [axis], 3, is_copied=True)
    return Plan(
        grad, estimate, lambda: op.run(grad.contiguous(), output.contiguous(), axis, dtype, 1.0)
    )


for _name, _op in {"softmax": softmax.SOFTMAX, "log_softmax": softmax.LOG_SOFTMAX}.items():
    takes_over(getattr(aten, f"_{_name}").default, _name)(partial(_softmax, _name, _op))
    takes_over(getattr(aten, f"_{_name}_backward_data").default, _name, f"{_name}_backward")(
        partial(_softmax_backward, f"{_name}_backward", _op.gradient)
    )


def _reduction(
    kernel: str, x: Tensor, dims: Sequence[int] | None, run: Callable[[list[int]], Tensor]
) -> Plan | None:
    """Only over what the table has: several elements, on neighbouring axes or all but channels."""
    if not are_floats(x):
        return None
    found = {axis_of(x, dim) for dim in dims} if dims else {*range(x.dim())}
    axes = sorted(axis for axis in found if axis is not None)
    if (dims and len(axes) < len(dims)) or all(x.size(axis) == 1 for axis in axes):
        return None
    is_one_run = axes[-1] - axes[0] < len(axes)
    is_known = x.is_contiguous() and (is_one_run or axes == [0, *range(2, x.dim())])
    if x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last):
        is_known |= axes in ([1], [0, 2, 3])
    if x.dim() == 2:
        is_known |= len(axes) == 1 and x.T.is_contiguous()
    return Plan(x, cost.dense(kernel, x, axes, 1), partial(run, axes)) if is_known else None


def _result_dtype(x: Tensor, dtype: torch.dtype | None) -> torch.dtype | None:
    """None if the kernels cannot give it."""
    widens = x.dtype in HALF_DTYPES and dtype == torch.float32
    return dtype or x.dtype if dtype in (None, x.dtype) or widens else None


@takes_over(aten.logsumexp.default, "logsumexp")
def _logsumexp(x: Tensor, dims: list[int], keepdim: bool = False) -> Plan | None:
    run = partial(softmax.LOGSUMEXP.run, x, keepdim=keepdim)
    return _reduction("logsumexp", x, dims, run) if dims else None


@takes_over(aten.linalg_vector_norm.default, "p_norm")
def _vector_norm(
    x: Tensor, p: Any = 2, dims: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Plan | None:
    is_usual = type(p) in (int, float) and (0.1 <= p <= 1000 or p == math.inf)
    if not is_usual or not (result := _result_dtype(x, dtype)):
        return None
    run = partial(norm.P_NORM.run, x, float(p), keepdim=keepdim, dtype=result)
    return _reduction(_NORMS.get(p, "p_norm"), x, dims, run)


@takes_over(aten.sum.dim_IntList, "bias_grad", "sum")
def _sum(x: Tensor, dims: Any, keepdim: bool = False, *, dtype: Any = None) -> Plan | None:
    if not (result := _result_dtype(x, dtype)):
        return None
    return _reduction(
        "sum", x, dims, lambda axes: reduce_axes(x, axes, keepdim, result, bias.sum_kernel)
    )


@takes_over(aten.add.Tensor, "bias_add")
def _add(x: Any, other: Any, *, alpha: Any = 1) -> Plan | None:
    if not are_floats(x, other) or type(alpha) not in (int, float) or alpha != 1:
        return None
    x, vector = (other, x) if other.numel() > x.numel() else (x, other)
    first = x.dim() - vector.dim()
    axes = [axis for axis, size in enumerate(vector.shape, first) if size != 1]
    if first < 0 or len(axes) != 1 or not 1 < vector.numel() == x.size(axes[0]) < x.numel():
        return None
    if not has_plain_strides(x):
        return None
    estimate = cost.dense("bias_add", x, axes, 2)
    return Plan(x, estimate, lambda: bias.BIAS_ADD.run(x, vector.flatten(), axes[0]))
