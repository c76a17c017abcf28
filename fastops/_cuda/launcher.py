"""Launches a Triton kernel whose specialisation a plan has settled, without asking it again."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

VECTOR_BYTES = 16


class Hardware(NamedTuple):
    multiprocessors: int
    overlaps_launches: bool  # a kernel may start before the last has ended, and wait for it


def hardware(device: int) -> Hardware:
    properties = torch.cuda.get_device_properties(device)
    return Hardware(properties.multi_processor_count, properties.major >= 9)


def _bind(kernel: Any, grid: tuple[int, int, int]) -> Callable[..., None]:
    """`kernel[grid]` without Triton's profiling hooks, which are a third of its cost."""
    run, function, metadata = kernel.run, kernel.function, kernel.packed_metadata
    return lambda stream, *args: run(*grid, stream, function, metadata, None, None, None, *args)


class Launch:
    """A kernel, bound to its grid and to every argument after the tensors and the floats.

    Each call must bring the same dtypes, and pointers that are aligned alike.
    """

    def __init__(
        self, kernel: Any, programs: int, arguments: dict[str, Any], **options: Any
    ) -> None:
        self._kernel = kernel
        self._grid = (programs, 1, 1)
        self._options = options
        self._arguments = tuple(arguments[name] for name in kernel.arg_names[-len(arguments) :])
        self._compiled: Callable[..., None] | None = None

    def __call__(
        self,
        device: int,
        tensors: tuple[Tensor | None, ...],
        pointers: tuple[int | None, ...],
        floats: tuple[float, ...],
    ) -> None:
        # The JIT works out its specialisation on every call, which takes longer than a small
        # kernel runs.
        if self._compiled is not None and device == torch._C._cuda_getDevice():
            stream = torch._C._cuda_getCurrentRawStream(device)
            self._compiled(stream, *pointers, *floats, *self._arguments)
            return
        with torch.cuda.device(device):
            kernel = self._kernel[self._grid](*tensors, *floats, *self._arguments, **self._options)
            if kernel is not None:  # the interpreter compiles nothing
                self._compiled = _bind(kernel, self._grid)

    def on(self, device: int, *tensors: Tensor | None, floats: tuple[float, ...] = ()) -> None:
        """For a caller that has not read the pointers already."""
        self(device, tensors, tuple([None if t is None else t.data_ptr() for t in tensors]), floats)
