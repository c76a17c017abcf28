"""Lets a process that has no GPU fill Triton's cache on disk for one that has."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia
from triton.compiler import make_backend
from triton.runtime import driver

from .. import _compat, _gpu
from . import launcher


@dataclass(frozen=True)
class Compiler:
    """How one process compiles for one GPU. In another, it stands in for Triton's driver."""

    target: GPUTarget
    hardware: launcher.Hardware
    # Part of each key in the cache. It names ptxas, and Inductor's workers choose their own.
    backend_hash: str
    environment: tuple[tuple[str, str], ...]

    @classmethod
    def of(cls, device: int) -> "Compiler":
        major, minor = _gpu.capability(device)
        target = GPUTarget("cuda", 10 * major + minor, launcher.WARP)
        settings = tuple(item for item in os.environ.items() if item[0].startswith("TRITON_"))
        return cls(target, launcher.hardware(device), make_backend(target).hash(), settings)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Within it, a kernel that is called on meta tensors is compiled."""
        others = {k: v for k, v in os.environ.items() if not k.startswith("TRITON_")}
        backend = type(make_backend(self.target))
        with (
            mock.patch.dict(os.environ, others | dict(self.environment), clear=True),
            mock.patch.object(launcher, "hardware", return_value=self.hardware),
            mock.patch.object(backend, "hash", return_value=self.backend_hash),
            mock.patch.object(driver, _compat.ACTIVE_DRIVER, self),
        ):
            yield

    def get_current_device(self) -> "Compiler":
        return self  # by which the JIT keys the binaries that it has in memory

    def get_current_stream(self, device: "Compiler") -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return self.target

    def launcher_cls(self, *kernel: Any) -> None:
        """Triton 3.6 builds a C module for each signature. Later ones share a single launcher."""
        if hasattr(nvidia, "make_launcher"):
            nvidia.CudaLauncher(*kernel)
