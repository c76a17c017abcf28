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
from .stats import GRADS, NO_GRADIENT, ROWS, Numbers, as_rows, empty_stats, logit_pass_

# Each chunk rounds a bfloat16 sum once more. Up to this many stay within twice stock's error.
_MOST_CHUNKS = 4
# Beyond this many rows the matmuls get no faster.
_MOST_ROWS = 4096
# By device, the rows and the bytes below which a chunk spends its time on reading the weights, or
# on launches.
_LEAST = {"cpu": (128, 4 << 20), "cuda": (512, 128 << 20)}
# In one matmul. On fewer, our own would take the host longer to launch than they take to run.
_LEAST_PRODUCTS = 5e11

TOKEN_STATS = "log_prob entropy max log_sum"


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
    known: Tensor | None = None

    def take(self, rows: Tensor) -> "_Rows":
        matrices: Any = (t if t is None else t[rows] for t in self[:2])
        return _Rows(*matrices, *(t if t is None else t[..., rows] for t in self[2:]))


class _Request(NamedTuple):
    """The arguments of `_head_stats` that are the same for every row."""

    numbers: Sequence[float]
    factors: Tensor | None
    names: str
    finds_argmax: bool
    grad_names: str
    needs_grad: Sequence[bool]  # the input, the weight and the bias

    @property
    def has_stats(self) -> bool:
        return bool(self.names) or self.finds_argmax

    def on_chunk(
        self, rows: _Rows, span: slice, table: Tensor, argmax: Tensor, out: Tensor | None
    ) -> tuple[Any, ...]:
        """The arguments of `_logit_pass_` from `numbers` to `out`."""
        share, live, picks, grads, spikes = (t if t is None else t[..., span] for t in rows[2:7])
        stats = self.names, picks, table[:, span], argmax[span] if self.finds_argmax else None, True
        gradient = NO_GRADIENT if out is None else (self.grad_names, grads, spikes, out)
        return self.numbers, self.factors, share, live, *stats, *gradient


# The weight and any bias of the student's layer, and of any teacher's.
_Layers = tuple[Sequence[Tensor], Sequence[Tensor]]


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


def _run_chunks(rows: _Rows, trained: int, layers: _Layers, request: _Request) -> list[Tensor]:
    """Only the first `trained` rows have a gradient."""
    count, classes, needs_grad = rows.x.size(0), layers[0][0].size(0), request.needs_grad
    plan = _plan(rows.x, count, classes, needs_grad[1])
    student: Any
    other: Any
    student, teacher = (
        Layer(*layer, rows=min(plan.rows, count)) if layer else None for layer in layers
    )
    table, argmax = empty_stats(rows.x, request.names, request.finds_argmax)
    gradients = _empty_gradients(rows.x[:trained], student.matrix, needs_grad, plan.sum_dtype)
    for_x, for_matrix, for_bias = gradients
    if needs_grad[2]:
        for_bias.zero_()
    if not trained:
        for_matrix.zero_()

    for first in range(0, count, max(plan.rows, 1)):
        span, length = slice(first, first + plan.rows), min(trained - first, plan.rows)
        logits = out = None  # makes room
        x, other = rows.x[span], rows.other if rows.other is None else rows.other[span]
        logits, other = student(x), teacher(other) if teacher else other
        out = logits if length > 0 else None
        logit_pass_(logits, other, classes, *request.on_chunk(rows, span, table, argmax, out), True)
        if out is None:
            continue
        if length < x.size(0):
            out, x = out[:length], x[:length]
        if needs_grad[0]:
            multiply(for_x[span], out, student.matrix, False)
        if needs_grad[1]:
            multiply(for_matrix, out.T, x, first > 0)
        if needs_grad[2]:
            for_bias += torch.ops.fastops._sum.default(out, 0, for_bias.dtype)[0]
    student = teacher = logits = other = out = None  # makes room for the cast
    for_matrix = for_matrix[:classes].to(gradient_dtype(rows.x.dtype))
    return [table, argmax, for_x, for_matrix, for_bias[:classes]]


def _run_every_row(rows: _Rows, layers: _Layers, request: _Request) -> list[Tensor]:
    # A NaN in a row that is not live must not reach the weight's gradient.
    if request.needs_grad[1] and rows.live is not None:
        rows = rows._replace(x=rows.x.where(rows.live[:, None], 0))
    return _run_chunks(rows, rows.x.size(0) * any(request.needs_grad), layers, request)


