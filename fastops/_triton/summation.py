"""Sums and products that round once, in float32 alone.

Float64 would do the same, but most GPUs run it at a 64th of the rate. A result is carried as two
numbers instead: itself, and its rounding error. Beside an infinity that error is NaN, and dropped.
"""

import triton
import triton.language as tl

from .math import bits, bits_of, divide

_INF = tl.constexpr(float("inf"))


@triton.jit
def _if_finite(x):
    return tl.where(tl.abs(x) < _INF, x, 0.0)


@triton.jit
def pairwise_sum(tiles, BEGIN: tl.constexpr, END: tl.constexpr):
    if END - BEGIN == 1:
        return tiles[BEGIN]
    else:
        MIDDLE: tl.constexpr = (BEGIN + END) // 2
        return pairwise_sum(tiles, BEGIN, MIDDLE) + pairwise_sum(tiles, MIDDLE, END)


@triton.jit
def add(total, error, term, PRECISE: tl.constexpr):
    """One step of a running sum, which would drift without its error (Knuth's two-sum)."""
    new_total = total + term
    if PRECISE and total.dtype == tl.float32:
        added = new_total - total
        error += (total - (new_total - added)) + (term - added)
    return new_total, error


@triton.jit
def corrected(total, error):
    return total + _if_finite(error)


@triton.jit
def accurate_sum(tiles, errors, AXIS: tl.constexpr):
    """Of a tuple of tiles and their `errors`, along an axis that it keeps. None gives a scalar.

    Adding and subtracting a large power of two splits each element into a coarse part, of which the
    sum is exact, and a small rest (Rump, Ogita and Oishi, 2008).
    """
    KEEPS: tl.constexpr = AXIS is not None
    if tiles[0].dtype == tl.float64:
        return tl.sum(pairwise_sum(tiles, 0, len(tiles)), AXIS, keep_dims=KEEPS)
    else:
        bound = tl.abs(tiles[0])
        for i in tl.static_range(1, len(tiles)):
            bound += tl.abs(tiles[i])
        bound = 4 * tl.sum(bound, AXIS, keep_dims=KEEPS)
        pivot = _if_finite((bits(bound) & bits_of(_INF, bound)).to(tl.float32, bitcast=True))
        coarse, rest = tl.zeros_like(tiles[0]), tl.zeros_like(tiles[0]) + errors
        for i in tl.static_range(len(tiles)):
            part = (tiles[i] + pivot) - pivot
            coarse, rest = coarse + part, rest + (tiles[i] - part)
        return corrected(tl.sum(coarse, AXIS, keep_dims=KEEPS), tl.sum(rest, AXIS, keep_dims=KEEPS))


@triton.jit
def over(pair, divisor, PRECISE: tl.constexpr):
    result = divide(pair[0], divisor, PRECISE)
    return result, (tl.fma(-result, divisor, pair[0]) + pair[1]) / divisor


@triton.jit
def product_over(a, b, divisor, PRECISE: tl.constexpr):
    """a * b / divisor and its error, for `times`. The divisor may be None."""
    result = a * b
    error = tl.fma(a, b, -result)
    if divisor is not None:
        result, error = over((result, error), divisor, PRECISE)
    return result, _if_finite(error) if PRECISE else tl.zeros_like(result)


@triton.jit
def without_share(pair, share):
    """(1 - share) times a number and its error."""
    rest = 1 - share
    small = _if_finite(pair[0] * ((1 - rest) - share) + rest * pair[1])
    result = tl.fma(pair[0], rest, small)
    return result, _if_finite(tl.fma(pair[0], rest, -result) + small)


@triton.jit
def times(pair, factor):
    return tl.fma(pair[0], factor, pair[1] * factor)
