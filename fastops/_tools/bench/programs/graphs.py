"""Graph networks: PyTorch Geometric's layers and models, and message passing by hand."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import Tensor, nn

from ..index import draw_indices
from .program import Scale, Workload, program

WIDTH, CLASSES = 128, 40


def skewed_graph(nodes: int, edges: int) -> tuple[Tensor, Tensor, Tensor]:
    """Features, edges and labels."""
    edge_index = (torch.rand(2, edges) ** 2 * nodes).long().clamp(max=nodes - 1)
    return torch.randn(nodes, WIDTH), edge_index, torch.randint(CLASSES, (nodes,))


def classify_nodes(model: nn.Module, labels: Tensor, *graph: Tensor) -> Tensor:
    return F.cross_entropy(model(*graph), labels)


class TwoLayers(nn.Module):
    def __init__(self, layer: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.encoder, self.classifier = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.layers = nn.ModuleList([layer(), layer()])

    def forward(self, x: Tensor, *edges: Tensor) -> Tensor:
        x = self.encoder(x)
        for layer in self.layers:
            x = layer(x, *edges).relu()
        return self.classifier(x)


def two_layers(layer: Callable[[], nn.Module], size: Scale) -> Workload:
    model = TwoLayers(layer)
    x, edge_index, labels = skewed_graph(*size((150_000, 1_500_000), (6000, 60_000)))
    has_edge_features = isinstance(model.layers[0], gnn.GINEConv)
    features = [torch.randn(edge_index.size(1), WIDTH)] if has_edge_features else []
    return Workload(model, classify_nodes, [(labels, x, edge_index, *features)])


def _mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))


for _name, _layer in {
    "SAGEConv": lambda: gnn.SAGEConv(WIDTH, WIDTH),
    "SAGEConv, max": lambda: gnn.SAGEConv(WIDTH, WIDTH, aggr="max"),
    "GCNConv": lambda: gnn.GCNConv(WIDTH, WIDTH),
    "GINConv": lambda: gnn.GINConv(_mlp()),
    "GINEConv": lambda: gnn.GINEConv(_mlp()),
    "GATConv, 4 heads": lambda: gnn.GATConv(WIDTH, WIDTH // 4, heads=4, add_self_loops=False),
    "GATv2Conv": lambda: gnn.GATv2Conv(WIDTH, WIDTH // 4, heads=4),
    "TransformerConv": lambda: gnn.TransformerConv(WIDTH, WIDTH // 4, heads=4),
    "ResGatedGraphConv": lambda: gnn.ResGatedGraphConv(WIDTH, WIDTH),
    "GENConv": lambda: gnn.GENConv(WIDTH, WIDTH, norm="layer"),
}.items():
    program("graphs", _name)(partial(two_layers, _layer))


def _full_batch(name: str, indices: str, size: Scale) -> Workload:
    nodes, edges = size((169_343, 1_166_243), (16_934, 116_624))  # ogbn-arxiv, or a tenth of it
    x, _, labels = skewed_graph(nodes, 0)
    ends = [draw_indices(indices, edges, nodes, x.device.type) for _ in range(2)]
    edge_index = torch.randperm(nodes)[torch.stack(ends)]
    model = getattr(gnn.models, name)(WIDTH, 256, 3, CLASSES)
    return Workload(model, classify_nodes, [(labels, x, edge_index)])


for _name in ("GraphSAGE", "GCN", "GAT"):
    for _indices in ("uniform", "zipf"):
        program("models", f"{_name}, {_indices}")(partial(_full_batch, _name, _indices))


def _mini_batches(nodes: int, edges: int, size: Scale) -> Workload:
    """So many batches that none comes back while it is timed on a GPU."""
    shrink = size(1, 10)
    x, edge_index, labels = skewed_graph(2 * nodes // shrink, 2 * edges // shrink)
    batches = []
    for share in torch.empty(size(200, 3), 2).uniform_(0.85, 1.15).tolist():
        n, e = int(nodes * share[0]) // shrink, int(edges * share[1]) // shrink
        batches.append((labels[:n].detach(), x[:n].detach(), edge_index[:, :e] % n))
    return Workload(gnn.models.GraphSAGE(WIDTH, 256, 3, CLASSES), classify_nodes, batches)


program("graphs", "mini-batches, small")(partial(_mini_batches, 20_000, 60_000))
program("graphs", "mini-batches, large")(partial(_mini_batches, 120_000, 400_000))


@program("graphs", "edge differences")
def _edge_differences(size: Scale) -> Workload:
    def step(model: nn.Module, x: Tensor, source: Tensor, target: Tensor) -> Tensor:
        return torch.zeros_like(x).index_add(0, target, (x[source] - x[target]).relu())

    x, edge_index, _ = skewed_graph(*size((200_000, 2_000_000), (20_000, 200_000)))
    return Workload(nn.Module(), step, [(x, *edge_index)], trains=False)
