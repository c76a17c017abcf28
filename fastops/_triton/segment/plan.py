"""Plans the launches of a segment reduction once for each layout, whatever its counts."""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from .. import launcher
from ..checks import check_dim, require
from ..launcher import VECTOR_BYTES, WARP, cdiv, launch_with_indices, next_power_of_2, rounded_up
from ..layout import Strides, merge_axes
from ..reducer import LOGSUMEXP, MAX, MIN, SUM, for_result
from . import kernel

_REDUCERS = {"sum": SUM, "mean": SUM, "max": MAX, "min": MIN, "logsumexp": LOGSUMEXP}


class Tiling(NamedTuple):
    """As `kernel.Config` describes them."""

    rows: int
    columns: int
    unroll: int
    warps: int
    rows_first: bool
    chunks: int  # the most programs for each multiprocessor that split rows get
    span: int
    sparse: bool = False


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
    """Tuned on an H100, which starts a program every 0.7 ns: small ones must take many rows."""
    width = work.outer * work.inner
    widest = next_power_of_2(width)
    if _is_across_rows(work.outer, work.inner):
        # A program that takes every row finds its few columns in L1.
        rows = min(max(next_power_of_2(work.rows), WARP), 512)
        span = min(next_power_of_2(work.rows), 4096) if width >= 16 * work.multiprocessors else 0
        return Tiling(rows, min(widest, 4), 2, rows // WARP, True, 16, max(span, rows))

    is_long = work.entries >= 256 * work.rows
    columns = min(widest, 128 // work.itemsize if is_long else 128)
    rows = 2 * WARP * min(max(work.vector, 4), columns) // columns
    unroll = 8 if columns <= 4 else 2 if work.itemsize == 2 or work.entries < 4 * work.rows else 4
    chunks = 16 if is_long else 96 if work.gathers else 32
    tile = Tiling(rows, columns, unroll, 2, work.gathers, chunks, rows)
    programs = cdiv(work.rows, rows) * cdiv(width, columns) // work.multiprocessors  # for each
    if work.entries >= 4 * work.rows:
        return tile
    if programs < 32 and work.entries < work.rows:
        return tile._replace(columns=min(widest, 4 * columns), warps=4)
    if programs < 16:
        return tile._replace(columns=min(widest, 2 * columns), warps=4)
    if work.entries < work.rows and rows <= 4:
        return tile._replace(span=(4 if programs < 64 else 8) * rows, sparse=True, chunks=16)
    return tile._replace(rows=2 * rows, warps=4, span=(2 if programs < 64 else 4) * rows)


def _is_across_rows(outer: int, inner: int) -> bool:
    return outer > 1 and inner < 4


class _Plan(NamedTuple):
    reduce_segments: launcher.Launch
    merge_chunks: launcher.Launch | None
    chunk: int
    span: int
    tiles: int  # of columns
    partials: int  # elements of scratch for each chunk


class _Operand(NamedTuple):
    """What a plan depends on. A count is `rounded_up`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def _check(operands: tuple[Any, ...], dim: int, reduce: str, dtype: torch.dtype) -> None:
    x, source, weight, has_base = operands
    require(reduce in _REDUCERS, f"unknown reduction {reduce}")
    is_plain = not has_base and dtype == x.dtype
    require(_REDUCERS[reduce] is SUM or is_plain, "only a sum takes a base or another dtype")
    require(not source or source.dtype in (torch.int32, torch.int64), "source must hold indices")
    inner, heads = math.prod(x.shape[dim + 1 :]), weight.shape[1] if weight else 1
    require(heads > 0 and inner % heads == 0, f"{inner} elements cannot have {heads} heads")


@functools.lru_cache(maxsize=4096)
def _plan(
    described: tuple[Any, ...],  # x, source and weight
    misalignments: tuple[int, int | None],  # of x and of any base
    rows: int,
    entries: int,
    dim: int,
    dtype: torch.dtype,
    wraps: bool,
    reduce: str,
    device: int,
) -> _Plan | None:
    x, source, weight = (operand and _Operand(*operand) for operand in described)
    _check((x, source, weight, misalignments[1] is not None), dim, reduce, dtype)
    op = for_result(_REDUCERS[reduce], dtype.itemsize)
    sides = [
        merge_axes(x.shape[side], [x.strides[side]]) or [(1, [0])]
        for side in (slice(dim), slice(dim + 1, None))
    ]
    if any(len(side) > 1 for side in sides):
        return None
    (outer, [outer_stride]), (inner, [inner_stride]) = (side[0] for side in sides)
    columns, strides = outer * inner, Strides(outer_stride, x.strides[dim], inner_stride)
    is_aligned = inner_stride == 1 and not misalignments[0]
    widest = VECTOR_BYTES // x.dtype.itemsize if is_aligned else 1
    vector = math.gcd(widest, inner, strides.outer, strides.axis)

    cores = launcher.hardware(device).multiprocessors
    tile = choose(Work(outer, rows, inner, entries, x.dtype.itemsize, vector, bool(source), cores))
    tiles = cdiv(columns, tile.columns)
    most_chunks = cdiv(tile.chunks * cores, tiles)
    chunk = max(cdiv(entries, most_chunks), 8 * tile.unroll, 32)
    chunks = cdiv(entries, chunk) if entries > chunk else 0

    extents = [
        max(rows + tile.span, chunks + 256) * (columns + tile.columns) * (2 if op.key else 1),
        entries,
        x.shape[dim],
    ]
    for operand in filter(None, (x, source, weight)):
        extents.append(sum(map(math.prod, zip(operand.shape, operand.strides, strict=True))))
    constants = kernel.Config(
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        SPAN=tile.span,
        UNROLL=tile.unroll,
        SPARSE=tile.sparse,
        ROWS_FIRST=tile.rows_first,
        ROW_AXIS=0 if _is_across_rows(outer, inner) else 1,
        VECTOR=vector,
        WRAPS=wraps,
        MEAN=reduce == "mean",
        MERGE_CHECKS=max(rows, entries) < chunks * tiles * kernel.CHECKED_IN_MERGE.value,
        MATH=tl.float64 if dtype == torch.float64 else tl.float32,
        PRECISE=x.dtype.itemsize > 2,
        INDEX=tl.int32 if max(extents) < 2**30 else tl.int64,
    )
    shared = {"chunk": chunk, "columns": columns, "K": constants}
    shared |= {"inner": inner if outer > 1 else None, "OP": op}
    arguments = shared | {
        "x_strides": tuple(strides),
        "source_stride": source.strides[0] if source else 0,
        "weight_strides": tuple(weight.strides) if weight else (0, 0),
        "head_width": inner // weight.shape[1] if weight and weight.shape[1] > 1 else None,
    }
    first = launch_with_indices(kernel.reduce_segments, tile.warps, device, arguments)
    second = launch_with_indices(kernel.merge_chunks, 4, device, shared) if chunks else None
    return _Plan(first, second, chunk, tile.span, tiles, columns * (2 if op.key else 1))


def _describe(tensor: Tensor | None, counted: int) -> Any:
    if tensor is None:
        return None
    shape = list(tensor.shape)
    shape[counted] = _planned(shape[counted])
    return tuple(shape), tensor.stride(), tensor.dtype


def _planned(count: int) -> int:
    """Triton takes a count from 2^31 on in 64 bits, so no plan may serve both sides of that."""
    return rounded_up(count + (count == 2**31))


def _is_plain_vector(tensor: Tensor) -> bool:
    return tensor.dtype == torch.int64 and tensor.dim() == 1 and tensor.is_contiguous()


def segment_reduce(
    x: Tensor,
    dim: int,
    rowptr: Tensor,
    perm: Tensor,
    reduce: str,
    dtype: torch.dtype,
    source: Tensor | None,
    wraps: bool,
    weight: Tensor | None,
    base: Tensor | None,
) -> Tensor:
    check_dim(x, dim)
    are_vectors = _is_plain_vector(rowptr) and _is_plain_vector(perm)
    require(are_vectors, "rowptr and perm must be contiguous vectors of int64")
    shape, device = list(x.shape), x.get_device()
    n, rows, entries = shape[dim], rowptr.numel() - 1, perm.numel()
    require(rows >= 0, "rowptr must not be empty")
    shape[dim] = rows
    out = x.new_empty(shape, dtype=dtype)
    if not all(shape):
        return out
    fits = n == entries if source is None else source.shape == perm.shape
    fits &= weight is None or weight.shape[:-1] == perm.shape
    require(fits, "the segments do not match the input")
    if base is not None:
        require(
            (base.shape, base.dtype) == (out.shape, dtype), "the base does not match the result"
        )
        base = base.contiguous()

    described = _describe(x, dim), _describe(source, 0), _describe(weight, 0)
    base_misalignment = None if base is None else base.data_ptr() % VECTOR_BYTES
    misalignments = x.data_ptr() % VECTOR_BYTES, base_misalignment
    counts = _planned(rows), _planned(entries)
    plan = _plan(described, misalignments, *counts, dim, dtype, wraps, reduce, device)
    if plan is None:
        x = x.contiguous()
        return segment_reduce(x, dim, rowptr, perm, reduce, dtype, source, wraps, weight, base)

    chunks, partials = 0, None
    if plan.merge_chunks:
        chunks = cdiv(entries, plan.chunk)
        wide = torch.float64 if dtype == torch.float64 else torch.float32
        partials = x.new_empty(chunks * plan.partials, dtype=wide)
    tasks = chunks + cdiv(rows, plan.span)
    tensors = x, rowptr, perm, source, weight, base, out, partials
    plan.reduce_segments(device, tasks * plan.tiles, tensors, (rows, n, entries, chunks, tasks))
    if plan.merge_chunks:
        tensors = rowptr, perm, base, out, partials
        plan.merge_chunks(device, chunks * plan.tiles, tensors, (rows, entries))
    return out
