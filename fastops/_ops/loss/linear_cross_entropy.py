"""The operator linear_cross_entropy: a linear layer and its loss, without the tensor of logits."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import DispatchKeySet, Tensor

from ..core.arguments import HALF_DTYPES, as_tensor, opmath_dtype, shapes_differ
from ..core.registry import define_composite
from . import stats as row_stats
from .chunks import linear_stats
from .cross_entropy import cross_entropy
from .markers import reading
from .stats import Loss, Options, check_options, check_target, check_weight, reduce_loss

# Until the loss scale is known, gradients of float16 logits are kept just below this.
_FLOAT16_HEADROOM = 2.0**14

# A compiled graph would drop a `clone`, and save the original.
_copy = define_composite("_copy(Tensor x) -> Tensor", torch.clone, torch.empty_like)
torch.library.register_autograd(_copy, lambda ctx, grad: grad)


def _stats(
    args: Sequence[Any],
    grad_output: Tensor | None = None,
    needs_grad: Sequence[bool] = (False,) * 3,
) -> tuple[Tensor, ...]:
    x, matrix, bias, target, weight, options = args
    count = target.numel()
    if grad_output is not None:
        grad_output = grad_output.reshape(-1).expand(count)
    tensors = x.reshape(count, x.size(-1)), matrix, bias, target.reshape(count), weight
    numbers = *options.for_kernels, options.cap, options.scale_and_cap
    return linear_stats(*tensors, *numbers, grad_output, needs_grad)


def _assumed_grad(x: Tensor, weight: Tensor | None, options: Options) -> Tensor:
    """The gradient of the loss that the forward assumes."""
    one = x.new_ones((), dtype=opmath_dtype(x.dtype))
    if x.dtype != torch.float16:
        return one
    largest = one if weight is None else weight.abs().amax().to(one.dtype).clamp(min=1e-30)
    if options.scale_and_cap is not None:
        largest = largest * options.scale_and_cap[0].abs().to(one.dtype).clamp(min=1e-6)
    return _FLOAT16_HEADROOM / options.scale / largest


def _safe_from_edits(x: Tensor, matrix: Tensor, bias: Tensor | None) -> tuple[Tensor | None, ...]:
    """With copies of those that `F.linear` does not save, which a program is free to edit."""
    with torch.enable_grad():  # second derivatives pass through the copies
        return (
            x if matrix.requires_grad else _copy(x),
            matrix if x.requires_grad else _copy(matrix),
            None if bias is None else _copy(bias),
        )


def _scaled(gradient: Tensor, factors: Tensor, like: Tensor) -> Tensor:
    """`factors` is not 0-d, or it would be rounded to the 16 bits of a gradient first."""
    # A plain product would be float32.
    out = like.new_empty(gradient.shape) if like.dtype in HALF_DTYPES else None
    return torch.mul(gradient, factors, out=out).view(like.shape)


class _LossOfLinear(Loss):
    def fake(self, *args: Any) -> Tensor:
        x, _, _, target, _, options = args
        return x.new_empty(target.shape if options.reduction == "none" else (), dtype=options.dtype)

    def run(self, *args: Any) -> Tensor:
        return reduce_loss(_stats(args)[0], args[3], args[5])[0]

    def reference(self, x: Tensor, matrix: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        target, weight, options = rest
        if not target.is_floating_point():
            x = row_stats.without_ignored(x, target, options)
        return row_stats.reference_loss(
            F.linear(x, matrix, bias), x.dim() - 1, target, weight, options
        )

    def record(self, ctx: Any, keyset: DispatchKeySet, *args: Any) -> Tensor:
        x, matrix, bias, target, weight, options = args
        ctx.options, ctx.needs_grad = options, [t is not None and t.requires_grad for t in args[:3]]
        kept = *_safe_from_edits(x, matrix, bias), target, weight
        if options.reduction == "none":
            ctx.save_for_backward(*kept)
            return reduce_loss(_stats((*kept, options))[0], target, options)[0]
        # The gradients are linear in one number, so they are made while the logits are at hand.
        assumed = _assumed_grad(x, weight, options)
        stats, *gradients = _stats(args, assumed, ctx.needs_grad)
        result, divisor = reduce_loss(stats, target, options)
        assumed = assumed if divisor is None else assumed * divisor
        ctx.save_for_backward(*kept, assumed, *gradients)
        return result

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        args = *saved[:5], ctx.options
        if torch.is_grad_enabled():
            return self.reference_backward(grad, *args)
        grad = grad.to(opmath_dtype(args[0].dtype))
        if ctx.options.reduction == "none":
            found = zip(_stats(args, grad, ctx.needs_grad)[1:], args, ctx.needs_grad, strict=False)
            return tuple(
                g.view(t.shape).to(t.dtype) if needs_grad else None for g, t, needs_grad in found
            )
        # As in torch, an infinite factor gives NaN, and no factor reaches an ignored row.
        factor = (grad / saved[5]).nan_to_num(math.nan, math.nan, math.nan)
        counts = (args[3] != ctx.options.ignore_index).reshape(args[3].numel(), 1)
        factors = factor.where(counts, 0), *[factor.where(counts.any(0), 0)] * 2
        scalings = zip(saved[6:], factors, args, ctx.needs_grad, strict=False)
        return tuple(_scaled(g, f, t) if needs_grad else None for g, f, t, needs_grad in scalings)


class _LinearCrossEntropy(_LossOfLinear):
    def __init__(self) -> None:
        super().__init__(
            "linear_cross_entropy(Tensor x, Tensor linear_weight, Tensor target, "
            "Tensor? linear_bias=None, Tensor? weight=None, int ignore_index=-100, "
            'str reduction="mean", float label_smoothing=0.0, float? softcap=None, '
            "ScalarType? dtype=None) -> Tensor"
        )

    def has_kernel(self, *args: Any) -> bool:
        return not args[2].is_floating_point()

    def check(self, *args: Any) -> tuple[Any, ...]:
        x, matrix, target, bias, weight, ignored, reduction, smoothing, cap, dtype = args
        options = check_options(self.name, x, ignored, reduction, smoothing, dtype, cap)
        if x.dim() == 0 or matrix.dim() != 2:
            raise RuntimeError(
                "fastops.linear_cross_entropy: the input must have an axis of features and "
                f"linear_weight two axes, but they have {list(x.shape)} and {list(matrix.shape)}"
            )
        if shapes_differ(matrix.shape[1:], x.shape[-1:]) and not shapes_differ(
            matrix.shape[:1], x.shape[-1:]
        ):
            raise RuntimeError(
                "fastops.linear_cross_entropy: linear_weight must be [classes, features], as in "
                f"nn.Linear, but is {matrix.dtype}{list(matrix.shape)} for {x.size(-1)} features, "
                "which looks transposed; pass its .T"
            )
        classes = matrix.size(0)
        self._check_parameter("linear_weight", matrix, x, [classes, x.size(-1)])
        if bias is not None:
            self._check_parameter("linear_bias", bias, x, [classes])
        target = check_target(self.name, target, x, [*x.shape[:-1], classes], x.dim() - 1)
        check_weight(self.name, weight, x, classes, target, options)
        return x, matrix, bias, target, weight, row_stats.promoted(options, target, given=dtype)

    def _check_parameter(self, name: str, tensor: Tensor, x: Tensor, shape: list[int]) -> None:
        if shapes_differ(tensor.shape, shape) or (tensor.dtype, tensor.device) != (
            x.dtype,
            x.device,
        ):
            raise RuntimeError(
                f"fastops.{self.name}: {name} must be {x.dtype}{shape} on {x.device}, but is "
                f"{tensor.dtype}{list(tensor.shape)} on {tensor.device}"
            )

    def autocast(self, *args: Any) -> tuple[Any, ...]:
        x, matrix, target, bias, weight, *options, dtype = args
        low = torch.get_autocast_dtype(x.device.type)
        x, matrix, bias = (
            t.to(low) if t is not None and t.dtype in (torch.float32, *HALF_DTYPES) else t
            for t in (x, matrix, bias)
        )
        dtype = dtype or opmath_dtype(x.dtype)
        weight = None if weight is None else weight.to(dtype)
        return x, matrix, target, bias, weight, *options, dtype


class _ScaledLinearCrossEntropy(_LossOfLinear):
    """For the rules, which have checked its arguments and settled its dtypes."""

    autocast_devices = ()

    def __init__(self) -> None:
        super().__init__(
            "_linear_cross_entropy(Tensor x, Tensor matrix, Tensor? bias, Tensor target, "
            "Tensor? weight, int ignore_index, float smoothing, str reduction, ScalarType dtype, "
            "float scale, float? cap, Tensor? scale_and_cap) -> Tensor"
        )

    def check(self, *args: Any) -> tuple[Any, ...]:
        return *args[:5], Options(*args[5:])

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        for_x, for_matrix, *rest = gradients = super().backward(ctx, grad)
        if torch.is_grad_enabled():  # these come from stock's own matmuls
            return gradients
        x, matrix = ctx.saved_tensors[:2]
        return (
            None if for_x is None else reading(for_x, matrix),
            None if for_matrix is None else reading(for_matrix, x),
            *rest,
        )


_linear_cross_entropy = _LinearCrossEntropy()
_ScaledLinearCrossEntropy()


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
