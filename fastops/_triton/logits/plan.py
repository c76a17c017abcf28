"""Checks a call of the kernel over rows of logits, chooses its tile, and launches it."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ..checks import require
from ..launcher import VECTOR_BYTES, WARP, Launch, cdiv, launch_with_indices, next_power_of_2
from .kernel import pass_over_logits
from .reduce import Stats
from .rows import Kind

_KNOWN = {*Stats._fields, "log_prob", "key"}
_OF_WEIGHTS = {"weight_sum", "weighted_log_probs"}
_OF_MIXTURE = {"mixture_kl", "teacher_mixture_kl"}
_OF_TEACHER = {
    "teacher_max",
    "teacher_log_sum",
    "teacher_entropy",
    "kl",
    "reverse_kl",
    *_OF_MIXTURE,
}
_OF_SOFT = {"soft_log_sum", "soft_entropy", *_OF_WEIGHTS, *_OF_TEACHER}
_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_MOST_LANES = 512  # one for each thread


def _wide(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float64 else torch.float32


@functools.lru_cache(maxsize=1024)
def _plan(
    layouts: tuple[Any, ...],
    tables: tuple[bool, ...],
    classes: int,
    caps: tuple[bool, bool],
    has_two_scales: bool,
    names: str,
    grad_names: str,
    reduces: bool,
    zeroes: bool,
    device: int,
) -> Launch:
    """`layouts` are those of x, `other` and `out`. `tables` only tells which are given."""
    (dtype, columns, stride, _), other, out = layouts
    of_stats, of_grads = tuple(names.split()), tuple(grad_names.split())
    needs = {*of_grads, *(of_stats if reduces else ())}
    for layout in filter(None, layouts):
        fits = layout[0] in _FLOATS and _wide(layout[0]) == _wide(dtype)
        require(fits and 0 < classes <= layout[1] < 2**31, "unlike dtypes, or too few columns")
    require(needs <= _KNOWN and bool(out) == bool(of_grads), "an unknown statistic, or no result")
    teaches, weighs = bool(needs & _OF_TEACHER), bool(needs & _OF_WEIGHTS)
    require(
        teaches + weighs <= bool(other) and (tables[1] or not needs & _OF_MIXTURE),
        "the statistics need a teacher or weights, and a mixture its share",
    )
    groups = {"teacher_max": teaches, "weight_sum": weighs, "mixture_kl": needs & _OF_MIXTURE}
    vector = VECTOR_BYTES // dtype.itemsize
    lanes = min(max(next_power_of_2(cdiv(classes, 4 * vector)), WARP), _MOST_LANES)
    kind = Kind(
        MATH=tl.float64 if dtype == torch.float64 else tl.float32,
        PRECISE=dtype.itemsize > 2,
        QUICK_LOG=dtype == torch.bfloat16,
        LANES=lanes,
        VECTOR=vector,
        RAGGED=bool(classes % vector or stride % vector),
        IN_STEP=tuple(
            bool(layout) and classes >= vector and (layout[2] - stride) % vector == 0
            for layout in layouts
        ),
        CAPS=caps,
        SOFT=has_two_scales and bool(needs & _OF_SOFT),
        REDUCES=reduces,
        ZEROES=zeroes,
        NAMES=names,
        GRADS=grad_names,
        NEEDS=" ".join(name for name, is_needed in groups.items() if is_needed),
    )
    arguments = {
        "classes": classes,
        "columns": out[1] if out else columns,
        "x_stride": stride,
        "other_stride": other[2] if other else 0,
        "out_stride": out[2] if out else 0,
        "K": kind,
    }
    return launch_with_indices(pass_over_logits, lanes // WARP, device, arguments)


def _layout(logits: Tensor | None, rows: int) -> Any:
    if logits is None:
        return None
    is_rows = logits.dim() == 2 and (logits.stride(1) == 1 or logits.size(1) == 1)
    require(is_rows and logits.size(0) == rows, "the logits and what goes with them must be rows")
    return logits.dtype, logits.size(1), logits.stride(0), logits.data_ptr() % VECTOR_BYTES == 0


def _table(tensor: Any, dtype: torch.dtype, *shape: int, is_read: bool = True) -> Any:
    """With neighbouring columns. One that is written must have them already."""
    if tensor is None and not shape[0]:
        return None
    fits = tensor is not None and (tensor.dtype, tensor.shape) == (dtype, shape)
    require(fits, "a table does not match the logits or its names")
    is_dense = tensor.stride(-1) == 1 or shape[-1] <= 1
    require(is_dense or is_read, "a result must have neighbouring columns")
    return tensor if is_dense else tensor.contiguous()


def logit_pass_(
    x: Tensor, other: Tensor | None, classes: int, numbers: Sequence[float], *args: Any
) -> None:
    factors, share, live, names, picks, stats, argmax, reduces, *of_gradient = args
    grad_names, grads, spikes, out, zeroes = of_gradient
    require(x.dim() == 2 and len(numbers) == 7, "bad logits or numbers")
    rows, wide, long = x.size(0), _wide(x.dtype), torch.int64
    of_stats, of_grads = names.split(), grad_names.split()
    tables: Any = (
        live if live is None else _table(live, torch.bool, rows),
        share if share is None else _table(share, wide, rows),
        factors if factors is None else _table(factors, wide, 4),
        _table(picks, long, of_stats.count("log_prob") + of_stats.count("key"), rows)
        if reduces
        else None,
        _table(stats, wide, len(of_stats), rows, is_read=not reduces),
        argmax if argmax is None else _table(argmax, long, rows, is_read=False),
        _table(grads, wide, len(of_grads), rows),
        _table(spikes, long, of_grads.count("log_prob"), rows),
    )
    launch = _plan(
        (_layout(x, rows), _layout(other, rows), _layout(out, rows)),
        tuple(table is not None for table in tables),
        classes,
        (numbers[1] != 0, numbers[3] != 0),
        numbers[4] != numbers[5],
        *(names, grad_names, reduces, zeroes, x.get_device()),
    )
    strides = (0 if tables[i] is None else tables[i].stride(0) for i in (3, 4, 6, 7))
    if rows:
        launch(x.get_device(), rows, (x, other, out, *tables), (*numbers, *strides))
