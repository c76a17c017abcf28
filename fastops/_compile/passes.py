"""Wraps the rules as Inductor passes that follow the user's own, and keys the caches by them."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, GraphModule

import inductor_patterns
from inductor_patterns import Settings, attempts
from inductor_patterns.core import compat, in_place, saved, workarounds
from inductor_patterns.core.nodes import is_tangent
from inductor_patterns.core.rule import Stage
from inductor_patterns.manager import apply_rules

from .. import _compat, _cpu, _gpu
from .._compat import CustomGraphPass, CustomPartitionerFn, get_donated_idxs, inductor_config
from . import precompile

_HOOKS = {"pre_grad_custom_pass": Stage.PRE_GRAD, "joint_custom_post_pass": Stage.JOINT}

in_place.register()


@functools.cache
def _code_digest() -> str:
    """Covers fake kernels and backward formulas too: a cached graph has them built in."""
    packages = Path(__file__).parents[1], Path(inductor_patterns.__file__).parent
    digest = hashlib.sha256(Path(_cpu.LIBRARY).read_bytes())
    for package in packages:
        for source in sorted([*package.rglob("*.py"), *package.rglob("*.json")]):
            digest.update(source.read_bytes())
    return digest.hexdigest()


def _has_backward(graph: Graph) -> bool:
    return any(map(is_tangent, graph.find_nodes(op="placeholder")))


# Frozen, because torch 2.11 pickles the pre-grad pass itself into the cache key.
@dataclass(frozen=True)
class _Chain(CustomGraphPass):
    theirs: tuple[Any, ...]
    stage: Stage
    settings: Settings
    key: tuple[Any, ...]

    def __call__(self, graph: Graph) -> None:
        for custom_pass in self.theirs:
            custom_pass(graph)
        if self.stage is Stage.PRE_GRAD:
            apply_rules(graph, self.stage, self.settings)
        elif (module := graph.owning_module) and not _has_backward(graph):
            (chosen,) = attempts.rewrite(saved.Stock(module), self.settings)
            if chosen is not module:
                module.graph = chosen.graph

    def uuid(self) -> Any:
        # A user's pass without a uuid turns caching off, as it does without us.
        theirs = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in self.theirs]
        return (*theirs, repr(self.settings), *self.key) if all(theirs) else None


@dataclass(frozen=True)
class _Partitioner(CustomPartitionerFn):
    """Applies the rules to a graph with a backward, since they need to know what it would save."""

    theirs: CustomPartitionerFn | None
    settings: Settings

    def __call__(
        self, gm: GraphModule, joint_inputs: Sequence[object], **options: Any
    ) -> tuple[GraphModule, GraphModule]:
        def partition(joint: GraphModule) -> tuple[GraphModule, GraphModule]:
            _compat.stable_topological_sort(joint.graph)
            joint.recompile()
            split: Any = self.theirs or _compat.min_cut_partition
            return split(joint, joint_inputs, **options)

        if not _has_backward(gm.graph):
            return partition(gm)
        stock = saved.Stock(gm, partition, options["num_fwd_outputs"])
        forward, backward = attempts.rewrite(stock, self.settings)
        # Inductor takes up the backward only when it first runs.
        for half in (forward, backward):
            precompile.start(half.graph)
        return forward, backward

    def uuid(self) -> Any:
        return self.theirs.uuid() if self.theirs else "fastops"


def _is_plain_subclass(value: Any) -> bool:
    """In a graph's first run, torch refuses to hand one of these to any custom op."""
    if not isinstance(value, torch.Tensor) or _compat.is_wrapper_subclass(value):
        return False
    kind = type(value.data if isinstance(value, torch.nn.Parameter) else value)
    return kind not in (torch.Tensor, _compat.FakeTensor)


def chained_passes(settings: Settings, inputs: Sequence[Any]) -> dict[str, Any]:
    """The config entries to patch in."""
    gpus = {t.get_device() for t in inputs if isinstance(t, torch.Tensor) and t.is_cuda}
    settings = settings._replace(
        has_subclass=any(map(_is_plain_subclass, inputs)),
        gpu_lacks_kernels=bool(torch.version.hip) or not all(map(_gpu.has_kernels, gpus)),
        may_guard=compat.may_guard(inputs),
    )
    passes: dict[str, Any] = {
        "custom_partitioner_fn": _Partitioner(inductor_config.custom_partitioner_fn, settings)
    }
    for hook, stage in _HOOKS.items():
        theirs = getattr(inductor_config, hook) or ()
        theirs = tuple(theirs) if isinstance(theirs, list | tuple) else (theirs,)
        passes[hook] = _Chain(theirs, stage, settings, (_code_digest(),))
    return passes


def with_passes(passes: dict[str, Any], inner_compile: Callable[..., Any]) -> Callable[..., Any]:
    """The backward is compiled later than the forward, and needs the same passes in its key."""

    @functools.wraps(inner_compile)
    def compile_graph(gm: GraphModule, *args: Any, **options: Any) -> Any:
        donated, patch = get_donated_idxs(), passes | workarounds.config_for(gm.graph)
        if donated and gm.meta.get(saved.KEEPS_SAVED):
            donated.clear()
        if donated and options.get("is_backward"):
            # Torch's key leaves out which saved tensors the backward may overwrite, and unlike
            # programs can share one backward once their losses are fused.
            joint = passes["joint_custom_post_pass"]
            patch["joint_custom_post_pass"] = replace(joint, key=(*joint.key, tuple(donated)))
        jobs = precompile.start(gm.graph)
        with inductor_config.patch(patch):
            compiled = inner_compile(gm, *args, **options)
        futures.wait(jobs)
        return compiled

    return compile_graph
