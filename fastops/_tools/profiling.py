"""Compiles one function with and without the rules, and tells which kernels a call runs."""

import os
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from .._compile import switches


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


def record(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """The profiler's record of a call. Call `function` once before, to compile it."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces each start and stop
    with profile(activities=[ProfilerActivity.CPU], acc_events=True, **options) as recording:
        function(*args)
    return recording


def kernels_run(function: Callable[..., Any], *args: Any) -> list[str]:
    """The fastops kernels that a call runs."""
    names = {event.name for event in record(function, *args).events()}
    return sorted(name for name in names if name.startswith("fastops::_"))
