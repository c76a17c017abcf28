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
    if work.reduces and layout.n > _HELD_COLUMNS[-1][0]:
        return _reduced_columns(layout, work)
    return _columns(layout, work)


def rows_to_join(layout: Layout, widest: int) -> int:
    """Rows of an odd width allow no wide loads, but several of them side by side do."""
    is_dense = layout.is_columns and layout.outer == 1 and layout.strides[0].axis == layout.inner
    if (
        not is_dense
        or layout.inner <= 64
        or layout.n <= _HELD_COLUMNS[-1][0]
        or layout.inner % widest == 0
    ):
        return 1
    return math.gcd(layout.n, JOIN * widest // math.gcd(layout.inner, JOIN * widest))


JOIN = 2


def merging(layout: Layout, parts: int) -> Tiling:
    """For the launch that only merges each lane's parts into its result."""
    padded = next_power_of_2(parts)
    lanes = 1 if layout.is_rows else min(next_power_of_2(layout.lanes), max(8, 512 // padded))
    return Tiling(lanes, 1, min(max(lanes * padded // 128, 1), 16), held=0)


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
        parts = cdiv(4 * work.multiprocessors, rows) if rows < 2 * work.multiprocessors else 1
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
    if (
        work.vector * work.itemsize == 16
        and not work.has_peak
        and n <= 4096
        and 512 <= layout.lanes <= 16 * processors
    ):
        # So little work that a second launch would cost more than narrow tiles do.
        block = 16 * WARP * work.vector // 16
        return Tiling(16, block, 16, held=cdiv(n, block))

    # Tiles are a cache line wide, and all the programs run at once.
    lanes = min(128 // work.itemsize, next_power_of_2(layout.inner))
    groups = cdiv(layout.lanes, lanes)
    block = 16384 // work.itemsize // lanes
    if 0.9 * processors <= groups < 4 * processors:
        warps = 16 if groups <= processors else 8
        return Tiling(lanes, block * warps // 4, warps, held=0, parts=cdiv(n, 2**18))
    is_large = n * layout.lanes * work.itemsize > 128 << 20
    programs = processors * (
        4 if is_large or work.vector * work.itemsize < 16 or lanes > layout.inner else 2
    )
    return Tiling(lanes, block, 8, held=0, parts=max(programs // groups, 1))
