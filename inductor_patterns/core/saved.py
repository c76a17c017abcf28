"""Keeps the rules from changing what a program can see of the tensors saved for its backward.

A program may edit the inputs and outputs of a compiled function before the backward, unless they
are saved. Only the partitioner knows which of them stock saves, so it is asked, on a copy of the
joint graph from before the rules. The rewritten graph then saves no others. It also lets the
backward overwrite what it saved only if stock's does, since that forbids `retain_graph`.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from . import aliases, compat, in_place, nodes
from .nodes import aten, base, fastops, value
from .report import warn_once

# Splits a joint graph into a forward, which returns the saved tensors last, and a backward.
Partition = Callable[[GraphModule], tuple[GraphModule, GraphModule]]
# An input by its name, or an output by its position.
Place = str | int

# In the `meta` of a forward whose saved tensors the backward must not overwrite.
KEEPS_SAVED = "fastops_keeps_saved"

_current: ContextVar["Stock | None"] = ContextVar("stock", default=None)


def _places(node: Node, outputs: int) -> set[Place]:
    """Where the program can reach the memory of `node`."""
    owner, results = base(node), nodes.results(node.graph)[:outputs]
    returned = {i for i, out in enumerate(results) if isinstance(out, Node) and base(out) is owner}
    is_input = owner.op == "placeholder" and not nodes.is_tangent(owner)
    return {owner.name, *returned} if is_input else {*returned}


def _saved(forward: GraphModule, outputs: int) -> dict[Node, set[Place]]:
    return {
        node: _places(node, outputs)
        for node in nodes.results(forward.graph)[outputs:]
        if isinstance(node, Node) and isinstance(node.meta.get("val"), torch.Tensor)
    }


def _copy(module: GraphModule) -> GraphModule:
    graph, output = Graph(), module.graph.output_node()
    graph.output(graph.graph_copy(module.graph, {})).meta = dict(output.meta)
    compat.copy_signature(module.graph, graph)
    copied = GraphModule(module, graph)
    copied.meta.update(module.meta)
    return copied


class Stock:
    """What becomes of a joint graph without the rules. One without a backward has no `partition`.

    The first `outputs` results of `joint` are those of the forward.
    """

    def __init__(
        self, joint: GraphModule, partition: Partition | None = None, outputs: int = 0
    ) -> None:
        self.joint, self.partition, self.outputs = joint, partition, outputs
        self._original: GraphModule | None = None

    @property
    def is_remembered(self) -> bool:
        return self._original is not None

    def remember(self) -> GraphModule:
        self._original = self._original or _copy(self.joint)
        return self._original

    def copy(self) -> GraphModule:
        return _copy(self.remember())

    @cached_property
    def graphs(self) -> Sequence[GraphModule]:
        joint = self.copy()
        if self.partition is None:
            return [joint]
        _untag_tuples(joint.graph)
        # Other ranks may have no reason to ask, and would never answer.
        with compat.partitioning_alone():
            return self.partition(joint)

    @cached_property
    def saved(self) -> dict[str, set[Place]]:
        return {node.name: places for node, places in _saved(self.graphs[0], self.outputs).items()}

    def allows(self, places: set[Place]) -> bool:
        return not places or places <= set().union(*self.saved.values())


@contextlib.contextmanager
def comparing_with(stock: Stock) -> Iterator[None]:
    token = _current.set(stock)
    try:
        yield
    finally:
        _current.reset(token)


def before_rewrite() -> None:
    if stock := _current.get():
        stock.remember()


def may_save(node: Node) -> bool:
    """Whether the backward may read `node`. If not, it would be given a copy."""
    stock = _current.get()
    return stock is None or not stock.partition or stock.allows(_places(node, stock.outputs))


def is_saved_by_stock(node: Node) -> bool:
    stock = _current.get()
    return bool(stock and stock.partition and node.name in stock.saved)


def is_recomputed_by_stock(node: Node) -> bool:
    """As under a checkpoint or a memory budget."""
    stock = _current.get()
    return bool(stock and stock.partition) and any(
        own.name == node.name and own.op == "call_function"
        for own in stock.graphs[1].graph.nodes  # type: ignore[union-attr]
    )


def _untag_tuples(graph: Graph) -> None:
    """The partitioner cannot save a tuple, nor recompute an item without the tuple."""
    for node in graph.nodes:
        if nodes.is_kernel(node) and isinstance(node.meta.get("val"), tuple | list):
            if node.meta.get("recompute") is CheckpointPolicy.MUST_SAVE:
                node.meta["recompute"] = CheckpointPolicy.PREFER_SAVE
            for item in node.users:
                item.meta.pop("recompute", None)


def _refresh_views(graph: Graph) -> None:
    """Torch finds aliases by the fake tensors' storage, which a view of a new node must share."""
    for node in filter(nodes.is_view, graph.nodes):
        source = node.all_input_nodes[0].meta.get("val")
        are_tensors = all(isinstance(tensor, torch.Tensor) for tensor in (source, value(node)))
        is_current = are_tensors and compat.is_alias_of(source, value(node))
        if not is_current and not node.meta.get("unbacked_bindings"):
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), value)
            with compat.detect_fake_mode(source):  # type: ignore[union-attr]
                node.meta["val"] = node.target(*args, **kwargs)


