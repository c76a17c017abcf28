"""The operator scatter_softmax, which is attention's softmax over the edges of each node."""

from typing import Any

from torch import Tensor

from ..core.arguments import check_float, opmath_dtype
from . import segment
from .grouped import GROUPS, KNOWN_GROUPS, Grouped, count_groups, extremes_of_groups, sum_groups
from .segment import Groups, naming_bad_indices

# Of the input, and of each group's max and then its sum.
_EXPONENTIAL = "edge 0;row 1;sub 0 1;exp 2"
_PROBABILITY = "edge 0;gather 1 0;sub 0 1;exp 2;gather 2 0;div_rn 3 4"
# Of the result and its gradient, and then of each group's sum of their products.
_PRODUCT = "edge 0;edge 1;mul 0 1"
_GRADIENT = "edge 0;edge 1;gather 2 0;sub 1 2;mul 0 3"


class _Gradient(Grouped):
    returns_groups = False

    def __init__(self) -> None:
        super().__init__(f"_scatter_softmax_gradient({KNOWN_GROUPS}, Tensor grad) -> Tensor")

    def fake(self, result: Tensor, *_: Any) -> Tensor:
        return result.new_empty(result.shape)

    def run(self, result: Tensor, index: Tensor, dim: int, rows: int, grad: Tensor) -> Tensor:
        wide = opmath_dtype(result.dtype)
        groups = Groups(result, dim, index, count_groups(index, rows))
        sums = groups.reduce("sum", _PRODUCT, [grad], wide)
        return segment.edge_map([result, grad, sums], [index], _GRADIENT, dim, wide, result.dtype)

    def reference(self, result: Tensor, index: Tensor, dim: int, rows: int, grad: Tensor) -> Tensor:
        wide = result.to(opmath_dtype(result.dtype))
        sums = sum_groups(wide * grad, index, dim, count_groups(index, rows))
        return (wide * (grad - sums.index_select(dim, index))).to(result.dtype)


class _ScatterSoftmax(Grouped):
    returns_groups = False
    widens_under_autocast = True

    def __init__(self) -> None:
        super().__init__(f"scatter_softmax({GROUPS}) -> Tensor")
        self._gradient = _Gradient().op

    def check(self, src: Tensor, *args: Any) -> tuple[Any, ...]:
        check_float(self.name, "the dtype of src", src.dtype)
        return super().check(src, *args)

    def fake(self, src: Tensor, *_: Any) -> Tensor:
        return src.new_empty(src.shape)

    def run(self, src: Tensor, index: Tensor, dim: int, rows: int) -> Tensor:
        wide = opmath_dtype(src.dtype)
        groups = Groups(src, dim, index, count_groups(index, rows))
        maxes = groups.reduce("max")
        sums = groups.reduce("sum", _EXPONENTIAL, [maxes], wide)
        return segment.edge_map([src, maxes, sums], [index], _PROBABILITY, dim, wide, src.dtype)

    def reference(self, src: Tensor, index: Tensor, dim: int, rows: int) -> Tensor:
        x, rows = src.to(opmath_dtype(src.dtype)), count_groups(index, rows)
        with naming_bad_indices((index, rows)):
            maxes = extremes_of_groups(x.detach(), index, dim, rows, "max")
        exps = (x - maxes.index_select(dim, index)).exp()
        sums = sum_groups(exps, index, dim, rows)
        return (exps / sums.index_select(dim, index)).to(src.dtype).contiguous()

    def save(self, ctx: Any, result: Tensor, *args: Any) -> None:
        super().save(ctx, result, result, *args[1:])

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return (self._gradient(*ctx.saved_tensors, *ctx.options, grad),)


_scatter_softmax = _ScatterSoftmax()


def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = 0, dim_size: int | None = None
) -> Tensor:
    """A softmax along `dim`, over each group of slices that have the same index.

    Args:
        src: Of a floating dtype. The result has its shape and dtype.
        index, dim, dim_size: As for `scatter`.

    Raises:
        What `scatter` does.

    >>> fastops.scatter_softmax(torch.tensor([1000.0, 1001.0, -1000.0]), torch.tensor([0, 0, 1]))
    tensor([0.2689, 0.7311, 1.0000])
    """
    return _scatter_softmax(src, index, dim, dim_size)
