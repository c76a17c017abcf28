"""The two kernels under every op that adds by index, and the checks of an index vector."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..core.registry import define_kernel


def resized(x: Tensor, dim: int, size: int) -> list[int]:
    return [size if axis == dim else old for axis, old in enumerate(x.shape)]


def _empty_csr(index: Tensor, rows: int, *_: Any) -> tuple[Tensor, ...]:
    return tuple(index.new_empty(n, dtype=torch.int64) for n in (rows + 1, index.size(0)))


# The positions that name row r are `perm[rowptr[r]:rowptr[r + 1]]`, rising. Those whose index is
# `skip` belong to no row. With `wraps`, a negative index counts from the end.
index_to_csr = define_kernel(
    "index",
    "_index_to_csr(Tensor index, SymInt rows, bool wraps, int? skip) -> (Tensor, Tensor)",
    _empty_csr,
)
# `reduce` is sum, mean, max, min or logsumexp. Position e stands for slice e of x, or for slice
# `source[e]`, which `wraps` applies to. `weight` is positions by heads, and a head is an equal
# share of the slice. A sum or a mean may change the dtype, and may be added to `base`.
segment_reduce = define_kernel(
    "index",
    "_segment_reduce(Tensor x, int dim, Tensor rowptr, Tensor perm, str reduce, ScalarType dtype, "
    "Tensor? source, bool wraps, Tensor? weight, Tensor? base) -> Tensor",
    lambda x, dim, rowptr, perm, reduce, dtype, *_: x.new_empty(
        resized(x, dim, rowptr.size(0) - 1), dtype=dtype
    ),
)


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
                index_to_csr(as_vector(index), rows, False, None)  # which names it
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
