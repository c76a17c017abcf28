"""The one kernel of every dense reduction. It reduces each row along the axis, and then either
finalizes that to one result, or applies it to each element of the row.

Most ops give only a `Reducer`'s arithmetic. Three hooks let cross entropy do more:

    setup(args, scalars, view, OP, K)                   the `params`, made once for each program
    load(view, position, mask, params, OP, K, EVICT)    an `(x, y)` tile
    prepare(state, view, params, OP, K)                 a new state and new `params`, before `apply`
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..checks import assert_in_range
from ..launcher import Constants, wait_for_previous_kernel
from ..reducer import Params, init, largest_key, merge, merge_along, update
from ..summation import accurate_sum, pairwise_sum

# Rows that are split into parts take two launches. The first leaves each part's state in memory.
SINGLE = tl.constexpr(0)
PARTIAL = tl.constexpr(1)
FINAL = tl.constexpr(2)

# Adding this few summands pairwise is no more accurate than adding them in turn.
_SHORT_SUM = tl.constexpr(64)


@dataclass(frozen=True, repr=False)
class Config(Constants):
    STAGE: int
    ROWS: int  # of one program
    BLOCK: int  # elements of the axis in one tile
    HELD: int  # tiles that stay in registers, and are read once
    STREAMS: bool  # more tiles follow them, which `apply` must read again
    WIDTH: int  # threads along a streamed tile,
    RUN: int  # and the neighbouring elements that each loads
    NUM_STAGES: int | None
    SPLITS: bool  # a row has several parts
    PARTS: int  # the parts of a row, padded
    CONTIGUOUS: bool
    VECTOR: int  # every run in memory starts and ends on a multiple of this
    PEEL: int  # unless 1, both ends of a row are trimmed to this alignment,
    EDGE: int  # into a tile of this size
    EVICT_ONCE: str  # the eviction policies of what is not read again,
    EVICT_TWICE: str  # and of what is
    PDL: bool
    MATH: tl.dtype
    INDEX: tl.dtype


class View(NamedTuple):
    """A program's rows. Positions count from the body, which follows any peeled head."""

    row: tl.tensor  # [ROWS, 1]
    mask: tl.tensor  # whether the row exists
    rows: tl.tensor  # of the whole tensor
    n: tl.tensor
    x: tl.tensor
    x_step: tl.tensor
    y: tl.tensor
    y_step: tl.tensor
    length: tl.tensor  # of the body
    head: tl.tensor
    edges: tuple  # the positions and the mask of the peeled ends, if there are any
    begin: tl.tensor  # of this program's part
    end: tl.tensor


@triton.jit
def _setup(args, scalars, view, K: tl.constexpr):
    per_row = 1.0 if args[0] is None else tl.load(args[0] + view.row, view.mask).to(K.MATH)
    return Params(tl.full((), scalars[0], K.MATH), tl.full((), scalars[1], tl.float64), per_row)


@triton.jit
def load_tile(view, position, mask, params, OP: tl.constexpr, K: tl.constexpr, EVICT: tl.constexpr):
    if OP.load is None:
        x = tl.load(view.x + position * view.x_step, mask, OP.pad, eviction_policy=EVICT)
        y = tl.load(view.y + position * view.y_step, mask, OP.pad, eviction_policy=EVICT)
        return x.to(K.MATH), y.to(K.MATH)
    else:
        return OP.load(view, position, mask, params, OP, K, EVICT)


@triton.jit
def _row_starts(row, inner, strides, K: tl.constexpr):
    """Each row's first offset, and its step along the axis.

    Triton only notices multiples of 16. Rounding to VECTOR changes no value, and proves the
    alignment that wide loads need.
    """
    outer_step, axis_step, inner_step = strides
    if K.CONTIGUOUS:
        inner_step = inner_step // K.VECTOR * K.VECTOR
    else:
        axis_step = axis_step // K.VECTOR * K.VECTOR
    return row // inner * (outer_step // K.VECTOR * K.VECTOR) + row % inner * inner_step, axis_step


@triton.jit
def _peel(first, mask, n, part, K: tl.constexpr):
    """For unaligned rows: the start and the length of a body that loads wide, and its edges."""
    head = -first & (K.PEEL - 1)
    first = (first + K.PEEL - 1) // K.PEEL * K.PEEL
    length = tl.where(mask, n - head, 0) // K.PEEL * K.PEEL
    edge = tl.arange(0, K.EDGE)[None, :] - K.PEEL
    edge = tl.where(edge < 0, edge, edge + length)
    return (
        first,
        length,
        (edge, mask & (edge >= -head) & (edge < n - head) & (part + edge * 0 == 0)),
    )


