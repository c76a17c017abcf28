"""The benchmark's cases of the norm family. An option gives the order p."""

import torch
import torch.nn.functional as F
from torch import Tensor

import fastops

from .case import Case, Problem

CASES = """
core     both  p_norm,p_norm_train 2x1000x1000 f32 d0 p2,p3,pinf
core     both  p_norm,p_norm_train 1x2000000x1 f32 d1 p2,p3,pinf
core     cpu   p_norm 2048x2048 f32 d0,d1 p2
core     cuda  p_norm 8192x8192 f32 d0,d1,dNone p2
core     cuda  p_norm 4000000x3 f32 d1 p2
core     both  p_norm 1000000x2 f32 d1 p2,p3
core     both  p_norm 1000x1000 f32 d0 p2,p3
core     both  p_norm 300x128x128 f32 d-1 p2,p3
regimes  both  p_norm,p_norm_train 500000x8,16x64x56x56 f32 d1 p2
regimes  both  p_norm,p_norm_train 8192x768 bf16 d1 p2
regimes  both  p_norm,p_norm_train 1000000x4 f32 d0 p2
regimes  both  p_norm 300x128x128 f32 d-1 p1,p1.5
regimes  both  normalize,normalize_train 500000x8,16x64x56x56 f32 d1
regimes  both  normalize,normalize_train 8192x768 bf16 d1
regimes  both  normalize,normalize_train 1000000x4 f32 d0
graphs   both  by_hand_infer,distance_infer,norm+mean_infer,norm+scale_infer 1000x1000 f32 d0
graphs   both  by_hand_train,distance_train,norm+mean_train,norm+scale_train 1000x1000 f32 d0
"""


def build(title: str, problem: Problem, order: str = "p2") -> Case:
    dim, p, trains = problem.dim, float(order[1:]), title.endswith("_train")
    stock, explicit = {
        "p_norm": (
            lambda x: torch.linalg.vector_norm(x, p, dim),
            lambda x: fastops.p_norm(x, p, dim),
        ),
        "normalize": (lambda x: F.normalize(x, dim=dim), lambda x: fastops.normalize(x, dim=dim)),
        "by_hand": (lambda x: x.pow(2).sum(dim).sqrt(), None),
        "distance": (lambda x: (x - x.flip(-1)).norm(dim=dim), None),
        "norm+mean": (lambda x: x.norm(dim=dim).mean(), None),
        "norm+scale": (lambda x: x * x.norm(dim=dim, keepdim=True).tanh(), None),
    }[title.removesuffix("_train").removesuffix("_infer")]

    def inputs() -> tuple[Tensor, ...]:
        x = problem.random()
        return (x.requires_grad_(), torch.randn_like(stock(x))) if trains else (x,)

    result_bytes = stock(problem._replace(device="meta").random()).nbytes
    floor_bytes = 3 * problem.bytes + 2 * result_bytes if trains else problem.bytes + result_bytes
    return Case(inputs, stock, explicit, floor_bytes, trains)
