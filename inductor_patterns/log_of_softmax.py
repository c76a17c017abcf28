"""`log(softmax(x))` becomes `log_softmax(x)` before autograd, so that its gradient is stable too.

The replacement is torch's own op, which every transform understands. The `log_softmax` rule then
decides whether our kernel runs it.
"""

import torch
import torch.nn.functional as F
from torch._inductor.pattern_matcher import CallFunctionVarArgs, CallMethodVarArgs, Match
from torch.fx import Node
from torch.fx.node import Target
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from . import reasons
from .reasons import Invalid
from .rule import Proposal, Rewrite, Stage
from .user_graph import example, name

aten = torch.ops.aten
fastops = torch.ops.fastops

# Each spelling of softmax, and the log_softmax that takes the same arguments.
_LOG_SOFTMAX: dict[Target, Target] = {
    "softmax": "log_softmax",
    torch.softmax: torch.log_softmax,
    torch.special.softmax: torch.special.log_softmax,
    F.softmax: F.log_softmax,
    aten.softmax: aten.log_softmax,
    aten.softmax.int: aten.log_softmax.int,
    aten._softmax.default: aten._log_softmax.default,
    fastops.softmax: fastops.log_softmax,
    fastops.softmax.default: fastops.log_softmax.default,
}
_LOGS: list[Target] = [torch.log, aten.log, aten.log.default]
_IN_PLACE_LOGS: list[Target] = [torch.log_, aten.log_, aten.log_.default]

# This graph is not functional, and says nothing of aliasing. These functions and methods are known
# to neither edit an argument nor return a view of it.
_READERS = frozenset(
    {"add", "sub", "mul", "div", "truediv", "neg", "pow", "matmul", "gt", "ge", "lt", "le"}
    | {"sum", "mean", "max", "amax", "argmax", "topk", "gather", "multinomial", "size", "log"}
    | {"clone", "linear"}
)
# These may return a view, and edit nothing themselves.
_VIEWS = frozenset(
    {"getitem", "detach", "view", "reshape", "flatten", "transpose", "float", "to", "contiguous"}
)


def _is_only_read(tensor: Node, until: Node, through_views: bool) -> bool:
    return all(
        name(user) in _READERS
        or (through_views and name(user) in _VIEWS and _is_only_read(user, until, True))
        for user in tensor.users
        if user < until
    )


def _propose(match: Match) -> Proposal | None:
    log = match.output_node()
    if len(log.all_input_nodes) != 1 or "out" in log.kwargs:
        return None
    (softmax,) = log.all_input_nodes
    is_call = softmax.op in ("call_function", "call_method")  # an input may be named "softmax"
    if not is_call or softmax.target not in _LOG_SOFTMAX or "out" in softmax.kwargs:
        return None
    in_place = log.target == "log_" or log.target in _IN_PLACE_LOGS

    # A view would see the result of an in-place logarithm.
    if not _is_only_read(softmax, until=log, through_views=not in_place):
        raise Invalid(reasons.EDITED)
    if any(getattr(user.target, "__name__", None) == "register_hook" for user in softmax.users):
        raise Invalid(reasons.HOOKED)
    probabilities, logarithms = example(softmax), example(log)
    if probabilities is None or logarithms is None:
        raise Invalid(reasons.UNTYPED)
    if is_traceable_wrapper_subclass(probabilities):
        raise Invalid(reasons.NOT_PLAIN)
    if any(getattr(probabilities, a) != getattr(logarithms, a) for a in ("dtype", "requires_grad")):
        raise Invalid(reasons.MODE_CHANGES)

    def apply() -> None:
        graph = log.graph
        # Where softmax stood, its input has not been edited yet.
        with graph.inserting_before(softmax):
            stable = graph.create_node(
                softmax.op, _LOG_SOFTMAX[softmax.target], softmax.args, softmax.kwargs
            )
            # log_softmax saves its result for the backward; that of log may be edited.
            result = graph.call_method("clone", (stable,))
        stable.meta, result.meta = dict(softmax.meta), dict(log.meta)
        log.replace_all_uses_with(result)
        if in_place:
            softmax.replace_all_uses_with(result, lambda user: user > log)
        graph.erase_node(log)
        if not softmax.users:
            graph.erase_node(softmax)

    return Proposal(probabilities, apply)


REWRITES = {
    "log_of_softmax": [
        Rewrite(
            "log_of_softmax",
            Stage.PRE_GRAD,
            [CallFunctionVarArgs(_LOGS + _IN_PLACE_LOGS), CallMethodVarArgs(["log", "log_"])],
            _propose,
        )
    ]
}
