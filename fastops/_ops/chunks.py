"""A linear layer, its loss and their gradients, a chunk of rows at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .arguments import math_dtype
from .losses import score_rows_
from .registry import define_composite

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
    return _Plan(_round_up(-(-count // chunks), _TILE), math_dtype(x.dtype))


def _multiply(total: Tensor, a: Tensor, b: Tensor, adds: bool) -> None:
    """Sets `total` to `a @ b`, or adds that to it. It may be float32 where they have 16 bits."""
    if total.dtype == a.dtype:
        total.addmm_(a, b, beta=int(adds))
    elif total.is_cuda:
        torch.addmm(total, a, b, total.dtype, beta=int(adds), out=total)
    elif a.dtype == torch.float16:  # the CPU has no such matmul, and a float16 product can overflow
        total.addmm_(a.float(), b.float(), beta=int(adds))
    else:
        (total.add_ if adds else total.copy_)(a @ b)


def _empty_results(
    x: Tensor, matrix: Tensor, wanted: Sequence[bool], sum_dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """The three gradients. One that is not wanted has no rows."""
    rows = [
        size if w else 0 for size, w in zip((x.size(0), *[matrix.size(0)] * 2), wanted, strict=True)
    ]
    return (
        x.new_empty(rows[0], x.size(1), dtype=gradient_dtype(x.dtype)),
        x.new_empty(rows[1], x.size(1), dtype=sum_dtype),
        x.new_empty(rows[2], dtype=math_dtype(x.dtype)),
    )


def _score_chunks(
    x: Tensor,
    matrix: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    options: Sequence[float | Tensor | None],
    upstream: Tensor | None,
    wanted: Sequence[bool],
) -> tuple[Tensor, ...]:
    count, classes = x.size(0), matrix.size(0)
    plan = _plan(x, classes, wanted[1])
    if x.is_cuda and classes * x.itemsize % 16:
        # The extra logits are zero, and so is their gradient, which takes their place.
        padding = -classes % _TILE
        matrix = F.pad(matrix, (0, 0, 0, padding))
        bias = None if bias is None else F.pad(bias, (0, padding))
    for_x, for_matrix, for_bias = _empty_results(x, matrix, wanted, plan.sum_dtype)
    for_bias.zero_()
    if not count:
        for_matrix.zero_()

    buffer = x.new_empty(min(plan.rows, count), matrix.size(0))
    tables = [x.new_empty(4, 0, dtype=math_dtype(x.dtype))]
    for first in range(0, count, max(plan.rows, 1)):
        rows = slice(first, first + plan.rows)
        chunk, logits = x[rows], buffer[: count - first]
        if bias is None:
            torch.mm(chunk, matrix.T, out=logits)
        else:
            torch.addmm(bias, chunk, matrix.T, out=logits)
        grad = None if upstream is None else upstream[rows]
        tables.append(score_rows_(logits[:, :classes], target[rows], weight, *options, grad))
        if wanted[0]:
            _multiply(for_x[rows], logits, matrix, False)
        if wanted[1]:
            _multiply(for_matrix, logits.T, chunk, first > 0)
        if wanted[2]:
            for_bias += torch.ops.fastops._bias_grad.default(logits, 0, for_bias.dtype)[0]
    buffer = logits = None  # type: ignore[assignment]  # makes room for the cast
    for_matrix = for_matrix[:classes].to(gradient_dtype(x.dtype))
    return torch.cat(tables, 1), for_x, for_matrix, for_bias[:classes]


def _run(
    x: Tensor,
    matrix: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    scale: float,
    cap: float | None,
    scale_and_cap: Tensor | None,
    upstream: Tensor | None,
    wanted: Sequence[bool],
) -> tuple[Tensor, ...]:
    options = ignore_index, smoothing, scale, cap, scale_and_cap
    # Only on the CPU can ignored rows be counted without a wait, and so left out of the matmuls.
    if x.is_cpu and (kept := (target != ignore_index).nonzero()[:, 0]).size(0) < x.size(0):
        upstream = None if upstream is None else upstream[kept]
        table, for_x, *rest = _score_chunks(
            x[kept], matrix, bias, target[kept], weight, options, upstream, wanted
        )
        if wanted[0]:
            for_x = for_x.new_zeros(x.shape).index_copy_(0, kept, for_x)
        return table.new_zeros(4, x.size(0)).index_copy_(1, kept, table), for_x, *rest
    if x.is_cuda and wanted[1]:  # or a NaN in an ignored row would reach the weight's gradient
        x = x.masked_fill((target == ignore_index)[:, None], 0)
    return _score_chunks(x, matrix, bias, target, weight, options, upstream, wanted)


def _fake(x: Tensor, matrix: Tensor, *args: Sequence[bool]) -> tuple[Tensor, ...]:
    table = x.new_empty(4, x.size(0), dtype=math_dtype(x.dtype))
    return table, *_empty_results(x, matrix, args[-1], gradient_dtype(x.dtype))


# The table of `x @ matrix.T + bias`, and those gradients of the three that are wanted.
score_linear = define_composite(
    "_score_linear(Tensor x, Tensor matrix, Tensor? bias, Tensor target, Tensor? weight, "
    "int ignore_index, float smoothing, float scale, float? cap, Tensor? scale_and_cap, "
    "Tensor? upstream, bool[3] wanted) -> (Tensor, Tensor, Tensor, Tensor)",
    _run,
    _fake,
)
