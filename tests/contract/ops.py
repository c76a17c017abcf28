"""Every operator, as the contract sees it. A new one joins by an entry in OPS."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

import fastops

from ..helpers import assert_accurate, row_scale

aten = torch.ops.aten


@dataclass(frozen=True)
class Op:
    name: str
    stock: Callable
    arguments: Callable  # of `draw()`, which gives a random tensor, and the axis
    scale: Callable  # what errors are measured against: of the exact result, arguments and axis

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
        assert actual.is_contiguous()
        assert_accurate(actual, exact, self.scale(exact, args, dim), stock)
        return actual


def map_tensors(function, args):
    return tuple(function(a) if isinstance(a, torch.Tensor) else a for a in args)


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


OPS = [
    Op("softmax", torch.softmax, lambda draw, dim: (draw(), dim), _result_scale),
    Op("log_softmax", torch.log_softmax, lambda draw, dim: (draw(), dim), _result_scale),
    Op(
        "logsumexp",
        torch.logsumexp,
        lambda draw, dim: (draw(), [dim], True),
        _input_or_result_scale,
    ),
    Op(
        "softmax_backward",
        aten._softmax_backward_data,
        _backward_arguments(torch.softmax),
        _softmax_backward_scale,
    ),
    Op(
        "log_softmax_backward",
        aten._log_softmax_backward_data,
        _backward_arguments(torch.log_softmax),
        _log_softmax_backward_scale,
    ),
]

every_op = pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
