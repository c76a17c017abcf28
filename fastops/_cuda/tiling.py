"""How each regime is cut into programs. Tuned offline on an H100; nothing is tuned at run time."""

import math
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from .layout import Layout

WARP = 32


class Tiling(NamedTuple):
    lanes: int  # lanes for each program
    block: int  # elements of the axis in one tile
    warps: int
    held: int = 1  # tiles kept in registers; the rest of the axis is streamed
    parts: int = 1  # programs that share one lane
    stages: int | None = None  # streamed tiles in flight, through shared memory

    @property
    def threads_per_lane(self) -> int:
        return max(1, WARP * self.warps // self.lanes)


class Work(NamedTuple):
    """What the choice depends on, beside the layout."""

    itemsize: int
    vector: int  # elements in one load
    inputs: int  # full-size tensors read
    reduces: bool
    has_peak: bool
    multiprocessors: int

    @property
    def registers(self) -> int:
        """For each element."""
        return 2 if self.itemsize == 8 else 1


def choose(layout: Layout, work: Work) -> Tiling:
    if all(s.axis <= 1 for s in layout.strides):
        return _rows(layout.lanes, layout.n, work)
    is_wide = layout.lanes >= 128 * work.multiprocessors and layout.n > 256
    if work.reduces and (is_wide or layout.n > _HELD_COLUMNS[-1][0]):
        return _reduced_columns(layout, work)
    return _columns(layout, work)


def rows_to_join(layout: Layout, widest: int) -> int:
    """Rows of an odd width allow no wide loads, but several of them side by side do."""
    is_dense = layout.is_columns and layout.outer == 1 and layout.strides[0].axis == layout.inner
    is_large = layout.inner > 64 and layout.n > _HELD_COLUMNS[-1][0]
    rows = widest // math.gcd(layout.inner, widest)
    return rows if is_dense and is_large and layout.n % rows == 0 else 1


def merging(layout: Layout, parts: int) -> Tiling:
    """For the launch that only merges each lane's parts into its result."""
    padded = next_power_of_2(parts)
    if layout.is_rows:  # one warp needs no barrier
        return Tiling(1, 1, min(cdiv(padded, 512), 16), held=0)
    lanes = min(next_power_of_2(layout.lanes), max(8, 512 // padded))
    return Tiling(lanes, 1, min(cdiv(lanes * padded, 128), 16), held=0)


def elementwise(itemsize: int) -> tuple[int, int]:
    """The block and the warps."""
    return 4096 // itemsize, 4


def _rows(rows: int, n: int, work: Work) -> Tiling:
    few = rows < work.multiprocessors // 2
    registers = work.registers
    if n * registers <= (32768 if few else 16384):
        return _held_rows(rows, n, work)
    if few and n <= 2**18:
        return Tiling(1, 2048, 4, parts=cdiv(n, 2048))
    if work.reduces:
        block = 16384 // work.itemsize
        # A power of two, which is what the merge pads the parts to.
        programs = next_power_of_2(work.multiprocessors) * (1 if rows * n < 2**23 else 2)
        parts = cdiv(programs, rows) if rows < 2 * work.multiprocessors else 1
        return Tiling(1, block, 8, held=0, parts=max(parts, cdiv(n, 2**24)))
    if few or n > 2**20:
        if n <= 2**21:
            return Tiling(1, 4096, 4 * registers, parts=cdiv(n, 4096))
        return Tiling(1, 8192 // registers, 16, parts=min(cdiv(n, 8192), 512))

    # The second read must hit L2, so the longer the rows, the fewer may be in flight at once.
    if n <= 24576:
        return Tiling(1, 8192 // registers, 16)
    if n * work.itemsize <= 160 * 1024:
        # Two 16-bit inputs pack into the registers of one float32.
        packs = work.itemsize == 2 and work.inputs == 2 and work.vector > 1
        return Tiling(1, 32768 if packs else 16384 // registers, 16)
    return Tiling(1, 32768 // registers // work.inputs, 32)


def _held_rows(rows: int, n: int, work: Work) -> Tiling:
    """Every thread on a row repeats its shuffles and its logarithm, so a row gets few threads."""
    scalar = work.vector == 1
    # Enough threads to read whole sectors, and to keep each one's share in registers.
    coalesced = min(next_power_of_2(cdiv(n, max(7, 2 * work.vector))), WARP if scalar else 8)
    threads = max(coalesced, next_power_of_2(cdiv(n * work.registers, 20 if scalar else 40)))
    # A small tensor is bound by latency instead.
    while rows * threads < 256 * work.multiprocessors and 8 * threads < n:
        threads *= 2
    threads = min(threads, 32 * WARP)

    block = threads * work.vector
    held = cdiv(n, block)
    rows_per_thread = max(1, 8 // next_power_of_2(n)) if held == 1 else 1
    return Tiling(
        max(1, 4 * WARP // threads) * rows_per_thread, block, max(4, threads // WARP), held
    )


# Longest axis, then lanes, block and warps: four elements of each tile for each thread.
_HELD_COLUMNS = (
    (8, 512, 1, 4),
    (32, 128, 2, 4),
    (64, 64, 8, 4),
    (256, 32, 16, 4),
    (512, 32, 32, 8),
    (1024, 16, 64, 8),
)


def _columns(layout: Layout, work: Work) -> Tiling:
    n, registers = layout.n, work.registers
    if n <= 32 and not layout.is_columns:
        return Tiling(128, 1, 4, held=n)  # a transposition: one thread takes a whole lane

    for longest, lanes, block, warps in _HELD_COLUMNS:
        if n <= longest:
            while lanes > 8 and block < n and layout.lanes < lanes * work.multiprocessors // 2:
                lanes, block = lanes // 2, block * 2
            if work.vector == 1 and n > 128:
                warps *= 2  # each scalar load keeps an address in registers
            return Tiling(lanes, block, warps * registers, cdiv(n, block))

    lanes = min(32, next_power_of_2(layout.inner))
    groups = cdiv(layout.lanes, lanes)
    elements = 16384 // registers if work.vector > 1 else 8192 // registers
    if groups >= work.multiprocessors // 2 and n <= 2**15:
        block = min(elements // lanes, next_power_of_2(n) // 2)
        return Tiling(lanes, block, max(4, min(16, lanes * block // 512)))
    block = elements // 2 // lanes
    # Enough parts to fill the device, and to keep every running sum short.
    parts = max(cdiv(2 * work.multiprocessors, groups), cdiv(n, 64 * block))
    return Tiling(lanes, block, 8, parts=min(parts, 8192 // lanes))


def _reduced_columns(layout: Layout, work: Work) -> Tiling:
    """Long columns that are read once."""
    n, processors = layout.n, work.multiprocessors
    loads_wide = work.vector * work.itemsize == 16
    is_small = n <= 4096 and 512 <= layout.lanes <= 16 * processors
    if is_small and loads_wide and not work.has_peak:
        # A second launch would cost more than narrow tiles do.
        block = WARP * work.vector
        return Tiling(16, block, 16, held=cdiv(n, block))

    # A tile is a cache line wide, or several where the rows do not start on one.
    is_ragged = layout.inner * work.itemsize % 128 != 0 and layout.inner >= 256 * processors
    lanes = min(128 // work.itemsize, next_power_of_2(layout.inner))
    if is_ragged:
        lanes *= 8 if work.itemsize == 2 else 4
    block = (16384 // work.itemsize if work.vector > 1 else 4096 // work.registers) // lanes
    groups = cdiv(layout.lanes, lanes)
    if is_ragged:
        parts = max(2 * processors // groups, cdiv(n, 2**14))
        return Tiling(lanes, block, 8, held=0, parts=parts if loads_wide else 8 * parts)
    if work.itemsize == 2 and 0.9 * processors <= groups <= processors and n <= 2**18:
        return Tiling(lanes, 4 * block, 16, held=0)

    # All the programs run at once. Unless staged, a thread's float32 loads wait for each other.
    is_staged = (
        loads_wide and groups < 4 * processors and (work.itemsize > 2 or groups > processors)
    )
    fills_tiles = loads_wide and (is_staged or layout.inner % lanes == 0)
    parts = max(processors * (2 if fills_tiles else 4) // groups, cdiv(n, 2**18))
    return Tiling(lanes, block, 8, held=0, parts=parts, stages=3 if is_staged else None)
