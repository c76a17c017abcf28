"""The autograd nodes of lazy logits: their layer, each step after it, and a loss.

The nodes are where stock's would be, so hooks, DDP and FSDP find what they expect. Each takes a
`Deferred` gradient and passes one on, or takes a real one and does what stock's node would. Under
`create_graph` all gradients are real.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .tensor import Deferred, is_unread, values_of

# Copies of the layer's input, weight and bias. They are the leaves of a fused loss's own graph.
Layer = Sequence[Any]


@dataclass
class Call:
    """One call of the layer."""

    give_up: Callable[[str], None]  # which takes the cause
    trains: bool
    spare_rows: int  # that no fused loss has taken
    cause: str | None = None  # the first for which the logits were needed

    def note(self, cause: str) -> None:
        """If it trains, only the backward shows whether the loss needed them."""
        if not self.trains:
            self.give_up(cause)
        elif torch.is_grad_enabled():
            self.cause = self.cause or cause


@dataclass(frozen=True)
class Recipe:
    """How stock makes some logits. It holds no data, so a node frees all when it has run."""

    call: Call
    like: Tensor  # on the meta device
    steps: tuple[Callable[[Tensor], Tensor], ...] = ()

    def compute(self, layer: Layer) -> Tensor:
        with torch.no_grad(), torch.autocast(layer[0].device.type, enabled=False):
            logits = F.linear(*layer)
            for step in self.steps:
                logits = step(logits)
        return logits

    def pull_back(
        self, layer: Layer, function: Callable[[Tensor], Any], grads: Any, anchor: Any = None
    ) -> Tensor:
        """The gradient of these logits, given those of some function of them."""
        creates_graph = anchor is not None and torch.is_grad_enabled()
        # This turns autograd on even below it, where an op may ask for the gradient's values.
        with torch.inference_mode(False):
            logits = self.compute(layer)
            logits = Linked.apply(anchor, logits) if creates_graph else logits.requires_grad_()
            results = function(logits)
            results = results if isinstance(results, tuple) else (results,)
            grads = [*map(values_of, grads)]
            return torch.autograd.grad(results, logits, grads, create_graph=creates_graph)[0]

    def deferred(
        self, layer: Layer, function: Any, grads: Any, of_layer: Sequence[Any]
    ) -> Deferred:
        return Deferred.of(
            self.like,
            layer[0].device,
            lambda: self.pull_back(layer, function, grads),
            self.call,
            of_layer,
        )


class OfLayer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Callable[[], Tensor], call: Call, x: Tensor, weight: Tensor, _: Any
    ) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(
            x if weight.requires_grad else None, weight if x.requires_grad else None
        )
        ctx.set_materialize_grads(False)
        return logits()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        (x, weight), needs_grad = ctx.saved_tensors, ctx.needs_input_grad[2:]
        if grad is None or is_unread(grad, ctx.call):
            return None, None, *([None] * 3 if grad is None else grad.of_layer)
        if torch.is_grad_enabled():
            ctx.call.note("the backward runs with `create_graph`")
        ctx.call.give_up(ctx.call.cause or "a hook or an autograd function reads them")
        rows = (grad := values_of(grad)).reshape(-1, grad.size(-1))
        formulas = (
            lambda: grad @ weight,
            lambda: rows.T @ x.reshape(len(rows), -1),
            lambda: rows.sum(0),
        )
        gradients = (f() if needs else None for f, needs in zip(formulas, needs_grad, strict=True))
        return None, None, *gradients


class OfStep(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Callable[[], Tensor], before: Recipe, step: Any, layer: Layer, anchor: Any
    ) -> Tensor:
        ctx.before, ctx.step, ctx.anchor = before, step, anchor
        ctx.save_for_backward(*layer)
        ctx.set_materialize_grads(False)
        return logits()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        if grad is None:
            gradient = None
        elif is_unread(grad, ctx.before.call):
            gradient = ctx.before.deferred(ctx.saved_tensors, ctx.step, [grad], grad.of_layer)
        else:
            gradient = ctx.before.pull_back(ctx.saved_tensors, ctx.step, [grad], ctx.anchor)
        return None, None, None, None, gradient


class OfLoss(torch.autograd.Function):
    """`results` are a fused op's, of the layer's copies. `function` gives the same from logits."""

    @staticmethod
    def forward(
        ctx: Any,
        results: Sequence[Tensor],
        recipe: Recipe,
        function: Any,
        layer: Layer,
        anchor: Any,
    ) -> Any:
        ctx.recipe, ctx.function, ctx.anchor = recipe, function, anchor
        ctx.save_for_backward(*layer, *results)
        return tuple(result.detach().clone() for result in results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        layer, results = (saved := ctx.saved_tensors)[:3], saved[3:]
        if torch.is_grad_enabled():
            gradient = ctx.recipe.pull_back(layer, ctx.function, grads, ctx.anchor)
            return None, None, None, None, gradient
        leaves = [t for t in layer if t is not None and t.requires_grad]
        # The inner graph goes with this node's saved tensors.
        found = iter(torch.autograd.grad(results, leaves, grads, retain_graph=True))
        of_layer = [next(found) if t is not None and t.requires_grad else None for t in layer]
        gradient = ctx.recipe.deferred(layer, ctx.function, grads, of_layer)
        return None, None, None, None, gradient


class Linked(torch.autograd.Function):
    """A plain tensor with these values, whose gradient goes to `logits`."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, values: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class Anchor(Linked):
    """It has their place in the graph and no memory, so a node can keep it for `create_graph`."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, *_: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        strides = [0] * logits.dim()
        return torch.empty_strided(logits.shape, strides, dtype=logits.dtype, device=logits.device)
