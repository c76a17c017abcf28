"""What is saved for the backward: edits, second backwards and checkpoints work as under stock."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._functorch import config as autograd_config
from torch.utils import checkpoint as checkpointing

import fastops
from inductor_patterns.core import report, saved

from .graphs import check_program, head_operands

pytestmark = pytest.mark.codegen

checkpoint = partial(checkpointing.checkpoint, use_reentrant=False)


def leaf(device, *shape, dtype=torch.float32):
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)


def gradients(result, *leaves, times=1):
    grad_output = torch.rand(result.shape).to(result)
    return [
        [
            g.clone()
            for g in torch.autograd.grad(result, leaves, grad_output, retain_graph=times > 1)
        ]
        for _ in range(times)
    ]


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize(
    ("function", "shape", "kernel"),
    [
        (lambda x: (x**2).sum(-1) ** 0.5, (100000, 3), "_p_norm"),
        (lambda x: x.softmax(-1).log(), (256, 4000), "_log_softmax"),
    ],
    ids=["norm", "log of softmax"],
)
def test_the_result_may_be_edited(firing, function, shape, kernel, dynamic):
    def program(compile_):
        result = compile_(function)(x := leaf(firing, *shape))
        result *= 2
        return result, gradients(result, x)

    fastops.enable("p_norm", force=True)  # which needs the memory of a copy
    kernels = check_program(program, dynamic=dynamic)
    assert kernel in kernels or (firing, kernel) == ("cuda", "_log_softmax")


def test_a_returned_view_of_a_kernels_result_is_not_overwritten(device):
    def program(compile_):
        probs = compile_(lambda x: x.softmax(-1).view(-1))(x := leaf(device, 6, 40))
        return gradients(probs, x), probs

    fastops.enable("softmax", force=True)
    assert "_softmax" in check_program(program)


@pytest.mark.parametrize("when", ["in the graph", "after the call"])
@pytest.mark.parametrize("force", [False, True])
def test_a_table_may_be_edited_after_its_lookup(firing, when, force):
    def scores(users, items, u, v):
        result = (F.embedding(u, users) * F.embedding(v, items)).sum(-1)
        if when == "in the graph":
            items.lerp_(users.detach(), 0.5)
        return result

    def program(compile_):
        users, items = leaf(firing, 2000, 64), leaf(firing, 2000, 64).detach()
        u, v = (torch.randint(2000, (20000,), device=firing) for _ in range(2))
        result = compile_(scores)(users, items, u, v)
        if when == "after the call":
            items.zero_(), v.zero_()
        return gradients(result, users), items

    fastops.enable(force=force or firing == "cuda")
    with torch._inductor.config.patch({"cpp.threads": 2}):
        assert "_segment_reduce" in check_program(program)


def test_logits_that_stock_does_not_save_may_be_edited(firing):
    def loss(h, w, t):
        logits = F.linear(h, w).tanh() * 3
        return F.cross_entropy(logits, t), logits

    def program(compile_):
        h, w, t = head_operands(firing)
        result, logits = compile_(loss)(h, w, t)
        logits.detach().zero_()
        return gradients(result, h, w)

    assert "_cross_entropy_stats" in check_program(program)


@pytest.mark.parametrize("when", ["in the graph", "after the call"])
def test_what_the_input_of_a_fused_head_is_made_from_may_be_edited(firing, when):
    """Stock saves that input for its matmul. Without the matmul, its parts are cheaper to save."""

    def loss(x, state, w, t):
        hidden = (x + state[:, None]).tanh()
        if when == "in the graph":
            state.copy_(hidden[:, -1].detach())
        return F.cross_entropy(F.linear(hidden.flatten(0, 1), w), t)

    def program(compile_):
        _, w, t = head_operands(firing)
        x, state = leaf(firing, 32, 32), torch.randn(16, 32, device=firing)
        result = compile_(loss)(x, state, w, t)
        if when == "after the call":
            state.zero_()
        return gradients(result, x, w), state

    assert "_head_stats" in check_program(program, tolerance=1e-5)


def test_a_second_backward_after_a_similar_program(firing):
    def program(compile_):
        h, w, t = head_operands(firing)
        compile_(lambda: F.cross_entropy(F.linear(h, w), t, label_smoothing=0.1))().backward()
        return gradients(compile_(lambda: F.cross_entropy(F.linear(h, w), t))(), h, w, times=2)

    assert "_head_stats" in check_program(program, tolerance=1e-5)


def test_a_second_backward_where_stock_saves_only_inputs(device):
    def program(compile_):
        x, index = leaf(device, 50, 8), torch.randint(50, (300,), device=device)
        result = compile_(lambda x, i: x.detach().index_add(0, i, x[i]))(x, index)
        return gradients(result, x, times=2)

    fastops.enable(force=True)
    assert check_program(program, dynamic=True) == ["_index_to_csr", "_segment_reduce"]


@pytest.mark.parametrize("is_count_first", [True, False])
def test_a_sort_inside_and_outside_a_checkpoint(device, is_count_first):
    def mean(x, dst):
        def count():
            return x.new_ones(20).index_add(0, dst + 1, x.new_ones(len(dst)))

        degrees = count() if is_count_first else None
        total = checkpoint(lambda x: x.new_zeros(20, 8).index_add(0, dst + 1, x).sin(), x)
        return total / (count() if degrees is None else degrees)[:, None]

    def program(compile_):
        x = leaf(device, 30, 8, dtype=torch.bfloat16)
        result = compile_(mean)(x, torch.randint(19, (30,), device=device))
        return result, gradients(result, x)

    fastops.enable(force=True)
    tolerance = 4 * torch.finfo(torch.bfloat16).eps
    assert "_segment_reduce" in check_program(program, tolerance)


def _save_everything():
    policy = checkpointing.CheckpointPolicy.MUST_SAVE
    return checkpointing.create_selective_checkpoint_contexts(lambda *_, **__: policy)


@pytest.mark.parametrize("options", [{}, {"context_fn": _save_everything}], ids=["all", "none"])
@autograd_config.patch(activation_memory_budget=0.5)
def test_a_checkpointed_head_under_a_memory_budget(firing, options):
    def loss(h, w, t):
        return checkpoint(lambda h: F.cross_entropy(F.linear(h, w), t), h.sin(), **options)

    def program(compile_):
        h, w, t = head_operands(firing)
        return gradients(compile_(loss)(h, w, t), h, w)

    assert "_head_stats" in check_program(program)


def test_a_graph_that_fails_to_partition_compiles_as_stock(monkeypatch):
    def program(compile_):
        return gradients(compile_(lambda x: x.softmax(0))(x := leaf("cpu", 7, 9)), x)

    monkeypatch.setattr(saved, "_refresh_views", lambda graph: 1 / 0)
    monkeypatch.setattr(report, "_warned", set())
    fastops.enable(force=True)
    with pytest.warns(RuntimeWarning, match="failed to partition"):
        assert not check_program(program, options={"fx_graph_cache": False})
