"""cross_entropy and token_log_probs, on logits that the caller holds."""

from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

from inductor_patterns import NO_INDEX

from .arguments import (
    as_dtype,
    check_divisor,
    check_int,
    check_number,
    differ,
    is_surely,
    math_dtype,
)
from .losses import (
    Loss,
    Options,
    check_options,
    check_target,
    check_weight,
    promoted,
    reduce_table,
    scaled,
    unfused_loss,
)
from .segments import check_index

_kernels = torch.ops.fastops


class _LossOfLogits(Loss):
    """The kernels are called through the dispatcher, so that a compiled graph holds them."""

    def fake(self, *args: Any) -> Tensor:
        x, target, _, _, options = args
        return x.new_empty(target.shape if options.reduction == "none" else (), dtype=options.dtype)

    def run(
        self, x: Tensor, target: Tensor, weight: Tensor | None, dim: int, options: Options
    ) -> Tensor:
        table = _kernels._score.default(x, dim, target, weight, *options.for_kernels)
        return self._result(table, target, options)[0]

    def reference(
        self, x: Tensor, target: Tensor, weight: Tensor | None, dim: int, options: Options
    ) -> Tensor:
        return unfused_loss(x, dim, target, weight, options)

    def record(self, ctx: Any, keyset: DispatchKeySet, *args: Any) -> Tensor:
        x, target, weight, ctx.dim, ctx.options = args
        table = _kernels._score.default(x, ctx.dim, target, weight, *ctx.options.for_kernels)
        result, divisor = self._result(table, target, ctx.options)
        ctx.save_for_backward(x, target, weight, table, divisor)
        return result

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, target, weight, table, divisor = ctx.saved_tensors
        if torch.is_grad_enabled():
            return self.unfused_backward(grad, x, target, weight, ctx.dim, ctx.options)
        upstream = self._upstream(grad.to(table.dtype)).reshape(-1).expand(target.numel())
        rest = target, weight, *ctx.options.for_kernels, table, upstream, divisor
        # Classes that are neighbours in memory are so in the gradient too.
        if is_surely(x.stride(ctx.dim) == 1):
            rows = x.movedim(ctx.dim, -1)
            return (
                _kernels._score_backward.default(rows, x.dim() - 1, *rest).movedim(-1, ctx.dim),
            )
        return (_kernels._score_backward.default(x, ctx.dim, *rest),)

    def _result(
        self, table: Tensor, target: Tensor, options: Options
    ) -> tuple[Tensor, Tensor | None]:
        return reduce_table(table, target, options)

    def _upstream(self, grad: Tensor) -> Tensor:
        return grad


class _CrossEntropy(_LossOfLogits):
    def __init__(self) -> None:
        super().__init__(
            "cross_entropy(Tensor x, Tensor target, Tensor? weight=None, int ignore_index=-100, "
            'str reduction="mean", float label_smoothing=0.0, ScalarType? dtype=None) -> Tensor'
        )

    def has_kernel(self, *args: Any) -> bool:
        return not args[1].is_floating_point()

    def check(self, *args: Any) -> tuple[Any, ...]:
        x, target, weight, *loss = self.with_defaults(args)
        if x.dim() == 0:
            raise IndexError(
                "fastops.cross_entropy: the input must have an axis of classes, but is 0-d"
            )
        dim = min(x.dim() - 1, 1)
        options = check_options(self.name, x, *loss)
        target = check_target(self.name, target, x, x.shape, dim)
        check_weight(self.name, weight, x, x.size(dim), target, options)
        return x, target, weight, dim, promoted(options, target, given=loss[-1])

    def autocast(self, *args: Any) -> tuple[Any, ...]:
        x, target, weight, *options, dtype = self.with_defaults(args)
        dtype = dtype or math_dtype(x.dtype)
        return x, target, weight if weight is None else weight.to(dtype), *options, dtype

    def batched(self, *args: Any) -> Tensor:
        x, target, weight, ignore_index, reduction, smoothing, dtype = self.with_defaults(args)
        if weight is not None or target.is_floating_point() or x.dim() < 3:
            return super().batched(*args)
        options = check_options(self.name, x, ignore_index, reduction, smoothing, dtype)
        wide = math_dtype(x.dtype)
        losses = self.op(x.transpose(1, 2), target, None, ignore_index, "none", smoothing, wide)
        if reduction != "none":
            losses = losses.flatten(1).sum(1)
        if reduction == "mean":
            losses = losses / (target != ignore_index).flatten(1).sum(1)
        return losses.to(options.dtype)


