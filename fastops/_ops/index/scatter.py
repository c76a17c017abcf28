"""The operators scatter, scatter_max and scatter_min, which reduce each group of slices."""

from typing import Any

import torch
from torch import Tensor

from ..core.arguments import check_float, opmath_dtype
from . import segment
from .grouped import GROUPS, KNOWN_GROUPS, Grouped, along, extremes_of_groups, spread, sum_groups
from .segment import Groups, naming_bad_indices, resized
from .select import index_select

_REDUCTIONS = ("sum", "mean", "max", "min", "logsumexp")
_EXACT_IN_FLOAT32 = 2**24

# Each takes a slice of the input, and the row of the result that it went into.
_IS_TIED = "edge 0;row 1;eq 0 1"
# The countdown of each slice that is the result, as a NaN always is.
_COUNTDOWN_IF_TIED = f"{_IS_TIED};eq 0 0;edge 2;const 0;where 2 4 5;where 3 6 4"
# These then take that row's gradient.
_TIED_GRADIENT = "edge 0;gather 1 0;eq 0 1;gather 2 0;mul 2 3"
_LOGSUMEXP_GRADIENT = "edge 0;gather 1 0;sub 0 1;exp 2;gather 2 0;mul 3 4"


def _extremes(src: Tensor, index: Tensor, dim: int, rows: int, reduce: str) -> Tensor:
    """In torch's ops, with 0 for an empty group."""
    if not src.is_floating_point():
        zeros, where = src.new_zeros(resized(src, dim, rows)), spread(index.long(), dim, src)
        return zeros.scatter_reduce(dim, where, src, f"a{reduce}", include_self=False)
    is_empty = along(sum_groups(torch.ones_like(index), index, 0, rows) == 0, dim, src)
    return extremes_of_groups(src, index, dim, rows, reduce).masked_fill(is_empty, 0)


def _logsumexp(x: Tensor, index: Tensor, dim: int, rows: int) -> Tensor:
    shift = extremes_of_groups(x.detach(), index, dim, rows, "max").nan_to_num(0, 0, 0)
    sums = sum_groups((x - shift.index_select(dim, index)).exp(), index, dim, rows)
    is_empty = sums == 0  # whose logarithm would make the derivatives NaN
    return (sums.masked_fill(is_empty, 1).log() + shift).masked_fill(is_empty, -torch.inf)


class _Gradient(Grouped):
    """Of a max, a min or a logsumexp."""

    def __init__(self) -> None:
        super().__init__(
            f"_scatter_gradient({KNOWN_GROUPS}, Tensor result, Tensor grad, bool ties) -> Tensor"
        )

    def fake(self, src: Tensor, *_: Any) -> Tensor:
        return src.new_empty(src.shape)

    def run(self, src: Tensor, index: Tensor, dim: int, rows: int, *rest: Any) -> Tensor:
        (result, grad, ties), wide = rest, opmath_dtype(src.dtype)
        if ties:
            counts = Groups(src, dim, index, rows).reduce("sum", _IS_TIED, [result], wide)
            grad = torch.div(grad, counts, out=counts)
        program = _TIED_GRADIENT if ties else _LOGSUMEXP_GRADIENT
        return segment.edge_map([src, result, grad], [index], program, dim, wide, src.dtype)

    def reference(self, src: Tensor, index: Tensor, dim: int, rows: int, *rest: Any) -> Tensor:
        wide, ties = opmath_dtype(src.dtype), rest[2]
        result, grad = (tensor.to(wide).index_select(dim, index) for tensor in rest[:2])
        if not ties:
            return (grad * (src - result).exp()).to(src.dtype)
        is_tied = (src == result).to(wide)
        counts = sum_groups(is_tied, index, dim, rows).index_select(dim, index)
        return (grad / counts * is_tied).to(src.dtype)


class _Scatter(Grouped):
    def __init__(self) -> None:
        super().__init__(f'scatter({GROUPS}, str reduce="sum") -> Tensor')
        self._gradient = _Gradient().op

    def check(self, src: Tensor, *args: Any) -> tuple[Any, ...]:
        if (reduce := args[-1]) not in _REDUCTIONS:
            raise ValueError(
                f"fastops.scatter: reduce must be one of {_REDUCTIONS}, but is {reduce!r}"
            )
        if reduce in ("mean", "logsumexp") and not src.is_complex():
            check_float(self.name, f"for a {reduce}, the dtype of src", src.dtype)
        return super().check(src, *args)

    def fake(self, src: Tensor, index: Tensor, dim: int, rows: int, reduce: str) -> Tensor:
        return src.new_empty(resized(src, dim, rows))

    def run(self, src: Tensor, index: Tensor, dim: int, rows: int, reduce: str) -> Tensor:
        return Groups(src, dim, index, rows).reduce(reduce)

    def reference(self, src: Tensor, index: Tensor, dim: int, rows: int, reduce: str) -> Tensor:
        x = src.to(opmath_dtype(src.dtype))
        with naming_bad_indices((index, rows)):
            if reduce in ("max", "min"):
                return _extremes(x, index, dim, rows, reduce).to(src.dtype)
            if reduce == "logsumexp":
                return _logsumexp(x, index, dim, rows).to(src.dtype)
            sums = sum_groups(x, index, dim, rows)
        if reduce == "mean":
            sums = sums / along(sum_groups(torch.ones_like(index), index, 0, rows), dim, x).clamp(1)
        return sums.to(src.dtype)

    def save(self, ctx: Any, result: Tensor, *args: Any) -> None:
        src, index, *ctx.options = args
        is_linear = args[-1] in ("sum", "mean")
        ctx.save_for_backward(index, *(() if is_linear else (src, result)))

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (index, *saved), (dim, rows, reduce) = ctx.saved_tensors, ctx.options
        if saved:
            src, result = saved
            return (self._gradient(src, index, dim, rows, result, grad, reduce != "logsumexp"),)
        if reduce == "mean":
            counts = self.op(torch.ones_like(index, dtype=opmath_dtype(grad.dtype)), index, 0, rows)
            grad = (grad / along(counts.clamp(min=1), dim, grad)).to(grad.dtype)
        return (index_select(grad, dim, index),)


