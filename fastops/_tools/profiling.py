"""Compiles one function with and without the rules, and tells what a call runs and holds."""

import contextlib
import itertools
import math
import os
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from .._compile import hook, switches
from .._eager.mode import eager

# Where each kind of matmul has its first matrix, after any addend.
_MATMULS = {
    "mkldnn::_linear_pointwise": 0,
    "aten::mm": 0,
    "aten::bmm": 0,
    "aten::addmm": 1,
    "aten::addmm_": 1,
    "aten::baddbmm": 1,
}


class Footprint(NamedTuple):
    """What can be counted exactly of one call."""

    kernels: list[str]  # of fastops
    peak_bytes: int  # above what was allocated before; on the GPU if it allocates there
    matmul_flops: int  # unlike the number of calls, the same whether or not they go by chunks


def own_backend(with_rules: bool) -> Callable[..., Any]:
    """Inductor, as a backend that is new to Dynamo, which so reuses no code for it."""

    def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        with contextlib.nullcontext() if with_rules else switches.all_disabled():
            return hook.backend(graph, inputs)

    return backend


def compile_variant(function: Callable[..., Any], with_rules: bool) -> Callable[..., Any]:
    """`torch.compile`, under the current switches or with every rule off."""
    # Dynamo keeps compiled code on the code object, and would hand it to the other variant.
    code = function.__code__.replace()
    own = types.FunctionType(code, function.__globals__, closure=function.__closure__)
    compiled = torch.compile(own, dynamic=False, fullgraph=True)
    has_compiled = with_rules

    def variant(*args: Any) -> Any:
        nonlocal has_compiled
        if has_compiled:
            return compiled(*args)
        has_compiled = True
        with switches.all_disabled():
            return compiled(*args)

    return variant


def eager_variant(function: Callable[..., Any], with_mode: bool) -> Callable[..., Any]:
    """It leaves eager mode on or off, for its backward, and so that later calls need not switch."""

    def variant(*args: Any) -> Any:
        eager(with_mode)
        return function(*args)

    return variant


def footprint(function: Callable[..., Any], *args: Any) -> Footprint:
    """Call `function` once before, to compile it. The user's memory statistics are left alone."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces each start and stop
    options: Any = {"acc_events": True, "profile_memory": True, "record_shapes": True}
    with profile(activities=[ProfilerActivity.CPU], **options) as record:
        function(*args)
    events = sorted(record.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [event for event in events if event.name() == "[memory]"]
    changes = [event for event in changes if event.device_type().name == "CUDA"] or changes
    return Footprint(
        sorted({event.name() for event in events if event.name().startswith("fastops::_")}),
        max(itertools.accumulate((event.nbytes() for event in changes), initial=0)),
        sum(_matmul_flops(event) for event in events if event.name() in _MATMULS),
    )


def _matmul_flops(event: Any) -> int:
    a, b = event.shapes()[_MATMULS[event.name()] :][:2]
    columns = b[0 if "linear" in event.name() else -1] if b else 0
    return 2 * math.prod(a) * columns  # a compile's fake tensors have no shapes


def kernels_run(function: Callable[..., Any], *args: Any) -> list[str]:
    return footprint(function, *args).kernels
