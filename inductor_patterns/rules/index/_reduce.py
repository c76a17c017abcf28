"""Replaces a scatter with a sort into CSR form, and a reduction of each segment."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.fx import Node

from ...core import nodes, reasons
from ...core.nodes import HALF_DTYPES, Call, fastops, value
from ...core.rule import Proposal
from . import _cost, _csr, _leftovers, _program, _scatter, _terms, _ties, _widened
from ._messages import Walker
from ._scatter import Scatter
from ._terms import Load, Term

_NARROW = 16  # elements of a slice


def is_narrow(scatter: Scatter) -> bool:
    """Such a scatter seldom repays a sort, so it is judged after those that do."""
    shape = value(scatter.base).shape
    others = (size for axis, size in enumerate(shape) if axis != scatter.dim)
    return math.prod(map(nodes.likely_size, others)) < _NARROW


def _lengths(rowptr: Tensor, dim: int, like: Tensor) -> Tensor:
    return (rowptr[1:] - rowptr[:-1]).view(-1, *[1] * (like.dim() - dim - 1))


def _add_counts(base: Tensor, rowptr: Tensor, dim: int, term: float) -> Tensor:
    """The sum, where every term is the same number."""
    counts, wide = (
        _lengths(rowptr, dim, base),
        base.to(torch.promote_types(base.dtype, torch.float)),
    )
    return torch.where(counts > 0, wide + counts.to(wide.dtype) * term, wide)


def _join_base(base: Tensor, reduced: Tensor, rowptr: Tensor, scatter: Scatter) -> Tensor:
    counts = _lengths(rowptr, scatter.dim, base)
    if scatter.includes_base and scatter.reduce == "mean":
        reduced = (base + reduced * counts) / (counts + 1)
    elif scatter.includes_base:
        reduced = base.maximum(reduced) if scatter.reduce == "max" else base.minimum(reduced)
    return torch.where(counts > 0, reduced, base)


def _is_own_row(scatter: Scatter, load: Load) -> bool:
    """Whether `load` gathers by the scatter's own index, and so has one slice for each segment."""
    if load.index is None or scatter.mask or (scatter.wraps and not load.wraps):
        return False
    sizes = (value(node).size(scatter.dim) for node in (load.node, scatter.base))
    is_same = _scatter.identity(load.index) == _scatter.identity(scatter.index)
    return is_same and nodes.are_equal(*([size] for size in sizes))


def _build(scatter: Scatter, term: Term, first: Load | None, result: Node, call: Call) -> Node:
    like, dtype = value(scatter.base), value(result).dtype
    rowptr, perm = _csr.build(scatter, result, call)
    if first is None:
        counted = nodes.inline(call, _add_counts, scatter.base, rowptr, scatter.dim, term)
        return nodes.cast(counted, dtype, call)

    wide, is_own_row = torch.promote_types(dtype, torch.float32), partial(_is_own_row, scatter)
    messages = _program.write(term, first, like.device, wide, call, is_own_row)
    is_zeros = _scatter.is_zeros(scatter.base)
    is_alone = is_zeros and (scatter.is_sum or not scatter.includes_base)
    base = None
    if scatter.is_sum and not is_zeros:
        base = _program.in_shape(scatter.base, _shape(messages[0][0], like, scatter.dim), call)
    own_dtype = dtype if is_alone or base else wide
    rest = rowptr, perm, scatter.reduce, own_dtype, base
    reduced = call(fastops._segment_reduce.default, *messages, *rest)
    reduced = _program.in_shape(reduced, like.shape, call)
    if not is_alone and base is None:
        reduced = nodes.inline(call, _join_base, scatter.base, reduced, rowptr, scatter)
    return nodes.cast(reduced, dtype, call)


def _build_unsorted(scatter: Scatter, term: Term, first: Load, result: Node, call: Call) -> Node:
    like, is_own_row = value(scatter.base), partial(_is_own_row, scatter)
    messages = _program.write(term, first, like.device, like.dtype, call, is_own_row)
    base = None
    if not _scatter.is_zeros(scatter.base):
        base = _program.in_shape(scatter.base, _shape(messages[0][0], like, scatter.dim), call)
    groups = _program.flat(scatter.index, call), nodes.size(scatter.base, scatter.dim, call)
    sums = call(fastops._scatter_add.default, *messages, *groups, scatter.wraps, like.dtype, base)
    return nodes.cast(_program.in_shape(sums, like.shape, call), value(result).dtype, call)


def _shape(first: Node, like: Tensor, dim: int) -> list[int]:
    """Of the kernel's result."""
    return [like.size(dim) if axis == dim else size for axis, size in enumerate(value(first).shape)]


def propose(
    root: Node, scatter: Scatter, walker: Walker, message: Term, ties: list[Node]
) -> Proposal | None:
    """`message` is a number for a sum that only counts."""
    if 0 in map(nodes.hint, (*value(root).shape, *scatter.frame.shape)):
        return None
    loads = _terms.loads(message)
    first = max(loads, key=walker.rank, default=None)
    scale = scatter.scale
    term = scale * message if isinstance(message, float) else _terms.scaled(message, scale)
    result = nodes.after_narrowing(root) if _scatter.is_zeros(scatter.base) else root
    is_sorted = bool(_csr.existing(scatter))
    cost = _cost.estimate(root, result, scatter, walker, term, _csr.sharers(scatter), is_sorted)

    def apply(build: Callable[..., Node]) -> None:
        if first:
            _ties.rewrite(ties, scatter, message, first)
        nodes.replace(result, partial(build, scatter, term, first, result))
        _leftovers.store_masks(term, walker.dtype)
        _leftovers.recompute(walker)

    # Stock's sum would stop growing at 256 or 2048 equal terms.
    is_wrong = value(root).dtype in HALF_DTYPES and scatter.is_sum
    widen = partial(_widened.replace, root, scatter) if is_wrong else None
    operand = first.node if first else scatter.values
    proposal = Proposal(value(scatter.values), partial(apply, _build), cost, operand, widen)
    if not (value(root).is_cpu and scatter.is_sum) or is_wrong or scatter.mask:
        return proposal
    if first and _cost.is_quick_unsorted(root, scatter):
        unsorted = dataclasses.replace(proposal, apply=partial(apply, _build_unsorted))
    else:
        unsorted = dataclasses.replace(proposal, cost=reasons.RAISES_PEAK)
    return dataclasses.replace(proposal, unsorted=unsorted)
