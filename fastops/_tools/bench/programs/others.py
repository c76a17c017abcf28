"""Programs from further fields, which no rule was written for."""

import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import Tensor, nn

from .graphs import WIDTH, skewed_graph
from .heads import Head, head, masked_mean
from .program import Scale, Workload, program
from .recommenders import popular


@program("others", "interatomic potential")
def _potential(size: Scale) -> Workload:
    def step(model: nn.ModuleList, kinds: Tensor, places: Tensor, pairs: Tensor) -> Tensor:
        source, target = pairs
        distances = (places[source] - places[target]).norm(dim=1, keepdim=True)
        basis = (-((distances - torch.linspace(0, 5, 32, device=pairs.device)) ** 2)).exp()
        x = model[0](kinds)
        x = x.index_add(0, target, x[source] * model[1](basis))
        return model[2](F.silu(x)).float().view(-1, 20).sum(1).square().mean()

    atoms = size(60_000, 4000)
    source = torch.arange(atoms).repeat_interleave(12)
    pairs = torch.stack([source, source // 20 * 20 + torch.randint(20, source.shape)])
    model = nn.ModuleList([nn.Embedding(10, 128), nn.Linear(32, 128), nn.Linear(128, 1)])
    return Workload(model, step, [(torch.randint(10, (atoms,)), torch.randn(atoms, 3), pairs)])


@program("others", "link prediction")
def _links(size: Scale) -> Workload:
    def step(model: nn.Module, x: Tensor, edge_index: Tensor, negatives: Tensor) -> Tensor:
        z = model(x, edge_index)
        real, fake = ((z[a] * z[b]).sum(-1) for a, b in (edge_index, negatives))
        return F.softplus(fake - real).mean()

    x, edge_index, _ = skewed_graph(*size((150_000, 1_000_000), (6000, 40_000)))
    negatives = torch.randint_like(edge_index, len(x))
    return Workload(gnn.GraphConv(WIDTH, 64, aggr="mean"), step, [(x, edge_index, negatives)])


@program("others", "knowledge graph")
def _knowledge_graph(size: Scale) -> Workload:
    def step(model: nn.ModuleList, heads: Tensor, relations: Tensor, tails: Tensor) -> Tensor:
        moved = model[0](heads) + model[1](relations)
        distances = (moved[:, None] - model[0](tails)).norm(p=1, dim=-1)
        return F.relu(1 + distances[:, :1] - distances[:, 1:]).mean()

    entities, batch = size((500_000, 8192), (20_000, 512))
    model = nn.ModuleList([nn.Embedding(entities, 128), nn.Embedding(200, 128)])
    triples = popular(entities, batch), popular(200, batch), torch.randint(entities, (batch, 33))
    return Workload(model, step, [triples], autocasts=False)


@program("others", "vector quantiser")
def _quantiser(size: Scale) -> Workload:
    def step(model: nn.ModuleList, x: Tensor) -> Tensor:
        z, codes = model[0](x), model.get_parameter("1.weight")
        chosen = model[1]((codes.square().sum(1) - 2 * z @ codes.T).argmin(1))
        decoded = model[2](z + (chosen - z).detach())
        return F.mse_loss(decoded, x) + F.mse_loss(chosen, z.detach())

    model = nn.ModuleList([nn.Linear(256, 64), nn.Embedding(512, 64), nn.Linear(64, 256)])
    return Workload(model, step, [(torch.randn(size(262_144, 8192), 256),)], autocasts=False)


@program("others", "focal loss")
def _focal(size: Scale) -> Workload:
    def step(model: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
        losses = F.cross_entropy(model(x), labels, reduction="none")
        return ((1 - (-losses).exp()) ** 2 * losses).mean()

    boxes = size(1_000_000, 30_000)
    return Workload(nn.Linear(64, 81), step, [(torch.randn(boxes, 64), popular(81, boxes))])


@program("others", "self-distillation")
def _self_distillation(size: Scale) -> Workload:
    def step(model: nn.Module, student: Tensor, teacher: Tensor) -> Tensor:
        with torch.no_grad():
            scores = model(F.normalize(teacher))
            targets = ((scores - scores.mean(0)) / 0.04).softmax(-1)
        return -(targets * (model(F.normalize(student)) / 0.1).log_softmax(-1)).sum(-1).mean()

    batch, width, prototypes = size((4096, 256, 65_536), (256, 64, 8192))
    model = nn.Linear(width, prototypes, bias=False)
    return Workload(model, step, [(*torch.randn(2, batch, width),)])


@program("others", "policy gradient")
def _policy(size: Scale) -> Workload:
    def step(model: nn.Module, states: Tensor, actions: Tensor, advantages: Tensor) -> Tensor:
        policy = torch.distributions.Categorical(logits=model(states), validate_args=False)
        return -(policy.log_prob(actions) * advantages + 0.01 * policy.entropy()).mean()

    model = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 18))
    count = size(262_144, 16_384)
    rollout = torch.randn(count, 64), torch.randint(18, (count,)), torch.randn(count)
    return Workload(model, step, [rollout])


@program("others", "perplexity, changing lengths")
def _perplexity(size: Scale) -> Workload:
    def step(model: nn.Module, hidden: Tensor, tokens: Tensor) -> Tensor:
        return model(hidden).float().log_softmax(-1).gather(1, tokens[:, None]).mean().neg().exp()

    width, classes = size((1024, 50_257), (96, 16_001))
    lengths = size((3000, 4100, 2222), (300, 410, 222))
    batches = [(torch.randn(n, width), torch.randint(classes, (n,))) for n in lengths]
    return Workload(nn.Linear(width, classes, bias=False), step, batches, trains=False)


@program("others", "two tokens ahead")
def _two_tokens(size: Scale) -> Workload:
    def step(model: Head, tokens: Tensor, mask: Tensor) -> Tensor:
        logits = model().float().transpose(1, 2)
        first = F.cross_entropy(logits[..., :-1], tokens[:, 1:], reduction="none")
        return masked_mean(first, mask[:, 1:]) + F.cross_entropy(logits[..., :-2], tokens[:, 2:])

    return head(step, size, classes=32_000)


@program("others", "k-means step")
def _k_means(size: Scale) -> Workload:
    def step(model: nn.Module, points: Tensor, centres: Tensor) -> Tensor:
        nearest = (points[:, None] - centres).square().sum(-1).argmin(1)
        totals = torch.zeros_like(centres).index_add_(0, nearest, points)
        counts = centres.new_zeros(len(centres)).index_add_(
            0, nearest, points.new_ones(len(points))
        )
        return totals / counts.clamp(min=1)[:, None]

    points = torch.randn(size(4_000_000, 100_000), 32)
    return Workload(nn.Module(), step, [(points, points[:16].clone())], trains=False)
