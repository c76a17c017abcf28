"""What is particular to softmax, log_softmax and logsumexp."""

import math

import numpy
import pytest
import torch

import fastops
from fastops._tools.profiling import kernels_run

from ..helpers import DTYPES, assert_accurate, assert_same, dtype_id, row_scale

inf, nan = math.inf, math.nan
every_forward = pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
both_softmaxes = pytest.mark.parametrize("name", ["softmax", "log_softmax"])


def _with_gradient(function, x, dim, grad_output=None):
    x = x.detach().requires_grad_()
    result = function(x, dim)
    grad_output = torch.ones_like(result) if grad_output is None else grad_output.to(result)
    return result.detach(), torch.autograd.grad(result, x, grad_output)[0]


@every_forward
@pytest.mark.parametrize("along", ["row", "column"])
@pytest.mark.parametrize(
    "values",
    [
        [-inf, 0, 0],
        [-inf, -inf],
        [-inf],
        [inf, 1],
        [inf, -inf],
        [inf, inf],
        [nan, 1],
        [inf, nan],
        [nan, -inf],
        [3e38, -3e38],
        [torch.finfo(torch.float32).min, -inf],
    ],
    ids=str,
)
def test_non_finite_values_as_torch(backend, name, values, along):
    x = torch.tensor([values, [1.0] * len(values)], device=backend.device)
    x, dim = (x, 1) if along == "row" else (x.T.contiguous(), 0)
    first = torch.zeros_like(x)
    first.select(dim, 0).fill_(1)
    for grad_output in (first, 0 * first):
        grad_output = grad_output.select(dim, 0) if name == "logsumexp" else grad_output
        actual, expected = (
            _with_gradient(getattr(module, name), x, dim, grad_output)
            for module in (fastops, torch)
        )
        torch.testing.assert_close(actual, expected, equal_nan=True)


def _check_exactly(name, x, dim):
    """To 2 ulp, however stock does."""
    exact = getattr(torch, name)(x.double().movedim(dim, -1).contiguous(), -1)
    if name == "logsumexp":
        assert_accurate(fastops.logsumexp(x, dim), exact, exact.abs().nan_to_num(0, 0).clamp(min=1))
    else:
        exact = exact.movedim(-1, dim)
        assert_accurate(getattr(fastops, name)(x, dim), exact, row_scale(exact, dim))


