"""What a family tells the benchmark about one case."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

DTYPE_NAMES = {
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float64: "f64",
}


@dataclass(frozen=True)
class Case:
    name: str
    group: str  # "core" cases make the headline figures
    inputs: Callable[[str], tuple[Tensor, ...]]  # random, on the given device
    stock: Callable[..., Tensor]
    explicit: Callable[..., Tensor] | None
    floor_bytes: int  # each input read once, and each output written once
    trains: bool = False  # the last input is the upstream gradient; the first gets a gradient
    is_random: bool = False  # so only the compiled arms can be compared with each other
    wall_time: bool = False  # on a GPU too
    onnx: tuple[str, dict[str, int]] | None = None  # operator and attributes
