"""Reads what a joint graph does with some logits, forward and backward, as polynomials.

A node is a *member* if it is made from the logits in a way that the algebra follows. A member that
the rest of the graph reads is an *exit*, and replacing the exits replaces the region.
"""

import heapq
import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from ...core import nodes
from ...core.nodes import aten, has_shape, is_backward, source, value
from . import _idioms, _rows
from ._algebra import Kind, Unsupported
from ._reader import MEANS, MOST_TERMS, SUMS, Member, Reader, name_of, reduced_axes
from ._rows import SLICES, UNSLICES, Place, Root


class Region(Reader):
    """Unless it is `greedy`, it leaves alone the sums and maxima of the logits themselves."""

    def __init__(self, roots: Sequence[Root], greedy: bool) -> None:
        super().__init__(value(roots[0].node), roots[0].axis)
        self.roots, self.is_greedy = roots, greedy
        self.members = {
            root.node: Member(Place((), root.axis), self.algebra(Kind.LOGITS, root.node, None))
            for root in roots
        }
        # These are exits or nothing: a reduction over rows too, and the position of a maximum.
        self.totals: dict[Node, Member] = {}
        self.winners: dict[Node, Member] = {}
        self._sweep()

    def _sweep(self) -> None:
        seen = {user for root in self.roots for user in root.node.users}
        heapq.heapify(todo := list(seen))
        while todo:
            node = heapq.heappop(todo)
            try:
                member = None if node in self.members else self._follow(node)
            except Unsupported:
                continue
            if member and len(member.poly.terms) <= MOST_TERMS:
                self.members[node] = member
            if node in self.members or node.target is aten.max.dim:  # whose items are members
                for user in node.users.keys() - seen:
                    heapq.heappush(todo, user)
                    seen.add(user)

    def _follow(self, node: Any) -> Member | None:
        if node.target is operator.getitem and source(node).target is aten.max.dim:
            return self._extremum(node, source(node), is_position=node.args[1] == 1)
        inside = [n for n in node.all_input_nodes if n in self.members]
        if not inside or not isinstance(node.meta.get("val"), Tensor):
            return None
        first = next((n for n in inside if self.members[n].place.axis is not None), inside[0])
        place, poly = self.members[first]
        if node.target is aten.argmax.default:
            return self._extremum(node, node, is_position=True)
        if not self._is_precise_enough(node):
            return None
        if _rows.is_view(node) and first is source(node):
            return Member(Place(place.slices, _rows.axis_across(node, place.axis)), poly)
        if place.axis is None:
            return self._follow_rows(node, inside)
        if node.target in SLICES:
            cut, axis = _rows.slice_of(node, place.axis)
            return Member(Place((*place.slices, cut), axis), poly)
        if node.target in UNSLICES and place.slices:
            is_select = node.target is aten.select_scatter.default
            dim = nodes.arguments(node)["dim"] % value(node).dim()
            whole = Place(place.slices[:-1], place.axis + (is_select and dim <= place.axis))
            return Member(whole, self._evaluate(node, whole))
        if node.target is aten.amax.default:
            return self._extremum(node, node, is_position=False)
        if node.target in (*SUMS, *MEANS, aten.gather.default, aten.index.Tensor):
            return self._reduce(node) if first is source(node) else None
        return (
            Member(place, self._evaluate(node, place))
            if has_shape(node, value(first).shape)
            else None
        )

    def _is_precise_enough(self, node: Node) -> bool:
        tensor = value(node)
        is_float = tensor.is_floating_point() and 1 < tensor.itemsize <= self.dtype.itemsize
        return is_float and not (
            nodes.must_round(tensor) and not _rows.is_view(node) and node.target not in SLICES
        )

    def _follow_rows(self, node: Node, inside: list[Node]) -> Member | None:
        """Only so far that shifts cancel. The rest of the user's formula stays as it is."""
        place = self.members[inside[0]].place
        if not has_shape(node, value(inside[0]).shape) or node.target in (*SUMS, *UNSLICES):
            return None
        poly = self._evaluate(node, place)
        known = {atom for n in inside for atom in self.members[n].poly.atoms()}
        new = {*poly.atoms()} - known - {*self.algebra.classes.atoms()}
        is_new = any(atom.kind is not Kind.EXP for atom in new)
        may_grow = any(map(is_backward, inside))
        return Member(place, poly) if may_grow or not (is_new or name_of(node) == "exp") else None

    def _extremum(self, node: Node, reduction: Node, is_position: bool) -> Member | None:
        place, poly = self.members[source(reduction)]
        if reduced_axes(reduction) != [place.axis]:
            return None
        rows = Place(place.slices, None)
        if is_position and self.is_greedy:
            is_probability = len(poly.terms) == 1 and poly.atoms(Kind.PROBS)
            self.winners[node] = Member(rows, self.algebra.log(poly) if is_probability else poly)
        if is_position:
            return None
        logits, scale, rest = self.algebra.affine(poly)
        return Member(rows, self.algebra(Kind.MAX, logits, scale) + rest)

    def _reduce(self, node: Node) -> Member | None:
        (place, poly), shape = self.members[x := source(node)], value(x).shape
        axis: Any = place.axis
        if node.target is aten.index.Tensor:
            poly *= self._one_hot(_idioms.class_index(node.args[1], shape, axis), place, "wraps")
        elif node.target is aten.gather.default:
            poly *= self._one_hot_by_axis(node, place)
        elif axis not in reduced_axes(node) or not (
            self.is_greedy or is_backward(node) or poly.atoms(Kind.PROBS, Kind.LOGSUMEXP)
        ):
            return None
        total = self.algebra.sum(poly) / (self.algebra.classes if node.target in MEANS else 1)
        member = Member(Place(place.slices, None), total)
        if node.target in (*SUMS, *MEANS) and reduced_axes(node) != [axis]:
            self.totals[node] = member
            return None
        return member
