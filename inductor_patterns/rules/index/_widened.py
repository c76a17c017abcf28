"""Keeps a 16-bit sum by index in float32, in torch's own ops, which Inductor then fuses.

Where nothing is to be added it adds -0, which unlike +0 changes no number.
"""

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...core import nodes
from ...core.nodes import aten, hint, likely_size, value
from ...core.user_graph import varies
from . import _accumulators
from ._scatter import Scatter

# Up to this many additions, comparing all pairs of indices is quicker than a sort. It takes
# quadratic time, so this must hold for every size that the graph can be given.
_FEW = 1 << 18


def _into_whole(base: Tensor, dim: int, index: Tensor, terms: Tensor, is_backward: bool) -> Tensor:
    # Sums that began as `base` would be made as soon as that is, beside those of other layers.
    # Zeros in the very shape of the forward's would be merged with those, and saved.
    shape = [1] * is_backward + [*base.shape]
    zeros = torch.full(shape, -0.0, dtype=terms.dtype, device=base.device).view(base.shape)
    return (base + aten.index_put(zeros, [*[None] * dim, index], terms, True)).to(base.dtype)


def _into_named_rows(base: Tensor, dim: int, index: Tensor, terms: Tensor) -> Tensor:
    """Widens only the rows that `index` names, and leaves the others in place."""
    row = torch.where(index < 0, index + base.size(dim), index)
    at_rows = [*[None] * dim, index]
    if statically_known_true(index.numel() * terms.numel() <= _FEW):
        is_same = (row.unsqueeze(1) == row).view(*row.shape * 2, *[1] * (base.dim() - dim - 1))
        sums = terms.unsqueeze(dim).where(is_same, 0).sum(dim + 1)
    else:
        # Inductor's sort guards on its length, which a graph may be forbidden to do.
        ordered = row.topk(row.numel(), largest=False) if varies(row.numel()) else row.sort()
        at_slots = [*[None] * dim, torch.searchsorted(ordered.values, row)]
        sums = aten.index_put(torch.full_like(terms, -0.0), at_slots, terms, True)
        sums = aten.index(sums, at_slots)
    # Equal indices write equal rows.
    return aten.index_put(base, at_rows, (aten.index(base, at_rows) + sums).to(base.dtype))


def _is_sparse(scatter: Scatter, may_guard: bool) -> bool:
    terms, rows = value(scatter.index).numel(), value(scatter.base).size(scatter.dim)
    is_sparse = 2 * likely_size(terms) < likely_size(rows)
    if is_sparse and may_guard and None not in (hint(terms), hint(rows)):
        # A float32 row for each term is too much once they outnumber the rows, so a guard has
        # the graph compiled again.
        bool(terms <= 2 * rows)
    return is_sparse


def replace(root: Node, scatter: Scatter, may_guard: bool) -> None:
    dim, is_sparse = scatter.dim, _is_sparse(scatter, may_guard)

    def widened(base: Tensor, index: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        entries, index = index.shape if scatter.wraps else [index.numel()], index.flatten()
        if not scatter.wraps:  # a negative index is then as bad as one that is too large
            index = torch.where(index < 0, base.size(dim), index)
        outer, inner = base.shape[:dim], base.shape[dim + 1 :]
        terms = (
            values.float().expand(*outer, *entries, *inner).reshape(*outer, index.numel(), *inner)
        )
        terms = terms if scatter.scale == 1 else terms * scatter.scale
        if mask is not None and scatter.mask:
            kept = mask.flatten() if scatter.mask.keeps else ~mask.flatten()
            terms = terms.where(kept.view(-1, *[1] * (base.dim() - dim - 1)), -0.0)
            index = index.where(kept, 0)
        if is_sparse:
            return _into_named_rows(base, dim, index, terms)
        return _into_whole(base, dim, index, terms, nodes.is_backward(root))

    operands = scatter.base, scatter.index, scatter.values, scatter.mask and scatter.mask.node
    _accumulators.share(nodes.replace(root, lambda call: nodes.inline(call, widened, *operands)))
