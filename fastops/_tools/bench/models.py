"""Training steps of whole models under torch.compile, with and without the rules."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Generator, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.profiler import DeviceType, ProfilerActivity, profile

from ... import _compat
from ..._compile import switches
from .. import timing
from ..profiling import compile_variant, kernels_run
from .index import draw_indices
from .measure import Result, peak_bytes

Loss = Callable[[], Tensor]
Step = Callable[[], object]

_STEPS = 10


class Model(NamedTuple):
    name: str
    build: Callable[[str], tuple[torch.nn.Module, Loss]]  # on the given device
    autocasts: bool
    clock: str  # "wall", "kernels" for the time that the GPU is busy, or "compile"
    breaks_graph: bool = False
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


def _language_model(name: str, device: str) -> tuple[torch.nn.Module, Loss]:
    import transformers as hf

    qwen2 = hf.Qwen2Config(
        hidden_size=896,
        intermediate_size=4864,
        num_hidden_layers=24,
        num_attention_heads=14,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    # Without dropout the variants' gradients can be compared.
    gpt2 = hf.GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    bert = hf.BertConfig(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    build, config, batch = {
        "GPT-2": (hf.GPT2LMHeadModel, gpt2, (8, 1024)),
        "Qwen2": (hf.Qwen2ForCausalLM, qwen2, (4, 2048)),
        "BERT": (hf.BertForMaskedLM, bert, (28, 128)),
    }[name]
    config.use_cache = False
    with torch.device(device):
        network = build(config)
        labels = tokens = torch.randint(config.vocab_size, batch if device == "cuda" else (4, 128))
        if name == "BERT":
            labels = tokens.masked_fill(torch.rand(tokens.shape) < 0.85, -100)
    if name == "GPT-2":
        network.loss_function = network.loss_function  # or a warning breaks the graph
    return network, lambda: network(input_ids=tokens, labels=labels).loss


def _classifier(name: str, device: str) -> tuple[torch.nn.Module, Loss]:
    """A classifier in which the rules have little to do."""
    import transformers as hf

    batch, side = (128, 224) if device == "cuda" else (8, 96)
    with torch.device(device):
        if name == "MLP":
            layers = [m for _ in range(4) for m in (torch.nn.Linear(1024, 1024), torch.nn.ReLU())]
            mlp = torch.nn.Sequential(*layers, torch.nn.Linear(1024, 10))
            x, classes = torch.randn(32 * batch, 1024), torch.randint(10, (32 * batch,))
            return mlp, lambda: F.cross_entropy(mlp(x), classes)
        if name == "ResNet":
            stages = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
            network = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000, **stages))
        else:
            sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6}
            config = hf.ViTConfig(num_labels=1000, image_size=side, **sizes)
            network = hf.ViTForImageClassification(config)
        images, labels = torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))
    return network, lambda: F.cross_entropy(network(images).logits, labels)


def cases(device: str) -> list[Model]:
    gpu = device == "cuda"
    found = [
        Model(
            f"{name} {'bf16' if gpu else 'f32'} {clock}",
            functools.partial(_classifier, name),
            gpu,
            clock,
            group="bystanders",
        )
        for name in ("ResNet", "ViT", "MLP")
        for clock in ("compile", "wall")
    ]
    # Wall times first: once the profiler has looked at the GPU, every launch costs more.
    for clock in ["wall", "kernels"] if gpu else ["wall"]:
        found += [
            Model(
                f"{name} {dtype} {kind} {clock}",
                functools.partial(_graph_network, name, kind),
                dtype == "bf16",
                clock,
                breaks_graph=name != "GraphSAGE",
            )
            for name in ("GraphSAGE", "GCN", "GAT")
            for dtype in (["bf16"] if gpu else ["bf16", "f32"])
            for kind in ("uniform", "zipf")
        ]
        found += [
            Model(
                f"{name} {'bf16' if gpu else 'f32'} {clock}",
                functools.partial(_language_model, name),
                gpu,
                clock,
            )
            for name in (["GPT-2", "Qwen2", "BERT"] if gpu else ["GPT-2", "BERT"])
        ]
    return found


def _kernel_us(step: Step) -> float:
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


def _times(variants: Mapping[str, Step], clock: str, device: str) -> dict[str, float]:
    if device == "cpu":
        return timing.wall_times({variant: [step] for variant, step in variants.items()})
    if clock == "wall":
        return timing.queued_times(variants, _STEPS)
    return {variant: _kernel_us(step) for variant, step in variants.items()}


def _compile_us(first_step: Step) -> float:
    with _compat.fresh_cache():
        start = time.perf_counter()
        first_step()
        return (time.perf_counter() - start) * 1e6


def _compiled(model: Model, loss: Loss) -> Generator[dict[str, Loss], None, None]:
    """Variants that can take turns. Past a graph break, they would share Dynamo's code."""
    torch.compiler.reset()
    if not model.breaks_graph:
        yield {
            "compile": compile_variant(loss, False),
            "compile+fastops": compile_variant(loss, True),
        }
        return
    with switches.all_disabled():
        yield {"compile": torch.compile(loss)}
    torch.compiler.reset()
    yield {"compile+fastops": torch.compile(loss)}


def measure(model: Model, device: str) -> Result:
    torch.manual_seed(0)
    network, loss = model.build(device)

    def step(loss: Loss, autocasts: bool = model.autocasts) -> tuple[Tensor, ...]:
        with torch.autocast(device, torch.bfloat16, autocasts):
            value = loss()
        return torch.autograd.grad(value, list(network.parameters()))

    def flat(gradients: tuple[Tensor, ...]) -> Tensor:
        return torch.cat([gradient.flatten() for gradient in gradients])

    expected = flat(step(loss, False)).cpu()  # or it would count in the peaks

    def error(gradients: tuple[Tensor, ...]) -> float:
        exact = expected.to(device)
        return ((flat(gradients) - exact).norm() / exact.norm()).item()

    us: dict[str, float] = {}
    peaks, errors, kernels = {}, {}, {}
    if model.clock == "compile":  # or the first variant would pay for loading the compiler
        _compile_us(functools.partial(step, compile_variant(loss, False)))
    with contextlib.closing(_compiled(model, loss)) as turns:
        for losses in turns:
            variants = {
                variant: functools.partial(step, compiled) for variant, compiled in losses.items()
            }
            for variant, run in variants.items():
                if model.clock == "compile":
                    us[variant] = _compile_us(run)
                errors[variant] = error(run())
                kernels[variant] = kernels_run(run)
                if device == "cuda":
                    peaks[variant] = peak_bytes(run)
            if model.clock != "compile":
                us |= _times(variants, model.clock, device)
    if kernels["compile"]:
        raise AssertionError(f"{model.name}: the stock variant ran {kernels['compile']}")
    # A ReLU that flips is worth more than any rounding.
    if not errors["compile+fastops"] <= max(2 * errors["compile"], 1e-3):
        raise AssertionError(f"{model.name}: the gradients are wrong, by a relative {errors}")
    return Result(
        name=model.name,
        group=model.group,
        clock=model.clock,
        us={variant: round(time, 2) for variant, time in us.items()},
        kernels=kernels["compile+fastops"],
        peak_bytes=peaks,
    )
