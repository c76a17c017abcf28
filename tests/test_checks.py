"""`explain`, `compare`, the logger and `info`."""

import copy
import inspect
import logging
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

import fastops
from fastops import _cpu
from fastops._bench.arms import kernels_run

from .helpers import assert_same, run_python


def log_probs(x):
    return x.softmax(-1).log()


def logits(device="cpu"):
    return torch.randn(256, 4000, device=device, requires_grad=True)


def test_a_report_is_the_same_on_a_warm_cache_and_in_the_log(caplog):
    torch.compile(log_probs)(logits()).sum().backward()
    report = fastops.explain(log_probs, logits())
    line = inspect.getsourcelines(log_probs)[1] + 1
    assert [(d.rule, d.match) for d in report] == [
        ("log_of_softmax", "log_of_softmax"),
        ("log_softmax", "log_softmax"),
        ("log_softmax", "log_softmax_backward"),
    ]
    assert {(d.file, d.line, d.shape, d.dtype, d.fired, d.reason) for d in report} == {
        (__file__, line, (256, 4000), torch.float32, True, None)
    }
    assert str(report).splitlines()[1].split() == (
        f"test_checks.py:{line} log_of_softmax fired float32[256, 4000]".split()
    )
    assert fastops.explain(log_probs, x=logits()) == report

    torch.compiler.reset()
    with caplog.at_level(logging.INFO, "fastops"):
        torch.compile(log_probs)(logits())
    logged = [record.getMessage() for record in caplog.records if record.name == "fastops"]
    assert logged == [str(decision) for decision in report]


def test_a_declined_match_says_what_to_do():
    def loss_and_logits(x, weight, target):
        scores = F.linear(x, weight)
        return F.cross_entropy(scores, target), scores

    fastops.disable("softmax")
    report = fastops.explain(loss_and_logits, torch.randn(4, 8), torch.randn(9, 8), torch.arange(4))
    head = report[0]
    assert (head.rule, head.fired, head.shape) == ("linear_cross_entropy", False, (4, 9))
    assert "the logits are also returned or used: compile the loss alone" in str(report)
    assert str(report).endswith("Switched off: softmax")
    assert all(d.reason and d.advice for d in report)


def test_nothing_matches():
    assert str(fastops.explain(torch.neg, torch.ones(3))) == "No rule matched."


def _model(device):
    return nn.Sequential(nn.Linear(8, 12), nn.BatchNorm1d(12), nn.Dropout(), nn.LogSoftmax(1)).to(
        device
    )


def _random_state(device):
    return random.getstate(), (torch.cuda if device == "cuda" else torch).get_rng_state().tolist()


@pytest.mark.parametrize("check", [fastops.explain, fastops.compare])
def test_a_training_step_leaves_no_trace(device, check):
    model, x = _model(device), torch.randn(5, 8, device=device)
    optimiser = torch.optim.SGD(model.parameters(), lr=1.0)
    model(x)[:, 0].sum().backward()
    pending = model(x)[:, 1].sum()

    def step(x):
        optimiser.zero_grad(set_to_none=False)
        loss = model(x.mul_(random.random()))[:, 0].sum()
        loss.backward()
        optimiser.step()
        return loss

    def state():
        return x, dict(model.state_dict()), [p.grad for p in model.parameters()]

    before, generators = copy.deepcopy(state()), _random_state(device)
    check(step, x)
    assert_same(state(), before)
    assert _random_state(device) == generators
    pending.backward()


def _broken(x):
    x = x.neg()
    torch._dynamo.graph_break()
    return x.softmax(-1).log()


@torch._dynamo.config.patch(recompile_limit=2)
def test_compiled_functions_stay_as_they_were():
    compiled, x = torch.compile(_broken, backend="eager"), torch.tensor([0.0, -200, -1])
    compiled(x)
    for function in (compiled, _broken, lambda x: compiled(x)):
        assert fastops.explain(function, torch.ones(5))[0].fired

    graphs = counters["stats"]["unique_graphs"]
    assert compiled(x)[0] == -math.inf
    assert counters["stats"]["unique_graphs"] == graphs
    # It has its second compile left, and has seen no size vary.
    seen = []
    torch.compile(_broken, backend=lambda graph, inputs: seen.append(inputs) or graph)(x)
    assert [[type(item) for item in inputs] for inputs in seen] == [[torch.Tensor]] * 2


def test_an_error_in_the_function_leaves_no_trace():
    def fails(x):
        x.add_(1)
        torch._dynamo.graph_break()
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        fastops.explain(fails, x := torch.zeros(3))
    assert not x.any()


def test_compare_a_language_models_head(device):
    rows, classes = (8192, 32000) if device == "cuda" else (512, 8000)
    head = nn.Linear(16, classes, device=device)
    hidden = torch.randn(rows, 16, device=device, requires_grad=True).sin()
    target = torch.randint(classes, (rows,), device=device)
    result = fastops.compare(lambda x: F.cross_entropy(head(x), target), hidden)
    assert result.stock.kernels == []
    assert "fastops::_score_linear" in result.fastops.kernels
    assert result.outputs.largest <= 1e-5 * result.outputs.scale
    assert 0 < result.gradients.largest <= 1e-5 * result.gradients.scale
    assert result.fastops.peak_bytes < 4 * rows * classes <= result.stock.peak_bytes
    assert min(result.stock.seconds, result.fastops.seconds) > 0
    assert "x as fast" in str(result)
    assert head.weight.grad is None
    hidden.sum().backward()


def test_compare_gives_both_arms_the_same_dropout_and_statistics(device):
    fastops.enable(force=True)
    result = fastops.compare(_model(device), torch.randn(5, 8, device=device))
    assert "fastops::_log_softmax_backward" in result.fastops.kernels
    assert max(result.outputs.largest, result.gradients.largest) < 1e-5 < result.gradients.scale


def test_compare_shows_a_difference_past_a_graph_break():
    compiled, x = torch.compile(_broken), torch.tensor([0.0, -200, -1])
    compiled(x)
    result = fastops.compare(compiled, x)
    assert (result.outputs.largest, result.gradients) == (math.inf, None)
    assert not kernels_run(compiled, x)


def test_compare_needs_tensors():
    with pytest.raises(ValueError, match="fn must return tensors"):
        fastops.compare(lambda x: None, torch.ones(3))


def test_info():
    output = run_python("-m", "fastops", "info", FASTOPS_DISABLE="softmax").stdout
    facts = {
        name: text.strip() for name, _, text in (s.partition(":") for s in output.splitlines())
    }
    assert facts["torch"] == torch.__version__
    assert facts["instruction set"].startswith(_cpu.supported_isas()[-1])
    assert facts["rules off"] == "softmax"
    assert "log_softmax" in facts["rules on"]
    assert (facts["GPU"] != "none") == torch.cuda.is_available()
