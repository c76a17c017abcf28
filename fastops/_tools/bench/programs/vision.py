"""Images and point clouds: classification, segmentation, diffusion and contrastive training."""

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn

from .program import Scale, Workload, program


def classify(model: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(x), labels)


def _classifier_of_images(model: nn.Module, size: Scale) -> Workload:
    def step(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(model(images).logits, labels)

    batch, side = size((128, 224), (8, 96))
    return Workload(
        model, step, [(torch.randn(batch, 3, side, side), torch.randint(1000, (batch,)))]
    )


@program("bystanders", "ResNet")
def _resnet(size: Scale) -> Workload:
    widths = size([64, 128, 256, 512], [64, 128])
    stages = {"depths": [size(2, 1)] * len(widths), "hidden_sizes": widths, "layer_type": "basic"}
    config = hf.ResNetConfig(num_labels=1000, **stages)
    return _classifier_of_images(hf.ResNetForImageClassification(config), size)


@program("bystanders", "ViT")
def _vit(size: Scale) -> Workload:
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6}
    sizes |= {"image_size": size(224, 96), "num_hidden_layers": size(12, 1)}
    config = hf.ViTConfig(num_labels=1000, **sizes)
    return _classifier_of_images(hf.ViTForImageClassification(config), size)


@program("bystanders", "MLP")
def _mlp(size: Scale) -> Workload:
    layers = [m for _ in range(4) for m in (nn.Linear(1024, 1024), nn.ReLU())]
    batch = size(4096, 256)
    inputs = torch.randn(batch, 1024), torch.randint(10, (batch,))
    return Workload(nn.Sequential(*layers, nn.Linear(1024, 10)), classify, [inputs])


@program("vision", "tiny classifier, changing batches")
def _changing_batches(size: Scale) -> Workload:
    model = nn.Sequential(nn.Linear(196, 64), nn.ReLU(), nn.Linear(64, 47))
    batches = [(torch.randn(rows, 196), torch.randint(47, (rows,))) for rows in (32, 29, 35)]
    return Workload(model, classify, batches)


@program("vision", "segmentation")
def _segmentation(size: Scale) -> Workload:
    def step(model: nn.Module, features: Tensor, labels: Tensor) -> Tensor:
        logits = F.interpolate(model(features), scale_factor=4, mode="bilinear")
        return F.cross_entropy(logits, labels, ignore_index=255)

    batch, side = size((16, 128), (4, 32))
    model = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 21, 1))
    labels = torch.randint(21, (batch, 4 * side, 4 * side))
    return Workload(model, step, [(torch.randn(batch, 64, side, side), labels)])


class _Denoiser(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.time, self.stem = nn.Embedding(1000, width), nn.Conv2d(4, width, 3, padding=1)
        self.norm, self.qkv = nn.GroupNorm(8, width), nn.Conv2d(width, 3 * width, 1)
        self.out = nn.Conv2d(width, 4, 3, padding=1)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        h = F.silu(self.stem(x) + self.time(time)[:, :, None, None])
        q, k, v = self.qkv(self.norm(h)).flatten(2).chunk(3, 1)
        weights = (torch.einsum("bci,bcj->bij", q, k) * q.size(1) ** -0.5).softmax(2)
        return self.out(h + torch.einsum("bij,bcj->bci", weights, v).view_as(h))


@program("vision", "diffusion")
def _diffusion(size: Scale) -> Workload:
    def step(model: nn.Module, latents: Tensor, noise: Tensor, time: Tensor) -> Tensor:
        signal = (time * (torch.pi / 2000)).cos()[:, None, None, None]
        return F.mse_loss(model(signal * latents + (1 - signal**2).sqrt() * noise, time), noise)

    batch, side = size((32, 48), (4, 24))
    inputs = *torch.randn(2, batch, 4, side, side), torch.randint(1000, (batch,))
    return Workload(_Denoiser(size(256, 64)), step, [inputs])


@program("vision", "contrastive, both ways")
def _contrastive(size: Scale) -> Workload:
    def step(model: nn.ModuleList, images: Tensor, texts: Tensor) -> Tensor:
        logits = F.normalize(model[0](images)) @ F.normalize(model[1](texts)).T / 0.07
        labels = torch.arange(len(logits), device=logits.device)
        return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2

    batch, width = size((16_384, 512), (2048, 64))
    towers = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
    return Workload(towers, step, [(*torch.randn(2, batch, width),)])


@program("vision", "point cloud, nearest neighbours")
def _point_cloud(size: Scale) -> Workload:
    def step(model: nn.ModuleList, points: Tensor, neighbours: Tensor, labels: Tensor) -> Tensor:
        x = model[0](points)
        offsets = x[neighbours] - x[:, None]
        closeness = (-(points[neighbours] - points[:, None]).norm(dim=-1)).softmax(-1)
        return F.cross_entropy(model[1]((offsets.relu() * closeness[..., None]).sum(1)), labels)

    count = size(200_000, 8000)
    inputs = torch.randn(count, 3), torch.randint(count, (count, 16)), torch.randint(13, (count,))
    return Workload(nn.ModuleList([nn.Linear(3, 64), nn.Linear(64, 13)]), step, [inputs])


@program("vision", "pairwise distances")
def _distances(size: Scale) -> Workload:
    def step(model: nn.Module, a: Tensor, b: Tensor) -> Tensor:
        return (a[:, :, None] - b[:, None, :]).norm(dim=0)

    return Workload(nn.Module(), step, [(*torch.randn(2, 256, size(4096, 512)),)], trains=False)
