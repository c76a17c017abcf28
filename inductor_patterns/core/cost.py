"""The cost of a region of a graph, without and with a rewrite. The package `cost` works it out."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from .reasons import Reason


class Cost(NamedTuple):
    """In microseconds, of the device but for `host_us`."""

    stock_us: float
    our_us: float
    host_us: float  # what the rewrite adds
    reason: Reason  # to give if ours is no quicker
    penalties: tuple[tuple[float, Reason], ...] = ()  # what the neighbours lose
    saves_memory: bool = False  # a large tensor is no longer stored
    elements: int | torch.SymInt = 1  # which `growth` multiplies, if they vary
    fixes_order: bool = False  # the bits no longer depend on the order of atomic additions

    @property
    def gain_us(self) -> float:
        return self.stock_us - self.our_us - sum(us for us, _ in self.penalties)


# Takes the growth: how many times as large as now the batch is.
Estimate = Callable[[int], Cost]
