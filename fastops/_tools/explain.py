"""`fastops.explain`: what the rules do to a user's own function."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from inductor_patterns.core.reasons import NO_ADVICE
from inductor_patterns.core.report import Decision
from inductor_patterns.rules import RULE_NAMES

from .._compile import switches


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _modules(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= 2 else f"{names[0]} and {len(names) - 1} others"


def _why(decision: Decision) -> str:
    has_advice = decision.advice not in (None, NO_ADVICE)
    return f"{decision.reason}: {decision.advice}" if has_advice else decision.reason or ""


def _size(decision: Decision) -> int:
    return math.prod(size or 1 for size in decision.shape)


class Report(list[Decision]):
    """A decision for each match. It prints as a table, in which those that repeat share a line."""

    def __init__(self, decisions: Sequence[Decision], graphs: int) -> None:
        super().__init__(decisions)
        self._graphs = graphs
        self._off = [rule for rule in RULE_NAMES if rule not in switches.settings().enabled]

    def _table(self) -> str:
        repeats: dict[Decision, list[Decision]] = {}
        for decision in sorted(self, key=lambda decision: decision.direction == "backward"):
            repeats.setdefault(decision._replace(module=None), []).append(decision)
        rows = [["source", "module", "pass", "match", "times", "outcome", "tensor", "reason"]]
        for one, every in repeats.items():
            # Shorter names first, so that layer 2 comes before layer 10.
            names = sorted({d.module for d in every if d.module}, key=lambda n: (len(n), n))
            place = one.source, _modules(names), one.direction, one.match, str(len(every))
            rows.append([*place, one.outcome, one.tensor, _why(one)])
        columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
        return format_table([*zip(*columns, strict=True)])

    def _total(self) -> str:
        fired = [decision.direction for decision in self if decision.fired]
        counts = f", {fired.count('forward')} forward and {fired.count('backward')} backward"
        return f"Matches that fired: {len(fired)} of {len(self)}{counts * bool(fired)}."

    def _advice(self) -> str:
        """That for the most data, counting the repeats."""
        weights: Counter[tuple[str, str | None]] = Counter()
        for decision in self:
            if not decision.fired and decision.advice != NO_ADVICE:
                weights[decision.source, decision.advice] += _size(decision)
        if weights:
            (source, advice), _ = weights.most_common(1)[0]
            return f"One thing to change, at {source}: {advice}."
        if self._graphs > 1:
            return "One thing to change: remove the graph breaks."
        return "One thing to change: switch the rules on." if self._off else "Nothing to change."

    def __repr__(self) -> str:
        lines = [self._table() if self else "No rule matched."]
        if self._graphs != 1:
            lines.append(
                f"Graphs compiled: {self._graphs}. A rule sees one at a time; "
                "TORCH_LOGS=graph_breaks shows the breaks."
            )
        if self._off:
            lines.append(f"Switched off: {', '.join(self._off)}")
        return "\n".join([*lines, self._total(), self._advice()] if self else lines)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Compiles `fn(*args, **kwargs)` anew, with its backward, and reports each rule's matches.

    It runs `fn` once, and then restores tensors, gradients and the random state, also if `fn`
    raises. In eager mode, an `fn` that is not compiled runs as it is, and each call that the mode
    could take over is a match.

    Args:
        fn: A function or a module, compiled or not. It gets the other arguments.

    Returns:
        A list that prints as a table. Each item has `file`, `line`, `module`, `direction`, `rule`,
        `match`, `shape`, `dtype` and `fired`. One that did not fire has a `reason` and `advice`.

    Raises:
        ValueError if `fn` runs a backward through a graph that was made before the call.

    >>> fastops.explain(lambda x: x.softmax(0).log(), torch.randn(3))[0].rule
    'log_of_softmax'
    """
    from .dry_run import DryRun

    with DryRun(fn, args, kwargs) as run:
        if run.is_eager:
            from .._eager.watching import watching
            from .step import Step

            with watching(run.decisions):
                Step(run, with_rules=True).results()
            return Report(run.decisions, graphs=1)
        run.variant(with_fastops=True)()
        return Report(run.decisions, run.graphs)
