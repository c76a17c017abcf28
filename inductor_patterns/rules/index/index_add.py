"""Replaces atomic additions by index with a sort into CSR form, and a sum over each segment."""

import functools
import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...core import nodes, reasons, saved
from ...core.compat import Match
from ...core.nodes import HALF_DTYPES, Call, aten, fastops, value
from ...core.reasons import Reason
from ...core.rule import Proposal, Rule, any_call
from . import _cost, _scatter, _widened
from ._scatter import Gather, Scatter, before_reshapes

RULE = Rule(order=50, example=lambda x, index: x.index_select(0, index))


def _is_same(a: Any, b: Any) -> bool:
    """Whether two indices are one. Each layer takes its own views of `edge_index`."""
    if not (isinstance(a, Node) and isinstance(b, Node)) or a is b:
        return bool(a == b)
    is_alike = a.target is b.target and len(a.args) == len(b.args)
    views = aten.select.int, aten.slice.Tensor, aten.permute.default
    return is_alike and a.target in views and all(map(_is_same, a.args, b.args))


def _existing_csrs(scatter: Scatter) -> list[Node]:
    """The sorts of the same index that the graph has already."""
    rows = value(scatter.base).size(scatter.dim)
    return [
        node
        for node in scatter.base.graph.find_nodes(
            op="call_function", target=fastops._index_to_csr.default
        )
        if scatter.mask is None
        and node.args[3] is None
        and _is_same(before_reshapes(node.all_input_nodes[0]), before_reshapes(scatter.index))
        and nodes.are_equal(node.meta["val"][0].shape, [rows + 1])
    ]


def _sharers(scatter: Scatter) -> int:
    """How many sums by the same index the graph has, with this one."""
    graph, index = scatter.base.graph, before_reshapes(scatter.index)
    waiting = (
        n for op in _scatter.SCATTERS for n in graph.find_nodes(op="call_function", target=op)
    )
    others = filter(None, map(_scatter.as_scatter, waiting))
    rowptrs = (item for csr in _existing_csrs(scatter) for item in csr.users if item.args[1] == 0)
    alike = sum(_is_same(before_reshapes(other.index), index) for other in others)
    return (1 if scatter.mask else alike) + sum(1 for _ in rowptrs)


def _flat(node: Node, call: Call) -> Node:
    node = before_reshapes(node)
    return node if value(node).dim() == 1 else call(aten.reshape.default, node, [-1])


def _csr(scatter: Scatter, at: Node, call: Call) -> tuple[Node, Node]:
    # A sort that refuses negative indices can stand in for a later one that would wrap them.
    others = _existing_csrs(scatter)
    earlier = [node for node in others if node < at and (scatter.wraps or not node.args[2])]
    if earlier:
        csr = earlier[0]
    else:
        index, skip = _flat(scatter.index, call), None
        if scatter.mask:
            skip = torch.iinfo(value(index).dtype).min
            skipped = call(
                aten.full.default, [], skip, dtype=value(index).dtype, device=value(index).device
            )
            choices = (index, skipped) if scatter.mask.keeps else (skipped, index)
            index = call(aten.where.self, _flat(scatter.mask.node, call), *choices)
        rows = nodes.size(scatter.base, scatter.dim, call)
        csr = call(fastops._index_to_csr.default, index, rows, scatter.wraps, skip)
        for later in others:
            if later > at and (later.args[2] or not scatter.wraps):
                later.replace_all_uses_with(csr)
                nodes.erase_if_dead(later)
    return call(operator.getitem, csr, 0), call(operator.getitem, csr, 1)


def _merged(node: Node, first: int, last: int, call: Call) -> Node:
    """With the axes from `first` to before `last` made one."""
    if last == first + 1:
        return node
    spans = [[axis] for axis in range(value(node).dim())]
    spans[first:last] = [list(range(first, last))]
    return call(aten.reshape.default, node, [nodes.count(node, span, call) for span in spans])


