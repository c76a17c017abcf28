"""Reads and edits the graph as the user wrote it, which is not functional.

A node's fake value is the tensor as it is when the whole graph has run, and not every edit shows in
its version. So a tensor counts as edited wherever a call that is not known to be pure takes it.
"""

import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from . import compat
from .nodes import Call, aten, insert_before

_PURE_FUNCTIONS = ("cross_entropy", "nll_loss", "softmax", "log_softmax")


def example(node: Any) -> Any:
    """The fake value of `node`. None if there is none."""
    return node.meta.get("example_value", node.meta.get("val")) if isinstance(node, Node) else None


def constant(number: Any) -> int | float | None:
    """The number, unless it may vary between calls."""
    found = example(number) if isinstance(number, Node) else number
    if isinstance(found, torch.SymInt | torch.SymFloat) and found.node.expr.is_number:
        return found.node.pytype(found.node.expr)
    return found if isinstance(found, int | float) else None


def varies(number: Any) -> bool:
    is_symbolic = isinstance(
        example(number) if isinstance(number, Node) else number, torch.SymInt | torch.SymFloat
    )
    return is_symbolic and constant(number) is None


def name(node: Node) -> str | None:
    """Of the method, or of torch's or Python's function, that `node` calls."""
    if isinstance(node.target, str):
        return node.target if node.op == "call_method" else None
    is_known = getattr(node.target, "__module__", None) in compat.FUNCTION_MODULES
    return node.target.__name__ if is_known and "out" not in node.kwargs else None


def is_alias(a: Any, b: Any) -> bool:
    """`a` may be several tensors, such as the pieces of a `split`."""
    if isinstance(a, tuple | list):
        return any(is_alias(item, b) for item in a)
    are_dense = all(isinstance(t, Tensor) and t.layout is torch.strided for t in (a, b))
    return are_dense and compat.is_alias_of(a, b)


def _between(first: Node, last: Node) -> Iterator[Node]:
    """Without `first`, and with `last`."""
    while first is not last:
        yield (first := first.next)


def _is_pure(node: Node) -> bool:
    if node.op in ("placeholder", "get_attr", "output") or node.target is getattr:
        return True
    if isinstance(node.target, compat.OpOverload):
        return node.target.namespace in ("aten", "fastops") and not compat.is_mutable(node.target)
    if (call := name(node)) is None or call.endswith("_"):
        return False
    if getattr(node.target, "__module__", None) == "_operator":
        return call != "setitem" and not call.startswith("i")
    # Functions written in Python hide edits behind arguments, such as `inplace` and `max_norm`.
    return not isinstance(node.target, types.FunctionType) or call in _PURE_FUNCTIONS


def may_edit(call: Node, node: Node) -> bool:
    """Whether `call` may change the tensor of `node`, through any alias."""
    if _is_pure(call):
        return False
    reaches = (is_alias(example(operand), example(node)) for operand in call.all_input_nodes)
    return call.op == "call_module" or any(reaches)


def _edits_metadata(node: Node) -> bool:
    call = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    call = call.partition(".")[0]  # an overload is named "t_.default"
    op = getattr(aten, call, None) if call.endswith("_") and call[0] != "_" else None
    overloads = (getattr(op, overload) for overload in op.overloads()) if op else ()
    return call == "requires_grad_" or any(torch.Tag.inplace_view in o.tags for o in overloads)


def are_as_recorded(graph: Graph, nodes: Iterable[Node]) -> bool:
    """Whether all through the graph they have their examples' shapes, and links to autograd."""
    edits = (call for call in graph.nodes if call.all_input_nodes and _edits_metadata(call))
    edited = {id(example(call.all_input_nodes[0])) for call in edits}
    return all(example(node) is not None and id(example(node)) not in edited for node in nodes)


def _calls(nodes: Iterable[Node]) -> set[str]:
    return {getattr(node.target, "__name__", "") for node in nodes}


def grad_mode_changes(first: Node, last: Node) -> bool:
    return not compat.GRAD_MODE_SWITCHES.isdisjoint(_calls(_between(first, last)))


def caller_before(place: Node) -> Call:
    """A call that torch would refuse fails here, where the rule can still be left out."""

    def call(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        with example(place).fake_mode, torch.no_grad():
            result = op(*torch.fx.map_arg(args, example), **kwargs)
        node = insert_before(place, op, args, kwargs)
        node.meta["example_value"] = result
        return node

    return call