@triton.jit
def _merge_row(state, params, OP: tl.constexpr, K: tl.constexpr):
    """One row gives scalars, which carry no layout that Triton could force on other tiles."""
    return merge_along(state, 1 if K.ROWS > 1 else None, OP.precise, params, OP)


@triton.jit
def _reduce_held(tiles, params, OP: tl.constexpr, K: tl.constexpr):
    """Tiles in registers need no rescaling, since their max is found before their sum."""
    AXIS: tl.constexpr = 1 if K.ROWS > 1 else None
    row_max = tl.zeros((), K.MATH)
    if OP.key is not None:
        row_max = tl.max(largest_key(tiles, params, OP), AXIS, keep_dims=K.ROWS > 1)
    summands = ()
    for i in tl.static_range(len(tiles)):
        summands += (OP.summand(tiles[i][0], tiles[i][1], row_max, params, OP),)
    sums = pairwise_sum(summands, 0, len(tiles))
    # The summands of a plain sum may cancel, which magnifies the errors of adding them.
    if OP.key is None and OP.precise:
        if len(tiles) * tiles[0][0].shape[1] > _SHORT_SUM:
            summands = (sums,)
        return row_max, accurate_sum(summands, 0.0, AXIS)
    else:
        return row_max, tl.sum(sums, AXIS, keep_dims=K.ROWS > 1)


@triton.jit
def reduce_streamed(view, begin, params, OP: tl.constexpr, K: tl.constexpr):
    """From `begin` to the part's end. Each thread keeps a state, so the loop has no barrier."""
    SHAPE: tl.constexpr = (K.ROWS, K.BLOCK // (K.WIDTH * K.RUN), K.WIDTH, K.RUN)
    BLOCK: tl.constexpr = K.BLOCK
    end = tl.max(tl.where(params.is_used, view.end, 0)) if OP.reads_indices else view.end
    STATES: tl.constexpr = (K.ROWS, K.WIDTH)
    row_max, row_sum, error = init(STATES, K.MATH)
    for start in tl.range(begin, end, BLOCK, num_stages=K.NUM_STAGES):
        position = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)[None, :]
        x, y = load_tile(
            view, position, position < view.length, params, OP, K, tl.constexpr(K.EVICT_TWICE)
        )
        tile = tl.reshape(x, SHAPE), tl.reshape(y, SHAPE)
        row_max, row_sum, error = update((row_max, row_sum, error), (tile,), OP.precise, params, OP)
    return _merge_row((row_max, row_sum, error), params, OP, K)


@triton.jit
def _apply(out, out_step, view, held, ends, state, params, OP: tl.constexpr, K: tl.constexpr):
    EVICT: tl.constexpr = K.EVICT_ONCE
    row_max, row_sum = state
    if K.PEEL > 1:
        values = OP.apply(ends[0][0], ends[0][1], row_max, row_sum, params, OP)
        tl.store(out + view.edges[0], values, view.edges[1])
    first_tile = view.begin + tl.arange(0, K.BLOCK)[None, :]
    for i in tl.static_range(len(held)):
        position = first_tile + i * K.BLOCK
        values = OP.apply(held[i][0], held[i][1], row_max, row_sum, params, OP)
        tl.store(out + position * out_step, values, position < view.length, eviction_policy=EVICT)
    if K.STREAMS:
        # Backwards: what was read last is the likeliest to be in cache still.
        for step in range(tl.cdiv(view.end - view.begin, K.BLOCK) - 1, len(held) - 1, -1):
            position = first_tile + step * K.BLOCK
            x, y = load_tile(view, position, position < view.length, params, OP, K, EVICT)
            values = OP.apply(x, y, row_max, row_sum, params, OP)
            tl.store(
                out + position * out_step, values, position < view.length, eviction_policy=EVICT
            )


