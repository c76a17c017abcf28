"""What release 0.1.0 wrote must open in every later release. Never make these fixtures again."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fastops  # noqa: F401

from .helpers import run_python

_FIXTURES = Path(__file__).parent / "fixtures"


def test_normalize_with_its_axis_as_an_int():
    program = torch.export.load(_FIXTURES / "normalize_0.1.0.pt2")
    x = torch.randn(2, 3)
    for loaded in (program, program.run_decompositions()):
        torch.testing.assert_close(loaded.module()(x), (F.normalize(x, 3, 0), F.normalize(x)))


@pytest.mark.parametrize("arguments", ["defaults", "options"])
def test_a_program_of_every_public_op(arguments):
    """Its buffers hold the results that the release gave for its example inputs."""
    program = torch.export.load(_FIXTURES / f"every_op_{arguments}_0.1.0.pt2")
    named = {str(node.target) for node in program.graph.nodes if "fastops" in str(node.target)}
    assert len(named) == 16
    for loaded in (program, program.run_decompositions()):
        results, stored = loaded.module()(*program.example_inputs[0])
        torch.testing.assert_close(results, stored)


def test_benchmark_results(tmp_path):
    path, chart = _FIXTURES / "bench_0.1.0.json", tmp_path / "chart.svg"
    table = run_python("-m", "fastops", "bench", "--read", path, "--chart", chart).stdout
    for result in json.loads(path.read_text())["results"]:
        (row,) = (line for line in table.splitlines() if line.startswith(f"| {result['name']} "))
        assert all(f" {time:.1f} |" in row for time in result["us"].values())
    assert ">bias_grad</text>" in chart.read_text()
