"""Writes a node of the joint graph as a polynomial, as far back as the algebra can follow it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ...core import nodes
from ...core.nodes import CAST, are_equal, aten, has_shape, is_backward, source, value
from . import _idioms, _rows
from ._algebra import CLASS_WISE, Kind, Poly, Unsupported
from ._rows import UNSLICES, Leaf, Place, is_one, without
from ._softmax import Algebra

SUMS = aten.sum.dim_IntList, aten.sum.default
MEANS = aten.mean.dim, aten.mean.default
MOST_TERMS = 48
# The logarithm of any probability that is not 0 lies above this.
_BELOW_EVERY_LOG = -1000

Operand = Callable[[Any], Poly]


class Member(NamedTuple):
    place: Place
    poly: Poly


def name_of(node: Any) -> str:
    packet = getattr(node.target, "overloadpacket", None)
    return packet.__name__ if packet and node.target.namespace in ("aten", "prims") else ""


def reduced_axes(node: Node) -> list[int]:
    return nodes.axes(nodes.arguments(node).get("dim"), source(node))


class Reader:
    """The nodes in `members` are known, and the rest are read backwards from their users."""

    def __init__(self, logits: Tensor, axis: int) -> None:
        self.device, self.dtype = logits.device, torch.promote_types(logits.dtype, torch.float32)
        self.classes, self.rows = logits.size(axis), math.prod(without(logits.shape, axis))
        self.algebra, self.leaves = Algebra(torch.finfo(self.dtype).eps), _rows.Leaves()
        self.algebra.classes = self._number(self.classes)
        self.members: dict[Node, Member] = {}
        self._read_before: dict[tuple[Node, Place], Poly] = {}
        self._comparisons: dict[Any, Leaf] = {}

    def _one_hot(self, index: Node | None, place: Place, bad_index: str) -> Poly:
        if index is None or value(index).device != self.device:
            raise Unsupported
        return self.algebra(Kind.ONE_HOT, self.leaves(index, Place(place.slices, None)), bad_index)

    def _one_hot_by_axis(self, node: Any, place: Place) -> Poly:
        """That of a gather or a scatter."""
        x, dim, index = node.args[:3]
        one_each = [1 if d == place.axis else size for d, size in enumerate(value(x).shape)]
        if dim % value(x).dim() != place.axis or not has_shape(index, one_each):
            raise Unsupported
        # Before 2.13, stock's compiled code counts a negative index from the end.
        return self._one_hot(index, place, "wraps" if torch.__version__ < "2.13" else "raises")

    def _number(self, number: Any) -> Poly:
        known = _rows.size_key(number)
        if isinstance(known, int | float):
            return Poly.of(known)
        return self.algebra(Kind.VALUE, self.leaves(number, Place((), None)))

    def _placed(self, node: Node, shape: Sequence[Any], place: Place) -> Leaf:
        """An operand of a pointwise op of that shape."""
        while node.target is aten.expand.default and node not in self.members:
            node = source(node)
        own = [1] * (len(shape) - value(node).dim()) + [*value(node).shape]
        has_classes = place.axis is not None and not is_one(own[place.axis])
        axis = place.axis - len(shape) + value(node).dim() if has_classes else None
        rows = without(own, place.axis)
        is_plain = are_equal(rows, without(shape, place.axis)) or is_one(math.prod(rows))
        spread = [size if has_classes or d != place.axis else 1 for d, size in enumerate(shape)]
        return self.leaves(node, Place(place.slices, axis), None if is_plain else spread)

    def _atom(self, leaf: Leaf) -> Poly:
        if leaf.place.axis is not None:
            return self.algebra(Kind.WEIGHTS, leaf)
        return self.algebra(Kind.SIGN if _idioms.is_sign(leaf.node) else Kind.VALUE, leaf)

    def _operand(self, node: Any, shape: Sequence[Any], place: Place) -> Poly:
        if (constant := _idioms.number(node)) is not None:
            return Poly.of(constant)
        if not isinstance(value(node), Tensor):
            return self._number(node)
        leaf = self._placed(node, shape, place)
        return (
            self._atom(leaf)
            if leaf.shape
            else self._read(leaf.node, leaf.place._replace(slices=place.slices))
        )

    def _read(self, node: Node, place: Place) -> Poly:
        """Any node, as far back as the algebra follows it."""
        if node in self.members and self.members[node].place == place:
            return self.members[node].poly
        if (node, place) not in self._read_before:
            try:
                poly = self._evaluate(node, place) if self._may_look_into(node, place) else None
            except Unsupported:
                poly = None
            if poly is None or not self._is_simple(poly, node, place):
                poly = self._atom(self.leaves(node, place))
            self._read_before[node, place] = poly
        return self._read_before[node, place]

    def _may_look_into(self, node: Node, place: Place) -> bool:
        if (
            node in self.members
            or node.op != "call_function"
            or not value(node).is_floating_point()
        ):
            return False
        if node.target is CAST and place.axis is not None and not is_backward(node):
            is_wider = value(source(node)).itemsize > value(node).itemsize
            return (
                not (is_wider and value(source(node)).is_floating_point())
                or source(node).target is aten.where.self
            )
        return not nodes.must_round(value(node))

    def _is_simple(self, poly: Poly, node: Node, place: Place) -> bool:
        """Multiplied out, a difference would lose digits, and given tensors would each be read."""
        if len(poly.terms) <= 1 or len(poly.terms) > MOST_TERMS:
            return len(poly.terms) <= 1
        if place.axis is None:
            return is_backward(node) or _rows.is_view(node)
        return (
            is_backward(node) or sum(map(bool, poly.split(lambda a: a.kind is Kind.WEIGHTS))) <= 1
        )

    def _evaluate(self, node: Any, place: Place) -> Poly:
        shape, name = value(node).shape, name_of(node)
        if (constant := _idioms.number(node)) is not None:
            return Poly.of(constant)
        if _rows.is_view(node):
            axis = _rows.axis_across(node, place.axis, backwards=True)
            return self._read(source(node), Place(place.slices, axis))
        is_of_rows = node.target in UNSLICES and place.axis is None
        if is_of_rows and are_equal([value(node.args[1]).numel()], [value(node).numel()]):
            return self._read(node.args[1], place)
        if node.target in UNSLICES and _idioms.number(node.args[0]) == 0:
            cut, axis = _rows.slice_of(node, place.axis)
            inner = Place((*place.slices, cut), axis)
            part = self._operand(node.args[1], value(node.args[1]).shape, inner)
            return part * self.algebra(Kind.KEPT, inner.slices)
        if place.axis is None and node.target is aten.sum.dim_IntList and is_backward(node):
            return self._sum_of_gradient(node, place)
        if place.axis is not None:
            if name in ("scatter", "scatter_add", "index_put", "_unsafe_index_put"):
                return self._scattered(node, place)
            if node.target is aten.select.int:
                return self._item(source(node), node.args[1:], place)
            if pair := _idioms.logaddexp(node) or _idioms.logsumexp_of_two(node):
                a, b = (self.algebra.exp(self._operand(n, shape, place)) for n in pair)
                return self.algebra.log(a + b)
        if shifted := _idioms.shifted_either_way(node):
            return self._operand(shifted, shape, place)
        if name == "where":
            return self._where(node, place)
        if name == "convert_element_type" and not value(source(node)).is_floating_point():
            return self._indicator(nodes.before(node, CAST), shape, place, only_one_hot=True)
        return self._pointwise(node, lambda n: self._operand(n, shape, place), place.axis is None)

    def _pointwise(self, node: Any, operand: Operand, is_of_rows: bool) -> Poly:
        name, algebra = name_of(node), self.algebra
        if set(node.kwargs) - {"alpha"}:
            raise Unsupported
        if name in ("convert_element_type", "expand"):
            return operand(node.args[0])
        if name in ("mul", "div", "fma"):
            a, b, *added = map(operand, node.args)
            is_scaling = a.constant is not None or b.constant is not None
            is_linear = is_scaling or any(
                is_backward(n) for n in node.all_input_nodes if n in self.members
            )
            if is_of_rows and max(len(a.terms), len(b.terms)) > 1 and not is_linear:
                raise Unsupported
            return sum(added, algebra.divide(a, b) if name == "div" else a * b)
        if name in ("add", "sub"):
            a, b = (
                operand(node.args[0]),
                operand(node.args[1]) * operand(node.kwargs.get("alpha", 1)),
            )
            total = a + b if name == "add" else a - b
            tanhs = (z for z in total.atoms(Kind.LOGITS) if z.parts[1] is not None)
            slopes = (z for z in tanhs if not total - 1 + Poly.of(z) ** 2)
            return next((algebra(Kind.TANH_SLOPE, z) for z in slopes), total)
        if name in ("neg", "exp", "log", "reciprocal", "tanh", "clamp_min"):
            return getattr(self, f"_{name}")(*map(operand, node.args))
        raise Unsupported

    def _neg(self, poly: Poly) -> Poly:
        return -poly

    def _exp(self, poly: Poly) -> Poly:
        if poly.constant is None and not poly.atoms(*CLASS_WISE):
            raise Unsupported
        return self.algebra.exp(poly)

    def _log(self, poly: Poly) -> Poly:
        return self.algebra.log(poly)

    def _reciprocal(self, poly: Poly) -> Poly:
        return self.algebra.divide(Poly.of(1), poly)

    def _tanh(self, poly: Poly) -> Poly:
        logits, slope, rest = self.algebra.affine(poly)
        if rest or logits.parts[1] is not None:
            raise Unsupported
        return self.algebra(Kind.LOGITS, logits.parts[0], slope)

    def _is_above(self, poly: Poly, bound: Poly) -> Poly:
        """For a bound that only the logarithm of a probability of 0 is below."""
        if bound.constant is None or bound.constant > _BELOW_EVERY_LOG:
            raise Unsupported
        return self.algebra(Kind.NONZERO, self.algebra.probs_under(poly))

    def _clamp_min(self, poly: Poly, bound: Poly) -> Poly:
        is_above = self._is_above(poly, bound)
        return is_above * poly + (Poly.of(1) - is_above) * bound

    def _indicator(self, node: Any, shape: Any, place: Place, only_one_hot: bool = False) -> Poly:
        """A condition that differs from class to class, as 1 and 0."""
        name, args = name_of(node), node.args
        if name == "eq" and place.axis is not None and isinstance(args[1], Node):
            for classes, index in (args, args[::-1]):
                if _idioms.counts_along(classes, shape, place.axis):
                    leaf = self._placed(index, shape, place)
                    if leaf.place.axis is None and not value(index).is_floating_point():
                        return self.algebra(Kind.ONE_HOT, leaf, "is masked") * self.algebra(
                            Kind.IN_RANGE, leaf
                        )
        if only_one_hot or name not in ("bitwise_and", "eq", "ne", "le", "gt", "ge"):
            raise Unsupported
        if name == "bitwise_and":
            return self._indicator(args[0], shape, place) * self._indicator(args[1], shape, place)
        poly, bound = (self._operand(arg, shape, place) for arg in args)
        if name == "ge":
            return self._is_above(poly, bound)
        probs = poly.atoms(Kind.PROBS)
        if bound or len(probs) != 1 or poly - probs[0]:
            raise Unsupported
        nonzero = self.algebra(Kind.NONZERO, probs[0])
        return nonzero if name in ("ne", "gt") else Poly.of(1) - nonzero

    def mask(self, condition: Any, shape: Any, place: Place, negated: bool) -> Poly:
        """A condition that is alike for all classes."""
        leaf = self._placed(condition, shape, place)
        if leaf.place.axis is not None:
            raise Unsupported
        node = nodes.before(leaf.node, *_rows.RESHAPES)
        if not leaf.shape and name_of(node) in ("ne", "eq") and not isinstance(node.args[1], Node):
            # A loss tests for its ignored class both ways.
            key = self.leaves(node.args[0], leaf.place).key, node.args[1]
            first = self._comparisons.setdefault(key, leaf)
            negated ^= name_of(nodes.before(first.node, *_rows.RESHAPES)) != name_of(node)
            leaf = first
        return self.algebra(Kind.MASK, leaf, negated)

    def _where(self, node: Any, place: Place) -> Poly:
        shape, condition = value(node).shape, node.args[0]
        a, b = (self._operand(branch, shape, place) for branch in node.args[1:])
        # xlogy makes NaN of NaN, and 0 of a factor of 0, as the product does.
        if name_of(condition) == "isnan" and a.constant != a.constant:
            if self._operand(source(condition), shape, place).atoms(Kind.PROBS):
                return b
            raise Unsupported
        if name_of(condition) == "eq" and condition.args[1] == 0 and not a and b.atoms(Kind.LOGITS):
            factor = self._operand(source(condition), shape, place)
            is_of_rows = len(factor.terms) == 1 and not factor.atoms(*CLASS_WISE)
            if is_of_rows and all(set(factor.only_term()[0]) <= set(term) for term in b.terms):
                return b
        if self._placed(condition, shape, place).place.axis is not None:
            is_a = self._indicator(condition, shape, place)
            # Under a one-hot, the other branch may be infinite where it is not chosen.
            if is_a.atoms(Kind.ONE_HOT) and b.constant is None:
                raise Unsupported
            return is_a * a + (Poly.of(1) - is_a) * b
        if a and b:
            raise Unsupported
        return (a + b) * self.mask(condition, shape, place, negated=bool(b))

    def _scattered(self, node: Any, place: Place) -> Poly:
        shape: Any = value(node).shape
        axis = place.axis
        background = _idioms.number(node.args[0])
        if background is None or node.kwargs or len(node.args) > 4:
            raise Unsupported
        if "index_put" in name_of(node):
            index = _idioms.class_index(node.args[1], shape, axis)
            one_hot, adds = self._one_hot(index, place, "wraps"), node.args[3:] == (True,)
            values, rows = node.args[2], without(shape, axis)
        else:
            one_hot, adds = self._one_hot_by_axis(node, place), "add" in name_of(node)
            values, rows = node.args[3], [*value(node.args[2]).shape]
            if isinstance(values, Node) and not has_shape(values, rows):
                raise Unsupported
        spike = self._operand(values, rows, Place(place.slices, None)) - (0 if adds else background)
        return one_hot * spike + background

    def _sum_of_gradient(self, node: Node, place: Place) -> Poly:
        x, axes = source(node), reduced_axes(node)
        is_of_rows = are_equal([value(node).numel() * self.classes], [value(x).numel()])
        if len(axes) != 1 or not is_of_rows or is_one(value(node).numel()) != is_one(self.rows):
            raise Unsupported
        total = self.algebra.sum(self._read(x, Place(place.slices, axes[0])))
        if any(
            is_backward(a.parts[0].node)
            for s in total.atoms(Kind.SUM_OF_WEIGHTS)
            for a in s.parts[0].atoms()
        ):
            raise Unsupported
        return total

    def _item(self, node: Any, selection: Any, place: Place) -> Poly:
        """One of the two halves of a pointwise function of a stack."""
        if selection[0] != 0 or selection[1] not in (0, 1):
            raise Unsupported
        if not isinstance(node, Node):
            return Poly.of(node)
        if parts := _idioms.stacked(node):
            return self._read(parts[selection[1]], place)
        if node.target is aten.unsqueeze.default and node.args[1] == 0:
            if not are_equal([value(node).size(place.axis + 1)], [self.classes]):
                raise Unsupported
            return self._read(source(node), place)
        return self._pointwise(node, lambda n: self._item(n, selection, place), False)
