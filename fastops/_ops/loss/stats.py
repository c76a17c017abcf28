"""The statistics of rows of logits, from which every loss on a head is made, and their kernels.

Logits x become *keys*: `slope * x`, or with a cap `cap * tanh(slope * x)`. A row then has up to
four distributions:

    p  softmax(scale * keys)          q  softmax(teacher_scale * the teacher's keys)
    s  softmax(soft_scale * keys)     m  (1 - share) * s + share * q

A *table* has a line for each statistic that is named, and a column for each row of logits:

    max, teacher_max                the largest key
    log_sum                         logsumexp(scale * keys) - scale * max
    soft_log_sum, teacher_log_sum   the same for s and q
    entropy                         that of p; soft_entropy and teacher_entropy are those of s and q
    log_prob, key                   log p and the key at a class; each takes a line of `picks`
    sum_log_probs, sum_keys         their sums over all classes
    weight_sum, weighted_log_probs  the sum of some given weights, and that of weights * log s
    kl, reverse_kl                  KL(q, s) and KL(s, q)
    mixture_kl, teacher_mixture_kl  KL(s, m) and KL(q, m)

A table of their gradients gives that of the logits. It holds max and m constant, which is exact for
a logsumexp and for the Jensen-Shannon divergence. A class of probability 0 adds nothing to an
entropy or a divergence. A row that is not `live` is not read, and has zeros for everything.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.arguments import opmath_dtype
from ..core.registry import define_composite, define_kernel


class Numbers(NamedTuple):
    """A cap of 0 is none. The first four are multiplied by any `factors`, which may vary."""

    slope: float = 1.0
    cap: float = 0.0
    teacher_slope: float = 1.0
    teacher_cap: float = 0.0
    scale: float = 1.0
    soft_scale: float = 1.0
    teacher_scale: float = 1.0


_TEACHER = "max", "soft_log_sum", "teacher_max", "teacher_log_sum"
# For each statistic that has a gradient, those from which that is made.
GRADIENT_NEEDS = {
    "log_sum": ("max", "log_sum"),
    "log_prob": ("max", "log_sum"),
    "sum_log_probs": ("max", "log_sum"),
    "entropy": ("max", "log_sum", "entropy"),
    "soft_log_sum": ("max", "soft_log_sum"),
    "soft_entropy": ("max", "soft_log_sum", "soft_entropy"),
    "weighted_log_probs": ("max", "soft_log_sum", "weight_sum"),
    "kl": _TEACHER,
    "reverse_kl": (*_TEACHER, "reverse_kl"),
    "mixture_kl": (*_TEACHER, "mixture_kl"),
}

ROWS = "float[] numbers, Tensor? factors, Tensor? share, Tensor? live"
# `other` holds a teacher's logits, or the weights. Columns from `classes` on are padding.
_LOGITS = f"Tensor? other, SymInt classes, {ROWS}"
# `spikes` is to the gradients of log_prob what `picks` is to its values.
GRADS = "str grad_names, Tensor? grads, Tensor? spikes"
NO_GRADIENT = "", None, None, None  # those three, and `out`

# It fills `stats` and any `argmax` if it `reduces`, and else may read `stats`. It writes the
# gradient to any `out`, which may be `x`. Unless it `zeroes`, the rows with a gradient come first,
# and it need not write those long after them.
logit_pass_ = define_kernel(
    "loss",
    f"_logit_pass_(Tensor x, {_LOGITS}, str names, Tensor? picks, Tensor(a!) stats, "
    f"Tensor(b!)? argmax, bool reduces, {GRADS}, Tensor(c!)? out, bool zeroes) -> ()",
    lambda *_: None,
)


def _with_needs(names: str, grad_names: str) -> str:
    """`names`, and after them any other statistics from which those gradients are made."""
    own = names.split()
    needs = dict.fromkeys(need for name in grad_names.split() for need in GRADIENT_NEEDS[name])
    return " ".join([*own, *(need for need in needs if need not in own)])


def as_rows(logits: Any, rows: int) -> Any:
    """One row of weights may stand for all."""
    if logits is None:
        return None
    return (logits if logits.stride(-1) == 1 else logits.contiguous()).expand(rows, -1)


def empty_stats(x: Tensor, names: str, finds_argmax: bool) -> tuple[Tensor, Tensor]:
    """The table, and the positions of the maxima if they are wanted."""
    table = x.new_empty(len(names.split()), x.size(0), dtype=opmath_dtype(x.dtype))
    return table, x.new_empty(x.size(0) if finds_argmax else 0, dtype=torch.int64)


def _empty_results(x: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    names, _, finds_argmax, grad_names = args[-4:]
    return empty_stats(x, _with_needs(names, grad_names), finds_argmax)


def _stats(x: Tensor, other: Tensor | None, *args: Any) -> tuple[Tensor, Tensor]:
    *rows, names, picks, finds_argmax, grad_names = args
    logits = as_rows(x, x.size(0)), as_rows(other, x.size(0))
    table, argmax = _empty_results(x, *args)
    wanted = _with_needs(names, grad_names), picks, table, argmax if finds_argmax else None, True
    logit_pass_(*logits, *rows, *wanted, *NO_GRADIENT, False)
    return table, argmax


def _write_gradient(out: Tensor, x: Tensor, other: Tensor | None, *args: Any) -> Tensor:
    *rows, names, table, grad_names, grads, spikes = args
    logits = as_rows(x, x.size(0)), as_rows(other, x.size(0))
    known = _with_needs(names, grad_names), None, table, None, False
    logit_pass_(*logits, *rows, *known, grad_names, grads, spikes, out, True)
    return out


def _write_gradient_over(x: Tensor, *args: Any) -> None:
    _write_gradient(x, x, *args)


# The table ends with any further lines that the gradients of `grad_names` need.
logit_stats = define_composite(
    f"_logit_stats(Tensor x, {_LOGITS}, str names, Tensor? picks, bool finds_argmax, "
    "str grad_names) -> (Tensor, Tensor)",
    _stats,
    _empty_results,
    torch.Tag.flexible_layout,
)
# `stats` is what `_logit_stats` gives for the same `names` and `grad_names`.
_GRADIENT = f"{_LOGITS}, str names, Tensor stats, {GRADS})"
logit_gradient = define_composite(
    f"_logit_gradient(Tensor x, {_GRADIENT} -> Tensor",
    lambda x, *args: _write_gradient(x.new_empty(x.shape), x, *args),
    lambda x, *_: x.new_empty(x.shape),
    torch.Tag.flexible_layout,
)
define_composite(
    f"_logit_gradient_(Tensor(a!) x, {_GRADIENT} -> ()",
    _write_gradient_over,
    lambda *_: None,
    torch.Tag.flexible_layout,
)
