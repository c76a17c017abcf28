"""Finds the members of a region that the rest of the graph reads, and the rows that matter."""

from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from ...core import nodes
from ...core.nodes import CAST, aten, has_shape, is_backward, value
from ...cost import fusion
from . import _idioms, _rows
from ._algebra import Atom, Kind, Poly, Unsupported
from ._reader import Member
from ._region import Region
from ._roots import SCALINGS
from ._rows import Leaf, Place

_OF_SOFTMAX = Kind.PROBS, Kind.LOGSUMEXP, Kind.LOG_MIXTURE, Kind.SUM, Kind.EXP
_CHEAP_IN_BACKWARD = *SCALINGS, *_rows.UNSLICES, CAST, aten.add.Tensor, aten.where.self


def leaves(poly: Poly) -> Iterator[Leaf]:
    for atom in poly.atoms():
        for part in atom.parts:
            if isinstance(part, Leaf):
                yield part
            elif isinstance(part, Atom | Poly):
                yield from leaves(Poly.of(part))


def leaf_nodes(*polys: Poly) -> list[Node]:
    return [leaf.node for poly in polys for leaf in leaves(poly) if isinstance(leaf.node, Node)]


def is_size(node: Node) -> bool:
    return node.target in (aten.sym_size.int, aten.sym_numel.default)


def after(roots: Any) -> set[Node]:
    """The nodes that need the values of these."""
    return nodes.descendants(roots, lambda node: not is_size(node))


class Exits:
    """Walks back from the graph's results, as far as the region."""

    def __init__(self, region: Region) -> None:
        self._region, graph = region, region.roots[0].node.graph
        self._of_tangents = after(filter(nodes.is_tangent, graph.find_nodes(op="placeholder")))
        self.values: dict[Node, Member] = {}
        self.winners: dict[Node, Member] = {}
        self.gradients: dict[Node, Poly] = {}
        self.leaks: set[Node] = set()
        self.needed: set[Node] = set()
        todo = [node for node in graph.nodes if node.op != "placeholder" and node.is_impure()]
        while todo:
            if (node := todo.pop()) not in self.needed:
                self.needed.add(node)
                todo += () if is_size(node) else self._operands(node)

    def _as_gradient(self, node: Node, member: Member) -> Poly | None:
        if member.place.slices or not is_backward(node):
            return None
        poly = self._region.algebra.simplified(member.poly)
        for monomial in poly.by_class():
            atoms = [atom for atom, _ in monomial if atom.kind is not Kind.TANH_SLOPE]
            weights = [atom.parts[0].node for atom in atoms if atom.kind is Kind.WEIGHTS]
            has_probs = any(atom.kind is Kind.PROBS for atom in atoms)
            if weights and (len(weights) < len(atoms) or self._of_tangents.intersection(weights)):
                return None
            most = 1 + (has_probs and self._region.is_greedy)
            if not weights and (len(atoms) > most or any(power != 1 for _, power in monomial)):
                return None
        return poly if poly.atoms(Kind.PROBS) else None

    def _operands(self, node: Node) -> list[Node]:
        region = self._region
        if node in region.winners:
            self.winners[node] = region.winners[node]
            return []
        if (member := region.members.get(node) or region.totals.get(node)) is None:
            return node.all_input_nodes
        is_plain = not member.poly.atoms(*_OF_SOFTMAX)
        if member.place.axis is None and not is_backward(node):
            if is_plain and not region.is_greedy:
                return node.all_input_nodes
            self.values[node] = member
            return leaf_nodes(member.poly)
        if member.place.axis is None:
            # The gradient of a scale that trains has too few digits when made of statistics.
            if node in region.totals or fusion.is_reduction(node):
                raise Unsupported
            return node.all_input_nodes
        if gradient := self._as_gradient(node, member):
            self.gradients[node] = gradient
            return leaf_nodes(gradient)
        is_cheap = is_backward(node) and (_rows.is_view(node) or node.target in _CHEAP_IN_BACKWARD)
        if not (is_plain or is_cheap):
            raise Unsupported
        self.leaks.add(node)
        return node.all_input_nodes

    def _mask_on(self, node: Node, place: Place) -> Poly:
        """The rows in which anything is made of an exit."""
        users = [user for user in node.users if user in self.needed and not is_size(user)]
        if len(users) == 1 and node not in self._region.totals:
            condition, a, b = _idioms.operands(users[0], aten.where.self)
            is_branch = users[0].target is aten.where.self and (a is node) != (b is node)
            if is_branch and has_shape(users[0], value(node).shape):
                return self._region.mask(condition, value(node).shape, place, b is node)
        return Poly.of(1)

    def live(self, gradients: list[Poly], late: set[Node]) -> list[Poly]:
        found = {}
        for node, (place, _) in (self.values | self.winners).items():
            mask = self._mask_on(node, place)
            mask = Poly.of(1) if late.intersection(leaf_nodes(mask)) else mask
            mask *= self._region.algebra(Kind.KEPT, place.slices) if place.slices else 1
            found[mask.only_term()[0]] = mask
        terms = (set(term) for gradient in gradients for term in gradient.terms)
        has_no_other_rows = all(any(set(masks) <= term for masks in found) for term in terms)
        return [*found.values()] if has_no_other_rows and () not in found else []
