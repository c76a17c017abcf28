"""What the two loss rules share: their patterns, and building the operands of a fused loss."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from ...core.compat import CallFunctionVarArgs, CallMethodVarArgs, Match
from ...core.nodes import Call, are_equal, aten, hint
from ...core.user_graph import (
    as_read_by,
    check_no_policy,
    check_no_tangents,
    check_plain,
    example,
    name,
)
from ._logits import NO_INDEX, Factors, Logits, Loss, read_loss, trace_back

PATTERNS = [
    CallFunctionVarArgs([F.cross_entropy, F.nll_loss, torch.gather, torch.take_along_dim]),
    CallMethodVarArgs(["gather", "take_along_dim"]),
]


def read_match(match: Match) -> tuple[Loss, list[Logits]] | None:
    loss = read_loss(match.output_node())
    if loss is None:
        return None
    x = example(loss.input.node)
    has_kernel = x.device.type in ("cpu", "cuda") and x.is_floating_point() and x.itemsize > 1
    if not has_kernel:
        return None
    check_plain(x, *(example(node) for node in (loss.target, loss.weight) if node))
    path = trace_back(loss)
    if path[-1].is_normalised or hint(x.numel()) == 0 or example(loss.target).device != x.device:
        return None
    check_no_tangents(loss.node.graph)
    check_no_policy(loss.node.graph)
    return loss, path


def product(factors: Factors) -> float:
    return reduce(lambda total, factor: factor[0](total, factor[1]), factors, 1.0)


def sliced(node: Node, slices: Sequence[tuple[int, slice]], call: Call) -> Node:
    for axis, cut in slices:
        node = call(aten.slice.Tensor, node, axis, cut.start, cut.stop, cut.step or 1)
    return node


def split_slices(logits: Logits, class_axis: int) -> tuple[list[Any], list[Any]]:
    """Those of the rows, by the axes of the target, and those of the classes."""
    rows = [(d - (d > logits.dim), cut) for d, cut in logits.slices if d != logits.dim]
    return rows, [(class_axis, cut) for d, cut in logits.slices if d == logits.dim]


def ignore_index(loss: Loss) -> int:
    return NO_INDEX if isinstance(loss.ignore_index, Node) else loss.ignore_index


def target_of(loss: Loss, call: Call) -> Node:
    target = call(aten.to.dtype, as_read_by(loss.node, loss.target), torch.int64)
    if isinstance(loss.ignore_index, Node):  # which may vary, and so cannot be an option
        is_ignored = call(operator.eq, target, loss.ignore_index)
        target = call(aten.masked_fill.Scalar, target, is_ignored, NO_INDEX)
    if loss.is_gather and (torch.__version__ < "2.13" or name(loss.node) != "gather"):
        # Stock's compiled code counts a negative index from the end.
        classes = call(aten.sym_size.int, loss.input.node, loss.input.dim)
        is_negative = call(aten.lt.Scalar, target, 0)
        target = call(aten.where.self, is_negative, call(aten.add.Tensor, target, classes), target)
    return target


def weight_of(loss: Loss, call: Call) -> Node | None:
    dtype = example(loss.node).dtype
    return loss.weight and call(aten.to.dtype, as_read_by(loss.node, loss.weight), dtype)


def options_of(loss: Loss) -> tuple[Any, ...]:
    return ignore_index(loss), loss.smoothing, loss.reduction, example(loss.node).dtype


def as_stock_gives_it(loss: Loss, result: Node, call: Call) -> Node:
    if not are_equal(example(result).shape, example(loss.node).shape):
        raise RuntimeError(f"the fused loss has the shape {example(result).shape}")
    return call(aten.neg.default, result) if loss.is_gather else result
