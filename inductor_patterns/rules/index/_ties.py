"""Keeps the messages of a maximum equal to it, bit for bit, where the graph compares the two.

Its gradient does. Inductor and our kernel may round one expression differently, so a comparison
must get its message from whichever of them computed the maximum.
"""

from functools import partial
from typing import Any

import torch
from torch.fx import Node

from ...core import nodes
from ...core.nodes import Call, aten, fastops, value
from ...cost import fusion
from . import _program, _terms
from ._messages import Walker
from ._scatter import Scatter
from ._terms import Load, Term

_SCALINGS = (aten.sub, aten.mul, aten.div, torch.ops.prims.convert_element_type)


def _keeps_elements(node: Node) -> bool:
    """Whether a difference in the last bit of its operand may still show in it."""
    if not isinstance(node.meta.get("val"), torch.Tensor) or node.target is aten.exp.default:
        return False
    return not (fusion.is_opaque(node) or fusion.is_scatter(node) or fusion.is_reduction(node))


def _only_shifts_exponentials(node: Node) -> bool:
    """As a softmax's maximum does, whose last bit does not matter."""
    return node.target is aten.exp.default or (
        fusion.calls(node, _SCALINGS) and all(map(_only_shifts_exponentials, fusion.readers(node)))
    )


def find(root: Node, scatter: Scatter, walker: Walker, message: Term) -> list[Node] | None:
    """The comparisons of the messages with the result. None if they may meet in any other way."""

    def followers(roots: list[Node]) -> set[Node]:
        return nodes.descendants(roots, lambda n: _keeps_elements(n) and n not in walker.gradients)

    def is_like_messages(node: Node) -> bool:
        is_other = node not in results and nodes.has_kernel(node)
        return is_other and nodes.are_equal([value(node).numel()], [value(values).numel()])

    def is_tie(node: Node) -> bool:
        is_comparison = fusion.calls(node, [*_terms.COMPARISONS]) and values in node.args
        return is_comparison and nodes.are_alike(*node.all_input_nodes)

    results, values = followers([root]), scatter.values
    meetings = [
        n for n in sorted(results - {root}) if any(map(is_like_messages, n.all_input_nodes))
    ]
    ties = [*filter(is_tie, meetings)]
    if isinstance(message, Load):  # which has the same bits wherever it is read
        return ties
    flags = followers(ties)
    are_safe = all(node in flags or _only_shifts_exponentials(node) for node in meetings)
    parts = followers([*walker.computed_nodes(values, scatter.frame)]) - results
    is_returned = any(user.op == "output" for part in parts for user in part.users)
    return ties if are_safe and not is_returned else None


def rewrite(ties: list[Node], scatter: Scatter, message: Term, first: Load) -> None:
    """A scatter that reads the new comparison later takes its program over."""
    like, frame = value(scatter.values), scatter.frame
    math = torch.promote_types(like.dtype, torch.float32)

    def side(node: Node, walker: Walker) -> Term:
        if node is scatter.values:
            return _terms.rounded(message, like.dtype)
        if isinstance(found := walker.term(node, frame), Load):
            indices = _program.count_indices([*_terms.loads(message), found])
            return found if indices <= _program.MOST_INDICES else Load(node, frame)
        return Load(node, frame)

    def build(tie: Any, call: Call) -> Node:
        sides = (side(node, Walker.to_replace(tie, like)) for node in tie.args)
        term = _terms.COMPARISONS[tie.target.overloadpacket](*sides)
        messages = _program.write(term, first, like.device, math, call)
        flags = call(fastops._edge_map.default, *messages, math, torch.bool)
        return _program.in_shape(flags, like.shape, call)

    for tie in ties:
        nodes.replace(tie, partial(build, tie))
