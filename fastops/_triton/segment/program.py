"""Reads the text of a program, and lays its operands out for the kernels.

The text may come from a file, so it is only ever matched against the table below.
"""

import ctypes
import functools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..checks import require
from ..launcher import VECTOR_BYTES, Constants, rounded_up
from ..layout import merge_axes

MOST_INDICES = 3
_MOST_AXES = 3  # of a slice, once they are merged

_LOADS = {"edge": 1, "row": 1, "shared": 1, "gather": 2, "wrap": 2}
_ARITIES = {
    **_LOADS,
    **dict.fromkeys(["const", "abs", "exp", "log", "sqrt", "tanh", "float16", "bfloat16"], 1),
    **dict.fromkeys(["add", "sub", "mul", "div", "div_rn", "max", "min", "lt", "le", "eq"], 2),
    "where": 3,
}
_DTYPES = torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.float64


@dataclass(frozen=True, repr=False)
class Instruction(Constants):
    op: str
    a: int  # for a constant, its bits
    b: int = 0
    c: int = 0

    @property
    def is_load(self) -> bool:
        return self.op in _LOADS


@dataclass(frozen=True, repr=False)
class Program(Constants):
    STEPS: tuple[Instruction, ...]
    LOADS: tuple[Instruction, ...]  # by their operands
    WRAPS: tuple[bool, ...]  # for each index
    VECTOR: int  # columns that lie side by side, in those operands where any do
    VECTORS: tuple[int, ...]  # that for each such operand, and 1 for the others
    REPEATS: tuple[int, ...]  # of those columns, how many share one load, as of a head's weight
    MATH: tl.dtype


class Described(NamedTuple):
    """What a launch depends on, of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    misalignment: int


class Messages(NamedTuple):
    program: Program
    outer: int
    inner: int
    itemsize: int  # the least of the operands that fill a slice
    wide_loads: int  # of whole slices, for each entry; a row's own slice counts as half
    extent: int  # a bound on every offset
    arguments: dict[str, Any]  # for the kernel


class _Unfoldable(Exception):
    """The operand of this number has too many axes that do not merge."""


def planned(count: int) -> int:
    """Triton takes a count from 2^31 on in 64 bits, so no plan may serve both sides of that."""
    return rounded_up(count + (count == 2**31))


def describe(tensors: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """As the fields of `Described`, which would take longer to make. Every call pays for this."""
    return tuple(
        [
            None if t is None else (t.shape, t.stride(), t.dtype, t.data_ptr() % VECTOR_BYTES)
            for t in tensors
        ]
    )


def _with_planned_count(x: Described, dim: int) -> Described:
    require(0 <= dim < len(x.shape), f"bad dim {dim}")
    return x._replace(shape=(*x.shape[:dim], planned(x.shape[dim]), *x.shape[dim + 1 :]))


class Inputs(NamedTuple):
    """A program, with what it reads."""

    operands: tuple[Described, ...]
    indices: tuple[Described, ...]
    text: str
    dim: int

    @classmethod
    def of(cls, operands: Sequence[Any], indices: Sequence[Any], text: str, dim: int) -> "Inputs":
        """Takes the tensors as `describe` gives them."""
        make = Described._make
        return cls(tuple(map(make, operands)), tuple(map(make, indices)), text, dim)

    def for_plan(self) -> "Inputs":
        """Without what changes from batch to batch: the exact counts, and where an index starts."""
        operands = [_with_planned_count(x, self.dim) for x in self.operands]
        indices = [_with_planned_count(i._replace(misalignment=0), 0) for i in self.indices]
        return Inputs(tuple(operands), tuple(indices), self.text, self.dim)

    def result_shape(self, count: int) -> tuple[int, ...]:
        shape = self.operands[0].shape
        return *shape[: self.dim], count, *shape[self.dim + 1 :]


def folding(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Calls the kernel again with a copy of any operand whose strides it cannot follow."""

    @functools.wraps(kernel)
    def call(operands: list[Tensor], *args: Any) -> Tensor:
        try:
            return kernel(operands, *args)
        except _Unfoldable as unfoldable:
            copies = (
                x.contiguous() if (i,) == unfoldable.args else x for i, x in enumerate(operands)
            )
            return call([*copies], *args)

    return call


def _instruction(line: str, limits: Sequence[int], is_double: bool) -> Instruction:
    op, *words = line.split(" ")
    require(_ARITIES.get(op) == len(words), f"bad instruction {line}")
    if op == "const":
        number = ctypes.c_double(float(words[0])) if is_double else ctypes.c_float(float(words[0]))
        return Instruction(op, int.from_bytes(number, sys.byteorder, signed=True))
    limits = limits[1:] if op in _LOADS else [limits[0]] * 3
    fits = all(w.isdecimal() and int(w) < limit for w, limit in zip(words, limits, strict=False))
    require(fits, f"bad instruction {line}")
    return Instruction(op, *map(int, words))


@functools.lru_cache(maxsize=4096)
def _parse(text: str, operands: int, indices: int, is_double: bool) -> tuple[Instruction, ...]:
    lines = enumerate(text.split(";"))
    return tuple(_instruction(line, (i, operands, indices), is_double) for i, line in lines)


def _column_axes(x: Described, dim: int) -> list[tuple[int, int]]:
    """The sizes and steps, from the innermost."""
    return [(size, step) for size, [step] in merge_axes(x.shape, [x.strides], skip=dim)][::-1]


