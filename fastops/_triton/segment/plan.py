"""Plans the launches of a segment reduction once for each layout, whatever its counts."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from .. import launcher
from ..checks import overwritten, require
from ..launcher import WARP, cdiv, launch_with_indices, next_power_of_2
from ..reducer import LOGSUMEXP, MAX, MIN, SUM, for_result
from . import kernel, merge, program
from .program import Described, Inputs, planned
from .rows import Config

_REDUCERS = {"sum": SUM, "mean": SUM, "max": MAX, "min": MIN, "logsumexp": LOGSUMEXP}


class Tiling(NamedTuple):
    """As `Config` describes them."""

    rows: int
    columns: int
    unroll: int
    warps: int
    rows_first: bool
    chunks: int  # the most programs for each multiprocessor that split rows get
    span: int
    sparse: bool = False
    prefetch: bool = False


class Work(NamedTuple):
    outer: int
    rows: int
    inner: int
    entries: int
    itemsize: int
    vector: int
    gathers: bool  # and so reads a slice many times
    multiprocessors: int


def choose(work: Work) -> Tiling:
    """Tuned on Hopper, which starts a program every 0.7 ns: small ones must take many rows."""
    width = work.outer * work.inner
    widest = next_power_of_2(width)
    if _is_across_rows(work.outer, work.inner):
        # A program that takes every row finds its few columns in L1.
        rows = min(max(next_power_of_2(work.rows), WARP), 512)
        span = min(next_power_of_2(work.rows), 4096) if width >= 16 * work.multiprocessors else 0
        return Tiling(rows, min(widest, 4), 2, rows // WARP, True, 16, max(span, rows))

    is_long, is_short = work.entries >= 256 * work.rows, work.entries < 4 * work.rows
    columns = min(widest, 128 // work.itemsize if is_long else 128)
    is_narrow, tiles = columns <= 4, cdiv(width, columns)
    # Narrow slices wait on latency, so each of their columns gets a thread.
    per_thread = 1 if is_narrow and not is_short else min(max(work.vector, 4), columns)
    rows = 2 * WARP * per_thread // columns
    programs = cdiv(work.rows, rows) * tiles // work.multiprocessors  # for each
    unroll = 4 if is_narrow or not (is_short or work.gathers or work.itemsize == 2) else 2
    chunks = 16 if is_long else 96 if is_narrow else 48 if work.gathers else 32
    if is_long and programs < 8:  # too few to fill the GPU, unless every row is split
        chunks = max(chunks, cdiv(2 * work.rows * tiles, work.multiprocessors))
    tile = Tiling(rows, columns, unroll, 2, work.gathers, chunks, rows)
    if not is_short:
        if is_narrow and work.gathers and not is_long:  # one warp has no barriers to wait at
            tile = tile._replace(rows=rows // 2, span=rows // 2, warps=1)
        return tile._replace(prefetch=work.gathers or is_narrow)
    if programs < 32 and work.entries < work.rows:
        return tile._replace(columns=min(widest, 4 * columns), warps=4)
    if programs < 16:
        return tile._replace(columns=min(widest, 2 * columns), warps=4)
    if work.entries < work.rows and rows <= 4:
        return tile._replace(span=(4 if programs < 64 else 8) * rows, sparse=True, chunks=16)
    return tile._replace(rows=2 * rows, warps=4, span=(2 if programs < 64 else 4) * rows)


def _for_loads(tile: Tiling, wide_loads: int) -> Tiling:
    """Each load in flight takes registers. Narrow slices, which wait on latency, have plenty."""
    unroll = tile.unroll // next_power_of_2(max(wide_loads, 1))
    return tile._replace(unroll=tile.unroll if tile.columns <= 4 else max(unroll, 1))


def _is_across_rows(outer: int, inner: int) -> bool:
    return outer > 1 and inner < 4


class _Plan(NamedTuple):
    reduce_segments: launcher.Launch
    merge_chunks: launcher.Launch | None
    program: program.Program
    chunk: int
    span: int
    merged: int  # chunks for each program of the merge
    tiles: int  # of columns
    partials: int  # elements of scratch for each chunk


@functools.lru_cache(maxsize=4096)
def _plan(
    inputs: Inputs,
    rows: int,
    entries: int,
    reduce: str,
    dtype: torch.dtype,
    base_kind: tuple[int, bool] | None,  # its misalignment, and whether it is the result
    has_perm: bool,
    device: int,
) -> _Plan:
    require(reduce in _REDUCERS, f"unknown reduction {reduce}")
    require(_REDUCERS[reduce] is SUM or base_kind is None, "only a sum takes a base")
    require(dtype.is_floating_point and dtype.itemsize > 1, f"no kernel to {dtype}")
    op, bound = for_result(_REDUCERS[reduce], dtype.itemsize), program.bind(inputs, dtype)
    outer, inner, vector = bound.outer, bound.inner, bound.program.VECTOR
    columns, cores = outer * inner, launcher.hardware(device).multiprocessors
    gathers = bool(inputs.indices)
    work = Work(outer, rows, inner, entries, bound.itemsize, vector, gathers, cores)
    tile = _for_loads(choose(work), bound.wide_loads)
    tiles = cdiv(columns, tile.columns)
    most_chunks = cdiv(tile.chunks * cores, tiles)
    chunk = max(cdiv(entries, most_chunks), 8 * tile.unroll, 32)
    chunks = cdiv(entries, chunk) if entries > chunk else 0

    # Each program costs a search, so there are no more than run at once.
    merged = min(max(cdiv(chunks * tiles, 8 * cores), 1), merge.MERGED.value)
    partials = columns * (2 if op.key else 1)
    written = max(rows + tile.span, chunks + 256) * (columns + tile.columns) * (2 if op.key else 1)
    constants = Config(
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        SPAN=tile.span,
        UNROLL=tile.unroll,
        PREFETCH=tile.prefetch,
        SPARSE=tile.sparse,
        ROWS_FIRST=tile.rows_first,
        ROW_AXIS=0 if _is_across_rows(outer, inner) else 1,
        VECTOR=vector,
        MEAN=reduce == "mean",
        EMPTY_IS_ZERO=reduce in ("max", "min"),
        MERGE_CHECKS=max(rows, entries) < chunks * tiles * merge.CHECKED.value,
        MATH=bound.program.MATH,
        PRECISE=bound.itemsize > 2,
        INDEX=tl.int32 if max(written, entries, bound.extent) < 2**30 else tl.int64,
        PROGRAM=bound.program,
    )
    shared = {"chunk": chunk, "columns": columns, "inner": inner if outer > 1 else None, "OP": op}
    arguments = shared | bound.arguments | {"K": constants}
    first = launch_with_indices(kernel.reduce_segments, tile.warps, device, arguments, fuses=False)
    arguments = shared | {"K": replace(constants, PROGRAM=None)}
    second = launch_with_indices(merge.merge_chunks, 4, device, arguments) if chunks else None
    return _Plan(first, second, bound.program, chunk, tile.span, merged, tiles, partials)


def _is_plain_vector(x: Described) -> bool:
    return x.dtype == torch.int64 and len(x.shape) == 1 and (x.strides == (1,) or x.shape[0] < 2)


class _Call(NamedTuple):
    """A plan at the exact counts."""

    shape: tuple[int, ...]  # of the result
    plan: _Plan | None = None  # unless that is empty
    partials: int = 0  # elements of scratch
    programs: tuple[int, int] = (0, 0)  # of the two launches
    numbers: tuple[int, ...] = ()


# The host waits for little else in a graph network, so a call that repeats is not checked again.
@functools.lru_cache(maxsize=4096)
def _check_and_plan(
    operands: tuple[Any, ...],
    others: tuple[Any, ...],  # rowptr, perm, base, and the indices
    text: str,
    dim: int,
    reduce: str,
    dtype: torch.dtype,
    in_place: bool,
    device: int,
) -> _Call:
    rowptr, perm, base = (x and Described(*x) for x in others[:3])
    are_vectors = _is_plain_vector(rowptr) and (perm is None or _is_plain_vector(perm))
    require(are_vectors, "rowptr and perm must be contiguous vectors of int64")
    inputs = Inputs.of(operands, others[3:], text, dim)
    rounded, rows = inputs.for_plan(), rowptr.shape[0] - 1
    entries = program.count_entries(inputs) if perm is None else perm.shape[0]
    require(rows >= 0, "rowptr must not be empty")
    shape = inputs.result_shape(rows)
    fits = base is None or (base.shape, base.dtype) == (shape, dtype)
    require(fits, "the base does not match the result")
    if not all(shape):
        return _Call(shape)

    kinds = base and (base.misalignment, in_place), perm is not None
    plan = _plan(rounded, planned(rows), planned(entries), reduce, dtype, *kinds, device)
    limits = program.check_counts(plan.program, inputs, rows, entries)
    chunks = cdiv(entries, plan.chunk) if plan.merge_chunks else 0
    tasks = chunks + cdiv(rows, plan.span)
    programs = tasks * plan.tiles, cdiv(chunks, plan.merged) * plan.tiles
    return _Call(
        shape, plan, chunks * plan.partials, programs, (*limits, rows, entries, chunks, tasks)
    )


@program.folding
def segment_reduce(
    operands: list[Tensor],
    indices: list[Tensor],
    text: str,
    dim: int,
    rowptr: Tensor,
    perm: Tensor | None,
    reduce: str,
    dtype: torch.dtype,
    base: Tensor | None,
    in_place: bool = False,
) -> Tensor:
    if base is not None:
        base = overwritten(base, dtype) if in_place else base.contiguous()
    described = program.describe(operands), program.describe([rowptr, perm, base, *indices])
    device = rowptr.get_device()
    call = _check_and_plan(*described, text, dim, reduce, dtype, in_place, device)
    shape, plan, scratch, programs, numbers = call
    out = base if in_place and base is not None else rowptr.new_empty(shape, dtype=dtype)
    if plan is None:
        return out

    wide = torch.float64 if dtype == torch.float64 else torch.float32
    partials = rowptr.new_empty(scratch, dtype=wide) if plan.merge_chunks else None
    tensors, pointers = program.as_arguments(operands, indices, rowptr, perm, base, out, partials)
    plan.reduce_segments(device, programs[0], tensors, numbers, pointers)
    if plan.merge_chunks:
        plan.merge_chunks(device, programs[1], tensors[-5:], numbers[-4:-2], pointers[-5:])
    return out
