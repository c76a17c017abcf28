"""Training steps of whole models under torch.compile, with and without the rules."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.profiler import DeviceType, ProfilerActivity, profile

from .. import _switches
from . import timing
from .arms import kernels_run
from .index import draw_indices
from .measure import Result

Loss = Callable[[], Tensor]

_STEPS = 10


class Model(NamedTuple):
    name: str
    build: Callable[[str], tuple[torch.nn.Module, Loss]]  # on the given device
    autocasts: bool
    clock: str  # "wall", or "kernels" for the time that the GPU is busy
    group: str = "models"


def _graph_network(name: str, kind: str, device: str) -> tuple[torch.nn.Module, Loss]:
    from torch_geometric.nn import models

    # The sizes of ogbn-arxiv.
    nodes, edges = (n if device == "cuda" else n // 10 for n in (169343, 1166243))
    network = getattr(models, name)(128, 256, 3, 40).to(device)
    x, labels = torch.randn(nodes, 128, device=device), torch.randint(40, (nodes,), device=device)
    ends = [draw_indices(kind, edges, nodes, device) for _ in range(2)]
    edge_index = torch.randperm(nodes, device=device)[torch.stack(ends)]
    return network, lambda: F.cross_entropy(network(x, edge_index), labels)


def cases(device: str) -> list[Model]:
    # Wall times first: once the profiler has looked at the GPU, every launch costs more.
    return [
        Model(
            f"{name} {dtype} {kind} {clock}",
            functools.partial(_graph_network, name, kind),
            dtype == "bf16",
            clock,
        )
        for clock in (["wall", "kernels"] if device == "cuda" else ["wall"])
        for name in ("GraphSAGE", "GCN", "GAT")
        for dtype in (["bf16"] if device == "cuda" else ["bf16", "f32"])
        for kind in ("uniform", "zipf")
    ]


def _wall_us(step: Callable[[], object], device: str) -> float:
    # As in training, the host may run ahead of the GPU from one step to the next.
    steps = _STEPS if device == "cuda" else 1

    def train() -> None:
        for _ in range(steps):
            step()

    return timing.wall_times({"train": [train]}, device == "cuda")["train"] / steps


def _kernel_us(step: Callable[[], object]) -> float:
    """How long the GPU is busy. Kernels that overlap count once."""
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as recording:
        for _ in range(_STEPS):
            step()
        torch.cuda.synchronize()
    spans = [e.time_range for e in recording.events() if e.device_type == DeviceType.CUDA]
    busy, until = 0.0, -math.inf
    for span in sorted(spans, key=lambda span: span.start):
        busy += max(span.end - max(span.start, until), 0)
        until = max(until, span.end)
    return busy / _STEPS


def measure(model: Model, device: str) -> Result:
    torch.manual_seed(0)
    network, loss = model.build(device)

    def step(loss: Loss, autocasts: bool = model.autocasts) -> tuple[Tensor, ...]:
        with torch.autocast(device, torch.bfloat16, autocasts):
            value = loss()
        return torch.autograd.grad(value, list(network.parameters()))

    def flat(gradients: tuple[Tensor, ...]) -> Tensor:
        return torch.cat([gradient.flatten() for gradient in gradients])

    expected = flat(step(loss, False))
    us, peaks, errors, kernels = {}, {}, {}, {}
    # One after the other: past a graph break, the arms would share what Dynamo has compiled.
    for arm in ("compile", "compile+fastops"):
        torch.compiler.reset()
        run = functools.partial(step, torch.compile(loss))
        with _switches.all_disabled() if arm == "compile" else contextlib.nullcontext():
            errors[arm] = ((flat(run()) - expected).norm() / expected.norm()).item()
            kernels[arm] = kernels_run(run)
            us[arm] = round(_wall_us(run, device) if model.clock == "wall" else _kernel_us(run), 2)
            if device == "cuda":
                torch.cuda.reset_peak_memory_stats()
                run()
                peaks[arm] = torch.cuda.max_memory_allocated()
    if kernels["compile"]:
        raise AssertionError(f"{model.name}: the stock arm ran {kernels['compile']}")
    # A ReLU that flips is worth more than any rounding.
    if not errors["compile+fastops"] <= max(2 * errors["compile"], 1e-3):
        raise AssertionError(f"{model.name}: the gradients are wrong, by a relative {errors}")
    return Result(
        name=model.name,
        group=model.group,
        clock=model.clock,
        us=us,
        kernels=kernels["compile+fastops"],
        peak_bytes=peaks,
    )
