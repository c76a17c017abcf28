"""The operators that add a bias along an axis, and that sum its gradient."""

from typing import Any

import torch
from torch import Tensor

from .core.arguments import FLOAT_DTYPES, check_has_axis, wrap_dim
from .core.layout import empty_after_step, empty_in_layout, in_layout, reduce_axes
from .core.registry import Operator, define_composite, define_kernel
from .core.rows import example_of
from .core.sharding import Axes

sum_kernel = define_kernel(
    "bias", "_sum(Tensor x, int dim, ScalarType dtype) -> Tensor", empty_after_step
)
_add_kernel = define_kernel(
    "bias",
    "_bias_add(Tensor x, Tensor bias) -> Tensor",
    lambda x, bias: x.new_empty(x.shape, dtype=bias.dtype),
)


def _along(vector: Tensor, dim: int, rank: int) -> Tensor:
    return vector.view([vector.size(0) if axis == dim else 1 for axis in range(rank)])


class _BiasGrad(Operator):
    widens_under_autocast = True

    def __init__(self) -> None:
        super().__init__("bias_grad(Tensor grad, int dim=-1) -> Tensor")
        # For compiled graphs, which may want the sum of 16-bit values in float32.
        define_composite(
            "_bias_grad_as(Tensor grad, int dim, ScalarType dtype) -> Tensor",
            self.run,
            lambda grad, dim, dtype: grad.new_empty(grad.size(dim), dtype=dtype),
        )

    def has_kernel(self, *args: Any) -> bool:
        return args[0].dtype in FLOAT_DTYPES

    def check(self, grad: Tensor, dim: int) -> tuple[Any, ...]:
        check_has_axis(self.name, "grad", grad, f"for dim {dim}")
        return grad, wrap_dim(self.name, dim, grad.dim())

    def fake(self, grad: Tensor, dim: int) -> Tensor:
        return grad.new_empty(grad.size(dim))

    def run(self, grad: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
        others = [axis for axis in range(grad.dim()) if axis != dim]
        return reduce_axes(grad, others, False, dtype or grad.dtype, sum_kernel)

    def reference(self, grad: Tensor, dim: int) -> Tensor:
        # To `sum`, no axes would mean all of them.
        return grad[None].sum([axis for axis in range(grad.dim() + 1) if axis != dim + 1])

    def batched(self, grad: Tensor, dim: int) -> Tensor:
        dim = self.check(example_of(grad), dim)[1] + 1
        return self.op(grad.movedim(dim, 1).flatten(0, 1), 0).view(grad.size(0), grad.size(dim))

    def axes(self, grad: Tensor, dim: int) -> Axes:
        return {0: range(grad.ndim)}, [dim % grad.ndim]

    def save(self, ctx: Any, result: Tensor, *args: Any) -> None:
        grad, ctx.dim = args
        ctx.shape = grad.shape

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return (_along(grad, ctx.dim, len(ctx.shape)).expand(ctx.shape),)


class _BiasAdd(Operator):
    def __init__(self) -> None:
        super().__init__("bias_add(Tensor x, Tensor bias, int dim=-1) -> Tensor")

    def has_kernel(self, *args: Any) -> bool:
        return args[0].dtype in FLOAT_DTYPES and args[1].dtype in FLOAT_DTYPES

    def check(self, x: Tensor, bias: Tensor, dim: int) -> tuple[Any, ...]:
        check_has_axis(self.name, "x", x, f"for dim {dim}")
        dim = wrap_dim(self.name, dim, x.dim())
        if bias.dim() != 1 or bias.size(0) != x.size(dim) or bias.device != x.device:
            raise RuntimeError(
                f"fastops.bias_add: bias must have shape [{x.size(dim)}] on {x.device}, as axis "
                f"{dim} of x has, but has {list(bias.shape)} on {bias.device}"
            )
        return x, bias, dim

    def fake(self, x: Tensor, bias: Tensor, dim: int) -> Tensor:
        return empty_in_layout(x, torch.promote_types(x.dtype, bias.dtype))

    def run(self, x: Tensor, bias: Tensor, dim: int) -> Tensor:
        if x.dtype != bias.dtype:
            bias = bias.to(torch.promote_types(x.dtype, bias.dtype))
            x = x.double() if bias.dtype == torch.float64 else x
        if dim == x.dim() - 1 and x.is_contiguous():
            return _add_kernel(x, bias)
        return in_layout(lambda _, *both: _add_kernel(*both), [], x, _along(bias, dim, x.dim()))

    def reference(self, x: Tensor, bias: Tensor, dim: int) -> Tensor:
        return x + _along(bias, dim, x.dim())

    def batched(self, x: Tensor, bias: Tensor, dim: int) -> Tensor:
        # The batch and the axis together form one axis, with one long bias.
        dim = self.check(example_of(x), example_of(bias), dim)[2] + 1
        moved = x.movedim(dim, 1)
        return self.op(moved.flatten(0, 1), bias.flatten(), 0).reshape(moved.shape).movedim(1, dim)

    def axes(self, x: Tensor, bias: Tensor, dim: int) -> Axes:
        return {0: range(x.ndim), 1: [dim % x.ndim]}, range(x.ndim)

    def save(self, ctx: Any, result: Tensor, *args: Any) -> None:
        ctx.dim = args[2]

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, _bias_grad.op(grad, ctx.dim) if ctx.needs_input_grad[2] else None


_bias_grad = _BiasGrad()
BIAS_ADD = _BiasAdd()


def bias_add(input: Tensor, bias: Tensor, dim: int = -1) -> Tensor:
    """`input + bias`, with the vector `bias` along axis `dim`.

    Args:
        input: Of any shape but 0-d. The result has its shape and its layout.
        bias: `[input.size(dim)]`, on the same device. The dtypes promote as in `input + bias`.
        dim: The axis that the bias runs along.

    Raises:
        IndexError for `dim`, and RuntimeError for a bias of another shape or device.

    >>> fastops.bias_add(torch.zeros(2, 3), torch.tensor([1.0, 2.0]), dim=0).tolist()
    [[1.0, 1.0, 1.0], [2.0, 2.0, 2.0]]
    """
    return BIAS_ADD(input, bias, dim)


def bias_grad(grad: Tensor, dim: int = -1) -> Tensor:
    """The sum of `grad` over every axis but `dim`, which is the gradient of a bias.

    Args:
        grad: Of any shape but 0-d, and any dtype. A sum of floats has their dtype.
        dim: The axis that is kept. The result is `[grad.size(dim)]`.

    Raises:
        IndexError for `dim`.

    >>> fastops.bias_grad(torch.ones(4, 5, 2))
    tensor([20., 20.])
    """
    return _bias_grad(grad, dim)
