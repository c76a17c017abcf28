"""Sorts the positions of an index vector by the row that they name, into `rowptr` and `perm`.

A position's place in `perm`, and a row's entry in `rowptr`, are both the number of keys that are
smaller. A key is a row followed by the bits of a position in its run, so the sort is stable. Two
kernels answer such queries, which are numbered positions first and rows after. One compares with
every key of a run, and the other searches every sorted run.

That takes a few microseconds, where a radix sort takes 50. Long lists go to `torch.sort`.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..checks import as_row, assert_in_range, check_indices, require
from ..launcher import Launch, cdiv, launch_with_indices, next_power_of_2, wait_for_previous_kernel

_FEW = 16
_RUN = 1024
_LONGEST_LONE_RUN = 2048
_MOST_RUNS = 64
_QUERIES = 16  # of a program that counts
_SEARCHES = 256  # of a program that searches, over all its queries and runs
_WRITTEN = 1024  # by a program that only writes keys
# Up to these, rowptr costs less than a launch of its own.
_CHEAP_COMPARISONS = 1 << 24
_CHEAP_SEARCHES = 1 << 19
_WIDE_SEARCHES = 1 << 16


@triton.jit
def _rows_at(index, position, n, stride, rows, skip, WRAPS: tl.constexpr):
    """`rows` stands for a position that is skipped, or out of range, or beyond the list."""
    live = position < n
    raw = tl.load(index + position.to(tl.int64) * stride, live, 0)
    if skip is not None:
        live &= raw != skip
    row, exists = as_row(raw, live, rows, WRAPS)
    return tl.where(exists, row, rows), exists == live


@triton.jit(do_not_specialize=["index", "n", "rows", "skip"])
def _write_rows(
    index, keys, n, rows, stride, skip, WRAPS: tl.constexpr, QUERIES: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    wait_for_previous_kernel(PDL)
    position = tl.program_id(0).to(tl.int64) * QUERIES + tl.arange(0, QUERIES)
    row, is_in_range = _rows_at(index, position, n, stride, rows, skip, WRAPS)
    assert_in_range(is_in_range)
    tl.store(keys + position, row, position < n)


@triton.jit(do_not_specialize=["index", "n", "rows", "skip"])
def _count_smaller(
    index, keys, rowptr, perm, n, rows, stride, skip, WRAPS: tl.constexpr, BITS: tl.constexpr,
    KEY: tl.constexpr, QUERIES: tl.constexpr, BLOCK: tl.constexpr, UNROLL: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Sorts each run into `keys`. With only one run, it can fill `perm` and `rowptr` too."""
    wait_for_previous_kernel(PDL)
    first = tl.program_id(0) * QUERIES
    query = first + tl.arange(0, QUERIES)
    row, is_in_range = _rows_at(index, query, n, stride, rows, skip, WRAPS)
    in_run = (1 << BITS) - 1
    key = (row.to(KEY) << BITS) + (query & in_run)
    key = tl.where(query < n, key, (query - n).to(KEY) << BITS)
    begin = tl.where(first < n, first & ~in_run, 0)

    smaller = tl.zeros((QUERIES, BLOCK), tl.int32)
    for offset in range(0, tl.minimum(n - begin, 1 << BITS), UNROLL * BLOCK):
        for i in tl.static_range(UNROLL):
            other = offset + i * BLOCK + tl.arange(0, BLOCK)[None, :]
            other_row, _ = _rows_at(index, begin + other, n, stride, rows, skip, WRAPS)
            smaller += ((other_row.to(KEY) << BITS) + other < key[:, None]).to(tl.int32)
    place = begin + tl.sum(smaller, 1)

    if keys is not None:
        tl.store(keys + place, key, query < n)
    if perm is not None:
        tl.store(perm + place, query, query < n)
    if rowptr is not None:
        tl.store(rowptr + (query - n), place, (query >= n) & (query - n <= rows))
    assert_in_range(is_in_range)


