"""Sends sums over rows, which is what bias gradients are, to our kernel.

Adding a bias has no rule: Inductor keeps it in the matmul, or fuses it with what follows.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch._inductor.pattern_matcher import KeywordArg, Match, PatternExpr
from torch.fx import Node

from . import nodes, profit
from .nodes import HALVES, value
from .patterns import reductions
from .profit import Shape
from .rule import Proposal, joint_rewrite

aten = torch.ops.aten
fastops = torch.ops.fastops


def bias_grad() -> Iterator[PatternExpr]:
    yield from reductions(aten.sum.dim_IntList, KeywordArg("x"))


def _saving(kept_stride: int, shape: Shape) -> float:
    """In floors, measured on an H100 and on x86 cores."""
    half = shape.dtype in HALVES
    if shape.device == "cuda":
        if shape.stride == 1 or shape.inner % 16 == 0:
            return 0.0
        # Inductor loads such rows one element at a time.
        return 1.0 if shape.inner < 16 else 0.15 * (half and shape.inner % 2)
    if shape.n < 256:
        return 0.0
    if shape.stride == 1:  # channels before pixels
        return 1.5 if 16 < kept_stride <= 128 and not half else 0.0
    return 1.5 if shape.stride < 16 or profit.has_tall_columns(shape) else 0.0


def _propose(match: Match) -> Proposal | None:
    x, result = match.kwargs["x"], match.output_node()
    if not nodes.has_kernel(x) or 0 in map(nodes.hint, value(x).shape):
        return None
    dims, rank = nodes.axes(match.kwargs["dims"], x), value(x).dim()
    kept = [axis for axis in range(rank) if axis not in dims]
    if 0 not in dims or not kept or (len(dims) > 1 and len(kept) > 1):
        return None
    widens = value(x).dtype in HALVES and value(result).dtype == torch.float32
    if value(result).dtype != value(x).dtype and not widens:
        return None
    x, narrow = nodes.before_widening(x), nodes.after_narrowing(result)
    result = narrow if value(narrow).dtype == value(x).dtype else result
    keepdim = value(result).dim() == rank
    dtype = torch.float32 if profit.is_read_unrounded(result) else value(result).dtype
    is_one_run = kept[-1] == rank - 1 and nodes.is_contiguous(x)

    def build(call: Callable[..., Node]) -> Node:
        return nodes.cast(add_up(call), value(result).dtype, call)

    def add_up(call: Callable[..., Node]) -> Node:
        if len(dims) == 1 and (is_one_run or dtype != value(x).dtype or len(kept) > 1):
            total = call(fastops._bias_grad.default, x, 0, dtype)
            return total if keepdim else call(aten.squeeze.dims, total, [0])
        if is_one_run:
            rows = call(aten.reshape.default, x, [-1, nodes.size(x, kept[0], call)])
            total = call(fastops._bias_grad.default, rows, 0, dtype)
        else:
            total = call(fastops._bias_grad_as.default, x, kept[0], dtype)
        shape = [1 if axis in dims else -1 for axis in range(rank) if keepdim or axis in kept]
        return call(aten.view.default, total, shape)

    saving = partial(_saving, nodes.hint(value(x).stride(kept[0])) or 0)
    objection = profit.objection([x], dims, result, saving, match.nodes)
    return Proposal(value(x), lambda: nodes.replace(result, build), objection)


REWRITES = {"bias_grad": [replace(joint_rewrite(bias_grad, _propose), keywords=("dtype",))]}