@triton.jit(do_not_specialize=["rows", "n", "parts", "part_length"])
def reduce_rows(
    x, y, out, partials, args, a: tl.float64, b: tl.float64, c: tl.float64,
    rows: tl.int64, n, inner, parts, part_length, strides, OP: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """One program takes ROWS rows, and one of the `parts` of their axis."""
    BLOCK: tl.constexpr = K.BLOCK
    rows = rows.to(K.INDEX)
    if not K.SPLITS:
        parts = 1
    if OP.reads_indices:
        wait_for_previous_kernel(K.PDL)
    elif K.PDL and K.STAGE == PARTIAL:
        gdc_launch_dependents()
    if K.CONTIGUOUS:
        n = n // K.VECTOR * K.VECTOR
    else:
        rows = rows // K.VECTOR * K.VECTOR
        inner = inner // K.VECTOR * K.VECTOR

    # A result for each row is written by one program, not by one for each part.
    programs = 1 if OP.apply is None and K.STAGE == FINAL else parts
    program = tl.program_id(0).to(K.INDEX)
    if K.CONTIGUOUS or K.STAGE == SINGLE:
        group, part = program // programs, program % programs
    else:  # neighbouring programs read neighbouring memory
        groups = tl.num_programs(0) // programs
        group, part = program % groups, program // groups
    row = group * K.ROWS + tl.arange(0, K.ROWS)[:, None]
    mask = row < rows
    x_first, x_step = _row_starts(row, inner, strides[0], K)
    y_first, y_step = _row_starts(row, inner, strides[1], K)
    out_first, out_step = _row_starts(row, inner, strides[2], K)
    length, head, edges = tl.where(mask, n, 0), 0, ()
    if K.PEEL > 1:  # then all three have the same strides
        body, length, edges = _peel(x_first, mask, n, part, K)
        head, x_first, y_first, out_first = body - x_first, body, body, body
    begin = tl.multiple_of(part * part_length, BLOCK)
    view = View(
        row, mask, rows, n, x + x_first, x_step, y + y_first, y_step, length, head, edges, begin,
        tl.minimum(begin + part_length, n),
    )  # fmt: skip
    if OP.setup is None:
        params = _setup(args, (a, b, c), view, K)
    else:
        params = OP.setup(args, (a, b, c), view, OP, K)

    # The stream goes first, so that the held tiles do not fill the registers meanwhile.
    REDUCES: tl.constexpr = OP.summand is not None and K.STAGE != FINAL
    ends = (load_tile(view, edges[0], edges[1], params, OP, K, ""),) if K.PEEL > 1 else ()
    state = ()
    if REDUCES and K.STREAMS:
        state = reduce_streamed(view, begin + K.HELD * BLOCK, params, OP, K)
    held = ()
    for i in tl.static_range(tl.constexpr(K.HELD)):
        position = begin + tl.arange(0, BLOCK)[None, :] + i * BLOCK
        held += (
            load_tile(view, position, position < length, params, OP, K, tl.constexpr(K.EVICT_ONCE)),
        )
    if REDUCES and K.HELD > 0:
        of_held = _reduce_held(held, params, OP, K)
        state = merge(of_held, state, params, OP) if K.STREAMS else of_held
    if REDUCES and K.PEEL > 1:
        state = merge(state, _reduce_held(ends, params, OP, K), params, OP)

    if K.STAGE != SINGLE:
        # The sums, then the maxes, each laid out as the input is.
        sums = partials + (row * parts if K.CONTIGUOUS else row)
        maxes = sums + rows * parts
        part_step = 1 if K.CONTIGUOUS else rows
    if K.STAGE == FINAL:
        if K.PDL:
            gdc_wait()
        every = tl.arange(0, K.PARTS)[None, :]
        exists = mask & (every < parts)
        part_maxes = tl.load(maxes + every * part_step, exists, float("-inf"))
        part_sums = tl.load(sums + every * part_step, exists, 0.0)
        state = _merge_row((part_maxes, part_sums, tl.zeros_like(part_sums)), params, OP, K)

    if K.STAGE == PARTIAL:
        tl.store(sums + part * part_step, state[1], mask)
        if OP.key is not None:
            tl.store(maxes + part * part_step, state[0], mask)
    else:
        if OP.prepare is not None:
            state, params = OP.prepare(state, view, params, OP, K)
        if OP.apply is not None:
            _apply(out + out_first, out_step, view, held, ends, state, params, OP, K)
        elif OP.finalize is not None:
            tl.store(out + row, OP.finalize(state[0], state[1], params, OP), mask)
    # An assertion is a function call, which would cost registers anywhere but at the end.
    if OP.reads_indices and REDUCES:
        assert_in_range(params.is_in_range)
