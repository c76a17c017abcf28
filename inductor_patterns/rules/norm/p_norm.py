"""Sends p-norms and their gradients to our kernels, both torch's and those written by hand.

A hand-written norm loses only its forward, so its gradient at zero stays what it was.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ...core import nodes
from ...core.compat import KeywordArg, Match, PatternExpr
from ...core.nodes import CAST, HALF_DTYPES, Call, aten, fastops, value
from ...core.rule import Proposal, Rule, op, reductions, replacing
from ...cost import dense, fusion

RULE = Rule(order=100, example=lambda x, index: x.norm(dim=1))

_X, _GRAD, _NORM, _ZERO, _DIMS = map(KeywordArg, ("x", "grad", "norm", "zero", "dims"))
_EXTREMES = {aten.amax.default: math.inf, aten.amin.default: -math.inf}


class _Norm(NamedTuple):
    x: Node
    p: float
    dims: list[int]
    result: Node
    matched: list[Node]


def _pow(base: PatternExpr, exponent: str) -> PatternExpr:
    return op(aten.pow.Tensor_Scalar, base, KeywordArg(exponent))


def _mul(a: PatternExpr, b: PatternExpr) -> PatternExpr:
    return op(aten.mul.Tensor, a, b)


def _abs() -> PatternExpr:
    return op(aten.abs.default, _X)


def _patterns() -> Iterator[PatternExpr]:
    # The plain power comes after that of `abs`, which it would match too.
    for powers in (_pow(_abs(), "p"), _pow(_X, "p"), _mul(_X, _X), _abs()):
        for total in (*reductions(aten.sum.dim_IntList, powers), op(aten.sum.default, powers)):
            yield _pow(total, "root")
            yield op(aten.sqrt.default, total)
    for extreme in (aten.amax.default, aten.amin.default):
        yield from reductions(extreme, _abs())
        yield op(extreme, _abs())


def _is_close(number: Any, expected: float) -> bool:
    return isinstance(number, int | float) and math.isclose(number, expected, rel_tol=1e-12)


def _order(match: Match) -> float | None:
    """The p for which the match is a norm, if there is one."""
    root = match.output_node()
    if root.target in _EXTREMES:
        return _EXTREMES[root.target]
    targets = [node.target for node in match.nodes]
    p = match.kwargs.get("p", 2 if aten.mul.Tensor in targets else 1)
    if not isinstance(p, int | float) or not 1e-30 <= abs(p) <= 1e30:
        return None
    ignores_sign = aten.abs.default in targets or p % 2 == 0
    return float(p) if ignores_sign and _is_close(match.kwargs.get("root", 0.5), 1 / p) else None


def _as_norm(match: Match) -> _Norm | None:
    x, root, p = match.kwargs["x"], match.output_node(), _order(match)
    if p is None or not nodes.has_kernel(x) or value(root).dtype != value(x).dtype:
        return None
    dims = nodes.axes(match.kwargs.get("dims"), x)
    if any(nodes.hint(value(x).size(dim)) == 0 for dim in dims):
        return None
    x, result = nodes.without_casts(x, root)
    return _Norm(x, p, dims, result, match.nodes)


def table_name(kernel: str, p: float) -> str:
    """The orders 1 and 2 cost the same, and so do the two infinities."""
    return f"{kernel}_{2 if p == 1 else abs(p) if math.isinf(p) else p:g}"


@RULE.rewrite("p_norm", _patterns())
def _forward(match: Match) -> Proposal | None:
    norm = _as_norm(match)
    if norm is None:
        return None
    x, p, dims, result, matched = norm
    root = match.output_node()
    result = root if fusion.is_read_unrounded(result) else result
    # The gradient of a hand-written `total.pow(1 / p)` reads the total. The norm will do as well.
    derivatives = [
        user
        for user in root.all_input_nodes[0].users
        if user.target is aten.pow.Tensor_Scalar
        and user > result
        and result is root
        and math.isfinite(p)
        and _is_close(user.args[1], 1 / p - 1)
    ]
    # The gradient of a hand-written `abs` reads it too, and Inductor will compute it again.
    sealed = [node for node in matched if node.target is not aten.abs.default]
    nodes.check_sealed(sealed, root, also_replaced=derivatives)
    keepdim, dtype = value(result).dim() == value(x).dim(), value(result).dtype

    def build(call: Call) -> Node:
        if len(dims) == 1 and nodes.is_contiguous(x):
            return nodes.reduce(call, fastops._p_norm.default, x, dims[0], result, p)
        return call(fastops.p_norm.default, x, p, dims, keepdim, dtype)

    def apply() -> None:
        new = nodes.replace(result, build)
        for old in derivatives:
            nodes.replace(old, lambda call: call(aten.pow.Tensor_Scalar, new, 1 - p))

    cost = dense.estimate(table_name("p_norm", p), [x], dims, result, matched)
    return Proposal(value(x), apply, cost, x)


def find_norm(result: Any) -> _Norm | None:
    if not isinstance(result, Node):
        return None
    root = result.all_input_nodes[0] if result.target is CAST else result
    for pattern in RULE.rewrites[0].patterns:
        match = pattern.match(root)
        if isinstance(match, Match) and not any(node.kwargs for node in match.nodes):
            norm = _as_norm(match)
            if norm is not None and norm.result is result:
                return norm
    return None


def _zero_where_zero(tested: PatternExpr, otherwise: PatternExpr) -> PatternExpr:
    return op(aten.where.self, op(aten.eq.Scalar, tested, 0), _ZERO, otherwise)


def _backward_patterns() -> Iterator[PatternExpr]:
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


def _forward_of(norm: Any, x: Node) -> tuple[float, list[int]] | None:
    """The order and axes, if `norm` is a norm of `x`, ours or Inductor's, and lines up with it."""
    reshapes = aten.unsqueeze.default, aten.squeeze.dims
    ours = nodes.before(norm, *reshapes, CAST)
    if getattr(ours, "target", None) is fastops._p_norm.default:
        operand, p, dims = ours.args[0], ours.args[3], [ours.args[1]]
    elif getattr(ours, "target", None) is fastops.p_norm.default:
        operand, p, dim = (*ours.args, None, None)[:3]  # the dispatcher leaves out defaults
        p, dims = 2.0 if p is None else p, nodes.axes(dim, operand)
    elif found := find_norm(nodes.before(norm, *reshapes)):
        operand, p, dims = found.x, found.p, found.dims
    else:
        return None
    return (p, dims) if operand is x and nodes.lines_up(norm, x, dims) else None


