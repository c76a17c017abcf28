"""Reading and editing the graph as the user wrote it, which is not functional."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from . import reasons
from .nodes import insert_before
from .reasons import Invalid

_MODULES = ("torch", "torch._C._nn", "torch._C._special", "torch.nn.functional", "_operator")


def example(node: Any) -> Any:
    """The fake value of `node`, as it is when the whole graph has run. None if there is none."""
    return node.meta.get("example_value", node.meta.get("val")) if isinstance(node, Node) else None


def name(node: Node) -> str | None:
    """Of the method, or of torch's or Python's function, that `node` calls."""
    if isinstance(node.target, str):
        return node.target if node.op == "call_method" else None
    is_known = getattr(node.target, "__module__", None) in _MODULES
    return node.target.__name__ if is_known and "out" not in node.kwargs else None


def argument(node: Node, position: int, keyword: str) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(keyword)


def readers(node: Node) -> list[Node]:
    """The users that need more of `node` than its sizes."""
    return [
        user
        for user in node.users
        if name(user) not in ("size", "numel", "dim")
        and user.target is not torch.ops.aten.sym_size.int
        and not (user.target is getattr and user.args[1] == "shape")
    ]


def is_reshaped_in_place(node: Node) -> bool:
    """If so, its example may not have the shape that a reader saw."""
    edits = ("t_", "transpose_", "swapaxes_", "squeeze_", "unsqueeze_", "resize_", "as_strided_")
    return any(name(user) in edits for user in node.users)


def _calls(nodes: Iterable[Node]) -> set[str]:
    return {getattr(node.target, "__name__", "") for node in nodes}


def grad_mode_changes(first: Node, last: Node) -> bool:
    between = []
    while first is not last:
        between.append(first := first.next)
    switches = {"_set_grad_enabled", "_enter_inference_mode", "_exit_inference_mode"}
    return not switches.isdisjoint(_calls(between))


def check_no_tangents(graph: Graph) -> None:
    if "_make_dual" in _calls(graph.nodes):
        raise Invalid(reasons.FORWARD_MODE)


def check_plain(*tensors: Tensor) -> None:
    """Raises unless our private ops can take them."""
    for tensor in tensors:
        if is_traceable_wrapper_subclass(tensor) or tensor.layout is not torch.strided:
            raise Invalid(reasons.NOT_PLAIN)
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            raise Invalid(reasons.TRANSFORMED)


def caller_before(place: Node) -> Callable[..., Node]:
    """Returns `call(op, *args)`, which adds a node."""
    return lambda op, *args, **kwargs: insert_before(place, op, args, kwargs)


def as_read_by(reader: Node, node: Node) -> Node:
    """`node` with the values that `reader` saw. Inductor drops a copy that it does not need."""
    # Some edits leave the version as it was.
    edits_unseen = any(
        call == "_get_data_attr" or (call.startswith("_foreach_") and call.endswith("_"))
        for call in _calls(node.graph.nodes)
    )
    is_edited = edits_unseen or example(node)._version > 0
    return caller_before(reader)(torch.ops.aten.clone.default, node) if is_edited else node
