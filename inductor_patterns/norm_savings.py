"""By how many floors each kernel beats Inductor's, standing alone. Zero where it does not.

Measured on an H100 and on x86 cores, on the benchmark's cases and on shapes around them.
"""

import math

import torch

from .nodes import HALVES
from .profit import FRESH_PAGES, Shape, has_tall_columns


def _has_thin_columns(shape: Shape) -> bool:
    """Inductor leaves most of each vector, or of each load, empty on these."""
    return 1 < shape.stride < 16 and shape.n >= 256


def _transposes_quickly(shape: Shape) -> bool:
    """Our kernel turns tiny rows into columns, at a cost that grows with their length."""
    has_wide_shuffles = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_wide_shuffles or shape.n <= 3 or shape.dtype in HALVES


def forward(p: float, shape: Shape) -> float:
    if shape.device == "cuda":
        return 1.5 if _has_thin_columns(shape) else 0.0
    is_quick = p in (1, 2, 3)
    if not is_quick and not math.isinf(p):
        return 0.0
    if p == 3 and shape.n <= 8:  # the root is most of the work
        return 8.0
    if shape.stride == 1:
        if shape.n <= 8:
            return 2.0 if _transposes_quickly(shape) else 0.0
        # Inductor adds one long row into a single vector.
        return 2.0 if is_quick and shape.n >= 65536 else 0.0
    return 4.0 if is_quick and (has_tall_columns(shape) or _has_thin_columns(shape)) else 0.0


def backward(p: float, shape: Shape) -> float:
    """Only under an infinite p does Inductor's gradient reduce, and so fall behind."""
    if shape.device == "cuda":
        return 0.0
    if math.isinf(p):
        return 4.0 if shape.stride == 1 or shape.stride >= 16 else 0.0
    is_fresh = shape.bytes >= FRESH_PAGES and not shape.has_spare_buffer
    return 0.5 if is_fresh and p in (1, 2, 3) and shape.dtype not in HALVES else 0.0


def normalize(p: float, shape: Shape) -> float:
    if shape.device == "cuda" or p != 2:
        return 0.0
    if shape.stride >= 16:
        return 1.0 if shape.n > 8 else 0.0
    return (
        1.0
        if shape.stride == 1 and (shape.n <= 4 or (shape.n >= 256 and shape.dtype in HALVES))
        else 0.0
    )
