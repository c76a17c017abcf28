"""No rule raises a step's peak memory or its matmuls, and kernels overwrite what is spent."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

import fastops
from fastops._tools.profiling import compile_variant, footprint, own_backend
from inductor_patterns.core import reasons

from ..conftest import needs_gpu
from .graphs import check_program, evaluate

pytestmark = pytest.mark.codegen


def run(function, *inputs):
    outputs = function(*inputs)
    if outputs.requires_grad:
        return torch.autograd.grad(outputs.sum(), [t for t in inputs if t.requires_grad])
    return outputs


def no_worse(function, *inputs):
    """Returns the kernels that ran."""
    stock, ours = (compile_variant(function, with_rules) for with_rules in (False, True))
    for expected, actual in zip(evaluate(stock, *inputs), evaluate(ours, *inputs), strict=True):
        assert (actual - expected).float().norm() <= 1e-3 * expected.float().norm()
    before, after = (footprint(run, variant, *inputs) for variant in (stock, ours))
    assert after.peak_bytes <= 1.02 * before.peak_bytes
    assert after.matmul_flops <= before.matmul_flops
    return [kernel.removeprefix("fastops::") for kernel in after.kernels]


def factors(device, trains=False):
    return [torch.randn(rows, 8, device=device, requires_grad=trains) for rows in (512, 4096)]


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_a_product_is_overwritten(firing, name):
    kernels = no_worse(lambda x, w: getattr(x @ w.T, name)(-1), *factors(firing))
    assert kernels == [f"_{name}_"]


def test_an_input_or_a_tensor_with_another_reader_is_not(device):
    def function(x, w):
        product = x @ w.T
        return x.softmax(1), product.softmax(1), product @ w, (y := x @ x.T)[1:].softmax(1), y

    fastops.enable(force=True)
    inputs, compiled = factors(device), torch.compile(function)
    torch.testing.assert_close(compiled(*inputs), function(*inputs))
    assert footprint(compiled, *inputs).kernels == ["fastops::_softmax"]


def test_nor_is_a_cat_whose_parts_are_read_later(device):
    def function(x, w):
        parts = x @ w.T, x @ w.cos().T
        return parts[0] * (torch.cat(parts, 1).softmax(1) @ w.repeat(2, 1))[:, :1]

    fastops.enable(force=True)
    inputs, compiled = factors(device), torch.compile(function)
    torch.testing.assert_close(compiled(*inputs), function(*inputs), rtol=1e-3, atol=1e-3)
    assert footprint(compiled, *inputs).kernels == ["fastops::_softmax"]


def _in_a_returned_cat(x, w, target, bank):
    logits = x @ w.T
    both = torch.cat([logits, x.cos() @ w.T]).detach()
    return F.cross_entropy(logits.view(1024, -1), target.repeat(2)), both


def _in_an_edited_input(x, w, target, bank):
    logits = bank.index_put((2 * target[:16],), x[:16] @ w.T)
    return F.cross_entropy(logits, target), bank.copy_(logits.detach())


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("function", [_in_a_returned_cat, _in_an_edited_input])
def test_nor_is_a_saved_tensor_that_the_program_can_reach(device, function, force):
    def program(compile_):
        inputs, bank = factors(device, True), torch.randn(512, 4096, device=device)
        loss, reached = compile_(function)(*inputs, torch.arange(512, device=device), bank)
        return torch.autograd.grad(loss, inputs), reached

    fastops.enable(force=force)
    # A GPU leaves a gradient that is only read by index to Inductor.
    is_fused = device == "cuda" and function is _in_an_edited_input
    kernel = "_cross_entropy_stats" if is_fused else "_cross_entropy_backward_"
    assert kernel in check_program(program) or not force


def test_saved_logits_are_overwritten_by_their_gradient(firing):
    def loss(x, w, target):
        return F.cross_entropy(x @ w.T, target, reduction="none")

    fastops.disable("linear_cross_entropy")
    kernels = no_worse(loss, *factors(firing, True), torch.randint(4096, (512,), device=firing))
    assert "_cross_entropy_backward_" in kernels


def test_logits_with_banned_classes(device):
    banned = torch.arange(4096, device=device) < 9
    target = torch.randint(9, 4096, (512,), device=device)

    def loss(x, w):
        return F.cross_entropy((x @ w.T).masked_fill(banned, -torch.inf), target)

    no_worse(loss, *factors(device, trains=True))


def test_a_stable_logarithm_of_probabilities_that_are_read_too(device):
    teacher = factors(device)

    def skew_kl(x, w):
        p, q = (teacher[0] @ teacher[1].T).softmax(-1), (x @ w.T).softmax(-1)
        return (p * (p.log() - (0.1 * p + 0.9 * q).log())).sum(-1).mean()

    no_worse(skew_kl, *factors(device, trains=True))


def test_distillation_under_a_temperature_that_varies(device):
    teacher, target = factors(device), torch.randint(4096, (512,), device=device)

    def loss(x, w, temperature):
        logits, probs = x @ w.T, (teacher[0] @ teacher[1].T / temperature).softmax(-1)
        soft = F.kl_div((logits / temperature).log_softmax(-1), probs, reduction="batchmean")
        return soft + F.cross_entropy(logits, target)

    no_worse(loss, *factors(device, trains=True), torch.tensor(2.0, device=device))


def test_they_are_kept_for_a_second_backward(device):
    fastops.enable(force=True)
    fastops.disable("linear_cross_entropy")
    inputs, target = factors(device, True), torch.randint(4096, (512,), device=device)
    loss = torch.compile(lambda x, w: F.cross_entropy(x @ w.T, target))(*inputs)
    first, second = (torch.autograd.grad(loss, inputs, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@needs_gpu
def test_overwriting_them_keeps_cuda_graphs():
    def loss(x, w, target):
        return F.cross_entropy(x @ w.T, target, reduction="none").mean()

    fastops.enable(force=True)
    fastops.disable("linear_cross_entropy")
    counters.clear()
    compiled, target = torch.compile(loss, mode="reduce-overhead"), torch.arange(512, device="cuda")
    for _ in range(4):
        inputs = *factors("cuda", True), target
        torch.testing.assert_close(run(compiled, *inputs), run(loss, *inputs))
    assert not counters["inductor"]["cudagraph_skips"]


def test_a_rewrite_that_raises_the_peak_is_undone_alone():
    def function(x, y, z):
        return (x - y).norm(dim=0) + z.norm(dim=0)

    inputs = torch.randn(3, 2**19, 4).unbind()
    assert no_worse(function, *inputs) == ["_p_norm"]
    outcomes = {(d.fired, d.reason) for d in fastops.explain(function, *inputs)}
    assert outcomes == {(True, None), (False, reasons.RAISES_PEAK.why)}


def _norm_after_a_peak(x, y, w):
    wide = w @ w.T
    return (x - y + (wide @ w).sum()).norm(dim=0)


def test_the_same_tensor_may_be_stored_where_the_peak_is_elsewhere():
    inputs = *torch.randn(2, 2**19, 4), torch.randn(2048, 2)
    assert no_worse(_norm_after_a_peak, *inputs) == ["_p_norm"]


def test_but_not_if_a_larger_batch_would_move_the_peak_there():
    peaks = []
    for with_rules in (False, True):
        compiled = torch.compile(_norm_after_a_peak, backend=own_backend(with_rules))
        for rows in (2**19, 2**22):
            inputs = torch.randn(rows, 4), torch.randn(rows, 4), torch.randn(2048, 2)
            for batch in inputs[:2]:
                torch._dynamo.mark_dynamic(batch, 0)
            compiled(*inputs)
        peaks.append(footprint(compiled, *inputs).peak_bytes)
    assert peaks[1] <= 1.02 * peaks[0]


def test_a_head_whose_loss_is_detached_makes_no_gradient(device):
    def function(x, w, target):
        return x.sin().sum() * F.cross_entropy(x @ w.T, target).detach() + w.sum()

    fastops.enable(force=True)
    kernels = no_worse(function, *factors(device, True), torch.arange(512, device=device))
    assert "_head_stats" in kernels


@pytest.mark.parametrize(("rows", "fires"), [(128, False), (1024, True)])
def test_a_head_holds_no_more_than_its_logits_until_the_backward(rows, fires):
    inputs = [torch.randn(n, 256, requires_grad=True) for n in (rows, 16000)]
    report = fastops.explain(lambda x, w: F.cross_entropy(x @ w.T, torch.arange(rows)), *inputs)
    assert (report[0].rule, report[0].fired) == ("linear_cross_entropy", fires)


def _add(messages, index, rows):
    return messages.new_zeros(rows, *messages.shape[1:]).index_add(0, index, messages)


def test_a_norm_by_graph_stores_nothing_for_the_gradient_of_its_weight():
    def norm(x, weight, batch):
        centred = x - _add(x, batch, 64)[batch] / 300
        return (weight * centred / _add(centred * centred, batch, 64).sqrt()[batch]).relu()

    x, weight = (torch.randn(shape, requires_grad=True) for shape in ((20000, 64), (64,)))
    assert "_segment_reduce" in no_worse(norm, x, weight, torch.randint(64, (20000,)))


def test_no_part_of_the_messages_is_stored_to_be_repeated():
    def layer(vectors, x, filters, directions, source, target):
        a, b = (x[source] * filters).unsqueeze(1).chunk(2, -1)
        return _add(vectors[source] * a + b * directions, target, len(x))

    shapes = (2000, 3, 32), (2000, 64), (30000, 64)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    no_worse(layer, *inputs, torch.randn(30000, 3, 1), *torch.randint(2000, (2, 30000)))


@pytest.mark.parametrize("has_base", [False, True])
@torch._inductor.config.patch({"cpp.threads": 2})
def test_a_sum_with_no_memory_for_a_sort_goes_without(has_base):
    def layer(x, source, target):
        messages = (x[source] - x[target]).relu()
        return (x if has_base else torch.zeros_like(x)).index_put((target,), messages, True)

    inputs = torch.randn(2000, 64), *torch.randint(2000, (2, 40000))
    assert no_worse(layer, *inputs) == ["_scatter_add"]


def test_a_sum_overwrites_a_base_that_is_spent(device):
    def propagate(x, source, target):
        h = x
        for _ in range(3):
            h = (x / 8).index_add_(0, target, h[source] / 8)
        return h

    # With so few edges, the sorted indices and the sums of split rows hardly count.
    edges = torch.randint(8000, (2, 4000), device=device)
    fastops.enable(force=True)
    kernels = no_worse(propagate, torch.randn(8000, 1024, device=device), *edges)
    assert kernels == ["_index_to_csr", "_segment_reduce_"]


def test_but_not_one_that_it_gathers_from(device):
    def function(x, source, target):
        h = x.cos()
        return h.index_add(0, target, h[source]), x.index_add(0, source, x[target] * 2)

    fastops.enable(force=True)
    inputs = torch.randn(50, 40, device=device), *torch.randint(50, (2, 300), device=device)
    compiled = torch.compile(function)
    torch.testing.assert_close(compiled(*inputs), function(*inputs))
    assert footprint(compiled, *inputs).kernels[1:] == ["fastops::_segment_reduce"]