@triton.jit(do_not_specialize=["n", "positions", "rows", "run_length", "first_step"])
def _search_runs(
    keys, merged, rowptr, perm, n, positions, rows, run_length, first_step, BITS: tl.constexpr,
    INDEX: tl.constexpr, QUERIES: tl.constexpr, RUNS: tl.constexpr, WAYS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Fills those of `merged`, `rowptr` and `perm` that are given. `positions` is n or 0."""
    wait_for_previous_kernel(PDL)
    query = tl.program_id(0).to(INDEX) * QUERIES + tl.arange(0, QUERIES)[:, None]
    run = tl.arange(0, RUNS)[None, :]
    is_position = query < positions
    key = tl.load(keys + query, is_position, 0)
    # Of equal rows, those in earlier runs go first.
    own_run = query >> BITS
    target = tl.where(run == own_run, key, ((key >> BITS) + (run < own_run)) << BITS)
    target = tl.where(is_position, target, (query - positions).to(key.dtype) << BITS)

    length = tl.minimum(n - run * run_length, run_length)
    smaller = tl.zeros((QUERIES, RUNS), INDEX)
    step = first_step
    while step > 0:
        passed = tl.zeros_like(smaller)
        for way in tl.static_range(1, WAYS):
            exists = smaller + way * step <= length
            last = tl.load(keys + run * run_length + (smaller + way * step - 1), exists, 0)
            passed += (exists & (last < target)).to(INDEX)
        smaller += passed * step
        step //= WAYS
    place = tl.sum(smaller, 1, keep_dims=True)

    if merged is not None:
        tl.store(merged + place, key, is_position)
    if perm is not None:
        tl.store(perm + place, (own_run << BITS) + (key & ((1 << BITS) - 1)), is_position)
    if rowptr is not None:
        tl.store(rowptr + (query - positions), place, ~is_position & (query - positions <= rows))


@functools.lru_cache(maxsize=4096)
def _launch(kernel: Any, warps: int, device: int, kinds: object, **arguments: Any) -> Launch:
    """`kinds` is the rest of what Triton specialises on."""
    return launch_with_indices(kernel, warps, device, arguments)


def _holding(largest: int, *dtypes: torch.dtype) -> torch.dtype:
    return next(dtype for dtype in (*dtypes, torch.int64) if largest < torch.iinfo(dtype).max)


def _search(
    keys: Tensor,
    rows: int,
    run_length: int,
    bits: int,
    merged: Tensor | None = None,
    rowptr: Tensor | None = None,
    perm: Tensor | None = None,
) -> None:
    n, device = keys.size(0), keys.get_device()
    runs, positions = next_power_of_2(cdiv(n, run_length)), 0 if perm is None else n
    queries = max(_SEARCHES // runs, 32)
    count = positions + (rowptr is not None) * (rows + 1)
    # A wider search takes more loads, but waits for fewer.
    ways = 4 if count * runs <= _WIDE_SEARCHES else 2
    first_step = ways ** ((run_length.bit_length() - 1) // (ways.bit_length() - 1))
    kinds = keys.dtype, merged is None, rowptr is None, perm is None, n >> 31, rows >> 31
    kinds += (first_step >> 31,)
    constants = {"BITS": bits, "INDEX": tl.int32 if n + rows < 2**30 else tl.int64}
    launch = _launch(
        _search_runs, 8, device, kinds, QUERIES=queries, RUNS=runs, WAYS=ways, **constants
    )
    numbers = n, positions, rows, run_length, first_step
    launch(device, cdiv(count, queries), (keys, merged, rowptr, perm), numbers)


def _sort_long_list(index: Tensor, rows: int, rowptr: Tensor, reading: dict[str, Any]) -> Tensor:
    n, device = index.size(0), index.get_device()
    # A radix sort takes a pass for each byte.
    keys = index.new_empty(n, dtype=_holding(rows, torch.uint8, torch.int16, torch.int32))
    kinds = index.dtype, keys.dtype, n >> 31, rows >> 31
    write = _launch(_write_rows, 4, device, kinds, QUERIES=_WRITTEN, **reading)
    write(device, cdiv(n, _WRITTEN), (index, keys), (n, rows))
    keys, perm = keys.sort(stable=True)
    _search(keys, rows, n, 0, rowptr=rowptr)
    return perm


def _sort_short_list(index: Tensor, rows: int, rowptr: Tensor, reading: dict[str, Any]) -> Tensor:
    n, device = index.size(0), index.get_device()
    run = _LONGEST_LONE_RUN if n <= _LONGEST_LONE_RUN else _RUN
    bits, runs = run.bit_length() - 1, cdiv(n, run)
    if runs == 1:
        is_early = rows * (_RUN // 4 if n <= _FEW else max(n, _RUN)) <= _CHEAP_COMPARISONS
    else:
        is_early = rows * runs <= _CHEAP_SEARCHES
    early_rowptr, perm = rowptr if is_early else None, rowptr.new_empty(n)
    dtype = _holding((rows + 2) << bits, torch.int32)
    keys = None if is_early and runs == 1 else index.new_empty(n, dtype=dtype)

    # For a few keys, each thread takes a query, and no thread waits for another.
    queries, block, unroll = (128, 1, 16) if n <= _FEW else (_QUERIES, 128, _RUN // 128)
    tile = {"QUERIES": queries, "BLOCK": block, "UNROLL": unroll}
    key = {"BITS": bits, "KEY": tl.int32 if dtype == torch.int32 else tl.int64}
    kinds = index.dtype, runs == 1, is_early, rows >> 31
    count = _launch(_count_smaller, 4, device, kinds, **reading, **key, **tile)
    programs = cdiv(n + (keys is None) * (rows + 1), queries)
    results = (early_rowptr, perm) if runs == 1 else (None, None)
    count(device, programs, (index, keys, *results), (n, rows))
    if keys is not None and runs > 1:
        sorted_runs, keys = keys, None if is_early else torch.empty_like(keys)
        _search(sorted_runs, rows, run, bits, keys, early_rowptr, perm)
    if keys is not None:
        _search(keys, rows, n, bits, rowptr=rowptr)
    return perm


def index_to_csr(index: Tensor, rows: int, wraps: bool, skip: int | None) -> tuple[Tensor, Tensor]:
    check_indices(index)
    require(rows >= 0, "the number of rows must not be negative")
    n, rowptr = index.size(0), index.new_empty(rows + 1, dtype=torch.int64)
    if n == 0:
        return rowptr.zero_(), rowptr.new_empty(0)
    sort = _sort_long_list if n > _MOST_RUNS * _RUN else _sort_short_list
    reading = {"stride": index.stride(0), "skip": skip, "WRAPS": wraps}
    return rowptr, sort(index, rows, rowptr, reading)
