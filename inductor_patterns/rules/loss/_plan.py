"""Works out the statistics, and their gradients, that can replace a region."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ...core import nodes
from ...core.nodes import is_backward, value
from ...cost import fusion
from . import _roots
from ._algebra import CLASS_WISE, Atom, Kind, Poly, Unsupported
from ._exits import Exits, after, leaf_nodes
from ._reader import Member
from ._region import Region
from ._rows import Root
from ._statistics import Statistics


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


def _nested_atoms(poly: Poly) -> Iterator[Atom]:
    for atom in poly.atoms():
        yield atom
        for part in (part for part in atom.parts if isinstance(part, Atom | Poly)):
            yield from _nested_atoms(Poly.of(part))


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


def _plan_with(region: Region, exits: Exits, statistics: Statistics) -> Plan:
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
        exits = Exits(region)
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
    if greedy and (other := _roots.teacher(alone)):
        is_alike = torch.promote_types(value(other.node).dtype, torch.float32) == alone.dtype
        is_alike &= nodes.are_equal([value(other.node).size(other.axis)], [alone.classes])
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
