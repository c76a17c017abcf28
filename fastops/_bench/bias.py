"""The cases of the bias family."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch import bfloat16 as bf16
from torch import float16 as f16
from torch import float32 as f32

import fastops

from .case import Case, Problem


def _bias_grad(problem: Problem, group: str) -> Case:
    dim, rank = problem.dim, len(problem.shape)
    others = [axis for axis in range(rank) if axis != dim % rank]
    return Case(
        f"bias_grad {problem}",
        group,
        lambda device: (problem.random(device),),
        lambda grad: grad.sum(others),
        lambda grad: fastops.bias_grad(grad, dim),
        problem.bytes,
    )


def _bias_add(problem: Problem, group: str) -> Case:
    shape, dtype, dim = problem
    along = [-1] + [1] * (len(shape) - 1 - dim % len(shape))
    return Case(
        f"bias_add {problem}",
        group,
        lambda device: (
            problem.random(device),
            torch.randn(shape[dim], dtype=dtype, device=device),
        ),
        lambda x, bias: x + bias.view(along),
        lambda x, bias: fastops.bias_add(x, bias, dim),
        2 * problem.bytes,
    )


def _linears(x: Tensor, *parameters: Tensor) -> Tensor:
    for layer in range(0, len(parameters), 2):
        x = F.linear(x, parameters[layer], parameters[layer + 1])
    return x


def _gelu_linears(x: Tensor, *parameters: Tensor) -> Tensor:
    for layer in range(0, len(parameters), 2):
        x = F.gelu(F.linear(x, parameters[layer], parameters[layer + 1]))
    return x


def _bert_layer(x: Tensor, *parameters: Tensor) -> Tensor:
    def linear(x: Tensor, layer: int) -> Tensor:
        return F.linear(x, parameters[2 * layer], parameters[2 * layer + 1])

    q, k, v = (linear(x, i).view(-1, 128, 12, 64).transpose(1, 2) for i in range(3))
    attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(x.shape)
    x = F.layer_norm(x + linear(attended, 3), [768])
    return F.layer_norm(x + linear(F.gelu(linear(x, 4)), 5), [768])


# The model, and each linear layer's outputs and inputs.
_MODELS: dict[str, tuple[Callable[..., Tensor], list[tuple[int, int]]]] = {
    "linear": (_linears, [(768, 768)]),
    "linear_x10": (_linears, [(768, 768)] * 10),
    "linear+gelu_x10": (_gelu_linears, [(768, 768)] * 10),
    "bert_layer": (_bert_layer, [(768, 768)] * 4 + [(3072, 768), (768, 3072)]),
    "vocabulary_head": (_linears, [(50257, 768)]),
    "thin_head": (_linears, [(50257, 16)]),
    "narrow_linear": (_linears, [(10, 64)]),
}


def _training_step(title: str, rows: int, dtype: torch.dtype) -> Case:
    model, layers = _MODELS[title]
    problem = Problem((rows, layers[0][1]), dtype, -1)

    def inputs(device: str) -> tuple[Tensor, ...]:
        def random(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=dtype, device=device)

        trained = [problem.random(device)]
        for outputs, features in layers:
            trained += [random(outputs, features) / math.sqrt(features), random(outputs) / 10]
        return *(t.requires_grad_() for t in trained), random(rows, layers[-1][0])

    floor_bytes = 4 * rows * sum(map(sum, layers)) * dtype.itemsize
    return Case(f"{title}_train {problem}", "graphs", inputs, model, None, floor_bytes, trains=True)


_CORE_BOTH = {
    "cpu": [Problem((3584, 768), dtype, -1) for dtype in (f32, bf16)],
    "cuda": [Problem((3584, 768), dtype, -1) for dtype in (f32, f16)],
}
_CORE_GRADIENTS = {
    "cpu": [Problem((65536, 64), f32, -1)],
    "cuda": [Problem(s, bf16, -1) for s in [(16384, 3072), (262144, 64), (8192, 30522)]],
}
_REGIMES = [
    Problem((2000000, 3), f32, -1),
    Problem((512, 4099), f32, -1),
    Problem((32, 64, 56, 56), bf16, 1),
    Problem((256, 512, 7, 7), f32, 1),
]
_LAYER_STACKS = ("linear_x10", "linear+gelu_x10", "bert_layer")
_STEPS = {
    "cpu": [*((title, 3584, f32) for title in _LAYER_STACKS), ("narrow_linear", 65536, f32)],
    "cuda": [
        *((title, 3584, dtype) for title in _LAYER_STACKS for dtype in (f16, f32)),
        ("vocabulary_head", 8192, bf16),
        ("thin_head", 8192, bf16),
        ("narrow_linear", 1048576, bf16),
    ],
}


def cases(device: str) -> list[Case]:
    found = [case(p, "core") for p in _CORE_BOTH[device] for case in (_bias_grad, _bias_add)]
    found += [_bias_grad(problem, "core") for problem in _CORE_GRADIENTS[device]]
    found += [case(problem, "regimes") for problem in _REGIMES for case in (_bias_grad, _bias_add)]
    for step in _STEPS[device]:
        found.append(case := _training_step(*step))
        if device == "cuda":
            found.append(replace(case, name=f"{case.name} wall", wall_time=True))
    return found
