"""`explain` and `compare`: what the rules do to a user's own function, and what that is worth."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inductor_patterns import RULES
from inductor_patterns.decisions import Decision

from . import _switches

Values = Sequence[Tensor | None]


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


class Report(list[Decision]):
    """A decision for each match, which prints as a table."""

    def __init__(self, decisions: Sequence[Decision], graphs: int) -> None:
        super().__init__(decisions)
        self._graphs = graphs
        self._off = [rule for rule in RULES if rule not in _switches.settings().enabled]

    def __repr__(self) -> str:
        heading = "source", "match", "outcome", "tensor", "reason"
        lines = [_table([heading, *map(Decision._cells, self)]) if self else "No rule matched."]
        if self._graphs != 1:
            lines.append(
                f"Graphs compiled: {self._graphs}. A rule sees one at a time; "
                "TORCH_LOGS=graph_breaks shows the breaks."
            )
        if self._off:
            lines.append(f"Switched off: {', '.join(self._off)}")
        return "\n".join(lines)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Compiles `fn(*args, **kwargs)` afresh, with its backward, and reports each rule's matches.

    It runs `fn` once, and then restores tensors, gradients and the random state.
    """
    from ._trial import Trial

    with Trial(fn, args, kwargs) as trial:
        trial.compile(with_rules=True)()
        return Report(trial.decisions, trial.graphs)


class Difference(NamedTuple):
    largest: float
    scale: float  # the largest finite magnitude among stock's floating-point values
    noise: float  # the largest difference between two runs of stock

    def __str__(self) -> str:
        noise = f"; two runs of stock differ by {self.noise:.1e}" if self.noise else ""
        return f"{self.largest:.1e}, among values up to {self.scale:.1e}{noise}"


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int  # above what was allocated before the call
    kernels: list[str]


class Comparison(NamedTuple):
    stock: Cost
    fastops: Cost
    outputs: Difference
    gradients: Difference | None

    def __repr__(self) -> str:
        stock, ours = self.stock, self.fastops
        times = (f"{cost.seconds * 1e3:.3f} ms" for cost in (stock, ours))
        peaks = (f"{cost.peak_bytes / 2**20:.1f} MiB" for cost in (stock, ours))
        rows = [
            ("", "stock", "fastops", ""),
            ("time", *times, f"{stock.seconds / ours.seconds:.2f}x as fast"),
            ("peak memory", *peaks, ""),
        ]
        return (
            f"{_table(rows)}\n"
            f"Largest difference in outputs: {self.outputs}\n"
            f"Largest difference in gradients: {self.gradients or 'there are none'}\n"
            f"Kernels of fastops: {', '.join(ours.kernels) or 'none; fastops.explain says why'}"
        )


def _largest_gap(first: Values, second: Values) -> float:
    largest = 0.0 if len(first) == len(second) else math.inf
    for a, b in zip(first, second, strict=False):
        if a is None or b is None or a.shape != b.shape:
            largest = largest if a is b else math.inf
        elif a.numel():
            wide = torch.promote_types(
                a.dtype, torch.float32 if a.is_floating_point() else torch.float64
            )
            a, b = a.to(wide), b.to(wide)
            gaps = (a - b).abs().masked_fill((a == b) | (a.isnan() & b.isnan()), 0)
            largest = max(largest, gaps.nan_to_num(math.inf, math.inf).max().item())
    return largest


def _difference(stock: Values, ours: Values, stock_again: Values) -> Difference:
    magnitudes = (t.abs() for t in stock if t is not None and t.numel() and t.dtype != torch.bool)
    peaks = (t.nan_to_num(0, 0).max().item() for t in magnitudes if t.is_floating_point())
    return Difference(
        _largest_gap(stock, ours), max(peaks, default=0.0), _largest_gap(stock, stock_again)
    )


def compare(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """Runs `fn(*args, **kwargs)` and its backward under torch.compile, without and with the rules.

    It runs `fn` many times, and then restores tensors, gradients and the random state.
    """
    from ._bench import timing
    from ._bench.arms import kernels_run
    from ._step import Step
    from ._trial import Trial

    with Trial(fn, args, kwargs) as trial:
        stock, ours = Step(trial, with_rules=False), Step(trial, with_rules=True)
        runs = stock.results(), ours.results(), stock.results()
        outputs, gradients = [run[0] for run in runs], [run[1] for run in runs]
        trains = any(gradient is not None for gradient in gradients[0])
        if not outputs[0] and not trains:
            raise ValueError(
                "fastops.compare: fn must return tensors or floats, alone or in tuples, lists, "
                "dicts or dataclasses"
            )
        steps = {"stock": stock, "fastops": ours}
        # Ranks that communicate must make as many calls each, whatever their clocks say.
        has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
        us = timing.wall_times(
            {name: [step] for name, step in steps.items()},
            wait=torch.cuda.is_initialized(),
            calls_per_turn=3 if has_ranks else None,
        )
        costs = [
            Cost(us[n] / 1e6, step.peak_bytes(), kernels_run(step)) for n, step in steps.items()
        ]
    return Comparison(
        costs[0], costs[1], _difference(*outputs), _difference(*gradients) if trains else None
    )
