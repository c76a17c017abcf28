"""The rules as Inductor passes that follow the user's own. Imported at the first compile."""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph

import inductor_patterns
from inductor_patterns import Settings
from inductor_patterns.nodes import hint
from inductor_patterns.rule import Stage, apply_rules

from . import _cpu

_HOOKS = {"pre_grad_custom_pass": Stage.PRE_GRAD, "joint_custom_post_pass": Stage.JOINT}


@functools.cache
def _code_digest() -> str:
    """Covers fake kernels and backward formulas too: a cached graph has them built in."""
    packages = Path(__file__).parent, Path(inductor_patterns.__file__).parent
    digest = hashlib.sha256(Path(_cpu.LIBRARY).read_bytes())
    for package in packages:
        for source in sorted(package.rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()


# Frozen, because torch 2.11 pickles the pre-grad pass itself into the cache key.
@dataclass(frozen=True)
class _Chain(CustomGraphPass):
    theirs: tuple[Any, ...]
    stage: Stage
    settings: Settings
    code: str
    sizes: tuple[int, ...]

    def __call__(self, graph: Graph) -> None:
        for custom_pass in self.theirs:
            custom_pass(graph)
        apply_rules(graph, self.stage, self.settings)

    def uuid(self) -> Any:
        # A user's pass without a uuid turns caching off, as it does without us.
        theirs = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in self.theirs]
        return (*theirs, self.code, repr(self.settings), self.sizes) if all(theirs) else None


def chained_passes(settings: Settings, inputs: Sequence[Any]) -> dict[str, CustomGraphPass]:
    """The config entries to patch in."""
    # Rules decide by the hints of dynamic sizes, which torch's keys leave out. A cached decision
    # serves only sizes within a factor of four.
    hints = (hint(size) or 0 for size in inputs if isinstance(size, torch.SymInt))
    sizes = tuple(size.bit_length() // 2 for size in hints)
    passes: dict[str, CustomGraphPass] = {}
    for hook, stage in _HOOKS.items():
        theirs = getattr(config, hook) or ()
        theirs = tuple(theirs) if isinstance(theirs, list | tuple) else (theirs,)
        passes[hook] = _Chain(theirs, stage, settings, _code_digest(), sizes)
    return passes
