"""Reduces messages by index without storing them: the kernel computes each on the way.

A message is any elementwise expression of gathered slices, tensors of the edges, and parameters.
"""

from collections.abc import Callable
from functools import partial

import torch

from ...core.compat import Match
from ...core.nodes import value
from ...core.rule import Proposal, Rule, any_call
from . import _reduce, _scatter, _terms, _ties
from ._messages import Walker
from ._scatter import Scatter

RULE = Rule(
    order=40, example=lambda x, index: torch.zeros_like(x).index_add(0, index, x[index.flip(0)])
)


def _propose(is_its_turn: Callable[[Scatter], bool], match: Match) -> Proposal | None:
    root = match.output_node()
    if (scatter := _scatter.as_scatter(root)) is None or not is_its_turn(scatter):
        return None
    walker = Walker.to_replace(root, value(root))
    message = walker.message(scatter)
    ties = _ties.find(root, scatter, walker, message) if scatter.is_extremum else []
    is_stored = _terms.is_stored(message)
    if is_stored or ties is None or not _terms.loads(message):
        return None
    return _reduce.propose(root, scatter, walker, message, ties)


# An extremum goes first, since it changes the comparisons that the sums of its gradient read.
for _is_its_turn in (
    lambda scatter: scatter.is_extremum,
    lambda scatter: not scatter.is_extremum and not _reduce.is_narrow(scatter),
    lambda scatter: not scatter.is_extremum and _reduce.is_narrow(scatter),
):
    RULE.rewrite("gather_scatter", any_call(*_scatter.SCATTERS), keywords=_scatter.KEYWORDS)(
        partial(_propose, _is_its_turn)
    )
