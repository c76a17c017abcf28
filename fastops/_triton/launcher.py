"""Launches Triton kernels with little work on the host.

Triton's JIT works out a kernel's specialisation on every call, which takes longer than a small
kernel runs. So a plan is cached for each layout, and its `Launch` asks the JIT only once.
"""

import functools
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .. import _compat

VECTOR_BYTES = 16
WARP = 32


class Hardware(NamedTuple):
    multiprocessors: int
    # With programmatic dependent launch, a kernel starts before the last has ended, and waits for
    # it.
    has_pdl: bool


def hardware(device: int) -> Hardware:
    properties = torch.cuda.get_device_properties(device)
    return Hardware(properties.multi_processor_count, properties.major >= 9)


@triton.jit
def wait_for_previous_kernel(PDL: tl.constexpr):
    """It also lets the next kernel get ready."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


class Constants:
    """The base of a frozen dataclass that a kernel takes as one compile-time argument."""

    @functools.cached_property
    def cache_key(self) -> str:
        """Triton keys its disk cache by this, so it covers the source of each jitted member."""
        members = [str(getattr(member, "cache_key", member)) for member in vars(self).values()]
        return hashlib.sha256(repr(members).encode()).hexdigest()

    def __repr__(self) -> str:
        return f"{type(self).__name__}_{self.cache_key[:16]}"  # which goes into symbol names


class Launch:
    """A kernel, bound to its grid and to every argument after the tensors and the floats.

    Each call must bring the same dtypes, and pointers that are aligned alike.
    """

    def __init__(
        self,
        kernel: Any,
        programs: int,
        arguments: dict[str, Any],
        warps: int,
        pdl: bool = False,
        asserts: bool = False,
    ) -> None:
        self._kernel = kernel
        self._grid = (programs, 1, 1)
        # The error bounds count on fused multiply-adds, which Triton 3.10 no longer makes by
        # default.
        self._options = {"num_warps": warps, "launch_pdl": pdl, "enable_fp_fusion": True}
        if asserts:
            # Without `debug` Triton drops assertions. With it, it would add its own to every sum.
            self._options |= {"debug": True, "sanitize_overflow": False}
        self._arguments = tuple(arguments[name] for name in kernel.arg_names[-len(arguments) :])
        self._compiled: Callable[..., None] | None = None

    def __call__(self, device: int, *tensors: Tensor | None) -> None:
        self.with_pointers(device, tensors, [None if t is None else t.data_ptr() for t in tensors])

    def with_pointers(
        self, device: int, tensors: Any, pointers: Any, floats: tuple[float, ...] = ()
    ) -> None:
        """For a caller that has read the pointers already."""
        if self._compiled is not None and device == _compat.current_cuda_device():
            self._compiled(_compat.current_raw_stream(device), *pointers, *floats, *self._arguments)
            return
        with torch.cuda.device(device):
            kernel = self._kernel[self._grid](*tensors, *floats, *self._arguments, **self._options)
        self._compiled = _compat.bind_triton_kernel(kernel, self._grid)


def launch_with_indices(
    kernel: Any, programs: int, warps: int, device: int, arguments: dict[str, Any]
) -> Launch:
    """For a kernel that begins with `wait_for_previous_kernel`, and asserts on its indices."""
    pdl = hardware(device).has_pdl
    return Launch(kernel, programs, arguments | {"PDL": pdl}, warps, pdl, asserts=True)


def empty_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Every kernel writes a contiguous result."""
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)
