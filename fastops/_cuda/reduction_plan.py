"""Plans the launches of a reduction once for each layout, and replays them cheaply."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from . import launcher, reduction, tiling
from .checks import check_dim, require
from .launcher import VECTOR_BYTES
from .layout import Layout, fold

_SHORTEST_PEELED_ROW = 128


@dataclass(frozen=True, eq=False)
class Reduction:
    """A family's jitted functions and padding, as `reduction.py` describes them."""

    term: Any
    finish: Any
    height: Any = None
    rescale: Any = None
    pad: float = 0.0
    order: int | None = None
    inputs: int = 1
    reduces: bool = False  # one result for each lane, not for each element


class _Plan(NamedTuple):
    launches: tuple[launcher.Launch, ...]
    summaries: int  # elements of scratch


def _alignment(layout: Layout, widest: int) -> int:
    """The most elements, up to `widest`, on whose multiples every run in memory starts and ends."""
    if layout.is_rows:
        return math.gcd(widest, layout.n, *(math.gcd(s.outer, s.inner) for s in layout.strides))
    if layout.is_columns:
        return math.gcd(widest, layout.inner, *(math.gcd(s.outer, s.axis) for s in layout.strides))
    return 1


class Walk(NamedTuple):
    layout: Layout
    vector: int  # elements in one load
    alignment: int
    peel: int  # unless 1, rows are trimmed at both ends to this alignment


