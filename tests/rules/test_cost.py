"""How the cost model reasons about a GPU graph, on fake tensors so that it is checked without one.

The measured gains are the benchmark's to judge. Here each test supplies its own.
"""

import math

import pytest
import torch
from torch._decomp import get_decompositions
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from fastops._compile import switches
from inductor_patterns.core import reasons, report
from inductor_patterns.core.rule import Stage
from inductor_patterns.cost import model, scatter
from inductor_patterns.manager import apply_rules
from inductor_patterns.rules import bias_grad
from inductor_patterns.rules.softmax import softmax as softmax_rule

aten = torch.ops.aten
LARGE = (2**14, 2**15)


def softmax(x):
    return aten._softmax.default(x, -1, False)


def reason(function, shape=LARGE, dtype=torch.float32):
    """Why the first match declined. None if it fired, which the graph must bear out."""
    with FakeTensorMode():
        x = torch.empty(shape, dtype=dtype, device="cuda")
        graph = make_fx(function, get_decompositions([aten._softmax, aten._to_copy]))(x).graph
    with report.collecting(decisions := []):
        apply_rules(graph, Stage.JOINT, switches.settings())
    assert any("fastops" in str(node.target) for node in graph.nodes) == decisions[0].fired
    return decisions[0].reason


@pytest.fixture
def set_gain(monkeypatch):
    def set_to(gain):
        monkeypatch.setattr(softmax_rule, "forward_gain", lambda shape: gain)
        monkeypatch.setattr(bias_grad, "_gain", lambda stride, shape: gain)

    return set_to


def test_no_size_makes_up_for_no_gain(set_gain):
    set_gain(0.0)
    assert reason(softmax) == reasons.AS_FAST.why


@pytest.mark.parametrize("gain", [0.25, 2.0])
def test_the_gain_must_repay_a_call(set_gain, gain):
    set_gain(gain)
    device = model.DEVICES["cuda"]
    us_per_row = gain * 2 * 1024 * 4 / device.bytes_per_us  # a row is read and written
    rows = math.ceil(device.least_gain_us / us_per_row)
    assert reason(softmax, (rows, 1024)) is None
    assert reason(softmax, (rows - 1, 1024)) == reasons.TOO_SMALL.why


@pytest.mark.parametrize(
    ("function", "copies", "lost"),
    [
        # The input must be written and read back: as many bytes as the op itself moves.
        (lambda x: softmax(x.sin()), 1, reasons.FUSED_WITH_INPUT),
        # The input is read a second time, which is all that a sum moves.
        (lambda x: x.sum(0) * x.sin(), 1, reasons.SHARES_ITS_PASS),
    ],
)
def test_a_lost_fusion_is_charged_by_its_bytes(set_gain, function, copies, lost):
    set_gain(0.9 * copies)
    assert reason(function) == lost.why
    set_gain(1.1 * copies)
    assert reason(function) is None


def test_no_gain_justifies_storing_a_result_or_unpadding_it(set_gain):
    set_gain(100.0)
    assert reason(lambda x: softmax(x).sin()) == reasons.FUSED_WITH_USER.why
    assert reason(lambda x: softmax(x).mm(x.t())) is None
    assert reason(lambda x: softmax(x).mm(x.t()), (2**14, 2**15 + 1)) == reasons.NEEDS_PADDING.why


def _embedding_gradient(x):
    index = x.new_zeros(len(x), dtype=torch.int64)
    zeros = torch.full((50000, x.size(1)), 0.0, dtype=x.dtype, device="cuda")
    return aten.index_put.default(zeros, [index], x, True)


def test_a_scatter_that_gains_nothing_fires_only_to_save_a_cast_or_to_count_right(monkeypatch):
    monkeypatch.setattr(scatter, "_gpu_gain", lambda *_: 0.0)
    assert reason(_embedding_gradient) == reasons.ATOMICS_AS_FAST.why
    assert reason(lambda x: _embedding_gradient(x).bfloat16()) is None
    assert reason(_embedding_gradient, (4, 4), torch.bfloat16) is None
