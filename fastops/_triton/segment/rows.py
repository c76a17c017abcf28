"""What the kernels of a segment reduction share: their constants, and the rows of the CSR."""

from dataclasses import dataclass

import triton
import triton.language as tl

from ..checks import as_row, assert_in_range
from ..launcher import Constants
from ..math import divide
from ..reducer import Params
from . import messages
from .program import Program

VARYING = [*messages.VARYING, "rows", "chunks", "chunk", "tasks", "entries", "rowptr", "perm"]


@dataclass(frozen=True, repr=False)
class Config(Constants):
    ROWS: int
    COLUMNS: int
    SPAN: int  # rows of one program
    UNROLL: int  # entries of a slot that are in flight at once
    PREFETCH: bool  # as `_reduce_slots` describes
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
def params(K: tl.constexpr):
    one = tl.full((), 1, K.MATH)
    return Params(one, one, one)


@triton.jit
def row_at(rowptr, rows, position, WAYS: tl.constexpr):
    """Where the row that holds `position` starts and stops, and that row. It may be a vector."""
    row, span = tl.zeros_like(position).to(tl.int64), rows.to(tl.int64) + 1
    while span > 1:
        span = (span + WAYS - 1) // WAYS
        later = tl.expand_dims(row, -1) + span * (tl.arange(0, WAYS) + 1)
        has_begun = tl.load(rowptr + later, later <= rows, 0) <= tl.expand_dims(position, -1)
        row += span * tl.sum((has_begun & (later <= rows)).to(tl.int32), -1)
    return tl.load(rowptr + row), tl.load(rowptr + tl.minimum(row + 1, rows)), row


@triton.jit
def extents(rowptr, row, mask, K: tl.constexpr):
    begin = tl.load(rowptr + row, mask, 0).to(K.INDEX)
    return begin, tl.load(rowptr + row + 1, mask, 0).to(K.INDEX) - begin


@triton.jit
def check_csr(rowptr, perm, rows, entries, BLOCK: tl.constexpr):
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
def _split(column, inner):
    """A column's outer and inner index. `inner` is None if there is one outer index."""
    if inner is None:
        return 0, column
    else:
        return column // inner, column % inner


@triton.jit
def store_rows(result, column, row, mask, state, length, OP: tl.constexpr, K: tl.constexpr):
    out, base, rows, columns, inner = result
    mask &= column < columns
    value = OP.finalize(state[0], state[1], params(K), OP)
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
def partial(partials, chunk, column, columns, OP: tl.constexpr):
    """Where a chunk's sums are. Its maxes, if there are any, follow them."""
    return partials + chunk * (1 if OP.key is None else 2) * columns + column
