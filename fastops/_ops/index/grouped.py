"""What the operators share that put the slices of a tensor into groups, by an index vector."""

from typing import Any

import torch
from torch import Tensor

from ..core import arguments
from ..core.arguments import FLOAT_DTYPES, guard_or_false, wrap_dim
from ..core.registry import Operator
from ..core.sharding import Axes
from .segment import as_vector, check_index, map_batch, resized

GROUPS = "Tensor src, Tensor index, int dim=0, SymInt? dim_size=None"
# For a private operator, which has further tensors.
KNOWN_GROUPS = "Tensor src, Tensor index, int dim, SymInt? dim_size"


def along(vector: Tensor, dim: int, like: Tensor) -> Tensor:
    """With size 1 on the other axes of `like`."""
    return vector.view([vector.size(0) if axis == dim else 1 for axis in range(like.dim())])


def spread(vector: Tensor, dim: int, like: Tensor) -> Tensor:
    return along(vector, dim, like).expand(resized(like, dim, vector.size(0)))


def sum_groups(x: Tensor, index: Tensor, dim: int, rows: int) -> Tensor:
    """In torch's ops, as is `extremes_of_groups`."""
    return x.new_zeros(resized(x, dim, rows)).index_add(dim, index, x)


def extremes_of_groups(x: Tensor, index: Tensor, dim: int, rows: int, reduce: str) -> Tensor:
    """An empty group gives the number that any other would beat."""
    # Torch shares the gradient with a base that ties, even one that it is told to leave out.
    base = x.new_full(resized(x, dim, rows), -torch.inf if reduce == "max" else torch.inf)
    return base.scatter_reduce(dim, spread(index.long(), dim, x), x, f"a{reduce}")


def count_groups(index: Tensor, rows: int | None) -> Any:
    """`rows`, if that is given."""
    if rows is not None:
        return rows
    if guard_or_false(index.numel() == 0):
        return 0
    count = (index.max().long() + 1).clamp(min=0).item()
    torch.sym_constrain_range(count, min=0)
    return count


class Grouped(Operator):
    """Its arguments begin with `GROUPS`. Any later tensor has the rank of `src`."""

    # If not, `run` counts the groups, since a traced size must be that of some result.
    returns_groups = True

    def has_kernel(self, *args: Any) -> bool:
        return args[0].dtype in FLOAT_DTYPES

    def check(
        self, src: Tensor, index: Tensor, dim: int, rows: int | None, *rest: Any
    ) -> tuple[Any, ...]:
        arguments.check_has_axis(self.name, "src", src, "to group along")
        check_index(self.name, "index", index, src.device, vector=True)
        dim = wrap_dim(self.name, dim, src.dim())
        if guard_or_false(index.numel() != src.size(dim)):
            raise RuntimeError(
                f"fastops.{self.name}: index must hold {src.size(dim)} values, one for each slice "
                f"of src along dim {dim}, but holds {index.numel()}"
            )
        if rows is not None:
            arguments.check_size(self.name, "dim_size", rows)
        elif self.returns_groups:
            rows = count_groups(index, rows)
        return src, as_vector(index), dim, rows, *rest

    def batched(self, src: Tensor, index: Tensor, dim: int, rows: int | None, *rest: Any) -> Any:
        axis = wrap_dim(self.name, dim, src.dim() - 1) + 1
        rows = count_groups(index, rows)

        def each(i: int) -> Tensor:
            others = (arg[i] if isinstance(arg, Tensor) else arg for arg in rest)
            return self.op(src[i], index[i], dim, rows, *others)

        return map_batch(lambda index: self.op(src, index, axis, rows, *rest), each, index)

    def axes(self, src: Tensor, index: Tensor, dim: int, *rest: Any) -> Axes:
        labels = [None if axis == dim % src.ndim else axis for axis in range(src.ndim)]
        return dict.fromkeys([0, *range(4, 3 + len(rest))], labels), labels

    def on_dtensors(self, *args: Any) -> Tensor:
        src, index, dim, rows, *rest = args
        return super().on_dtensors(src, index, dim, count_groups(index, rows), *rest)

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        src, index, *others = ctx.saved_tensors
        dim, rows, *options = ctx.options
        return self.reference_backward(grad, src, index, dim, rows, *others, *options)
