"""Plans the launches of a segment sum once for each layout."""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from . import launcher, segments
from .checks import check_dim, require
from .indices import bind
from .launcher import VECTOR_BYTES
from .layout import Strides, merge_axes
from .tiling import WARP


class Tiling(NamedTuple):
    """As `segments.Constants` describes them."""

    rows: int
    columns: int
    together: int
    warps: int
    rows_first: bool
    pieces: int  # the most programs for each multiprocessor that hot rows get
    span: int
    sparse: bool = False


class Work(NamedTuple):
    outer: int
    rows: int
    inner: int
    terms: int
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

    is_long = work.terms >= 256 * work.rows
    columns = min(widest, 128 // work.itemsize if is_long else 128)
    rows = 2 * WARP * min(max(work.vector, 4), columns) // columns
    together = 8 if columns <= 4 else 2 if work.itemsize == 2 or work.terms < 4 * work.rows else 4
    pieces = 16 if is_long else 96 if work.gathers else 32
    tile = Tiling(rows, columns, together, 2, work.gathers, pieces, rows)
    programs = cdiv(work.rows, rows) * cdiv(width, columns) // work.multiprocessors  # for each
    if work.terms >= 4 * work.rows:
        return tile
    if programs < 32 and work.terms < work.rows:
        return tile._replace(columns=min(widest, 4 * columns), warps=4)
    if programs < 16:
        return tile._replace(columns=min(widest, 2 * columns), warps=4)
    if work.terms < work.rows and rows <= 4:
        return tile._replace(span=(4 if programs < 64 else 8) * rows, sparse=True, pieces=16)
    return tile._replace(rows=2 * rows, warps=4, span=(2 if programs < 64 else 4) * rows)


def _is_across_rows(outer: int, inner: int) -> bool:
    return outer > 1 and inner < 4


class _Plan(NamedTuple):
    sum_segments: launcher.Launch
    add_pieces: launcher.Launch | None
    pieces: int  # elements of scratch


class _Operand(NamedTuple):
    """What a plan depends on."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    misalignment: int


def _describe(tensor: Tensor) -> Any:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr() % VECTOR_BYTES


def _check(operands: tuple[Any, ...], dim: int, dtype: torch.dtype) -> None:
    x, starts, order, source, weight, base = operands
    require(
        all(
            (len(t.shape), t.dtype) == (1, torch.int64) and (t.shape[0] < 2 or t.strides == (1,))
            for t in (starts, order)
        ),
        "the row starts and the order must be contiguous vectors of int64",
    )
    require(
        order.shape == (source.shape if source else x.shape[dim : dim + 1])
        and (not source or source.dtype in (torch.int32, torch.int64))
        and (not weight or weight.shape[:-1] == order.shape),
        "the groups do not match the input",
    )
    inner, heads = math.prod(x.shape[dim + 1 :]), weight.shape[1] if weight else 1
    require(heads > 0 and inner % heads == 0, f"{inner} elements cannot have {heads} heads")
    shape = (*x.shape[:dim], starts.shape[0] - 1, *x.shape[dim + 1 :])
    is_alike = not base or (base.shape, base.dtype) == (shape, dtype)
    require(is_alike, "the base does not match the result")


@functools.lru_cache(maxsize=4096)
def _plan(
    described: tuple[Any, ...],
    dim: int,
    dtype: torch.dtype,
    wraps: bool,
    mean: bool,
    device: int,
) -> _Plan | None:
    operands = tuple(operand and _Operand(*operand) for operand in described)
    _check(operands, dim, dtype)
    x, starts, order, source, weight, _ = operands
    rows, terms = starts.shape[0] - 1, order.shape[0]
    sides = [
        merge_axes(x.shape[side], [x.strides[side]]) or [(1, [0])]
        for side in (slice(dim), slice(dim + 1, None))
    ]
    if any(len(side) > 1 for side in sides):
        return None
    (outer, [outer_stride]), (inner, [inner_stride]) = (side[0] for side in sides)
    n, columns = x.shape[dim], outer * inner
    strides = Strides(outer_stride, x.strides[dim], inner_stride)
    is_aligned = inner_stride == 1 and not x.misalignment
    widest = VECTOR_BYTES // x.dtype.itemsize if is_aligned else 1
    vector = math.gcd(widest, inner, strides.outer, strides.axis)

    cores = launcher.hardware(device).multiprocessors
    tile = choose(Work(outer, rows, inner, terms, x.dtype.itemsize, vector, bool(source), cores))
    tiles = cdiv(columns, tile.columns)
    most_anchors = cdiv(tile.pieces * cores, tiles)
    chunk = max(cdiv(terms, most_anchors), 8 * tile.together, 32)
    anchors = cdiv(terms, chunk) if terms > chunk else 0
    tasks = anchors + cdiv(rows, tile.span)

    extents = [max(rows + tile.span, anchors + 256) * (columns + tile.columns), terms, n]
    for operand in filter(None, (x, source, weight)):
        extents.append(sum(map(math.prod, zip(operand.shape, operand.strides, strict=True))))
    constants = segments.Constants(
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        SPAN=tile.span,
        TOGETHER=tile.together,
        SPARSE=tile.sparse,
        ROWS_FIRST=tile.rows_first,
        ROW_AXIS=0 if _is_across_rows(outer, inner) else 1,
        VECTOR=vector,
        WRAPS=wraps,
        MEAN=mean,
        PIECES_CHECK=max(rows, terms) < 4 * anchors * tiles * segments.CHECKED.value,
        MATH=tl.float64 if dtype == torch.float64 else tl.float32,
        TOTAL=tl.float32 if x.dtype.itemsize == 2 else tl.float64,
        INDEX=tl.int32 if max(extents) < 2**30 else tl.int64,
    )
    shared = {"rows": rows, "sources": terms, "chunk": chunk, "columns": columns, "K": constants}
    shared["inner"] = inner if outer > 1 else None
    arguments = shared | {
        "n": n,
        "anchors": anchors,
        "tasks": tasks,
        "x_strides": tuple(strides),
        "source_stride": source.strides[0] if source else 0,
        "weight_strides": tuple(weight.strides) if weight else (0, 0),
        "head_width": inner // weight.shape[1] if weight and weight.shape[1] > 1 else None,
    }
    first = bind(segments.sum_segments, tasks * tiles, tile.warps, device, arguments)
    second = bind(segments.add_pieces, anchors * tiles, 4, device, shared) if anchors else None
    return _Plan(first, second, anchors * columns)


def segment_sum(
    x: Tensor,
    dim: int,
    starts: Tensor,
    order: Tensor,
    dtype: torch.dtype,
    source: Tensor | None,
    wraps: bool,
    weight: Tensor | None,
    mean: bool,
    base: Tensor | None,
) -> Tensor:
    check_dim(x, dim)
    require(starts.numel() > 0, "the row starts must not be empty")
    shape, device = list(x.shape), x.get_device()
    shape[dim] = starts.size(0) - 1
    base = None if base is None else base.contiguous()
    tensors = x, starts, order, source, weight, base
    operands = tuple([None if t is None else _describe(t) for t in tensors])
    if not all(shape):
        return x.new_empty(shape, dtype=dtype)
    plan = _plan(operands, dim, dtype, wraps, mean, device)
    if plan is None:
        x = x.contiguous()
        return segment_sum(x, dim, starts, order, dtype, source, wraps, weight, mean, base)

    out, pieces = x.new_empty(shape, dtype=dtype), None
    if plan.add_pieces:
        pieces = x.new_empty(plan.pieces, dtype=torch.promote_types(dtype, torch.float32))
    plan.sum_segments.on(device, *tensors, out, pieces)
    if plan.add_pieces:
        plan.add_pieces.on(device, starts, order, base, out, pieces)
    return out
