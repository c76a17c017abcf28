"""The rule for sums over rows."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from ..conftest import needs_gpu
from .graphs import check


def linear_inputs(rows, features, outputs, dtype=torch.float32, device="cpu"):
    shapes = (rows, features), (outputs, features), (outputs,)
    return [torch.randn(s, dtype=dtype, device=device, requires_grad=True) for s in shapes]


def linear(x, weight, bias):
    return F.linear(x, weight, bias)


def test_a_broadcast_bias(device):
    x = torch.randn(4, 6, 10, dtype=torch.bfloat16, device=device)
    bias = x[0, 0].clone().requires_grad_()
    assert_expected_inline(
        check(lambda x, bias: x + bias, x, bias).text.split("--\n")[1],
        """""",
    )


def test_plain_sums(device):
    def function(x, y):
        return (
            x.sum(0),
            x.sum((0, 1)),
            x.sum((0, 2), True),
            y.sum(0, dtype=torch.float32),
            y.t().sum(0),
        )

    x, y = torch.randn(4, 6, 10, device=device), torch.randn(7, 9, device=device).half()
    assert check(function, x, y).kernels == ["_bias_grad"] * 2 + [
        "bias_grad",
        "_bias_grad",
        "bias_grad",
    ]


def test_other_sums_are_left_alone():
    def function(x, y):
        sums = x.sum(-1), x.sum(1), x.sum(), x.sum([]), x[None].sum((0, 1))
        return *sums, x.sum(0, dtype=torch.float64), y.long().sum(0).float()

    assert not check(function, torch.randn(4, 6, 10), torch.randn(5, 3)).kernels


def test_the_bias_stays_in_the_matmul_under_autocast(device):
    def function(*inputs):
        with torch.autocast(device, torch.bfloat16):
            return F.linear(*inputs)

    inputs = [
        t.detach().bfloat16().float().requires_grad_()
        for t in linear_inputs(64, 8, 16, device=device)
    ]
    compiled = check(function, *inputs, eps=torch.finfo(torch.bfloat16).eps)
    assert compiled.kernels == ["_bias_grad"]
    assert "aten.addmm" in compiled.text


def test_a_linear_layer_under_default_settings_on_the_cpu():
    assert check(linear, *linear_inputs(3584, 16, 768), force=False).kernels == ["_bias_grad"]
    assert not check(linear, *linear_inputs(32, 16, 768), force=False).kernels


@needs_gpu
@pytest.mark.parametrize(
    ("rows", "outputs", "kernels"),
    [(3584, 768, []), (2**20, 40, ["_bias_grad"]), (4096, 50257, ["_bias_grad"])],
)
def test_a_linear_layer_under_default_settings_on_the_gpu(rows, outputs, kernels):
    inputs = linear_inputs(rows, 64, outputs, torch.bfloat16, "cuda")
    assert check(linear, *inputs, force=False).kernels == kernels
