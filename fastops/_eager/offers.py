"""Answers the calls that the gates offer, and opens the gates that the switches ask for."""

import contextlib
import functools
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from inductor_patterns.core import reasons

from .. import _compat, _gpu
from .._compile import switches
from . import cost, dense, gate, index, loss, mode  # noqa: F401  (three of them define the takeovers)
from .takeover import TAKEOVERS, LeftToTorch, Plan, Takeover

_LIBRARY = torch.library.Library("fastops_offer", "DEF")
_OWN_ORIGINS = re.compile(r"/ATen/|/torch/_native/|/_eager/gate\.cpp")  # torch's, and the gates'

# It is told of every call that could be taken over, with its operand and why it is not.
Observer = Callable[[Takeover, Tensor, reasons.Reason | None], None]
_observers: list[Observer] = []


@contextlib.contextmanager
def observed(observer: Observer) -> Iterator[None]:
    """Meanwhile the gates offer every call, however small, and remember nothing."""
    _observers.append(observer)
    try:
        mode.refresh()
        yield
    finally:
        _observers.remove(observer)
        mode.refresh()


def taken() -> Counter[str]:
    """The calls that have been taken over, by the takeover's name."""
    return Counter(gate.load().counts())


def _is_overridden(op: Any) -> bool:
    """Whoever replaced torch's kernel may count on its bits, as for batch invariance."""
    origins = _compat.kernel_origins(op)
    keys = origins.keys() & {"BackendSelect", "CPU", "CUDA"}
    return not all(_OWN_ORIGINS.search(origins[key]) for key in keys)


def _reason_to_decline(
    takeover: Takeover, plan: Plan, will_replay: bool, size: int
) -> reasons.Reason | None:
    x = plan.operand
    if x.is_cuda and not _gpu.has_kernels(x.get_device()):
        return reasons.NO_KERNELS
    if _is_overridden(takeover.op):  # since its gate was opened
        return reasons.OVERRIDDEN
    if switches.is_forced(takeover.switch):
        return None
    if size < cost.LEAST_BYTES[x.device.type]:  # which only an observer is offered
        return reasons.TOO_SMALL
    if plan.needs_more_memory:
        return reasons.RAISES_PEAK
    return cost.reason_to_decline(plan.estimate, x, will_replay)


def _answer(
    takeover: Takeover, pays: bool, will_replay: bool, size: int, /, *args: Any, **kwargs: Any
) -> Tensor | None:
    """None has the gate pass on this call, and all that are like it.

    It `pays` if one like it was taken over before. If the gate also `will_replay` it, then it is
    being recorded. `size` is in bytes, as the gate counts them.
    """
    if (plan := takeover.plan(*args, **kwargs)) is None:
        return None
    reason = None if pays else _reason_to_decline(takeover, plan, will_replay, size)
    run = plan.run
    if pays and will_replay and plan.operand.is_cuda:
        from .launches import recorded  # a machine with no GPU may have no Triton

        run = recorded(f"fastops::_{takeover.name}")(run)
    try:
        result = None if reason else run()
    except (LeftToTorch, IndexError):  # a CPU kernel checks its indices before it writes
        pass  # and outside this block, so that torch's error comes alone
    else:
        if reason is None:
            gate.load().count.default(takeover.name)
        for observer in _observers:
            observer(takeover, plan.operand, reason)
        return result
    return takeover.op(*args, **kwargs)


def _define(number: int, takeover: Takeover) -> str:
    """An op with the arguments of torch's, through which the gate calls Python."""
    arguments = re.findall(r"\((.*)\) ->", _compat.schema_of(takeover.op).replace("(a!)", ""))
    schema = f"(bool pays, bool replay, int size, {arguments[0]}) -> Tensor?"
    name = _LIBRARY.define(f"offer_{number}{schema}")
    # After a graph break, Dynamo would try to compile any Python that an op runs.
    _LIBRARY.impl(name, torch.compiler.disable(functools.partial(_answer, takeover)), "CPU")
    return f"{_LIBRARY.ns}::{name}"


_OFFERS = [_define(number, takeover) for number, takeover in enumerate(TAKEOVERS)]


def close_gates() -> None:
    gate.load().close_all()


def open_gates() -> None:
    close_gates()
    for op, *settings in _gates():
        if not _is_overridden(op):
            name, _, overload = op.name().partition(".")
            gate.load().open(name, overload, *settings)


def forget() -> None:
    """Which gates to open, and which calls pay."""
    _gates.cache_clear()
    gate.load().forget()


@functools.cache
def _gates() -> list[tuple[Any, ...]]:
    devices = ["cpu", "cuda"] if torch.backends.cuda.is_built() else ["cpu"]
    measured = [*filter(cost.is_measured, devices)]
    least_bytes = [cost.LEAST_BYTES[d] if d in measured else sys.maxsize for d in ("cpu", "cuda")]
    gates = []
    for takeover, offer in zip(TAKEOVERS, _OFFERS, strict=True):
        sees_all = bool(_observers) or switches.is_forced(takeover.switch)
        # Where nothing can be taken over, not even a gate is in the way.
        if switches.is_enabled(takeover.switch) and (sees_all or measured):
            sizes = (0, 0) if sees_all else least_bytes
            gates.append((takeover.op, offer, *sizes, not _observers))
    return gates
