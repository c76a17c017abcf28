"""What is particular to the ops that add by index."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile

import fastops
from fastops._ops.index import segment

from ..conftest import needs_gpu
from ..helpers import DTYPES, assert_accurate, assert_same, dtype_id, run_python

INDICES = {
    "uniform": lambda n, rows: torch.randint(rows, (n,)),
    "zipf": lambda n, rows: (rows ** torch.rand(n)).long() - 1,
    "sorted": lambda n, rows: torch.randint(rows, (n,)).sort().values,
    "equal": lambda n, rows: torch.full((n,), rows - 1),
}


def index_add(grad, rows, dim, index):
    return grad.new_zeros(segment.resized(grad, dim, rows)).index_add(dim, index, grad)


def check_backward(grad, rows, dim, index):
    actual = fastops.index_select_backward(grad, segment.resized(grad, dim, rows), dim, index)
    exact = index_add(grad.double(), rows, dim, index)
    spread = index_add(grad.double().square(), rows, dim, index).sqrt()
    stock = index_add(grad, rows, dim, index)
    terms = index.bincount().max().item() * exact.numel()
    assert_accurate(actual, exact, torch.maximum(spread, exact.abs()), stock, terms)
    return actual


def messages(x, src, dst, rows, weight):
    terms = x[src] * weight.view(*weight.shape, *[1] * (x.dim() - weight.dim()))
    return index_add(terms, rows, 0, dst)


# Both sides of each switch between ways to sort: one run, merged runs, and a radix sort, with
# rowptr found early or late, and with keys of each width.
_SORTS = [(1, 1), (16, 300), (17, 7), (2048, 50), (2049, 50), (1500, 17000), (5000, 110000)]
_SORTS += [(10, 2**22), (5000, 2**22), (65536, 999), (65537, 254), (70000, 255), (70000, 40000)]


@pytest.mark.parametrize(("n", "rows"), _SORTS)
def test_index_to_csr_is_a_stable_sort(backend, n, rows):
    if backend.name == "interpreter" and (rows > 2**15 or n == 65536):
        pytest.skip("too slow")
    index = torch.cat([INDICES[kind](n, rows) for kind in ("uniform", "zipf")])
    index = index[torch.randperm(2 * n)].to(backend.device, torch.int32 if n % 2 else torch.int64)
    index = index[::2]
    skip = int(index[0]) if n > 200 else None
    rowptr, perm = segment.index_to_csr(index - rows * (index % 3 == 1), rows, True, None)
    assert_same(perm, index.argsort(stable=True))
    assert_same(rowptr, F.pad(index.bincount(minlength=rows).cumsum(0), (1, 0)))
    if skip is not None and (backend.name != "interpreter" or n < 5000):
        rowptr, perm = segment.index_to_csr(index, rows, False, skip)
        assert_same(perm, index.masked_fill(index == skip, rows).argsort(stable=True))
        assert rowptr[skip] == rowptr[skip + 1]
        assert rowptr[-1] == (index != skip).sum()


@pytest.mark.parametrize("kind", INDICES)
@pytest.mark.parametrize(
    ("shape", "dim"), [((2500, 40), 0), ((3, 2500, 5), 1), ((37, 2500), 1), ((2500,), 0)], ids=str
)
def test_any_distribution_on_any_axis(backend, kind, shape, dim):
    index = INDICES[kind](shape[dim], 70).to(backend.device)
    check_backward(torch.randn(shape, device=backend.device), 70, dim, index)


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_id)
def test_slices_of_any_width(device, dtype):
    widths = [1, 2, 3, 4, 7, 8, 15, 16, 17, 33, 127, 128, 129, 520, 4096, 4097, 9000]
    for width in widths:
        index = INDICES["zipf"](1100, 40).to(device, torch.int32)
        index[::2] = 7 if width % 2 else index[::2]
        check_backward(torch.randn(1100, width, dtype=dtype, device=device), 40, 0, index)


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_id)
def test_the_last_axis(device, dtype):
    for outer in (3, 4, 16, 31, 33, 100) if device == "cpu" else (3, 3000):
        for n, rows in [(1, 50), (15, 16), (16, 17), (130, 1100), (3000, 2)]:
            grad = torch.randn(outer, n, dtype=dtype, device=device)
            check_backward(grad, rows, 1, torch.randint(rows, (n,), device=device))


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_id)
@pytest.mark.parametrize(("n", "rows"), [(0, 40000), (30, 40001), (40001, 30), (20011, 20007)])
def test_a_long_last_axis(dtype, n, rows):
    for outer in (5, 70):
        grad, index = torch.randn(outer, n, dtype=dtype), torch.randint(rows, (n,))
        if n:
            check_backward(grad, rows, 1, index)
        else:
            assert not fastops.index_select_backward(grad, (outer, rows), 1, index).any()


@pytest.mark.parametrize("kind", ["uniform", "zipf"])
def test_few_terms_for_each_row(backend, kind):
    # Enough rows that a program takes several tiles of them.
    rows = 300 if backend.name == "interpreter" else 20000
    for n in (rows // 2, 2 * rows):
        index = INDICES[kind](n, rows).to(backend.device)
        check_backward(torch.randn(n, 136, device=backend.device), rows, 0, index)


def test_ten_indices_into_a_million_rows(device):
    index = torch.randint(10**6, (10,), device=device)
    check_backward(torch.randn(10, 8, device=device), 10**6, 0, index)


@pytest.mark.parametrize(
    ("dtype", "term", "n"),
    [(torch.bfloat16, 1, 4096), (torch.float16, 1, 5000), (torch.float32, 0.1, 2**20)],
    ids=dtype_id,
)
def test_repeats_keep_counting(device, dtype, term, n):
    grad = torch.full((n, 4), term, dtype=dtype, device=device)
    index = torch.ones(n, dtype=torch.int64, device=device)
    exact = index_add(grad.double(), 3, 0, index)
    x = torch.zeros(3, 4, dtype=dtype, device=device, requires_grad=True)
    for actual in (
        torch.autograd.grad(fastops.index_select(x, 0, index), x, grad)[0],
        fastops.embedding_backward(grad, index, 3),
        fastops.gather_scatter(grad, index, index, 3),
    ):
        assert_accurate(actual, exact, exact)


@pytest.mark.parametrize("kind", ["zipf", "equal"])
@pytest.mark.parametrize(
    ("shape", "dim"), [((70000, 24), 0), ((70, 3000), 1), ((37, 40001), 1)], ids=str
)
def test_split_rows_give_the_same_bits_for_any_thread_count(device, kind, shape, dim):
    grad, index = torch.randn(shape, device=device), INDICES[kind](shape[dim], 500).to(device)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 3, 16):
            torch.set_num_threads(count)
            results.append(check_backward(grad, 500, dim, index))
    finally:
        torch.set_num_threads(threads)
    assert_same(results[1:], results[:1] * 3)


def test_non_finite_values_stay_in_their_rows(backend):
    grad = torch.tensor([math.inf, 1, -math.inf, math.nan, -0.0, math.inf], device=backend.device)
    index = torch.tensor([0, 1, 0, 2, 3, 4], device=backend.device)
    result = check_backward(grad[:, None].expand(6, 20), 6, 0, index)
    assert not result[3].signbit().any()


def test_empty_and_0d_indices(backend):
    x = torch.randn(3, 4, device=backend.device, requires_grad=True)
    none, one = (torch.tensor(i, dtype=torch.int64, device=backend.device) for i in ([], 2))
    for result in fastops.index_select(x, 1, none), fastops.gather_scatter(x, none, none, 5):
        assert_same(torch.autograd.grad(result.sum(), x)[0], torch.zeros_like(x))
    results = fastops.index_select(x, 1, one), x.index_select(1, one)
    assert_same(*results)
    assert_same(*(torch.autograd.grad(result.sum(), x) for result in results))


@pytest.mark.parametrize("n", [6, 3000])
@pytest.mark.parametrize("padding_idx", [-1, 0, 4])
@pytest.mark.parametrize("by_frequency", [False, True])
def test_embedding_options(backend, n, padding_idx, by_frequency):
    indices = INDICES["zipf"](n, 6).view(2, -1).to(backend.device)
    grad = torch.randn(2, n // 2, 5, dtype=torch.float64, device=backend.device)
    grad[indices == padding_idx] = math.nan
    options = 6, padding_idx, by_frequency
    expected = torch.ops.aten.embedding_dense_backward(grad.cpu(), indices.cpu(), *options)
    torch.testing.assert_close(fastops.embedding_backward(grad, indices, *options).cpu(), expected)


def test_derivatives_of_embedding_options(device):
    grad = torch.randn(2, 4, 3, dtype=torch.float64, device=device, requires_grad=True)
    indices = torch.tensor([[0, 1, 1, 3], [1, 3, 4, 0]], device=device)

    def function(grad):
        return fastops.embedding_backward(grad, indices, 5, 3, True)

    assert torch.autograd.gradcheck(function, grad, check_forward_ad=True)


@pytest.mark.parametrize(
    ("row", "heads"),
    [((), ()), ((40,), ()), ((40,), (1,)), ((3, 20), (3,)), ((3, 5), (3, 1)), ((2, 3), (2, 3))],
    ids=str,
)
def test_weights_by_edge_and_head(backend, row, heads):
    def random(*shape):
        return torch.randn(shape, dtype=torch.float64, device=backend.device, requires_grad=True)

    x, weight, grad_output = random(9, *row), random(*heads[::-1], 300), random(7, *row)
    src, dst = torch.stack([INDICES["zipf"](300, n) for n in (9, 7)], 1).to(backend.device).T
    results = []
    for function in fastops.gather_scatter, messages:
        result = function(x, src, dst, 7, weight.permute(*range(weight.dim())[::-1]))
        results.append([result, *torch.autograd.grad(result, (x, weight), grad_output)])
    torch.testing.assert_close(*results)


def test_heads_that_straddle_tiles_of_columns(device):
    x, weight = torch.randn(5, 3, 3000, device=device), torch.randn(1500, 3, device=device)
    src, dst = torch.randint(5, (1500,), device=device), torch.arange(1500, device=device) // 1400
    exact = messages(x.double(), src, dst, 2, weight.double())
    actual = fastops.gather_scatter(x, src, dst, 2, weight)
    assert_accurate(actual, exact, exact.abs().amax(-1, True), messages(x, src, dst, 2, weight))


@pytest.mark.parametrize("weight_dtype", DTYPES, ids=dtype_id)
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_id)
def test_weights_promote(device, dtype, weight_dtype):
    x = torch.randint(-3, 4, (6, 2, 24), device=device).to(dtype).requires_grad_()
    weight = torch.randint(-3, 4, (20, 2), device=device).to(weight_dtype).requires_grad_()
    src, dst = torch.randint(6, (2, 20), device=device)
    results = [function(x, src, dst, 6, weight) for function in (fastops.gather_scatter, messages)]
    assert_same(*results)
    assert_same(*(torch.autograd.grad(result.sum(), (x, weight)) for result in results))


def test_derivatives_of_weights(device):
    x = torch.randn(4, 2, 3, dtype=torch.float64, device=device, requires_grad=True)
    weight = torch.randn(6, 2, dtype=torch.float64, device=device, requires_grad=True)
    src, dst = torch.randint(4, (2, 6), device=device)

    def function(x, weight):
        return fastops.gather_scatter(x, src, dst, 5, weight)

    options = {"check_batched_grad": True}
    assert torch.autograd.gradcheck(function, (x, weight), check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(function, (x, weight), **options)
    torch.library.opcheck(torch.ops.fastops.gather_scatter, (x, src, dst, 5, weight))


def test_vmap_over_indices(device):
    x, index = torch.randn(2, 6, 3, device=device), torch.randint(6, (2, 6), device=device)
    for function in (
        lambda x, i: fastops.index_select(x, 0, i),
        lambda x, i: fastops.index_select_backward(x, (7, 3), 0, i),
        lambda x, i: fastops.embedding_backward(x, i, 7, 2, True),
        lambda x, i: fastops.gather_scatter(x, i, i.flip(0), 7, x[:, 0]),
    ):
        assert_same(torch.vmap(function)(x, index), torch.stack(list(map(function, x, index))))


@pytest.mark.parametrize("dtype", [torch.int64, torch.complex64], ids=dtype_id)
def test_other_dtypes_get_torchs_ops(dtype):
    x, index = torch.arange(8).view(4, 2).to(dtype), torch.tensor([1, 1, 0, 3])
    assert_same(fastops.index_select(x, 0, index), x[index])
    assert_same(fastops.index_select_backward(x, (5, 2), 0, index), index_add(x, 5, 0, index))
    assert_same(fastops.gather_scatter(x, index, index, 5), index_add(x[index], 5, 0, index))


def test_no_tensor_of_messages(device):
    x = torch.randn(1000, 256, device=device, requires_grad=True)
    weight = torch.randn(100000, device=device, requires_grad=True)
    src, dst = (INDICES["zipf"](100000, 1000).to(device) for _ in range(2))
    with profile(profile_memory=True, acc_events=True) as recording:
        fastops.gather_scatter(x, src, dst, 1000, weight).sum().backward()
    sizes = [max(e.cpu_memory_usage, e.device_memory_usage) for e in recording.events()]
    assert x.nbytes <= max(sizes) < 100000 * 256 * 4 / 5


_USES = {
    "index_select": "fastops.index_select(x, 0, bad)",
    "index_select_on_axis_1": "fastops.index_select(x.T.contiguous(), 1, bad)",
    "index_select_of_nothing": "fastops.index_select(x[:, :0], 0, bad)",
    "index_select_backward": "fastops.index_select_backward(x[good], x.shape, 0, bad)",
    "embedding_backward": "fastops.embedding_backward(x[good], bad, 5)",
    "src": "fastops.gather_scatter(x, bad, good, 5)",
    "dst": "fastops.gather_scatter(x, good, bad, 5)",
}


@pytest.mark.parametrize("use", _USES)
@pytest.mark.parametrize("value", [-1, 5, 2**40])
@pytest.mark.parametrize("n", [4, 100000])
def test_a_bad_index_is_named_on_the_cpu(use, value, n):
    good = torch.randint(5, (n,))
    bad = good.index_fill(0, torch.tensor(n - 2), value)
    with pytest.raises(IndexError, match=f"index {value} at position {n - 2} .* 5 rows"):
        eval(_USES[use], {"fastops": fastops, "x": torch.randn(5, 4), "good": good, "bad": bad})


@pytest.mark.parametrize("use", _USES)
def test_a_bad_index_is_named_where_torchs_ops_run(use):
    x, good, bad = torch.ones(5, 4).cfloat(), torch.tensor([0, 1]), torch.tensor([0, 7])
    with pytest.raises(IndexError, match="index 7 at position 1"):
        eval(_USES[use], {"fastops": fastops, "x": x, "good": good, "bad": bad})


@needs_gpu
@pytest.mark.parametrize(
    ("use", "value", "n"),
    [("index_select", -1, 40), ("src", 2**40, 40), ("dst", -1, 40), ("dst", 5, 100000)],
)
def test_a_bad_index_is_a_device_side_assertion_on_the_gpu(use, value, n):
    program = f"""
        import torch, fastops
        x, good = torch.randn(5, 4, device="cuda"), torch.randint(5, ({n},), device="cuda")
        bad = torch.cat([good[1:], good.new_tensor([{value}])])
        {_USES[use]}
        torch.cuda.synchronize()
    """
    assert "device-side assert" in run_python(program, check=False).stderr


def test_a_size_in_a_tensor():
    grad, index = torch.randn(3, 4), torch.tensor([0, 2, 2])
    sizes = (index.max() + 1, 4), (3, 4)
    assert_same(*(fastops.index_select_backward(grad, size, 0, index) for size in sizes))


_X, _I = torch.zeros(3, 4), torch.tensor([0, 1, 1])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fastops.index_select(_X, 0, _I.float()), RuntimeError, "index .* torch.float32"),
        (lambda: fastops.index_select(_X, 0, _I[None]), IndexError, r"index .* \[1, 3\]"),
        (lambda: fastops.index_select(_X[0, 0], 0, _I), RuntimeError, "index .* holds 3"),
        (lambda: fastops.index_select(_X, 0, _I.to("meta")), RuntimeError, "index .* on meta"),
        (
            lambda: fastops.index_select_backward(_X, (3, 5), 0, _I),
            RuntimeError,
            r"grad .*\[3, 4\]",
        ),
        (lambda: fastops.index_select_backward(_X, (-1, 4), 0, _I), RuntimeError, "sizes.* -1"),
        (lambda: fastops.embedding_backward(_X, _I[:2], 3), RuntimeError, r"grad .* \[3, 4\]"),
        (lambda: fastops.embedding_backward(_X, _I, 3, 3), IndexError, "padding_idx .* is 3"),
        (lambda: fastops.embedding_backward(_X, _I, 3, -2), IndexError, "padding_idx .* is -2"),
        (lambda: fastops.embedding_backward(_X, _I, 3, True), TypeError, "padding_idx .* True"),
        (lambda: fastops.gather_scatter(_X[0, 0], _I, _I, 3), IndexError, "x .* 0-d"),
        (lambda: fastops.gather_scatter(_X, _I, _I[:2], 3), RuntimeError, "src and dst .* 3 and 2"),
        (lambda: fastops.gather_scatter(_X, _I, _I, -3), RuntimeError, "num_rows .* -3"),
        (lambda: fastops.gather_scatter(_X, _I, _I, 3, _X[0]), RuntimeError, r"weight .* \[4\]"),
        (lambda: fastops.gather_scatter(_X, _I, _I, 3, _X[:, :2]), RuntimeError, r"\[3, 2\]"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
