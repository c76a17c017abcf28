"""The loop over a head's chunks on Hopper, for fastops/_ops/loss/chunks.py.

The rows are sorted: those with a gradient, those that need only statistics, and the rest. The
kernels read on the device where each kind ends.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..launcher import VECTOR_BYTES, cdiv
from ..ops import bias, index
from . import exps
from .matmul import DEPTH, LOGITS, InputGradient, Layer, WeightGradient, launch
from .plan import logit_pass_

_MOST_UNSTORED_ROWS = 16384
_OF_KNOWN = "log_prob", "entropy", "log_sum"  # the gradients that `_through_gradient` takes


def fits(weight: Tensor) -> bool:
    """Whether tensor descriptors can read it, and an input of its width."""
    steps = weight.data_ptr(), *(n * weight.itemsize for n in (weight.stride(0), weight.size(1)))
    return weight.stride(1) == 1 and all(step % VECTOR_BYTES == 0 < step for step in steps)


class _Loop:
    """What both kinds of loop share. chunks.py defines `rows`, `request` and `plan`."""

    def __init__(self, rows: Any, layer: Sequence[Tensor], request: Any, plan: Any) -> None:
        needs_grad = request.needs_grad
        self.total, self.needs_grad, self.step = rows.x.size(0), needs_grad, plan.rows
        live = rows.x.new_ones(self.total, dtype=torch.bool) if rows.live is None else rows.live
        trains = live & (rows.grads.any(0) if any(needs_grad) else False)
        live = live if request.has_stats else trains
        rowptr, order = index.index_to_csr(2 - trains.int() - live.int(), 3, False, None)
        self.counts, self.order = rowptr[1:3], order
        self.trained, self.live = self.counts.unbind()
        self.rows = rows._replace(live=live).take(order)
        # A NaN in a row that is not live must not reach the weight's gradient.
        self.x = self.rows.x.contiguous().masked_fill_(~self.rows.live[:, None], 0)
        self._layer, self._sum_dtype = layer, plan.sum_dtype
        self.for_x = self.x.new_empty(self.total if needs_grad[0] else 0, self.x.size(1))

    def start(self, rows: int, x_of_weight: Any) -> None:
        self.student = Layer(self.x, *self._layer, rows=rows)
        self._of_input = InputGradient(self.student) if self.needs_grad[0] else None
        self.of_weight = (
            WeightGradient(self.student, x_of_weight, self._sum_dtype)
            if self.needs_grad[1]
            else None
        )

    def multiply(self, first: int, x_first: int, of_exps: Sequence[Any] = (None,) * 3) -> None:
        if self._of_input:
            self._of_input(self.trained, first)
            parts, weight = self._of_input.parts, self.student.weight
            tensors = parts, self.trained, self.order, self.for_x, weight, *of_exps
            sizes = {"splits": parts.size(0), "width": parts.size(2), "stride": weight.stride(0)}
            length = min(self.step, self.total - first)
            launch(exps.finish_input_gradient, length, tensors, first, self.step, **sizes)
        if self.of_weight:
            self.of_weight(self.trained, first, x_first)

    def results(self, table: Tensor, argmax: Tensor, for_bias: Tensor) -> list[Tensor]:
        total = self.of_weight.total if self.of_weight else self.for_x[:0].clone()
        self.student = self._of_input = self.of_weight = None  # makes room for the cast
        table, argmax = (
            torch.empty_like(t).index_copy_(-1, self.order, t) if t.numel() else t
            for t in (table, argmax)
        )
        return [table, argmax, self.for_x, total.to(self.x.dtype), for_bias]


def _through_logits(
    loop: _Loop, teacher_layer: Any, request: Any, table: Tensor, argmax: Tensor
) -> Tensor:
    """Returns the gradient of the bias."""
    loop.start(loop.step, loop.x)
    classes, needs_grad = loop.student.weight.size(0), request.needs_grad
    teacher = teacher_layer and Layer(loop.rows.other.contiguous(), *teacher_layer, rows=loop.step)
    for_bias = table.new_zeros(classes if needs_grad[2] else 0)
    for first in range(0, loop.total, loop.step):
        span, length = slice(first, first + loop.step), min(loop.step, loop.total - first)
        logits = loop.student.logits(loop.live, first)[:length]
        other = teacher.logits(loop.live, first)[:length] if teacher else None
        rest = request.on_chunk(loop.rows, span, table, argmax, logits if any(needs_grad) else None)
        logit_pass_(logits, other, classes, *rest, needs_grad[2])
        if length < loop.step:  # the weight's gradient reads on to the end of a step
            loop.student.buffer[length : length + DEPTH].zero_()
        loop.multiply(first, first)
        if needs_grad[2]:
            for_bias += bias.sum(logits, 0, for_bias.dtype)[0]
    return for_bias


def _through_exps(loop: _Loop, layer: Sequence[Tensor], log_probs: Tensor, scale: float) -> None:
    (weight, *own_bias), x, trains = layer, loop.x, any(loop.needs_grad)
    if not trains:  # then no logits are stored
        loop.step = min(cdiv(loop.total, LOGITS.rows) * LOGITS.rows, _MOST_UNSTORED_ROWS)
    (classes, width), chunks = weight.shape, cdiv(loop.total, loop.step)
    scaled_x = x.new_empty(loop.step, width) if loop.needs_grad[1] else None
    loop.start(loop.step if trains else LOGITS.rows, scaled_x)
    picks = (loop.rows.spikes if loop.rows.picks is None else loop.rows.picks).contiguous()
    spikes = loop.rows.spikes.contiguous() if trains else picks
    grads = loop.rows.grads.contiguous() if trains else None
    shifts, picked, peaks, factors, of_spikes = log_probs.new_empty(5, cdiv(loop.total, 16) * 16)
    labels = x.new_empty(loop.total, dtype=torch.int32)
    overflowed = x.new_zeros(chunks, dtype=torch.int32)
    sums = log_probs.new_empty(cdiv(classes, LOGITS.columns), loop.step)
    in_base_2, exponents = scale * math.log2(math.e), (shifts, picked, peaks)

    given = x, weight, own_bias[0].contiguous() if own_bias else None, loop.live, picks, spikes
    sizes = {"classes": classes, "width": width, "stride": weight.stride(0)}
    launch(exps.find_shifts, loop.total, (*given, labels, *exponents), in_base_2, warps=2, **sizes)
    of_rows = x, loop.counts, sums, *exponents, grads, log_probs, factors, of_spikes, scaled_x
    for first, flag in zip(range(0, loop.total, loop.step), overflowed, strict=True):
        of_chunk = loop.live, labels, shifts, peaks, flag, sums
        loop.student.exps(of_chunk, in_base_2, first, loop.step, trains)
        numbers, programs = (scale, first, loop.step, loop.total), cdiv(loop.step, exps.ROWS)
        launch(exps.normalise, programs, of_rows, *numbers, tiles=len(sums), width=width)
        loop.multiply(first, 0, (labels, factors, of_spikes))
    if loop.of_weight:
        total, operands = loop.of_weight.total, [x, of_spikes[: loop.total, None].expand_as(x)]
        csr = index.index_to_csr(labels.where(loop.rows.live, -1), classes, False, -1)
        index.segment_reduce_(
            operands, [], "edge 0;edge 1;mul 0 1", 0, *csr, "sum", total.dtype, total
        )


def _through_gradient(loop: _Loop, scale: float) -> None:
    """With the statistics known, the first matmul stores the gradient, and no pass is left."""
    _, entropy, row_max, log_sum = loop.rows.known
    of_log_prob, of_entropy, of_log_sum = loop.rows.grads * scale
    # A row without a finite max has no softmax.
    inverse = torch.exp(row_max - row_max - log_sum)
    base = (of_log_sum - of_log_prob + of_entropy * (log_sum - entropy)) * inverse
    terms = torch.stack([row_max, base, of_entropy * inverse * -math.log(2), of_log_prob], 1)
    of_rows = loop.trained, loop.rows.spikes.contiguous(), terms
    loop.start(loop.step, loop.x)
    for first in range(0, loop.total, loop.step):
        loop.student.gradient(of_rows, scale * math.log2(math.e), first)
        loop.multiply(first, first)


def run(
    rows: Any, layers: Any, request: Any, plan: Any, table: Tensor, argmax: Tensor
) -> list[Tensor]:
    """`table` and `argmax` are scratch in the shape of the results."""
    numbers, factors, names, finds_argmax, grad_names, needs_grad = request
    loop = _Loop(rows, layers[0], request, plan)
    is_unscaled = factors is None and tuple(numbers[:2]) == (1, 0)
    wanted = {names, grad_names if any(needs_grad) else ""} - {""}
    if is_unscaled and wanted == {"log_prob"} and not (finds_argmax or needs_grad[2]):
        _through_exps(loop, layers[0], table if names else table.new_empty(loop.total), numbers[4])
        return loop.results(table, argmax, table.new_empty(0))
    is_known = rows.known is not None and tuple(grad_names.split()) == _OF_KNOWN
    if is_unscaled and is_known and not (request.has_stats or needs_grad[2]):
        _through_gradient(loop, numbers[4])
        return loop.results(table, argmax, table.new_empty(0))
    return loop.results(table, argmax, _through_logits(loop, layers[1], request, table, argmax))
