"""Replaces all that a loss makes of logits that stay whole, by one pass in each direction."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch.fx import Node

from ...core import nodes, reasons, saved
from ...core.compat import Match
from ...core.nodes import aten, fastops, hint, value
from ...core.reasons import Reason
from ...core.rule import Proposal, Rule, any_call
from ...cost import fusion
from . import _cost, _emit, _layers, _plan, _roots, _rows
from ._algebra import Atom
from ._emit import Builder
from ._layers import Layer, Use
from ._plan import Plan
from ._rows import Root

RULE = Rule(order=20, example=lambda x, index: F.cross_entropy(x, index))

_NO_INDEX = -(2**62)  # an `ignore_index` that ignores nothing
_TILE = 128  # to which a GPU's classes are padded


def _is_dense(plan: Plan) -> bool:
    """Whether it is a plain cross entropy, whose kernels take any axis and any length."""
    names = [stat.parts[0] for stat in plan.stats], [stat.parts[0] for stat in plan.gradients]
    slope, cap = plan.statistics.student.slope_and_cap
    is_plain = names[0] == ["log_prob"] and names[1] in ([], ["log_prob"]) and not plan.winners
    return is_plain and slope.constant == 1 and not cap


def _is_better_left_to_inductor(plan: Plan) -> bool:
    """On the CPU our exponentials save more than another pass costs, unless that needs memory."""
    if value(plan.root.node).is_cuda:
        return all(map(fusion.is_better_made_by_inductor, plan.gradient_exits))
    logits = fusion.producer(plan.root.node)
    # Inductor could not write such a reader's result over our kernel's.
    is_mapped = any(fusion.is_pointwise(r) for n in plan.gradient_exits for r in fusion.readers(n))
    is_returned = any(reader.op == "output" for reader in fusion.readers(logits))
    return is_mapped and logits.op != "placeholder" and not is_returned


def _pointwise_gradient(
    x: torch.Tensor,
    dim: int,
    target: torch.Tensor,
    scale: float,
    stats: torch.Tensor,
    grad: torch.Tensor,
) -> torch.Tensor:
    """What `_cross_entropy_backward` gives, in ops that Inductor can fuse with what follows."""
    rows = [1 if d == dim else size for d, size in enumerate(x.shape)]
    classes = [size if d == dim else 1 for d, size in enumerate(x.shape)]
    (row_max, prob_scale), target = stats.reshape(2, *rows), target.reshape(rows)
    probs = ((x.to(stats.dtype) - row_max) * scale).exp() * prob_scale
    is_target = torch.arange(x.size(dim), device=x.device).view(classes) == target
    gradient = (probs - is_target.to(probs.dtype)) * (grad.reshape(rows) * scale)
    return gradient.where(target != _NO_INDEX, 0)


def _fuse_dense(plan: Plan) -> None:
    (forward, backward), (x, dim) = _emit.builders(plan), plan.root
    scale = plan.statistics.scales[0]

    def target_of(builder: Builder, stat: Atom) -> Node:
        index, live = builder.atom(stat.parts[1]), builder.live()
        return builder.where(live, index, _NO_INDEX) if live else index

    options = None, _NO_INDEX, 0.0, scale
    (stat,) = plan.stats
    losses, stats = forward.kernel(
        fastops._cross_entropy_stats.default, x, dim, target_of(forward, stat), *options
    )
    forward.stats[stat] = forward.call(
        aten.neg.default, forward.call(aten.select.int, losses, 0, 0)
    )
    replacements = forward.exits(None)
    for spike, poly in plan.gradients.items():
        target, grad, axis = target_of(backward, spike), backward.vector(-poly), dim
        if _is_better_left_to_inductor(plan):
            gradient = nodes.inline(
                backward.call, _pointwise_gradient, x, dim, target, scale, stats, grad
            )
        else:
            # Classes that are neighbours in memory are so in the gradient too.
            if hint(value(x).stride(dim)) == 1 and dim != value(x).dim() - 1:
                order, axis = [*_rows.without(range(value(x).dim()), dim), dim], value(x).dim() - 1
                x = backward.call(aten.permute.default, x, order)
            kernel = fastops._cross_entropy_backward.default
            gradient = backward.call(kernel, x, axis, target, *options, stats, grad, None)
        replacements |= backward.gradient_exits(Root(gradient, axis))
    _emit.finish(forward, replacements)


def _through_statistics(
    plan: Plan, logits: Node, forward: Builder, backward: Builder
) -> tuple[dict[Node, Node], Node | None]:
    """What replaces the forward's exits, and the gradient of `logits`."""
    names, picks = forward.names_and_classes(plan.stats)
    grad_names = " ".join(stat.parts[0] for stat in plan.gradients)

    def operands(builder: Builder) -> tuple[object, ...]:
        classes = builder.sizes(plan.region.classes)
        return logits, builder.other(), *classes, *builder.row_options(), names

    wanted = picks, bool(plan.winners), grad_names
    table, argmax = forward.kernel(fastops._logit_stats.default, *operands(forward), *wanted)
    forward.read_table(table, plan.stats)
    exits = forward.exits(argmax)
    if not plan.gradients:
        return exits, None
    rest = table, *backward.gradients(plan.gradients)
    return exits, backward.call(fastops._logit_gradient.default, *operands(backward), *rest)


