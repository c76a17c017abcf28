"""The reducer of a p-norm, which sums (|x| / max)^p, and the derivative of the norm."""

import functools
import math

import triton
import triton.language as tl

from ..math import bits, bits_of, divide, integer_power, scaled_power, sqrt, times_root
from ..reducer import Reducer

_INF = tl.constexpr(math.inf)
_MAX_INTEGER = 8

# `OP.constants` is the kind of p: an integer up to `_MAX_INTEGER`, or one of these.
POSITIVE = tl.constexpr(-1)
NEGATIVE = tl.constexpr(-2)
INF = tl.constexpr(-3)
MINUS_INF = tl.constexpr(-4)


@functools.lru_cache
def kind_of(p: float) -> int:
    if math.isinf(p):
        return (INF if p > 0 else MINUS_INF).value
    if p in range(_MAX_INTEGER + 1):
        return int(p)
    return (POSITIVE if p > 0 else NEGATIVE).value


@triton.jit
def binade(x, params, OP: tl.constexpr):
    """|x| rounded down to a power of two, so that dividing by it is exact."""
    return (bits(x) & bits_of(_INF, x)).to(x.dtype, bitcast=True)


@triton.jit
def divisor(row_max):
    """A `binade`, kept where it and its reciprocal are normal."""
    lowest = tl.full((), 1 << row_max.dtype.fp_mantissa_width, bits(row_max).dtype)
    kept = tl.minimum(tl.maximum(bits(row_max), lowest), 2 * bits_of(1.0, row_max) - lowest)
    return kept.to(row_max.dtype, bitcast=True)


@triton.jit
def reciprocal(row_max):
    """The reciprocal of the divisor."""
    return (2 * bits_of(1.0, row_max) - bits(divisor(row_max))).to(row_max.dtype, bitcast=True)


@triton.jit
def _key(x, params, OP: tl.constexpr):
    if OP.constants >= 0:
        return binade(x, params, OP)
    elif OP.constants == NEGATIVE or OP.constants == MINUS_INF:
        return -tl.abs(x)
    else:
        return tl.abs(x)


@triton.jit
def _summand(x, y, row_max, params, OP: tl.constexpr):
    if OP.constants == 0:
        return (x != 0).to(x.dtype)
    elif OP.constants > 0:
        return integer_power(tl.abs(x) * reciprocal(row_max), OP.constants)
    elif OP.constants <= INF:
        return tl.where(_key(x, params, OP) == row_max, 1.0, tl.where(x == x, 0.0, x))
    else:
        # The errors of the summands average out, unless a few small elements make up the sum.
        PRECISE: tl.constexpr = OP.precise and OP.constants == NEGATIVE
        power = scaled_power(1.0, tl.abs(x), tl.abs(row_max), params.p, PRECISE)
        return tl.where(_key(x, params, OP) == row_max, 1.0, power)


@triton.jit
def _rescale(row_max, new_max, params, OP: tl.constexpr):
    if OP.constants > 0:
        return integer_power(divisor(row_max) * reciprocal(new_max), OP.constants)
    else:
        # A max of -inf is that of no elements.
        return tl.where(
            (row_max == -_INF) & (new_max > row_max),
            0.0,
            _summand(row_max, None, new_max, params, OP),
        )


@triton.jit
def _integer_root(row_sum, params, OP: tl.constexpr):
    if OP.constants == 1:
        return row_sum
    elif OP.constants == 2:
        return sqrt(row_sum, OP.precise)
    else:
        root = tl.exp2(tl.log2(row_sum) * (1 / OP.constants))
        # One step of Newton's method.
        below = integer_power(root, OP.constants - 1)
        root -= (below * root - row_sum) / (OP.constants * below)
        return tl.where((row_sum > 0) & (row_sum < _INF), root, row_sum)


@triton.jit
def scaled_norm(row_max, row_sum, scale, params, OP: tl.constexpr):
    """The norm times `scale`, which may fit where the norm does not."""
    if OP.constants == 0:
        return row_sum * scale
    elif OP.constants > 0:
        return divisor(row_max) * scale * _integer_root(row_sum, params, OP)
    else:
        extreme = tl.where(row_sum == row_sum, tl.abs(row_max) * scale, row_sum)
        if OP.constants > INF:
            # The gradient magnifies the error of the norm by p.
            scaled = times_root(extreme, row_sum, params.p, OP.precise)
            extreme = tl.where((extreme > 0) & (extreme < _INF), scaled, extreme)
        return extreme


@triton.jit
def gradient(x, norm, grad, params, OP: tl.constexpr):
    """`grad` times the derivative of `norm` by x: 0 at a kink, and all of it at each tie."""
    signed = tl.where(x > 0, grad, tl.where(x < 0, -grad, 0.0))
    if OP.constants == 0:
        return tl.zeros_like(signed)
    elif OP.constants == 1:
        return signed
    elif OP.constants > 1:
        ratio = divide(x, tl.where(norm == 0, 1.0, norm), OP.precise)
        if OP.constants > 2:
            ratio *= integer_power(tl.abs(ratio), OP.constants - 2)
        return grad * ratio
    elif OP.constants <= INF:
        return tl.where(tl.abs(x) == norm, signed, 0.0)
    else:
        at_zero = tl.where(norm == norm, 0.0, norm)
        power = scaled_power(signed, tl.abs(x), norm, params.p - 1, OP.precise)
        return tl.where(x == 0, at_zero, power)


@triton.jit
def _finalize(row_max, row_sum, params, OP: tl.constexpr):
    return scaled_norm(row_max, row_sum, 1.0, params, OP)


def reducer(kind: int) -> Reducer:
    key, rescale = (None, None) if kind == 0 else (_key, _rescale)
    pad = math.inf if kind in (NEGATIVE.value, MINUS_INF.value) else 0.0
    return Reducer(_summand, key, rescale, _finalize, pad, kind)
