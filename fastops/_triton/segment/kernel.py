"""The kernels that reduce the messages of each segment into one row of the result.

A column is one element of a message. A program has a tile of columns, and `ROWS` slots. A row

- takes one slot if it is short, and walks its entries side by side with its neighbours;
- takes all the slots if it is far longer than its neighbours; or
- is split if it has more than `chunk` entries. It is cut at the multiples of `chunk`, and its first
  chunk also takes the entries before the first multiple. Each chunk has a program of its own, and a
  second launch merges them.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from ..checks import as_row, assert_in_range
from ..launcher import Constants, wait_for_previous_kernel
from ..math import divide
from ..reducer import Params, init, merge_along, merge_in_loop, update
from ..summation import corrected
from . import messages
from .program import Program

_VARYING = [*messages.VARYING, "rows", "chunks", "chunk", "tasks", "entries", "rowptr", "perm"]
# The indices that a program of `merge_chunks` checks at a time.
CHECKED_IN_MERGE = tl.constexpr(1024)


@dataclass(frozen=True, repr=False)
class Config(Constants):
    ROWS: int
    COLUMNS: int
    SPAN: int  # rows of one program
    UNROLL: int  # entries of a slot that are in flight at once
    SPARSE: bool  # most rows are empty, and get no slot
    ROWS_FIRST: bool  # neighbouring programs share their columns, and not their rows
    ROW_AXIS: int  # where it sees no contiguous axis, Triton lays threads along axis 0
    VECTOR: int
    MEAN: bool
    EMPTY_IS_ZERO: bool
    MERGE_CHECKS: bool  # `merge_chunks` checks the CSR, while it waits for the chunks
    MATH: tl.dtype
    PRECISE: bool  # the entries have more than 16 bits
    INDEX: tl.dtype
    PROGRAM: Program | None  # which `merge_chunks` does without


@triton.jit
def _params(K: tl.constexpr):
    one = tl.full((), 1, K.MATH)
    return Params(one, one, one)


@triton.jit
def _row_at(rowptr, rows, position):
    """Where the row that holds `position` starts and stops, and that row."""
    WAYS: tl.constexpr = 64
    row, span = tl.zeros((), tl.int64), rows.to(tl.int64) + 1
    while span > 1:
        span = (span + WAYS - 1) // WAYS
        later = row + span * (tl.arange(0, WAYS) + 1)
        has_begun = tl.load(rowptr + later, later <= rows, position + 1) <= position
        row += span * tl.sum(has_begun.to(tl.int32))
    return tl.load(rowptr + row), tl.load(rowptr + tl.minimum(row + 1, rows)), row


@triton.jit
def _slots(COUNT: tl.constexpr, K: tl.constexpr):
    return tl.expand_dims(tl.arange(0, COUNT), 1 - K.ROW_AXIS)


@triton.jit
def _split(column, inner):
    """A column's outer and inner index. `inner` is None if there is one outer index."""
    if inner is None:
        return 0, column
    else:
        return column // inner, column % inner


@triton.jit
def _reduce_slots(
    inputs, row, begin, end, longest, STEP: tl.constexpr, OP: tl.constexpr, K: tl.constexpr
):
    """For each slot, the state of every `STEP`th entry of `row` from `begin` to `end`."""
    operands, indices, perm, in_columns = inputs
    UNROLL: tl.constexpr = K.UNROLL
    PRECISE: tl.constexpr = K.PRECISE
    P: tl.constexpr = K.PROGRAM
    row_max, row_sum, error = init((begin + in_columns).shape, K.MATH)
    fixed = messages.load_fixed(operands, row + tl.zeros_like(begin), begin < end, P)
    for done in range(0, longest, UNROLL * STEP):
        # Each kind of load is issued for all the entries before the next kind needs it.
        masks, positions, slices, loaded, tiles = (), (), (), (), ()
        for i in tl.static_range(UNROLL):
            at = begin + (done + i * STEP)
            masks += (at < end,)
            positions += (at if perm is None else tl.load(perm + at, masks[i], 0).to(K.INDEX),)
        for i in tl.static_range(UNROLL):
            slices += (messages.find_slices(indices, positions[i], masks[i], P),)
        for i in tl.static_range(UNROLL):
            loaded += (
                messages.load_operands(operands, fixed, positions[i], masks[i], slices[i], P),
            )
        for i in tl.static_range(UNROLL):
            value = tl.where(masks[i], messages.evaluate(loaded[i], P), OP.pad)
            value = tl.broadcast_to(value, row_sum.shape)
            tiles += ((value, value),)
        row_max, row_sum, error = update((row_max, row_sum, error), tiles, PRECISE, _params(K), OP)
    return row_max, row_sum, error


@triton.jit
def _reduce_with_all_slots(inputs, row, begin, end, OP: tl.constexpr, K: tl.constexpr):
    row, begin, end = row.to(K.INDEX), begin.to(K.INDEX), end.to(K.INDEX)
    state = _reduce_slots(inputs, row, begin + _slots(K.ROWS, K), end, end - begin, K.ROWS, OP, K)
    return merge_along(state, K.ROW_AXIS, K.PRECISE, _params(K), OP)


