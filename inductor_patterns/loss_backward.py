"""Fits a fused loss and its gradient to the joint graph, which was not known when it was fused."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from . import nodes, profit, reasons, saved
from .nodes import value
from .rule import Proposal, Rewrite, Stage

aten = torch.ops.aten
fastops = torch.ops.fastops


def _propose_choice(match: Match) -> Proposal | None:
    """Between the fused loss, which saves its logits, and stock's, which may not."""
    either, logits = match.output_node(), match.args[2]
    return Proposal(
        value(logits),
        partial(saved.choose, either, ours=True),
        reasons.SAVES_A_COPY if match.args[3] and not saved.may_save(logits) else None,
        otherwise=partial(saved.choose, either, ours=False),
        is_reported=not nodes.is_backward(either),
    )


def _propose_unmarked(match: Match) -> Proposal | None:
    """The mark stays in the copy of the graph from which we learn what stock saves."""
    mark, gradient = match.output_node(), match.args[0]
    apply = partial(nodes.replace, mark, lambda call: gradient)
    return Proposal(value(gradient), apply, is_reported=False)


def _elementwise_gradient(node: Node, call: Callable[..., Node]) -> Node:
    """The formula of `fastops/_ops/losses.py`, in ops that Inductor can fuse."""
    arguments: Any = node.args
    x, dim, target, weight, ignore_index, smoothing, scale, table, upstream, divisor = arguments
    dtype, axes = value(table).dtype, range(value(x).dim())
    classes = nodes.size(x, dim, call)

    def per_lane(vector: Node) -> Node:
        sizes = [1 if d == dim else nodes.size(x, d, call) for d in axes]
        return call(aten.reshape.default, vector, sizes)

    def per_class(vector: Node) -> Node:
        return call(aten.reshape.default, vector, [classes if d == dim else 1 for d in axes])

    def times(a: Node, b: Node | float) -> Node:
        return a if b == 1 else call(aten.mul.Tensor, a, b)

    def only_where(condition: Node, a: Node) -> Node:
        zero = call(aten.scalar_tensor.default, 0, dtype=dtype, device=value(x).device)
        return call(aten.where.self, condition, a, zero)

    target_weight, peak, factor = (per_lane(call(aten.select.int, table, 0, i)) for i in (1, 2, 3))
    grad = times(per_lane(upstream), scale)
    if divisor is not None:
        grad = call(aten.div.Tensor, grad, divisor)
    heights = times(call(aten.sub.Tensor, nodes.cast(x, dtype, call), peak), scale)
    result = times(call(aten.exp.default, heights), times(grad, factor))
    if smoothing:
        spread = call(aten.div.Tensor, times(grad, smoothing), classes)
        if weight is not None:
            spread = times(spread, per_class(nodes.cast(weight, dtype, call)))
        result = call(aten.sub.Tensor, result, spread)

    count = {"start": 0, "step": 1, "dtype": torch.int64, "device": value(x).device}
    labels = call(torch.ops.prims.iota.default, classes, **count, requires_grad=False)
    is_target = call(aten.eq.Tensor, per_class(labels), target := per_lane(target))
    at_target = times(times(grad, 1 - smoothing), target_weight)
    result = call(aten.sub.Tensor, result, only_where(is_target, at_target))
    result = only_where(call(aten.ne.Scalar, target, ignore_index), result)
    return nodes.cast(result, value(x).dtype, call)


def _is_worth_fusing(node: Node) -> bool:
    # On the CPU our exponentials save more than another pass costs.
    return value(node).is_cuda and profit.is_better_made_by_inductor(node)


def _propose_fusible(match: Match) -> Proposal | None:
    node = match.output_node()
    if not _is_worth_fusing(node):
        return None
    return Proposal(
        value(node), lambda: nodes.replace(node, lambda call: _elementwise_gradient(node, call))
    )


def _propose_checkpointed(match: Match) -> Proposal | None:
    """The backward will run this node again, so the forward need only score."""
    node = match.output_node()
    arguments: Any = node.args
    recomputed = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
    table = next((user for user in node.users if user.args[1] == 0), None)
    if node.meta.get("recompute") not in recomputed or not any(arguments[-1]) or table is None:
        return None

    def build(call: Callable[..., Node]) -> Node:
        scores = call(node.target, *arguments[:-2], None, [False] * 3)
        scores.meta["recompute"] = CheckpointPolicy.PREFER_SAVE
        return call(operator.getitem, scores, 0)

    return Proposal(value(arguments[0]), lambda: nodes.replace(table, build))


CHOICE = Rewrite(
    "cross_entropy", Stage.JOINT, [CallFunctionVarArgs(fastops._either.default)], _propose_choice
)
UNMARKED = Rewrite(
    "linear_cross_entropy_backward",
    Stage.JOINT,
    [CallFunctionVarArgs(fastops._reading.default)],
    _propose_unmarked,
)
FUSIBLE = Rewrite(
    "cross_entropy_backward_by_inductor",
    Stage.JOINT,
    [CallFunctionVarArgs(fastops._score_backward.default)],
    _propose_fusible,
)
CHECKPOINTED = Rewrite(
    "checkpointed_linear_cross_entropy",
    Stage.JOINT,
    [CallFunctionVarArgs(fastops._score_linear.default)],
    _propose_checkpointed,
)
