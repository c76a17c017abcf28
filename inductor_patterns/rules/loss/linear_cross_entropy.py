"""Fuses a cross entropy with the linear layer before it, so that the logits are never whole."""

import operator
from collections.abc import Sequence
from functools import partial, reduce

import torch
import torch.nn.functional as F
from torch.fx import Node

from ...core import nodes, reasons
from ...core.compat import Match
from ...core.nodes import Call, aten, fastops, value
from ...core.reasons import Invalid
from ...core.rule import Proposal, Rule, Stage, any_call
from ...core.user_graph import as_read_by, caller_before, check_plain, example
from . import _cost, _operands
from ._logits import Linear, Logits, Loss, any_varies, is_replaceable, read_linear

RULE = Rule(order=10, example=lambda x, index: F.cross_entropy(F.linear(x, x.cos()), index))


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
    cost = _cost.of_head(loss, path[-1], linear)
    return Proposal(logits, partial(_fuse_linear, loss, path, linear), cost)


@RULE.rewrite("linear_cross_entropy_backward", any_call(fastops._reading.default))
def _remove_marker(match: Match) -> Proposal | None:
    """The marker stays in the copy of the graph from which we learn what stock saves."""
    mark, gradient = match.output_node(), match.args[0]
    apply = partial(nodes.replace, mark, lambda call: gradient)
    return Proposal(value(gradient), apply, is_reported=False)


@RULE.rewrite(
    "linear_cross_entropy", any_call(fastops._linear_cross_entropy_stats.default), stage=Stage.SPLIT
)
def _drop_unread_gradients(match: Match) -> Proposal | None:
    """Each costs a matmul. None is read if the loss is detached, or if the backward makes them."""
    node = match.output_node()
    *operands, grad_output, needs_grad = node.args
    is_read = [any(item.args[1] == i and item.users for item in node.users) for i in (1, 2, 3)]
    if is_read == list(needs_grad):  # type: ignore[arg-type]
        return None

    def apply() -> None:
        rest = grad_output if any(is_read) else None, is_read
        node.replace_all_uses_with(nodes.caller_before(node)(node.target, *operands, *rest))
        nodes.erase_if_dead(node)

    return Proposal(value(nodes.source(node)), apply, is_reported=False)
