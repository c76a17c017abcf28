"""The two kernels under every op that adds by index, and the checks of an index list."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .registry import define_kernel

FAMILY = "index"


def _fake_group(index: Tensor, rows: int, *_: Any) -> tuple[Tensor, Tensor]:
    starts, order = (index.new_empty(n, dtype=torch.int64) for n in (rows + 1, index.size(0)))
    return starts, order


def _fake_segment_sum(
    x: Tensor, dim: int, starts: Tensor, order: Tensor, dtype: torch.dtype, *_: Any
) -> Tensor:
    return x.new_empty(resized(x, dim, starts.size(0) - 1), dtype=dtype)


# The positions that name row r are `order[starts[r]:starts[r + 1]]`, rising. Those whose index is
# `skip` belong to no row. With `wraps`, a negative index counts from the end.
_group = define_kernel(
    FAMILY,
    "_group(Tensor index, SymInt rows, bool wraps, int? skip) -> (Tensor starts, Tensor order)",
    _fake_group,
)
# Position e stands for slice e of x, or for slice `source[e]`, which `wraps` applies to. `weight`
# is positions by heads, and a head is an equal share of the slice. `base` is added to the result.
_segment_sum = define_kernel(
    FAMILY,
    "_segment_sum(Tensor x, int dim, Tensor starts, Tensor order, ScalarType dtype, "
    "Tensor? source, bool wraps, Tensor? weight, bool mean, Tensor? base) -> Tensor",
    _fake_segment_sum,
)


def resized(x: Tensor, dim: int, size: int) -> list[int]:
    return [size if axis == dim else old for axis, old in enumerate(x.shape)]


def sum_by_index(
    x: Tensor,
    dim: int,
    index: Tensor,
    rows: int,
    dtype: torch.dtype,
    source: Tensor | None = None,
    weight: Tensor | None = None,
    skip: int | None = None,
    mean: bool = False,
) -> Tensor:
    starts, order = _group(index, rows, False, skip)
    return _segment_sum(x, dim, starts, order, dtype, source, False, weight, mean, None)


def check_index(op: str, name: str, index: Tensor, device: torch.device, vector: bool) -> None:
    if index.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"fastops.{op}: {name} must be int32 or int64, but is {index.dtype}")
    if index.device != device:
        raise RuntimeError(f"fastops.{op}: {name} must be on {device}, but is on {index.device}")
    if vector and index.dim() > 1:
        raise IndexError(
            f"fastops.{op}: {name} must be a vector, but has shape {list(index.shape)}"
        )


def as_vector(index: Tensor) -> Tensor:
    return index if index.dim() == 1 else index.reshape(-1)


def check_values(index: Tensor, rows: int) -> None:
    """Raises the kernels' IndexError, if they would."""
    _group(as_vector(index), rows, False, None)


@contextlib.contextmanager
def naming_bad_indices(*lists: tuple[Tensor, int]) -> Iterator[None]:
    """Around torch's ops, whose error has either type and may not name the index.

    Takes each index with its number of rows.
    """
    try:
        yield
    except (IndexError, RuntimeError):
        for index, rows in lists:
            if index.is_cpu:
                check_values(index, rows)
        raise


def map_batch(
    shared: Callable[..., Tensor], each: Callable[[int], Tensor], *indices: Tensor
) -> Tensor:
    """For vmap: `shared(*indices)` if all examples have the same, and else `each(example)`."""
    if indices[0].size(0) == 0:
        return shared(*(index.new_zeros(index.shape[1:]) for index in indices))
    if all(index.stride(0) == 0 for index in indices):
        return shared(*(index[0] for index in indices))
    return torch.stack([each(example) for example in range(indices[0].size(0))])
