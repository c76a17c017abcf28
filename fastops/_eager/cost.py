"""Whether a takeover pays, by the table that `bench calibrate --eager` measures."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from inductor_patterns.core import reasons
from inductor_patterns.cost import entries, hardware
from inductor_patterns.cost.hardware import Hardware

TABLES = "eager_"  # with which their names begin
# No smaller call is offered. Even a copy of this much takes about as long as a trip to Python.
LEAST_BYTES = {"cpu": 128 << 10, "cuda": 4 << 20}
# How many times its host time a call must save. The table's are of a tight loop, and between real
# kernels Python finds the caches cold. A step on a GPU may wait for the host, and so gain nothing.
_MARGINS = {"cpu": 3, "cuda": 10}
# A replay needs less, since torch's own call takes much of the same host time.
_REPLAY_MARGIN = 2
_LONGEST_SHORT_SORT = 1 << 16  # on a GPU, which takes more launches for a longer one
# The least that a GPU takes for each term of a row, where torch adds them one after another.
_SERIAL_TERM_US = 0.38
_ROW_BYTES = 64  # whose copy takes as long as to find and read where a row's terms begin
_MERGING_BYTES = 32  # the same, to merge a reduced element with the one that was there
_TABLE_THREADS = 2
# From this release on, torch adds aligned slices on a GPU by vectors. An older table cannot tell
# how quick that is.
_VECTOR_ATOMICS = TorchVersion("2.13.0.dev0")
_UNMEASURED = reasons.UNMEASURED._replace(advice="run `python -m fastops bench calibrate --eager`")


class Cost(NamedTuple):
    stock_us: float
    our_us: float
    host: str  # its kind of work on the host, as the table names it


Estimate = Callable[[Hardware], Cost]


@functools.cache
def _describe(device: torch.device, threads: int) -> Hardware:
    return hardware.describe(device, threads, TABLES)


def is_measured(device: str) -> bool:
    """Without starting CUDA, which would break a later fork."""
    pattern = "sm_*" if device == "cuda" else hardware.table_name(torch.device(device))
    return any(hardware.TABLES.glob(f"{TABLES}{pattern}.json"))


def dense(
    kernel: str,
    x: Tensor,
    dims: Sequence[int],
    passes: int,
    host: str = "dense",
    is_copied: bool = False,
) -> Estimate:
    """For a kernel along `dims`, which reads and writes so many tensors like `x`.

    If it `is_copied`, both sides first make it contiguous.
    """

    def estimate(device: Hardware) -> Cost:
        strides = [math.prod(x.shape[a + 1 :]) for a in range(x.dim())] if is_copied else x.stride()
        name, shape = entries.dense(kernel, x.shape, strides, x.itemsize, dims, x.is_cuda)
        return Cost(*device.kernel_us(passes * x.nbytes, name, *shape), host)

    return estimate


def scatter_entry(kernel: str, terms: Tensor, dim: int) -> tuple[str, int]:
    outer, inner = math.prod(terms.shape[:dim]), math.prod(terms.shape[dim + 1 :])
    name, width = entries.scatter(kernel, outer, inner)
    return f"{name} {entries.bits(terms.itemsize)}", width


def _most_terms_of_a_row(index: Tensor, rows: int) -> int:
    """It waits for the GPU, once for all the calls that are alike, where that is allowed."""
    if torch.cuda.is_current_stream_capturing() or torch.cuda.get_sync_debug_mode():
        return 0
    bins, index = min(rows, index.numel()), index.flatten()
    ones = index.new_ones((), dtype=torch.int32).expand_as(index)
    return int(ones.new_zeros(bins).index_add_(0, index % bins, ones).max())


def scatter(kernel: str, terms: Tensor, dim: int, index: Tensor, rows: int) -> Estimate:
    """For a reduction of the slices of `terms` into so many rows."""

    def estimate(device: Hardware) -> Cost:
        count = terms.size(dim)
        written = terms.nbytes // count * rows
        stock_us, our_us = device.kernel_us(
            terms.nbytes, *scatter_entry(kernel, terms, dim), written
        )
        # A scatter swaps each 16-bit term in until that succeeds, and `index_put` walks each row.
        is_serial = kernel == "index_put" or (kernel.startswith("scatter") and terms.itemsize == 2)
        if is_serial and terms.is_cuda:
            stock_us += _SERIAL_TERM_US * _most_terms_of_a_row(index, rows)
        is_aligned = terms.is_cuda and terms.nbytes // count % 16 == 0
        is_outdated = device.torch_version < _VECTOR_ATOMICS <= torch.__version__
        if is_aligned and is_outdated and kernel in ("index_add", "scatter_add"):
            stock_us = terms.nbytes / device.bytes_per_us
        # Our kernels visit every row, which counts where there are more than in the table's runs.
        # Torch's gradient of an embedding writes them all too.
        untouched = 0 if kernel == "embedding" else max(written - terms.nbytes, 0)
        our_us += (_ROW_BYTES * rows + 2 * untouched) / device.bytes_per_us
        if kernel == "scatter_reduce":
            our_us += _MERGING_BYTES * written / terms.itemsize / device.bytes_per_us
        our_us += device.kernel_us(8 * count, "sort", count)[1]
        is_long = terms.is_cuda and count > _LONGEST_SHORT_SORT
        return Cost(stock_us, our_us, "long segment" if is_long else "segment")

    return estimate


def gather_entry(kernel: str, x: Tensor, on_gpu: bool) -> tuple[str, int]:
    width = math.prod(x.shape[1:])
    is_unaligned = on_gpu and width * x.itemsize % 16 != 0
    return f"{kernel} rows {entries.bits(x.itemsize)}{' unaligned' * is_unaligned}", width


def gather(kernel: str, x: Tensor, count: int) -> Estimate:
    """For a copy of so many of the rows of `x`."""

    def estimate(device: Hardware) -> Cost:
        entry = gather_entry(kernel, x, x.is_cuda)
        times = device.kernel_us(x.nbytes // x.size(0) * count, *entry, x.nbytes)
        return Cost(*times, "dense")

    return estimate


def reason_to_decline(
    estimate: Estimate, operand: Tensor, will_replay: bool
) -> reasons.Reason | None:
    threads = torch.get_num_threads()
    device = _describe(operand.device, threads)
    if device.kernels is None:
        return _UNMEASURED
    if operand.dtype == torch.float64:
        return reasons.FLOAT64
    stock_us, our_us, host = estimate(device)
    if operand.is_cpu:  # some of torch's kernels are serial, and lose nothing with fewer threads
        stock_us *= min(threads / _TABLE_THREADS, 1)
    if will_replay:
        margin_us = _REPLAY_MARGIN * device.host_us[f"{host}, replayed"]
    else:
        margin_us = _MARGINS[operand.device.type] * device.host_us[host]
    if stock_us <= our_us:
        return reasons.ATEN_AS_FAST
    return reasons.TOO_SMALL if stock_us - our_us <= margin_us else None
