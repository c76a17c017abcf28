"""The takeover of cross entropy, which is the only one above autograd."""

import torch
from torch import Tensor

from .. import _compat
from .._ops.loss.common import REDUCTIONS  # in the order of ATen's numbers
from .._ops.loss.cross_entropy import cross_entropy
from . import cost
from .takeover import LeftToTorch, Plan, are_floats, aten, takes_over


@takes_over(aten.cross_entropy_loss.default, "cross_entropy", is_composite=True)
def _cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    smoothing: float = 0.0,
) -> Plan | None:
    if not are_floats(x, *([] if weight is None else [weight])) or x.dim() < 2:
        return None
    rows = torch.int64, x.device, (x.size(0), *x.shape[2:])
    fits = (target.dtype, target.device, target.shape) == rows and x.is_contiguous()
    fits &= x.dim() == 2 or x.stride(1) > 1  # or the gradient would have other strides
    fits &= weight is None or (weight.shape == (x.size(1),) and not weight.requires_grad)
    if not (fits and 0 <= reduction < len(REDUCTIONS) and 0 <= smoothing <= 1):
        return None
    trains = torch.is_grad_enabled() and x.requires_grad

    def run() -> Tensor:
        # A checkpoint's second run must save what its first did, though the mode be off by then.
        # And our own second derivative is that of torch's cross entropy.
        if trains and (_compat.packs_saved_tensors() or _compat.is_in_backward()):
            raise LeftToTorch
        # Torch saves the log-probabilities, so a program is free to edit its logits.
        logits = x.clone() if trains else x
        try:
            options = ignore_index, REDUCTIONS[reduction], smoothing
            return cross_entropy(logits, target, weight, *options)
        except IndexError:
            raise LeftToTorch from None

    kernel = "cross_entropy_train" if trains else "cross_entropy"
    return Plan(x, cost.dense(kernel, x, [1], 1 + trains, "loss"), run)
