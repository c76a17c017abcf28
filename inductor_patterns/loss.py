"""Fuses a cross entropy, alone or with its linear layer. This is done before autograd."""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch._inductor.pattern_matcher import CallFunctionVarArgs, CallMethodVarArgs, Match
from torch.fx import Node

from . import NO_INDEX, loss_backward, loss_savings, reasons
from .loss_forms import (
    Factors,
    Linear,
    Logits,
    Loss,
    any_varies,
    is_replaceable,
    read_linear,
    read_loss,
    trace_back,
)
from .nodes import HALVES, are_equal, hint
from .reasons import Invalid
from .rule import Proposal, Rewrite, Stage
from .user_graph import (
    as_read_by,
    caller_before,
    check_no_tangents,
    check_plain,
    example,
    may_edit,
    name,
)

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
    if path[-1].is_normalised or hint(x.numel()) == 0 or example(loss.target).device != x.device:
        return None
    check_no_tangents(loss.node.graph)
    return loss, path


def _product(factors: Factors) -> float:
    return reduce(lambda product, factor: factor[0](product, factor[1]), factors, 1.0)


def _scale_and_cap(logits: Logits, call: Call) -> tuple[float, float | None, Node | None]:
    """As `_linear_cross_entropy` takes them."""
    if logits.cap is None:
        return _product(logits.scale), None, None
    if not any_varies((*logits.scale, *logits.cap)):
        cap = _product(logits.cap)
        return _product(logits.scale) * cap, cap, None
    # A number would be baked into the graph, so these go in a tensor, and may be anything.
    one = call(aten.ones.default, [], dtype=torch.float64, device=example(logits.node).device)
    slope, height = (
        reduce(lambda product, factor: call(factor[0], product, factor[1]), factors, one)
        for factors in (logits.scale, logits.cap)
    )
    # The kernels need a positive cap, and tanh is odd.
    slope = call(aten.clamp.default, slope, -1e30, 1e30)
    positive = call(aten.clamp_min.default, call(aten.abs.default, height), 1e-30)
    return 1.0, 1.0, call(aten.stack.default, [call(operator.mul, slope, height), positive])


def _sliced(node: Node, slices: Sequence[tuple[int, slice]], call: Call) -> Node:
    for axis, cut in slices:
        node = call(aten.slice.Tensor, node, axis, cut.start, cut.stop, cut.step or 1)
    return node


def _split_slices(logits: Logits, class_axis: int) -> tuple[list[Any], list[Any]]:
    """Those of the lanes, by the axes of the target, and those of the classes."""
    lanes = [(d - (d > logits.dim), cut) for d, cut in logits.slices if d != logits.dim]
    return lanes, [(class_axis, cut) for d, cut in logits.slices if d == logits.dim]


def _ignore_index(loss: Loss) -> int:
    return NO_INDEX if isinstance(loss.ignore_index, Node) else loss.ignore_index


def _target(loss: Loss, call: Call) -> Node:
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


def _weight(loss: Loss, call: Call) -> Node | None:
    dtype = example(loss.node).dtype
    return loss.weight and call(aten.to.dtype, as_read_by(loss.node, loss.weight), dtype)


def _options(loss: Loss) -> tuple[Any, ...]:
    return _ignore_index(loss), loss.smoothing, loss.reduction, example(loss.node).dtype


def _as_stock_gives_it(loss: Loss, result: Node, call: Call) -> Node:
    if not are_equal(example(result).shape, example(loss.node).shape):
        raise RuntimeError(f"the fused loss has the shape {example(result).shape}")
    return call(aten.neg.default, result) if loss.is_gather else result


def _offer_loss(loss: Loss, logits: Logits) -> None:
    """Sets the fused loss beside stock's, for `loss_backward.CHOICE` to choose."""
    first, call = caller_before(logits.reader), caller_before(loss.node)
    source = as_read_by(logits.reader, logits.node)
    fork = first(fastops._fork.default, source)
    x, stock_x = (first(operator.getitem, fork, side) for side in (0, 1))
    if may_edit(logits.reader, logits.node):
        stock_x = first(aten.clone.default, stock_x)

    of_lanes, of_classes = _split_slices(logits, logits.dim)
    x = _sliced(x, of_classes, call)
    target = labels = _target(loss, call)
    if of_lanes:
        # Ignoring the lanes that are cut off saves a copy of the others, and of their gradient.
        lanes = call(aten.select.int, x, logits.dim, 0)
        layout = {"dtype": torch.int64, "memory_format": torch.contiguous_format}
        target = call(aten.full_like.default, lanes, _ignore_index(loss), **layout)
        kept = _sliced(target, of_lanes, call)
        call(aten.copy_.default, kept, call(aten.reshape_as.default, labels, kept))
    options = *_options(loss), _product(logits.scale)
    weight = _weight(loss, call)
    result = call(fastops._cross_entropy.default, x, target, weight, logits.dim, *options)
    if of_lanes and loss.reduction == "none":
        result = call(aten.reshape_as.default, _sliced(result, of_lanes, call), labels)
        result = call(aten.clone.default, result, memory_format=torch.contiguous_format)
    result = _as_stock_gives_it(loss, result, call)

    sides = result, loss.node, source, example(loss.node).requires_grad
    with loss.node.graph.inserting_after(loss.node):
        either = loss.node.graph.call_function(fastops._either.default, sides)
    either.meta = dict(loss.node.meta)
    loss.node.replace_all_uses_with(either, lambda user: user is not either)
    logits.reader.replace_input_with(logits.node, stock_x)


def _propose_loss(match: Match) -> Proposal | None:
    if (found := _read(match)) is None:
        return None
    loss, path = found
    # These kernels have no cap, and a scale that varies between calls would cause recompiles.
    while path[-1].cap is not None or any_varies(path[-1].scale):
        path.pop()
    x = example(path[-1].node)
    check_plain(x)
    if example(loss.node).dtype not in (x.dtype, torch.float32 if x.dtype in HALVES else None):
        return None
    objection = loss_savings.to_loss(loss, path[-1])
    return Proposal(x, partial(_offer_loss, loss, path[-1]), objection, is_reported=False)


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
    rest = _target(loss, call), _weight(loss, call), *_options(loss), *_scale_and_cap(logits, call)
    result = call(fastops._linear_cross_entropy.default, x, matrix, bias, *rest)
    result = _as_stock_gives_it(loss, result, call)
    result.meta = dict(loss.node.meta)
    loss.node.replace_all_uses_with(result)
    # What stays for the sake of its sizes is dropped once the graph is functional.
    for node in (loss.node, *(logits.node for logits in path)):
        if not node.users:
            node.graph.erase_node(node)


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
    if path[-1].cap is None and any_varies(path[-1].scale):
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
        loss_backward.UNMARKED,
        loss_backward.CHECKPOINTED,
    ],
    "cross_entropy": [
        Rewrite("cross_entropy", Stage.PRE_GRAD, _PATTERNS, _propose_loss),
        loss_backward.CHOICE,
        loss_backward.FUSIBLE,
    ],
}
