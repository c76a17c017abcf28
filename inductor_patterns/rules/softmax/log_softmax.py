"""Sends log_softmax and its gradient to our kernels, under the checks of the rule for softmax."""

from ...core import nodes
from ...core.compat import KeywordArg, Match, PatternExpr
from ...core.nodes import aten, fastops
from ...core.rule import Proposal, Rule, op
from . import softmax
from .softmax import GRAD, OUTPUT, row_sum

RULE = Rule(order=60, example=lambda x, index: x.log_softmax(1))


def _log_softmax_of(shifted: PatternExpr) -> PatternExpr:
    return op(
        aten.sub.Tensor, shifted, op(aten.log.default, row_sum(op(aten.exp.default, shifted)))
    )


@RULE.rewrite("log_softmax", map(_log_softmax_of, softmax.shifted_logits()))
def _forward(match: Match) -> Proposal | None:
    return softmax.forward(match, "log_softmax")


def _reads_log_probs(match: Match) -> bool:
    """Whether the match is torch's own gradient of log_softmax, or follows such a forward."""
    # By name, since the node holds a copy of the op.
    if (
        str(match.output_node().meta.get("original_aten"))
        == "aten._log_softmax_backward_data.default"
    ):
        return True
    node = nodes.before(match.kwargs["output"], nodes.CAST)
    is_ours = node.target in (fastops._log_softmax.default, fastops.log_softmax.default)
    return is_ours or isinstance(_log_softmax_of(KeywordArg("shifted")).match(node), Match)


_SPREAD = op(aten.mul.Tensor, op(aten.exp.default, OUTPUT), row_sum(GRAD))


@RULE.rewrite("log_softmax_backward", [op(aten.sub.Tensor, GRAD, _SPREAD)])
def _backward(match: Match) -> Proposal | None:
    if not nodes.has_kernel(match.kwargs["output"]) or not _reads_log_probs(match):
        return None  # the kernel's exponential overflows early
    return softmax.backward(match, "log_softmax_backward")
