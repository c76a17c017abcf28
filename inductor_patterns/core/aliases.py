"""Finds the tensors that Inductor may keep in one piece of memory, though no fake tensor shows it.

It makes the parts of a `cat` inside the result, and scatters straight into an input to which the
graph would copy the result.
"""

from collections.abc import Iterator
from typing import Any

from torch.fx import Graph, Node

from . import compat
from .nodes import CAST, aten, base, is_aten_pointwise, is_kernel

_MAKERS = aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution, aten.embedding, aten.index
_CATS = aten.cat.default, aten.constant_pad_nd.default  # the second may be lowered as the first


def has_own_memory(op: Any) -> bool:
    """Whether the result of `op` holds no other tensor, and is no operand's memory."""
    if not isinstance(op, compat.OpOverload) or compat.is_mutable(op):
        return False
    is_elementwise = is_aten_pointwise(op) or op is CAST
    return is_elementwise or op.namespace == "fastops" or op.overloadpacket in _MAKERS


def _pairs(graph: Graph) -> Iterator[tuple[Node, Node]]:
    for node in graph.nodes:
        if node.target in _CATS:
            parts = map(base, node.all_input_nodes)
            yield from ((node, p) for p in parts if p.op == "call_function" and not is_kernel(p))
        elif node.target is aten.copy_.default:
            edited, written = map(base, node.args[:2])
            if not has_own_memory(written.target):
                yield edited, written


def hidden(graph: Graph) -> dict[Node, set[Node]]:
    """For each node that owns memory, the others that may share it."""
    groups: dict[Node, set[Node]] = {}
    for a, b in _pairs(graph):
        group = groups.get(a, {a}) | groups.get(b, {b})
        groups.update(dict.fromkeys(group, group))
    return {node: group - {node} for node, group in groups.items()}
