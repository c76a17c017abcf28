"""Runs one program without and with fastops, and measures both."""

import contextlib
import copy
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from .... import _compat
from ...._eager.mode import eager
from ...._lazy.fuse import fuse_head
from ... import timing
from ...profiling import Footprint, footprint, own_backend
from ..measure import COMPILED_SIDES, EAGER_SIDES, Result
from .program import Program, Scale, Workload

_QUEUED_STEPS = 5
_WARM_UP_SHARE = 8  # each variant first runs one in so many of the batches


def _step(work: Workload, function: Callable[..., Any], model: Any, *batch: Any) -> list[Tensor]:
    """Returns the outputs, and then the gradients."""
    with torch.set_grad_enabled(work.trains):
        outputs = function(model, *batch)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    trained = [p for p in model.parameters() if p.requires_grad]
    gradients = torch.autograd.grad(outputs[0], trained, allow_unused=True) if work.trains else ()
    return [*outputs, *(gradient for gradient in gradients if gradient is not None)]


class Variants:
    """Stock's and ours, each compiled on every batch of the program."""

    sides = COMPILED_SIDES
    _switch: Any = None  # as `timing` takes it

    def __init__(self, program: Program, device: str, is_cold: bool = False) -> None:
        torch.manual_seed(0)
        with torch.device(device):
            self._work = program.build(Scale(device == "cuda"))
        self._work.model.to(device)  # PyTorch Geometric makes some parameters on the CPU
        self._models = dict.fromkeys(self.sides, self._work.model)
        if self._work.fuses_head:
            shared = {id(parameter): parameter for parameter in self._work.model.parameters()}
            self._models[self.sides[1]] = fuse_head(copy.deepcopy(self._work.model, shared))
        self._program, self._device = program, device
        self._dynamic = len(self._work.batches) > 1 or None
        self._steps: dict[str, Callable[..., Any]] = {}
        self._compile_us: dict[str, float] = {}
        self._prepare(is_cold)

    def _prepare(self, is_cold: bool) -> None:
        stock, ours = self.sides
        # A process's first compile also imports, and fills sympy's caches, so it is thrown away.
        for name in (stock, stock, ours) if is_cold else (stock, ours):
            with self._compiling(is_cold):
                backend, start = own_backend(name == ours), time.perf_counter()
                self._steps[name] = torch.compile(
                    self._work.step, backend=backend, dynamic=self._dynamic
                )
                self._run(name, self._work.batches[0])
                if is_cold:
                    self._compile_us[name] = (time.perf_counter() - start) * 1e6
                # A frame that several layers share compiles again once it has seen other sizes.
                for batch in self._work.batches[:4]:
                    self._run(name, batch)

    @contextlib.contextmanager
    def _compiling(self, is_cold: bool) -> Iterator[None]:
        _compat.dynamo_pgo.reset_code_state()  # or the second variant would learn from the first
        with (
            _compat.fresh_cache() if is_cold else contextlib.nullcontext(),
            _compat.autograd_config.patch(self._work.autograd_config),
            _compat.dynamo_config.patch(recompile_limit=64),
        ):
            yield

    def _run(self, name: str, batch: tuple[Any, ...]) -> list[Tensor]:
        autocasts = self._work.autocasts and self._device == "cuda"
        forward = torch.autocast(self._device, torch.bfloat16, autocasts)(self._steps[name])
        return _step(self._work, forward, self._models[name], *batch)

    def _stream(self, name: str, shared: Iterator[Any] | None = None) -> Callable[[], object]:
        batches = shared or itertools.cycle(self._work.batches)
        return lambda: self._run(name, next(batches))

    def footprints(self) -> dict[str, Footprint]:
        return {name: footprint(self._stream(name)) for name in self._steps}

    def errors(self) -> dict[str, float]:
        """Of all results and gradients, relative to eager mode in a wider dtype."""
        work, batch = self._work, self._work.batches[0]
        eager(False)
        wide = torch.float32 if self._device == "cuda" else torch.float64
        widened = (t.to(wide, copy=True) if t.is_floating_point() else t for t in batch)
        with mock.patch.object(Tensor, "float", lambda tensor: tensor.to(wide)):
            exact = _step(work, work.step, copy.deepcopy(work.model).to(wide), *widened)

        def norm(tensors: Any) -> float:
            return torch.stack([t.detach().to(wide).norm() for t in tensors]).norm().item()

        def error(name: str) -> float:
            # A step may edit its batch. One tensor that became two would have it compile again.
            copies = {t: t.clone() for t in batch}
            results = self._run(name, tuple(copies[t] for t in batch))
            return norm(itertools.starmap(torch.sub, zip(results, exact, strict=True)))

        return {name: error(name) / norm(exact) for name in self._steps}

    def measure(self) -> Result:
        errors, device_us = self.errors(), {}
        # cuBLAS chooses anew for each size that it meets, so no variant may follow the other's.
        batches = itertools.cycle(self._work.batches)
        streams = {name: self._stream(name, batches) for name in self._steps}
        if self._device == "cuda":
            # Where sizes change, the allocator grows and cuBLAS loads kernels for many steps.
            for _ in range(len(self._work.batches) // _WARM_UP_SHARE):
                for stream in streams.values():
                    stream()
            # Wall times first: once the profiler has looked at the GPU, every launch costs more.
            us = timing.queued_times(streams, _QUEUED_STEPS, self._switch)
            device_us = {name: timing.busy_time(self._stream(name)) for name in streams}
        else:
            us = timing.wall_times(
                {name: [stream] for name, stream in streams.items()}, switch=self._switch
            )
        footprints = self.footprints()
        return Result(
            name=self._program.name,
            group=self._program.group,
            clock="wall",
            us=us,
            kernels=footprints[self.sides[1]].kernels,
            peak_bytes={name: found.peak_bytes for name, found in footprints.items()},
            device_us=device_us,
            compile_us=self._compile_us,
            errors=errors,
            matmul_flops={name: found.matmul_flops for name, found in footprints.items()},
        )


class EagerVariants(Variants):
    """Without and with eager mode."""

    sides = EAGER_SIDES

    def _prepare(self, is_cold: bool) -> None:
        self._steps = dict.fromkeys(self.sides, self._work.step)

    def _switch(self, name: str) -> None:
        eager(name == self.sides[1])

    def _stream(self, name: str, shared: Iterator[Any] | None = None) -> Callable[[], object]:
        # Of sizes that keep changing only the first few are replayed, so they are not typical.
        return super()._stream(name, shared or itertools.cycle(reversed(self._work.batches)))

    def _run(self, name: str, batch: tuple[Any, ...]) -> list[Tensor]:
        self._switch(name)
        return super()._run(name, batch)
