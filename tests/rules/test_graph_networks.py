"""Unmodified PyTorch Geometric."""

import copy
import logging

import pytest
import torch

import fastops
from fastops._tools.profiling import kernels_run

from ..conftest import needs_gpu
from .graphs import check

models = pytest.importorskip("torch_geometric.nn.models")


def step(model, x, edges):
    result = model(x, edges)
    return result, *torch.autograd.grad(result.sin().sum(), list(model.parameters()))


def graph(nodes, edges, device):
    return torch.randn(nodes, 64, device=device), torch.randint(nodes, (2, edges), device=device)


@pytest.mark.parametrize("whole", [False, True], ids=["breaks", "fullgraph"])
@pytest.mark.parametrize(
    ("name", "options"), [("GraphSAGE", {}), ("GCN", {}), ("GAT", {"heads": 2})], ids=str
)
def test_layers_fuse_while_the_edge_count_changes(caplog, firing, name, options, whole):
    if whole and name == "GraphSAGE":
        pytest.skip("has no graph break")
    device, nodes, edges = firing, 2000, 20000
    # With its sizes left to the data, a second GAT layer does not compile in stock either.
    layers = 1 if whole and name == "GAT" else 2
    model = getattr(models, name)(64, 64, layers, **options).to(device)
    compiled, exact = torch.compile(model, fullgraph=whole), copy.deepcopy(model).double()
    for call, count in enumerate([edges, edges + 7, edges * 2 + 1]):
        x, edge_index = graph(nodes, count, device)
        if call == 0:
            torch._dynamo.maybe_mark_dynamic(edge_index, 1)
        with caplog.at_level(logging.INFO, "fastops"):
            results = step(compiled, x, edge_index)
        for actual, expected in zip(results, step(exact, x.double(), edge_index), strict=True):
            assert (actual - expected).norm() <= 2e-3 * expected.norm()
    assert sum("gather_scatter fired" in line for line in caplog.messages) >= 2
    assert not any("gather_scatter declined" in line for line in caplog.messages)
    assert "fastops::_segment_reduce" in kernels_run(step, compiled, x, edge_index)


@needs_gpu
def test_a_large_graph_fuses_by_default_on_the_gpu():
    model = models.GraphSAGE(128, 128, 2).cuda()
    x, edges = torch.randn(150000, 128).cuda(), torch.randint(150000, (2, 2000000)).cuda()
    report = fastops.explain(model, x, edges)
    assert [match.fired for match in report if match.rule == "gather_scatter"] == [True] * 3


def test_layers_share_their_sorts(device):
    model = models.GraphSAGE(64, 64, 3, act="tanh").to(device)
    x, edges = graph(50, 300, device)
    compiled = check(model, x.requires_grad_(), edges)
    assert compiled.kernels.count("_index_to_csr") == 2  # by target, and for the backward by source
    assert compiled.kernels.count("_segment_reduce") == 6
    assert not any(name in compiled.text for name in ("scatter", "aten.gather", "aten.index"))
