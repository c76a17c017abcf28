"""Plans the launches of a dense reduction once for each layout, and replays them cheaply."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from .. import launcher
from ..checks import check_dim, require
from ..launcher import VECTOR_BYTES, Launch, cdiv, empty_like, next_power_of_2, rounded_up
from ..layout import Layout, fold
from ..reducer import Reducer, for_result
from . import kernel, tiling
from .tiling import Tiling, Work

_SHORTEST_PEELED_ROW = 128


class _Stage(NamedTuple):
    launch: Launch
    inner: int  # rows for each outer index
    tile_rows: int
    parts: int  # programs for each tile of rows


class _Plan(NamedTuple):
    stages: tuple[_Stage, ...]
    partials: int  # elements of scratch, for each outer index


class _Access(NamedTuple):
    layout: Layout
    vector: int  # elements in one load
    alignment: int
    peel: int  # unless 1, rows are trimmed at both ends to this alignment


def _alignment(layout: Layout, widest: int) -> int:
    """The most elements, up to `widest`, on whose multiples every run in memory starts and ends."""
    if layout.has_contiguous_rows:
        return math.gcd(widest, layout.n, *(math.gcd(s.outer, s.inner) for s in layout.strides))
    if layout.has_adjacent_rows:
        return math.gcd(widest, layout.inner, *(math.gcd(s.outer, s.axis) for s in layout.strides))
    return 1


def _choose_access(layout: Layout, widest: int, itemsize: int) -> _Access:
    alignment = _alignment(layout, widest)
    can_peel = layout.has_contiguous_rows and len(set(layout.strides)) == 1
    if alignment < widest and can_peel and layout.n >= _SHORTEST_PEELED_ROW:
        return _Access(layout, min(widest, VECTOR_BYTES // itemsize), 1, widest)
    return _Access(layout, min(alignment, VECTOR_BYTES // itemsize), alignment, 1)


def _launch(
    op: Reducer,
    dtype: torch.dtype,
    has_pdl: bool,
    part_length: int,
    stage: tl.constexpr,
    access: _Access,
    tile: Tiling,
    parts: int,
) -> _Stage:
    layout, applies = access.layout, op.apply is not None
    run = access.vector if layout.has_contiguous_rows else 1
    streams = part_length > tile.held * tile.block
    is_read_twice = streams and applies and op.summand is not None
    config = kernel.Config(
        STAGE=stage.value,
        ROWS=tile.rows,
        BLOCK=tile.block,
        HELD=tile.held,
        STREAMS=streams,
        WIDTH=min(tile.block, tile.threads_per_row * access.vector) // run,
        RUN=run,
        NUM_STAGES=tile.stages,
        SPLITS=parts > 1,
        # A tile with fewer elements than threads would be loaded once for each thread.
        PARTS=max(next_power_of_2(parts), tile.threads_per_row) if stage is kernel.FINAL else 0,
        EDGE=max(2 * access.peel, tile.threads_per_row),
        CONTIGUOUS=layout.has_contiguous_rows,
        VECTOR=access.alignment,
        PEEL=access.peel,
        # Whatever is not read again must leave the cache to what is.
        EVICT_ONCE="evict_first" if is_read_twice and stage is not kernel.PARTIAL else "",
        EVICT_TWICE="evict_last" if applies or op.rereads else "",
        PDL=has_pdl and (stage is not kernel.SINGLE or op.reads_indices),
        MATH=tl.float64 if dtype == torch.float64 else tl.float32,
        INDEX=tl.int32 if max(layout.extent, layout.rows, layout.n) < 2**30 else tl.int64,
    )
    arguments = {
        "n": layout.n,
        "inner": layout.inner,
        "parts": parts,
        "part_length": part_length,
        "strides": tuple(map(tuple, layout.strides)),
        "OP": op,
        "K": config,
    }
    pdl = config.PDL and stage is not kernel.PARTIAL
    launch = Launch(kernel.reduce_rows, arguments, tile.warps, pdl, op.reads_indices)
    is_shared = applies or stage is not kernel.FINAL
    return _Stage(launch, layout.inner, tile.rows, parts if is_shared else 1)


@functools.lru_cache(maxsize=4096)
def _fold(
    shape: tuple[int, ...], dim: int, strides: tuple[tuple[int, ...], ...]
) -> tuple[Layout | None, int]:
    """The layout that a plan is made for, and its true number of outer indices."""
    layout = fold(shape, dim, strides)
    return (layout._replace(outer=rounded_up(layout.outer)), layout.outer) if layout else (None, 0)


@functools.lru_cache(maxsize=4096)
def _plan(
    op: Reducer,
    choose_tiling: Callable[[Layout, Work], Tiling],
    layout: Layout,  # of x, y and out
    dtypes: tuple[torch.dtype, torch.dtype],  # of x and out
    misalignments: tuple[int, int],  # of x and y
    device: int,
    *_: object,  # the rest of what Triton specialises on
) -> _Plan:
    op, itemsize = for_result(op, dtypes[1].itemsize), dtypes[0].itemsize
    widest = 1 if any(misalignments) else VECTOR_BYTES // min(itemsize, dtypes[1].itemsize)
    hardware = launcher.hardware(device)
    joined = tiling.steps_to_join(layout, widest) if op.apply is None and op.prepare is None else 1
    access = _choose_access(layout.joined(joined), widest, itemsize)
    traits = op.inputs, op.apply is None, op.key is not None
    n = max(access.layout.n, 1)
    tile = choose_tiling(
        access.layout._replace(n=n),
        Work(itemsize, access.vector, *traits, hardware.multiprocessors),
    )
    step = max(tile.held, 1) * tile.block
    part_length = cdiv(n, tile.parts * step) * step
    parts = cdiv(n, part_length)

    launch = functools.partial(_launch, op, dtypes[0], hardware.has_pdl, part_length)
    if (parts == 1 and joined == 1) or op.summand is None:
        return _Plan((launch(kernel.SINGLE, access, tile, parts),), partials=0)
    first = launch(kernel.PARTIAL, access, tile, parts)
    if op.apply is None:
        # The states of joined steps lie just as those of that many more parts would.
        parts *= joined
        access = _Access(layout, 1, _alignment(layout, widest), 1)
        tile = tiling.for_merging(layout, parts)
    return _Plan((first, launch(kernel.FINAL, access, tile, parts)), 2 * layout.inner * parts)


def run(
    op: Reducer,
    dim: int,
    out: Tensor,
    x: Tensor,
    y: Tensor | None = None,
    args: tuple[Tensor | int | None, ...] = (None,),
    scalars: tuple[float, float, float] = (1.0, 0.0, 0.0),
    choose_tiling: Callable[[Layout, Work], Tiling] = tiling.choose,
) -> Tensor:
    """Fills `out`, which must be as aligned as `x`. `args` and `scalars` go to `setup`."""
    device, x_at, x_strides = x.get_device(), x.data_ptr(), x.stride()
    y_at, y_strides = (x_at, x_strides) if y is None else (y.data_ptr(), y.stride())
    values: list[int | None] = []
    kinds: list[object] = []
    for arg in args:
        if isinstance(arg, Tensor):
            values.append(at := arg.data_ptr())
            kinds += arg.dtype, at % VECTOR_BYTES
        else:
            values.append(arg)
            kinds.append(arg)
    strides = x_strides, y_strides, x_strides if op.apply is None else out.stride()
    layout, outer = _fold(x.shape, dim, strides)
    if layout is None:
        # The kernel may work in place, so the output can hold the copy.
        fits = op.apply is not None and out.dtype == x.dtype and not x.is_contiguous()
        x = out.copy_(x) if fits else x.contiguous() if x.numel() else empty_like(x)
        y = None if y is None else y.contiguous()
        return run(op, dim, out, x, y, args, scalars, choose_tiling)

    misalignments = x_at % VECTOR_BYTES, y_at % VECTOR_BYTES
    plan = _plan(op, choose_tiling, layout, (x.dtype, out.dtype), misalignments, device, *kinds)
    partials = partials_at = None
    if plan.partials:
        partials = x.new_empty(
            outer * plan.partials, dtype=torch.promote_types(x.dtype, torch.float32)
        )
        partials_at = partials.data_ptr()
    tensors = x, x if y is None else y, out, partials, args
    pointers = x_at, y_at, out.data_ptr(), partials_at, tuple(values)
    for launch, inner, tile_rows, parts in plan.stages:
        rows = outer * inner
        launch(device, cdiv(rows, tile_rows) * parts, tensors, (*scalars, rows), pointers)
    return out


def reduce(
    op: Reducer, x: Tensor, dim: int, dtype: torch.dtype, scale: float = 1.0, p: float = 0.0
) -> Tensor:
    """Reduces `dim` to size 1, through the op's `finalize`."""
    check_dim(x, dim)
    shape = list(x.shape)
    shape[dim] = 1
    out = x.new_empty(shape, dtype=dtype)
    return run(op, dim, out, x, scalars=(scale, p, 0.0)) if out.numel() else out


def reduce_and_map(
    op: Reducer,
    dim: int,
    out: Tensor,
    x: Tensor,
    y: Tensor | None = None,
    per_row: Tensor | None = None,
    scale: float = 1.0,
    p: float = 0.0,
) -> Tensor:
    """Fills the contiguous `out`, which has the shape of `x`, through the op's `apply`."""
    if out.numel() == 0:
        return out
    check_dim(x, dim)
    if y is not None:
        require(y.shape == x.shape and y.dtype == x.dtype, "the inputs differ in shape or dtype")
    if per_row is not None:
        fits = per_row.numel() * x.size(dim) == x.numel()
        require(fits, "the values for the rows do not match the input")
        per_row = per_row.contiguous()
    return run(op, dim, out, x, y, (per_row,), (scale, p, 0.0))
