"""Sends p-norms, their gradients and normalize to our kernels.

A hand-written norm loses only its forward, so its gradient at zero stays what it was.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch._inductor.pattern_matcher import Match
from torch.fx import Node

from . import nodes, norm_patterns, norm_savings, profit
from .nodes import value
from .rule import Proposal, joint_rewrite

aten = torch.ops.aten
fastops = torch.ops.fastops

_EXTREMES = {aten.amax.default: math.inf, aten.amin.default: -math.inf}


class _Norm(NamedTuple):
    x: Node
    p: float
    dims: list[int]
    result: Node
    matched: list[Node]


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
    x, narrow = nodes.before_widening(x), nodes.after_narrowing(root)
    return _Norm(x, p, dims, narrow if value(narrow).dtype == value(x).dtype else root, match.nodes)


def _propose_forward(match: Match) -> Proposal | None:
    norm = _as_norm(match)
    if norm is None:
        return None
    x, p, dims, result, matched = norm
    root = match.output_node()
    result = root if profit.is_read_unrounded(result) else result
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

    def build(call: Callable[..., Node]) -> Node:
        if len(dims) == 1 and nodes.is_contiguous(x):
            kept = call(fastops._p_norm.default, x, p, dims[0], dtype)
            return kept if keepdim else call(aten.squeeze.dims, kept, dims)
        return call(fastops.p_norm.default, x, p, dims, keepdim, dtype)

    def apply() -> None:
        new = nodes.replace(result, build)
        for old in derivatives:
            nodes.replace(old, lambda call: call(aten.pow.Tensor_Scalar, new, 1 - p))

    objection = profit.objection([x], dims, result, partial(norm_savings.forward, p), matched)
    return Proposal(value(x), apply, objection)


def _find_norm(result: Any) -> _Norm | None:
    if not isinstance(result, Node):
        return None
    root = result.all_input_nodes[0] if result.target is nodes.CAST else result
    for pattern in _FORWARD.patterns:
        match = pattern.match(root)
        if isinstance(match, Match) and not any(node.kwargs for node in match.nodes):
            norm = _as_norm(match)
            if norm is not None and norm.result is result:
                return norm
    return None


def _before(node: Any, targets: tuple[Any, ...]) -> Any:
    while isinstance(node, Node) and node.target in targets:
        node = node.args[0]
    return node


def _forward_of(norm: Any, x: Node) -> tuple[float, list[int]] | None:
    """The order and axes, if `norm` is a norm of `x`, ours or Inductor's, and lines up with it."""
    reshapes = aten.unsqueeze.default, aten.squeeze.dims
    ours = _before(norm, (*reshapes, nodes.CAST))
    if getattr(ours, "target", None) in (fastops.p_norm.default, fastops._p_norm.default):
        operand, p, dim = ours.args[:3]
        dims = nodes.axes([dim] if isinstance(dim, int) else dim, operand)
    elif found := _find_norm(_before(norm, reshapes)):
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


def _propose_backward(match: Match) -> Proposal | None:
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

    def build(call: Callable[..., Node]) -> Node:
        if math.isfinite(p) and value(norm).dtype not in nodes.HALVES and nodes.is_contiguous(x):
            return call(fastops._p_norm_backward.default, x, grad, norm, p)
        ones = [1] * value(x).dim()
        lanes = (t if value(t).dim() else call(aten.view.default, t, ones) for t in (grad, norm))
        return call(fastops._p_norm_gradient.default, x, *lanes, p, dims)

    objection = profit.objection([x], dims, result, partial(norm_savings.backward, p))
    return Proposal(value(x), lambda: nodes.replace(result, build), objection)


def _propose_normalize(match: Match) -> Proposal | None:
    x, eps, result = match.kwargs["x"], match.kwargs["eps"], match.output_node()
    if not nodes.has_kernel(x) or not isinstance(eps, int | float) or math.isnan(eps):
        return None
    norm = _find_norm(match.kwargs["norm"])
    if norm is None or norm.x is not x or len(norm.dims) != 1:
        return None
    is_alike = value(result).dtype == value(x).dtype and nodes.has_shape(result, value(x).shape)
    if not is_alike or not nodes.lines_up(norm.result, x, norm.dims):
        return None
    if any(
        len(node.users) > 1 for node in (norm.result, *norm.matched, *result.all_input_nodes[1:])
    ):
        return None  # in training the norm is needed too, and is the business of its own rule

    op, dim = (
        (fastops._normalize.default, norm.dims[0])
        if nodes.is_contiguous(x)
        else (fastops.normalize.default, norm.dims)
    )
    arguments = x, norm.p, dim, float(eps)
    return Proposal(
        value(x),
        lambda: nodes.replace(result, lambda call: call(op, *arguments)),
        profit.objection([x], norm.dims, result, partial(norm_savings.normalize, norm.p)),
    )


_FORWARD = joint_rewrite(norm_patterns.p_norm, _propose_forward)
_BACKWARD = joint_rewrite(norm_patterns.p_norm_backward, _propose_backward)

REWRITES = {
    "normalize": [joint_rewrite(norm_patterns.normalize, _propose_normalize)],
    "p_norm": [_FORWARD, replace(_BACKWARD, keywords=("memory_format",))],
}
