"""`python -m fastops bench calibrate`: measures the cost model's table for this kind of device."""

import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from inductor_patterns.cost import hardware

from ..._compile import switches
from ..._eager import cost as eager_cost
from ..._eager.mode import eager
from .. import timing
from ..info import device_name
from ..profiling import compile_variant, eager_variant, kernels_run
from . import eager_grid, grid, workers
from .grid import Point

_kernels = torch.ops.fastops


def _times(
    variants: dict[str, Callable[[], Any]], device: str, switch: timing.Switch | None = None
) -> dict[str, float]:
    # A CUDA graph of one short call would replay only as fast as the host can start it.
    calls = {name: [call] * (4 if device == "cuda" else 1) for name, call in variants.items()}
    if device == "cuda":
        return timing.device_times(calls, rounds=1)  # a replay's time hardly varies
    return timing.medians(timing.wall_rounds(calls, calls_per_turn=2, switch=switch))


def _copy_us(device: str, size: int) -> float:
    """For each byte that is read or written."""
    source, target = torch.randn(2, size // 4, device=device)
    return _times({"copy": partial(torch.neg, source, out=target)}, device)["copy"] / (2 * size)


def _host_us(call: Callable[[], Any], device: str) -> float:
    """The GPU's queue holds this many calls, so none waits for it."""

    def turn() -> float:
        getattr(torch, device).synchronize()
        start = time.perf_counter()
        for _ in range(20):
            call()
        return (time.perf_counter() - start) * 1e6 / 20

    return min(turn() for _ in range(101))


def _units(device: str) -> tuple[float, int]:
    return hardware.units(torch.device(device), torch.get_num_threads())


def _points(device: str, is_eager: bool) -> list[Point]:
    return (eager_grid if is_eager else grid).points(device)


def _machine(device: str, is_eager: bool) -> dict[str, Any]:
    on_gpu = device == "cuda"
    bandwidth, processors = _units(device)
    size, side = (256 << 20, 4096) if on_gpu else (8 << 20, 1024)
    matrix = torch.randn(side, side, device=device).to(torch.bfloat16 if on_gpu else torch.float32)
    matmul_us = _times({"matmul": lambda: matrix @ matrix}, device)["matmul"]
    fresh = 1 << 28  # more than the workers' malloc keeps
    fill_us = 0 if on_gpu else _times({"fill": lambda: torch.ones(fresh // 4)}, device)["fill"]
    copy_us = _copy_us(device, size)
    return {
        "machine": f"{device_name(device)}, torch {torch.__version__}",
        "bandwidth": 1 / copy_us / bandwidth,
        "flops": 2 * side**3 / matmul_us / processors,
        "mapping_us_per_byte": max(fill_us / fresh - copy_us, 0),
        "host_us": (_takeovers_host_us if is_eager else _kernels_host_us)(device),
    }


def _takeovers_host_us(device: str) -> dict[str, float]:
    from ..._eager import offers

    switches.enable(force=True)
    calls = {k: eager_variant(call, True) for k, call in eager_grid.tiny_calls(device).items()}
    replayed = {
        f"{k}, replayed": _host_us(call, device) for k, call in calls.items() if k != "loss"
    }
    with offers.observed(lambda *_: None):
        return {kind: _host_us(call, device) for kind, call in calls.items()} | replayed


def _kernels_host_us(device: str) -> dict[str, float]:
    on_gpu = device == "cuda"
    # Tensors of unlike sizes get a kernel each.
    tensors = [torch.randn(rows, 64, device=device) for rows in range(16, 36)]
    few, many = (partial(torch.compile(_sines, dynamic=False), tensors[:n]) for n in (4, 20))
    x, index = tensors[0], torch.randint(16, (100_000 if on_gpu else 100,), device=device)
    csr = _kernels._index_to_csr.default(index[:100], 16, False, None)
    gathered = [x], [index[:100]], "gather 0 0", 0
    calls = {
        "aten": partial(torch.mm, x, x.T),
        "dense": partial(_kernels._softmax.default, x, 1, x.dtype, 1.0),
        "segment": partial(_kernels._segment_reduce.default, *gathered, *csr, "sum", x.dtype, None),
        "sort": partial(
            _kernels._index_to_csr.default, index, 20_000 if on_gpu else 16, False, None
        ),
    }
    host_us = {name: _host_us(call, device) for name, call in calls.items()}
    host_us["inductor"] = (_host_us(many, device) - _host_us(few, device)) / 16
    return host_us


def _sines(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor.sin() for tensor in tensors]


def _prepare(numbers: Sequence[int], device: str, is_eager: bool) -> Callable[[], list[Any]]:
    """Inputs are made anew for timing, since all of them together would not fit in memory."""
    every, threads, compiled = _points(device, is_eager), torch.get_num_threads(), []
    variant = eager_variant if is_eager else compile_variant

    def calls(point: Point, functions: Sequence[Any]) -> dict[str, Callable[[], Any]]:
        torch.set_num_threads(1 if point.is_serial else threads)
        inputs = point.inputs()
        return {str(side): point.run(function, inputs) for side, function in enumerate(functions)}

    def force(point: Point) -> None:
        switches.disable()
        switches.enable(point.rule, force=True)

    for point in (every[number] for number in numbers):
        force(point)
        functions = [variant(point.function, with_rules) for with_rules in (False, True)]
        stock, ours = calls(point, functions).values()
        if not is_eager:  # the first call compiles
            stock(), ours()
        if not kernels_run(ours):
            raise AssertionError(f"{point.name} {point.shape}: no kernel of ours ran")
        compiled.append((point, functions))

    def measure() -> list[Any]:
        rows = []
        for point, functions in compiled:
            force(point)
            us = _times(
                calls(point, functions) | point.extras(),
                device,
                lambda side: eager(is_eager and side == "1"),
            )
            size = point.bytes * (threads if point.is_serial else 1)  # one thread copies slowly
            rows.append((point.name, point.shape, *(t / size for t in point.net(us))))
        return rows

    return measure


def _machine_later(device: str, is_eager: bool) -> Callable[[], dict[str, Any]]:
    return partial(_machine, device, is_eager)


def _as_json(machine: dict[str, Any], kernels: dict[str, Any]) -> str:
    """With three digits, and a line for each kernel."""

    def lines(table: dict[str, Any]) -> str:
        short = json.loads(json.dumps(table), parse_float=lambda text: float(f"{float(text):.3g}"))
        return ",\n".join(f" {json.dumps(key)}: {json.dumps(item)}" for key, item in short.items())

    return f'{{\n{lines(machine)},\n "kernels": {{\n{lines(kernels)}\n }}\n}}\n'


def _stored(path: Path) -> dict[tuple[str, tuple[int, ...]], list[float]]:
    kernels = json.loads(path.read_bytes())["kernels"] if path.exists() else {}
    return {(name, tuple(row[:-2])): row[-2:] for name, rows in kernels.items() for row in rows}


def run(device: str, match: str, jobs: int, is_eager: bool = False) -> None:
    """Measures what the table lacks, and the kernels whose names contain `match`."""
    prefix = eager_cost.TABLES if is_eager else ""
    path = hardware.TABLES / f"{prefix}{hardware.table_name(torch.device(device))}.json"
    if not os.access(path.parent, os.W_OK):
        sys.exit(f"fastops bench: {path.parent} is not writable")
    times, keys = _stored(path), [(point.name, point.shape) for point in _points(device, is_eager)]
    chosen = [number for number, key in enumerate(keys) if match in key[0] or key not in times]
    if not chosen:
        sys.exit(f"fastops bench: no kernel matches {match!r} on {device}")
    # The kernels' times must not include page faults, which the cost model adds itself.
    workers.keep_freed_memory(128 << 20)
    tasks = [partial(_prepare, chosen[job::jobs], device, is_eager) for job in range(jobs)]
    machine, *shares = workers.run([partial(_machine_later, device, is_eager), *tasks], jobs + 1)
    if machine is None or None in shares:
        sys.exit("fastops bench: a measurement failed, so the table is unchanged")

    bytes_per_us = machine["bandwidth"] * _units(device)[0]
    for name, shape, *us_per_byte in (row for share in shares for row in share):
        times[name, shape] = [us * bytes_per_us for us in us_per_byte]
    kernels: dict[str, list[Any]] = {}
    for name, shape in sorted(keys):
        kernels.setdefault(name, []).append([*shape, *times[name, shape]])
    path.write_text(_as_json(machine, kernels))
    print(f"Wrote {path}")
