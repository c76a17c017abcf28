"""Keeps the messages of a maximum equal to it, bit for bit, where the graph compares the two.

Its gradient does. Inductor and our kernel may round one expression differently, so a comparison
must get its message from whichever of them computed the maximum.
"""

from functools import partial
from typing import Any

import torch
from torch.fx import Node

from ...core import nodes
from ...core.nodes import Call, fastops, value
from ...cost import fusion
from . import _program, _terms
from ._messages import Walker
from ._scatter import Scatter
from ._terms import Load, Term


def find(root: Node, scatter: Scatter) -> list[Node] | None:
    """The comparisons of the messages with the result. None if one cannot be rewritten."""
    later, values = nodes.descendants([root]), scatter.values
    readers = fusion.readers(fusion.producer(values))
    ties = [
        n for n in dict.fromkeys(readers) if n in later and fusion.calls(n, [*_terms.COMPARISONS])
    ]
    are_plain = all(values in tie.args and nodes.are_alike(*tie.all_input_nodes) for tie in ties)
    return ties if are_plain else None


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
