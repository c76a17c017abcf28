"""The kernels under every loss, and what the loss operators share.

A lane of logits x becomes heights h and a unit u, so that the scaled logits are u * h:

    without a cap   h = x                      u = scale
    with one        h = tanh(x * scale / cap)  u = cap

Scoring gives a table of four rows, with a column for each lane, which is zero if it is ignored:
the loss, the weight of the target's class, the peak of h, and a factor. The gradient for u * h is

    factor * exp(u * (h - peak)) - (1 - smoothing) * weight * [is the target]
                                 - smoothing / classes * class weight
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import DispatchKey

from . import bias  # noqa: F401  (for the kernel that sums)
from .arguments import check_float, differ, math_dtype
from .registry import Operator, define_kernel

REDUCTIONS = ("none", "mean", "sum")

_FAMILY = "loss"
_TARGETS = "Tensor target, Tensor? weight, int ignore_index, float smoothing, float scale"


def _empty_table(x: Tensor, target: Tensor) -> Tensor:
    return x.new_empty(4, target.numel(), dtype=math_dtype(x.dtype))


define_kernel(
    _FAMILY,
    f"_score(Tensor x, int dim, {_TARGETS}) -> Tensor",
    lambda x, dim, target, *_: _empty_table(x, target),
)
# `upstream` is a vector, with a value for each lane, which `divisor` divides.
define_kernel(
    _FAMILY,
    f"_score_backward(Tensor x, int dim, {_TARGETS}, Tensor table, Tensor upstream, "
    "Tensor? divisor) -> Tensor",
    lambda x, *_: x.new_empty(x.shape),
)
# Given `upstream`, it also overwrites the logits with their gradient. `scale_and_cap` takes the
# place of those two numbers where they vary between the calls of a compiled graph.
score_rows_ = define_kernel(
    _FAMILY,
    f"_score_rows_(Tensor(a!) x, {_TARGETS}, float? cap, Tensor? scale_and_cap, Tensor? upstream) "
    "-> Tensor",
    lambda x, target, *_: _empty_table(x, target),
)


class Options(NamedTuple):
    ignore_index: int
    smoothing: float
    reduction: str
    dtype: torch.dtype  # of the result
    scale: float = 1.0
    cap: float | None = None
    scale_and_cap: Tensor | None = None  # as `_score_rows_` takes it

    @property
    def for_kernels(self) -> tuple[int, float, float]:
        return self.ignore_index, self.smoothing, self.scale


def check_options(
    op: str,
    x: Tensor,
    ignore_index: int,
    reduction: str,
    smoothing: float,
    dtype: torch.dtype | None,
) -> Options:
    check_float(op, "the dtype of the input", x.dtype)
    check_float(op, "dtype", dtype or x.dtype)
    if reduction not in REDUCTIONS:
        raise ValueError(
            f"fastops.{op}: reduction must be one of {REDUCTIONS}, but is {reduction!r}"
        )
    if not 0 <= smoothing <= 1:
        raise RuntimeError(f"fastops.{op}: label_smoothing must be from 0 to 1, but is {smoothing}")
    return Options(ignore_index, smoothing, reduction, dtype or x.dtype)


def check_target(op: str, target: Tensor, x: Tensor, shape: Sequence[int], dim: int) -> Tensor:
    """For logits of that shape, on the device of `x`. Returns class indices as int64."""
    lanes = [*shape[:dim], *shape[dim + 1 :]]
    if target.device != x.device:
        raise RuntimeError(f"fastops.{op}: target must be on {x.device}, but is on {target.device}")
    if target.is_floating_point() and not differ(target.shape, shape):
        return target
    if target.dtype not in (torch.int64, torch.uint8):
        raise RuntimeError(
            f"fastops.{op}: target must be int64 class indices, or probabilities of shape "
            f"{list(shape)}, but is {target.dtype}{list(target.shape)}"
        )
    if differ(target.shape, lanes):
        error = ValueError if differ(target.shape[:1], lanes[:1]) else RuntimeError
        raise error(
            f"fastops.{op}: target must have shape {lanes}, for logits of {list(shape)} with "
            f"classes on axis {dim}, but has {list(target.shape)}"
        )
    return target.long()


def check_weight(
    op: str, weight: Tensor | None, x: Tensor, classes: int, target: Tensor, options: Options
) -> None:
    if weight is None:
        return
    is_alike = weight.dtype in (x.dtype, options.dtype) and weight.device == x.device
    if differ(weight.shape, [classes]) or not is_alike:
        raise RuntimeError(
            f"fastops.{op}: weight must be {options.dtype}[{classes}] on {x.device}, but is "
            f"{weight.dtype}{list(weight.shape)} on {weight.device}"
        )
    if weight.requires_grad and torch.is_grad_enabled() and not target.is_floating_point():
        raise RuntimeError(f"fastops.{op}: weight must not require a gradient, but does")


def promoted(options: Options, target: Tensor, given: torch.dtype | None) -> Options:
    """As in torch, probabilities of a wider dtype widen the result, unless its dtype is given."""
    return options._replace(dtype=given or torch.promote_types(options.dtype, target.dtype))


def reduce_table(table: Tensor, target: Tensor, options: Options) -> tuple[Tensor, Tensor | None]:
    """The result, and what a mean was divided by."""
    if options.reduction == "none":
        return table[0].view(target.shape).to(options.dtype, copy=True), None
    # Torch's sum would vary with the number of threads.
    total, divisor = torch.ops.fastops._bias_grad.default(table[:2], 1, table.dtype).view(2)
    if options.reduction == "sum":
        return total.to(options.dtype, copy=True), None
    return (total / divisor).to(options.dtype), divisor


def scaled(logits: Tensor, options: Options) -> Tensor:
    """Up to a shift along the last axis."""
    if options.cap is not None:
        varying = options.scale_and_cap
        scale, cap = (options.scale, options.cap) if varying is None else varying.unbind()
        return (logits * (scale / cap)).tanh() * cap
    if options.scale > 1:  # scaling first could overflow
        logits = logits - logits.detach().amax(-1, keepdim=True)
    return logits * options.scale


def without_ignored(rows: Tensor, target: Tensor, options: Options) -> Tensor:
    """With zeros in the ignored rows, where a NaN would reach the gradients."""
    return rows.where((target != options.ignore_index).reshape(*rows.shape[:-1], 1), 0)


def unfused_loss(
    logits: Tensor, dim: int, target: Tensor, weight: Tensor | None, options: Options
) -> Tensor:
    wide = logits.to(math_dtype(logits.dtype)).movedim(dim, -1)
    lanes, classes = wide.shape[:-1], wide.size(-1)
    if target.is_floating_point():
        shape = lanes
        target = target.to(wide.dtype).movedim(dim, -1).reshape(lanes.numel(), classes)
    else:
        shape, target = target.shape, target.reshape(-1)
        wide = without_ignored(wide, target, options)
    loss = F.cross_entropy(
        scaled(wide, options).reshape(lanes.numel(), classes),
        target,
        None if weight is None else weight.to(wide.dtype),
        ignore_index=options.ignore_index,
        reduction=options.reduction,
        label_smoothing=options.smoothing,
    )
    return (loss.view(shape) if options.reduction == "none" else loss).to(options.dtype)


class Loss(Operator):
    """`check` returns the tensors that have gradients, `target`, `weight`, and then the rest."""

    autocast_keys: tuple[DispatchKey, ...] = (DispatchKey.AutocastCPU, DispatchKey.AutocastCUDA)

    def unfused_backward(self, grad: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
        """Gradients that have gradients. `args` are those of `reference`."""
        # Aliases stop the gradient at each argument, though one may depend on another.
        args = tuple(a.view_as(a) if _trains(a) else a for a in args)
        trained = [a for a in args if _trains(a)]
        grads = iter(torch.autograd.grad(self.reference(*args), trained, grad, create_graph=True))
        return tuple(next(grads) if _trains(a) else None for a in args)

    def batched(self, *args: Any) -> Tensor:
        examples = (
            [a[i] if isinstance(a, Tensor) else a for a in args] for i in range(len(args[0]))
        )
        return torch.stack([self.op(*example) for example in examples])


def _trains(arg: Any) -> bool:
    return isinstance(arg, Tensor) and arg.requires_grad
