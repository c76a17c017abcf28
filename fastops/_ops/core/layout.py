"""Adapts any layout and any set of axes to kernels that take one axis and write contiguously.

Results are reshaped in place: autograd forbids editing a view that an op has returned.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .arguments import guard_or_false, opmath_dtype

# Reduces one axis to size 1, into the given dtype.
Step = Callable[[Tensor, int, torch.dtype], Tensor]


def reduced_shape(shape: Sequence[int], dims: Sequence[int], keepdim: bool) -> list[int]:
    return [1 if d in dims else size for d, size in enumerate(shape) if keepdim or d not in dims]


def empty_like_first(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def empty_after_step(x: Tensor, dim: int, dtype: torch.dtype, *_: Any) -> Tensor:
    """What a `Step` returns, for fake kernels."""
    return x.new_empty(reduced_shape(x.shape, [dim], True), dtype=dtype)


def _memory_order(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The axes by falling stride. One that does not move through memory keeps its place."""
    moving = [
        a for a, size in enumerate(shape) if not guard_or_false((size == 1) | (strides[a] == 0))
    ]

    def compare(a: int, b: int) -> int:
        return guard_or_false(strides[a] < strides[b]) - guard_or_false(strides[a] > strides[b])

    by_stride = iter(sorted(moving, key=functools.cmp_to_key(compare)))
    return [next(by_stride) if axis in moving else axis for axis in range(len(shape))]


def _dense_strides(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= shape[axis]
    return strides


def empty_in_layout(x: Tensor, dtype: torch.dtype) -> Tensor:
    """What `in_layout` returns, for fake kernels."""
    order = _memory_order(x.shape, x.stride())
    if order == sorted(order) or guard_or_false(x.numel() == 0):
        return x.new_empty(x.shape, dtype=dtype)
    return x.new_empty_strided(x.shape, _dense_strides(x.shape, order), dtype=dtype)


def in_layout(
    compute: Callable[..., Tensor], dims: list[int], x: Tensor, *others: Tensor
) -> Tensor:
    """`compute(dims, x, *others)` with the axes in x's memory order, which the result keeps."""
    if x.dim() == 0:
        return compute([0], *(t.reshape(1) for t in (x, *others))).resize_(())
    if x.is_contiguous():
        return compute(dims, x, *others)
    order = _memory_order(x.shape, x.stride())
    result = compute(sorted(map(order.index, dims)), *(t.permute(order) for t in (x, *others)))
    return result.as_strided_(x.shape, _dense_strides(x.shape, order))


def along_axes(compute: Callable[..., Tensor], dims: list[int], *tensors: Tensor) -> Tensor:
    """`compute(dim, *tensors)` with `dims` made one axis. If they lie apart, that costs copies."""
    if len(dims) == 1:
        return compute(dims[0], *tensors)
    together = list(range(dims[0], dims[0] + len(dims)))
    moved = [tensor.movedim(dims, together) for tensor in tensors]
    result = compute(dims[0], *(tensor.flatten(dims[0], together[-1]) for tensor in moved))
    result.resize_(moved[0].shape)
    if dims == together:
        return result
    return result.movedim(together, dims).clone(memory_format=torch.contiguous_format)


class _Plan(NamedTuple):
    view: tuple[list[int], list[int]] | None  # sizes and strides, unless the input will do
    steps: list[int]  # axes of the view
    result_strides: list[int] | None  # with keepdim, unless the result is contiguous


@functools.lru_cache(maxsize=4096)
def _plan(shape: tuple[int, ...], strides: tuple[int, ...], dims: tuple[int, ...]) -> _Plan:
    order = _memory_order(shape, strides)
    if len(dims) == 1 and shape and shape[dims[0]] > 1 and order == sorted(order):
        return _Plan(None, list(dims), None)

    sizes: list[int] = []
    steps: list[int] = []
    reduced: list[bool] = []
    for axis in (axis for axis in order if shape[axis] != 1):
        if reduced[-1:] == [axis in dims] and steps[-1] == strides[axis] * shape[axis]:
            sizes[-1] *= shape[axis]
            steps[-1] = strides[axis]
        else:
            sizes.append(shape[axis])
            steps.append(strides[axis])
            reduced.append(axis in dims)
    if not any(reduced):
        sizes, steps, reduced = [1, *sizes], [1, *steps], [True, *reduced]
    # The longest first, which leaves the least for the others.
    axes = sorted((a for a in range(len(sizes)) if reduced[a]), key=lambda a: (-sizes[a], -a))

    kept = reduced_shape(shape, dims, True)
    kept_order = [axis for axis in order if kept[axis] != 1]
    is_contiguous = kept_order == sorted(kept_order) or not math.prod(kept)
    return _Plan((sizes, steps), axes, None if is_contiguous else _dense_strides(kept, order))


def reduce_axes(
    x: Tensor,
    dims: list[int],
    keepdim: bool,
    dtype: torch.dtype,
    first: Step,
    later: Step | None = None,
) -> Tensor:
    """Takes one step for each run of axes that are neighbours in memory, and rounds at the end."""
    plan = _plan(x.shape, x.stride(), tuple(dims))
    if plan.view is None:
        result = first(x, dims[0], dtype)
        return result if keepdim else result.squeeze_(dims[0])

    result, step = x.as_strided(*plan.view), first
    for axis in plan.steps:
        result = step(result, axis, dtype if axis == plan.steps[-1] else opmath_dtype(dtype))
        step = later or first
    if plan.result_strides:
        kept = reduced_shape(x.shape, dims, True)
        result = result.as_strided(kept, plan.result_strides).contiguous()
    return result.resize_(reduced_shape(x.shape, dims, keepdim))
