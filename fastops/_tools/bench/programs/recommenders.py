"""Recommenders, and other programs on large tables of embeddings."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .program import Scale, Workload, program


def popular(items: int, *shape: int) -> Tensor:
    return (torch.rand(shape) ** 3 * items).long().clamp(max=items - 1)


@program("recommenders", "embedding bags")
def _bags(size: Scale) -> Workload:
    def step(model: nn.ModuleList, histories: Tensor, clicks: Tensor) -> Tensor:
        pooled = [table(history) for table, history in zip(model, histories, strict=False)]
        return F.binary_cross_entropy_with_logits(model[-1](torch.cat(pooled, 1))[:, 0], clicks)

    items, bags = size((1_000_000, 16_384), (20_000, 1024))
    tables = [nn.EmbeddingBag(items, 64, mode="sum") for _ in range(4)]
    mlp = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1))
    inputs = popular(items, 4, bags, 40), torch.rand(bags).round()
    return Workload(nn.ModuleList([*tables, mlp]), step, [inputs], autocasts=False)


@program("recommenders", "two towers")
def _two_towers(size: Scale) -> Workload:
    def step(model: nn.ModuleList, history: Tensor, item: Tensor) -> Tensor:
        users = F.normalize(model[1](model[0](history).mean(1)))
        scores = users @ F.normalize(model[0](item)).T * 20
        return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))

    items, batch = size((1_000_000, 8192), (50_000, 1024))
    model = nn.ModuleList([nn.Embedding(items, 64), nn.Linear(64, 64)])
    return Workload(model, step, [(popular(items, batch, 50), popular(items, batch))])


@program("recommenders", "a few rows in place")
def _memory_bank(size: Scale) -> Workload:
    def step(model: nn.Module, bank: Tensor, index: Tensor, update: Tensor) -> Tensor:
        bank.index_put_((index,), update, accumulate=True)
        return bank[index]

    rows = size(1_000_000, 200_000)
    bank, update = (torch.randn(n, 64, dtype=torch.bfloat16) for n in (rows, 32))
    return Workload(nn.Module(), step, [(bank, torch.randint(rows, (32,)), update)], trains=False)
