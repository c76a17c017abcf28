"""The kernels that sum the slices of each group into one slice of the result.

A column is one element of a slice. A program has a tile of columns, and `ROWS` lanes. A row is

- short: it takes one lane, and walks its terms side by side with its neighbours;
- long, if far longer than its neighbours: it takes all the lanes in turn; or
- hot, with more than `chunk` terms: it is cut at the multiples of `chunk`, its anchors, into
  pieces that have programs of their own. The first piece takes the terms before its anchor too.
  A second launch adds up the pieces.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from .arithmetic import divide
from .indices import as_row, assert_in_range, take_turn

# Edge counts change from call to call, and must not cause a compile.
_VARYING = ["rows", "n", "anchors", "chunk", "tasks", "sources"]
# The indices that a program checks at a time.
CHECKED = tl.constexpr(128)


@dataclass(frozen=True)
class Constants:
    ROWS: int
    COLUMNS: int
    SPAN: int  # rows of one program
    TOGETHER: int  # terms of a lane that are in flight at once
    SPARSE: bool  # most rows are empty, and get no lane
    ROWS_FIRST: bool  # neighbouring programs share their columns, and not their rows
    ROW_AXIS: int  # where it sees no contiguous axis, Triton lays threads along axis 0
    VECTOR: int
    WRAPS: bool
    MEAN: bool
    PIECES_CHECK: bool  # `add_pieces` checks the grouping, while it waits for the sums
    MATH: tl.dtype
    TOTAL: tl.dtype
    INDEX: tl.dtype


@triton.jit
def _row_at(starts, rows, position):
    """Where the row that holds `position` starts and stops, and that row."""
    WAYS: tl.constexpr = 64
    row, span = tl.zeros((), tl.int64), rows.to(tl.int64) + 1
    while span > 1:
        span = (span + WAYS - 1) // WAYS
        later = row + span * (tl.arange(0, WAYS) + 1)
        has_begun = tl.load(starts + later, later <= rows, position + 1) <= position
        row += span * tl.sum(has_begun.to(tl.int32))
    return tl.load(starts + row), tl.load(starts + tl.minimum(row + 1, rows)), row


@triton.jit
def _lanes(COUNT: tl.constexpr, K: tl.constexpr):
    return tl.expand_dims(tl.arange(0, COUNT), 1 - K.ROW_AXIS)


@triton.jit
def _split(column, inner):
    """A column's outer and inner index. `inner` is None if there is one outer index."""
    if inner is None:
        return 0, column
    else:
        return column // inner, column % inner


@triton.jit
def _sum_lanes(terms, begin, end, longest, STEP: tl.constexpr, K: tl.constexpr):
    """For each lane, the sum of every `STEP`th term from `begin` to `end`."""
    x, x_stride, n, order, source, source_stride, weight, weight_stride, in_columns = terms
    TOGETHER: tl.constexpr = K.TOGETHER
    total = tl.zeros((begin + in_columns).shape, K.TOTAL)
    for done in range(0, longest, TOGETHER * STEP):
        # Each kind of load is issued for all the terms before the next kind needs it.
        lives, positions, slices, values = (), (), (), ()
        for i in tl.static_range(TOGETHER):
            at = begin + (done + i * STEP)
            lives += (at < end,)
            positions += (tl.load(order + at, lives[i], 0).to(K.INDEX),)
        for i in tl.static_range(TOGETHER):
            if source is None:
                slices += ((positions[i], lives[i]),)
            else:
                index = tl.load(source + positions[i] * source_stride, lives[i], 0)
                slices += (as_row(index.to(K.INDEX), lives[i], n, K.WRAPS),)
        for i in tl.static_range(TOGETHER):
            row, exists = slices[i]
            value = tl.load(x + row * x_stride, exists & in_columns, 0).to(K.MATH)
            if weight is not None:
                value *= tl.load(weight + positions[i] * weight_stride, lives[i], 0).to(K.MATH)
            values += (value,)
        block = values[0] + values[1]
        for i in tl.static_range(2, TOGETHER, 2):
            block += values[i] + values[i + 1]
        total += block.to(K.TOTAL)
    return total


@triton.jit
def _sum_with_all_lanes(terms, begin, end, K: tl.constexpr):
    begin, end = begin.to(K.INDEX), end.to(K.INDEX)
    parts = _sum_lanes(terms, begin + _lanes(K.ROWS, K), end, end - begin, K.ROWS, K)
    return tl.sum(parts, K.ROW_AXIS, keep_dims=True)


