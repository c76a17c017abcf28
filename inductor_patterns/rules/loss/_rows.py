"""Follows the rows and the classes of logits through views and slices.

Whatever its shape, a tensor's rows are numbered as its other axes run, with the classes left out.
So a reshape changes nothing, and a tensor is placed by its axis of classes and the slices that led
to it.
"""

import math
import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ...core.nodes import CAST, are_equal, arguments, aten, is_aten_pointwise, source, value
from ._algebra import Unsupported

RESHAPES = (
    *(aten.view.default, aten.reshape.default, aten._unsafe_view.default, aten.unsqueeze.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
    *(aten.alias.default, aten.clone.default),
)
SLICES = aten.slice.Tensor, aten.select.int
UNSLICES = aten.slice_scatter.default, aten.select_scatter.default
_NUMBERED = (
    *(CAST, aten.full.default, aten.scalar_tensor.default, torch.ops.prims.iota.default, *SLICES),
    *(aten.sum.default, aten.sum.dim_IntList, aten.gather.default, aten.expand.default),
)


def size_key(size: Any) -> Hashable:
    size = value(size) if isinstance(size, Node) else size
    if not isinstance(size, torch.SymInt | torch.SymFloat):
        return size
    return size.node.pytype(size.node.expr) if size.node.expr.is_number else size.node.expr


@dataclass(frozen=True)
class Slice:
    """Of the rows, seen as `[outer, length, inner]`, along the middle."""

    key: Hashable
    shape: tuple[Any, ...] = field(compare=False)
    bounds: tuple[Any, ...] = field(compare=False)  # the start, end and step


Slices = tuple[Slice, ...]


class Place(NamedTuple):
    slices: Slices
    axis: Any  # None in a tensor that is alike for all classes


class Root(NamedTuple):
    """Logits, before any slice."""

    node: Node
    axis: int


def is_one(size: Any) -> bool:
    return are_equal([size], [1])


def without(shape: Sequence[Any], axis: int | None) -> list[Any]:
    return [size for d, size in enumerate(shape) if d != axis]


def is_view(node: Node) -> bool:
    """Whether it has the elements of its operand, if perhaps in another order."""
    if node.target in (*SLICES, aten.expand.default):
        return are_equal([value(node).numel()], [value(source(node)).numel()])
    return node.target in RESHAPES or node.target is aten.permute.default


def axis_across(view: Any, axis: Any, backwards: bool = False) -> Any:
    """Where the classes are on the other side of a view. The rows must stay in order."""
    before, after = value(source(view)).shape, value(view).shape
    if view.target is aten.permute.default:
        order = [d % len(before) for d in view.args[1]]
        old = order[axis] if backwards and axis is not None else axis
        rows = [d for d in order if d != old and not is_one(before[d])]
        if rows != sorted(rows):
            raise Unsupported
        return old if backwards or axis is None else order.index(axis)
    if axis is None:
        return None
    own, other = (after, before) if backwards else (before, after)
    for d in range(len(other)):
        if are_equal(
            (own[axis], math.prod(own[axis + 1 :])), (other[d], math.prod(other[d + 1 :]))
        ):
            return d
    raise Unsupported


def slice_of(node: Node, axis: int | None) -> tuple[Slice, int | None]:
    """That which a slice takes or its gradient fills, and the axis of the classes in that part."""
    given, whole = arguments(node), value(source(node)).shape
    dim = given["dim"] % len(whole)
    if dim == axis:
        raise Unsupported
    if "index" in given:
        if not isinstance(index := given["index"], int):
            raise Unsupported
        bounds = index, index + 1 or sys.maxsize, 1
        part_axis = axis if axis is None else axis - (axis > dim)
    else:
        end = sys.maxsize if given["end"] is None else given["end"]
        bounds, part_axis = (given["start"] or 0, end, given["step"]), axis
    sizes = [1 if d == axis else size for d, size in enumerate(whole)]
    shape = math.prod(sizes[:dim]), sizes[dim], math.prod(sizes[dim + 1 :])
    return Slice(tuple(map(size_key, (*shape, *bounds))), shape, bounds), part_axis


@dataclass(frozen=True)
class Leaf:
    """A node that the algebra takes as it is."""

    key: Hashable
    node: Any = field(compare=False)  # or a size that varies
    place: Place = field(compare=False)
    shape: tuple[Any, ...] | None = field(compare=False)  # to which it must first be broadcast

    @property
    def is_number(self) -> bool:
        tensor = value(self.node) if isinstance(self.node, Node) else self.node
        return not isinstance(tensor, torch.Tensor) or is_one(tensor.numel())


class Leaves:
    """Finds the nodes that compute the same, as a forward and its backward often do."""

    def __init__(self) -> None:
        self._numbers: dict[Node, int] = {}
        self._known: dict[Hashable, int] = {}

    def _key(self, node: Node) -> Hashable:
        target: Any = node.target
        is_pointwise = is_aten_pointwise(target) and isinstance(value(node), torch.Tensor)
        if not (is_pointwise or target in _NUMBERED) or node.is_impure():
            return node
        tensors = [value(n) for n in node.all_input_nodes if isinstance(value(n), torch.Tensor)]
        is_flat = (is_pointwise or target is CAST) and all(
            is_one(t.numel()) or are_equal([t.numel()], [value(node).numel()]) for t in tensors
        )
        shapes = () if is_flat else [[*map(size_key, t.shape)] for t in (*tensors, value(node))]
        operands = torch.fx.map_arg((node.args, node.kwargs), lambda n: f"#{self.number(n)}")
        return target, repr(operands), repr(shapes)

    def number(self, node: Node) -> int:
        """Equal for nodes with the same elements in the same order."""
        while node.target in RESHAPES:
            node = source(node)
        if node not in self._numbers:
            is_size = isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat)
            key = size_key(node) if is_size else self._key(node)
            self._numbers[node] = self._known.setdefault(key, len(self._known))
        return self._numbers[node]

    def __call__(self, node: Any, place: Place, shape: Sequence[Any] | None = None) -> Leaf:
        found = value(node) if isinstance(node, Node) else node
        if not isinstance(found, torch.Tensor):
            return Leaf(size_key(found), node, Place((), None), None)
        if is_one(math.prod(without(found.shape, place.axis))):
            return Leaf((self.number(node),), node, Place((), place.axis), None)
        inner = None if place.axis is None else size_key(math.prod(found.shape[place.axis + 1 :]))
        spread = None if shape is None else tuple(map(size_key, (*shape, *found.shape)))
        key = self.number(node), place.slices, inner, spread
        return Leaf(key, node, place, None if shape is None else tuple(shape))
