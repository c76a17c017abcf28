"""The operator gather_scatter, which passes messages without ever storing them."""

import math
from typing import Any

import torch
from torch import Tensor

from ..core import arguments
from ..core.arguments import FLOAT_DTYPES, guard_or_false, opmath_dtype, shapes_differ
from ..core.registry import Operator, define_kernel
from ..core.sharding import Axes
from . import segment
from .segment import as_vector, check_index, map_batch, naming_bad_indices, resized


def _head_axes(weight: Tensor) -> int:
    """How many axes `weight` varies along after its first, without the size-1 axes at its end."""
    sizes = list(weight.shape[1:])
    while sizes and guard_or_false(sizes[-1] == 1):
        sizes.pop()
    return len(sizes)


def _by_heads(x: Tensor, axes: int) -> Tensor:
    return x.reshape(x.size(0), math.prod(x.shape[1 : axes + 1]), math.prod(x.shape[axes + 1 :]))


class _EdgeDot(Operator):
    """`(a[a_index] * b[b_index]).sum(2)`, for `a` and `b` of rows by heads by columns."""

    def __init__(self) -> None:
        schema = "(Tensor a, Tensor a_index, Tensor b, Tensor b_index) -> Tensor"
        super().__init__(f"_edge_weight_gradient{schema}")
        self.run = define_kernel("index", f"_edge_dot{schema}", self.fake)

    def fake(self, *args: Any) -> Tensor:
        return args[0].new_empty(args[1].size(0), args[0].size(1))

    def reference(self, a: Tensor, a_index: Tensor, b: Tensor, b_index: Tensor) -> Tensor:
        wide = opmath_dtype(a.dtype)
        return (a.to(wide)[a_index] * b.to(wide)[b_index]).sum(2).to(a.dtype)

    def batched(self, a: Tensor, a_index: Tensor, b: Tensor, b_index: Tensor) -> Tensor:
        def shared(a_index: Tensor, b_index: Tensor) -> Tensor:
            wide_a, wide_b = (t.movedim(0, 1).flatten(1, 2) for t in (a, b))
            dots = self.op(wide_a, a_index, wide_b, b_index)
            return dots.unflatten(1, (a.size(0), a.size(2))).movedim(1, 0)

        def each(i: int) -> Tensor:
            return self.op(a[i], a_index[i], b[i], b_index[i])

        return map_batch(shared, each, a_index, b_index)

    def axes(self, *args: Any) -> Axes:
        return {1: ["edges"], 3: ["edges"]}, ["edges", None]

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, a_index, b, b_index = ctx.saved_tensors
        for_a = _gather_scatter.op(b, b_index, a_index, a.size(0), grad)
        return for_a, None, _gather_scatter.op(a, a_index, b_index, b.size(0), grad)


