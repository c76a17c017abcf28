"""Fuses a cross entropy, alone or with its linear layer. This is done before autograd."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch._inductor.pattern_matcher import CallFunctionVarArgs, CallMethodVarArgs, Match
from torch.fx import Node

from . import loss_backward, loss_savings, reasons
from .loss_forms import (
    Factors,
    Linear,
    Logits,
    Loss,
    is_replaceable,
    read_linear,
    read_loss,
    symbols,
    trace_back,
)
from .nodes import HALVES, hint
from .reasons import Invalid
from .rule import Proposal, Rewrite, Stage
from .user_graph import as_read_by, caller_before, check_no_tangents, check_plain, example, name

aten = torch.ops.aten
fastops = torch.ops.fastops

Call = Callable[..., Node]


def _read(match: Match) -> tuple[Loss, list[Logits]] | None:
    loss = read_loss(match.output_node())
    if loss is None:
        return None
    x = example(loss.input.node)
    has_kernel = x.device.type in ("cpu", "cuda") and x.is_floating_point() and x.itemsize > 1
    if not has_kernel:
        return None
    check_plain(x, *(example(node) for node in (loss.target, loss.weight) if node))
    path = trace_back(loss)
    if path[-1].are_log_probs or hint(x.numel()) == 0 or example(loss.target).device != x.device:
        return None
    check_no_tangents(loss.node.graph)
    return loss, path


def _product(factors: Factors, call: Call) -> float | Node:
    product: Any = 1.0
    for op, number in factors:
        is_symbolic = isinstance(product, Node) or isinstance(number, Node)
        product = call(op, product, number) if is_symbolic else op(product, number)
    return product


def _sliced(node: Node, slices: Sequence[tuple[int, slice]], call: Call) -> Node:
    for axis, cut in slices:
        node = call(aten.slice.Tensor, node, axis, cut.start, cut.stop, cut.step or 1)
    return node


def _split_slices(logits: Logits, class_axis: int) -> tuple[list[Any], list[Any]]:
    """Those of the lanes, by the axes of the target, and those of the classes."""
    lanes = [(d - (d > logits.dim), cut) for d, cut in logits.slices if d != logits.dim]
    return lanes, [(class_axis, cut) for d, cut in logits.slices if d == logits.dim]


def _target(loss: Loss, call: Call) -> Node:
    target = call(aten.to.dtype, loss.target, torch.int64)
    if loss.is_gather and (torch.__version__ < "2.13" or name(loss.node) != "gather"):
        # Stock's compiled code counts a negative index from the end.
        classes = call(aten.sym_size.int, loss.input.node, loss.input.dim)
        is_negative = call(aten.lt.Scalar, target, 0)
        target = call(aten.where.self, is_negative, call(aten.add.Tensor, target, classes), target)
    return target


def _weight(loss: Loss, call: Call) -> Node | None:
    return loss.weight and call(aten.to.dtype, loss.weight, example(loss.node).dtype)


def _options(loss: Loss) -> tuple[Any, ...]:
    return loss.ignore_index, loss.smoothing, loss.reduction, example(loss.node).dtype


def _replace(loss: Loss, result: Node, path: Sequence[Logits], call: Call) -> None:
    if loss.is_gather:
        result = call(aten.neg.default, result)
    result.meta = dict(loss.node.meta)
    loss.node.replace_all_uses_with(result)
    # What stays for the sake of its sizes is dropped once the graph is functional.
    for node in (loss.node, *(logits.node for logits in path)):
        if not node.users:
            node.graph.erase_node(node)


def _fuse_loss(loss: Loss, path: Sequence[Logits]) -> None:
    logits, call = path[-1], caller_before(loss.node)
    of_lanes, of_classes = _split_slices(logits, logits.dim)
    x = _sliced(as_read_by(logits.reader, logits.node), of_classes, call)
    target = labels = _target(loss, call)
    if of_lanes:
        # Ignoring the lanes that are cut off saves a copy of the others, and of their gradient.
        lanes = call(aten.select.int, x, logits.dim, 0)
        layout = {"dtype": torch.int64, "memory_format": torch.contiguous_format}
        target = call(aten.full_like.default, lanes, loss.ignore_index, **layout)
        kept = _sliced(target, of_lanes, call)
        call(aten.copy_.default, kept, call(aten.reshape_as.default, labels, kept))
    options = *_options(loss), _product(logits.scale, call)
    weight = _weight(loss, call)
    result = call(fastops._cross_entropy.default, x, target, weight, logits.dim, *options)
    if of_lanes and loss.reduction == "none":
        result = call(aten.reshape_as.default, _sliced(result, of_lanes, call), labels)
        result = call(aten.clone.default, result, memory_format=torch.contiguous_format)
    _replace(loss, result, path[:-1], call)


def _propose_loss(match: Match) -> Proposal | None:
    if (found := _read(match)) is None:
        return None
    loss, path = found
    # These kernels have no cap, and a scale that varies between calls would cause recompiles.
    while path[-1].cap is not None or symbols(path[-1].scale):
        path.pop()
    x = example(path[-1].node)
    check_plain(x)
    if example(loss.node).dtype not in (x.dtype, torch.float32 if x.dtype in HALVES else None):
        return None
    return Proposal(x, partial(_fuse_loss, loss, path), loss_savings.to_loss(loss, path[-1]))


def _fuse_linear(loss: Loss, path: Sequence[Logits], linear: Linear) -> None:
    logits, call = path[-1], caller_before(loss.node)
    of_lanes, of_classes = _split_slices(logits, 0)

    def operand(node: Node, slices: Sequence[tuple[int, slice]], transposes: bool = False) -> Node:
        node = as_read_by(logits.node, node)
        node = _sliced(call(aten.t.default, node) if transposes else node, slices, call)
        return call(aten.to.dtype, node, example(logits.node).dtype)  # as autocast did

    x = operand(linear.x, of_lanes)
    matrix = operand(linear.matrix, of_classes, linear.is_transposed)
    bias = linear.bias and operand(linear.bias, of_classes)
    cap = None if logits.cap is None else _product(logits.cap, call)
    scale = _product((*logits.scale, (operator.mul, cap or 1.0)), call)
    rest = _target(loss, call), _weight(loss, call), *_options(loss), scale, cap
    _replace(loss, call(fastops._linear_cross_entropy.default, x, matrix, bias, *rest), path, call)


def _propose_linear(match: Match) -> Proposal | None:
    if (found := _read(match)) is None:
        return None
    loss, path = found
    logits = example(path[-1].node)
    if (linear := read_linear(path[-1])) is None:
        return None
    check_plain(*(example(node) for node in (linear.x, linear.matrix, linear.bias) if node))
    if not is_replaceable(path[-1].node, loss):
        raise Invalid(reasons.LOGITS_NEEDED)
    # Under `dynamic=True` a model's cap is a symbol too, though it never varies.
    if symbols(path[-1].scale) != symbols(path[-1].cap):
        raise Invalid(reasons.VARYING_SCALE)
    return Proposal(
        logits,
        partial(_fuse_linear, loss, path, linear),
        loss_savings.to_linear(loss, path[-1], linear),
    )


_PATTERNS = [
    CallFunctionVarArgs([F.cross_entropy, F.nll_loss, torch.gather, torch.take_along_dim]),
    CallMethodVarArgs(["gather", "take_along_dim"]),
]

REWRITES = {
    "linear_cross_entropy": [
        Rewrite("linear_cross_entropy", Stage.PRE_GRAD, _PATTERNS, _propose_linear),
        loss_backward.CHECKPOINTED,
    ],
    "cross_entropy": [
        Rewrite("cross_entropy", Stage.PRE_GRAD, _PATTERNS, _propose_loss),
        loss_backward.FUSIBLE,
    ],
}
