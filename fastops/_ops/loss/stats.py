"""The kernels under every loss, and what the loss operators share.

A row of logits x becomes keys k and a factor u, so that the scaled logits are u * k:

    without a cap   k = x                      u = scale
    with one        k = tanh(x * scale / cap)  u = cap

The forward gives two tensors of `[2, rows]`, which are zero where a row is ignored:

    losses   the row's loss, and target_weight, the weight of its target's class
    stats    the max of its keys, and prob_scale, its total weight over its sum of exponentials

Only `stats` is saved. The gradient for u * k is

    prob_scale * exp(u * (k - max)) - (1 - smoothing) * target_weight * [is the target]
                                    - smoothing / classes * class weight
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import bias  # noqa: F401  (for the kernel that sums)
from ..core import sharding
from ..core.arguments import check_divisor, check_float, opmath_dtype, shapes_differ
from ..core.layout import empty_like_first
from ..core.registry import Operator, define_composite, define_in_place, define_kernel

REDUCTIONS = ("none", "mean", "sum")

_TARGETS = "Tensor target, Tensor? weight, int ignore_index, float smoothing, float scale"
# `grad_output` has a value for each row, which `divisor` divides.
_BACKWARD = (
    f"(Tensor x, int dim, {_TARGETS}, Tensor stats, Tensor grad_output, Tensor? divisor) -> Tensor"
)


def empty_stats(x: Tensor, rows: int) -> Tensor:
    return x.new_empty(2, rows, dtype=opmath_dtype(x.dtype))


def _pointwise_backward(
    x: Tensor, dim: int, target: Tensor, weight: Tensor | None, *rest: Any
) -> Tensor:
    """The GPU's backward kernel in torch's ops, which Inductor can fuse with what follows."""
    from ..._triton.ops.cross_entropy_gradient import logit_gradient

    ignore_index, smoothing, scale, stats, grad, divisor = rest
    rows = [1 if d == dim else size for d, size in enumerate(x.shape)]
    classes = [size if d == dim else 1 for d, size in enumerate(x.shape)]
    (row_max, prob_scale), target = stats.reshape(2, *rows), target.reshape(rows)
    known = target.where(target != ignore_index, 0)
    target_weight = 1 if weight is None else weight.reshape(x.size(dim))[known]
    grad = grad.reshape(rows) * scale / (1 if divisor is None else divisor)
    of_terms = grad * prob_scale, (grad - smoothing * grad) * target_weight, grad
    class_weight = smoothing * (
        stats.new_ones(()) if weight is None else weight.reshape(classes).to(stats.dtype)
    )
    exps = ((x.to(stats.dtype) - row_max) * scale).exp()
    is_target = torch.arange(x.size(dim), device=x.device).view(classes) == target
    spread = class_weight / x.size(dim) if smoothing else None
    gradient = logit_gradient.fn(exps, is_target, spread, of_terms, torch.where)
    return gradient.where(target != ignore_index, 0).to(x.dtype)


define_kernel(
    "loss",
    f"_cross_entropy_stats(Tensor x, int dim, {_TARGETS}) -> (Tensor, Tensor)",
    lambda x, dim, target, *_: tuple(empty_stats(x, target.numel()) for _ in range(2)),
)
define_kernel("loss", f"_cross_entropy_backward{_BACKWARD}", empty_like_first)
define_in_place("loss", f"_cross_entropy_backward{_BACKWARD}")
define_composite(f"_cross_entropy_backward_pointwise{_BACKWARD}", _pointwise_backward)
# It gives the losses. Given `grad_output`, it also overwrites the logits with their gradient.
# `scale_and_cap` stands for those two numbers where they vary between calls of a compiled graph.
cross_entropy_chunk_ = define_kernel(
    "loss",
    f"_cross_entropy_chunk_(Tensor(a!) x, {_TARGETS}, float? cap, Tensor? scale_and_cap, "
    "Tensor? grad_output) -> Tensor",
    lambda x, target, *_: empty_stats(x, target.numel()),
)


class Options(NamedTuple):
    ignore_index: int
    smoothing: float
    reduction: str
    dtype: torch.dtype  # of the result
    scale: float = 1.0
    cap: float | None = None
    scale_and_cap: Tensor | None = None  # as `_cross_entropy_chunk_` takes it

    @property
    def for_kernels(self) -> tuple[int, float, float]:
        return self.ignore_index, self.smoothing, self.scale


def check_options(
    op: str,
    x: Tensor,
    ignore_index: int,
    reduction: str,
    smoothing: float,
    dtype: Any,
    cap: Any = None,
) -> Options:
    check_float(op, "the dtype of the input", x.dtype)
    check_float(op, "dtype", dtype or x.dtype)
    if reduction not in REDUCTIONS:
        raise ValueError(
            f"fastops.{op}: reduction must be one of {REDUCTIONS}, but is {reduction!r}"
        )
    if not 0 <= smoothing <= 1:
        raise RuntimeError(f"fastops.{op}: label_smoothing must be from 0 to 1, but is {smoothing}")
    if cap is not None:
        check_divisor(op, "softcap", cap)
    return Options(ignore_index, smoothing, reduction, dtype or x.dtype, cap=cap)


def check_target(op: str, target: Tensor, x: Tensor, shape: Sequence[int], dim: int) -> Tensor:
    """For logits of that shape, on the device of `x`. Returns class indices as int64."""
    rows = [*shape[:dim], *shape[dim + 1 :]]
    if target.device != x.device:
        raise RuntimeError(f"fastops.{op}: target must be on {x.device}, but is on {target.device}")
    if target.is_floating_point() and not shapes_differ(target.shape, shape):
        return target
    if target.dtype not in (torch.int64, torch.uint8):
        raise RuntimeError(
            f"fastops.{op}: target must be int64 class indices, or probabilities of shape "
            f"{list(shape)}, but is {target.dtype}{list(target.shape)}"
        )
    if shapes_differ(target.shape, rows):
        error = ValueError if shapes_differ(target.shape[:1], rows[:1]) else RuntimeError
        raise error(
            f"fastops.{op}: target must have shape {rows}, for logits of {list(shape)} with "
            f"classes on axis {dim}, but has {list(target.shape)}"
        )
    return target.long()


def check_weight(
    op: str, weight: Tensor | None, x: Tensor, classes: int, target: Tensor, options: Options
) -> None:
    if weight is None:
        return
    is_alike = weight.dtype in (x.dtype, options.dtype) and weight.device == x.device
    if shapes_differ(weight.shape, [classes]) or not is_alike:
        raise RuntimeError(
            f"fastops.{op}: weight must be {options.dtype}[{classes}] on {x.device}, but is "
            f"{weight.dtype}{list(weight.shape)} on {weight.device}"
        )
    if weight.requires_grad and torch.is_grad_enabled() and not target.is_floating_point():
        raise RuntimeError(f"fastops.{op}: weight must not require a gradient, but does")


def promoted(options: Options, target: Tensor, given: torch.dtype | None) -> Options:
    """As in torch, probabilities of a wider dtype widen the result, unless its dtype is given."""
    return options._replace(dtype=given or torch.promote_types(options.dtype, target.dtype))


def reduce_loss(losses: Tensor, target: Tensor, options: Options) -> tuple[Tensor, Tensor | None]:
    """The result, and what a mean was divided by."""
    if options.reduction == "none":
        return losses[0].view(target.shape).to(options.dtype, copy=True), None
    # Torch's sum would vary with the number of threads.
    total, divisor = torch.ops.fastops._sum.default(losses, 1, losses.dtype).view(2)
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


def reference_loss(
    logits: Tensor, dim: int, target: Tensor, weight: Tensor | None, options: Options
) -> Tensor:
    wide = logits.to(opmath_dtype(logits.dtype)).movedim(dim, -1)
    rows, classes = wide.shape[:-1], wide.size(-1)
    if target.is_floating_point():
        shape = rows
        target = target.to(wide.dtype).movedim(dim, -1).reshape(rows.numel(), classes)
    else:
        shape, target = target.shape, target.reshape(-1)
        wide = without_ignored(wide, target, options)
    loss = F.cross_entropy(
        scaled(wide, options).reshape(rows.numel(), classes),
        target,
        None if weight is None else weight.to(wide.dtype),
        ignore_index=options.ignore_index,
        reduction=options.reduction,
        label_smoothing=options.smoothing,
    )
    return (loss.view(shape) if options.reduction == "none" else loss).to(options.dtype)


class Loss(Operator):
    """`check` returns the tensors that have gradients, `target`, `weight`, and `Options` last."""

    autocast_devices: tuple[str, ...] = ("CPU", "CUDA")
    widens_under_autocast = True

    def class_dim(self, x: Tensor) -> int:
        return x.dim() - 1

    def batched(self, *args: Any) -> Tensor:
        examples = (
            [a[i] if isinstance(a, Tensor) else a for a in args] for i in range(len(args[0]))
        )
        return torch.stack([self.op(*example) for example in examples])

    def on_dtensors(self, *args: Any) -> Tensor:
        given, x, dim = dict(zip(self.names, args, strict=True)), args[0], self.class_dim(args[0])
        at = self.names.index("target" if "target" in given else "index")
        if (reduction := given.get("reduction", "none")) != "mean":
            return sharding.on_local_rows(self.op, args, dim, at, reduction == "sum")
        # The ranks may hold unlike numbers of targets that count, so their means will not do.
        wide = opmath_dtype(x.dtype)
        total = self.on_dtensors(*(given | {"reduction": "sum", "dtype": wide}).values())
        target, weight = (sharding.gathered(given[name]) for name in ("target", "weight"))
        if target.is_floating_point():
            divisor = target.numel() // target.size(dim)
        else:
            counts = target.long() != given["ignore_index"]
            weights = counts if weight is None else weight[target.long().where(counts, 0)] * counts
            divisor = weights.sum(dtype=wide)
        is_autocast = torch.is_autocast_enabled(x.device.type)
        default = wide if is_autocast else torch.promote_types(x.dtype, target.dtype)
        return (total / divisor).to(given["dtype"] or default)
