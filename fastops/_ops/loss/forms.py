"""A cross entropy as a weighted sum of the statistics of each row."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.arguments import opmath_dtype
from .common import Options


class Form(NamedTuple):
    names: str
    coefficients: Tensor  # a table
    counts: Tensor  # what each row adds to the divisor of a mean
    weights: Tensor | None = None
    live: Tensor | None = None
    picks: Tensor | None = None

    def losses(self, stats: Tensor) -> Tensor:
        """As `reduce_loss` takes them."""
        return torch.stack([(stats * self.coefficients).sum(0), self.counts])


def cross_entropy_form(
    target: Tensor, weight: Tensor | None, options: Options, classes: int, dtype: torch.dtype
) -> Form:
    """`target` holds a class for each row, or a row of probabilities. `dtype` is the logits'."""
    wide, kept, spread = opmath_dtype(dtype), 1 - options.smoothing, options.smoothing / classes
    weight = None if weight is None else weight.to(wide)
    if target.is_floating_point():
        ones = target.new_ones(target.size(0), dtype=wide)
        if weight is not None:
            return Form("weighted_log_probs", -ones[None], ones, (target * kept + spread) * weight)
        weights = target if opmath_dtype(target.dtype) == wide else target.to(wide)
        form = Form("weighted_log_probs", -kept * ones[None], ones, weights)
    else:
        live = target != options.ignore_index
        ones = live.to(wide)
        # The kernel, and not this lookup, is to refuse a class that is out of range.
        counts = ones if weight is None else weight[target.clamp(0, classes - 1)].where(live, 0)
        form = Form("log_prob", -kept * counts[None], counts, None, live, target[None])
    if not options.smoothing:
        return form
    coefficients = torch.cat([form.coefficients, -spread * ones[None]])
    if weight is None:
        return form._replace(names=f"{form.names} sum_log_probs", coefficients=coefficients)
    weights = weight[None]
    return form._replace(
        names="log_prob weighted_log_probs", coefficients=coefficients, weights=weights
    )
