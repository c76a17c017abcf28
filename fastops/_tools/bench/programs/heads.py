"""The last layer of a language model, under the losses of pre-training and post-training."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from .program import Scale, Workload, program


class Head(nn.Module):
    """The hidden states train too, as they would under a model."""

    def __init__(self, batch: int, tokens: int, width: int, classes: int) -> None:
        super().__init__()
        self.hidden = nn.Parameter(torch.randn(batch, tokens, width))
        self.weight = nn.Parameter(torch.randn(classes, width) * width**-0.5)
        self.teacher_hidden = nn.Buffer(torch.randn_like(self.hidden))
        self.teacher_weight = nn.Buffer(torch.randn_like(self.weight) * width**-0.5)

    def forward(self) -> Tensor:
        return F.linear(self.hidden, self.weight)

    @torch.no_grad()
    def teacher(self) -> Tensor:
        return F.linear(self.teacher_hidden, self.teacher_weight)


def head(
    step: Callable[..., Any], size: Scale, width: int = 896, classes: int = 151_936
) -> Workload:
    """`step` takes the head, the tokens, and a mask that is false on the first quarter of each."""
    batch, tokens, width, classes = size((8, 1024, width, classes), (4, 128, width // 7, 16_000))
    model = Head(batch, tokens, width, classes).to(size(torch.bfloat16, torch.float32))
    mask = (torch.arange(tokens) >= tokens // 4).repeat(batch, 1)
    return Workload(model, step, [(torch.randint(classes, (batch, tokens)), mask)], autocasts=False)


def loss(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(step: Callable[..., Any]) -> Callable[..., Any]:
        program("heads", name)(partial(head, step))
        return step

    return register


def _masked_loss(logits: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), tokens.masked_fill(~mask, -100).flatten())


def _entropy(logits: Tensor) -> Tensor:
    return logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum()


@loss("cross entropy")
def _plain(model: Head, tokens: Tensor, mask: Tensor) -> Tensor:
    return _masked_loss(model().float(), tokens, mask)


@loss("cross entropy, no row ignored")
def _every_row(model: Head, tokens: Tensor, mask: Tensor) -> Tensor:
    return F.cross_entropy(model().float().flatten(0, 1), tokens.flatten())


@loss("cross entropy, half ignored")
def _half_ignored(model: Head, tokens: Tensor, mask: Tensor) -> Tensor:
    return _masked_loss(model().float(), tokens, tokens % 2 == 0)


@loss("cross entropy with metrics")
def _with_metrics(model: Head, tokens: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
    logits = model().float()
    with torch.no_grad():
        accuracy = masked_mean(logits.argmax(-1) == tokens, mask)
        entropy = masked_mean(_entropy(logits), mask)
    return _masked_loss(logits, tokens, mask), accuracy, entropy


@loss("cross entropy times a mask")
def _times_mask(model: Head, tokens: Tensor, mask: Tensor) -> Tensor:
    losses = F.cross_entropy(model().float().flatten(0, 1), tokens.flatten(), reduction="none")
    return masked_mean(losses, mask.flatten())


@loss("label smoothing by hand")
def _smoothed(model: Head, tokens: Tensor, mask: Tensor) -> Tensor:
    surprise = -model().log_softmax(-1)
    picked = surprise.gather(-1, tokens[..., None])[..., 0]
    spread = surprise.sum(-1, dtype=torch.float32) / surprise.size(-1)
    return masked_mean(0.9 * picked + 0.1 * spread, mask)


@loss("z-loss")
def _z_loss(model: Head, tokens: Tensor, mask: Tensor) -> Tensor:
    logits = model().float()
    return _masked_loss(logits, tokens, mask) + 1e-4 * logits.logsumexp(-1).square().mean()


@loss("DPO")
def _dpo(model: Head, tokens: Tensor, mask: Tensor) -> Tensor:
    log_probs = model()[:, :-1].float().log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]
    chosen, rejected = (log_probs * mask[:, 1:]).sum(-1).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


@loss("GRPO")
def _grpo(model: Head, tokens: Tensor, mask: Tensor) -> Tensor:
    logits = model().float() / 0.7
    log_probs = logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    ratio = (log_probs - log_probs.detach()).exp()
    advantage = torch.linspace(-1, 2, len(tokens), device=tokens.device)[:, None]
    policy = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    return masked_mean(policy - 0.01 * _entropy(logits), mask)


@loss("distillation by KL")
def _distilled(model: Head, tokens: Tensor, mask: Tensor) -> Tensor:
    logits, teacher = model().float(), (model.teacher().float() / 2).softmax(-1)
    divergence = F.kl_div((logits / 2).log_softmax(-1), teacher, reduction="none").sum(-1)
    return _masked_loss(logits, tokens, mask) + 4 * masked_mean(divergence, mask)


@loss("distillation by Jensen-Shannon")
def _jensen_shannon(model: Head, tokens: Tensor, mask: Tensor) -> Tensor:
    sides = model().float().log_softmax(-1), model.teacher().float().log_softmax(-1)
    mixture = torch.logaddexp(*sides) - 0.6931471805599453
    student, teacher = (F.kl_div(mixture, s, reduction="none", log_target=True) for s in sides)
    return masked_mean((student + teacher).sum(-1) / 2, mask)


@loss("loss that is only logged")
def _logged(model: Head, tokens: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
    return model.hidden.float().square().mean(), _plain(model, tokens, mask).detach()


@loss("selective checkpoint")
def _selective(model: Head, tokens: Tensor, mask: Tensor) -> Tensor:
    saves_matmuls = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    return checkpoint(_plain, model, tokens, mask, use_reentrant=False, context_fn=saves_matmuls)


@program("heads", "memory budget")
def _budget(size: Scale) -> Workload:
    return replace(head(_plain, size), autograd_config={"activation_memory_budget": 0.5})


program("heads", "wide head")(partial(head, _every_row, width=4096, classes=128_256))
