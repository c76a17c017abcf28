"""The reducer interface, which the dense and the segment drivers share.

The state of a reduction is a pair `(max, sum)`, with the sum kept relative to the max so that it
cannot overflow. The drivers call `init`, `update` and `merge` below, and the reducer's `finalize`.

Within a loop the state has a third member: the rounding error of the sum, if that is PRECISE.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import triton
import triton.language as tl

from .launcher import Constants
from .math import exp, quick_exp
from .summation import accurate_sum, add, pairwise_sum

_INF = tl.constexpr(math.inf)


class Params(NamedTuple):
    """The run-time values of an op."""

    scale: tl.tensor  # in the dtype of the arithmetic
    p: tl.tensor  # in float64
    per_row: tl.tensor


@dataclass(frozen=True, eq=False, repr=False)
class Reducer(Constants):
    """Jitted functions, each of which also takes `params, OP`, where OP is this object.

    Triton drops the loads that no function uses. A key may hide a NaN, so the sum must carry it.
    """

    summand: Any  # (x, y, max): what an element adds; `y` is an op's second input
    key: Any = None  # (x): what the max is taken of; None for a plain sum
    rescale: Any = None  # (max, new_max): the factor that makes a sum relative to a larger max
    finalize: Any = None  # (max, sum): the result for a row
    pad: float = 0.0  # an element that changes no result
    constants: Any = None  # the op's own
    precise: bool | None = None  # by default, whether the result has more than 16 bits

    # The rest are for the dense driver, whose kernel.py gives the signatures of the last three.
    apply: Any = None  # (x, y, max, sum): in place of `finalize`, the result for each element
    inputs: int = 1
    reads_indices: bool = False  # then `params` tell whether a row `is_used`, and `is_in_range`
    rereads: bool = False  # `prepare` makes a pass of its own
    setup: Any = None
    load: Any = None
    prepare: Any = None


@functools.cache
def for_result(op: Any, itemsize: int) -> Any:
    return replace(op, precise=itemsize > 2) if op.precise is None else op


@triton.jit
def init(SHAPE: tl.constexpr, DTYPE: tl.constexpr):
    return tl.full(SHAPE, -_INF, DTYPE), tl.zeros(SHAPE, DTYPE), tl.zeros(SHAPE, DTYPE)


@triton.jit
def largest_key(tiles, params, OP: tl.constexpr):
    """Element by element, over a tuple of `(x, y)` tiles."""
    largest = OP.key(tiles[0][0], params, OP)
    for i in tl.static_range(1, len(tiles)):
        largest = tl.maximum(largest, OP.key(tiles[i][0], params, OP))
    return largest


@triton.jit
def update(state, tiles, PRECISE: tl.constexpr, params, OP: tl.constexpr):
    """Takes a tuple of `(x, y)` tiles, in the state's shape or with axes 1 and 3 added to it."""
    old_max, total, error = state
    FOLDS: tl.constexpr = len(tiles[0][0].shape) == 4
    new_max = old_max
    if OP.key is not None:
        largest = largest_key(tiles, params, OP)
        new_max = tl.maximum(old_max, tl.max(tl.max(largest, 3), 1) if FOLDS else largest)
        factor = OP.rescale(old_max, new_max, params, OP)
        total, error = total * factor, error * factor
    shift = new_max[:, None, :, None] if FOLDS else new_max
    summands = ()
    for i in tl.static_range(len(tiles)):
        summands += (OP.summand(tiles[i][0], tiles[i][1], shift, params, OP),)
    block = pairwise_sum(summands, 0, len(tiles))
    total, error = add(total, error, tl.sum(tl.sum(block, 3), 1) if FOLDS else block, PRECISE)
    return new_max, total, error


@triton.jit
def merge_in_loop(state, other, params, OP: tl.constexpr):
    old_max, total, error = state
    other_max, other_sum = other
    new_max = tl.maximum(old_max, other_max)
    if OP.key is not None:
        factor = OP.rescale(old_max, new_max, params, OP)
        total, error = total * factor, error * factor
        other_sum *= OP.rescale(other_max, new_max, params, OP)
    total, error = add(total, error, other_sum, True)
    return new_max, total, error


@triton.jit
def merge(a, b, params, OP: tl.constexpr):
    new_max, total, _ = merge_in_loop((a[0], a[1], tl.zeros_like(a[1])), b, params, OP)
    return new_max, total


@triton.jit
def merge_along(state, AXIS: tl.constexpr, PRECISE: tl.constexpr, params, OP: tl.constexpr):
    """Takes the state of a loop. Keeps the axis, with size 1. An AXIS of None gives scalars."""
    maxes, sums, errors = state
    new_max = tl.zeros((), maxes.dtype)
    if OP.key is not None:
        new_max = tl.max(maxes, AXIS, keep_dims=AXIS is not None)
        factor = OP.rescale(maxes, new_max, params, OP)
        sums, errors = sums * factor, errors * factor
    if PRECISE:
        return new_max, accurate_sum((sums,), errors, AXIS)
    else:
        return new_max, tl.sum(sums, AXIS, keep_dims=AXIS is not None)


@triton.jit
def _element(x, y, row_max, params, OP: tl.constexpr):
    return x


@triton.jit
def _finalize_sum(row_max, row_sum, params, OP: tl.constexpr):
    return row_sum + 0.0  # a sum of -0 is +0


SUM = Reducer(_element, finalize=_finalize_sum)


@triton.jit
def _signed(x, params, OP: tl.constexpr):
    return x if OP.pad < 0 else -x


@triton.jit
def _only_nan(x, y, row_max, params, OP: tl.constexpr):
    return tl.where(x == x, 0.0, x)


@triton.jit
def _unscaled(row_max, new_max, params, OP: tl.constexpr):
    return 1.0


@triton.jit
def _finalize_extremum(row_max, row_sum, params, OP: tl.constexpr):
    return tl.where(row_sum == row_sum, _signed(row_max, params, OP), row_sum)


MAX = Reducer(_only_nan, _signed, _unscaled, _finalize_extremum, pad=-math.inf)
MIN = replace(MAX, pad=math.inf)


@triton.jit
def _exp_gap(x, row_max, params, OP: tl.constexpr):
    # Equal infinities would subtract to NaN.
    return tl.where(x == row_max, 1.0, exp(x - row_max, params.scale, OP.precise))


@triton.jit
def _quick_exp_gap(x, row_max, params, OP: tl.constexpr):
    return tl.where(x == row_max, 1.0, quick_exp(x - row_max, params.scale))


@triton.jit
def _exp_summand(x, y, row_max, params, OP: tl.constexpr):
    return OP.rescale(x, row_max, params, OP)


@triton.jit
def _finalize_logsumexp(row_max, row_sum, params, OP: tl.constexpr):
    return row_max + tl.log(row_sum)


# The sum of exp((x - max) * scale).
SUM_EXP = Reducer(_exp_summand, _signed, _exp_gap, pad=-math.inf)
# A logarithm hides the error of the quick exponential.
LOGSUMEXP = replace(SUM_EXP, rescale=_quick_exp_gap, finalize=_finalize_logsumexp)
