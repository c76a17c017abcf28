"""Decides whether a rewrite pays, by one formula for the time of a step:

    device = copy times x bytes / bandwidth + flops / rate
    host   = calls x the cost of one
    wall   = max(device, host) on a GPU, and their sum on the CPU

A rewrite must win more on the device than it adds on the host. And on a slow host, all the rewrites
of a graph together must leave its wall time within an allowance.
"""

import math

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..core import compat, reasons, user_graph
from ..core.cost import Cost, Estimate
from ..core.nodes import HALF_DTYPES, hint, is_backward, is_tangent, likely_bytes, likely_size
from ..core.reasons import Reason
from ..core.user_graph import example
from .fusion import is_opaque, is_scatter
from .hardware import Hardware, describe

_ALLOWANCE = 0.015
_SLOW_HOST = 2  # times the table's
# Guards, allocations and autograd take about as long again as a step's launches.
_AROUND_A_LAUNCH = 2
# These are in launches too.
_AUTOGRAD_LAUNCHES = 8  # to enter a graph's backward
_ENGINE_LAUNCHES = 12  # to start autograd's engine, which the graph that gives the loss pays for
_NEW_MATMUL_LAUNCHES = 6  # for cuBLAS to choose a kernel for a size that is new to it
# The copy times of a GPU's 16-bit atomics, on a result within L2 and on a larger one. No table has
# them, since no rule leaves them, but they tell how long stock's step keeps the GPU busy.
_HALF_ATOMICS, _CACHED_RESULT = (4, 10), 24 << 20
_ATOMICS = 2  # the least that others take
_GROWTHS = [2**doublings for doublings in range(2, 17)]

