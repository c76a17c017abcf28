"""Writes the gradient of a row of logits, given the gradients of its statistics."""

import triton
import triton.language as tl

from ..math import divide
from .reduce import exponential, log_mixture, weighted
from .rows import body_tile, classes_before, ends_tile, has, length, load_keys, nth, place, steps


@triton.jit
def _grad(grads, NAME: tl.constexpr, K: tl.constexpr):
    if has(K.GRADS, NAME):
        return grads[place(K.GRADS, NAME)]
    else:
        return 0.0


@triton.jit
def _of_probs(stats, grads, row, K: tl.constexpr):
    """What p and s are multiplied by in every class of the row, before their scales."""
    # A row without a finite max has no softmax.
    of_p, of_s = stats.max - stats.max, stats.max - stats.max
    for i in tl.static_range(length(K.GRADS)):
        if nth(K.GRADS, i) == "log_sum":
            of_p += grads[i]
        elif nth(K.GRADS, i) == "log_prob":
            of_p -= grads[i]
        elif nth(K.GRADS, i) == "sum_log_probs":
            of_p -= grads[i] * row.classes
        elif nth(K.GRADS, i) == "entropy":
            of_p -= grads[i] * stats.entropy
        elif nth(K.GRADS, i) == "soft_entropy":
            of_s -= grads[i] * stats.soft_entropy
        elif nth(K.GRADS, i) == "weighted_log_probs":
            of_s -= grads[i] * stats.weight_sum
        elif nth(K.GRADS, i) == "reverse_kl":
            of_s -= grads[i] * stats.reverse_kl
        elif nth(K.GRADS, i) == "mixture_kl":
            of_s -= grads[i] * stats.mixture_kl
        else:
            of_s += grads[i]
    return of_p, of_s


@triton.jit
def _of_soft(gaps, other, stats, grads, of_s, share, row, K: tl.constexpr):
    """The gradient of the scaled keys, from the statistics of s."""
    logs = gaps * row.scales[1] - stats.soft_log_sum
    probs = exponential(gaps, row.scales[1], K) * tl.exp(-stats.soft_log_sum)
    teacher_gaps = other - stats.teacher_max
    teacher_logs = teacher_gaps * row.scales[2] - stats.teacher_log_sum
    teacher_probs = exponential(teacher_gaps, row.scales[2], K) * tl.exp(-stats.teacher_log_sum)
    gradient = probs * of_s
    if has(K.GRADS, "soft_entropy"):
        gradient -= weighted(probs, logs) * _grad(grads, "soft_entropy", K)
    if has(K.GRADS, "weighted_log_probs"):
        gradient += other * _grad(grads, "weighted_log_probs", K)
    if has(K.GRADS, "kl"):
        gradient -= teacher_probs * _grad(grads, "kl", K)
    if has(K.GRADS, "reverse_kl"):
        gradient += weighted(probs, logs - teacher_logs) * _grad(grads, "reverse_kl", K)
    if has(K.GRADS, "mixture_kl"):
        ratios = logs - log_mixture(probs, teacher_probs, share, K)
        gradient += weighted(probs, ratios) * _grad(grads, "mixture_kl", K)
    return gradient


@triton.jit
def _write_tile(out, row, position, mask, terms, K: tl.constexpr):
    stats, grads, spikes, of_p, of_s, share = terms
    keys, other = load_keys(row, position, mask, "evict_first", K)
    gaps, gradient = keys - stats.max, tl.zeros(keys.shape, K.MATH)
    if has(K.GRADS, "log_sum", "log_prob", "sum_log_probs", "entropy"):
        probs = exponential(gaps, row.scales[0], K) * tl.exp(-stats.log_sum)
        gradient = probs * of_p + _grad(grads, "sum_log_probs", K)
        if has(K.GRADS, "entropy"):
            logs = gaps * row.scales[0] - stats.log_sum
            gradient -= weighted(probs, logs) * _grad(grads, "entropy", K)
        for i in tl.static_range(length(K.GRADS)):
            if nth(K.GRADS, i) == "log_prob":
                is_spike = position == spikes[classes_before(K.GRADS, i)]
                gradient += tl.where(is_spike, grads[i], 0.0)
        gradient *= row.scales[0] * row.keys[0]
    if has(
        K.GRADS,
        "soft_log_sum",
        "soft_entropy",
        "weighted_log_probs",
        "kl",
        "reverse_kl",
        "mixture_kl",
    ):
        of_soft = _of_soft(gaps, other, stats, grads, of_s, share, row, K)
        gradient += of_soft * (row.scales[1] * row.keys[0])
    if K.CAPS[0]:
        gradient *= row.keys[1] - keys * keys * divide(tl.full((), 1, K.MATH), row.keys[1])
    tl.store(out + position, gradient, mask, eviction_policy="evict_first")


@triton.jit
def write_gradient(out, row, stats, grads, spikes, share, K: tl.constexpr):
    """`out` and `spikes` count from the row's `head`."""
    of_p, of_s = _of_probs(stats, grads, row, K)
    terms = (stats, grads, spikes, of_p, of_s, share)
    for step in range(steps(row, K)):
        # What was read last is the likeliest to be in cache still.
        turn = step if has(K.NEEDS, "mixture_kl") or not K.REDUCES else steps(row, K) - 1 - step
        position, mask = body_tile(row, turn, K)
        _write_tile(out, row, position, mask, terms, K)
    if K.RAGGED:
        position, mask = ends_tile(row, K)
        _write_tile(out, row, position, mask, terms, K)


@triton.jit
def write_zeros(out, row, K: tl.constexpr):
    for step in range(steps(row, K)):
        position, mask = body_tile(row, step, K)
        tl.store(out + position, 0.0, mask)
    if K.RAGGED:
        position, mask = ends_tile(row, K)
        tl.store(out + position, 0.0, mask)
