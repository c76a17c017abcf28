"""What is particular to bias_add and bias_grad."""

import itertools
import math

import pytest
import torch

import fastops
from fastops._tools.profiling import kernels_run

from ..helpers import DTYPES, assert_accurate, assert_same, dtype_id

inf, nan = math.inf, math.nan


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=dtype_id)
@pytest.mark.parametrize("width", [1, 2, 3, 64, 770, 1023, 1024, 1025, 2049])
def test_any_width(backend, dtype, width):
    x = torch.randn(3 + 5000 // width, width, dtype=dtype, device=backend.device)
    bias = torch.randn(2 * width + 1, dtype=dtype, device=backend.device)
    for vector in (bias[:width], bias[1 : width + 1], bias[1::2], bias[:1].expand(width)):
        assert_same(fastops.bias_add(x, vector), x + vector)
    exact = x.double().sum(0)
    assert_accurate(fastops.bias_grad(x), exact, x.double().norm(dim=0), x.sum(0))


@pytest.mark.parametrize(
    "shape", [(1025, 64), (1040, 67), (1026, 70), (1100, 512), (1028, 1030)], ids=str
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=dtype_id)
def test_tall_sums(backend, dtype, shape):
    x = torch.randn(shape, dtype=dtype, device=backend.device)
    assert_accurate(fastops.bias_grad(x), x.double().sum(0), x.double().norm(dim=0), x.sum(0))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    "shape", [(5, 7, 1, 1), (50, 6, 3, 3), (3, 4, 40, 33), (1, 9, 5, 5)], ids=str
)
def test_channels(backend, shape, memory_format):
    x = torch.randn(shape, dtype=torch.float16, device=backend.device)
    x = x.contiguous(memory_format=memory_format)
    bias = torch.randn(shape[1], dtype=torch.float16, device=backend.device)
    result = fastops.bias_add(x, bias, 1)
    assert_same(result, x + bias[:, None, None])
    assert result.is_contiguous(memory_format=memory_format)
    assert_same(fastops.bias_grad(x, 1), x.double().sum((0, 2, 3)).half())


def test_dtypes_promote_as_in_torch(device):
    for first, second in itertools.product(DTYPES, DTYPES):
        x = torch.randn(9, 20, dtype=first, device=device, requires_grad=True)
        bias = torch.randn(20, dtype=second, device=device, requires_grad=True)
        actual, expected = fastops.bias_add(x, bias), x + bias
        assert_same(actual, expected)
        grad_output = torch.randn_like(actual)
        torch.testing.assert_close(
            *(torch.autograd.grad(y, (x, bias), grad_output) for y in (actual, expected))
        )


@pytest.mark.parametrize("dtype", [torch.int32, torch.complex64], ids=dtype_id)
def test_other_dtypes_get_torchs_ops(device, dtype):
    x = torch.arange(6, device=device).view(2, 3).to(dtype)
    assert_same(fastops.bias_add(x, x[0]), x + x[0])
    assert_same(fastops.bias_add(x.real.float(), x[0]), x.real.float() + x[0])
    assert_same(fastops.bias_grad(x), x.sum(0))


def test_the_gradient_of_the_bias_is_our_kernel(backend):
    x = torch.randn(5, 3, device=backend.device, requires_grad=True)
    for bias, kernels in [(x[0], ["fastops::_sum"]), (x[0].detach(), [])]:
        assert kernels_run(fastops.bias_add(x, bias).backward, x.detach()) == kernels


def test_special_sums(backend):
    def total(*values, dtype=torch.float32):
        return fastops.bias_grad(torch.tensor(values, dtype=dtype, device=backend.device)[:, None])

    assert total(inf, -inf).isnan()
    assert total(inf, 1).item() == inf
    assert not total(-0.0, -0.0).signbit()
    assert total(6e4, 6e4, -6e4, dtype=torch.float16).item() == 6e4
    assert total().item() == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_id)
def test_long_sums_do_not_drift(device, dtype):
    x = torch.full((2**20, 8), 0.1, dtype=dtype, device=device)
    exact = x[0].double() * 2**20
    assert_accurate(fastops.bias_grad(x), exact, exact)


def test_results_may_be_edited_before_the_backward():
    x = torch.randn(3, 4, requires_grad=True)
    fastops.bias_add(x.t(), x[:, 0]).mul_(2).sum().backward()
    fastops.bias_grad(x.t()).mul_(2).sum().backward()
    assert_same(x.grad, torch.tensor([12.0, 4, 4, 4]).expand(3, 4))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda x: fastops.bias_add(x, x[:, 0]),
            RuntimeError,
            r"bias must have shape \[3\].* \[2\]",
        ),
        (lambda x: fastops.bias_add(x, x[:1]), RuntimeError, r"bias .* has \[1, 3\]"),
        (lambda x: fastops.bias_add(x, x[0].to("meta")), RuntimeError, "bias .* on meta"),
        (lambda x: fastops.bias_add(x[0, 0], x[0]), IndexError, "x .* is 0-d"),
        (lambda x: fastops.bias_grad(x[0, 0]), IndexError, "grad .* is 0-d"),
    ],
)
def test_bad_arguments(device, call, error, message):
    with pytest.raises(error, match=message):
        call(torch.randn(2, 3, device=device))
