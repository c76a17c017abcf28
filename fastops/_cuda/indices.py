"""What the kernels that follow indices share."""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from . import launcher


@triton.jit
def take_turn(OVERLAPS: tl.constexpr):
    """Waits for the last kernel, and lets the next one get ready."""
    if OVERLAPS:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def as_row(index, live, rows, WRAPS: tl.constexpr):
    """The row that `index` names, and whether it is a live one that exists."""
    row = tl.where(index < 0, index + rows, index) if WRAPS else index
    return row, live & (row >= 0) & (row < rows)


@triton.jit
def assert_in_range(is_in_range):
    tl.device_assert(is_in_range, "fastops: index out of range")


def bind(
    kernel: Any, programs: int, warps: int, device: int, arguments: dict[str, Any]
) -> launcher.Launch:
    """For a kernel that begins with `take_turn`."""
    overlaps = launcher.hardware(device).overlaps_launches
    return launcher.Launch(
        kernel,
        programs,
        arguments | {"OVERLAPS": overlaps},
        num_warps=warps,
        launch_pdl=overlaps,
        # Without `debug` Triton drops assertions. With it, it would add its own to every sum.
        debug=True,
        sanitize_overflow=False,
    )
