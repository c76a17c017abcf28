"""Finds the linear layer that makes some logits, and the ops that make its gradients from theirs.

Inductor may have padded any of the matmuls with zeros, and a user may have cut off some classes.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.fx import Node

from ...core import nodes
from ...core.nodes import are_equal, aten, has_shape, source, value
from . import _idioms, _rows
from ._algebra import Unsupported
from ._exits import is_size
from ._plan import Plan
from ._reader import SUMS, reduced_axes
from ._rows import Root

_PRODUCTS = aten.mm.default, aten.bmm.default
_PAD = aten.constant_pad_nd.default


class Matrix(NamedTuple):
    node: Node
    is_transposed: bool

    @property
    def T(self) -> "Matrix":
        return Matrix(self.node, not self.is_transposed)

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(value(self.node).shape[-2:])[:: -1 if self.is_transposed else 1]


class Layer(NamedTuple):
    x: Matrix
    weight: Matrix  # it may have more rows than there are classes
    bias: Node | None
    product: Node


class Use(NamedTuple):
    """A node that is one of the layer's gradients, perhaps with zeros after it."""

    node: Node
    of: int  # the input, the weight or the bias
    is_transposed: bool = False


def _pads_at_the_end(node: Node) -> bool:
    given = nodes.arguments(node) if node.target is _PAD else {}
    is_plain = given and given["value"] == 0 and all(isinstance(n, int) for n in given["pad"])
    return bool(is_plain and not any(given["pad"][::2]) and min(given["pad"]) >= 0)


def _takes_the_start(node: Node) -> bool:
    is_cut = node.target in (aten.slice.Tensor, aten.slice_scatter.default)
    return is_cut and not nodes.arguments(node)["start"] and nodes.arguments(node)["step"] == 1


def _matrix(node: Any) -> Matrix:
    rank = value(node).dim()
    if node.target is aten.permute.default and [*node.args[1]] == [
        *range(rank - 2),
        rank - 1,
        rank - 2,
    ]:
        return _matrix(source(node)).T
    # Inductor makes an mm of a bmm over one matrix.
    is_same = node.target in _rows.RESHAPES and are_equal(
        value(source(node)).shape[-2:], value(node).shape[-2:]
    )
    return _matrix(source(node)) if is_same or _pads_at_the_end(node) else Matrix(node, False)


def _is_product(node: Node) -> bool:
    return node.target in _PRODUCTS and _rows.is_one(math.prod(value(node).shape[:-2]))


def _is_class_vector(node: Any, like: Node, axis: int) -> bool:
    if not nodes.has_kernel(node) or value(node).dtype != value(like).dtype:
        return False
    shape = [1] * (value(like).dim() - value(node).dim()) + [*value(node).shape]
    return are_equal([shape[axis], value(node).numel()], [value(like).size(axis)] * 2)


def _read_layer(root: Root) -> Layer | None:
    node: Any = root.node
    bias: Any = None
    axis = root.axis
    rows, classes = math.prod(_rows.without(value(node).shape, axis)), value(node).size(axis)
    while not (_is_product(node) or node.target is aten.addmm.default):
        if node.op != "call_function":
            return None
        if node.target is aten.add.Tensor and bias is None and not node.kwargs:
            origin, bias = sorted(node.args, key=lambda arg: _is_class_vector(arg, node, axis))
            if not _is_class_vector(bias, node, axis) or not nodes.are_alike(node, origin):
                return None
        elif _rows.is_view(node):
            origin, axis = source(node), _rows.axis_across(node, axis, backwards=True)
        elif _takes_the_start(node) and node.target is aten.slice.Tensor:
            origin, dim = source(node), nodes.arguments(node)["dim"] % value(node).dim()
            if dim not in (axis, 0):
                return None
        else:
            return None
        if any(user is not node and not is_size(user) for user in origin.users):
            return None
        node = origin

    if node.target is aten.addmm.default:
        if bias is not None or any(factor != 1 for factor in node.kwargs.values()):
            return None
        if not _is_class_vector(bias := node.args[0], node, 1):
            return None
    x, weight = _matrix(node.args[-2]), _matrix(node.args[-1]).T
    has_all = are_equal(weight.shape[:1], [classes]) or nodes.likely_size(
        weight.shape[0]
    ) > nodes.likely_size(classes)
    fits = axis == value(node).dim() - 1 and are_equal(x.shape, (rows, weight.shape[1]))
    return Layer(x, weight, bias, node) if fits and has_all else None


def read_layer(root: Root) -> Layer | None:
    """None unless nothing else reads what lies between the matmul and the root."""
    try:
        return _read_layer(root)
    except Unsupported:
        return None


def _use_in_product(product: Any, gradient: Node, axis: int, layer: Layer) -> Use:
    is_first, rank = product.args[0] is gradient, value(gradient).dim()
    other = _matrix(product.args[1]) if is_first else _matrix(product.args[0]).T
    of = int((axis == rank - 1) != is_first)
    if other != (layer.weight, layer.x)[of] or axis < rank - 2:
        raise Unsupported
    # The padding need not be put back where it is cut off at once.
    while len(product.users) == 1 and _takes_the_start(user := next(iter(product.users))):
        rows = (layer.x, layer.weight)[of].shape
        smallest = map(nodes.likely_size, rows if is_first else rows[::-1])
        sizes = map(nodes.likely_size, value(user).shape[-2:])
        if user.target is not aten.slice.Tensor or any(
            a < b for a, b in zip(sizes, smallest, strict=True)
        ):
            break
        product = user
    return Use(product, of, not is_first)


def _uses(gradient: Node, axis: int, layer: Layer, plan: Plan) -> Iterator[Use]:
    for user in gradient.users:
        if user not in plan.needed or is_size(user) or user in plan.gradient_exits:
            continue
        is_unslicing = user.target is aten.slice_scatter.default and _takes_the_start(user)
        if _is_product(user):
            yield _use_in_product(user, gradient, axis, layer)
        elif user.target in SUMS and reduced_axes(user) == _rows.without(
            range(value(gradient).dim()), axis
        ):
            yield Use(user, 2)
        elif _rows.is_view(user):
            yield from _uses(user, _rows.axis_across(user, axis), layer, plan)
        elif is_unslicing and _idioms.number(user.args[0]) == 0:
            if nodes.arguments(user)["dim"] % value(user).dim() != axis:
                raise Unsupported
            yield from _uses(user, axis, layer, plan)
        elif _pads_at_the_end(user) and (
            value(user).dim() == 2 or has_shape(user, [1, *value(user).shape[1:]])
        ):
            yield from _uses(user, axis, layer, plan)
        else:
            raise Unsupported


def read_head(plan: Plan) -> tuple[Layer, list[Use]] | None:
    """None unless the layer, with the uses of its gradient, is all that needs the logits."""
    try:
        if plan.leaks_of(plan.statistics.student.logits) or not (layer := read_layer(plan.root)):
            return None
        if any(value(node).dtype != value(layer.product).dtype for node in plan.gradient_exits):
            return None
        places = ((node, plan.region.members[node].place.axis) for node in plan.gradient_exits)
        return layer, [use for node, axis in places for use in _uses(node, axis, layer, plan)]
    except Unsupported:
        return None


def read_teacher(plan: Plan) -> Layer | None:
    teacher = plan.statistics.teacher
    is_needed = not teacher or plan.leaks_of(teacher.logits)
    return None if is_needed else read_layer(plan.region.roots[1])
