"""The operator index_select, and the gradients of it and of an embedding."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.arguments import (
    FLOAT_DTYPES,
    check_size,
    guard_or_false,
    opmath_dtype,
    shapes_differ,
    wrap_dim,
)
from ..core.registry import Operator
from ..core.sharding import Axes
from . import segment
from .segment import Groups, as_vector, check_index, map_batch, naming_bad_indices, resized


class _IndexSelect(Operator):
    def __init__(self) -> None:
        super().__init__("index_select(Tensor x, int dim, Tensor index) -> Tensor")

    def check(self, x: Tensor, dim: int, index: Tensor) -> tuple[Any, ...]:
        check_index(self.name, "index", index, x.device, vector=True)
        if x.dim() == 0 and guard_or_false(index.numel() != 1):
            raise RuntimeError(
                f"fastops.index_select: index must hold one value for a 0-d x, but holds "
                f"{index.numel()}"
            )
        return x, wrap_dim(self.name, dim, x.dim()), index

    def fake(self, x: Tensor, dim: int, index: Tensor) -> Tensor:
        return x.new_empty(resized(x, dim, index.numel()))

    def run(self, x: Tensor, dim: int, index: Tensor) -> Tensor:
        rows = x.size(dim) if x.dim() else 1
        if x.numel() == 0:  # torch looks at the index on some paths only
            segment.index_to_csr(as_vector(index), rows, False, None)
        with naming_bad_indices((index, rows)):
            return x.index_select(dim, index).contiguous()

    def reference(self, x: Tensor, dim: int, index: Tensor) -> Tensor:
        # The gradient is summed in the dtype that is selected from.
        with naming_bad_indices((index, x.size(dim) if x.dim() else 1)):
            return x.to(opmath_dtype(x.dtype)).index_select(dim, index).to(x.dtype).contiguous()

    def batched(self, x: Tensor, dim: int, index: Tensor) -> Tensor:
        axis = wrap_dim(self.name, dim, x.dim() - 1) + 1

        def shared(index: Tensor) -> Tensor:
            if x.dim() > 1:
                return self.op(x, axis, index)
            return self.op(x.unsqueeze(1), 1, index).view(x.shape)

        return map_batch(shared, lambda i: self.op(x[i], dim, index[i]), index)

    def axes(self, x: Tensor, dim: int, index: Tensor) -> Axes:
        labels = [None if axis == dim % x.ndim else axis for axis in range(x.ndim)]
        return {0: labels, 2: ["index"]}, ["index" if label is None else label for label in labels]

    def save(self, ctx: Any, result: Tensor, *args: Any) -> None:
        x, ctx.dim, index = args
        ctx.sizes = x.shape
        ctx.save_for_backward(index)

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return (_index_select_backward.op(grad, ctx.sizes, ctx.dim, *ctx.saved_tensors),)


class _IndexSelectBackward(Operator):
    def __init__(self) -> None:
        super().__init__(
            "index_select_backward(Tensor grad, SymInt[] sizes, int dim, Tensor index) -> Tensor"
        )

    def has_kernel(self, *args: Any) -> bool:
        return args[0].dtype in FLOAT_DTYPES

    def check(self, grad: Tensor, sizes: Sequence[int], dim: int, index: Tensor) -> tuple[Any, ...]:
        check_index(self.name, "index", index, grad.device, vector=True)
        dim = wrap_dim(self.name, dim, len(sizes))
        expected = list(sizes)
        if sizes:
            check_size(self.name, "sizes[dim]", sizes[dim])
            expected[dim] = index.numel()
        if shapes_differ(grad.shape, expected) or (
            not sizes and guard_or_false(index.numel() != 1)
        ):
            raise RuntimeError(
                f"fastops.index_select_backward: grad must have shape {expected}, for sizes "
                f"{list(sizes)}, dim {dim} and {index.numel()} indices, but has {list(grad.shape)}"
            )
        return grad, sizes, dim, index

    def fake(self, *args: Any) -> Tensor:
        return args[0].new_empty(args[1])

    def run(self, grad: Tensor, sizes: Sequence[int], dim: int, index: Tensor) -> Tensor:
        if not sizes:
            return self.run(grad[None], [1], 0, index).resize_(())
        return Groups(grad, dim, as_vector(index), sizes[dim]).reduce("sum")

    def reference(self, grad: Tensor, sizes: Sequence[int], dim: int, index: Tensor) -> Tensor:
        wide = grad.to(opmath_dtype(grad.dtype))
        with naming_bad_indices((index, sizes[dim] if sizes else 1)):
            return wide.new_zeros(sizes).index_add(dim, index, wide).to(grad.dtype)

    def batched(self, grad: Tensor, sizes: Sequence[int], dim: int, index: Tensor) -> Tensor:
        axis, batch = wrap_dim(self.name, dim, len(sizes)) + 1, grad.size(0)

        def shared(index: Tensor) -> Tensor:
            return self.op(grad.unsqueeze(-1), [batch, *sizes, 1], axis, index).squeeze(-1)

        return map_batch(shared, lambda i: self.op(grad[i], sizes, dim, index[i]), index)

    def axes(self, grad: Tensor, sizes: Sequence[int], dim: int, index: Tensor) -> Axes:
        labels = ["index" if axis == dim % grad.ndim else None for axis in range(grad.ndim)]
        return {0: labels, 3: ["index"]}, [None] * grad.ndim

    def save(self, ctx: Any, result: Tensor, *args: Any) -> None:
        _, _, ctx.dim, index = args
        ctx.save_for_backward(index)

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return (_index_select.op(grad, ctx.dim, *ctx.saved_tensors),)


class _EmbeddingBackward(Operator):
    def __init__(self) -> None:
        super().__init__(
            "embedding_backward(Tensor grad, Tensor indices, SymInt num_weights, "
            "int padding_idx=-1, bool scale_grad_by_freq=False) -> Tensor"
        )

    def has_kernel(self, *args: Any) -> bool:
        return args[0].dtype in FLOAT_DTYPES

    def check(
        self, grad: Tensor, indices: Tensor, rows: int, padding_idx: int, mean: bool
    ) -> tuple[Any, ...]:
        check_index(self.name, "indices", indices, grad.device, vector=False)
        check_size(self.name, "num_weights", rows)
        if grad.dim() == 0 or shapes_differ(grad.shape[:-1], indices.shape):
            raise RuntimeError(
                f"fastops.embedding_backward: grad must have the shape of indices, "
                f"{list(indices.shape)}, and one more axis, but has {list(grad.shape)}"
            )
        if padding_idx < -1 or guard_or_false(padding_idx >= rows):
            raise IndexError(
                f"fastops.embedding_backward: padding_idx must be -1, for none, or one of the "
                f"{rows} rows, but is {padding_idx}"
            )
        return grad, indices, rows, padding_idx, mean

    def fake(self, *args: Any) -> Tensor:
        return args[0].new_empty(args[2], args[0].size(-1))

    def run(self, grad: Tensor, indices: Tensor, rows: int, padding_idx: int, mean: bool) -> Tensor:
        grad, skip = (
            grad.reshape(indices.numel(), grad.size(-1)),
            None if padding_idx < 0 else padding_idx,
        )
        return Groups(grad, 0, as_vector(indices), rows, skip).reduce("mean" if mean else "sum")

    def reference(self, grad: Tensor, indices: Tensor, rows: int, *options: Any) -> Tensor:
        index = as_vector(indices)
        with naming_bad_indices((index, rows)):
            terms = self._scale(grad.reshape(index.size(0), grad.size(-1)), index, rows, *options)
            return terms.new_zeros(rows, grad.size(-1)).index_add(0, index, terms).to(grad.dtype)

    def _scale(self, terms: Tensor, index: Tensor, rows: int, padding: int, mean: bool) -> Tensor:
        terms = terms.to(opmath_dtype(terms.dtype)).masked_fill((index == padding)[..., None], 0)
        if not mean:
            return terms
        counts = self.op(torch.ones_like(index[..., None], dtype=terms.dtype), index, rows)
        return terms / F.embedding(index, counts)

    def batched(self, grad: Tensor, indices: Tensor, *options: Any) -> Tensor:
        def shared(indices: Tensor) -> Tensor:
            side_by_side = self.op(grad.movedim(0, -2).flatten(-2), indices, *options)
            return side_by_side.unflatten(1, (grad.size(0), grad.size(-1))).movedim(1, 0)

        return map_batch(shared, lambda i: self.op(grad[i], indices[i], *options), indices)

    def axes(self, grad: Tensor, indices: Tensor, rows: int, padding_idx: int, mean: bool) -> Axes:
        tokens = [None if mean else axis for axis in range(indices.ndim)]  # a mean needs all counts
        return {0: [*tokens, "features"], 1: tokens}, [None, "features"]

    def save(self, ctx: Any, result: Tensor, *args: Any) -> None:
        _, indices, *ctx.options = args
        ctx.save_for_backward(indices)

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        (indices,) = ctx.saved_tensors
        wide = grad.to(opmath_dtype(grad.dtype))  # in which the next derivative is summed
        return (self._scale(F.embedding(indices, wide), indices, *ctx.options),)


_index_select = _IndexSelect()
_index_select_backward = _IndexSelectBackward()
EMBEDDING_BACKWARD = _EmbeddingBackward()


def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """`torch.index_select`, with `index_select_backward` for its gradient.

    Args:
        input: Of any shape and dtype. The result has `len(index)` slices of it along `dim`.
        dim: The axis to select along.
        index: An int32 or int64 vector on the same device, with no negative value.

    Raises:
        IndexError for `dim` or an index out of range, which on CUDA is a device-side assertion.

    >>> fastops.index_select(torch.tensor([5.0, 6.0, 7.0]), 0, torch.tensor([2, 2, 0]))
    tensor([7., 7., 5.])
    """
    return _index_select(input, dim, index)


def index_select_backward(grad: Tensor, sizes: Sequence[int], dim: int, index: Tensor) -> Tensor:
    """`torch.zeros(sizes).index_add(dim, index, grad)`, in a fixed order and rounded once.

    Args:
        grad: Of shape `sizes`, but with `len(index)` slices along `dim`. The result has its dtype.
        sizes: The shape of the result.
        dim: The axis to add along.
        index: An int32 or int64 vector on the same device, with no negative value.

    Raises:
        IndexError as `index_select` does, and RuntimeError for shapes that do not agree.

    >>> fastops.index_select_backward(torch.ones(3), [4], 0, torch.tensor([2, 2, 0]))
    tensor([1., 0., 2., 0.])
    """
    return _index_select_backward(grad, sizes, dim, index)


def embedding_backward(
    grad: Tensor,
    indices: Tensor,
    num_weights: int,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
) -> Tensor:
    """The gradient of an embedding's weight, in a fixed order and rounded once.

    Args:
        grad: `[*indices.shape, features]`. The result has its dtype.
        indices: int32 or int64, of any shape, on the same device.
        num_weights: The result is `[num_weights, features]`.
        padding_idx: The row whose gradient is zero, whatever `grad` holds. -1 means none.
        scale_grad_by_freq: Whether each row is divided by how often its index occurs.

    Raises:
        IndexError as `index_select` does, and RuntimeError for shapes that do not agree.

    >>> fastops.embedding_backward(torch.ones(3, 1), torch.tensor([1, 1, 0]), 2).tolist()
    [[1.0], [2.0]]
    """
    return EMBEDDING_BACKWARD(grad, indices, num_weights, padding_idx, scale_grad_by_freq)
