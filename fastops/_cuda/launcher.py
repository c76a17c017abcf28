"""Plans the launches of a reduction once for each layout, and replays them cheaply."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from . import reduction, tiling
from .layout import Layout, fold

_VECTOR_BYTES = 16
_SHORTEST_PEELED_ROW = 128


@dataclass(frozen=True, eq=False)
class Reduction:
    """A family's jitted functions and padding, as `reduction.py` describes them."""

    terms: Any
    rescale: Any
    finish: Any
    pad: float
    inputs: int = 1
    reduces: bool = False  # one result for each lane, not for each element


def _bind(kernel: Any, grid: tuple[int, int, int]) -> Callable[..., None]:
    """`kernel[grid]` without Triton's profiling hooks, which are a third of its cost."""
    run, function, metadata = kernel.run, kernel.function, kernel.packed_metadata
    return lambda stream, *args: run(*grid, stream, function, metadata, None, None, None, *args)


class _Launch:
    """The kernel, bound to its grid and to every argument but the tensors and the scale."""

    def __init__(self, programs: int, warps: int, arguments: dict[str, Any]) -> None:
        self._grid = (programs, 1, 1)
        self._warps = warps
        names = reduction.reduce_lanes.arg_names[-len(arguments) :]
        self._arguments = tuple(arguments[name] for name in names)
        self._compiled: Callable[..., None] | None = None

    def __call__(
        self,
        device: int,
        tensors: tuple[Tensor | None, ...],
        pointers: tuple[int | None, ...],
        scale: float,
    ) -> None:
        # The JIT works out its specialisation on every call, which takes longer than a small
        # kernel runs. The plan's key has settled it already.
        if self._compiled is not None and device == torch._C._cuda_getDevice():
            stream = torch._C._cuda_getCurrentRawStream(device)
            self._compiled(stream, *pointers, scale, *self._arguments)
            return
        with torch.cuda.device(device):
            kernel = reduction.reduce_lanes[self._grid](
                *tensors, scale, *self._arguments, num_warps=self._warps
            )
            if kernel is not None:  # the interpreter compiles nothing
                self._compiled = _bind(kernel, self._grid)


class _Plan(NamedTuple):
    launches: tuple[_Launch, ...]
    summaries: int  # elements of scratch


def _multiprocessors(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def _alignment(layout: Layout, widest: int) -> int:
    """The most elements, up to `widest`, on whose multiples every run in memory starts and ends."""
    if layout.is_rows:
        return math.gcd(widest, layout.n, *(math.gcd(s.outer, s.inner) for s in layout.strides))
    if layout.is_columns:
        return math.gcd(widest, layout.inner, *(math.gcd(s.outer, s.axis) for s in layout.strides))
    return 1


@functools.lru_cache(maxsize=4096)
def _plan(
    op: Reduction,
    shape: tuple[int, ...],
    dim: int,
    x_strides: tuple[int, ...],
    y_strides: tuple[int, ...] | None,
    dtypes: tuple[torch.dtype, torch.dtype],
    misalignments: tuple[int, int, int],
    device: int,
) -> _Plan | None:
    dense = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    layout = fold(
        shape, dim, (x_strides, y_strides or x_strides, x_strides if op.reduces else dense)
    )
    if layout is None:
        return None
    itemsizes = [dtype.itemsize for dtype in dtypes]
    widest = 1 if any(misalignments[:2]) else _VECTOR_BYTES // min(itemsizes)
    alignment = _alignment(layout, widest)
    peels = (
        alignment < widest
        and layout.is_rows
        and layout.n >= _SHORTEST_PEELED_ROW
        and len(set(layout.strides)) == 1
    )
    vector = min(widest if peels else alignment, _VECTOR_BYTES // itemsizes[0])
    work = tiling.Work(itemsizes[0], vector, op.inputs, op.reduces, _multiprocessors(device))
    tile = tiling.choose(layout, work)

    groups = cdiv(layout.lanes, tile.lanes)
    held_length = tile.held * tile.block
    part_length = cdiv(layout.n, tile.parts * held_length) * held_length
    parts = cdiv(layout.n, part_length)
    threads_per_lane = max(1, tiling.WARP * tile.warps // tile.lanes)
    run = vector if layout.is_rows else 1
    arguments = {
        "lanes": layout.lanes,
        "n": layout.n,
        "inner": layout.inner,
        "parts": parts,
        "part_length": part_length,
        "strides": tuple(map(tuple, layout.strides)),
        "TERMS": op.terms,
        "RESCALE": op.rescale,
        "FINISH": op.finish,
        "PAD": op.pad,
        "REDUCES": op.reduces,
        "LANES": tile.lanes,
        "BLOCK": tile.block,
        "HELD": tile.held,
        "STREAMS": part_length > held_length,
        "WIDTH": min(tile.block, threads_per_lane * vector) // run,
        "RUN": run,
        # A tile with fewer elements than threads would be loaded once for each thread.
        "PARTS": max(next_power_of_2(parts), threads_per_lane),
        "EDGE": max(2 * widest, threads_per_lane),
        "ROWS": layout.is_rows,
        "VECTOR": 1 if peels else alignment,
        "PEEL": widest if peels else 1,
        "INDEX": tl.int32 if max(layout.extent, layout.lanes, layout.n) < 2**30 else tl.int64,
    }

    def bind(stage: tl.constexpr, programs: int) -> _Launch:
        return _Launch(programs, tile.warps, {**arguments, "STAGE": stage.value})

    if parts == 1:
        return _Plan((bind(reduction.WHOLE, groups),), summaries=0)
    summarise = bind(reduction.SUMMARISE, groups * parts)
    write = bind(reduction.WRITE, groups if op.reduces else groups * parts)
    return _Plan((summarise, write), summaries=2 * groups * tile.lanes * parts)


def launch(
    op: Reduction,
    dim: int,
    out: Tensor,
    x: Tensor,
    y: Tensor | None = None,
    per_lane: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """Fills the contiguous `out`. `y` has the shape and dtype of `x`; `per_lane` is contiguous."""
    if out.numel() == 0:
        return out
    device = x.get_device()
    x_at = x.data_ptr()
    y_at, y_strides = (x_at, None) if y is None else (y.data_ptr(), y.stride())
    per_lane_at = None if per_lane is None else per_lane.data_ptr()
    misalignments = x_at % _VECTOR_BYTES, y_at % _VECTOR_BYTES, (per_lane_at or 0) % _VECTOR_BYTES
    plan = _plan(
        op, x.shape, dim, x.stride(), y_strides, (x.dtype, out.dtype), misalignments, device
    )
    if plan is None:
        # The kernel may work in place, so the output can hold the copy.
        fits = not op.reduces and out.dtype == x.dtype and not x.is_contiguous()
        x = out.copy_(x) if fits else x.contiguous()
        return launch(op, dim, out, x, None if y is None else y.contiguous(), per_lane, scale)

    summaries = summaries_at = None
    if plan.summaries:
        summaries = x.new_empty(plan.summaries, dtype=torch.promote_types(x.dtype, torch.float32))
        summaries_at = summaries.data_ptr()
    tensors = x, x if y is None else y, per_lane, out, summaries
    pointers = x_at, y_at, per_lane_at, out.data_ptr(), summaries_at
    for step in plan.launches:
        step(device, tensors, pointers, scale)
    return out
