"""Reads a loss as the user wrote it, and follows its logits back towards their linear layer."""

import inspect
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ...core import user_graph
from ...core.nodes import HALF_DTYPES, are_equal, must_round
from ...core.user_graph import are_as_recorded, argument, constant, example, name, readers, varies

NO_INDEX = -(2**62)  # an `ignore_index` that ignores nothing
_PRODUCTS = ("linear", "matmul", "mm")

# Multiplications and divisions, each by a number or by a node that holds one.
Factors = tuple[tuple[Callable[[Any, Any], Any], float | Node], ...]


@dataclass(frozen=True)
class Logits:
    """A tensor from which a loss can be computed, and what lies between the two.

    Until a slice, its rows are those of the loss, in the same order.
    """

    node: Node
    dim: int
    reader: Node  # the next on the way to the loss
    is_normalised: bool = False  # it holds log-probabilities, or probabilities
    are_probs: bool = False
    scale: Factors = ()
    cap: Factors | None = None  # the loss is then that of `cap * tanh(scale * node)`
    slices: tuple[tuple[int, slice], ...] = ()  # by axis, in the order of applying


class Loss(NamedTuple):
    node: Node
    input: Logits
    target: Node
    weight: Node | None = None
    ignore_index: int | Node = NO_INDEX
    smoothing: float = 0.0
    reduction: str = "none"
    is_gather: bool = False  # and so the negative of the loss


class Linear(NamedTuple):
    x: Node
    matrix: Node
    bias: Node | None
    is_transposed: bool  # the matrix has a column for each class


def any_varies(factors: Factors | None) -> bool:
    return any(varies(number) for _, number in factors or ())


def _read_gather(node: Node) -> Loss | None:
    x, dim, index = argument(node, 0, "input"), argument(node, 1, "dim"), argument(node, 2, "index")
    if name(node) == "take_along_dim":
        dim, index = argument(node, 2, "dim"), argument(node, 1, "indices")
    if not isinstance(dim, int) or node.kwargs.get("sparse_grad") or example(x).dim() < 2:
        return None
    dim %= example(x).dim()
    one_each = [1 if d == dim else size for d, size in enumerate(example(x).shape)]
    if not are_equal(example(index).shape, one_each):
        return None
    return Loss(node, Logits(x, dim, node, is_normalised=True), index, is_gather=True)


def read_loss(node: Node) -> Loss | None:
    """None unless `node` picks one class in each of several rows."""
    if not are_as_recorded(node.graph, (node, *node.all_input_nodes)):
        return None
    if name(node) in ("gather", "take_along_dim"):
        return _read_gather(node)
    if not callable(node.target) or node.target not in (F.cross_entropy, F.nll_loss):
        return None
    call = inspect.signature(node.target).bind(*node.args, **node.kwargs)
    call.apply_defaults()
    given = call.arguments
    is_legacy = given["size_average"] is not None or given["reduce"] is not None
    if is_legacy or given["reduction"] not in ("none", "mean", "sum"):
        return None
    if example(given["input"]).dim() < 2 or example(given["target"]).is_floating_point():
        return None
    smoothing, ignored = constant(given.get("label_smoothing", 0.0)), given["ignore_index"]
    is_scalar = not isinstance(example(ignored), Tensor) or example(ignored).dim() == 0
    if smoothing is None or smoothing < 0 or not is_scalar:
        return None
    return Loss(
        node,
        Logits(given["input"], 1, node, is_normalised=node.target is F.nll_loss),
        given["target"],
        given["weight"],
        ignored if isinstance(ignored, Node) else int(ignored),
        smoothing,
        given["reduction"],
    )


def _through_copy(logits: Logits, source: Tensor) -> Logits | None:
    return logits


def _through_reshape(logits: Logits, source: Tensor) -> Logits | None:
    def around(shape: torch.Size, dim: int) -> tuple[int, int]:
        return shape[dim], math.prod(shape[dim + 1 :])

    result = example(logits.node)
    if logits.slices or result.dtype != source.dtype:
        return None
    for dim in reversed(range(source.dim())):
        if are_equal(around(source.shape, dim), around(result.shape, logits.dim)):
            return replace(logits, dim=dim)
    return None


def _through_transposition(logits: Logits, source: Tensor) -> Logits | None:
    """One that moves the classes alone. The strides show that, however it was spelled."""
    result = example(logits.node)
    for dim in range(0 if logits.slices else source.dim()):
        order = [d for d in range(source.dim()) if d != dim]
        order.insert(logits.dim, dim)
        moved = [*(source.size(d) for d in order), *(source.stride(d) for d in order)]
        if are_equal(moved, [*result.shape, *result.stride()]):
            return replace(logits, dim=dim)
    return None


def _through_slices(logits: Logits, source: Tensor) -> Logits | None:
    index = logits.node.args[1]
    parts: list[Any] = list(index) if isinstance(index, tuple) else [index]
    if sum(not isinstance(part, slice) for part in parts) != (Ellipsis in parts):
        return None
    if Ellipsis in parts:
        at = parts.index(Ellipsis)
        parts[at : at + 1] = [slice(None)] * (source.dim() - len(parts) + 1)
    cuts = [(d, p) for d, p in enumerate(parts) if isinstance(p, slice) and p != slice(None)]
    bounds = (bound for _, cut in cuts for bound in (cut.start, cut.stop, cut.step))
    if any(isinstance(example(bound), Tensor) for bound in bounds):
        return None
    return replace(logits, slices=(*cuts, *logits.slices))


