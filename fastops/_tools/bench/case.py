"""One case of the benchmark, and the tables in which each family lists its cases.

A line of a table holds a group, the devices, and then the words of a case's name: a title, a shape,
a dtype, an axis, and any options. A word may list alternatives, and the line stands for all
mixtures.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


class Problem(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    dim: Any
    device: str

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape or self.shape, dtype=self.dtype, device=self.device)


@dataclass(frozen=True)
class Case:
    inputs: Callable[[], tuple[Tensor, ...]]  # random ones
    stock: Callable[..., Any]
    explicit: Callable[..., Tensor] | None
    floor_bytes: int  # each input read once, and each output written once; 0 if compute-bound
    trains: bool = False  # the last input is the gradient of the result
    is_random: bool = False  # so only the compiled variants can be compared with each other
    wall_time: bool = False  # on a GPU too
    onnx: tuple[str, dict[str, int]] | None = None  # operator and attributes
    rivals: dict[str, Callable[..., Tensor]] = field(default_factory=dict)  # other libraries
    name: str = ""
    group: str = ""  # "core" cases make the headline figures


def read_table(table: str, build: Callable[..., Case], device: str) -> list[Case]:
    """`build` takes the title, the problem and the options."""
    cases = []
    for line in filter(str.strip, table.splitlines()):
        for group, where, *words in itertools.product(*(word.split(",") for word in line.split())):
            title, shape, dtype, dim, *options = words
            if where in (device, "both"):
                sizes, axis = (
                    tuple(map(int, shape.split("x"))),
                    None if dim == "dNone" else int(dim[1:]),
                )
                case = build(title, Problem(sizes, _DTYPES[dtype], axis, device), *options)
                is_wall = case.wall_time or group == "call"
                cases.append(replace(case, name=" ".join(words), group=group, wall_time=is_wall))
    return cases
