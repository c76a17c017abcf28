"""Heads on DTensors. A rank takes its own rows and classes, and the ranks merge their statistics.

Neither the logits nor a weight that is sharded by classes is gathered.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import sharding
from .head import Head, linear_stats
from .reference import expectation

# Gives the table and the argmax of a head, as `linear_stats` does.
Statistics = Callable[[Head, str, bool], tuple[Tensor, Tensor]]

_TEACHER = "teacher_max teacher_log_sum"


def _log_masses(maxes: Tensor, log_sums: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The logarithm of each rank's share of the probability, and the log_sum of the whole row."""
    shifted = (maxes - maxes.amax(0)) * scale + log_sums
    return shifted.log_softmax(0), shifted.logsumexp(0)


class Shards:
    """How the ranks divide the rows of `x`, and the classes of `matrix`."""

    def __init__(self, x: Any, matrix: Any) -> None:
        from torch.distributed.tensor import Replicate, Shard

        self._mesh, self._rows, self.classes = x.device_mesh, x.shape[:-1], matrix.size(0)
        self._first, length, smallest = 0, self.classes, self.classes
        self._of_rows: list[Any] = []
        self._of_classes: list[Any] = []
        for axis, (of_x, of_matrix) in enumerate(zip(x.placements, matrix.placements, strict=True)):
            ranks = self._mesh.size(axis)
            # DTensor cuts as `torch.chunk` does, which can leave the last rank with nothing.
            fewest = smallest - -(-smallest // ranks) * (ranks - 1)
            splits_classes = of_matrix.is_shard(0) and fewest > 0
            if splits_classes:
                step = -(-length // ranks)
                skipped = step * self._mesh.get_local_rank(axis)
                self._first, length = self._first + skipped, min(step, length - skipped)
                smallest = fewest
            splits_rows = of_x.is_shard() and of_x.dim < x.dim() - 1 and not splits_classes
            self._of_rows.append(Shard(of_x.dim) if splits_rows else Replicate())
            self._of_classes.append(Shard(0) if splits_classes else Replicate())
        self._own = slice(self._first, self._first + length)
        self.splits_classes = any(placement.is_shard() for placement in self._of_classes)

    def _local(self, tensor: Any, own: Sequence[Any], others: Sequence[Any]) -> Any:
        from torch.distributed.tensor import Partial

        if tensor is None:
            return None
        of_grad = [Partial() if b.is_shard() else a for a, b in zip(own, others, strict=True)]
        return tensor.redistribute(placements=own).to_local(grad_placements=of_grad)

    def by_rows(self, tensor: Any) -> Any:
        return self._local(tensor, self._of_rows, self._of_classes)

    def by_classes(self, tensor: Any) -> Any:
        return self._local(tensor, self._of_classes, self._of_rows)

    def as_dtensor(self, result: Tensor) -> Any:
        """Of a result for each of this rank's rows."""
        from torch.distributed.tensor import DTensor

        strides = result.new_empty(self._rows, device="meta").stride()
        layout = {"shape": self._rows, "stride": strides}
        return DTensor.from_local(result.contiguous(), self._mesh, self._of_rows, **layout)

    def _from_every_rank(self, tensor: Tensor) -> Tensor:
        """Of those that hold the same rows, stacked in the order of their classes."""
        from torch.distributed.tensor import DTensor

        return DTensor.from_local(tensor[None], self._mesh, self._of_classes).full_tensor()

    def _tables(self, head: Head, names: str, finds_argmax: bool) -> tuple[dict[str, Tensor], Any]:
        table, argmax = on_one_rank(head, names, finds_argmax)
        return dict(zip(names.split(), self._from_every_rank(table).unbind(1), strict=True)), argmax

    def _own_share(self, head: Head) -> Tensor:
        """The teacher's share of the mixture within this rank's classes."""
        with torch.no_grad():
            names = f"max soft_log_sum {_TEACHER}"
            own = on_one_rank(head, names, False)[0]
            every = self._from_every_rank(own)
        student, teacher = (
            (own[i] - every[:, i].amax(0)) * head.scale
            + own[i + 1]
            - _log_masses(every[:, i], every[:, i + 1], head.scale)[1]
            for i in (0, 2)
        )
        return (teacher - student + head.share.logit()).sigmoid().nan_to_num(0.5)

    def statistics(self, head: Head, names: str, finds_argmax: bool) -> tuple[Tensor, Tensor]:
        """Of a head with this rank's part of the layer, and picks and weights among all classes."""
        if not self.splits_classes:
            return on_one_rank(head, names, finds_argmax)
        wanted, own = names.split(), head
        if head.weights is not None:
            own = own._replace(weights=head.weights[:, self._own])
        if head.share is not None:
            own = own._replace(share=self._own_share(head))
        if head.picks is not None:
            is_own = (head.picks >= self._own.start) & (head.picks < self._own.stop)
            is_bad = (head.picks < 0) | (head.picks >= self.classes)  # which the kernel refuses
            own = own._replace(picks=(head.picks - self._first).where(is_own, head.picks * is_bad))
        needed = ["max", "log_sum", *wanted, *["weight_sum"] * (head.weights is not None)]
        needed += _TEACHER.split() * (head.teacher_x is not None)
        tables, argmax = self._tables(own, " ".join(dict.fromkeys(needed)), finds_argmax)

        p, log_sum = _log_masses(tables["max"], tables["log_sum"], head.scale)
        if head.teacher_x is not None:
            q, _ = _log_masses(tables["teacher_max"], tables["teacher_log_sum"], head.scale)
        if head.share is not None:
            m = torch.logaddexp(p + (-head.share).log1p(), q + head.share.log())
        counts = p.new_full((1,), self._own.stop - self._own.start)
        formulas: dict[str, Callable[[Tensor], Tensor]] = {
            "max": lambda each: each.amax(0),
            "log_sum": lambda each: log_sum,
            "entropy": lambda each: expectation(p, each - p, 0),
            "log_prob": lambda each: (each + p).where(self._from_every_rank(is_own[0]), 0).sum(0),
            "sum_log_probs": lambda each: (each + p * self._from_every_rank(counts)).sum(0),
            "weighted_log_probs": lambda each: (each + p * tables["weight_sum"]).sum(0),
            "kl": lambda each: expectation(q, each + q - p, 0),
            "reverse_kl": lambda each: expectation(p, each + p - q, 0),
            "mixture_kl": lambda each: expectation(p, each + p - m, 0),
            "teacher_mixture_kl": lambda each: expectation(q, each + q - m, 0),
        }
        table = torch.stack([formulas[name](tables[name]) for name in wanted])
        if finds_argmax:
            winner = tables["max"].argmax(0, keepdim=True)
            argmax = self._from_every_rank(argmax + self._first).gather(0, winner)[0]
        return table if head.live is None else table.where(head.live, 0), argmax


def shards_of(args: Sequence[Any]) -> tuple[Shards, list[Any]]:
    """`args` begin with the input and the weight. They come back with every tensor a DTensor."""
    args = sharding.as_dtensors(args)
    return Shards(*args[:2]), args


def on_one_rank(head: Head, names: str, finds_argmax: bool) -> tuple[Tensor, Tensor]:
    return linear_stats.op(*head, names, finds_argmax)


def by_reference(head: Head, names: str, finds_argmax: bool) -> tuple[Tensor, Tensor]:
    return linear_stats.reference(*head, names, finds_argmax)
