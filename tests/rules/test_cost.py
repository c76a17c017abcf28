"""How the cost model reasons about a GPU graph, on fake tensors so that it is checked without one.

The measured gains are the benchmark's to judge. Here each test supplies its own.
"""

import json
import math
from types import SimpleNamespace

import pytest
import torch
from torch._decomp import get_decompositions
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from fastops._compile import switches
from fastops._tools.bench import grid
from inductor_patterns.core import reasons, report
from inductor_patterns.core.cost import Cost
from inductor_patterns.core.rule import Stage
from inductor_patterns.cost import hardware, model
from inductor_patterns.manager import apply_rules

aten = torch.ops.aten
LARGE = (2**14, 2**15)
BYTES_PER_US, CALL_US, LAUNCH_US = 1e6, 30, 10


def softmax(x):
    return aten._softmax.default(x, -1, False)


def decide(function, shape=LARGE, dtype=torch.float32, **settings):
    with FakeTensorMode():
        x = torch.empty(shape, dtype=dtype, device="cuda")
        graph = make_fx(function, get_decompositions([aten._softmax, aten._to_copy]))(x).graph
    with report.collecting(decisions := []):
        apply_rules(graph, Stage.JOINT, switches.settings()._replace(**settings))
    return decisions, any("fastops" in str(node.target) for node in graph.nodes)


def reason(*args, **kwargs):
    """Why the first match declined. None if it fired, which the graph must bear out."""
    decisions, has_kernel = decide(*args, **kwargs)
    assert has_kernel == decisions[0].fired
    return decisions[0].reason


@pytest.fixture
def set_gain(monkeypatch):
    """In copy times, for every kernel on an sm_90. It returns the GPU's properties."""
    gpu = SimpleNamespace(
        major=9, minor=0, multi_processor_count=100, memory_clock_rate=1e6, memory_bus_width=4000
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)

    def set_to(gain):
        table = json.loads((hardware.TABLES / "sm_90.json").read_text())
        for rows in table["kernels"].values():
            for row in rows:
                row[-2:] = (1 + gain) / (1 - hardware._GPU_NOISE), 1
        host_us = dict.fromkeys(table["host_us"], CALL_US) | {"inductor": LAUNCH_US}
        table |= {"bandwidth": 1, "host_us": host_us}
        monkeypatch.setattr(hardware, "_read", {"sm_90": table}.get)
        return gpu

    return set_to


def test_no_size_makes_up_for_no_gain(set_gain):
    set_gain(-1e-9)
    assert reason(softmax) == reasons.AS_FAST.why


@pytest.mark.parametrize("gain", [0.125, 0.25])
def test_the_gain_must_repay_a_call(set_gain, gain):
    set_gain(gain)
    us_per_row = gain * 2 * 1024 * 4 / BYTES_PER_US  # a row is read and written
    rows = math.ceil((CALL_US - LAUNCH_US) / us_per_row)
    assert reason(softmax, (rows, 1024)) is None
    assert reason(softmax, (rows - 1, 1024)) == reasons.TOO_SMALL.why


def test_a_gpu_with_more_bandwidth_needs_a_larger_tensor(set_gain):
    gpu = set_gain(0.25)
    assert reason(softmax, (12000, 1024)) is None
    gpu.memory_bus_width *= 2
    assert reason(softmax, (12000, 1024)) == reasons.TOO_SMALL.why


def test_a_step_that_waits_for_the_host_takes_only_a_few_more_calls(set_gain):
    def step(x):
        small = x.new_ones(8, 8)
        for _ in range(100):
            small = small.mm(small)
        return small, *(softmax(part) for part in x.unbind())

    set_gain(1.0)
    decisions, _ = decide(step, (8, 4000, 1024))
    assert [d.reason for d in decisions] == [None] * 3 + [reasons.HOST_BOUND.why] * 5


def test_a_scatter_keeps_the_gpu_busy_only_once(set_gain):
    """The step's estimate counts it, and so does the rewrite that would replace it."""
    set_gain(1.0)
    with FakeTensorMode():
        x, index = torch.empty(LARGE, device="cuda"), torch.empty(LARGE[0], device="cuda").long()
        graph = make_fx(lambda x, index: x.index_put([index], -x, True))(x, index).graph
    step = model.Step(graph, torch.device("cuda"))
    us = step._scatters_us
    cost = Cost(us, 0, 0.6 * (us + step._calls_us), reasons.AS_FAST)
    assert step.reason_to_decline(lambda growth: cost, False) == reasons.HOST_BOUND


