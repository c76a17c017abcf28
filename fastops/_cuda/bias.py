"""Adding a bias, and its gradient."""

import triton
import triton.language as tl  # noqa: F401  (the interpreter looks for it)
from torch import Tensor, dtype

from .broadcast import broadcast
from .reduction_plan import Reduction, empty_like, reduce_to_lanes


@triton.jit
def _add(x, bias, unused, options):
    return x + bias


@triton.jit
def _term(x, y, peak, options):
    return x


@triton.jit
def _finish(x, y, per_lane, peak, total, options):
    return total + 0.0  # a sum of -0 is +0


_SUM = Reduction(_term, _finish, reduces=True)


def bias_add(x: Tensor, bias: Tensor) -> Tensor:
    return broadcast(_add, empty_like(x, bias.dtype), x, bias, bias)


def bias_grad(grad: Tensor, along: int, dtype: dtype) -> Tensor:
    return reduce_to_lanes(_SUM, along, dtype, grad, empty=0.0)
