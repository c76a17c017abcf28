"""Lets a kernel write its result over an operand that nothing else reads, as Inductor's do.

Inductor's own pass for that knows nothing of the saved tensors that a backward may overwrite. So
the choice is made as the finished graph is lowered.
"""

from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch.fx import Node

from . import compat
from .aliases import has_own_memory
from .nodes import are_equal, base, fastops, is_view, value

# With the position of that operand. Each has a twin whose name ends in an underscore.
_KERNELS: dict[Any, int] = {
    fastops._softmax.default: 0,
    fastops._log_softmax.default: 0,
    fastops._softmax_backward.default: 0,
    fastops._log_softmax_backward.default: 0,
    fastops._cross_entropy_backward.default: 0,
    fastops._logit_gradient.default: 0,
    fastops._segment_reduce.default: -1,
}


def operand(node: Node) -> Any:
    """What `node` could overwrite, or None."""
    return node.args[_KERNELS[node.target]] if node.target in _KERNELS else None


def _uses(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each reader of the memory of `node`, with the view through which it reads."""
    for user in node.users:
        if is_view(user):
            yield from _uses(user)
        elif not isinstance(user.meta.get("val"), torch.SymInt):
            yield user, node


def overwrites(kernel: Node, donated: Container[Node]) -> bool:
    """`donated` holds the inputs of the graph that may be overwritten."""
    if (x := operand(kernel)) is None:
        return False
    owner, result = base(x), value(kernel)
    arguments: list[Node] = []
    torch.fx.map_arg(kernel.args, arguments.append)
    layouts = ((*t.stride(), t.storage_offset(), t.numel()) for t in (value(x), result))
    return (
        (owner in donated or has_own_memory(owner.target))
        and [*_uses(owner)] == [(kernel, x)]
        and arguments.count(x) == 1
        and value(x).dtype == result.dtype
        and are_equal(*layouts)
        and are_equal([value(owner).numel()], [result.numel()])
    )


def _lowering(kernel: Any) -> Callable[..., Any]:
    out_of_place = compat.fallback_handler(kernel, add_to_fallback_set=False)
    twin = getattr(fastops, f"{kernel.overloadpacket.__name__}_").default
    in_place = compat.fallback_handler(twin, add_to_fallback_set=False)

    def lower(*args: Any) -> Any:
        lowering = compat.virtualized.graph
        node = lowering.current_node
        inputs = node.graph.find_nodes(op="placeholder")
        # The indices count the inputs of the outermost graph.
        is_backward = lowering.is_backward and not hasattr(lowering, "parent")
        donated = [inputs[i] for i in lowering.bw_donated_idxs or ()] if is_backward else []
        if node.target is not kernel or not overwrites(node, donated):
            return out_of_place(*args)
        given, at = list(args), _KERNELS[kernel]
        given[at] = compat.ExternKernel.require_exact_strides(args[at], value(node).stride())
        in_place(*given)
        return given[at]

    return lower


def register() -> None:
    for kernel in _KERNELS:
        compat.register_lowering(kernel, type_promotion_kind=None)(_lowering(kernel))
