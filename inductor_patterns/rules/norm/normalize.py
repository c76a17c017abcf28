"""Sends `F.normalize` to our kernel, where nothing else needs the norm."""

import math

import torch

from ...core import nodes
from ...core.compat import KeywordArg, Match
from ...core.nodes import aten, fastops
from ...core.rule import Proposal, Rule, op, replacing
from ...cost import dense
from .p_norm import find_norm, table_name

RULE = Rule(order=90, example=lambda x, index: torch.nn.functional.normalize(x.detach()))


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
    name, matched = table_name("normalize", norm.p), [*match.nodes, *norm.matched]
    cost = dense.estimate(name, [x], norm.dims, result, matched)
    return replacing(result, lambda call: call(kernel, x, norm.p, dim, float(eps)), x, cost)
