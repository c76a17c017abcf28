"""The statistics that stats.py defines, in torch's ops."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.arguments import opmath_dtype
from .stats import Numbers


def _keys(logits: Tensor, slope: float, cap: float) -> Tensor:
    scaled = logits.to(opmath_dtype(logits.dtype)) * slope
    return scaled.tanh() * cap if cap else scaled


def expectation(log_probs: Tensor, values: Tensor, dim: int = 1) -> Tensor:
    """What has no probability adds nothing, even if its value is infinite."""
    probs = log_probs.exp()
    return (probs * values.where(probs != 0, 0)).sum(dim)


def reference_stats(
    logits: Tensor,
    other: Tensor | None,
    numbers: Numbers,
    share: Any,
    names: str,
    picks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The table and the argmax. Unlike the kernels' gradients, these follow the mixture."""
    keys = _keys(logits, numbers.slope, numbers.cap)
    given = keys if other is None else _keys(other, numbers.teacher_slope, numbers.teacher_cap)
    sides = {
        "": (keys, numbers.scale),
        "soft_": (keys, numbers.soft_scale),
        "teacher_": (given, numbers.teacher_scale),
    }

    @functools.cache
    def shifted(side: str) -> Tensor:
        own, scale = sides[side]
        return (own - own.detach().amax(1, keepdim=True)) * scale

    @functools.cache
    def log_probs(side: str) -> Tensor:
        if side != "mixture_":
            return shifted(side).log_softmax(1)
        weights = torch.stack([1 - share, share])[..., None]
        probs = (torch.stack([log_probs("soft_"), log_probs("teacher_")]).exp() * weights).sum(0)
        return probs.clamp(min=torch.finfo(probs.dtype).tiny).log()

    def kl(side: str, to: str) -> Tensor:
        return expectation(log_probs(side), log_probs(side) - log_probs(to))

    labels = iter(() if picks is None else picks)
    formulas: dict[str, Callable[[], Tensor]] = {
        "log_prob": lambda: log_probs("").gather(1, next(labels)[:, None])[:, 0],
        "key": lambda: keys.gather(1, next(labels)[:, None])[:, 0],
        "sum_keys": lambda: keys.sum(1),
        "sum_log_probs": lambda: log_probs("").sum(1),
        "weight_sum": lambda: given.sum(1).expand(len(keys)),
        "weighted_log_probs": lambda: (given * log_probs("soft_")).sum(1),
        "kl": lambda: kl("teacher_", "soft_"),
        "reverse_kl": lambda: kl("soft_", "teacher_"),
        "mixture_kl": lambda: kl("soft_", "mixture_"),
        "teacher_mixture_kl": lambda: kl("teacher_", "mixture_"),
    }
    of_each_side: dict[str, Callable[[str], Tensor]] = {
        "max": lambda side: sides[side][0].detach().amax(1),
        "log_sum": lambda side: shifted(side).logsumexp(1),
        "entropy": lambda side: -expectation(log_probs(side), log_probs(side)),
    }
    for name, formula in of_each_side.items():
        formulas |= {side + name: functools.partial(formula, side) for side in sides}
    return torch.stack([formulas[name]() for name in names.split()]), keys.argmax(1)
