"""The loss kernel, from the parts of the reduction kernel. `_ops/losses.py` has its maths.

A tuple cannot hold None, so a member that may be absent is itself a tuple, of one value or none.
"""

import triton
import triton.language as tl

from .arithmetic import Options, divide, exp, tanh
from .indices import as_row, assert_in_range, take_turn
from .reduction import lane_starts, load_tiles, peel, summarise_part, summarise_stream, write_part
from .softmax import exp_term, height, quick_rescale, quick_term, rescale

_PAD = tl.constexpr(float("-inf"))


@triton.jit
def _load(operands, position, mask, PAD: tl.constexpr, MATH: tl.constexpr, EVICT: tl.constexpr):
    """The heights, and their positions. Those of an ignored lane are PAD."""
    x, step, counts, slope, lie_across = operands
    # Columns that are loaded together are masked together.
    reads = mask if len(lie_across) > 0 else mask & counts
    heights = tl.load(x + position * step, reads, PAD, eviction_policy=EVICT).to(MATH)
    mask &= counts
    if len(lie_across) > 0:
        heights = tl.where(counts, heights, PAD)
    if len(slope) > 0:
        PRECISE: tl.constexpr = x.dtype.element_ty.primitive_bitwidth > 16
        heights = tl.where(mask, tanh(heights * slope[0], PRECISE), PAD)
    return heights, tl.broadcast_to(position, heights.shape)


@triton.jit
def _class_weights(classes, position, mask):
    weight, first, n = classes
    label = first + position
    mask &= (label >= 0) & (label < n)
    return tl.load(weight[0] + label, mask, 0) if len(weight) > 0 else 1.0


@triton.jit
def _load_gaps(
    operands, position, mask, PAD: tl.constexpr, MATH: tl.constexpr, EVICT: tl.constexpr
):
    """How far each height is below the peak, times the weight of its class."""
    logits, classes, peak = operands
    heights, position = _load(logits, position, mask, PAD, MATH, EVICT)
    mask &= logits[2]
    gaps = tl.where(mask, (peak - heights) * _class_weights(classes, position, mask), 0.0)
    return gaps, position


@triton.jit
def _gap(gaps, position, peak, options):
    return gaps


@triton.jit
def _gradient(heights, position, per_lane, peak, factor, options):
    classes, place, at_target, at_every_class, slope = per_lane
    gradient = exp(heights - peak, options.scale, options.PRECISE) * factor
    if len(at_every_class) > 0:
        gradient -= at_every_class[0] * _class_weights(classes, position, position == position)
    gradient -= tl.where(position == place, at_target, 0.0)
    if len(slope) > 0:
        gradient *= tl.maximum(1 - heights * heights, 0.0)  # a height that was not read is -inf
    return gradient