@triton.jit
def _store_rows(result, column, row, live, total, length, K: tl.constexpr):
    out, base, rows, columns, inner = result
    total, mask = total.to(K.MATH), live & (column < columns)
    if K.MEAN:
        total = divide(total, tl.maximum(length, 1).to(K.MATH))
    outer, within = _split(column, inner)
    offset = (outer * rows + row) * (columns if inner is None else inner) + within
    if base is not None:
        # Adding 0 to an untouched row would turn its -0 into +0.
        before = tl.load(base + offset, mask).to(K.MATH)
        total = tl.where(length > 0, before + total, before)
    tl.store(out + offset, total, mask)


@triton.jit
def _extents(starts, row, live, K: tl.constexpr):
    begin = tl.load(starts + row, live, 0).to(K.INDEX)
    return begin, tl.load(starts + row + 1, live, 0).to(K.INDEX) - begin


@triton.jit
def _sum_rows(terms, result, column, starts, chunk, row, live, K: tl.constexpr):
    """Writes each lane's row, unless it is hot."""
    begin, length = _extents(starts, row, live, K)
    live &= length <= chunk
    length = tl.where(live, length, 0)
    longest = tl.max(length)
    if longest > 16:
        NONE: tl.constexpr = K.INDEX.get_int_max_value()
        is_long = length > 16 + 2 * tl.sum(length) // K.ROWS
        long_row = tl.min(tl.where(is_long, row, NONE))
        while long_row != NONE:
            start, count = _extents(starts, long_row, True, K)
            whole = _sum_with_all_lanes(terms, start, start + count, K)
            _store_rows(result, column, long_row, True, whole, count, K)
            long_row = tl.min(tl.where(is_long & (row > long_row), row, NONE))
        live &= ~is_long
        length = tl.where(live, length, 0)
        longest = tl.max(length)
    total = _sum_lanes(terms, begin, begin + length, longest, 1, K)
    _store_rows(result, column, row, live, total, length, K)


