"""The kernel that stores a program's messages, and its plan."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..checks import require
from ..launcher import Launch, cdiv, launch_with_indices, next_power_of_2, wait_for_previous_kernel
from . import messages, program
from .program import Inputs, Program

_TILE = 2048


@triton.jit(do_not_specialize=[*messages.VARYING, "entries"])
def map_edges(
    operands, index_0, index_1, index_2, out, n_0, n_1, n_2, entries, columns, inner, layouts,
    index_strides, ENTRIES: tl.constexpr, COLUMNS: tl.constexpr, INDEX: tl.constexpr,
    P: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_previous_kernel(PDL)
    columns, tiles = messages.aligned(columns, P.VECTOR), tl.cdiv(columns, COLUMNS)
    tile, task = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    first = tile.to(INDEX) * COLUMNS
    column = messages.tile_columns(first, COLUMNS, 1)
    position = task.to(INDEX) * ENTRIES + tl.arange(0, ENTRIES)
    mask = position < entries
    located = messages.locate(operands, layouts, first, columns, COLUMNS, 1, P)
    indices = messages.gather_by((index_0, index_1, index_2), index_strides, (n_0, n_1, n_2), P)
    slices = messages.find_slices(indices, messages.read_indices(indices, position, mask), mask, P)
    fixed = messages.load_fixed(located, position, mask, 1, P)
    loaded = messages.load_operands(located, fixed, position, mask, slices, 1, P)
    value = messages.evaluate(loaded, P)
    position, mask = position[:, None], mask[:, None]
    if inner is None:
        out += position * columns + column
    else:
        inner = messages.aligned(inner, P.VECTOR)
        out += (column // inner * entries + position) * inner + column % inner
    tl.store(out, value != 0 if out.dtype.element_ty.is_int() else value, mask & (column < columns))
    if tile == 0:
        messages.check_indices(indices, entries, task, tl.num_programs(0) // tiles, P)


@functools.lru_cache(maxsize=4096)
def _plan(
    inputs: Inputs, math: torch.dtype, dtype: torch.dtype, entries: int, device: int
) -> tuple[Launch, Program, int, int]:
    """With the entries of one program, and the tiles of columns."""
    is_known = dtype == torch.bool or torch.promote_types(dtype, torch.float32) == math
    require(is_known and dtype.is_floating_point | (dtype == torch.bool), f"no kernel to {dtype}")
    bound = program.bind(inputs, math)
    columns = bound.outer * bound.inner
    width = min(next_power_of_2(max(columns, 1)), 256)
    span = _TILE // max(width, 2)
    largest = max(bound.extent, (entries + _TILE) * (columns + width))
    arguments = bound.arguments | {
        "columns": columns,
        "inner": bound.inner if bound.outer > 1 else None,
        "ENTRIES": span,
        "COLUMNS": width,
        "P": bound.program,
        "INDEX": tl.int32 if largest < 2**30 else tl.int64,
    }
    launch = launch_with_indices(map_edges, 4, device, arguments, fuses=False)
    return launch, bound.program, span, cdiv(columns, width)


@functools.lru_cache(maxsize=4096)
def _check_and_plan(
    operands: tuple[Any, ...],
    indices: tuple[Any, ...],
    text: str,
    dim: int,
    math: torch.dtype,
    dtype: torch.dtype,
    device: int,
) -> tuple[tuple[int, ...], Launch, int, tuple[int, ...]]:
    """The result's shape, and the launch with its programs and numbers, at the exact counts."""
    inputs = Inputs.of(operands, indices, text, dim)
    rounded, entries = inputs.for_plan(), program.count_entries(inputs)
    launch, bound, span, tiles = _plan(rounded, math, dtype, program.planned(entries), device)
    limits = program.check_counts(bound, inputs, None, entries)
    return inputs.result_shape(entries), launch, cdiv(entries, span) * tiles, (*limits, entries)


@program.folding
def edge_map(
    operands: list[Tensor],
    indices: list[Tensor],
    text: str,
    dim: int,
    math: torch.dtype,
    dtype: torch.dtype,
) -> Tensor:
    described, device = map(program.describe, (operands, indices)), operands[0].get_device()
    shape, launch, programs, numbers = _check_and_plan(*described, text, dim, math, dtype, device)
    out = operands[0].new_empty(shape, dtype=dtype)
    if all(shape):
        tensors, pointers = program.as_arguments(operands, indices, out)
        launch(device, programs, tensors, numbers, pointers)
    return out
