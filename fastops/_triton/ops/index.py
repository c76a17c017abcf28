"""The GPU kernels that follow indices: the segment driver's, and the gradient of edge weights."""

import functools
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..checks import as_row, assert_in_range, check_indices, require
from ..launcher import (
    VECTOR_BYTES,
    Launch,
    cdiv,
    launch_with_indices,
    next_power_of_2,
    wait_for_previous_kernel,
)
from ..segment.csr import index_to_csr
from ..segment.edge_map import edge_map
from ..segment.plan import segment_reduce

__all__ = ["edge_dot", "edge_map", "index_to_csr", "segment_reduce"]


def segment_reduce_(*args: Any) -> None:
    segment_reduce(*args, True)


@triton.jit(do_not_specialize=["a_index", "b_index", "dots", "a_rows", "b_rows"])
def _dot_rows(
    a, a_index, b, b_index, out, dots: tl.int64, a_rows: tl.int64, b_rows: tl.int64, strides,
    heads, width: tl.constexpr, DOTS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_previous_kernel(PDL)
    MATH: tl.constexpr = tl.float64 if out.dtype.element_ty == tl.float64 else tl.float32
    dot = tl.program_id(0).to(tl.int64) * DOTS + tl.arange(0, DOTS)[:, None]
    edge, head, live = dot // heads, dot % heads, dot < dots
    a_row, a_exists = as_row(tl.load(a_index + edge * strides[0], live, 0), live, a_rows, False)
    b_row, b_exists = as_row(tl.load(b_index + edge * strides[1], live, 0), live, b_rows, False)
    a += (a_row.to(tl.int64) * heads + head) * width
    b += (b_row.to(tl.int64) * heads + head) * width
    total = tl.zeros((DOTS, COLUMNS), MATH)
    for first in range(0, width, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        mask = a_exists & b_exists & (column < width)
        total += tl.load(a + column, mask, 0).to(MATH) * tl.load(b + column, mask, 0).to(MATH)
    tl.store(out + dot, tl.sum(total, 1, keep_dims=True), live)
    assert_in_range((a_exists & b_exists) == live)


@functools.lru_cache(maxsize=4096)
def _plan(
    heads: int, width: int, strides: tuple[int, int], device: int, *_: object
) -> tuple[Launch, int]:
    """With the dots of one program. The last arguments are the rest of Triton's specialisation."""
    columns = min(next_power_of_2(max(width, 1)), 1024)
    dots = min(2048 // columns, 256)
    tile = {"strides": strides, "heads": heads, "width": width, "DOTS": dots, "COLUMNS": columns}
    return launch_with_indices(_dot_rows, 4, device, tile), dots


def edge_dot(a: Tensor, a_index: Tensor, b: Tensor, b_index: Tensor) -> Tensor:
    check_indices(a_index)
    check_indices(b_index)
    is_alike = a.dim() == 3 and (a.shape[1:], a.dtype) == (b.shape[1:], b.dtype)
    require(is_alike and a_index.shape == b_index.shape, "the inputs differ in shape or dtype")
    edges, device = a_index.size(0), a.get_device()
    out = a.new_empty(edges, a.size(1))
    if out.numel():
        inputs = a.contiguous(), a_index, b.contiguous(), b_index
        kinds = [t.dtype for t in inputs] + [t.data_ptr() % VECTOR_BYTES for t in inputs[::2]]
        strides = a_index.stride(0), b_index.stride(0)
        launch, dots = _plan(*a.shape[1:], strides, device, *kinds)
        counts = out.numel(), a.size(0), b.size(0)
        launch(device, cdiv(out.numel(), dots), (*inputs, out), counts)
    return out
