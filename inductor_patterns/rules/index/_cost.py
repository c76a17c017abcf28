"""The cost of sorting an index and reducing each segment, against stock's scatter."""

import math

import torch
from torch import Tensor
from torch.fx import Node

from ...core import reasons, saved
from ...core.compat import parallel_num_threads
from ...core.cost import Cost, Estimate
from ...core.nodes import HALF_DTYPES, hint, hinted_shape, likely_bytes, likely_size, source, value
from ...core.reasons import Reason
from ...core.user_graph import varies
from ...cost import entries, fusion, model
from . import _program, _scatter, _terms
from ._messages import Walker, is_stored_anyway
from ._scatter import Scatter
from ._terms import Frame, Load, Term

_INDEX_BYTES, _CACHE_LINE = 8, 64
_ATEN_WINS_BEYOND = 8  # cache lines of a slice, against a sum with no sort
_SHORT_LIST = 65536  # which a GPU sorts in two launches of our own
_LARGE_SUMS = 4 << 20  # bytes, in float32
_INSTRUCTION = 0.3  # copy times, for the CPU's pass over a buffer in L1
# Stock's time over ours, for a column sum that Inductor does not split among a GPU's programs. That
# is one whose length is up to the data, and before torch 2.13 one that reads no whole tensor.
_SIZED_BY_DATA, _ONLY_GATHERS = 40, 10 if torch.__version__ < "2.13" else 1
_TALL = 16  # entries for each column; with fewer, the columns alone keep Inductor's kernel busy
# The same for the sums of bags, and for the gradient of their table:
_ATEN_BAGS = {"cpu": (1, 2), "cuda": (1.5, 3)}
_ATEN_BAG_LAUNCHES = 8  # of that gradient, apart from its sort


def _is_large(load: Load) -> bool:
    """Whether it is, or is cut from, a tensor with over a quarter of the messages' elements."""
    whole = getattr(value(fusion.producer(load.node)), "shape", ())
    own, messages = (math.prod(map(likely_size, shape)) for shape in (whole, load.frame.shape))
    return _program.is_wide(load) or 4 * own > messages


def stores_large(walker: Walker, loads: list[Load], result: Node) -> bool:
    """Whether a tensor of the size of the messages, which stock never stores, would be."""
    return any(
        load.index is None
        and _is_large(load)
        and walker.new_bytes(load.node)
        and not fusion.is_in_memory(load.node)
        and not saved.is_saved_by_stock(fusion.producer(load.node))
        and not _program.is_stored_mask(load)
        and fusion.is_expansion(load.node, result)
        for load in loads
    )


def unfused_bytes(walker: Walker, loads: list[Load]) -> list[int]:
    """Of each operand that Inductor would have computed in its own scatter."""
    owners = {fusion.producer(load.node) for load in loads}
    unfused = (n for n in owners if not fusion.is_in_memory(n) and not saved.is_saved_by_stock(n))
    return [size for size in map(walker.new_bytes, unfused) if size]


def extra_copies(term: Term, on_gpu: bool) -> tuple[float, float]:
    """Stock's copy times and ours, beyond those of one load, which is all that a table has."""
    parts = [*_terms.parts(term)]
    further = max(sum(isinstance(part, Load) and _program.is_wide(part) for part in parts) - 1, 0)
    interpreted = 0 if on_gpu or len(parts) == 1 else len(parts) * _INSTRUCTION
    return further / 2, further / 2 + interpreted


