"""Sums gathered and weighted slices by index, without the tensor of messages.

It is the rule index_add, with a gather in front that the kernel does on the way.
"""

from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from ...core import nodes
from ...core.compat import Match
from ...core.nodes import CAST, aten, value
from ...core.rule import Proposal, Rule, any_call
from . import _scatter, index_add
from ._scatter import REPEATS, RESHAPES, Gather

RULE = Rule(
    order=40, example=lambda x, index: torch.zeros_like(x).index_add(0, index, x[index.flip(0)])
)

_PRODUCTS = (aten.mul.Tensor, aten.mul.Scalar)
# Compiled code counts negative indices from the end in `index` and `index_put`, and in these too.
_EVERY_GATHER_WRAPS = torch.__version__ < "2.13"


def _as_lookup(node: Node, dim: int) -> Gather | None:
    args: Any = node.args
    index, wraps = None, _EVERY_GATHER_WRAPS
    if node.target in (aten.index.Tensor, aten._unsafe_index.Tensor):
        found, wraps = _scatter.lone_index(args[1]), True
        index = found[1] if found and found[0] == dim else None
    elif node.target is aten.embedding.default and dim == 0:
        index = args[1]
    elif node.target is aten.gather.default and args[1] % value(node).dim() == dim:
        index = _scatter.row_index(args[2], dim, args[0])
    if index is None or value(index).device != value(node).device:
        return None
    return Gather(args[0], index, wraps) if value(args[0]).dim() == value(node).dim() else None


def _is_weight(weight: Node, messages: Node, dim: int) -> bool:
    """Whether it has a value for each edge or for each edge and head, and not for each element."""
    whole = value(messages).shape
    sizes = [1] * (len(whole) - value(weight).dim()) + list(value(weight).shape)
    return nodes.has_kernel(weight) and any(
        nodes.are_equal(sizes, [1] * dim + list(whole[dim:end]) + [1] * (len(whole) - end))
        for end in range(dim + 1, max(len(whole), dim + 2))
    )


def _as_gather(node: Node, dim: int) -> Gather | None:
    if not nodes.has_kernel(node):
        return None
    operands: Any = [(node.args[0], None)] if node.target in (CAST, *RESHAPES, *REPEATS) else []
    if node.target in _PRODUCTS:
        operands = [(node.args[0], node.args[1]), (node.args[1], node.args[0])]
    if node.target in (CAST, *_PRODUCTS) and nodes.must_round(value(node)):
        return None
    for operand, factor in operands:
        if not nodes.has_kernel(operand) or not nodes.has_shape(operand, value(node).shape):
            continue
        is_double = {value(n).dtype == torch.float64 for n in (operand, node)}
        gather = _as_gather(operand, dim) if len(is_double) == 1 else None
        if gather is None:
            continue
        if not isinstance(factor, Node):
            scale = gather.scale * (1 if factor is None else factor)
            return replace(gather, scale=scale) if _scatter.is_finite(scale) else None
        factor = nodes.before(factor, aten.expand.default)
        if isinstance(factor.meta["val"], torch.Tensor) and _is_weight(factor, node, dim):
            return replace(gather, weights=(*gather.weights, factor))
    return None if operands else _as_lookup(node, dim)


@RULE.rewrite("gather_scatter", any_call(*_scatter.SCATTERS), keywords=("alpha",))
def _gather_scatter(match: Match) -> Proposal | None:
    root = match.output_node()
    scatter = _scatter.as_scatter(root)
    if scatter is None or value(scatter.values).dim() != value(root).dim():
        return None
    gather = _as_gather(scatter.values, scatter.dim)
    return index_add.propose(root, scatter, gather) if gather else None
