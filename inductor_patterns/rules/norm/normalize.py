"""Sends `F.normalize` to our kernel, where nothing else needs the norm."""

import math
from functools import partial

import torch

from ...core import nodes
from ...core.compat import KeywordArg, Match
from ...core.nodes import HALF_DTYPES, aten, fastops
from ...core.rule import Proposal, Rule, op, replacing
from ...cost import model
from .p_norm import find_norm

RULE = Rule(order=90, example=lambda x, index: torch.nn.functional.normalize(x.detach()))


def _gain(p: float, shape: model.Shape) -> float:
    if shape.device == "cuda" or p != 2:
        return 0.0
    if shape.stride == 1:
        return 1.0 if shape.n <= 4 or (shape.n >= 256 and shape.dtype in HALF_DTYPES) else 0.0
    return 1.0 if shape.stride >= 16 and shape.n > 8 else 0.0


_CLAMPED = op(aten.clamp_min.default, KeywordArg("norm"), KeywordArg("eps"))
_DIVISOR = op(aten.expand.default, _CLAMPED, KeywordArg("shape"))


@RULE.rewrite("normalize", [op(aten.div.Tensor, KeywordArg("x"), _DIVISOR)])
def _normalize(match: Match) -> Proposal | None:
    x, eps, result = match.kwargs["x"], match.kwargs["eps"], match.output_node()
    if not nodes.has_kernel(x) or not isinstance(eps, int | float) or math.isnan(eps):
        return None
    norm = find_norm(match.kwargs["norm"])
    if norm is None or norm.x is not x or len(norm.dims) != 1:
        return None
    if not nodes.are_alike(result, x) or not nodes.lines_up(norm.result, x, norm.dims):
        return None
    if any(len(n.users) > 1 for n in (norm.result, *norm.matched, *result.all_input_nodes[1:])):
        return None  # in training the norm is needed too, and is the business of its own rule

    is_dense = nodes.is_contiguous(x)
    kernel = fastops._normalize.default if is_dense else fastops.normalize.default
    dim = norm.dims[0] if is_dense else norm.dims
    reason = model.reason_to_decline([x], norm.dims, result, partial(_gain, norm.p))
    return replacing(result, lambda call: call(kernel, x, norm.p, dim, float(eps)), x, reason)
