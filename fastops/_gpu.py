"""Tells which GPUs run our kernels. On the others, the operators use torch's own ops."""

import functools

import torch

# The oldest for which the tests compile every kernel.
_OLDEST = (7, 5)


@functools.cache
def capability(device: int) -> tuple[int, int]:
    # A fake tensor may name a GPU that this machine lacks.
    exists = device < torch.cuda.device_count()
    return torch.cuda.get_device_capability(device) if exists else _OLDEST


def has_kernels(device: int) -> bool:
    """ROCm calls its devices "cuda" too, but has other warps, limits and launch options."""
    return torch.version.hip is None and capability(device) >= _OLDEST
