"""Makes a layer's logits, their statistics and its gradients, a chunk of rows at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _gpu
from ..._imports import when_imported
from ..core.arguments import opmath_dtype
from ..core.registry import define_composite
from .float16 import gradient_scale
from .matmuls import TILE, Layer, multiply
from .stats import GRADS, ROWS, Numbers, as_rows, empty_stats, logit_pass_

# Each chunk rounds a bfloat16 sum once more. Up to this many stay within twice stock's error.
_MOST_CHUNKS = 4
# Beyond this many rows the matmuls get no faster.
_MOST_ROWS = 4096
# By device, the rows and the bytes below which a chunk spends its time on reading the weights, or
# on launches.
_LEAST = {"cpu": (128, 4 << 20), "cuda": (512, 128 << 20)}
# In one matmul. On fewer, our own would take the host longer to launch than they take to run.
_LEAST_PRODUCTS = 5e11


class _Plan(NamedTuple):
    rows: int  # in a chunk
    sum_dtype: torch.dtype  # of the weight's gradient


class _Rows(NamedTuple):
    """The tensors that have something for each row. Tables have them along their last axis."""

    x: Any
    other: Any  # a teacher's input or logits, or weights
    share: Tensor | None
    live: Tensor | None
    picks: Tensor | None
    grads: Tensor | None
    spikes: Tensor | None

    def __call__(self, rows: slice | Tensor) -> "_Rows":
        matrices: Any = (t if t is None else t[rows] for t in self[:2])
        return _Rows(*matrices, *(t if t is None else t[..., rows] for t in self[2:]))


def _round_up(n: int, step: int) -> int:
    return -(-n // step) * step


def gradient_dtype(dtype: torch.dtype) -> torch.dtype:
    """A gradient that is made before the loss is scaled would underflow float16."""
    return torch.float32 if dtype == torch.float16 else dtype


def _plan(x: Tensor, count: int, classes: int, sums: bool) -> _Plan:
    width = x.size(1)
    least_rows, least_bytes = _LEAST[x.device.type]
    least = max(least_rows, least_bytes // max(classes * x.itemsize, 1))
    chunks = max(1, min(_MOST_CHUNKS, -(-count // least)))
    # A float32 sum takes as much more memory as `width` rows of logits do.
    most = max(_MOST_ROWS, least)
    if sums and x.dtype == torch.bfloat16 and count <= _MOST_CHUNKS * (most + width):
        return _Plan(_round_up(-(-count // chunks), TILE), x.dtype)
    chunks = max(chunks, -(-count // most))
    return _Plan(_round_up(-(-count // chunks), TILE), opmath_dtype(x.dtype))


def _empty_gradients(
    x: Tensor, matrix: Tensor, needs_grad: Sequence[bool], sum_dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """One that is not needed has no rows."""
    sizes = x.size(0), matrix.size(0), matrix.size(0)
    rows = [size if is_needed else 0 for size, is_needed in zip(sizes, needs_grad, strict=True)]
    return (
        x.new_empty(rows[0], x.size(1), dtype=gradient_dtype(x.dtype)),
        x.new_empty(rows[1], x.size(1), dtype=sum_dtype),
        x.new_empty(rows[2], dtype=opmath_dtype(x.dtype)),
    )


def _run_chunks(
    rows: _Rows, trained: int, layers: Sequence[Sequence[Tensor]], *args: Any
) -> list[Tensor]:
    """Only the first `trained` rows have a gradient. `layers` are the tensors after each input."""
    numbers, factors, names, finds_argmax, grad_names, needs_grad = args
    count, classes = rows.x.size(0), layers[0][0].size(0)
    plan = _plan(rows.x, count, classes, needs_grad[1])
    student: Any
    student, teacher = (
        Layer(*layer, rows=min(plan.rows, count)) if layer else None for layer in layers
    )
    table, argmax = empty_stats(rows.x, names, finds_argmax)
    gradients = _empty_gradients(rows.x[:trained], student.matrix, needs_grad, plan.sum_dtype)
    for_x, for_matrix, for_bias = gradients
    for_bias.zero_()
    if not trained:
        for_matrix.zero_()

    for first in range(0, count, max(plan.rows, 1)):
        span = slice(first, first + plan.rows)
        chunk, length = rows(span), min(trained - first, plan.rows)
        logits = other = grads = None  # makes room
        logits = student(chunk.x)
        other = teacher(chunk.other) if teacher else chunk.other
        wanted = names, chunk.picks, table[:, span], argmax[span] if finds_argmax else None, True
        grads = (grad_names, chunk.grads, chunk.spikes, logits) if length > 0 else ("", *[None] * 3)
        common = classes, numbers, factors, chunk.share, chunk.live
        logit_pass_(logits, other, *common, *wanted, *grads, True)
        if length <= 0:
            continue
        logits = logits[:length]
        if needs_grad[0]:
            multiply(for_x[span], logits, student.matrix, False)
        if needs_grad[1]:
            multiply(for_matrix, logits.T, chunk.x[:length], first > 0)
        if needs_grad[2]:
            for_bias += torch.ops.fastops._sum.default(logits, 0, for_bias.dtype)[0]
    student = teacher = logits = other = None  # makes room for the cast
    return [
        table,
        argmax,
        for_x,
        for_matrix[:classes].to(gradient_dtype(rows.x.dtype)),
        for_bias[:classes],
    ]


def _run_some_rows(rows: _Rows, layers: Any, *args: Any) -> list[Tensor]:
    """Leaves out of the matmuls the rows that need no statistics, or no gradient."""
    count, (_, _, names, finds_argmax, _, needs_grad) = rows.x.size(0), args
    live = rows.x.new_ones(count, dtype=torch.bool) if rows.live is None else rows.live
    trains = live & (False if rows.grads is None else rows.grads.any(0))
    trained, others = trains.nonzero()[:, 0], (live & ~trains).nonzero()[:, 0]
    order = torch.cat([trained, others]) if names or finds_argmax else trained
    is_whole = order.size(0) == count and trained.size(0) in (0, count)
    # Given logits or weights would have to be copied.
    if is_whole or (rows.other is not None and not layers[1] and rows.other.stride(0)):
        return _run_every_row(rows, layers, *args)
    shared = rows.other is not None and not layers[1]
    some = (
        rows._replace(other=None, live=None)(order) if shared else rows._replace(live=None)(order)
    )
    some = some._replace(other=rows.other[: order.size(0)]) if shared else some
    table, argmax, for_x, *sums = _run_chunks(some, trained.size(0), layers, *args)
    return [
        table.new_zeros(table.size(0), count).index_copy_(1, order, table),
        argmax.new_zeros(count).index_copy_(0, order, argmax) if finds_argmax else argmax,
        for_x.new_zeros(rows.x.shape).index_copy_(0, trained, for_x) if needs_grad[0] else for_x,
        *sums,
    ]


def _run_every_row(rows: _Rows, layers: Any, *args: Any) -> list[Tensor]:
    needs_grad = args[-1]
    if needs_grad[1] and rows.live is not None:  # or a NaN there would reach the weight's gradient
        rows = rows._replace(x=rows.x.where(rows.live[:, None], 0))
    return _run_chunks(rows, rows.x.size(0) * any(needs_grad), layers, *args)


def _has_own_matmuls(x: Tensor, classes: int) -> bool:
    is_hopper = x.is_cuda and _gpu.capability(x.get_device())[0] == 9
    return is_hopper and x.dtype == torch.bfloat16 and x.numel() * classes >= _LEAST_PRODUCTS


def _can_count_on_device(rows: _Rows, layers: Any) -> bool:
    is_given = rows.other is not None and not layers[1]
    if is_given or not _has_own_matmuls(rows.x, layers[0][0].size(0)):
        return False
    from ..._triton.logits import head  # a machine with no GPU may have no Triton

    weights = [layer[0] for layer in layers if layer]
    return all(head.fits(weight) and weight.dtype == rows.x.dtype for weight in weights)


def _run_counting_on_device(rows: _Rows, layers: Any, *args: Any) -> list[Tensor]:
    from ..._triton.logits import head

    _, _, names, finds_argmax, _, needs_grad = args
    plan = _plan(rows.x, rows.x.size(0), layers[0][0].size(0), needs_grad[1])
    return head.run(rows, layers, plan, *empty_stats(rows.x, names, finds_argmax), *args)


def _run(*args: Any) -> tuple[Tensor, ...]:
    layer, other = ([t for t in part if t is not None] for part in (args[:3], args[3:6]))
    numbers, factors, share, live, names, picks, finds_argmax, *of_gradient = args[6:]
    grad_names, grads, spikes, needs_grad = of_gradient
    x, layers, scale = layer[0], (layer[1:], other[1:]), None
    given = as_rows(other[0], x.size(0)) if len(other) == 1 else next(iter(other), None)
    rows = _Rows(x, given, share, live, picks, grads, spikes)
    if x.dtype == torch.float16 and any(needs_grad) and x.size(0):
        classes = layer[1].size(0)
        scale = gradient_scale(grad_names, grads, given, classes, Numbers(*numbers), factors)
        rows = rows._replace(grads=grads * scale)
    run = (
        _run_counting_on_device
        if _can_count_on_device(rows, layers)
        else _run_some_rows
        if x.is_cpu
        else _run_every_row
    )
    options = numbers, factors, names, finds_argmax, grad_names, needs_grad
    results = run(rows, layers, *options)
    if scale is not None:
        for gradient in results[2:]:
            gradient.div_(scale)
    return tuple(results)


def _fake(x: Tensor, matrix: Tensor, *args: Any) -> tuple[Tensor, ...]:
    names, _, finds_argmax, *_, needs_grad = args[8:]
    gradients = _empty_gradients(x, matrix, needs_grad, gradient_dtype(x.dtype))
    return *empty_stats(x, names, finds_argmax), *gradients


# `other` is a teacher's input, or without a matrix is as `_logit_pass_` takes it. The op
# gives the table, the argmax, and those gradients of the first layer that are needed.
head_stats = define_composite(
    "_head_stats(Tensor x, Tensor matrix, Tensor? bias, Tensor? other, Tensor? other_matrix, "
    f"Tensor? other_bias, {ROWS}, str names, Tensor? picks, "
    f"bool finds_argmax, {GRADS}, bool[3] needs_grad) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run,
    _fake,
    torch.Tag.flexible_layout,
)


def _flops(x: Sequence[int], matrix: Sequence[int], *args: Any, **_: Any) -> int:
    teacher_width = args[2][1] if args[2] else 0
    return 2 * x[0] * matrix[0] * (matrix[1] * (1 + sum(args[-1][:2])) + teacher_width)


# Under a memory budget, the partitioner would otherwise take it to be free to run again.
when_imported(
    "torch.utils.flop_counter",
    lambda module: module.register_flop_formula(head_stats.overloadpacket)(_flops),
)
