"""linear_token_stats and linear_divergence, beyond the contract."""

import math

import pytest
import torch
import torch.nn.functional as F

import fastops
from fastops._tools.profiling import footprint

from ..helpers import DTYPES, assert_same, dtype_id
from .test_linear_loss import errors, sample, small_chunks  # noqa: F401


def wide(logits):
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def stock_stats(x, matrix, target, linear_bias=None, temperature=1.0, softcap=None):
    z = wide(F.linear(x, matrix, linear_bias))
    z = (z if softcap is None else (z / softcap).tanh() * softcap) / temperature
    log_probs, live = z.log_softmax(-1), target != -100
    picked = log_probs.gather(-1, target.clamp(min=0)[..., None])[..., 0]
    stats = picked, -(log_probs.exp() * log_probs).sum(-1), z.logsumexp(-1), z.argmax(-1)
    return [stat * live for stat in stats]


def stock_divergence(x, matrix, teacher_x, teacher_matrix, beta=0.0, temperature=1.0):
    layers = (x, matrix), (teacher_x, teacher_matrix)
    s, q = ((wide(F.linear(*layer)) / temperature).log_softmax(-1) for layer in layers)
    m = (
        s
        if beta == 0
        else q
        if beta == 1
        else torch.logaddexp(s + math.log(1 - beta), q + math.log(beta))
    )
    of_s, of_q = ((side.exp() * (side - m)).sum(-1) for side in (s, q))
    return [of_s + of_q if beta in (0, 1) else (1 - beta) * of_s + beta * of_q]


def check(ours, stock, leaves):
    """The results and the gradients, within twice stock's error against float64."""

    def run(function, dtype):
        own = [t.detach().to(dtype).requires_grad_() for t in leaves]
        results = function(*own)[:3]
        grads = [torch.arange(i, i + len(own[0])).cos().to(r) for i, r in enumerate(results)]
        return *(r.detach() for r in results), *torch.autograd.grad(results, own, grads)

    dtype = leaves[0].dtype
    exact, results = run(stock, torch.float64), run(ours, dtype)
    # In float64 the exact result is stock's own, which has errors too.
    least = 1e-11 if dtype == torch.float64 else 16 * torch.finfo(torch.float32).eps
    for error, stock_error in zip(
        errors(results, exact), errors(run(stock, dtype), exact), strict=True
    ):
        assert error <= max(2 * stock_error, least)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("spread", [1, 40], ids=["usual", "extreme"])
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_id)
def test_token_stats(device, dtype, spread):
    x, matrix, bias, target = sample(600, 24, 1031, dtype, device)
    target[::3] = -100
    for options in ({}, {"temperature": 0.7, "softcap": 3.0 * spread}):
        ours, stock = (
            lambda x, matrix, bias, f=f, options=options: f(
                x, matrix, target, linear_bias=bias, **options
            )
            for f in (fastops.linear_token_stats, stock_stats)
        )
        check(ours, stock, (x * spread, matrix, bias))


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("beta", [0, 0.3, 1])
@pytest.mark.parametrize("spread", [1, 40], ids=["usual", "extreme"])
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_id)
def test_divergence(device, dtype, spread, beta):
    student, teacher = (sample(600, width, 1031, dtype, device)[:2] for width in (24, 40))
    options = {"beta": beta, "temperature": 2.0}
    check(
        lambda *layers: [fastops.linear_divergence(*layers, **options)],
        lambda *layers: stock_divergence(*layers, **options),
        (student[0] * spread, student[1], teacher[0] * spread, teacher[1]),
    )


