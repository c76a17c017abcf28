"""Sums or averages the rows of each bag of `nn.EmbeddingBag` with the segment kernel, both ways.

A bag is a segment already. Only the gradient of the table needs a sort.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ...core import nodes
from ...core.compat import Match
from ...core.nodes import aten, fastops, value
from ...core.rule import Proposal, Rule, any_call
from . import _cost

RULE = Rule(order=45, example=lambda x, index: F.embedding_bag(index.view(4, -1), x))

_SUM, _MEAN = 0, 1
_FORWARDS = aten._embedding_bag.default, aten._embedding_bag_forward_only.default


def _rowptr(offsets: Tensor, bags: int, indices: Tensor) -> Tensor:
    return torch.cat([offsets[:bags].long(), offsets.new_full([1], indices.size(0)).long()])


def _bag_of_each(offsets: Tensor, bags: int, indices: Tensor) -> Tensor:
    """How many later bags have begun by each position, which a sort of their offsets counts.

    On a GPU, Inductor's `searchsorted` overlooks where a slice starts.
    """
    counts, _ = fastops._index_to_csr(offsets[1:bags], indices.size(0) + 1, False, None)
    return counts[1:-1]


def _sizes(rowptr: Tensor, indices: Tensor, padding: int) -> Tensor:
    """Of the bags, without their padding, as a column to divide by."""
    if padding < 0:
        return rowptr.diff().clamp(min=1).unsqueeze(1)
    kept: Any = [(indices != padding).unsqueeze(1)], [], "edge 0", 0
    return fastops._segment_reduce(*kept, rowptr, None, "sum", torch.float32, None).clamp(min=1)


def _messages(rows: Tensor, index: Tensor, weights: Tensor | None, kept: Tensor | None) -> Any:
    operands, program, last = [rows], "gather 0 0", 0
    if weights is not None:
        operands, program, last = [*operands, weights], f"{program};edge 1;mul 0 1", 2
    if kept is not None:
        program += f";edge {len(operands)};const 0;where {last + 1} {last} {last + 2}"
        operands.append(kept)
    columns = (vector.unsqueeze(1).expand(-1, rows.size(1)) for vector in operands[1:])
    return [rows, *columns], [index], program, 0


def _pool(
    table: Tensor, indices: Tensor, offsets: Tensor, weights: Tensor | None, *options: Any
) -> Tensor:
    mode, has_last_offset, padding = options
    rowptr = _rowptr(offsets, offsets.size(0) - int(has_last_offset), indices)
    messages = _messages(table, indices, weights, indices != padding if padding >= 0 else None)
    # A last offset should be the number of indices. Only ATen's sum on the CPU ever reads it.
    reads_last = has_last_offset and table.is_cpu
    summed = offsets.long().contiguous() if reads_last else rowptr, None
    if mode == _SUM or (padding < 0 and not reads_last):
        reduce = "sum" if mode == _SUM else "mean"
        return fastops._segment_reduce(*messages, *summed, reduce, table.dtype, None)
    wide = torch.promote_types(table.dtype, torch.float32)
    sums = fastops._segment_reduce(*messages, *summed, "sum", wide, None)
    return (sums / _sizes(rowptr, indices, padding)).to(table.dtype)


def _table_gradient(
    grad: Tensor, indices: Tensor, offsets: Tensor, weights: Tensor | None, *options: Any
) -> Tensor:
    rows, mode, padding = options
    rowptr, dtype = _rowptr(offsets, grad.size(0), indices), grad.dtype
    if mode == _MEAN:
        grad = grad.to(torch.promote_types(dtype, torch.float32)) / _sizes(rowptr, indices, padding)
    csr = fastops._index_to_csr(indices, rows, False, padding if padding >= 0 else None)
    messages = _messages(grad, _bag_of_each(offsets, grad.size(0), indices), weights, None)
    return fastops._segment_reduce(*messages, *csr, "sum", dtype, None)


def _weights_gradient(
    grad: Tensor, table: Tensor, indices: Tensor, offsets: Tensor, padding: int
) -> Tensor:
    bags = _bag_of_each(offsets, grad.size(0), indices)
    dots = fastops._edge_dot(grad.unsqueeze(1), bags, table.unsqueeze(1), indices).squeeze(1)
    return dots.masked_fill(indices == padding, 0) if padding >= 0 else dots


def _propose(
    result: Node, rows: Node, sorts: bool, function: Callable[..., Tensor], *args: Any
) -> Proposal | None:
    """`rows` is what the kernel gathers from, by the first of `args` that is an index."""
    tensors = [value(arg) for arg in args if isinstance(arg, Node)]
    shapes = (tensor.shape for tensor in (value(result), *tensors) if isinstance(tensor, Tensor))
    if not nodes.has_kernel(rows) or any(0 in map(nodes.hint, shape) for shape in shapes):
        return None
    indices = next(tensor for tensor in tensors if not tensor.is_floating_point())
    cost = _cost.of_bags(indices, value(rows), value(result), sorts)
    apply = partial(nodes.replace, result, lambda call: nodes.inline(call, function, *args))
    return Proposal(value(rows), apply, cost, rows)


@RULE.rewrite("embedding_bag_backward", any_call(aten._embedding_bag_backward.default))
def _backward(match: Match) -> Proposal | None:
    given = nodes.arguments(node := match.output_node())
    if given["mode"] not in (_SUM, _MEAN) or given["sparse"] or given["scale_grad_by_freq"]:
        return None
    names = "grad indices offsets per_sample_weights num_weights mode padding_idx"
    return _propose(node, given["grad"], True, _table_gradient, *map(given.get, names.split()))


@RULE.rewrite(
    "embedding_bag_backward", any_call(aten._embedding_bag_per_sample_weights_backward.default)
)
def _weights_backward(match: Match) -> Proposal | None:
    given = nodes.arguments(node := match.output_node())
    args = map(given.get, ("grad", "weight", "indices", "offsets", "padding_idx"))
    return _propose(node, given["weight"], False, _weights_gradient, *args)


@RULE.rewrite("embedding_bag", any_call(*_FORWARDS))
def _forward(match: Match) -> Proposal | None:
    given = nodes.arguments(node := match.output_node())
    # ATen's own backward needs the other results.
    used = [item for item in node.users if item.target is not operator.getitem or item.users]
    if given["mode"] not in (_SUM, _MEAN) or [item.args[1:] for item in used] != [(0,)]:
        return None
    names = "weight indices offsets per_sample_weights mode include_last_offset padding_idx"
    return _propose(used[0], given["weight"], False, _pool, *map(given.get, names.split()))
