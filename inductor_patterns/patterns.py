"""What the families' patterns are built from."""

import functools
from collections.abc import Iterator

from torch._inductor.pattern_matcher import MULTIPLE, CallFunction, KeywordArg, PatternExpr
from torch._ops import OpOverload

# Users are counted once, over the whole match, by `nodes.check_sealed`.
op = functools.partial(CallFunction, _users=MULTIPLE)


def reductions(reduce: OpOverload, operand: PatternExpr) -> Iterator[PatternExpr]:
    """Over `dims`, with and without keepdim."""
    yield op(reduce, operand, KeywordArg("dims"))
    yield op(reduce, operand, KeywordArg("dims"), KeywordArg("keepdim"))
