"""The cases of the loss family."""

import importlib.util
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch import bfloat16 as bf16
from torch import float32 as f32

from .case import Case, Problem

_IGNORED = -100


def _widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, f32))


def _loss(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(_widened(logits), target)


def _targets(problem: Problem, device: str, ignored: float = 0.0) -> Tensor:
    lanes = list(problem.shape)
    target = torch.randint(lanes.pop(problem.dim), lanes, device=device)
    return target.masked_fill(torch.rand(lanes, device=device) < ignored, _IGNORED)


def _cross_entropy(problem: Problem, group: str, trains: bool = True, ignored: float = 0.0) -> Case:
    def inputs(device: str) -> tuple[Tensor, ...]:
        tensors = problem.random(device).requires_grad_(trains), _targets(problem, device, ignored)
        return (*tensors, torch.ones((), device=device)) if trains else tensors

    return Case(
        f"cross_entropy{'_train' * trains} {problem}{f' {ignored:.0%} ignored' * bool(ignored)}",
        group,
        inputs,
        _loss,
        lambda x, target: torch.ops.fastops.cross_entropy(x, target, dtype=f32),
        (1 + trains) * problem.bytes,
        trains,
    )


def _token_log_probs(problem: Problem) -> Case:
    def inputs(device: str) -> tuple[Tensor, ...]:
        index = _targets(problem, device)[..., None]
        return problem.random(device).requires_grad_(), index, torch.randn_like(index, dtype=f32)

    return Case(
        f"token_log_probs_train {problem}",
        "regimes",
        inputs,
        lambda x, index: (_widened(x) / 0.7).log_softmax(-1).gather(-1, index),
        lambda x, index: torch.ops.fastops.token_log_probs(x, index, 0.7, f32),
        2 * problem.bytes,
        trains=True,
    )


def _rivals(device: str) -> dict[str, Callable[..., Tensor]]:
    found: dict[str, Callable[..., Tensor]] = {}
    if hasattr(F, "linear_cross_entropy"):
        found["torch fused"] = F.linear_cross_entropy
    if device == "cuda" and importlib.util.find_spec("liger_kernel"):
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        found["liger"] = liger_fused_linear_cross_entropy
    if device == "cuda" and importlib.util.find_spec("cut_cross_entropy"):
        from cut_cross_entropy import linear_cross_entropy

        found["cut-cross-entropy"] = linear_cross_entropy
    return found


def _head(
    name: str,
    sizes: tuple[int, int, int],
    dtype: torch.dtype,
    stock: Callable[..., Any],
    explicit: Callable[..., Tensor] | None = None,
    rivals: dict[str, Callable[..., Tensor]] | None = None,
) -> Case:
    tokens, width, classes = sizes

    def inputs(device: str) -> tuple[Tensor, ...]:
        x = Problem((tokens, width), dtype, 1).random(device)
        matrix = Problem((classes, width), dtype, 1).random(device) / math.sqrt(width)
        target = _targets(Problem((tokens, classes), dtype, 1), device)
        return x.requires_grad_(), matrix.requires_grad_(), target, torch.ones((), device=device)

    return Case(
        f"{name} {Problem(sizes, dtype, -1)}",
        "heads" if explicit else "graphs",
        inputs,
        stock,
        explicit,
        floor_bytes=0,
        trains=True,
        wall_time=True,  # some of the rivals wait for the GPU, and so cannot be captured
        rivals=rivals or {},
    )


def _linear_loss(x: Tensor, matrix: Tensor, target: Tensor) -> Tensor:
    return _loss(F.linear(x, matrix), target)


def _capped_loss(x: Tensor, matrix: Tensor, target: Tensor) -> Tensor:
    return _loss(30 * torch.tanh(F.linear(x, matrix) / 30), target)


def _loss_and_logits(x: Tensor, matrix: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    logits = F.linear(x, matrix)
    return _loss(logits, target), logits


def _loss_and_z_loss(x: Tensor, matrix: Tensor, target: Tensor) -> Tensor:
    logits = F.linear(x, matrix)
    return _loss(logits, target) + 1e-4 * _widened(logits).logsumexp(-1).square().mean()


def _loss_and_accuracy(x: Tensor, matrix: Tensor, target: Tensor) -> Tensor:
    logits = F.linear(x, matrix)
    return _loss(logits, target) + (logits.argmax(-1) == target).float().mean()


def _upsampled(problem: Problem) -> Case:
    small = problem._replace(shape=(*problem.shape[:2], *(n // 4 for n in problem.shape[2:])))
    return Case(
        f"upsampled_loss {problem}",
        "graphs",
        lambda device: (
            small.random(device).requires_grad_(),
            _targets(problem, device),
            torch.ones((), device=device),
        ),
        lambda x, target: _loss(F.interpolate(x, scale_factor=4, mode="bilinear"), target),
        None,
        floor_bytes=0,
        trains=True,
        wall_time=True,
    )


_CORE = {
    "cpu": [Problem((512, 50257), f32, 1), Problem((4, 21, 256, 256), f32, 1)],
    "cuda": [
        Problem((8192, 50257), bf16, 1),
        Problem((4096, 128256), bf16, 1),
        Problem((8, 150, 256, 256), bf16, 1),
    ],
}
_REGIMES = {
    "cpu": [
        Problem((256, 32000), bf16, 1),
        Problem((4096, 1000), f32, 1),
        Problem((256, 1000), f32, 1),
        Problem((100000, 40), f32, 1),
        Problem((200000, 10), f32, 1),
        Problem((4, 3, 256, 256), f32, 1),
    ],
    "cuda": [
        Problem((4096, 32000), f32, 1),
        Problem((4096, 32000), bf16, 1),
        Problem((32768, 4096), bf16, 1),
        Problem((131072, 1000), bf16, 1),
        Problem((2000000, 47), f32, 1),
        Problem((64, 151936), bf16, 1),
        Problem((16, 21, 512, 512), bf16, 1),
        Problem((8, 19, 512, 512), f32, 1),
    ],
}
# Tokens, features and classes.
_HEADS = {
    "cpu": [(1024, 256, 50257), (2048, 768, 32000)],
    "cuda": [(8192, 768, 50257), (8192, 896, 151936), (8192, 4096, 128256)],
}


def cases(device: str) -> list[Case]:
    words, dtype = _CORE[device][0], bf16 if device == "cuda" else f32
    head = _HEADS[device][0]
    return [
        *(_cross_entropy(problem, "core") for problem in _CORE[device]),
        *(_cross_entropy(problem, "regimes") for problem in _REGIMES[device]),
        *(_cross_entropy(problem, "regimes", trains=False) for problem in _CORE[device]),
        _cross_entropy(words, "regimes", ignored=0.85),
        _token_log_probs(words),
        *(
            _head(
                "linear_cross_entropy",
                sizes,
                dtype,
                _linear_loss,
                lambda *args: torch.ops.fastops.linear_cross_entropy(*args, dtype=f32),
                _rivals(device),
            )
            for sizes in _HEADS[device]
        ),
        _head("capped_head", head, dtype, _capped_loss),
        _head("head_with_logits", head, dtype, _loss_and_logits),
        _head("head_with_z_loss", head, dtype, _loss_and_z_loss),
        _head("head_with_accuracy", head, dtype, _loss_and_accuracy),
        _upsampled(_CORE[device][-1]),
    ]
