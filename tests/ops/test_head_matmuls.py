"""A head's own matmuls on Hopper, which skip the rows that have no work."""

import contextlib
import importlib
import math
from unittest import mock

import pytest
import torch

import fastops
from fastops._ops.loss import chunks
from fastops._ops.loss.chunks import TOKEN_STATS
from fastops._ops.loss.head import Head, linear_stats

from ..conftest import HAS_GPU, needs_gpu
from ..helpers import assert_same


@pytest.fixture
def dtype(backend, monkeypatch):
    """The interpreter has no bfloat16, so there the same code takes float32."""
    if backend.name == "cpu" or (HAS_GPU and torch.cuda.get_device_capability()[0] != 9):
        pytest.skip("needs Hopper or the interpreter")
    from fastops._triton.logits import head

    calls, run = [], head.run
    monkeypatch.setattr(chunks, "_has_own_matmuls", lambda x, classes: True)
    monkeypatch.setattr(chunks, "_LEAST", dict.fromkeys(["cpu", "cuda"], (128, 1)))
    monkeypatch.setattr(head, "run", lambda *args: calls.append(1) or run(*args))
    yield torch.bfloat16 if HAS_GPU else torch.float32
    assert calls


def sample(dtype, device, rows=140, width=72, classes=301, spread=1.0, is_full=False):
    """The interpreter's time goes by the rows that are live."""
    x, matrix = (torch.randn(n, width, device=device).to(dtype) for n in (rows, classes))
    picks = torch.randint(classes, (1, rows), device=device)
    live = torch.rand(rows, device=device) < (0.8 if HAS_GPU or is_full else 0.1)
    grads = torch.randn(1, rows, device=device) * (torch.rand(rows, device=device) < 0.8)
    matrix *= spread / math.sqrt(width)
    return Head(x, matrix, matrix[:, 0], live=live, picks=picks, scale=1.3), grads


def check(head, grads, names="log_prob", needs_grad=(True, True, False)):
    """Within twice the error of torch's ops in the same dtype. TOKEN_STATS take two calls."""

    def by_torch(dtype):
        own = Head(
            *(t.to(dtype) if torch.is_tensor(t) and t.dtype == head.x.dtype else t for t in head)
        )
        layer = [t.detach().requires_grad_() for t in own[:3]]
        table, _ = linear_stats.reference(*layer, *own[3:], names, False)
        return table, *torch.autograd.grad(table, layer, every.to(table))

    grad_names, every = names if any(needs_grad) else "", grads.expand(len(names.split()), -1)
    if names == TOKEN_STATS:
        table, every = head.run(names)[0], every * grads.new_tensor([[1], [-0.7], [0], [0.4]])
        gradients = head.gradients(names.split(), every, needs_grad, table)
    else:
        table, _, *gradients = head.run(names, False, grad_names, every, needs_grad)
    found = zip((table, *gradients), by_torch(head.x.dtype), by_torch(torch.float64), strict=True)
    for (ours, stock, exact), is_needed in zip(found, (True, *needs_grad), strict=True):
        least = 8 * torch.finfo(torch.float32).eps * exact.norm()
        assert not is_needed or (ours - exact).norm() <= max(2 * (stock - exact).norm(), least)


@pytest.mark.parametrize("names", ["log_prob", "log_prob entropy", TOKEN_STATS])
@pytest.mark.parametrize("needs_grad", [(True, True, False), (True,) * 3, (False,) * 3], ids=str)
def test_rows_of_every_kind(backend, dtype, names, needs_grad):
    check(*sample(dtype, backend.device), names, needs_grad)


@pytest.mark.parametrize("names", ["log_prob", "log_prob entropy"])
def test_rows_that_are_not_live_reach_nothing(backend, dtype, names):
    head, grads = sample(dtype, backend.device)
    arguments = names, False, "log_prob", grads, (True, True, False)
    expected = head.run(*arguments)
    head.x[~head.live] = math.nan
    assert_same(head.run(*arguments), expected)
    head.live[:] = False
    assert not any(result.any() for result in head.run(*arguments))


@pytest.mark.parametrize("names", ["log_prob", TOKEN_STATS])
def test_rows_that_fill_several_chunks(backend, dtype, names):
    head, grads = sample(dtype, backend.device, is_full=True)
    check(head._replace(live=None), grads.masked_fill(grads == 0, 1), names)


@pytest.mark.parametrize("names", ["log_prob", TOKEN_STATS])
def test_targets_far_below_the_largest_logit(backend, dtype, names):
    check(*sample(dtype, backend.device, spread=60.0), names)


@pytest.mark.parametrize("is_packed", [False, True])
def test_the_backward_takes_the_statistics_only_of_the_same_input(backend, dtype, is_packed):
    head, _ = sample(dtype, backend.device)
    head.x[~head.live] = math.nan
    x, matrix = head.x.requires_grad_(), head.matrix.requires_grad_()
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone)
    with hooks if is_packed else contextlib.nullcontext():
        stats = fastops.linear_token_stats(x, matrix, head.picks[0].where(head.live, -100))
    module = importlib.import_module("fastops._triton.logits.head")
    with mock.patch.object(module, "logit_pass_", wraps=module.logit_pass_) as passes:
        sum(stats[:3]).sum().backward(retain_graph=True)
    assert passes.called == is_packed
    assert x.grad[head.live].any(1).all()
    assert not x.grad[~head.live].any()
    assert matrix.grad.isfinite().all()
    assert not torch.autograd.grad(stats.entropy, matrix, torch.zeros_like(stats.entropy))[0].any()


def test_masked_classes_and_sure_predictions(backend, dtype):
    head, grads = sample(dtype, backend.device, spread=8.0)
    bias = head.bias.masked_fill(torch.arange(301, device=backend.device) > 250, -math.inf)
    picks = torch.addmm(bias, head.x, head.matrix.T).argmax(1)[None]
    for names in ("log_prob", "log_prob entropy", TOKEN_STATS):
        check(head._replace(bias=bias, picks=picks), grads, names)


def test_a_teacher(backend, dtype):
    (head, grads), (teacher, _) = (sample(dtype, backend.device, width=n) for n in (72, 16))
    check(head._replace(teacher_x=teacher.x, teacher_matrix=teacher.matrix), grads, "log_prob kl")


@needs_gpu
@pytest.mark.parametrize(("rows", "width", "classes"), [(8192, 896, 50257), (30000, 2048, 9000)])
@pytest.mark.parametrize("names", ["log_prob", "log_prob entropy", TOKEN_STATS])
def test_large_heads_are_accurate_and_repeatable(rows, width, classes, names, monkeypatch):
    monkeypatch.setattr(chunks, "_LEAST_PRODUCTS", 0)
    head, grads = sample(torch.bfloat16, "cuda", rows, width, classes)
    check(head, grads, names)
    check(head._replace(live=None, scale=1.0), torch.full_like(grads, 2**-13), names)
    first = head.run(*(arguments := (names, False, "log_prob", grads, (True, True, False))))
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = head.run(*arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(first, second)
