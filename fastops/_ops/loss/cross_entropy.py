"""The operators cross_entropy and token_log_probs, on logits that the caller holds."""

from typing import Any

import torch
from torch import DispatchKeySet, Tensor

from ..core.arguments import (
    check_divisor,
    check_has_axis,
    guard_or_false,
    opmath_dtype,
    shapes_differ,
)
from ..index.segment import check_index
from . import common, dense, stats  # noqa: F401  (`dense` defines kernels)
from .common import Loss, Options, check_options, check_target, check_weight, reduce_loss
from .forms import Form, cross_entropy_form

_kernels = torch.ops.fastops
_IGNORES_NOTHING = -(2**62)
# The kernel for probabilities as targets takes one row at a time, so torch gets shorter ones.
_FEWEST_PROBABILITIES = 512


class _LossOfLogits(Loss):
    """The kernels are called through the dispatcher, so that a compiled graph holds them."""

    def fake(self, x: Tensor, target: Tensor, weight: Any, dim: int, options: Options) -> Tensor:
        return x.new_empty(target.shape if options.reduction == "none" else (), dtype=options.dtype)

    def run(self, x: Tensor, target: Tensor, weight: Any, dim: int, options: Options) -> Tensor:
        found = _kernels._cross_entropy_stats.default(x, dim, target, weight, *options.for_kernels)
        return self._result(found[0], target, options)[0]

    def reference(
        self, x: Tensor, target: Tensor, weight: Any, dim: int, options: Options
    ) -> Tensor:
        return common.reference_loss(x, dim, target, weight, options)

    def record(self, ctx: Any, keyset: DispatchKeySet, *args: Any) -> Tensor:
        x, target, weight, ctx.dim, ctx.options = args
        losses, stats = _kernels._cross_entropy_stats.default(
            x, ctx.dim, target, weight, *ctx.options.for_kernels
        )
        result, divisor = self._result(losses, target, ctx.options)
        ctx.save_for_backward(x, target, weight, stats, divisor)
        return result

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return self.gradient(ctx, grad, *ctx.saved_tensors)

    def gradient(self, ctx: Any, grad: Tensor, *saved: Any) -> tuple[Tensor | None, ...]:
        x, target, weight, stats, divisor = saved
        if torch.is_grad_enabled():
            return self.reference_backward(grad, x, target, weight, ctx.dim, ctx.options)
        grad_output = self._loss_grad(grad.to(stats.dtype)).reshape(-1).expand(target.numel())
        rest = target, weight, *ctx.options.for_kernels, stats, grad_output, divisor
        # Classes that are neighbours in memory are so in the gradient too.
        dim = x.dim() - 1 if guard_or_false(x.stride(ctx.dim) == 1) else ctx.dim
        if dim == ctx.dim:
            return (_kernels._cross_entropy_backward.default(x, dim, *rest),)
        moved = _kernels._cross_entropy_backward.default(x.movedim(ctx.dim, dim), dim, *rest)
        return (moved.movedim(dim, ctx.dim),)

    def _result(self, losses: Tensor, target: Tensor, options: Options) -> tuple[Tensor, Any]:
        return reduce_loss(losses, target.shape, options)

    def _loss_grad(self, grad: Tensor) -> Tensor:
        return grad


def _as_statistics(
    x: Tensor, target: Tensor, weight: Any, options: Options
) -> tuple[Form, tuple[Any, ...]]:
    """With the arguments that the kernels of the forward and the backward share."""
    form = cross_entropy_form(target, weight, options, x.size(1), x.dtype)
    return form, (x, form.weights, x.size(1), stats.Numbers(), None, None, None, form.names)


def _of_probabilities(x: Tensor, target: Tensor, weight: Any, dim: int, options: Options) -> Any:
    """The result, the statistics, and what a mean was divided by."""
    form, logits = _as_statistics(x, target, weight, options)
    table, _ = stats.logit_stats(*logits, None, False, form.names)
    losses = form.losses(table[: len(form.coefficients)])
    result, divisor = reduce_loss(losses, x.shape[:1], options)
    return result, table, divisor


class _CrossEntropy(_LossOfLogits):
    def __init__(self) -> None:
        super().__init__(
            "cross_entropy(Tensor x, Tensor target, Tensor? weight=None, int ignore_index=-100, "
            'str reduction="mean", float label_smoothing=0.0, ScalarType? dtype=None) -> Tensor'
        )

    def class_dim(self, x: Tensor) -> int:
        return min(x.dim() - 1, 1)

    def has_kernel(self, *args: Any) -> bool:
        x, target, weight = args[:3]
        if not target.is_floating_point():
            return True
        has_long_rows = x.dim() == 2 and guard_or_false(x.size(1) >= _FEWEST_PROBABILITIES)
        return has_long_rows and common.are_constants(x, target, weight)

    def fake(self, x: Tensor, target: Tensor, *args: Any) -> Tensor:
        return super().fake(x, target[:, 0] if target.is_floating_point() else target, *args)

    def run(self, x: Tensor, target: Tensor, *args: Any) -> Tensor:
        if not target.is_floating_point():
            return super().run(x, target, *args)
        return _of_probabilities(x, target, *args)[0]

    def record(self, ctx: Any, keyset: DispatchKeySet, *args: Any) -> Tensor:
        if not args[1].is_floating_point():
            return super().record(ctx, keyset, *args)
        ctx.dim, ctx.options = args[3:]
        result, *kept = _of_probabilities(*args)
        ctx.save_for_backward(*args[:3], *kept)
        return result

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, target, weight, table, divisor = saved = ctx.saved_tensors
        if not target.is_floating_point() or torch.is_grad_enabled():
            return self.gradient(ctx, grad, *saved)
        form, logits = _as_statistics(x, target, weight, ctx.options)
        grads = form.coefficients * (grad.to(table.dtype) / (1 if divisor is None else divisor))
        return (stats.logit_gradient(*logits, table, form.names, grads, None),)

    def check(self, *args: Any) -> tuple[Any, ...]:
        x, target, weight, *loss = args
        check_has_axis(self.name, "the input", x, "of classes")
        dim = self.class_dim(x)
        options = check_options(self.name, x, *loss)
        target = check_target(self.name, target, x, x.shape, dim)
        check_weight(self.name, weight, x, x.size(dim), target, options)
        return x, target, weight, dim, common.promoted(options, target, given=loss[-1])

    def autocast(self, *args: Any) -> tuple[Any, ...]:
        x, target, weight, *options, dtype = args
        dtype = dtype or torch.promote_types(opmath_dtype(x.dtype), target.dtype)
        return x, target, weight if weight is None else weight.to(dtype), *options, dtype

    def batched(self, *args: Any) -> Tensor:
        x, target, weight, ignore_index, reduction, smoothing, dtype = args
        if weight is not None or target.is_floating_point() or x.dim() < 3:
            return super().batched(*args)
        options = check_options(self.name, x, ignore_index, reduction, smoothing, dtype)
        wide = opmath_dtype(x.dtype)
        losses = self.op(x.transpose(1, 2), target, None, ignore_index, "none", smoothing, wide)
        if reduction != "none":
            losses = losses.flatten(1).sum(1)
        if reduction == "mean":
            losses = losses / (target != ignore_index).flatten(1).sum(1)
        return losses.to(options.dtype)


