"""Adding a bias along an axis, and summing its gradient."""

from typing import Any

import torch
from torch import Tensor

from .arguments import FLOATS, check_int, wrap_dim
from .axes import empty_after_step, empty_in_layout, in_layout, reduce_axes
from .registry import Operator, define_composite, define_kernel

_FAMILY = "bias"


def _check_axis(op: str, name: str, rank: int, dim: int) -> int:
    if rank == 0:
        raise IndexError(f"fastops.{op}: {name} must have an axis for dim {dim}, but is 0-d")
    return wrap_dim(op, dim, rank)


def _along(vector: Tensor, dim: int, rank: int) -> Tensor:
    return vector.view([vector.size(0) if axis == dim else 1 for axis in range(rank)])


class _BiasGrad(Operator):
    widens_under_autocast = True

    def __init__(self) -> None:
        super().__init__("bias_grad(Tensor grad, int dim=-1) -> Tensor")
        self._kernel = define_kernel(
            _FAMILY,
            "_bias_grad(Tensor grad, int along, ScalarType dtype) -> Tensor",
            empty_after_step,
        )
        # For compiled graphs, which may want the sum of 16-bit values in float32.
        define_composite(
            "_bias_grad_as(Tensor grad, int dim, ScalarType dtype) -> Tensor",
            self.run,
            lambda grad, dim, dtype: grad.new_empty(grad.size(dim), dtype=dtype),
        )

    def has_kernel(self, *args: Any) -> bool:
        return args[0].dtype in FLOATS

    def check(self, grad: Tensor, dim: int = -1) -> tuple[Any, ...]:
        return grad, _check_axis(self.name, "grad", grad.dim(), dim)

    def fake(self, *args: Any) -> Tensor:
        grad, dim = args
        return grad.new_empty(grad.size(dim))

    def run(self, grad: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
        others = [axis for axis in range(grad.dim()) if axis != dim]
        return reduce_axes(grad, others, False, dtype or grad.dtype, self._kernel)

    def reference(self, grad: Tensor, dim: int) -> Tensor:
        # To `sum`, no axes would mean all of them.
        return grad[None].sum([axis for axis in range(grad.dim() + 1) if axis != dim + 1])

    def batched(self, grad: Tensor, dim: int = -1) -> Tensor:
        dim = _check_axis(self.name, "grad", grad.dim() - 1, dim) + 1
        return self.op(grad.movedim(dim, 1).flatten(0, 1), 0).view(grad.size(0), grad.size(dim))

    def save(self, ctx: Any, result: Tensor, *args: Any) -> None:
        grad, ctx.dim = args
        ctx.shape = grad.shape

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return (_along(grad, ctx.dim, len(ctx.shape)).expand(ctx.shape),)


class _BiasAdd(Operator):
    def __init__(self) -> None:
        super().__init__("bias_add(Tensor x, Tensor bias, int dim=-1) -> Tensor")
        self._kernel = define_kernel(
            _FAMILY,
            "_bias_add(Tensor x, Tensor bias) -> Tensor",
            lambda x, bias: x.new_empty(x.shape, dtype=bias.dtype),
        )

    def has_kernel(self, *args: Any) -> bool:
        return args[0].dtype in FLOATS and args[1].dtype in FLOATS

    def check(self, x: Tensor, bias: Tensor, dim: int = -1) -> tuple[Any, ...]:
        dim = _check_axis(self.name, "x", x.dim(), dim)
        if bias.dim() != 1 or bias.size(0) != x.size(dim) or bias.device != x.device:
            raise RuntimeError(
                f"fastops.bias_add: bias must have shape [{x.size(dim)}] on {x.device}, as axis "
                f"{dim} of x has, but has {list(bias.shape)} on {bias.device}"
            )
        return x, bias, dim

    def fake(self, *args: Any) -> Tensor:
        return empty_in_layout(args[0], torch.promote_types(args[0].dtype, args[1].dtype))

    def run(self, x: Tensor, bias: Tensor, dim: int) -> Tensor:
        if x.dtype != bias.dtype:
            bias = bias.to(torch.promote_types(x.dtype, bias.dtype))
            x = x.double() if bias.dtype == torch.float64 else x
        if dim == x.dim() - 1 and x.is_contiguous():
            return self._kernel(x, bias)
        return in_layout(lambda _, *both: self._kernel(*both), [], x, _along(bias, dim, x.dim()))

    def reference(self, x: Tensor, bias: Tensor, dim: int) -> Tensor:
        return x + _along(bias, dim, x.dim())

    def batched(self, x: Tensor, bias: Tensor, dim: int = -1) -> Tensor:
        # The batch and the axis together form one axis, with one long bias.
        example, its_bias = (t.new_empty(()).expand(t.shape[1:]) for t in (x, bias))
        dim = self.check(example, its_bias, dim)[2] + 1
        moved = x.movedim(dim, 1)
        return self.op(moved.flatten(0, 1), bias.flatten(), 0).reshape(moved.shape).movedim(1, dim)

    def save(self, ctx: Any, result: Tensor, *args: Any) -> None:
        ctx.dim = args[2]

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, _bias_grad.op(grad, ctx.dim) if ctx.needs_input_grad[2] else None


_bias_grad = _BiasGrad()
_bias_add = _BiasAdd()


def bias_add(input: Tensor, bias: Tensor, dim: int = -1) -> Tensor:
    """`input + bias`, with the vector `bias` along axis `dim`."""
    return _bias_add.dispatch(input, bias, check_int("bias_add", "dim", dim))


def bias_grad(grad: Tensor, dim: int = -1) -> Tensor:
    """The sum of `grad` over every axis but `dim`."""
    return _bias_grad(grad, check_int("bias_grad", "dim", dim))
