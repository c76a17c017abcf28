"""`fastops.explain`: what the rules do to a user's own function."""

from collections.abc import Callable, Sequence
from typing import Any

from inductor_patterns.core.report import Decision
from inductor_patterns.rules import RULE_NAMES

from .._compile import switches


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


class Report(list[Decision]):
    """A decision for each match, which prints as a table."""

    def __init__(self, decisions: Sequence[Decision], graphs: int) -> None:
        super().__init__(decisions)
        self._graphs = graphs
        self._off = [rule for rule in RULE_NAMES if rule not in switches.settings().enabled]

    def __repr__(self) -> str:
        heading = "source", "match", "outcome", "tensor", "reason"
        lines = [
            format_table([heading, *map(Decision.cells, self)]) if self else "No rule matched."
        ]
        if self._graphs != 1:
            lines.append(
                f"Graphs compiled: {self._graphs}. A rule sees one at a time; "
                "TORCH_LOGS=graph_breaks shows the breaks."
            )
        if self._off:
            lines.append(f"Switched off: {', '.join(self._off)}")
        return "\n".join(lines)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Compiles `fn(*args, **kwargs)` anew, with its backward, and reports each rule's matches.

    It runs `fn` once, and then restores tensors, gradients and the random state, also if `fn`
    raises.

    Args:
        fn: A function or a module, compiled or not. It gets the other arguments.

    Returns:
        A list that prints as a table. Each item has `file`, `line`, `rule`, `match`, `shape`,
        `dtype` and `fired`. One that did not fire has a `reason` and `advice` too.

    Raises:
        ValueError if `fn` runs a backward through a graph that was made before the call.

    >>> fastops.explain(lambda x: x.softmax(0).log(), torch.randn(3))[0].rule
    'log_of_softmax'
    """
    from .dry_run import DryRun

    with DryRun(fn, args, kwargs) as run:
        run.compile(with_rules=True)()
        return Report(run.decisions, run.graphs)
