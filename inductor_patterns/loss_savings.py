"""Why a graph would not gain from a fused loss, if it would not. Measured on an H100 and x86."""

import math

from torch.fx import Node

from . import profit, reasons
from .loss_forms import Linear, Logits, Loss, read_linear
from .nodes import HALVES, hint, hinted_shape
from .reasons import Reason
from .user_graph import example, name, readers

# By device, the bytes of logits up to which chunks save little, and cost the host more.
_FEW_LOGITS = {"cpu": 4 << 20, "cuda": 256 << 20}
_CALLS = 3  # of our kernels, for one loss and its gradient


def _is_returned(node: Node) -> bool:
    return any(user.op == "output" for user in node.users)


def _passes_saved(loss: Loss, logits: Logits, sizes: list[int]) -> float:
    """Over the logits, if they are in memory."""
    x, trains = example(logits.node), example(loss.node).requires_grad
    classes, is_half = sizes[logits.dim], x.dtype in HALVES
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


def to_loss(loss: Loss, logits: Logits) -> Reason | None:
    x = example(logits.node)
    if (sizes := hinted_shape(x)) is None:
        return reasons.SIZED_BY_DATA
    if not (passes := _passes_saved(loss, logits, sizes)):
        return reasons.AS_FAST
    trains, is_product = example(loss.node).requires_grad, read_linear(logits) is not None
    if not (logits.node.op == "placeholder" or _is_returned(logits.node)):
        if is_product and trains and not loss.is_gather:
            if profit.is_ragged(x):
                return reasons.PADDED_LOGITS
            if profit.takes_fresh_pages(x) and not logits.slices:
                return reasons.OVERWRITES_PRODUCT
        if not is_product and (passes := passes - 1.5) <= 0:
            return reasons.FUSED_WITH_INPUT
    kept = math.prod(hinted_shape(example(loss.input.node)) or sizes)
    passes -= 2 * (math.prod(sizes) / kept - 1) * trains  # the gradient of what is cut off
    machine = profit.MACHINES[x.device.type]
    if passes * kept * x.itemsize / machine.bytes_per_us < _CALLS * machine.least_gain_us:
        return reasons.TOO_SMALL
    return None


def to_linear(loss: Loss, logits: Logits, linear: Linear) -> Reason | None:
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
