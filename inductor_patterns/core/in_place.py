"""Lets a kernel write its result over a first operand that nothing else reads, as Inductor's do.

Inductor's own pass for that knows nothing of the saved tensors that a backward may overwrite. So
the choice is made as the finished graph is lowered.
"""

from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch.fx import Node

from . import compat
from .aliases import has_own_memory
from .nodes import are_equal, base, fastops, is_view, source, value

KERNELS = {
    getattr(fastops, name).default: getattr(fastops, f"{name}_").default
    for name in (
        "_softmax",
        "_log_softmax",
        "_softmax_backward",
        "_log_softmax_backward",
        "_cross_entropy_backward",
    )
}


def _uses(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each reader of the memory of `node`, with the view through which it reads."""
    for user in node.users:
        if is_view(user):
            yield from _uses(user)
        elif not isinstance(user.meta.get("val"), torch.SymInt):
            yield user, node


def overwrites(kernel: Node, donated: Container[Node]) -> bool:
    """`donated` holds the inputs of the graph that may be overwritten."""
    if kernel.target not in KERNELS:
        return False
    x, result = source(kernel), value(kernel)
    owner = base(x)
    layouts = ((*t.stride(), t.storage_offset(), t.numel()) for t in (value(x), result))
    return (
        (owner in donated or has_own_memory(owner.target))
        and [*_uses(owner)] == [(kernel, x)]
        and x not in kernel.args[1:]
        and value(x).dtype == result.dtype
        and are_equal(*layouts)
        and are_equal([value(owner).numel()], [result.numel()])
    )


def _lowering(kernel: Any) -> Callable[..., Any]:
    out_of_place = compat.fallback_handler(kernel, add_to_fallback_set=False)
    in_place = compat.fallback_handler(KERNELS[kernel], add_to_fallback_set=False)

    def lower(x: Any, *args: Any) -> Any:
        lowering = compat.virtualized.graph
        node = lowering.current_node
        inputs = node.graph.find_nodes(op="placeholder")
        # The indices count the inputs of the outermost graph.
        is_backward = lowering.is_backward and not hasattr(lowering, "parent")
        donated = [inputs[i] for i in lowering.bw_donated_idxs or ()] if is_backward else []
        if node.target is not kernel or not overwrites(node, donated):
            return out_of_place(x, *args)
        x = compat.ExternKernel.require_exact_strides(x, value(node).stride())
        in_place(x, *args)
        return x

    return lower


def register() -> None:
    for kernel in KERNELS:
        compat.register_lowering(kernel, type_promotion_kind=None)(_lowering(kernel))
