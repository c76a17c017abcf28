"""Fuses a cross entropy with the linear layer before it, so that the logits are never whole."""

import math
import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from ...core import nodes, reasons
from ...core.compat import Match
from ...core.nodes import Call, aten, fastops, hint, hinted_shape, value
from ...core.reasons import Invalid, Reason
from ...core.rule import Proposal, Rule, Stage, any_call, replacing
from ...core.user_graph import as_read_by, caller_before, check_plain, example, name, readers
from . import _operands
from ._logits import Linear, Logits, Loss, any_varies, is_replaceable, read_linear

RULE = Rule(order=10, example=lambda x, index: F.cross_entropy(F.linear(x, x.cos()), index))

# By device, the bytes of logits up to which chunks save little, and cost the host more.
_FEW_LOGITS = {"cpu": 4 << 20, "cuda": 256 << 20}


def _reason_to_decline(loss: Loss, logits: Logits, linear: Linear) -> Reason | None:
    result, sizes = example(logits.node), hinted_shape(example(loss.input.node))
    width = hint(example(linear.x).size(-1))
    if sizes is None or width is None:
        return reasons.SIZED_BY_DATA
    classes = sizes[loss.input.dim]
    rows, trains = math.prod(sizes) // classes, example(loss.node).requires_grad
    if rows * classes * result.itemsize <= _FEW_LOGITS[result.device.type] or classes < 2 * width:
        return reasons.FEW_LOGITS
    if trains and loss.reduction == "none":
        return reasons.FOURTH_MATMUL
    heads = sum(name(user) == name(logits.node) for user in readers(linear.matrix))
    if trains and heads > 1 and rows < width:
        return reasons.MANY_HEADS
    return None


def _scale_and_cap(logits: Logits, call: Call) -> tuple[float, float | None, Node | None]:
    """As `_linear_cross_entropy` takes them."""
    if logits.cap is None:
        return _operands.product(logits.scale), None, None
    if not any_varies((*logits.scale, *logits.cap)):
        cap = _operands.product(logits.cap)
        return _operands.product(logits.scale) * cap, cap, None
    # A number would be baked into the graph, so these go in a tensor, and may be anything.
    one = call(aten.ones.default, [], dtype=torch.float64, device=example(logits.node).device)
    slope, height = (
        reduce(lambda product, factor: call(factor[0], product, factor[1]), factors, one)
        for factors in (logits.scale, logits.cap)
    )
    # The kernels need a positive cap, and tanh is odd.
    slope = call(aten.clamp.default, slope, -1e30, 1e30)
    positive = call(aten.clamp_min.default, call(aten.abs.default, height), 1e-30)
    return 1.0, 1.0, call(aten.stack.default, [call(operator.mul, slope, height), positive])


def _fuse_linear(loss: Loss, path: Sequence[Logits], linear: Linear) -> None:
    logits, call = path[-1], caller_before(loss.node)
    of_rows, of_classes = _operands.split_slices(logits, 0)

    def operand(node: Node, slices: Sequence[tuple[int, slice]], transposes: bool = False) -> Node:
        node = as_read_by(logits.node, node)
        node = _operands.sliced(call(aten.t.default, node) if transposes else node, slices, call)
        return call(aten.to.dtype, node, example(logits.node).dtype)  # as autocast did

    x = operand(linear.x, of_rows)
    matrix = operand(linear.matrix, of_classes, linear.is_transposed)
    bias = linear.bias and operand(linear.bias, of_classes)
    rest = (
        _operands.target_of(loss, call),
        _operands.weight_of(loss, call),
        *_operands.options_of(loss),
        *_scale_and_cap(logits, call),
    )
    result = call(fastops._linear_cross_entropy.default, x, matrix, bias, *rest)
    result = _operands.as_stock_gives_it(loss, result, call)
    result.meta = dict(loss.node.meta)
    loss.node.replace_all_uses_with(result)
    # What stays for the sake of its sizes is dropped once the graph is functional.
    for node in (loss.node, *(logits.node for logits in path)):
        if not node.users:
            node.graph.erase_node(node)


@RULE.rewrite("linear_cross_entropy", _operands.PATTERNS, stage=Stage.PRE_GRAD)
def _fuse(match: Match) -> Proposal | None:
    if (found := _operands.read_match(match)) is None:
        return None
    loss, path = found
    logits = example(path[-1].node)
    if (linear := read_linear(path[-1])) is None:
        return None
    check_plain(*(example(node) for node in (linear.x, linear.matrix, linear.bias) if node))
    if not is_replaceable(path[-1].node, loss):
        raise Invalid(reasons.LOGITS_NEEDED)
    if path[-1].cap is None and any_varies(path[-1].scale):
        raise Invalid(reasons.VARYING_SCALE)
    reason = _reason_to_decline(loss, path[-1], linear)
    return Proposal(logits, partial(_fuse_linear, loss, path, linear), reason)


@RULE.rewrite("linear_cross_entropy_backward", any_call(fastops._reading.default))
def _remove_marker(match: Match) -> Proposal | None:
    """The marker stays in the copy of the graph from which we learn what stock saves."""
    mark, gradient = match.output_node(), match.args[0]
    apply = partial(nodes.replace, mark, lambda call: gradient)
    return Proposal(value(gradient), apply, is_reported=False)


@RULE.rewrite(
    "checkpointed_linear_cross_entropy", any_call(fastops._linear_cross_entropy_stats.default)
)
def _checkpointed(match: Match) -> Proposal | None:
    """The backward will run this node again, so the forward needs only the statistics."""
    node = match.output_node()
    arguments: Any = node.args
    recomputed = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
    stats = next((user for user in node.users if user.args[1] == 0), None)
    if node.meta.get("recompute") not in recomputed or not any(arguments[-1]) or stats is None:
        return None

    def build(call: Call) -> Node:
        alone = call(node.target, *arguments[:-2], None, [False] * 3)
        alone.meta["recompute"] = CheckpointPolicy.PREFER_SAVE
        return call(operator.getitem, alone, 0)

    return replacing(stats, build, arguments[0])
