"""Makes `log(softmax(x))` stable: no logarithm is taken of a probability, and none divides.

The value, the gradient and the tangent each use an identity that holds without the others.
What they leave is how Inductor spells log_softmax, so that rule decides whether our kernels run.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Node

from ...core import nodes, saved, user_graph
from ...core.compat import CallFunctionVarArgs, CallMethodVarArgs, KeywordArg, Match
from ...core.nodes import CAST, Call, aten, fastops, value
from ...core.rule import Proposal, Rule, Stage, any_call, op, replacing
from ...core.user_graph import example
from .softmax import BACKWARD, shifted_logits, softmax_of

RULE = Rule(order=30, example=lambda x, index: x.softmax(1).log())


def _is_cast(node: Node) -> bool:
    """One that only rounds, to float32 or less."""
    is_narrow = node.target is CAST and value(node).dtype in (torch.float32, *nodes.HALF_DTYPES)
    return is_narrow and not nodes.must_round(value(node))


def _is_shifted(node: Any) -> bool:
    """Whether a maximum was subtracted, under any scale. If not, the exponentials may overflow."""
    if not isinstance(node, Node):
        return False
    if node.target in (aten.mul.Tensor, aten.div.Tensor):
        return _is_shifted(node.args[0])
    if node.target is aten.where.self:
        return all(map(_is_shifted, node.args[1:]))
    largest = node.args[1] if node.target is aten.sub.Tensor else None
    return isinstance(largest, Node) and largest.target is aten.amax.default


def _softmax_under(node: Any) -> Node | None:
    """The softmax of which `node` holds the values, in any dtype."""
    if not isinstance(node, Node):
        return None
    while _is_cast(node):
        node = node.all_input_nodes[0]
    if node.target is fastops.softmax.default:
        return node
    match = softmax_of(KeywordArg("shifted")).match(node)
    if not isinstance(match, Match) or any(part.kwargs for part in match.nodes):
        return None
    return node if _is_shifted(match.kwargs["shifted"]) else None


def _readers(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield from _readers(user) if _is_cast(user) else [user]


def _summands(grad: Node) -> Iterator[Node]:
    """The gradients that autograd has added up to `grad`."""
    is_sum = grad.target is aten.add.Tensor and not grad.kwargs
    operands = grad.args[:1] if _is_cast(grad) else grad.args if is_sum else ()
    if operands and all(_is_like(operand, grad) for operand in operands):
        for operand in operands:
            yield from _summands(operand)  # type: ignore[arg-type]
    else:
        yield grad


def _is_like(node: Any, other: Node) -> bool:
    tensor = node.meta.get("val") if isinstance(node, Node) else None
    return isinstance(tensor, torch.Tensor) and nodes.has_shape(other, tensor.shape)


# It goes before the forward, while the logarithm can still be found from its softmax.
@RULE.rewrite("log_of_softmax_backward", [BACKWARD, *any_call(fastops.softmax_backward.default)])
def _backward(match: Match) -> Proposal | None:
    """The gradient of softmax multiplies by the probabilities what that of log divided by them."""
    root, temperature = match.output_node(), 1.0
    if root.target is fastops.softmax_backward.default:
        arguments: Any = *root.args, temperature  # which the dispatcher leaves out if it is 1
        grad, output, dim, _, temperature = arguments[:5]
        dims = [dim]
    else:
        grad, output, dims = (match.kwargs[name] for name in ("grad", "output", "dims"))
    if (softmax := _softmax_under(output)) is None or not _is_like(grad, output):
        return None
    of_logs, others = [], []
    for term in _summands(grad):
        divides = term.target is aten.div.Tensor and _softmax_under(term.args[1]) is softmax
        if divides and _is_like(term.args[0], output):
            of_logs.append(term.all_input_nodes[0])
        else:
            others.append(term)
    if not of_logs:
        return None
    # If only its logarithm is needed, the probabilities need never be made.
    logs = (user for user in _readers(softmax) if user.target is aten.log.default and user < root)
    log = None if others else next(filter(saved.may_save, logs), None)

    def build(call: Call) -> Node:
        dtype = torch.promote_types(value(output).dtype, torch.float32)
        wide = functools.partial(nodes.cast, dtype=dtype, call=call)
        probs = call(aten.exp.default, wide(log)) if log else wide(output)
        terms = *map(wide, of_logs), *(call(aten.mul.Tensor, wide(t), probs) for t in others)
        weighted = functools.reduce(functools.partial(call, aten.add.Tensor), terms)
        spread = call(aten.mul.Tensor, probs, call(aten.sum.dim_IntList, weighted, dims, True))
        result = call(aten.sub.Tensor, weighted, spread)
        result = result if temperature == 1 else call(aten.div.Tensor, result, temperature)
        return nodes.cast(result, value(root).dtype, call)

    return replacing(root, build, root)


_WEIGHTED = op(aten.mul.Tensor, KeywordArg("factor"), KeywordArg("tangent"))


@RULE.rewrite("log_of_softmax_tangent", [op(aten.div.Tensor, _WEIGHTED, KeywordArg("divisor"))])
def _tangent(match: Match) -> Proposal | None:
    """In forward-mode AD, softmax multiplies by the probabilities, and log then divides."""
    root, softmax = match.output_node(), _softmax_under(match.kwargs["divisor"])
    is_same = softmax is not None and _softmax_under(match.kwargs["factor"]) is softmax
    if not is_same or not _is_like(tangent := match.kwargs["tangent"], root):
        return None
    dtype, dense = value(root).dtype, torch.contiguous_format

    def build(call: Call) -> Node:
        return call(aten.clone.default, nodes.cast(tangent, dtype, call), memory_format=dense)

    return replacing(root, build, root)


_IN_PLACE = [CallFunctionVarArgs(torch.log_), CallMethodVarArgs("log_")]


@RULE.rewrite("log_of_softmax", _IN_PLACE, stage=Stage.PRE_GRAD)
def _out_of_place(match: Match) -> Proposal | None:
    """`log_` overwrites the probabilities, and autograd would refuse before we could drop them."""
    log = match.output_node()
    softmax = log.all_input_nodes[0]
    if user_graph.name(softmax) not in ("softmax", "special_softmax"):
        return None
    if not user_graph.are_as_recorded(log.graph, [softmax]):
        return None
    earlier = (user for user in softmax.users if user < log)
    if user_graph.grad_mode_changes(softmax, log) or any(
        user_graph.may_edit(user, softmax) or user_graph.is_alias(example(user), example(softmax))
        for user in earlier
    ):
        return None

    def apply() -> None:
        result = user_graph.caller_before(log)(aten.log.default, softmax)
        result.meta["example_value"] = example(log)  # which its views are known to share
        softmax.replace_all_uses_with(result, lambda user: user > log)
        log.replace_all_uses_with(result)
        log.graph.erase_node(log)

    return Proposal(example(log), apply, is_reported=False)


def _own_copy(softmax: Node, call: Call) -> Callable[[Node], Node]:
    """Maps the nodes that compute `softmax` to new ones, where our patterns know them."""
    matches = (softmax_of(shifted).match(softmax) for shifted in shifted_logits())
    match = next((match for match in matches if isinstance(match, Match)), None)
    copies: dict[Node, Node] = {}

    def copy_of(node: Node) -> Node:
        return copies.get(node, node)

    for node in sorted(set(match.nodes) - {softmax}) if match else ():
        copies[node] = call(node.target, *torch.fx.map_arg(node.args, copy_of), **node.kwargs)
    return copy_of


def _is_call(node: Node, target: Any, *args: Any) -> bool:
    return node.target is target and node.args == args


def _is_in_xlogy(log: Node) -> bool:
    """Of the probabilities with themselves, which is 0 where they underflow, and so is stable."""
    probs, products = log.args[0], [*log.users]
    if len(products) != 1 or not _is_call(products[0], aten.mul.Tensor, probs, log):
        return False
    return all(
        user.target is aten.where.self
        and user.args[1] is not products[0]
        and _is_call(nodes.source(user), aten.eq.Scalar, probs, 0)
        for user in products[0].users
    )


@RULE.rewrite("log_of_softmax", any_call(aten.log.default))
def _forward(match: Match) -> Proposal | None:
    log = match.output_node()
    if (softmax := _softmax_under(log.args[0])) is None or _is_in_xlogy(log):
        return None

    def build(call: Call) -> Node:
        if softmax.target is fastops.softmax.default:
            stable = call(fastops.log_softmax.default, *softmax.args, **softmax.kwargs)
        else:
            terms, total = softmax.all_input_nodes
            shifted, others = terms.all_input_nodes[0], set(_readers(softmax)) - {log}
            # Our CPU kernel gains even if the backward must make the probabilities again.
            if others and all(map(nodes.is_backward, others)) and value(log).is_cpu:
                shifted, total = map(_own_copy(softmax, call), (shifted, total))
            elif others and value(log).is_cpu:
                # Inductor would give a logarithm of each row a loop of its own, and could then no
                # longer keep the exponentials in a buffer of one row.
                shape = [nodes.size(terms, axis, call) for axis in range(value(log).dim())]
                total = call(aten.expand.default, total, shape)
            stable = call(aten.sub.Tensor, shifted, call(aten.log.default, total))
        return nodes.cast(stable, value(log).dtype, call)

    return replacing(log, build, log)
