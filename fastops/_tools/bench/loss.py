"""The benchmark's cases of the loss family. A head's shape is tokens by features by classes."""

import functools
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
_STATISTICS = "linear_token_stats,linear_kl,linear_jensen_shannon"
_TRL_CHUNK = 32768  # classes, as its trainers choose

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
heads    cpu   {_STATISTICS} 1024x256x50257 f32 d-1
heads    cuda  {_STATISTICS} 8192x896x151936 bf16 d-1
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
    (tokens, _, classes), loss, is_plain = problem.shape, _HEADS[title], _HEADS[title] is _loss

    def inputs() -> tuple[Tensor, ...]:
        x, matrix = _layer(problem)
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


def _layer(problem: Problem) -> tuple[Tensor, Tensor]:
    tokens, width, classes = problem.shape
    return problem.random(tokens, width), problem.random(classes, width) / math.sqrt(width)


def _of_each_row(problem: Problem, others: Callable[[], Any], *functions: Any) -> Case:
    """The functions are stock's, ours and TRL's."""

    def inputs() -> tuple[Tensor, ...]:
        grad = torch.randn(problem.shape[0], device=problem.device)
        return *(t.requires_grad_() for t in _layer(problem)), *others(), grad

    rivals = {"trl": functions[2]} if importlib.util.find_spec("trl") else {}
    return Case(inputs, *functions[:2], floor_bytes=0, trains=True, wall_time=True, rivals=rivals)  # type: ignore[misc]


def _token_stats(problem: Problem) -> Case:
    def stock(x: Tensor, matrix: Tensor, target: Tensor) -> Tensor:
        log_probs = _wide(F.linear(x, matrix)).log_softmax(-1)
        return log_probs.gather(1, target[:, None])[:, 0] - (log_probs.exp() * log_probs).sum(1)

    def explicit(*args: Tensor) -> Tensor:
        stats = fastops.linear_token_stats(*args)
        return stats.log_probs + stats.entropy

    def rival(x: Tensor, matrix: Tensor, target: Tensor) -> Tensor:
        from trl.kernels import ChunkedLogProbFunction

        options = 1.0, _TRL_CHUNK, None, 1.0, ("entropy",)
        return torch.add(*ChunkedLogProbFunction.apply(x, matrix, None, target, *options)[:2])

    logits = problem._replace(shape=problem.shape[::2])
    return _of_each_row(problem, lambda: [_targets(logits)], stock, explicit, rival)


def _divergence(problem: Problem, beta: float) -> Case:
    def stock(*layers: Tensor) -> Tensor:
        s, q = (_wide(F.linear(*layer)).log_softmax(-1) for layer in (layers[:2], layers[2:]))
        if not beta:
            return F.kl_div(s, q, reduction="none", log_target=True).sum(1)
        m = torch.logaddexp(s + math.log(1 - beta), q + math.log(beta))
        of_s, of_q = (F.kl_div(m, side, reduction="none", log_target=True) for side in (s, q))
        return ((1 - beta) * of_s + beta * of_q).sum(1)

    def rival(*layers: Tensor) -> Tensor:
        from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

        return ChunkedDivergenceFunction.apply(*layers[:2], None, *layers[2:], None, beta)[0]

    explicit = functools.partial(fastops.linear_divergence, beta=beta)
    return _of_each_row(problem, lambda: _layer(problem), stock, explicit, rival)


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
    if title == "linear_token_stats":
        return _token_stats(problem)
    if title in ("linear_kl", "linear_jensen_shannon"):
        return _divergence(problem, 0.0 if title == "linear_kl" else 0.5)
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
