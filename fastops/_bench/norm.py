"""The cases of the norm family."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch import bfloat16 as bf16
from torch import float32 as f32

import fastops

from .case import Case, Problem

Function = Callable[[Tensor], Tensor]


def _case(
    name: str,
    group: str,
    problem: Problem,
    stock: Function,
    explicit: Function | None,
    trains: bool,
) -> Case:
    def inputs(device: str) -> tuple[Tensor, ...]:
        x = problem.random(device)
        return (x.requires_grad_(), torch.randn_like(stock(x))) if trains else (x,)

    result_bytes = stock(problem.random("meta")).nbytes
    floor_bytes = 3 * problem.bytes + 2 * result_bytes if trains else problem.bytes + result_bytes
    return Case(name, group, inputs, stock, explicit, floor_bytes, trains=trains)


def _p_norm(problem: Problem, p: float, group: str, trains: bool = False) -> Case:
    dim = problem.dim
    return _case(
        f"p_norm{'_train' * trains} {problem} p{p}",
        group,
        problem,
        lambda x: torch.linalg.vector_norm(x, p, dim),
        lambda x: fastops.p_norm(x, p, dim),
        trains,
    )


def _normalize(problem: Problem, trains: bool) -> Case:
    dim = problem.dim
    return _case(
        f"normalize{'_train' * trains} {problem}",
        "regimes",
        problem,
        lambda x: F.normalize(x, dim=dim),
        lambda x: fastops.normalize(x, dim=dim),
        trains,
    )


def _graph(title: str, problem: Problem, trains: bool) -> Case:
    dim = problem.dim
    graphs: dict[str, Function] = {
        "by_hand": lambda x: x.pow(2).sum(dim).sqrt(),
        "distance": lambda x: (x - x.flip(-1)).norm(dim=dim),
        "norm+mean": lambda x: x.norm(dim=dim).mean(),
        "norm+scale": lambda x: x * x.norm(dim=dim, keepdim=True).tanh(),
    }
    name = f"{title}_{'train' if trains else 'infer'} {problem}"
    return _case(name, "graphs", problem, graphs[title], None, trains)


_LOPSIDED = [Problem((2, 1000, 1000), f32, 0), Problem((1, 2000000, 1), f32, 1)]
_WITH_CUBES = [
    Problem((1000000, 2), f32, 1),
    Problem((1000, 1000), f32, 0),
    Problem((300, 128, 128), f32, -1),
]
_SQUARES_ONLY = {
    "cpu": [Problem((2048, 2048), f32, dim) for dim in (0, 1)],
    "cuda": [
        *(Problem((8192, 8192), f32, dim) for dim in (0, 1, None)),
        Problem((4000000, 3), f32, 1),
    ],
}
_REGIMES = [
    Problem((500000, 8), f32, 1),
    Problem((8192, 768), bf16, 1),
    Problem((16, 64, 56, 56), f32, 1),
    Problem((1000000, 4), f32, 0),
]


def cases(device: str) -> list[Case]:
    both = (False, True)
    found = [
        _p_norm(problem, p, "core", trains)
        for problem in _LOPSIDED
        for p in (2, 3, math.inf)
        for trains in both
    ]
    found += [_p_norm(problem, 2, "core") for problem in _SQUARES_ONLY[device]]
    found += [_p_norm(problem, p, "core") for problem in _WITH_CUBES for p in (2, 3)]
    for problem in _REGIMES:
        found += [_p_norm(problem, 2, "regimes", trains) for trains in both]
        found += [_normalize(problem, trains) for trains in both]
    found += [_p_norm(_WITH_CUBES[2], p, "regimes") for p in (1, 1.5)]
    titles = ("by_hand", "distance", "norm+mean", "norm+scale")
    return found + [_graph(title, _WITH_CUBES[1], trains) for title in titles for trains in both]
