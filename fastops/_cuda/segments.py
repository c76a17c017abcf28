"""The kernels that sum the slices of each group into one slice of the result.

A column is one element of a slice. A program takes a tile of rows by columns, and walks the rows'
terms side by side. A row of more than `chunk` terms is hot. It is cut at the multiples of `chunk`,
its anchors, into pieces that have programs of their own; the first piece takes the terms before
its anchor too. A second launch adds up the pieces.
"""

import triton
import triton.language as tl

from .arithmetic import divide
from .indices import as_row, assert_in_range, take_turn

# Edge counts change from call to call, and must not cause a compile.
_VARYING = ["rows", "n", "anchors", "chunk", "tasks", "sources"]


@triton.jit
def _row_at(starts, rows, position):
    """Where the row that holds `position` starts and ends, and that row."""
    WAYS: tl.constexpr = 64
    row, span = tl.zeros((), tl.int64), rows.to(tl.int64) + 1
    while span > 1:
        span = (span + WAYS - 1) // WAYS
        later = row + span * (tl.arange(0, WAYS) + 1)
        has_begun = tl.load(starts + later, later <= rows, position + 1) <= position
        row += span * tl.sum(has_begun.to(tl.int32))
    return tl.load(starts + row), tl.load(starts + tl.minimum(row + 1, rows)), row


@triton.jit
def _sum_terms(
    terms, begin, end, STEP: tl.constexpr, WRAPS: tl.constexpr, TOGETHER: tl.constexpr,
    MATH: tl.constexpr, TOTAL: tl.constexpr,
):  # fmt: skip
    """For each row of a tile, the sum of every `STEP`th term from `begin` to `end`."""
    x, x_stride, n, order, source, source_stride, weight, weight_stride, in_columns = terms
    total = tl.zeros((begin + in_columns).shape, TOTAL)
    for done in range(0, tl.max(end - begin), TOGETHER * STEP):
        # Each kind of load is issued for all the terms before the next kind needs it.
        lives, positions, slices, values = (), (), (), ()
        for i in tl.static_range(TOGETHER):
            at = begin + (done + i * STEP)
            lives += (at < end,)
            positions += (tl.load(order + at, lives[i], 0).to(begin.dtype),)
        for i in tl.static_range(TOGETHER):
            if source is None:
                slices += ((positions[i], lives[i]),)
            else:
                index = tl.load(source + positions[i] * source_stride, lives[i], 0)
                slices += (as_row(index, lives[i], n, WRAPS),)
        for i in tl.static_range(TOGETHER):
            row, exists = slices[i]
            value = tl.load(x + row.to(begin.dtype) * x_stride, exists & in_columns, 0).to(MATH)
            if weight is not None:
                value *= tl.load(weight + positions[i] * weight_stride, lives[i], 0).to(MATH)
            values += (value,)
        block = values[0] + values[1]
        for i in tl.static_range(2, TOGETHER, 2):
            block += values[i] + values[i + 1]
        total += block.to(TOTAL)
    return total


@triton.jit
def _check_sources(source, stride, sources, n, task, tasks, WRAPS: tl.constexpr):
    """A task's share. To check on the way, Triton would walk the terms a second time."""
    BLOCK: tl.constexpr = 128
    for first in range(task * BLOCK, sources, tasks * BLOCK):
        position = first + tl.arange(0, BLOCK)
        live = position < sources
        _, exists = as_row(tl.load(source + position * stride, live, 0), live, n, WRAPS)
        assert_in_range(exists == live)


@triton.jit
def _split(column, inner):
    """A column's outer and inner index. `inner` is None if there is one outer index."""
    if inner is None:
        return 0, column
    else:
        return column // inner, column % inner


@triton.jit
def _store_rows(out, base, row, column, extents, total, length, mask, MEAN: tl.constexpr):
    rows, columns, inner = extents
    if MEAN:
        total = divide(total, tl.maximum(length, 1).to(total.dtype))
    outer, within = _split(column, inner)
    offset = (outer * rows + row) * (columns if inner is None else inner) + within
    if base is not None:
        total += tl.load(base + offset, mask).to(total.dtype)
    tl.store(out + offset, total, mask)


