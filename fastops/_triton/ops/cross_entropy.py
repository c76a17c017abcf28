"""Cross entropy as an op of the dense driver. fastops/_ops/loss/dense.py has its formulas.

Its tiles are `(key, position)`, where a key is a logit. The forward reduces them and writes the
statistics. The backward only reads those, and applies the gradient.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import triton
import triton.language as tl

from ..checks import as_row
from ..launcher import Constants
from ..math import divide, exp
from ..reduce.kernel import load_tile, reduce_streamed
from ..reducer import LOGSUMEXP, SUM, SUM_EXP, Reducer
from ..summation import add, corrected, over, product_over, times, without_share

_PAD = tl.constexpr(float("-inf"))


@dataclass(frozen=True, repr=False)
class _Flags(Constants):
    PRECISE: bool  # the logits have more than 16 bits
    SMOOTHS: bool
    GAPS: Reducer | None = None  # sums what label smoothing adds


class _Params(NamedTuple):
    scale: tl.tensor
    is_used: tl.tensor  # the row has a target, and that is in range
    is_in_range: tl.tensor
    more: tuple  # for the next step


@triton.jit
def _with(params, more):
    return _Params(params.scale, params.is_used, params.is_in_range, more)


@triton.jit
def _load_keys(
    view, position, mask, params, OP: tl.constexpr, K: tl.constexpr, EVICT: tl.constexpr
):
    # Strided rows that are loaded together are masked together.
    reads = mask & params.is_used if K.CONTIGUOUS else mask
    keys = tl.load(view.x + position * view.x_step, reads, _PAD, eviction_policy=EVICT).to(K.MATH)
    if not K.CONTIGUOUS:
        keys = tl.where(params.is_used, keys, _PAD)
    return keys, tl.broadcast_to(position, keys.shape)


@triton.jit
def _class_weights(classes, position, mask):
    """A tuple cannot hold None, so the weights come in one of their own, which may be empty."""
    weight, head, n = classes
    label = head + position
    mask &= (label >= 0) & (label < n)
    return tl.load(weight[0] + label, mask, 0) if len(weight) > 0 else 1.0


@triton.jit
def _optional(pointer):
    if pointer is None:
        return ()
    else:
        return (pointer,)


@triton.jit
def _setup(args, scalars, view, OP: tl.constexpr, K: tl.constexpr):
    smoothing, scale = tl.full((), scalars[0], K.MATH), tl.full((), scalars[1], K.MATH)
    label = tl.load(args[0] + view.row, view.mask, 0)
    is_labelled = view.mask & (label != args[6])
    label, is_used = as_row(label, is_labelled, view.n, False)
    place = label.to(K.INDEX) - view.head
    classes = (_optional(args[1]), view.head, view.n)
    params = _Params(scale, is_used, is_used == is_labelled, ())

    target = (tl.where(is_used, _class_weights(classes, place, is_used), 0.0).to(K.MATH),)
    if OP.summand is not None:
        key, _ = _load_keys(view, place, is_used, params, OP, K, "")
        target += (key, _optional(args[2]), args[8])
    grads = (_optional(args[3]), args[7], _optional(args[4]), scale)
    return _with(params, (args[5], smoothing, classes, place, target, grads))


@triton.jit
def _load_gaps(
    view, position, mask, params, OP: tl.constexpr, K: tl.constexpr, EVICT: tl.constexpr
):
    """How far each key is below the max, times the weight of its class."""
    classes, row_max = params.more
    keys, position = _load_keys(view, position, mask, params, OP, K, EVICT)
    mask &= params.is_used
    return tl.where(mask, (row_max - keys) * _class_weights(classes, position, mask), 0.0), position


@triton.jit
def _sum_gaps(view, params, OP: tl.constexpr, K: tl.constexpr):
    _, gaps = reduce_streamed(view, 0, params, OP, K)
    if K.PEEL > 1:
        at_ends, _ = load_tile(view, view.edges[0], view.edges[1], params, OP, K, "")
        gaps += tl.sum(at_ends, 1, keep_dims=True)
    return gaps


@triton.jit
def _write_stats(state, view, params, OP: tl.constexpr, K: tl.constexpr):
    stats, smoothing, classes, _, target, _ = params.more
    target_weight, target_key, mean_weight, losses = target
    row_max, row_sum = state
    row_sum += row_max - row_max  # an infinite max makes the whole row NaN
    total_weight = target_weight
    if OP.constants.SMOOTHS:
        total_weight, error = without_share((target_weight, 0.0), smoothing)
    # Halved, the difference cannot overflow before the scale has shrunk it.
    loss = total_weight * (
        (0.5 * row_max - 0.5 * target_key) * (2 * params.scale) + tl.log(row_sum)
    )
    if OP.constants.SMOOTHS:
        GAPS: tl.constexpr = OP.constants.GAPS
        gaps = (
            smoothing * params.scale * _sum_gaps(view, _with(params, (classes, row_max)), GAPS, K)
        )
        smoothed_weight = smoothing * (tl.load(mean_weight[0]) if len(mean_weight) > 0 else 1.0)
        loss += divide(gaps, tl.cast(view.n, smoothing.dtype)) + smoothed_weight * tl.log(row_sum)
        total = add(total_weight, error, smoothed_weight, OP.constants.PRECISE)
        prob_scale, error = over(total, row_sum, True)
        prob_scale = corrected(prob_scale, error)
    else:
        prob_scale = divide(total_weight, row_sum)
    row_max = tl.where(params.is_used, row_max, 0.0)
    prob_scale = tl.where(params.is_used, prob_scale, 0.0)
    tl.store(losses + view.row, tl.where(params.is_used, loss, 0.0), view.mask)
    tl.store(losses + view.rows + view.row, target_weight, view.mask)
    tl.store(stats + view.row, row_max, view.mask)
    tl.store(stats + view.rows + view.row, prob_scale, view.mask)
    return row_max, prob_scale


@triton.jit
def _prepare(state, view, params, OP: tl.constexpr, K: tl.constexpr):
    stats, smoothing, classes, place, target, grads = params.more
    if OP.summand is not None:
        row_max, prob_scale = _write_stats(state, view, params, OP, K)
    else:
        row_max = tl.load(stats + view.row, view.mask)
        prob_scale = tl.load(stats + view.rows + view.row, view.mask)
        grad_output, stride, divisor, scale = grads
        grad = tl.load(grad_output[0] + view.row * stride, params.is_used, 0.0).to(K.MATH)
        if OP.constants.SMOOTHS:
            grad = tl.where(view.n > 1, grad, 0.0)  # the terms of a lone class cancel only roughly
        count = tl.where(params.is_used, tl.load(divisor[0]), 1.0) if len(divisor) > 0 else None
        # Half a dozen roundings would lie between a row's statistics and its gradient.
        factor = product_over(grad, scale, count, OP.constants.PRECISE)
        per_class = divide(smoothing, tl.cast(view.n, smoothing.dtype))
        kept = without_share(factor, smoothing) if OP.constants.SMOOTHS else factor
        of_terms = times(factor, prob_scale), times(kept, target[0]), times(factor, per_class)
        params = _with(params, (classes, place, of_terms))
    return (row_max, prob_scale), params


@triton.jit
def _gradient(keys, position, row_max, row_sum, params, OP: tl.constexpr):
    classes, place, of_terms = params.more
    of_prob, at_target, at_every_class = of_terms
    gradient = exp(keys - row_max, params.scale, OP.constants.PRECISE) * of_prob
    if OP.constants.SMOOTHS:
        gradient -= at_every_class * _class_weights(classes, position, position == position)
    return gradient - tl.where(position == place, at_target, 0.0)


@functools.cache
def loss_op(forward: bool, precise: bool, smooths: bool) -> Reducer:
    """It takes these `args`, and the smoothing and the scale as `scalars`:

    target, weight, mean_weight, grad_output, divisor, stats, ignore_index, the stride of
    grad_output, and losses.
    """
    flags = _Flags(precise, smooths)
    shared = {"precise": True, "reads_indices": True, "rereads": smooths}
    gaps = replace(SUM, constants=flags, load=_load_gaps, **shared)
    op = replace(
        SUM_EXP if precise else LOGSUMEXP,
        finalize=None,
        constants=replace(flags, GAPS=gaps),
        apply=None if forward else _gradient,
        setup=_setup,
        load=_load_keys,
        prepare=_prepare,
        **shared,
    )
    return op if forward else replace(op, summand=None)
