"""Scales the rows of a matrix in place, and touches none whose factor is 1."""

import functools

import triton
import triton.language as tl
from torch import Tensor

from .launcher import VECTOR_BYTES, Launch, cdiv, next_power_of_2

_TILE = 8192


@triton.jit(do_not_specialize=["factors", "rows"])
def _scale_rows(x, factors, rows: tl.int64, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    tiles = tl.cdiv(n, COLUMNS)
    row = (tl.program_id(0) // tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    factor = tl.load(factors + row, row < rows, 1)
    if tl.max((factor != 1).to(tl.int32)):
        column = tl.program_id(0) % tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        mask = (factor != 1) & (column < n)
        tl.store(x + row * n + column, tl.load(x + row * n + column, mask) * factor, mask)


@functools.lru_cache(maxsize=4096)
def _plan(n: int, *_: object) -> tuple[Launch, int, int]:
    """With the shape of its tiles. The last arguments are the rest of Triton's specialisation."""
    columns = min(next_power_of_2(n), _TILE)
    rows = min(_TILE // columns, 1024)
    return Launch(_scale_rows, {"n": n, "ROWS": rows, "COLUMNS": columns}, 8), rows, columns


def scale_rows_(x: Tensor, factors: Tensor) -> Tensor:
    """`x` is contiguous, and `factors` has an element for each of its rows."""
    (rows, n), device = x.shape, x.get_device()
    launch, *tile = _plan(n, device, x.dtype, factors.dtype, x.data_ptr() % VECTOR_BYTES)
    launch(device, cdiv(rows, tile[0]) * cdiv(n, tile[1]), (x, factors.contiguous()), (rows,))
    return x