@every_forward
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("n", [3000, 45000])
def test_non_finite_values_in_long_lanes(backend, name, n, dim):
    x = torch.randn(5, n, device=backend.device)
    x[0, :-10] = -inf
    x[1, n // 3] = nan
    x[2] = -inf
    x[3, -1] = inf
    x[4, :-10], x[4, 7] = -inf, nan
    x = x if dim else x.T.contiguous()
    expected = getattr(torch, name)(x.double(), dim).float()
    torch.testing.assert_close(getattr(fastops, name)(x, dim), expected, equal_nan=True)


@every_forward
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("values", ["equal", "all but one", "rising", "random"])
def test_long_sums_do_not_drift(device, name, values, dim):
    n = 2**20
    x = {
        "equal": torch.full((n,), 0.1),
        "all but one": torch.full((n,), 0.1).index_fill(0, torch.tensor(5), 1.1),
        "rising": torch.linspace(0, 1, n),
        "random": torch.randn(n),
    }[values]
    _check_exactly(name, torch.stack([x, x], 1 - dim).to(device), dim)


@every_forward
def test_float16_sums_do_not_overflow(backend, name):
    _check_exactly(name, torch.zeros(70000, dtype=torch.float16, device=backend.device), 0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=dtype_id)
def test_16_bit_results_are_rounded_once(backend, dtype):
    backend.require(dtype)
    small = torch.tensor([0, -6], dtype=dtype, device=backend.device)
    assert_same(fastops.log_softmax(small, 0), small.double().log_softmax(0).to(dtype))
    x = torch.randn(16, 4096, dtype=dtype, device=backend.device)
    misrounded = fastops.log_softmax(x, 1) != x.double().log_softmax(1).to(dtype)
    assert misrounded.float().mean() < 1e-3


@pytest.mark.parametrize(
    ("large", "dtype"), [(3e8, torch.float32), (1000, torch.bfloat16), (4096, torch.float16)]
)
def test_large_equal_values(backend, large, dtype):
    backend.require(dtype)
    x = torch.full((2,), large, dtype=dtype, device=backend.device)
    torch.testing.assert_close(fastops.log_softmax(x, 0), torch.full_like(x, -math.log(2)))
    assert_same(_with_gradient(fastops.logsumexp, x, 0)[1], torch.full_like(x, 0.5))
    assert_same(torch.func.grad(fastops.logsumexp)(x, 0), torch.full_like(x, 0.5))


@both_softmaxes
@pytest.mark.parametrize("temperature", [0.05, 0.7, 3])
@pytest.mark.parametrize(("shape", "dim"), [((4, 50), 1), ((3, 40000), 1), ((600, 5), 0)])
def test_temperature(backend, name, temperature, shape, dim):
    x, grad_output = torch.randn(2, *shape, device=backend.device)
    actual = _with_gradient(
        lambda x, dim: getattr(fastops, name)(x, dim, temperature=temperature), x, dim, grad_output
    )
    stock, exact = (
        _with_gradient(
            lambda x, dim: getattr(torch, name)(x / temperature, dim), t, dim, grad_output
        )
        for t in (x, x.double())
    )
    assert_accurate(actual[0], exact[0], row_scale(exact[0], dim), stock[0])
    assert (actual[1] - exact[1]).norm() <= 2 * (stock[1] - exact[1]).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=dtype_id)
@pytest.mark.parametrize("shape", [(3, 1, 1), (1, 40, 1), (1, 9000, 1), (2, 5, 20)], ids=str)
def test_subnormal_probabilities(backend, dtype, shape):
    backend.require(dtype)
    gap = 2 - math.log(torch.finfo(dtype).tiny)
    x = torch.zeros(shape[0], shape[1] + 2, shape[2], dtype=dtype, device=backend.device)
    x[:, 0], x[:, 1] = round(gap), -math.inf
    target = x.new_zeros(shape[0], shape[2], dtype=torch.long)

    def probabilities(softmax, logsumexp, log_softmax, cross_entropy, x):
        x = x.detach().requires_grad_()
        totals = (
            logsumexp(x, 1),
            -log_softmax(x, 1)[:, 0],
            cross_entropy(x, target, reduction="sum"),
        )
        found = softmax(x, 1), *(torch.autograd.grad(total.sum(), x)[0] for total in totals)
        return torch.stack(found)[:, :, 1:].detach().double() / torch.finfo(dtype).tiny

    names = "softmax", "logsumexp", "log_softmax"
    actual = probabilities(*(getattr(fastops, name) for name in names), fastops.cross_entropy, x)
    stock = *(getattr(torch, name) for name in names), torch.nn.functional.cross_entropy
    exact = probabilities(*stock, x.double())
    assert 0 < exact.max() < 1
    # A subnormal number's last place is that of the smallest normal one.
    torch.testing.assert_close(actual, exact, rtol=0, atol=2 * torch.finfo(dtype).eps)


def test_temperature_does_not_overflow(backend):
    x = torch.tensor([3e38, -3e38], device=backend.device)
    torch.testing.assert_close(fastops.log_softmax(x, 0, temperature=10), (x / 10).log_softmax(0))
    assert fastops.softmax(x, 0, temperature=0.01).tolist() == [1, 0]


