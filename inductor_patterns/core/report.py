"""Reports what the rules made of each match, to the log and to `fastops.explain`."""

import contextlib
import functools
import logging
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

import torch

_log = logging.getLogger("fastops")
_collected: ContextVar[list["Decision"] | None] = ContextVar("decisions", default=None)
_held: ContextVar[list["Decision"] | None] = ContextVar("held", default=None)
_warned: set[str] = set()


class Decision(NamedTuple):
    file: str | None
    line: int | None
    rule: str  # as `fastops.disable` takes it
    match: str  # which of the rule's patterns, such as its backward
    shape: tuple[int | None, ...]  # of the largest operand; None where data decide
    dtype: torch.dtype | None
    fired: bool
    reason: str | None = None
    advice: str | None = None
    module: str | None = None  # as `named_modules` gives it
    direction: str = "forward"  # or "backward"

    @property
    def source(self) -> str:
        return f"{Path(self.file).name}:{self.line}" if self.file else "?"

    @property
    def tensor(self) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"{self.dtype}[{sizes}]".removeprefix("torch.") if self.dtype else "?"

    @property
    def outcome(self) -> str:
        return "fired" if self.fired else "declined"

    def __str__(self) -> str:
        place = f"{self.source} ({self.module})" if self.module else self.source
        line = f"{place}: {self.match} {self.outcome} on {self.tensor} in the {self.direction}"
        return line if self.fired else f"{line}: {self.reason}: {self.advice}"


def add(decision: Decision) -> None:
    if (held := _held.get()) is not None:
        return held.append(decision)
    _log.info("%s", decision)
    if (collected := _collected.get()) is not None:
        collected.append(decision)


@contextlib.contextmanager
def _setting(variable: ContextVar[list[Decision] | None], to: list[Decision]) -> Iterator[None]:
    token = variable.set(to)
    try:
        yield
    finally:
        variable.reset(token)


collecting = functools.partial(_setting, _collected)
# For an attempt that may be thrown away.
holding_back = functools.partial(_setting, _held)


def is_wanted() -> bool:
    """The logger's own level must ask: many programs set the root's to INFO for other reasons."""
    return _collected.get() is not None or logging.NOTSET < _log.level <= logging.INFO


def warn_once(problem: str, error: Exception) -> None:
    if problem not in _warned:
        _warned.add(problem)
        warnings.warn(f"fastops: {problem} ({error!r})", RuntimeWarning, stacklevel=2)