class _GatherScatter(Operator):
    def __init__(self) -> None:
        super().__init__(
            "gather_scatter(Tensor x, Tensor src, Tensor dst, SymInt num_rows, "
            "Tensor? weight=None) -> Tensor"
        )
        self._edge_dot = _EdgeDot().op

    def has_kernel(self, *args: Any) -> bool:
        return all(t is None or t.dtype in FLOAT_DTYPES for t in (args[0], *args[4:]))

    def check(
        self, x: Tensor, src: Tensor, dst: Tensor, rows: int, weight: Tensor | None
    ) -> tuple[Any, ...]:
        arguments.check_has_axis(self.name, "x", x, "of rows")
        check_index(self.name, "src", src, x.device, vector=True)
        check_index(self.name, "dst", dst, x.device, vector=True)
        arguments.check_size(self.name, "num_rows", rows)
        if guard_or_false(src.numel() != dst.numel()):
            raise RuntimeError(
                f"fastops.gather_scatter: src and dst must be as long as each other, but hold "
                f"{src.numel()} and {dst.numel()} indices"
            )
        if weight is not None:
            per_edge = resized(x, 0, src.numel())
            axes = _head_axes(weight) + 1
            fits = weight.dim() <= x.dim() and not shapes_differ(
                weight.shape[:axes], per_edge[:axes]
            )
            if not fits or weight.device != x.device:
                raise RuntimeError(
                    f"fastops.gather_scatter: weight must have shape {per_edge[:1]}, or more of "
                    f"{per_edge}, on {x.device}, but has {list(weight.shape)} on {weight.device}"
                )
        return x, src, dst, rows, weight

    def _dtype(self, x: Tensor, weight: Tensor | None) -> torch.dtype:
        return x.dtype if weight is None else torch.promote_types(x.dtype, weight.dtype)

    def fake(self, x: Tensor, src: Tensor, dst: Tensor, rows: int, weight: Tensor | None) -> Tensor:
        return x.new_empty(resized(x, 0, rows), dtype=self._dtype(x, weight))

    def run(self, x: Tensor, src: Tensor, dst: Tensor, rows: int, weight: Tensor | None) -> Tensor:
        operands, program = [x], "gather 0 0"
        if weight is not None:
            heads = weight.view(*weight.shape, *[1] * (x.dim() - weight.dim()))
            operands, program = [x, heads.expand(-1, *x.shape[1:])], f"{program};edge 1;mul 0 1"
        csr = segment.index_to_csr(as_vector(dst), rows, False, None)
        rest = "sum", self._dtype(x, weight), None
        return segment.segment_reduce(operands, [as_vector(src)], program, 0, *csr, *rest)

    def reference(
        self, x: Tensor, src: Tensor, dst: Tensor, rows: int, weight: Tensor | None
    ) -> Tensor:
        dtype = self._dtype(x, weight)
        with naming_bad_indices((src, x.size(0)), (dst, rows)):
            messages = x.to(opmath_dtype(dtype)).index_select(0, src)
            if weight is not None:
                messages = messages * weight.reshape(*weight.shape, *[1] * (x.dim() - weight.dim()))
            return messages.new_zeros(resized(x, 0, rows)).index_add(0, dst, messages).to(dtype)

    def batched(
        self, x: Tensor, src: Tensor, dst: Tensor, rows: int, weight: Tensor | None
    ) -> Tensor:
        if weight is not None and weight.dim() == 1:
            raise RuntimeError("fastops.gather_scatter: weight must have an axis of edges")

        def shared(src: Tensor, dst: Tensor) -> Tensor:
            # The examples become heads.
            heads = None if weight is None else weight.movedim(0, 1)
            return self.op(x.movedim(0, 1), src, dst, rows, heads).movedim(1, 0)

        def each(i: int) -> Tensor:
            return self.op(x[i], src[i], dst[i], rows, None if weight is None else weight[i])

        return map_batch(shared, each, src, dst)

    def axes(self, x: Tensor, *args: Any) -> Axes:
        return {1: ["edges"], 2: ["edges"], 4: ["edges"]}, [None] * x.ndim

    def save(self, ctx: Any, result: Tensor, *args: Any) -> None:
        x, src, dst, _, weight = args
        ctx.rows = x.size(0)
        ctx.save_for_backward(
            x if weight is not None and weight.requires_grad else None, src, dst, weight
        )

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, src, dst, weight = ctx.saved_tensors
        for_x = for_weight = None
        if ctx.needs_input_grad[1]:
            for_x = self.op(grad, dst, src, ctx.rows, weight)
        if x is not None:
            a, b = (_by_heads(t, _head_axes(weight)) for t in (grad, x.to(grad.dtype)))
            for_weight = self._edge_dot(a, as_vector(dst), b, as_vector(src)).view(weight.shape)
        return for_x, None, None, None, for_weight


_gather_scatter = _GatherScatter()


def gather_scatter(
    x: Tensor, src: Tensor, dst: Tensor, num_rows: int, weight: Tensor | None = None
) -> Tensor:
    """`out[dst[e]] += weight[e] * x[src[e]]` for each edge e, starting from zeros.

    Args:
        x: `[nodes, ...]`, in any dtype.
        src, dst: int32 or int64 vectors of one length, on the same device, with no negative value.
        num_rows: The result is `[num_rows, ...]`.
        weight: `[edges]`, or `[edges, heads]` for an `x` of `[nodes, heads, ...]`; trailing axes of
            size 1 are allowed. It has a gradient, and its dtype promotes with that of `x`.

    Raises:
        IndexError as `index_select` does, and RuntimeError for shapes that do not agree.

    >>> src, dst = torch.tensor([0, 1, 1]), torch.tensor([1, 0, 1])
    >>> fastops.gather_scatter(torch.tensor([1.0, 10.0]), src, dst, 2)
    tensor([10., 11.])
    """
    return _gather_scatter(x, src, dst, num_rows, weight)
