"""What the loss operators share: their options, checks and reductions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import bias  # noqa: F401  (for the kernel that sums)
from ..core import sharding
from ..core.arguments import check_divisor, check_float, opmath_dtype, shapes_differ
from ..core.registry import Operator

REDUCTIONS = ("none", "mean", "sum")


class Options(NamedTuple):
    ignore_index: int
    smoothing: float
    reduction: str
    dtype: torch.dtype  # of the result
    scale: float = 1.0
    cap: float | None = None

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


def are_constants(x: Tensor, target: Tensor, weight: Tensor | None) -> bool:
    """Whether the kernels can take these. They give only the logits a gradient."""
    if not target.is_floating_point():
        return True
    trains = target.requires_grad or (weight is not None and weight.requires_grad)
    return not trains and target.itemsize <= opmath_dtype(x.dtype).itemsize


def promoted(options: Options, target: Tensor, given: torch.dtype | None) -> Options:
    """As in torch, probabilities of a wider dtype widen the result, unless its dtype is given."""
    return options._replace(dtype=given or torch.promote_types(options.dtype, target.dtype))


def reduce_loss(
    losses: Tensor, rows: Sequence[int], options: Options
) -> tuple[Tensor, Tensor | None]:
    """The result, and what a mean was divided by. `losses` has a second line, of their weights."""
    if options.reduction == "none":
        return losses[0].view(rows).to(options.dtype, copy=True), None
    # Torch's sum would vary with the number of threads.
    total, divisor = torch.ops.fastops._sum.default(losses, 1, losses.dtype).view(2)
    if options.reduction == "sum":
        return total.to(options.dtype, copy=True), None
    return (total / divisor).to(options.dtype), divisor


def scaled(logits: Tensor, options: Options) -> Tensor:
    """Up to a shift along the last axis."""
    if options.cap is not None:
        return (logits * (options.scale / options.cap)).tanh() * options.cap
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
        return self.for_each_example(*args)

    def on_local_rows(self, args: Sequence[Any], target_at: int, sums: bool) -> Tensor:
        return sharding.on_local_rows(self.op, args, self.class_dim(args[0]), target_at, sums)

    def on_dtensors(self, *args: Any) -> Tensor:
        given, x, dim = dict(zip(self.names, args, strict=True)), args[0], self.class_dim(args[0])
        at = self.names.index("target" if "target" in given else "index")
        if (reduction := given.get("reduction", "none")) != "mean":
            return self.on_local_rows(args, at, reduction == "sum")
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
