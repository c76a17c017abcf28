"""Builds the nodes that compute a polynomial for each row of the logits."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from ...core import nodes, sizes
from ...core.nodes import aten, value
from . import _rows
from ._algebra import MASKS, Atom, Kind, Poly
from ._plan import Plan
from ._rows import Leaf, Slices


class Vectors:
    """Adds nodes to the pass of `place`. A *vector* has an element for each row of the logits."""

    def __init__(self, plan: Plan, place: Node) -> None:
        self.plan, self.region, self._place = plan, plan.region, place
        self.call = nodes.caller_before(place)
        self.stats: dict[Atom, Node] = {}  # the vector of each
        self._vectors: dict[Atom, Any] = {}

    def sizes(self, *shape: Any) -> list[Any]:
        return [sizes.as_argument(size, self.call, self._place) for size in shape]

    def reshape(self, node: Node, *shape: Any) -> Node:
        if nodes.has_shape(node, shape):
            return node
        return self.call(aten.reshape.default, node, self.sizes(*shape))

    def full(self, shape: Sequence[Any], fill: Any, dtype: torch.dtype | None = None) -> Node:
        options = {"dtype": dtype or self.region.dtype, "device": value(self.plan.root.node).device}
        return self.call(aten.full.default, self.sizes(*shape), fill, **options)

    def where(self, mask: Node, node: Node, otherwise: Any = 0) -> Node:
        return self.call(aten.where.self, mask, node, self.full([], otherwise, value(node).dtype))

    def as_rows(self, node: Node, axis: int) -> Node:
        shape = value(node).shape
        if axis != len(shape) - 1:
            node = self.call(
                aten.permute.default, node, [*_rows.without(range(len(shape)), axis), axis]
            )
        return self.reshape(node, math.prod(_rows.without(shape, axis)), shape[axis])

    def _unsliced(self, part: Node, slices: Slices) -> Node:
        """With zeros in the rows that are cut off."""
        rest = value(part).shape[1:]
        for cut in reversed(slices):
            zeros, bounds = (
                self.full([*cut.shape, *rest], 0, value(part).dtype),
                self.sizes(*cut.bounds),
            )
            shape = value(self.call(aten.slice.Tensor, zeros, 1, *bounds)).shape
            part = self.call(
                aten.slice_scatter.default, zeros, self.reshape(part, *shape), 1, *bounds
            )
        return self.reshape(part, self.region.rows, *rest)

    def _sliced(self, vector: Node, slices: Slices) -> Node:
        for cut in slices:
            vector = self.call(
                aten.slice.Tensor, self.reshape(vector, *cut.shape), 1, *self.sizes(*cut.bounds)
            )
        return vector

    def _leaf(self, leaf: Leaf) -> Any:
        """A number or a vector, or for weights one row or all of them."""
        node, axis = leaf.node, leaf.place.axis
        if not isinstance(node, Node):
            return self.sizes(node)[0]
        if leaf.is_number:
            return self.reshape(node) if isinstance(value(node), torch.Tensor) else node
        if leaf.shape:
            axis = axis if axis is None else axis + len(leaf.shape) - value(node).dim()
            node = self.call(aten.expand.default, node, self.sizes(*leaf.shape))
        if axis is None:
            return self._unsliced(self.reshape(node, value(node).numel()), leaf.place.slices)
        node = self.as_rows(node, axis)
        return (
            node
            if _rows.is_one(value(node).size(0)) and not leaf.place.slices
            else self._unsliced(node, leaf.place.slices)
        )

    def _for_each_row(self, node: Node) -> Node:
        rows = [self.region.rows, *value(node).shape[1:]]
        return (
            node
            if nodes.has_shape(node, rows)
            else self.call(aten.expand.default, node, self.sizes(*rows))
        )

    def _is_in_range(self, index: Node) -> Node:
        below = self.call(aten.lt.Scalar, index, *self.sizes(self.region.classes))
        return self.call(aten.logical_and.default, self.call(aten.ge.Scalar, index, 0), below)

    def _index(self, leaf: Leaf) -> Node:
        return self._for_each_row(nodes.cast(self._leaf(leaf), torch.int64, self.call))

    def weights(self, product: Any) -> Node:
        parts = [(self._leaf(atom.parts[0]), power) for atom, power in product]
        dtype = value(parts[0][0]).dtype
        is_plain = (
            dtype.is_floating_point
            and torch.promote_types(dtype, torch.float32) == self.region.dtype
        )
        if len(parts) == 1 and parts[0][1] == 1 and is_plain:
            return parts[0][0]
        wide = (
            nodes.cast(part, self.region.dtype, self.call)
            for part, power in parts
            for _ in range(power)
        )
        return functools.reduce(functools.partial(self.call, aten.mul.Tensor), wide)

    def _build(self, atom: Atom) -> Any:
        call, kind, (first, *rest) = self.call, atom.kind, atom.parts
        if kind is Kind.ONE_HOT:
            index = self._index(first)
            if rest[0] == "wraps":
                wrapped = call(aten.add.Tensor, index, *self.sizes(self.region.classes))
                return call(aten.where.self, call(aten.lt.Scalar, index, 0), wrapped, index)
            return self.where(self._is_in_range(index), index) if rest[0] == "is masked" else index
        if kind is Kind.IN_RANGE:
            return self._is_in_range(self._index(first))
        if kind is Kind.MASK:
            return (
                call(aten.logical_not.default, self._leaf(first)) if rest[0] else self._leaf(first)
            )
        if kind is Kind.KEPT:
            ones = self._sliced(self.full([self.region.rows], True, torch.bool), first)
            return self._unsliced(self.reshape(ones, value(ones).numel()), first)
        if kind is Kind.EXP:
            return call(aten.exp.default, self.vector(first))
        if kind is Kind.SUM_OF_WEIGHTS:
            weights = nodes.cast(self.weights(first.only_term()[0]), self.region.dtype, call)
            return call(aten.sum.dim_IntList, weights, [1])
        if kind is Kind.WEIGHT_AT:
            index = call(aten.unsqueeze.default, self.atom(rest[0]), 1)
            found = call(
                aten.gather.default, self._for_each_row(self._leaf(first.parts[0])), 1, index
            )
            return nodes.cast(self.reshape(found, self.region.rows), self.region.dtype, call)
        found = self._leaf(first)
        is_tensor = isinstance(found, Node) and isinstance(value(found), torch.Tensor)
        return nodes.cast(found, self.region.dtype, call) if is_tensor else found

    def atom(self, atom: Atom) -> Any:
        if atom.kind is Kind.STAT:
            return self.stats[atom]
        if atom not in self._vectors:
            self._vectors[atom] = self._build(atom)
        return self._vectors[atom]

    def vector(self, poly: Poly, shape: Sequence[Any] | None = None) -> Node:
        """A polynomial of numbers alone may be given another shape."""
        shape, terms = [self.region.rows] if shape is None else shape, []
        for monomial, number in poly.terms.items():
            term = self.full(shape, number)
            for atom, power in sorted(monomial, key=lambda factor: factor[0].kind in MASKS):
                if atom.kind in MASKS:
                    term = self.where(self.atom(atom), term)
                for _ in range(0 if atom.kind in MASKS else abs(power)):
                    term = self.call(
                        aten.mul.Tensor if power > 0 else aten.div.Tensor, term, self.atom(atom)
                    )
            terms.append(term)
        add = functools.partial(self.call, aten.add.Tensor)
        return functools.reduce(add, terms) if terms else self.full(shape, 0)
