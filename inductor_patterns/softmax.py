"""Sends softmax, log_softmax, logsumexp and their gradients to our kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.pattern_matcher import KeywordArg, Match
from torch.fx import Node

from . import nodes, profit, reasons, softmax_patterns, softmax_savings
from .nodes import value
from .rule import Proposal, joint_rewrite

aten = torch.ops.aten
fastops = torch.ops.fastops

_TORCHS_BACKWARD = aten._log_softmax_backward_data.default


def _reduced_axes(match: Match, x: Any) -> list[int] | None:
    """The axes that every reduction of the match shares, if our kernels can stand in for them."""
    root = match.output_node()
    if not nodes.has_kernel(x):
        return None
    dims = nodes.axes(match.kwargs["dims"], x)
    agree = dims == nodes.axes(match.kwargs.get("max_dims", dims), x)
    return dims if agree and value(root).dtype == value(x).dtype else None


def _temperature(scaling: Node) -> float | None:
    """The temperature that `scaling` amounts to, if it is one."""
    if scaling.target not in (aten.mul.Tensor, aten.div.Tensor):
        return None
    number = scaling.args[1]
    if not isinstance(number, int | float) or not 1e-30 <= number <= 1e30:
        return None
    return float(number) if scaling.target is aten.div.Tensor else 1 / number


def _before_relayout(x: Node, dim: int) -> Node:
    """Skips softmax's contiguous copy of a channels_last input where the kernel is as quick."""
    if x.target is aten.clone.default and dim == 1:
        source = x.all_input_nodes[0]
        channels = nodes.hint(value(source).size(1))
        if channels and channels <= 32 and nodes.hint(value(source).stride(1)) == 1:
            return source
    return x


def _propose_forward(kernel: Callable[..., Any], match: Match) -> Proposal | None:
    x = match.kwargs["x"]
    dims = _reduced_axes(match, x)
    if dims is None or len(dims) != 1:
        return None
    scalings = [match.ctx.pattern_to_node.get(p) for p in softmax_patterns.SCALINGS.values()]
    temperature = next((_temperature(node) for node in scalings if node), 1.0)
    unscaled = match.kwargs.get("unscaled", x)
    if temperature is None or unscaled not in (x, nodes.before_widening(x)):
        return None
    result = match.output_node()
    nodes.check_sealed(match.nodes, result)

    x = nodes.before_widening(x)
    if value(nodes.after_narrowing(result)).dtype == value(x).dtype:
        result = nodes.after_narrowing(result)
    x = _before_relayout(x, dims[0])
    arguments = (x, dims[0], value(result).dtype, temperature)
    objection = profit.objection([x], dims, result, softmax_savings.forward)
    # Our softmax still gains when it must map its result, but log_softmax does not.
    if (
        kernel is fastops._log_softmax.default
        and value(result).dtype == value(x).dtype
        and profit.takes_fresh_pages(value(x))
        and profit.is_spent_product(x, match.nodes)
    ):
        objection = reasons.OVERWRITES_PRODUCT
    return Proposal(
        value(x), lambda: nodes.replace(result, lambda call: call(kernel, *arguments)), objection
    )


def _propose_backward(
    kernel: Callable[..., Any], saving: profit.Saving, match: Match
) -> Proposal | None:
    grad, output = match.kwargs["grad"], match.kwargs["output"]
    dims = _reduced_axes(match, grad)
    if dims is None or len(dims) != 1 or not _alike(grad, output):
        return None
    if kernel is fastops._log_softmax_backward.default and not _reads_log_probs(match):
        return None  # the kernel's exponential overflows early
    result = match.output_node()
    nodes.check_sealed(match.nodes, result)

    result = nodes.after_narrowing(result)
    narrow = [nodes.before_widening(grad), nodes.before_widening(output)]
    if all(value(node).dtype == value(result).dtype for node in narrow):
        grad, output = narrow
    is_absorbed = len(result.users) == 1 and not nodes.must_round(value(result))
    temperature = _temperature(next(iter(result.users))) if is_absorbed else None
    if temperature is not None:
        (result,) = result.users
    arguments = (grad, output, dims[0], value(result).dtype, temperature or 1.0)
    return Proposal(
        value(grad),
        lambda: nodes.replace(result, lambda call: call(kernel, *arguments)),
        profit.objection([grad, output], dims, result, saving),
    )


