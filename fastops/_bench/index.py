"""The cases of the index family. A problem's shape is that of the gradient that is produced."""

import math

import torch
from torch import Tensor
from torch import bfloat16 as bf16
from torch import float32 as f32

import fastops

from .case import Case, Problem

aten = torch.ops.aten


def draw_indices(kind: str, count: int, rows: int, device: str) -> Tensor:
    if kind == "zipf":  # index k with a probability near 1 / k
        return torch.multinomial(1 / torch.arange(1, rows + 1, device=device), count, True)
    if kind == "equal":
        return torch.full((count,), rows // 2, device=device)
    indices = torch.randint(rows, (count,), device=device)
    return indices.sort().values if kind == "sorted" else indices


def _backward(op: str, problem: Problem, count: int, kind: str, group: str) -> Case:
    shape, dtype, dim = problem
    rows = shape[dim]
    grad = Problem((*shape[:dim], count, *shape[dim + 1 :]), dtype, dim)
    stock, explicit = {
        "index_select_bwd": (
            lambda grad, index: aten.index_select_backward(grad, shape, dim, index),
            lambda grad, index: fastops.index_select_backward(grad, shape, dim, index),
        ),
        "embedding_bwd": (
            lambda grad, index: aten.embedding_dense_backward(grad, index, rows, -1, False),
            lambda grad, index: fastops.embedding_backward(grad, index, rows),
        ),
    }[op]
    return Case(
        f"{op} {problem} n{count} {kind}",
        group,
        lambda device: (grad.random(device), draw_indices(kind, count, rows, device)),
        stock,
        explicit,
        grad.bytes + problem.bytes + 8 * count,
    )


def _gather_scatter(problem: Problem, count: int, kind: str) -> Case:
    shape, dtype, _ = problem
    heads = shape[1:-1]

    def inputs(device: str) -> tuple[Tensor, ...]:
        ends = (draw_indices(kind, count, shape[0], device) for _ in range(2))
        return problem.random(device), *ends, torch.rand(count, *heads, dtype=dtype, device=device)

    def stock(x: Tensor, src: Tensor, dst: Tensor, weight: Tensor) -> Tensor:
        return torch.zeros_like(x).index_add(0, dst, weight.unsqueeze(-1) * x[src])

    return Case(
        f"gather_scatter {problem} n{count} {kind}",
        "regimes",
        inputs,
        stock,
        lambda x, src, dst, weight: fastops.gather_scatter(x, src, dst, shape[0], weight),
        2 * problem.bytes + count * (16 + math.prod(heads) * dtype.itemsize),
    )


_SELECT, _EMBED = "index_select_bwd", "embedding_bwd"
_CORE = {
    "cpu": [
        (_SELECT, Problem((30522, 768), f32, 0), 4096, "zipf"),
        (_SELECT, Problem((20000, 128), f32, 0), 200000, "uniform"),
        (_SELECT, Problem((16, 1024, 256), f32, 1), 1024, "uniform"),
        (_SELECT, Problem((2048, 2048), f32, 1), 2048, "uniform"),
        (_EMBED, Problem((30522, 768), f32, 0), 4096, "zipf"),
    ],
    "cuda": [
        *(
            case
            for dtype in (f32, bf16)
            for case in [
                (_SELECT, Problem((30522, 768), dtype, 0), 16384, "zipf"),
                (_SELECT, Problem((169343, 128), dtype, 0), 1166243, "uniform"),
                (_EMBED, Problem((50257, 768), dtype, 0), 16384, "zipf"),
            ]
        ),
        (_SELECT, Problem((64, 1024, 256), f32, 1), 2048, "uniform"),
        (_SELECT, Problem((4096, 4096), f32, 1), 4096, "uniform"),
        (_SELECT, Problem((2, 768), f32, 0), 16384, "uniform"),
    ],
}
_EXTREMES = [
    (Problem((100, 1785), f32, 0), 10, "uniform"),
    (Problem((100, 100, 100), f32, 1), 10, "uniform"),
    (Problem((32, 12, 128, 255), f32, 3), 128, "uniform"),
    (Problem((2000, 384), bf16, 0), 713268, "equal"),
]
_REGIMES = [
    (Problem((1000000, 16), f32, 0), 10, "uniform"),
    (Problem((100000,), f32, 0), 1000000, "zipf"),
    (Problem((100000, 3), f32, 0), 600000, "uniform"),
    (Problem((20000, 256), f32, 0), 1000000, "uniform"),
    (Problem((1000, 5000), f32, 0), 3000, "sorted"),
    (Problem((96, 20000), f32, 1), 200000, "uniform"),
    *((Problem((20000, 64), f32, 0), n, "zipf") for n in (20000, 200000, 2000000)),
]
_MESSAGES = [
    (Problem((20000, 128), f32, 0), 200000, "uniform"),
    (Problem((20000, 256), f32, 0), 1000000, "uniform"),
    (Problem((20000, 8, 16), bf16, 0), 200000, "zipf"),
]


def cases(device: str) -> list[Case]:
    found = [_backward(*case, "core") for case in _CORE[device]]
    found += [_backward(_SELECT, *case, "extremes") for case in _EXTREMES]
    found += [_backward(_SELECT, *case, "regimes") for case in _REGIMES]
    return found + [_gather_scatter(*case) for case in _MESSAGES]
