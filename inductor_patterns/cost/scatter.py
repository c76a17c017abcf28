"""Decides whether sorting and summing beats stock's atomics. The gains here are in microseconds."""

import math
from dataclasses import dataclass

import torch
from torch.fx import Node

from ..core import reasons
from ..core.compat import inductor_config, parallel_num_threads
from ..core.nodes import HALF_DTYPES, hint, hinted_shape, value
from ..core.reasons import Reason
from . import model


@dataclass(frozen=True)
class Job:
    result: Node
    dim: int
    index: Node
    has_base: bool
    is_narrowed: bool  # stock fills a float32 tensor, and casts it to 16 bits
    is_sorted: bool  # by another part of the graph
    gathers: bool
    is_unfused: bool  # we need terms in memory that Inductor would never have stored


def _gpu_gain(terms: int, rows: int, outer: int, inner: int, job: Job) -> float:
    sort = 0 if job.is_sorted else 25 if terms <= 16384 else 60 + terms / 2e4
    size = rows * outer * inner * value(job.result).element_size()
    if inner < 8:  # these atomics are not side by side in memory
        per_element = 1e-5 if outer > 1 else 3e-5 * job.is_sorted
    else:
        # Atomics queue on a small result, and miss L2 on a large one. Between, only a hub slows
        # them, which the sizes do not show.
        per_element = 5e-6 if size < 64 << 10 else 2.5e-6 if size > 32 << 20 else 7e-7
    return terms * outer * inner * per_element - sort


def _cpu_gain(terms: int, rows: int, outer: int, inner: int, job: Job) -> float:
    sort = 0 if job.is_sorted else terms * 4e-3 + rows * 2e-3
    size = rows * outer * inner * value(job.result).element_size()
    page_faults = size * 2e-4 if size >= model.FRESH_PAGES and not job.has_base else 0
    elements = terms * outer * inner
    if inductor_config.cpp.dynamic_threads or parallel_num_threads() > 1:
        # An atomic add takes a thread 6 ns or more, of which only our vector adds save much.
        per_element = max(6e-3 / parallel_num_threads(), 4e-4) if inner >= 8 else 4e-4
        adds = elements * per_element if outer * inner >= 8 else 0
    else:
        # One thread needs no atomics. Its adds lag only out of cache, or one element at a time.
        lags = outer >= 64 if inner == 1 else size > 8 << 20
        adds = elements * (3e-4 if job.gathers else 2e-4) * lags - size * 3e-5
    return adds + page_faults - sort


def reason_to_decline(job: Job) -> Reason | None:
    """Why the graph would not gain, if it would not."""
    result = value(job.result)
    if result.dtype in HALF_DTYPES or torch.are_deterministic_algorithms_enabled():
        return None
    sizes, terms = hinted_shape(result), hint(value(job.index).numel())
    if sizes is None or (terms is None and not (job.gathers or job.is_sorted)):
        return reasons.SIZED_BY_DATA
    rows, outer, inner = (
        sizes[job.dim],
        math.prod(sizes[: job.dim]),
        math.prod(sizes[job.dim + 1 :]),
    )
    terms = 8 * rows if terms is None else terms  # ogbn-arxiv has as many, with self-loops

    device = model.DEVICES[result.device.type]
    gain = (_gpu_gain if result.is_cuda else _cpu_gain)(terms, rows, outer, inner, job)
    pass_over = outer * inner * result.element_size() / device.bytes_per_us
    if (gain := gain + rows * pass_over * job.is_narrowed) < device.least_gain_us:
        return reasons.ATOMICS_AS_FAST
    if (gain := gain - 3 * rows * pass_over * job.has_base) < device.least_gain_us:
        return reasons.ADDS_IN_PLACE
    if job.is_unfused and gain - 2 * terms * pass_over < device.least_gain_us:
        return reasons.FUSED_WITH_INPUT
    return None
