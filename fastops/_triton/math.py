"""Elementary functions for the kernels, where Triton's own are too approximate."""

import triton
import triton.language as tl

_INF = tl.constexpr(float("inf"))
_LOG2_E = tl.constexpr(1.4426950408889634)
# The high part has few enough bits that its product with any exponent is exact.
_LN_2_HIGH = tl.constexpr(0.693359375)
_LN_2_LOW = tl.constexpr(-2.1219444005469057e-4)
# A power of two that is 2^_LIFT too large, times a polynomial that is as much too small, reaches
# the subnormal numbers at no cost.
_LIFT = tl.constexpr(32)
_UNLIFT = tl.constexpr(2.0**-32)
# Adding this rounds a float32 to an integer, which then sits in the low bits as a lifted exponent.
_ROUNDER = tl.constexpr(1.5 * 2**23 + 127 + 32)


@triton.jit
def quick_exp(x, scale):
    """exp(x * scale), for a summand. In float32, results below the normal range are 0."""
    return tl.exp(x * scale) if x.dtype == tl.float64 else tl.exp2(x * (scale * _LOG2_E))


@triton.jit
def exp(x, scale, PRECISE: tl.constexpr):
    """exp(x * scale), down to the smallest subnormal number. It may overflow from 2^95 on."""
    if x.dtype == tl.float64:
        result = tl.exp(x * scale)
    elif PRECISE:
        # The hardware's exp2 is off by up to 2 ulp. This polynomial is that of the CPU kernels.
        x = tl.maximum(x * scale, (-127 - _LIFT) / _LOG2_E, propagate_nan=tl.PropagateNan.ALL)
        x = tl.minimum(x, (128 - _LIFT) / _LOG2_E, propagate_nan=tl.PropagateNan.ALL)
        rounded = x * _LOG2_E + _ROUNDER
        k = rounded - _ROUNDER
        r = x - k * _LN_2_HIGH - k * _LN_2_LOW
        series = 0.0013814602 * _UNLIFT * r + 0.0083687153 * _UNLIFT
        series = (series * r + 0.0416683879 * _UNLIFT) * r + 0.166665206 * _UNLIFT
        series = ((series * r + 0.499999934 * _UNLIFT) * r + _UNLIFT) * r + _UNLIFT
        result = series * (rounded.to(tl.int32, bitcast=True) << 23).to(tl.float32, bitcast=True)
    else:
        root = quick_exp(x, 0.5 * scale)
        result = root * root
    return result


@triton.jit
def divide(a, b, PRECISE: tl.constexpr = True):
    # Triton's `/` on float32 is an approximation, good to 2 ulp.
    return tl.div_rn(a, b) if PRECISE and b.dtype == tl.float32 else a / b


@triton.jit
def sqrt(x, PRECISE: tl.constexpr):
    return tl.sqrt_rn(x) if PRECISE and x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def tanh(x, PRECISE: tl.constexpr):
    """Unless PRECISE, to 2e-7 absolute."""
    decay = exp(tl.abs(x), -2.0, True) if PRECISE else quick_exp(tl.abs(x), -2.0)
    above, below = tl.where(x < 0, decay - 1, 1 - decay), 1 + decay
    if PRECISE:
        # Near 0 that cancels, and Lambert's continued fraction has converged after seven terms.
        s = x * x
        above = tl.where(s < 0.25, x * (((s + 378) * s + 17325) * s + 135135), above)
        below = tl.where(s < 0.25, ((28 * s + 3150) * s + 62370) * s + 135135, below)
    return divide(above, below, PRECISE)


@triton.jit
def integer_power(x, N: tl.constexpr):
    result = x
    for _ in tl.static_range(1, N):
        result *= x
    return result


@triton.jit
def bits(x):
    return x.to(tl.int64 if x.dtype == tl.float64 else tl.int32, bitcast=True)


@triton.jit
def bits_of(VALUE: tl.constexpr, like):
    """The bits of a constant, in the dtype of `like`."""
    return bits(tl.full((), VALUE, like.dtype))


@triton.jit
def _power_of_two(k):
    biased = (k + k.dtype.exponent_bias).to(bits(k).dtype)
    return (biased << k.dtype.fp_mantissa_width).to(k.dtype, bitcast=True)


@triton.jit
def _split(x):
    """x as an exponent of 2 and a fraction near 1, which also carries 0, inf and NaN."""
    WIDTH: tl.constexpr = x.dtype.fp_mantissa_width
    is_subnormal = bits(x) >> WIDTH == 0
    normal = bits(tl.where(is_subnormal, x * 2.0**64, x))
    k = (normal - bits_of(0.5**0.5, x)) >> WIDTH
    fraction = (normal - (k << WIDTH)).to(x.dtype, bitcast=True)
    fraction = tl.where((x > 0) & (x < _INF), fraction, x)
    return tl.where(is_subnormal, k - 64, k).to(x.dtype), fraction


@triton.jit
def scaled_power(factor, a, b, p, PRECISE: tl.constexpr):
    """factor * (a / b)^p for a, b >= 0. Neither the quotient nor the power need be in range."""
    rounded = p.to(a.dtype)
    # The high part has few enough bits that its product with an exponent is exact.
    high = (bits(rounded) >> 12 << 12).to(a.dtype, bitcast=True)
    low = (p - high).to(a.dtype)
    a_exponent, a_fraction = _split(a)
    b_exponent, b_fraction = _split(b)
    exponent = a_exponent - b_exponent
    rest = rounded * (tl.log2(a_fraction) - tl.log2(b_fraction))

    # The result is factor * 2^k * 2^r. Applied in two halves, k may span twice the range.
    LIMIT: tl.constexpr = 2.0 * (a.dtype.exponent_bias - 1)
    k = tl.minimum(tl.maximum(tl.floor(rounded * exponent + rest + 0.5), -LIMIT), LIMIT)
    r = high * exponent - k + low * exponent + rest
    half = tl.floor(k * 0.5)
    power = exp(r, 1 / _LOG2_E, True) if PRECISE else quick_exp(r, 1 / _LOG2_E)
    return factor * _power_of_two(half) * power * _power_of_two(k - half)


@triton.jit
def times_root(factor, x, p, PRECISE: tl.constexpr):
    """factor * x^(1 / p), for x >= 1. If PRECISE, it is all but rounded only once."""
    result = scaled_power(factor, x, tl.full((), 1, x.dtype), 1 / p, False)
    if PRECISE and x.dtype == tl.float32:
        # The root is 2^k * exp(t), with t small enough for a short series of exp(t) - 1.
        high = p.to(tl.float32)
        exponent, fraction = _split(x)
        log = tl.log(fraction)
        k = tl.minimum(tl.maximum(tl.floor((exponent + log * _LOG2_E) / high + 0.5), -126), 127)
        left = tl.fma(-k, high, exponent) - k * (p - high).to(tl.float32)
        t = divide(tl.fma(left, _LN_2_LOW, tl.fma(left, _LN_2_HIGH, log)), high)
        series = ((t * (1 / 40320) + 1 / 5040) * t + 1 / 720) * t + 1 / 120
        growth = tl.fma((((series * t + 1 / 24) * t + 1 / 6) * t + 0.5) * t, t, t)
        whole = factor * _power_of_two(k)
        is_in_range = (tl.abs(t) < 0.36) & (whole < _INF)
        result = tl.where(is_in_range, tl.fma(whole, growth, whole), result)
    return result