def _is_gradient(match: Match, p: float, dims: list[int]) -> bool:
    """Whether the match is the formula that torch uses for this p."""
    found = match.kwargs
    if "dims" in found:
        return math.isinf(p) and nodes.axes(found["dims"], found["x"]) == dims
    exponents = {"p_minus_1": p - 1, "p_minus_2": p - 2, "one_minus_p": 1 - p}
    if not nodes.is_zero(found["zero"]) or not all(
        _is_close(found[name], exponents[name]) for name in exponents.keys() & found.keys()
    ):
        return False
    return p < 1 if "one_minus_p" in found else p > 1 if "p_minus_1" in found else p == 2


@RULE.rewrite("p_norm_backward", _backward_patterns(), keywords=("memory_format",))
def _backward(match: Match) -> Proposal | None:
    x, grad, norm = (match.kwargs[name] for name in ("x", "grad", "norm"))
    x = nodes.before_widening(x)
    forward = _forward_of(norm, x)
    if forward is None or not _is_gradient(match, *forward):
        return None
    p, dims = forward
    root = match.output_node()
    result = root if value(root).dtype == value(x).dtype else nodes.after_narrowing(root)
    is_alike = nodes.lines_up(grad, x, dims) and value(grad).dtype == value(norm).dtype
    is_exact = value(norm).dtype in (value(x).dtype, value(root).dtype)
    if not is_alike or not is_exact or value(result).dtype != value(x).dtype:
        return None

    def build(call: Call) -> Node:
        if math.isfinite(p) and value(norm).dtype not in HALF_DTYPES and nodes.is_contiguous(x):
            return call(fastops._p_norm_backward.default, x, grad, norm, p)
        ones = [1] * value(x).dim()
        per_row = (t if value(t).dim() else call(aten.view.default, t, ones) for t in (grad, norm))
        return call(fastops._p_norm_gradient.default, x, *per_row, p, dims)

    cost = dense.estimate(table_name("p_norm_backward", p), [x], dims, result, match.nodes)
    return replacing(result, build, x, cost)
