"""The rules for p-norms and normalize."""

import math

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch._dynamo.testing import CompileCounterWithBackend
from torch.linalg import vector_norm

import fastops
from fastops._tools.profiling import kernels_run

from .graphs import check, compile_and_run, evaluate


def sample(device="cpu", dtype=torch.float32, requires_grad=True):
    return torch.randn(4, 6, 10, dtype=dtype, device=device, requires_grad=requires_grad)


def test_the_rewritten_graph(device):
    assert_expected_inline(
        check(lambda x: vector_norm(x, 3, 1, True), sample(device)).text,
        """\
fastops._p_norm(float32, 1, float32, 3.0)
--
fastops._p_norm_backward(float32, float32, float32, 3.0)""",
    )


def test_casts_are_absorbed(device):
    assert_expected_inline(
        check(lambda x: x.norm(dim=(0, 2), keepdim=True), sample(device, torch.bfloat16)).text,
        """\
fastops.p_norm(bfloat16, 2.0, [0, 2], True, bfloat16)
--
fastops._p_norm_gradient(bfloat16, bfloat16, bfloat16, 2.0, [0, 2])""",
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["float32", "float16"])
def test_every_order(device, dtype):
    orders = (2, 4, 1.5, 0.5, -1, math.inf, -math.inf)
    x = sample(device, dtype, False)
    inputs = [(x + x.sign()).requires_grad_() for _ in orders]

    def function(*xs):
        return tuple(vector_norm(x, p, -1) for x, p in zip(xs, orders, strict=True))

    kernels = check(function, *inputs).kernels
    assert kernels[: len(orders)] == ["_p_norm"] * len(orders)
    assert len(kernels) == 2 * len(orders)


@pytest.mark.parametrize(
    ("function", "kernels"),
    [
        (lambda x: torch.norm(x), ["p_norm", "_p_norm_backward"]),
        (lambda x: x.norm(math.inf), ["p_norm", "_p_norm_gradient"]),
        (lambda x: x.norm(1, 2), ["_p_norm"]),
        (lambda x: x.mT.norm(dim=1), ["p_norm", "_p_norm_gradient"]),
        (lambda x: F.normalize(x), ["_p_norm", "_p_norm_backward"]),
        (lambda x: torch._weight_norm(x, x[:, :1, :1] * 2, 0), ["p_norm"]),
    ],
)
def test_spellings(device, function, kernels):
    assert check(function, sample(device)).kernels == kernels


def test_a_wider_result(device):
    x = sample(device, torch.bfloat16)
    compiled = check(lambda x: vector_norm(x, dim=1, dtype=torch.float32), x)
    assert compiled.kernels == ["_p_norm", "_p_norm_backward"]


def test_normalize_is_one_kernel_in_inference(device):
    def function(x, y):
        return F.normalize(x, 3, eps=2.0), F.normalize(y.mT, dim=-1)

    x, y = sample(device, torch.float16, False), sample(device, requires_grad=False)
    assert check(function, x, y).kernels == ["_normalize", "normalize"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.pow(2).sum(1).sqrt(),
        lambda x: (x * x).sum(1, keepdim=True).pow(0.5),
        lambda x: x.abs().pow(3).sum(1) ** (1 / 3),
    ],
)
def test_a_hand_written_norm_keeps_its_gradient_at_zero(function):
    x = sample()
    x.detach()[0] = 0
    compiled = compile_and_run(function, x)
    assert compiled.kernels == ["_p_norm"]
    assert compiled.results[1][0].isnan().all()
    torch.testing.assert_close(compiled.results, evaluate(function, x), equal_nan=True)


def test_near_misses():
    def function(*xs):
        x = iter(xs)
        shared = next(x).pow(2).sum(1)
        return (
            next(x).pow(3).sum(1).abs().pow(1 / 3),
            next(x).exp().pow(3).sum(1).pow(0.5),
            (next(x) * next(x).sign()).square().sum(1).add(1e-3).sqrt(),
            (next(x).exp() * next(x).exp()).sum(1).sqrt(),
            next(x).pow(2).sum(1, dtype=torch.float64).sqrt(),
            next(x).pow(2).mean(1).sqrt(),
            next(x).amax(1),
            shared.sqrt() + shared,
        )

    assert not check(function, *(sample(requires_grad=False) for _ in range(10))).kernels


def test_an_odd_power_keeps_its_sign():
    x = -sample(requires_grad=False).abs()
    compiled = compile_and_run(lambda x: x.pow(3).sum(1).pow(1 / 3), x)
    assert (compiled.kernels, compiled.results[0].isnan().all()) == ([], True)


def test_a_division_by_another_norm_is_not_normalize():
    def function(x, y):
        divisor = y.norm(dim=1, keepdim=True).clamp_min(1e-3)
        return x / divisor.expand_as(x), x / x.norm(dim=0).clamp_min(1e-3).expand_as(x).flip(0)

    kernels = check(function, *(sample(requires_grad=False) for _ in range(2))).kernels
    assert kernels == ["_p_norm", "_p_norm"]


def test_large_values_no_longer_overflow():
    x = torch.tensor([3e20, 4e20], requires_grad=True)
    value, gradient = compile_and_run(lambda x: x.norm(), x).results
    torch.testing.assert_close((value, gradient), (torch.tensor(5e20), torch.tensor([0.6, 0.8])))


def test_dynamic_shapes_compile_once(device):
    fastops.enable(force=True)

    def function(x):
        return x.norm(dim=0), x.norm(math.inf), x.sum((0, 1))

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(function, backend=counter, dynamic=True)
    for shape in [(5, 9, 4), (300, 7, 33)]:
        x = torch.randn(shape, device=device, requires_grad=True)
        torch.testing.assert_close(evaluate(compiled, x), evaluate(function, x))
    assert counter.frame_count == 1
    assert kernels_run(compiled, x) == ["fastops::_p_norm", "fastops::_sum"]


def test_default_settings_on_the_cpu():
    def function(x, y, z):
        return x.norm(3, 0), y.norm(math.inf, -1).sum(), z.sin().norm(dim=-1)

    inputs = [torch.randn(2, 500, 1000, requires_grad=True) for _ in range(3)]
    # The forward of the first and the backward of the second are where Inductor is slow.
    assert check(function, *inputs, force=False).kernels == ["_p_norm", "_p_norm_gradient"]


@pytest.mark.codegen
def test_a_float16_norm_that_inductor_never_rounds_does_not_overflow(device):
    x = torch.full((4000, 4), 2000.0, dtype=torch.float16, device=device)
    compiled = compile_and_run(lambda x: (x / x.norm(dim=0), x.sum(0) / 4000), x)
    assert sorted(compiled.kernels) == ["_p_norm", "_sum"]
    torch.testing.assert_close(compiled.results, [torch.full_like(x, 4000**-0.5), x[0]])


def test_the_gradient_of_a_norm_of_widened_values(device):
    x = torch.randn(6, 10, dtype=torch.bfloat16, device=device, requires_grad=True)
    assert check(lambda x: x.float().norm(dim=1), x).kernels == ["_p_norm", "_p_norm_backward"]


def test_a_hand_written_norm_over_an_empty_axis_is_left_alone():
    compiled = compile_and_run(lambda x: x.abs().pow(-1).sum(1).pow(-1), torch.ones(3, 0))
    assert compiled.results[0].isposinf().all()