class _TokenLogProbs(_LossOfLogits):
    autocast_devices = ("CUDA",)

    def __init__(self) -> None:
        super().__init__(
            "token_log_probs(Tensor logits, Tensor index, float temperature=1.0, "
            "ScalarType? dtype=None) -> Tensor"
        )

    def has_kernel(self, *args: Any) -> bool:
        logits, index = args[:2]
        return (
            index.dim() != logits.dim() or index.dim() == 0 or guard_or_false(index.size(-1) == 1)
        )

    def check(
        self, logits: Tensor, index: Tensor, temperature: float, dtype: Any
    ) -> tuple[Any, ...]:
        check_has_axis(self.name, "logits", logits, "of classes")
        dim = logits.dim() - 1
        options = check_options(self.name, logits, _IGNORES_NOTHING, "none", 0.0, dtype)
        check_divisor(self.name, "temperature", temperature)
        check_index(self.name, "index", index, logits.device, vector=False)
        if index.dim() > logits.dim() or shapes_differ(index.shape[:dim], logits.shape[:dim]):
            raise RuntimeError(
                f"fastops.token_log_probs: index must have shape {list(logits.shape[:dim])}, or "
                f"one more axis, but has {list(index.shape)}"
            )
        return logits, index.long(), None, dim, options._replace(scale=1 / temperature)

    def reference(
        self, x: Tensor, target: Tensor, weight: Any, dim: int, options: Options
    ) -> Tensor:
        wide = common.scaled(x.to(opmath_dtype(x.dtype)), options).log_softmax(dim)
        index = target if target.dim() == x.dim() else target.unsqueeze(-1)
        picked = wide.gather(dim, index).to(options.dtype)
        return picked if index is target else picked.squeeze(-1).clone()

    def batched(self, logits: Tensor, *args: Any) -> Tensor:
        return self.op(logits, *args) if logits.dim() > 1 else super().batched(logits, *args)

    def _result(self, losses: Tensor, target: Tensor, options: Options) -> tuple[Tensor, Any]:
        return losses[0].view(target.shape).neg().to(options.dtype), None

    def _loss_grad(self, grad: Tensor) -> Tensor:
        return -grad


_cross_entropy = _CrossEntropy()
_token_log_probs = _TokenLogProbs()


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`F.cross_entropy`, which stores no log-probabilities and reads no ignored row.

    Args:
        input: The logits, `[classes]` or `[rows, classes, ...]`, in any float dtype.
        target: int64 or uint8 classes, in the input's shape without the classes. Or probabilities,
            in the input's shape.
        weight: `[classes]`, in the dtype of the input or of the result.
        ignore_index: The class whose rows are left out. It stands where torch has `size_average`.
        reduction: "mean", "sum", or "none" for a loss in each row.
        label_smoothing: From 0 to 1.
        dtype: That of the result. Float32 keeps the digits that bfloat16 would lose.

    Raises:
        IndexError for a class out of range, which on CUDA is a device-side assertion. ValueError
        for `reduction` or the number of targets, and RuntimeError for other shapes and dtypes.

    >>> fastops.cross_entropy(torch.zeros(2, 4), torch.tensor([1, -100]))
    tensor(1.3863)
    """
    return _cross_entropy(input, target, weight, ignore_index, reduction, label_smoothing, dtype)


def token_log_probs(
    logits: Tensor, index: Tensor, temperature: float = 1.0, dtype: torch.dtype | None = None
) -> Tensor:
    """`log_softmax(logits / temperature, -1)` gathered at `index`, without the log-probabilities.

    Args:
        logits: `[..., classes]`, in any float dtype.
        index: int32 or int64, of shape `[...]` or `[..., k]`. The result has its shape.
        temperature: A number from 1e-30 to 1e30.
        dtype: That of the result. Float32 keeps the digits that bfloat16 would lose.

    Raises:
        IndexError as `cross_entropy` does, ValueError for `temperature`, and RuntimeError for
        shapes.

    >>> fastops.token_log_probs(torch.tensor([[0.0, 1.0]]), torch.tensor([1]))
    tensor([-0.3133])
    """
    return _token_log_probs(logits, index, temperature, dtype)
