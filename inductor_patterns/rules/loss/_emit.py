"""Builds the nodes of a plan: the kernels' operands, and the exits from the kernels' results."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from ...core import compat, nodes, sizes
from ...core.nodes import aten, is_backward, source, value
from . import _rows
from ._algebra import MASKS, Atom, Kind, Poly
from ._layers import Layer, Matrix, Use
from ._plan import Plan, is_size
from ._region import MEANS, Member, Root, reduced_axes
from ._rows import Leaf, Slices

# The kernels divide by a cap.
_LEAST_CAP = 1e-30


class Builder:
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

    def table(self, lines: Sequence[Node]) -> Node | None:
        lines = [self.call(aten.unsqueeze.default, line, 0) for line in lines]
        return self.call(aten.cat.default, lines) if len(lines) > 1 else next(iter(lines), None)

    def names_and_classes(self, stats: Sequence[Atom]) -> tuple[str, Node | None]:
        one_hots = [self.atom(stat.parts[1]) for stat in stats if stat.parts[1]]
        return " ".join(stat.parts[0] for stat in stats), self.table(one_hots)

    def gradients(self, gradients: dict[Atom, Poly]) -> tuple[str, Node | None, Node | None]:
        """As the kernels take them."""
        names, spikes = self.names_and_classes([*gradients])
        return names, self.table([*map(self.vector, gradients.values())]), spikes

    def live(self) -> Node | None:
        def holds(masks: Poly) -> Node:
            parts = map(self.atom, masks.atoms())
            return functools.reduce(
                functools.partial(self.call, aten.logical_and.default),
                parts,
                self.full([self.region.rows], True, torch.bool),
            )

        either = functools.partial(self.call, aten.logical_or.default)
        return functools.reduce(either, map(holds, self.plan.live)) if self.plan.live else None

    def row_options(self) -> tuple[Any, ...]:
        """The kernels' numbers, factors, share and live."""
        statistics, factors = self.plan.statistics, None
        of_teacher = (
            statistics.teacher.slope_and_cap if statistics.teacher else (Poly.of(1), Poly())
        )
        polys = *statistics.student.slope_and_cap, *of_teacher
        numbers = [poly.constant for poly in polys]
        if None in numbers:
            parts = [self.vector(poly, [1]) for poly in polys]
            parts[1::2] = (
                self.where(self.call(aten.ne.Scalar, cap, 0), cap, _LEAST_CAP)
                for cap in parts[1::2]
            )
            factors, numbers = (
                self.call(aten.cat.default, parts),
                [float(bool(poly)) for poly in polys],
            )
        share = statistics.share and self.full([self.region.rows], statistics.share)
        return [*numbers, *statistics.scales], factors, share, self.live()

    def other(self) -> Node | None:
        """The teacher's logits, or the weights."""
        statistics = self.plan.statistics
        if statistics.teacher:
            return self.as_rows(*self.region.roots[1])
        return self.weights(statistics.weights) if statistics.weights else None

    def _matrix(self, matrix: Matrix) -> Node:
        node = self.reshape(matrix.node, *value(matrix.node).shape[-2:])
        return self.call(aten.permute.default, node, [1, 0]) if matrix.is_transposed else node

    def layer(self, layer: Layer) -> list[Node]:
        x, *parameters = map(self._matrix, layer[:2])
        parameters += [self.reshape(layer.bias, value(layer.bias).numel())] if layer.bias else []
        classes = self.region.classes
        return [x] + [
            p
            if nodes.are_equal([value(p).size(0)], [classes])
            else self.call(aten.slice.Tensor, p, 0, 0, *self.sizes(classes))
            for p in parameters
        ]

    def kernel(self, op: Any, *args: Any) -> list[Node]:
        """Its results are small, or else are why it is there, so no checkpoint makes them again."""
        result = self.call(op, *args)
        result.meta.pop("recompute", None)
        return [self.call(operator.getitem, result, i) for i in range(len(value(result)))]

    def read_table(self, table: Node, stats: Sequence[Atom]) -> None:
        self.stats |= {s: self.call(aten.select.int, table, 0, i) for i, s in enumerate(stats)}

    def _exit(self, node: Node, member: Member, vector: Node) -> Node:
        result = self._sliced(vector, member.place.slices)
        if node in self.region.totals:
            x, axis = value(source(node)), self.region.members[source(node)].place.axis
            result = self.reshape(result, *(1 if d == axis else n for d, n in enumerate(x.shape)))
            op = aten.mean.dim if node.target in MEANS else aten.sum.dim_IntList
            result = self.call(op, result, reduced_axes(node))
        result = nodes.cast(self.reshape(result, *value(node).shape), value(node).dtype, self.call)
        # A program may edit what it is given.
        return self.call(aten.clone.default, result, memory_format=torch.contiguous_format)

    def exits(self, argmax: Node | None) -> dict[Node, Node]:
        """What replaces each of the forward's."""
        values = {n: self._exit(n, m, self.vector(m.poly)) for n, m in self.plan.values.items()}
        return values | {n: self._exit(n, m, argmax) for n, m in self.plan.winners.items()}  # type: ignore[arg-type]

    def gradient_exits(self, gradient: Root) -> dict[Node, Node]:
        found = {}
        for node in self.plan.gradient_exits:
            axis, shape = self.region.members[node].place.axis, value(node).shape
            inner = (
                math.prod(shape[axis + 1 :]),
                math.prod(value(gradient.node).shape[gradient.axis + 1 :]),
            )  # type: ignore[operator]
            result = gradient.node
            if not nodes.are_equal(inner[:1], inner[1:]):
                result = self.reshape(
                    self.as_rows(*gradient), *_rows.without(shape, axis), shape[axis]
                )  # type: ignore[index]
                order = [*range(len(shape) - 1)]
                order.insert(axis, len(shape) - 1)  # type: ignore[arg-type]
                result = self.call(aten.permute.default, result, order)
            found[node] = nodes.cast(self.reshape(result, *shape), value(node).dtype, self.call)
        return found

    def use(self, use: Use, gradient: Node) -> Node:
        """What replaces it, given the gradient in the shape of the layer's tensor."""
        result, like = gradient, value(use.node)
        result = self.call(aten.permute.default, result, [1, 0]) if use.is_transposed else result
        wanted = [like.numel()] if use.of == 2 else like.shape[-2:]
        if not nodes.has_shape(result, wanted):
            extra = self.sizes(*(a - b for a, b in zip(wanted, value(result).shape, strict=True)))
            result = self.call(
                aten.constant_pad_nd.default, result, [n for e in extra[::-1] for n in (0, e)]
            )
        return nodes.cast(self.reshape(result, *like.shape), like.dtype, self.call)


def builders(plan: Plan) -> tuple[Builder, Builder]:
    """Of the forward and of the backward, which share the statistics."""
    forward = Builder(plan, min(plan.values))
    backward = Builder(plan, min(plan.gradient_exits or plan.values))
    backward.stats = forward.stats
    return forward, backward


def finish(builder: Builder, replacements: dict[Node, Node]) -> None:
    plan, graph = builder.plan, builder.plan.root.node.graph
    # No tensor of the region may stay for the sake of its sizes.
    for node in [n for n in graph.nodes if is_size(n) and n in plan.needed]:
        origin = source(node)
        if origin in plan.region.members or origin not in plan.needed or origin in replacements:
            size = sizes.as_argument(value(node), builder.call, node)
            if isinstance(size, Node) and size is not node:
                replacements[node] = size
    for old, new in replacements.items():
        # Nothing but a view can tell the strides of a gradient.
        is_free = is_size(old) or (is_backward(old) and not any(map(nodes.is_view, old.users)))
        old.replace_all_uses_with(new if is_free else nodes.in_layout_of(old, new))
    compat.stable_topological_sort(graph)
    graph.eliminate_dead_code()
    nodes.move_to_forward(graph)