def _layout(x: Described, dim: int) -> tuple[int | None, ...]:
    """As `messages.locate` takes it. What the kernel need not compute is None."""
    axes = _column_axes(x, dim)
    steps = [step or None for _, step in axes] + [None] * _MOST_AXES
    sizes = [size for size, _ in axes[:-1]] + [None] * _MOST_AXES
    return x.strides[dim], steps[0], sizes[0], steps[1], sizes[1], steps[2]


def _vector(operands: Sequence[Described], dim: int, inner: int) -> tuple[int, list[bool]]:
    axes = [_column_axes(x, dim) for x in operands]
    are_vectors = [bool(own) and own[0][1] == 1 for own in axes]
    vector = math.gcd(VECTOR_BYTES // 2, inner)
    for x, own, is_vector in zip(operands, axes, are_vectors, strict=True):
        if is_vector:
            numbers = [own[0][0], x.strides[dim], *(step for _, step in own[1:])]
            vector = 1 if x.misalignment else math.gcd(vector, *numbers)
    return vector, are_vectors


def _repeats(x: Described, dim: int, vector: int) -> int:
    axes = _column_axes(x, dim)
    return math.gcd(vector, axes[0][0]) if len(axes) > 1 and axes[0][1] == 0 else 1


def bind(inputs: Inputs, dtype: torch.dtype) -> Messages:
    """`dtype` is the arithmetic's, or narrower."""
    operands, indices, text, dim = inputs
    steps = _parse(text, len(operands), len(indices), dtype == torch.float64)
    loads = sorted((step for step in steps if step.is_load), key=lambda load: load.a)
    is_whole = [load.a for load in loads] == list(range(len(operands)))
    require(is_whole, "a program must load each operand once")
    uses = [{load.op for load in loads if load.b == j} for j in range(len(indices))]
    fits = len(indices) <= MOST_INDICES and all(len(ops & {"gather", "wrap"}) == 1 for ops in uses)
    require(fits, f"a program must use each of at most {MOST_INDICES} indices in one way")
    are_indices = all(len(i.shape) == 1 and i.dtype in (torch.int32, torch.int64) for i in indices)
    require(are_indices, "indices must be a vector of int32 or int64")
    sides = {(math.prod(x.shape[:dim]), math.prod(x.shape[dim + 1 :])) for x in operands}
    require(len(sides) == 1, "the segments do not match the input")
    for number, x in enumerate(operands):
        require(x.dtype in _DTYPES, f"an operand cannot be {x.dtype}")
        if len(_column_axes(x, dim)) > _MOST_AXES:
            raise _Unfoldable(number)

    outer, inner = sides.pop()
    vector, are_vectors = _vector(operands, dim, inner)
    whole = [load for load in loads if all(step for _, step in _column_axes(operands[load.a], dim))]
    wide = [operands[load.a] for load in whole if load.op not in ("row", "shared")]
    itemsize = max(min(x.dtype.itemsize for x in wide or operands), 2)
    vector = math.gcd(vector, VECTOR_BYTES // itemsize) if any(are_vectors) else 1
    program = Program(
        STEPS=steps,
        LOADS=tuple(loads),
        WRAPS=tuple("wrap" in ops for ops in uses),
        VECTOR=vector,
        VECTORS=tuple(vector if is_vector else 1 for is_vector in are_vectors),
        REPEATS=tuple(_repeats(x, dim, vector) for x in operands),
        MATH=tl.float64 if dtype == torch.float64 else tl.float32,
    )
    wide_loads = len(wide) + sum(load.op == "row" for load in whole) // 2
    extent = max(
        max(*x.shape, sum(map(math.prod, zip(x.shape, x.strides, strict=True))))
        for x in (*operands, *indices)
    )
    arguments = {
        "layouts": tuple(_layout(x, dim) for x in operands),
        "index_strides": (*(index.strides[0] for index in indices), 0),
    }
    return Messages(program, outer, inner, itemsize, wide_loads, extent, arguments)


def count_entries(inputs: Inputs) -> int:
    """Where no `perm` tells."""
    operands, indices, text, dim = inputs
    if indices:
        return indices[0].shape[0]
    steps = _parse(text, len(operands), 0, False)
    edges = [operands[step.a].shape[dim] for step in steps if step.op == "edge"]
    require(bool(edges), "nothing tells the number of entries")
    return edges[0]


def check_counts(program: Program, inputs: Inputs, rows: int | None, entries: int) -> list[int]:
    """Checks what a plan cannot, and returns how many slices each index may name."""
    limits, fits = [-1] * MOST_INDICES, True
    for x, load in zip(inputs.operands, program.LOADS, strict=True):
        n, op, j = x.shape[inputs.dim], load.op, load.b
        if op in ("gather", "wrap"):
            fits &= limits[j] in (-1, n) and inputs.indices[j].shape[0] == entries
            limits[j] = n
        else:
            fits &= n == (entries if op == "edge" else rows if op == "row" else 1)
    require(fits, "the segments do not match the input")
    return limits


def as_arguments(
    operands: list[Tensor], indices: list[Tensor], *others: Tensor | None
) -> tuple[list[Any], list[Any]]:
    """The tensors that a kernel takes first, and their pointers."""
    rest = [*indices, *[None] * (MOST_INDICES - len(indices)), *others]
    pointers = [None if tensor is None else tensor.data_ptr() for tensor in rest]
    return [tuple(operands), *rest], [tuple(map(Tensor.data_ptr, operands)), *pointers]
