"""The reduction kernel: summarise each lane along the axis, then write from the summary.

A summary is a pair `(peak, total)`: a sum kept relative to the largest element seen, so that it
cannot overflow. A family supplies PAD, an element that adds nothing, and jitted functions:

    HEIGHT(x, options)                            what the peak is the largest of
    TERM(x, y, peak, options)                     what an element adds to the total
    RESCALE(peak, top, options)                   the factor that moves a total from `peak` to `top`
    FINISH(x, y, per_lane, peak, total, options)  the result

A plain sum has None for HEIGHT and RESCALE. Triton drops the loads that no function uses.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .arithmetic import Options

# Lanes that are cut into parts take two launches.
WHOLE = tl.constexpr(0)
SUMMARISE = tl.constexpr(1)
WRITE = tl.constexpr(2)

# Adding this few terms pairwise is no more accurate than adding them in turn; float64 is.
_SHORT_SUM = tl.constexpr(64)


# These two take a tuple of `[LANES, any]` tiles to a value for each lane. One lane gives a scalar,
# which carries no layout that Triton could force on other tiles.
@triton.jit
def _highest(tiles):
    MANY: tl.constexpr = tiles[0].shape[0] > 1
    peak = tiles[0]
    for i in tl.static_range(1, len(tiles)):
        peak = tl.maximum(peak, tiles[i])
    return tl.max(peak, 1 if MANY else None, keep_dims=MANY)


@triton.jit
def _total(tiles, options, IN_FLOAT64: tl.constexpr):
    MANY: tl.constexpr = tiles[0].shape[0] > 1
    shares = _pairwise_sum(tiles, 0, len(tiles))
    if IN_FLOAT64 and options.PRECISE:
        shares = shares.to(tl.float64)
    return tl.sum(shares, 1 if MANY else None, keep_dims=MANY).to(options.scale.dtype)


@triton.jit
def _pairwise_sum(tiles, BEGIN: tl.constexpr, END: tl.constexpr):
    if END - BEGIN == 1:
        return tiles[BEGIN]
    else:
        MIDDLE: tl.constexpr = (BEGIN + END) // 2
        return _pairwise_sum(tiles, BEGIN, MIDDLE) + _pairwise_sum(tiles, MIDDLE, END)


@triton.jit
def _summarise(tiles, options, HEIGHT: tl.constexpr, TERM: tl.constexpr):
    """A tuple of `(x, y)` tiles to a summary for each lane."""
    peak = tl.zeros_like(options.scale)
    if HEIGHT is not None:
        heights = ()
        for i in tl.static_range(len(tiles)):
            heights += (HEIGHT(tiles[i][0], options),)
        peak = _highest(heights)
    IS_SHORT: tl.constexpr = len(tiles) * tiles[0][0].shape[1] <= _SHORT_SUM
    terms = ()
    for i in tl.static_range(len(tiles)):
        term = TERM(tiles[i][0], tiles[i][1], peak, options)
        if HEIGHT is None and options.PRECISE and IS_SHORT:
            term = term.to(tl.float64)
        terms += (term,)
    # The terms of a plain sum may cancel, which magnifies the errors of adding them.
    return peak, _total(terms, options, HEIGHT is None)


@triton.jit
def _collapse(peaks, totals, options, RESCALE: tl.constexpr):
    """`[LANES, any]` summaries to one for each lane."""
    peak = tl.zeros_like(options.scale)
    if RESCALE is not None:
        peak = _highest((peaks,))
        totals *= RESCALE(peaks, peak, options)
    return peak, _total((totals,), options, True)


@triton.jit
def _merge(a, b, options, RESCALE: tl.constexpr):
    peak, total = a
    other_peak, other_total = b
    top = tl.maximum(peak, other_peak)
    if RESCALE is not None:
        total *= RESCALE(peak, top, options)
        other_total *= RESCALE(other_peak, top, options)
    return top, total + other_total


@triton.jit
def lane_starts(lane, inner, strides, VECTOR: tl.constexpr, ROWS: tl.constexpr):
    """Each lane's first offset, and its step along the axis.

    Triton only notices multiples of 16. Rounding to VECTOR changes no value, and proves the
    alignment that wide loads need.
    """
    outer_step, axis_step, inner_step = strides
    if ROWS:
        inner_step = inner_step // VECTOR * VECTOR
    else:
        axis_step = axis_step // VECTOR * VECTOR
    return lane // inner * (outer_step // VECTOR * VECTOR) + lane % inner * inner_step, axis_step


@triton.jit
def peel(first, live, n, part, PEEL: tl.constexpr, EDGE: tl.constexpr):
    """For rows that start anywhere: the start and length of a body that loads wide, and a tile of
    the few positions before and after it, with its mask.
    """
    head = -first & (PEEL - 1)
    first = (first + PEEL - 1) // PEEL * PEEL
    length = tl.where(live, n - head, 0) // PEEL * PEEL
    edge = tl.arange(0, EDGE)[None, :] - PEEL
    edge = tl.where(edge < 0, edge, edge + length)
    return first, length, edge, live & (edge >= -head) & (edge < n - head) & (part + edge * 0 == 0)


@triton.jit
def _load(operands, position, mask, PAD: tl.constexpr, MATH: tl.constexpr, EVICT: tl.constexpr):
    x, x_step, y, y_step = operands
    return (
        tl.load(x + position * x_step, mask, PAD, eviction_policy=EVICT).to(MATH),
        tl.load(y + position * y_step, mask, PAD, eviction_policy=EVICT).to(MATH),
    )


@triton.jit
def summarise_stream(
    operands, begin, end, length, options,
    HEIGHT: tl.constexpr, TERM: tl.constexpr, RESCALE: tl.constexpr, PAD: tl.constexpr,
    LANES: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr,
    LOAD: tl.constexpr, EVICT: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The summary of positions `begin` to `end`.

    Each of WIDTH threads folds in the runs that it loaded itself, so the loop has no barrier.
    """
    MATH: tl.constexpr = options.scale.dtype
    SHAPE: tl.constexpr = (LANES, BLOCK // (WIDTH * RUN), WIDTH, RUN)
    peak = tl.full((LANES, WIDTH), float("-inf"), MATH)
    # In float32, a running sum of equal values would drift.
    total = tl.zeros((LANES, WIDTH), tl.float64 if options.PRECISE else MATH)
    for start in tl.range(begin, end, BLOCK, num_stages=STAGES):
        position = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)[None, :]
        x, y = LOAD(operands, position, position < length, PAD, MATH, EVICT)
        x, y = tl.reshape(x, SHAPE), tl.reshape(y, SHAPE)
        if HEIGHT is not None:
            top = tl.maximum(peak, tl.max(tl.max(HEIGHT(x, options), 3), 1))
            total *= RESCALE(peak, top, options)
            peak = top
        total += tl.sum(tl.sum(TERM(x, y, peak[:, None, :, None], options), 3), 1)
    return _collapse(peak, total.to(MATH), options, RESCALE)