def _reads_log_probs(match: Match) -> bool:
    """Whether the match is torch's own gradient of log_softmax, or follows such a forward."""
    # By name, since the node holds a copy of the op.
    if str(match.output_node().meta.get("original_aten")) == str(_TORCHS_BACKWARD):
        return True
    node = match.kwargs["output"]
    while node.target is nodes.CAST:
        node = node.all_input_nodes[0]
    is_ours = node.target in (fastops._log_softmax.default, fastops.log_softmax.default)
    pattern = softmax_patterns.log_softmax_of(KeywordArg("shifted"))
    return is_ours or isinstance(pattern.match(node), Match)


def _alike(a: Node, b: Any) -> bool:
    return bool(
        nodes.has_kernel(b)
        and nodes.has_shape(a, value(b).shape)
        and value(a).dtype == value(b).dtype
        and value(a).device == value(b).device
    )


def _propose_logsumexp(match: Match) -> Proposal | None:
    x, zero = match.kwargs["x"], match.kwargs["zero"]
    dims = _reduced_axes(match, x)
    if dims is None or not nodes.is_zero(zero):
        return None
    result = match.output_node()
    nodes.check_sealed(match.nodes, result)

    keepdim = value(result).dim() == value(x).dim()
    narrow = nodes.before_widening(x)
    if value(nodes.after_narrowing(result)).dtype == value(narrow).dtype:
        x, result = narrow, nodes.after_narrowing(result)
    elif len(dims) == 1:
        x = narrow

    def build(call: Callable[..., Node]) -> Node:
        if value(x).dtype == value(result).dtype and not (
            len(dims) == 1 and nodes.is_contiguous(x)
        ):
            return call(fastops.logsumexp.default, x, dims, keepdim)
        kept = call(fastops._logsumexp.default, x, dims[0], value(result).dtype)
        return kept if keepdim else call(aten.squeeze.dims, kept, dims)

    return Proposal(
        value(x),
        lambda: nodes.replace(result, build),
        profit.objection([x], dims, result, softmax_savings.forward),
    )


def _propose_logsumexp_backward(match: Match) -> Proposal | None:
    """`grad * exp(x - output)`, where `output` is our logsumexp of the same `x`."""
    grad, x, output = (match.kwargs[name] for name in ("grad", "x", "output"))
    if not all(map(nodes.has_kernel, (grad, x, output))):
        return None
    forward = output
    while forward.target in (aten.unsqueeze.default, aten.squeeze.dims):
        forward = forward.args[0]
    if forward.target not in (fastops.logsumexp.default, fastops._logsumexp.default):
        return None
    source, dims = forward.args[:2]
    dims = [dims] if isinstance(dims, int) else dims
    # Only with the reduced axes back in their places does `output` line up with `x`.
    lined_up = nodes.lines_up(output, source, dims) and _alike(output, grad)
    if source is not x or not lined_up or value(x).dtype != value(output).dtype:
        return None
    result = match.output_node()
    nodes.check_sealed(match.nodes, result)
    return Proposal(
        value(x),
        lambda: nodes.replace(
            result, lambda call: call(fastops._logsumexp_backward.default, grad, x, dims)
        ),
        profit.objection([x], dims, result, softmax_savings.logsumexp_backward),
    )


# Each forward goes first: whether its result is in memory decides the backward.
REWRITES = {
    "softmax": [
        joint_rewrite(softmax_patterns.softmax, _propose_forward, fastops._softmax.default),
        joint_rewrite(
            softmax_patterns.softmax_backward,
            _propose_backward,
            fastops._softmax_backward.default,
            softmax_savings.softmax_backward,
        ),
    ],
    "log_softmax": [
        joint_rewrite(softmax_patterns.log_softmax, _propose_forward, fastops._log_softmax.default),
        joint_rewrite(
            softmax_patterns.log_softmax_backward,
            _propose_backward,
            fastops._log_softmax_backward.default,
            softmax_savings.log_softmax_backward,
        ),
    ],
    "logsumexp": [
        joint_rewrite(softmax_patterns.logsumexp, _propose_logsumexp),
        joint_rewrite(softmax_patterns.logsumexp_backward, _propose_logsumexp_backward),
    ],
}