@triton.jit(do_not_specialize=_VARYING)
def sum_segments(
    x, starts, order, source, weight, base, out, pieces,
    rows, n, sources, anchors, chunk, tasks, columns, inner, x_strides, source_stride,
    weight_strides, head_width,
    WRAPS: tl.constexpr, MEAN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    TOGETHER: tl.constexpr, ROWS_FIRST: tl.constexpr, ACROSS_ROWS: tl.constexpr,
    VECTOR: tl.constexpr, MATH: tl.constexpr, TOTAL: tl.constexpr, INDEX: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    """Of the `tasks` for each tile of columns, the first `anchors` are pieces."""
    take_turn(OVERLAPS)
    if ROWS_FIRST:
        tile, task = tl.program_id(0) // tasks, tl.program_id(0) % tasks
    else:
        tiles = tl.cdiv(columns, COLUMNS)
        tile, task = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    task = task.to(INDEX)
    # Where it sees no contiguous axis, Triton lays threads along the first.
    ROW_AXIS: tl.constexpr = 0 if ACROSS_ROWS else 1
    lane = tl.expand_dims(tl.arange(0, ROWS), 1 - ROW_AXIS)
    column = tile.to(INDEX) * COLUMNS + tl.expand_dims(tl.arange(0, COLUMNS), ROW_AXIS)

    # Rounding changes nothing, but shows the compiler the alignment.
    columns = columns // VECTOR * VECTOR
    if inner is not None:
        inner = inner // VECTOR * VECTOR
    outer_stride, x_stride = x_strides[0] // VECTOR * VECTOR, x_strides[1] // VECTOR * VECTOR
    outer, within = _split(column, inner)
    x += outer * outer_stride + within * x_strides[2]
    if head_width is not None:
        weight += within // head_width * weight_strides[1]
    in_columns = column < columns
    terms = x, x_stride, n, order, source, source_stride, weight, weight_strides[0], in_columns

    if task >= anchors:
        row = (task - anchors) * ROWS + lane
        begin = tl.load(starts + row, row < rows, 0).to(INDEX)
        length = tl.load(starts + row + 1, row < rows, 0).to(INDEX) - begin
        end = tl.where(length > chunk, begin, begin + length)
        total = _sum_terms(terms, begin, end, 1, WRAPS, TOGETHER, MATH, TOTAL).to(MATH)
        mask = (row < rows) & (length <= chunk) & in_columns
        _store_rows(out, base, row, column, (rows, columns, inner), total, length, mask, MEAN)
    elif pieces is not None:
        anchor = task * chunk
        start, stop, _ = _row_at(starts, rows, anchor)
        if stop - start > chunk:
            first = tl.where(anchor - start < chunk, start, anchor).to(INDEX) + lane
            last = tl.minimum(stop, anchor + chunk).to(INDEX)
            parts = _sum_terms(terms, first, last, ROWS, WRAPS, TOGETHER, MATH, TOTAL)
            piece = tl.sum(parts, ROW_AXIS, keep_dims=True)
            tl.store(pieces + task * columns + column, piece, in_columns)
    if source is not None:  # noqa: SIM102  (the first test is the compiler's)
        if tile == 0:
            _check_sources(source, source_stride, sources, n, task, tasks, WRAPS)


@triton.jit(do_not_specialize=_VARYING)
def add_pieces(
    starts, base, out, pieces, rows, anchors, chunk, columns, inner, MEAN: tl.constexpr,
    PIECES: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr, INDEX: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    """One program for each anchor and tile of columns. That of a hot row's first anchor works."""
    take_turn(OVERLAPS)
    columns = columns // VECTOR * VECTOR
    if inner is not None:
        inner = inner // VECTOR * VECTOR
    tiles = tl.cdiv(columns, COLUMNS)
    first = (tl.program_id(0) // tiles).to(INDEX)
    start, stop, row = _row_at(starts, rows, first * chunk)
    if (stop - start > chunk) & (first * chunk - start < chunk):
        column = (tl.program_id(0) % tiles).to(INDEX) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        last, in_columns = tl.cdiv(stop, chunk).to(INDEX), column < columns
        total = tl.zeros((PIECES, COLUMNS), tl.float64)
        for done in range(first, last, PIECES):
            anchor = done + tl.arange(0, PIECES)[:, None]
            mask = (anchor < last) & in_columns
            total += tl.load(pieces + anchor * columns + column, mask, 0).to(tl.float64)
        whole = tl.sum(total, 0, keep_dims=True).to(pieces.dtype.element_ty)
        length = stop - start
        _store_rows(out, base, row, column, (rows, columns, inner), whole, length, in_columns, MEAN)
