"""Predicts which tensors Inductor will store, and which it will fuse into their readers."""

import operator
from collections.abc import Iterator, Sequence

import torch
from torch.fx import Node

from ..core.compat import OpOverload, fallbacks
from ..core.nodes import CAST, HALF_DTYPES, aten, hint, is_backward, is_view, source, value

_MATMULS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)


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


def is_stored(node: Node) -> bool:
    return any(map(_is_opaque, _readers(node)))


def is_read_unrounded(node: Node) -> bool:
    """Whether Inductor may hand the 16-bit `node` to a fused op in float32, before it overflows."""
    return value(node).dtype in HALF_DTYPES and any(
        not _is_opaque(reader) and is_backward(reader) == is_backward(node)
        for reader in _readers(node)
    )


def producer(node: Node) -> Node:
    """Unlike `nodes.base`, it looks into the tuple that an op returns."""
    return producer(source(node)) if _is_view(node) else node


def is_in_memory(node: Node) -> bool:
    node = producer(node)
    # A convolution's result is in memory, but in a layout that Inductor has yet to choose.
    return node.target is not aten.convolution.default and (_is_opaque(node) or is_stored(node))


def _is_cast_for(node: Node, own: Sequence[Node]) -> bool:
    return node.target is CAST and set(node.users) <= set(own)


def has_neighbour(x: Node, own: Sequence[Node]) -> bool:
    """Whether a kernel of Inductor's writes or reads `x` in the same pass, forward or backward."""
    origin = producer(x)
    return any(
        not _is_opaque(node)
        and isinstance(node.meta.get("val"), torch.Tensor)
        and is_backward(node) == is_backward(own[0])
        and node not in own
        and (node is origin or not _is_cast_for(node, own))
        for node in (origin, *_readers(origin))
    )


def is_spent_product(x: Node, own: Sequence[Node]) -> bool:
    """Whether `x` is a matmul's result that only `own` reads, so that Inductor can overwrite it."""
    origin = producer(x)
    return _is_matmul(origin) and all(
        node in own or node.target is aten.sym_size.int or _is_cast_for(node, own)
        for node in _readers(origin)
    )


def is_ragged(tensor: torch.Tensor) -> bool:
    """Inductor pads such rows in its own buffers, since a GPU's matmul is much slower without."""
    is_matrix = tensor.is_cuda and tensor.dim() > 1
    return is_matrix and (hint(tensor.size(-1)) or 0) * tensor.element_size() % 16 != 0


def needs_padded_rows(node: Node) -> bool:
    return is_ragged(value(node)) and any(map(_is_matmul, _readers(node)))


def is_better_made_by_inductor(node: Node) -> bool:
    """Whether Inductor would keep `node` in registers, or store it in a layout of its choice."""
    feeds_convolution = any(r.target is aten.convolution_backward.default for r in _readers(node))
    return not is_stored(node) or needs_padded_rows(node) or feeds_convolution