def _run_some_rows(rows: _Rows, layers: _Layers, request: _Request) -> list[Tensor]:
    """Leaves out of the matmuls the rows that need no statistics, or no gradient."""
    given = None if layers[1] else rows.other
    if given is not None and given.stride(0):  # logits or weights, which would have to be copied
        return _run_every_row(rows, layers, request)
    count = rows.x.size(0)
    live = rows.x.new_ones(count, dtype=torch.bool) if rows.live is None else rows.live
    trains = live & (False if rows.grads is None else rows.grads.any(0))
    trained, others = trains.nonzero()[:, 0], (live & ~trains).nonzero()[:, 0]
    order = torch.cat([trained, others]) if request.has_stats else trained
    if order.size(0) == count and trained.size(0) in (0, count):
        return _run_every_row(rows, layers, request)

    some = rows._replace(other=rows.other if layers[1] else None, live=None).take(order)
    if given is not None:  # one row that stands for all
        some = some._replace(other=given[: order.size(0)])
    table, argmax, for_x, *sums = _run_chunks(some, trained.size(0), layers, request)
    table = table.new_zeros(table.size(0), count).index_copy_(1, order, table)
    if request.finds_argmax:
        argmax = argmax.new_zeros(count).index_copy_(0, order, argmax)
    if request.needs_grad[0]:
        for_x = for_x.new_zeros(rows.x.shape).index_copy_(0, trained, for_x)
    return [table, argmax, for_x, *sums]


def _has_own_matmuls(x: Tensor, classes: int) -> bool:
    is_hopper = x.is_cuda and _gpu.capability(x.get_device())[0] == 9
    return is_hopper and x.dtype == torch.bfloat16 and x.numel() * classes >= _LEAST_PRODUCTS


def _can_count_on_device(rows: _Rows, layers: _Layers) -> bool:
    is_given = rows.other is not None and not layers[1]
    if is_given or not _has_own_matmuls(rows.x, layers[0][0].size(0)):
        return False
    from ..._triton.logits import head  # a machine with no GPU may have no Triton

    weights = [layer[0] for layer in layers if layer]
    return all(head.fits(weight) and weight.dtype == rows.x.dtype for weight in weights)


def _run_counting_on_device(rows: _Rows, layers: _Layers, request: _Request) -> list[Tensor]:
    from ..._triton.logits import head

    plan = _plan(rows.x, rows.x.size(0), layers[0][0].size(0), request.needs_grad[1])
    table, argmax = empty_stats(rows.x, request.names, request.finds_argmax)
    return head.run(rows, layers, request, plan, table, argmax)


def _run(*args: Any) -> tuple[Tensor, ...]:
    layer, other = ([t for t in part if t is not None] for part in (args[:3], args[3:6]))
    numbers, factors, share, live, known, names, picks, finds_argmax, *of_gradient = args[6:]
    grad_names, grads, spikes, needs_grad = of_gradient
    x, layers, scale = layer[0], (layer[1:], other[1:]), None
    given = as_rows(other[0], x.size(0)) if len(other) == 1 else next(iter(other), None)
    rows = _Rows(x, given, share, live, picks, grads, spikes, known)
    if x.dtype == torch.float16 and any(needs_grad) and x.size(0):
        classes = layer[1].size(0)
        scale = gradient_scale(grad_names, grads, given, classes, Numbers(*numbers), factors)
        rows = rows._replace(grads=grads * scale)
    request = _Request(numbers, factors, names, finds_argmax, grad_names, needs_grad)
    if _can_count_on_device(rows, layers):
        results = _run_counting_on_device(rows, layers, request)
    elif x.is_cpu:
        results = _run_some_rows(rows, layers, request)
    else:  # counting the rows would wait for the GPU
        results = _run_every_row(rows, layers, request)
    if scale is not None:
        for gradient in results[2:]:
            gradient.div_(scale)
    return tuple(results)


def _fake(x: Tensor, matrix: Tensor, *args: Any) -> tuple[Tensor, ...]:
    names, _, finds_argmax, *_, needs_grad = args[9:]
    gradients = _empty_gradients(x, matrix, needs_grad, gradient_dtype(x.dtype))
    return *empty_stats(x, names, finds_argmax), *gradients


# `other` is a teacher's input, or without a matrix is as `_logit_pass_` takes it. The op
# gives the table, the argmax, and those gradients of the first layer that are needed. `known` may
# be the table of TOKEN_STATS that these very tensors gave before, which can save a pass.
head_stats = define_composite(
    "_head_stats(Tensor x, Tensor matrix, Tensor? bias, Tensor? other, Tensor? other_matrix, "
    f"Tensor? other_bias, {ROWS}, Tensor? known, str names, Tensor? picks, "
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