def choose_walk(layout: Layout, widest: int, itemsize: int) -> Walk:
    alignment = _alignment(layout, widest)
    if (
        alignment < widest
        and layout.is_rows
        and layout.n >= _SHORTEST_PEELED_ROW
        and len(set(layout.strides)) == 1
    ):
        return Walk(layout, min(widest, VECTOR_BYTES // itemsize), 1, widest)
    return Walk(layout, min(alignment, VECTOR_BYTES // itemsize), alignment, 1)


def tile_arguments(walk: Walk, tile: tiling.Tiling, parts: int, part_length: int) -> dict[str, Any]:
    layout = walk.layout
    run = walk.vector if layout.is_rows else 1
    return {
        "lanes": layout.lanes,
        "n": layout.n,
        "inner": layout.inner,
        "parts": parts,
        "part_length": part_length,
        "strides": tuple(map(tuple, layout.strides)),
        "LANES": tile.lanes,
        "BLOCK": tile.block,
        "HELD": tile.held,
        "STREAMS": part_length > tile.held * tile.block,
        "WIDTH": min(tile.block, tile.threads_per_lane * walk.vector) // run,
        "RUN": run,
        "STAGES": tile.stages,
        # A tile with fewer elements than threads would be loaded once for each thread.
        "EDGE": max(2 * walk.peel, tile.threads_per_lane),
        "ROWS": layout.is_rows,
        "VECTOR": walk.alignment,
        "PEEL": walk.peel,
        "INDEX": tl.int32 if max(layout.extent, layout.lanes, layout.n) < 2**30 else tl.int64,
    }


@functools.lru_cache(maxsize=4096)
def _plan(
    op: Reduction,
    shape: tuple[int, ...],
    dim: int,
    x_strides: tuple[int, ...],
    y_strides: tuple[int, ...] | None,
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype | None],  # of x, out and per_lane
    misalignments: tuple[int, int, int],
    device: int,
) -> _Plan | None:
    dense = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    layout = fold(
        shape, dim, (x_strides, y_strides or x_strides, x_strides if op.reduces else dense)
    )
    if layout is None:
        return None
    widest = 1 if any(misalignments[:2]) else VECTOR_BYTES // min(d.itemsize for d in dtypes[:2])
    hardware = launcher.hardware(device)
    joined = tiling.rows_to_join(layout, widest) if op.reduces else 1
    walk = choose_walk(layout.joined(joined), widest, dtypes[0].itemsize)
    work = tiling.Work(
        dtypes[0].itemsize,
        walk.vector,
        op.inputs,
        op.reduces,
        op.height is not None,
        hardware.multiprocessors,
    )
    tile = tiling.choose(walk.layout, work)
    step = max(tile.held, 1) * tile.block
    part_length = cdiv(walk.layout.n, tile.parts * step) * step
    parts = cdiv(walk.layout.n, part_length)

    def bind(stage: tl.constexpr, walk: Walk, tile: tiling.Tiling, parts: int) -> launcher.Launch:
        overlaps = stage is not reduction.WHOLE and hardware.overlaps_launches
        arguments = tile_arguments(walk, tile, parts, part_length) | {
            "HEIGHT": op.height,
            "TERM": op.term,
            "RESCALE": op.rescale,
            "FINISH": op.finish,
            "PAD": op.pad,
            "ORDER": op.order,
            "REDUCES": op.reduces,
            "STAGE": stage.value,
            "OVERLAPS": overlaps,
            "PARTS": max(next_power_of_2(parts), tile.threads_per_lane),
        }
        only_merges = op.reduces and stage is reduction.WRITE
        return launcher.Launch(
            reduction.reduce_lanes,
            cdiv(walk.layout.lanes, tile.lanes) * (1 if only_merges else parts),
            arguments,
            num_warps=tile.warps,
            launch_pdl=overlaps and stage is reduction.WRITE,
        )

    if parts == 1 and joined == 1:
        return _Plan((bind(reduction.WHOLE, walk, tile, 1),), summaries=0)
    summarise = bind(reduction.SUMMARISE, walk, tile, parts)
    if op.reduces:
        # The summaries of joined rows lie just as those of that many more parts would.
        parts *= joined
        walk, tile = Walk(layout, 1, _alignment(layout, widest), 1), tiling.merging(layout, parts)
    return _Plan((summarise, bind(reduction.WRITE, walk, tile, parts)), 2 * layout.lanes * parts)


def empty_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def reduce(
    op: Reduction,
    dim: int,
    out: Tensor,
    x: Tensor,
    y: Tensor | None = None,
    per_lane: Tensor | None = None,
    scale: float = 1.0,
    p: float = 0.0,
) -> Tensor:
    """Fills the contiguous `out`. `y` has the shape and dtype of `x`; `per_lane` is contiguous."""
    if out.numel() == 0:
        return out
    check_dim(x, dim)
    if y is not None:
        require(y.shape == x.shape and y.dtype == x.dtype, "the inputs differ in shape or dtype")
    if per_lane is not None:
        fits = per_lane.numel() * x.size(dim) == x.numel()
        require(fits, "the values for the lanes do not match the input")
    device = x.get_device()
    x_at = x.data_ptr()
    y_at, y_strides = (x_at, None) if y is None else (y.data_ptr(), y.stride())
    per_lane_at, dtype = (None, None) if per_lane is None else (per_lane.data_ptr(), per_lane.dtype)
    misalignments = x_at % VECTOR_BYTES, y_at % VECTOR_BYTES, (per_lane_at or 0) % VECTOR_BYTES
    plan = _plan(
        op, x.shape, dim, x.stride(), y_strides, (x.dtype, out.dtype, dtype), misalignments, device
    )
    if plan is None:
        # The kernel may work in place, so the output can hold the copy.
        fits = not op.reduces and out.dtype == x.dtype and not x.is_contiguous()
        x = out.copy_(x) if fits else x.contiguous()
        return reduce(op, dim, out, x, None if y is None else y.contiguous(), per_lane, scale, p)

    summaries = summaries_at = None
    if plan.summaries:
        summaries = x.new_empty(plan.summaries, dtype=torch.promote_types(x.dtype, torch.float32))
        summaries_at = summaries.data_ptr()
    tensors = x, x if y is None else y, per_lane, out, summaries
    pointers = x_at, y_at, per_lane_at, out.data_ptr(), summaries_at
    for step in plan.launches:
        step(device, tensors, pointers, (scale, p))
    return out


def reduce_to_lanes(
    op: Reduction, dim: int, dtype: torch.dtype, x: Tensor, empty: float, p: float = 0.0
) -> Tensor:
    """Keeps `dim`, with size 1. `empty` is the result over no elements."""
    shape = list(x.shape)
    n, shape[dim] = shape[dim], 1
    out = x.new_empty(shape, dtype=dtype)
    return reduce(op, dim, out, x, p=p) if n else out.fill_(empty)
