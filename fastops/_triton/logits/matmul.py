"""A head's three matmuls on Hopper, which read their number of rows on the device.

So ignored rows cost nothing, and the host never waits to count them. Each is a persistent kernel on
tensor descriptors, which read zeros beyond a matrix and write nothing there.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .. import launcher
from ..launcher import Launch, cdiv, launch_with_indices

# The depth of a step. The weight's gradient reads the logits' up to the next multiple of it.
DEPTH = 64
_DEPTH = tl.constexpr(DEPTH)
# Exponentials up to 2 to this power can be summed and multiplied without overflow.
_HEADROOM = tl.constexpr(80.0)
_UNDERFLOW = tl.constexpr(-200.0)  # 2 to this power is 0, but its product with 0 is no NaN


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    programs: int  # on each multiprocessor


LOGITS = Tile(128, 256, 8, 3, 1)
_TALL, _SMALL = Tile(256, 128, 8, 3, 1), Tile(128, 128, 4, 3, 2)


@triton.jit
def _tile_at(task, down, across, GROUP: tl.constexpr):
    """Neighbouring tasks share their operands in L2."""
    first = task // (GROUP * across) * GROUP
    height, task = tl.minimum(down - first, GROUP), task % (GROUP * across)
    return first + task % height, task // height


@triton.jit
def rows_of_chunk(count, first, rows):
    return tl.minimum(tl.maximum(tl.load(count).to(tl.int32) - first, 0), rows)


@triton.jit
def _logits_tile(x, weight, bias, i, j, classes, width, M: tl.constexpr, N: tl.constexpr):
    logits = tl.zeros((M, N), tl.float32)
    for k in range(0, width, _DEPTH):
        logits = tl.dot(x.load([i, k]), weight.load([j, k]).T, logits)
    if bias is not None:
        label = j + tl.arange(0, N)
        logits += tl.load(bias + label, label < classes, 0.0).to(tl.float32)[None, :]
    return logits


@triton.jit(do_not_specialize=["count", "first", "rows"])
def _multiply_logits(
    bias, count, x, weight, out, first, rows, classes, width, M: tl.constexpr, N: tl.constexpr
):  # fmt: skip
    down, across = tl.cdiv(rows_of_chunk(count, first, rows), M), tl.cdiv(classes, N)
    for task in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        i, j = _tile_at(task, down, across, 16)
        logits = _logits_tile(x, weight, bias, first + i * M, j * N, classes, width, M, N)
        out.store([i * M, j * N], logits.to(out.dtype))


@triton.jit(do_not_specialize=["count", "overflowed", "first", "rows"])
def _multiply_exps(
    bias, count, labels, shifts, peaks, overflowed, sums, x, weight, out, scale, first, rows,
    classes, width, M: tl.constexpr, N: tl.constexpr, REDOES: tl.constexpr, STORES: tl.constexpr,
):  # fmt: skip
    """Stores 2 ** (scale * logits - shift) with a zero at each row's label, and each tile's sums.

    If that overflows anywhere, it notes the largest exponents in `peaks`. The same call then
    `REDOES` the chunk with those as shifts, and else does nothing.
    """
    live = rows_of_chunk(count, first, rows)
    # The weight's gradient reads the first tile even if no row counts.
    down, across = tl.cdiv(tl.maximum(live, (first == 0).to(tl.int32)), M), tl.cdiv(classes, N)
    tasks = down * across * tl.load(overflowed) if REDOES else down * across
    for task in tl.range(tl.program_id(0), tasks, tl.num_programs(0), flatten=True):
        i, j = _tile_at(task, down, across, 16)
        logits = _logits_tile(x, weight, bias, first + i * M, j * N, classes, width, M, N)
        row, column = i * M + tl.arange(0, M), j * N + tl.arange(0, N)[None, :]
        shift = tl.load(shifts + first + row, row < live, float("inf"))
        label = tl.load(labels + first + row, row < live, 0)
        logits = tl.where((column < classes) & (column != label[:, None]), logits, float("-inf"))
        if REDOES:
            shift = tl.maximum(shift, tl.load(peaks + first + row, row < live, 0.0))
        else:
            peak = tl.max(logits, 1) * scale
            overflows = peak > shift + _HEADROOM
            tl.atomic_max(peaks + first + row, peak, overflows, sem="relaxed")
            tl.store(overflowed + 0 * row, 1, overflows)
        exps = tl.exp2(logits * scale - shift[:, None])
        tl.store(sums + j * rows + row, tl.sum(exps, 1), row < live)
        if STORES:
            out.store([i * M, j * N], exps.to(out.dtype))


@triton.jit(do_not_specialize=["count", "first", "rows"])
def _multiply_gradient(
    bias, count, labels, terms, x, weight, out, scale, first, rows, classes, width,
    M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Stores the logits' gradient, `2 ** u * (base + slope * u) + spike * one_hot(label)`.

    Here u is `scale * (logits - max)`. `terms` has a max, a base, a slope and a spike for each row.
    """
    trained = rows_of_chunk(count, first, rows)
    # The weight's gradient reads the first tile even if no row counts.
    down, across = tl.cdiv(tl.maximum(trained, (first == 0).to(tl.int32)), M), tl.cdiv(classes, N)
    for task in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        i, j = _tile_at(task, down, across, 16)
        logits = _logits_tile(x, weight, bias, first + i * M, j * N, classes, width, M, N)
        row = i * M + tl.arange(0, M)
        of_row, trains = terms + (first + row).to(tl.int64) * 4, row < trained
        row_max = tl.load(of_row, trains, float("inf"))[:, None]
        base, slope = tl.load(of_row + 1, trains, 0.0), tl.load(of_row + 2, trains, 0.0)
        spike, label = tl.load(of_row + 3, trains, 0.0), tl.load(labels + first + row, trains, 0)
        # The statistics are those of the rounded logits.
        u = (logits.to(out.dtype).to(tl.float32) - row_max) * scale
        u = tl.where(u > _UNDERFLOW, u, _UNDERFLOW)
        gradient = tl.exp2(u) * (base[:, None] + slope[:, None] * u)
        is_label = tl.arange(0, N)[None, :] == (label.to(tl.int32) - j * N)[:, None]
        gradient = tl.where(is_label, gradient + spike[:, None], gradient)
        out.store([i * M, j * N], gradient.to(out.dtype))


