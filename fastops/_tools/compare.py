"""`fastops.compare`: what the rules do to the time, memory and results of a user's function."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import timing
from .explain import format_table

Values = Sequence[Tensor | None]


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
    spread: tuple[float, float]  # the quartiles of `seconds`, over the turns that the two took

    @property
    def time(self) -> str:
        median, low, high = (f"{seconds * 1e3:.3f}" for seconds in (self.seconds, *self.spread))
        return f"{median} ms ({low} to {high})"


class Comparison(NamedTuple):
    stock: Cost
    fastops: Cost
    outputs: Difference
    gradients: Difference | None
    fired: bool  # some rules, such as log_of_softmax, need no kernel

    @property
    def verdict(self) -> str:
        stock, ours = self.stock, self.fastops
        is_clear = ours.spread[1] < stock.spread[0] or stock.spread[1] < ours.spread[0]
        if not ours.kernels and not (self.fired and is_clear):
            return "no difference"
        return (
            f"{stock.seconds / ours.seconds:.2f}x as fast{', within the spread' * (not is_clear)}"
        )

    def __repr__(self) -> str:
        stock, ours = self.stock, self.fastops
        peaks = (f"{cost.peak_bytes / 2**20:.1f} MiB" for cost in (stock, ours))
        rows = [
            ("", "stock", "fastops", ""),
            ("time", stock.time, ours.time, self.verdict),
            ("peak memory", *peaks, ""),
        ]
        return (
            f"{format_table(rows)}\n"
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

    In eager mode, an `fn` that is not compiled runs as it is, without and with that mode.
    It runs `fn` at least twenty times, and then restores tensors, gradients and the random state.

    Args:
        fn: A function, a module or a whole training step. It gets the other arguments.

    Returns:
        A printable result. Its `stock` and `fastops` each have `seconds`, their `spread`,
        `peak_bytes` and `kernels`. Its `outputs` and `gradients` each have the `largest`
        difference, `scale` and `noise`.

    Raises:
        ValueError if `fn` gives no tensor, or if its backward reaches a graph from before the call.

    >>> fastops.compare(lambda x: x.softmax(0).log(), torch.randn(3)).outputs.largest < 1e-6
    True
    """
    from .dry_run import DryRun
    from .step import Step

    with DryRun(fn, args, kwargs) as run:
        stock, ours = Step(run, with_rules=False), Step(run, with_rules=True)
        runs = stock.results(), ours.results(), stock.results()
        outputs, gradients = [result[0] for result in runs], [result[1] for result in runs]
        trains = any(gradient is not None for gradient in gradients[0])
        if not outputs[0] and not trains:
            raise ValueError(
                "fastops.compare: fn must return tensors or floats, alone or in tuples, lists, "
                "dicts or dataclasses"
            )
        steps = {"stock": stock, "fastops": ours}
        # Ranks that communicate must make as many calls each, whatever their clocks say.
        has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
        rounds = timing.wall_rounds(
            {name: [step] for name, step in steps.items()},
            wait=torch.cuda.is_initialized(),
            calls_per_turn=3 if has_ranks else None,
            switch=(lambda name: steps[name].switch()) if run.is_eager else None,
        )
        costs = []
        for name, step in steps.items():
            low, median, high = (us / 1e6 for us in statistics.quantiles(rounds[name]))
            found = step.footprint()
            costs.append(Cost(median, found.peak_bytes, found.kernels, (low, high)))
        fired = any(decision.fired for decision in run.decisions)
    differences = _difference(*outputs), _difference(*gradients) if trains else None
    return Comparison(costs[0], costs[1], *differences, fired)
