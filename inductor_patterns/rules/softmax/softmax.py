"""Sends softmax and its gradient to our kernels. The rule log_softmax shares these checks."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from ...core import nodes
from ...core.compat import KeywordArg, Match, PatternExpr
from ...core.nodes import CAST, aten, fastops, value
from ...core.rule import Proposal, Rule, op, replacing
from ...cost import dense

RULE = Rule(order=70, example=lambda x, index: x.softmax(1))

X, GRAD, OUTPUT, _SCALE = map(KeywordArg, ("x", "grad", "output", "scale"))


def row_max(x: PatternExpr) -> PatternExpr:
    return op(aten.amax.default, x, KeywordArg("max_dims"), True)


def row_sum(x: PatternExpr) -> PatternExpr:
    return op(aten.sum.dim_IntList, x, KeywordArg("dims"), True)


def _minus_max(x: PatternExpr) -> PatternExpr:
    return op(aten.sub.Tensor, x, row_max(x))


# Inductor moves a scaling by a positive number past the subtraction of the maximum.
_SCALINGS = {
    scaling: op(scaling, _minus_max(op(aten.mul.Tensor, X, 1)), _SCALE)
    for scaling in (aten.mul.Tensor, aten.div.Tensor)
}


def shifted_logits() -> Iterator[PatternExpr]:
    yield _minus_max(X)
    for scaling, stable in _SCALINGS.items():
        yield stable
        # Torch 2.13 gives rows that are not finite the plain form.
        scaled = op(scaling, KeywordArg("unscaled"), _SCALE)
        for logits in (scaled, op(CAST, scaled, torch.float32)):
            not_nan = op(aten.eq.Tensor, logits, logits)
            not_inf = op(aten.ne.Scalar, op(aten.abs.default, logits), math.inf)
            not_finite = op(aten.logical_not.default, op(aten.mul.Tensor, not_nan, not_inf))
            any_not_finite = op(aten.any.dims, not_finite, KeywordArg("max_dims"), True)
            finite = op(aten.logical_not.default, any_not_finite)
            yield op(aten.where.self, finite, stable, _minus_max(logits))


def softmax_of(shifted: PatternExpr) -> PatternExpr:
    exps = op(aten.exp.default, shifted)
    return op(aten.div.Tensor, exps, row_sum(exps))


def reduced_axes(match: Match, x: Any) -> list[int] | None:
    """The axes that every reduction of the match shares, if our kernels can stand in for them."""
    if not nodes.has_kernel(x):
        return None
    dims = nodes.axes(match.kwargs["dims"], x)
    agree = dims == nodes.axes(match.kwargs.get("max_dims", dims), x)
    return dims if agree and value(match.output_node()).dtype == value(x).dtype else None


def _temperature(scaling: Node) -> float | None:
    """The temperature that `scaling` amounts to, if it is one."""
    number = scaling.args[1] if scaling.target in _SCALINGS else None
    if not isinstance(number, int | float) or not 1e-30 <= number <= 1e30:
        return None
    return float(number) if scaling.target is aten.div.Tensor else 1 / number


def _before_relayout(x: Node, dim: int) -> Node:
    """Skips softmax's contiguous copy of a channels_last input where the kernel is as quick."""
    if x.target is aten.clone.default and dim == 1:
        source = nodes.source(x)
        channels = nodes.hint(value(source).size(1))
        if channels and channels <= 32 and nodes.hint(value(source).stride(1)) == 1:
            return source
    return x


def _kernel(name: str) -> Any:
    return getattr(fastops, f"_{name}").default


@RULE.rewrite("softmax", map(softmax_of, shifted_logits()))
def forward(match: Match, name: str = "softmax") -> Proposal | None:
    x, result = match.kwargs["x"], match.output_node()
    dims = reduced_axes(match, x)
    if dims is None or len(dims) != 1:
        return None
    scalings = [match.ctx.pattern_to_node.get(pattern) for pattern in _SCALINGS.values()]
    temperature = next((_temperature(node) for node in scalings if node), 1.0)
    if temperature is None or match.kwargs.get("unscaled", x) not in (x, nodes.before_widening(x)):
        return None
    nodes.check_sealed(match.nodes, result)

    x, result = nodes.without_casts(x, result)
    x = _before_relayout(x, dims[0])
    arguments = x, dims[0], value(result).dtype, temperature
    cost = dense.estimate(name, [x], dims, result, match.nodes, overwrites=True)
    return replacing(result, lambda call: call(_kernel(name), *arguments), x, cost)


_WEIGHTED = op(aten.mul.Tensor, GRAD, OUTPUT)
BACKWARD = op(
    torch.ops.prims.fma.default, op(aten.neg.default, OUTPUT), row_sum(_WEIGHTED), _WEIGHTED
)


# It follows the forward, since whether that one's result is in memory decides it.
@RULE.rewrite("softmax_backward", [BACKWARD])
def backward(match: Match, name: str = "softmax_backward") -> Proposal | None:
    grad, output = match.kwargs["grad"], match.kwargs["output"]
    dims = reduced_axes(match, grad)
    if dims is None or len(dims) != 1 or not nodes.are_alike(grad, output):
        return None
    nodes.check_sealed(match.nodes, match.output_node())

    result = nodes.after_narrowing(match.output_node())
    narrow = [nodes.before_widening(grad), nodes.before_widening(output)]
    if all(value(node).dtype == value(result).dtype for node in narrow):
        grad, output = narrow
    is_absorbed = len(result.users) == 1 and not nodes.must_round(value(result))
    temperature = _temperature(next(iter(result.users))) if is_absorbed else None
    if temperature is not None:
        (result,) = result.users
    arguments = grad, output, dims[0], value(result).dtype, temperature or 1.0
    cost = dense.estimate(name, [grad, output], dims, result, match.nodes, overwrites=True)
    return replacing(result, lambda call: call(_kernel(name), *arguments), grad, cost)
