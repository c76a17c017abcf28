"""Runs one side of `compare`: a user's function and its backward."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._compat import pytree
from .dry_run import DryRun
from .profiling import Footprint, footprint


def _tensors_in(result: Any) -> Iterator[Tensor]:
    for item in pytree.tree_leaves(result):
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, float):
            yield torch.tensor(item, dtype=torch.float64)
        elif dataclasses.is_dataclass(item):
            yield from _tensors_in([getattr(item, f.name) for f in dataclasses.fields(item)])


def _on_host(tensor: Any) -> Tensor:
    local = tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor  # of a DTensor
    return local.detach().to_dense().to("cpu", copy=True)


class Step:
    """Call `results` first, which compiles it."""

    def __init__(self, run: DryRun, with_rules: bool) -> None:
        self._run, self.switch = run, partial(run.switch, with_rules)
        self._forward = run.variant(with_rules)
        self._trained: list[Tensor] = []
        self._runs_its_own_backward = False
        self._grad_outputs: dict[int, Tensor] = {}

    def __call__(self) -> None:
        _clear_gradients(self._trained)
        self._backward([*_tensors_in(self._forward())])

    def results(self) -> tuple[list[Tensor], list[Tensor | None]]:
        """The outputs, and a gradient for each leaf, from the state in which the run began."""
        leaves = self._run.leaves
        self.switch()
        self._run.rewind()
        _clear_gradients(leaves)
        with _catching_gradients(leaves) as caught:
            outputs = [*_tensors_in(self._forward())]
            values = [*map(_on_host, outputs)]
            self._runs_its_own_backward = bool(caught) or any(t.grad is not None for t in leaves)
            self._backward(outputs)
        self._trained = [leaf for leaf in leaves if leaf.grad is not None]
        # FSDP2 assigns its gradients, past the hooks.
        stored = {
            i: _on_host(t.grad)
            for i, t in enumerate(leaves)
            if i not in caught and t.grad is not None
        }
        return values, [*map((caught | stored).get, range(len(leaves)))]

    def footprint(self) -> Footprint:
        self.switch()
        _clear_gradients(self._trained)
        return footprint(self)

    def _backward(self, outputs: list[Tensor]) -> None:
        roots = [t for t in outputs if t.requires_grad]
        if roots and not self._runs_its_own_backward:
            # A loss alone, if there is one. Otherwise not ones, which a softmax would cancel.
            roots = [t for t in roots if t.dim() == 0] or roots
            torch.autograd.backward(
                roots, [*itertools.starmap(self._gradient_of, enumerate(roots))]
            )

    def _gradient_of(self, position: int, root: Tensor) -> Tensor:
        if position not in self._grad_outputs or self._grad_outputs[position].shape != root.shape:
            self._grad_outputs[position] = (torch.randn_like if root.dim() else torch.ones_like)(
                root
            )
        return self._grad_outputs[position]


def _clear_gradients(leaves: list[Tensor]) -> None:
    for leaf in leaves:
        leaf.grad = None


@contextlib.contextmanager
def _catching_gradients(leaves: list[Tensor]) -> Iterator[dict[int, Tensor]]:
    """By position. A training step may clear them, and `autograd.grad` never stores them."""
    caught: dict[int, Tensor] = {}

    @torch.compiler.disable
    def catch(position: int, grad: Tensor | None) -> None:
        if grad is not None:
            caught[position] = _on_host(grad) + caught.get(position, 0)

    with contextlib.ExitStack() as hooks:
        for position, leaf in enumerate(leaves):
            if leaf.requires_grad and not torch.nn.parameter.is_lazy(leaf):
                hooks.enter_context(leaf.register_hook(partial(catch, position)))
        yield caught
