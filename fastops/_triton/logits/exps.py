"""The kernels around a head whose first matmul stores exponentials, and so needs no pass over them.

The gradient of a log-probability is `factor * exps + spike * one_hot`. The factor is one number a
row, so it goes into the operand and the result of the other two matmuls. The label's own term is
the spike, which is added in float32. Exponents are in base 2, and relative to the label's logit.
"""

import triton
import triton.language as tl

from ..checks import as_row, assert_in_range
from ..launcher import wait_for_previous_kernel
from .matmul import rows_of_chunk

_LN_2 = tl.constexpr(0.6931471805599453)
BLOCK = 512  # features
_BLOCK = tl.constexpr(BLOCK)
ROWS = 16
_ROWS = tl.constexpr(ROWS)


@triton.jit
def _logit(x, weight, bias, label, width, stride):
    products = tl.zeros((_BLOCK,), tl.float32)
    for begin in range(0, width, _BLOCK):
        at = begin + tl.arange(0, _BLOCK)
        of_label = tl.load(weight + label * stride + at, at < width, 0.0).to(tl.float32)
        products += tl.load(x + at, at < width, 0.0).to(tl.float32) * of_label
    return tl.sum(products) + (0.0 if bias is None else tl.load(bias + label).to(tl.float32))


@triton.jit(do_not_specialize=["count", "picks", "spikes", "bias"])
def find_shifts(
    x, weight, bias, count, picks, spikes, labels, shifts, picked, peaks, scale, classes, width,
    stride, PDL: tl.constexpr,
):  # fmt: skip
    """For one row. `labels` are the spikes, made safe to read."""
    wait_for_previous_kernel(PDL)
    row = tl.program_id(0).to(tl.int64)
    is_live = row < tl.load(count)
    pick, is_pick = as_row(tl.load(picks + row), is_live, classes, False)
    label, is_label = as_row(tl.load(spikes + row), is_live, classes, False)
    pick, label = tl.where(is_pick, pick, 0), tl.where(is_label, label, 0)
    shift = _logit(x + row * width, weight, bias, label, width, stride) * scale
    tl.store(shifts + row, shift)
    if pick != label:
        shift = _logit(x + row * width, weight, bias, pick, width, stride) * scale
    tl.store(picked + row, shift)
    tl.store(labels + row, label.to(tl.int32))
    tl.store(peaks + row, float("-inf"))
    assert_in_range((is_pick & is_label) == is_live)


@triton.jit(do_not_specialize=["counts", "grads", "log_probs", "first", "rows", "total"])
def normalise(
    x, counts, sums, shifts, picked, peaks, grads, log_probs, factors, spikes, scaled_x, scale,
    first, rows, total, tiles, width,
):  # fmt: skip
    """For some rows of a chunk. `counts` has the rows that train, and those that are live."""
    row = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)
    at, is_live = first + row, row < rows_of_chunk(counts + 1, first, rows)
    others = tl.zeros((64, _ROWS), tl.float32)
    for begin in range(0, tiles, 64):
        tile = begin + tl.arange(0, 64)[:, None]
        others += tl.load(sums + tile * rows + row[None, :], (tile < tiles) & is_live[None, :], 0.0)
    own = tl.load(shifts + at, is_live, 0.0)
    shift = tl.maximum(own, tl.load(peaks + at, is_live, 0.0))
    of_others = tl.sum(others, 0)
    whole = of_others + tl.exp2(own - shift)
    log_prob = (tl.load(picked + at, is_live, 0.0) - shift) * _LN_2 - tl.log(whole)
    tl.store(log_probs + at, tl.where(is_live, log_prob, 0.0), at < total)
    if grads is not None:
        trains = row < rows_of_chunk(counts, first, rows)
        factor = tl.where(trains, -tl.load(grads + at, trains, 0.0) * scale / whole, 0.0)
        tl.store(factors + at, factor, at < total)
        tl.store(spikes + at, tl.where(trains, -factor * of_others, 0.0), at < total)
    if scaled_x is not None:
        for begin in range(0, width, 128):
            column = begin + tl.arange(0, 128)[None, :]
            values = tl.load(
                x + at.to(tl.int64)[:, None] * width + column,
                trains[:, None] & (column < width),
                0.0,
            )
            to = scaled_x + row[:, None] * width + column
            tl.store(to, values * factor[:, None], (row < rows)[:, None] & (column < width))


@triton.jit(do_not_specialize=["count", "first", "rows"])
def finish_input_gradient(
    parts, count, order, out, weight, labels, factors, spikes, first, rows, splits, width, stride
):  # fmt: skip
    """Adds the parts of one row, and puts it where the row came from. Only exps have `factors`."""
    row = tl.program_id(0)
    trains, at = row < rows_of_chunk(count, first, rows), first + row
    for begin in range(0, width, _BLOCK):
        column = begin + tl.arange(0, _BLOCK)
        mask, total = column < tl.where(trains, width, 0), tl.zeros((_BLOCK,), tl.float32)
        for part in range(splits):
            total += tl.load(parts + (part * rows + row).to(tl.int64) * width + column, mask, 0.0)
        if factors is not None:
            of_label = tl.load(
                weight + tl.load(labels + at).to(tl.int64) * stride + column, mask, 0.0
            )
            total = total * tl.load(factors + at) + of_label * tl.load(spikes + at)
        tl.store(out + tl.load(order + at).to(tl.int64) * width + column, total, column < width)
