"""Marker ops that a rule leaves before autograd, so that the joint graph shows what stock saves.

A rule may trace its rewrite beside stock's code, and choose once autograd has seen both:

    ours, stock = _fork(x)
    result = _either(rewritten(ours), original(stock), x, trains)

The gradient of `x` is then an `_either` too. Replacing each `_either` by its first argument leaves
the rewritten graph, and by its second leaves exactly stock's.

Where stock's code is a matmul, Inductor would time it on real tensors as large as those that the
rule avoids. There `_reading(gradient, operand)` stands for the matmul of stock's backward.
"""

from typing import Any

import torch
from torch import Tensor

from ..core.registry import define_composite

_either = define_composite(
    "_either(Tensor ours, Tensor stock, Tensor x, bool trains) -> Tensor",
    lambda ours, *_: ours.clone(),
    lambda ours, *_: torch.empty_like(ours),
)
torch.library.register_autograd(_either, lambda ctx, grad: (grad, grad, None, None))

reading = define_composite(
    "_reading(Tensor gradient, Tensor operand) -> Tensor",
    lambda gradient, operand: gradient.clone(),
    lambda gradient, operand: torch.empty_like(gradient),
)


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        ctx.x = x.detach()  # only to name it, so an edit does not matter
        return x.view_as(x), x.view_as(x)

    @staticmethod
    def backward(ctx: Any, ours: Tensor, stock: Tensor) -> Tensor:
        return _either(ours, stock, ctx.x, True)


define_composite("_fork(Tensor(a) x) -> (Tensor(a), Tensor(a))", _Fork.apply)
