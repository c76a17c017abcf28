"""The kernels of cross entropy on the dense driver, for logits in any layout and of any length.

The forward gives two tensors of `[2, rows]`, which are zero where a row is ignored:

    losses   the row's loss, and target_weight, the weight of its target's class
    stats    the max of its logits, and prob_scale, its total weight over its sum of exponentials

Only `stats` is saved. The gradient for `scale * x` is

    prob_scale * exp(scale * (x - max)) - (1 - smoothing) * target_weight * [is the target]
                                        - smoothing / classes * class weight
"""

from typing import Any

from torch import Tensor

from ..core.arguments import opmath_dtype
from ..core.layout import empty_like_first
from ..core.registry import define_in_place, define_kernel

_TARGETS = "Tensor target, Tensor? weight, int ignore_index, float smoothing, float scale"
# `grad_output` has a value for each row, which `divisor` divides.
_BACKWARD = (
    f"(Tensor x, int dim, {_TARGETS}, Tensor stats, Tensor grad_output, Tensor? divisor) -> Tensor"
)


def _empty_results(x: Tensor, dim: int, target: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(2, target.numel(), dtype=opmath_dtype(x.dtype)) for _ in range(2))


cross_entropy_stats = define_kernel(
    "loss",
    f"_cross_entropy_stats(Tensor x, int dim, {_TARGETS}) -> (Tensor, Tensor)",
    _empty_results,
)
cross_entropy_backward = define_kernel(
    "loss", f"_cross_entropy_backward{_BACKWARD}", empty_like_first
)
define_in_place("loss", f"_cross_entropy_backward{_BACKWARD}")
