"""Makes the nodes that compute a size, where sizes vary."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from . import compat
from .nodes import Call, aten, is_tangent

_OPERATORS = {sympy.Add: operator.add, sympy.Mul: operator.mul, compat.FloorDiv: operator.floordiv}


def _find(expression: sympy.Expr, call: Call, candidates: Iterable[Node]) -> Node | None:
    def matches(size: Any) -> bool:
        return isinstance(size, torch.SymInt) and size.node.expr == expression

    for node in candidates:
        if matches(found := node.meta.get("val")):
            return node
        shape = found.shape if isinstance(found, torch.Tensor) and not is_tangent(node) else ()
        for axis in (axis for axis, size in enumerate(shape) if matches(size)):
            return call(aten.sym_size.int, node, axis)
    return None


def _build(expression: sympy.Expr, call: Call, graph: Graph) -> int | Node:
    if expression.is_Integer:
        return int(expression)
    if found := _find(expression, call, graph.find_nodes(op="placeholder")):
        return found
    operands, op = expression.args, _OPERATORS.get(type(expression))
    if expression.is_Pow and operands[1].is_Integer and operands[1] > 0:
        operands, op = operands[:1] * int(operands[1]), operator.mul
    if op:
        return functools.reduce(
            functools.partial(call, op), (_build(e, call, graph) for e in operands)
        )
    if found := _find(expression, call, graph.nodes):
        return found
    raise LookupError(f"no node has the size {expression}")


def as_argument(size: Any, call: Call, near: Node) -> int | Node:
    """For `call`. Made from the graph's inputs if it can be, it keeps no tensor alive."""
    if isinstance(size, Node):
        return size
    return _build(size.node.expr, call, near.graph) if isinstance(size, torch.SymInt) else int(size)


def as_arguments(sizes: Iterable[Any], call: Call, near: Node) -> list[int | Node]:
    return [as_argument(size, call, near) for size in sizes]
