"""Replaces atomic additions by index with a grouping of the indices and a sum over each group."""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch._inductor.pattern_matcher import MULTIPLE, CallFunctionVarArgs, Match, PatternExpr
from torch.fx import Node

from . import index_forms, index_savings, nodes, profit, reasons, saved
from .index_forms import Gather, Scatter, before_reshapes
from .nodes import HALVES, value
from .rule import Proposal, joint_rewrite

aten = torch.ops.aten
fastops = torch.ops.fastops

Call = Callable[..., Node]


def index_add() -> Iterator[PatternExpr]:
    return (CallFunctionVarArgs(target, MULTIPLE) for target in index_forms.SCATTERS)


def gather_scatter() -> Iterator[PatternExpr]:
    return index_add()


def _is_same(a: Any, b: Any) -> bool:
    """Whether two indices are one. Each layer takes its own views of `edge_index`."""
    if not (isinstance(a, Node) and isinstance(b, Node)) or a is b:
        return bool(a == b)
    is_alike = a.target is b.target and len(a.args) == len(b.args)
    views = aten.select.int, aten.slice.Tensor, aten.permute.default
    return is_alike and a.target in views and all(map(_is_same, a.args, b.args))


def _groupings(scatter: Scatter) -> list[Node]:
    """Those of the same index that the graph has already."""
    rows = value(scatter.base).size(scatter.dim)
    return [
        node
        for node in scatter.base.graph.find_nodes(op="call_function", target=fastops._group.default)
        if scatter.mask is None
        and node.args[3] is None
        and _is_same(before_reshapes(node.all_input_nodes[0]), before_reshapes(scatter.index))
        and nodes.are_equal(node.meta["val"][0].shape, [rows + 1])
    ]


def _flat(node: Node, call: Call) -> Node:
    node = before_reshapes(node)
    return node if value(node).dim() == 1 else call(aten.reshape.default, node, [-1])


def _group(scatter: Scatter, at: Node, call: Call) -> tuple[Node, Node]:
    # A grouping that refuses negative indices can stand in for a later one that would wrap them.
    others = _groupings(scatter)
    earlier = [node for node in others if node < at and (scatter.wraps or not node.args[2])]
    if earlier:
        grouping = earlier[0]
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
        grouping = call(fastops._group.default, index, rows, scatter.wraps, skip)
        for later in others:
            if later > at and (later.args[2] or not scatter.wraps):
                later.replace_all_uses_with(grouping)
                nodes.erase_if_dead(later)
    return call(operator.getitem, grouping, 0), call(operator.getitem, grouping, 1)


def _merged(node: Node, first: int, last: int, call: Call) -> Node:
    """With the axes from `first` to before `last` made one."""
    if last == first + 1:
        return node
    spans = [[axis] for axis in range(value(node).dim())]
    spans[first:last] = [list(range(first, last))]
    return call(aten.reshape.default, node, [nodes.count(node, span, call) for span in spans])


def _weight(scatter: Scatter, gather: Gather | None, order: Node, call: Call) -> Node | None:
    """Edges by heads. A number multiplies each term too: it would turn an empty sum into -0."""
    dtype = torch.promote_types(value(scatter.base).dtype, torch.float32)
    scale = scatter.scale * (gather.scale if gather else 1)
    if gather is None or not gather.weights:
        if scale == 1:
            return None
        one = call(aten.full.default, [1, 1], scale, dtype=dtype, device=value(order).device)
        return call(aten.expand.default, one, [nodes.size(order, 0, call), 1])
    trailing = value(gather.x).dim() - scatter.dim - 1
    weights: list[Any] = [*gather.weights]
    if len(weights) > 1 or scale != 1:
        weights = [nodes.cast(weight, dtype, call) for weight in weights] + [scale] * (scale != 1)
    product = functools.reduce(lambda a, b: call(aten.mul.Tensor, a, b), weights)
    rank = value(product).dim()
    heads = nodes.count(product, range(max(rank - trailing, 0), rank), call)
    return call(aten.reshape.default, product, [-1, heads])


