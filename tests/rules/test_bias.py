"""The rule for sums over rows."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from fastops._tools.profiling import kernels_run

from ..conftest import needs_gpu
from .graphs import check

pytestmark = pytest.mark.codegen


def linear_inputs(rows, features, outputs, dtype=torch.float32, device="cpu"):
    shapes = (rows, features), (outputs, features), (outputs,)
    return [torch.randn(s, dtype=dtype, device=device, requires_grad=True) for s in shapes]


def linear_kernels(rows, outputs, dtype, device):
    """Those in the backward of an `nn.Linear`, under default settings."""
    layer = torch.nn.Linear(16, outputs, dtype=dtype, device=device)
    x, grad_output = (torch.randn(rows, n, dtype=dtype, device=device) for n in (16, outputs))
    result = torch.compile(lambda x: layer(x), dynamic=False)(x)
    kernels = kernels_run(result.backward, grad_output)
    exact = grad_output.double().sum(0)
    assert (layer.bias.grad - exact).norm() <= 2 * torch.finfo(dtype).eps * exact.norm()
    return [kernel.removeprefix("fastops::") for kernel in kernels]


def test_a_broadcast_bias(device):
    x = torch.randn(4, 6, 10, dtype=torch.bfloat16, device=device)
    bias = x[0, 0].clone().requires_grad_()
    assert_expected_inline(
        check(lambda x, bias: x + bias, x, bias).text.split("--\n")[1],
        """\
aten.reshape(bfloat16, [-1, 10])
fastops._sum(bfloat16, 0, bfloat16)
aten.reshape(bfloat16, [1, 1, -1])
aten.reshape(bfloat16, [10])""",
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
    assert check(function, x, y).kernels == ["_sum"] * 2 + [
        "_bias_grad_as",
        "_sum",
        "_bias_grad_as",
    ]


def test_other_sums_are_left_alone():
    def function(x, y):
        sums = x.sum(-1), x.sum(1), x.sum(), x.sum([]), x[None].sum((0, 1))
        return *sums, x.sum(0, dtype=torch.float64), y.long().sum(0).float()

    # Positive terms: in a total that cancels, Inductor's own sum is too far from eager's.
    assert not check(function, torch.rand(4, 6, 10), torch.randn(5, 3)).kernels


def test_the_bias_stays_in_the_matmul_under_autocast(device):
    def function(*inputs):
        with torch.autocast(device, torch.bfloat16):
            return F.linear(*inputs)

    inputs = [
        t.detach().bfloat16().float().requires_grad_()
        for t in linear_inputs(64, 8, 16, device=device)
    ]
    compiled = check(function, *inputs, eps=torch.finfo(torch.bfloat16).eps)
    assert compiled.kernels == ["_sum"]
    assert "aten.addmm" in compiled.text


@pytest.mark.parametrize(
    ("rows", "outputs", "kernels"),
    [(3584, 768, ["_sum"]), (32, 768, []), (512, 4096, ["_sum"])],
)
def test_a_linear_layer_under_default_settings_on_the_cpu(rows, outputs, kernels):
    assert linear_kernels(rows, outputs, torch.float32, "cpu") == kernels


@pytest.mark.parametrize(("threads", "kernels"), [(2, ["fastops::_sum"]), (16, [])])
def test_columns_that_fit_in_the_threads_caches_are_left_to_inductor(threads, kernels):
    compiled = torch.compile(lambda grad: grad.sum(0), options={"cpp.threads": threads})
    assert kernels_run(compiled, torch.randn(2048, 768)) == kernels


@pytest.mark.parametrize(
    ("shape", "fires"), [((512, 4096), True), ((512, 4099), False), ((2048, 4099), True)]
)
def test_short_columns_are_left_to_inductor_until_they_miss_the_cache(shape, fires):
    compiled = torch.compile(lambda grad: grad.sum(0), dynamic=False)
    assert bool(kernels_run(compiled, torch.randn(shape))) == fires


@needs_gpu
@pytest.mark.parametrize(
    ("rows", "outputs", "kernels"),
    [(3584, 768, []), (2**20, 40, []), (2**23, 40, ["_sum"])],
)
def test_a_linear_layer_under_default_settings_on_the_gpu(rows, outputs, kernels):
    assert linear_kernels(rows, outputs, torch.bfloat16, "cuda") == kernels
