"""The cases of the softmax family."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch import bfloat16 as bf16
from torch import float16 as f16
from torch import float32 as f32

import fastops

from .case import Case, Problem

aten = torch.ops.aten


def _forward(op: str, problem: Problem, group: str, wall_time: bool = False) -> Case:
    _, dtype, dim = problem
    stock, explicit = getattr(torch, op), getattr(fastops, op)
    onnx = {"log_softmax": "LogSoftmax", "softmax": "Softmax"}.get(op)
    return Case(
        f"{op} {problem}",
        group,
        lambda device: (problem.random(device),),
        lambda x: stock(x, dim),
        lambda x: explicit(x, dim),
        problem.bytes + problem.bytes // (problem.shape[dim] if op == "logsumexp" else 1),
        wall_time=wall_time,
        # Along other axes ONNX Runtime is a hundred times slower, and would hold up the run.
        onnx=(onnx, {"axis": dim}) if onnx and dtype == f32 and dim == -1 else None,
    )


def _backward(op: str, problem: Problem, group: str) -> Case:
    dim = problem.dim
    stock = getattr(aten, f"_{op}_backward_data").default
    explicit = getattr(torch.ops.fastops, f"{op}_backward").default
    return Case(
        f"{op}_bwd {problem}",
        group,
        lambda device: (
            problem.random(device),
            getattr(torch, op)(problem.random(device), dim),
        ),
        lambda grad, output: stock(grad, output, dim, grad.dtype),
        lambda grad, output: explicit(grad, output, dim, grad.dtype),
        3 * problem.bytes,
    )


def _log_of_softmax(problem: Problem) -> Case:
    dim = problem.dim
    return Case(
        f"log(softmax) {problem}",
        "core",
        lambda device: (problem.random(device),),
        lambda x: torch.log(torch.softmax(x, dim)),
        lambda x: fastops.log_softmax(x, dim),
        2 * problem.bytes,
    )


def _scores(x: Tensor) -> Tensor:
    """Logits of the shape of `x`, from a matmul too thin to hide what follows it."""
    return x[..., :16] @ x[..., :16, :]


# Each takes logits, and a mask of the same shape.
_GRAPHS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "log_softmax": lambda x, mask: x.log_softmax(-1),
    "logsumexp": lambda x, mask: x.logsumexp(-1),
    "scale+softmax": lambda x, mask: (x * 0.125).softmax(-1),
    "mask+softmax": lambda x, mask: x.masked_fill(mask, -1e4).softmax(-1),
    "softmax+dropout": lambda x, mask: F.dropout(x.softmax(-1), 0.1),
    "softmax+scale": lambda x, mask: x.softmax(-1) * 3,
    "cross_entropy": lambda x, mask: F.cross_entropy(
        x.flatten(0, -2), mask[..., 0].flatten().long()
    ),
    "matmul+log_softmax": lambda x, mask: _scores(x).log_softmax(-1),
    "matmul+softmax+matmul": lambda x, mask: _scores(x).softmax(-1) @ x[..., :16, :].mT,
}


def _graph(title: str, problem: Problem, trains: bool) -> Case:
    graph = _GRAPHS[title]

    def inputs(device: str) -> tuple[Tensor, ...]:
        x, mask = problem.random(device), problem.random(device) > 1
        if not trains:
            return x, mask
        return x.requires_grad_(), mask, torch.randn_like(graph(x, mask))

    return Case(
        f"{title}_{'train' if trains else 'infer'} {problem}",
        "graphs",
        inputs,
        graph,
        None,
        (5 if trains else 2) * problem.bytes,
        trains=trains,
        is_random="dropout" in title,
    )


_CORE: dict[str, list[Problem]] = {
    "cpu": [
        Problem((5, 512, 1536), f32, -1),
        Problem((16, 1000), f32, -1),
        Problem((15, 16, 33, 33), f32, -1),
        Problem((128, 128, 16, 16), f32, 0),
        Problem((512, 896, 4, 12), f32, 1),
        Problem((256, 50257), f32, -1),
        Problem((5, 512, 1536), bf16, -1),
    ],
    "cuda": [
        *(
            Problem(shape, dtype, dim)
            for shape, dim in [
                ((16, 1000), -1),
                ((32, 12, 128, 128), -1),
                ((15, 16, 33, 33), -1),
                ((128, 128, 16, 16), 0),
                ((512, 896, 4, 12), 1),
            ]
            for dtype in (f32, f16)
        ),
        Problem((4096, 50257), bf16, -1),
        Problem((4096, 128256), bf16, -1),
        Problem((8, 128256), bf16, -1),
        Problem((16, 21, 512, 512), bf16, 1),
    ],
}
_CORE_FORWARD_ONLY: dict[str, list[Problem]] = {
    "cpu": [
        Problem(s, f32, -1) for s in [(5, 512, 512), (5, 512, 2048), (5, 2048, 512), (4, 512, 512)]
    ],
    "cuda": [],
}
_CORE_LOG_OF_SOFTMAX: dict[str, list[Problem]] = {
    "cpu": [Problem((5, 512, 1536), f32, -1)],
    "cuda": [Problem((4096, 32000), f32, -1), Problem((512, 896, 4, 12), f32, 1)],
}
# One for each regime, none of them a core case.
_REGIMES: dict[str, list[Problem]] = {
    "cpu": [
        Problem((200000, 10), f32, -1),
        Problem((96, 197, 197), f32, -1),
        Problem((1, 4000000), f32, -1),
        Problem((4, 19, 256, 256), f32, 1),
        Problem((2048, 2048), f32, 0),
        Problem((64, 32000), bf16, -1),
    ],
    "cuda": [
        Problem((384, 197, 197), f16, -1),
        Problem((16384, 2048), bf16, -1),
        Problem((4096, 30522), f16, -1),
        Problem((1024, 151936), bf16, -1),
        Problem((32, 50257), f32, -1),
        Problem((8, 150, 256, 256), bf16, 1),
        Problem((4096, 8192), f32, 0),
    ],
}
_IN_GRAPHS: dict[str, list[Problem]] = {
    "cpu": [Problem((48, 128, 128), f32, -1), Problem((256, 50257), f32, -1)],
    "cuda": [Problem((2048, 50257), bf16, -1)],
}


def cases(device: str) -> list[Case]:
    found = [_forward("log_softmax", problem, "core") for problem in _CORE_FORWARD_ONLY[device]]
    for problem in _CORE[device]:
        found += [
            _forward("log_softmax", problem, "core"),
            _backward("log_softmax", problem, "core"),
        ]
    found += map(_log_of_softmax, _CORE_LOG_OF_SOFTMAX[device])
    for problem in _REGIMES[device]:
        found += [
            _forward(op, problem, "regimes") for op in ("log_softmax", "softmax", "logsumexp")
        ]
        found += [_backward(op, problem, "regimes") for op in ("log_softmax", "softmax")]
    for problem in _IN_GRAPHS[device]:
        found += [_graph(title, problem, trains) for title in _GRAPHS for trains in (False, True)]
    found.append(_forward("log_softmax", Problem((2, 4), f32, -1), "call", wall_time=True))
    return found
