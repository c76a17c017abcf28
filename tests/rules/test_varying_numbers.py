"""A number that varies between calls is never baked in, and recompiles only as under stock."""

import pytest
import torch
import torch.nn.functional as F

import fastops

from .graphs import check_program, head_operands


def _steps(compiled, operands, numbers, compiles):
    """Each loss with its gradients. Only the first `compiles` calls may compile."""
    results = []
    for call, number in enumerate(numbers):
        with torch.compiler.set_stance("default" if call < compiles else "fail_on_recompile"):
            loss = compiled(*operands, number)
        results += [loss, *torch.autograd.grad(loss, operands[:2])]
    return results


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_cap(firing, dynamic):
    def loss(h, w, t, c):
        return F.cross_entropy(torch.tanh(F.linear(h, w) / c) * c, t) / c

    def program(compile_):
        caps = 5.0, 10.0, 20.0, 30.0, -4.0
        return _steps(compile_(loss), head_operands(firing), caps, 1 if dynamic else 2)

    for _ in ("cold", "warm"):
        torch.compiler.reset()
        assert "_head_stats" in check_program(program, dynamic=dynamic)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["float32", "float16"])
def test_a_slope_and_a_cap_of_any_sign(device, dtype):
    def loss(h, w, t, numbers):
        return F.cross_entropy((F.linear(h, w).float() * numbers[0]).tanh() * numbers[1], t)

    def program(compile_):
        h, w = (torch.randn(rows, 8, device=device, dtype=dtype) for rows in (30, 45))
        operands = h.requires_grad_(), w.requires_grad_(), torch.randint(45, (30,), device=device)
        pairs = (0.5, 3.0), (-0.01, 200.0), (0.01, -200.0), (0.0, 2.0), (0.5, 0.0)
        return _steps(compile_(loss), operands, pairs, 1)

    fastops.enable(force=True)
    tolerance = 1e-4 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps
    assert "_head_stats" in check_program(program, tolerance, dynamic=True)


def test_label_smoothing_that_is_also_a_factor(firing):
    def loss(h, w, t, share):
        return F.cross_entropy(F.linear(h, w), t, label_smoothing=share) * share

    def program(compile_):
        return _steps(compile_(loss), head_operands(firing), (0.1, 0.5, 0.9), 3)

    assert "_head_stats" in check_program(program, dynamic=True)


def test_the_numbers_of_explicit_ops(device):
    def loss(h, w, t, c):
        capped = fastops.linear_cross_entropy(h, w, t, softcap=c)
        return (capped + fastops.log_softmax(h, -1, temperature=c).mean()) / c

    def program(compile_):
        return _steps(compile_(loss), head_operands(device), (2.0, 3.0, 4.0), 3)

    assert "_head_stats" in check_program(program, dynamic=True)


def test_an_ignored_class_that_is_a_size(device):
    def loss(x, target):
        return F.cross_entropy(x, target.clamp(0, x.size(1)), ignore_index=x.size(1))

    def program(compile_):
        compiled, results = compile_(loss), []
        for call, length in enumerate((20, 21, 22, 23)):
            x = torch.randn(9, length, device=device, requires_grad=True)
            with torch.compiler.set_stance("default" if call < 2 else "fail_on_recompile"):
                result = compiled(x, torch.randint(40, (9,), device=device))
            results += [result, *torch.autograd.grad(result, x)]
        return results

    fastops.enable(force=True)
    assert "_cross_entropy_stats" in check_program(program, fullgraph=True)
