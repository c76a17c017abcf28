"""The operator linear_cross_entropy: a linear layer and its loss, without the tensor of logits."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import DispatchKeySet, Tensor

from ..core import sharding
from ..core.arguments import HALF_DTYPES, as_tensor, guard_or_false, opmath_dtype
from ..index.segment import edge_map
from . import common, sharded
from .common import Loss, Options, check_options, check_target, check_weight, reduce_loss
from .cross_entropy import cross_entropy
from .forms import Form, cross_entropy_form
from .head import Head, as_matrix, autocast_layer, check_layer, trains

_PRODUCT = "edge 0;edge 1;mul 0 1"


def _head_and_form(args: Sequence[Any], classes: int | None = None) -> tuple[Head, Form]:
    x, matrix, bias, target, weight, options = args
    target = as_matrix(target) if target.is_floating_point() else target.reshape(target.numel())
    form = cross_entropy_form(target, weight, options, classes or matrix.size(0), x.dtype)
    head = Head(as_matrix(x), matrix, bias, weights=form.weights, live=form.live, picks=form.picks)
    return head._replace(slope=1 / (options.cap or 1), cap=options.cap or 0.0), form


def _scaled(gradient: Tensor, factors: Tensor, like: Tensor) -> Tensor:
    """`factors` is not 0-d, or it would be rounded to the 16 bits of a gradient first."""
    if like.dtype not in HALF_DTYPES or type(factors) is not Tensor or not like.numel():
        return (gradient * factors).to(like.dtype).view(like.shape)
    # Torch's product would be float32, and on a GPU takes four times as long. Inductor's does not.
    rows = gradient.view(gradient.size(0), -1)
    operands = [rows, factors.view(-1, 1).expand_as(rows)]
    return edge_map(operands, [], _PRODUCT, 0, factors.dtype, like.dtype).view(like.shape)


class _LinearCrossEntropy(Loss):
    def __init__(self) -> None:
        super().__init__(
            "linear_cross_entropy(Tensor x, Tensor linear_weight, Tensor target, "
            "Tensor? linear_bias=None, Tensor? weight=None, int ignore_index=-100, "
            'str reduction="mean", float label_smoothing=0.0, float? softcap=None, '
            "ScalarType? dtype=None) -> Tensor"
        )

    def has_kernel(self, *args: Any) -> bool:
        x, matrix, target, _, weight = args[:5]
        is_empty = matrix.dim() == 2 and guard_or_false(matrix.size(0) == 0)
        return not is_empty and common.are_constants(x, target, weight)

    def check(self, *args: Any) -> tuple[Any, ...]:
        x, matrix, target, bias, weight, ignored, reduction, smoothing, cap, dtype = args
        options = check_options(self.name, x, ignored, reduction, smoothing, dtype, cap)
        check_layer(self.name, x, matrix, bias)
        classes = matrix.size(0)
        target = check_target(self.name, target, x, [*x.shape[:-1], classes], x.dim() - 1)
        check_weight(self.name, weight, x, classes, target, options)
        return x, matrix, bias, target, weight, common.promoted(options, target, given=dtype)

    def autocast(self, *args: Any) -> tuple[Any, ...]:
        x, matrix, target, bias, weight, *options, dtype = args
        x, matrix, bias = autocast_layer(x, matrix, bias)
        dtype = dtype or torch.promote_types(opmath_dtype(x.dtype), target.dtype)
        weight = None if weight is None else weight.to(dtype)
        return x, matrix, target, bias, weight, *options, dtype

    def fake(self, x: Tensor, *args: Any) -> Tensor:
        options: Options = args[-1]
        return x.new_empty(x.shape[:-1] if options.reduction == "none" else (), dtype=options.dtype)

    def run(self, *args: Any) -> Tensor:
        head, form = _head_and_form(args)
        return reduce_loss(form.losses(head.run(form.names)[0]), args[0].shape[:-1], args[5])[0]

    def reference(self, x: Tensor, matrix: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        target, weight, options = rest
        if not target.is_floating_point():
            x = common.without_ignored(x, target, options)
        return common.reference_loss(
            F.linear(x, matrix, bias), x.dim() - 1, target, weight, options
        )

    def record(self, ctx: Any, keyset: DispatchKeySet, *args: Any) -> Tensor:
        ctx.options, ctx.needs_grad = args[5], trains(args[:3])
        kept = *Head(*args[:3]).safe_from_edits()[:3], *args[3:5]
        if ctx.options.reduction == "none":
            ctx.save_for_backward(*kept)
            return self.run(*args)
        # The gradients are linear in one number, so they are made while the logits are at hand.
        head, form = _head_and_form(args)
        stats, _, *gradients = head.run(
            form.names, False, form.names, form.coefficients, ctx.needs_grad
        )
        result, divisor = reduce_loss(form.losses(stats), (), ctx.options)
        ctx.save_for_backward(*kept, divisor, form.live, *gradients)
        return result

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        args = *saved[:5], ctx.options
        if torch.is_grad_enabled():
            return self.reference_backward(grad, *args)
        grad = grad.to(opmath_dtype(args[0].dtype))
        if ctx.options.reduction == "none":
            head, form = _head_and_form(args)
            grads = form.coefficients * grad.reshape(head.x.size(0))
            for_x, *others = head.gradients(form.names.split(), grads, ctx.needs_grad)
            return for_x if for_x is None else for_x.view(args[0].shape), *others
        divisor, live, *gradients = saved[5:]
        # As in torch, an infinite factor gives NaN, and no factor reaches an ignored row.
        factor = (grad if divisor is None else grad / divisor).nan_to_num(*[math.nan] * 3)
        if live is None:
            live = grad.new_ones(math.prod(args[0].shape[:-1]), dtype=torch.bool)
        factors = factor.where(live[:, None], 0), *[factor.where(live[:, None].any(0), 0)] * 2
        scalings = zip(gradients, factors, args, ctx.needs_grad, strict=False)
        return tuple(_scaled(g, f, t) if needs_grad else None for g, f, t, needs_grad in scalings)

    def on_local_rows(self, args: Sequence[Any], target_at: int, sums: bool) -> Tensor:
        shards, args = sharded.shards_of(args)
        if not shards.splits_classes or not self.has_kernel(*args):
            return super().on_local_rows(args, target_at, sums)
        if torch.is_autocast_enabled(args[0].device.type):
            args = self.autocast(*args)
        x, matrix, bias, target, weight, options = self.check(*args)
        x, target = map(shards.by_rows, (x, target))
        local = x, *map(shards.by_classes, (matrix, bias)), target, sharding.gathered(weight)
        head, form = _head_and_form((*local, options), shards.classes)
        losses = form.losses(shards.statistics(head, form.names, False)[0])[0]
        result = shards.as_dtensor(losses.view(x.shape[:-1]))
        return (sharding.completed(result.sum()) if sums else result).to(options.dtype)


_linear_cross_entropy = _LinearCrossEntropy()


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The cross entropy of `F.linear(input, linear_weight, linear_bias)`, a chunk at a time.

    The forward makes the gradients too, so call it under `no_grad` where no backward follows.

    Args:
        input: `[..., features]`, in any float dtype.
        linear_weight: `[classes, features]` as in `nn.Linear`, in the same dtype. Beside a 2-d
            input, `[classes, d1, ..., features]` works as in torch, but makes all the logits.
        target: int64 or uint8 classes of shape `[...]`, or probabilities of `[..., classes]`.
        linear_bias: `[classes]`, in the same dtype.
        weight, ignore_index, reduction, label_smoothing, dtype: As for `cross_entropy`. An
            `ignore_index` of None means -100.
        softcap: If given, the logits become `softcap * tanh(logits / softcap)`.

    Raises:
        As `cross_entropy` does, and ValueError for a `softcap` that is not positive.

    >>> hidden, matrix = torch.randn(3, 8), torch.zeros(4, 8)
    >>> fastops.linear_cross_entropy(hidden, matrix, torch.tensor([0, 3, 1]))
    tensor(1.3863)
    """
    loss = -100 if ignore_index is None else ignore_index, reduction, label_smoothing
    as_tensor("fastops.linear_cross_entropy: linear_weight", linear_weight)
    if linear_weight.dim() > 2 and input.dim() == 2:
        # As in torch, the axes between the first and the last hold further sets of classes.
        bias = None if linear_bias is None else linear_bias.flatten()
        logits = F.linear(input, linear_weight.flatten(0, -2), bias)
        logits = logits if softcap is None else (logits / softcap).tanh() * softcap
        logits = logits.unflatten(1, linear_weight.shape[:-1])
        return cross_entropy(logits, target, weight, *loss, dtype)
    tensors = input, linear_weight, target, linear_bias, weight
    return _linear_cross_entropy(*tensors, *loss, softcap, dtype)
