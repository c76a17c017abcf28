"""Softmax, log_softmax, logsumexp and their gradients, as Inductor decomposes them."""

import math
from collections.abc import Iterator

import torch
from torch._inductor.pattern_matcher import KeywordArg, PatternExpr

from .patterns import op

aten = torch.ops.aten
prims = torch.ops.prims

_X, _GRAD, _OUTPUT, _SCALE = map(KeywordArg, ("x", "grad", "output", "scale"))


def _amax(x: PatternExpr) -> PatternExpr:
    return op(aten.amax.default, x, KeywordArg("max_dims"), True)


def _sum(x: PatternExpr) -> PatternExpr:
    return op(aten.sum.dim_IntList, x, KeywordArg("dims"), True)


def _minus_max(x: PatternExpr) -> PatternExpr:
    return op(aten.sub.Tensor, x, _amax(x))


# Inductor moves a scaling by a positive number past the subtraction of the maximum.
SCALINGS = {
    scaling: op(scaling, _minus_max(op(aten.mul.Tensor, _X, 1)), _SCALE)
    for scaling in (aten.mul.Tensor, aten.div.Tensor)
}


def _shifted_logits() -> Iterator[PatternExpr]:
    yield _minus_max(_X)
    for scaling, stable in SCALINGS.items():
        yield stable
        # Torch 2.13 gives rows that are not finite the plain form.
        scaled = op(scaling, KeywordArg("unscaled"), _SCALE)
        for logits in (scaled, op(prims.convert_element_type.default, scaled, torch.float32)):
            not_nan = op(aten.eq.Tensor, logits, logits)
            not_inf = op(aten.ne.Scalar, op(aten.abs.default, logits), math.inf)
            not_finite = op(aten.logical_not.default, op(aten.mul.Tensor, not_nan, not_inf))
            any_not_finite = op(aten.any.dims, not_finite, KeywordArg("max_dims"), True)
            finite = op(aten.logical_not.default, any_not_finite)
            yield op(aten.where.self, finite, stable, _minus_max(logits))


def softmax_of(shifted: PatternExpr) -> PatternExpr:
    terms = op(aten.exp.default, shifted)
    return op(aten.div.Tensor, terms, _sum(terms))


def softmax() -> Iterator[PatternExpr]:
    return map(softmax_of, _shifted_logits())


def log_softmax_of(shifted: PatternExpr) -> PatternExpr:
    total = _sum(op(aten.exp.default, shifted))
    return op(aten.sub.Tensor, shifted, op(aten.log.default, total))


def log_softmax() -> Iterator[PatternExpr]:
    return map(log_softmax_of, _shifted_logits())


def softmax_backward() -> Iterator[PatternExpr]:
    weighted = op(aten.mul.Tensor, _GRAD, _OUTPUT)
    yield op(prims.fma.default, op(aten.neg.default, _OUTPUT), _sum(weighted), weighted)


def log_softmax_backward() -> Iterator[PatternExpr]:
    spread = op(aten.mul.Tensor, op(aten.exp.default, _OUTPUT), _sum(_GRAD))
    yield op(aten.sub.Tensor, _GRAD, spread)


def logsumexp() -> Iterator[PatternExpr]:
    peak = _amax(_X)
    infinite = op(aten.eq.Scalar, op(aten.abs.default, peak), math.inf)
    shift = op(aten.where.self, infinite, KeywordArg("zero"), peak)
    terms = op(aten.exp.default, op(aten.sub.Tensor, _X, shift))
    dims = KeywordArg("dims")
    for total, offset in (
        (_sum(terms), shift),
        (op(aten.sum.dim_IntList, terms, dims), op(aten.squeeze.dims, shift, dims)),
    ):
        yield op(aten.add.Tensor, op(aten.log.default, total), offset)


def logsumexp_backward() -> Iterator[PatternExpr]:
    probabilities = op(aten.exp.default, op(aten.sub.Tensor, _X, _OUTPUT))
    yield op(aten.mul.Tensor, _GRAD, probabilities)