# Where each has its first matrix.
_MATMULS = {"linear": 0, "matmul": 0, "mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}


def hardware(device: torch.device) -> Hardware:
    """With the threads of Inductor's code."""
    return describe(device, compat.parallel_num_threads())


def storing_us(device: Hardware, size: float) -> float:
    """For a tensor that is written and read back, where it could have stayed in registers."""
    return 2 * size / device.bytes_per_us + device.mapping_us(size)


def sharing_us(device: Hardware, size: float, stock_us: float) -> float:
    """What stock's op does not cost if it rides on another's passes, of which it needs two."""
    return min(2 * size / device.bytes_per_us, stock_us)


def grown(size: int | torch.SymInt, growth: int) -> int:
    return likely_size(size) * (growth if _varies(size) else 1)


def as_fast(device: Hardware, reason: Reason = reasons.AS_FAST) -> Reason:
    return reasons.UNMEASURED if device.kernels is None else reason


def _varies(size: int | torch.SymInt) -> bool:
    return user_graph.varies(size) and hint(size) is not None


def _has_varying_size(matmul: Node) -> bool:
    sizes = (size for n in matmul.all_input_nodes for size in getattr(example(n), "shape", ()))
    return any(map(user_graph.varies, sizes))


def _flops(node: Node) -> float:
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
    if name not in _MATMULS or len(node.args) <= _MATMULS[name]:
        return 0
    first, result = example(node.args[_MATMULS[name]]), example(node)
    if not (isinstance(first, Tensor) and first.dim() and isinstance(result, Tensor)):
        return 0
    return 2 * likely_size(first.size(-1)) * math.prod(map(likely_size, result.shape))


class Step:
    """The time of a whole graph, and what the rewrites so far have done to it."""

    def __init__(self, graph: Graph, device: torch.device) -> None:
        self._graph, self._device = graph, hardware(device)
        self._regions_us = self._gain_us = self._added_host_us = 0.0
        self._calls_us, self._scatters_us, self._host_us = self._time_around()

    def _time_around(self) -> tuple[float, float, float]:
        """Low estimates of the time of the calls that do not fuse, of scatters, and of the host."""
        device, device_us, scatters_us, launches, trains = self._device, 0.0, 0.0, 0.0, False
        bandwidth = device.bytes_per_us
        for node in self._graph.nodes:
            is_traced, out = isinstance(node.target, compat.OpOverload), likely_bytes(example(node))
            if (flops := _flops(node)) or (is_traced and is_opaque(node)):
                size = out + sum(likely_bytes(example(n)) for n in node.all_input_nodes)
                us = max(flops / device.flops_per_us, size / bandwidth)
                # Before autograd, a matmul stands for those of its gradients too.
                repeats = 3 if not is_traced and example(node).requires_grad else 1
                trains |= repeats > 1 or is_backward(node)
                # About one fused kernel follows each.
                device_us += repeats * (us + 2 * out / bandwidth)
                is_new = device.is_gpu and flops and _has_varying_size(node)
                launches += repeats * (2 + _NEW_MATMUL_LAUNCHES * bool(is_new))
            if is_scatter(node):
                terms = example(node.all_input_nodes[-1])
                is_slow = device.is_gpu and getattr(terms, "dtype", None) in HALF_DTYPES
                copies = _HALF_ATOMICS[out > _CACHED_RESULT] if is_slow else _ATOMICS
                scatters_us += copies * likely_bytes(terms) / bandwidth
        launches += _AUTOGRAD_LAUNCHES if trains else 1
        tangents = map(example, filter(is_tangent, self._graph.find_nodes(op="placeholder")))
        launches += _ENGINE_LAUNCHES * any(isinstance(t, Tensor) and not t.dim() for t in tangents)
        return device_us, scatters_us, launches * _AROUND_A_LAUNCH * device.host_us["inductor"]

    @property
    def speed_up(self) -> float:
        """On the device, at the least."""
        device_us = self._calls_us + self._scatters_us + self._regions_us
        return device_us / max(device_us - self._gain_us, 1e-9)

    def _wall_us(self, device_us: float, host_us: float) -> float:
        host_us *= _SLOW_HOST
        return max(device_us, host_us) if self._device.is_gpu else device_us + host_us

    def _can_afford(self, cost: Cost) -> bool:
        # The regions may be those same scatters.
        device_us = self._calls_us + max(self._scatters_us, self._regions_us + cost.stock_us)
        host_us = self._host_us
        after = self._wall_us(
            device_us - self._gain_us - cost.gain_us, host_us + self._added_host_us + cost.host_us
        )
        return after <= self._wall_us(device_us, host_us) * (1 + _ALLOWANCE)

    def _reason(self, cost: Cost) -> Reason | None:
        if (cost.saves_memory or cost.fixes_order) and self._can_afford(cost):
            return None
        if 0 < cost.stock_us <= cost.host_us:
            return reasons.TOO_SMALL
        gain_us = cost.stock_us - cost.our_us
        if gain_us <= 0:
            return cost.reason
        for us, reason in cost.penalties:
            if (gain_us := gain_us - us) <= 0:
                return reason
        if gain_us <= cost.host_us:
            return reasons.TOO_SMALL
        return None if self._can_afford(cost) else reasons.HOST_BOUND

    def _growth_that_pays(self, estimate: Estimate, elements: int | torch.SymInt) -> int | None:
        """By so much that it surely does, and within the sizes that the graph can be given."""
        for growth in _GROWTHS if _varies(elements) else ():
            if grown(elements, growth) > compat.upper_bound(elements):
                break
            cost = estimate(growth)
            if cost.gain_us > 2 * _SLOW_HOST * max(cost.host_us, 0):
                return growth
            if cost.saves_memory and cost.gain_us > 0:
                return growth
        return None

    def reason_to_decline(self, estimate: Estimate, may_guard: bool) -> Reason | None:
        cost = estimate(1)
        if (reason := self._reason(cost)) and (
            growth := self._growth_that_pays(estimate, cost.elements)
        ):
            # A small first batch must not decide for good. If the rewrite costs too much now, a
            # guard has the graph compiled again once a batch is large enough.
            if self._can_afford(cost) or not may_guard:
                reason = None
            else:
                bool(cost.elements < grown(cost.elements, growth))
                reason = reasons.TOO_SMALL_YET
        return reason

    def add(self, cost: Cost) -> None:
        """Counts a rewrite as made."""
        self._regions_us += cost.stock_us
        self._gain_us += cost.gain_us
        self._added_host_us += cost.host_us
