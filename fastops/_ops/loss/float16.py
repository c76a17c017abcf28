"""Scales the gradients of float16 logits, so that few underflow and none overflows."""

from typing import Any

import torch
from torch import Tensor

from .stats import Numbers

HEADROOM = 2.0**14
# How large the derivative of a statistic can plausibly be, where that is not 1.
_STEEPEST = {"entropy": 16, "soft_entropy": 16, "mixture_kl": 16, "reverse_kl": 1024}


def gradient_scale(
    names: str,
    grads: Tensor,
    weights: Tensor | None,
    classes: int,
    numbers: Numbers,
    factors: Tensor | None,
) -> Tensor:
    """By which to multiply `grads`, a table of the gradients of statistics."""
    steepest: dict[str, Any] = _STEEPEST | {"sum_log_probs": classes}
    if "weighted_log_probs" in names:
        steepest["weighted_log_probs"] = torch.linalg.vector_norm(weights, 1, 1, dtype=grads.dtype)
    lines = zip(names.split(), grads.abs(), strict=True)
    bound = torch.stack([line * steepest.get(name, 1) for name, line in lines]).sum(0).amax()
    bound *= abs(numbers.slope * (numbers.cap or 1)) * max(numbers.scale, numbers.soft_scale)
    if factors is not None:
        bound *= (factors[:2].prod() if numbers.cap else factors[0]).abs()
    return HEADROOM / bound.nan_to_num(1, 1).clamp(min=1e-30)