def _weight(scatter: Scatter, gather: Gather | None, perm: Node, call: Call) -> Node | None:
    """Edges by heads. A number multiplies each term too: it would turn an empty sum into -0."""
    dtype = torch.promote_types(value(scatter.base).dtype, torch.float32)
    scale = scatter.scale * (gather.scale if gather else 1)
    if gather is None or not gather.weights:
        if scale == 1:
            return None
        one = call(aten.full.default, [1, 1], scale, dtype=dtype, device=value(perm).device)
        return call(aten.expand.default, one, [nodes.size(perm, 0, call), 1])
    trailing = value(gather.x).dim() - scatter.dim - 1
    weights: list[Any] = [*gather.weights]
    if len(weights) > 1 or scale != 1:
        weights = [nodes.cast(weight, dtype, call) for weight in weights] + [scale] * (scale != 1)
    product = functools.reduce(lambda a, b: call(aten.mul.Tensor, a, b), weights)
    rank = value(product).dim()
    heads = nodes.count(product, range(max(rank - trailing, 0), rank), call)
    return call(aten.reshape.default, product, [-1, heads])


def _add_counts(base: Tensor, rowptr: Tensor, term: float) -> Tensor:
    """The sum, where every term is the same number."""
    counts, wide = rowptr[1:] - rowptr[:-1], base.to(torch.promote_types(base.dtype, torch.float32))
    return torch.where(counts > 0, wide + counts.to(wide.dtype) * term, wide)


def _sum(scatter: Scatter, gather: Gather | None, result: Node, call: Call) -> Node:
    dim, dtype = scatter.dim, value(result).dtype
    rowptr, perm = _csr(scatter, result, call)
    term = _scatter.constant(scatter.values)
    if term is not None and math.isfinite(term) and value(result).dim() == 1:
        return nodes.cast(
            nodes.inline(call, _add_counts, scatter.base, rowptr, scatter.scale * term), dtype, call
        )

    lookup: tuple[Node | None, bool] = None, False
    if gather:
        x, lookup = nodes.before_widening(gather.x), (_flat(gather.index, call), gather.wraps)
    else:
        x = nodes.before_widening(scatter.values)
        x = _merged(x, dim, dim + 1 + value(x).dim() - value(result).dim(), call)
    # The kernel goes between 16 bits and 32, but not from one 16-bit dtype to the other.
    sum_dtype = torch.float32 if {value(x).dtype, dtype} == set(HALF_DTYPES) else dtype
    base = None if _scatter.is_zeros(scatter.base) else nodes.cast(scatter.base, sum_dtype, call)
    rest = *lookup, _weight(scatter, gather, perm, call), base
    total = call(fastops._segment_reduce.default, x, dim, rowptr, perm, "sum", sum_dtype, *rest)
    return nodes.cast(total, dtype, call)


def _reads_what_stock_does_not_save(root: Node, gather: Gather | None) -> bool:
    """Stock's backward has the gathered slices, and ours would need what they came from."""
    if gather is None or not nodes.is_backward(root):
        return False
    sources = nodes.before_widening(gather.x), before_reshapes(gather.index)
    return not all(map(saved.may_save, sources))


def propose(root: Node, scatter: Scatter, gather: Gather | None) -> Proposal | None:
    if 0 in map(nodes.hint, (*value(root).shape, *value(scatter.values).shape)):
        return None
    result = nodes.after_narrowing(root) if _scatter.is_zeros(scatter.base) else root
    sorts = not _existing_csrs(scatter)
    cost = _cost.estimate(root, result, scatter, gather, _sharers(scatter), sorts)
    if not isinstance(cost, Reason) and _reads_what_stock_does_not_save(root, gather):
        cost = reasons.SAVES_A_COPY
    apply = functools.partial(
        nodes.replace, result, functools.partial(_sum, scatter, gather, result)
    )
    operand = nodes.before_widening(gather.x if gather else scatter.values)
    if value(root).dtype not in HALF_DTYPES:
        return Proposal(value(scatter.values), apply, cost, operand)
    # Stock's sum would stop growing at 256 or 2048 equal terms.
    widen = functools.partial(_widened.replace, root, scatter)
    return Proposal(value(scatter.values), apply, cost, operand, required=widen)


@RULE.rewrite("index_add", any_call(*_scatter.SCATTERS), keywords=("alpha",))
def _index_add(match: Match) -> Proposal | None:
    scatter = _scatter.as_scatter(match.output_node())
    return propose(match.output_node(), scatter, None) if scatter else None
