"""Keeps Inductor away from code that is known to crash, in the graphs that the rules changed."""

from typing import Any

import torch
from torch.fx import Graph, Node

from . import nodes
from .nodes import CAST, aten, hint, value


def _is_broadcast_along_rows(node: Node) -> bool:
    tensor = node.meta.get("val")
    is_matrix = isinstance(tensor, torch.Tensor) and tensor.dim() > 1
    return is_matrix and (hint(value(node).size(-1)) == 1 or hint(value(node).stride(-1)) == 0)


def _is_weighted_column_sum(total: Node) -> bool:
    """As `(g[:, :, None] * x).sum(0)` is, the gradient of a graph network's attention vectors."""
    product = nodes.before(total.args[0], CAST)
    axes, rank = nodes.axes(total.args[1], product), value(product).dim()
    is_product = product.target is aten.mul.Tensor and value(product).is_cuda
    has_heads = 0 in axes and rank - 1 not in axes and rank - len(axes) > 1
    return is_product and has_heads and any(map(_is_broadcast_along_rows, product.all_input_nodes))


def config_for(graph: Graph) -> dict[str, Any]:
    """Inductor may tile such a sum in three axes, and Triton 3.6 then makes a misaligned access."""
    sums = graph.find_nodes(op="call_function", target=aten.sum.dim_IntList)
    is_exposed = any(map(nodes.is_kernel, graph.nodes)) and any(map(_is_weighted_column_sum, sums))
    return {"triton.coalesce_tiling_analysis": False} if is_exposed else {}
