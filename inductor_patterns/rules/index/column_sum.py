"""Sums an expression over all the edges or nodes of a graph, as one long segment.

The gradient of an attention vector is such a sum. Inductor's kernel for it is slow if it gathers,
or if each head has a weight of its own, and is not even split if data decide the number of edges.
"""

import functools

import torch
from torch.fx import Node

from ...core import nodes
from ...core.compat import KeywordArg, Match
from ...core.nodes import Call, aten, fastops, value
from ...core.rule import Proposal, Rule, reductions
from ...core.sizes import as_arguments
from ...cost import fusion
from . import _cost, _program, _terms
from ._messages import Walker
from ._terms import Frame, Load, Term

RULE = Rule(order=60, example=lambda x, index: x[index].relu().sum(0))


def _has_heads(load: Load) -> bool:
    """Whether it has one value for each entry and head, and several heads."""
    sizes = _program.padded_shape(load)[load.frame.end - 1 :]
    varies = [nodes.hint(size) != 1 for size in sizes]
    return (
        load.index is None and len(sizes) > 2 and varies[0] and any(varies[1:]) and not varies[-1]
    )


def _build(term: Term, first: Load, x: Node, result: Node, call: Call) -> Node:
    wide = torch.promote_types(value(x).dtype, torch.float32)
    messages = _program.write(term, first, value(x).device, wide, call)
    entries = nodes.product(as_arguments(first.frame.shape[: first.frame.end], call, x), call)
    bounds = {"start": 0, "step": 1, "dtype": torch.int64, "device": value(x).device}
    rowptr = call(torch.ops.prims.iota.default, 2, **bounds, requires_grad=False)
    rowptr = call(aten.mul.Tensor, rowptr, entries)
    total = call(fastops._segment_reduce.default, *messages, rowptr, None, "sum", wide, None)
    return nodes.cast(
        _program.in_shape(total, value(result).shape, call), value(result).dtype, call
    )


@RULE.rewrite("column_sum", reductions(aten.sum.dim_IntList, KeywordArg("x")), keywords=("dtype",))
def _column_sum(match: Match) -> Proposal | None:
    x, result = match.kwargs["x"], match.output_node()
    if not nodes.has_kernel(x) or not nodes.has_kernel(result) or fusion.is_in_memory(x):
        return None
    dims, shape = nodes.axes(match.kwargs["dims"], x), value(x).shape
    are_doubles = {value(node).dtype == torch.float64 for node in (x, result)}
    if dims != [*range(len(dims))] or len(dims) == len(shape) or len(are_doubles) > 1:
        return None
    walker, frame = Walker.to_replace(result, value(x)), Frame(shape, 0, len(dims))
    loads = _terms.loads(term := walker.term(x, frame))
    is_weighted = any(map(_has_heads, loads)) and any(map(_program.is_wide, loads))
    if 0 in map(nodes.hint, shape) or not (is_weighted or any(load.index for load in loads)):
        return None
    first = max(loads, key=walker.rank)
    apply = functools.partial(
        nodes.replace, result, functools.partial(_build, term, first, x, result)
    )
    return Proposal(value(x), apply, _cost.of_column_sum(result, frame, walker, term), first.node)
