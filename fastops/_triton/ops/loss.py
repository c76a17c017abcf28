"""The GPU kernels of the loss family: checks, tile sizes and launches of cross_entropy.py."""

from typing import Any

import torch
from torch import Tensor

from ..checks import check_dim, overwritten, require
from ..launcher import cdiv, empty_like
from ..layout import Layout
from ..logits.plan import logit_pass_  # noqa: F401
from ..reduce import plan, tiling
from ..reduce.tiling import Tiling, Work
from .cross_entropy import loss_op


def _forward_tiling(layout: Layout, work: Work) -> Tiling:
    if layout.has_adjacent_rows and layout.n <= 32:
        # In tiles of the statistics' shape, nothing has to pass from thread to thread.
        return Tiling(256, 1, 4, held=layout.n)
    if layout.has_adjacent_rows and layout.n <= 160 and work.itemsize == 2 and work.vector > 1:
        return Tiling(64, 8, 4, held=cdiv(layout.n, 8))  # a cache line wide
    # A row is never split, so choose as for a device that any number of rows will fill.
    work = work._replace(reduces=work.reduces and layout.has_contiguous_rows, multiprocessors=1)
    return tiling.choose(layout, work)._replace(parts=1)


def _backward_tiling(layout: Layout, work: Work) -> Tiling:
    if layout.has_contiguous_rows and layout.n > 4096:
        block = 8192 // work.itemsize
        return Tiling(1, block, 8, parts=cdiv(layout.n, block))
    return _forward_tiling(layout, work)


def _wide(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def _check(x: Tensor, dim: int, target: Tensor, weight: Tensor | None) -> None:
    check_dim(x, dim)
    fits = target.dtype == torch.int64 and target.numel() * x.size(dim) == x.numel()
    fits &= weight is None or weight.numel() == x.size(dim)
    require(fits, "the targets or the class weights do not match the logits")


def _run(
    x: Tensor,
    dim: int,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    scale: float,
    stats: Tensor,
    grad_output: Tensor | None = None,
    divisor: Tensor | None = None,
    out: Tensor | None = None,
    losses: Tensor | None = None,
) -> None:
    """Fills `losses` and `stats`, or else `out` from `stats`."""
    _check(x, dim, target, weight)
    rows, wide, forward = target.numel(), _wide(x), losses is not None
    stats = stats.contiguous()
    require(
        (stats.numel(), stats.dtype) == (2 * rows, wide)
        and (grad_output is None or (grad_output.shape, grad_output.dtype) == ((rows,), wide))
        and (divisor is None or (divisor.numel(), divisor.dtype) == (1, wide)),
        "the statistics, grad_output or its divisor does not match the logits",
    )
    if not rows:
        return
    weight = None if weight is None else weight.contiguous()
    mean = weight.mean(dtype=wide) if weight is not None and smoothing and forward else None
    op = loss_op(forward, x.element_size() > 2, smoothing > 0)
    tensors = target.contiguous(), weight, mean, grad_output, divisor, stats
    args = *tensors, ignore_index, 0 if grad_output is None else grad_output.stride(0), losses
    scalars = smoothing, scale, 0.0
    tiles = _forward_tiling if forward else _backward_tiling
    plan.run(op, dim, x if out is None else out, x, None, args, scalars, tiles)


def cross_entropy_stats(x: Tensor, dim: int, target: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    weight, ignore_index, smoothing, scale = args
    losses, stats = (x.new_empty(2, target.numel(), dtype=_wide(x)) for _ in range(2))
    _run(x, dim, target, weight, ignore_index, smoothing, scale, stats, losses=losses)
    return losses, stats


def cross_entropy_backward(x: Tensor, *args: Any) -> Tensor:
    _run(x, *args, out=(out := empty_like(x)))
    return out


def cross_entropy_backward_(x: Tensor, *args: Any) -> None:
    _run(x, *args, out=overwritten(x, x.dtype))