@triton.jit
def load_tiles(
    operands, first_tile, length, COUNT: tl.constexpr, BLOCK: tl.constexpr,
    PAD: tl.constexpr, MATH: tl.constexpr, LOAD: tl.constexpr, EVICT: tl.constexpr,
):  # fmt: skip
    tiles = ()
    for i in tl.static_range(COUNT):
        position = first_tile + i * BLOCK
        tiles += (LOAD(operands, position, position < length, PAD, MATH, EVICT),)
    return tiles


@triton.jit
def summarise_part(
    held, streamed, ends, options, HEIGHT: tl.constexpr, TERM: tl.constexpr, RESCALE: tl.constexpr
):
    summary = streamed
    if len(held) > 0:
        summary = _summarise(held, options, HEIGHT, TERM)
        if streamed is not None:
            summary = _merge(summary, streamed, options, RESCALE)
    if ends is not None:
        summary = _merge(summary, _summarise((ends[0],), options, HEIGHT, TERM), options, RESCALE)
    return summary


@triton.jit
def write_part(
    result, operands, held, ends, lane_values, first_tile, part_length, length, options,
    FINISH: tl.constexpr, PAD: tl.constexpr, BLOCK: tl.constexpr, STREAMS: tl.constexpr,
    LOAD: tl.constexpr, EVICT: tl.constexpr,
):  # fmt: skip
    out, out_step = result
    per_lane, peak, total = lane_values
    if ends is not None:
        tile, position, mask = ends
        tl.store(out + position, FINISH(tile[0], tile[1], per_lane, peak, total, options), mask)
    for i in tl.static_range(len(held)):
        position = first_tile + i * BLOCK
        values = FINISH(held[i][0], held[i][1], per_lane, peak, total, options)
        tl.store(out + position * out_step, values, position < length, eviction_policy=EVICT)
    if STREAMS:
        # Backwards: what was read last is the likeliest to be in cache still.
        for step in range(tl.cdiv(part_length, BLOCK) - 1, len(held) - 1, -1):
            position = first_tile + step * BLOCK
            x, y = LOAD(operands, position, position < length, PAD, options.scale.dtype, EVICT)
            values = FINISH(x, y, per_lane, peak, total, options)
            tl.store(out + position * out_step, values, position < length, eviction_policy=EVICT)


