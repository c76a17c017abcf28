"""Sends sums over the first axis, which is what bias gradients are, to our kernel.

Adding a bias has no rule: Inductor keeps it in the matmul, or fuses it with what follows.
"""

import torch
from torch.fx import Node

from ..core import nodes
from ..core.compat import KeywordArg, Match
from ..core.nodes import HALF_DTYPES, Call, aten, fastops, value
from ..core.rule import Proposal, Rule, reductions, replacing
from ..cost import dense, fusion

# It goes last, or it would take the sums of the other rules.
RULE = Rule(order=1000, example=lambda x, index: x.sum(0))


@RULE.rewrite("bias_grad", reductions(aten.sum.dim_IntList, KeywordArg("x")), keywords=("dtype",))
def _sum(match: Match) -> Proposal | None:
    x, result = match.kwargs["x"], match.output_node()
    if not nodes.has_kernel(x) or 0 in map(nodes.hint, value(x).shape):
        return None
    dims, rank = nodes.axes(match.kwargs["dims"], x), value(x).dim()
    kept = [axis for axis in range(rank) if axis not in dims]
    if 0 not in dims or not kept or (len(dims) > 1 and len(kept) > 1):
        return None
    widens = value(x).dtype in HALF_DTYPES and value(result).dtype == torch.float32
    if value(result).dtype != value(x).dtype and not widens:
        return None
    x, result = nodes.without_casts(x, result)
    keepdim = value(result).dim() == rank
    dtype = torch.float32 if fusion.is_read_unrounded(result) else value(result).dtype
    is_one_run = kept[-1] == rank - 1 and nodes.is_contiguous(x)

    def add_up(call: Call) -> Node:
        if len(dims) == 1 and (is_one_run or dtype != value(x).dtype or len(kept) > 1):
            total = call(fastops._sum.default, x, 0, dtype)
            return total if keepdim else call(aten.squeeze.dims, total, [0])
        if is_one_run:
            rows = call(aten.reshape.default, x, [-1, nodes.size(x, kept[0], call)])
            total = call(fastops._sum.default, rows, 0, dtype)
        else:
            total = call(fastops._bias_grad_as.default, x, kept[0], dtype)
        shape = [1 if axis in dims else -1 for axis in range(rank) if keepdim or axis in kept]
        return call(aten.view.default, total, shape)

    cost = dense.estimate("sum", [x], dims, result, match.nodes)
    return replacing(
        result, lambda call: nodes.cast(add_up(call), value(result).dtype, call), x, cost
    )