def _fuse_rows(plan: Plan) -> None:
    forward, backward = _emit.builders(plan)
    replacements, gradient = _through_statistics(
        plan, forward.as_rows(*plan.root), forward, backward
    )
    _emit.finish(
        forward, replacements | (backward.gradient_exits(Root(gradient, 1)) if gradient else {})
    )


def _fuse_padded(plan: Plan, layer: Layer, uses: list[Use]) -> None:
    """With matmuls of its own, since a GPU's are much slower on rows of an odd length."""
    forward, backward = _emit.builders(plan)
    call, classes = Builder(plan, layer.product).call, plan.region.classes
    x, weight, *bias = forward.layer(layer)
    (padding,) = forward.sizes(-classes % _TILE)
    weight = call(aten.constant_pad_nd.default, weight, [0, 0, 0, padding])
    bias = [call(aten.constant_pad_nd.default, vector, [0, padding]) for vector in bias]
    product = aten.addmm.default if bias else aten.mm.default
    logits = call(product, *bias, x, call(aten.permute.default, weight, [1, 0]))
    replacements, gradient = _through_statistics(plan, logits, forward, backward)
    call = backward.call
    for use in uses:
        if use.of == 0:
            result = call(aten.mm.default, gradient, weight)
        elif use.of == 1:
            result = call(aten.mm.default, call(aten.permute.default, gradient, [1, 0]), x)
        else:
            result = call(aten.sum.dim_IntList, gradient, [0])
        result = call(aten.slice.Tensor, result, 0, 0, classes) if use.of else result
        replacements[use.node] = backward.use(use, result)
    _emit.finish(forward, replacements)


def _has_contiguous_rows(plan: Plan) -> bool:
    return all(hint(value(node).stride(axis)) == 1 for node, axis in plan.region.roots)


def _is_more_than_a_logsumexp(plan: Plan) -> bool:
    """That has a rule of its own."""
    return not {stat.parts[0] for stat in plan.stats} <= {"max", "log_sum"}


def _candidates(amax: Node) -> Iterator[Plan]:
    for root in _roots.roots(amax):
        for greedy in (True, False):
            for plan in _plan.plans(root, greedy):
                if _is_dense(plan) or (
                    greedy and _has_contiguous_rows(plan) and _is_more_than_a_logsumexp(plan)
                ):
                    yield plan


def _proposal(plan: Plan) -> Proposal:
    x, is_dense = value(plan.root.node), _is_dense(plan)
    apply, cost = (
        partial(_fuse_dense if is_dense else _fuse_rows, plan),
        _cost.of_logits(plan, is_dense),
    )
    reads = plan.root.node
    is_ragged = plan.gradients and fusion.is_ragged(x) and isinstance(plan.region.classes, int)
    if is_ragged and not plan.statistics.teacher and (head := _layers.read_head(plan)):
        apply, cost = partial(_fuse_padded, plan, *head), _cost.of_logits(plan, False)
    elif any(map(fusion.needs_padded_rows, plan.gradient_exits)) and not plan.leaks:
        cost = reasons.PADDED_LOGITS
    if plan.gradients and not all(saved.may_save(root.node) for root in plan.region.roots):
        cost = reasons.SAVES_A_COPY
    return Proposal(x, apply, cost, reads)


@RULE.rewrite("cross_entropy", any_call(*_roots.MAXIMA))
def _propose(match: Match) -> Proposal | None:
    """The first that may pay, or else the first of all."""
    amax, first = match.output_node(), None
    for proposal in map(_proposal, _candidates(amax)) if _roots.is_anchor(amax) else ():
        if not isinstance(proposal.cost, Reason):
            return proposal
        first = first or proposal
    return first