@triton.jit
def _sum_sparse_rows(terms, result, column, starts, chunk, first, step, rows, K: tl.constexpr):
    """`SPAN` rows, `step` apart so that a dense stretch is shared among the programs."""
    tl.static_assert(tl.constexpr(K.SPAN) <= 32, "each slot needs a bit of `pending`")
    slot = _lanes(K.SPAN, K)
    spanned = first + slot * step
    _, length = _extents(starts, spanned, spanned < rows, K)
    zeros = tl.zeros((slot + column).shape, K.MATH)
    _store_rows(result, column, spanned, (spanned < rows) & (length == 0), zeros, length, K)

    pending = tl.sum((length > 0).to(tl.uint32) << slot.to(tl.uint32))  # a bit for each slot
    while pending != 0:
        bit = tl.zeros_like(_lanes(K.ROWS, K)).to(tl.uint32)
        for lane in tl.static_range(tl.constexpr(K.ROWS)):
            rest = pending & (pending - 1)
            bit = tl.where(_lanes(K.ROWS, K) == lane, pending ^ rest, bit)
            pending = rest
        exponent = (bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
        _sum_rows(terms, result, column, starts, chunk, first + exponent * step, bit != 0, K)


@triton.jit
def _check_indices(index, stride, count, limit, task, tasks, WRAPS: tl.constexpr):
    """A task's share. To check on the way, Triton would walk the terms a second time."""
    for first in range(task.to(tl.int64) * CHECKED, count, tasks.to(tl.int64) * CHECKED):
        position = first + tl.arange(0, CHECKED)
        live = position < count
        _, exists = as_row(tl.load(index + position * stride, live, 0), live, limit, WRAPS)
        assert_in_range(exists == live)


@triton.jit
def _check_grouping(starts, order, rows, terms):
    """A program's share."""
    task, tasks = tl.program_id(0), tl.num_programs(0)
    _check_indices(order, 1, terms, terms, task, tasks, False)
    for first in range(task.to(tl.int64) * CHECKED, rows, tasks.to(tl.int64) * CHECKED):
        row = first + tl.arange(0, CHECKED)
        begin, end = tl.load(starts + row, row < rows, 0), tl.load(starts + row + 1, row < rows, 0)
        assert_in_range((begin >= 0) & (begin <= end) & (end <= terms))


@triton.jit
def _aligned(size, K: tl.constexpr):
    """Changes nothing, but shows the compiler the alignment."""
    return size // K.VECTOR * K.VECTOR


@triton.jit(do_not_specialize=_VARYING)
def sum_segments(
    x, starts, order, source, weight, base, out, pieces,
    rows, n, sources, anchors, chunk, tasks, columns, inner, x_strides, source_stride,
    weight_strides, head_width, K: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """Of the `tasks` for each tile of columns, the first `anchors` are pieces."""
    take_turn(OVERLAPS)
    if K.ROWS_FIRST:
        tile, task = tl.program_id(0) // tasks, tl.program_id(0) % tasks
    else:
        tiles = tl.cdiv(columns, K.COLUMNS)
        tile, task = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    task = task.to(K.INDEX)
    column = tile.to(K.INDEX) * K.COLUMNS + tl.expand_dims(tl.arange(0, K.COLUMNS), K.ROW_AXIS)
    columns = _aligned(columns, K)
    if inner is not None:
        inner = _aligned(inner, K)
    outer, within = _split(column, inner)
    x += outer * _aligned(x_strides[0], K) + within * x_strides[2]
    if head_width is not None:
        # Weights are read for the columns beyond the last too.
        weight += tl.minimum(within // head_width, (columns - 1) // head_width) * weight_strides[1]
    terms = (
        x, _aligned(x_strides[1], K), n, order, source, source_stride, weight, weight_strides[0],
        column < columns,
    )  # fmt: skip
    result = out, base, rows, columns, inner

    if task < anchors:
        if pieces is not None:
            anchor = task * chunk
            start, stop, _ = _row_at(starts, rows, anchor)
            if stop - start > chunk:
                first = tl.where(anchor - start < chunk, start, anchor)
                piece = _sum_with_all_lanes(terms, first, tl.minimum(stop, anchor + chunk), K)
                tl.store(pieces + task * columns + column, piece, column < columns)
    elif K.SPARSE:
        step = tasks - anchors
        _sum_sparse_rows(terms, result, column, starts, chunk, task - anchors, step, rows, K)
    else:
        for done in range(0, K.SPAN, K.ROWS):
            row = (task - anchors) * K.SPAN + done + _lanes(K.ROWS, K)
            _sum_rows(terms, result, column, starts, chunk, row, row < rows, K)
    if source is not None:  # noqa: SIM102  (the first test is the compiler's)
        if tile == 0:
            _check_indices(source, source_stride, sources, n, task, tasks, K.WRAPS)
    if not K.PIECES_CHECK:
        _check_grouping(starts, order, rows, sources)


@triton.jit
def _add_pieces(
    pieces, first, last, result, first_column, row, length, COLUMNS: tl.constexpr, K: tl.constexpr
):
    PIECES: tl.constexpr = max(min(2048 // COLUMNS, 256), 1)
    columns, column = result[3], first_column + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((PIECES, COLUMNS), tl.float64)
    for done in range(first, last, PIECES):
        anchor = done + tl.arange(0, PIECES)[:, None]
        mask = (anchor < last) & (column < columns)
        total += tl.load(pieces + anchor * columns + column, mask, 0).to(tl.float64)
    _store_rows(result, column, row, True, tl.sum(total, 0, keep_dims=True), length, K)


@triton.jit(do_not_specialize=_VARYING)
def add_pieces(
    starts, order, base, out, pieces, rows, sources, chunk, columns, inner, K: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    """One program for each anchor and tile of columns, of which few have work."""
    NARROW: tl.constexpr = min(8, K.COLUMNS)
    SHARES: tl.constexpr = K.COLUMNS // NARROW
    columns = _aligned(columns, K)
    if inner is not None:
        inner = _aligned(inner, K)
    result, tiles = (out, base, rows, columns, inner), tl.cdiv(columns, K.COLUMNS)
    anchor = (tl.program_id(0) // tiles).to(K.INDEX)
    column = (tl.program_id(0) % tiles).to(K.INDEX) * K.COLUMNS
    # `sum_segments` has waited for the grouping already.
    if K.PIECES_CHECK:
        _check_grouping(starts, order, rows, sources)
    start, stop, row = _row_at(starts, rows, anchor * chunk)
    first, last = tl.cdiv(start, chunk).to(K.INDEX), tl.cdiv(stop, chunk).to(K.INDEX)
    # The first anchor adds a few pieces. For many, the first anchors share the columns.
    is_shared = last - first >= 2 * SHARES
    works = (stop - start > chunk) & (anchor - first < tl.where(is_shared, SHARES, 1))
    # One program always waits, so that this launch cannot end before the last.
    if works | (tl.program_id(0) == 0):
        take_turn(OVERLAPS)
    if works & is_shared:
        column += (anchor - first) * NARROW
        _add_pieces(pieces, first, last, result, column, row, stop - start, NARROW, K)
    elif works:
        _add_pieces(pieces, first, last, result, column, row, stop - start, K.COLUMNS, K)
