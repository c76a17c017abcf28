"""Folds tensors of one shape into `outer * inner` rows of `n` elements, by their strides.

A row is one line along the reduced axis, wherever it lies in memory.
"""

from collections.abc import Sequence
from typing import NamedTuple


class Strides(NamedTuple):
    outer: int
    axis: int
    inner: int


class Layout(NamedTuple):
    outer: int
    n: int
    inner: int
    strides: tuple[Strides, ...]

    @property
    def rows(self) -> int:
        return self.outer * self.inner

    @property
    def has_contiguous_rows(self) -> bool:
        return all(s.axis == 1 for s in self.strides)

    @property
    def has_adjacent_rows(self) -> bool:
        """Whether they are strided, with neighbouring rows side by side in memory."""
        return not self.has_contiguous_rows and all(s.inner == 1 for s in self.strides)

    def joined(self, steps: int) -> "Layout":
        """Dense adjacent rows, with that many steps of the axis seen as one wide step."""
        strides = tuple(s._replace(axis=s.axis * steps) for s in self.strides)
        return Layout(self.outer, self.n // steps, self.inner * steps, strides)

    @property
    def extent(self) -> int:
        """A bound on every element offset."""
        return max(
            self.outer * s.outer + self.n * s.axis + self.inner * s.inner for s in self.strides
        )


def merge_axes(
    shape: Sequence[int], strides: Sequence[Sequence[int]], skip: int | None = None
) -> list[tuple[int, list[int]]]:
    """Merges neighbouring axes where every operand allows. Gives each one's size and steps."""
    merged: list[tuple[int, list[int]]] = []
    for axis, size in enumerate(shape):
        if axis == skip or size == 1:
            continue
        steps = [s[axis] for s in strides]
        if merged and merged[-1][1] == [step * size for step in steps]:
            size *= merged.pop()[0]
        merged.append((size, steps))
    return merged


def fold(shape: Sequence[int], dim: int, strides: Sequence[Sequence[int]]) -> Layout | None:
    """Returns None unless the axes other than `dim` merge into two, in every operand alike."""
    merged = merge_axes(shape, strides, skip=dim)
    if len(merged) > 2:
        return None

    n = shape[dim] if shape else 1
    axis_steps = [s[dim] if n > 1 else 1 for s in strides]
    unit = [(1, [0] * len(strides))] * (2 - len(merged))
    # A lone batch axis is the outer one of contiguous rows, and the inner one of strided ones.
    is_contiguous = all(step == 1 for step in axis_steps)
    (outer, outer_steps), (inner, inner_steps) = merged + unit if is_contiguous else unit + merged
    return Layout(outer, n, inner, tuple(map(Strides, outer_steps, axis_steps, inner_steps)))
