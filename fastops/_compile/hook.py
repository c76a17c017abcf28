"""Puts the rules into every Inductor compile. Nothing else touches Inductor's hooks or caches.

Assigning Inductor's config would not do: `options=` replaces a pass assigned there, and another
thread does not see it. So the function that runs once the user's options are in force is wrapped,
as soon as its module is imported.
"""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from inductor_patterns.core import report

from .. import _compat
from .._imports import when_imported
from . import switches

_MOVED = "torch's internals have moved, so torch.compile runs without the rules"
_NO_AUTOGRAD_CACHE = {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}


def _with_rules(compile_main: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(compile_main)

    @functools.wraps(compile_main)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            from .passes import chained_passes, with_passes

            call = signature.bind(*args, **kwargs)
            inputs = call.arguments["example_inputs_"]
            # An AOTInductor package must run in a process that has no fastops.
            is_aot = _compat.virtualized.aot_compilation
            passes = {} if is_aot else chained_passes(switches.settings(), inputs)
            if passes:
                call.arguments["inner_compile"] = with_passes(
                    passes, call.arguments["inner_compile"]
                )
            # A hit in AOTAutograd's cache runs no rule. Inductor's, which follows them, still hits.
            uncached = _compat.autograd_config.patch(
                _NO_AUTOGRAD_CACHE if report.is_wanted() else {}
            )
            patched = _compat.inductor_config.patch(passes)
        except Exception as error:
            report.warn_once(_MOVED, error)
        else:
            with patched, uncached:
                return compile_main(*call.args, **call.kwargs)
        return compile_main(*args, **kwargs)

    return wrapper


def _wrap(module: ModuleType) -> None:
    try:
        name = _compat.COMPILE_FUNCTION
        setattr(module, name, _with_rules(getattr(module, name)))
    except AttributeError as error:
        report.warn_once(_MOVED, error)


def install() -> None:
    when_imported(_compat.COMPILE_MODULE, _wrap)


def backend(
    graph: torch.fx.GraphModule, example_inputs: list[Any], mode: Any = None, options: Any = None
) -> Any:
    """`torch.compile(backend="fastops")`: Inductor, after loading this entry point imported us."""
    return _compat.InductorBackend(mode, options, None)(graph, example_inputs)