@both_softmaxes
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_id)
@pytest.mark.parametrize("source", DTYPES, ids=dtype_id)
def test_dtype_casts_first_and_the_gradient_casts_back(backend, name, source, dtype):
    backend.require(source)
    backend.require(dtype)
    x = torch.randn(64, 200, device=backend.device).to(source).requires_grad_()
    result = getattr(fastops, name)(x, 1, dtype)
    exact = getattr(torch, name)(x.detach().to(dtype).double(), 1)
    assert result.dtype == dtype
    stock = getattr(torch, name)(x.detach(), 1, dtype)
    assert_accurate(result.detach(), exact, row_scale(exact, 1), stock)

    grad_output = torch.randn_like(result)
    (gradient,) = torch.autograd.grad(result, x, grad_output)
    backward = getattr(torch.ops.aten, f"_{name}_backward_data")
    exact = backward(grad_output.double(), result.detach().double(), 1, torch.float64)
    assert gradient.dtype == source
    coarser = max(source, dtype, key=lambda d: torch.finfo(d).eps)
    assert (gradient - exact).norm() <= 2 * torch.finfo(coarser).eps * exact.norm()


def test_dtype_overflows_and_takes_integers(backend):
    x = torch.tensor([70000, 1], device=backend.device)
    assert fastops.softmax(x.float(), 0, torch.float16).isnan().all()
    assert fastops.softmax(x, 0, torch.float32).tolist() == [1, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=dtype_id)
@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize("dims", [2, (1, 2), [3, 0], (0, -2, -1), (0, 1, 2, 3)], ids=str)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_logsumexp_over_several_axes(backend, dims, keepdim, memory_format, dtype):
    x = torch.randn(3, 4, 5, 6, dtype=dtype, device=backend.device).to(memory_format=memory_format)
    grad_output = torch.randn_like(x.logsumexp(dims, keepdim))
    actual = _with_gradient(lambda x, d: fastops.logsumexp(x, d, keepdim), x, dims, grad_output)
    exact = _with_gradient(lambda x, d: x.logsumexp(d, keepdim), x.double(), dims, grad_output)
    assert actual[0].is_contiguous()
    assert_accurate(actual[0], exact[0], row_scale(exact[0], None))
    assert_accurate(actual[1], exact[1], row_scale(exact[1], None))


def test_logsumexp_gradient_runs_our_kernel(backend):
    x = torch.randn(3, 4, device=backend.device)
    kernels = kernels_run(_with_gradient, fastops.logsumexp, x, 1)
    assert "fastops::_logsumexp_backward" in kernels


def test_logsumexp_of_no_axes_integers_and_complex_numbers(device):
    x = torch.randn(3, 4, device=device)
    torch.testing.assert_close(fastops.logsumexp(x, (), True), torch.logsumexp(x, (), True))
    for other in (x.long(), x > 0):
        torch.testing.assert_close(fastops.logsumexp(other, 1), torch.logsumexp(other, 1))
    z = torch.complex(x, x.flip(0))
    torch.testing.assert_close(*(_with_gradient(m.logsumexp, z, 1) for m in (fastops, torch)))


@every_forward
@pytest.mark.parametrize(("shape", "dim"), [((0, 3), 1), ((3, 0), 1), ((), -1)])
def test_gradients_of_empty_and_0d_tensors(backend, name, shape, dim):
    x = torch.randn(shape, device=backend.device)
    actual, expected = (_with_gradient(getattr(m, name), x, dim) for m in (fastops, torch))
    torch.testing.assert_close(actual, expected)


@every_forward
@pytest.mark.parametrize("edited", ["input", "result"])
def test_edits_between_forward_and_backward(name, edited):
    leaf = torch.randn(3, 4, requires_grad=True)
    x = leaf.clone()
    result = getattr(fastops, name)(x, 1)
    (x if edited == "input" else result).mul_(2)
    if edited == "input" and name != "logsumexp":
        expected = torch.autograd.grad(getattr(torch, name)(leaf, 1)[0, 0], leaf)
        torch.testing.assert_close(torch.autograd.grad(result[0, 0], leaf), expected)
    else:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


def test_arguments_as_torch_takes_them(device):
    x = torch.randn(2, 3, device=device)
    for dim in (numpy.int64(1), torch.tensor(1)):
        torch.testing.assert_close(fastops.logsumexp(x, dim), torch.logsumexp(x, dim))
        torch.testing.assert_close(fastops.softmax(x, dim, float), torch.softmax(x, dim, float))


