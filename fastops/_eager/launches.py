"""Shows Triton's launches to the gate's recorder, which sees only ops."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from .. import _compat
from .._triton import launcher
from . import gate

_FLOATS = {"fp32": ctypes.c_float, "fp64": ctypes.c_double}


def parameters(types: tuple[Any, ...], arguments: tuple[Any, ...]) -> Iterator[Tensor | int]:
    """Those of the binary: a tensor for a pointer, and else the bits of a number."""
    for kind, argument in zip(types, arguments, strict=True):
        if isinstance(kind, tuple):
            yield from parameters(kind, argument)
        elif kind in _FLOATS:
            yield int.from_bytes(bytes(_FLOATS[kind](argument)), "little", signed=True)
        elif kind != "constexpr":
            yield argument if kind.startswith("*") else int(argument)


def _record(label: str, kernel: Any, programs: int, arguments: tuple[Any, ...]) -> None:
    if (binary := _compat.describe_triton_kernel(kernel)) is None:
        gate.load().abandon_recording()
    elif programs:
        values = [*parameters(binary.types, arguments), 0, 0]
        tensors = {place: x for place, x in enumerate(values) if isinstance(x, Tensor)}
        words = [0 if place in tensors else x for place, x in enumerate(values)]
        shape = programs, binary.warps * launcher.WARP, binary.shared_bytes
        gate.load().launch(label, binary.function, *shape, words, [*tensors], [*tensors.values()])


@contextlib.contextmanager
def recorded(label: str) -> Iterator[None]:
    """The profiler shows their replays under `label`."""
    token = launcher.OBSERVER.set(functools.partial(_record, label))
    try:
        yield
    finally:
        launcher.OBSERVER.reset(token)
