"""`explain` and `compare`: what the rules do to a user's own function, and what that is worth."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from inductor_patterns import RULES
from inductor_patterns.decisions import Decision

from . import _switches

if TYPE_CHECKING:
    from ._trial import Trial


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


class Report(list[Decision]):
    """A decision for each match, which prints as a table."""

    def __init__(self, decisions: Sequence[Decision]) -> None:
        super().__init__(decisions)
        self._off = [rule for rule in RULES if rule not in _switches.settings().enabled]

    def __repr__(self) -> str:
        heading = "source", "match", "outcome", "tensor", "reason"
        text = _table([heading, *map(Decision._cells, self)]) if self else "No rule matched."
        return f"{text}\nSwitched off: {', '.join(self._off)}" if self._off else text


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Compiles `fn(*args, **kwargs)` afresh, with its backward, and reports each rule's matches.

    It runs `fn` once, and then restores tensors, gradients and the random state.
    """
    from ._trial import Trial

    with Trial(fn, args, kwargs) as trial:
        trial.compile(with_rules=True)()
    return Report(trial.decisions)


class Difference(NamedTuple):
    largest: float
    scale: float  # the largest finite magnitude among stock's values

    def __str__(self) -> str:
        return f"{self.largest:.1e}, among values up to {self.scale:.1e}"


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


def _difference(stock: Sequence[Tensor | None], ours: Sequence[Tensor | None]) -> Difference:
    largest = scale = 0.0
    for a, b in zip(stock, ours, strict=True):
        if a is None or b is None or a.shape != b.shape:
            largest = largest if a is b else math.inf
        elif a.numel():
            wide = torch.promote_types(
                a.dtype, torch.float32 if a.is_floating_point() else torch.float64
            )
            a, b = a.to(wide), b.to(wide)
            gaps = (a - b).abs().masked_fill((a == b) | (a.isnan() & b.isnan()), 0)
            largest = max(largest, gaps.nan_to_num(math.inf, math.inf).max().item())
            scale = max(scale, a.abs().nan_to_num(0, 0).max().item())
    return Difference(largest, scale)


class _Step:
    """A compiled call, and its backward unless the function runs that itself."""

    def __init__(self, trial: "Trial", with_rules: bool) -> None:
        self._call = trial.compile(with_rules)
        self._leaves = trial.leaves
        self._upstream: list[Tensor] = []

    def __call__(self) -> list[Tensor]:
        from ._trial import tensors_in

        self.clear()
        outputs = tensors_in(self._call())
        trained = [t for t in outputs if t.requires_grad]
        if trained and all(leaf.grad is None for leaf in self._leaves):
            # A loss alone, if there is one. Otherwise not ones, which a softmax would cancel.
            trained = [t for t in trained if t.dim() == 0] or trained
            self._upstream = self._upstream or [
                torch.randn_like(t) if t.dim() else torch.ones_like(t) for t in trained
            ]
            torch.autograd.backward(trained, self._upstream)
        return outputs

    def clear(self) -> None:
        for leaf in self._leaves:
            leaf.grad = None

    def results(self) -> tuple[list[Tensor], list[Tensor | None]]:
        """The outputs and the gradients. Later calls overlook the leaves that got none."""
        outputs = [_on_host(t) for t in self()]
        gradients = [None if leaf.grad is None else _on_host(leaf.grad) for leaf in self._leaves]
        self._leaves = [leaf for leaf in self._leaves if leaf.grad is not None]
        return outputs, gradients


def _on_host(tensor: Tensor) -> Tensor:
    local = getattr(tensor, "_local_tensor", tensor)  # of a DTensor
    return local.detach().to_dense().to("cpu", copy=True)


def _peak_bytes(step: _Step) -> int:
    """On the GPU if the step allocates there. The profiler leaves the user's statistics alone."""
    from ._bench.arms import record

    step.clear()
    events = record(step, profile_memory=True).profiler.kineto_results.events()
    changes = sorted((e for e in events if e.name() == "[memory]"), key=lambda e: e.start_ns())
    changes = [e for e in changes if e.device_type().name == "CUDA"] or changes
    return max(itertools.accumulate((e.nbytes() for e in changes), initial=0))


def _cut_off(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_leaf else tensor.detach().requires_grad_()


def compare(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """Runs `fn(*args, **kwargs)` and its backward under torch.compile, without and with the rules.

    It runs `fn` many times, and then restores tensors, gradients and the random state.
    """
    from torch.utils._pytree import tree_map_only

    from ._bench import timing
    from ._bench.arms import kernels_run
    from ._trial import Trial

    # A backward would free the graph that led to an argument.
    args, kwargs = tree_map_only(Tensor, _cut_off, (args, kwargs))
    with Trial(fn, args, kwargs) as trial:
        steps = {"stock": _Step(trial, with_rules=False), "fastops": _Step(trial, with_rules=True)}
        stock_outputs, stock_gradients = steps["stock"].results()
        trial.rewind()
        outputs, gradients = steps["fastops"].results()
        trains = any(gradient is not None for gradient in stock_gradients)
        if not outputs and not trains:
            raise ValueError(
                "fastops.compare: fn must return tensors, alone or in tuples, lists or dicts"
            )
        arms = {name: [step] for name, step in steps.items()}
        us = timing.wall_times(arms, wait=torch.cuda.is_initialized())
        costs = [Cost(us[n] / 1e6, _peak_bytes(s), kernels_run(s)) for n, s in steps.items()]
    return Comparison(
        costs[0],
        costs[1],
        _difference(stock_outputs, outputs),
        _difference(stock_gradients, gradients) if trains else None,
    )
