"""Has Inductor's workers compile a graph's Triton kernels, side by side with its own.

They would otherwise compile one after another, each at its first launch. A worker makes the same
call on meta tensors, and the launch then finds the binary in Triton's cache. If the worker fails,
or Inductor chooses other strides, the launch still compiles it.
"""

import contextlib
import functools
import os
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch
from torch import SymFloat, SymInt, Tensor
from torch.fx import Graph, Node

from inductor_patterns.core.nodes import hint, source, value

from .._compat import AsyncCompile, compile_threads, inductor_config, triton_cache_dir
from .._ops.core.registry import TRITON_KERNELS


@dataclass(frozen=True)
class _View:
    layout: tuple[Any, ...]  # as `as_strided` takes it
    dtype: torch.dtype


class _SizedByData(Exception):
    pass


def _describe(argument: Any) -> Any:
    """At the sizes of the call that is being compiled."""
    x: Any = value(argument) if isinstance(argument, Node) else argument
    if isinstance(x, Tensor):
        return _View(_describe((x.shape, x.stride(), x.storage_offset())), x.dtype)
    if isinstance(x, list | tuple):
        return tuple(map(_describe, x))
    if isinstance(x, SymFloat) or (isinstance(x, SymInt) and (x := hint(x)) is None):
        raise _SizedByData
    return x


def _on_meta(described: Any) -> Any:
    if isinstance(described, _View):
        return torch.empty(0, dtype=described.dtype, device="meta").as_strided(*described.layout)
    return [*map(_on_meta, described)] if isinstance(described, tuple) else described


def _compile(compiler: Any, name: str, arguments: tuple[Any, ...]) -> None:
    with compiler.in_use():
        TRITON_KERNELS[name](*_on_meta(arguments))


@functools.lru_cache(maxsize=4096)
def _submit(*call: Any) -> Future[None]:
    return AsyncCompile.process_pool().submit(_compile, *call)


def start(graph: Graph) -> list[Future[None]]:
    """Returns a job for each call. One that was started before is not started again."""
    if compile_threads() <= 1 or inductor_config.worker_start_method != "subprocess":
        return []
    jobs = []
    for name in TRITON_KERNELS:
        kernel = getattr(torch.ops.fastops, name).default
        for node in graph.find_nodes(op="call_function", target=kernel):
            if (device := value(source(node)).device).type != "cuda":
                continue
            from .._triton.offline import Compiler  # a machine with no GPU may have no Triton

            # Inductor moves the cache there as it loads its first kernel, before any of ours runs.
            os.environ.setdefault("TRITON_CACHE_DIR", triton_cache_dir(device.index))
            with contextlib.suppress(_SizedByData):
                jobs.append(_submit(Compiler.of(device.index), name, _describe(node.args)))
    return jobs
