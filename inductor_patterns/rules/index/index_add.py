"""Reduces stored messages by index, with a sort in place of atomic operations."""

import math
from functools import partial

from ...core import nodes
from ...core.compat import Match
from ...core.nodes import aten, value
from ...core.rule import Proposal, Rule, any_call
from . import _reduce, _scatter, _terms
from ._messages import Walker
from ._terms import Load

RULE = Rule(order=50, example=lambda x, index: x.index_select(0, index))


def _propose(is_narrow: bool, match: Match) -> Proposal | None:
    root = match.output_node()
    if (scatter := _scatter.as_scatter(root)) is None or _reduce.is_narrow(scatter) != is_narrow:
        return None
    walker = Walker.to_replace(root, value(root))
    message = walker.message(scatter)
    counts = isinstance(message, float) and math.isfinite(message) and scatter.is_sum
    if not counts and not _terms.is_stored(message):
        stored = nodes.before(nodes.before_widening(scatter.values), aten.expand.default)
        message = Load(stored, scatter.frame)
    return _reduce.propose(root, scatter, walker, message, [])


for _is_narrow in (False, True):
    RULE.rewrite("index_add", any_call(*_scatter.SCATTERS), keywords=_scatter.KEYWORDS)(
        partial(_propose, _is_narrow)
    )
