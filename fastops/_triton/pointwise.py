"""The pointwise driver, for up to three operands that broadcast.

It walks the result flat, whatever its shape, so a last axis of 3 loads as wide as one of 768.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .checks import require
from .launcher import VECTOR_BYTES, Constants, Launch, cdiv
from .layout import merge_axes
from .reducer import Params, for_result

_BLOCK_BYTES, _WARPS = 4096, 4
_AS_RESULT = tl.constexpr(-1)  # an operand that is laid out as the result is


@dataclass(frozen=True, eq=False, repr=False)
class Pointwise(Constants):
    function: Any  # jitted, of `(x, y, z, params, OP)`
    constants: Any = None  # these two are as in `Reducer`
    precise: bool | None = None


@triton.jit
def _load(pointer, index, mask, sizes, strides, MOVES: tl.constexpr, VECTOR: tl.constexpr):
    """MOVES has a bit for each axis whose stride is not 0."""
    LAST: tl.constexpr = len(sizes) - 1
    offset = index
    if MOVES != _AS_RESULT:
        offset = tl.zeros_like(index)
        for axis in tl.static_range(LAST, -1, -1):
            # Rounding to VECTOR changes no value, and proves the alignment of wide loads.
            size = sizes[axis] // VECTOR * VECTOR if axis == LAST else sizes[axis]
            if MOVES >> axis & 1:
                step = strides[axis]
                if axis < LAST and MOVES >> LAST:
                    step = step // VECTOR * VECTOR
                offset += (index % size if axis > 0 else index) * step
            index //= size
    return tl.load(pointer + offset, mask)


@triton.jit
def _apply(
    operands, out, index, mask, sizes, strides, params,
    OP: tl.constexpr, MOVES: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    MATH: tl.constexpr = params.scale.dtype
    x = _load(operands[0], index, mask, sizes, strides[0], MOVES[0], VECTOR).to(MATH)
    y = _load(operands[1], index, mask, sizes, strides[1], MOVES[1], VECTOR).to(MATH)
    z = _load(operands[2], index, mask, sizes, strides[2], MOVES[2], VECTOR).to(MATH)
    tl.store(out + index, OP.function(x, y, z, params, OP), mask)


@triton.jit(do_not_specialize=["count"])
def map_elements(
    x, y, z, out, p: tl.float64, count, sizes, strides,
    OP: tl.constexpr, MOVES: tl.constexpr, BLOCK: tl.constexpr, VECTOR: tl.constexpr,
    INDEX: tl.constexpr,
):  # fmt: skip
    MATH: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    params = Params(tl.full((), 1, MATH), tl.full((), p, tl.float64), 1.0)
    first = tl.program_id(0).to(INDEX) * BLOCK
    index = first + tl.arange(0, BLOCK)
    # A mask that ends within a vector makes every access scalar, so only the last block has one.
    for MASKED in tl.static_range(2):
        if (first + BLOCK > count) == MASKED:
            _apply(
                (x, y, z), out, index, index < count if MASKED else None, sizes, strides,
                params, OP, MOVES, VECTOR,
            )  # fmt: skip


@functools.lru_cache(maxsize=4096)
def _plan(
    op: Pointwise,
    shape: tuple[int, ...],
    operands: tuple[tuple[tuple[int, ...], tuple[int, ...], torch.dtype, int], ...],
    dtype: torch.dtype,
    device: int,
) -> tuple[Launch, int]:  # with its programs
    """`operands` holds the shape, strides, dtype and misalignment of each."""
    for own, *_ in operands:
        pairs = zip(own[::-1], shape[::-1], strict=False)
        fits = len(own) <= len(shape) and all(size in (1, whole) for size, whole in pairs)
        require(fits, "an operand does not broadcast")
    expanded = [
        [0] * (len(shape) - len(own)) + [s * (size > 1) for size, s in zip(own, steps, strict=True)]
        for own, steps, _, _ in operands
    ]
    merged = merge_axes(shape, expanded) or [(1, [1] * len(operands))]
    sizes = tuple(size for size, _ in merged)
    strides = list(zip(*(steps for _, steps in merged), strict=True))
    dense = tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))

    itemsize = operands[0][2].itemsize
    outer_steps = (step for steps in strides if steps[-1] for step in steps[:-1])
    vector = math.gcd(VECTOR_BYTES // itemsize, sizes[-1], *outer_steps)
    count = math.prod(sizes)
    extent = max(count, *(sum(map(math.prod, zip(sizes, s, strict=True))) for s in strides))
    block = _BLOCK_BYTES // itemsize
    arguments = {
        "count": count,
        "sizes": sizes,
        "strides": tuple(strides),
        "MOVES": tuple(
            _AS_RESULT.value if s == dense else sum(1 << a for a, step in enumerate(s) if step)
            for s in strides
        ),
        "OP": for_result(op, dtype.itemsize),
        "BLOCK": block,
        "VECTOR": vector,
        "INDEX": tl.int32 if extent < 2**30 else tl.int64,
    }
    return Launch(map_elements, arguments, _WARPS), cdiv(count, block)


def broadcast(
    op: Pointwise, out: Tensor, x: Tensor, y: Tensor, z: Tensor, p: float = 0.0
) -> Tensor:
    """Fills the contiguous `out`."""
    if out.numel() == 0:
        return out
    tensors, device = (x, y, z, out), out.get_device()
    pointers = x.data_ptr(), y.data_ptr(), z.data_ptr(), out.data_ptr()
    operands = tuple(
        (t.shape, t.stride(), t.dtype, at % VECTOR_BYTES)
        for t, at in zip((x, y, z), pointers, strict=False)
    )
    launch, programs = _plan(op, out.shape, operands, out.dtype, device)
    launch(device, programs, tensors, (p,), pointers)
    return out
