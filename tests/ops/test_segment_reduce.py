"""The segment kernels: their reducers, their programs, and the layouts of their operands."""

import math

import pytest
import torch

from fastops._ops.index.segment import edge_map, index_to_csr, scatter_reduce, segment_reduce

from ..conftest import TRITON_BACKEND
from ..helpers import DTYPES, assert_accurate, assert_same, dtype_id
from .test_index import INDICES

_ROWS = 70
_BY_ROW = {
    "sum": (torch.sum, 0),
    "mean": (torch.mean, 0),
    "max": (torch.amax, 0),
    "min": (torch.amin, 0),
    "logsumexp": (torch.logsumexp, -math.inf),
}


def _check(actual, messages, dim, index, reduce):
    def by_row(function, empty, entries):
        rows = (entries[index == row] for row in range(_ROWS))
        results = [function(r, 0) if len(r) else r.new_full(r.shape[1:], empty) for r in rows]
        return torch.stack(results).movedim(0, dim).reshape(actual.shape)

    entries = messages.double().movedim(dim, 0)
    exact = by_row(*_BY_ROW[reduce], entries)
    if reduce in ("max", "min"):
        return assert_same(actual, exact.to(actual.dtype))
    scale = exact.abs() if reduce == "logsumexp" else by_row(*_BY_ROW[reduce], entries.abs())
    assert_accurate(actual, exact, scale.nan_to_num(0, 0).clamp(min=4), terms=messages.numel())


def _by_a_sort(x, dim, index, reduce):
    csr = index_to_csr(index, _ROWS, False, None)
    return segment_reduce([x], [], "edge 0", dim, *csr, reduce, x.dtype, None)


@pytest.mark.parametrize("reduce", ["max", "min", "logsumexp"])
@pytest.mark.parametrize("kind", ["zipf", "equal"])
@pytest.mark.parametrize(
    ("shape", "dim"), [((2500, 41), 0), ((5, 1500), 1), ((30, 300), 0)], ids=str
)
def test_short_long_split_and_empty_rows(backend, reduce, kind, shape, dim):
    x = 3 * torch.randn(shape, device=backend.device)
    for position, special in enumerate([math.nan, math.inf, -math.inf]):
        x[position, position] = special
    index = INDICES[kind](shape[dim], _ROWS).to(backend.device)
    _check(_by_a_sort(x, dim, index, reduce), x, dim, index, reduce)


@pytest.mark.parametrize("backend", [TRITON_BACKEND], indirect=True)
def test_a_program_merges_several_split_rows(backend, monkeypatch):
    from fastops._triton.segment import plan

    choose = plan.choose
    monkeypatch.setattr(plan.launcher, "hardware", lambda _: plan.launcher.Hardware(1, False))
    monkeypatch.setattr(plan, "choose", lambda work: choose(work)._replace(chunks=64))
    x = torch.randn(2300, 13, device=backend.device)
    index = INDICES["zipf"](len(x), _ROWS // 3).to(backend.device)
    _check(_by_a_sort(x, 0, index, "sum"), x, 0, index, "sum")


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_id)
@pytest.mark.parametrize(
    ("shape", "dim"), [((90,), 0), ((70001, 5), 0), ((2, 33000, 4), 1), ((6, 500), 1)], ids=str
)
def test_narrow_slices_with_and_without_a_sort(reduce, dtype, shape, dim):
    x, index = torch.randn(shape, dtype=dtype), INDICES["zipf"](shape[dim], _ROWS - 2).int()
    for position, special in zip((0, 50, -1), (math.nan, math.inf, -math.inf), strict=True):
        x.view(-1)[position] = special
    unsorted = scatter_reduce([x], [], "edge 0", dim, index, _ROWS, reduce, dtype)
    for actual in (unsorted, _by_a_sort(x, dim, index, reduce)):
        _check(actual, x, dim, index, reduce)


