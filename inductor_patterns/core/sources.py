"""Finds the user's own line and module behind a node, past the frames of libraries."""

import inspect
import re
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

import torch
from torch.fx import Node

_FRAME = re.compile(r'File "(.+)", line (\d+), in ')
_OURS = Path(__file__).parents[2]
_FOLDERS = (
    Path(sysconfig.get_path("stdlib")),
    Path(torch.__file__).parent,
    *(_OURS / package for package in ("fastops", "inductor_patterns")),
)
# Dynamo names a module by the way to it, as in `L['self']._modules['layers']._modules['0']`.
_STEP = re.compile(r"\['([^']+)'\]|\[(\d+)\]|\.(\w+)")
_PLUMBING = {"self", "fn", "_modules", "_orig_mod"}


class Place(NamedTuple):
    file: str | None
    line: int | None
    module: str | None  # as `named_modules` gives it


def is_library(file: str) -> bool:
    path = Path(file)
    # PyTorch Geometric writes a layer's code to a temporary file, named after the layer's module.
    if "." in path.stem and (package := sys.modules.get(path.stem.partition(".")[0])):
        path = Path(getattr(package, "__file__", None) or file)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_installed or file.startswith("<frozen") or any(map(path.is_relative_to, _FOLDERS))


def _callers() -> tuple[list[tuple[str, int]], list[torch.nn.Module]]:
    """The frames and the modules that are running, outermost first.

    After a graph break inside a library, only they lead back to the user's code.
    """
    frames, modules, frame = [], [], inspect.currentframe()
    while frame := frame and frame.f_back:
        frames.append((frame.f_code.co_filename, frame.f_lineno))
        if frame.f_code.co_name == "_call_impl":
            modules.append(frame.f_locals.get("self"))
    return frames[::-1], [module for module in modules[::-1] if isinstance(module, torch.nn.Module)]


def _module(node: Node, running: list[torch.nn.Module]) -> str | None:
    names = {id(module): name for name, module in running[0].named_modules()} if running else {}
    outer = next((names[id(module)] for module in running[::-1] if id(module) in names), "")
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    path = next(iter([entry[0] for entry in stack.values()][-1:]), "")
    path = path.removeprefix("L['args'][0]")  # the `self` of a decorated forward
    inner = ["".join(groups) for groups in _STEP.findall(path)]
    return ".".join(s for s in (*outer.split("."), *inner) if s and s not in _PLUMBING) or None


def locate(node: Node) -> Place:
    """The innermost frame outside libraries. If there is none, the innermost that was traced."""
    traced = [(file, int(line)) for file, line in _FRAME.findall(node.stack_trace or "")]
    running, modules = _callers()
    own = [frame for frame in (*running, *traced) if not is_library(frame[0])] or traced
    file, line = own[-1] if own else (None, None)
    return Place(file, line, _module(node, modules))
