"""The one Triton kernel: summarise each lane along the axis, then write from the summary.

A summary is a pair `(peak, total)`: a sum kept relative to the largest element seen, so that it
cannot overflow. A family supplies three jitted functions, and PAD, an element that adds nothing:

    TERMS(x, y)                         the summary of one element
    RESCALE(peak, top, scale, PRECISE)  the factor that moves a total from `peak` to `top`,
                                        or None for a plain sum
    FINISH(x, y, per_lane, peak, total, scale, PRECISE)   the result

Triton drops the loads of an operand that a function ignores.
"""

import triton
import triton.language as tl

# Lanes that are cut into parts take two launches.
WHOLE = tl.constexpr(0)
SUMMARISE = tl.constexpr(1)
WRITE = tl.constexpr(2)

# Adding this few terms pairwise is no more accurate than adding them in turn; float64 is.
_SHORT_SUM = tl.constexpr(64)


@triton.jit
def _collapse(peaks, totals, scale, RESCALE: tl.constexpr, PRECISE: tl.constexpr):
    """Tuples of `[LANES, any]` summaries to one summary for each lane."""
    # One lane gives scalars, which carry no layout that Triton could force on other tiles.
    MANY: tl.constexpr = totals[0].shape[0] > 1
    AXIS: tl.constexpr = 1 if MANY else None
    top = tl.zeros_like(scale)
    if RESCALE is not None:
        peak = peaks[0]
        for i in tl.static_range(1, len(peaks)):
            peak = tl.maximum(peak, peaks[i])
        top = tl.max(peak, AXIS, keep_dims=MANY)
        scaled = ()
        for i in tl.static_range(len(peaks)):
            scaled += (totals[i] * RESCALE(peaks[i], top, scale, PRECISE),)
        totals = scaled
    elif PRECISE and len(totals) * totals[0].shape[1] <= _SHORT_SUM:
        wide = ()
        for i in tl.static_range(len(totals)):
            wide += (totals[i].to(tl.float64),)
        totals = wide
    total = tl.sum(_pairwise_sum(totals, 0, len(totals)), AXIS, keep_dims=MANY)
    return top, total.to(scale.dtype)


@triton.jit
def _pairwise_sum(tiles, BEGIN: tl.constexpr, END: tl.constexpr):
    if END - BEGIN == 1:
        return tiles[BEGIN]
    else:
        MIDDLE: tl.constexpr = (BEGIN + END) // 2
        return _pairwise_sum(tiles, BEGIN, MIDDLE) + _pairwise_sum(tiles, MIDDLE, END)


@triton.jit
def _merge(a, b, scale, RESCALE: tl.constexpr, PRECISE: tl.constexpr):
    peak, total = a
    other_peak, other_total = b
    top = tl.maximum(peak, other_peak)
    if RESCALE is not None:
        total *= RESCALE(peak, top, scale, PRECISE)
        other_total *= RESCALE(other_peak, top, scale, PRECISE)
    return top, total + other_total


@triton.jit
def _lane_starts(lane, inner, strides, VECTOR: tl.constexpr, ROWS: tl.constexpr):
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
def _load(operands, position, mask, PAD: tl.constexpr, MATH: tl.constexpr, EVICT: tl.constexpr):
    x, x_step, y, y_step = operands
    return (
        tl.load(x + position * x_step, mask, PAD, eviction_policy=EVICT).to(MATH),
        tl.load(y + position * y_step, mask, PAD, eviction_policy=EVICT).to(MATH),
    )


@triton.jit
def _summarise_stream(
    operands, begin, end, length, scale,
    TERMS: tl.constexpr, RESCALE: tl.constexpr, PAD: tl.constexpr, PRECISE: tl.constexpr,
    LANES: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr,
    EVICT: tl.constexpr,
):  # fmt: skip
    """The summary of positions `begin` to `end`.

    Each of WIDTH threads folds in the runs that it loaded itself, so the loop has no barrier.
    """
    SHAPE: tl.constexpr = (LANES, BLOCK // (WIDTH * RUN), WIDTH, RUN)
    peak = tl.full((LANES, WIDTH), float("-inf"), scale.dtype)
    total = tl.zeros((LANES, WIDTH), scale.dtype)
    for start in range(begin, end, BLOCK):
        position = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)[None, :]
        x, y = _load(operands, position, position < length, PAD, scale.dtype, EVICT)
        peaks, totals = TERMS(x, y)
        totals = tl.reshape(totals, SHAPE)
        if RESCALE is not None:
            peaks = tl.reshape(peaks, SHAPE)
            top = tl.maximum(peak, tl.max(tl.max(peaks, 3), 1))
            total *= RESCALE(peak, top, scale, PRECISE)
            totals *= RESCALE(peaks, top[:, None, :, None], scale, PRECISE)
            peak = top
        total += tl.sum(tl.sum(totals, 3), 1)
    return _collapse((peak,), (total,), scale, RESCALE, PRECISE)


