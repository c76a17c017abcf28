"""Fuses a cross entropy with the log_softmax under it.

Before autograd, the fused loss is set beside stock's. The joint graph then shows which may be kept.
"""

import math
import operator
from functools import partial

import torch
import torch.nn.functional as F
from torch.fx import Node

from ...core import nodes, reasons, saved
from ...core.compat import Match
from ...core.nodes import HALF_DTYPES, Call, aten, fastops, hint, hinted_shape, value
from ...core.reasons import Reason
from ...core.rule import Proposal, Rule, Stage, any_call, replacing
from ...core.user_graph import as_read_by, caller_before, check_plain, example, may_edit
from ...cost import fusion, model
from . import _operands
from ._logits import Logits, Loss, any_varies, read_linear

RULE = Rule(order=20, example=lambda x, index: F.cross_entropy(x, index))

_CALLS = 3  # of our kernels, for one loss and its gradient


def _passes_saved(loss: Loss, logits: Logits, sizes: list[int]) -> float:
    """Over the logits, if they are in memory."""
    x, trains = example(logits.node), example(loss.node).requires_grad
    classes, is_half = sizes[logits.dim], x.dtype in HALF_DTYPES
    if not x.is_cuda:
        return 0.0 if classes < 10 else 10.0 if trains else 2.0
    if trains and loss.is_gather:  # stock scatters the gradient into a tensor of zeros
        return 4.0
    if hint(x.stride(logits.dim)) != 1:
        return 3.5 if trains else 0.9
    if classes >= 16384 and math.prod(sizes) <= 128 * classes:  # Inductor takes several launches
        return 8.0 if trains else 2.0
    if classes % 8:  # Inductor loads such rows one element at a time
        return (2.0 if is_half else 1.5) * (1.0 if trains else 0.5)
    if is_half and classes > 1024:
        return 1.2 if trains else 0.9
    return 0.0


def _reason_to_decline(loss: Loss, logits: Logits) -> Reason | None:
    x = example(logits.node)
    if (sizes := hinted_shape(x)) is None:
        return reasons.SIZED_BY_DATA
    if not (passes := _passes_saved(loss, logits, sizes)):
        return reasons.AS_FAST
    trains, is_product = example(loss.node).requires_grad, read_linear(logits) is not None
    if not (
        logits.node.op == "placeholder" or any(user.op == "output" for user in logits.node.users)
    ):
        if is_product and trains and not loss.is_gather:
            if fusion.is_ragged(x):
                return reasons.PADDED_LOGITS
            if model.takes_fresh_pages(x) and not logits.slices:
                return reasons.OVERWRITES_PRODUCT
        if not is_product and (passes := passes - 1.5) <= 0:
            return reasons.FUSED_WITH_INPUT
    kept = math.prod(hinted_shape(example(loss.input.node)) or sizes)
    passes -= 2 * (math.prod(sizes) / kept - 1) * trains  # the gradient of what is cut off
    device = model.DEVICES[x.device.type]
    if passes * kept * x.itemsize / device.bytes_per_us < _CALLS * device.least_gain_us:
        return reasons.TOO_SMALL
    return None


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
    reason = _reason_to_decline(loss, path[-1])
    return Proposal(x, partial(_offer_loss, loss, path[-1]), reason, is_reported=False)


@RULE.rewrite("cross_entropy", any_call(fastops._either.default))
def _choose(match: Match) -> Proposal | None:
    """Between the fused loss, which saves its logits, and stock's, which may not."""
    either, logits = match.output_node(), match.args[2]
    return Proposal(
        value(logits),
        partial(saved.choose, either, ours=True),
        reasons.SAVES_A_COPY if match.args[3] and not saved.may_save(logits) else None,
        otherwise=partial(saved.choose, either, ours=False),
        is_reported=not nodes.is_backward(either),
    )


def _is_worth_fusing(node: Node) -> bool:
    # On the CPU our exponentials save more than another pass costs.
    return value(node).is_cuda and fusion.is_better_made_by_inductor(node)


@RULE.rewrite(
    "cross_entropy_backward_by_inductor", any_call(fastops._cross_entropy_backward.default)
)
def _decompose_backward(match: Match) -> Proposal | None:
    def build(call: Call) -> Node:
        return nodes.inline(call, fastops._cross_entropy_backward_pointwise.default, *node.args)

    node = match.output_node()
    return replacing(node, build, node) if _is_worth_fusing(node) else None
