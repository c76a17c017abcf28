"""Puts the rules into every Inductor compile. Nothing else touches Inductor's hooks or caches.

Assigning Inductor's config would not do: `options=` replaces a pass assigned there, and another
thread does not see it. So the function that runs once the user's options are in force is wrapped,
as soon as its module is imported.
"""

import functools
import importlib.abc
import importlib.util
import inspect
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from inductor_patterns import decisions, warn_once

from . import _switches

_COMPILE_FX = "torch._inductor.compile_fx"
_MOVED = "torch's internals have moved, so torch.compile runs without the rules"
_NO_AUTOGRAD_CACHE = {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}


def _with_rules(compile_main: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(compile_main)

    @functools.wraps(compile_main)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            from torch._functorch import config as autograd_config
            from torch._inductor import config
            from torch._inductor.virtualized import V

            from ._passes import chained_passes, under

            call = signature.bind(*args, **kwargs)
            inputs = call.arguments["example_inputs_"]
            # An AOTInductor package must run in a process that has no fastops.
            passes = {} if V.aot_compilation else chained_passes(_switches.settings(), inputs)
            if passes:
                call.arguments["inner_compile"] = under(passes, call.arguments["inner_compile"])
            # A hit in AOTAutograd's cache runs no rule. Inductor's, which follows them, still hits.
            uncached = autograd_config.patch(_NO_AUTOGRAD_CACHE if decisions.are_wanted() else {})
        except Exception as error:
            warn_once(_MOVED, error)
        else:
            with config.patch(passes), uncached:
                return compile_main(*call.args, **call.kwargs)
        return compile_main(*args, **kwargs)

    return wrapper


def _hook(compile_fx: Any) -> None:
    try:
        compile_fx._compile_fx_main = _with_rules(compile_fx._compile_fx_main)
    except AttributeError as error:
        warn_once(_MOVED, error)


class _HookOnImport(importlib.abc.MetaPathFinder):
    """Importing Inductor takes seconds, which a program that never compiles should not pay."""

    _searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _COMPILE_FX or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_hook(module: ModuleType) -> None:
                execute(module)
                _hook(module)

            spec.loader.exec_module = execute_and_hook
        return spec


def install() -> None:
    if _COMPILE_FX in sys.modules:
        _hook(sys.modules[_COMPILE_FX])
    else:
        sys.meta_path.insert(0, _HookOnImport())


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: list[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """`torch.compile(backend="fastops")`: Inductor, after loading this entry point imported us."""
    return torch._TorchCompileInductorWrapper(mode, options, None)(graph, example_inputs)
