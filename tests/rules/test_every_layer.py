"""Every layer of PyTorch Geometric that takes nodes, edges and perhaps the edges' features.

A seeded sample runs by default, and all of them under `--every-layer`.
"""

import copy
import inspect
import random

import pytest
import torch
from torch import nn

import fastops
from fastops._tools.profiling import kernels_run

conv = pytest.importorskip("torch_geometric.nn.conv")

NODES, EDGES, WIDTH = 30, 200, 8
_SAMPLE = 5

# The arguments that have no default, by name, and then those that are particular to one layer.
_ARGUMENTS = {
    **dict.fromkeys(["in_channels", "out_channels", "channels", "edge_dim"], WIDTH),
    **dict.fromkeys(["K", "num_layers", "kernel_size", "filter_size", "heads", "num_relations"], 2),
    "dim": WIDTH,
    "alpha": 0.2,
    "aggregators": ["mean", "min", "max", "std"],
    "scalers": ["identity", "amplification"],
}
_OWN = {
    "CGConv": lambda: {"dim": WIDTH},
    "EdgeConv": lambda: {"nn": nn.Linear(2 * WIDTH, WIDTH)},
    "GINConv": lambda: {"nn": nn.Linear(WIDTH, WIDTH)},
    "GINEConv": lambda: {"nn": nn.Linear(WIDTH, WIDTH)},
    "NNConv": lambda: {"nn": nn.Linear(WIDTH, WIDTH**2)},
    "PNAConv": lambda: {"deg": torch.tensor([1, 4, 9, 3])},
    "DirGNNConv": lambda: {"conv": conv.SAGEConv(WIDTH, WIDTH)},
    "GPSConv": lambda: {"conv": conv.SAGEConv(WIDTH, WIDTH), "norm": None},
    "PDNConv": lambda: {"hidden_channels": WIDTH},
    "GeneralConv": lambda: {"in_edge_channels": WIDTH, "attention": True},
    "EGConv": lambda: {"aggregators": ["symnorm", "max", "std"]},
}
_NOT_RUN = {
    "FusedGATConv": "needs dgNN",
    "SplineConv": "needs pyg-lib",
    "PANConv": "needs torch-sparse",
    "WLConv": "takes colours, and has no gradient",
    "MeshCNNConv": "needs a mesh",
}


def _takes_a_graph(layer):
    _, *parameters = inspect.signature(layer.forward).parameters.values()
    needed = [
        p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
    ]
    return needed in (["x", "edge_index"], ["x", "edge_index", "edge_attr"])


_CLASSES = {getattr(conv, name).__name__: getattr(conv, name) for name in conv.__all__}
LAYERS = sorted(
    name
    for name, layer in _CLASSES.items()
    if _takes_a_graph(layer) and name not in _NOT_RUN and "CuGraph" not in name
)
_SAMPLED = random.Random(0).sample(LAYERS, _SAMPLE)


def build(name):
    """The layer, and whether it takes features of the edges."""
    layer = _CLASSES[name]
    parameters = inspect.signature(layer.__init__).parameters
    needed = {n for n, p in parameters.items() if p.default is p.empty} | {"heads", "edge_dim"}
    arguments = {n: _ARGUMENTS[n] for n in parameters if n in needed and n in _ARGUMENTS}
    has_features = "edge_attr" in inspect.signature(layer.forward).parameters
    return layer(**arguments | _OWN.get(name, dict)()), has_features and name != "HypergraphConv"


def step(layer, x, edges, others):
    result = layer(x, edges, **others)
    leaves = [x, *others.values(), *layer.parameters()]
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    return result, *torch.autograd.grad(result.sin().sum(), leaves, materialize_grads=True)


@pytest.mark.parametrize("name", LAYERS)
def test_values_and_gradients_as_eager(request, device, name):
    if name not in _SAMPLED and not request.config.option.every_layer:
        pytest.skip("runs under --every-layer")
    layer, has_features = build(name)
    layer = layer.to(device, torch.float64)
    x, features = (
        torch.randn(n, WIDTH, dtype=torch.float64, device=device, requires_grad=True)
        for n in (NODES, EDGES)
    )
    edges = torch.randint(NODES - 1, (2, EDGES), device=device)
    others = {"edge_attr": features} if has_features else {}
    if "edge_type" in inspect.signature(layer.forward).parameters:
        others["edge_type"] = torch.randint(2, (EDGES,), device=device)
    inputs = torch.stack([x, -x], 1) if name == "DNAConv" else x, edges, others
    expected = step(copy.deepcopy(layer), *inputs)
    fastops.enable(force=True)
    # That pass of torch 2.11 turns a float64 one-hot into float32, and so fails on `FastRGCNConv`.
    options = {"optimize_scatter_upon_const_tensor": torch.__version__ >= "2.13"}
    compiled = torch.compile(layer, options=options)
    torch.testing.assert_close(step(compiled, *inputs), expected, equal_nan=True)
    assert "fastops::_segment_reduce" in kernels_run(step, compiled, *inputs)
