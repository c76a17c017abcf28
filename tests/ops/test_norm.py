"""What is particular to p_norm and normalize."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.linalg import vector_norm
from torch.profiler import ProfilerActivity, profile

import fastops
from fastops._tools.profiling import kernels_run

from ..contract.test_values import LAYOUTS
from ..helpers import DTYPES, assert_accurate, assert_same, dtype_id, row_scale

inf, nan = math.inf, math.nan
ORDERS = [0, 0.5, 1, 1.5, 2, 3, 4, 7, 8, 9, inf, -inf, -1, -2.5]
every_order = pytest.mark.parametrize("p", ORDERS)


def with_gradient(function, x, grad_output=None):
    x = x.detach().requires_grad_()
    result = function(x)
    grad_output = torch.ones_like(result) if grad_output is None else grad_output.to(result)
    # Stock's count has no gradient; ours is zero.
    (gradient,) = torch.autograd.grad(result, x, grad_output, materialize_grads=True)
    return result.detach(), gradient


def check(ours, stock, x, p, dims):
    """Holds the value and the gradient to float64."""
    grad_output = torch.randn(stock(x).shape, device=x.device).to(x.dtype)
    actual, plain = with_gradient(ours, x, grad_output), with_gradient(stock, x, grad_output)
    exact = with_gradient(stock, x.double(), grad_output)
    assert actual[0].dtype == plain[0].dtype
    if actual[0].shape == x.shape:
        # The gradient of normalize is a difference, of terms that are as large as this.
        norm = (x.double() / exact[0]).nan_to_num(inf).amin(dims, keepdim=True)
        spread = vector_norm(grad_output * exact[0].abs().clamp(min=1), 2, dims, True) / norm
        scales = row_scale(exact[0], dims), torch.maximum(row_scale(exact[1], dims), spread)
    else:
        scales = exact[0].abs(), row_scale(exact[1], dims)
    if x.dtype == torch.float64 and 2 < abs(p) < inf:
        # `exact` is stock's own result, in which the power has magnified a rounding as in ours.
        scales = scales[0], scales[1] * abs(p - 1) / 2
    for arguments in zip(actual, exact, scales, plain, strict=True):
        assert_accurate(*arguments)


def check_norm(x, p, dims, keepdim=False):
    check(
        lambda t: fastops.p_norm(t, p, dims, keepdim),
        lambda t: vector_norm(t, p, dims, keepdim),
        x,
        p,
        dims,
    )


@every_order
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_id)
def test_every_order_and_dtype(backend, p, dtype, request):
    backend.require(dtype)
    if (backend.name, p, dtype) == ("interpreter", 4, torch.float32):
        reason = "normalize is off by 4.7 ulp in the interpreter, but within its bound on a GPU"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=False))
    # Away from 0, where a power below 1 leaves the range of float16.
    x = torch.randn(200, 12, device=backend.device)
    x = (x + 0.1 * x.sign()).to(dtype)
    check_norm(x, p, [1])
    check(lambda t: fastops.normalize(t, p), lambda t: F.normalize(t, p), x, p, [1])


@pytest.mark.parametrize("p", [0, 1.5, 3, inf, -1])
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((999, 3), 1), ((40, 601), 1), ((2, 40001), 1), ((2, 700), 0), ((1500, 40), 0)],
    ids=str,
)
def test_orders_in_every_regime(backend, p, shape, dim):
    check_norm(torch.randn(shape, device=backend.device), p, [dim])


@pytest.mark.parametrize("p", [4, 5, 6, 7, 8])
def test_higher_orders_in_and_out_of_the_unscaled_range(p):
    scales = torch.tensor([1.0] * 29 + [1e-12, 1e4, 1e12])[:, None]
    check_norm(torch.randn(32, 300) * scales, p, [1])


@pytest.mark.parametrize("p", [0, 2, inf])
@pytest.mark.parametrize("layout", ["offset", "channels_last", "cropped", "expanded_first"])
def test_any_set_of_axes(device, p, layout):
    x = LAYOUTS[layout](torch.randn(3, 5, 1, 6, dtype=torch.float64, device=device))
    for count in range(1, 5):
        for dims in itertools.combinations(range(4), count):
            for keepdim in (False, True):
                actual = with_gradient(lambda t: fastops.p_norm(t, p, dims, keepdim), x)  # noqa: B023
                expected = with_gradient(lambda t: vector_norm(t, p, dims, keepdim), x)  # noqa: B023
                torch.testing.assert_close(actual, expected)
                assert actual[0].is_contiguous()


@pytest.mark.parametrize("p", [2, inf])
@pytest.mark.parametrize("dims", [[0, 2], [1, 2], [0, 1, 2]], ids=str)
def test_several_axes_round_once(backend, p, dims):
    check_norm(torch.randn(9, 50, 20, dtype=torch.float16, device=backend.device), p, dims)


@pytest.mark.parametrize("dim", [None, (), [0, -1]], ids=str)
def test_ways_to_name_all_axes(device, dim):
    x = torch.randn(3, 4, device=device)
    torch.testing.assert_close(fastops.p_norm(x, dim=dim), x.norm())
    torch.testing.assert_close(torch.ops.fastops.p_norm(x), x.norm())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=dtype_id)
@pytest.mark.parametrize("p", [3, inf])
def test_a_wider_dtype(backend, dtype, p):
    x = torch.randn(50, 40, device=backend.device).half()
    actual = with_gradient(lambda t: fastops.p_norm(t, p, 1, dtype=dtype), x)
    torch.testing.assert_close(
        actual, with_gradient(lambda t: vector_norm(t, p, 1, dtype=dtype), x)
    )


_EDGES = [[0, 0], [0, 3, -3], [inf, 1], [nan, 1], [inf, nan], [-5]]


@every_order
def test_kinks_and_non_finite_values(backend, p):
    for values in _EDGES:
        x = torch.tensor(values, dtype=torch.float32)
        actual = with_gradient(lambda t: fastops.p_norm(t, p), x.to(backend.device))
        expected = with_gradient(lambda t: vector_norm(t, p), x)
        # Beside NaN, stock's gradient at an infinity is an accident of its formula.
        count = 1 if values[0] == inf and math.isnan(values[1]) else 2
        if p > 2 and values == [inf, 1] and p != inf:
            expected = expected[0], torch.tensor([nan, 0])
        torch.testing.assert_close(
            actual[:count], expected[:count], equal_nan=True, check_device=False
        )


@pytest.mark.parametrize("p", [2, 1.5, inf, -inf])
@pytest.mark.parametrize(("shape", "dim"), [((1, 40000), 1), ((3000, 2), 0)])
def test_one_nan_or_infinity_in_a_long_axis(backend, p, shape, dim):
    for special in (nan, inf, 0):
        x = torch.rand(shape, device=backend.device) + 1
        x.view(-1)[4322] = special
        expected = vector_norm(x.double(), p, dim).float()
        torch.testing.assert_close(fastops.p_norm(x, p, dim), expected, equal_nan=True)


@pytest.mark.parametrize(
    ("values", "dtype", "p"),
    [
        ([3e20, 4e20], torch.float32, 2),
        ([3e-25, 4e-25], torch.float32, 2),
        ([2e38, -2e38], torch.float32, 3),
        ([100, 100], torch.float32, 20),
        ([1e30, 1e-30], torch.float32, 0.05),
        ([3e-25, 4e-25], torch.float32, -2),
        ([300, 400], torch.float16, 3),
        ([3e20, 4e20], torch.bfloat16, 2),
    ],
)
def test_no_overflow_or_underflow(backend, values, dtype, p):
    backend.require(dtype)
    x = torch.tensor(values, dtype=dtype, device=backend.device)
    exact = with_gradient(lambda t: vector_norm(t, p), x.double())
    expected = tuple(t.to(dtype) for t in exact)
    # The problem itself magnifies a rounding by p, or by 1 / p.
    tolerance = {"rtol": max(2, p, 1 / p) * torch.finfo(dtype).eps, "atol": 0}
    torch.testing.assert_close(
        with_gradient(lambda t: fastops.p_norm(t, p), x), expected, **tolerance
    )
    if p > 1:
        torch.testing.assert_close(torch.func.grad(fastops.p_norm)(x, p), expected[1], **tolerance)


def test_the_ends_of_the_range(backend):
    def tensor(*values, dtype=torch.float32):
        return torch.tensor(values, dtype=dtype, device=backend.device)

    assert fastops.p_norm(tensor(3e200, 4e200, dtype=torch.float64)).item() == pytest.approx(
        5e200, 1e-15
    )
    assert fastops.p_norm(tensor(3 * 2.0**-140, 4 * 2.0**-140)).item() == 5 * 2.0**-140
    assert fastops.p_norm(tensor(3e38, 3e38)).item() == inf
    for x in (tensor(3e38, 3e38), tensor(3e20, 3e20), tensor(6e4, 6e4, dtype=torch.float16)):
        torch.testing.assert_close(fastops.normalize(x, dim=0), torch.full_like(x, 0.5**0.5))
    # The norm overflows float16, and the gradient does not.
    torch.testing.assert_close(with_gradient(fastops.p_norm, x)[1], torch.full_like(x, 0.5**0.5))
    assert not fastops.normalize(x * 0, dim=0).any()


@pytest.mark.parametrize("p", [2, 3, 2.5])
@pytest.mark.parametrize("dim", [0, 1])
def test_magnitudes_that_change_along_the_axis(backend, p, dim):
    x = torch.logspace(-30, 30, 40000, device=backend.device)
    x = torch.stack([x, x.flip(0), x * (x < 1e-20)], 1 - dim)
    exact = vector_norm(x.double(), p, dim)
    assert_accurate(fastops.p_norm(x, p, dim), exact, exact)


def test_long_sums_do_not_drift(device):
    ones = torch.ones(20_000_000, device=device)
    assert fastops.p_norm(ones, 0).item() == fastops.p_norm(ones, 1).item() == 2e7
    for x, dim in [(torch.rand(2**24, device=device), 0), (ones[: 2**22].view(-1, 4) * 0.1, 0)]:
        for p in (2, 3):
            exact = vector_norm(x.double(), p, dim)
            assert_accurate(fastops.p_norm(x, p, dim), exact, exact)


@every_order
def test_empty_tensors(device, p):
    x = torch.empty(2, 0, device=device)
    assert fastops.p_norm(x, p, 0).shape == (0,)
    if p < 0 or p == inf:
        for function in (fastops.p_norm, fastops.normalize):
            with pytest.raises(RuntimeError, match="no norm over an empty axis"):
                function(x, p, 1)
    else:
        assert_same(with_gradient(lambda t: fastops.p_norm(t, p, 1), x), (x.new_zeros(2), x))
        assert_same(with_gradient(lambda t: fastops.normalize(t, p), x), (x, x))


@pytest.mark.parametrize("p", [1, 2, 2.5, inf])
@pytest.mark.parametrize(
    ("values", "eps"),
    [([0, 0], 1e-12), ([0.1, 0.2], 1), ([0, 2], 2), ([0, 0], 0), ([inf, 1], 1e-12), ([nan, 1], 1)],
)
def test_normalize_around_eps(backend, p, values, eps):
    x = torch.tensor([values], dtype=torch.float32)
    actual = with_gradient(lambda t: fastops.normalize(t, p, eps=eps), x.to(backend.device))
    # At eps itself the gradient flows through the norm, which torch 2.14 changed.
    expected = with_gradient(lambda t: F.normalize(t, p, eps=eps * (1 - 1e-7)), x)
    if eps == 0:
        expected = expected[0], torch.full_like(x, nan)
    count = 2 if p == 2 or (eps and x.isfinite().all()) else 1
    torch.testing.assert_close(actual[:count], expected[:count], equal_nan=True, check_device=False)


@pytest.mark.parametrize("p", [0.5, 1, 3, inf, -1])
@pytest.mark.parametrize(
    "function", [fastops.p_norm, fastops.normalize], ids=["p_norm", "normalize"]
)
def test_derivatives_of_other_orders(function, p):
    x = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(function, (x, p, 1), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, (x, p, 1))


def test_complex_input(device):
    x = torch.randn(3, 4, dtype=torch.complex64, device=device)
    for ours, stock in [(fastops.p_norm, vector_norm), (fastops.normalize, F.normalize)]:
        torch.testing.assert_close(with_gradient(ours, x), with_gradient(stock, x))


@pytest.mark.parametrize(
    ("p", "dtype", "kernel"),
    [
        (2, torch.float32, "_p_norm_backward"),
        (3, torch.float16, "_p_norm_backward_recompute"),
        (inf, torch.float32, "_p_norm_backward_recompute"),
    ],
)
def test_the_backward_is_one_kernel(backend, p, dtype, kernel):
    x = torch.randn(4, 5, 6, dtype=dtype, device=backend.device, requires_grad=True)
    result = fastops.p_norm(x, p, [1, 2])
    kernels = kernels_run(torch.autograd.grad, result, x, torch.randn_like(result))
    assert kernels == [f"fastops::{kernel}", "fastops::_p_norm_gradient"]


@pytest.mark.parametrize("p", [2, inf])
@pytest.mark.parametrize("dims", [[1], [1, 2, 3], [0, 2]], ids=str)
@pytest.mark.parametrize("layout", ["offset", "channels_last"])
def test_no_temporary_of_the_inputs_size(p, dims, layout):
    x = LAYOUTS[layout](torch.randn(40, 32, 30, 20))
    with profile(
        activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True
    ) as recording:
        with_gradient(lambda t: fastops.p_norm(t, p, dims), x)
    events = sorted(recording.events(), key=lambda event: event.time_range.start)
    held = itertools.accumulate(event.self_cpu_memory_usage for event in events)
    assert max(held) < 1.3 * x.nbytes


def test_edits_between_forward_and_backward():
    x = torch.randn(3, 4, requires_grad=True)
    for layout in (torch.clone, lambda t: t.t().clone().t()):
        fastops.normalize(layout(x)).mul_(2).sum().backward()
    for function, edits_result in [
        (fastops.normalize, False),
        (fastops.p_norm, False),
        (fastops.p_norm, True),
    ]:
        result = function(source := x.clone())
        (result if edits_result else source).mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: fastops.p_norm(x.long()), RuntimeError, "input x .* torch.int64"),
        (lambda x: fastops.p_norm(x, dtype=torch.half), RuntimeError, "dtype .* is torch.float16"),
        (lambda x: fastops.p_norm(x, dtype=torch.cfloat), RuntimeError, "is torch.complex64"),
        (lambda x: fastops.p_norm(x, 2, [1, -1]), RuntimeError, r"dim .* is \[1, -1\]"),
        (lambda x: fastops.p_norm(x, nan), ValueError, "p .* is nan"),
        (lambda x: fastops.p_norm(x, "fro"), TypeError, "p .* is 'fro'"),
        (lambda x: fastops.normalize(x[0]), IndexError, "dim .* is 1"),
        (lambda x: fastops.normalize(x.long()), RuntimeError, "input x .* torch.int64"),
        (lambda x: fastops.normalize(x, eps=nan), ValueError, "eps .* is nan"),
    ],
)
def test_bad_arguments(device, call, error, message):
    with pytest.raises(error, match=message):
        call(torch.randn(2, 3, device=device))


def test_the_gradient_of_an_overflowing_norm_over_axes_that_are_apart(backend):
    x = torch.full((4, 4), 3e4, dtype=torch.float16, device=backend.device)[:, :3].requires_grad_()
    (grad,) = torch.autograd.grad(fastops.p_norm(x), x)
    torch.testing.assert_close(grad, torch.full_like(grad, 12**-0.5))


def test_torch_func_passes_the_gradient_through_a_norm_equal_to_eps():
    grad = torch.func.grad(lambda x: fastops.normalize(x, 2, 0, 5.0).sum())(torch.tensor([3.0, 4]))
    torch.testing.assert_close(grad, torch.tensor([0.032, -0.024]))


def test_sizes_that_depend_on_the_data():
    def function(x):
        kept = x[x[:, 0] > 0]
        norms = fastops.p_norm(kept, math.inf, 0), fastops.normalize(kept.T)
        return *norms, fastops.bias_add(kept.T, x[0], 0)

    x = torch.randn(20, 3)
    assert_same(torch.compile(function, fullgraph=True)(x), function(x))


def _normalized(function, x, grad_output, *options):
    x = x.detach().requires_grad_()
    result = function(x, *options)
    return result, *torch.autograd.grad(result, x, grad_output.to(x))


@pytest.mark.parametrize("p", [2, 3, math.inf])
@pytest.mark.parametrize("dims", [(-2, -1), [3, 1], None], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_normalize_over_several_axes(backend, p, dims, layout):
    x, grad_output = torch.randn(2, 2, 3, 4, 5, device=backend.device)
    x = x.contiguous(memory_format=layout)
    actual, expected = (
        _normalized(f, x, grad_output, p, dims) for f in (fastops.normalize, F.normalize)
    )
    torch.testing.assert_close(actual, expected)
    assert actual[0].stride() == x.stride()


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("n", [2, 50, 9000])
def test_the_gradient_of_normalize_where_input_times_gradient_underflows(backend, n, dim):
    x, grad_output = torch.zeros(2, 3, n, device=backend.device)
    x[:, 0], x[:, -1], grad_output[:, 0] = 3e-10, 4e-10, 1e-36
    x, grad_output = (t.movedim(1, dim).contiguous() for t in (x, grad_output))
    actual = _normalized(fastops.normalize, x, grad_output, 2, dim)[1]
    exact = _normalized(F.normalize, x.double(), grad_output, 2, dim)[1]
    torch.testing.assert_close(actual, exact.float(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, 3, math.inf, -math.inf, -1])
def test_the_gradient_of_normalize_beside_an_infinity(backend, p):
    x = torch.tensor([[math.inf, 1, 0], [-math.inf, math.inf, 2]], device=backend.device)
    results = (_normalized(f, x, torch.ones(2, 3), p) for f in (fastops.normalize, F.normalize))
    torch.testing.assert_close(*results, equal_nan=True)


@pytest.mark.parametrize("size", [1e-30, 1e25, inf])
@pytest.mark.parametrize(("shape", "dim"), [((5, 40, 3), 2), ((70, 9000), 1), ((3, 700, 40), 1)])
def test_a_row_out_of_range_is_redone_alone(shape, dim, size):
    """Scaled and unscaled sums round differently, so the others' bits show which one they took."""
    x = torch.randn(shape)
    odd = x.clone()
    row = odd.movedim(dim, -1)[(1,) * (x.dim() - 1)]
    row[2 if size == inf else slice(None)] *= size
    is_other = (odd == x).all(dim, keepdim=True)
    for function, reference in [
        (lambda t: fastops.p_norm(t, 3, dim, True), lambda t: vector_norm(t, 3, dim, True)),
        (lambda t: fastops.normalize(t, 2, dim, 0.0), lambda t: F.normalize(t, 2, dim, 0.0)),
    ]:
        actual, exact = function(odd), reference(odd.double())
        assert_same(actual.where(is_other, 0), function(x).where(is_other, 0))
        torch.testing.assert_close(actual, exact.float(), rtol=1e-6, atol=0, equal_nan=True)


def test_a_long_row_that_overflows_in_one_chunk_or_only_in_all():
    x = torch.ones(3, 50000)
    x[0, 30000], x[1], x[2, :2] = 1e30, 1e17, torch.tensor([1e30, inf])
    torch.testing.assert_close(fastops.p_norm(x, 2, 1), vector_norm(x.double(), 2, 1).float())