@triton.jit
def reduce_lanes(
    x, y, per_lane, out, summaries, scale: tl.float64, p: tl.float64,
    lanes, n, inner, parts, part_length, strides,
    HEIGHT: tl.constexpr, TERM: tl.constexpr, RESCALE: tl.constexpr, FINISH: tl.constexpr,
    PAD: tl.constexpr, ORDER: tl.constexpr,
    REDUCES: tl.constexpr, STAGE: tl.constexpr, OVERLAPS: tl.constexpr,
    LANES: tl.constexpr, BLOCK: tl.constexpr, HELD: tl.constexpr, STREAMS: tl.constexpr,
    WIDTH: tl.constexpr, RUN: tl.constexpr, STAGES: tl.constexpr, PARTS: tl.constexpr,
    ROWS: tl.constexpr, VECTOR: tl.constexpr, PEEL: tl.constexpr, EDGE: tl.constexpr,
    INDEX: tl.constexpr,
):  # fmt: skip
    """One program takes LANES lanes, and one of `parts` stretches of their axis.

    The first HELD tiles of `[LANES, BLOCK]` stay in registers and are read once. What follows
    them, if STREAMS, is read twice, the second time from cache.
    """
    MATH: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    PRECISE: tl.constexpr = out.dtype.element_ty.primitive_bitwidth > 16
    # Whatever is not read again must leave the cache to what is.
    ONCE: tl.constexpr = "evict_first" if STREAMS and STAGE != SUMMARISE and not REDUCES else ""
    TWICE: tl.constexpr = "" if REDUCES else "evict_last"
    # Options are built in each call: an assignment would turn their constants into tensors.
    scale, p = tl.full((), scale, MATH), tl.full((), p, tl.float64)
    if OVERLAPS and STAGE == SUMMARISE:
        gdc_launch_dependents()
    if ROWS:
        n = n // VECTOR * VECTOR
    else:
        lanes = lanes // VECTOR * VECTOR
        inner = inner // VECTOR * VECTOR

    # A result for each lane is written by one program, not by one for each part.
    programs = 1 if REDUCES and STAGE == WRITE else parts
    program = tl.program_id(0).to(INDEX)
    if ROWS or STAGE == WHOLE:
        group, part = program // programs, program % programs
    else:  # neighbouring programs read neighbouring memory
        groups = tl.num_programs(0) // programs
        group, part = program % groups, program // groups
    lane = group * LANES + tl.arange(0, LANES)[:, None]
    live = lane < lanes
    length = tl.where(live, n, 0)
    x_first, x_step = lane_starts(lane, inner, strides[0], VECTOR, ROWS)
    y_first, y_step = lane_starts(lane, inner, strides[1], VECTOR, ROWS)
    out_first, out_step = lane_starts(lane, inner, strides[2], VECTOR, ROWS)

    if PEEL > 1:
        x_first, length, edge, edge_mask = peel(x_first, live, n, part, PEEL, EDGE)
        y_first = x_first
        out_first = x_first
    operands = (x + x_first, x_step, y + y_first, y_step)
    weight = 1.0 if per_lane is None else tl.load(per_lane + lane, live).to(MATH)
    ends = (_load(operands, edge, edge_mask, PAD, MATH, ""), edge, edge_mask) if PEEL > 1 else None

    begin = tl.multiple_of(part * part_length, BLOCK)
    end = tl.minimum(begin + part_length, n)
    first_tile = begin + tl.arange(0, BLOCK)[None, :]
    streamed = None
    if STREAMS and STAGE != WRITE:
        streamed = summarise_stream(
            operands, begin + HELD * BLOCK, end, length, Options(scale, p, PRECISE, ORDER),
            HEIGHT, TERM, RESCALE, PAD, LANES, BLOCK, WIDTH, RUN, _load, TWICE, STAGES,
        )  # fmt: skip
    held = load_tiles(operands, first_tile, length, HELD, BLOCK, PAD, MATH, _load, ONCE)

    if STAGE != WHOLE:
        # Totals, then peaks, each laid out as the input is.
        totals = summaries + (lane * parts if ROWS else lane)
        peaks = totals + lanes * parts
        part_step = 1 if ROWS else lanes
    if STAGE == WRITE:
        if OVERLAPS:
            gdc_wait()
        every = tl.arange(0, PARTS)[None, :]
        exists = live & (every < parts)
        part_peaks = tl.load(peaks + every * part_step, exists, float("-inf"))
        part_totals = tl.load(totals + every * part_step, exists, 0.0)
        summary = _collapse(part_peaks, part_totals, Options(scale, p, PRECISE, ORDER), RESCALE)
    else:
        summary = summarise_part(
            held, streamed, ends, Options(scale, p, PRECISE, ORDER), HEIGHT, TERM, RESCALE
        )

    if STAGE == SUMMARISE:
        tl.store(totals + part * part_step, summary[1], live)
        if HEIGHT is not None:
            tl.store(peaks + part * part_step, summary[0], live)
    elif REDUCES:
        result = FINISH(
            None, None, weight, summary[0], summary[1], Options(scale, p, PRECISE, ORDER)
        )
        tl.store(out + lane, result, live)
    else:
        write_part(
            (out + out_first, out_step), operands, held, ends, (weight, summary[0], summary[1]),
            first_tile, end - begin, length, Options(scale, p, PRECISE, ORDER),
            FINISH, PAD, BLOCK, STREAMS, _load, ONCE,
        )  # fmt: skip