class _WithWinners(Grouped):
    def __init__(self, reduce: str) -> None:
        super().__init__(f"scatter_{reduce}({GROUPS}) -> (Tensor, Tensor)")
        self._reduce = reduce

    def fake(self, src: Tensor, index: Tensor, dim: int, rows: int) -> Any:
        values = src.new_empty(resized(src, dim, rows))
        return values, torch.empty_like(values, dtype=torch.int64)

    def run(self, src: Tensor, index: Tensor, dim: int, rows: int) -> Any:
        n, groups = src.size(dim), Groups(src, dim, index, rows)
        values = groups.reduce(self._reduce)
        # The first winner has the largest countdown, and an empty group gives 0.
        wide = opmath_dtype(src.dtype) if n <= _EXACT_IN_FLOAT32 else torch.float64
        countdown = spread(torch.arange(n, 0, -1, dtype=wide, device=src.device), dim, src)
        left = groups.reduce("max", _COUNTDOWN_IF_TIED, [values, countdown], wide)
        return values, left.neg_().add_(n).long()

    def reference(self, src: Tensor, index: Tensor, dim: int, rows: int) -> Any:
        n, x = src.size(dim), src.detach()
        with naming_bad_indices((index, rows)):
            extremes = _extremes(x, index, dim, rows, self._reduce).index_select(dim, index)
        countdown = along(torch.arange(n, 0, -1, device=src.device), dim, src)
        winners = n - _extremes(countdown * ((x == extremes) | x.isnan()), index, dim, rows, "max")
        padded = torch.cat([src, src.new_zeros(resized(src, dim, 1))], dim)
        return padded.gather(dim, winners).contiguous(), winners.contiguous()

    def save(self, ctx: Any, result: Any, *args: Any) -> None:
        ctx.dim, ctx.n = args[2], args[0].size(args[2])
        ctx.save_for_backward(result[1])

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # The empty groups all name one more slice.
        padded = grad.new_zeros(resized(grad, ctx.dim, ctx.n + 1))
        return (padded.scatter(ctx.dim, ctx.saved_tensors[0], grad).narrow(ctx.dim, 0, ctx.n),)


_scatter = _Scatter()
_scatter_max, _scatter_min = _WithWinners("max"), _WithWinners("min")


def scatter(
    src: Tensor, index: Tensor, dim: int = 0, dim_size: int | None = None, reduce: str = "sum"
) -> Tensor:
    """Reduces the slices of `src` that have the same index, in a fixed order and rounded once.

    An empty group gives 0, or -inf for a logsumexp, and a NaN in a group gives NaN. Tied maxima or
    minima share the gradient equally.

    Args:
        src: With one slice along `dim` for each index. The result has its dtype.
        index: An int32 or int64 vector on the same device, with no negative value.
        dim: The axis to group along.
        dim_size: The number of groups. None takes the largest index plus 1, and waits for the GPU.
        reduce: "sum", "mean", "max", "min" or "logsumexp".

    Raises:
        IndexError as `index_select` does, and RuntimeError for shapes that do not agree.

    >>> fastops.scatter(torch.tensor([1.0, 2.0, 4.0]), torch.tensor([2, 0, 2]), reduce="mean")
    tensor([2.0000, 0.0000, 2.5000])
    """
    return _scatter(src, index, dim, dim_size, reduce)


def scatter_max(
    src: Tensor, index: Tensor, dim: int = 0, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """The maximum of each group, and the position along `dim` of its winner.

    The first of a tie wins, and takes the whole gradient. An empty group gives 0, and the position
    `src.size(dim)`.

    Args:
        src, index, dim, dim_size: As for `scatter`.

    Raises:
        What `scatter` does.

    >>> fastops.scatter_max(torch.tensor([-3.0, -1.0, 5.0, 2.0]), torch.tensor([0, 0, 2, 2]))
    (tensor([-1.,  0.,  5.]), tensor([1, 4, 2]))
    """
    return _scatter_max(src, index, dim, dim_size)


def scatter_min(
    src: Tensor, index: Tensor, dim: int = 0, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """The minimum of each group, and the position of its winner, as in `scatter_max`.

    Args:
        src, index, dim, dim_size: As for `scatter`.

    Raises:
        What `scatter` does.

    >>> fastops.scatter_min(torch.tensor([-3.0, -1.0, 5.0, 2.0]), torch.tensor([0, 0, 2, 2]))
    (tensor([-3.,  0.,  2.]), tensor([0, 4, 3]))
    """
    return _scatter_min(src, index, dim, dim_size)
