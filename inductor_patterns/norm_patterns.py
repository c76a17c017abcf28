"""Norms and their gradients, as Inductor decomposes them and as people write them."""

from collections.abc import Iterator

import torch
from torch._inductor.pattern_matcher import KeywordArg, PatternExpr

from .nodes import CAST
from .patterns import op, reductions

aten = torch.ops.aten

_X, _GRAD, _NORM, _ZERO, _DIMS = map(KeywordArg, ("x", "grad", "norm", "zero", "dims"))


def _pow(base: PatternExpr, exponent: str) -> PatternExpr:
    return op(aten.pow.Tensor_Scalar, base, KeywordArg(exponent))


def _mul(a: PatternExpr, b: PatternExpr) -> PatternExpr:
    return op(aten.mul.Tensor, a, b)


def _abs() -> PatternExpr:
    return op(aten.abs.default, _X)


def _zero_where_zero(tested: PatternExpr, otherwise: PatternExpr) -> PatternExpr:
    return op(aten.where.self, op(aten.eq.Scalar, tested, 0), _ZERO, otherwise)


def p_norm() -> Iterator[PatternExpr]:
    # The plain power comes after that of `abs`, which it would match too.
    for terms in (_pow(_abs(), "p"), _pow(_X, "p"), _mul(_X, _X), _abs()):
        for total in (*reductions(aten.sum.dim_IntList, terms), op(aten.sum.default, terms)):
            yield _pow(total, "root")
            yield op(aten.sqrt.default, total)
    for extreme in (aten.amax.default, aten.amin.default):
        yield from reductions(extreme, _abs())
        yield op(extreme, _abs())


def normalize() -> Iterator[PatternExpr]:
    divisor = op(aten.clamp_min.default, _NORM, KeywordArg("eps"))
    yield op(aten.div.Tensor, _X, op(aten.expand.default, divisor, KeywordArg("shape")))


def p_norm_backward() -> Iterator[PatternExpr]:
    """The names of the exponents say what they must be."""
    direction = _zero_where_zero(_NORM, op(aten.div.Tensor, _X, _NORM))
    yield _mul(_GRAD, direction)
    yield _mul(_GRAD, op(aten.clone.default, direction))
    weight = _zero_where_zero(_NORM, op(aten.div.Tensor, _GRAD, _pow(_NORM, "p_minus_1")))
    yield _mul(_mul(_X, _pow(_abs(), "p_minus_2")), weight)

    widened = op(CAST, _X, torch.float32)
    signs = op(aten.sign.default, _X), op(CAST, op(aten.sign.default, widened), KeywordArg("dtype"))
    for sign in signs:
        power = _pow(_abs(), "p_minus_1")
        yield _mul(_mul(sign, power), weight)
        yield _mul(_mul(_mul(sign, _zero_where_zero(_X, power)), _GRAD), _pow(_NORM, "one_minus_p"))

        magnitude = _abs()
        ties = op(
            aten.logical_or.default,
            op(aten.eq.Tensor, magnitude, _NORM),
            op(aten.isnan.default, magnitude),
        )
        share = op(aten.div.Tensor, _GRAD, op(aten.sum.dim_IntList, ties, _DIMS, True))
        yield _mul(sign, _mul(share, ties))
