"""Finds some logits' region, its exits, and the statistics and gradients that replace them."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ...core import nodes
from ...core.nodes import CAST, aten, has_shape, hint, is_backward, source, value
from ...cost import fusion
from . import _idioms, _rows
from ._algebra import CLASS_WISE, Atom, Kind, Poly, Unsupported
from ._region import Member, Region, Root, reduced_axes
from ._rows import Leaf, Place
from ._statistics import Statistics

_OF_SOFTMAX = Kind.PROBS, Kind.LOGSUMEXP, Kind.LOG_MIXTURE, Kind.SUM, Kind.EXP
_SCALINGS = aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar
_CHEAP_IN_BACKWARD = *_SCALINGS, *_rows.UNSLICES, CAST, aten.add.Tensor, aten.where.self


@dataclass
class Plan:
    region: Region
    statistics: Statistics
    values: dict[Node, Member]  # the exits with a number for each row, written in statistics
    winners: dict[Node, Member]
    gradient_exits: list[Node]  # they are all the same, but for their shapes
    gradients: dict[Atom, Poly]  # of the statistics
    leaks: set[Node]  # the members that Inductor must still compute
    needed: set[Node]  # all that stays
    live: list[Poly]  # products of masks, of which one holds in every row that matters

    @property
    def root(self) -> Root:
        return self.region.roots[0]

    @property
    def stats(self) -> list[Atom]:
        polys = *(member.poly for member in self.values.values()), *self.gradients.values()
        return [*dict.fromkeys(atom for poly in polys for atom in poly.atoms(Kind.STAT))]

    def leaks_of(self, logits: Atom) -> bool:
        root, members = logits.parts[0], self.region.members
        return any(
            z.parts[0] is root for n in self.leaks for z in members[n].poly.atoms(Kind.LOGITS)
        )


def _step_back(root: Root) -> Root | None:
    """To what the logits are made from, by a step that the kernels can take themselves."""
    node, axis = root
    if node.op != "call_function" or not node.all_input_nodes:
        return None
    origin = source(node)
    if nodes.must_round(value(node)) and node.target in (*_SCALINGS, aten.tanh.default):
        return None
    if _rows.is_view(node):
        return Root(origin, _rows.axis_across(node, axis, backwards=True))  # type: ignore[arg-type]
    if node.target in _rows.SLICES:
        if any(n.target is aten.constant_pad_nd.default for n in origin.all_input_nodes):
            return None  # it undoes Inductor's padding of a matmul
        dim = nodes.arguments(node)["dim"] % value(origin).dim()
        axis += node.target is aten.select.int and dim <= axis
        return Root(origin, axis) if dim != axis else None
    if node.target in _SCALINGS:
        whole, number = sorted(node.args, key=lambda arg: not _is_like(arg, node))
        is_number = not isinstance(number, Node) or _rows.is_one(
            getattr(value(number), "numel", lambda: 1)()
        )
        is_first = whole is node.args[0] or node.target in _SCALINGS[:2]
        return Root(whole, axis) if is_number and is_first and _is_like(whole, node) else None  # type: ignore[arg-type]
    is_widening = node.target is CAST and nodes.before_widening(node) is origin
    return Root(origin, axis) if is_widening or node.target is aten.tanh.default else None


def _is_like(operand: Any, node: Node) -> bool:
    return nodes.has_kernel(operand) and has_shape(operand, value(node).shape)


def _path(amax: Node) -> list[Root]:
    """From the earliest tensor that can stand for the logits of a softmax."""
    path = [Root(source(amax), reduced_axes(amax)[0])]
    try:
        while (earlier := _step_back(path[0])) and nodes.has_kernel(earlier.node):
            path.insert(0, earlier)
    except Unsupported:
        pass
    return path


def is_anchor(amax: Node) -> bool:
    """Whether it may be the max of a softmax that a forward takes."""
    x = source(amax)
    if not nodes.has_kernel(x) or is_backward(amax) or len(reduced_axes(amax)) != 1:
        return False
    classes = hint(value(x).size(reduced_axes(amax)[0]))
    return (
        value(x).dim() > 1 and classes is not None and classes > 1 and hint(value(x).numel()) != 0
    )


def roots(amax: Node) -> list[Root]:
    """The earliest, and then those past each step that not every kernel can take."""
    path = _path(amax)

    def is_hard(node: Node) -> bool:
        scales = node.target in _SCALINGS and sum(_idioms.number(n) is None for n in node.args) > 1
        return scales or node.target is aten.tanh.default

    return [root for root in path if root is path[0] or is_hard(root.node)]


def _teacher(region: Region) -> Root | None:
    """Other logits, whose softmax meets that of the region."""
    elements = value(region.roots[0].node).numel()
    todo = [n for member in region.members for n in (*member.users, *member.all_input_nodes)]
    seen = {*region.members, *region.roots[0].node.all_input_nodes}
    while todo:
        node = todo.pop()
        if node in seen or is_backward(node) or not nodes.has_kernel(node):
            continue
        seen.add(node)
        for shift in node.all_input_nodes:
            is_new = shift.target is aten.amax.default and source(shift) not in region.members
            if is_new and is_anchor(shift):
                root = _path(shift)[0]
                if root.node not in region.members and nodes.are_equal(
                    [value(root.node).numel()], [elements]
                ):
                    return root
        if not fusion.is_opaque(node) and not fusion.is_reduction(node):
            todo += node.all_input_nodes
    return None


def leaves(poly: Poly) -> Iterator[Leaf]:
    for atom in poly.atoms():
        for part in atom.parts:
            if isinstance(part, Leaf):
                yield part
            elif isinstance(part, Atom | Poly):
                yield from leaves(Poly.of(part))


def leaf_nodes(*polys: Poly) -> list[Node]:
    return [leaf.node for poly in polys for leaf in leaves(poly) if isinstance(leaf.node, Node)]


def _nested_atoms(poly: Poly) -> Iterator[Atom]:
    for atom in poly.atoms():
        yield atom
        for part in (part for part in atom.parts if isinstance(part, Atom | Poly)):
            yield from _nested_atoms(Poly.of(part))


def is_size(node: Node) -> bool:
    return node.target in (aten.sym_size.int, aten.sym_numel.default)


def after(roots: Any) -> set[Node]:
    """The nodes that need the values of these."""
    return nodes.descendants(roots, lambda node: not is_size(node))


class _Exits:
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
            if users[0].target is aten.where.self and (a is node) != (b is node):
                if has_shape(users[0], value(node).shape):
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


def _choices(region: Region, polys: list[Poly]) -> Iterator[Statistics]:
    atoms = dict.fromkeys(atom for poly in polys for atom in _nested_atoms(poly))
    sides = [
        [a for a in atoms if a.kind is Kind.PROBS and a.parts[0].parts[0] is root.node]
        for root in region.roots
    ]
    teachers: list[Any] = sides[1] if len(sides) > 1 else [None]
    if len(teachers) == 1 and len({probs.parts[0] for probs in sides[0]}) == 1:
        for p, s in itertools.product(sides[0], repeat=2):
            if {p, s} == {*sides[0]}:
                yield Statistics(region.algebra, p, s, teachers[0])


def _plan_with(region: Region, exits: _Exits, statistics: Statistics) -> Plan:
    values = {n: Member(place, statistics(poly)) for n, (place, poly) in exits.values.items()}
    gradients = statistics.gradients(next(iter(exits.gradients.values()), Poly()))
    for _, poly in exits.winners.values():
        logits, scale, _ = region.algebra.affine(poly)
        if logits is not statistics.student.logits or not statistics.student.scale(scale):
            raise Unsupported
    polys = *(member.poly for member in values.values()), *gradients.values()
    if any(poly.atoms(*CLASS_WISE) for poly in polys):
        raise Unsupported

    late = after([*values, *exits.winners, *exits.gradients])
    live = exits.live([*gradients.values()], late)
    found = values, exits.winners, [*exits.gradients], gradients, exits.leaks, exits.needed, live
    plan = Plan(region, statistics, *found)
    sides = filter(None, (statistics.student, statistics.teacher))
    given = [poly for keys in sides for poly in keys.slope_and_cap]
    given += [Poly.of(statistics.weights or ()), *map(Poly.of, plan.stats)]
    # As when the targets are the logits' own argmax.
    if late.intersection((*leaf_nodes(*given), *(root.node for root in region.roots))):
        raise Unsupported
    return plan


def _plan(region: Region) -> Plan | None:
    """The one of the fewest terms, in which the most has cancelled."""
    plans = []
    try:
        exits = _Exits(region)
        if len({poly.key for poly in exits.gradients.values()}) > 1 or not exits.values:
            return None
        polys = [*(member.poly for member in exits.values.values()), *exits.gradients.values()]
        for statistics in _choices(region, polys):
            try:
                plans.append(_plan_with(region, exits, statistics))
            except Unsupported:
                continue
    except Unsupported:
        return None
    return min(plans, key=lambda plan: len(plan.stats) + len(plan.gradients), default=None)


def _feeds_a_matmul(region: Region) -> bool:
    """As attention does. That is worth knowing early, since a model has many of those."""
    return any(
        member.place.axis is not None
        and not is_backward(node)
        and member.poly.atoms(Kind.PROBS)
        and any(map(fusion.is_opaque, node.users))
        for node, member in region.members.items()
    )


def plans(root: Root, greedy: bool) -> Iterator[Plan]:
    """First with any teacher, and then with its probabilities as weights."""
    alone = Region([root], greedy)
    if _feeds_a_matmul(alone):
        return
    regions: list[Any] = [[root]]
    if greedy and (other := _teacher(alone)):
        is_alike = torch.promote_types(value(other.node).dtype, torch.float32) == alone.dtype
        regions = [[root, other], [other, root], [root]] if is_alike else regions
    for sides in regions:
        if plan := _plan(Region(sides, greedy) if len(sides) > 1 else alone):
            yield plan


def late_factor(plan: Plan, may_differ_by_row: bool) -> Poly | None:
    """If the forward knows the gradients of the statistics up to one factor, that factor."""
    placeholders = plan.root.node.graph.find_nodes(op="placeholder")
    late = after([*filter(nodes.is_tangent, placeholders), *plan.values, *plan.winners])

    def is_late(atom: Atom) -> bool:
        own = Poly.of(atom)
        return bool(own.atoms(Kind.STAT)) or not late.isdisjoint(leaf_nodes(own))

    factors = {factor for poly in plan.gradients.values() for factor in poly.split(is_late)}
    if len(factors) != 1 or late.intersection(leaf_nodes(*map(Poly.of, plan.gradients))):
        return None
    factor = Poly.of(*factors)
    return factor if factor.is_number or may_differ_by_row else None
