"""Chooses the tile sizes of a dense reduction. They were tuned offline, on an H100."""

import math
from typing import NamedTuple

from ..launcher import WARP, cdiv, next_power_of_2
from ..layout import Layout


class Tiling(NamedTuple):
    rows: int  # for each program
    block: int  # elements of the axis in one tile
    warps: int
    held: int = 1  # tiles kept in registers; the rest of the axis is streamed
    parts: int = 1  # programs that share one row
    stages: int | None = None  # streamed tiles in flight, through shared memory

    @property
    def threads_per_row(self) -> int:
        return max(1, WARP * self.warps // self.rows)


class Work(NamedTuple):
    """What the choice depends on, beside the layout."""

    itemsize: int
    vector: int  # elements in one load
    inputs: int  # full-size tensors read
    reduces: bool  # to one result for each row
    has_max: bool
    multiprocessors: int

    @property
    def registers(self) -> int:
        """For each element."""
        return 2 if self.itemsize == 8 else 1


def choose(layout: Layout, work: Work) -> Tiling:
    if all(s.axis <= 1 for s in layout.strides):
        return _contiguous(layout.rows, layout.n, work)
    is_wide = layout.rows >= 128 * work.multiprocessors and layout.n > 256
    if work.reduces and (is_wide or layout.n > _HELD_STRIDED[-1][0]):
        return _strided_once(layout, work)
    return _strided(layout, work)


def steps_to_join(layout: Layout, widest: int) -> int:
    """An odd number of adjacent rows allows no wide loads, but several steps of the axis do."""
    is_dense = (
        layout.has_adjacent_rows and layout.outer == 1 and layout.strides[0].axis == layout.inner
    )
    is_large = layout.inner > 64 and layout.n > _HELD_STRIDED[-1][0]
    steps = widest // math.gcd(layout.inner, widest)
    return steps if is_dense and is_large and layout.n % steps == 0 else 1


def for_merging(layout: Layout, parts: int) -> Tiling:
    """For the launch that only merges each row's parts into its result."""
    padded = next_power_of_2(parts)
    if layout.has_contiguous_rows:  # one warp needs no barrier
        return Tiling(1, 1, min(cdiv(padded, 512), 16), held=0)
    rows = min(next_power_of_2(layout.rows), max(8, 512 // padded))
    return Tiling(rows, 1, min(cdiv(rows * padded, 128), 16), held=0)


def _contiguous(rows: int, n: int, work: Work) -> Tiling:
    few = rows < work.multiprocessors // 2
    registers = work.registers
    if n * registers <= (32768 if few else 16384):
        return _held_contiguous(rows, n, work)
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


def _held_contiguous(rows: int, n: int, work: Work) -> Tiling:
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


# Longest axis, then rows, block and warps: four elements of each tile for each thread.
_HELD_STRIDED = (
    (8, 512, 1, 4),
    (32, 128, 2, 4),
    (64, 64, 8, 4),
    (256, 32, 16, 4),
    (512, 32, 32, 8),
    (1024, 16, 64, 8),
)


def _strided(layout: Layout, work: Work) -> Tiling:
    n, registers = layout.n, work.registers
    if n <= 32 and not layout.has_adjacent_rows:
        return Tiling(128, 1, 4, held=n)  # a transposition: one thread takes a whole row

    for longest, rows, block, warps in _HELD_STRIDED:
        if n <= longest:
            while rows > 8 and block < n and layout.rows < rows * work.multiprocessors // 2:
                rows, block = rows // 2, block * 2
            if work.vector == 1 and n > 128:
                warps *= 2  # each scalar load keeps an address in registers
            return Tiling(rows, block, warps * registers, cdiv(n, block))

    rows = min(32, next_power_of_2(layout.inner))
    groups = cdiv(layout.rows, rows)
    elements = 16384 // registers if work.vector > 1 else 8192 // registers
    if groups >= work.multiprocessors // 2 and n <= 2**15:
        block = min(elements // rows, next_power_of_2(n) // 2)
        return Tiling(rows, block, max(4, min(16, rows * block // 512)))
    block = elements // 2 // rows
    # Enough parts to fill the device, and to keep every running sum short.
    parts = max(cdiv(2 * work.multiprocessors, groups), cdiv(n, 64 * block))
    return Tiling(rows, block, 8, parts=min(parts, 8192 // rows))


def _strided_once(layout: Layout, work: Work) -> Tiling:
    """Long strided rows that are read once."""
    n, processors = layout.n, work.multiprocessors
    loads_wide = work.vector * work.itemsize == 16
    is_small = n <= 4096 and 512 <= layout.rows <= 16 * processors
    if is_small and loads_wide and not work.has_max:
        # A second launch would cost more than narrow tiles do.
        block = WARP * work.vector
        return Tiling(16, block, 16, held=cdiv(n, block))

    # A tile is a cache line wide, or several where the steps of the axis do not start on one.
    is_ragged = layout.inner * work.itemsize % 128 != 0 and layout.inner >= 256 * processors
    rows = min(128 // work.itemsize, next_power_of_2(layout.inner))
    if is_ragged:
        rows *= 8 if work.itemsize == 2 else 4
    block = (16384 // work.itemsize if work.vector > 1 else 4096 // work.registers) // rows
    groups = cdiv(layout.rows, rows)
    if is_ragged:
        parts = max(2 * processors // groups, cdiv(n, 2**14))
        return Tiling(rows, block, 8, held=0, parts=parts if loads_wide else 8 * parts)
    if work.itemsize == 2 and 0.9 * processors <= groups <= processors and n <= 2**18:
        return Tiling(rows, 4 * block, 16, held=0)

    # All the programs run at once. Unless staged, a thread's float32 loads wait for each other.
    is_staged = (
        loads_wide and groups < 4 * processors and (work.itemsize > 2 or groups > processors)
    )
    fills_tiles = loads_wide and (is_staged or layout.inner % rows == 0)
    parts = max(processors * (2 if fills_tiles else 4) // groups, cdiv(n, 2**18))
    return Tiling(rows, block, 8, held=0, parts=parts, stages=3 if is_staged else None)
