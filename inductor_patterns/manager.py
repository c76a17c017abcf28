"""Applies the rules to a graph: it matches each rewrite, decides, and reports."""

import contextlib
import importlib
import math
from collections.abc import Iterator

from torch import Tensor
from torch.fx import Graph, Node

from . import Settings
from .core import reasons, report, saved
from .core.compat import Match, PatternMatcherPass, register_graph_pattern
from .core.nodes import hint, must_round
from .core.reasons import Invalid, Reason
from .core.rule import Rewrite, Rule, Stage
from .core.user_graph import example
from .rules import MODULES


def load(name: str) -> Rule:
    return importlib.import_module(MODULES[name]).RULE


def _largest_operand(match: Match) -> Tensor | None:
    operands = (example(source) for node in match.nodes for source in node.all_input_nodes)
    return max(
        (operand for operand in operands if isinstance(operand, Tensor)),
        key=lambda operand: math.prod(hint(size) or 1 for size in operand.shape),
        default=None,
    )


def _check_legal(match: Match, rule: Rule, settings: Settings) -> None:
    """What holds for every rule."""
    if settings.has_subclass and rule.calls_kernels:
        raise Invalid(reasons.NOT_PLAIN)
    inner = (node for node in match.nodes if node is not match.output_node())
    if any(must_round(example(node)) for node in inner):
        raise Invalid(reasons.ROUNDS)


def _apply(graph: Graph, name: str, rewrite: Rewrite, settings: Settings) -> None:
    reported: set[Node] = set()  # several patterns may match at one node

    def tell(root: Node, operand: Tensor | None, reason: Reason | None) -> None:
        if reason is None or root not in reported:
            tensor = (
                ((), None) if operand is None else ((*map(hint, operand.shape),), operand.dtype)
            )
            place, outcome = report.locate(root.stack_trace), (reason is None, *(reason or ()))
            report.add(report.Decision(*place, name, rewrite.title, *tensor, *outcome))
        reported.add(root)

    def decide(match: Match, *args: object, **kwargs: object) -> None:
        # A pattern overlooks keyword arguments, such as the `alpha` of a subtraction.
        unknown = {keyword for node in match.nodes for keyword in node.kwargs} - {*rewrite.keywords}
        if rewrite.stage is Stage.JOINT and unknown:
            return
        root = match.output_node()
        try:
            if (proposal := rewrite.propose(match)) is None:
                return
            _check_legal(match, load(name), settings)
        except Invalid as invalid:
            return tell(root, _largest_operand(match), invalid.reason)
        if proposal.reason and name not in settings.forced:
            if proposal.otherwise:
                proposal.otherwise()
            return tell(root, proposal.operand, proposal.reason)
        saved.before_rewrite()
        proposal.apply()
        if proposal.is_reported:
            tell(root, proposal.operand, None)

    matcher = PatternMatcherPass(f"fastops_{rewrite.title}")
    for pattern in rewrite.patterns:
        register_graph_pattern(pattern, pass_dict=matcher)(decide)
    matcher.apply(graph)


@contextlib.contextmanager
def _surviving_failure(name: str) -> Iterator[None]:
    """A rewrite redirects its users last of all, so the graph is still right."""
    try:
        yield
    except Exception as error:
        report.warn_once(f"the rule {name} failed, so its matches compile as stock", error)


def apply_rules(graph: Graph, stage: Stage, settings: Settings) -> None:
    rules = {}
    for name in settings.enabled:
        with _surviving_failure(name):
            rules[name] = load(name)
    for name in sorted(rules, key=lambda name: rules[name].order):
        with _surviving_failure(name):
            for rewrite in rules[name].rewrites:
                if rewrite.stage is stage:
                    _apply(graph, name, rewrite, settings)