def _small_integers(*shape, like):
    """Whose arithmetic is exact."""
    return torch.randint(-3, 4, shape).to(like)


@pytest.mark.parametrize("reduce", _BY_ROW)
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_id)
def test_every_kind_of_load(backend, reduce, dtype):
    backend.require(dtype)
    like, n = torch.empty(0, dtype=dtype, device=backend.device), 1200
    index, source = (INDICES["zipf"](n, rows).to(backend.device) for rows in (_ROWS, 9))
    x, own = _small_integers(9, 24, like=like), _small_integers(_ROWS, 3, 8, like=like.double())
    heads, shared = _small_integers(n, 3, 1, like=like), _small_integers(1, 24, like=like.half())
    kept, other = torch.rand(n, 24, device=like.device) < 0.7, (source.flip(0) - 9).int()
    operands = [x, own, heads.expand(n, 3, 8), shared, kept, x.T.contiguous().T]
    program = "gather 0 0;row 1;add 0 1;edge 2;mul 2 3;shared 3;edge 4;where 6 4 5;wrap 5 1;sub 7 8"
    csr = index_to_csr(index, _ROWS, False, None)
    actual = segment_reduce(operands, [source, other], program, 0, *csr, reduce, dtype, None)
    weighted = ((x[source].view(n, 3, 8) + own[index]) * heads).flatten(1)
    expected = weighted.where(kept, shared) - x[other]
    _check(actual, expected, 0, index, reduce)
    if backend.name == "cpu" and reduce != "logsumexp":
        actual = scatter_reduce(operands, [source, other], program, 0, index, _ROWS, reduce, dtype)
        _check(actual, expected, 0, index, reduce)


@pytest.mark.parametrize(
    ("outer", "inner"),
    [((), ()), ((), (3,)), ((), (2, 150)), ((5,), ()), ((2, 3), (2, 2))],
    ids=str,
)
@pytest.mark.parametrize("kind", ["zipf", "equal"])
def test_slices_of_any_shape(backend, outer, inner, kind):
    n, dim, like = 1100, len(outer), torch.empty(0, device=backend.device)
    index, source = (INDICES[kind](n, rows).to(backend.device) for rows in (_ROWS, 9))
    x, edges = (_small_integers(*outer, rows, *inner, like=like) for rows in (9, n))
    # Every other axis broadcasts, so that none of them merge.
    sizes = [1 if axis % 2 and axis != dim else size for axis, size in enumerate(edges.shape)]
    weight = _small_integers(*sizes, like=like).expand_as(edges)
    messages = [x, weight, edges], [source], "gather 0 0;edge 1;mul 0 1;edge 2;max 2 3", dim
    expected = (x.index_select(dim, source) * weight).maximum(edges)
    assert_same(edge_map(*messages, torch.float32, torch.float32), expected)
    assert_same(edge_map(*messages, torch.float32, torch.bool), expected.bool())
    csr = index_to_csr(index, _ROWS, False, None)
    _check(segment_reduce(*messages, *csr, "sum", x.dtype, None), expected, dim, index, "sum")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=dtype_id)
@pytest.mark.parametrize(("outer", "inner"), [((), ()), ((), (2, 150)), ((3,), (21,))], ids=str)
def test_a_sum_into_its_result_has_the_bits_of_torchs(dtype, outer, inner):
    dim, index = len(outer), INDICES["zipf"](3000, _ROWS)
    x, base = (torch.randn(*outer, rows, *inner, dtype=dtype) for rows in (3000, _ROWS))
    messages = [x, base], [], "edge 0;row 1;sub 0 1", dim
    add = torch.ops.fastops._scatter_add
    for start, given in ((base, base), (torch.zeros_like(base), None)):
        expected = start.index_add(dim, index, x - base.index_select(dim, index))
        assert_same(add(*messages, index, _ROWS, False, dtype, given), expected)
        assert_same(add(*messages, (index - _ROWS).int(), _ROWS, True, dtype, given), expected)
    with pytest.raises(IndexError, match="out of range"):
        add(*messages, index - 1, _ROWS, False, dtype, None)


