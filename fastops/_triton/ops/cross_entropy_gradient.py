"""The gradient of cross entropy on a GPU, whose formula fastops/_ops/loss/stats.py derives.

It is plain arithmetic, so it serves Triton's tensors in our kernel, and torch's where a rule has
Inductor fuse the gradient with what follows.
"""

import triton
import triton.language as tl


@triton.jit
def logit_gradient(exps, is_target, class_weight, coefficients, WHERE: tl.constexpr):
    """`coefficients` are each row's, of the three terms. Only smoothing has a `class_weight`."""
    of_prob, at_target, at_every_class = coefficients
    gradient = exps * of_prob
    if class_weight is not None:
        gradient = gradient - at_every_class * class_weight
    return gradient - WHERE(is_target, at_target, 0.0)
