"""Whether a graph gains by calling a kernel that Inductor cannot fuse with its neighbours.

Times are counted in floors: the time to copy the bytes that the op must touch.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch._inductor.lowering import fallbacks
from torch._inductor.utils import parallel_num_threads
from torch._ops import OpOverload
from torch.fx import Node

from . import reasons
from .nodes import CAST, HALVES, hint, hinted_shape, is_backward, is_view, value
from .reasons import Reason

aten = torch.ops.aten

_MATMULS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)

# From this size on, malloc maps fresh pages for every result. We ask for huge ones; Inductor not.
FRESH_PAGES = 32 << 20


class _Machine(NamedTuple):
    bytes_per_us: float
    least_gain_us: float  # covers the host's cost of one more call


MACHINES = {"cuda": _Machine(3e6, 10), "cpu": _Machine(4e4, 40)}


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


# The floors by which our kernel beats Inductor's, when each stands alone.
Saving = Callable[[Shape], float]


def has_tall_columns(shape: Shape) -> bool:
    """On the CPU Inductor walks down each column, which is slow once those outgrow the caches."""
    # Rows a multiple of 1 KiB apart compete for a few of the cache's sets.
    evicts_itself = shape.n >= 2048 or shape.stride * shape.dtype.itemsize % 1024 == 0
    least_mib = min(2 * parallel_num_threads(), 8) if evicts_itself else 16
    return shape.n >= 256 and shape.bytes >= least_mib << 20


def _is_view(node: Node) -> bool:
    """Of a tensor, or of one in a tuple."""
    return node.target is operator.getitem or is_view(node)


def _is_matmul(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.overloadpacket in _MATMULS


def _is_opaque(node: Node) -> bool:
    """Whether Inductor calls `node` as it is, with operands and result in memory."""
    target = node.target
    if not isinstance(target, OpOverload):
        return node.op != "call_function"
    return target.namespace not in ("aten", "prims") or _is_matmul(node) or target in fallbacks


def _readers(node: Node) -> Iterator[Node]:
    """The users of `node`, looking through views."""
    for user in node.users:
        yield from _readers(user) if _is_view(user) else [user]


def _is_stored(node: Node) -> bool:
    return any(map(_is_opaque, _readers(node)))


def is_read_unrounded(node: Node) -> bool:
    """Whether Inductor may hand the 16-bit `node` to a fused op in float32, before it overflows."""
    return value(node).dtype in HALVES and any(
        not _is_opaque(reader) and is_backward(reader) == is_backward(node)
        for reader in _readers(node)
    )


def _base(node: Node) -> Node:
    while _is_view(node):
        node = node.all_input_nodes[0]
    return node


def is_in_memory(node: Node) -> bool:
    node = _base(node)
    # A convolution's result is in memory, but in a layout that Inductor has yet to choose.
    return node.target is not aten.convolution.default and (_is_opaque(node) or _is_stored(node))


def _is_cast_for(node: Node, own: Sequence[Node]) -> bool:
    return node.target is CAST and set(node.users) <= set(own)


def _has_neighbour(x: Node, own: Sequence[Node]) -> bool:
    """Whether a kernel of Inductor's writes or reads `x` in the same pass, forward or backward."""
    source = _base(x)
    return any(
        not _is_opaque(node)
        and isinstance(node.meta.get("val"), torch.Tensor)
        and is_backward(node) == is_backward(own[0])
        and node not in own
        and (node is source or not _is_cast_for(node, own))
        for node in (source, *_readers(source))
    )


def _bytes(node: Node) -> int:
    return math.prod(hint(size) or 0 for size in value(node).shape) * value(node).element_size()


def takes_fresh_pages(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and (hint(tensor.numel()) or 0) * tensor.itemsize >= FRESH_PAGES


def is_spent_product(x: Node, own: Sequence[Node]) -> bool:
    """Whether `x` is a matmul's result that only `own` reads, so that Inductor can overwrite it."""
    source = _base(x)
    return _is_matmul(source) and all(
        node in own or node.target is aten.sym_size.int or _is_cast_for(node, own)
        for node in _readers(source)
    )


def is_ragged(tensor: torch.Tensor) -> bool:
    """Inductor pads such rows in its own buffers, since a GPU's matmul is much slower without."""
    is_matrix = tensor.is_cuda and tensor.dim() > 1
    return is_matrix and (hint(tensor.size(-1)) or 0) * tensor.element_size() % 16 != 0


def _needs_padded_rows(node: Node) -> bool:
    return is_ragged(value(node)) and any(map(_is_matmul, _readers(node)))


def is_better_made_by_inductor(node: Node) -> bool:
    """Whether Inductor would keep `node` in registers, or store it in a layout of its choice."""
    feeds_convolution = any(r.target is aten.convolution_backward.default for r in _readers(node))
    return not _is_stored(node) or _needs_padded_rows(node) or feeds_convolution


def objection(
    inputs: Sequence[Node],
    dims: Sequence[int],
    result: Node,
    saving: Saving,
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
    spare = _base(inputs[0]).op == "call_function"
    machine = MACHINES[x.device.type]
    least_gain = machine.least_gain_us * machine.bytes_per_us

    floors = saving(Shape(outer, n, inner, stride, x.dtype, x.device.type, spare))
    saved = floors * sum(map(_bytes, (*inputs, result)))
    if not floors:
        return reasons.AS_FAST
    if saved < least_gain:
        return reasons.TOO_SMALL
    if not _is_stored(result) and 8 * _bytes(result) > _bytes(inputs[0]):
        return reasons.FUSED_WITH_USER
    if _needs_padded_rows(result):
        return reasons.NEEDS_PADDING
    # What Inductor would have kept in registers must now be written, and read back.
    unfused = [node for node in inputs if not is_in_memory(node)]
    transposes = any(node.target is aten.clone.default for node in unfused)
    if transposes or saved - 2 * sum(map(_bytes, unfused)) < least_gain:
        return reasons.FUSED_WITH_INPUT
    if (
        read_only
        and _has_neighbour(inputs[0], read_only)
        and saved - _bytes(inputs[0]) < least_gain
    ):
        return reasons.SHARES_ITS_PASS
    return None
