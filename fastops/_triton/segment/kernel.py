"""The kernel that reduces the messages of each segment into one row of the result.

A column is one element of a message. A program has a tile of columns, and `ROWS` slots. A row

- takes one slot if it is short, and walks its entries side by side with its neighbours;
- takes all the slots if it is far longer than its neighbours; or
- is split if it has more than `chunk` entries. It is cut at the multiples of `chunk`, and its first
  chunk also takes the entries before the first multiple. Each chunk has a program of its own, and
  `merge.py` has the kernel that joins them.
"""

import triton
import triton.language as tl

from ..launcher import wait_for_previous_kernel
from ..reducer import init, merge_along, update
from ..summation import corrected
from . import messages
from .rows import VARYING, check_csr, extents, params, partial, row_at, store_rows


@triton.jit
def _across(of_slots, K: tl.constexpr):
    """Adds the axis of the columns. Only this late: in a loop, it costs a register for each."""
    return tl.expand_dims(of_slots, 1 - K.ROW_AXIS)


@triton.jit
def _positions(perm, begin, end, STEP: tl.constexpr, K: tl.constexpr):
    """Of the entries of one turn."""
    positions = ()
    for i in tl.static_range(tl.constexpr(K.UNROLL)):
        at = begin + i * STEP
        positions += (at if perm is None else tl.load(perm + at, at < end, 0).to(K.INDEX),)
    return positions


@triton.jit
def _named(indices, positions, begin, end, STEP: tl.constexpr):
    named = ()
    for i in tl.static_range(len(positions)):
        named += (messages.read_indices(indices, positions[i], begin + i * STEP < end),)
    return named


@triton.jit
def _reduce_slots(
    inputs, row, begin, end, longest, STEP: tl.constexpr, OP: tl.constexpr, K: tl.constexpr
):
    """For each slot, the state of every `STEP`th entry of `row` from `begin` to `end`.

    A position leads to an index, and that to a slice. With `PREFETCH` a turn waits for memory only
    once, since it also loads the indices of the next turn and the positions of the one after.
    """
    operands, indices, perm, in_columns = inputs
    UNROLL: tl.constexpr = K.UNROLL
    PRECISE: tl.constexpr = K.PRECISE
    TURN: tl.constexpr = UNROLL * STEP
    AXIS: tl.constexpr = 1 - K.ROW_AXIS
    P: tl.constexpr = K.PROGRAM
    row_max, row_sum, error = init((_across(begin, K) + in_columns).shape, K.MATH)
    fixed = messages.load_fixed(operands, row + tl.zeros_like(begin), begin < end, AXIS, P)
    if K.PREFETCH:
        positions = _positions(perm, begin, end, STEP, K)
        upcoming = _positions(perm, begin + TURN, end, STEP, K)
        named = _named(indices, positions, begin, end, STEP)
    for done in range(0, longest, TURN):
        at, loaded, tiles = begin + done, (), ()
        if not K.PREFETCH:
            positions = _positions(perm, at, end, STEP, K)
            named = _named(indices, positions, at, end, STEP)
        for i in tl.static_range(UNROLL):
            mask = at + i * STEP < end
            slices = messages.find_slices(indices, named[i], mask, P)
            loaded += (
                messages.load_operands(operands, fixed, positions[i], mask, slices, AXIS, P),
            )
        if K.PREFETCH:
            positions, named = upcoming, _named(indices, upcoming, at + TURN, end, STEP)
            upcoming = _positions(perm, at + 2 * TURN, end, STEP, K)
        for i in tl.static_range(UNROLL):
            exists = _across(at + i * STEP < end, K)
            value = tl.where(exists, messages.evaluate(loaded[i], P), OP.pad)
            value = tl.broadcast_to(value, row_sum.shape)
            tiles += ((value, value),)
        row_max, row_sum, error = update((row_max, row_sum, error), tiles, PRECISE, params(K), OP)
    return row_max, row_sum, error


@triton.jit
def _reduce_with_all_slots(inputs, row, begin, end, OP: tl.constexpr, K: tl.constexpr):
    row, begin, end = row.to(K.INDEX), begin.to(K.INDEX), end.to(K.INDEX)
    begins = begin + tl.arange(0, K.ROWS)
    state = _reduce_slots(inputs, row, begins, end, end - begin, K.ROWS, OP, K)
    return merge_along(state, K.ROW_AXIS, K.PRECISE, params(K), OP)