def _count(scatter: Scatter, term: float, starts: Node, call: Call) -> Node:
    """The sum, where every term is the same number."""
    wide = torch.promote_types(value(scatter.base).dtype, torch.float32)
    ends, begins = (call(aten.slice.Tensor, starts, 0, *span) for span in [(1, None), (0, -1)])
    counts, base = call(aten.sub.Tensor, ends, begins), nodes.cast(scatter.base, wide, call)
    total = call(aten.add.Tensor, base, call(aten.mul.Tensor, nodes.cast(counts, wide, call), term))
    return call(aten.where.self, call(aten.gt.Scalar, counts, 0), total, base)


def _sum(scatter: Scatter, gather: Gather | None, result: Node, call: Call) -> Node:
    dim, dtype = scatter.dim, value(result).dtype
    starts, order = _group(scatter, result, call)
    term = index_forms.constant(scatter.values)
    if term is not None and math.isfinite(term) and value(result).dim() == 1:
        return nodes.cast(_count(scatter, scatter.scale * term, starts, call), dtype, call)

    lookup: tuple[Node | None, bool] = None, False
    if gather:
        x, lookup = nodes.before_widening(gather.x), (_flat(gather.index, call), gather.wraps)
    else:
        x = nodes.before_widening(scatter.values)
        x = _merged(x, dim, dim + 1 + value(x).dim() - value(result).dim(), call)
    # The kernel goes between 16 bits and 32, but not from one 16-bit dtype to the other.
    sum_dtype = torch.float32 if {value(x).dtype, dtype} == set(HALVES) else dtype
    base = None if index_forms.is_zeros(scatter.base) else nodes.cast(scatter.base, sum_dtype, call)
    rest = *lookup, _weight(scatter, gather, order, call), False, base
    total = call(fastops._segment_sum.default, x, dim, starts, order, sum_dtype, *rest)
    return nodes.cast(total, dtype, call)


def _reads_what_stock_does_not_save(root: Node, gather: Gather | None) -> bool:
    """Stock's backward has the gathered slices, and ours would need what they came from."""
    if gather is None or not nodes.is_backward(root):
        return False
    sources = nodes.before_widening(gather.x), before_reshapes(gather.index)
    return not all(map(saved.may_save, sources))


def _propose(gathers: bool, match: Match) -> Proposal | None:
    root = match.output_node()
    scatter = index_forms.as_scatter(root)
    if scatter is None or 0 in map(nodes.hint, (*value(root).shape, *value(scatter.values).shape)):
        return None
    is_flat = value(scatter.values).dim() == value(root).dim()
    gather = index_forms.as_gather(scatter.values, scatter.dim) if gathers and is_flat else None
    if gathers and gather is None:
        return None
    has_base = not index_forms.is_zeros(scatter.base)
    result = root if has_base else nodes.after_narrowing(root)
    is_free = gather or index_forms.constant(scatter.values) is not None
    terms = nodes.before_widening(scatter.values)
    job = index_savings.Job(
        root,
        scatter.dim,
        scatter.index,
        has_base,
        is_narrowed=result is not root,
        is_grouped=bool(_groupings(scatter)),
        gathers=gathers,
        is_unfused=not (is_free or profit.is_in_memory(terms)),
    )
    objection = index_savings.objection(job)
    if objection is None and _reads_what_stock_does_not_save(root, gather):
        objection = reasons.SAVES_A_COPY
    return Proposal(
        value(scatter.values),
        lambda: nodes.replace(result, functools.partial(_sum, scatter, gather, result)),
        objection,
    )


REWRITES = {
    patterns.__name__: [replace(joint_rewrite(patterns, _propose, gathers), keywords=("alpha",))]
    for patterns, gathers in [(gather_scatter, True), (index_add, False)]
}
