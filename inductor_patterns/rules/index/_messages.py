"""Walks back from a scatter, and chooses how much of its messages the kernel computes itself.

Each node on the way can be read from memory, or if its op is known, computed from its operands. The
choice is the one that has Inductor store the fewest bytes, and then the one that reads the fewest.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ...core import nodes, saved
from ...core.nodes import CAST, HALF_DTYPES, aten, fastops, has_shape, likely_bytes, value
from ...cost import fusion
from . import _program, _scatter, _terms
from ._terms import Frame, Load, Term

_MOST_LOADS, _MOST_PARTS, _DEEPEST = 12, 64, 32
_DTYPES = (torch.bool, torch.float32, torch.float64, *HALF_DTYPES)
_COPIES = (aten.expand.default, aten.clone.default, aten.alias.default, aten.detach.default)
_RESHAPES = (*_scatter.RESHAPES, aten._unsafe_view.default, aten.squeeze.dim, aten.squeeze.dims)
_FILLS = {aten.full.default: 1, aten.scalar_tensor.default: 0}  # with the place of the number
# Compiled code counts negative indices from the end in `index` and `index_put`, and in these too.
_EVERY_GATHER_WRAPS = torch.__version__ < "2.13"


def _as_gather(node: Node, frame: Frame) -> Load | None:
    args: Any = node.args
    index, wraps, dim = None, _EVERY_GATHER_WRAPS, frame.dim
    if node.target in (aten.index.Tensor, aten._unsafe_index.Tensor):
        found, wraps = _scatter.lone_index(args[1]), True
        index = found[1] if found and found[0] == dim else None
    elif node.target is aten.embedding.default and dim == 0:
        index = args[1]
    elif node.target is aten.gather.default and args[1] % value(node).dim() == dim:
        index = _scatter.row_index(args[2], dim, args[0])
    if index is None or value(index).device != value(node).device:
        return None
    if not nodes.are_equal([value(index).numel()], [frame.entries]):
        return None
    return Load(nodes.before_widening(args[0]), frame, _scatter.before_reshapes(index), wraps)


def _reshaped(frame: Frame, node: Node) -> Frame | None:
    """The frame of `node`, if the messages are a reshape of it that leaves each in one piece."""
    shape, dim = value(node).shape, frame.dim
    frames = (Frame(shape, dim, end) for end in range(dim + 1, len(shape) + 1))
    whole = (new for new in frames if nodes.are_equal([new.entries], [frame.entries]))
    return next(whole, None) if nodes.are_equal(shape[:dim], frame.shape[:dim]) else None


def is_stored_anyway(node: Node) -> bool:
    """Even if the scatters that read it, and any call of `_edge_map` that makes it, go."""
    node = fusion.producer(node)
    if any(fusion.is_opaque(r) and not _scatter.as_scatter(r) for r in fusion.readers(node)):
        return True
    is_written = fusion.is_opaque(node) or fusion.is_scatter(node) or fusion.is_reduction(node)
    return is_written and node.target is not fastops._edge_map.default


class Walker:
    """For one kernel, whose messages have that dtype and device."""

    def __init__(
        self, graph: Graph, is_backward: bool, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.graph, self._is_backward, self.dtype, self.device = graph, is_backward, dtype, device
        self._is_double = dtype == torch.float64
        self.frames: dict[Node, Frame] = {}  # of the nodes on the way that are as large as messages
        self._terms: dict[tuple[Node, str], Term] = {}
        self._new_bytes: dict[Node, int] = {}

    @classmethod
    def to_replace(cls, root: Node, like: Tensor) -> "Walker":
        return cls(root.graph, nodes.is_backward(root), like.dtype, like.device)

    def in_backward(self) -> "Walker":
        return Walker(self.graph, True, self.dtype, self.device)

    @cached_property
    def gradients(self) -> set[Node]:
        return nodes.descendants(filter(nodes.is_tangent, self.graph.nodes))

    def is_saved(self, node: Node) -> bool:
        """Whether the forward would have to keep it for the kernel."""
        return self._is_backward and node not in self.gradients

    def new_bytes(self, node: Node) -> int:
        """What it takes to have `node` in memory."""
        if (owner := fusion.producer(node)) not in self._new_bytes:
            if self.is_saved(owner):
                is_free = owner.op == "placeholder" and saved.may_save(owner)
            else:
                is_free = is_stored_anyway(owner)
            self._new_bytes[owner] = 0 if is_free else likely_bytes(owner.meta["val"])
        return self._new_bytes[owner]

    def rank(self, load: Load) -> tuple[bool, int, int]:
        """Highest for the load that is most to blame if the step needs more memory."""
        is_tensor = isinstance(tensor := value(load.node), Tensor) and tensor.device == self.device
        return is_tensor, self.new_bytes(load.node), likely_bytes(tensor)

    def _price(self, term: Term) -> tuple[int, int]:
        owners = {fusion.producer(load.node) for load in _terms.loads(term)}
        return sum(map(self.new_bytes, owners)), sum(likely_bytes(n.meta["val"]) for n in owners)

    def message(self, scatter: _scatter.Scatter) -> Term:
        term, like = self.term(scatter.values, scatter.frame), value(scatter.values)
        # A sum is rounded once, at its end. An extremum must equal a message that Inductor rounds.
        is_kept = scatter.is_extremum or nodes.must_round(like)
        return term if is_kept else _terms.unrounded(term, like.dtype)

    def term(self, node: Any, frame: Frame, depth: int = 0) -> Term:
        """`node` broadcasts to the frame."""
        if not isinstance(node, Node):
            return float(node)
        if (key := (node, str(frame))) not in self._terms:
            choices = self.computed(node, frame, depth), Load(node, frame)
            self._terms[key] = min((c for c in choices if c is not None), key=self._price)
            if isinstance(value(node), Tensor) and has_shape(node, frame.shape):
                self.frames[node] = frame
        return self._terms[key]

    def is_read(self, node: Node, frame: Frame) -> bool:
        """Whether the kernel would rather read `node` than compute it."""
        term = self.term(node, frame)
        return isinstance(term, Load) and term.index is None and term.node is node

    def computed_nodes(self, node: Node, frame: Frame) -> set[Node]:
        """Those that the term of `node` stands for, apart from what it loads."""
        found, todo = set(), [(node, frame)]
        while todo:
            node, frame = todo.pop()
            if node not in found and not isinstance(self.term(node, frame), Load):
                found.add(node)
                todo += [(n, self.frames[n]) for n in node.all_input_nodes if n in self.frames]
        return found

    def computed(self, node: Node, frame: Frame, depth: int = 0) -> Term | None:
        term = self._computed(node, frame, depth + 1) if depth < _DEEPEST else None
        return term if term is None or _fits_a_kernel(term) else None

    def _can_load(self, node: Any) -> bool:
        found = node.meta.get("val") if isinstance(node, Node) else node
        if isinstance(found, Tensor):
            return found.dtype in _DTYPES and (found.device == self.device or found.dim() == 0)
        return isinstance(found, int | float | torch.SymInt | torch.SymFloat)

    def _computed(self, node: Node, frame: Frame, depth: int) -> Term | None:
        args: Any = node.args
        if not isinstance(node.meta.get("val"), Tensor) or node.op != "call_function":
            return None
        dtype = value(node).dtype
        if node.target in _FILLS and not isinstance(number := args[_FILLS[node.target]], Node):
            is_exact = dtype != torch.float32 or not self._is_double or number in (0, 1)
            number = bool(number) if dtype == torch.bool else number
            return _terms.rounded(float(number), dtype) if is_exact else None
        if node.target in _COPIES:
            return self.term(args[0], frame, depth)
        # A narrower tensor is cheap to store, and the kernel would compute it for each column.
        if not has_shape(node, frame.shape) or value(node).device != self.device:
            return None
        if node.target in _RESHAPES:
            earlier = _reshaped(frame, args[0])
            return earlier and self.term(args[0], earlier, depth)
        if node.target is fastops._edge_map.default:
            is_alike = (args[3], args[4] == torch.float64) == (frame.dim, self._is_double)
            return _program.read(node) if is_alike and frame.end == frame.dim + 1 else None
        if fusion.is_gather(node):
            return _as_gather(node, frame)
        result = self._pointwise(node, frame, depth)
        return _terms.rounded(result, dtype) if result and nodes.must_round(value(node)) else result

    def _pointwise(self, node: Node, frame: Frame, depth: int) -> Term | None:
        op, dtype = getattr(node.target, "overloadpacket", None), value(node).dtype
        tensors = [n for n in node.all_input_nodes if isinstance(n.meta.get("val"), Tensor)]
        operands: Any = node.args[:1] if node.target is CAST else node.args
        if not all(map(self._can_load, (*operands, *node.kwargs.values()))):
            return None
        if op in _terms.COMPARISONS:
            examples: Any = (value(n) if n in tensors else 0.0 for n in operands)
            dtype = torch.result_type(*examples)
        if dtype != torch.bool and (dtype == torch.float64) != self._is_double:
            return None

        def terms() -> Iterator[Term]:
            return (self.term(operand, frame, depth) for operand in operands)

        if node.target is CAST:
            (x,) = terms()
            if dtype == torch.bool:
                return _terms.is_true(x)
            return (
                x if value(operands[0]).dtype in (dtype, torch.bool) else _terms.rounded(x, dtype)
            )
        if op in _terms.COMPARISONS:
            sides = [
                self._comparable(operand, term, frame, dtype, op in (aten.eq, aten.ne))
                for operand, term in zip(operands, terms(), strict=True)
            ]
            return _terms.COMPARISONS[op](*sides)
        table = _terms.LOGIC if dtype == torch.bool else _terms.ARITHMETIC
        if op not in table or node.kwargs.keys() - {"alpha"}:
            return None
        options = {name: self.term(item, frame, depth) for name, item in node.kwargs.items()}
        return table[op](*terms(), **options)

    def _comparable(
        self, node: Any, term: Term, frame: Frame, dtype: torch.dtype, needs_bits: bool
    ) -> Term:
        if not _terms.loads(term):
            return _terms.rounded(term, dtype)
        # The other side may be a maximum of this one, which Inductor rounded in its own way.
        return Load(node, frame) if needs_bits and not isinstance(term, Load) else term


def _fits_a_kernel(term: Term) -> bool:
    parts = [*_terms.parts(term)]
    loads = [part for part in parts if isinstance(part, Load)]
    is_short = len(parts) <= _MOST_PARTS and len(loads) <= _MOST_LOADS
    return is_short and _program.count_indices(loads) <= _program.MOST_INDICES
