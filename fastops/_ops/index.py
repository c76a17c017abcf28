"""index_select, and the gradients of it and of an embedding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .arguments import FLOATS, check_int, check_size, differ, is_surely, math_dtype, wrap_dim
from .registry import Operator
from .segments import (
    as_vector,
    check_index,
    check_values,
    map_batch,
    naming_bad_indices,
    resized,
    sum_by_index,
)


class _IndexSelect(Operator):
    def __init__(self) -> None:
        super().__init__("index_select(Tensor x, int dim, Tensor index) -> Tensor")

    def check(self, x: Tensor, dim: int, index: Tensor) -> tuple[Any, ...]:
        check_index(self.name, "index", index, x.device, vector=True)
        if x.dim() == 0 and is_surely(index.numel() != 1):
            raise RuntimeError(
                f"fastops.index_select: index must hold one value for a 0-d x, but holds "
                f"{index.numel()}"
            )
        return x, wrap_dim(self.name, dim, x.dim()), index

    def fake(self, *args: Any) -> Tensor:
        x, dim, index = args
        return x.new_empty(resized(x, dim, index.numel()))

    def run(self, x: Tensor, dim: int, index: Tensor) -> Tensor:
        rows = x.size(dim) if x.dim() else 1
        if x.numel() == 0:  # torch looks at the index on some paths only
            check_values(index, rows)
        with naming_bad_indices((index, rows)):
            return x.index_select(dim, index).contiguous()

    def reference(self, x: Tensor, dim: int, index: Tensor) -> Tensor:
        # The gradient is summed in the dtype that is selected from.
        with naming_bad_indices((index, x.size(dim) if x.dim() else 1)):
            return x.to(math_dtype(x.dtype)).index_select(dim, index).to(x.dtype).contiguous()

    def batched(self, x: Tensor, dim: int, index: Tensor) -> Tensor:
        axis = wrap_dim(self.name, dim, x.dim() - 1) + 1

        def shared(index: Tensor) -> Tensor:
            if x.dim() > 1:
                return self.op(x, axis, index)
            return self.op(x.unsqueeze(1), 1, index).view(x.shape)

        return map_batch(shared, lambda i: self.op(x[i], dim, index[i]), index)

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
        return args[0].dtype in FLOATS

    def check(self, grad: Tensor, sizes: Sequence[int], dim: int, index: Tensor) -> tuple[Any, ...]:
        check_index(self.name, "index", index, grad.device, vector=True)
        dim = wrap_dim(self.name, dim, len(sizes))
        expected = list(sizes)
        if sizes:
            check_size(self.name, "sizes[dim]", sizes[dim])
            expected[dim] = index.numel()
        if differ(grad.shape, expected) or (not sizes and is_surely(index.numel() != 1)):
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
        return sum_by_index(grad, dim, as_vector(index), sizes[dim], grad.dtype)

    def reference(self, grad: Tensor, sizes: Sequence[int], dim: int, index: Tensor) -> Tensor:
        wide = grad.to(math_dtype(grad.dtype))
        with naming_bad_indices((index, sizes[dim] if sizes else 1)):
            return wide.new_zeros(sizes).index_add(dim, index, wide).to(grad.dtype)

    def batched(self, grad: Tensor, sizes: Sequence[int], dim: int, index: Tensor) -> Tensor:
        axis, batch = wrap_dim(self.name, dim, len(sizes)) + 1, grad.size(0)

        def shared(index: Tensor) -> Tensor:
            return self.op(grad.unsqueeze(-1), [batch, *sizes, 1], axis, index).squeeze(-1)

        return map_batch(shared, lambda i: self.op(grad[i], sizes, dim, index[i]), index)

    def save(self, ctx: Any, result: Tensor, *args: Any) -> None:
        _, _, ctx.dim, index = args
        ctx.save_for_backward(index)

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return (_index_select.op(grad, ctx.dim, *ctx.saved_tensors),)


def _frequencies(index: Tensor, rows: int) -> Tensor:
    """How often each position's index occurs, as a column."""
    return index.new_zeros(rows).index_add(0, index, torch.ones_like(index))[index].unsqueeze(1)


