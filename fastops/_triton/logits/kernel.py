"""The kernel over rows of logits. One program takes one row."""

import triton
import triton.language as tl

from ..checks import assert_in_range
from ..launcher import wait_for_previous_kernel
from .gradient import write_gradient, write_zeros
from .matmul import DEPTH
from .reduce import Stats, reduce_row
from .rows import Row, classes_before, has, length, nth, place, start, to_keys

_FIELDS = tl.constexpr(" ".join(Stats._fields))
_DEPTH = tl.constexpr(DEPTH)
_TABLES = ["live", "share", "factors", "picks", "stats", "argmax", "grads", "spikes"]
_STRIDES = ["picks_stride", "stats_stride", "grads_stride", "spikes_stride"]


@triton.jit
def _labels(table, stride, LINES: tl.constexpr, is_live, classes):
    """Clamped into the row, and whether they were there already."""
    labels, are_in_range = (), tl.full((), True, tl.int1)
    for line in tl.static_range(LINES):
        label = tl.load(table + line * stride, is_live, 0)
        are_in_range &= (label >= 0) & (label < classes)
        labels += (tl.minimum(tl.maximum(label, 0), classes - 1).to(tl.int32),)
    return labels, are_in_range


@triton.jit
def _is_read(grads, stride, live, at, K: tl.constexpr):
    """By a matmul over sorted rows, which takes at least one step, and each that trains."""
    first = at // _DEPTH * _DEPTH
    is_live = tl.full((), True, tl.int1) if live is None else tl.load(live + first) != 0
    is_read = first == 0
    for i in tl.static_range(length(K.GRADS)):
        is_read |= tl.load(grads + first + i * stride, is_live, 0.0) != 0
    return is_read


@triton.jit
def _read_stats(table, stride, K: tl.constexpr):
    v = ()
    for i in tl.static_range(length(_FIELDS)):
        if has(K.NAMES, nth(_FIELDS, i)):
            v += (tl.load(table + place(K.NAMES, nth(_FIELDS, i)) * stride),)
        else:
            v += (tl.zeros((), K.MATH),)
    return Stats(
        v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7], v[8], v[9], v[10], v[11], v[12],
        v[13], v[14], v[15],
    )  # fmt: skip


@triton.jit
def _write_stats(table, stride, stats, picks, row, K: tl.constexpr):
    for i in tl.static_range(length(K.NAMES)):
        if has(nth(K.NAMES, i), "log_prob", "key"):
            key = to_keys(tl.load(row.x - row.head + picks[classes_before(K.NAMES, i)]), row, 0, K)
            # Halved, the difference cannot overflow before the scale has shrunk it.
            value = (0.5 * key - 0.5 * stats.max) * (2 * row.scales[0]) - stats.log_sum
            value = key if nth(K.NAMES, i) == "key" else value + (stats.max - stats.max)
        else:
            value = stats[place(_FIELDS, nth(K.NAMES, i))]
        tl.store(table + i * stride, value)


@triton.jit(do_not_specialize=[*_TABLES, *_STRIDES])
def pass_over_logits(
    x, other, out, live, share, factors, picks, stats, argmax, grads, spikes,
    slope: tl.float64, cap: tl.float64, teacher_slope: tl.float64, teacher_cap: tl.float64,
    scale: tl.float64, soft_scale: tl.float64, teacher_scale: tl.float64,
    picks_stride: tl.int64, stats_stride: tl.int64, grads_stride: tl.int64, spikes_stride: tl.int64,
    classes, columns, x_stride, other_stride, out_stride, K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_previous_kernel(PDL)
    at, classes = tl.program_id(0).to(tl.int64), tl.cast(classes, tl.int32)
    given, keys = (slope, cap, teacher_slope, teacher_cap), ()
    for i in tl.static_range(4):
        number = tl.full((), given[i], K.MATH)
        keys += (number if factors is None else number * tl.load(factors + i),)
    scales = (
        tl.full((), scale, K.MATH),
        tl.full((), soft_scale, K.MATH),
        tl.full((), teacher_scale, K.MATH),
    )
    head = tl.minimum((K.VECTOR - at * x_stride % K.VECTOR).to(tl.int32) % K.VECTOR, classes)
    row = Row(
        start(x, at, x_stride, head, K.IN_STEP[0], K),
        start(x if other is None else other, at, other_stride, head, K.IN_STEP[1], K),
        head,
        (classes - head) // K.VECTOR * K.VECTOR,
        classes,
        keys,
        scales,
    )
    is_live = tl.full((), True, tl.int1) if live is None else tl.load(live + at) != 0
    own_share = tl.zeros((), K.MATH) if share is None else tl.load(share + at)

    PICKS: tl.constexpr = classes_before(K.NAMES, length(K.NAMES)) if K.REDUCES else 0
    SPIKES: tl.constexpr = classes_before(K.GRADS, length(K.GRADS))
    picked, is_in_range = _labels(picks + at if PICKS else x, picks_stride, PICKS, is_live, classes)
    spiked, also = _labels(spikes + at if SPIKES else x, spikes_stride, SPIKES, is_live, classes)
    row_grads, from_head, trains = (), (), tl.full((), False, tl.int1)
    for i in tl.static_range(length(K.GRADS)):
        row_grads += (tl.load(grads + at + i * grads_stride, is_live, 0.0),)
        trains |= row_grads[i] != 0
    for i in tl.static_range(SPIKES):
        from_head += (spiked[i] - head,)
    if out is not None:
        out = start(out, at, out_stride, head, K.IN_STEP[2], K)

    if is_live if K.REDUCES else trains:
        if K.REDUCES:
            found, winner = reduce_row(row, own_share, K)
            _write_stats(stats + at, stats_stride, found, picked, row, K)
            if argmax is not None:
                tl.store(argmax + at, winner)
            tl.debug_barrier()  # `out` may be `x`, where another warp may yet have to read a pick
        else:
            found = _read_stats(stats + at, stats_stride, K)
        if out is not None and trains:
            write_gradient(out, row, found, row_grads, from_head, own_share, K)
    elif K.REDUCES:
        for i in tl.static_range(length(K.NAMES)):
            tl.store(stats + at + i * stats_stride, 0.0)
        if argmax is not None:
            tl.store(argmax + at, 0)

    if out is not None:
        if not trains and (K.ZEROES or _is_read(grads, grads_stride, live, at, K)):
            write_zeros(out, row, K)
        for begin in range(classes, columns, K.LANES):
            column = begin + tl.arange(0, K.LANES)
            tl.store(out - head + column, 0.0, column < columns)
    assert_in_range(is_in_range & also)
