"""The takeovers of the ops that add or reduce by an index, and of the gathers that undo them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._ops.core.arguments import HALF_DTYPES, opmath_dtype
from .._ops.index import segment
from .._ops.index.grouped import along
from .._ops.index.segment import as_vector, resized
from .._ops.index.select import EMBEDDING_BACKWARD
from . import cost
from .takeover import LeftToTorch, Plan, are_floats, aten, axis_of, has_plain_strides, takes_over

_REDUCTIONS = {"sum": "sum", "mean": "mean", "amax": "max", "amin": "min"}
_EXTREMA = {"max": torch.maximum, "min": torch.minimum}
_SORT_BYTES = 24  # for each index


def _is_index(index: Tensor, x: Tensor) -> bool:
    return index.dtype in (torch.int32, torch.int64) and index.device == x.device


def _check_apart(base: Tensor, *operands: Tensor) -> None:
    """Torch either refuses an operand in the result's memory, or reads it as it changes."""
    if any(t.untyped_storage() is base.untyped_storage() for t in operands):
        raise LeftToTorch


def _add(
    base: Tensor, dim: int, index: Tensor, terms: Tensor, in_place: bool, wraps: bool = False
) -> Tensor:
    csr = segment.index_to_csr(as_vector(index), base.size(dim), wraps, None)
    messages: Any = [terms], [], "edge 0", dim, *csr
    if not in_place:
        return segment.segment_reduce(*messages, "sum", base.dtype, base)
    _check_apart(base, index, terms)
    segment.segment_reduce_(*messages, "sum", base.dtype, base)
    return base


def _reduce(
    base: Tensor,
    dim: int,
    index: Tensor,
    terms: Tensor,
    in_place: bool,
    reduce: str,
    includes: bool,
) -> Tensor:
    """A row that no index names keeps its values, even if it is not included in the others."""
    if in_place:
        _check_apart(base, index, terms)
    rowptr, perm = segment.index_to_csr(index, base.size(dim), False, None)
    counts = along(rowptr.diff(), dim, base)
    messages: Any = [terms], [], "edge 0", dim, rowptr, perm
    if includes and reduce == "mean":
        sums = segment.segment_reduce(*messages, "sum", opmath_dtype(base.dtype), None)
        result = sums.add_(base).div_(counts + 1).to(base.dtype)
    else:
        result = segment.segment_reduce(*messages, reduce, base.dtype, None)
        result = _EXTREMA[reduce](result, base, out=result) if includes else result
    return torch.where(counts == 0, base, result, out=base if in_place else result)


def _plan(
    kernel: str,
    run: Any,
    base: Tensor,
    axis: int,
    index: Tensor,
    terms: Tensor,
    *rest: Any,
    copies: int = 0,
) -> Plan:
    """Meanwhile `run` holds so many `copies` of `base`."""
    estimate = cost.scatter(kernel, terms, axis, index, base.size(axis))
    # On a GPU even narrow terms are worth the sort's memory, where torch adds them in turn.
    held = copies * base.nbytes + terms.is_cpu * _SORT_BYTES * index.numel()
    return Plan(terms, estimate, partial(run, base, axis, index, terms, *rest), held > terms.nbytes)


def _fits(base: Tensor, axis: int, terms: Tensor) -> bool:
    is_alike = terms.dim() == base.dim() and resized(terms, axis, 0) == resized(base, axis, 0)
    return is_alike and base.is_contiguous()


def _index_add(
    in_place: bool, base: Tensor, dim: int, index: Tensor, terms: Tensor, *, alpha: Any = 1
) -> Plan | None:
    if not are_floats(base, terms) or (axis := axis_of(base, dim)) is None:
        return None
    fits = _fits(base, axis, terms) and index.shape == (terms.size(axis),)
    if not (fits and _is_index(index, base) and type(alpha) in (int, float) and alpha == 1):
        return None
    return _plan("index_add", _add, base, axis, index, terms, in_place)


def _scatter(
    in_place: bool,
    base: Tensor,
    dim: int,
    index: Tensor,
    terms: Tensor,
    reduce: str = "sum",
    *,
    include_self: bool = True,
) -> Plan | None:
    """Its index must be a vector that is repeated over each slice."""
    if not are_floats(base, terms) or (axis := axis_of(base, dim)) is None:
        return None
    fits = _fits(base, axis, terms) and index.shape == terms.shape and _is_index(index, base)
    if not fits or reduce not in _REDUCTIONS or (vector := _repeated(index, axis)) is None:
        return None
    arguments = base, axis, vector, terms, in_place
    if reduce == "sum" and include_self:
        return _plan("scatter_add", _add, *arguments)
    widens = include_self and reduce == "mean" and base.dtype in HALF_DTYPES
    options = _REDUCTIONS[reduce], include_self
    return _plan("scatter_reduce", _reduce, *arguments, *options, copies=in_place + 3 * widens)


