"""Folds tensors of one shape into `(outer, n, inner)` by their strides."""

from collections.abc import Sequence
from typing import NamedTuple


class Strides(NamedTuple):
    outer: int
    axis: int
    inner: int


class Layout(NamedTuple):
    """`outer * inner` independent lanes of `n` elements, and each operand's way through them."""

    outer: int
    n: int
    inner: int
    strides: tuple[Strides, ...]

    @property
    def lanes(self) -> int:
        return self.outer * self.inner

    @property
    def is_rows(self) -> bool:
        """Whether memory runs along the axis, and not across lanes."""
        return all(s.axis == 1 for s in self.strides)

    @property
    def is_columns(self) -> bool:
        return not self.is_rows and all(s.inner == 1 for s in self.strides)

    def joined(self, rows: int) -> "Layout":
        """Dense columns, seen with that many rows side by side."""
        strides = tuple(s._replace(axis=s.axis * rows) for s in self.strides)
        return Layout(self.outer, self.n // rows, self.inner * rows, strides)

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
    # A lone batch axis is the outer one of rows, and the inner one of columns.
    is_rows = all(step == 1 for step in axis_steps)
    (outer, outer_steps), (inner, inner_steps) = merged + unit if is_rows else unit + merged
    return Layout(outer, n, inner, tuple(map(Strides, outer_steps, axis_steps, inner_steps)))
