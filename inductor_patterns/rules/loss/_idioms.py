"""Recognises what torch's decompositions make of a few ops, which the algebra takes whole."""

from typing import Any

import torch
from torch.fx import Node

from ...core import nodes
from ...core.nodes import CAST, aten, has_shape, value
from ._rows import RESHAPES, is_one, without

_WHERE, _ADD, _SUB = aten.where.self, aten.add.Tensor, aten.sub.Tensor


def operands(node: Any, *targets: Any) -> Any:
    """Those of `node` if it plainly calls one of `targets`, and else some Nones."""
    node = nodes.before(node, CAST)
    is_match = isinstance(node, Node) and node.target in targets and not node.kwargs
    return (*node.args, None, None, None)[:3] if is_match else (None,) * 3


def number(node: Any) -> float | None:
    """That which fills `node`, if it is a constant."""
    node = nodes.before(node, aten.expand.default, *RESHAPES)
    if isinstance(node, Node) and node.target in (aten.full.default, aten.scalar_tensor.default):
        node = node.args[node.target is aten.full.default]
    return node if isinstance(node, int | float) else None


def is_sign(node: Node) -> bool:
    _, plus, minus = operands(node, _WHERE)
    return number(plus) == 1 and (
        number(minus) == -1 or operands(minus, aten.neg.default)[0] is plus
    )


def _minus_its_max(node: Any) -> bool:
    x, shift, _ = operands(node, _SUB)
    return x is not None and operands(shift, aten.amax.default)[0] is x


def shifted_either_way(node: Node) -> Node | None:
    """Inductor shifts scaled logits before the scale if all are finite, and else after it."""
    is_finite, before, after = operands(node, _WHERE)
    is_any = operands(operands(is_finite, aten.logical_not.default)[0], aten.any.dims, aten.any.dim)
    unscaled = operands(before, aten.mul.Tensor, aten.div.Tensor)[0]
    return after if is_any[0] and _minus_its_max(unscaled) and _minus_its_max(after) else None


def logaddexp(node: Node) -> tuple[Node, Node] | None:
    are_infinite, first, total = operands(node, _WHERE)
    larger, correction, _ = operands(total, _ADD)
    gap = operands(operands(operands(correction, aten.log1p.default)[0], aten.exp.default)[0], _SUB)
    (chooses, a, b), smaller = operands(larger, _WHERE), operands(gap[0], _WHERE)
    is_not_finite, is_tie, _ = operands(are_infinite, aten.logical_and.default)
    is_guard = operands(is_not_finite, aten.logical_not.default)[0] and first is a
    fits = a and gap[1] is larger and smaller == (chooses, b, a)
    return (a, b) if fits and is_guard and operands(is_tie, aten.eq.Tensor)[:2] == (a, b) else None


def stacked(node: Any) -> Any:
    """The two tensors of which `node` is the stack, or None."""
    parts, dim, _ = operands(operands(node, *RESHAPES)[0], aten.cat.default)
    fits = parts and len(parts) == 2 and not dim
    return parts if fits and all(has_shape(node, [2, *value(p).shape]) for p in parts) else None


def logsumexp_of_two(node: Node) -> tuple[Node, Node] | None:
    """Whatever the shift, if the same is taken off and added back."""
    logarithm, added, _ = operands(node, _ADD)
    exps, dims, _ = operands(operands(logarithm, aten.log.default)[0], aten.sum.dim_IntList)
    stack, shift, _ = operands(operands(exps, aten.exp.default)[0], _SUB)
    parts = stacked(nodes.before(stack, CAST))
    fits = parts and dims == [0] and nodes.before(added, *RESHAPES) is shift
    return (
        parts
        if fits and has_shape(added, value(parts[0]).shape) and has_shape(node, value(added).shape)
        else None
    )


def counts_along(node: Any, shape: Any, axis: int) -> bool:
    """Whether `node`, broadcast to `shape`, holds each element's position along that axis."""
    spread = nodes.before(node, aten.expand.default)
    iota = nodes.before(spread, *RESHAPES)
    if not isinstance(iota, Node) or iota.target is not torch.ops.prims.iota.default:
        return False
    own = [1] * (len(shape) - value(spread).dim()) + [*value(spread).shape]
    is_plain = (iota.kwargs["start"], iota.kwargs["step"]) == (0, 1)
    return is_plain and has_shape(iota, [shape[axis]]) and all(map(is_one, without(own, axis)))


def class_index(indices: Any, shape: Any, axis: int) -> Node | None:
    """Of an index such as `[arange(rows), target]`, which names one class in every row."""
    rows, index = without(shape, axis), indices[axis] if len(indices) == len(shape) else None
    if index is None or not has_shape(index, rows) or value(index).dtype != torch.int64:
        return None
    is_every_row = all(counts_along(i, rows, d) for d, i in enumerate(without(indices, axis)))
    return index if is_every_row else None