def test_numpy_scalars_under_compile():
    x, dim, temperature = torch.randn(2, 3), numpy.int64(1), numpy.float64(0.7)
    compiled = torch.compile(lambda: fastops.softmax(x, dim, temperature=temperature))
    torch.testing.assert_close(compiled(), torch.softmax(x / 0.7, 1))


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda x: fastops.logsumexp(x, 0), [inf, 200]),
        (lambda x: fastops.softmax(x, 0, temperature=1e-30), [1e10, 0]),
    ],
)
def test_torch_func_agrees_with_the_kernels_at_the_extremes(function, values):
    x = torch.tensor(values, requires_grad=True)
    expected = function(x)
    actual, pull_back = torch.func.vjp(function, x)
    grad_output = torch.ones_like(actual)
    assert_same(
        (actual, *pull_back(grad_output)),
        (expected, *torch.autograd.grad(expected, x, grad_output)),
    )


_backward = torch.ops.fastops.log_softmax_backward


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: fastops.softmax(x.long(), 0), NotImplementedError, "input x .* torch.int64"),
        (lambda x: fastops.softmax(x.tolist(), 0), TypeError, "x must be a tensor, .* type list"),
        (lambda x: fastops.softmax(x.cfloat(), 0), NotImplementedError, "torch.complex64"),
        (lambda x: fastops.softmax(x, 0, torch.int32), NotImplementedError, "dtype .* torch.int32"),
        (lambda x: fastops.softmax(x, 0, temperature=0), ValueError, "temperature .* is 0"),
        (lambda x: fastops.softmax(x, 0, temperature=-1), ValueError, "temperature .* is -1"),
        (lambda x: fastops.softmax(x, 0, temperature=nan), ValueError, "temperature .* is nan"),
        (lambda x: fastops.softmax(x, 0, temperature=inf), ValueError, "temperature .* is inf"),
        (lambda x: fastops.softmax(x, 0, temperature=x[0, 0]), TypeError, "temperature .* tensor"),
        (lambda x: fastops.softmax(x, (1,)), (TypeError, RuntimeError), "dim"),
        (lambda x: fastops.softmax(x.to_sparse(), 0), NotImplementedError, "not torch.sparse_coo"),
        (lambda x: fastops.softmax(x, None), (TypeError, RuntimeError), "dim"),
        (lambda x: fastops.softmax(x[0, 0], 1), IndexError, "dim .* is 1"),
        (lambda x: fastops.logsumexp(x, [1, -1]), RuntimeError, r"dim .* is \[1, -1\]"),
        (lambda x: fastops.logsumexp(x, []), RuntimeError, r"dim .* is \[\]"),
        (lambda x: _backward(x, x[:1], 0, x.dtype), RuntimeError, r"grad and output .*\[1, 3\]"),
        (lambda x: _backward(x, x.half(), 0, x.dtype), RuntimeError, "and torch.float16"),
        (lambda x: _backward(x, x.to("meta"), 0, x.dtype), RuntimeError, "on meta"),
        (lambda x: _backward(x, x, 0, torch.int8), NotImplementedError, "input_dtype .*int8"),
    ],
)
def test_bad_arguments(device, call, error, message):
    with pytest.raises(error, match=message):
        call(torch.randn(2, 3, device=device))


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize(
    "shape", [(70, 3), (9, 40), (3, 333), (2, 40001), (2, 300, 37), (3, 5, 64)]
)
def test_the_kernels_in_place(backend, name, shape):
    x, grad = torch.randn(2, *shape, device=backend.device)
    for kernel, others in ((f"_{name}", ()), (f"_{name}_backward", (getattr(x, name)(1),))):
        first, rest = (grad if others else x).clone(), (*others, 1, x.dtype, 0.5)
        expected = getattr(torch.ops.fastops, kernel)(first, *rest)
        getattr(torch.ops.fastops, f"{kernel}_")(first, *rest)
        assert torch.equal(first, expected)
