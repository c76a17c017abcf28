"""The benchmark's cases of the index family.

A case's shape is that of its result. Its options give the number of indices, and how they are
drawn.
"""

import importlib.util
import math

import torch
from torch import Tensor

import fastops

from .case import Case, Problem

aten = torch.ops.aten

CASES = """
core      cpu   index_select_bwd,embedding_bwd 30522x768 f32 d0 n4096 zipf
core      cpu   index_select_bwd 20000x128 f32 d0 n200000 uniform
core      cpu   index_select_bwd 16x1024x256 f32 d1 n1024 uniform
core      cpu   index_select_bwd 2048x2048 f32 d1 n2048 uniform
core      cuda  index_select_bwd 30522x768 f32,bf16 d0 n16384 zipf
core      cuda  index_select_bwd 169343x128 f32,bf16 d0 n1166243 uniform
core      cuda  embedding_bwd 50257x768 f32,bf16 d0 n16384 zipf
core      cuda  index_select_bwd 64x1024x256 f32 d1 n2048 uniform
core      cuda  index_select_bwd 4096x4096 f32 d1 n4096 uniform
core      cuda  index_select_bwd 2x768 f32 d0 n16384 uniform
extremes  both  index_select_bwd 100x1785 f32 d0 n10 uniform
extremes  both  index_select_bwd 100x100x100 f32 d1 n10 uniform
extremes  both  index_select_bwd 32x12x128x255 f32 d3 n128 uniform
extremes  both  index_select_bwd 2000x384 bf16 d0 n713268 equal
regimes   both  index_select_bwd 1000000x16 f32 d0 n10 uniform
regimes   both  index_select_bwd 100000 f32 d0 n1000000 zipf
regimes   both  index_select_bwd 100000x3 f32 d0 n600000 uniform
regimes   both  index_select_bwd,gather_scatter 20000x256 f32 d0 n1000000 uniform
regimes   both  index_select_bwd 1000x5000 f32 d0 n3000 sorted
regimes   both  index_select_bwd 96x20000 f32 d1 n200000 uniform
regimes   both  index_select_bwd 20000x64 f32 d0 n20000,n200000,n2000000 zipf
regimes   both  gather_scatter 20000x128 f32 d0 n200000 uniform
regimes   both  gather_scatter 20000x8x16 bf16 d0 n200000 zipf
"""
if importlib.util.find_spec("torch_geometric"):
    CASES += """
scatter   both  scatter_sum,scatter_mean,scatter_max,scatter_softmax \
                100000x4,100000x32,100000x256 f32 d0 n1000000 uniform
"""


def draw_indices(kind: str, count: int, rows: int, device: str) -> Tensor:
    if kind == "zipf":  # index k with a probability near 1 / k
        return torch.multinomial(1 / torch.arange(1, rows + 1, device=device), count, True)
    if kind == "equal":
        return torch.full((count,), rows // 2, device=device)
    indices = torch.randint(rows, (count,), device=device)
    return indices.sort().values if kind == "sorted" else indices


def _gather_scatter(problem: Problem, count: int, kind: str) -> Case:
    (rows, *heads, _), dtype, _, device = problem

    def inputs() -> tuple[Tensor, ...]:
        ends = (draw_indices(kind, count, rows, device) for _ in range(2))
        return problem.random(), *ends, torch.rand(count, *heads, dtype=dtype, device=device)

    return Case(
        inputs,
        lambda x, src, dst, w: torch.zeros_like(x).index_add(0, dst, w.unsqueeze(-1) * x[src]),
        lambda x, src, dst, w: fastops.gather_scatter(x, src, dst, rows, w),
        2 * problem.bytes + count * (16 + math.prod(heads) * dtype.itemsize),
    )


def _scatter(reduce: str, problem: Problem, count: int, kind: str) -> Case:
    """Stock is PyTorch Geometric's function."""
    from torch_geometric import utils

    rows, src = problem.shape[0], problem._replace(shape=(count, problem.shape[1]))

    def stock(src: Tensor, index: Tensor) -> Tensor:
        if reduce == "softmax":
            return utils.softmax(src, index, num_nodes=rows)
        return utils.scatter(src, index, 0, rows, reduce)

    def explicit(src: Tensor, index: Tensor) -> Tensor:
        if reduce == "softmax":
            return fastops.scatter_softmax(src, index, 0, rows)
        return fastops.scatter(src, index, 0, rows, reduce)

    def rival(src: Tensor, index: Tensor) -> Tensor:
        import torch_scatter

        result = getattr(torch_scatter, f"scatter_{reduce}")(src, index, 0, dim_size=rows)
        return result[0] if reduce == "max" else result

    return Case(
        lambda: (src.random(), draw_indices(kind, count, rows, problem.device)),
        stock,
        explicit,
        src.bytes + (src if reduce == "softmax" else problem).bytes + 8 * count,
        rivals={"torch_scatter": rival} if importlib.util.find_spec("torch_scatter") else {},
    )


def build(title: str, problem: Problem, indices: str, kind: str) -> Case:
    (shape, _, dim, device), count = problem, int(indices[1:])
    if title == "gather_scatter":
        return _gather_scatter(problem, count, kind)
    if title.startswith("scatter_"):
        return _scatter(title.removeprefix("scatter_"), problem, count, kind)
    rows, grad = shape[dim], problem._replace(shape=(*shape[:dim], count, *shape[dim + 1 :]))
    stock, explicit = {
        "index_select_bwd": (
            lambda grad, index: aten.index_select_backward(grad, shape, dim, index),
            lambda grad, index: fastops.index_select_backward(grad, shape, dim, index),
        ),
        "embedding_bwd": (
            lambda grad, index: aten.embedding_dense_backward(grad, index, rows, -1, False),
            lambda grad, index: fastops.embedding_backward(grad, index, rows),
        ),
    }[title]
    floor_bytes = grad.bytes + problem.bytes + 8 * count
    return Case(
        lambda: (grad.random(), draw_indices(kind, count, rows, device)),
        stock,
        explicit,
        floor_bytes,
    )