@triton.jit(
    do_not_specialize_on_alignment=[
        "target",
        "weight",
        "mean_weight",
        "upstream",
        "divisor",
        "scale_and_cap",
        "table",
    ]
)
def score_lanes(
    x, target, weight, mean_weight, upstream, divisor, scale_and_cap, table, out,
    smoothing: tl.float64, scale: tl.float64, cap: tl.float64,
    lanes, n, inner, parts, part_length, strides, ignore_index, upstream_step,
    SCORES: tl.constexpr, SMOOTHS: tl.constexpr, CAPS: tl.constexpr, OVERLAPS: tl.constexpr,
    LANES: tl.constexpr, BLOCK: tl.constexpr, HELD: tl.constexpr, STREAMS: tl.constexpr,
    WIDTH: tl.constexpr, RUN: tl.constexpr, STAGES: tl.constexpr,
    ROWS: tl.constexpr, VECTOR: tl.constexpr, PEEL: tl.constexpr, EDGE: tl.constexpr,
    INDEX: tl.constexpr,
):  # fmt: skip
    """Fills the table if SCORES, and else reads it. Writes the gradient if there is an `out`.

    Only a gradient alone may be cut into parts.
    """
    take_turn(OVERLAPS)
    MATH: tl.constexpr = table.dtype.element_ty
    PRECISE: tl.constexpr = x.dtype.element_ty.primitive_bitwidth > 16
    TERM: tl.constexpr = exp_term if PRECISE else quick_term
    RESCALE: tl.constexpr = rescale if PRECISE else quick_rescale
    IS_READ_TWICE: tl.constexpr = SCORES and (SMOOTHS or out is not None)
    ONCE: tl.constexpr = "evict_first" if STREAMS and SCORES and out is not None else ""
    TWICE: tl.constexpr = "evict_last" if IS_READ_TWICE else ""
    # Half a dozen roundings lie between a lane's numbers and its gradient.
    WIDE: tl.constexpr = tl.float64 if PRECISE else MATH
    smoothing = tl.full((), smoothing, WIDE if SMOOTHS else MATH)
    scale, cap = tl.full((), scale, MATH), tl.full((), cap, MATH)
    if scale_and_cap is not None:
        scale, cap = tl.load(scale_and_cap).to(MATH), tl.load(scale_and_cap + 1).to(MATH)
    slope = (divide(scale, cap),) if CAPS else ()
    unit = cap if CAPS else scale  # the logit of a height of 1
    if ROWS:
        n = n // VECTOR * VECTOR
    else:
        lanes = lanes // VECTOR * VECTOR
        inner = inner // VECTOR * VECTOR

    program = tl.program_id(0).to(INDEX)
    part = program % parts
    lane = program // parts * LANES + tl.arange(0, LANES)[:, None]
    live = lane < lanes
    label = tl.load(target + lane, live, 0)
    is_labelled = live & (label != ignore_index)
    label, counts = as_row(label, is_labelled, n, False)

    length = tl.where(live, n, 0)
    start, x_step = lane_starts(lane, inner, strides[0], VECTOR, ROWS)
    out_first, out_step = lane_starts(lane, inner, strides[1], VECTOR, ROWS)
    x_first, skipped = start, 0
    if PEEL > 1:
        x_first, length, edge, edge_mask = peel(start, live, n, part, PEEL, EDGE)
        out_first, skipped = x_first, x_first - start
    logits = (x + x_first, x_step, counts, slope, () if ROWS else (True,))
    classes = (() if weight is None else (weight,), skipped, n)
    place = label.to(INDEX) - skipped
    ends = (_load(logits, edge, edge_mask, _PAD, MATH, ""), edge, edge_mask) if PEEL > 1 else None

    begin = tl.multiple_of(part * part_length, BLOCK)
    end = tl.minimum(begin + part_length, n)
    first_tile = begin + tl.arange(0, BLOCK)[None, :]
    streamed = None
    if SCORES:
        picked, _ = _load(logits, place, counts, _PAD, MATH, "")
        target_weight = tl.where(counts, _class_weights(classes, place, counts), 0.0).to(MATH)
        read_end = tl.max(tl.where(counts, end, 0))
        if STREAMS:
            streamed = summarise_stream(
                logits, HELD * BLOCK, read_end, length, Options(unit, unit, True, None),
                height, TERM, RESCALE, _PAD, LANES, BLOCK, WIDTH, RUN, _load, TWICE, STAGES,
            )  # fmt: skip
    held = load_tiles(logits, first_tile, length, HELD, BLOCK, _PAD, MATH, _load, ONCE)

    row = tl.cast(lanes, tl.int64)
    if SCORES:
        peak, total = summarise_part(
            held, streamed, ends, Options(unit, unit, True, None), height, TERM, RESCALE
        )
        total += peak - peak  # an infinite peak makes the whole lane NaN
        mass = (1 - smoothing) * target_weight
        # Halved, the difference cannot overflow before the scale has shrunk it.
        loss = mass * ((0.5 * peak - 0.5 * picked) * (2 * unit) + tl.log(total))
        if SMOOTHS:
            _, gaps = summarise_stream(
                (logits, classes, peak), 0, read_end, length, Options(unit, unit, True, None),
                None, _gap, None, _PAD, LANES, BLOCK, WIDTH, RUN, _load_gaps, TWICE, None,
            )  # fmt: skip
            if PEEL > 1:
                end_gaps, _ = _load_gaps((logits, classes, peak), edge, edge_mask, _PAD, MATH, "")
                gaps += tl.sum(end_gaps, 1, keep_dims=True)
            spread = smoothing * (1.0 if weight is None else tl.load(mean_weight))
            loss += divide(smoothing * unit * gaps, tl.cast(n, WIDE)) + spread * tl.log(total)
            mass += spread
        peak = tl.where(counts, peak, 0.0)
        factor = tl.where(counts, divide(mass, total.to(mass.dtype)), 0.0).to(MATH)
        tl.store(table + lane, tl.where(counts, loss, 0.0), live)
        tl.store(table + row + lane, target_weight, live)
        tl.store(table + 2 * row + lane, peak, live)
        tl.store(table + 3 * row + lane, factor, live)
    else:
        target_weight = tl.load(table + row + lane, live)
        peak = tl.load(table + 2 * row + lane, live)
        factor = tl.load(table + 3 * row + lane, live)

    if out is not None:
        if SCORES:
            tl.debug_barrier()  # `out` is `x`, where another warp may yet have to read `picked`
        grad = tl.load(upstream + lane * upstream_step, counts, 0.0).to(WIDE) * scale
        if SMOOTHS:
            grad = tl.where(n > 1, grad, 0.0)  # the terms of a lone class cancel only roughly
        if divisor is not None:
            grad = tl.where(counts, grad / tl.load(divisor), 0.0)
        at_target = ((grad - smoothing * grad) * target_weight).to(MATH)
        at_every_class = ((grad * divide(smoothing, tl.cast(n, WIDE))).to(MATH),) if SMOOTHS else ()
        factor = (grad * factor).to(MATH)
        per_lane = (classes, place, at_target, at_every_class, slope)
        write_part(
            (out + out_first, out_step), logits, held, ends, (per_lane, peak, factor),
            first_tile, end - begin, length, Options(unit, unit, PRECISE, None),
            _gradient, _PAD, BLOCK, STREAMS, _load, ONCE,
        )  # fmt: skip
    if SCORES:
        assert_in_range(counts == is_labelled)