class _EmbeddingBackward(Operator):
    def __init__(self) -> None:
        super().__init__(
            "embedding_backward(Tensor grad, Tensor indices, SymInt num_weights, "
            "int padding_idx=-1, bool scale_grad_by_freq=False) -> Tensor"
        )

    def has_kernel(self, *args: Any) -> bool:
        return args[0].dtype in FLOATS

    def check(
        self, grad: Tensor, indices: Tensor, rows: int, padding_idx: int = -1, mean: bool = False
    ) -> tuple[Any, ...]:
        check_index(self.name, "indices", indices, grad.device, vector=False)
        check_size(self.name, "num_weights", rows)
        if grad.dim() == 0 or differ(grad.shape[:-1], indices.shape):
            raise RuntimeError(
                f"fastops.embedding_backward: grad must have the shape of indices, "
                f"{list(indices.shape)}, and one more axis, but has {list(grad.shape)}"
            )
        if padding_idx < -1 or is_surely(padding_idx >= rows):
            raise IndexError(
                f"fastops.embedding_backward: padding_idx must be -1, for none, or one of the "
                f"{rows} rows, but is {padding_idx}"
            )
        return grad, indices, rows, padding_idx, mean

    def fake(self, *args: Any) -> Tensor:
        return args[0].new_empty(args[2], args[0].size(-1))

    def run(self, grad: Tensor, indices: Tensor, rows: int, padding_idx: int, mean: bool) -> Tensor:
        index, skip = as_vector(indices), None if padding_idx == -1 else padding_idx
        grad = grad.reshape(index.size(0), grad.size(-1))
        return sum_by_index(grad, 0, index, rows, grad.dtype, skip=skip, mean=mean)

    def reference(self, grad: Tensor, indices: Tensor, rows: int, *options: Any) -> Tensor:
        index = as_vector(indices)
        with naming_bad_indices((index, rows)):
            terms = self._scale(grad.reshape(index.size(0), grad.size(-1)), index, rows, *options)
            return terms.new_zeros(rows, grad.size(-1)).index_add(0, index, terms).to(grad.dtype)

    def _scale(self, terms: Tensor, index: Tensor, rows: int, padding: int, mean: bool) -> Tensor:
        terms = terms.to(math_dtype(terms.dtype)).masked_fill((index == padding).unsqueeze(1), 0)
        return terms / _frequencies(index, rows) if mean else terms

    def batched(self, grad: Tensor, indices: Tensor, *options: Any) -> Tensor:
        def shared(indices: Tensor) -> Tensor:
            side_by_side = self.op(grad.movedim(0, -2).flatten(-2), indices, *options)
            return side_by_side.unflatten(1, (grad.size(0), grad.size(-1))).movedim(1, 0)

        return map_batch(shared, lambda i: self.op(grad[i], indices[i], *options), indices)

    def save(self, ctx: Any, result: Tensor, *args: Any) -> None:
        _, indices, *ctx.options = args
        ctx.save_for_backward(indices)

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        (indices,) = ctx.saved_tensors
        index = as_vector(indices)
        terms = self._scale(_index_select.op(grad, 0, index), index, *ctx.options)
        return (terms.view(*indices.shape, grad.size(1)),)


_index_select = _IndexSelect()
_index_select_backward = _IndexSelectBackward()
_embedding_backward = _EmbeddingBackward()


def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """`torch.index_select`, with `index_select_backward` for its gradient."""
    return _index_select.dispatch(input, check_int("index_select", "dim", dim), index)


def index_select_backward(grad: Tensor, sizes: Sequence[int], dim: int, index: Tensor) -> Tensor:
    """`torch.zeros(sizes).index_add(dim, index, grad)`, in a fixed order and rounded once."""
    # The dispatcher reads a size that is a tensor, such as `index.max() + 1`.
    is_plain = type(index) is Tensor and not any(isinstance(size, Tensor) for size in sizes)
    call = _index_select_backward if is_plain else _index_select_backward.dispatch
    return call(grad, sizes, check_int("index_select_backward", "dim", dim), index)


def embedding_backward(
    grad: Tensor,
    indices: Tensor,
    num_weights: int,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
) -> Tensor:
    """The gradient of an embedding's weight. A `padding_idx` of -1 means none."""
    rows = check_int("embedding_backward", "num_weights", num_weights)
    padding_idx = check_int("embedding_backward", "padding_idx", padding_idx)
    return _embedding_backward.dispatch(grad, indices, rows, padding_idx, scale_grad_by_freq)
