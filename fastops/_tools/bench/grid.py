"""The kernels and shapes from which a table of the cost model is measured."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from inductor_patterns.cost import entries

aten = torch.ops.aten
Call = Callable[[], Any]

_ROWS = (4, 8, 16, 48, 208, 1008, 1280, 4000, 32000, 256000)
_COLUMNS = (*itertools.product((2, 16, 240, 4000), (4, 48, 1200)), (64000, 4), (64000, 48))
_RUNS = (16, 48, 208, 3136)
BYTES = {"cpu": 8 << 20, "cuda": 128 << 20}  # of an operand
RESULT_BYTES = {"cpu": (16 << 10, 1 << 20, 16 << 20), "cuda": (16 << 10, 8 << 20, 128 << 20)}


def _forward(function: Callable[..., Any], inputs: tuple[Tensor, ...]) -> Call:
    return partial(function, *inputs)


def _both_ways(function: Callable[..., Any], inputs: tuple[Tensor, ...]) -> Call:
    x, *rest = inputs
    x = x.detach().requires_grad_()
    return lambda: torch.autograd.grad(function(x, *rest), x)


def _backward(function: Callable[..., Any], inputs: tuple[Tensor, ...]) -> Call:
    result = function(x := inputs[0].detach().requires_grad_())
    return partial(torch.autograd.grad, result, x, torch.randn_like(result), retain_graph=True)


@dataclass(frozen=True)
class Point:
    name: str  # of its entry in the table
    shape: tuple[int, ...]  # its coordinates there
    bytes: int  # whose copy time is the unit
    rule: str
    function: Callable[..., Any]
    inputs: Callable[[], tuple[Tensor, ...]]
    run: Callable[..., Call] = _forward
    is_serial: bool = False
    # Further calls to time, and what makes stock's time and ours of all the times.
    extras: Callable[[], dict[str, Call]] = dict
    net: Callable[[dict[str, float]], tuple[float, float]] = lambda us: (us["0"], us["1"])


def _norm(p: float) -> Callable[..., Tensor]:
    return lambda x: torch.linalg.vector_norm(x, p, 1)


def _picked(x: Tensor, target: Tensor) -> Tensor:
    return x.float().log_softmax(1).gather(1, target.unsqueeze(1)).sum()


def _loss(x: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(x.float(), target)


# Each kernel's rule, devices, program along axis 1, way to run, and the full-size tensors that it
# reads and writes. Inductor is at the copy time on the GPU's other norms.
DENSE: dict[str, tuple[str, str, Callable[..., Any], Callable[..., Call], int]] = {
    "softmax": ("softmax", "cpu cuda", lambda x: x.softmax(1), _forward, 2),
    "log_softmax": ("log_softmax", "cpu", lambda x: x.log_softmax(1), _forward, 2),
    "logsumexp": ("logsumexp", "cpu cuda", lambda x: x.logsumexp(1), _forward, 1),
    "softmax_backward": (
        *("softmax", "cpu cuda"),
        *(lambda g, y: aten._softmax_backward_data(g, y, 1, g.dtype), _forward, 3),
    ),
    "log_softmax_backward": (
        *("log_softmax", "cpu"),
        *(lambda g, y: aten._log_softmax_backward_data(g, y, 1, g.dtype), _forward, 3),
    ),
    "logsumexp_backward": ("logsumexp", "cpu", lambda x: x.logsumexp(1), _backward, 2),
    "p_norm_2": ("p_norm", "cpu cuda", _norm(2), _forward, 1),
    "p_norm_3": ("p_norm", "cpu", _norm(3), _forward, 1),
    "p_norm_inf": ("p_norm", "cpu", _norm(math.inf), _forward, 1),
    "p_norm_backward_2": ("p_norm", "cpu", _norm(2), _backward, 2),
    "p_norm_backward_inf": ("p_norm", "cpu", _norm(math.inf), _backward, 2),
    "normalize_2": ("normalize", "cpu", lambda x: F.normalize(x), _forward, 2),
    "cross_entropy": ("cross_entropy", "cpu cuda", _loss, _forward, 1),
    "cross_entropy_train": ("cross_entropy", "cpu cuda", _loss, _both_ways, 2),
    "log_probs_train": ("cross_entropy", "cuda", _picked, _both_ways, 2),
}


def _operands(kernel: str, like: Tensor, device: str) -> tuple[Tensor, ...]:
    x = torch.randn(like.shape, dtype=like.dtype, device=device)
    if kernel.endswith("softmax_backward"):
        return torch.randn_like(x), x.log_softmax(1) if kernel.startswith("log") else x.softmax(1)
    if kernel.startswith(("cross_entropy", "log_probs")):
        return x, torch.randint(x.size(1), x.select(1, 0).shape, device=device)
    return (x,)


def dense_point(kernel: str, like: Tensor, dims: list[int], device: str, **rest: Any) -> Point:
    layout = like.shape, like.stride(), like.itemsize
    name, shape = entries.dense(kernel, *layout, dims, on_gpu=device == "cuda")
    return Point(name, shape, inputs=partial(_operands, kernel, like, device), **rest)


def dense_operands(device: str) -> Iterator[Tensor]:
    """On the meta device, for a kernel along axis 1."""
    shapes: list[tuple[int, ...]] = [*((n,) for n in _ROWS), *_COLUMNS]
    if device == "cuda":
        shapes += [(*shape[:-1], shape[-1] + 1) for shape in shapes]
    else:
        shapes += [(2,), (3,), (2_000_000,), *((n, 1024) for n in (2, 16, 240, 4000))]
    for dtype, shape in itertools.product((torch.float32, torch.bfloat16), shapes):
        outer = max(BYTES[device] // dtype.itemsize // math.prod(shape), 1)
        yield torch.empty(outer, *shape, dtype=dtype, device="meta")


def _dense_points(device: str) -> Iterator[Point]:
    for x in dense_operands(device):
        shape, reduced = x.shape[1:], x.nbytes // x.size(1)
        for kernel, (rule, devices, function, run, tensors) in DENSE.items():
            is_thin = len(shape) == 2 and shape[1] < 16
            if device in devices.split() and (device == "cpu" or rule != "p_norm" or is_thin):
                size = x.nbytes * tensors + reduced * (tensors == 1 and rule != "cross_entropy")
                options = {"bytes": size, "rule": rule, "function": function, "run": run}
                yield dense_point(kernel, x, [1], device, **options)
    yield from sum_points(device)


def sum_points(device: str) -> Iterator[Point]:
    """A sum over the first axis has no outer one, so its sizes alone give its bytes."""
    widths = (4, 48, 400, 3200) + ((5, 49, 401, 3201) if device == "cuda" else (512, 4096))
    for dtype in (torch.float32, torch.bfloat16):
        elements = BYTES[device] // (dtype.itemsize if device == "cuda" else 4)
        # On the CPU, stock's code is quick for as long as the columns fit in the cache.
        shares = (1,) if device == "cuda" else (16, 4, 1, 1 / 3)
        columns = [(int(elements // share // w), w) for share in shares for w in widths]
        images = [(elements // 64 // pixels, 64, pixels) for pixels in _RUNS]
        for shape in (*columns, *images):
            x, dims = torch.empty(shape, dtype=dtype, device="meta"), [0, 2][: len(shape) - 1]
            function = (lambda x: x.sum(0)) if len(dims) == 1 else (lambda x: x.sum((0, 2)))
            yield dense_point(
                "sum", x, dims, device, bytes=x.nbytes, rule="bias_grad", function=function
            )


def _scatter(kind: str, dim: int, rows: int) -> Callable[..., Tensor]:
    def scatter(x: Tensor, index: Tensor, source: Tensor) -> Tensor:
        terms = x.index_select(dim, source) if kind == "gather_scatter" else x
        zeros = x.new_zeros([rows if axis == dim else size for axis, size in enumerate(x.shape)])
        if kind == "scatter_add":
            return zeros.scatter_add(dim, index.unsqueeze(1 - dim).expand_as(terms), terms)
        return zeros.index_add(dim, index, terms)

    return scatter


def _scatter_point(
    kind: str, dim: int, width: int, written: int, is_serial: bool, device: str
) -> Point:
    rows = max(written // 4 // width, 1)
    terms = min(4 * BYTES[device] // 4 // width, BYTES[device] // 8)

    def inputs() -> tuple[Tensor, ...]:
        n = rows if kind == "gather_scatter" else terms
        x = torch.randn((n, width) if dim == 0 else (width, n), device=device)
        return x, *torch.randint(rows, (2, terms), device=device)

    def extras() -> dict[str, Call]:
        """The cost model counts these two apart."""
        out, index = torch.empty(rows, width, device=device), inputs()[1]
        return {"fill": out.zero_, "sort": partial(sort, index, rows)}

    def net(us: dict[str, float]) -> tuple[float, float]:
        # Where these are nearly all of the time, the difference would be noise.
        stock, ours = us["0"] - us["fill"], us["1"] - us["fill"] - us["sort"]
        return max(stock, us["0"] / 10), max(ours, us["1"] / 10)

    name, _ = entries.scatter(kind, *((1, width) if dim == 0 else (width, 1)), is_serial)
    rule = "gather_scatter" if kind == "gather_scatter" else "index_add"
    program = rule, _scatter(kind, dim, rows), inputs, _forward, is_serial
    return Point(name, (width, written), terms * width * 4, *program, extras, net)


def sort(index: Tensor, rows: int) -> Any:
    return torch.ops.fastops._index_to_csr.default(index, rows, False, None)


def _sort_point(terms: int, device: str) -> Point:
    def inputs() -> tuple[Tensor, ...]:
        return (torch.randint(terms // 4, (terms,), device=device),)

    def run(_: object, operands: tuple[Tensor, ...]) -> Call:
        return partial(sort, operands[0], terms // 4)

    return Point("sort", (terms,), terms * 8, "index_add", lambda: None, inputs, run)


def sort_points(device: str) -> list[Point]:
    return [_sort_point(terms, device) for terms in (256, 4096, 65536, 66000, 1 << 20, 1 << 23)]


def points(device: str) -> list[Point]:
    # Only the CPU leaves `scatter_add` to ATen, and only with one thread needs no atomics.
    kinds = [("index_add", False), ("gather_scatter", False)]
    if device == "cpu":
        kinds += [("scatter_add", False), ("index_add", True), ("gather_scatter", True)]
    slices = (0, 1), (0, 4), (0, 16), (0, 128), (1, 4), (1, 256)
    scatters = [
        _scatter_point(kind, dim, width, written, is_serial, device)
        for (kind, is_serial), (dim, width) in itertools.product(kinds, slices)
        for written in RESULT_BYTES[device]
    ]
    return [*_dense_points(device), *scatters, *sort_points(device)]
