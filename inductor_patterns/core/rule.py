"""Defines a rule: rewrites, each with patterns and a function that proposes a replacement."""

import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.fx import Node

from . import nodes
from .compat import MULTIPLE, CallFunction, CallFunctionVarArgs, KeywordArg, Match, PatternExpr
from .cost import Estimate
from .reasons import Reason

# A pattern for one call. Users are counted once, over the whole match, by `nodes.check_sealed`.
op = functools.partial(CallFunction, _users=MULTIPLE)


def any_call(*targets: Any) -> list[PatternExpr]:
    return [CallFunctionVarArgs(target, MULTIPLE) for target in targets]


def reductions(reduce: Any, operand: PatternExpr) -> Iterator[PatternExpr]:
    """Over `dims`, with and without keepdim."""
    yield op(reduce, operand, KeywordArg("dims"))
    yield op(reduce, operand, KeywordArg("dims"), KeywordArg("keepdim"))


class Stage(enum.Enum):
    PRE_GRAD = "as the user wrote it; a rewrite here changes the backward too"
    JOINT = "forward and backward in ATen ops, after attention fusion and before partitioning"
    SPLIT = "the forward or the backward alone, once the partitioner has chosen what to save"


@dataclass(frozen=True)
class Proposal:
    """A legal rewrite of one match."""

    operand: Tensor  # a fake tensor, for the log
    apply: Callable[[], object]
    cost: Estimate | Reason | None = None  # or why it cannot pay; None if there is nothing to weigh
    reads: Node | None = None  # the kernel's first operand, by which memory may veto it
    # Where stock's result is wrong, the rewrite without kernels that is made if this one is not.
    # It is told whether it may guard on sizes.
    required: Callable[[bool], object] | None = None
    is_reported: bool = True  # if not, another match tells that the rule fired
    unsorted: "Proposal | None" = None  # for a step that has no memory for sorted indices


def replacing(
    result: Node,
    build: Callable[[nodes.Call], Node],
    operand: Node,
    cost: Estimate | Reason | None = None,
) -> Proposal:
    """Proposes to replace `result` by `build(call)`, where `call(op, *args)` adds a node."""
    apply = functools.partial(nodes.replace, result, build)
    return Proposal(nodes.value(operand), apply, cost, operand if cost else None)


# It must leave the graph alone. It returns None for a match that is something else, and raises
# `Invalid` where the rewrite would change the program.
Propose = Callable[[Match], Proposal | None]
Decorator = Callable[[Propose], Callable[..., Proposal | None]]


@dataclass(frozen=True)
class Rewrite:
    title: str
    patterns: Sequence[PatternExpr]
    propose: Propose
    stage: Stage = Stage.JOINT
    keywords: tuple[str, ...] = ()  # the keyword arguments of nodes that `propose` allows for


@dataclass(frozen=True)
class Rule:
    order: int  # lower goes first
    example: Callable[[Tensor, Tensor], Tensor]  # of a square matrix and an index; the tests run it
    rewrites: list[Rewrite] = field(default_factory=list)

    def rewrite(self, title: str, patterns: Iterable[PatternExpr], **options: Any) -> Decorator:
        """A decorator. Rewrites apply in the order in which they are defined."""

        def add(propose: Propose) -> Propose:
            self.rewrites.append(Rewrite(title, [*patterns], propose, **options))
            return propose

        return add
