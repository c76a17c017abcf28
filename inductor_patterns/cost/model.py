"""Decides whether a graph gains by calling a kernel that Inductor cannot fuse with its neighbours.

A rule states its gain in copy times: multiples of the time to copy the bytes that the op must
touch. The gains were measured on an H100 and on x86 cores, on the benchmark's cases and shapes
around them.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from ..core import reasons
from ..core.compat import parallel_num_threads
from ..core.nodes import aten, hint, hinted_shape, value
from ..core.reasons import Reason
from .fusion import has_neighbour, is_in_memory, is_stored, needs_padded_rows, producer

# From this size on, malloc maps fresh pages for every result. We ask for huge ones; Inductor not.
FRESH_PAGES = 32 << 20


class _Device(NamedTuple):
    bytes_per_us: float
    least_gain_us: float  # covers the host's cost of one more call


DEVICES = {"cuda": _Device(3e6, 10), "cpu": _Device(4e4, 40)}


class Shape(NamedTuple):
    """A reduction as the kernels see it, at the sizes being compiled."""

    outer: int
    n: int
    inner: int
    stride: int  # the smallest among the reduced axes
    dtype: torch.dtype
    device: str
    has_spare_buffer: bool  # Inductor could write the result over an input

    @property
    def bytes(self) -> int:
        return self.outer * self.n * self.inner * self.dtype.itemsize


# The copy times by which our kernel beats Inductor's, when each stands alone. Zero if it does not.
Gain = Callable[[Shape], float]


def has_tall_columns(shape: Shape) -> bool:
    """On the CPU Inductor walks down each column, which is slow once those outgrow the caches."""
    # Rows a multiple of 1 KiB apart compete for a few of the cache's sets.
    evicts_itself = shape.n >= 2048 or shape.stride * shape.dtype.itemsize % 1024 == 0
    least_mib = min(2 * parallel_num_threads(), 8) if evicts_itself else 16
    return shape.n >= 256 and shape.bytes >= least_mib << 20


def _bytes(node: Node) -> int:
    return math.prod(hint(size) or 0 for size in value(node).shape) * value(node).element_size()


def takes_fresh_pages(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and (hint(tensor.numel()) or 0) * tensor.itemsize >= FRESH_PAGES


def reason_to_decline(
    inputs: Sequence[Node],
    dims: Sequence[int],
    result: Node,
    gain: Gain,
    read_only: Sequence[Node] = (),
) -> Reason | None:
    """Why the graph would not gain, if it would not.

    `read_only` holds the nodes of an op that does little but read its input. Inductor can do that
    on the way, in any kernel that reads or writes the same tensor.
    """
    x = value(inputs[0])
    if (sizes := hinted_shape(x)) is None:
        return reasons.SIZED_BY_DATA
    n = math.prod(sizes[dim] for dim in dims)
    inner = math.prod(sizes[dims[-1] + 1 :])
    outer = math.prod(sizes) // max(n * inner, 1)
    stride = min((hint(x.stride(dim)) or 0 for dim in dims if sizes[dim] > 1), default=1)
    spare = producer(inputs[0]).op == "call_function"
    device = DEVICES[x.device.type]
    least_gain = device.least_gain_us * device.bytes_per_us

    copy_times = gain(Shape(outer, n, inner, stride, x.dtype, x.device.type, spare))
    saved = copy_times * sum(map(_bytes, (*inputs, result)))
    if not copy_times:
        return reasons.AS_FAST
    if saved < least_gain:
        return reasons.TOO_SMALL
    if not is_stored(result) and 8 * _bytes(result) > _bytes(inputs[0]):
        return reasons.FUSED_WITH_USER
    if needs_padded_rows(result):
        return reasons.NEEDS_PADDING
    # What Inductor would have kept in registers must now be written, and read back.
    unfused = [node for node in inputs if not is_in_memory(node)]
    transposes = any(node.target is aten.clone.default for node in unfused)
    if transposes or saved - 2 * sum(map(_bytes, unfused)) < least_gain:
        return reasons.FUSED_WITH_INPUT
    is_shared = read_only and has_neighbour(inputs[0], read_only)
    if is_shared and saved - _bytes(inputs[0]) < least_gain:
        return reasons.SHARES_ITS_PASS
    return None