class _ScaledCrossEntropy(_LossOfLogits):
    """For the rules, which have checked its arguments and settled its dtypes."""

    autocast_keys = ()

    def __init__(self) -> None:
        super().__init__(
            "_cross_entropy(Tensor x, Tensor target, Tensor? weight, int dim, int ignore_index, "
            "float smoothing, str reduction, ScalarType dtype, float scale) -> Tensor"
        )

    def check(self, *args: Any) -> tuple[Any, ...]:
        return *args[:4], Options(*args[4:])


class _TokenLogProbs(_LossOfLogits):
    autocast_keys = (DispatchKey.AutocastCUDA,)

    def __init__(self) -> None:
        super().__init__(
            "token_log_probs(Tensor logits, Tensor index, float temperature=1.0, "
            "ScalarType? dtype=None) -> Tensor"
        )

    def has_kernel(self, *args: Any) -> bool:
        logits, index = args[:2]
        return index.dim() != logits.dim() or index.dim() == 0 or is_surely(index.size(-1) == 1)

    def check(
        self,
        logits: Tensor,
        index: Tensor,
        temperature: float = 1.0,
        dtype: torch.dtype | None = None,
    ) -> tuple[Any, ...]:
        if logits.dim() == 0:
            raise IndexError(
                "fastops.token_log_probs: logits must have an axis of classes, but is 0-d"
            )
        dim = logits.dim() - 1
        options = check_options(self.name, logits, NO_INDEX, "none", 0.0, dtype)
        check_divisor(self.name, "temperature", temperature)
        check_index(self.name, "index", index, logits.device, vector=False)
        if index.dim() > logits.dim() or differ(index.shape[:dim], logits.shape[:dim]):
            raise RuntimeError(
                f"fastops.token_log_probs: index must have shape {list(logits.shape[:dim])}, or "
                f"one more axis, but has {list(index.shape)}"
            )
        return logits, index.long(), None, dim, options._replace(scale=1 / temperature)

    def reference(
        self, x: Tensor, target: Tensor, weight: Tensor | None, dim: int, options: Options
    ) -> Tensor:
        wide = scaled(x.to(math_dtype(x.dtype)), options).log_softmax(dim)
        index = target if target.dim() == x.dim() else target.unsqueeze(-1)
        picked = wide.gather(dim, index).to(options.dtype)
        return picked if index is target else picked.squeeze(-1).clone()

    def autocast(self, *args: Any) -> tuple[Any, ...]:
        logits, *rest, dtype = self.with_defaults(args)
        return logits, *rest, dtype or math_dtype(logits.dtype)

    def batched(self, logits: Tensor, *args: Any) -> Tensor:
        return self.op(logits, *args) if logits.dim() > 1 else super().batched(logits, *args)

    def _result(
        self, table: Tensor, target: Tensor, options: Options
    ) -> tuple[Tensor, Tensor | None]:
        return table[0].view(target.shape).neg().to(options.dtype), None

    def _upstream(self, grad: Tensor) -> Tensor:
        return -grad


_cross_entropy = _CrossEntropy()
_token_log_probs = _TokenLogProbs()
_ScaledCrossEntropy()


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

    It has neither `size_average` nor `reduce`. `dtype` is that of the result.
    """
    name = "cross_entropy"
    ignored = check_int(name, "ignore_index", ignore_index)
    smoothing = check_number(name, "label_smoothing", label_smoothing)
    options = ignored, reduction, smoothing, as_dtype(name, dtype)
    return _cross_entropy.dispatch(input, target, weight, *options)


def token_log_probs(
    logits: Tensor, index: Tensor, temperature: float = 1.0, dtype: torch.dtype | None = None
) -> Tensor:
    """`log_softmax(logits / temperature, -1)` gathered at `index`, in the shape of `index`.

    `dtype` is that of the result. Float32 keeps the digits that a 16-bit log-prob would lose.
    """
    name = "token_log_probs"
    temperature = check_number(name, "temperature", temperature)
    return _token_log_probs.dispatch(logits, index, temperature, as_dtype(name, dtype))
