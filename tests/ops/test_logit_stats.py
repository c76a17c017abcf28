"""The kernels of the statistics of logits, against their formulas in float64."""

import math

import pytest
import torch

from fastops._ops.loss import stats
from fastops._ops.loss.reference import reference_stats
from fastops._ops.loss.stats import Numbers

from ..helpers import DTYPES, assert_same, dtype_id

PLAIN = "max log_sum entropy sum_log_probs log_prob log_prob"
WEIGHTS = "log_prob soft_entropy weight_sum weighted_log_probs"
TEACHER = "log_prob teacher_max teacher_log_sum teacher_entropy soft_log_sum kl reverse_kl"
MIXTURE = "mixture_kl teacher_mixture_kl"
SCALED = Numbers(scale=1.3, soft_scale=0.5, teacher_scale=0.4)
CAPPED = Numbers(-0.3, 4.0, 0.2, 5.0, 0.9, 0.9, 1.1)
SHARE = 0.3


def run(x, other, names, numbers, grads=None, live=None, padding=0):
    """The table, the argmax and the gradient, of which the mixture's is that of a divergence."""
    rows, classes = x.size(0), x.size(1) - padding
    picks = (torch.arange(2 * rows, device=x.device).view(2, rows).square() % classes).clone()
    picks[1, 0] = picks[0, 0]
    wanted = names.split()
    picks = picks[: wanted.count("log_prob")] if "log_prob" in wanted else None
    share = x.new_full((rows,), SHARE, dtype=torch.promote_types(x.dtype, torch.float32))
    trained = [name for name in wanted if name in stats.GRADIENT_NEEDS]
    if grads is None:
        grads = torch.arange(1, 1 + len(trained) * rows).view(-1, rows).cos().to(share)
        grads[[name == "sum_log_probs" for name in trained]] /= classes
    shared = x, other, classes, numbers, None, share, live, names
    table, argmax = stats.logit_stats(*shared, picks, True, " ".join(trained))
    gradient = stats.logit_gradient(*shared, table, " ".join(trained), grads, picks)

    wide = x[:, :classes].double().requires_grad_()
    given = None if other is None else other[:, :classes].double()
    exact, winners = reference_stats(wide, given, numbers, share.double(), names, picks)
    lines = [line for line, name in zip(exact, wanted, strict=True) if name in trained]
    if names == MIXTURE:
        lines = [exact[0] + exact[1] * SHARE / (1 - SHARE)]
    (expected,) = torch.autograd.grad((torch.stack(lines) * grads).sum(), wide)
    return (table[: len(wanted)], argmax, gradient), (exact.detach(), winners, expected)


def check(x, other, names, numbers, padding=0):
    (table, argmax, gradient), (exact, winners, expected) = run(
        x, other, names, numbers, padding=padding
    )
    eps = torch.finfo(table.dtype).eps
    # A statistic is made of numbers as large as the logits.
    largest = x.double().nan_to_num(0, 0, 0).abs().amax(1)
    assert ((table - exact).abs() <= 8 * eps * (exact.abs() + largest + 1)).all()
    assert numbers.cap or torch.equal(argmax, winners)
    assert not gradient[:, x.size(1) - padding :].any()
    error = (gradient[:, : x.size(1) - padding] - expected).norm()
    assert error <= max(torch.finfo(x.dtype).eps / 2, 32 * eps) * expected.norm() + 8 * eps


def operands(names, shape, dtype, device):
    x, other = (3 * torch.randn(2, *shape, device=device)).to(dtype)
    return x, None if names == PLAIN else other.softmax(1) if names == WEIGHTS else other


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_id)
@pytest.mark.parametrize("numbers", [SCALED, CAPPED], ids=["scaled", "capped"])
@pytest.mark.parametrize("names", [PLAIN, WEIGHTS, TEACHER, MIXTURE])
def test_every_statistic(backend, names, numbers, dtype):
    backend.require(dtype)
    numbers = numbers._replace(teacher_slope=1.0, teacher_cap=0.0) if names == WEIGHTS else numbers
    check(*operands(names, (3, 1203), dtype, backend.device), names, numbers)


@pytest.mark.parametrize("classes", [1, 2, 7, 8, 9, 64, 257, 40000])
@pytest.mark.parametrize("names", [PLAIN, TEACHER])
def test_any_length_and_alignment(backend, names, classes):
    x, other = operands(names, (3, classes + 4), torch.float16, backend.device)
    check(x[:, :classes].contiguous(), other, names, SCALED)
    check(x[:, 1:], other, names, SCALED, padding=3)


@pytest.mark.parametrize("names", ["log_sum entropy", "kl reverse_kl", MIXTURE])
def test_masked_classes_add_nothing(backend, names):
    x, other = operands(names, (2, 3000), torch.float32, backend.device)
    x[:, :2500] = other[:, :2500] = -math.inf
    check(x, other, names, SCALED)


def test_the_keys_themselves(backend):
    x = torch.randn(3, 1203, device=backend.device)
    picks = torch.stack([x.argmin(1), x.argmax(1)])
    numbers, names = Numbers(slope=-1.0), "key log_prob sum_keys max"
    table, _ = stats.logit_stats(x, None, 1203, numbers, None, None, None, names, picks, False, "")
    assert_same(table[0], table[3])
    torch.testing.assert_close(table, reference_stats(x, None, numbers, None, names, picks)[0])


def test_extreme_logits(backend):
    x, other = operands(TEACHER, (3, 900), torch.float32, backend.device)
    x, other = x + 3e4, other - 5e4
    (table, _, gradient), (exact, _, expected) = run(x, other, "log_prob entropy kl", SCALED)
    torch.testing.assert_close(table, exact.float())
    torch.testing.assert_close(gradient, expected.float())


def test_rows_without_a_softmax(backend):
    x = torch.randn(5, 700, device=backend.device)
    x[0], x[1, [9, 600]], x[2, [300, 650]], x[3, 5] = -math.inf, math.inf, math.nan, math.inf
    x[3, 699], x[4, [77, 640]] = math.nan, 9
    (table, argmax, gradient), _ = run(x, None, PLAIN, Numbers())
    assert_same(table[0], x.amax(1))
    torch.testing.assert_close(table[0] + table[1], x.logsumexp(1), equal_nan=True)
    assert argmax.tolist() == [0, 9, 300, 699, 77]
    assert table[2:, :4].isnan().all()
    assert gradient[:4].isnan().all()


def test_rows_that_are_not_live_or_have_no_gradient_are_not_read(backend):
    x = torch.randn(3, 50, device=backend.device)
    x[:2] = math.nan
    live, grads = torch.tensor([False, True, True]), torch.tensor([[1.0, 0, 1]])
    ours, theirs = run(x, None, "log_prob", Numbers(), grads.to(x), live.to(x.device))
    assert not any(result[..., 0].any() for result in ours[:2])
    assert not ours[2][:2].any()
    torch.testing.assert_close(ours[2][2], theirs[2][2].float())


def test_numbers_that_vary(backend):
    x, other = operands(TEACHER, (2, 99), torch.float32, backend.device)
    factors, ones = x.new_tensor(CAPPED[:4]), Numbers(1, 1, 1, 1, *CAPPED[4:])
    varying, fixed = (
        stats.logit_stats(x, other, 99, *numbers, None, None, "entropy kl", None, False, "")[0]
        for numbers in [(ones, factors), (CAPPED, None)]
    )
    assert_same(varying, fixed)