def test_values_worked_out_by_hand(device):
    matrix = torch.tensor([[0], [math.log(3)]], device=device)
    x, target = torch.ones(2, 1, device=device, requires_grad=True), torch.arange(2, device=device)
    sure = torch.tensor([[0.0], [200.0]], device=device)
    for found, values, gradient in [
        (
            fastops.linear_token_stats(x, matrix, target).log_probs,
            [-1.386294, -0.287682],
            [-0.823959, 0.274653],
        ),
        (
            fastops.linear_token_stats(x, matrix, target, temperature=0.5).entropy,
            [0.325083] * 2,
            [-0.434502] * 2,
        ),
        (
            fastops.linear_divergence(x, matrix, target[:, None].float(), sure),
            [0.143841, 0.287682],
            [0.274653, -0.274653],
        ),
    ]:
        assert found.tolist() == pytest.approx(values, abs=2e-6)
        assert torch.autograd.grad(found.sum(), x)[0][:, 0].tolist() == pytest.approx(
            gradient, abs=2e-6
        )


def test_masked_classes_ties_and_ignored_rows(device):
    x = torch.tensor([[1.0], [math.nan]], device=device, requires_grad=True)
    matrix = torch.zeros(3, 1, device=device, requires_grad=True)
    bias, target = x.new_tensor([-math.inf, 0, 0]), torch.tensor([2, 7], device=device).int()
    stats = fastops.linear_token_stats(x, matrix, target, linear_bias=bias, ignore_index=7)
    half = math.log(2)
    torch.testing.assert_close(
        torch.stack(stats[:3]), x.new_tensor([[-half, 0], [half, 0], [half, 0]])
    )
    assert stats.argmax.tolist() == [1, 0]
    stats.entropy.mul_(2)
    for_x, for_matrix = torch.autograd.grad(sum(stats[:3]).sum(), (x, matrix))
    assert_same((for_x, for_matrix), (torch.zeros_like(x), x.new_tensor([[0], [0], [1]])))


def test_a_student_that_equals_its_teacher(device):
    x, matrix, *_ = sample(50, 8, 999, device=device)
    for beta in (0, 1):
        found = fastops.linear_divergence(x, matrix, x, matrix, beta=beta, temperature=0.7)
        assert found.abs().max() < torch.finfo(torch.float32).eps


def test_derivatives_of_every_result(device):
    x, matrix, bias, target = sample(4, 3, 5, torch.float64, device)
    leaves, target[1] = [t.requires_grad_() for t in (x, matrix, bias)], -100

    def stats(x, matrix, bias):
        found = fastops.linear_token_stats(
            x, matrix, target, linear_bias=bias, temperature=0.7, softcap=2.0
        )
        return *found[:3], fastops.linear_divergence(x, matrix, x.cos(), matrix.sin(), beta=0.3)

    assert torch.autograd.gradcheck(stats, leaves, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(stats, leaves)


def test_memory_is_bounded_at_ten_times_the_tokens(device):
    def peak(rows):
        x, matrix, _, target = sample(rows, 8, 8000, device=device)
        found = footprint(
            lambda: (
                sum(fastops.linear_token_stats(x.requires_grad_(), matrix, target)[:2])
                .sum()
                .backward()
            )
        )
        return found.peak_bytes

    assert peak(80_000 if device == "cuda" else 40_000) < 5000 * 8000 * 4


_X, _W, _B, _T = sample(3, 4, 5)
_stats, _divergence = fastops.linear_token_stats, fastops.linear_divergence


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: _stats(_X, _W.T, _T), RuntimeError, "linear_weight .* transposed"),
        (lambda: _stats(_X, _W, _T[:2]), RuntimeError, r"target must have shape \[3\]"),
        (lambda: _stats(_X, _W, _T.float()), RuntimeError, "target"),
        (lambda: _stats(_X, _W, _T + 5), IndexError, "out of range for 5 classes"),
        (lambda: _stats(_X, _W[:0], _T), IndexError, "must have a class"),
        (lambda: _stats(_X, _W, _T, temperature=0), ValueError, "temperature"),
        (lambda: _stats(_X, _W, _T, softcap=-1), ValueError, "softcap"),
        (lambda: _divergence(_X, _W, _X, _W[:4]), RuntimeError, r"teacher's logits .*\[3, 4\]"),
        (lambda: _divergence(_X, _W, _X, _W.half()), RuntimeError, "teacher_weight .*float16"),
        (lambda: _divergence(_X, _W, _X, _W, beta=1.5), ValueError, "beta"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
