"""Why a graph would not gain from a fused loss, if it would not. Measured on an H100 and x86."""

import math

from torch.fx import Node

from . import profit
from .loss_forms import Linear, Logits, Loss
from .nodes import HALVES, hint
from .user_graph import example, name, readers

# By device, the bytes of logits up to which chunks save little, and cost the host more.
_FEW_LOGITS = {"cpu": 4 << 20, "cuda": 256 << 20}
_CALLS = 3  # of our kernels, for one loss and its gradient


def _sizes(node: Node) -> list[int] | None:
    sizes = [size for size in map(hint, example(node).shape) if size is not None]
    return sizes if len(sizes) == example(node).dim() else None


def _is_in_memory(node: Node) -> bool:
    is_returned = any(user.op == "output" for user in node.users)
    return is_returned or node.op == "placeholder" or name(node) in ("linear", "matmul", "mm")


def _gpu_passes_saved(
    lanes: int, classes: int, is_rows: bool, is_half: bool, trains: bool
) -> float:
    if not is_rows:
        return 3.5 if trains else 0.9
    if lanes <= 128 and classes >= 16384:  # Inductor takes several launches
        return 8.0 if trains else 2.0
    if classes % 8:  # Inductor loads such rows one element at a time
        return (2.0 if is_half else 1.5) * (1.0 if trains else 0.5)
    if is_half and classes > 1024:
        return 1.2 if trains else 0.9
    return 0.0


def to_loss(loss: Loss, logits: Logits) -> str | None:
    x, sizes = example(logits.node), _sizes(logits.node)
    if sizes is None:
        return "its size depends on the data"
    classes, is_rows = sizes[logits.dim], hint(x.stride(logits.dim)) == 1
    trains = example(loss.node).requires_grad
    if x.is_cuda:
        lanes = math.prod(sizes) // classes
        passes = _gpu_passes_saved(lanes, classes, is_rows, x.dtype in HALVES, trains)
    else:
        passes = 0.0 if classes < 10 else 10.0 if trains else 2.0
    if not passes:
        return "Inductor's own kernel is as fast"
    if not _is_in_memory(logits.node) and (passes := passes - 1.5) <= 0:
        return "Inductor fuses it with what computes its input"
    kept = math.prod(_sizes(loss.input.node) or sizes)
    passes -= 2 * (math.prod(sizes) / kept - 1) * trains  # the gradient of what is cut off
    machine = profit.MACHINES[x.device.type]
    if passes * kept * x.itemsize / machine.bytes_per_us < _CALLS * machine.least_gain_us:
        return "too small to repay a separate call"
    return None


def to_linear(loss: Loss, logits: Logits, linear: Linear) -> str | None:
    result, sizes = example(logits.node), _sizes(loss.input.node)
    width = hint(example(linear.x).size(-1))
    if sizes is None or width is None:
        return "its size depends on the data"
    classes = sizes[loss.input.dim]
    rows, trains = math.prod(sizes) // classes, example(loss.node).requires_grad
    if rows * classes * result.itemsize <= _FEW_LOGITS[result.device.type] or classes < 2 * width:
        return "its logits take little memory"
    if trains and loss.reduction == "none":
        return "a gradient for each row costs a fourth matmul: call fastops.linear_cross_entropy"
    heads = sum(name(user) == name(logits.node) for user in readers(linear.matrix))
    if trains and heads > 1 and rows < width:
        return "each use of the layer would hold a gradient that is larger than its logits"
    return None
