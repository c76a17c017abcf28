"""Every operator, as the contract sees it.

A new `Reduction` joins by itself, and is held to its own formula. Any other op needs an entry in
OPS.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import fastops
from fastops._ops.core.registry import OPERATORS
from fastops._ops.core.rows import Reduction

from ..helpers import assert_accurate, row_scale

aten = torch.ops.aten


@dataclass(frozen=True)
class Op:
    name: str
    stock: Callable
    arguments: Callable  # of `draw()`, which gives a random tensor, and the axis
    scale: Callable  # what errors are measured against: of the exact result, arguments and axis
    axis_at: int | None = -1  # the position of the axis among the arguments; None mixes axis 0
    keeps_layout: bool = False  # if not, the result is contiguous
    takes_0d: bool = True
    spell: Callable = lambda *args: args  # adds the arguments that follow from the shapes
    kernels: tuple[str, ...] | None = None  # unless it is one, named after the op
    keywords: dict = field(default_factory=dict)
    is_dense: bool = False  # it runs on the dense driver, though under another kernel's name
    picks: bool = False  # a class, so there must be one

    @property
    def raw(self):
        return getattr(torch.ops.fastops, self.name).default

    def __call__(self, *args):
        return values(getattr(fastops, self.name, self.raw)(*self.spell(*args), **self.keywords))

    def call_raw(self, *args):
        return values(self.raw(*self.spell(*args), **self.keywords))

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


def values(result):
    """Without any winners."""
    return result[0] if isinstance(result, tuple) else result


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


def _uneven_index(n, rows, like):
    """Names some rows several times, and others never."""
    return torch.arange(n, device=like.device).square() % rows


def _spell_index_select(x, dim):
    n = x.size(dim % x.dim()) if x.dim() else 1
    return x, dim, _uneven_index(n + n // 2, n or 1, x)


def _spell_index_select_backward(grad, dim):
    axis = dim % max(grad.dim(), 1)
    n = grad.size(axis) if grad.dim() else 1
    sizes = [n // 2 + 2 if a == axis else size for a, size in enumerate(grad.shape)]
    return grad, sizes, dim, _uneven_index(n, n // 2 + 2, grad)


def _spell_embedding_backward(grad):
    indices = _uneven_index(math.prod(grad.shape[:-1]), 11, grad)
    return grad, indices.view(grad.shape[:-1]), 11


def _spell_gather_scatter(x):
    n = x.size(0)
    src = _uneven_index(3 * n, n or 1, x).flip(0)
    return x, src, _uneven_index(3 * n, n + 2, x), n + 2, (src % 5 - 1.5).to(x.dtype)


def _stock_index_select_backward(grad, sizes, dim, index):
    return grad.new_zeros(sizes).index_add(dim, index, grad)


def _stock_embedding_backward(grad, indices, rows):
    flat = grad.reshape(indices.numel(), grad.size(-1))
    return _stock_index_select_backward(flat, (rows, flat.size(1)), 0, indices.flatten())


def _stock_gather_scatter(x, src, dst, rows, weight):
    messages = x.index_select(0, src) * weight.view(-1, *[1] * (x.dim() - 1))
    return _stock_index_select_backward(messages, (rows, *x.shape[1:]), 0, dst)


def _index_op(name, spell, stock, has_axis, kernels=("_index_to_csr", "_segment_reduce")):
    def scale(exact, args, dim):
        # However small a sum comes out, its partial sums are as large as the norm of its terms.
        spelled = spell(*args)
        squares = map_tensors(
            lambda t: t.double().square() if t.is_floating_point() else t, spelled
        )
        return torch.maximum(stock(*squares).sqrt(), exact.abs()).nan_to_num(0, 0)

    return Op(
        name,
        lambda *args: stock(*spell(*args)),
        lambda draw, dim: (draw(), dim) if has_axis else (draw(),),
        scale,
        axis_at=1 if has_axis else None,
        takes_0d=has_axis,
        spell=spell,
        kernels=kernels,
    )


def _spell_scatter(x, dim):
    n = x.size(dim % x.dim())
    return x, _uneven_index(n, n // 2 + 2, x), dim, n // 2 + 2


def _stock_scatter(x, index, dim, rows):
    sizes = [rows if axis == dim % x.dim() else size for axis, size in enumerate(x.shape)]
    return _stock_index_select_backward(x, sizes, dim, index)


def _stock_extremum(reduce, x, index, dim, rows):
    each = index.view(-1, *[1] * (x.dim() - 1 - dim % x.dim())).expand_as(x)
    zeros = _stock_scatter(torch.zeros_like(x), index, dim, rows)
    return zeros.scatter_reduce(dim, each, x, reduce, include_self=False)


def _stock_scatter_softmax(x, index, dim, rows):
    if x.is_cuda and torch.is_autocast_enabled() and x.itemsize == 2:
        x = x.float()  # as torch's softmax does, where this formula would subtract in 16 bits
    exps = (
        x - _stock_extremum("amax", x.detach(), index, dim, rows).index_select(dim, index)
    ).exp()
    return exps / _stock_scatter(exps, index, dim, rows).index_select(dim, index)


def _grouped(name, stock, kernels=("_index_to_csr", "_segment_reduce")):
    return replace(_index_op(name, _spell_scatter, stock, True, kernels), takes_0d=False)


def _spell_cross_entropy(x):
    classes, rows = (x.size(1), x.shape[:1] + x.shape[2:]) if x.dim() > 1 else (x.size(0), ())
    target = _uneven_index(math.prod(rows), classes, x).view(rows)
    return x, target


def _spell_token_log_probs(x):
    return x, _uneven_index(math.prod(x.shape[:-1]), x.size(-1), x).view(x.shape[:-1])


def _spell_linear_cross_entropy(x):
    # Powers of two, one in each row, make the same logits in whatever order they are summed.
    column = torch.arange(x.size(-1), device=x.device)
    row = torch.arange(7, device=x.device)[:, None]
    matrix = ((row * 5 % (x.size(-1) or 1) == column) * (row % 3 - 1.5).sign() / 2).to(x.dtype)
    return x, matrix, _uneven_index(math.prod(x.shape[:-1]), 7, x).view(x.shape[:-1])


def _spell_linear_divergence(x):
    x, matrix, _ = _spell_linear_cross_entropy(x)
    return x, matrix, x, matrix.flip(0)


def _stock_linear_token_stats(x, matrix, target):
    logits = F.linear(x, matrix).to(torch.promote_types(x.dtype, torch.float32))
    return _stock_token_log_probs(logits, target).contiguous()


def _stock_linear_divergence(*layers):
    wide = torch.promote_types(layers[0].dtype, torch.float32)
    s, q = (F.linear(*layer).to(wide).log_softmax(-1) for layer in (layers[:2], layers[2:]))
    return (q.exp() * (q - s)).sum(-1)


def _stock_cross_entropy(x, target):
    # On a strided 16-bit input, torch's autocast would round the log-probabilities.
    wide = x.float() if torch.is_autocast_enabled(x.device.type) and x.itemsize == 2 else x
    return F.cross_entropy(wide, target, reduction="none")


def _stock_token_log_probs(x, index):
    return x.log_softmax(-1).gather(-1, index.unsqueeze(-1)).squeeze(-1)


def _stock_linear_cross_entropy(x, matrix, target):
    return _stock_cross_entropy(F.linear(x, matrix).view(-1, 7), target.view(-1)).view(target.shape)


def _loss(name, spell, stock, kernel, **traits):
    return Op(
        name,
        lambda x: stock(*spell(x)),
        lambda draw, dim: (draw(),),
        # A small loss is the logarithm of a sum near 1.
        lambda exact, args, dim: exact.abs().nan_to_num(0, 0).clamp(min=1),
        axis_at=None,
        takes_0d=False,
        spell=spell,
        kernels=kernel,
        **traits,
    )


_EACH = {"reduction": "none"}
_OF_HEADS = "_head_stats", "_logit_pass_"
_OF_STATS = "_head_stats", "_linear_stats", "_logit_pass_"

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
    Op(
        "bias_grad",
        _stock_bias_grad,
        _bias_grad_arguments,
        _bias_grad_scale,
        takes_0d=False,
        kernels=("_sum",),
        is_dense=True,
    ),
    _index_op("index_select", _spell_index_select, torch.Tensor.index_select, True, kernels=()),
    _index_op(
        "index_select_backward", _spell_index_select_backward, _stock_index_select_backward, True
    ),
    _index_op("embedding_backward", _spell_embedding_backward, _stock_embedding_backward, False),
    _index_op("gather_scatter", _spell_gather_scatter, _stock_gather_scatter, False),
    _grouped("scatter", _stock_scatter),
    replace(_grouped("scatter_max", partial(_stock_extremum, "amax")), scale=_result_scale),
    replace(_grouped("scatter_min", partial(_stock_extremum, "amin")), scale=_result_scale),
    replace(
        _grouped(
            "scatter_softmax",
            _stock_scatter_softmax,
            ("_index_to_csr", "_segment_reduce", "_edge_map"),
        ),
        scale=_result_scale,
    ),
    _loss(
        "cross_entropy",
        _spell_cross_entropy,
        _stock_cross_entropy,
        ("_cross_entropy_stats",),
        keywords=_EACH,
        picks=True,
    ),
    _loss(
        "token_log_probs",
        _spell_token_log_probs,
        _stock_token_log_probs,
        ("_cross_entropy_stats",),
        picks=True,
    ),
    _loss(
        "linear_cross_entropy",
        _spell_linear_cross_entropy,
        _stock_linear_cross_entropy,
        _OF_HEADS,
        keywords=_EACH,
    ),
    _loss("linear_token_stats", _spell_linear_cross_entropy, _stock_linear_token_stats, _OF_STATS),
    _loss("linear_divergence", _spell_linear_divergence, _stock_linear_divergence, _OF_STATS),
]

REDUCTIONS = [op for op in OPERATORS if isinstance(op, Reduction)]
OPS += [
    Op(
        op.name,
        lambda *args, op=op: op.reference(*op.check(*args)),
        lambda draw, dim: (draw(), [dim], True),
        _input_or_result_scale,
        axis_at=1,
    )
    for op in REDUCTIONS
    if op.name not in [listed.name for listed in OPS]
]


def for_each(ops):
    return pytest.mark.parametrize("op", ops, ids=lambda op: op.name)


every_op = for_each(OPS)
# The others have their thresholds tested in tests/ops.
every_op_of_the_cores = for_each([op for op in OPS if op.kernels is None or op.is_dense])
