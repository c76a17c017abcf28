"""The ops and shapes from which a table of eager mode is measured."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._eager import cost
from . import grid
from .grid import BYTES, DENSE, RESULT_BYTES, Call, Point

_ORDERS = {"p_norm_1": 1, "p_norm_2": 2, "p_norm_inf": math.inf, "p_norm": 1.5}
_DTYPES = torch.float32, torch.bfloat16
_ROW_BYTES = 4, 16, 32, 128, 512, 4096
_SLICES = (0, 1), (0, 4), (0, 16), (0, 128), (0, 1024), (1, 4), (1, 256)


def _add_bias(x: Tensor) -> Tensor:
    return x + x.as_strided([x.size(1), *[1] * (x.dim() - 2)], [1] * (x.dim() - 1))


def _dense_kernels() -> Iterator[tuple[str, str, Callable[..., Any], int, dict[str, Any]]]:
    """Each with its switch, its op along axis 1, its passes, and what else its points need."""
    for kernel in ("softmax", "log_softmax", "softmax_backward", "log_softmax_backward"):
        rule, _, function, _, passes = DENSE[kernel]
        yield kernel, rule, function, passes, {}
    for kernel, p in _ORDERS.items():
        yield kernel, "p_norm", partial(torch.linalg.vector_norm, ord=p, dim=1), 1, {}
    yield "logsumexp", "logsumexp", lambda x: x.logsumexp(1), 1, {}
    yield "bias_add", "bias_add", _add_bias, 2, {}
    for kernel in ("cross_entropy", "cross_entropy_train"):
        rule, _, _, run, passes = DENSE[kernel]
        # A loss that is scaled costs us one more pass.
        yield kernel, rule, lambda x, target: F.cross_entropy(x, target) / 2, passes, {"run": run}


def _dense_points(device: str) -> Iterator[Point]:
    for x, (kernel, rule, function, passes, rest) in itertools.product(
        grid.dense_operands(device), _dense_kernels()
    ):
        shares_an_entry = device == "cuda" and kernel.startswith("log_softmax")
        if not shares_an_entry and (kernel != "bias_add" or x.size(1) < x.numel()):
            options = {"bytes": passes * x.nbytes, "rule": rule, "function": function}
            yield grid.dense_point(kernel, x, [1], device, **options, **rest)
    for x in (x for x in grid.dense_operands(device) if x.dim() == 2):
        options = {"bytes": x.nbytes, "rule": "bias_grad", "function": lambda x: x.sum(1)}
        yield grid.dense_point("sum", x, [1], device, **options)
    yield from grid.sum_points(device)


def _spread(index: Tensor, dim: int, terms: Tensor) -> Tensor:
    return index.unsqueeze(1 - dim).expand_as(terms)


# Of the result, the axis, the index and the terms.
_SCATTERS: dict[str, Callable[..., Tensor]] = {
    "index_add": Tensor.index_add_,
    "scatter_add": lambda out, dim, i, x: out.scatter_add_(dim, _spread(i, dim, x), x),
    "scatter_reduce": lambda out, dim, i, x: out.scatter_reduce_(
        dim, _spread(i, dim, x), x, "amax"
    ),
    "index_put": lambda out, dim, i, x: torch.ops.aten.index_put_(out, [None] * dim + [i], x, True),
    "embedding": lambda out, dim, i, x: torch.ops.aten.embedding_dense_backward(
        x, i, len(out), -1, False
    ),
}


def _scatter_point(
    kernel: str, dtype: torch.dtype, dim: int, width: int, written: int, device: str
) -> Point:
    rows = max(written // dtype.itemsize // width, 1)
    count = min(BYTES[device] // dtype.itemsize // width, BYTES[device] // 16)

    def slices(n: int, device: str) -> Tensor:
        return torch.randn((n, width) if dim == 0 else (width, n), dtype=dtype, device=device)

    def inputs() -> tuple[Any, ...]:
        index = torch.randint(rows, (count,), device=device)
        return slices(rows, device), dim, index, slices(count, device)

    def extras() -> dict[str, Call]:
        """The cost model counts it apart."""
        return {"sort": partial(grid.sort, torch.randint(rows, (count,), device=device), rows)}

    def net(us: dict[str, float]) -> tuple[float, float]:
        return us["0"], max(us["1"] - us["sort"], us["1"] / 4)

    terms = slices(count, "meta")
    name, _ = cost.scatter_entry(kernel, terms, dim)
    point = Point(name, (width, written), terms.nbytes, "index_add", _SCATTERS[kernel], inputs)
    return replace(point, extras=extras, net=net)


_GATHERS: dict[str, Callable[..., Tensor]] = {
    "index_select": lambda x, i: x.index_select(0, i),
    "gather": lambda x, i: x.gather(0, i.unsqueeze(1).expand(-1, x.size(1))),
    "index": lambda x, i: x[i],
}


def _gather_point(kernel: str, dtype: torch.dtype, width: int, read: int, device: str) -> Point:
    x = torch.empty(max(read // dtype.itemsize // width, 1), width, dtype=dtype, device="meta")
    count = min(BYTES[device] // dtype.itemsize // width, BYTES[device] // 16)

    def inputs() -> tuple[Tensor, ...]:
        return torch.randn_like(x, device=device), torch.randint(len(x), (count,), device=device)

    name, _ = cost.gather_entry(kernel, x, device == "cuda")
    size = count * width * dtype.itemsize
    return Point(name, (width, read), size, "index_add", _GATHERS[kernel], inputs)


def points(device: str) -> list[Point]:
    kinds = itertools.product(_SCATTERS, _DTYPES, _SLICES)
    scatters = [
        _scatter_point(kernel, dtype, dim, width, written, device)
        for (kernel, dtype, (dim, width)), written in itertools.product(kinds, RESULT_BYTES[device])
        if kernel != "embedding" or dim == 0
    ]
    others = (28, 132, 516, 4100) if device == "cuda" else (16 << 10, 256 << 10)
    shapes = itertools.product(_GATHERS, _DTYPES, _ROW_BYTES + others, RESULT_BYTES[device][1:])
    gathers = [
        _gather_point(kernel, dtype, row // dtype.itemsize, read, device)
        for kernel, dtype, row, read in shapes
    ]
    return [*_dense_points(device), *scatters, *gathers, *grid.sort_points(device)]


def tiny_calls(device: str) -> dict[str, Call]:
    """By the kind of their takeover. They take the host's time alone."""
    x = torch.randn(16, 64, device=device)
    index, leaf = torch.arange(16, device=device), x.clone().requires_grad_()
    many = torch.randint(20_000, (100_000,), device=device)
    sums, terms = x.new_zeros(20_000), x.new_ones(len(many))
    on_gpu = {"long segment": lambda: sums.index_add(0, many, terms)} if device == "cuda" else {}
    return on_gpu | {
        "dense": lambda: x.logsumexp(1),
        "segment": lambda: x.index_add(0, index, x),
        "loss": lambda: F.cross_entropy(leaf, index),
    }
