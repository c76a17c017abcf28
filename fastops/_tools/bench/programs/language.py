"""Whole language models, a mixture of experts, speech recognition, and sampling."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn

from .program import Scale, Workload, program


def model_loss(model: nn.Module, tokens: Tensor, labels: Tensor) -> Tensor:
    return model(input_ids=tokens, labels=labels, use_cache=False).loss


def _transformer(name: str, size: Scale, fuses_head: bool = False) -> Workload:
    """Without dropout, so that gradients can be compared."""
    layers = size({}, {"num_hidden_layers": 1, "vocab_size": 16_001})
    model: Any
    if name == "GPT-2":
        no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        model, batch = hf.GPT2LMHeadModel(hf.GPT2Config(**no_dropout | layers)), (8, 1024)
        if not fuses_head:
            model.loss_function = model.loss_function  # or a warning breaks the graph
    elif name == "Qwen2":
        sizes = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24}
        heads = {"num_attention_heads": 14, "num_key_value_heads": 2, "tie_word_embeddings": True}
        model, batch = hf.Qwen2ForCausalLM(hf.Qwen2Config(**sizes | heads | layers)), (4, 2048)
    else:
        no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        model, batch = hf.BertForMaskedLM(hf.BertConfig(**no_dropout | layers)), (28, 128)
    labels = tokens = torch.randint(model.config.vocab_size, size(batch, (4, 128)))
    if name == "BERT":
        labels = tokens.masked_fill(torch.rand(tokens.shape) < 0.85, -100)
    return Workload(model, model_loss, [(tokens, labels)], fuses_head=fuses_head)


for _name in ("GPT-2", "Qwen2", "BERT"):
    program("models", _name)(partial(_transformer, _name))
program("models", "GPT-2 as it comes, with fuse_head")(
    partial(_transformer, "GPT-2", fuses_head=True)
)


class _Experts(nn.Module):
    """Each expert takes the tokens that score highest for it."""

    def __init__(self, width: int, experts: int) -> None:
        super().__init__()
        self.embed, self.router = nn.Linear(width, width), nn.Linear(width, experts, bias=False)
        self.up = nn.Parameter(torch.randn(experts, width, 2 * width) * width**-0.5)
        self.down = nn.Parameter(torch.randn(experts, 2 * width, width) * width**-0.5)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.embed(x)
        scores = self.router(x).float()
        gates, chosen = scores.softmax(-1).t().topk(2 * len(x) // len(self.up))
        outputs = F.gelu(x[chosen] @ self.up) @ self.down * gates[..., None]
        mixed = x.float().index_add(0, chosen.flatten(), outputs.flatten(0, 1))
        return mixed, scores.logsumexp(-1).square().mean()


@program("language", "mixture of experts")
def _mixture_of_experts(size: Scale) -> Workload:
    def step(model: nn.Module, x: Tensor) -> Tensor:
        mixed, z_loss = model(x)
        return mixed.square().mean() + 1e-3 * z_loss

    tokens, width = size((32_768, 1024), (4096, 128))
    return Workload(_Experts(width, 16), step, [(torch.randn(tokens, width),)])


@program("language", "speech, CTC")
def _speech(size: Scale) -> Workload:
    batch, frames, classes = size((32, 800, 5001), (8, 200, 1001))

    def step(model: nn.Module, features: Tensor, text: Tensor) -> Tensor:
        log_probs = model(features).permute(2, 0, 1).float().log_softmax(-1)
        lengths: Any = (frames // 2,) * batch, (text.size(1),) * batch
        return F.ctc_loss(log_probs, text, *lengths)

    layers = nn.Conv1d(80, 256, 3, 2, 1), nn.GELU(), nn.Conv1d(256, classes, 1)
    text = torch.randint(1, classes, (batch, frames // 10))
    return Workload(nn.Sequential(*layers), step, [(torch.randn(batch, 80, frames), text)])


@program("language", "next-token probabilities")
def _sampling(size: Scale) -> Workload:
    def step(model: nn.Module, hidden: Tensor, seen: Tensor) -> Tensor:
        logits = model(hidden).float()
        return (torch.where(seen, logits / 1.2, logits) / 0.8).softmax(-1)

    batch, width, classes = size((256, 2048, 128_256), (64, 128, 32_000))
    inputs = torch.randn(batch, width), torch.rand(batch, classes) < 0.01
    return Workload(nn.Linear(width, classes, bias=False), step, [inputs], trains=False)


@program("language", "attention with its weights")
def _attention(size: Scale) -> Workload:
    def step(model: nn.Module, x: Tensor, padding: Tensor) -> tuple[Tensor, ...]:
        return model(x, x, x, key_padding_mask=padding, need_weights=True)

    batch, tokens = size((64, 577), (4, 257))
    padding = torch.arange(tokens) >= torch.randint(tokens // 2, tokens, (batch, 1))
    model = nn.MultiheadAttention(256, 8, batch_first=True)
    return Workload(model, step, [(torch.randn(batch, tokens, 256), padding)], trains=False)
