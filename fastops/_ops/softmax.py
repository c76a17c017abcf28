"""softmax, log_softmax and logsumexp, and their backward ops."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .arguments import (
    HALVES,
    as_dims,
    as_dtype,
    check_alike,
    check_divisor,
    check_float,
    check_int,
    check_number,
    math_dtype,
    wrap_dim,
    wrap_dims,
)
from .axes import along_axes, empty_after_step, reduce_axes, reduced_shape
from .registry import Operator, define_kernel

_FAMILY = "softmax"


class _SoftmaxBackward(Operator):
    def __init__(self, name: str, formula: Callable[[Tensor, Tensor, int], Tensor]) -> None:
        arguments = "Tensor grad, Tensor output, int dim, ScalarType input_dtype, float temperature"
        super().__init__(f"{name}({arguments}=1.0) -> Tensor")
        self._formula = formula
        self._kernel = define_kernel(
            _FAMILY,
            f"_{name}({arguments}) -> Tensor",
            lambda grad, output, dim, dtype, temperature: grad.new_empty(grad.shape, dtype=dtype),
        )

    def check(
        self,
        grad: Tensor,
        output: Tensor,
        dim: int,
        input_dtype: torch.dtype,
        temperature: float = 1.0,
    ) -> tuple[Any, ...]:
        check_alike(self.name, "grad and output", grad, output)
        check_float(self.name, "the dtype of grad", grad.dtype)
        check_float(self.name, "input_dtype", input_dtype)
        check_divisor(self.name, "temperature", temperature)
        return grad, output, wrap_dim(self.name, dim, grad.dim()), input_dtype, temperature

    def run(
        self, grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype, temperature: float
    ) -> Tensor:
        if input_dtype == grad.dtype or (input_dtype in HALVES and grad.dtype == torch.float32):
            return self._kernel(grad, output, dim, input_dtype, temperature)
        return self._kernel(grad, output, dim, grad.dtype, temperature).to(input_dtype)

    def reference(
        self, grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype, temperature: float
    ) -> Tensor:
        dtype = math_dtype(grad.dtype)
        result = self._formula(grad.to(dtype), output.to(dtype), dim) / temperature
        return result.to(input_dtype).contiguous()

    def batched(self, grad: Tensor, output: Tensor, *options: Any) -> Tensor:
        return _call_batched(self, (grad, output), *options)


class _Softmax(Operator):
    def __init__(
        self,
        name: str,
        formula: Callable[[Tensor, int], Tensor],
        backward_formula: Callable[[Tensor, Tensor, int], Tensor],
    ) -> None:
        super().__init__(
            f"{name}(Tensor x, int dim, ScalarType? dtype=None, float temperature=1.0) -> Tensor"
        )
        self._formula = formula
        self._backward = _SoftmaxBackward(f"{name}_backward", backward_formula).op
        self.run = define_kernel(
            _FAMILY,
            f"_{name}(Tensor x, int dim, ScalarType dtype, float temperature) -> Tensor",
            lambda x, dim, dtype, temperature: x.new_empty(x.shape, dtype=dtype),
        )

    def check(
        self, x: Tensor, dim: int, dtype: torch.dtype | None = None, temperature: float = 1.0
    ) -> tuple[Any, ...]:
        check_float(self.name, "dtype" if dtype else "the dtype of input x", dtype or x.dtype)
        check_divisor(self.name, "temperature", temperature)
        return x, wrap_dim(self.name, dim, x.dim()), dtype or x.dtype, temperature

    def reference(self, x: Tensor, dim: int, dtype: torch.dtype, temperature: float) -> Tensor:
        wide = x.to(dtype).to(math_dtype(dtype))
        if temperature < 1:  # dividing first could overflow
            wide = wide - _peak(wide, [dim])
        return self._formula(wide / temperature, dim).to(dtype)

    def batched(self, x: Tensor, *options: Any) -> Tensor:
        return _call_batched(self, (x,), *options)

    def autocast(
        self, x: Tensor, dim: int, dtype: torch.dtype | None = None, temperature: float = 1.0
    ) -> tuple[Any, ...]:
        return x, dim, dtype or math_dtype(x.dtype), temperature

    def save(self, ctx: Any, result: Tensor, *args: Any) -> None:
        x, dim, _, temperature = args
        ctx.save_for_backward(result)
        ctx.options = dim, x.dtype, temperature

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return (self._backward(grad, *ctx.saved_tensors, *ctx.options),)


def _call_batched(op: Operator, tensors: Sequence[Tensor], dim: int, *options: Any) -> Tensor:
    shape = tensors[0].shape
    dim = wrap_dim(op.name, dim, len(shape) - 1) + 1
    # The extra axis gives 0-d examples one to work along.
    return op.op(*(t.unsqueeze(-1) for t in tensors), dim, *options).view(shape)


def _peak(x: Tensor, dims: list[int]) -> Tensor:
    return x.detach().amax(dims, keepdim=True) if x.numel() else x.new_zeros(())


class _LogSumExpBackward(Operator):
    """`grad` has the shape of the result under keepdim."""

    def __init__(self) -> None:
        super().__init__("_logsumexp_backward(Tensor grad, Tensor x, int[] dim) -> Tensor")
        self._kernel = define_kernel(
            _FAMILY,
            "_weighted_softmax(Tensor x, Tensor weight, int dim) -> Tensor",
            lambda x, weight, dim: x.new_empty(x.shape),
        )

    def check(self, grad: Tensor, x: Tensor, dims: list[int]) -> tuple[Any, ...]:
        return grad, x, dims

    def fake(self, *args: Any) -> Tensor:
        return args[1].new_empty(args[1].shape)

    def run(self, grad: Tensor, x: Tensor, dims: list[int]) -> Tensor:
        if x.dim() == 0:
            return self._kernel(x[None], grad, 0).resize_(())
        return along_axes(lambda dim, x: self._kernel(x, grad, dim), dims, x)

    def reference(self, grad: Tensor, x: Tensor, dims: list[int]) -> Tensor:
        wide = x.to(math_dtype(x.dtype))
        terms = (wide - _peak(wide, dims)).exp()
        return (grad * terms / terms.nansum(dims, keepdim=True)).to(x.dtype).contiguous()

    def batched(self, grad: Tensor, x: Tensor, dims: list[int]) -> Tensor:
        return self.op(grad.unsqueeze(-1), x.unsqueeze(-1), [d + 1 for d in dims]).view(x.shape)


class _LogSumExp(Operator):
    widens_under_autocast = True

    def __init__(self) -> None:
        super().__init__("logsumexp(Tensor x, int[1] dim, bool keepdim=False) -> Tensor")
        self._backward = _LogSumExpBackward().op
        self._kernel = define_kernel(
            _FAMILY,
            "_logsumexp(Tensor x, int dim, ScalarType dtype) -> Tensor",
            empty_after_step,
        )

    def check(self, x: Tensor, dims: list[int], keepdim: bool = False) -> tuple[Any, ...]:
        if x.is_floating_point():
            check_float(self.name, "the dtype of input x", x.dtype)
        return x, self._check_dims(dims, keepdim, x.dim()), keepdim

    def _check_dims(self, dims: list[int], keepdim: bool, rank: int) -> list[int]:
        if not dims and not keepdim and rank:
            raise RuntimeError("fastops.logsumexp: dim must name an axis unless keepdim, but is []")
        return wrap_dims(self.name, dims, rank)

    def fake(self, *args: Any) -> Tensor:
        x, dims, keepdim = args
        return x.new_empty(reduced_shape(x.shape, dims, keepdim), dtype=torch.result_type(x, 1.0))

    def run(self, x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
        if not x.is_floating_point():
            x = x.to(torch.get_default_dtype())
        return reduce_axes(x, dims, keepdim, x.dtype, self._kernel)

    def reference(self, x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
        if not x.is_floating_point():
            return torch.logsumexp(x, dims, keepdim).contiguous()
        # Written out, because torch's derivative is wrong for large results.
        wide = x.to(math_dtype(x.dtype))
        peak = _peak(wide.nan_to_num(0, -math.inf, -math.inf), dims).nan_to_num(neginf=0)
        result = (wide - peak).exp().sum(dims, keepdim=True).log() + peak
        return result.to(x.dtype).reshape(reduced_shape(x.shape, dims, keepdim)).contiguous()

    def batched(self, x: Tensor, dims: list[int], keepdim: bool = False) -> Tensor:
        dims = [dim + 1 for dim in self._check_dims(dims, keepdim, x.dim() - 1)]
        return self.op(x.unsqueeze(-1), dims, True).view(reduced_shape(x.shape, dims, keepdim))

    def save(self, ctx: Any, result: Tensor, *args: Any) -> None:
        x, ctx.dims, _ = args
        # The result is saved only so that editing it in place is an error, as in torch.
        ctx.save_for_backward(x, result)

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        x, _ = ctx.saved_tensors
        return (self._backward(grad.reshape(reduced_shape(x.shape, ctx.dims, True)), x, ctx.dims),)


_softmax = _Softmax(
    "softmax", torch.softmax, lambda g, y, dim: y * (g - (g * y).sum(dim, keepdim=True))
)
_log_softmax = _Softmax(
    "log_softmax", torch.log_softmax, lambda g, y, dim: g - y.exp() * g.sum(dim, keepdim=True)
)
_logsumexp = _LogSumExp()


def _options(op: str, dim: int, dtype: torch.dtype | None, temperature: float) -> tuple[Any, ...]:
    temperature = check_number(op, "temperature", temperature)
    return check_int(op, "dim", dim), as_dtype(op, dtype), temperature


def softmax(
    input: Tensor, dim: int, dtype: torch.dtype | None = None, temperature: float = 1.0
) -> Tensor:
    """`torch.softmax(input.to(dtype) / temperature, dim)`, without the intermediate tensors."""
    return _softmax(input, *_options("softmax", dim, dtype, temperature))


def log_softmax(
    input: Tensor, dim: int, dtype: torch.dtype | None = None, temperature: float = 1.0
) -> Tensor:
    """`torch.log_softmax(input.to(dtype) / temperature, dim)`, without the intermediate tensors."""
    return _log_softmax(input, *_options("log_softmax", dim, dtype, temperature))


def logsumexp(input: Tensor, dim: int | Sequence[int], keepdim: bool = False) -> Tensor:
    """`torch.logsumexp(input, dim, keepdim)`, in one pass over `input`."""
    return _logsumexp(input, as_dims("logsumexp", dim), keepdim)