@triton.jit
def _store_rows(result, column, row, mask, state, length, OP: tl.constexpr, K: tl.constexpr):
    out, base, rows, columns, inner = result
    mask &= column < columns
    value = OP.finalize(state[0], state[1], _params(K), OP)
    if K.MEAN:
        value = divide(value, tl.maximum(length, 1).to(K.MATH))
    if K.EMPTY_IS_ZERO:
        value = tl.where(length > 0, value, 0.0)
    outer, within = _split(column, inner)
    offset = (outer * rows + row) * (columns if inner is None else inner) + within
    if base is not None:
        # Adding 0 to an untouched row would turn its -0 into +0.
        before = tl.load(base + offset, mask).to(K.MATH)
        value = tl.where(length > 0, before + value, before)
    tl.store(out + offset, value, mask)


@triton.jit
def _extents(rowptr, row, mask, K: tl.constexpr):
    begin = tl.load(rowptr + row, mask, 0).to(K.INDEX)
    return begin, tl.load(rowptr + row + 1, mask, 0).to(K.INDEX) - begin


@triton.jit
def _reduce_rows(
    inputs, result, column, rowptr, chunk, row, mask, OP: tl.constexpr, K: tl.constexpr
):
    """Writes each slot's row, unless it is split."""
    begin, length = _extents(rowptr, row, mask, K)
    mask &= length <= chunk
    length = tl.where(mask, length, 0)
    longest = tl.max(length)
    if longest > 16:
        NONE: tl.constexpr = K.INDEX.get_int_max_value()
        is_long = length > 16 + 2 * tl.sum(length) // K.ROWS
        long_row = tl.min(tl.where(is_long, row, NONE))
        while long_row != NONE:
            start, count = _extents(rowptr, long_row, True, K)
            whole = _reduce_with_all_slots(inputs, long_row, start, start + count, OP, K)
            _store_rows(result, column, long_row, True, whole, count, OP, K)
            long_row = tl.min(tl.where(is_long & (row > long_row), row, NONE))
        mask &= ~is_long
        length = tl.where(mask, length, 0)
        longest = tl.max(length)
    row_max, row_sum, error = _reduce_slots(inputs, row, begin, begin + length, longest, 1, OP, K)
    row_sum = corrected(row_sum, error) if K.PRECISE else row_sum
    _store_rows(result, column, row, mask, (row_max, row_sum), length, OP, K)


