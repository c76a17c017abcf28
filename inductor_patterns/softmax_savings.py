"""By how many floors each kernel beats Inductor's, standing alone. Zero where it does not.

Measured on an H100 and on 2 and 16 x86 cores, by `python -m fastops bench` and on shapes around
its cases.
"""

from .nodes import HALVES
from .profit import Shape


def _few_lanes(shape: Shape) -> bool:
    """Inductor splits these into several launches."""
    return shape.outer * shape.inner <= 128 and shape.n >= 16384


def forward(shape: Shape) -> float:
    if shape.device == "cpu":
        return 3.0
    half, n = shape.dtype in HALVES, shape.n
    if _few_lanes(shape):
        return 1.4
    if shape.inner > 1:
        return 1.0 if half else 0.5 if n > 8 else 0.0
    if n % 4:  # Inductor loads such rows one element at a time
        return 1.0 if n <= 256 or n > 1024 else 0.2 * half
    if n > 1024 and half:
        return 0.6
    return 0.3 if n >= 16384 else 0.0


def backward(shape: Shape) -> float:
    if shape.device == "cpu":
        return 1.5
    half, n = shape.dtype in HALVES, shape.n
    if shape.inner > 1:
        return 0.4 if n > 512 or (half and 8 < n <= 32) else 0.0
    if n % 4 and (n > 16384 or (half and not 128 < n <= 1024)):
        return 0.6
    return 0.3 if n * shape.dtype.itemsize > 128 * 1024 else 0.0


def logsumexp(shape: Shape) -> float:
    return forward(shape)


def logsumexp_backward(shape: Shape) -> float:
    # Inductor's is elementwise, which on a GPU is as good as it gets.
    return 1.5 if shape.device == "cpu" else 0.0
