"""Reduces a row to the statistics that fastops/_ops/loss/stats.py defines.

Every sum is kept relative to the largest key so far, so one pass gives all but those of a mixture.
A *gap* is a key minus that max.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..math import divide, exp, quick_exp
from .rows import body_tile, ends_tile, has, length, load_keys, steps, to_keys

_INF = tl.constexpr(float("inf"))
_LN_2 = tl.constexpr(0.6931471805599453)
_NO_POSITION = tl.constexpr(2**31 - 1)


class _Sums(NamedTuple):
    """Of one distribution."""

    exps: tl.tensor
    gaps: tl.tensor  # each times its exponential
    ratios: tl.tensor  # the same of its scaled gaps minus the other side's


class _State(NamedTuple):
    max: tl.tensor
    teacher_max: tl.tensor
    p: _Sums
    s: _Sums
    q: _Sums
    count: tl.tensor
    keys: tl.tensor
    gaps: tl.tensor
    weights: tl.tensor
    weighted_gaps: tl.tensor
    winner: tl.tensor  # the position of the first vector that holds the max


class Stats(NamedTuple):
    max: tl.tensor
    log_sum: tl.tensor
    entropy: tl.tensor
    sum_log_probs: tl.tensor
    sum_keys: tl.tensor
    soft_log_sum: tl.tensor
    soft_entropy: tl.tensor
    weight_sum: tl.tensor
    weighted_log_probs: tl.tensor
    teacher_max: tl.tensor
    teacher_log_sum: tl.tensor
    teacher_entropy: tl.tensor
    kl: tl.tensor
    reverse_kl: tl.tensor
    mixture_kl: tl.tensor
    teacher_mixture_kl: tl.tensor


@triton.jit
def exponential(gaps, scale, K: tl.constexpr):
    return exp(gaps, scale, True) if K.PRECISE else quick_exp(gaps, scale)


@triton.jit
def weighted(weight, value):
    """A weight of 0 makes 0 of anything."""
    return tl.where(weight == 0, 0.0, weight * value)


@triton.jit
def _rebased(sums, shift, ratio_shift, scale, K: tl.constexpr):
    factor = exponential(shift, scale, K)
    return _Sums(
        sums.exps * factor,
        weighted(factor, sums.gaps + weighted(sums.exps, shift)),
        weighted(factor, sums.ratios + weighted(sums.exps, ratio_shift)),
    )


@triton.jit
def _rebase(state, new_max, teacher_max, row, K: tl.constexpr):
    shift, teacher_shift = state.max - new_max, state.teacher_max - teacher_max
    ratio_shift = shift * row.scales[1] - teacher_shift * row.scales[2]
    p = _rebased(state.p, shift, ratio_shift, row.scales[0], K)
    return _State(
        new_max,
        teacher_max,
        p,
        _rebased(state.s, shift, ratio_shift, row.scales[1], K) if K.SOFT else p,
        _rebased(state.q, teacher_shift, -ratio_shift, row.scales[2], K),
        state.count,
        state.keys,
        state.gaps + weighted(state.count, shift),
        state.weights,
        state.weighted_gaps + weighted(state.weights, shift),
        state.winner,
    )


@triton.jit
def _added(sums, gaps, ratios, scale, K: tl.constexpr):
    exps = exponential(gaps, scale, K)
    return _Sums(
        sums.exps + tl.sum(exps, 1),
        sums.gaps + tl.sum(weighted(exps, gaps), 1),
        sums.ratios + tl.sum(weighted(exps, ratios), 1),
    )


@triton.jit
def _update(state, row, position, mask, EVICT: tl.constexpr, K: tl.constexpr):
    """The compiler drops the sums that no statistic reads."""
    keys, other = load_keys(row, position, mask, EVICT, K)
    largest, first = tl.max(keys, 1), tl.min(position, 1)
    wins = (largest > state.max) | ((largest == state.max) & (first < state.winner))
    winner = tl.where(wins, first, state.winner)
    new_max, teacher_max = tl.maximum(state.max, largest), state.teacher_max
    if has(K.NEEDS, "teacher_max"):
        teacher_max = tl.maximum(teacher_max, tl.max(other, 1))
    state = _rebase(state, new_max, teacher_max, row, K)
    gaps, teacher_gaps = keys - new_max[:, None], other - teacher_max[:, None]
    ratios = gaps * row.scales[1] - teacher_gaps * row.scales[2]
    p = _added(state.p, gaps, ratios, row.scales[0], K)
    return _State(
        new_max,
        teacher_max,
        p,
        _added(state.s, gaps, ratios, row.scales[1], K) if K.SOFT else p,
        _added(state.q, teacher_gaps, -ratios, row.scales[2], K),
        state.count + tl.sum(mask.to(K.MATH), 1),
        state.keys + tl.sum(tl.where(mask, keys, 0.0), 1),
        state.gaps + tl.sum(tl.where(mask, gaps, 0.0), 1),
        # Triton 3.6 fails an assertion if it gets to rearrange a plain sum of what was loaded.
        state.weights + tl.sum(other * mask.to(K.MATH), 1),
        state.weighted_gaps + tl.sum(tl.where(mask, other * gaps, 0.0), 1),
        winner,
    )


@triton.jit
def _first_nan(logits, row, SIDE: tl.constexpr, K: tl.constexpr):
    """Its class, or `classes`."""
    first = row.classes
    for begin in range(0, row.classes, K.LANES):
        label = begin + tl.arange(0, K.LANES)
        keys = to_keys(tl.load(logits - row.head + label, label < row.classes, 0.0), row, SIDE, K)
        first = tl.minimum(first, tl.min(tl.where(keys == keys, row.classes, label)))
    return first


@triton.jit
def _normaliser(row_max, total, logits, row, SIDE: tl.constexpr, K: tl.constexpr):
    """The max, the class of any NaN, and whether the max is infinite."""
    first_nan = row.classes
    if total != total:
        first_nan = _first_nan(logits, row, SIDE, K)
    row_max = tl.where(first_nan < row.classes, float("nan"), tl.where(total == 0, -_INF, row_max))
    return row_max, first_nan, tl.abs(row_max) == _INF


@triton.jit
def _argmax(state, row_max, first_nan, row, K: tl.constexpr):
    first = tl.min(tl.where(state.max == row_max, state.winner, _NO_POSITION))
    # No lane wins in a row of -inf.
    label = tl.where(first == _NO_POSITION, 0, first + row.head) + tl.arange(0, K.VECTOR)
    exists = (label >= 0) & (label < row.classes)
    keys = to_keys(tl.load(row.x - row.head + label, exists, 0.0), row, 0, K)
    keys = tl.where(exists, keys, -_INF)
    found = tl.min(tl.where(exists & (keys == tl.max(keys)), label, _NO_POSITION))
    return tl.where(first_nan < row.classes, first_nan, found)


@triton.jit
def log_mixture(probs, teacher_probs, share, K: tl.constexpr):
    TINY: tl.constexpr = 2.0**-126 if tl.float32 == K.MATH else 2.0**-1022
    mixed = tl.maximum((1 - share) * probs + share * teacher_probs, tl.full((), TINY, K.MATH))
    if K.QUICK_LOG:
        log2 = tl.inline_asm_elementwise(
            "lg2.approx.ftz.f32 $0, $1;", "=r,r", [mixed], tl.float32, True, 1
        )
        return log2 * _LN_2
    else:
        return tl.log(mixed)


@triton.jit
def _mixture_terms(sums, row, position, mask, normalisers, share, K: tl.constexpr):
    keys, other = load_keys(row, position, mask, "", K)
    logs = (keys - normalisers[0]) * row.scales[1] - normalisers[1]
    teacher_logs = (other - normalisers[2]) * row.scales[2] - normalisers[3]
    probs, teacher_probs = exponential(logs, 1.0, K), exponential(teacher_logs, 1.0, K)
    mixture = log_mixture(probs, teacher_probs, share, K)
    return (
        sums[0] + tl.sum(weighted(probs, logs - mixture), 1),
        sums[1] + tl.sum(weighted(teacher_probs, teacher_logs - mixture), 1),
    )


@triton.jit
def _mixture_kls(row, normalisers, share, K: tl.constexpr):
    LANES: tl.constexpr = K.LANES
    sums = (tl.zeros((LANES,), K.MATH), tl.zeros((LANES,), K.MATH))
    # Backwards: what was read last is the likeliest to be in cache still.
    for step in range(steps(row, K)):
        position, mask = body_tile(row, steps(row, K) - 1 - step, K)
        sums = _mixture_terms(sums, row, position, mask, normalisers, share, K)
    if K.RAGGED:
        position, mask = ends_tile(row, K)
        sums = _mixture_terms(sums, row, position, mask, normalisers, share, K)
    return tl.sum(sums[0]), tl.sum(sums[1])


@triton.jit
def _divergence(sums, total, log_ratio):
    """The mean of the ratios is corrected by what it leaves over, which undoes its rounding."""
    mean = divide(tl.sum(sums.ratios), total)
    left_over = tl.sum(sums.ratios - sums.exps * mean) / total
    return mean + (tl.where(tl.abs(left_over) < _INF, left_over, 0.0) + log_ratio)


@triton.jit
def reduce_row(row, share, K: tl.constexpr):
    """The statistics, and the argmax."""
    LANES: tl.constexpr = K.LANES
    zeros = tl.zeros((LANES,), K.MATH)
    # Being finite, it can be subtracted from -inf.
    LOWEST: tl.constexpr = (
        -3.4028234663852886e38 if tl.float32 == K.MATH else -1.7976931348623157e308
    )
    lowest, nothing = tl.full((LANES,), LOWEST, K.MATH), _Sums(zeros, zeros, zeros)
    nowhere = tl.full((LANES,), _NO_POSITION, tl.int32)
    state = _State(
        lowest, lowest, nothing, nothing, nothing, zeros, zeros, zeros, zeros, zeros, nowhere
    )
    EVICT: tl.constexpr = "" if has(K.NEEDS, "mixture_kl") or length(K.GRADS) > 0 else "evict_first"
    for step in range(steps(row, K)):
        position, mask = body_tile(row, step, K)
        state = _update(state, row, position, mask, EVICT, K)
    if K.RAGGED:
        position, mask = ends_tile(row, K)
        state = _update(state, row, position, mask, EVICT, K)

    row_max, teacher_max = tl.max(state.max), tl.max(state.teacher_max)
    lanes = _rebase(state, row_max, teacher_max, row, K)
    p, s, q = tl.sum(lanes.p.exps), tl.sum(lanes.s.exps), tl.sum(lanes.q.exps)
    if not K.SOFT:
        s = p
    row_max, first_nan, is_infinite = _normaliser(row_max, p, row.x, row, 0, K)
    teacher_is_infinite = is_infinite
    if has(K.NEEDS, "teacher_max"):
        teacher_max, _, teacher_is_infinite = _normaliser(teacher_max, q, row.other, row, 1, K)
    # A row without a finite max has no softmax.
    log_p, log_s = tl.log(p) + (row_max - row_max), tl.log(s) + (row_max - row_max)
    log_q = tl.log(q) + (teacher_max - teacher_max)
    weight_sum = tl.sum(lanes.weights)
    mixture_kl, teacher_mixture_kl = log_p, log_p
    if has(K.NEEDS, "mixture_kl"):
        normalisers = (row_max, log_s, teacher_max, log_q)
        mixture_kl, teacher_mixture_kl = _mixture_kls(row, normalisers, share, K)
    stats = Stats(
        row_max,
        tl.where(is_infinite, 0.0, log_p),
        log_p - row.scales[0] * divide(tl.sum(lanes.p.gaps), p),
        row.scales[0] * tl.sum(lanes.gaps) - row.classes * log_p,
        tl.sum(lanes.keys),
        tl.where(is_infinite, 0.0, log_s),
        log_s - row.scales[1] * divide(tl.sum(lanes.s.gaps), s),
        weight_sum,
        row.scales[1] * tl.sum(lanes.weighted_gaps) - weight_sum * log_s,
        teacher_max,
        tl.where(teacher_is_infinite, 0.0, log_q),
        log_q - row.scales[2] * divide(tl.sum(lanes.q.gaps), q),
        _divergence(lanes.q, q, log_s - log_q),
        _divergence(lanes.s, s, log_q - log_s),
        mixture_kl,
        teacher_mixture_kl,
    )
    return stats, _argmax(state, row_max, first_nan, row, K)
