"""Recognises the many ATen spellings of reducing slices by index."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from ...core import nodes
from ...core.nodes import aten, has_shape, source, value
from ._terms import Frame

_PUTS = (aten.index_put.default, aten._unsafe_index_put.default)
_MASKED_PUT = aten._unsafe_masked_index_put_accumulate.default
_ROW_WISE = (aten.scatter_add.default, aten.scatter_reduce.two)
SCATTERS = (*_PUTS, _MASKED_PUT, aten.index_add.default, aten.index_reduce.default, *_ROW_WISE)
KEYWORDS = ("alpha", "include_self")
_REDUCTIONS = {"sum": "sum", "mean": "mean", "amax": "max", "amin": "min"}

REPEATS = (aten.expand.default, aten.repeat.default, aten.clone.default)
RESHAPES = (aten.view.default, aten.reshape.default, aten.unsqueeze.default, aten.alias.default)


@dataclass(frozen=True)
class Mask:
    node: Node  # one value for each index
    keeps: bool  # what a true value does


@dataclass(frozen=True)
class Scatter:
    """Reduces `scale` times each slice of `values` into `base`, at its index along `dim`."""

    base: Node
    dim: int
    index: Node  # of any shape, read flat
    values: Node  # which broadcast to the frame
    frame: Frame
    wraps: bool
    scale: float = 1
    mask: Mask | None = None
    reduce: str = "sum"
    includes_base: bool = True  # if not, only the rows that no index names keep it

    @property
    def is_sum(self) -> bool:
        return self.reduce == "sum" and self.includes_base

    @property
    def is_extremum(self) -> bool:
        return self.reduce in ("max", "min")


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


def _as_view(node: Any) -> Any:
    if isinstance(node, list | tuple):
        return tuple(map(_as_view, node))
    views = aten.select.int, aten.slice.Tensor, aten.permute.default
    is_view = isinstance(node, Node) and node.target in views
    return (node.target, *_as_view(node.args)) if is_view else node


def identity(index: Node) -> Any:
    """Equal for indices that are one. Each layer takes its own views of `edge_index`."""
    return _as_view(before_reshapes(index))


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


def _frame_of_put(values: Node, sizes: Sequence[Any]) -> list[Any] | None:
    """The shape to which `values` broadcast, in their own sizes where they have them.

    Two inputs may each have their own symbol for one size, which `index_put` does not unite. A
    symbol never stands for 1, so only a call that is wrong anyway fails the guard.
    """
    own = [*[1] * (len(sizes) - value(values).dim()), *value(values).shape]
    pairs = [*zip(own, sizes, strict=False)]
    fits = len(own) == len(sizes) and all(is_one(a) or guard_or_false(a == b) for a, b in pairs)
    return [b if is_one(a) else a for a, b in pairs] if fits else None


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
    shape = _frame_of_put(values, [*sizes[:dim], *index_sizes, *sizes[dim + 1 :]])
    if shape is None or not index_sizes:
        return None
    frame = Frame(shape, dim, dim + len(index_sizes))
    return Scatter(base, dim, index, values, frame, True, mask=mask)


def _as_reduction(node: Node) -> Scatter | None:
    args: Any = node.args
    options: Any = {"alpha": 1, "include_self": True} | node.kwargs
    base, dim, index, values, *named = args
    dim, reduce = dim % value(base).dim(), _REDUCTIONS.get(named[0] if named else "sum")
    if node.target in _ROW_WISE:
        index = row_index(index, dim, base) if has_shape(values, value(index).shape) else None
    is_known = index is not None and is_finite(options["alpha"])
    if reduce is None or not is_known or value(values).dim() != value(base).dim():
        return None
    rest = options["alpha"], None, reduce, options["include_self"]
    return Scatter(base, dim, index, values, Frame(value(values).shape, dim, dim + 1), False, *rest)


def as_scatter(node: Node) -> Scatter | None:
    if node.target not in SCATTERS or not nodes.has_kernel(node):
        return None
    scatter = (_as_put if node.target in (*_PUTS, _MASKED_PUT) else _as_reduction)(node)
    if scatter is None:
        return None
    is_alike = value(scatter.values).dtype == value(node).dtype
    on_device = value(scatter.index).device == value(scatter.values).device == value(node).device
    return scatter if is_alike and on_device else None
