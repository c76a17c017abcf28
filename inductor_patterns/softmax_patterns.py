"""Softmax, log_softmax, logsumexp and their gradients, as Inductor decomposes them."""

import functools
import math
from collections.abc import Iterator

import torch
from torch._inductor.pattern_matcher import MULTIPLE, CallFunction, KeywordArg, PatternExpr

aten = torch.ops.aten
prims = torch.ops.prims

# Users are counted once, over the whole match, by `nodes.check_sealed`.
_op = functools.partial(CallFunction, _users=MULTIPLE)

_X, _GRAD, _OUTPUT, _SCALE = map(KeywordArg, ("x", "grad", "output", "scale"))


def _amax(x: PatternExpr) -> PatternExpr:
    return _op(aten.amax.default, x, KeywordArg("max_dims"), True)


def _sum(x: PatternExpr) -> PatternExpr:
    return _op(aten.sum.dim_IntList, x, KeywordArg("dims"), True)


def _minus_max(x: PatternExpr) -> PatternExpr:
    return _op(aten.sub.Tensor, x, _amax(x))


# Inductor moves a scaling by a positive number past the subtraction of the maximum.
SCALINGS = {
    op: _op(op, _minus_max(_op(aten.mul.Tensor, _X, 1)), _SCALE)
    for op in (aten.mul.Tensor, aten.div.Tensor)
}


def _shifted_logits() -> Iterator[PatternExpr]:
    yield _minus_max(_X)
    for scaling, stable in SCALINGS.items():
        yield stable
        # Torch 2.13 gives rows that are not finite the plain form.
        scaled = _op(scaling, KeywordArg("unscaled"), _SCALE)
        for logits in (scaled, _op(prims.convert_element_type.default, scaled, torch.float32)):
            not_nan = _op(aten.eq.Tensor, logits, logits)
            not_inf = _op(aten.ne.Scalar, _op(aten.abs.default, logits), math.inf)
            not_finite = _op(aten.logical_not.default, _op(aten.mul.Tensor, not_nan, not_inf))
            any_not_finite = _op(aten.any.dims, not_finite, KeywordArg("max_dims"), True)
            finite = _op(aten.logical_not.default, any_not_finite)
            yield _op(aten.where.self, finite, stable, _minus_max(logits))


def softmax() -> Iterator[PatternExpr]:
    for shifted in _shifted_logits():
        terms = _op(aten.exp.default, shifted)
        yield _op(aten.div.Tensor, terms, _sum(terms))


def log_softmax() -> Iterator[PatternExpr]:
    for shifted in _shifted_logits():
        total = _sum(_op(aten.exp.default, shifted))
        yield _op(aten.sub.Tensor, shifted, _op(aten.log.default, total))


def softmax_backward() -> Iterator[PatternExpr]:
    weighted = _op(aten.mul.Tensor, _GRAD, _OUTPUT)
    yield _op(prims.fma.default, _op(aten.neg.default, _OUTPUT), _sum(weighted), weighted)


def log_softmax_backward() -> Iterator[PatternExpr]:
    spread = _op(aten.mul.Tensor, _op(aten.exp.default, _OUTPUT), _sum(_GRAD))
    yield _op(aten.sub.Tensor, _GRAD, spread)


def logsumexp() -> Iterator[PatternExpr]:
    peak = _amax(_X)
    infinite = _op(aten.eq.Scalar, _op(aten.abs.default, peak), math.inf)
    shift = _op(aten.where.self, infinite, KeywordArg("zero"), peak)
    terms = _op(aten.exp.default, _op(aten.sub.Tensor, _X, shift))
    dims = KeywordArg("dims")
    for total, offset in (
        (_sum(terms), shift),
        (_op(aten.sum.dim_IntList, terms, dims), _op(aten.squeeze.dims, shift, dims)),
    ):
        yield _op(aten.add.Tensor, _op(aten.log.default, total), offset)


def logsumexp_backward() -> Iterator[PatternExpr]:
    probabilities = _op(aten.exp.default, _op(aten.sub.Tensor, _X, _OUTPUT))
    yield _op(aten.mul.Tensor, _GRAD, probabilities)