def _may_be_overwritten(stock: Stock, backward: GraphModule) -> set[str]:
    """By one of our kernels, or by Inductor's code for an op that the rules have put in."""
    theirs = {node.name for node in stock.graphs[1].graph.nodes}
    spent = [*map(in_place.operand, backward.graph.nodes)]
    for node in backward.graph.nodes:
        if node.name not in theirs and not (nodes.is_view(node) or nodes.is_kernel(node)):
            spent += node.all_input_nodes
    return {base(operand).name for operand in spent if operand}


def _exposed(stock: Stock, forward: GraphModule, backward: GraphModule) -> list[Node]:
    """The saved tensors that may be inside another, and that only we save or would overwrite."""
    outputs, hidden = stock.outputs, aliases.hidden(forward.graph)
    saved = _saved(forward, outputs)
    owners = set(map(base, saved))
    untouched = stock.saved.keys() - _may_be_overwritten(stock, backward)
    return [
        node
        for node, places in saved.items()
        if not places
        and node.name not in untouched
        and any(other in owners or _places(other, outputs) for other in hidden.get(base(node), ()))
    ]


def _save_copy(node: Node, copy: Any, backward: GraphModule, outputs: int) -> None:
    graph = node.graph
    # Inputs are edited at the end of the graph, so this comes before any edit.
    place = node.next
    while place.op == "placeholder":
        place = place.next
    copied = nodes.caller_before(place)(copy, node)
    results = nodes.results(graph)
    results[outputs:] = [copied if result is node else result for result in results[outputs:]]
    graph.output_node().args = (tuple(results),)
    for argument in backward.graph.find_nodes(op="placeholder"):
        if argument.name == node.name:
            argument.meta = {**argument.meta, "val": value(copied)}


def split(stock: Stock, joint: GraphModule) -> Sequence[GraphModule]:
    """Partitions a graph that the rules have been through."""
    partition, outputs = stock.partition, stock.outputs
    if partition is None:
        return [joint]
    _untag_tuples(joint.graph)
    if not stock.is_remembered:
        return partition(joint)

    try:
        _refresh_views(joint.graph)
        forward, backward = partition(joint)
        for node, places in _saved(forward, outputs).items():
            if not stock.allows(places):
                _save_copy(node, aten.clone.default, backward, outputs)
        for node in _exposed(stock, forward, backward):
            # Inductor would drop a clone of what is neither an input nor an output.
            _save_copy(node, fastops._copy.default, backward, outputs)
        forward.meta[KEEPS_SAVED] = all(stock.saved.values())  # stock saves no tensor of its own
    except Exception as error:
        warn_once("a rewritten graph failed to partition, so it compiles as stock", error)
        return stock.graphs
    forward.recompile()
    return forward, backward
