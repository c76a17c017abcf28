"""The GPU kernels that add a bias, and that sum along an axis for its gradient."""

import triton
import triton.language as tl
from torch import Tensor, dtype

from ..launcher import empty_like
from ..pointwise import Pointwise, broadcast
from ..reduce.plan import reduce
from ..reducer import SUM


@triton.jit
def _add(x, bias, unused, params, OP: tl.constexpr):
    return x + bias


_ADD = Pointwise(_add)


def bias_add(x: Tensor, bias: Tensor) -> Tensor:
    return broadcast(_ADD, empty_like(x, bias.dtype), x, bias, bias)


def sum(x: Tensor, dim: int, dtype: dtype) -> Tensor:
    return reduce(SUM, x, dim, dtype)
