"""Predicts which tensors Inductor will store, and which it will fuse into their readers."""

import operator
from collections.abc import Iterator, Sequence

import torch
from torch.fx import Node

from ..core import compat
from ..core.nodes import (
    CAST,
    HALF_DTYPES,
    aten,
    axes,
    descendants,
    hint,
    is_backward,
    is_view,
    likely_bytes,
    source,
    value,
)

_MATMULS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)
_PUTS = (aten.index_put, aten._unsafe_index_put, aten._unsafe_masked_index_put_accumulate)
_ROW_WISE = (aten.scatter_add, aten.scatter_reduce)
_LEFT_TO_ATEN = (aten.index_add, aten.index_reduce)  # where they are not decomposed
_SCATTERS = (*_PUTS, *_ROW_WISE, *_LEFT_TO_ATEN, aten.scatter)


def calls(node: Node, packets: Sequence[object]) -> bool:
    return isinstance(node.target, compat.OpOverload) and node.target.overloadpacket in packets


def is_scatter(node: Node) -> bool:
    return calls(node, _SCATTERS)


def is_gather(node: Node) -> bool:
    return calls(node, (aten.index, aten._unsafe_index, aten.gather, aten.embedding))


def _tags(node: Node) -> Sequence[torch.Tag]:
    return node.target.tags if isinstance(node.target, compat.OpOverload) else ()


def is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in _tags(node) and node.target is not CAST


def is_reduction(node: Node) -> bool:
    return torch.Tag.reduction in _tags(node) or calls(node, (aten.cumsum, torch.ops.prims.var))


def _is_view(node: Node) -> bool:
    """Of a tensor, or of one in a tuple."""
    return node.target is operator.getitem or is_view(node)


def _scatters_through_aten(node: Node) -> bool:
    dtype, device = value(node).dtype, value(node).device.type
    if calls(node, _ROW_WISE):
        reduction = "sum" if calls(node, [aten.scatter_add]) else str(node.args[4])
        op = aten.scatter_reduce_.two
        return compat.use_scatter_fallback(op, reduction, dtype, dtype, device, True)
    adds = calls(node, _PUTS) and node.args[3:] not in ((), (False,))
    has_no_atomics = adds and compat.lacks_atomic_add(dtype)
    return has_no_atomics or torch.are_deterministic_algorithms_enabled()


def is_opaque(node: Node) -> bool:
    """Whether Inductor calls `node` as it is, with operands and result in memory."""
    target = node.target
    if not isinstance(target, compat.OpOverload):
        return node.op != "call_function" or isinstance(target, compat.HigherOrderOperator)
    if is_scatter(node) and not calls(node, _LEFT_TO_ATEN):
        return _scatters_through_aten(node)
    is_foreign = target.namespace not in ("aten", "prims")
    return is_foreign or calls(node, (*_MATMULS, *_LEFT_TO_ATEN)) or target in compat.fallbacks


def readers(node: Node) -> Iterator[Node]:
    """The users that need more of `node` than its sizes, looking through views."""
    for user in node.users:
        if _is_view(user):
            yield from readers(user)
        elif not isinstance(user.meta.get("val"), torch.SymInt):
            yield user


def is_stored(node: Node) -> bool:
    return any(map(is_opaque, readers(node)))


def _sums_columns(node: Node) -> bool:
    if node.target is not aten.sum.dim_IntList:
        return False
    summed = axes(node.args[1], source(node))
    return 0 in summed and value(source(node)).dim() - 1 not in summed


def is_stored_for_reuse(node: Node, reads: int) -> bool:
    """Whether a pointwise `node`, which reads so many buffers, is stored for a sum down columns.

    Inductor computes such a node once for all its users, and that sum gets a loop of its own.
    """
    if len(node.users) < 2 or reads <= compat.inductor_config.realize_reads_threshold:
        return False
    fused = descendants([node], lambda n: not (is_opaque(n) or is_reduction(n) or is_scatter(n)))
    return any(_sums_columns(user) for part in fused for user in part.users)


def is_read_unrounded(node: Node) -> bool:
    """Whether Inductor may hand the 16-bit `node` to a fused op in float32, before it overflows."""
    return value(node).dtype in HALF_DTYPES and any(
        not is_opaque(reader) and is_backward(reader) == is_backward(node)
        for reader in readers(node)
    )


def producer(node: Node) -> Node:
    """Unlike `nodes.base`, it looks into the tuple that an op returns."""
    return producer(source(node)) if _is_view(node) else node


def is_in_memory(node: Node) -> bool:
    node = producer(node)
    # A convolution's result is in memory, but in a layout that Inductor has yet to choose.
    is_written = is_opaque(node) or is_scatter(node) or is_stored(node)
    return node.target is not aten.convolution.default and is_written


def fused_into(node: Node) -> Iterator[Node]:
    """What the kernel that makes `node` would compute, and the tensors that it would read."""
    seen, todo = {producer(node)}, [producer(node)]
    while todo:
        yield (current := todo.pop())
        if not _is_source(current):
            todo += (more := set(map(producer, current.all_input_nodes)) - seen)
            seen |= more


def _is_source(node: Node) -> bool:
    return calls(node, [aten.convolution]) or is_reduction(node) or is_in_memory(node)


def is_expansion(node: Node, result: Node) -> bool:
    """Whether `node`, which is not in memory, outgrows both `result` and what it is made from.

    Gathered rows, broadcast operands and widened copies do. Inductor keeps them in registers.
    """
    size, has_source, gathers = likely_bytes(producer(node).meta.get("val")), False, False
    if size <= likely_bytes(value(result)):
        return False
    for part in fused_into(node):
        own = likely_bytes(part.meta.get("val"))
        if _is_source(part):
            has_source |= own >= size
        elif is_gather(part) and is_backward(part) == is_backward(node) and 2 * own >= size:
            gathers |= own > likely_bytes(value(source(part)))
    return gathers or not has_source


def _is_cast_for(node: Node, own: Sequence[Node]) -> bool:
    return node.target is CAST and set(node.users) <= set(own)


def has_neighbour(x: Node, own: Sequence[Node]) -> bool:
    """Whether a kernel of Inductor's writes or reads `x` in the same pass, forward or backward."""
    origin = producer(x)
    return any(
        not is_opaque(node)
        and isinstance(node.meta.get("val"), torch.Tensor)
        and is_backward(node) == is_backward(own[0])
        and node not in own
        and (node is origin or not _is_cast_for(node, own))
        for node in (origin, *readers(origin))
    )


def is_spent(x: Node, own: Sequence[Node]) -> bool:
    """Whether the graph makes `x`, and only `own` reads it, so that it can be overwritten."""
    origin = producer(x)
    return origin.op == "call_function" and all(
        node in own or _is_cast_for(node, own) for node in readers(origin)
    )


def is_ragged(tensor: torch.Tensor) -> bool:
    """Inductor pads such rows in its own buffers, since a GPU's matmul is much slower without."""
    is_matrix = tensor.is_cuda and tensor.dim() > 1
    return is_matrix and (hint(tensor.size(-1)) or 0) * tensor.element_size() % 16 != 0


def needs_padded_rows(node: Node) -> bool:
    return is_ragged(value(node)) and any(calls(reader, _MATMULS) for reader in readers(node))


def is_better_made_by_inductor(node: Node) -> bool:
    """Whether Inductor would keep `node` in registers, or store it in a layout of its choice."""
    feeds_convolution = any(r.target is aten.convolution_backward.default for r in readers(node))
    return not is_stored(node) or needs_padded_rows(node) or feeds_convolution
