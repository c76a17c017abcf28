"""Whole programs, written as their users write them. A file holds those of one field."""

import importlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from .. import workers
from ..measure import Result
from .program import PROGRAMS, Program

# They import PyTorch Geometric and transformers, which the rest of the benchmark can do without.
_FIELDS = [
    f"{__name__}.{name}"
    for name in ("graphs", "heads", "language", "vision", "recommenders", "others")
]


def load() -> dict[str, Program]:
    for module in _FIELDS:
        importlib.import_module(module)
    return PROGRAMS


def _prepare(name: str, device: str, is_cold: bool, is_eager: bool) -> Callable[[], Result]:
    from .variants import EagerVariants, Variants

    return (EagerVariants if is_eager else Variants)(load()[name], device, is_cold).measure


def measure(
    names: Sequence[str], device: str, jobs: int, is_cold: bool, is_eager: bool = False
) -> Iterator[Result | None]:
    """None for a program that failed. If `is_cold`, each compiles with empty caches."""
    if is_eager:
        # Or the heap's layout decides how many pages fault, and equal code reads 0.7 to 1.2.
        workers.keep_freed_memory(1 << 30)
    tasks = [partial(_prepare, name, device, is_cold, is_eager) for name in names]
    return workers.run(tasks, jobs)
