"""The segment driver on the reducers that it shares with the dense one."""

import math

import pytest
import torch

from fastops._ops.index.segment import index_to_csr, segment_reduce

from ..helpers import DTYPES, assert_accurate, assert_same, dtype_id
from .test_index import INDICES

_ROWS = 70
_BY_ROW = {
    "max": (torch.amax, -math.inf),
    "min": (torch.amin, math.inf),
    "logsumexp": (torch.logsumexp, -math.inf),
}


def _check(reduce, x, dim, index, source=None, weight=None):
    csr = index_to_csr(index, _ROWS, False, None)
    actual = segment_reduce(x, dim, *csr, reduce, x.dtype, source, False, weight, None)
    entries = x.double().movedim(dim, 0)
    if source is not None:
        entries = (entries[source].unflatten(1, (weight.size(1), -1)) * weight[..., None]).flatten(
            1
        )
    function, empty = _BY_ROW[reduce]
    rows = (entries[index == row] for row in range(_ROWS))
    exact = [function(r, 0) if len(r) else r.new_full(r.shape[1:], empty) for r in rows]
    exact = torch.stack(exact).movedim(0, dim)
    if reduce == "logsumexp":
        assert_accurate(actual, exact, exact.abs().nan_to_num(0, 0).clamp(min=4), terms=x.numel())
    else:
        assert_same(actual, exact.to(x.dtype))


@pytest.mark.parametrize("reduce", _BY_ROW)
@pytest.mark.parametrize("kind", ["zipf", "equal"])
@pytest.mark.parametrize(
    ("shape", "dim"), [((2500, 41), 0), ((5, 1500), 1), ((30, 300), 0)], ids=str
)
def test_short_long_split_and_empty_rows(backend, reduce, kind, shape, dim):
    x = 3 * torch.randn(shape, device=backend.device)
    for position, special in enumerate([math.nan, math.inf, -math.inf]):
        x[position, position] = special
    _check(reduce, x, dim, INDICES[kind](shape[dim], _ROWS).to(backend.device))


@pytest.mark.parametrize("reduce", _BY_ROW)
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_id)
def test_gathered_and_weighted_slices(backend, reduce, dtype):
    backend.require(dtype)
    x = torch.randn(9, 21, dtype=dtype, device=backend.device)
    index, source = (INDICES["zipf"](1200, rows).to(backend.device) for rows in (_ROWS, 9))
    weight = torch.tensor([-2, 1, 0.5]).to(x)[torch.randint(3, (1200, 3))]
    _check(reduce, x + 8, 0, index, source, weight)
