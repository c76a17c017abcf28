"""Looks after the parts of a message that other nodes still need, once a kernel has taken it."""

from functools import partial

import torch
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from ...core import compat, nodes
from ...core.nodes import RECOMPUTES, Call, fastops, likely_bytes, value
from ...cost import fusion
from . import _program, _terms
from ._messages import Walker
from ._terms import Frame, Load, Term


def store_masks(term: Term, dtype: torch.dtype) -> None:
    """On the CPU, Inductor stores a bool at a time, and takes ten times as long as `_edge_map`."""

    def build(flags: Term, load: Load, call: Call) -> Node:
        like = value(load.node)
        messages = _program.write(flags, _terms.loads(flags)[0], like.device, dtype, call)
        stored = call(fastops._edge_map.default, *messages, dtype, torch.bool)
        return _program.in_shape(stored, like.shape, call)

    dtype = torch.promote_types(dtype, torch.float32)
    for load in filter(_program.is_stored_mask, _terms.loads(term)):
        if (
            compat.is_erased(load.node)
            or not value(load.node).is_cpu
            or fusion.is_opaque(load.node)
        ):
            continue
        walker = Walker(load.node.graph, False, dtype, value(load.node).device)
        parts = _terms.loads(flags := walker.computed(load.node, load.frame) or 0.0)
        is_cheap = sum(walker.new_bytes(p.node) for p in parts) < likely_bytes(value(load.node))
        if is_cheap and any(part.index for part in parts):
            nodes.replace(load.node, partial(build, flags, load))


def recompute(walker: Walker) -> None:
    """Has the backward compute again, from what is smaller, the nodes that `walker` has been to.

    The partitioner would save a gather that is read far apart, or whose length is up to the data.
    """
    graph, backward = walker.graph, walker.in_backward()
    if any("recompute" in node.meta and RECOMPUTES not in node.meta for node in graph.nodes):
        return  # the user's checkpoints decide

    def mark(node: Node, frame: Frame) -> None:
        if RECOMPUTES not in node.meta and not backward.is_read(node, frame):
            node.meta |= {"recompute": CheckpointPolicy.PREFER_RECOMPUTE, RECOMPUTES: True}
            for operand in node.all_input_nodes:
                if operand in backward.frames:
                    mark(operand, backward.frames[operand])

    for node, frame in walker.frames.items():
        is_kept = not compat.is_erased(node) and backward.is_saved(node)
        if is_kept and not all(map(backward.is_saved, node.users)):
            mark(node, frame)
