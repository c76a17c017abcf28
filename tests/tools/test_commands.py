"""Whole programs: training, the demonstration, the benchmark and the example."""

import argparse
import dataclasses
import json
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fastops
from fastops._tools.bench import cli
from fastops._tools.bench.cli import FAMILIES
from fastops._tools.bench.measure import measure
from fastops._tools.profiling import compile_variant, kernels_run

from ..helpers import run_python


def _train(device, with_rules):
    torch.manual_seed(0)
    features = torch.randn(256, 20, device=device)
    labels = (features @ torch.randn(20, 10, device=device)).argmax(1)
    model = torch.nn.Sequential(torch.nn.Linear(20, 32), torch.nn.Tanh(), torch.nn.Linear(32, 10))
    optimiser = torch.optim.SGD(model.to(device).parameters(), lr=0.5)
    loss_of = compile_variant(
        lambda: F.nll_loss(model(features).softmax(1).log(), labels), with_rules
    )

    def step():
        optimiser.zero_grad()
        loss = loss_of()
        loss.backward()
        optimiser.step()
        return loss.item()

    return [step() for _ in range(100)], kernels_run(step)


@pytest.mark.parametrize(
    ("without", "kernels"),
    [
        (["linear_cross_entropy", "cross_entropy"], ["log_softmax", "log_softmax_backward"]),
        (["log_softmax"], ["head_stats", "logit_pass"]),
    ],
)
def test_a_classifier_learns_the_same_curve(device, without, kernels):
    fastops.enable(force=True)
    fastops.disable(*without)
    (stock, stock_kernels), (ours, our_kernels) = _train(device, False), _train(device, True)
    assert stock_kernels == []
    # On a GPU, whether they work in place varies from one compile to the next.
    assert [k.removeprefix("fastops::").strip("_") for k in our_kernels] == [*kernels, "sum"]
    assert stock[-1] < stock[0] / 5
    assert ours == pytest.approx(stock, abs=1e-4)


@pytest.mark.slow
@pytest.mark.downloads
def test_finetune_example():
    example = Path(__file__).parents[2] / "examples" / "finetune.py"
    assert "loss 2" in run_python(example, 2, "--batch", 4).stdout


def test_demonstration():
    output = run_python("-m", "fastops").stdout
    assert "log_of_softmax fired" in output
    assert "fastops::_log_softmax" in output
    assert len(re.findall(r"torch.compile, \w+ +[\d.]+ ms", output)) == 2


@pytest.mark.slow
def test_benchmark_table_json_and_chart(device, tmp_path):
    path, chart = tmp_path / "results.json", tmp_path / "chart.svg"
    name = "log_softmax 16x1000 f32 d-1"
    result = run_python(
        "-m",
        "fastops",
        "bench",
        "--device",
        device,
        "--match",
        name,
        "--json",
        path,
        "--chart",
        chart,
    )
    assert ">log_softmax</text>" in chart.read_text()
    assert f"[1/1] {name}" in result.stderr
    assert f"| {name} |" in result.stdout
    record = json.loads(path.read_text())
    assert (record["format"], record["machine"]["device"]) == (1, device)
    (row,) = record["results"]
    assert row.keys() == {"name", "group", "clock", "us", "kernels", "peak_bytes"}
    assert row["us"].keys() >= {"eager", "compile", "explicit", "compile+fastops", "floor"}


def test_a_stopped_benchmark_keeps_its_results(tmp_path):
    path, parser = tmp_path / "results.json", argparse.ArgumentParser()
    cli.add_arguments(parser)
    options = parser.parse_args(["--device", "cpu", "--family", "bias", "--json", str(path)])
    outcomes = [{"name": "first"}, KeyboardInterrupt]
    with mock.patch.object(cli, "measure", side_effect=outcomes), pytest.raises(KeyboardInterrupt):
        cli.run(options)
    assert json.loads(path.read_text())["results"] == outcomes[:1]


@pytest.mark.parametrize(
    ("explicit", "complaint"),
    [
        (lambda x: fastops.softmax(x, -1), "explicit is wrong"),
        (lambda x: x.log_softmax(-1), "wrong kernels"),
    ],
)
def test_benchmark_refuses_a_dishonest_arm(explicit, complaint):
    case = dataclasses.replace(FAMILIES["softmax"]("cpu")[-1], explicit=explicit)
    with pytest.raises(AssertionError, match=complaint):
        measure(case, "cpu")


@pytest.mark.downloads
@pytest.mark.slow
def test_perplexity_example():
    output = run_python("-u", Path(__file__).parents[2] / "examples" / "perplexity.py").stdout
    assert "log_of_softmax fired" in output
    ours, exact = (
        float(re.search(rf"{variant}: +([\d.]+)", output)[1]) for variant in ("fastops", "float64")
    )
    assert ours == pytest.approx(exact, rel=1e-4)
    assert 10 < exact < 200


@pytest.mark.parametrize("model", ["GraphSAGE", pytest.param("GAT", marks=pytest.mark.slow)])
def test_graph_network_example(model):
    output = run_python(Path(__file__).parents[2] / "examples" / "graph_network.py", model).stdout
    stock, ours = map(float, re.findall(r"accuracy ([\d.]+)", output))
    assert stock > 0.6
    assert ours == pytest.approx(stock, abs=0.005)


@pytest.mark.slow
def test_benchmark_of_a_model():
    result = run_python(
        "-m",
        "fastops",
        "bench",
        "--models",
        "--device",
        "cpu",
        "--match",
        "GraphSAGE, zipf",
        "--cached",
        "--json",
    )
    (row,) = json.loads(result.stdout)["results"]
    assert row["us"].keys() == {"compile", "compile+fastops"}
    assert "fastops::_segment_reduce" in row["kernels"]
    assert row["peak_bytes"]["compile+fastops"] < row["peak_bytes"]["compile"]
    assert row["errors"]["compile+fastops"] < 1e-4
