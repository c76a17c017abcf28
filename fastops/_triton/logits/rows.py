"""How a program reads one row of logits, and of the teacher or the weights beside it.

A tile is `[LANES, VECTOR]`. Each lane is 16 bytes that one thread loads at once, so what a lane
gathers over the row needs nothing from other threads until the end.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from ..launcher import Constants
from ..math import tanh


@dataclass(frozen=True, repr=False)
class Kind(Constants):
    """What one binary is compiled for."""

    MATH: tl.dtype
    PRECISE: bool  # the logits have more than 16 bits
    QUICK_LOG: bool  # the hardware's logarithm is far finer than the logits
    LANES: int
    VECTOR: int
    RAGGED: bool  # a row may begin or end inside a vector
    IN_STEP: tuple[bool, ...]  # for x, `other` and `out`: their vectors begin at a row's `head`
    CAPS: tuple[bool, bool]  # of the student and the teacher
    SOFT: bool  # there is a second distribution, with a scale of its own
    REDUCES: bool
    ZEROES: bool
    NAMES: str  # of the table of statistics
    GRADS: str  # of the table of gradients
    NEEDS: str  # of teacher_max, weight_sum and mixture_kl, each of which stands for its kind


@triton.constexpr_function
def has(names, *wanted: str):
    return any(name in names.split() for name in wanted)


@triton.constexpr_function
def length(names):
    return len(names.split())


@triton.constexpr_function
def nth(names, line):
    return names.split()[line]


@triton.constexpr_function
def place(names, name):
    return names.split().index(name)


@triton.constexpr_function
def classes_before(names, line):
    """How many of the earlier statistics take a class."""
    return sum(name in ("log_prob", "key") for name in names.split()[:line])


class Row(NamedTuple):
    """`x` and `other` point at the first aligned vector, which is class `head`."""

    x: tl.tensor
    other: tl.tensor
    head: tl.tensor
    body: tl.tensor  # the classes in whole vectors
    classes: tl.tensor
    keys: tuple  # the slope and the cap, and the teacher's
    scales: tuple  # of p, s and q


@triton.jit
def start(base, row, stride, head, IS_ALIGNED: tl.constexpr, K: tl.constexpr):
    offset = row * stride + head
    return base + (offset // K.VECTOR * K.VECTOR if IS_ALIGNED else offset)


@triton.jit
def body_tile(row, step, K: tl.constexpr):
    """Positions from `head` on, and which of them exist."""
    lane = step * (K.LANES * K.VECTOR) + tl.arange(0, K.LANES)[:, None] * K.VECTOR
    position = lane + tl.arange(0, K.VECTOR)[None, :]
    return position, tl.broadcast_to(lane < row.body, position.shape)


@triton.jit
def ends_tile(row, K: tl.constexpr):
    """One lane for what precedes the whole vectors, and one for what follows them."""
    lane = tl.arange(0, K.LANES)[:, None]
    position = tl.where(lane == 0, -K.VECTOR, row.body) + tl.arange(0, K.VECTOR)[None, :]
    return position, (lane < 2) & (position >= -row.head) & (position < row.classes - row.head)


@triton.jit
def steps(row, K: tl.constexpr):
    return tl.cdiv(row.body, K.LANES * K.VECTOR)


@triton.jit
def to_keys(logits, row, SIDE: tl.constexpr, K: tl.constexpr):
    scaled = logits.to(K.MATH) * row.keys[2 * SIDE]
    return tanh(scaled, K.PRECISE) * row.keys[2 * SIDE + 1] if K.CAPS[SIDE] else scaled


@triton.jit
def load_keys(row, position, mask, EVICT: tl.constexpr, K: tl.constexpr):
    """The student's keys, and the teacher's or the weights. Padding counts for nothing."""
    logits = tl.load(row.x + position, mask, 0.0, eviction_policy=EVICT)
    keys = tl.where(mask, to_keys(logits, row, 0, K), float("-inf"))
    other = keys
    if has(K.NEEDS, "teacher_max"):
        logits = tl.load(row.other + position, mask, 0.0, eviction_policy=EVICT)
        other = tl.where(mask, to_keys(logits, row, 1, K), float("-inf"))
    elif has(K.NEEDS, "weight_sum"):
        other = tl.load(row.other + position, mask, 0.0, eviction_policy=EVICT).to(K.MATH)
    return keys, other
