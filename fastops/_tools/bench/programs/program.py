"""Defines a program of the benchmark, and the registry of all of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from torch import nn

T = TypeVar("T")


class Scale(NamedTuple):
    on_gpu: bool

    def __call__(self, gpu: T, cpu: T) -> T:
        """The size for a GPU, or the small one for two cores."""
        return gpu if self.on_gpu else cpu


@dataclass(frozen=True)
class Workload:
    model: nn.Module  # holds every parameter
    step: Callable[..., Any]  # of the model and a batch; returns a tensor, or a tuple of them
    batches: Sequence[tuple[Any, ...]]  # with several, sizes are dynamic
    trains: bool = True  # then the first result is the loss
    autocasts: bool = True  # to bfloat16, on a GPU
    fuses_head: bool = False  # on the side with fastops
    autograd_config: dict[str, Any] = field(default_factory=dict)


Build = Callable[[Scale], Workload]


class Program(NamedTuple):
    name: str
    group: str
    build: Build  # it runs with the device as torch's default


PROGRAMS: dict[str, Program] = {}


def program(group: str, name: str) -> Callable[[Build], Build]:
    def register(build: Build) -> Build:
        PROGRAMS[name] = Program(name, group, build)
        return build

    return register
