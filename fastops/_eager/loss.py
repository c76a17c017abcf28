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
from .._ops.index.segment import edge_map
from .._ops.loss.common import REDUCTIONS, Options, reduce_loss  # in the order of ATen's numbers
from .._ops.loss.dense import cross_entropy_backward, cross_entropy_stats
from .._ops.loss.float16 import HEADROOM
from . import cost
from .takeover import LeftToTorch, Plan, are_floats, aten, takes_over

_KEPT_BYTES = 24  # for each row


def _scaled(gradient: Tensor, factors: Tensor, overwrites: bool) -> Tensor:
    """By a factor for each row. Where the loss is the root of the backward, all of them are 1."""
    if overwrites and gradient.is_cuda and gradient.dim() == 2:
        from .._triton.scale import scale_rows_

        return scale_rows_(gradient, factors)
    if overwrites and gradient.is_cpu and factors.eq(1).all():
        return gradient
    if gradient.is_cpu and gradient.dtype != factors.dtype:  # torch would widen a whole copy
        product: Any = [gradient, factors.expand_as(gradient)], [], "edge 0;edge 1;mul 0 1", 0
        return edge_map(*product, factors.dtype, gradient.dtype)
    return torch.mul(gradient, factors, out=gradient if overwrites else torch.empty_like(gradient))


def _is_plain(x: Tensor) -> bool:
    """Not batched, as for a vectorised Jacobian, nor traced, nor under forward-mode AD."""
    is_watched = _compat.dispatch_modes() or _compat.needs_torch_ops()
    return type(x) is Tensor and _compat.has_storage(x) and not is_watched


def _second_derivative(ctx: Any, of_gradient: Tensor) -> Tensor:
    """The Hessian of each row, times `of_gradient`."""
    gradient, target, weight, divisor, stats, target_logits = ctx.saved_tensors
    smoothing, counts = ctx.options.smoothing, target != ctx.options.ignore_index
    wide, target = gradient.to(stats.dtype), target * counts
    seed = HEADROOM if gradient.dtype == torch.float16 else 1 if divisor is None else 1 / divisor
    shares = torch.zeros_like(wide).scatter_(1, target, 1 - smoothing) + smoothing / wide.size(1)
    shares = shares if weight is None else shares * along(weight, 1, wide)
    shares = (shares * seed).where(counts, 0)
    # Each row's softmax, times its shares' sum. The target's was lost in rounding the gradient.
    probs, totals = wide + shares, shares.sum(1, keepdim=True)
    row_max, prob_scale = stats.view(2, *target.shape)
    exact = (seed * prob_scale * (target_logits - row_max).exp()).where(counts, 0)
    rounded = probs.gather(1, target)
    probs = probs.scatter(1, target, rounded - rounded.detach() + exact)
    mean = (probs * of_gradient).sum(1, keepdim=True) / totals.where(totals != 0, 1)
    return probs * (of_gradient - mean)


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
        target = target.unsqueeze(1)
        target_logits = x.gather(1, target.clamp(0, x.size(1) - 1))
        ctx.options, ctx.is_shared = options, False
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(gradient, target, weight, divisor, stats, target_logits)
        return loss, gradient

    @staticmethod
    def backward(ctx: Any, of_loss: Tensor | None, of_gradient: Tensor | None) -> Any:
        gradient, target, _, divisor, stats, _ = ctx.saved_tensors
        result = None if of_gradient is None else _second_derivative(ctx, of_gradient)
        if of_loss is not None:
            factors = of_loss.to(stats.dtype)
            if gradient.dtype == torch.float16:
                factors = factors / HEADROOM / (1 if divisor is None else divisor)
            factors = factors.unsqueeze(1) if factors.dim() else factors
            factors = factors.where(target != ctx.options.ignore_index, 1)
            if torch.is_grad_enabled() or not _is_plain(factors):
                scaled, ctx.is_shared = gradient * factors, True
            else:  # `data` is at version 0, as torch's gradient is
                is_needed = ctx.is_shared or _compat.retains_graph()
                scaled = _scaled(gradient, factors, overwrites=not is_needed).data
            result = scaled if result is None else result + scaled
        return result, None, None, None


@takes_over(aten.cross_entropy_loss.default, "cross_entropy")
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
        if trains:  # a hook on the loss's node expects one gradient
            return _CrossEntropy.apply(x, target, weight, options)[0].clone()
        losses, _ = cross_entropy_stats(x, 1, target, weight, *options.for_kernels)
        return reduce_loss(losses, target.shape, options)[0]

    kernel = "cross_entropy_train" if trains else "cross_entropy"
    is_short = x.size(1) * x.itemsize < _KEPT_BYTES
    return Plan(x, cost.dense(kernel, x, [1], 1 + trains, "loss"), run, needs_more_memory=is_short)
