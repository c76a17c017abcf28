"""What a family tells the benchmark about one case."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

_DTYPE_NAMES = {
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float64: "f64",
}


class Problem(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    dim: Any

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.shape))} {_DTYPE_NAMES[self.dtype]} d{self.dim}"

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def random(self, device: str) -> Tensor:
        return torch.randn(self.shape, dtype=self.dtype, device=device)


@dataclass(frozen=True)
class Case:
    name: str
    group: str  # "core" cases make the headline figures
    inputs: Callable[[str], tuple[Tensor, ...]]  # random, on the given device
    stock: Callable[..., Any]
    explicit: Callable[..., Tensor] | None
    floor_bytes: int  # each input read once, and each output written once; 0 if compute-bound
    trains: bool = False  # the last input is the upstream gradient
    is_random: bool = False  # so only the compiled arms can be compared with each other
    wall_time: bool = False  # on a GPU too
    onnx: tuple[str, dict[str, int]] | None = None  # operator and attributes
    rivals: dict[str, Callable[..., Tensor]] = field(default_factory=dict)  # other libraries
