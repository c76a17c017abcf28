"""The benchmark's cases of the softmax family."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import fastops

from .case import Case, Problem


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
    "cross_entropy": lambda x, m: F.cross_entropy(x.flatten(0, -2), m[..., 0].flatten().long()),
    "matmul+log_softmax": lambda x, mask: _scores(x).log_softmax(-1),
    "matmul+softmax+matmul": lambda x, mask: _scores(x).softmax(-1) @ x[..., :16, :].mT,
}
_BOTH_WAYS = "log_softmax,log_softmax_bwd"
_EVERY_OP = "log_softmax,softmax,logsumexp,log_softmax_bwd,softmax_bwd"
_EVERY_GRAPH = ",".join(f"{title}_{mode}" for title in _GRAPHS for mode in ("infer", "train"))

CASES = f"""
core     cpu   log_softmax 5x512x512,5x512x2048,5x2048x512,4x512x512 f32 d-1
core     cpu   {_BOTH_WAYS} 5x512x1536,16x1000,15x16x33x33,256x50257 f32 d-1
core     cpu   {_BOTH_WAYS} 128x128x16x16 f32 d0
core     cpu   {_BOTH_WAYS} 512x896x4x12 f32 d1
core     cpu   {_BOTH_WAYS} 5x512x1536 bf16 d-1
core     cpu   log(softmax) 5x512x1536 f32 d-1
core     cuda  {_BOTH_WAYS} 16x1000,32x12x128x128,15x16x33x33 f32,f16 d-1
core     cuda  {_BOTH_WAYS} 128x128x16x16 f32,f16 d0
core     cuda  {_BOTH_WAYS} 512x896x4x12 f32,f16 d1
core     cuda  {_BOTH_WAYS} 4096x50257,4096x128256,8x128256 bf16 d-1
core     cuda  {_BOTH_WAYS} 16x21x512x512 bf16 d1
core     cuda  log(softmax) 4096x32000 f32 d-1
core     cuda  log(softmax) 512x896x4x12 f32 d1
regimes  cpu   {_EVERY_OP} 200000x10,96x197x197,1x4000000 f32 d-1
regimes  cpu   {_EVERY_OP} 4x19x256x256 f32 d1
regimes  cpu   {_EVERY_OP} 2048x2048 f32 d0
regimes  cpu   {_EVERY_OP} 64x32000 bf16 d-1
regimes  cuda  {_EVERY_OP} 384x197x197,4096x30522 f16 d-1
regimes  cuda  {_EVERY_OP} 16384x2048,1024x151936 bf16 d-1
regimes  cuda  {_EVERY_OP} 32x50257 f32 d-1
regimes  cuda  {_EVERY_OP} 8x150x256x256 bf16 d1
regimes  cuda  {_EVERY_OP} 4096x8192 f32 d0
graphs   cpu   {_EVERY_GRAPH} 48x128x128,256x50257 f32 d-1
graphs   cuda  {_EVERY_GRAPH} 2048x50257 bf16 d-1
call     both  log_softmax 2x4 f32 d-1
"""


def _forward(op: str, problem: Problem) -> Case:
    shape, dtype, dim, _ = problem
    stock, explicit = getattr(torch, op), getattr(fastops, op)
    onnx = {"log_softmax": "LogSoftmax", "softmax": "Softmax"}.get(op)
    return Case(
        lambda: (problem.random(),),
        lambda x: stock(x, dim),
        lambda x: explicit(x, dim),
        problem.bytes + problem.bytes // (shape[dim] if op == "logsumexp" else 1),
        # Along other axes ONNX Runtime is a hundred times slower, and would hold up the run.
        onnx=(onnx, {"axis": dim}) if onnx and dtype == torch.float32 and dim == -1 else None,
    )


def _backward(op: str, problem: Problem) -> Case:
    dim = problem.dim
    stock = getattr(torch.ops.aten, f"_{op}_backward_data").default
    explicit = getattr(torch.ops.fastops, f"{op}_backward").default
    return Case(
        lambda: (problem.random(), getattr(torch, op)(problem.random(), dim)),
        lambda grad, output: stock(grad, output, dim, grad.dtype),
        lambda grad, output: explicit(grad, output, dim, grad.dtype),
        3 * problem.bytes,
    )


def _graph(title: str, problem: Problem, trains: bool) -> Case:
    def inputs() -> tuple[Tensor, ...]:
        x, mask = problem.random(), problem.random() > 1
        return (x.requires_grad_(), mask, torch.randn_like(graph(x, mask))) if trains else (x, mask)

    graph, floor_bytes = _GRAPHS[title], (5 if trains else 2) * problem.bytes
    return Case(inputs, graph, None, floor_bytes, trains, is_random="dropout" in title)


def build(title: str, problem: Problem) -> Case:
    (op, _, suffix), dim = title.rpartition("_"), problem.dim
    if title == "log(softmax)":
        stock, explicit = (lambda x: x.softmax(dim).log()), (lambda x: fastops.log_softmax(x, dim))
        return Case(lambda: (problem.random(),), stock, explicit, 2 * problem.bytes)
    if suffix in ("infer", "train"):
        return _graph(op, problem, suffix == "train")
    return _backward(op, problem) if suffix == "bwd" else _forward(title, problem)
