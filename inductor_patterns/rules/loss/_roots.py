"""Finds the logits under a softmax, and those of any teacher."""

from typing import Any

from torch.fx import Node

from ...core import nodes
from ...core.nodes import CAST, aten, has_shape, hint, is_backward, source, value
from ...cost import fusion
from . import _idioms, _rows
from ._algebra import Unsupported
from ._reader import reduced_axes
from ._region import Region
from ._rows import Root

MAXIMA = aten.amax.default, aten.max.dim
SCALINGS = aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar


def _step_back(root: Root) -> Root | None:
    """To what the logits are made from, by a step that the kernels can take themselves."""
    node: Any = root.node
    axis = root.axis
    if node.op != "call_function" or not node.all_input_nodes:
        return None
    origin = source(node)
    if nodes.must_round(value(node)) and node.target in (*SCALINGS, aten.tanh.default):
        return None
    if _rows.is_view(node):
        return Root(origin, _rows.axis_across(node, axis, backwards=True))
    if node.target in _rows.SLICES:
        if any(n.target is aten.constant_pad_nd.default for n in origin.all_input_nodes):
            return None  # it undoes Inductor's padding of a matmul
        dim = nodes.arguments(node)["dim"] % value(origin).dim()
        axis += node.target is aten.select.int and dim <= axis
        return Root(origin, axis) if dim != axis else None
    if node.target in SCALINGS:
        whole, number = sorted(node.args, key=lambda arg: not _is_like(arg, node))
        is_number = not isinstance(number, Node) or _rows.is_one(
            getattr(value(number), "numel", lambda: 1)()
        )
        is_first = whole is node.args[0] or node.target in SCALINGS[:2]
        return Root(whole, axis) if is_number and is_first and _is_like(whole, node) else None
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
        scales = node.target in SCALINGS and sum(_idioms.number(n) is None for n in node.args) > 1
        return scales or node.target is aten.tanh.default

    return [root for root in path if root is path[0] or is_hard(root.node)]


def teacher(region: Region) -> Root | None:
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
