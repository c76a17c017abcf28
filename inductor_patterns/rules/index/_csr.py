"""Sorts a scatter's index into CSR form, once for all the scatters by that index."""

import operator

import torch
from torch.fx import Node

from ...core import nodes
from ...core.nodes import Call, aten, fastops, value
from . import _scatter
from ._program import flat
from ._scatter import Scatter, identity


def existing(scatter: Scatter) -> list[Node]:
    """The sorts of the same index that the graph has already."""
    graph, rows = scatter.base.graph, value(scatter.base).size(scatter.dim)
    return [
        node
        for node in graph.find_nodes(op="call_function", target=fastops._index_to_csr.default)
        if scatter.mask is None
        and node.args[3] is None
        and identity(nodes.source(node)) == identity(scatter.index)
        and nodes.are_equal(node.meta["val"][0].shape, [rows + 1])
    ]


def sharers(scatter: Scatter) -> int:
    """How many scatters by the same index the graph has, with this one."""
    graph, index = scatter.base.graph, identity(scatter.index)
    waiting = (
        n for op in _scatter.SCATTERS for n in graph.find_nodes(op="call_function", target=op)
    )
    others = filter(None, map(_scatter.as_scatter, waiting))
    rowptrs = (item for csr in existing(scatter) for item in csr.users if item.args[1] == 0)
    alike = sum(identity(other.index) == index for other in others)
    return (1 if scatter.mask else alike) + sum(1 for _ in rowptrs)


def build(scatter: Scatter, at: Node, call: Call) -> tuple[Node, Node]:
    """`rowptr` and `perm`, for a kernel in the place of `at`."""
    # A sort that refuses negative indices can stand in for a later one that would wrap them.
    others = existing(scatter)
    earlier = [node for node in others if node < at and (scatter.wraps or not node.args[2])]
    if earlier:
        csr = earlier[0]
    else:
        index, skip = flat(scatter.index, call), None
        if scatter.mask:
            skip = torch.iinfo(value(index).dtype).min
            skipped = call(
                aten.full.default, [], skip, dtype=value(index).dtype, device=value(index).device
            )
            choices = (index, skipped) if scatter.mask.keeps else (skipped, index)
            index = call(aten.where.self, flat(scatter.mask.node, call), *choices)
        rows = nodes.size(scatter.base, scatter.dim, call)
        csr = call(fastops._index_to_csr.default, index, rows, scatter.wraps, skip)
        for later in others:
            if later > at and (later.args[2] or not scatter.wraps):
                later.replace_all_uses_with(csr)
                nodes.erase_if_dead(later)
    return call(operator.getitem, csr, 0), call(operator.getitem, csr, 1)
