"""Threads, forks, a full memory, and the modes of torch.compile."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import fastops
from fastops._tools.profiling import kernels_run

from ..contract.ops import OPS, every_op, map_inputs, tensors
from ..helpers import assert_same
from ..rules.graphs import evaluate

pytestmark = pytest.mark.codegen


def _with_gradients(op, args):
    options = args[len(tensors(args)) :]
    return evaluate(lambda *inputs: op(*inputs, *options), *tensors(args))


def test_several_threads(device):
    calls = [
        (op, op.sample(shape, 1, device=device, requires_grad=True))
        for op in OPS
        for shape in [(2, 50001), (301, 130)]
    ]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: _with_gradients(*call), calls * 4))
    torch.testing.assert_close(results, [_with_gradients(*call) for call in calls] * 4)


def test_a_forked_worker_of_a_data_loader():
    calls = [(op, op.sample((300, 500), 1)) for op in OPS]
    expected = [op(*args) for op, args in calls]  # which starts the threads that a fork loses
    loader = torch.utils.data.DataLoader(
        calls,
        batch_size=None,
        collate_fn=lambda call: call[0](*call[1]),
        num_workers=1,
        multiprocessing_context="fork",
        timeout=60,
    )
    assert_same(list(loader), expected)


@every_op
def test_a_full_memory_raises_and_the_next_call_works(op, device):
    rows = 2**46  # more than any address space holds
    x = torch.ones(4, device=device).expand(rows, 4)
    one, many = (torch.zeros((), dtype=torch.long, device=device).expand(n) for n in (1, rows))
    args = {
        "bias_grad": (x, 0),
        "index_select": (x, 1, one),
        "index_select_backward": (x[:1], (rows, 4), 0, one),
        "embedding_backward": (x[:1], one, rows),
        "gather_scatter": (x[:1], one, one, rows),
        **dict.fromkeys(["scatter", "scatter_max", "scatter_min"], (x[:1], one, 0, rows)),
        "scatter_softmax": (x[:1], one, 0, rows),
        "cross_entropy": (x, many),
        "token_log_probs": (x, many),
        **dict.fromkeys(["linear_cross_entropy", "linear_token_stats"], (x, x[:2], many)),
        "linear_divergence": (x, x[:2], x, x[:2]),
    }.get(op.name) or map_inputs(lambda t: x, op.sample((1, 4), 1, device=device))
    small = op.sample((3, 40), 1, device=device)
    expected = op(*small)
    with pytest.raises((RuntimeError, MemoryError), match=r"memory|alloc"):
        op.raw(*args)
    assert_same(op(*small), expected)


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_modes_of_compile(device, mode):
    def loss(table, matrix, tokens):
        hidden = F.normalize(F.embedding(tokens, table)).softmax(1).log()
        return F.cross_entropy(F.linear(hidden, matrix), tokens.flip(0))

    fastops.enable(force=True)
    compiled = torch.compile(loss, mode=mode, fullgraph=True)
    parameters = [torch.randn(50, 16, device=device, requires_grad=True) for _ in range(2)]
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for step in range(4):  # CUDA graphs warm up, record, and then replay
        inputs = *parameters, torch.randint(50, (40,), device=device)
        if step == 0:
            assert "fastops::_head_stats" in kernels_run(evaluate, compiled, *inputs)
        torch.testing.assert_close(evaluate(compiled, *inputs), evaluate(loss, *inputs))
    assert device == "cpu" or torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
