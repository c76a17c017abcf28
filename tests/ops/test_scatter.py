"""What is particular to scatter, scatter_max, scatter_min and scatter_softmax."""

import math

import pytest
import torch

import fastops
from fastops._tools.profiling import kernels_run

from ..helpers import DTYPES, assert_accurate, assert_same, dtype_id
from .test_index import INDICES

geometric = pytest.importorskip("torch_geometric.utils")

REDUCTIONS = ["sum", "mean", "max", "min", "logsumexp"]
inf, nan = math.inf, math.nan


def expected_scatter(src, index, dim, rows, reduce):
    if reduce != "logsumexp":
        return geometric.scatter(src, index, dim, rows, reduce)
    groups = (src.index_select(dim, (index == row).nonzero()[:, 0]) for row in range(rows))
    return torch.stack([group.logsumexp(dim) for group in groups], dim)


def call(op, backend, values, index, **options):
    """The result and the gradient of its finite sum, as lists."""
    src = torch.tensor(values, dtype=torch.float32, device=backend.device, requires_grad=True)
    results = op(src, torch.tensor(index, device=backend.device), **options)
    results = results if isinstance(results, tuple) else (results,)
    (grad,) = torch.autograd.grad(results[0], src, torch.ones_like(results[0]))
    return [tensor.tolist() for tensor in (*results, grad)]


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_id)
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_values_and_gradients_as_pytorch_geometric(backend, reduce, dtype):
    backend.require(dtype)
    src = torch.randn(2, 300, 9, dtype=dtype, device=backend.device, requires_grad=True)
    index, wide = INDICES["zipf"](300, 40).to(backend.device), src.double()
    actual = fastops.scatter(src, index, -2, 40, reduce)
    exact = expected_scatter(wide, index, 1, 40, reduce)
    scale = expected_scatter(wide.abs(), index, 1, 40, reduce).detach().nan_to_num(0, 0, 0)
    assert_accurate(actual, exact.detach(), scale.clamp(min=1), terms=src.numel())
    grad = torch.randn_like(actual)
    gradients = [torch.autograd.grad(y, src, grad.to(y))[0] for y in (actual, exact)]
    # The gradient of a logsumexp reads its rounded result, as torch's does.
    eps = torch.finfo(dtype).eps
    torch.testing.assert_close(*gradients, rtol=8 * eps, atol=eps)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_every_reduction_has_second_derivatives_and_a_reference(device, reduce):
    src = torch.randn(7, 2, dtype=torch.float64, device=device, requires_grad=True)
    index = torch.tensor([3, 0, 3, 3, 1, 0, 3], device=device)

    def function(src):
        return fastops.scatter(src, index, reduce=reduce)[[0, 1, 3]]

    assert torch.autograd.gradcheck(function, src, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, src)
    by_torch, _ = torch.func.vjp(lambda x: fastops.scatter(x, index, reduce=reduce), src)
    torch.testing.assert_close(by_torch, fastops.scatter(src, index, reduce=reduce))


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_empty_groups_and_nan(backend, reduce):
    result, _ = call(fastops.scatter, backend, [1, nan, 2, -5], [0, 0, 0, 2], reduce=reduce)
    assert math.isnan(result[0])
    assert result[1:] == [-inf if reduce == "logsumexp" else 0, -5]


def test_a_group_of_only_minus_infinity(backend):
    for reduce in ("logsumexp", "max"):
        assert call(fastops.scatter, backend, [-inf, -inf], [0, 0], reduce=reduce)[0] == [-inf]


@pytest.mark.parametrize("reduce", ["max", "min"])
def test_ties_share_the_gradient_even_at_zero(backend, reduce):
    found = call(fastops.scatter, backend, [0, 0, 7, 7, 7, 7], [0, 0, 1, 1, 1, 1], reduce=reduce)
    assert found == [[0, 7], [0.5, 0.5, 0.25, 0.25, 0.25, 0.25]]


def test_winners(backend):
    found = call(fastops.scatter_max, backend, [-3, -1, 5, 2], [0, 0, 2, 2], dim_size=3)
    assert found == [[-1, 0, 5], [1, 4, 2], [0, 1, 1, 0]]
    found = call(fastops.scatter_min, backend, [4, 1, 1, inf, 3, nan, nan], [0, 0, 0, 1, 2, 2, 2])
    assert found[1:] == [[1, 3, 5], [0, 1, 0, 1, 0, 1, 0]]