@triton.jit
def _reduce_sparse_rows(
    inputs, result, column, rowptr, chunk, first, step, rows, OP: tl.constexpr, K: tl.constexpr
):
    """`SPAN` rows, `step` apart so that a dense range of them is shared among the programs."""
    tl.static_assert(tl.constexpr(K.SPAN) <= 32, "each row needs a bit of `pending`")
    place = _slots(K.SPAN, K)
    spanned = first + place * step
    _, length = _extents(rowptr, spanned, spanned < rows, K)
    empty = init((place + column).shape, K.MATH)
    _store_rows(result, column, spanned, (spanned < rows) & (length == 0), empty, length, OP, K)

    pending = tl.sum((length > 0).to(tl.uint32) << place.to(tl.uint32))
    while pending != 0:
        bit = tl.zeros_like(_slots(K.ROWS, K)).to(tl.uint32)
        for slot in tl.static_range(tl.constexpr(K.ROWS)):
            rest = pending & (pending - 1)
            bit = tl.where(_slots(K.ROWS, K) == slot, pending ^ rest, bit)
            pending = rest
        exponent = (bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
        _reduce_rows(
            inputs, result, column, rowptr, chunk, first + exponent * step, bit != 0, OP, K
        )


@triton.jit
def _check_csr(rowptr, perm, rows, entries, BLOCK: tl.constexpr):
    """A program's share."""
    task, tasks = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    for first in range(task * BLOCK, tl.maximum(rows, entries), tasks * BLOCK):
        i = first + tl.arange(0, BLOCK)
        position = i if perm is None else tl.load(perm + i, i < entries, 0)
        _, exists = as_row(position, i < entries, entries, False)
        begin, end = tl.load(rowptr + i, i < rows, 0), tl.load(rowptr + i + 1, i < rows, 0)
        assert_in_range(
            (exists == (i < entries)) & (begin >= 0) & (begin <= end) & (end <= entries)
        )


@triton.jit
def _partial(partials, chunk, column, columns, OP: tl.constexpr):
    """Where a chunk's sums are. Its maxes, if there are any, follow them."""
    return partials + chunk * (1 if OP.key is None else 2) * columns + column


@triton.jit(do_not_specialize=_VARYING)
def reduce_segments(
    operands, index_0, index_1, index_2, rowptr, perm, base, out, partials,
    n_0, n_1, n_2, rows, entries, chunks, tasks, chunk, columns, inner, layouts, index_strides,
    OP: tl.constexpr, K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Of the `tasks` for each tile of columns, the first `chunks` are for split rows."""
    wait_for_previous_kernel(PDL)
    if K.ROWS_FIRST:
        tile, task = tl.program_id(0) // tasks, tl.program_id(0) % tasks
    else:
        tiles = tl.cdiv(columns, K.COLUMNS)
        tile, task = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    task = task.to(K.INDEX)
    column = tile.to(K.INDEX) * K.COLUMNS + tl.expand_dims(tl.arange(0, K.COLUMNS), K.ROW_AXIS)
    columns = messages.aligned(columns, K.VECTOR)
    if inner is not None:
        inner = messages.aligned(inner, K.VECTOR)
    P: tl.constexpr = K.PROGRAM
    located = messages.locate(operands, layouts, column, column < columns, P)
    indices = messages.gather_by((index_0, index_1, index_2), index_strides, (n_0, n_1, n_2), P)
    inputs = located, indices, perm, column < columns
    result = out, base, rows, columns, inner

    if task < chunks:
        if partials is not None:
            cut = task * chunk
            start, stop, split_row = _row_at(rowptr, rows, cut)
            if stop - start > chunk:
                first = tl.where(cut - start < chunk, start, cut)
                last = tl.minimum(stop, cut + chunk)
                state = _reduce_with_all_slots(inputs, split_row, first, last, OP, K)
                to = _partial(partials, task, column, columns, OP)
                tl.store(to, state[1], column < columns)
                if OP.key is not None:
                    tl.store(to + columns, state[0], column < columns)
    elif K.SPARSE:
        step = tasks - chunks
        _reduce_sparse_rows(inputs, result, column, rowptr, chunk, task - chunks, step, rows, OP, K)
    else:
        for done in range(0, K.SPAN, K.ROWS):
            row = (task - chunks) * K.SPAN + done + _slots(K.ROWS, K)
            _reduce_rows(inputs, result, column, rowptr, chunk, row, row < rows, OP, K)
    if tile == 0:
        messages.check_indices(indices, entries, task, tasks, P)
    if not K.MERGE_CHECKS:
        _check_csr(rowptr, perm, rows, entries, messages.CHECKED)


@triton.jit
def _merge_chunks(
    partials, first, last, result, first_column, row, length,
    COLUMNS: tl.constexpr, OP: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    CHUNKS: tl.constexpr = max(min(2048 // COLUMNS, 256), 1)
    columns, column = result[3], first_column + tl.arange(0, COLUMNS)[None, :]
    row_max, row_sum, error = init((CHUNKS, COLUMNS), K.MATH)
    for done in range(first, last, CHUNKS):
        chunk = done + tl.arange(0, CHUNKS)[:, None]
        mask, at = (
            (chunk < last) & (column < columns),
            _partial(partials, chunk, column, columns, OP),
        )
        maxes = row_max if OP.key is None else tl.load(at + columns, mask, float("-inf"))
        other = maxes, tl.load(at, mask, 0)
        row_max, row_sum, error = merge_in_loop((row_max, row_sum, error), other, _params(K), OP)
    state = merge_along((row_max, row_sum, error), 0, True, _params(K), OP)
    _store_rows(result, column, row, True, state, length, OP, K)


@triton.jit(do_not_specialize=_VARYING)
def merge_chunks(
    rowptr, perm, base, out, partials, rows, entries, chunk, columns, inner,
    OP: tl.constexpr, K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program for each chunk and tile of columns, of which few have work."""
    NARROW: tl.constexpr = min(8, K.COLUMNS)
    SHARES: tl.constexpr = K.COLUMNS // NARROW
    columns = messages.aligned(columns, K.VECTOR)
    if inner is not None:
        inner = messages.aligned(inner, K.VECTOR)
    result, tiles = (out, base, rows, columns, inner), tl.cdiv(columns, K.COLUMNS)
    own = (tl.program_id(0) // tiles).to(K.INDEX)
    column = (tl.program_id(0) % tiles).to(K.INDEX) * K.COLUMNS
    # `reduce_segments` has waited for the CSR already.
    if K.MERGE_CHECKS:
        _check_csr(rowptr, perm, rows, entries, CHECKED_IN_MERGE)
    start, stop, row = _row_at(rowptr, rows, own * chunk)
    first, last = tl.cdiv(start, chunk).to(K.INDEX), tl.cdiv(stop, chunk).to(K.INDEX)
    # A row's first program merges a few chunks. For many, its first programs share the columns.
    is_shared = last - first >= 2 * SHARES
    works = (stop - start > chunk) & (own - first < tl.where(is_shared, SHARES, 1))
    # One program always waits, so that this launch cannot end before the last.
    if works | (tl.program_id(0) == 0):
        wait_for_previous_kernel(PDL)
    if works & is_shared:
        column += (own - first) * NARROW
        _merge_chunks(partials, first, last, result, column, row, stop - start, NARROW, OP, K)
    elif works:
        _merge_chunks(partials, first, last, result, column, row, stop - start, K.COLUMNS, OP, K)
