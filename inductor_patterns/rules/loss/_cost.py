"""The costs of the kernels on logits that are in memory, and of a head that goes by chunks."""

import math
import os

import torch

from ...core import reasons
from ...core.cost import Cost, Estimate
from ...core.nodes import aten, hint, hinted_shape, likely_bytes, likely_size, value
from ...core.reasons import Reason
from ...cost import dense, fusion, model
from ._algebra import Kind
from ._layers import Layer
from ._plan import Plan
from ._rows import Root

# These follow `fastops/_ops/loss/chunks.py`. By device, the logits that it takes in one go:
_FEW_LOGITS = {"cpu": 4 << 20, "cuda": 256 << 20}
_CHUNKS = 4
_ATEN_CALLS = 6  # for each chunk, and again around them all
# Shorter rows leave the kernel of the statistics, which takes one at a time, too little to do.
_FEWEST_CLASSES = {"cpu": 512, "cuda": 4096}
# Logits that would take more of the device's memory than this are made again in the backward.
_LARGE_SHARE = 1 / 8


def _times(plan: Plan, growth: int) -> tuple[float, float, float]:
    """Stock's and ours, on logits that are in memory, and the bytes of those that count.

    The tables have a cross entropy. Every other loss gives stock more to do than it gives us.
    """
    x, trains = value(plan.root.node), bool(plan.gradients)
    sizes, _ = dense.grown_shape(x, growth)
    members = plan.region.members
    read = max(
        likely_bytes(value(n)) // value(n).itemsize
        for n in members
        if members[n].poly.atoms(Kind.PROBS)
    )
    size = math.prod(sizes) * x.itemsize * min(read * x.itemsize / likely_bytes(x), 1)
    kernel = "cross_entropy"
    if trains:  # under a gather, stock's GPU code scatters the gradient into a tensor of zeros
        scatters = any(fusion.is_scatter(n) for member in members for n in member.all_input_nodes)
        kernel = "log_probs_train" if scatters and x.is_cuda else "cross_entropy_train"
    entry, shape = dense.entry(kernel, x, [plan.root.axis], sizes)
    sides = 2 if plan.statistics.teacher else 1
    return *model.hardware(x.device).kernel_us(sides * size * (1 + trains), entry, *shape), size


def of_logits(plan: Plan, is_dense: bool) -> Estimate | Reason:
    x, trains = value(plan.root.node), bool(plan.gradients)
    if hinted_shape(x) is None:
        return reasons.SIZED_BY_DATA
    if not is_dense and likely_size(plan.region.classes) < _FEWEST_CLASSES[x.device.type]:
        return reasons.AS_FAST
    device = model.hardware(x.device)
    is_returned = any(user.op == "output" for node in plan.leaks for user in node.users)
    unfused = sum(not (fusion.is_in_memory(root.node) or is_returned) for root in plan.region.roots)
    unfused += not is_dense and trains and not any(map(fusion.is_stored, plan.gradient_exits))
    is_shared = any(
        reader in plan.needed and reader.op != "output" and reader not in plan.region.members
        for node in plan.leaks
        for reader in fusion.readers(node)
    )

    def cost(growth: int) -> Cost:
        stock_us, our_us, size = _times(plan, growth)
        sizes, elements = dense.grown_shape(x, growth)
        cut_off = max(math.prod(sizes) * x.itemsize - size, 0)
        penalties = (
            (trains * cut_off / device.bytes_per_us, reasons.AS_FAST),  # for its gradient of zeros
            (unfused * model.storing_us(device, size), reasons.FUSED_WITH_INPUT),
            (
                is_shared * model.sharing_us(device, size * (1 + trains), stock_us),
                reasons.SHARES_ITS_PASS,
            ),
        )
        # A loss has more to check, and more arguments, than other dense kernels.
        host_us = (1 + trains) * (2 * device.host_us["dense"] + device.launch_us)
        return Cost(stock_us, our_us, host_us, model.as_fast(device), penalties, elements=elements)

    return cost


def _memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def takes_much_memory(plan: Plan) -> bool:
    size = sum(likely_bytes(value(root.node)) for root in plan.region.roots)
    return size > _LARGE_SHARE * _memory(value(plan.root.node).device)


def is_of_a_vocabulary(root: Root) -> bool:
    """Whether these logits come from a linear layer that would be worth fusing."""
    x = value(root.node)
    classes = likely_size(x.size(root.axis))
    products = (n for n in fusion.fused_into(root.node) if fusion.calls(n, (aten.mm, aten.addmm)))
    widths = (likely_size(value(n.all_input_nodes[-1]).size(0)) for n in products)
    return any(_has_many_classes(classes, width, x.device) for width in widths)


def _has_many_classes(classes: int, width: int, device: torch.device) -> bool:
    return classes >= max(2 * width, _FEWEST_CLASSES[device.type])


def of_head(plan: Plan, layers: list[Layer], trains_weight: bool) -> Estimate | Reason:
    x, classes = value(plan.root.node), hint(plan.region.classes)
    widths = [hint(layer.x.shape[1]) or 0 for layer in layers]
    if hinted_shape(x) is None or classes is None or not all(widths):
        return reasons.SIZED_BY_DATA
    if not _has_many_classes(classes, widths[0], x.device):
        return reasons.FEW_LOGITS
    device = model.hardware(x.device)
    # Each further chunk reads the weights again. If they train, it adds to their gradient instead,
    # behind which the reading hides, and the backward scales that.
    passes = 2 * _CHUNKS if trains_weight else _CHUNKS - 1
    weights_us = passes * classes * widths[0] * x.itemsize / device.bytes_per_us
    calls_us = _ATEN_CALLS * device.host_us["aten"] + device.host_us["dense"]

    def cost(growth: int) -> Cost:
        stock_us, our_us, size = _times(plan, growth)
        elements = dense.grown_shape(x, growth)[1]
        if size <= _FEW_LOGITS[x.device.type]:
            return Cost(0, 0, 2 * calls_us, reasons.FEW_LOGITS, elements=elements)
        stock_us += len(layers) * device.mapping_us(size)
        our_us += len(layers) * device.mapping_us(size / _CHUNKS) + weights_us
        host_us = (_CHUNKS + 1) * calls_us
        return Cost(
            stock_us, our_us, host_us, reasons.MANY_WEIGHTS, saves_memory=True, elements=elements
        )

    return cost