@triton.jit(do_not_specialize=["count", "first", "rows"])
def _multiply_for_input(
    parts, count, grad, weight, first, rows, classes, width, splits, M: tl.constexpr,
    N: tl.constexpr,
):  # fmt: skip
    """Its result has too few tiles to fill the device, so the classes are split too."""
    down, across = tl.cdiv(rows_of_chunk(count, first, rows), M), tl.cdiv(width, N)
    span = tl.cdiv(tl.cdiv(classes, _DEPTH), splits) * _DEPTH
    for task in range(tl.program_id(0), down * across * splits, tl.num_programs(0)):
        part = task // (down * across)
        i, j = _tile_at(task % (down * across), down, across, 16)
        total = tl.zeros((M, N), tl.float32)
        for k in range(part * span, (part + 1) * span, _DEPTH):
            total = tl.dot(grad.load([i * M, k]), weight.load([k, j * N]), total)
        row, column = i * M + tl.arange(0, M)[:, None], j * N + tl.arange(0, N)[None, :]
        to = parts + (part * rows + row).to(tl.int64) * width + column
        tl.store(to, total, (row < rows) & (column < width))


@triton.jit(do_not_specialize=["count", "first", "rows", "x_first"])
def _multiply_for_weight(
    count, grad, x, out, first, rows, x_first, classes, width, M: tl.constexpr, N: tl.constexpr,
    ADDS: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    depth = tl.maximum(rows_of_chunk(count, first, rows), 0 if ADDS else 1)
    down, across = tl.cdiv(classes, M), tl.cdiv(width, N)
    tasks = tl.where(depth > 0, down * across, 0)
    for task in tl.range(tl.program_id(0), tasks, tl.num_programs(0), flatten=N > M):
        i, j = _tile_at(task, down, across, 2048 // M)
        total = tl.zeros((M, N), tl.float32)
        for k in range(0, depth, _DEPTH):
            total = tl.dot(grad.load([k, i * M]).T, x.load([x_first + k, j * N]), total)
        # Shared memory has no room for a whole tile of float32.
        parts = (total,) if PARTS == 1 else total.reshape(M, 2, N // 2).permute(0, 2, 1).split()
        for part in tl.static_range(PARTS):
            if ADDS:  # one program has each tile, so the order of the additions is fixed
                out.atomic_add([i * M, j * N + part * (N // 2)], parts[part].to(out.dtype))
            else:
                out.store([i * M, j * N + part * (N // 2)], parts[part].to(out.dtype))


@functools.lru_cache(maxsize=1024)
def _plan(
    kernel: Any, warps: int, stages: int, device: int, dtypes: Any, *bound: tuple[str, Any]
) -> Launch:
    if "PDL" in kernel.arg_names:
        return launch_with_indices(kernel, warps, device, dict(bound))
    return Launch(kernel, dict(bound), warps, stages=stages)


def launch(
    kernel: Any,
    programs: int,
    tensors: Any,
    *rest: Any,
    warps: int = 4,
    stages: int = 3,
    **bound: Any,
) -> None:
    """Each tensor is aligned, unless the kernel does not specialise on it."""
    device = next(t for t in tensors if t is not None).get_device()
    dtypes = tuple(t if t is None else t.dtype for t in tensors)
    _plan(kernel, warps, stages, device, dtypes, *bound.items())(device, programs, tensors, rest)


def _launch_on_tiles(kernel: Any, tile: Tile, tensors: Any, rest: Any, **bound: Any) -> None:
    programs = tile.programs * launcher.hardware(rest[0].base.get_device()).multiprocessors
    shape = {"warps": tile.warps, "stages": tile.stages, "M": tile.rows, "N": tile.columns}
    launch(kernel, programs, tensors, *rest, **bound, **shape)


def _tiles(matrix: Tensor, rows: int, columns: int) -> TensorDescriptor:
    return TensorDescriptor(matrix, [*matrix.shape], [*matrix.stride()], [rows, columns])


class Layer:
    """Makes the logits of a chunk of the rows of `x`, in `buffer`."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, *, rows: int) -> None:
        self.x, self.weight, self._rows = x, weight, rows
        self._bias = None if bias is None else bias.clone(memory_format=torch.contiguous_format)
        self._sizes = {"classes": weight.size(0), "width": weight.size(1)}
        self.buffer = x.new_empty(rows, cdiv(weight.size(0), 64) * 64)[:, : weight.size(0)]
        self._operands = (
            _tiles(x, LOGITS.rows, DEPTH),
            _tiles(weight, LOGITS.columns, DEPTH),
            _tiles(self.buffer, LOGITS.rows, LOGITS.columns),
        )

    def logits(self, count: Tensor, first: int) -> Tensor:
        rest = *self._operands, first, self._rows
        _launch_on_tiles(_multiply_logits, LOGITS, (self._bias, count), rest, **self._sizes)
        return self.buffer

    def gradient(self, tensors: tuple[Tensor, ...], scale: float, first: int) -> None:
        """`tensors` are those that the kernel takes after the bias."""
        rest = *self._operands, scale, first, self._rows
        _launch_on_tiles(_multiply_gradient, LOGITS, (self._bias, *tensors), rest, **self._sizes)

    def exps(
        self, tensors: tuple[Tensor, ...], scale: float, first: int, rows: int, stores: bool
    ) -> None:
        """`tensors` are those that the kernel takes after the bias."""
        for redoes in (False, True):
            flags = {"REDOES": redoes, "STORES": stores}
            rest = *self._operands, scale, first, rows
            _launch_on_tiles(
                _multiply_exps, LOGITS, (self._bias, *tensors), rest, **self._sizes, **flags
            )


class InputGradient:
    """`parts` add up to a chunk of it."""

    def __init__(self, layer: Layer) -> None:
        (rows, classes), width = layer.buffer.shape, layer.weight.size(1)
        tile = self._tile = LOGITS if width >= 2048 else _SMALL
        tiles = cdiv(rows, tile.rows) * cdiv(width, tile.columns)
        programs = tile.programs * launcher.hardware(layer.x.get_device()).multiprocessors
        # Each part costs a little, and the last wave of tasks may leave programs idle.
        splits = min(range(1, 9), key=lambda n: cdiv(n * tiles, programs) / n * (1 + n / 200))
        self.parts = layer.x.new_empty(splits, rows, width, dtype=torch.float32)
        self._sizes = {"classes": classes, "width": width, "splits": splits}
        self._operands = (
            _tiles(layer.buffer, tile.rows, DEPTH),
            _tiles(layer.weight, DEPTH, tile.columns),
        )

    def __call__(self, count: Tensor, first: int) -> None:
        rest = *self._operands, first, self.parts.size(1)
        _launch_on_tiles(_multiply_for_input, self._tile, (self.parts, count), rest, **self._sizes)


class WeightGradient:
    """Sums the chunks' into `total`. `x` has all the rows, or those of one chunk."""

    def __init__(self, layer: Layer, x: Tensor, dtype: torch.dtype) -> None:
        classes, width = layer.weight.shape
        tile = self._tile = LOGITS if width % LOGITS.columns == 0 else _TALL
        self.total, parts = x.new_empty(classes, width, dtype=dtype), dtype.itemsize // 2
        self._sizes, self._rows = (
            {"classes": classes, "width": width, "PARTS": parts},
            layer.buffer.size(0),
        )
        self._operands = (
            _tiles(layer.buffer, DEPTH, tile.rows),
            _tiles(x, DEPTH, tile.columns),
            _tiles(self.total, tile.rows, tile.columns // parts),
        )

    def __call__(self, count: Tensor, first: int, x_first: int) -> None:
        rest = *self._operands, first, self._rows, x_first
        _launch_on_tiles(
            _multiply_for_weight, self._tile, (count,), rest, **self._sizes, ADDS=first > 0
        )
