"""Sends logsumexp and its gradient to our kernels."""

import math
from collections.abc import Iterator

from torch.fx import Node

from ...core import nodes
from ...core.compat import KeywordArg, Match, PatternExpr
from ...core.nodes import Call, aten, fastops, value
from ...core.rule import Proposal, Rule, op, replacing
from ...cost import dense
from . import softmax
from .softmax import GRAD, OUTPUT, X

RULE = Rule(order=80, example=lambda x, index: x.logsumexp(1))


def _patterns() -> Iterator[PatternExpr]:
    largest, dims = softmax.row_max(X), KeywordArg("dims")
    infinite = op(aten.eq.Scalar, op(aten.abs.default, largest), math.inf)
    shift = op(aten.where.self, infinite, KeywordArg("zero"), largest)
    exps = op(aten.exp.default, op(aten.sub.Tensor, X, shift))
    yield op(aten.add.Tensor, op(aten.log.default, softmax.row_sum(exps)), shift)
    total = op(aten.sum.dim_IntList, exps, dims)
    yield op(aten.add.Tensor, op(aten.log.default, total), op(aten.squeeze.dims, shift, dims))


@RULE.rewrite("logsumexp", _patterns())
def _forward(match: Match) -> Proposal | None:
    x, result = match.kwargs["x"], match.output_node()
    dims = softmax.reduced_axes(match, x)
    if dims is None or not nodes.is_zero(match.kwargs["zero"]):
        return None
    nodes.check_sealed(match.nodes, result)
    narrow, result = nodes.without_casts(x, result)
    if len(dims) == 1 or value(result).dtype == value(narrow).dtype:
        x = narrow

    def build(call: Call) -> Node:
        if value(x).dtype != value(result).dtype or (len(dims) == 1 and nodes.is_contiguous(x)):
            return nodes.reduce(call, fastops._logsumexp.default, x, dims[0], result)
        return call(fastops.logsumexp.default, x, dims, value(result).dim() == value(x).dim())

    return replacing(result, build, x, dense.estimate("logsumexp", [x], dims, result, match.nodes))


_PROBS = op(aten.exp.default, op(aten.sub.Tensor, X, OUTPUT))


@RULE.rewrite("logsumexp_backward", [op(aten.mul.Tensor, GRAD, _PROBS)])
def _backward(match: Match) -> Proposal | None:
    """Only where `output` is our logsumexp of the same `x`."""
    grad, x, output = (match.kwargs[name] for name in ("grad", "x", "output"))
    if not all(map(nodes.has_kernel, (grad, x, output))):
        return None
    forward, result = (
        nodes.before(output, aten.unsqueeze.default, aten.squeeze.dims),
        match.output_node(),
    )
    if forward.target not in (fastops.logsumexp.default, fastops._logsumexp.default):
        return None
    source, dims = forward.args[0], nodes.axes(forward.args[1], forward.args[0])
    # Only with the reduced axes back in their places does `output` line up with `x`.
    lined_up = nodes.lines_up(output, source, dims) and nodes.are_alike(output, grad)
    if source is not x or not lined_up or value(x).dtype != value(output).dtype:
        return None
    nodes.check_sealed(match.nodes, result)
    cost = dense.estimate("logsumexp_backward", [x], dims, result, match.nodes)
    return replacing(
        result, lambda call: call(fastops._logsumexp_gradient.default, x, grad, dims), x, cost
    )