@triton.jit
def _reduce_rows(
    inputs, result, column, rowptr, chunk, row, mask, OP: tl.constexpr, K: tl.constexpr
):
    """Writes each slot's row, unless it is split."""
    begin, length = extents(rowptr, row, mask, K)
    mask &= length <= chunk
    length = tl.where(mask, length, 0)
    longest = tl.max(length)
    if longest > 16:
        NONE: tl.constexpr = K.INDEX.get_int_max_value()
        is_long = length > 16 + 2 * tl.sum(length) // K.ROWS
        long_row = tl.min(tl.where(is_long, row, NONE))
        while long_row != NONE:
            start, count = extents(rowptr, long_row, True, K)
            whole = _reduce_with_all_slots(inputs, long_row, start, start + count, OP, K)
            store_rows(result, column, long_row, True, whole, count, OP, K)
            long_row = tl.min(tl.where(is_long & (row > long_row), row, NONE))
        mask &= ~is_long
        length = tl.where(mask, length, 0)
        longest = tl.max(length)
    row_max, row_sum, error = _reduce_slots(inputs, row, begin, begin + length, longest, 1, OP, K)
    row_sum = corrected(row_sum, error) if K.PRECISE else row_sum
    row, mask, length = _across(row, K), _across(mask, K), _across(length, K)
    store_rows(result, column, row, mask, (row_max, row_sum), length, OP, K)


@triton.jit
def _reduce_sparse_rows(
    inputs, result, column, rowptr, chunk, first, step, rows, OP: tl.constexpr, K: tl.constexpr
):
    """`SPAN` rows, `step` apart so that a dense range of them is shared among the programs."""
    tl.static_assert(tl.constexpr(K.SPAN) <= 32, "each row needs a bit of `pending`")
    place = _across(tl.arange(0, K.SPAN), K)
    spanned = first + place * step
    _, length = extents(rowptr, spanned, spanned < rows, K)
    empty = init((place + column).shape, K.MATH)
    store_rows(result, column, spanned, (spanned < rows) & (length == 0), empty, length, OP, K)

    pending = tl.sum((length > 0).to(tl.uint32) << place.to(tl.uint32))
    while pending != 0:
        bit = tl.zeros_like(tl.arange(0, K.ROWS)).to(tl.uint32)
        for slot in tl.static_range(tl.constexpr(K.ROWS)):
            rest = pending & (pending - 1)
            bit = tl.where(tl.arange(0, K.ROWS) == slot, pending ^ rest, bit)
            pending = rest
        exponent = (bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
        _reduce_rows(
            inputs, result, column, rowptr, chunk, first + exponent * step, bit != 0, OP, K
        )


@triton.jit(do_not_specialize=VARYING)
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
    first_column = tile.to(K.INDEX) * K.COLUMNS
    column = messages.tile_columns(first_column, K.COLUMNS, 1 - K.ROW_AXIS)
    columns = messages.aligned(columns, K.VECTOR)
    if inner is not None:
        inner = messages.aligned(inner, K.VECTOR)
    P: tl.constexpr = K.PROGRAM
    located = messages.locate(
        operands, layouts, first_column, columns, K.COLUMNS, 1 - K.ROW_AXIS, P
    )
    indices = messages.gather_by((index_0, index_1, index_2), index_strides, (n_0, n_1, n_2), P)
    inputs = located, indices, perm, column < columns
    result = out, base, rows, columns, inner

    if task < chunks:
        if partials is not None:
            cut = task * chunk
            start, stop, split_row = row_at(rowptr, rows, cut, 64)
            if stop - start > chunk:
                first = tl.where(cut - start < chunk, start, cut)
                last = tl.minimum(stop, cut + chunk)
                state = _reduce_with_all_slots(inputs, split_row, first, last, OP, K)
                to = partial(partials, task, column, columns, OP)
                tl.store(to, state[1], column < columns)
                if OP.key is not None:
                    tl.store(to + columns, state[0], column < columns)
    elif K.SPARSE:
        step = tasks - chunks
        _reduce_sparse_rows(inputs, result, column, rowptr, chunk, task - chunks, step, rows, OP, K)
    else:
        for done in range(0, K.SPAN, K.ROWS):
            row = (task - chunks) * K.SPAN + done + tl.arange(0, K.ROWS)
            _reduce_rows(inputs, result, column, rowptr, chunk, row, row < rows, OP, K)
    if tile == 0:
        messages.check_indices(indices, entries, task, tasks, P)
    if not K.MERGE_CHECKS:
        check_csr(rowptr, perm, rows, entries, messages.CHECKED)
