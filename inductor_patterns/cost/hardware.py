"""What the cost model knows of a device: its properties, and the table measured on its kind.

`python -m fastops bench calibrate` writes the tables. For each kernel, one holds stock's time and
ours on a grid of shapes. They are in copy times, so that they carry over to other sizes, and to a
device of the same kind with another bandwidth.
"""

import bisect
import functools
import json
import math
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

TABLES = Path(__file__).with_name("tables")
# A device without a table borrows the costs of the host from these, and none of their gains.
_STAND_INS = {"cpu": "x86_64", "cuda": "sm_90"}
# The table's calls are on tensors too small to share. A real one starts and joins every thread.
_US_PER_THREAD = 2
# How far stock may be quicker than in a table. One for the CPU stands for many unlike processors.
_GPU_NOISE, _CPU_NOISE = 0.05, 0.2
# From this size on, malloc maps fresh pages for every tensor.
_ALWAYS_MAPPED = 32 << 20

Row = Sequence[float]  # the coordinates of a shape, then stock's time and ours


class Hardware(NamedTuple):
    is_gpu: bool
    bytes_per_us: float  # of a copy, counting what it reads and writes
    flops_per_us: float
    mapping_us_per_byte: float  # to fault in memory that is fresh from the operating system
    host_us: dict[str, float]  # for one call, by its kind
    kernels: dict[str, list[Row]] | None  # None if this kind of device has not been measured
    torch_version: str  # with which it was

    @property
    def launch_us(self) -> float:
        """What the host saves for each kernel of Inductor's that goes. A CPU's share one call."""
        return self.host_us["inductor"] * self.is_gpu

    def copy_times(self, kernel: str, *coordinates: float) -> tuple[float, float] | None:
        """Stock's and ours."""
        rows = (self.kernels or {}).get(kernel)
        return _interpolate(rows, coordinates) if rows else None

    def kernel_us(self, size: float, kernel: str, *shape: float) -> tuple[float, float]:
        """Stock's time and ours, on `size` bytes. Where nothing was measured, neither is ahead."""
        measured = self.copy_times(kernel, *shape)
        noise = _GPU_NOISE if self.is_gpu else _CPU_NOISE
        stock, ours = (measured[0] * (1 - noise), measured[1]) if measured else (1, 1)
        return stock * size / self.bytes_per_us, ours * size / self.bytes_per_us

    def mapping_us(self, size: float, is_ours: bool = False) -> float:
        """For a new tensor. Ours ask for huge pages, which save half or more where they are had."""
        return size * self.mapping_us_per_byte / (1 + is_ours) if size >= _ALWAYS_MAPPED else 0


def _interpolate(rows: Sequence[Row], point: Sequence[float]) -> tuple[float, float]:
    """Along each axis in turn, on logarithmic scales. Beyond the grid, its edge holds."""
    if not point:
        return rows[0][0], rows[0][1]
    steps = sorted({row[0] for row in rows})
    after = bisect.bisect_left(steps, point[0])
    low, high = steps[max(after - 1, 0)], steps[min(after, len(steps) - 1)]
    share = math.log(point[0] / low) / math.log(high / low) if high > low else 0
    (a, b), (c, d) = (
        _interpolate([row[1:] for row in rows if row[0] == step], point[1:]) for step in (low, high)
    )
    return a * (c / a) ** share, b * (d / b) ** share


def table_name(device: torch.device) -> str:
    if device.type == "cpu":
        return platform.machine()
    properties = torch.cuda.get_device_properties(device)
    return "rocm" if torch.version.hip else f"sm_{properties.major}{properties.minor}"


def units(device: torch.device, threads: int) -> tuple[float, int]:
    """What a table's bandwidth, and its flops, are multiples of."""
    if device.type == "cpu":
        return threads, threads
    gpu = torch.cuda.get_device_properties(device)
    # The clock is in kHz, the width in bits, and a cycle has two transfers.
    return gpu.memory_clock_rate * gpu.memory_bus_width / 4000, gpu.multi_processor_count


@functools.cache
def _read(name: str) -> dict[str, Any] | None:
    path = TABLES / f"{name}.json"
    return json.loads(path.read_bytes()) if path.exists() else None


def describe(device: torch.device, threads: int, prefix: str = "") -> Hardware:
    """Eager mode has tables of its own, whose names have a `prefix`."""
    own = _read(prefix + table_name(device))
    table: Any = own or _read(_STAND_INS[device.type])
    bandwidth, processors = units(device, threads)
    threads_us = _US_PER_THREAD * processors * (device.type == "cpu")
    return Hardware(
        device.type == "cuda",
        table["bandwidth"] * bandwidth,
        table["flops"] * processors,
        table["mapping_us_per_byte"],
        {kind: us + threads_us * (kind != "inductor") for kind, us in table["host_us"].items()},
        own and own["kernels"],
        table["machine"].rpartition("torch ")[2],
    )
