"""The kernel that merges the chunks of each row that `kernel.reduce_segments` has split."""

import triton
import triton.language as tl

from ..launcher import wait_for_previous_kernel
from ..reducer import init, merge_along, merge_in_loop
from . import messages
from .rows import VARYING, check_csr, extents, params, partial, row_at, store_rows

# The indices that a program checks at a time.
CHECKED = tl.constexpr(1024)
# The most chunks that it looks at.
MERGED = tl.constexpr(16)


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
            partial(partials, chunk, column, columns, OP),
        )
        maxes = row_max if OP.key is None else tl.load(at + columns, mask, float("-inf"))
        other = maxes, tl.load(at, mask, 0)
        row_max, row_sum, error = merge_in_loop((row_max, row_sum, error), other, params(K), OP)
    state = merge_along((row_max, row_sum, error), 0, True, params(K), OP)
    store_rows(result, column, row, True, state, length, OP, K)


@triton.jit(do_not_specialize=VARYING)
def merge_chunks(
    rowptr, perm, base, out, partials, rows, entries, chunk, columns, inner,
    OP: tl.constexpr, K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program looks at `MERGED` chunks for one tile of columns. Few of them have work."""
    NARROW: tl.constexpr = min(8, K.COLUMNS)
    SHARES: tl.constexpr = K.COLUMNS // NARROW
    NONE: tl.constexpr = 2**31 - 1
    columns = messages.aligned(columns, K.VECTOR)
    if inner is not None:
        inner = messages.aligned(inner, K.VECTOR)
    result, tiles = (out, base, rows, columns, inner), tl.cdiv(columns, K.COLUMNS)
    step = tl.num_programs(0) // tiles
    chunks = tl.program_id(0) // tiles + step * tl.arange(0, MERGED)
    cuts = chunks.to(tl.int64) * chunk
    column = (tl.program_id(0) % tiles).to(K.INDEX) * K.COLUMNS
    # `reduce_segments` has waited for the CSR already.
    if K.MERGE_CHECKS:
        check_csr(rowptr, perm, rows, entries, CHECKED)
    starts, stops, split_rows = row_at(rowptr, rows, cuts, 8)
    firsts, lasts = tl.cdiv(starts, chunk), tl.cdiv(stops, chunk)
    # A row's first chunk stands for the merge of a few. For many, its first ones share the columns.
    sharers = tl.where(lasts - firsts >= 2 * SHARES, SHARES, 1)
    works = (stops - starts > chunk) & (chunks - firsts < sharers) & (cuts < entries)
    own = tl.min(tl.where(works, chunks, NONE))
    # One program always waits, so that this launch cannot end before the last.
    if (own != NONE) | (tl.program_id(0) == 0):
        wait_for_previous_kernel(PDL)
    while own != NONE:
        row = tl.sum(tl.where(chunks == own, split_rows, 0))
        start, length = extents(rowptr, row, True, K)
        first, last = tl.cdiv(start, chunk), tl.cdiv(start + length, chunk)
        if last - first >= 2 * SHARES:
            share = column + (own - first).to(K.INDEX) * NARROW
            _merge_chunks(partials, first, last, result, share, row, length, NARROW, OP, K)
        else:
            _merge_chunks(partials, first, last, result, column, row, length, K.COLUMNS, OP, K)
        own = tl.min(tl.where(works & (chunks > own), chunks, NONE))
