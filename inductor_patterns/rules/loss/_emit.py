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
from ._algebra import Atom, Poly
from ._exits import is_size
from ._layers import Layer, Matrix, Use
from ._plan import Plan
from ._reader import MEANS, Member, reduced_axes
from ._rows import Root
from ._vectors import Vectors

# The kernels divide by a cap.
_LEAST_CAP = 1e-30


class Builder(Vectors):
    """Adds nodes to one pass."""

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

    def exits(self, argmax: Any) -> dict[Node, Node]:
        """What replaces each of the forward's."""
        values = {n: self._exit(n, m, self.vector(m.poly)) for n, m in self.plan.values.items()}
        return values | {n: self._exit(n, m, argmax) for n, m in self.plan.winners.items()}

    def gradient_exits(self, gradient: Root) -> dict[Node, Node]:
        found = {}
        for node in self.plan.gradient_exits:
            axis, shape = self.region.members[node].place.axis, value(node).shape
            inner = (
                math.prod(shape[axis + 1 :]),
                math.prod(value(gradient.node).shape[gradient.axis + 1 :]),
            )
            result = gradient.node
            if not nodes.are_equal(inner[:1], inner[1:]):
                result = self.reshape(
                    self.as_rows(*gradient), *_rows.without(shape, axis), shape[axis]
                )
                order = [*range(len(shape) - 1)]
                order.insert(axis, len(shape) - 1)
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
