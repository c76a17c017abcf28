"""Fuses a linear layer with all that a loss makes of its logits, so that they are never whole."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from ...core import nodes, reasons, saved
from ...core.compat import Match
from ...core.nodes import aten, fastops, value
from ...core.reasons import Invalid, Reason
from ...core.rule import Proposal, Rule, Stage, any_call
from . import _cost, _emit, _layers, _plan, _roots
from ._algebra import Poly
from ._emit import Builder
from ._layers import Layer, Use
from ._plan import Plan

RULE = Rule(order=10, example=lambda x, index: F.cross_entropy(F.linear(x, x.cos()), index))

_HEAD = fastops._head_stats.default
_NO_GRADIENTS: tuple[object, ...] = "", None, None, [False] * 3


def _operands(builder: Builder, layers: list[Layer]) -> tuple[object, ...]:
    sides = builder.layer(layers[0]), builder.layer(layers[1]) if layers[1:] else [builder.other()]
    student, other = ([*side, None, None][:3] for side in sides)
    return *student, *other, *builder.row_options(), None


def _scaled(builder: Builder, gradient: Node, factor: Poly) -> Node:
    """What had no gradient, as an ignored row, has none under an infinite factor either."""
    call = builder.call
    factors = (
        builder.vector(factor, [])
        if factor.is_number
        else call(aten.unsqueeze.default, builder.vector(factor), 1)
    )
    product = call(aten.mul.Tensor, nodes.cast(gradient, builder.region.dtype, call), factors)
    return builder.where(call(aten.ne.Scalar, gradient, 0), product)


def _fuse(plan: Plan, layers: list[Layer], uses: list[Use], factor: Poly | None) -> None:
    """With a `factor` the forward makes the gradients, and else the backward does all again."""
    forward, backward = _emit.builders(plan)
    needs_grad, of_gradients = [any(use.of == i for use in uses) for i in range(3)], _NO_GRADIENTS
    if factor:
        early = {stat: poly.without(factor) for stat, poly in plan.gradients.items()}
        of_gradients = *forward.gradients(early), needs_grad
    stats = plan.stats
    wanted = *forward.names_and_classes(stats), bool(plan.winners)
    table, argmax, *gradients = forward.kernel(
        _HEAD, *_operands(forward, layers), *wanted, *of_gradients
    )
    forward.read_table(table, stats)
    if factor:
        gradients = [
            _scaled(backward, g, factor) if needs else g
            for g, needs in zip(gradients, needs_grad, strict=True)
        ]
    elif uses:
        rest = "", None, False, *backward.gradients(plan.gradients), needs_grad
        gradients = backward.kernel(_HEAD, *_operands(backward, layers), *rest)[2:]
    replacements = forward.exits(argmax) | {
        use.node: backward.use(use, gradients[use.of]) for use in uses
    }
    _emit.finish(forward, replacements)


@RULE.rewrite("linear_cross_entropy", any_call(*_roots.MAXIMA))
def _propose(match: Match) -> Proposal | None:
    if not _roots.is_anchor(match.output_node()):
        return None
    root = _roots.roots(match.output_node())[0]
    plans = [*_plan.plans(root, greedy=True)]
    heads = ((plan, head) for plan in plans if (head := _layers.read_head(plan)))
    if (found := next(heads, None)) is None:
        if any(plan.leaks and _layers.read_layer(plan.root) for plan in plans):
            raise Invalid(reasons.LOGITS_NEEDED)
        if _cost.is_of_a_vocabulary(root):
            raise Invalid(reasons.UNKNOWN_LOSS)
        return None

    plan, (layer, uses) = found
    layers = [layer, *filter(None, [_layers.read_teacher(plan)])]
    # A checkpoint or a budget asks that nothing large be held, and stock makes the logits again.
    is_checkpointed = bool(uses) and saved.is_recomputed_by_stock(layer.product)
    is_frozen = all(use.of == 0 for use in uses)
    factor = _plan.late_factor(plan, is_frozen) if uses and not is_checkpointed else None
    if uses and not factor and layer.product.meta.get("recompute") is CheckpointPolicy.MUST_SAVE:
        raise Invalid(reasons.HAS_POLICY)
    is_free = is_checkpointed or _cost.takes_much_memory(plan)
    cost = _cost.of_head(plan, layers, any(use.of == 1 for use in uses))
    if uses and not factor and not is_free and not isinstance(cost, Reason):
        cost = reasons.FOURTH_MATMUL
    apply = partial(_fuse, plan, layers, uses, factor)
    return Proposal(value(plan.root.node), apply, cost, reads=layer.x.node)


@RULE.rewrite("linear_cross_entropy", any_call(_HEAD), stage=Stage.SPLIT)
def _drop_unread_gradients(match: Match) -> Proposal | None:
    """Each costs a matmul. None is read if the loss is detached, or if the backward makes them."""
    node: Any = match.output_node()
    is_read = [any(item.args[1] == i and item.users for item in node.users) for i in (2, 3, 4)]
    if is_read == list(node.args[-1]):
        return None

    def apply() -> None:
        rest = (*node.args[-4:-1], is_read) if any(is_read) else _NO_GRADIENTS
        node.replace_all_uses_with(nodes.caller_before(node)(_HEAD, *node.args[:-4], *rest))
        nodes.erase_if_dead(node)

    return Proposal(value(nodes.source(node)), apply, is_reported=False)
