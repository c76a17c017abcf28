"""What a head notes and asks outside any graph: that it ran, its one warning, and what traces it.

Dynamo runs these functions while it traces, and leaves them out of the graph. Under torch 2.11 it
cannot pass them a module, so a head goes by a key.
"""

import warnings

import torch

from .. import _compat

used: set[str] = set()
_warned: set[str] = set()


@torch.compiler.assume_constant_result
def note_use(key: str) -> None:
    used.add(key)


@torch.compiler.assume_constant_result
def warn_once(key: str, why: str) -> None:
    if key not in _warned:
        _warned.add(key)
        warnings.warn(f"fastops.fuse_head: the logits are stored, since {why}", stacklevel=2)


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Traced by the Dynamo of torch 2.11, torch's own function is true in any compile."""
    return torch.compiler.is_exporting()


@torch.compiler.assume_constant_result
def is_one_graph(key: str) -> bool:
    """Lazy logits live outside the graph, so they would break it."""
    if _compat.traces_a_subgraph():
        warn_once(key, "the head is compiled under a checkpoint, or in a branch")
        return True
    if is_one := _compat.forbids_graph_breaks():
        warn_once(key, "fullgraph=True is set, unless the compiled function returns only the loss")
    return is_one
