"""Applies the rules to a graph: it matches each rewrite, decides, and reports.

It asks three questions of a match. Is the rewrite legal? Is it required, because stock's result is
wrong? If not, does it pay?
"""

import contextlib
import importlib
from collections.abc import Container, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from . import Settings
from .core import reasons, report, saved, sources
from .core.compat import Match, PatternMatcherPass, register_graph_pattern
from .core.nodes import hint, is_backward, likely_bytes, must_round
from .core.reasons import Invalid, Reason
from .core.rule import Proposal, Rewrite, Rule, Stage
from .core.user_graph import example
from .cost import memory
from .cost.model import Step
from .rules import MODULES


class Outcome(NamedTuple):
    operands: set[str]  # of the kernels that the graph could do without, by their nodes' names
    speed_up: float  # as estimated
    can_drop_sorts: bool


def load(name: str) -> Rule:
    return importlib.import_module(MODULES[name]).RULE


def _largest_operand(match: Match) -> Tensor | None:
    operands = (example(source) for node in match.nodes for source in node.all_input_nodes)
    return max((t for t in operands if isinstance(t, Tensor)), key=likely_bytes, default=None)


class _Pass:
    """One stage of all the rules, on one graph."""

    def __init__(
        self, graph: Graph, settings: Settings, vetoed: Container[str] | None, sorts: bool
    ) -> None:
        self._graph, self._settings, self._vetoed, self._sorts = graph, settings, vetoed, sorts
        self.can_drop_sorts = False
        self.steps: dict[torch.device, Step] = {}
        self._reported: set[Node] = set()  # several patterns may match at one node
        self.operands: set[str] = set()

    def apply(self, name: str, rewrite: Rewrite) -> None:
        self._reported.clear()
        matcher = PatternMatcherPass(f"fastops_{rewrite.title}")
        for pattern in rewrite.patterns:
            register = register_graph_pattern(pattern, pass_dict=matcher)
            register(lambda match, *args, **kwargs: self._decide(name, rewrite, match))
        matcher.apply(self._graph)

    def _decide(self, name: str, rewrite: Rewrite, match: Match) -> None:
        # A pattern overlooks keyword arguments, such as the `alpha` of a subtraction.
        unknown = {keyword for node in match.nodes for keyword in node.kwargs} - {*rewrite.keywords}
        if rewrite.stage is Stage.JOINT and unknown:
            return
        root = match.output_node()
        try:
            if (proposal := rewrite.propose(match)) is None:
                return
            if any(must_round(example(node)) for node in match.nodes if node is not root):
                raise Invalid(reasons.ROUNDS)
        except Invalid as invalid:
            return self._tell(name, rewrite, root, _largest_operand(match), invalid.reason)

        reason = self._reason_against_kernels(proposal)
        if reason is None and name not in self._settings.forced:
            proposal = proposal if self._sorts else proposal.unsorted or proposal
            reason = self._reason_to_decline(proposal)
            self.can_drop_sorts |= reason is None and proposal.unsorted is not None
        if reason is None or proposal.required:
            saved.before_rewrite()
        if reason is None:
            proposal.apply()
        elif proposal.required:
            proposal.required(self._settings.may_guard)
        if proposal.required or reason or proposal.is_reported:
            self._tell(name, rewrite, root, proposal.operand, None if proposal.required else reason)

    def _reason_against_kernels(self, proposal: Proposal) -> Reason | None:
        if proposal.cost is None:
            return None
        if self._settings.gpu_lacks_kernels and proposal.operand.is_cuda:
            return reasons.NO_KERNELS
        return reasons.NOT_PLAIN if self._settings.has_subclass else None

    def _reason_to_decline(self, proposal: Proposal) -> Reason | None:
        estimate, device = proposal.cost, proposal.operand.device
        if isinstance(estimate, Reason):
            return estimate
        if estimate:
            step = self.steps[device] = self.steps.get(device) or Step(self._graph, device)
            if reason := step.reason_to_decline(estimate, self._settings.may_guard):
                return reason
        if proposal.reads:
            operand = memory.owner(proposal.reads).name
            if self._vetoed is None or operand in self._vetoed:
                return reasons.RAISES_PEAK
            self.operands.add(operand)
        if estimate:
            step.add(estimate(1))
        return None

    def _tell(
        self, name: str, rewrite: Rewrite, root: Node, operand: Tensor | None, reason: Reason | None
    ) -> None:
        if reason is None or root not in self._reported:
            file, line, module = sources.locate(root)
            shape = () if operand is None else tuple(map(hint, operand.shape))
            dtype = None if operand is None else operand.dtype
            decision = report.Decision(file, line, name, rewrite.title, shape, dtype, not reason)
            if reason:
                decision = decision._replace(reason=reason.why, advice=reason.advice)
            direction = "backward" if is_backward(root) else "forward"
            report.add(decision._replace(module=module, direction=direction))
        self._reported.add(root)


@contextlib.contextmanager
def _surviving_failure(name: str) -> Iterator[None]:
    """A rewrite redirects its users last of all, so the graph is still right."""
    try:
        yield
    except Exception as error:
        report.warn_once(f"the rule {name} failed, so its matches compile as stock", error)


def apply_rules(
    graph: Graph,
    stage: Stage,
    settings: Settings,
    vetoed: Container[str] | None = (),
    sorts: bool = True,
) -> Outcome:
    """No kernel gets an operand whose name is `vetoed`, unless by force. None stands for all.

    Unless it `sorts`, each rewrite that has a form without sorted indices takes that.
    """
    rules, rules_pass = {}, _Pass(graph, settings, vetoed, sorts)
    for name in settings.enabled:
        with _surviving_failure(name):
            rules[name] = load(name)
    for name in sorted(rules, key=lambda name: rules[name].order):
        with _surviving_failure(name):
            for rewrite in rules[name].rewrites:
                if rewrite.stage is stage:
                    rules_pass.apply(name, rewrite)
    speed_ups = (step.speed_up for step in rules_pass.steps.values())
    return Outcome(rules_pass.operands, max(speed_ups, default=1), rules_pass.can_drop_sorts)
