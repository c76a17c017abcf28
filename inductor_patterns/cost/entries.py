"""Where a table holds a kernel, for operands of some shape and layout."""

import math
from collections.abc import Sequence
from typing import NamedTuple

# A GPU's table has one entry for each of these pairs, whose code is alike on both sides.
_SAME_ON_GPU = {"log_softmax": "softmax", "log_softmax_backward": "softmax_backward"}


class Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]  # the stride of the rows unless they are contiguous, and their length


def bits(itemsize: int) -> str:
    return "16-bit" if itemsize == 2 else "32-bit"


def dense(
    kernel: str,
    sizes: Sequence[int],
    strides: Sequence[int],
    itemsize: int,
    dims: Sequence[int],
    on_gpu: bool,
) -> Entry:
    """Of a reduction along `dims`."""
    n = math.prod(sizes[dim] for dim in dims)
    stride = min((strides[dim] for dim in dims if sizes[dim] > 1), default=1)
    layout, shape = ("rows", [n]) if stride <= 1 else ("columns", [stride, n])
    if stride == 1 and dims[-1] - dims[0] >= len(dims):  # as for the channels of images
        layout, shape = "runs", [math.prod(sizes[dim] for dim in dims[1:])]
    words = [*kernel.split(), layout, bits(itemsize)]
    if on_gpu:
        words = [_SAME_ON_GPU.get(word, word) for word in words]
        words += ["unaligned"] * (shape[0] * itemsize % 16 != 0)
    elif layout == "columns":  # steps of whole KiB compete for a few of the cache's sets
        words += ["aliased"] * (stride * itemsize % 1024 == 0)
    return Entry(" ".join(words), tuple(max(size, 1) for size in shape))


def scatter(kind: str, outer: int, inner: int, is_serial: bool = False) -> tuple[str, int]:
    """Its name, and its first coordinate. The second is the bytes of the result."""
    layout, width = ("columns", outer) if outer > 1 and inner < 4 else ("rows", inner)
    return f"{kind} {layout}{' serial' * is_serial}", width
