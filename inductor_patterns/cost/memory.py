"""Estimates the memory of a step, by playing through the buffers that Inductor will allocate.

A pointwise op has no buffer unless a matmul or another opaque call reads it. A buffer is freed
after its last reader, and a kernel that Inductor writes may put its result in that place.
"""

import operator
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from ..core import compat, in_place, nodes
from ..core.nodes import aten, fastops, likely_bytes, likely_size, source, value
from ..core.saved import KEEPS_SAVED
from ..core.user_graph import varies
from . import fusion


class Peak(NamedTuple):
    bytes: int
    alive: frozenset[str]  # the buffers at that moment, by the names of their nodes


class Usage(NamedTuple):
    """Above the inputs."""

    peak: Peak
    held: Peak  # from the forward to the backward, where other graphs add to it
    sizes: dict[str, int]  # of all buffers
    sorted_bytes: int  # of the sorted indices, and the scratch of one sort


def owner(node: Node) -> Node:
    is_alias = nodes.is_view(node) or node.target is aten.copy_.default
    return owner(source(node)) if is_alias else node


def _is_called(node: Node) -> bool:
    return fusion.is_opaque(node) or fusion.calls(node, [aten.convolution])


def _bytes(tensor: torch.Tensor, growth: int) -> int:
    return likely_bytes(tensor) * (growth if any(map(varies, tensor.shape)) else 1)


def _size(node: Node, growth: int) -> int:
    if node.target is fastops._index_to_csr.default:  # its scratch, which is freed at once
        return 2 * _bytes(node.meta["val"][1], growth)
    if fusion.is_scatter(node) and (base := owner(source(node))).op == "placeholder":
        is_edit = (u.target is aten.copy_.default and u.args[0] is base for u in node.users)
        if any(is_edit):  # Inductor then scatters into the input itself
            return 0
    tensor = node.meta.get("val")
    return _bytes(tensor, growth) if isinstance(tensor, torch.Tensor) else 0


def _copied_indices(indices: Sequence[Node], is_sorted: bool, growth: int) -> int:
    """A CPU kernel copies an index, unless that is contiguous int64 in the entries' order."""
    return sum(
        _bytes(index, growth) * 8 // index.itemsize
        for index in map(value, indices)
        if is_sorted or index.dtype != torch.int64 or nodes.hint(index.stride(0)) != 1
    )


def _scratch(node: Node, growth: int) -> int:
    args: Any = node.args
    if node.target is aten._embedding_bag_backward.default:  # which sorts the indices and the bags
        return 4 * _bytes(value(args[1]), growth)
    if node.target is fastops._segment_reduce.default and value(node).is_cpu:
        return _copied_indices(args[1], args[5] is not None, growth)
    if node.target is fastops._head_stats.default:  # a quarter of each layer's logits, at most
        layers = (layer for layer in (args[:2], args[3:5]) if layer[1])
        sizes = (
            _bytes(value(x), growth)
            * likely_size(value(w).size(0))
            // likely_size(value(w).size(1))
            for x, w in layers
        )
        return sum(sizes) // 4
    if node.target is fastops._scatter_add.default:
        return _copied_indices([*args[1], args[4]], False, growth)
    return 0


def _loads(graph: Graph) -> dict[Node, dict[Node, bool]]:
    """For each buffer, those that its kernel reads, and whether it does so element by element."""
    stored: dict[Node, dict[Node, bool]] = {}
    fused: dict[Node, dict[Node, bool]] = {}
    reused: set[Node] = set()  # whose pointwise readers join its kernel, and so cannot overwrite it
    for node in graph.nodes:
        is_number = isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)
        is_write = node.target is aten.copy_.default
        if is_number or (owner(node) is not node and not is_write):
            continue
        loads: dict[Node, bool] = {}
        for operand in map(owner, node.all_input_nodes):
            is_gathered = fusion.is_gather(node) and operand is owner(source(node))
            for buffer, in_step in (
                {operand: operand not in reused} if operand in stored else fused.get(operand, {})
            ).items():
                loads[buffer] = loads.get(buffer, True) and in_step and not is_gathered
        is_item = node.target is operator.getitem
        is_buffer = is_write or is_item or fusion.is_reduction(node) or fusion.is_scatter(node)
        if is_buffer or any(map(_is_called, (node, *fusion.readers(node)))):
            stored[node] = loads
        elif fusion.is_stored_for_reuse(node, len(loads)):
            stored[node] = loads
            reused.add(node)
        else:
            fused[node] = loads
    return stored