@pytest.mark.parametrize("kind", ["zipf", "equal"])
@pytest.mark.parametrize(
    ("shape", "dim"), [((2500, 137), 0), ((900, 3), 0), ((5, 1500), 1)], ids=str
)
def test_a_sum_may_overwrite_its_base(backend, kind, shape, dim):
    like = torch.empty(0, device=backend.device)
    x, index = _small_integers(*shape, like=like), INDICES[kind](shape[dim], _ROWS).to(like.device)
    base = _small_integers(*shape[:dim], _ROWS, *shape[dim + 1 :], like=like)
    expected, csr = base.index_add(dim, index, x), index_to_csr(index, _ROWS, False, None)
    torch.ops.fastops._segment_reduce_([x], [], "edge 0", dim, *csr, "sum", x.dtype, base)
    assert_same(base, expected)


def test_entries_in_their_own_order(backend):
    x = _small_integers(3000, 20, like=torch.empty(0, device=backend.device))
    rowptr = torch.tensor([0, 0, 3, 2999], device=backend.device)
    actual = segment_reduce([x], [], "edge 0;abs 0", 0, rowptr, None, "sum", x.dtype, None)
    assert_same(actual, torch.stack([x[a:b].abs().sum(0) for a, b in [(0, 0), (0, 3), (3, 2999)]]))


_SPECIALS = [0, -0.0, 1, -1, math.inf, -math.inf, math.nan, 1e-30, 88.5, -80, 700, 3e38]
_INSTRUCTIONS = {
    **{f"{name} 0": getattr(torch, name) for name in ("abs", "exp", "log", "sqrt", "tanh")},
    **{f"{name} 0 1": getattr(torch, name) for name in ("add", "sub", "mul", "div")},
    **{f"{name} 0 1": getattr(torch, name) for name in ("max", "min", "lt", "le", "eq")},
    "div_rn 0 1": torch.div,
    "float16 0": torch.Tensor.half,
    "bfloat16 0": torch.Tensor.bfloat16,
    "where 0 1 0": lambda a, b: torch.where(a != 0, b, a),
    "const -inf;max 2 0": lambda a: a,
    "const -0.0;div 0 2": lambda a: a / -0.0,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=dtype_id)
@pytest.mark.parametrize("line", _INSTRUCTIONS)
def test_every_instruction_as_torch(backend, line, dtype):
    if line == "bfloat16 0":
        backend.require(torch.bfloat16)
    numbers = torch.cat([torch.tensor(_SPECIALS), 3 * torch.randn(20)]).to(backend.device, dtype)
    a, b = (side.contiguous() for side in torch.meshgrid(numbers, numbers, indexing="ij"))
    actual = edge_map([a, b], [], f"edge 0;edge 1;{line}", 0, dtype, dtype)
    expected = _INSTRUCTIONS[line](*(a, b)[: 1 + (" 1" in line)]).to(dtype)
    # A GPU's exponential, like Inductor's, has the error of rounding its argument.
    rtol = torch.finfo(dtype).eps * (100 if line == "exp 0" and backend.name != "cpu" else 4)
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=1e-37, equal_nan=True)


@pytest.mark.parametrize(
    "program",
    [
        "",
        "edge 1",
        "edge -1",
        "edge 0;edge 0",
        "const 1",
        "gather 0 0",
        "edge 0;add 0 1",
        "edge 0;add 0",
        "edge 0;abs 0 0",
        "edge 0;__import__('os') 0",
        "row 0",
    ],
)
def test_a_bad_program_raises(backend, program):
    with pytest.raises(RuntimeError, match="fastops: "):
        edge_map([torch.ones(3, device=backend.device)], [], program, 0, *[torch.float32] * 2)
