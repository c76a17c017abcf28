"""The takeover of cross entropy, which is the only one above autograd.

Torch saves the log-probabilities, so a program is free to edit its logits before the backward. So
they cannot be saved here either. The forward makes their gradient, and the backward scales that.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._ops.core.arguments import opmath_dtype
from .._ops.index.grouped import along
from .._ops.loss.common import REDUCTIONS, Options, reduce_loss  # in the order of ATen's numbers
from .._ops.loss.dense import cross_entropy_backward, cross_entropy_stats
from .._ops.loss.float16 import HEADROOM
from . import cost
from .takeover import LeftToTorch, Plan, are_floats, aten, takes_over


def _scale_(gradient: Tensor, factors: Tensor) -> Tensor:
    """By a factor for each row. Where the loss is the root of the backward, all of them are 1."""
    if gradient.is_cpu:
        return gradient if factors.eq(1).all() else gradient.mul_(factors)
    if gradient.dim() > 2:
        return gradient.mul_(factors)
    from .._triton.scale import scale_rows_

    return scale_rows_(gradient, factors)


def _is_plain(x: Tensor) -> bool:
    """Neither batched, as for a vectorised Jacobian, nor traced."""
    return type(x) is Tensor and _compat.has_storage(x) and not _compat.dispatch_modes()


def _weighted_targets(like: Tensor, target: Tensor, weight: Any, options: Options) -> Tensor:
    """The weight of each log-probability in the loss of its row."""
    counts = target != options.ignore_index
    shares = torch.zeros_like(like).scatter_(1, target * counts, 1 - options.smoothing)
    shares = (shares + options.smoothing / like.size(1)) * counts
    return shares if weight is None else shares * along(weight, 1, like)


class _CrossEntropy(torch.autograd.Function):
    """The gradient is a result too, through which the higher derivatives go."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, target: Tensor, weight: Any, options: Options) -> Any:
        arguments = x, 1, target, weight, *options.for_kernels
        losses, stats = cross_entropy_stats(*arguments)
        loss, divisor = reduce_loss(losses, target.shape, options)
        # In float16 a mean's gradient would underflow, before the loss's scale is known.
        is_narrow = x.dtype == torch.float16
        seed = stats.new_full([1], HEADROOM if is_narrow else 1).expand(target.numel())
        gradient = cross_entropy_backward(*arguments, stats, seed, None if is_narrow else divisor)
        ctx.options, ctx.wide = options, stats.dtype
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(gradient, target, weight, divisor)
        return loss, gradient

    @staticmethod
    def backward(ctx: Any, of_loss: Tensor | None, of_gradient: Tensor | None) -> Any:
        gradient, target, weight, divisor = ctx.saved_tensors
        target, result = target.unsqueeze(1), None
        counts, divisor = target != ctx.options.ignore_index, 1 if divisor is None else divisor
        is_narrow = gradient.dtype == torch.float16
        if of_loss is not None:
            factors = of_loss.to(ctx.wide)
            factors = factors / (HEADROOM * divisor) if is_narrow else factors
            factors = (factors.unsqueeze(1) if factors.dim() else factors).where(counts, 1)
            is_needed = torch.is_grad_enabled() or _compat.retains_graph()
            if is_needed or of_gradient is not None or not _is_plain(factors):
                result = gradient * factors
            else:
                result = _scale_(gradient, factors).data  # at version 0, as torch's is
        if of_gradient is not None:
            wide = gradient.to(ctx.wide)
            targets = _weighted_targets(wide, target, weight, ctx.options)
            targets = targets * HEADROOM if is_narrow else (targets / divisor).where(counts, 0)
            # Each row's softmax, times the sum of its targets.
            probs, totals = wide + targets, targets.sum(1, keepdim=True)
            mean = (probs * of_gradient).sum(1, keepdim=True) / totals.where(totals != 0, 1)
            result = probs * (of_gradient - mean) + (0 if result is None else result)
        return result, None, None, None


@takes_over(aten.cross_entropy_loss.default, "cross_entropy", is_composite=True)
def _cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    smoothing: float = 0.0,
) -> Plan | None:
    if not are_floats(x) or x.dim() < 2:
        return None
    dtype = opmath_dtype(x.dtype) if torch.is_autocast_enabled(x.device.type) else x.dtype
    rows = torch.int64, x.device, (x.size(0), *x.shape[2:])
    fits = (target.dtype, target.device, target.shape) == rows and x.is_contiguous()
    fits &= x.dim() == 2 or x.stride(1) > 1  # or the gradient would have other strides
    if weight is not None:
        fits &= (weight.dtype, weight.device, weight.shape) == (dtype, x.device, (x.size(1),))
        fits &= not weight.requires_grad and x.dtype != torch.float16  # which it could overflow
    if not (fits and 0 <= reduction < len(REDUCTIONS) and 0 <= smoothing <= 1):
        return None
    trains = torch.is_grad_enabled() and x.requires_grad
    options = Options(ignore_index, smoothing, REDUCTIONS[reduction], dtype)

    def run() -> Tensor:
        # A checkpoint's second run must save what its first did, though the mode be off by then.
        if trains and (_compat.packs_saved_tensors() or _compat.is_in_backward()):
            raise LeftToTorch
        if trains:
            return _CrossEntropy.apply(x, target, weight, options)[0]
        losses, _ = cross_entropy_stats(x, 1, target, weight, *options.for_kernels)
        return reduce_loss(losses, target.shape, options)[0]

    kernel = "cross_entropy_train" if trains else "cross_entropy"
    return Plan(x, cost.dense(kernel, x, [1], 1 + trains, "loss"), run)
