"""Gives widened sums that are added up, as the gradients of `x[a]` and `x[b]` are, one accumulator.

Inductor would keep a float32 tensor for each, until the kernel that adds them.
"""

from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from ...core import nodes
from ...core.nodes import aten
from ._scatter import constant, is_zeros


def _is_addition(node: Node) -> bool:
    is_plain = node.target is aten.add.Tensor and not node.kwargs and len(node.all_input_nodes) == 2
    return is_plain and all(nodes.are_alike(node, term) for term in node.args)


def _is_only_added(node: Node) -> bool:
    return len(node.users) == 1 and _is_addition(*node.users)


def _terms(total: Node) -> Iterator[Node]:
    for term in filter(_is_only_added, total.all_input_nodes):
        yield from _terms(term) if _is_addition(term) else [term]


def _scatters(sums: Node) -> list[Node]:
    """Into its accumulator, from the first to the last. None unless that begins as zeros."""
    wide: Any = nodes.source(sums) if sums.target is nodes.CAST else None
    if wide is None or wide.target is not aten.add.Tensor or wide.kwargs or len(wide.users) > 1:
        return []
    (base, node), found = wide.args, []
    if len(wide.all_input_nodes) < 2 or not is_zeros(base):
        return []
    while (
        node.target is aten.index_put.default and node.args[3:] == (True,) and len(node.users) == 1
    ):
        found.append(node)
        node = node.args[0]
    return found[::-1] if constant(node) == 0 and nodes.are_alike(wide, node) else []


def share(sums: Node) -> None:
    """Rules go from the end of a graph to its start, so `sums` joins a later one."""
    own, total = _scatters(sums), sums
    if not own or not _is_only_added(sums):
        return
    while _is_only_added(total):
        (total,) = total.users
    firsts = (scatters[0] for scatters in map(_scatters, _terms(total)) if scatters)
    later = (n for n in firsts if own[-1] < n and nodes.is_backward(n) == nodes.is_backward(sums))
    if (following := next((n for n in later if nodes.are_alike(n, own[-1])), None)) is None:
        return
    zeros, (addition,) = nodes.source(following), sums.users
    (rest,) = (term for term in addition.all_input_nodes if term is not sums)
    following.update_arg(0, own[-1])
    nodes.erase_if_dead(zeros)
    nodes.replace(addition, lambda call: rest)