def estimate(
    root: Node,
    result: Node,
    scatter: Scatter,
    walker: Walker,
    term: Term,
    sharers: int,
    is_sorted: bool,
) -> Estimate | Reason:
    """`result` is `root`, or its 16-bit copy. `sharers` scatters, with this one, share the sort.

    The first of them to be rewritten sorts. The host pays for that even if no other follows.
    """
    out, index, dim = value(root), value(scatter.index), scatter.dim
    sizes, loads = hinted_shape(out), _terms.loads(term)
    gathers = any(load.index for load in loads)
    if sizes is None or (hint(index.numel()) is None and not gathers and sharers == 1):
        return reasons.SIZED_BY_DATA
    if stores_large(walker, loads, root):
        return reasons.STORES_LARGE

    device, has_base = model.hardware(out.device), not _scatter.is_zeros(scatter.base)
    outer, inner = math.prod(sizes[:dim]), math.prod(sizes[dim + 1 :])
    # A 16-bit sum is weighed against the float32 one that would take its place.
    is_widened, itemsize = out.dtype in HALF_DTYPES and scatter.is_sum, max(out.itemsize, 4)
    is_called = fusion.is_opaque(root) and not is_widened
    is_serial = out.is_cpu and parallel_num_threads() == 1
    kind = "gather_scatter" if gathers else "index_add"
    # Only on the CPU is there a table of ATen's scatter, which on a GPU is slower than Inductor's.
    kind = "scatter_add" if is_called and out.is_cpu else kind
    is_plain = isinstance(term, Load) and scatter.reduce in ("sum", "mean")
    name, width = entries.scatter(kind, outer, inner, is_serial and kind != "scatter_add")
    # The CPU goes across the outer axes only for a plain sum.
    our_entry = (name, width) if is_plain or out.is_cuda else entries.scatter(kind, 1, inner)
    stock_sorts = torch.are_deterministic_algorithms_enabled()
    is_computed = bool(loads) and scatter.values not in (load.node for load in loads)
    drops_messages = is_computed and is_called and not is_stored_anyway(scatter.values)
    stock_copies, our_copies = extra_copies(term, device.is_gpu)
    unfused = unfused_bytes(walker, loads)
    elements = math.prod(scatter.frame.shape) if varies(index.numel()) else 1

    def cost(growth: int) -> Cost:
        terms, rows = model.grown(index.numel(), growth), model.grown(out.size(dim), growth)
        read, written = (n * outer * inner * itemsize for n in (terms, rows))
        stock_us, _ = device.kernel_us(read, name, width, written)
        _, our_us = device.kernel_us(read, *our_entry, written)
        stock_us *= 2 - scatter.includes_base  # ATen first scatters over what it leaves out
        copy_us = written / device.bytes_per_us
        if stock_sorts:  # and is slower after that too
            stock_us, our_us = our_us + 2 * _sort_us(out, terms, rows), our_us / 2
        stock_us += stock_copies * read / device.bytes_per_us
        our_us = (our_us + our_copies * read / device.bytes_per_us) * bool(loads)
        if not has_base:
            stock_us += copy_us + device.mapping_us(written)
            narrow = written * value(result).itemsize / itemsize
            our_us += narrow / device.bytes_per_us + device.mapping_us(narrow, is_ours=True)
            stock_us += copy_us * (result is not root or is_widened)
        if drops_messages:
            stock_us += model.storing_us(device, read)
        our_us += _sort_us(out, terms, rows) / sharers
        scale = terms / max(likely_size(index.numel()), 1)
        penalties = (
            (has_base * model.storing_us(device, written), reasons.ADDS_IN_PLACE),
            (sum(model.storing_us(device, scale * n) for n in unfused), reasons.FUSED_WITH_INPUT),
        )
        launches = 1 + (not has_base) + (result is not root or is_widened) - bool(unfused)
        sort_us = device.host_us["segment" if out.is_cuda and terms <= _SHORT_LIST else "sort"]
        host_us = bool(loads) * device.host_us["segment"] + (not is_sorted) * sort_us
        host_us -= launches * device.launch_us + stock_sorts * device.host_us["sort"]
        saves_memory = drops_messages or (is_widened and not has_base and written >= _LARGE_SUMS)
        reason = model.as_fast(device, reasons.ATOMICS_AS_FAST)
        if device.kernels is None:
            stock_us = min(stock_us, our_us + drops_messages * model.storing_us(device, read))
        fixes_order = is_sorted and not has_base and not scatter.is_extremum
        return Cost(
            stock_us, our_us, host_us, reason, penalties, saves_memory, elements, fixes_order
        )

    return cost


