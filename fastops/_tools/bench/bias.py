"""The benchmark's cases of the bias family: the two ops, and training steps of linear layers."""

import math
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

import fastops

from .case import Case, Problem

_LAYERS = "linear_x10_train,linear+gelu_x10_train,bert_layer_train"
_STEPS_ON_A_GPU = [
    f"{_LAYERS} 3584x768 f16,f32 d-1",
    "vocabulary_head_train 8192x768 bf16 d-1",
    "thin_head_train 8192x16 bf16 d-1",
    "narrow_linear_train 1048576x64 bf16 d-1",
]

CASES = f"""
core     cpu   bias_grad,bias_add 3584x768 f32,bf16 d-1
core     cpu   bias_grad 65536x64 f32 d-1
core     cuda  bias_grad,bias_add 3584x768 f32,f16 d-1
core     cuda  bias_grad 16384x3072,262144x64,8192x30522 bf16 d-1
regimes  both  bias_grad,bias_add 2000000x3,512x4099 f32 d-1
regimes  both  bias_grad,bias_add 32x64x56x56 bf16 d1
regimes  both  bias_grad,bias_add 256x512x7x7 f32 d1
graphs   cpu   {_LAYERS} 3584x768 f32 d-1
graphs   cpu   narrow_linear_train 65536x64 f32 d-1
""" + "".join(f"graphs cuda {step}{clock}\n" for step in _STEPS_ON_A_GPU for clock in ("", " wall"))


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
    "linear_x10": (_linears, [(768, 768)] * 10),
    "linear+gelu_x10": (_gelu_linears, [(768, 768)] * 10),
    "bert_layer": (_bert_layer, [(768, 768)] * 4 + [(3072, 768), (768, 3072)]),
    "vocabulary_head": (_linears, [(50257, 768)]),
    "thin_head": (_linears, [(50257, 16)]),
    "narrow_linear": (_linears, [(10, 64)]),
}


def _training_step(title: str, problem: Problem, wall_time: bool) -> Case:
    (model, layers), rows = _MODELS[title], problem.shape[0]

    def inputs() -> tuple[Tensor, ...]:
        trained = [problem.random()]
        for outputs, features in layers:
            weight = problem.random(outputs, features) / math.sqrt(features)
            trained += [weight, problem.random(outputs) / 10]
        return *(t.requires_grad_() for t in trained), problem.random(rows, layers[-1][0])

    floor_bytes = 4 * rows * sum(map(sum, layers)) * problem.dtype.itemsize
    return Case(inputs, model, None, floor_bytes, trains=True, wall_time=wall_time)


def build(title: str, problem: Problem, clock: str = "") -> Case:
    if title.endswith("_train"):
        return _training_step(title.removesuffix("_train"), problem, clock == "wall")
    rank, dim = len(problem.shape), problem.dim % len(problem.shape)
    others, along = [axis for axis in range(rank) if axis != dim], [-1] + [1] * (rank - 1 - dim)
    if title == "bias_grad":
        stock, explicit = (lambda g: g.sum(others)), (lambda g: fastops.bias_grad(g, dim))
        return Case(lambda: (problem.random(),), stock, explicit, problem.bytes)
    return Case(
        lambda: (problem.random(), problem.random(problem.shape[dim])),
        lambda x, bias: x + bias.view(along),
        lambda x, bias: fastops.bias_add(x, bias, dim),
        2 * problem.bytes,
    )
