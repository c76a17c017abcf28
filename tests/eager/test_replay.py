"""A call that repeats is run by the gate, from its recording of what Python did."""

import concurrent.futures

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fastops
from fastops._eager import offers
from fastops._tools.profiling import footprint

from ..conftest import needs_gpu
from ..helpers import dtype_id
from .test_takeovers import PROGRAMS, with_gradient


def _embedded(x):
    return F.embedding(x.detach().argsort(0)[:, 0] % 4, x, padding_idx=1, scale_grad_by_freq=True)


_PROGRAMS = [p for p in PROGRAMS if p[0] != "cross_entropy"] + [("embedding_backward", _embedded)]


@pytest.fixture
def trips(monkeypatch):
    """It gains an item each time that Python plans a call."""
    plans, new = [], offers.Plan.__new__
    monkeypatch.setattr(offers.Plan, "__new__", lambda *a, **k: plans.append(1) or new(*a, **k))
    return plans


@pytest.mark.parametrize(("name", "program"), _PROGRAMS, ids=[p[0] for p in _PROGRAMS])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((6, 5), torch.float64), ((70_001, 12), torch.bfloat16)], ids=str
)
def test_a_replay_gives_pythons_bits(name, program, shape, dtype, device, forced, trips):
    inputs = torch.randn(3, *shape, dtype=dtype, device=device)
    first, second, new = (x.clone() for x in inputs)
    with forced() as taken:
        expected, counts = with_gradient(program, new), +taken
        for x in (first, second):
            with_gradient(program, x)
        trips.clear(), taken.clear()
        actual = with_gradient(program, new)
    assert taken[name]
    assert +taken == counts
    assert not trips
    # Some of torch's own gradients are added by atomics.
    assert_close(actual[0], expected[0], rtol=0, atol=0, check_stride=True)
    assert_close(actual[1], expected[1], check_stride=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=dtype_id)
def test_calls_that_differ_a_little_share_no_replay(dtype, device, forced):
    memory = torch.randn(2, 40, 40, dtype=dtype, device=device)
    index = torch.arange(32, device=device)

    def results():
        x, y = (half.flatten()[: 32 * 32].view(32, 32) for half in memory)
        shifted = [memory.flatten()[k:][: 32 * 32].view(32, 32) for k in range(3)]
        layouts = [x, x.T, memory[0, :32, :32], memory[0, :33, :32], *shifted]
        return [
            *(f(z, dim) for f in (F.softmax, F.log_softmax) for z in layouts for dim in (0, 1)),
            *(x.norm(p, 1, keepdim) for p in (1, 3, 3.5) for keepdim in (False, True)),
            *(z[index] for z in shifted),
            *(x.index_add(0, index, terms) for terms in (x, y)),
        ]

    with forced():
        for _ in range(4):
            memory.normal_()
            with fastops.eager(False):
                expected = results()
            assert_close(results(), expected, rtol=4e-3, atol=4e-3)


def test_errors_stay_torchs(forced):
    x, terms = torch.zeros(3, 4), torch.ones(3, 4)
    good, bad = torch.tensor([0, 1, 1]), torch.tensor([0, 9, 1])
    with pytest.raises((IndexError, RuntimeError)) as expected:
        x.clone().index_add_(0, bad, terms)
    with forced():
        for _ in range(3):
            x.index_add_(0, good, terms)
        with pytest.raises(expected.type, match=str(expected.value)[:20]):
            x.clone().index_add_(0, bad, terms)
        with pytest.raises(RuntimeError, match="single memory location"):
            x.index_add_(0, good, x.view(3, 4))
    assert x[:, 0].tolist() == [3, 6, 0]


def test_a_call_that_fell_back_to_torch_is_not_replayed(forced):
    def gradient(index):
        return torch.ops.aten.embedding_dense_backward(torch.ones(2, 1), index, 2, -1, False)

    good, ignored = torch.tensor([0, 1]), torch.tensor([0, 9])
    with forced() as taken:
        results = [gradient(index).sum().item() for index in (good, ignored, good, good)]
    assert results == [2, gradient(ignored).sum().item(), 2, 2]
    assert taken["embedding_backward"] == 3


def test_a_draw_that_interrupts_a_recording_is_not_replayed(forced, monkeypatch):
    x, count = torch.randn(6, 5), offers.gate.load().count
    with forced():
        with monkeypatch.context() as patch:
            patch.setattr(count, "default", lambda name: torch.rand(1))
            x.softmax(0), x.softmax(0)
        state = torch.get_rng_state()
        x.softmax(0)
    assert torch.equal(torch.get_rng_state(), state)


def test_sizes_that_keep_changing_are_judged_by_pythons_time(monkeypatch):
    monkeypatch.setattr(offers.cost, "reason_to_decline", lambda *args: None if args[2] else "no")
    with fastops.eager():
        before = offers.taken()["softmax"]
        for rows in range(1030, 1070):
            torch.randn(rows, 64).softmax(1)
        assert offers.taken()["softmax"] - before == 8
        for rows in (1031, 1038, 1900):
            torch.randn(rows, 64).softmax(1)
        assert offers.taken()["softmax"] - before == 9


def test_a_new_thread_replays_what_another_recorded(device, forced, trips):
    x = torch.randn(64, 100, device=device)
    with forced() as taken, concurrent.futures.ThreadPoolExecutor(1) as pool:
        expected, _, _ = x.softmax(0), x.softmax(0), trips.clear()
        actual = pool.submit(x.softmax, 0).result()
    assert taken["softmax"] == 3
    assert not trips
    assert torch.equal(actual, expected)


def test_a_replay_takes_no_more_memory_and_keeps_none(device, forced):
    def call():
        base.scatter_reduce(0, index, terms, "mean")

    base, terms = torch.randn(2, 5000, 64, dtype=torch.bfloat16, device=device)
    index = torch.randint(5000, (5000, 1), device=device).expand_as(terms)
    with forced():
        found = [footprint(call) for _ in range(3)]
        memory = torch.multiprocessing.reductions.StorageWeakRef(terms.untyped_storage())
        base = terms = None
        assert memory.expired()
    assert found[2].kernels
    assert found[2].peak_bytes <= found[1].peak_bytes <= found[0].peak_bytes


@needs_gpu
def test_a_replay_runs_on_the_current_stream(forced, trips):
    x, graph = torch.randn(64, 100, device="cuda"), torch.cuda.CUDAGraph()
    with forced():
        x.softmax(0), x.softmax(0), trips.clear()
        with torch.cuda.graph(graph):
            result = x.softmax(0)
    assert not trips
    x.normal_()
    graph.replay()
    assert_close(result, x.softmax(0))
