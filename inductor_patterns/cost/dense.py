"""The cost of a kernel that reduces along an axis, against Inductor's fused code."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node

from ..core import reasons
from ..core.cost import Cost, Estimate
from ..core.nodes import (
    aten,
    has_shape,
    hint,
    hinted_shape,
    is_contiguous,
    likely_bytes,
    value,
)
from ..core.reasons import Reason
from ..core.user_graph import varies
from . import entries, fusion, model


def entry(kernel: str, x: Tensor, dims: Sequence[int], sizes: Sequence[int]) -> entries.Entry:
    """`sizes` stands for the shape of `x`."""
    strides = [hint(stride) or 0 for stride in x.stride()]
    return entries.dense(kernel, sizes, strides, x.itemsize, dims, x.is_cuda)


def grown_shape(x: Tensor, growth: int) -> tuple[list[int], int | torch.SymInt]:
    """With the first size that varies taken for the batch's, and the number of elements."""
    axis = next((axis for axis, size in enumerate(x.shape) if varies(size)), 0)
    sizes = [model.grown(size, growth if a == axis else 1) for a, size in enumerate(x.shape)]
    return sizes, x.numel()


def estimate(
    kernel: str,
    inputs: Sequence[Node],
    dims: Sequence[int],
    result: Node,
    matched: Sequence[Node],
    overwrites: bool = False,
) -> Estimate | Reason:
    """`overwrites` tells whether the kernel can write its result over its first input."""
    x, out = value(inputs[0]), likely_bytes(value(result))
    if hinted_shape(x) is None:
        return reasons.SIZED_BY_DATA
    if not fusion.is_stored(result) and 8 * out > likely_bytes(x):
        return reasons.FUSED_WITH_USER
    if fusion.needs_padded_rows(result):
        return reasons.NEEDS_PADDING
    unfused = [node for node in inputs if not fusion.is_in_memory(node)]
    if any(node.target is aten.clone.default for node in unfused):  # which transposes
        return reasons.FUSED_WITH_INPUT
    if any(fusion.is_expansion(node, result) for node in unfused):
        return reasons.STORES_LARGE

    device = model.hardware(x.device)
    spent = [node for node in inputs if fusion.is_spent(node, matched)]
    fits = x.dtype == value(result).dtype and is_contiguous(inputs[0])
    is_in_place = overwrites and fits and inputs[0] in spent
    stock_is_in_place = any(
        node not in unfused and likely_bytes(value(node)) == out for node in spent
    )
    # Inductor can do an op that only reads on the way, in any kernel that touches the same tensor.
    is_shared = not has_shape(result, x.shape) and fusion.has_neighbour(inputs[0], matched)

    def cost(growth: int) -> Cost:
        sizes, elements = grown_shape(x, growth)
        scale = math.prod(sizes) / max(math.prod(grown_shape(x, 1)[0]), 1)
        read = scale * sum(likely_bytes(value(node)) for node in inputs)
        name, shape = entry(kernel, x, dims, sizes)
        stock_us, our_us = device.kernel_us(read + scale * out, name, *shape)
        if name in (device.kernels or ()):
            stock_us += 0 if stock_is_in_place else device.mapping_us(scale * out)
            our_us += 0 if is_in_place else device.mapping_us(scale * out, is_ours=True)
        stored_us = sum(model.storing_us(device, scale * likely_bytes(value(n))) for n in unfused)
        penalties = (
            (stored_us, reasons.FUSED_WITH_INPUT),
            (is_shared * model.sharing_us(device, read, stock_us), reasons.SHARES_ITS_PASS),
        )
        # Stock's kernel stays if it has other work.
        host_us = device.host_us["dense"] - device.launch_us * (not unfused and not is_shared)
        return Cost(stock_us, our_us, host_us, model.as_fast(device), penalties, elements=elements)

    return cost
