"""The kernels of the loss family: plans and launches of the one in `scores.py`."""

import functools
import math

import torch
from torch import Tensor
from triton import cdiv

from . import tiling
from .checks import check_dim, require
from .indices import bind
from .launcher import VECTOR_BYTES, Launch
from .layout import Layout, fold
from .reduction_plan import choose_walk, empty_like, tile_arguments
from .scores import score_lanes


def _tiling(
    layout: Layout, itemsize: int, vector: int, scores: bool, writes: bool
) -> tiling.Tiling:
    if not scores and layout.is_rows and layout.n > 4096:
        block = 8192 // itemsize
        return tiling.Tiling(1, block, 8, parts=cdiv(layout.n, block))
    if layout.is_columns and layout.n <= 32:
        # In tiles of the table's shape, nothing has to pass from thread to thread.
        return tiling.Tiling(256, 1, 4, held=layout.n)
    if layout.is_columns and layout.n <= 160 and itemsize == 2 and vector > 1:
        return tiling.Tiling(64, 8, 4, held=cdiv(layout.n, 8))  # a cache line wide
    # As for a device that any number of lanes will fill: a loss is scored by one program.
    work = tiling.Work(itemsize, vector, 1, not writes, True, multiprocessors=1)
    tile = tiling.choose(layout, work._replace(reduces=work.reduces and layout.is_rows))
    return tile._replace(parts=1)


@functools.lru_cache(maxsize=4096)
def _plan(
    shape: torch.Size,
    dim: int,
    strides: tuple[tuple[int, ...], tuple[int, ...]],  # of x and of its gradient
    dtypes: tuple[torch.dtype, torch.dtype | None],  # of x and of the class weights
    misalignment: int,
    ignore_index: int,
    upstream_step: int | None,  # None if no gradient is written
    divides: bool,
    scores: bool,
    smooths: bool,
    caps: bool,
    varies: bool,  # the scale and the cap are read from memory
    device: int,
) -> Launch | None:
    layout = fold(shape, dim, strides)
    if layout is None:
        return None
    itemsize = dtypes[0].itemsize
    walk = choose_walk(layout, 1 if misalignment else VECTOR_BYTES // itemsize, itemsize)
    n = max(layout.n, 1)
    tile = _tiling(layout._replace(n=n), itemsize, walk.vector, scores, upstream_step is not None)
    step = max(tile.held, 1) * tile.block
    part_length = cdiv(n, tile.parts * step) * step
    parts = cdiv(n, part_length)
    arguments = tile_arguments(walk, tile, parts, part_length) | {
        "ignore_index": ignore_index,
        "upstream_step": upstream_step,
        "SCORES": scores,
        "SMOOTHS": smooths,
        "CAPS": caps,
    }
    return bind(score_lanes, cdiv(layout.lanes, tile.lanes) * parts, tile.warps, device, arguments)


def _check(
    x: Tensor, dim: int, target: Tensor, weight: Tensor | None, *others: Tensor | None
) -> None:
    table, upstream, divisor, scale_and_cap = others
    lanes, wide = target.numel(), torch.promote_types(x.dtype, torch.float32)
    check_dim(x, dim)
    require(
        target.dtype == torch.int64
        and (lanes * x.size(dim) == x.numel())
        and (weight is None or weight.numel() == x.size(dim)),
        "the targets or the class weights do not match the logits",
    )
    require(
        (table is None or (table.numel(), table.dtype) == (4 * lanes, wide))
        and (upstream is None or (upstream.shape, upstream.dtype) == ((lanes,), wide))
        and (divisor is None or (divisor.numel(), divisor.dtype) == (1, wide)),
        "the table, the upstream gradient or its divisor does not match the logits",
    )
    require(
        scale_and_cap is None
        or (scale_and_cap.shape, scale_and_cap.stride(), scale_and_cap.dtype)
        == ((2,), (1,), torch.float64),
        "scale_and_cap must hold two float64 numbers",
    )


def _run(
    x: Tensor,
    dim: int,
    target: Tensor,
    weight: Tensor | None,
    options: tuple[int, float, float, float | None, Tensor | None],
    table: Tensor | None = None,
    upstream: Tensor | None = None,
    divisor: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Returns the table, which it makes unless it is given."""
    ignore_index, smoothing, scale, cap, scale_and_cap = options
    _check(x, dim, target, weight, table, upstream, divisor, scale_and_cap)
    device, scores = x.get_device(), table is None
    plan = _plan(
        x.shape,
        dim,
        (x.stride(), (x if out is None else out).stride()),
        (x.dtype, None if weight is None else weight.dtype),
        x.data_ptr() % VECTOR_BYTES,
        ignore_index,
        None if upstream is None else upstream.stride(0),
        divisor is not None,
        scores,
        smoothing > 0,
        cap is not None,
        scale_and_cap is not None,
        device,
    )
    if plan is None:
        # The kernel may work in place, so the gradient can hold the copy.
        x = x.contiguous() if out is None else out.copy_(x)
        return _run(x, dim, target, weight, options, table, upstream, divisor, out)

    if table is None:
        table = x.new_empty(4, target.numel(), dtype=torch.promote_types(x.dtype, torch.float32))
    if target.numel():
        weight = None if weight is None else weight.contiguous()
        mean = (
            weight.mean(dtype=table.dtype) if weight is not None and smoothing and scores else None
        )
        inputs = x, target.contiguous(), weight, mean, upstream, divisor, scale_and_cap
        plan.on(
            device, *inputs, table.contiguous(), out, floats=(smoothing, scale, cap or math.inf)
        )
    return table


def score(
    x: Tensor,
    dim: int,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    scale: float,
) -> Tensor:
    return _run(x, dim, target, weight, (ignore_index, smoothing, scale, None, None))


def score_backward(
    x: Tensor,
    dim: int,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    scale: float,
    table: Tensor,
    upstream: Tensor,
    divisor: Tensor | None,
) -> Tensor:
    out = empty_like(x)
    options = ignore_index, smoothing, scale, None, None
    _run(x, dim, target, weight, options, table, upstream, divisor, out)
    return out


def score_rows_(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    scale: float,
    cap: float | None,
    scale_and_cap: Tensor | None,
    upstream: Tensor | None,
) -> Tensor:
    require(x.dim() == 2 and x.stride(1) == 1, "the logits must be rows")
    out = None if upstream is None else x
    options = ignore_index, smoothing, scale, cap, scale_and_cap
    return _run(x, 1, target, weight, options, upstream=upstream, out=out)