def _normalises_classes(logits: Logits, source: Tensor) -> bool:
    dim = logits.node.kwargs.get("axis", argument(logits.node, 1, "dim"))
    has_all_classes = all(axis != logits.dim for axis, _ in logits.slices)
    return has_all_classes and isinstance(dim, int) and dim % source.dim() == logits.dim


def _through_log_softmax(logits: Logits, source: Tensor) -> Logits | None:
    fits = logits.is_normalised and not logits.are_probs and _normalises_classes(logits, source)
    return replace(logits, is_normalised=False) if fits else None


def _through_log(logits: Logits, source: Tensor) -> Logits | None:
    fits = logits.is_normalised and not logits.are_probs
    return replace(logits, are_probs=True) if fits else None


def _through_softmax(logits: Logits, source: Tensor) -> Logits | None:
    fits = logits.are_probs and _normalises_classes(logits, source)
    return replace(logits, is_normalised=False, are_probs=False) if fits else None


def _through_scale(logits: Logits, source: Tensor) -> Logits | None:
    node = logits.node
    if logits.is_normalised or len(node.args) != 2 or node.kwargs:
        return None
    multiplies = name(node) in ("mul", "imul")
    number: Any = node.args[0 if multiplies and example(node.args[1]) is source else 1]
    if not varies(number) and not 1e-6 <= (number := constant(number) or 0) <= 1e6:
        return None
    factor = operator.mul if multiplies else operator.truediv, number
    return replace(logits, scale=(factor, *logits.scale))


def _through_scale_in_place(logits: Logits, source: Tensor) -> Logits | None:
    """Of a product that nothing else reads, so that the edit cannot be missed."""
    edited: Any = logits.node.args[0]
    if example(edited) is not source or name(edited) not in _PRODUCTS:
        return None
    if len(readers(edited)) > 1 or user_graph.grad_mode_changes(edited, logits.node):
        return None
    return _through_scale(logits, source)


def _through_tanh(logits: Logits, source: Tensor) -> Logits | None:
    if logits.is_normalised or logits.cap is not None:
        return None
    return replace(logits, scale=(), cap=logits.scale)


_STEPS: dict[str | None, Callable[[Logits, Tensor], Logits | None]] = {
    spelling: step
    for step, spellings in {
        _through_copy: "float to type type_as contiguous clone",
        _through_reshape: "view view_as reshape reshape_as flatten unflatten squeeze unsqueeze",
        _through_transposition: "transpose permute movedim moveaxis swapaxes t",
        _through_slices: "getitem",
        _through_log_softmax: "log_softmax special_log_softmax",
        _through_log: "log",
        _through_softmax: "softmax special_softmax",
        _through_scale: "mul truediv div",
        _through_scale_in_place: "imul itruediv",
        _through_tanh: "tanh",
    }.items()
    for spelling in spellings.split()
}


_MOVES = (_through_copy, _through_reshape, _through_transposition, _through_slices)


def is_replaceable(node: Node, loss: Loss) -> bool:
    """Whether only the loss needs `node`, and the loss's gradient passes through it."""
    passes = example(node).grad_fn is not None or not user_graph.grad_mode_changes(node, loss.node)
    return passes and len(readers(node)) == 1


def _step_back(logits: Logits, loss: Loss) -> Logits | None:
    node = logits.node
    step = _STEPS.get(name(node))
    origin = next((n for n in node.all_input_nodes if isinstance(example(n), Tensor)), None)
    if step is None or origin is None or not is_replaceable(node, loss):
        return None
    is_operand = step is _through_scale or origin is argument(node, 0, "input")
    if not is_operand or not are_as_recorded(node.graph, [origin]):
        return None
    source, result = example(origin), example(node)
    widens = source.dtype in HALF_DTYPES and result.dtype == torch.float32
    if source.device != result.device or not (widens or source.dtype == result.dtype):
        return None
    if must_round(result) and step not in _MOVES:
        return None
    # A view would see an edit that comes before it is read.
    if user_graph.is_alias(source, result) and user_graph.is_edited(
        origin, after=node, until=logits.reader.prev
    ):
        return None
    earlier = step(logits, source)
    return earlier and replace(earlier, node=origin, reader=node)


def trace_back(loss: Loss) -> list[Logits]:
    """The input of the loss, and then each earlier tensor that could stand for it."""
    path = [loss.input]
    while earlier := _step_back(path[-1], loss):
        path.append(earlier)
    return path


def read_linear(logits: Logits) -> Linear | None:
    node = logits.node
    if logits.is_normalised or logits.dim != example(node).dim() - 1:
        return None
    x = argument(node, 0, "input")
    if name(node) == "linear":
        linear = Linear(x, argument(node, 1, "weight"), argument(node, 2, "bias"), False)
    elif name(node) in _PRODUCTS and len(node.args) == 2 and not node.kwargs:
        linear = Linear(x, argument(node, 1, "other"), None, True)
    else:
        return None
    if not are_as_recorded(node.graph, node.all_input_nodes):
        return None
    matrix, bias = example(linear.matrix), example(linear.bias)
    is_plain = matrix.dim() == 2 and (bias is None or are_equal(bias.shape, matrix.shape[:1]))
    return linear if is_plain else None