@triton.jit
def reduce_lanes(
    x, y, per_lane, out, summaries, scale: tl.float64,
    lanes, n, inner, parts, part_length, strides,
    TERMS: tl.constexpr, RESCALE: tl.constexpr, FINISH: tl.constexpr, PAD: tl.constexpr,
    REDUCES: tl.constexpr, STAGE: tl.constexpr,
    LANES: tl.constexpr, BLOCK: tl.constexpr, HELD: tl.constexpr, STREAMS: tl.constexpr,
    WIDTH: tl.constexpr, RUN: tl.constexpr, PARTS: tl.constexpr,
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
    ONCE: tl.constexpr = "evict_first" if STREAMS and STAGE != SUMMARISE else ""
    TWICE: tl.constexpr = "" if REDUCES else "evict_last"
    scale = tl.full((), scale, MATH)
    if ROWS:
        n = n // VECTOR * VECTOR
    else:
        lanes = lanes // VECTOR * VECTOR
        inner = inner // VECTOR * VECTOR

    # A result for each lane is written by one program, not by one for each part.
    programs = 1 if REDUCES and STAGE == WRITE else parts
    group = tl.program_id(0).to(INDEX) // programs
    part = tl.program_id(0).to(INDEX) % programs
    lane = group * LANES + tl.arange(0, LANES)[:, None]
    live = lane < lanes
    length = tl.where(live, n, 0)
    x_first, x_step = _lane_starts(lane, inner, strides[0], VECTOR, ROWS)
    y_first, y_step = _lane_starts(lane, inner, strides[1], VECTOR, ROWS)
    out_first, out_step = _lane_starts(lane, inner, strides[2], VECTOR, ROWS)

    if PEEL > 1:
        # Rows that start anywhere: the body runs between multiples of PEEL, so that it loads
        # wide, and the few elements before and after it form a tile of their own.
        head = -x_first & (PEEL - 1)
        x_first = (x_first + PEEL - 1) // PEEL * PEEL
        y_first = x_first
        out_first = x_first
        length = tl.where(live, n - head, 0) // PEEL * PEEL
        edge = tl.arange(0, EDGE)[None, :] - PEEL
        edge = tl.where(edge < 0, edge, edge + length)
        edge_mask = live & (edge >= -head) & (edge < n - head) & (part + edge * 0 == 0)
    operands = (x + x_first, x_step, y + y_first, y_step)
    weight = 1.0 if per_lane is None else tl.load(per_lane + lane, live).to(MATH)
    if PEEL > 1:
        x_edge, y_edge = _load(operands, edge, edge_mask, PAD, MATH, "")

    begin = tl.multiple_of(part * part_length, BLOCK)
    end = tl.minimum(begin + part_length, n)
    first_tile = begin + tl.arange(0, BLOCK)[None, :]
    if STREAMS and STAGE != WRITE:
        streamed = _summarise_stream(
            operands, begin + HELD * BLOCK, end, length, scale,
            TERMS, RESCALE, PAD, PRECISE, LANES, BLOCK, WIDTH, RUN, TWICE,
        )  # fmt: skip
    held, peaks, totals = (), (), ()
    for i in tl.static_range(HELD):
        position = first_tile + i * BLOCK
        tile = _load(operands, position, position < length, PAD, MATH, ONCE)
        terms = TERMS(tile[0], tile[1])
        held += (tile,)
        peaks += (terms[0],)
        totals += (terms[1],)

    if STAGE != WHOLE:
        slots = summaries + group * parts * (2 * LANES) + tl.arange(0, LANES)[:, None]
    if STAGE == WRITE:
        every = tl.arange(0, PARTS)[None, :]
        part_peaks = tl.load(slots + every * (2 * LANES), every < parts, float("-inf"))
        part_totals = tl.load(slots + every * (2 * LANES) + LANES, every < parts, 0.0)
        summary = _collapse((part_peaks,), (part_totals,), scale, RESCALE, PRECISE)
    else:
        summary = _collapse(peaks, totals, scale, RESCALE, PRECISE)
        if STREAMS:
            summary = _merge(summary, streamed, scale, RESCALE, PRECISE)
        if PEEL > 1:
            edge_peaks, edge_totals = TERMS(x_edge, y_edge)
            edges = _collapse((edge_peaks,), (edge_totals,), scale, RESCALE, PRECISE)
            summary = _merge(summary, edges, scale, RESCALE, PRECISE)
    peak, total = summary

    if STAGE == SUMMARISE:
        tl.store(slots + part * (2 * LANES), peak)
        tl.store(slots + part * (2 * LANES) + LANES, total)
    elif REDUCES:
        tl.store(out + lane, FINISH(None, None, weight, peak, total, scale, PRECISE), live)
    else:
        out += out_first
        if PEEL > 1:
            edge_result = FINISH(x_edge, y_edge, weight, peak, total, scale, PRECISE)
            tl.store(out + edge, edge_result, edge_mask)
        for i in tl.static_range(HELD):
            position = first_tile + i * BLOCK
            result = FINISH(held[i][0], held[i][1], weight, peak, total, scale, PRECISE)
            tl.store(out + position * out_step, result, position < length, eviction_policy=ONCE)
        if STREAMS:
            # Backwards: what was read last is the likeliest to be in cache still.
            for step in range(tl.cdiv(end - begin, BLOCK) - 1, HELD - 1, -1):
                position = first_tile + step * BLOCK
                x_tile, y_tile = _load(operands, position, position < length, PAD, MATH, ONCE)
                result = FINISH(x_tile, y_tile, weight, peak, total, scale, PRECISE)
                tl.store(out + position * out_step, result, position < length, eviction_policy=ONCE)