def is_quick_unsorted(root: Node, scatter: Scatter) -> bool:
    """Threads then share the columns, by cache lines. Half of them are enough to beat stock."""
    sizes, dim = [*map(likely_size, value(root).shape)], scatter.dim
    lines = math.prod(sizes[dim + 1 :]) * value(root).itemsize / _CACHE_LINE
    if lines < 0.5 or (fusion.is_opaque(root) and lines > _ATEN_WINS_BEYOND):
        return False
    if parallel_num_threads() == 1 and not fusion.is_opaque(root):
        # Inductor needs no atomics either, so only huge pages are left to gain from.
        return model.hardware(value(root).device).mapping_us(likely_bytes(value(root))) > 0
    return 2 * math.prod(sizes[:dim]) * math.ceil(lines) >= parallel_num_threads()


def _reads(term: Term) -> int:
    loads = _terms.loads(term)
    return len({load.node for load in loads}) + _program.count_indices(loads)


def of_column_sum(result: Node, frame: Frame, walker: Walker, term: Term) -> Estimate | Reason:
    like, loads, columns = value(result), _terms.loads(term), math.prod(frame.shape[frame.end :])
    if (width := hint(columns)) is None:
        return reasons.SIZED_BY_DATA
    if stores_large(walker, loads, result):
        return reasons.STORES_LARGE
    device, unfused = model.hardware(like.device), unfused_bytes(walker, loads)
    stock_copies, our_copies = extra_copies(term, device.is_gpu)
    reads_whole = any(load.index is None and _program.is_wide(load) for load in loads)
    parts = walker.computed_nodes(source(result), frame)
    saves_memory = any(
        fusion.is_stored_for_reuse(part, _reads(walker.term(part, walker.frames[part])))
        for part in parts & walker.frames.keys()
    )

    def cost(growth: int) -> Cost:
        count = model.grown(frame.entries, growth)
        read = count * width * max(like.itemsize, 4)
        _, our_us = device.kernel_us(read, "gather_scatter rows", width, width)
        if not device.is_gpu:
            stock_us, _ = device.kernel_us(read, "sum columns 32-bit", width, count)
        elif hint(frame.entries) is None:
            stock_us = our_us * _SIZED_BY_DATA
        else:
            stock_us = our_us * (1 if reads_whole else _ONLY_GATHERS)
        stock_us += stock_copies * read / device.bytes_per_us
        our_us += our_copies * read / device.bytes_per_us
        scale = count / max(likely_size(frame.entries), 1)
        stored_us = sum(model.storing_us(device, scale * size) for size in unfused)
        is_tall = hint(frame.entries) is None or count >= _TALL * width
        stock_us = stock_us if is_tall and device.kernels else min(stock_us, our_us)
        rest = model.as_fast(device), ((stored_us, reasons.FUSED_WITH_INPUT),), saves_memory
        return Cost(stock_us, our_us, device.host_us["segment"], *rest, math.prod(frame.shape))

    return cost


def of_bags(indices: Tensor, rows: Tensor, result: Tensor, sorts: bool) -> Estimate | Reason:
    """For a kernel that gathers from `rows`. If it `sorts`, so does ATen's, in more launches."""
    device, width = model.hardware(rows.device), hint(rows.size(1))
    if width is None or hint(indices.numel()) is None:
        return reasons.SIZED_BY_DATA
    if device.kernels is None:
        return reasons.UNMEASURED

    def cost(growth: int) -> Cost:
        terms, written = model.grown(indices.numel(), growth), likely_bytes(result)
        read = terms * width * rows.itemsize
        _, our_us = device.kernel_us(read, "gather_scatter rows", width, written)
        stock_us = (
            _ATEN_BAGS[rows.device.type][sorts] * our_us
            + sorts * _sort_us(rows, terms, 0)
            + written / device.bytes_per_us
        )
        our_us += sorts * _sort_us(rows, terms, likely_size(result.size(0)))
        our_us += written / device.bytes_per_us
        host_us = device.host_us["segment"] + device.host_us["inductor"]
        host_us -= device.host_us["aten"] * (_ATEN_BAG_LAUNCHES if sorts else 1)
        return Cost(stock_us, our_us, host_us, reasons.ATEN_AS_FAST, elements=indices.numel())

    return cost


def _sort_us(like: Tensor, terms: int, rows: int) -> float:
    device = model.hardware(like.device)
    _, us = device.kernel_us(terms * _INDEX_BYTES, "sort", terms)
    return us + model.storing_us(device, 2 * rows * _INDEX_BYTES)