@pytest.mark.parametrize("op", [fastops.scatter_max, fastops.scatter_min])
@pytest.mark.parametrize("dtype", [torch.float16, torch.int64], ids=dtype_id)
def test_the_first_of_many_ties_wins(backend, op, dtype):
    src = torch.randint(5, (3, 2500), device=backend.device).to(dtype)
    index = INDICES["zipf"](2500, 30).to(backend.device)
    values, winners = op(src, index, 1, 30)
    is_tied = src == values[:, index]
    positions = torch.arange(2500, device=src.device).where(is_tied, 2500)
    first = winners.new_full((3, 30), 2500).scatter_reduce(
        1, index.expand(3, -1), positions, "amin"
    )
    assert_same(winners, first)
    assert_same(values, geometric.scatter(src, index, 1, 30, op.__name__[-3:]))


def test_a_winner_beyond_the_integers_of_float32():
    src = torch.zeros(2**24 + 3, dtype=torch.bfloat16)
    src[1] = 1
    index = torch.zeros((), dtype=torch.int32).expand(len(src))
    assert fastops.scatter_max(src, index)[1].tolist() == [1]


def test_softmax_of_large_logits(backend):
    result, grad = call(fastops.scatter_softmax, backend, [1000, 1001, -1000], [0, 0, 1])
    assert result == pytest.approx([0.268941, 0.731059, 1], abs=1e-6)
    assert grad == pytest.approx([0, 0, 0], abs=1e-7)


def test_integers_stay_integers():
    src, index = torch.tensor([2**40, 1, -7]), torch.tensor([2, 2, 0])
    assert fastops.scatter(src, index).tolist() == [-7, 0, 2**40 + 1]
    assert fastops.scatter(src, index, reduce="min").tolist() == [-7, 0, 1]


_OPS = [fastops.scatter, fastops.scatter_max, fastops.scatter_min, fastops.scatter_softmax]


@pytest.mark.parametrize("op", _OPS)
def test_narrow_slices_need_no_sort_and_have_the_same_bits_on_any_threads(op):
    src, index = torch.randn(70000, 3), INDICES["zipf"](70000, 500)
    kernels = kernels_run(op, src, index)
    assert "fastops::_scatter_reduce" in kernels
    assert "fastops::_index_to_csr" not in kernels
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(op(src, index))
    finally:
        torch.set_num_threads(threads)
    assert_same(*results)


@pytest.mark.parametrize("op", _OPS)
def test_the_number_of_groups_may_be_left_out(device, op):
    src, index = torch.randn(5, 2, device=device), torch.tensor([1, 6, 1, 0, 6], device=device)
    expected = op(src, index, 0, 7)
    assert_same(op(src, index.int()), expected)
    assert_same(torch.compile(op, backend="aot_eager", fullgraph=True)(src, index), expected)
    assert_same(op(src[:0], index[:0]), op(src[:0], index[:0], 0, 0))


@pytest.mark.parametrize("op", _OPS)
def test_each_example_may_have_its_own_index(op):
    src, index = torch.randn(3, 5, 2), torch.randint(4, (3, 5))
    results = torch.vmap(lambda x, i: op(x, i, 0, 4))(src, index)
    last = tuple(r[2] for r in results) if isinstance(results, tuple) else results[2]
    assert_same(last, op(src[2], index[2], 0, 4))


@pytest.mark.parametrize("op", _OPS)
@pytest.mark.parametrize(
    ("index", "options", "error", "message"),
    [
        ([0, 3], {"dim_size": 3}, IndexError, "index 3 at position 1"),
        ([-1, 0], {}, IndexError, "index -1 at position 0"),
        ([-2, -3], {}, IndexError, "index -2 at position 0"),
        ([0], {}, RuntimeError, "index must hold 2 values"),
        ([[0, 0], [1, 1]], {}, IndexError, "must be a vector"),
        ([0.0, 1.0], {}, RuntimeError, "int32 or int64"),
        ([0, 1], {"dim_size": -1}, RuntimeError, "dim_size must not be negative"),
    ],
)
def test_bad_groups_are_named(op, index, options, error, message):
    with pytest.raises(error, match=message):
        op(torch.ones(2, 2), torch.tensor(index), **options)


def test_a_bad_reduction_is_named():
    index = torch.tensor([0, 1])
    with pytest.raises(ValueError, match=r"reduce must be one of .* but is 'add'"):
        fastops.scatter(torch.ones(2), index, reduce="add")
    with pytest.raises(NotImplementedError, match="for a mean, the dtype of src"):
        fastops.scatter(index, index, reduce="mean")
