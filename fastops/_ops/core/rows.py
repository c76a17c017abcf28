"""Bases for the operators that work along `dim`, and treat every other axis as a batch of rows."""

from typing import Any

from torch import Tensor

from .arguments import check_float, opmath_dtype, wrap_dims
from .layout import empty_after_step, reduce_axes, reduced_shape
from .registry import Operator, define_kernel
from .sharding import Axes


def example_of(arg: Any) -> Any:
    """Under vmap, a stand-in for one example of the batch, which may be empty."""
    return arg.new_empty(()).expand(arg.shape[1:]) if isinstance(arg, Tensor) else arg


class RowOperator(Operator):
    """Its tensors all have one rank, and `check` keeps the order of the schema."""

    def batched(self, *args: Any) -> Tensor:
        checked = self.check(*map(example_of, args))
        # The extra axis gives 0-d examples one to work along.
        shifted = [
            a.unsqueeze(-1) if isinstance(a, Tensor) else c
            for a, c in zip(args, checked, strict=True)
        ]
        dim = checked[at := self.names.index("dim")]
        shifted[at] = dim + 1 if isinstance(dim, int) else [d + 1 for d in dim]
        return self.op(*shifted).view(len(args[0]), *self.fake(*checked).shape)

    def axes(self, *args: Any) -> Axes:
        given, rank = dict(zip(self.names, args, strict=True)), args[0].ndim
        dims = wrap_dims(self.name, given["dim"], rank)
        labels = [None if axis in dims else axis for axis in range(rank)]
        kept = [label for label in labels if label is not None or given.get("keepdim", True)]
        return {i: labels for i, arg in enumerate(args) if hasattr(arg, "ndim")}, kept


class Reduction(RowOperator):
    """`name(x, dim, keepdim)`, on a kernel `_name(x, dim, dtype)` that leaves `dim` size 1."""

    # Whether several axes may be reduced one after another, which copies none that lie apart.
    is_composable = False

    def __init__(self, family: str, name: str) -> None:
        super().__init__(f"{name}(Tensor x, int[1] dim, bool keepdim=False) -> Tensor")
        schema = f"_{name}(Tensor x, int dim, ScalarType dtype) -> Tensor"
        self._kernel = define_kernel(family, schema, empty_after_step)

    def formula(self, x: Tensor, dims: list[int]) -> Tensor:
        """The result in torch's ops, with the axes kept. The gradient is by default this one's."""
        raise NotImplementedError

    def check(self, x: Tensor, dims: list[int], keepdim: bool) -> tuple[Any, ...]:
        if not x.is_complex():
            check_float(self.name, "the dtype of input x", x.dtype)
        return x, wrap_dims(self.name, dims, x.dim()), keepdim

    def fake(self, x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
        return x.new_empty(reduced_shape(x.shape, dims, keepdim))

    def run(self, x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
        if self.is_composable or len(dims) == 1:
            return reduce_axes(x, dims, keepdim, x.dtype, self._kernel)
        rows = x.movedim(dims, [*range(len(dims))]).flatten(0, len(dims) - 1)
        return self.run(rows, [0], True).resize_(reduced_shape(x.shape, dims, keepdim))

    def reference(self, x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
        result = self.formula(x.to(opmath_dtype(x.dtype)), dims)
        result = result.to(x.dtype) if x.is_floating_point() else result
        return result.reshape(reduced_shape(x.shape, dims, keepdim)).contiguous()
