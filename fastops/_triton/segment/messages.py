"""Computes a program's messages in registers. The program is a constant, so its loops unroll.

The kernels that use this must be built without fused multiply-adds. A maximum's gradient compares
it with the messages, which must then have the same bits in every kernel.
"""

import triton
import triton.language as tl

from ..checks import as_row, assert_in_range
from ..math import divide, sqrt, tanh

# Counts change from call to call, and with them where a row of `edge_index` starts. Triton would
# specialise on the members of a tuple, so each index is an argument of its own.
VARYING = ["index_0", "index_1", "index_2", "n_0", "n_1", "n_2"]
# The indices that a program checks at a time.
CHECKED = tl.constexpr(128)


@triton.jit
def aligned(size, VECTOR: tl.constexpr):
    """Changes nothing, but shows the compiler the alignment."""
    return size // VECTOR * VECTOR


@triton.jit
def tile_columns(first, COLUMNS: tl.constexpr, AXIS: tl.constexpr, STEP: tl.constexpr = 1):
    return first + STEP * tl.expand_dims(tl.arange(0, COLUMNS // STEP), 1 - AXIS)


@triton.jit
def _at_columns(x, layout, column, in_columns, VECTOR: tl.constexpr):
    stride, step, size, outer_step, outer_size, outermost_step = layout
    if size is not None:
        size = aligned(size, VECTOR)
    if step is not None:
        x += (column if size is None else column % size) * step
    if outer_step is not None:
        outer = column // size if outer_size is None else column // size % outer_size
        x += outer * aligned(outer_step, VECTOR)
    if outermost_step is not None:
        x += column // size // outer_size * aligned(outermost_step, VECTOR)
    if step is None and outer_step is None and outermost_step is None:
        return x, aligned(stride, VECTOR), True
    else:
        return x, aligned(stride, VECTOR), in_columns


@triton.jit
def locate(
    operands, layouts, first, columns, COLUMNS: tl.constexpr, AXIS: tl.constexpr, P: tl.constexpr
):
    """For each operand, where the tile's columns are in slice 0, its stride, and their mask."""
    located = ()
    for i in tl.static_range(len(operands)):
        column = tile_columns(first, COLUMNS, AXIS, tl.constexpr(P.REPEATS[i]))
        located += (
            _at_columns(
                operands[i], layouts[i], column, column < columns, tl.constexpr(P.VECTORS[i])
            ),
        )
    return located


@triton.jit
def gather_by(vectors, strides, limits, P: tl.constexpr):
    """Each of the program's indices, with its stride and the number of slices that it may name."""
    indices = ()
    for j in tl.static_range(len(P.WRAPS)):
        indices += ((vectors[j], strides[j], limits[j]),)
    return indices


@triton.jit
def _repeat(x, TIMES: tl.constexpr, AXIS: tl.constexpr):
    A: tl.constexpr = x.shape[0]
    B: tl.constexpr = x.shape[1]
    if AXIS == 0:
        return x[:, None, :].broadcast_to(A, TIMES, B).reshape(A * TIMES, B)
    else:
        return x[:, :, None].broadcast_to(A, B, TIMES).reshape(A, B * TIMES)


@triton.jit
def _load(operands, i: tl.constexpr, place, AXIS: tl.constexpr, P: tl.constexpr):
    x, stride, in_columns = operands[i]
    if place is not None:
        x += tl.expand_dims(place[0] * stride, AXIS)
        in_columns &= tl.expand_dims(place[1], AXIS)
    value = tl.load(x, in_columns, 0).to(P.MATH)
    TIMES: tl.constexpr = P.REPEATS[i]
    return value if TIMES == 1 else _repeat(value, TIMES, AXIS)


@triton.jit
def load_fixed(operands, row, mask, AXIS: tl.constexpr, P: tl.constexpr):
    """The operands that are the same for all the entries of a row, and a 0 for each other."""
    values = ()
    for i in tl.static_range(len(operands)):
        if P.LOADS[i].op == "row":
            values += (_load(operands, i, (row, mask), AXIS, P),)
        elif P.LOADS[i].op == "shared":
            values += (_load(operands, i, None, AXIS, P),)
        else:
            values += (0,)
    return values


@triton.jit
def read_indices(indices, position, mask):
    named = ()
    for j in tl.static_range(len(indices)):
        vector, stride, _ = indices[j]
        named += (tl.load(vector + position * stride, mask, 0).to(position.dtype),)
    return named


@triton.jit
def find_slices(indices, named, mask, P: tl.constexpr):
    """For each index, the slice that it has `named`, and whether that exists."""
    slices = ()
    for j in tl.static_range(len(indices)):
        slices += (as_row(named[j], mask, indices[j][2], tl.constexpr(P.WRAPS[j])),)
    return slices


@triton.jit
def load_operands(operands, fixed, position, mask, slices, AXIS: tl.constexpr, P: tl.constexpr):
    values = ()
    for i in tl.static_range(len(operands)):
        if P.LOADS[i].op == "edge":
            values += (_load(operands, i, (position, mask), AXIS, P),)
        elif P.LOADS[i].op == "gather" or P.LOADS[i].op == "wrap":
            values += (_load(operands, i, slices[P.LOADS[i].b], AXIS, P),)
        else:
            values += (fixed[i],)
    return values


@triton.jit
def _apply(OP: tl.constexpr, a, b, c):
    if OP == "abs":
        result = tl.abs(a)
    elif OP == "exp":
        result = tl.exp(a)
    elif OP == "log":
        result = tl.log(a)
    elif OP == "sqrt":
        result = sqrt(a, True)
    elif OP == "tanh":
        result = tanh(a, True)
    elif OP == "float16":
        result = a.to(tl.float16)
    elif OP == "bfloat16":
        result = a.to(tl.bfloat16)
    elif OP == "add":
        result = a + b
    elif OP == "sub":
        result = a - b
    elif OP == "mul":
        result = a * b
    elif OP == "div":
        result = a / b
    elif OP == "div_rn":
        result = divide(a, b)
    elif OP == "max":
        result = tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
    elif OP == "min":
        result = tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)
    elif OP == "lt":
        result = a < b
    elif OP == "le":
        result = a <= b
    elif OP == "eq":
        result = a == b
    else:
        result = tl.where(a != 0, b, c)
    return result.to(a.dtype)


@triton.jit
def _step(loaded, values, P: tl.constexpr):
    """The value of the instruction after those that have `values`."""
    STEP: tl.constexpr = P.STEPS[len(values)]
    if STEP.op == "const":  # by its bits, since Triton would make -0 into +0
        BITS: tl.constexpr = tl.int64 if P.MATH.is_fp64() else tl.int32
        return tl.full((), STEP.a, BITS).to(P.MATH, bitcast=True)
    elif STEP.is_load:
        return loaded[STEP.a]
    else:
        return _apply(tl.constexpr(STEP.op), values[STEP.a], values[STEP.b], values[STEP.c])


@triton.jit
def evaluate(loaded, P: tl.constexpr):
    values = ()
    for _ in tl.static_range(len(P.STEPS)):
        values += (_step(loaded, values, P),)
    return values[len(P.STEPS) - 1]


@triton.jit
def check_indices(indices, entries, task, tasks, P: tl.constexpr):
    """A task's share. To check on the way, Triton would walk the entries a second time."""
    for first in range(task.to(tl.int64) * CHECKED, entries, tasks.to(tl.int64) * CHECKED):
        position = first + tl.arange(0, CHECKED)
        mask = position < entries
        slices = find_slices(indices, read_indices(indices, position, mask), mask, P)
        for j in tl.static_range(len(indices)):
            assert_in_range(slices[j][1] == mask)
