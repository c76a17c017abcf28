"""What a rule is, and how the rules are applied to a graph."""

import enum
import importlib
import logging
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
from torch.fx import Graph

from . import RULES, Settings, warn_once

log = logging.getLogger("fastops")


class Stage(enum.Enum):
    PRE_GRAD = "as the user wrote it; a rewrite here changes the backward too"
    JOINT = "forward and backward in ATen ops, after attention fusion and before partitioning"


class Invalid(Exception):
    """The pattern matched, but the rewrite would change the program. The message says why."""


@dataclass(frozen=True)
class Proposal:
    """A valid rewrite of one match."""

    operand: Tensor  # a fake tensor, for the log
    apply: Callable[[], object]
    objection: str | None = None  # why the graph would not gain


@dataclass(frozen=True)
class Rewrite:
    """`propose` must leave the graph alone. It returns None for a match that is something else."""

    title: str
    stage: Stage
    patterns: Sequence[PatternExpr]
    propose: Callable[[Match], Proposal | None]
    keywords: tuple[str, ...] = ()  # the keyword arguments of nodes that `propose` allows for


def joint_rewrite(
    patterns: Callable[[], Iterable[PatternExpr]],
    propose: Callable[..., Proposal | None],
    *bound: Any,
) -> Rewrite:
    """Titled after `patterns`. `propose` takes `bound`, and then the match."""
    return Rewrite(patterns.__name__, Stage.JOINT, [*patterns()], partial(propose, *bound))


def _apply(graph: Graph, rewrite: Rewrite, forced: bool) -> None:
    def decide(match: Match, *args: object, **kwargs: object) -> None:
        # A pattern overlooks keyword arguments, such as the `alpha` of a subtraction.
        unknown = {name for node in match.nodes for name in node.kwargs} - {*rewrite.keywords}
        if rewrite.stage is Stage.JOINT and unknown:
            return
        try:
            proposal = rewrite.propose(match)
        except Invalid as reason:
            log.info("%s declined: %s", rewrite.title, reason)
            return
        if proposal is None:
            return
        operand = f"{proposal.operand.dtype}{list(proposal.operand.shape)}".removeprefix("torch.")
        if proposal.objection and not forced:
            log.info("%s declined on %s: %s", rewrite.title, operand, proposal.objection)
            return
        proposal.apply()
        log.info("%s fired on %s", rewrite.title, operand)

    matcher = PatternMatcherPass(f"fastops_{rewrite.title}")
    for pattern in rewrite.patterns:
        register_graph_pattern(pattern, pass_dict=matcher)(decide)
    matcher.apply(graph)


def apply_rules(graph: Graph, stage: Stage, settings: Settings) -> None:
    for name in settings.enabled:
        try:
            for rewrite in importlib.import_module(f"{__package__}.{RULES[name]}").REWRITES[name]:
                if rewrite.stage is stage:
                    _apply(graph, rewrite, name in settings.forced)
        except Exception as error:
            # A rewrite redirects its users last of all, so the graph is still right.
            warn_once(f"the rule {name} failed, so its matches compile as stock", error)