def test_a_matmul_whose_size_varies_keeps_the_host_busy_for_longer(set_gain):
    def host_us(mode):
        graph = make_fx(lambda x: x.t().mm(x), tracing_mode=mode)(torch.empty(5, 3)).graph
        return model.Step(graph, torch.device("cuda"))._host_us

    set_gain(1.0)
    assert host_us("symbolic") > 2 * host_us("fake")


@pytest.mark.parametrize(
    ("function", "copies", "lost"),
    [
        # The input must be written and read back: as many bytes as the op itself moves.
        (lambda x: softmax(x.sin()), 1, reasons.FUSED_WITH_INPUT),
        # Stock's sum rides on up to two passes that it makes anyway.
        (lambda x: x.sum(0) * x.sin(), 2, reasons.SHARES_ITS_PASS),
    ],
)
def test_a_lost_fusion_is_charged_by_its_bytes(set_gain, function, copies, lost):
    set_gain(0.9 * copies)
    assert reason(function) == lost.why
    set_gain(1.1 * copies)
    assert reason(function) is None


def test_no_gain_justifies_storing_a_large_tensor_or_unpadding_one(set_gain):
    set_gain(100.0)
    assert reason(lambda x: softmax(x).sin()) == reasons.FUSED_WITH_USER.why
    assert reason(lambda x: (x * x.t()).sum(0), (2**15, 1)) == reasons.STORES_LARGE.why
    assert reason(lambda x: softmax(x).mm(x.t())) is None
    assert reason(lambda x: softmax(x).mm(x.t()), (2**14, 2**15 + 1)) == reasons.NEEDS_PADDING.why


def _embedding_gradient(x):
    index = x.new_zeros(len(x), dtype=torch.int64)
    zeros = torch.full((50000, x.size(1)), 0.0, dtype=x.dtype, device="cuda")
    return aten.index_put.default(zeros, [index], x, True)


def test_a_scatter_that_gains_nothing_fires_only_to_save_a_cast(set_gain):
    set_gain(0.0)
    assert reason(_embedding_gradient) == reasons.ATOMICS_AS_FAST.why
    assert reason(lambda x: _embedding_gradient(x).bfloat16()) is None


def test_a_gpu_without_a_table_gets_only_what_is_required(set_gain):
    set_gain(100.0).major = 8
    assert reason(softmax) == reasons.UNMEASURED.why
    assert reason(lambda x: _embedding_gradient(x).bfloat16()) == reasons.UNMEASURED.why
    (decision,), has_kernel = decide(_embedding_gradient, (99, 8), torch.float16)
    assert (decision.fired, has_kernel) == (True, False)


def test_a_gpu_without_kernels_gets_none_even_by_force(set_gain):
    set_gain(100.0)
    settings = {"gpu_lacks_kernels": True, "forced": switches.settings().enabled}
    assert reason(softmax, **settings) == reasons.NO_KERNELS.why
    (decision,), has_kernel = decide(_embedding_gradient, dtype=torch.float16, **settings)
    assert (decision.fired, has_kernel) == (True, False)


def test_a_table_is_interpolated_on_logarithmic_scales():
    rows = [[1, 10, 1, 8], [1, 1000, 9, 2], [100, 7, 12, 1]]
    assert hardware._interpolate(rows, (1, 100)) == pytest.approx((3, 4))
    assert hardware._interpolate(rows, (10, 100)) == pytest.approx((6, 2))
    assert hardware._interpolate(rows, (0.5, 10**6)) == pytest.approx((9, 2))


@pytest.mark.parametrize(("device", "name"), [("cpu", "x86_64"), ("cuda", "sm_90")])
def test_a_table_holds_just_what_the_command_measures(device, name):
    kernels = json.loads((hardware.TABLES / f"{name}.json").read_text())["kernels"]
    stored = [(kernel, tuple(row[:-2])) for kernel, rows in kernels.items() for row in rows]
    assert sorted(stored) == sorted((point.name, point.shape) for point in grid.points(device))
