"""The benchmark's cases of the loss family. A head's shape is tokens by features by classes."""

import importlib.util
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fastops

from .case import Case, Problem

_OTHER_HEADS = "capped_head,head_with_logits,head_with_z_loss,head_with_accuracy"

CASES = f"""
core     cpu   cross_entropy_train 512x50257,4x21x256x256 f32 d1
core     cuda  cross_entropy_train 8192x50257,4096x128256,8x150x256x256 bf16 d1
regimes  cpu   cross_entropy_train 256x32000 bf16 d1
regimes  cpu   cross_entropy_train 4096x1000,256x1000,100000x40,200000x10,4x3x256x256 f32 d1
regimes  cpu   cross_entropy 512x50257,4x21x256x256 f32 d1
regimes  cpu   cross_entropy_train 512x50257 f32 d1 85% ignored
regimes  cpu   token_log_probs_train 512x50257 f32 d1
regimes  cuda  cross_entropy_train 4096x32000,2000000x47,8x19x512x512 f32 d1
regimes  cuda  cross_entropy_train 4096x32000,32768x4096,131072x1000,64x151936,16x21x512x512 bf16 d1
regimes  cuda  cross_entropy 8192x50257,4096x128256,8x150x256x256 bf16 d1
regimes  cuda  cross_entropy_train 8192x50257 bf16 d1 85% ignored
regimes  cuda  token_log_probs_train 8192x50257 bf16 d1
heads    cpu   linear_cross_entropy 1024x256x50257,2048x768x32000 f32 d-1
heads    cuda  linear_cross_entropy 8192x768x50257,8192x896x151936,8192x4096x128256 bf16 d-1
graphs   cpu   {_OTHER_HEADS} 1024x256x50257 f32 d-1
graphs   cuda  {_OTHER_HEADS} 8192x768x50257 bf16 d-1
graphs   cpu   upsampled_loss 4x21x256x256 f32 d1
graphs   cuda  upsampled_loss 8x150x256x256 bf16 d1
"""


def _wide(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _loss(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(_wide(logits), target)


# Of the logits and the target.
_HEADS: dict[str, Callable[[Tensor, Tensor], Any]] = {
    "linear_cross_entropy": _loss,
    "capped_head": lambda z, t: _loss(30 * torch.tanh(z / 30), t),
    "head_with_logits": lambda z, t: (_loss(z, t), z),
    "head_with_z_loss": lambda z, t: _loss(z, t) + 1e-4 * _wide(z).logsumexp(-1).square().mean(),
    "head_with_accuracy": lambda z, t: _loss(z, t) + (z.argmax(-1) == t).float().mean(),
}


def _targets(problem: Problem, ignored: float = 0.0) -> Tensor:
    rows = list(problem.shape)
    target = torch.randint(rows.pop(problem.dim), rows, device=problem.device)
    return target.masked_fill(torch.rand(rows, device=problem.device) < ignored, -100)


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


def _head(title: str, problem: Problem) -> Case:
    (tokens, width, classes), loss, is_plain = problem.shape, _HEADS[title], _HEADS[title] is _loss

    def inputs() -> tuple[Tensor, ...]:
        x, matrix = problem.random(tokens, width), problem.random(classes, width) / math.sqrt(width)
        target = _targets(problem._replace(shape=(tokens, classes)))
        return x.requires_grad_(), matrix.requires_grad_(), target, torch.ones((), device=x.device)

    return Case(
        inputs,
        lambda x, matrix, target: loss(F.linear(x, matrix), target),
        (lambda *args: fastops.linear_cross_entropy(*args, dtype=torch.float32))
        if is_plain
        else None,
        floor_bytes=0,
        trains=True,
        wall_time=True,  # some of the rivals wait for the GPU, and so cannot be captured
        rivals=_rivals(problem.device) if is_plain else {},
    )


def _token_log_probs(problem: Problem) -> Case:
    def inputs() -> tuple[Tensor, ...]:
        index = _targets(problem)[..., None]
        return problem.random().requires_grad_(), index, torch.randn_like(index.float())

    return Case(
        inputs,
        lambda x, index: (_wide(x) / 0.7).log_softmax(-1).gather(-1, index),
        lambda x, index: fastops.token_log_probs(x, index, 0.7, torch.float32),
        2 * problem.bytes,
        trains=True,
    )


def build(title: str, problem: Problem, ignored: str = "0%", *_: str) -> Case:
    if title in _HEADS:
        return _head(title, problem)
    if title == "token_log_probs_train":
        return _token_log_probs(problem)
    trains, upsamples = title != "cross_entropy", title == "upsampled_loss"
    shape = (*problem.shape[:2], *(n // 4 if upsamples else n for n in problem.shape[2:]))

    def inputs() -> tuple[Tensor, ...]:
        x, target = problem.random(*shape), _targets(problem, int(ignored[:-1]) / 100)
        return (
            (x.requires_grad_(), target, torch.ones((), device=x.device)) if trains else (x, target)
        )

    def upsampled(x: Tensor, target: Tensor) -> Tensor:
        return _loss(F.interpolate(x, scale_factor=4, mode="bilinear"), target)

    def explicit(x: Tensor, target: Tensor) -> Tensor:
        return fastops.cross_entropy(x, target, dtype=torch.float32)

    if upsamples:
        return Case(inputs, upsampled, None, floor_bytes=0, trains=True, wall_time=True)
    return Case(inputs, _loss, explicit, (1 + trains) * problem.bytes, trains)
