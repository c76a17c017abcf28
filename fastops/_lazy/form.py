"""Lazy logits as a linear layer's operands, on which the fused ops can work."""

import inspect
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._ops.loss.head import Head, linear_stats
from .._ops.loss.linear_cross_entropy import linear_cross_entropy

_SIGNATURES = {loss: inspect.signature(loss) for loss in (F.cross_entropy, F.nll_loss)}


def argument(args: Any, kwargs: Any, position: int, name: str, default: Any = None) -> Any:
    return args[position] if position < len(args) else kwargs.get(name, default)


@dataclass(frozen=True)
class Form:
    """`inner * linear(x)`, perhaps under `outer * tanh`, perhaps under `factor * log_softmax`.

    Each method returns None for what it cannot follow.
    """

    x: Tensor  # a row for each row of the logits, in the order in which their other axes run
    weight: Tensor
    bias: Tensor | None
    axis: int  # of the classes
    inner: float = 1.0
    outer: float | None = None  # None without a tanh
    factor: float | None = None  # None before a log_softmax

    def scaled(self, number: Any) -> "Form | None":
        if type(number) not in (int, float) or not 1e-6 <= abs(number) <= 1e6:
            return None
        field = "factor" if self.factor is not None else "inner" if self.outer is None else "outer"
        return replace(self, **{field: getattr(self, field) * number})

    def capped(self) -> "Form | None":
        return replace(self, outer=1.0) if self.outer is self.factor is None else None

    def shifted(self, shape: torch.Size, vector: Tensor) -> "Form | None":
        """By a number for each class."""
        expected = [size if axis == self.axis else 1 for axis, size in enumerate(shape)]
        fits = [1] * (len(shape) - vector.dim()) + [*vector.shape] == expected
        if not fits or not vector.dim() or self.outer is not None or self.factor is not None:
            return None
        bias = (vector.flatten() / self.inner).to(self.weight.dtype)
        return replace(self, bias=bias if self.bias is None else self.bias + bias)

    def is_along_classes(self, dim: Any, rank: int) -> bool:
        dim = dim[0] if isinstance(dim, list | tuple) and len(dim) == 1 else dim
        return type(dim) is int and dim in (self.axis, self.axis - rank)

    def normalised(self, dim: Any, rank: int) -> "Form | None":
        fits = self.factor is None and self.is_along_classes(dim, rank)
        return replace(self, factor=1.0) if fits else None

    def reshaped(self, before: torch.Size, after: torch.Size) -> "Form | None":
        def around(shape: torch.Size, axis: int) -> tuple[int, int]:
            return shape[axis], math.prod(shape[axis + 1 :])

        axes = (
            axis for axis in range(len(after)) if around(after, axis) == around(before, self.axis)
        )
        return next((replace(self, axis=axis) for axis in axes), None)

    def permuted(self, order: list[int]) -> "Form | None":
        rows = [axis for axis in order if axis != self.axis]
        return replace(self, axis=order.index(self.axis)) if rows == sorted(rows) else None

    def indexed(self, shape: torch.Size, index: Any) -> "Form | None":
        """By slices and integers of the axes before the classes."""
        parts = list(index) if isinstance(index, tuple) else [index]
        if self.axis != len(shape) - 1 or not all(
            type(p) in (slice, int, type(...)) for p in parts
        ):
            return None
        if ... in parts:
            at = parts.index(...)
            parts[at : at + 1] = [slice(None)] * (len(shape) - len(parts) + 1)
        if parts[self.axis :] not in ([], [slice(None)]):
            return None
        x = self.x.view(*shape[:-1], self.x.size(1))[tuple(parts)]
        return replace(self, x=x.reshape(-1, x.size(-1)), axis=x.dim() - 1)

    def _operands(self) -> tuple[Tensor, Tensor | None, float | None]:
        """The input, the bias and the softcap. A tanh is odd, so its signs move inside."""
        scale = self.inner * (self.outer or 1)
        x: Any
        x, bias = (
            t if t is None or math.isclose(scale, 1) else t * scale for t in (self.x, self.bias)
        )
        return x, bias, self.outer and abs(self.outer)

    def statistics(self, names: str, picks: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Some that are linear in the log-probabilities, or without names the argmax."""
        x, bias, cap = self._operands()
        head = Head(x, self.weight, bias, picks=picks, slope=1 / (cap or 1), cap=cap or 0.0)
        table, argmax = linear_stats(*head, names, not names)
        return table * (self.factor or 1), argmax

    def loss(self, function: Any, logits: Tensor, args: Any, kwargs: Any) -> Tensor | None:
        """That which `function`, a cross_entropy or an nll_loss, gives for `logits`."""
        call = _SIGNATURES[function].bind(*args, **kwargs)
        call.apply_defaults()
        given, rows = call.arguments, [*logits.shape[:1], *logits.shape[2:]]
        target, weight, smoothing = (
            given["target"],
            given["weight"],
            given.get("label_smoothing", 0),
        )
        dtype = logits.dtype
        if torch.is_autocast_enabled(logits.device.type):
            dtype = torch.promote_types(dtype, torch.float32)
        is_plain = (
            self.axis == 1
            and self.factor in ((None, 1) if function is F.cross_entropy else (1,))
            and given["size_average"] is given["reduce"] is None
            and type(target) is Tensor
            and (target.dtype, [*target.shape]) == (torch.int64, rows)
            and (weight is None or weight.dtype == dtype)
            and 0 <= smoothing <= 1
        )
        if not is_plain:
            return None
        x, bias, cap = self._operands()
        options = {name: given[name] for name in ("weight", "ignore_index", "reduction")}
        options |= {"label_smoothing": smoothing, "softcap": cap, "dtype": dtype}
        with torch.autocast(logits.device.type, enabled=False):
            x = x.view(*rows, x.size(1))
            return linear_cross_entropy(x, self.weight, target, linear_bias=bias, **options)
