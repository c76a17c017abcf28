"""Defines a takeover: how our kernels would do some calls of one of torch's ops."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops.core.arguments import FLOAT_DTYPES
from .cost import Estimate

aten = torch.ops.aten


class Plan(NamedTuple):
    operand: Tensor  # the main one
    estimate: Estimate
    run: Callable[[], Tensor]
    needs_more_memory: bool = False  # than its operand takes


class LeftToTorch(Exception):
    """From `Plan.run`, before it has changed anything, where only this very call is unfit."""


# Takes the op's arguments. It must refuse, and its plan must choose its ops, by their metadata
# alone, since both are remembered. It refuses any call that torch would, so that the error is
# torch's own.
Planner = Callable[..., Plan | None]


class Takeover(NamedTuple):
    op: Any
    switch: str  # as `fastops.disable` takes it
    name: str
    plan: Planner


TAKEOVERS: list[Takeover] = []


def takes_over(op: Any, switch: str, name: str = "") -> Callable[[Planner], Planner]:
    """`op` must also be in the list in gate.cpp."""

    def register(plan: Planner) -> Planner:
        TAKEOVERS.append(Takeover(op, switch, name or switch, plan))
        return plan

    return register


def are_floats(first: Any, *others: Any) -> bool:
    """Of one dtype and device, with an axis and an element each."""
    tensors = first, *others
    if not all(isinstance(t, Tensor) and t.dim() and t.numel() for t in tensors):
        return False
    are_alike = all((t.dtype, t.device) == (first.dtype, first.device) for t in others)
    return are_alike and first.dtype in FLOAT_DTYPES


def has_plain_strides(x: Tensor) -> bool:
    """Contiguous, on axes of size 1 too, whose strides torch may pass on as a memory format."""
    if 1 in x.shape:
        return x.stride() == torch.empty(x.shape, device="meta").stride()
    return x.is_contiguous()


def axis_of(x: Tensor, dim: int) -> int | None:
    return dim % x.dim() if -x.dim() <= dim < x.dim() else None