def _repeated(index: Tensor, axis: int) -> Tensor | None:
    """The vector along `axis` that `index` is an expansion of."""
    layout = enumerate(zip(index.shape, index.stride(), strict=True))
    if any(other != axis and size > 1 and stride for other, (size, stride) in layout):
        return None
    return index.as_strided([index.size(axis)], [index.stride(axis)])


for _suffix in ("", "_"):
    for _name, _overload, _planner in (
        ("index_add", "default", _index_add),
        ("scatter_add", "default", _scatter),
        ("scatter_reduce", "two", _scatter),
    ):
        _op = getattr(getattr(aten, _name + _suffix), _overload)
        takes_over(_op, "index_add", _name)(partial(_planner, bool(_suffix)))


@takes_over(aten._index_put_impl_.default, "index_add", "index_put")
def _index_put(
    base: Tensor, indices: list[Any], values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Plan | None:
    """With one index, of any shape."""
    given = [axis for axis, index in enumerate(indices) if index is not None]
    if (
        not (accumulate and are_floats(base, values))
        or len(given) != 1
        or len(indices) > base.dim()
    ):
        return None
    (axis,), index = given, indices[given[0]]
    shape = (*base.shape[:axis], *index.shape, *base.shape[axis + 1 :])
    fits = _is_index(index, base) and values.shape == shape and base.is_contiguous()
    if not fits or (index.dim() != 1 and not values.is_contiguous()):
        return None
    terms = values.view(resized(base, axis, index.numel()))
    return _plan("index_put", partial(_add, wraps=True), base, axis, index, terms, True)


@takes_over(aten.embedding_dense_backward.default, "index_add", "embedding_backward")
def _embedding_backward(
    grad: Tensor, indices: Tensor, rows: int, padding: int, scales: bool
) -> Plan | None:
    fits = are_floats(grad) and grad.shape[:-1] == indices.shape and _is_index(indices, grad)
    if not fits or not -1 <= padding < rows or not rows:
        return None
    like = grad.as_strided([indices.numel(), grad.size(-1)], [0, 0])
    run = partial(EMBEDDING_BACKWARD.run, grad, indices, rows, padding, scales)
    return Plan(grad, cost.scatter("embedding", like, 0, indices, rows), run)


def _copy_rows(x: Tensor, index: Tensor, program: str) -> Tensor:
    """16-bit numbers go in pairs, since widening one would change the bits of a NaN."""
    if x.storage_offset() * x.itemsize % 4:
        raise LeftToTorch
    words = x.view(len(x), -1).view(math := opmath_dtype(x.dtype))
    copies = segment.edge_map([words], [index], program, 0, math, math)
    return copies.view(x.dtype).view(len(index), *x.shape[1:])


def _rows_of(kernel: str, x: Tensor, dim: int, index: Tensor, wraps: bool = False) -> Plan | None:
    fits = are_floats(x) and axis_of(x, dim) == 0 and has_plain_strides(x)
    fits = fits and x.nbytes // len(x) % 4 == 0
    if not (fits and _is_index(index, x) and index.dim() == 1 and index.numel()):
        return None
    run = partial(_copy_rows, x, index, "wrap 0 0" if wraps else "gather 0 0")
    return Plan(x, cost.gather(kernel, x, len(index)), run)


takes_over(aten.index_select.default, "index_add", "index_select")(
    partial(_rows_of, "index_select")
)


@takes_over(aten.gather.default, "index_add", "gather")
def _gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Plan | None:
    fits = index.dim() == x.dim() > 0 and index.shape[1:] == x.shape[1:]
    vector = _repeated(index, 0) if fits else None
    return None if vector is None else _rows_of("gather", x, dim, vector)


@takes_over(aten.index.Tensor, "index_add", "index")
def _index(x: Tensor, indices: list[Any]) -> Plan | None:
    is_one = len(indices) == 1 and indices[0] is not None
    return _rows_of("index", x, 0, indices[0], wraps=True) if is_one else None
