"""Applies the rules to a joint graph, and again without those that turn out to cost memory.

What a rewrite does to memory shows only in the whole step: the partitioner may then save other
tensors, and Inductor may no longer overwrite one. So each attempt is compared with stock's graph.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch.fx import GraphModule

from . import Settings
from .core import report, saved
from .core.nodes import is_kernel, source
from .core.rule import Stage
from .cost import memory
from .manager import apply_rules

_ALLOWANCE = 0.01
_LEAST_EXCESS = 64 << 10
_BLAMING_ATTEMPTS = 3


class _Attempt(NamedTuple):
    graphs: Sequence[GraphModule]
    decisions: list[report.Decision]
    operands: set[str]  # of the rewrites that it could do without
    usage: memory.Usage | None


def _excess(ours: memory.Usage, stock: memory.Usage) -> tuple[int, frozenset[str]]:
    """In bytes, with the buffers that are alive then."""
    allowed = max(int(_ALLOWANCE * stock.peak.bytes), _LEAST_EXCESS)
    pairs = (ours.peak, stock.peak), (ours.held, stock.held)
    return max(((a.bytes - b.bytes - allowed, a.alive) for a, b in pairs), key=lambda pair: pair[0])


def _culprits(attempt: _Attempt, ours: memory.Usage, stock: memory.Usage) -> set[str]:
    """Enough operands to account for the excess. Those that stock does not store come first."""
    excess, alive = _excess(ours, stock)
    forward = {node.name: node for node in attempt.graphs[0].graph.nodes}
    suspects = []
    for kernel in (node for g in attempt.graphs for node in g.graph.nodes if is_kernel(node)):
        # A saved tensor has the same name in both graphs.
        owners = (memory.owner(node) for node in (source(kernel), *kernel.all_input_nodes))
        operand, *read = (memory.owner(forward.get(node.name, node)).name for node in owners)
        for name in alive.intersection((kernel.name, *read)) if operand in attempt.operands else ():
            is_new = name in read and name not in stock.sizes
            suspects.append((is_new, name == kernel.name, ours.sizes.get(name, 0), operand))
    culprits = set()
    for _, _, size, operand in sorted(suspects, reverse=True):
        if excess > 0:
            culprits.add(operand)
            excess -= size
    return culprits


def rewrite(stock: saved.Stock, settings: Settings) -> Sequence[GraphModule]:
    """Returns the graph, or if `stock` can partition it, its forward and its backward."""
    attempts: list[_Attempt] = []
    vetoed: set[str] | None = set()  # None stands for all
    while True:
        joint = stock.copy() if attempts else stock.joint
        with report.holding_back(decisions := []), saved.comparing_with(stock):
            operands = apply_rules(joint.graph, Stage.JOINT, settings, vetoed)
        graphs = saved.split(stock, joint)
        for module in graphs:
            apply_rules(module.graph, Stage.SPLIT, settings)
            module.recompile()
        ours = memory.usage(graphs, stock.outputs) if operands or attempts else None
        attempts.append(attempt := _Attempt(graphs, decisions, operands, ours))
        if ours is None or not operands:
            break
        theirs = memory.usage(stock.graphs, stock.outputs)
        if _excess(ours, theirs)[0] <= 0:
            break
        culprits = _culprits(attempt, ours, theirs) if len(attempts) <= _BLAMING_ATTEMPTS else None
        vetoed = (vetoed or set()) | culprits if culprits else None

    if ours is not None and not operands:  # the rewrites that are required may be to blame
        attempt = next(a for a in attempts if a.usage and _excess(a.usage, ours)[0] <= 0)
    for decision in attempt.decisions:
        report.add(decision)
    return attempt.graphs
