"""The operators softmax, log_softmax and logsumexp, and their backward ops."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .core.arguments import HALF_DTYPES, check_divisor, check_float, opmath_dtype, wrap_dim
from .core.layout import along_axes, empty_like_first, reduced_shape
from .core.registry import define_in_place, define_kernel
from .core.rows import Reduction, RowOperator

_FAMILY = "softmax"


def _detached_max(x: Tensor, dims: list[int]) -> Tensor:
    return x.detach().amax(dims, keepdim=True) if x.numel() else x.new_zeros(())


class _SoftmaxBackward(RowOperator):
    def __init__(self, name: str, formula: Callable[[Tensor, Tensor, int], Tensor]) -> None:
        arguments = "Tensor grad, Tensor output, int dim, ScalarType input_dtype, float temperature"
        super().__init__(f"{name}({arguments}=1.0) -> Tensor")
        self._formula = formula
        schema = f"_{name}({arguments}) -> Tensor"
        self._kernel = define_kernel(_FAMILY, schema, self.fake)
        define_in_place(_FAMILY, schema)

    def check(
        self, grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype, temperature: float
    ) -> tuple[Any, ...]:
        if (grad.shape, grad.dtype, grad.device) != (output.shape, output.dtype, output.device):
            first, second = (f"{t.dtype}{list(t.shape)} on {t.device}" for t in (grad, output))
            raise RuntimeError(
                f"fastops.{self.name}: grad and output must agree in dtype, shape and device, "
                f"but are {first} and {second}"
            )
        check_float(self.name, "the dtype of grad", grad.dtype)
        check_float(self.name, "input_dtype", dtype)
        check_divisor(self.name, "temperature", temperature)
        return grad, output, wrap_dim(self.name, dim, grad.dim()), dtype, temperature

    def fake(self, grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype, _: float) -> Tensor:
        return grad.new_empty(grad.shape, dtype=dtype)

    def run(
        self, grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype, temperature: float
    ) -> Tensor:
        if dtype == grad.dtype or (dtype in HALF_DTYPES and grad.dtype == torch.float32):
            return self._kernel(grad, output, dim, dtype, temperature)
        return self._kernel(grad, output, dim, grad.dtype, temperature).to(dtype)

    def reference(
        self, grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype, temperature: float
    ) -> Tensor:
        wide = opmath_dtype(grad.dtype)
        return (
            (self._formula(grad.to(wide), output.to(wide), dim) / temperature)
            .to(dtype)
            .contiguous()
        )


class _Softmax(RowOperator):
    widens_under_autocast = True

    def __init__(self, name: str, backward_formula: Callable[..., Tensor]) -> None:
        super().__init__(
            f"{name}(Tensor x, int dim, ScalarType? dtype=None, float temperature=1.0) -> Tensor"
        )
        self.gradient = _SoftmaxBackward(f"{name}_backward", backward_formula)
        schema = f"_{name}(Tensor x, int dim, ScalarType dtype, float temperature) -> Tensor"
        self.run = define_kernel(_FAMILY, schema, self.fake)
        define_in_place(_FAMILY, schema)

    def check(self, x: Tensor, dim: int, dtype: Any, temperature: float) -> tuple[Any, ...]:
        check_float(self.name, "dtype" if dtype else "the dtype of input x", dtype or x.dtype)
        check_divisor(self.name, "temperature", temperature)
        return x, wrap_dim(self.name, dim, x.dim()), dtype or x.dtype, temperature

    def fake(self, x: Tensor, dim: int, dtype: torch.dtype, temperature: float) -> Tensor:
        return x.new_empty(x.shape, dtype=dtype)

    def reference(self, x: Tensor, dim: int, dtype: torch.dtype, temperature: float) -> Tensor:
        wide = x.to(dtype).to(opmath_dtype(dtype))
        if temperature < 1:  # dividing first could overflow
            wide = wide - _detached_max(wide, [dim])
        return getattr(torch, self.name)(wide / temperature, dim).to(dtype)

    def save(self, ctx: Any, result: Tensor, *args: Any) -> None:
        x, dim, _, temperature = args
        ctx.save_for_backward(result)
        ctx.options = dim, x.dtype, temperature

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return (self.gradient.op(grad, *ctx.saved_tensors, *ctx.options),)


class _LogSumExpGradient(RowOperator):
    """`grad` has the shape of the result under keepdim."""

    fake = staticmethod(empty_like_first)

    def __init__(self) -> None:
        super().__init__("_logsumexp_gradient(Tensor x, Tensor grad, int[] dim) -> Tensor")
        schema = "_logsumexp_backward(Tensor x, Tensor grad, int dim) -> Tensor"
        self._kernel = define_kernel(_FAMILY, schema, empty_like_first)

    def run(self, x: Tensor, grad: Tensor, dims: list[int]) -> Tensor:
        if x.dim() == 0:
            return self._kernel(x[None], grad, 0).resize_(())
        return along_axes(lambda dim, x: self._kernel(x, grad, dim), dims, x)

    def reference(self, x: Tensor, grad: Tensor, dims: list[int]) -> Tensor:
        wide = x.to(opmath_dtype(x.dtype))
        exps = (wide - _detached_max(wide, dims)).exp()
        return (grad * exps / exps.nansum(dims, keepdim=True)).to(x.dtype).contiguous()


class _LogSumExp(Reduction):
    is_composable = True
    widens_under_autocast = True

    def check(self, x: Tensor, dims: list[int], keepdim: bool) -> tuple[Any, ...]:
        if dims in ([], ()) and not keepdim and x.dim():
            raise RuntimeError("fastops.logsumexp: dim must name an axis unless keepdim, but is []")
        is_integer = not (x.is_floating_point() or x.is_complex())
        return super().check(x.to(torch.get_default_dtype()) if is_integer else x, dims, keepdim)

    def formula(self, x: Tensor, dims: list[int]) -> Tensor:
        if x.is_complex():
            return torch.logsumexp(x, dims, True)
        # Written out, because torch's derivative is wrong for large results.
        shift = _detached_max(x.nan_to_num(0, -math.inf, -math.inf), dims).nan_to_num(neginf=0)
        return (x - shift).exp().sum(dims, keepdim=True).log() + shift

    def save(self, ctx: Any, result: Tensor, *args: Any) -> None:
        x, ctx.dims, _ = args
        # The result is saved only so that editing it in place is an error, as in torch.
        ctx.save_for_backward(x, result)

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        x, _ = ctx.saved_tensors
        return (
            _logsumexp_gradient.op(
                x, grad.reshape(reduced_shape(x.shape, ctx.dims, True)), ctx.dims
            ),
        )


SOFTMAX = _Softmax("softmax", lambda g, y, dim: y * (g - (g * y).sum(dim, keepdim=True)))
LOG_SOFTMAX = _Softmax("log_softmax", lambda g, y, dim: g - y.exp() * g.sum(dim, keepdim=True))
LOGSUMEXP = _LogSumExp(_FAMILY, "logsumexp")
_logsumexp_gradient = _LogSumExpGradient()


def softmax(
    input: Tensor, dim: int, dtype: torch.dtype | None = None, temperature: float = 1.0
) -> Tensor:
    """`torch.softmax(input.to(dtype) / temperature, dim)`, without the intermediate tensors.

    Args:
        input: Of any shape, in float16, bfloat16, float32 or float64. Integers need `dtype`.
        dim: The axis along which the result, of the input's shape, sums to 1.
        dtype: That of the result. The input is cast to it, and the gradient is cast back.
        temperature: A number from 1e-30 to 1e30. Divide by a learned one yourself.

    Raises:
        IndexError for `dim`, NotImplementedError for a dtype, and ValueError for `temperature`.

    >>> fastops.softmax(torch.tensor([0.0, 1.0]), 0, temperature=0.5)
    tensor([0.1192, 0.8808])
    """
    return SOFTMAX(input, dim, dtype, temperature)


def log_softmax(
    input: Tensor, dim: int, dtype: torch.dtype | None = None, temperature: float = 1.0
) -> Tensor:
    """`torch.log_softmax(input.to(dtype) / temperature, dim)`, without the intermediate tensors.

    Args:
        input: Of any shape, in float16, bfloat16, float32 or float64. Integers need `dtype`.
        dim: The axis of classes. The result has the input's shape.
        dtype: That of the result. The input is cast to it, and the gradient is cast back.
        temperature: A number from 1e-30 to 1e30. Divide by a learned one yourself.

    Raises:
        IndexError for `dim`, NotImplementedError for a dtype, and ValueError for `temperature`.

    >>> fastops.log_softmax(torch.tensor([0.0, 200.0, 1.0]), 0)
    tensor([-200.,    0., -199.])
    """
    return LOG_SOFTMAX(input, dim, dtype, temperature)


def logsumexp(input: Tensor, dim: int | Sequence[int], keepdim: bool = False) -> Tensor:
    """`torch.logsumexp(input, dim, keepdim)`, in one pass over the input.

    Args:
        input: Of any shape. The result has its dtype, or the default dtype for integers.
        dim: One axis or several. `[]` means all, and needs `keepdim` as in torch.
        keepdim: Whether the result keeps those axes, with size 1.

    Raises:
        IndexError for an axis out of range, and RuntimeError for one that repeats.

    >>> fastops.logsumexp(torch.zeros(2, 3), 1)
    tensor([1.0986, 1.0986])
    """
    return LOGSUMEXP(input, dim, keepdim)
