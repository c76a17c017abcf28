"""The kernels under every op that reduces by index, and the checks of an index vector.

The kernels compute a *message* for each position e of the index, by a *program*. That is text,
such as `gather 0 0;edge 1;mul 0 1`, in which each instruction names earlier ones by number and
the last gives the message. Each operand is loaded once, as slices along `dim`:

    edge i       slice e of operand i
    gather i j   its slice `indices[j][e]`; with `wrap i j`, a negative index counts from the end
    row i        its slice of the row that e is reduced into
    shared i     its only slice

The other instructions are `const` with a number, and these, for which true is 1 and false is 0:

    of one       abs exp log sqrt tanh, and float16 and bfloat16, which round
    of two       add sub mul max min lt le eq, div_rn, and div, which a GPU may miss by 2 ulp
    of three     where

The slices of all operands have as many elements before `dim`, and as many after it; a stride of 0
broadcasts. The result has the shape of the first operand, but along `dim`. Arithmetic is in
float32, or in float64 for such a result. There are at most three indices, and the operands of each
have as many slices.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.registry import define_cpu_kernel, define_kernel

_MESSAGES = "Tensor[] operands, Tensor[] indices, str program, int dim"
_SEGMENTS = "Tensor rowptr, Tensor? perm, str reduce, ScalarType dtype"
# Up to these, the CPU is quicker without a sort.
_WIDEST_UNSORTED = 8  # elements of a slice
_MOST_ACCUMULATORS = 4  # for each entry


def resized(x: Tensor, dim: int, size: int) -> list[int]:
    return [size if axis == dim else old for axis, old in enumerate(x.shape)]


def _empty_csr(index: Tensor, rows: int, *_: Any) -> tuple[Tensor, ...]:
    return tuple(index.new_empty(n, dtype=torch.int64) for n in (rows + 1, index.size(0)))


def _empty_rows(operands: list[Tensor], _: Any, program: str, dim: int, *rest: Any) -> Tensor:
    rowptr, _, _, dtype, _ = rest
    return operands[0].new_empty(resized(operands[0], dim, rowptr.size(0) - 1), dtype=dtype)


def _empty_groups(operands: list[Tensor], _: Any, program: str, dim: int, *rest: Any) -> Tensor:
    _, rows, _, dtype, *_ = rest
    return operands[0].new_empty(resized(operands[0], dim, rows), dtype=dtype)


def _empty_messages(
    operands: list[Tensor], indices: list[Tensor], program: str, dim: int, *dtypes: torch.dtype
) -> Tensor:
    edges = (operands[int(line[5:])] for line in program.split(";") if line.startswith("edge "))
    entries = indices[0].size(0) if indices else next(edges).size(dim)
    return operands[0].new_empty(resized(operands[0], dim, entries), dtype=dtypes[1])


# The positions that name row r are `perm[rowptr[r]:rowptr[r + 1]]`, rising. Those whose index is
# `skip` belong to no row. With `wraps`, a negative index counts from the end.
index_to_csr = define_kernel(
    "index",
    "_index_to_csr(Tensor index, SymInt rows, bool wraps, int? skip) -> (Tensor, Tensor)",
    _empty_csr,
)
# `reduce` is sum, mean, max, min or logsumexp. An empty row is -inf for the last, and else 0.
# No `perm` stands for the entries in their own order. A sum or a mean may be added to `base`.
segment_reduce = define_kernel(
    "index", f"_segment_reduce({_MESSAGES}, {_SEGMENTS}, Tensor? base) -> Tensor", _empty_rows
)
segment_reduce_ = define_kernel(
    "index", f"_segment_reduce_({_MESSAGES}, {_SEGMENTS}, Tensor(a!) base) -> ()", lambda *_: None
)
# The same with no sort, by the row that `index` names for each entry. It has no logsumexp.
scatter_reduce = define_cpu_kernel(
    f"_scatter_reduce({_MESSAGES}, Tensor index, SymInt rows, str reduce, ScalarType dtype) "
    "-> Tensor",
    _empty_groups,
)
# A sum with no scratch memory either: like torch's, it adds each entry in the result's own dtype.
define_cpu_kernel(
    f"_scatter_add({_MESSAGES}, Tensor index, SymInt rows, bool wraps, ScalarType dtype, "
    "Tensor? base) -> Tensor",
    _empty_groups,
)
# It stores the messages, as `dtype`, which may be bool. `math` is float32 or float64.
edge_map = define_kernel(
    "index", f"_edge_map({_MESSAGES}, ScalarType math, ScalarType dtype) -> Tensor", _empty_messages
)


class Groups:
    """The slices of `x` by their index. It sorts that at most once, for all its reductions."""

    def __init__(
        self, x: Tensor, dim: int, index: Tensor, rows: int, skip: int | None = None
    ) -> None:
        self._x, self._dim, self._index, self._rows, self._skip = x, dim, index, rows, skip
        self._csr: tuple[Tensor, Tensor] | None = None

    def _needs_no_sort(self, reduce: str) -> bool:
        if not self._x.is_cpu or self._skip is not None or reduce == "logsumexp":
            return False
        entries = self._index.size(0)
        width = self._x.numel() // max(entries, 1)
        return 0 < width <= _WIDEST_UNSORTED and self._rows * width <= _MOST_ACCUMULATORS * entries

    def reduce(
        self,
        reduce: str,
        program: str = "edge 0",
        others: Sequence[Tensor] = (),
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """The operands are `x` and then the `others`. By default the result has x's dtype."""
        messages: Any = [self._x, *others], [], program, self._dim
        dtype = dtype or self._x.dtype
        if self._needs_no_sort(reduce):
            return scatter_reduce(*messages, self._index, self._rows, reduce, dtype)
        self._csr = self._csr or index_to_csr(self._index, self._rows, False, self._skip)
        return segment_reduce(*messages, *self._csr, reduce, dtype, None)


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
) -> Any:
    """For vmap: `shared(*indices)` if all examples have the same, and else `each(example)`."""
    if indices[0].size(0) == 0:
        return shared(*(index.new_zeros(index.shape[1:]) for index in indices))
    if all(index.stride(0) == 0 for index in indices):
        return shared(*(index[0] for index in indices))
    results: Any = [each(example) for example in range(indices[0].size(0))]
    if isinstance(results[0], Tensor):
        return torch.stack(results)
    return tuple(map(torch.stack, zip(*results, strict=True)))
