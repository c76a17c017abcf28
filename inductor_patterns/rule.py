"""What a rule is, and how the rules are applied to a graph."""

import enum
import importlib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch._inductor.pattern_matcher import (
    Match,
    PatternExpr,
    PatternMatcherPass,
    register_graph_pattern,
)
from torch.fx import Graph, Node

from . import RULES, Settings, decisions, reasons, saved, warn_once
from .nodes import hint, must_round
from .reasons import Invalid, Reason
from .user_graph import example


class Stage(enum.Enum):
    PRE_GRAD = "as the user wrote it; a rewrite here changes the backward too"
    JOINT = "forward and backward in ATen ops, after attention fusion and before partitioning"


@dataclass(frozen=True)
class Proposal:
    """A valid rewrite of one match."""

    operand: Tensor  # a fake tensor, for the log
    apply: Callable[[], object]
    objection: Reason | None = None  # why the graph would not gain
    otherwise: Callable[[], object] | None = None  # what declining takes
    is_reported: bool = True  # if not, another match tells that the rule fired


@dataclass(frozen=True)
class Rewrite:
    """`propose` must leave the graph alone. It returns None for a match that is something else."""

    title: str
    stage: Stage
    patterns: Sequence[PatternExpr]
    propose: Callable[[Match], Proposal | None]
    keywords: tuple[str, ...] = ()  # the keyword arguments of nodes that `propose` allows for
    calls_kernels: bool = True


def joint_rewrite(
    patterns: Callable[[], Iterable[PatternExpr]],
    propose: Callable[..., Proposal | None],
    *bound: Any,
) -> Rewrite:
    """Titled after `patterns`. `propose` takes `bound`, and then the match."""
    return Rewrite(patterns.__name__, Stage.JOINT, [*patterns()], partial(propose, *bound))


def _largest_operand(match: Match) -> Tensor | None:
    operands = (example(source) for node in match.nodes for source in node.all_input_nodes)
    return max(
        (operand for operand in operands if isinstance(operand, Tensor)),
        key=lambda operand: math.prod(hint(size) or 1 for size in operand.shape),
        default=None,
    )


def _check_legal(match: Match, rewrite: Rewrite, settings: Settings) -> None:
    """What holds for every rule."""
    if settings.has_subclass and rewrite.calls_kernels:
        raise Invalid(reasons.NOT_PLAIN)
    inner = (node for node in match.nodes if node is not match.output_node())
    if any(must_round(example(node)) for node in inner):
        raise Invalid(reasons.ROUNDS)


def _apply(graph: Graph, rule: str, rewrite: Rewrite, settings: Settings) -> None:
    declined: set[Node] = set()  # several patterns may match at one node

    def report(root: Node, operand: Tensor | None, reason: Reason | None) -> None:
        if reason is None or root not in declined:
            tensor = (
                ((), None) if operand is None else ((*map(hint, operand.shape),), operand.dtype)
            )
            place = decisions.locate(root.stack_trace)
            outcome = reason is None, *(reason or ())
            decisions.report(decisions.Decision(*place, rule, rewrite.title, *tensor, *outcome))
        declined.add(root)

    def decide(match: Match, *args: object, **kwargs: object) -> None:
        # A pattern overlooks keyword arguments, such as the `alpha` of a subtraction.
        unknown = {name for node in match.nodes for name in node.kwargs} - {*rewrite.keywords}
        if rewrite.stage is Stage.JOINT and unknown:
            return
        root = match.output_node()
        try:
            if (proposal := rewrite.propose(match)) is None:
                return
            _check_legal(match, rewrite, settings)
        except Invalid as invalid:
            return report(root, _largest_operand(match), invalid.reason)
        if proposal.objection and rule not in settings.forced:
            if proposal.otherwise:
                proposal.otherwise()
            return report(root, proposal.operand, proposal.objection)
        saved.before_rewrite()
        proposal.apply()
        if proposal.is_reported:
            report(root, proposal.operand, None)

    matcher = PatternMatcherPass(f"fastops_{rewrite.title}")
    for pattern in rewrite.patterns:
        register_graph_pattern(pattern, pass_dict=matcher)(decide)
    matcher.apply(graph)


def apply_rules(graph: Graph, stage: Stage, settings: Settings) -> None:
    for name in settings.enabled:
        try:
            for rewrite in importlib.import_module(f"{__package__}.{RULES[name]}").REWRITES[name]:
                if rewrite.stage is stage:
                    _apply(graph, name, rewrite, settings)
        except Exception as error:
            # A rewrite redirects its users last of all, so the graph is still right.
            warn_once(f"the rule {name} failed, so its matches compile as stock", error)
