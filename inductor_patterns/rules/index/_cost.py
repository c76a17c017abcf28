"""The cost of sorting an index and summing each segment, against stock's scatter."""

import math

import torch
from torch.fx import Node

from ...core import nodes, reasons
from ...core.compat import parallel_num_threads
from ...core.cost import Cost, Estimate
from ...core.nodes import HALF_DTYPES, hint, hinted_shape, likely_size, value
from ...core.reasons import Reason
from ...core.user_graph import varies
from ...cost import fusion, model
from ...cost.hardware import hardware
from . import _scatter
from ._scatter import Gather, Scatter

_INDEX_BYTES = 8
_SHORT_LIST = 65536  # which a GPU sorts in two launches of our own
_LARGE_SUMS = 4 << 20  # bytes, in float32


def entry(kind: str, outer: int, inner: int, is_serial: bool) -> tuple[str, int]:
    """Its name in a table, and its first coordinate. The second is the bytes of the result."""
    layout, width = ("columns", outer) if outer > 1 and inner < 4 else ("rows", inner)
    return f"{kind} {layout}{' serial' * is_serial}", width


def estimate(
    root: Node, result: Node, scatter: Scatter, gather: Gather | None, sharers: int, sorts: bool
) -> Estimate | Reason:
    """`result` is `root`, or its 16-bit copy. `sharers` sums, with this one, share the sort.

    The first of them to be rewritten `sorts`. The host pays for that even if no other follows.
    """
    out, index, dim = value(root), value(scatter.index), scatter.dim
    sizes = hinted_shape(out)
    if sizes is None or (hint(index.numel()) is None and not gather and sharers == 1):
        return reasons.SIZED_BY_DATA
    operand = nodes.before_widening(gather.x if gather else scatter.values)
    counts = _scatter.constant(scatter.values) is not None
    is_unfused = not counts and not fusion.is_in_memory(operand)
    if is_unfused and fusion.is_expansion(operand, root):
        return reasons.STORES_LARGE

    device, has_base = hardware(out.device), not _scatter.is_zeros(scatter.base)
    outer, inner = math.prod(sizes[:dim]), math.prod(sizes[dim + 1 :])
    # A 16-bit sum is weighed against the float32 one that would take its place.
    is_widened, itemsize = out.dtype in HALF_DTYPES, max(out.itemsize, 4)
    is_called = fusion.is_opaque(root) and not is_widened
    is_serial = out.is_cpu and parallel_num_threads() == 1
    kind = "scatter_add" if is_called else "gather_scatter" if gather else "index_add"
    name, width = entry(kind, outer, inner, is_serial)
    stock_sorts = torch.are_deterministic_algorithms_enabled()
    # Only a message that no other op needs goes away.
    drops_messages = bool(gather) and is_called and len([*fusion.readers(scatter.values)]) == 1

    elements = value(scatter.values).numel() if varies(index.numel()) else 1

    def cost(growth: int) -> Cost:
        terms, rows = model.grown(index.numel(), growth), model.grown(out.size(dim), growth)
        read, written = (n * outer * inner * itemsize for n in (terms, rows))
        stock_us, our_us = model.kernel_us(device, read, name, width, written)
        copy_us = written / device.bytes_per_us
        if stock_sorts:  # and is slower after that too
            stock_us, our_us = our_us + 2 * _sort_us(out, terms, rows), our_us / 2
        if not has_base:
            stock_us += copy_us + model.mapping_us(device, written)
            narrow = written * value(result).itemsize / itemsize
            our_us += narrow / device.bytes_per_us + model.mapping_us(device, narrow, is_ours=True)
            stock_us += copy_us * (result is not root or is_widened)
        if drops_messages:
            stock_us += model.storing_us(device, read)
        our_us += _sort_us(out, terms, rows) / sharers
        scale = terms / max(likely_size(index.numel()), 1)
        stored_us = model.storing_us(device, scale * nodes.likely_bytes(value(operand)))
        penalties = (
            (has_base * model.storing_us(device, written), reasons.ADDS_IN_PLACE),
            (is_unfused * stored_us, reasons.FUSED_WITH_INPUT),
        )
        launches = 1 + (not has_base) + (result is not root or is_widened) - is_unfused
        sort_us = device.host_us["segment" if out.is_cuda and terms <= _SHORT_LIST else "sort"]
        host_us = (not counts) * device.host_us["segment"] + sorts * sort_us
        host_us -= launches * device.launch_us + stock_sorts * device.host_us["sort"]
        saves_memory = drops_messages or (is_widened and not has_base and written >= _LARGE_SUMS)
        reason = model.as_fast(device, reasons.ATOMICS_AS_FAST)
        if device.kernels is None:
            stock_us = min(stock_us, our_us + drops_messages * model.storing_us(device, read))
        return Cost(stock_us, our_us, host_us, reason, penalties, saves_memory, elements)

    return cost


def _sort_us(like: torch.Tensor, terms: int, rows: int) -> float:
    device = hardware(like.device)
    _, us = model.kernel_us(device, terms * _INDEX_BYTES, "sort", terms)
    return us + model.storing_us(device, 2 * rows * _INDEX_BYTES)
