"""Recognises the many ATen spellings of adding slices by index."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from ...core import nodes
from ...core.nodes import aten, has_shape, source, value

_PUTS = (aten.index_put.default, aten._unsafe_index_put.default)
_MASKED_PUT = aten._unsafe_masked_index_put_accumulate.default
_ROW_WISE = (aten.scatter_add.default, aten.scatter_reduce.two)
SCATTERS = (*_PUTS, _MASKED_PUT, aten.index_add.default, *_ROW_WISE)

REPEATS = (aten.expand.default, aten.repeat.default, aten.clone.default)
RESHAPES = (aten.view.default, aten.reshape.default, aten.unsqueeze.default, aten.alias.default)


@dataclass(frozen=True)
class Mask:
    node: Node  # one value for each index
    keeps: bool  # what a true value does


@dataclass(frozen=True)
class Scatter:
    """`base`, plus `scale` times each slice of `values` at its index along `dim`."""

    base: Node
    dim: int
    index: Node  # of any shape, read flat
    values: Node
    wraps: bool
    scale: float = 1
    mask: Mask | None = None


@dataclass(frozen=True)
class Gather:
    """The slices of `x` at `index`, times `scale` and the weights, which broadcast."""

    x: Node
    index: Node
    wraps: bool
    weights: tuple[Node, ...] = ()
    scale: float = 1


def is_one(size: int | torch.SymInt) -> bool:
    return statically_known_true(size == 1)


def is_finite(scale: Any) -> bool:
    """Whether it is a number that a float32 weight can hold."""
    return isinstance(scale, int | float) and abs(scale) <= torch.finfo(torch.float32).max


def before_reshapes(node: Node) -> Node:
    """The earliest node with the same elements in the same order."""
    while node.target in (*RESHAPES, *REPEATS) and statically_known_true(
        value(node).numel() == value(source(node)).numel()
    ):
        node = source(node)
    return node


def constant(node: Node) -> Any:
    """The number that fills `node`, if one does."""
    node = nodes.before(node, *RESHAPES, *REPEATS)
    filler = node.args[1] if node.target is aten.full.default else None
    return filler if isinstance(filler, int | float) else None


def is_zeros(node: Node) -> bool:
    filler = constant(node)
    return filler == 0 and math.copysign(1, filler) > 0


def lone_index(indices: Sequence[Node | None]) -> tuple[int, Node] | None:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    is_lone = len(given) == 1 and value(given[0][1]).dtype in (torch.int32, torch.int64)
    return given[0] if is_lone else None


def row_index(index: Node, dim: int, like: Node) -> Node | None:
    """The vector along `dim` that `index` repeats over the whole of each slice of `like`."""
    if value(index).dim() != value(like).dim():
        return None
    sizes, length = value(index).shape, value(index).size(dim)
    if not has_shape(like, [*sizes[:dim], value(like).size(dim), *sizes[dim + 1 :]]):
        return None
    while not all(is_one(size) for axis, size in enumerate(value(index).shape) if axis != dim):
        if index.target not in REPEATS:
            return None
        index, dim = source(index), dim - value(index).dim() + value(source(index)).dim()
        if dim < 0:
            return None
    return index if statically_known_true(value(index).numel() == length) else None


def _is_not_broadcast(values: Node, sizes: Sequence[int | torch.SymInt]) -> bool:
    """Two inputs may each have their own symbol for one size, which `index_put` does not unite.

    A symbol never stands for 1, so only a call that is wrong anyway fails the guard.
    """
    shape = value(values).shape
    return len(shape) == len(sizes) and all(map(guard_or_false, map(operator.eq, shape, sizes)))


def _as_put(node: Node) -> Scatter | None:
    args: Any = node.args
    mask = None
    if node.target is _MASKED_PUT:
        base, kept, indices, values = args
        mask = Mask(kept, True)
    elif args[3:] == (True,):
        base, indices, values, _ = args
        if values.target is aten.where.self and nodes.is_zero(values.args[1]):
            mask, values = Mask(values.args[0], False), values.args[2]
    else:
        return None
    if (found := lone_index(indices)) is None:
        return None
    dim, index = found
    sizes, index_sizes = value(base).shape, value(index).shape
    if mask and not has_shape(mask.node, [*index_sizes, *[1] * len(sizes[dim + 1 :])]):
        if mask.keeps:
            return None
        mask, values = None, args[2]
    is_whole = _is_not_broadcast(values, [*sizes[:dim], *index_sizes, *sizes[dim + 1 :]])
    return Scatter(base, dim, index, values, True, mask=mask) if is_whole else None


def as_scatter(node: Node) -> Scatter | None:
    if not nodes.has_kernel(node):
        return None
    if node.target in (*_PUTS, _MASKED_PUT):
        scatter = _as_put(node)
    else:
        args: Any = node.args
        base, dim, index, values, *reduction = args
        dim %= value(base).dim()
        if node.target in _ROW_WISE:
            is_sum = reduction in ([], ["sum"]) and has_shape(values, value(index).shape)
            index = row_index(index, dim, base) if is_sum else None
        alpha: Any = node.kwargs.get("alpha", 1)
        is_known = index is not None and is_finite(alpha)
        scatter = Scatter(base, dim, index, values, False, alpha) if is_known else None
    if scatter is None or not nodes.has_kernel(scatter.values):
        return None
    is_alike = value(scatter.values).dtype == value(node).dtype
    on_device = value(scatter.index).device == value(scatter.values).device == value(node).device
    return scatter if is_alike and on_device else None
