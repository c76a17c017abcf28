"""The arithmetic of a p-norm on the reduction kernel: the sum of (|x| / peak)^p."""

import math

import triton
import triton.language as tl

from .arithmetic import bits, bits_of, divide, scaled_power, sqrt, whole_power

_INF = tl.constexpr(math.inf)
_MAX_WHOLE = 8

# `options.ORDER` is a whole p up to `_MAX_WHOLE`, or one of these.
REAL = tl.constexpr(-1)
NEGATIVE = tl.constexpr(-2)
LARGEST = tl.constexpr(-3)
SMALLEST = tl.constexpr(-4)


def order_of(p: float) -> int:
    if math.isinf(p):
        return (LARGEST if p > 0 else SMALLEST).value
    if p in range(_MAX_WHOLE + 1):
        return int(p)
    return (REAL if p > 0 else NEGATIVE).value


@triton.jit
def binade(x, options):
    """|x| rounded down to a power of two, so that dividing by it is exact."""
    return (bits(x) & bits_of(_INF, x)).to(x.dtype, bitcast=True)


@triton.jit
def anchor(peak):
    """A `binade`, kept where it and its reciprocal are normal."""
    lowest = tl.full((), 1 << peak.dtype.fp_mantissa_width, bits(peak).dtype)
    kept = tl.minimum(tl.maximum(bits(peak), lowest), 2 * bits_of(1.0, peak) - lowest)
    return kept.to(peak.dtype, bitcast=True)


@triton.jit
def unit(peak):
    """The reciprocal of the anchor."""
    return (2 * bits_of(1.0, peak) - bits(anchor(peak))).to(peak.dtype, bitcast=True)


@triton.jit
def height(x, options):
    if options.ORDER >= 0:
        return binade(x, options)
    elif options.ORDER == NEGATIVE or options.ORDER == SMALLEST:
        return -tl.abs(x)
    else:
        return tl.abs(x)


@triton.jit
def term(x, y, peak, options):
    if options.ORDER == 0:
        return (x != 0).to(x.dtype)
    elif options.ORDER > 0:
        return whole_power(tl.abs(x) * unit(peak), options.ORDER)
    elif options.ORDER <= LARGEST:
        return tl.where(height(x, options) == peak, 1.0, tl.where(x == x, 0.0, x))
    else:
        # The errors of the terms average out, unless a few small elements make up the sum.
        PRECISE: tl.constexpr = options.PRECISE and options.ORDER == NEGATIVE
        power = scaled_power(1.0, tl.abs(x), tl.abs(peak), options.p, PRECISE)
        return tl.where(height(x, options) == peak, 1.0, power)


@triton.jit
def rescale(peak, top, options):
    if options.ORDER > 0:
        return whole_power(anchor(peak) * unit(top), options.ORDER)
    else:
        # A peak of -inf is that of no elements.
        return tl.where((peak == -_INF) & (top > peak), 0.0, term(peak, None, top, options))


@triton.jit
def _whole_root(total, options):
    if options.ORDER == 1:
        return total
    elif options.ORDER == 2:
        return sqrt(total, options.PRECISE)
    else:
        root = tl.exp2(tl.log2(total) * (1 / options.ORDER))
        # One step of Newton's method.
        below = whole_power(root, options.ORDER - 1)
        root -= (below * root - total) / (options.ORDER * below)
        return tl.where((total > 0) & (total < _INF), root, total)


@triton.jit
def _times_root(factor, total, options):
    if options.PRECISE and total.dtype == tl.float32:
        # The gradient magnifies the error of the norm by p, so round only once.
        return (factor * tl.exp(tl.log(total.to(tl.float64)) / options.p)).to(tl.float32)
    else:
        return scaled_power(factor, total, tl.full((), 1, total.dtype), 1 / options.p, False)


@triton.jit
def norm(peak, total, shrink, options):
    """The norm times `shrink`, which may fit where the norm does not."""
    if options.ORDER == 0:
        return total * shrink
    elif options.ORDER > 0:
        return anchor(peak) * shrink * _whole_root(total, options)
    else:
        extreme = tl.where(total == total, tl.abs(peak) * shrink, total)
        if options.ORDER > LARGEST:
            scaled = _times_root(extreme, total, options)
            extreme = tl.where((extreme > 0) & (extreme < _INF), scaled, extreme)
        return extreme


@triton.jit
def slope(x, length, weight, options):
    """`weight` times the derivative of the norm `length` by x: 0 at a kink, and whole at a tie."""
    signed = tl.where(x > 0, weight, tl.where(x < 0, -weight, 0.0))
    if options.ORDER == 0:
        return tl.zeros_like(signed)
    elif options.ORDER == 1:
        return signed
    elif options.ORDER > 1:
        ratio = divide(x, tl.where(length == 0, 1.0, length), options.PRECISE)
        if options.ORDER > 2:
            ratio *= whole_power(tl.abs(ratio), options.ORDER - 2)
        return weight * ratio
    elif options.ORDER <= LARGEST:
        return tl.where(tl.abs(x) == length, signed, 0.0)
    else:
        at_zero = tl.where(length == length, 0.0, length)
        power = scaled_power(signed, tl.abs(x), length, options.p - 1, options.PRECISE)
        return tl.where(x == 0, at_zero, power)
