"""Fuses a cross entropy with the log_softmax under it.

Before autograd, the fused loss is set beside stock's. The joint graph then shows which may be kept.
"""

import operator
from functools import partial

import torch
import torch.nn.functional as F
from torch.fx import Node

from ...core import nodes, reasons, saved
from ...core.compat import Match
from ...core.nodes import HALF_DTYPES, Call, aten, fastops, value
from ...core.rule import Proposal, Rule, Stage, any_call, replacing
from ...core.user_graph import as_read_by, caller_before, check_plain, example, may_edit
from ...cost import fusion
from . import _cost, _operands
from ._logits import Logits, Loss, any_varies

RULE = Rule(order=20, example=lambda x, index: F.cross_entropy(x, index))


def _offer_loss(loss: Loss, logits: Logits) -> None:
    """Sets the fused loss beside stock's, for `_choose` to choose."""
    first, call = caller_before(logits.reader), caller_before(loss.node)
    source = as_read_by(logits.reader, logits.node)
    fork = first(fastops._fork.default, source)
    x, stock_x = (first(operator.getitem, fork, side) for side in (0, 1))
    if may_edit(logits.reader, logits.node):
        stock_x = first(aten.clone.default, stock_x)

    of_rows, of_classes = _operands.split_slices(logits, logits.dim)
    x = _operands.sliced(x, of_classes, call)
    target = labels = _operands.target_of(loss, call)
    if of_rows:
        # Ignoring the rows that are cut off saves a copy of the others, and of their gradient.
        rows = call(aten.select.int, x, logits.dim, 0)
        layout = {"dtype": torch.int64, "memory_format": torch.contiguous_format}
        target = call(aten.full_like.default, rows, _operands.ignore_index(loss), **layout)
        kept = _operands.sliced(target, of_rows, call)
        call(aten.copy_.default, kept, call(aten.reshape_as.default, labels, kept))
    options = *_operands.options_of(loss), _operands.product(logits.scale)
    weight = _operands.weight_of(loss, call)
    result = call(fastops._cross_entropy.default, x, target, weight, logits.dim, *options)
    if of_rows and loss.reduction == "none":
        result = call(aten.reshape_as.default, _operands.sliced(result, of_rows, call), labels)
        result = call(aten.clone.default, result, memory_format=torch.contiguous_format)
    result = _operands.as_stock_gives_it(loss, result, call)

    sides = result, loss.node, source, example(loss.node).requires_grad
    with loss.node.graph.inserting_after(loss.node):
        either = loss.node.graph.call_function(fastops._either.default, sides)
    either.meta = dict(loss.node.meta)
    loss.node.replace_all_uses_with(either, lambda user: user is not either)
    logits.reader.replace_input_with(logits.node, stock_x)


@RULE.rewrite("cross_entropy", _operands.PATTERNS, stage=Stage.PRE_GRAD)
def _offer(match: Match) -> Proposal | None:
    if (found := _operands.read_match(match)) is None:
        return None
    loss, path = found
    # These kernels have no cap, and a scale that varies between calls would cause recompiles.
    while path[-1].cap is not None or any_varies(path[-1].scale):
        path.pop()
    x = example(path[-1].node)
    check_plain(x)
    if example(loss.node).dtype not in (x.dtype, torch.float32 if x.dtype in HALF_DTYPES else None):
        return None
    cost = _cost.of_loss(loss, path[-1])
    return Proposal(x, partial(_offer_loss, loss, path[-1]), cost, is_reported=False)


@RULE.rewrite("cross_entropy", any_call(fastops._either.default))
def _choose(match: Match) -> Proposal | None:
    """Between the fused loss, which saves its logits, and stock's, which may not."""
    either, logits = match.output_node(), match.args[2]
    return Proposal(
        value(logits),
        partial(saved.choose, either, ours=True),
        reasons.SAVES_A_COPY if match.args[3] and not saved.may_save(logits) else None,
        reads=logits,
        otherwise=partial(saved.choose, either, ours=False),
        is_reported=not nodes.is_backward(either),
    )


def _is_worth_fusing(node: Node) -> bool:
    """On the CPU our exponentials save more than another pass costs, unless that needs memory."""
    if value(node).is_cuda:
        return fusion.is_better_made_by_inductor(node)
    logits = fusion.producer(nodes.source(node))
    is_summed = any(reader.target is aten.add.Tensor for reader in fusion.readers(node))
    is_returned = any(reader.op == "output" for reader in fusion.readers(logits))
    return is_summed and logits.op != "placeholder" and not is_returned


@RULE.rewrite(
    "cross_entropy_backward_by_inductor", any_call(fastops._cross_entropy_backward.default)
)
def _decompose_backward(match: Match) -> Proposal | None:
    def build(call: Call) -> Node:
        return nodes.inline(call, fastops._cross_entropy_backward_pointwise.default, *node.args)

    node = match.output_node()
    return replacing(node, build, node) if _is_worth_fusing(node) else None
