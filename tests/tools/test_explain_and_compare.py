"""`explain`, `compare`, the logger and `info`."""

import copy
import dataclasses
import gc
import inspect
import logging
import math
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

import fastops
from fastops import _cpu
from fastops._tools.profiling import kernels_run

from ..helpers import assert_same, run_python


def log_probs(x):
    return x.log_softmax(-1)


def logits(device="cpu"):
    return torch.randn(256, 4000, device=device, requires_grad=True)


def test_a_report_is_the_same_on_a_warm_cache_and_in_the_log(caplog):
    torch.compile(log_probs)(logits()).sum().backward()
    report = fastops.explain(log_probs, logits())
    line = inspect.getsourcelines(log_probs)[1] + 1
    assert [(d.rule, d.match) for d in report] == [
        ("log_softmax", "log_softmax"),
        ("log_softmax", "log_softmax_backward"),
    ]
    assert {(d.file, d.line, d.shape, d.dtype, d.fired, d.reason) for d in report} == {
        (__file__, line, (256, 4000), torch.float32, True, None)
    }
    assert str(report).splitlines()[1].split() == (
        f"test_explain_and_compare.py:{line} forward log_softmax 1 fired float32[256, 4000]".split()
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
    assert str(report).splitlines()[-3:] == [
        "Switched off: softmax",
        f"Matches that fired: 0 of {len(report)}.",
        f"One thing to change, at {head.source}: compile the loss alone.",
    ]
    assert all(d.reason and d.advice for d in report)


class _Network(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layers = nn.ModuleList(layer(64, 64) for _ in range(3))

    def forward(self, x, edges):
        for layer in self.layers:
            x = layer(x, edges)
        return x


@pytest.mark.parametrize("layer", ["SAGEConv", "GCNConv"], ids=["whole", "breaks"])
def test_a_librarys_layers_are_named_by_the_users_line_and_module(layer):
    network = _Network(getattr(pytest.importorskip("torch_geometric.nn"), layer))
    x, edges = torch.randn(2000, 64, requires_grad=True), torch.randint(2000, (2, 20000))
    report = fastops.explain(network, x, edges)
    line = inspect.getsourcelines(_Network.forward)[1] + 2
    sums = [d for d in report if d.rule == "gather_scatter"]
    assert {(d.file, d.line, d.fired) for d in sums} == {(__file__, line, True)}
    assert {d.direction for d in sums} == {"forward", "backward"}
    assert all(d.module.startswith("layers.") for d in sums)
    assert str(report).count(" gather_scatter ") == 2
    if layer == "SAGEConv":
        assert [d.module[:8] for d in sums if d.direction == "forward"] == [
            f"layers.{i}" for i in (2, 1, 0)
        ]


def test_compare_finds_no_difference_where_no_kernel_ran():
    result = fastops.compare(torch.sin, torch.randn(9))
    assert "no difference" in str(result)
    assert "x as fast" not in str(result)
    assert result.stock.spread[0] <= result.stock.seconds <= result.stock.spread[1]


def test_nothing_matches():
    assert str(fastops.explain(torch.neg, torch.ones(3))) == "No rule matched."


def _model(device):
    return nn.Sequential(nn.Linear(8, 12), nn.BatchNorm1d(12), nn.Dropout(), nn.LogSoftmax(1)).to(
        device
    )


def _random_state(device):
    return random.getstate(), (torch.cuda if device == "cuda" else torch).get_rng_state().tolist()


both_checks = pytest.mark.parametrize("check", [fastops.explain, fastops.compare])


@both_checks
@pytest.mark.parametrize("has_state", [False, True])
def test_a_training_step_leaves_no_trace(device, check, has_state):
    model, x = _model(device), torch.randn(5, 8, device=device)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.StepLR(optimiser, 1000)
    model(x)[:, 0].sum().backward()
    if has_state:
        optimiser.step()
    pending = model(x)[:, 1].sum()

    def step(x):
        optimiser.zero_grad(set_to_none=False)
        loss = model(x.mul_(random.random()))[:, 0].sum()
        loss.backward()
        optimiser.step()
        schedule.step()
        return loss

    def state():
        training = optimiser.state_dict()["state"], schedule.last_epoch
        return x, dict(model.state_dict()), [p.grad for p in model.parameters()], training

    before, generators = copy.deepcopy(state()), _random_state(device)
    check(step, x)
    assert_same(state(), before)
    assert _random_state(device) == generators
    pending.backward()


class _Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.calls = nn.BatchNorm1d(8), 0
        self.register_buffer("centre", torch.zeros(8))

    @torch.compiler.disable
    def forward(self, x):
        self.centre, self.calls = 0.9 * self.centre + 0.1 * x.mean(0), self.calls + 1
        self.norm.bias.data = self.norm.bias.data + 1
        return self.norm(x) - self.centre


@both_checks
def test_code_outside_the_graphs_leaves_no_trace(check):
    model, generator, x = _Centred(), torch.Generator(), torch.randn(5, 8)

    def state():
        return dict(model.state_dict()), model.calls, generator.get_state()

    before = copy.deepcopy(state())
    check(lambda: log_probs(model(x + torch.randn(8, generator=generator))))
    assert_same(state(), before)


@both_checks
def test_an_activation_may_be_edited_in_place(check):
    source = torch.randn(5, 8, requires_grad=True)
    activation = source * 2
    check(nn.Sequential(nn.ReLU(inplace=True), nn.LogSoftmax(1)), activation)
    assert_same(activation, source * 2)
    activation.sum().backward()
    assert_same(source.grad, torch.full((5, 8), 2.0))


def test_an_earlier_graph_is_not_freed():
    source = torch.randn(5, 8, requires_grad=True)
    activation = source.exp()
    with pytest.raises(ValueError, match="pass that tensor as an argument"):
        fastops.compare(lambda: log_probs(activation))
    activation.sum().backward()
    assert_same(source.grad, activation)


def test_a_stale_view_elsewhere_does_no_harm():
    weight = torch.ones(4, requires_grad=True)
    _halves = weight.chunk(2)
    weight.detach().add_(1)
    assert fastops.explain(log_probs, logits())[0].fired


@both_checks
def test_no_model_is_kept_alive(check):
    model, other = nn.Linear(8, 8), nn.Linear(8, 8)
    weights = weakref.ref(model.weight), weakref.ref(other.weight)
    check(lambda model: log_probs(model(torch.ones(8))), model)
    del model, other
    gc.collect()
    assert [weight() for weight in weights] == [None, None]


def test_a_compiled_function_is_explained_as_dynamic_as_it_is():
    def probabilities(x, scale):
        return (x / scale).softmax(1)

    fastops.enable(force=True)
    args = torch.randn(4, 8), 0.7
    assert fastops.explain(torch.compile(probabilities), *args)[0].fired
    # A scale that varies leaves a softmax to Inductor.
    assert not any(
        m.fired for m in fastops.explain(torch.compile(probabilities, dynamic=True), *args)
    )


def _broken(x):
    x = x.neg()
    torch._dynamo.graph_break()
    return x.softmax(-1).log()


@torch._dynamo.config.patch(recompile_limit=2)
def test_compiled_functions_stay_as_they_were():
    compiled, x = torch.compile(_broken, backend="eager"), torch.tensor([0.0, -200, -1])
    compiled(x)
    for function in (compiled, _broken, lambda x: compiled(x)):
        report = fastops.explain(function, torch.ones(5))
        assert report[0].fired
        assert "Graphs compiled: 2." in str(report)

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
    assert "fastops::_head_stats" in result.fastops.kernels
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


@dataclasses.dataclass
class _Result:
    loss: torch.Tensor
    count: torch.Tensor


@pytest.mark.parametrize(
    "returned",
    [lambda loss: loss, torch.Tensor.item, lambda loss: _Result(loss, torch.tensor(1000))],
)
def test_compare_sees_the_gradients_that_a_step_clears(returned):
    model, x = _model("cpu"), torch.randn(5, 8)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        loss = model(x)[:, 0].mean()
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return returned(loss)

    fastops.enable(force=True)
    result = fastops.compare(step)
    assert "fastops::_log_softmax_backward" in result.fastops.kernels
    for difference in (result.outputs, result.gradients):
        assert difference.noise == 0
        assert difference.largest < 1e-5 < difference.scale < 10


def test_compare_says_when_stock_differs_from_itself():
    history = []

    @torch.compiler.disable
    def count_calls():
        history.append(None)
        return torch.tensor(float(len(history)))

    result = fastops.compare(lambda: count_calls())
    assert (result.outputs.largest, result.outputs.noise) == (1, 2)
    assert "two runs of stock differ by 2.0e+00" in str(result)


def test_compare_needs_tensors():
    with pytest.raises(ValueError, match="fn must return tensors"):
        fastops.compare(lambda x: None, torch.ones(3))


def test_info():
    output = run_python("-m", "fastops", "info", FASTOPS_DISABLE="softmax").stdout
    facts = {
        name: text.strip() for name, _, text in (s.partition(":") for s in output.splitlines())
    }
    assert facts["torch"] == torch.__version__
    assert facts["instruction set"].startswith(_cpu.ISA)
    assert facts["rules off"] == "softmax"
    assert "log_softmax" in facts["rules on"]
    assert (facts["GPU"] != "none") == torch.cuda.is_available()
