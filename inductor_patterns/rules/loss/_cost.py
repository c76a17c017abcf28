"""The costs of a fused loss and of a fused head, from the graph as the user wrote it."""

import math

import torch

from ...core import reasons
from ...core.cost import Cost, Estimate
from ...core.nodes import hint, hinted_shape
from ...core.reasons import Reason
from ...core.user_graph import example, readers
from ...cost import dense, fusion, model
from ...cost.hardware import hardware
from ._logits import Linear, Logits, Loss, read_linear

# These follow `fastops/_ops/loss/chunks.py`. By device, the logits that it takes in one go:
_FEW_LOGITS = {"cpu": 4 << 20, "cuda": 256 << 20}
_CHUNKS = 4
_ATEN_CALLS = 6  # for each chunk, and again around them all


def _times(loss: Loss, logits: Logits, growth: int) -> tuple[float, float, float]:
    """Stock's and ours, on logits that are in memory, and the bytes of those that count."""
    x, trains = example(logits.node), example(loss.node).requires_grad
    sizes, _ = dense.grown_shape(x, growth)
    size = math.prod(dense.grown_shape(example(loss.input.node), growth)[0]) * x.itemsize
    kernel = "cross_entropy"
    if trains:  # under a gather, stock's GPU code scatters the gradient into a tensor of zeros
        kernel = "log_probs_train" if loss.is_gather and x.is_cuda else "cross_entropy_train"
    entry, shape = dense.entry(kernel, x, [logits.dim], sizes, x.is_cuda)
    return *model.kernel_us(hardware(x.device), size * (1 + trains), entry, *shape), size


def of_loss(loss: Loss, logits: Logits) -> Estimate | Reason:
    x, trains = example(logits.node), example(loss.node).requires_grad
    if hinted_shape(x) is None:
        return reasons.SIZED_BY_DATA
    is_given = logits.node.op == "placeholder" or any(u.op == "output" for u in logits.node.users)
    is_product = read_linear(logits) is not None
    if is_product and not is_given and trains and not loss.is_gather and fusion.is_ragged(x):
        return reasons.PADDED_LOGITS
    device = hardware(x.device)
    is_shared = any(r is not logits.reader and r.op != "output" for r in readers(logits.node))

    def cost(growth: int) -> Cost:
        stock_us, our_us, size = _times(loss, logits, growth)
        sizes, elements = dense.grown_shape(x, growth)
        cut_off = max(math.prod(sizes) * x.itemsize - size, 0)
        unfused_us = 0 if is_given or is_product else model.storing_us(device, size)
        shared_us = is_shared * model.sharing_us(device, size * (1 + trains), stock_us)
        penalties = (
            (trains * cut_off / device.bytes_per_us, reasons.AS_FAST),  # for its gradient of zeros
            (unfused_us, reasons.FUSED_WITH_INPUT),
            (shared_us, reasons.SHARES_ITS_PASS),
        )
        calls = 1 + trains + (loss.reduction != "none")
        # A loss has more to check, and more arguments, than other dense kernels.
        host_us = calls * (2 * device.host_us["dense"] - device.launch_us)
        return Cost(stock_us, our_us, host_us, model.as_fast(device), penalties, elements=elements)

    return cost


def of_head(loss: Loss, logits: Logits, linear: Linear) -> Estimate | Reason:
    x, trains = example(logits.node), example(loss.node).requires_grad
    sizes, width = hinted_shape(example(loss.input.node)), hint(example(linear.x).size(-1))
    if sizes is None or width is None:
        return reasons.SIZED_BY_DATA
    classes = sizes[loss.input.dim]
    if classes < 2 * width:
        return reasons.FEW_LOGITS
    if trains and loss.reduction == "none":
        return reasons.FOURTH_MATMUL
    device = hardware(x.device)
    # Each further chunk reads the weights again. If they train, it adds to their gradient instead,
    # behind which the reading hides, and the backward scales that.
    trains_weights = trains and example(linear.matrix).requires_grad
    passes = 2 * _CHUNKS if trains_weights else _CHUNKS - 1
    weights_us = passes * classes * width * x.itemsize / device.bytes_per_us
    calls_us = _ATEN_CALLS * device.host_us["aten"] + device.host_us["dense"]
    # Each call holds this until its backward, where stock's holds the logits.
    held = trains_weights * classes * width * (4 if x.dtype == torch.float16 else x.itemsize)

    def cost(growth: int) -> Cost:
        stock_us, our_us, size = _times(loss, logits, growth)
        elements = dense.grown_shape(x, growth)[1]
        if size < held:
            return Cost(0, weights_us, 2 * calls_us, reasons.FEW_ROWS, elements=elements)
        if size <= _FEW_LOGITS[x.device.type]:
            return Cost(0, 0, 2 * calls_us, reasons.FEW_LOGITS, elements=elements)
        stock_us += model.mapping_us(device, size)
        our_us += model.mapping_us(device, size / _CHUNKS) + weights_us
        host_us = (_CHUNKS + 1) * calls_us
        return Cost(
            stock_us, our_us, host_us, reasons.MANY_WEIGHTS, saves_memory=True, elements=elements
        )

    return cost
