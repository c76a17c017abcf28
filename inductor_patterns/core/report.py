"""Reports what the rules made of each match, to the log and to `fastops.explain`."""

import contextlib
import logging
import os
import re
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

import torch

_log = logging.getLogger("fastops")
_collected: ContextVar[list["Decision"] | None] = ContextVar("decisions", default=None)
_warned: set[str] = set()

_FRAME = re.compile(r'File "(.+)", line (\d+), in ')
_FASTOPS = Path(__file__).parents[2] / "fastops"
_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, _FASTOPS))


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

    def cells(self) -> tuple[str, str, str, str, str]:
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape)
        return (
            f"{Path(self.file).name}:{self.line}" if self.file else "?",
            self.match,
            "fired" if self.fired else "declined",
            f"{self.dtype}[{sizes}]".removeprefix("torch.") if self.dtype else "?",
            "" if self.fired else f"{self.reason}: {self.advice}",
        )

    def __str__(self) -> str:
        return "{}: {} {} on {}: {}".format(*self.cells()).removesuffix(": ")


def locate(stack_trace: str | None) -> tuple[str | None, int | None]:
    """The innermost frame outside torch. A model of torch's own modules may have none."""
    frames = [(file, int(line)) for file, line in _FRAME.findall(stack_trace or "")]
    frames = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)] or frames
    return frames[-1] if frames else (None, None)


def add(decision: Decision) -> None:
    _log.info("%s", decision)
    if (collected := _collected.get()) is not None:
        collected.append(decision)


@contextlib.contextmanager
def collecting(into: list[Decision]) -> Iterator[None]:
    token = _collected.set(into)
    try:
        yield
    finally:
        _collected.reset(token)


def is_wanted() -> bool:
    """The logger's own level must ask: many programs set the root's to INFO for other reasons."""
    return _collected.get() is not None or logging.NOTSET < _log.level <= logging.INFO


def warn_once(problem: str, error: Exception) -> None:
    if problem not in _warned:
        _warned.add(problem)
        warnings.warn(f"fastops: {problem} ({error!r})", RuntimeWarning, stacklevel=2)
