"""Applies the rules to a joint graph, and again without those that turn out to cost memory.

What a rewrite does to memory shows only in the whole step: the partitioner may then save other
tensors, and Inductor may no longer overwrite one. So each attempt is compared with stock's graph.
"""

from collections.abc import Sequence
from operator import getitem
from typing import NamedTuple

from torch.fx import GraphModule

from . import Settings
from .core import compat, report, saved
from .core.nodes import infer_passes, is_kernel, source
from .core.rule import Stage
from .core.user_graph import varies
from .cost import memory
from .manager import Outcome, apply_rules

_ALLOWANCE = 0.01
_LEAST_EXCESS = 64 << 10
_BLAMING_ATTEMPTS = 3
# A graph that is little but a scatter has no memory to spare for sorted indices. If its kernels
# cannot do without, it gets them all the same where that makes it this many times as fast.
_WORTH_A_SORT = 1.5
# Where sizes vary, a later batch may be so large that only the tensors that grow with it matter.
_LARGE_GROWTH = 1024


class _Attempt(NamedTuple):
    graphs: Sequence[GraphModule]
    decisions: list[report.Decision]
    outcome: Outcome
    vetoed: set[str] | None  # as `apply_rules` takes them
    sorts: bool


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
        made = [
            node.name
            for node in (kernel, *kernel.users)
            if node is kernel or node.target is getitem
        ]
        for name in alive.intersection((*made, *read)):
            is_new = name in read and name not in stock.sizes
            if operand in attempt.outcome.operands:
                suspects.append((is_new, name in made, ours.sizes.get(name, 0), operand))
    culprits = set()
    for _, _, size, operand in sorted(suspects, reverse=True):
        if excess > 0:
            culprits.add(operand)
            excess -= size
    return culprits


def _attempt(
    stock: saved.Stock,
    joint: GraphModule,
    settings: Settings,
    vetoed: set[str] | None,
    sorts: bool = True,
) -> _Attempt:
    decisions: list[report.Decision] = []
    with report.holding_back(decisions), saved.comparing_with(stock):
        outcome = apply_rules(joint.graph, Stage.JOINT, settings, vetoed, sorts)
    has_kernels = any(map(is_kernel, joint.graph.nodes))
    graphs = saved.split(stock, joint)
    for module in graphs if has_kernels else ():
        apply_rules(module.graph, Stage.SPLIT, settings)
        module.recompile()
    return _Attempt(graphs, decisions, outcome, vetoed, sorts)


def _within_memory(
    stock: saved.Stock, settings: Settings, attempt: _Attempt, growth: int
) -> _Attempt:
    theirs = memory.usage(stock.graphs, stock.outputs, growth)
    tried: list[tuple[_Attempt, memory.Usage]] = []
    while True:
        tried.append((attempt, ours := memory.usage(attempt.graphs, stock.outputs, growth)))
        excess, _ = _excess(ours, theirs)
        if 0 < excess <= ours.sorted_bytes and attempt.outcome.can_drop_sorts:
            attempt = _attempt(stock, stock.copy(), settings, attempt.vetoed, sorts=False)
            continue
        # The speed-up is known only for the present sizes.
        is_much_faster = attempt.outcome.speed_up >= _WORTH_A_SORT or growth > 1
        if excess <= ours.sorted_bytes * is_much_faster:
            return attempt
        if not attempt.outcome.operands:  # so the rewrites that are required are to blame
            least = min((usage for _, usage in tried), key=lambda usage: _excess(usage, theirs)[0])
            return next(earliest for earliest, usage in tried if _excess(usage, least)[0] <= 0)
        culprits = _culprits(attempt, ours, theirs)
        is_last = not culprits or len(tried) > _BLAMING_ATTEMPTS
        vetoed = None if is_last else culprits.union(attempt.vetoed or ())
        attempt = _attempt(stock, stock.copy(), settings, vetoed, attempt.sorts)


def _growths(joint: GraphModule) -> list[int]:
    """The present sizes come last, and so have the last word."""
    is_dynamic = any(map(varies, joint.graph.find_nodes(op="placeholder")))
    return [_LARGE_GROWTH] * is_dynamic + [1]


def rewrite(stock: saved.Stock, settings: Settings) -> Sequence[GraphModule]:
    """Returns the graph, or if `stock` can partition it, its forward and its backward."""
    infer_passes(stock.joint.graph)
    # Ranks that agree on what to save must each partition once, however many attempts they need.
    agrees = compat.ranks_partition_together()
    with compat.partitioning_alone():
        attempt = _attempt(stock, stock.copy() if agrees else stock.joint, settings, set())
        try:
            for growth in _growths(stock.joint):
                if attempt.outcome.operands:
                    attempt = _within_memory(stock, settings, attempt, growth)
        except Exception as error:
            report.warn_once("a graph's memory could not be weighed, so it gets no kernels", error)
            attempt = _attempt(stock, stock.copy(), settings, None)
    if agrees:
        attempt = _attempt(stock, stock.copy(), settings, attempt.vetoed, attempt.sorts)
    for decision in attempt.decisions:
        report.add(decision)
    return attempt.graphs
