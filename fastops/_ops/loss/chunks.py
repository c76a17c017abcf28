"""Computes a linear layer, its loss and their gradients, a chunk of rows at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _gpu
from ..._imports import when_imported
from ..core.arguments import opmath_dtype
from ..core.registry import define_composite
from .stats import cross_entropy_chunk_, empty_stats

# Each chunk rounds a bfloat16 sum once more. Up to this many stay within twice stock's error.
_MOST_CHUNKS = 4
# Beyond this many rows the matmuls get no faster.
_MOST_ROWS = 4096
# By device, the rows and the bytes below which a chunk spends its time on reading the weights, or
# on launches.
_LEAST = {"cpu": (256, 4 << 20), "cuda": (512, 128 << 20)}
# A GPU's fast matmuls need rows of whole 16 bytes, and are quickest on whole tiles.
_TILE = 128


class _Plan(NamedTuple):
    rows: int  # in a chunk
    sum_dtype: torch.dtype  # of the weight's gradient


def _round_up(n: int, step: int) -> int:
    return -(-n // step) * step


def gradient_dtype(dtype: torch.dtype) -> torch.dtype:
    """A gradient that is made before the loss is scaled would underflow float16."""
    return torch.float32 if dtype == torch.float16 else dtype


def _plan(x: Tensor, classes: int, sums: bool) -> _Plan:
    count, width = x.shape
    least_rows, least_bytes = _LEAST[x.device.type]
    least = max(least_rows, least_bytes // max(classes * x.itemsize, 1))
    # As few as halve the memory of the logits and the weight's gradient.
    enough = 3 if count >= 4 * width else _MOST_CHUNKS
    chunks = max(1, min(enough, -(-count // least)))
    # A float32 sum takes as much more memory as `width` rows of logits do.
    most = max(_MOST_ROWS, least)
    if sums and x.dtype == torch.bfloat16 and count <= _MOST_CHUNKS * (most + width):
        chunks = max(chunks, -(-count // (most + width)))
        return _Plan(_round_up(-(-count // chunks), _TILE), x.dtype)
    chunks = max(chunks, -(-count // most))
    return _Plan(_round_up(-(-count // chunks), _TILE), opmath_dtype(x.dtype))


def _multiply(total: Tensor, a: Tensor, b: Tensor, adds: bool) -> None:
    """Sets `total` to `a @ b`, or adds that to it. It may be float32 where they have 16 bits."""
    if total.dtype == a.dtype:
        total.addmm_(a, b, beta=int(adds))
    elif total.is_cuda and (a.dtype == torch.float16 or _gpu.capability(a.get_device()) >= (8, 0)):
        torch.addmm(total, a, b, total.dtype, beta=int(adds), out=total)
    elif a.dtype == torch.float16:  # the CPU has no such matmul, and a float16 product can overflow
        total.addmm_(a.float(), b.float(), beta=int(adds))
    else:
        (total.add_ if adds else total.copy_)(a @ b)


def _empty_results(
    x: Tensor, matrix: Tensor, needs_grad: Sequence[bool], sum_dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """The three gradients. One that is not needed has no rows."""
    rows = [
        size if w else 0
        for size, w in zip((x.size(0), *[matrix.size(0)] * 2), needs_grad, strict=True)
    ]
    return (
        x.new_empty(rows[0], x.size(1), dtype=gradient_dtype(x.dtype)),
        x.new_empty(rows[1], x.size(1), dtype=sum_dtype),
        x.new_empty(rows[2], dtype=opmath_dtype(x.dtype)),
    )


def _run_chunks(
    x: Tensor, matrix: Tensor, bias: Any, target: Tensor, weight: Any, *rest: Any
) -> tuple[Tensor, ...]:
    *options, grad_output, needs_grad = rest
    count, classes = x.size(0), matrix.size(0)
    plan = _plan(x, classes, needs_grad[1])
    if x.is_cuda and classes * x.itemsize % 16:
        # The extra logits are zero, and so is their gradient, which takes their place.
        padding = -classes % _TILE
        matrix = F.pad(matrix, (0, 0, 0, padding))
        bias = None if bias is None else F.pad(bias, (0, padding))
    for_x, for_matrix, for_bias = _empty_results(x, matrix, needs_grad, plan.sum_dtype)
    for_bias.zero_()
    if not count:
        for_matrix.zero_()

    buffer = x.new_empty(min(plan.rows, count), matrix.size(0))
    all_stats = [empty_stats(x, 0)]
    for first in range(0, count, max(plan.rows, 1)):
        rows = slice(first, first + plan.rows)
        chunk, logits = x[rows], buffer[: count - first]
        if bias is None:
            torch.mm(chunk, matrix.T, out=logits)
        else:
            torch.addmm(bias, chunk, matrix.T, out=logits)
        grad = None if grad_output is None else grad_output[rows]
        all_stats.append(
            cross_entropy_chunk_(logits[:, :classes], target[rows], weight, *options, grad)
        )
        if needs_grad[0]:
            _multiply(for_x[rows], logits, matrix, False)
        if needs_grad[1]:
            _multiply(for_matrix, logits.T, chunk, first > 0)
        if needs_grad[2]:
            for_bias += torch.ops.fastops._sum.default(logits, 0, for_bias.dtype)[0]
    buffer = logits = None  # type: ignore[assignment]  # makes room for the cast
    for_matrix = for_matrix[:classes].to(gradient_dtype(x.dtype))
    return torch.cat(all_stats, 1), for_x, for_matrix, for_bias[:classes]


def _run(
    x: Tensor, matrix: Tensor, bias: Any, target: Tensor, weight: Any, *rest: Any
) -> tuple[Tensor, ...]:
    *options, grad_output, needs_grad = rest
    ignore_index = options[0]
    # Only on the CPU can ignored rows be counted without a wait, and so left out of the matmuls.
    if x.is_cpu and (kept := (target != ignore_index).nonzero()[:, 0]).size(0) < x.size(0):
        grad_output = None if grad_output is None else grad_output[kept]
        stats, for_x, *others = _run_chunks(
            x[kept], matrix, bias, target[kept], weight, *options, grad_output, needs_grad
        )
        if needs_grad[0]:
            for_x = for_x.new_zeros(x.shape).index_copy_(0, kept, for_x)
        return stats.new_zeros(2, x.size(0)).index_copy_(1, kept, stats), for_x, *others
    if x.is_cuda and needs_grad[1]:  # or a NaN in an ignored row would reach the weight's gradient
        x = x.masked_fill((target == ignore_index)[:, None], 0)
    return _run_chunks(x, matrix, bias, target, weight, *options, grad_output, needs_grad)


def _fake(x: Tensor, matrix: Tensor, *args: Sequence[bool]) -> tuple[Tensor, ...]:
    return empty_stats(x, x.size(0)), *_empty_results(x, matrix, args[-1], gradient_dtype(x.dtype))


# The losses of `x @ matrix.T + bias`, and those gradients of the three that are needed.
linear_stats = define_composite(
    "_linear_cross_entropy_stats(Tensor x, Tensor matrix, Tensor? bias, Tensor target, "
    "Tensor? weight, int ignore_index, float smoothing, float scale, float? cap, "
    "Tensor? scale_and_cap, Tensor? grad_output, bool[3] needs_grad) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _run,
    _fake,
)


def _flops(x: Sequence[int], matrix: Sequence[int], *args: Any, **_: Any) -> int:
    return 2 * x[0] * matrix[0] * matrix[1] * (1 + sum(args[-1][:2]))


# Under a memory budget, the partitioner would otherwise take it to be free to run again.
when_imported(
    "torch.utils.flop_counter",
    lambda module: module.register_flop_formula(linear_stats.overloadpacket)(_flops),
)
