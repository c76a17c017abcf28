"""Trains PyTorch Geometric's GraphSAGE or GAT under torch.compile, without and with fastops.

The graph is random: ten communities, whose nodes have noisy features and mostly link to each other.

python examples/graph_network.py [GraphSAGE|GAT]
"""

import argparse
import statistics
import sys
import time

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from torch_geometric.nn.models import GAT, GraphSAGE

import fastops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NODES = 200000 if DEVICE == "cuda" else 5000
CLASSES, FEATURES, EDGES_PER_NODE, STEPS = 10, 64, 10, 60
MODELS = {
    "GraphSAGE": lambda: GraphSAGE(FEATURES, 128, 2, CLASSES),
    "GAT": lambda: GAT(FEATURES, 128, 2, CLASSES, heads=4, v2=True, add_self_loops=False),
}


def make_graph() -> tuple[Tensor, Tensor, Tensor]:
    labels = torch.arange(NODES) % CLASSES
    features = 0.2 * torch.randn(CLASSES, FEATURES)[labels] + torch.randn(NODES, FEATURES)
    source, target = torch.randint(NODES, (2, EDGES_PER_NODE * NODES))
    same_community = target - labels[target] + labels[source]
    target = torch.where(torch.rand(len(target)) < 0.4, same_community, target)
    return features.to(DEVICE), torch.stack([source, target]).to(DEVICE), labels.to(DEVICE)


def train(name: str, title: str) -> tuple[float, bool]:
    """The accuracy on the half of the nodes that is held out, and whether fastops ran."""
    torch.manual_seed(0)
    torch.compiler.reset()
    features, edges, labels = make_graph()
    model = torch.compile(network := MODELS[name]().to(DEVICE))
    optimiser = torch.optim.Adam(network.parameters(), lr=0.003)
    known, held_out = slice(NODES // 2), slice(NODES // 2, None)

    seconds = []
    for _ in range(STEPS):
        start = time.perf_counter()
        optimiser.zero_grad()
        loss = F.cross_entropy(model(features, edges)[known], labels[known])
        loss.backward()
        optimiser.step()
        last_loss = loss.item()
        seconds.append(time.perf_counter() - start)

    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as recording:
        accuracy = (model(features, edges).argmax(1) == labels)[held_out].float().mean().item()
    milliseconds = 1e3 * statistics.median(seconds)
    print(f"{title:8} loss {last_loss:.4f}, accuracy {accuracy:.4f}, {milliseconds:.1f} ms a step")
    return accuracy, any(event.name.startswith("fastops::") for event in recording.events())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", choices=MODELS, default="GraphSAGE")
    name = parser.parse_args().model
    fastops.disable()
    stock, ran_in_stock = train(name, "stock:")
    fastops.enable()
    ours, ran = train(name, "fastops:")
    if ran_in_stock or not ran:
        sys.exit("The fastops kernels must run in the second training, and only there.")
    if abs(ours - stock) > 0.005:
        sys.exit("The accuracies differ by more than half a percent.")


if __name__ == "__main__":
    main()
