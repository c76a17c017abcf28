"""Launches Triton kernels with little work on the host.

Triton's JIT works out a kernel's specialisation on every call, which takes longer than a small
kernel runs. So a plan is cached for each layout, and the JIT is asked once for each binary. Counts
that change from batch to batch belong to neither: a plan takes them `rounded_up`, and a kernel
does not specialise on them.
"""

import contextvars
import functools
import hashlib
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .. import _compat

VECTOR_BYTES = 16
WARP = 32

# It is told of each launch: Triton's compiled kernel, the number of programs, and the arguments.
OBSERVER: contextvars.ContextVar[Callable[[Any, int, tuple[Any, ...]], None] | None]
OBSERVER = contextvars.ContextVar("observer", default=None)

# Each compiled kernel, with the function that launches it.
_BINARIES: dict[Hashable, tuple[Any, Callable[..., None] | None]] = {}
# Triton publishes a compiled kernel before it has loaded it, and other threads would launch that.
_FIRST_LAUNCH = threading.Lock()


# Triton's own versions of these two take a microsecond or more.
def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length() if n else 0


def rounded_up(count: int) -> int:
    """To one of four steps between powers of two."""
    shift = max(count.bit_length() - 3, 0)
    return -(-count >> shift) << shift


class Hardware(NamedTuple):
    multiprocessors: int
    has_pdl: bool  # programmatic dependent launch: a kernel starts before the last has ended


@functools.cache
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


def _kind(argument: Any, specialises: bool = True) -> Hashable:
    """What Triton compiles a kernel for, of an argument that is no `constexpr`."""
    if isinstance(argument, Tensor):
        return argument.dtype, specialises and argument.data_ptr() % VECTOR_BYTES == 0
    if isinstance(argument, tuple):
        return tuple(map(_kind, argument))
    if isinstance(argument, int):
        is_wide = not -(2**31) <= argument < 2**31
        return is_wide, specialises and argument == 1, specialises and argument % 16 == 0
    return argument is None  # or else a float


class Launch:
    """A kernel, bound to its last arguments. A call gives the tensors, and then some numbers.

    Every call must bring arguments of the same `_kind`. On meta tensors it only compiles.
    """

    def __init__(
        self,
        kernel: Any,
        arguments: dict[str, Any],
        warps: int,
        pdl: bool = False,
        asserts: bool = False,
        fuses: bool = True,
        stages: int = 3,
    ) -> None:
        self._kernel = kernel
        # The error bounds count on fused multiply-adds, which Triton 3.10 does not make by default.
        self._options = {"num_warps": warps, "launch_pdl": pdl, "enable_fp_fusion": fuses}
        self._options["num_stages"] = stages
        if asserts:
            # Without `debug` Triton drops assertions. With it, it would add its own to every sum.
            self._options |= {"debug": True, "sanitize_overflow": False}
        self._bound = [arguments[name] for name in kernel.arg_names[-len(arguments) :]]
        self._compiled: Any = None
        self._binary: Callable[..., None] | None = None

    def __call__(
        self,
        device: int,
        programs: int,
        tensors: Sequence[Any],
        numbers: Sequence[float | None] = (),
        pointers: Sequence[Any] | None = None,
    ) -> None:
        """`pointers` is for a caller that has read those of the tensors already."""
        if self._binary is not None and device == _compat.current_cuda_device():
            pointers = pointers or [None if t is None else t.data_ptr() for t in tensors]
            stream = _compat.current_raw_stream(device)
            self._binary(programs, stream, *pointers, *numbers, *self._bound)
        elif any(isinstance(tensor, Tensor) and tensor.is_meta for tensor in tensors):
            self._compile((*tensors, *numbers, *self._bound))
        else:
            with _FIRST_LAUNCH, torch.cuda.device(device):
                self._find_and_launch(device, programs, (*tensors, *numbers, *self._bound))
        if observer := OBSERVER.get():
            observer(self._compiled, programs, (*tensors, *numbers, *self._bound))

    def _compile(self, arguments: tuple[Any, ...]) -> None:
        compiled = self._kernel.warmup(*arguments, grid=(1,), **self._options)
        triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)

    def _find_and_launch(self, device: int, programs: int, arguments: tuple[Any, ...]) -> None:
        kinds = (
            argument if is_constant else _kind(argument, specialises)
            for argument, (is_constant, specialises) in zip(
                arguments, _compat.triton_parameters(self._kernel), strict=False
            )
        )
        key = self._kernel.fn, device, *self._options.values(), *kinds
        compiled, binary = _BINARIES.get(key, (None, None))
        if binary:
            binary(programs, _compat.current_raw_stream(device), *arguments)
        else:
            compiled = self._kernel[programs, 1, 1](*arguments, **self._options)
            binary = _compat.bind_triton_kernel(compiled)
            _BINARIES[key] = compiled, binary
        self._compiled, self._binary = compiled, binary


def launch_with_indices(
    kernel: Any, warps: int, device: int, arguments: dict[str, Any], fuses: bool = True
) -> Launch:
    """For a kernel that begins with `wait_for_previous_kernel`, and asserts on its indices."""
    pdl = hardware(device).has_pdl
    return Launch(kernel, arguments | {"PDL": pdl}, warps, pdl, asserts=True, fuses=fuses)


def empty_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Every kernel writes a contiguous result."""
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)