def _takes_place_of(node: Node, buffer: Node, in_step: bool, donated: Collection[Node]) -> bool:
    if buffer.op == "placeholder" and buffer not in donated:
        return False
    if fusion.is_scatter(node):
        return buffer is owner(source(node)) or (in_step and buffer not in _operands(node))
    if _is_called(node):
        return in_place.overwrites(node, donated) and buffer is owner(in_place.operand(node))
    if in_place.overwrites(buffer, donated):  # Inductor never reuses what a call has mutated
        return False
    return in_step and not fusion.is_reduction(node) and node.target is not operator.getitem


def _operands(node: Node) -> set[Node]:
    return set(map(owner, node.all_input_nodes))


def _play(
    graph: Graph,
    growth: int,
    given: Mapping[Node, str],
    alive: dict[str, int],
    donated: Collection[Node] = (),
) -> tuple[Peak, dict[str, int]]:
    """Updates `alive`, from which it frees those buffers that are `given` as inputs."""
    loads = _loads(graph)
    names = {node: given.get(node, node.name) for node in loads}
    sizes = {names[node]: _size(node, growth) for node in loads if node.op == "call_function"}
    freed = {*given.values(), *sizes}
    readers = Counter(name for read in loads.values() for name in {names[b] for b in read})
    total = sum(alive.values())
    peak = Peak(total, frozenset(alive))
    for node, read in loads.items():
        if node.op != "call_function":
            continue
        readers.subtract({names[buffer] for buffer in read})
        dying = {names[b]: b for b in read if not readers[names[b]] and names[b] in freed}
        # An opaque call allocates all its results at once, and any buffer of its own is scratch.
        is_item = node.target is operator.getitem
        items = [user for user in node.users if user.target is operator.getitem and user in loads]
        made = {names[n]: sizes[names[n]] for n in (node, *items) if n is not node or not is_item}
        for name, buffer in dying.items():
            is_alike = alive.get(name) == sizes[names[node]] > 0
            if is_alike and _takes_place_of(node, buffer, read[buffer], donated):
                total -= alive.pop(name)
                break
        alive.update(made)
        total += sum(made.values())
        if total + _scratch(node, growth) > peak.bytes:
            peak = Peak(total + _scratch(node, growth), frozenset(alive))
        total -= sum(alive.pop(name, 0) for name in (*dying, *[names[node]] * bool(items)))
    return peak, sizes


def _sorted_bytes(graphs: Sequence[GraphModule], growth: int) -> int:
    target = fastops._index_to_csr.default
    sorts = [n for g in graphs for n in g.graph.find_nodes(op="call_function", target=target)]
    results = sum(_bytes(tensor, growth) for node in sorts for tensor in node.meta["val"])
    return results + max((_size(node, growth) for node in sorts), default=0)


def usage(graphs: Sequence[GraphModule], outputs: int, growth: int) -> Usage:
    """Of a lone graph, or of a forward with that many outputs of its own, and its backward.

    The tensors whose sizes vary count as `growth` times as large as they are now.
    """
    forward, alive = graphs[0], {}  # type: ignore[var-annotated]
    peak, sizes = _play(forward.graph, growth, {}, alive)
    held, sorted_bytes = Peak(sum(alive.values()), frozenset(alive)), _sorted_bytes(graphs, growth)
    if len(graphs) == 1:
        return Usage(peak, Peak(0, frozenset()), sizes, sorted_bytes)

    results = nodes.results(forward.graph)
    returned = {owner(node) for node in results[:outputs] if isinstance(node, Node)}
    saved = {node.name: owner(node) for node in results[outputs:] if isinstance(node, Node)}
    given = {
        node: saved[node.name].name
        for node in graphs[1].graph.find_nodes(op="placeholder")
        if node.name in saved and saved[node.name] not in returned
    }
    given = {node: name for node, name in given.items() if name in alive}
    donates = compat.autograd_config.donated_buffer and not forward.meta.get(KEEPS_SAVED)
    later, more = _play(graphs[1].graph, growth, given, alive, given if donates else ())
    return Usage(max(peak, later, key=lambda found: found.bytes), held, sizes | more, sorted_bytes)
