"""Every operator, as the contract sees it. A new one joins by an entry in OPS."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F

import fastops

from ..helpers import assert_accurate, row_scale

aten = torch.ops.aten


@dataclass(frozen=True)
class Op:
    name: str
    stock: Callable
    arguments: Callable  # of `draw()`, which gives a random tensor, and the axis
    scale: Callable  # what errors are measured against: of the exact result, arguments and axis
    axis_at: int = -1  # the position of the axis among the arguments
    keeps_layout: bool = False  # if not, the result is contiguous
    takes_0d: bool = True

    @property
    def raw(self):
        return getattr(torch.ops.fastops, self.name).default

    def __call__(self, *args):
        return getattr(fastops, self.name, self.raw)(*args)

    def sample(self, shape, dim, dtype=torch.float32, device="cpu", requires_grad=False):
        args = self.arguments(lambda: 3 * torch.randn(shape, dtype=dtype, device=device), dim)
        return map_tensors(lambda t: t.requires_grad_(requires_grad), args)

    def check(self, args, dim):
        actual = self(*args)
        stock = self.stock(*map_tensors(torch.Tensor.contiguous, args))
        wide = map_tensors(lambda t: t.double().contiguous(), args)
        exact = self.stock(*(torch.float64 if isinstance(a, torch.dtype) else a for a in wide))
        assert actual.dtype == stock.dtype
        if self.keeps_layout:
            assert _significant_strides(actual) == _significant_strides(self.stock(*args))
        else:
            assert actual.is_contiguous()
        assert_accurate(actual, exact, self.scale(exact, args, dim), stock, args[0].numel())
        return actual


def _significant_strides(x):
    return [
        stride for size, stride in zip(x.shape, x.stride(), strict=True) if x.numel() and size > 1
    ]


def map_tensors(function, args):
    return tuple(function(a) if isinstance(a, torch.Tensor) else a for a in args)


def map_inputs(function, args):
    """Only the tensors of the full rank, and so not a bias."""
    return map_tensors(lambda t: function(t) if t.dim() == args[0].dim() else t, args)


def tensors(args):
    return [a for a in args if isinstance(a, torch.Tensor)]


def _backward_arguments(forward):
    def arguments(draw, dim):
        grad = draw()
        return grad, forward(draw(), dim), dim, grad.dtype

    return arguments


def _result_scale(exact, args, dim):
    return row_scale(exact, dim)


def _input_or_result_scale(exact, args, dim):
    return torch.maximum(row_scale(args[0], dim), row_scale(exact, dim))


def _softmax_backward_scale(exact, args, dim):
    grad, output = args[:2]
    return torch.maximum(row_scale(grad * output, dim), row_scale(exact, dim))


def _log_softmax_backward_scale(exact, args, dim):
    grad, output = args[:2]
    # However small the sum of `grad` comes out, its partial sums are as large as its norm.
    spread = output.double().exp() * grad.double().norm(dim=dim, keepdim=True)
    return torch.maximum(row_scale(spread, dim), _input_or_result_scale(exact, args, dim))


def _bias_add_arguments(draw, dim):
    x = draw()
    return x, x.new_empty(x.size(dim)).normal_(), dim


def _bias_grad_arguments(draw, dim):
    """Keeps an end axis other than `dim`, so that `dim` is summed as in the other ops."""
    grad = draw()
    return grad, 0 if dim in (-1, grad.dim() - 1) else -1


def _stock_bias_add(x, bias, dim):
    return x + bias.view(bias.shape + (1,) * (x.dim() - 1 - dim % x.dim()))


def _stock_bias_grad(grad, dim):
    return grad[None].sum([axis for axis in range(grad.dim() + 1) if axis != dim % grad.dim() + 1])


def _bias_grad_scale(exact, args, dim):
    # However small the sum comes out, its partial sums are as large as the norm.
    spread = _stock_bias_grad(args[0].double().square(), args[1]).sqrt()
    return torch.maximum(spread, exact.abs()).nan_to_num(0, 0)


OPS = [
    Op("softmax", torch.softmax, lambda draw, dim: (draw(), dim), _result_scale),
    Op("log_softmax", torch.log_softmax, lambda draw, dim: (draw(), dim), _result_scale),
    Op(
        "logsumexp",
        torch.logsumexp,
        lambda draw, dim: (draw(), [dim], True),
        _input_or_result_scale,
        axis_at=1,
    ),
    Op(
        "softmax_backward",
        aten._softmax_backward_data,
        _backward_arguments(torch.softmax),
        _softmax_backward_scale,
        axis_at=2,
    ),
    Op(
        "log_softmax_backward",
        aten._log_softmax_backward_data,
        _backward_arguments(torch.log_softmax),
        _log_softmax_backward_scale,
        axis_at=2,
    ),
    Op(
        "p_norm",
        torch.linalg.vector_norm,
        lambda draw, dim: (draw(), 2.0, [dim], True),
        _result_scale,
        axis_at=2,
    ),
    Op(
        "normalize",
        F.normalize,
        lambda draw, dim: (draw(), 2.0, dim),
        _result_scale,
        keeps_layout=True,
    ),
    Op(
        "bias_add",
        _stock_bias_add,
        _bias_add_arguments,
        _result_scale,
        keeps_layout=True,
        takes_0d=False,
    ),
    Op("bias_grad", _stock_bias_grad, _bias_grad_arguments, _bias_grad_scale, takes_0d=False),
]

every_op = pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
