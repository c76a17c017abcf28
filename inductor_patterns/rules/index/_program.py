"""Writes a term as the operands, indices and program that a kernel takes, and reads it back.

fastops/_ops/index/segment.py defines the text.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...core import nodes
from ...core.nodes import Call, aten, fastops, value
from ...core.sizes import as_arguments
from . import _scatter, _terms
from ._terms import Frame, Load, Step, Term

MOST_INDICES = 3

# The first four arguments of a kernel.
Messages = tuple[list[Node], list[Node], str, int]


def padded_shape(load: Load) -> list[Any]:
    shape = getattr(load.node.meta["val"], "shape", ())
    return [*[1] * (len(load.frame.shape) - len(shape)), *shape]


def _kind(load: Load) -> str:
    """It is "repeated" if it varies along only some of the axes that number the entries."""
    if load.index:
        return "gather"
    entries = slice(load.frame.dim, load.frame.end)
    sizes = padded_shape(load)[entries]
    if nodes.are_equal(sizes, load.frame.shape[entries]):
        return "edge"
    return "shared" if all(map(_scatter.is_one, sizes)) else "repeated"


def _index_key(load: Load) -> Any:
    """Equal for the loads that one index of the kernel can serve."""
    if load.index:
        return _scatter.identity(load.index), str(value(load.node).size(load.frame.dim))
    entries = slice(load.frame.dim, load.frame.end)
    is_repeated = _kind(load) == "repeated"
    return str((padded_shape(load)[entries], load.frame.shape[entries])) if is_repeated else None


def count_indices(loads: Sequence[Load]) -> int:
    return len(set(map(_index_key, loads)) - {None})


def is_wide(load: Load) -> bool:
    """Whether it has a value of its own for each element of the messages."""
    is_tensor = isinstance(value(load.node), Tensor)
    return bool(load.index) or (is_tensor and nodes.are_equal(padded_shape(load), load.frame.shape))


def is_stored_mask(load: Load) -> bool:
    return load.index is None and is_wide(load) and value(load.node).dtype == torch.bool


def _repeats(load: Load, call: Call, device: torch.device) -> Node:
    """For each entry, the slice that a "repeated" load takes."""
    entries = slice(load.frame.dim, load.frame.end)
    own, whole = padded_shape(load)[entries], load.frame.shape[entries]
    own = as_arguments(own, call, load.node)
    options = {
        "start": 0,
        "step": 1,
        "dtype": torch.int32,
        "device": device,
        "requires_grad": False,
    }
    numbers = call(torch.ops.prims.iota.default, nodes.product(own, call), **options)
    numbers = call(aten.view.default, numbers, own)
    numbers = call(aten.expand.default, numbers, as_arguments(whole, call, load.node))
    dense = call(aten.clone.default, numbers, memory_format=torch.contiguous_format)
    return call(aten.view.default, dense, [-1])


def _operand(load: Load, device: torch.device, math: torch.dtype, call: Call) -> Node:
    """With one axis for its slices, and the sizes of the frame on the others."""
    node, (shape, dim, end) = load.node, load.frame
    if load.index:
        return node
    if not isinstance(value(node), Tensor) or value(node).device != device:
        one = call(aten.full.default, [], 1, dtype=math, device=device)
        node = call(aten.mul.Tensor, one, node)
    while value(node).dim() < len(shape):
        node = call(aten.unsqueeze.default, node, 0)
    node = nodes.merged(node, dim, end, call)
    sizes = [*shape[:dim], value(node).size(dim), *shape[end:]]
    wanted = [
        -1 if nodes.are_equal([size], [own]) or not _scatter.is_one(own) else size
        for size, own in zip(sizes, value(node).shape, strict=True)
    ]
    if all(isinstance(size, int) and size == -1 for size in wanted):
        return node
    return call(aten.expand.default, node, as_arguments(wanted, call, load.node))


def write(
    term: Term,
    first: Load,
    device: torch.device,
    math: torch.dtype,
    call: Call,
    is_own_row: Callable[[Load], bool] = lambda load: False,
) -> Messages:
    """`first` becomes the first operand. `math` is the dtype of the arithmetic."""
    operands: dict[Any, tuple[int, Node]] = {}
    indices: dict[Any, tuple[int, Node]] = {}
    lines: dict[str, int] = {}  # which so are never repeated
    numbers: dict[Term, int] = {}

    def load_line(load: Load) -> str:
        kind, index_key = ("row", None) if is_own_row(load) else (_kind(load), _index_key(load))
        key = load.node, kind, index_key, None if load.index else str(load.frame)
        if key not in operands:
            operands[key] = len(operands), _operand(load, device, math, call)
        if index_key is None:
            return f"{kind} {operands[key][0]}"
        if index_key not in indices:
            vector = flat(load.index, call) if load.index else _repeats(load, call, device)
            indices[index_key] = len(indices), vector
        # Where one load would refuse a negative index, so does the program that stock runs.
        wraps = all(other.wraps for other in _terms.loads(term) if _index_key(other) == index_key)
        return f"{'wrap' if wraps else 'gather'} {operands[key][0]} {indices[index_key][0]}"

    def number(part: Term) -> int:
        if isinstance(part, Load | Step):
            return numbers[part]
        return lines.setdefault(f"const {float(part)!r}", len(lines))

    load_line(first)
    for part in _terms.parts(term):
        if isinstance(part, Load):
            line = load_line(part)
        else:
            line = " ".join([part.op, *(str(number(arg)) for arg in part.args)])
        numbers[part] = lines.setdefault(line, len(lines))
    tensors, vectors = ([node for _, node in group.values()] for group in (operands, indices))
    return tensors, vectors, ";".join(lines), first.frame.dim


def flat(node: Node, call: Call) -> Node:
    node = _scatter.before_reshapes(node)
    return node if value(node).dim() == 1 else call(aten.reshape.default, node, [-1])


def in_shape(node: Node, shape: Sequence[Any], call: Call) -> Node:
    """A kernel's result has the axes of its first operand, which may be another reshape."""
    if nodes.has_shape(node, shape):
        return node
    return call(aten.view.default, node, as_arguments(shape, call, node))


def read(node: Node) -> Term:
    """The term that a call of `_edge_map` stores."""
    assert node.target is fastops._edge_map.default
    operands, indices, text, dim = node.args[:4]  # type: Any, Any, Any, Any
    terms: list[Term] = []
    for op, *words in map(str.split, text.split(";")):
        if op == "const":
            terms.append(float(words[0]))
        elif op in ("edge", "shared", "gather", "wrap"):
            x, index = operands[int(words[0])], indices[int(words[1])] if words[1:] else None
            shape = [*value(x).shape[:dim], value(node).size(dim), *value(x).shape[dim + 1 :]]
            terms.append(Load(x, Frame(shape, dim, dim + 1), index, op == "wrap"))
        else:
            terms.append(Step(op, tuple(terms[int(word)] for word in words)))
    return terms[-1]
