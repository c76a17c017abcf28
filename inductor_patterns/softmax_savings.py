"""By how many floors each kernel beats Inductor's, standing alone. Zero where it does not.

Measured on an H100 and on x86 cores, on the benchmark's cases and on shapes around them.
"""

from .nodes import HALVES
from .profit import FRESH_PAGES, Shape


def _fills_cpu_vectors(shape: Shape) -> bool:
    return shape.n >= 10 and (shape.inner == 1 or shape.inner >= 16)


def forward(shape: Shape) -> float:
    if shape.device == "cpu":
        return 1.5 if _fills_cpu_vectors(shape) else 0.0
    half, n = shape.dtype in HALVES, shape.n
    if shape.outer * shape.inner <= 128 and n >= 16384:  # Inductor takes several launches
        return 1.0
    if shape.inner > 1:
        return 1.0 if half else 0.5 if n > 8 else 0.0
    if n % 4:  # Inductor loads such rows one element at a time
        return 1.0 if n <= 256 or n > 1024 else 0.2 * half
    if n > 1024 and half:
        return 0.6
    return 0.3 if n >= 16384 else 0.0


def _gpu_backward(shape: Shape) -> float:
    half, n = shape.dtype in HALVES, shape.n
    if shape.inner > 1:
        return 0.4 if n > 512 or (half and 8 < n <= 32) else 0.0
    if n % 2 and (n > 16384 or (half and not 128 < n <= 1024)):
        return 0.6
    return 0.3 if n * shape.dtype.itemsize > 128 * 1024 else 0.0


def _cpu_backward(shape: Shape, has_quicker_rows: bool) -> float:
    # These do little arithmetic, so working in place is worth more than our kernel is.
    if shape.has_spare_buffer or not _fills_cpu_vectors(shape):
        return 0.0
    is_quicker = shape.bytes >= 8 << 20 if shape.inner > 1 else has_quicker_rows
    return 0.5 if is_quicker or shape.bytes >= FRESH_PAGES else 0.0


def softmax_backward(shape: Shape) -> float:
    return _cpu_backward(shape, False) if shape.device == "cpu" else _gpu_backward(shape)


def log_softmax_backward(shape: Shape) -> float:
    if shape.device == "cpu":
        return _cpu_backward(shape, shape.n >= 256 or shape.dtype in HALVES)
    return _gpu_backward(shape)


def logsumexp_backward(shape: Shape) -> float:
    # Inductor's is elementwise, and ours can only win on page faults.
    is_fresh = shape.device == "cpu" and shape.bytes >= FRESH_PAGES
    return _cpu_backward(shape, False) if is_fresh else 0.0
