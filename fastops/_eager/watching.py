"""Records what eager mode makes of each call, for `fastops.explain`."""

import contextlib
import traceback
from pathlib import Path

import torch
from torch import Tensor

from inductor_patterns.core.reasons import Reason
from inductor_patterns.core.report import Decision
from inductor_patterns.core.sources import is_library

from .. import _compat
from . import offers
from .takeover import Takeover

_OWN = tuple(f"{Path(file).parents[up]}/" for file, up in ((__file__, 1), (torch.__file__, 0)))


def _source() -> tuple[str | None, int | None]:
    """The innermost frame of the user's own, or else of another library's."""
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
    others = [place for place in places if not place[0].startswith(_OWN)]
    own = [place for place in others if not is_library(place[0])]
    return next(iter(own or others), (None, None))


def watching(decisions: list[Decision]) -> contextlib.AbstractContextManager[None]:
    def note(takeover: Takeover, x: Tensor, reason: Reason | None) -> None:
        is_backward = _compat.is_in_backward()
        place = (None, None) if is_backward else _source()
        why, advice = reason or (None, None)
        outcome = reason is None, why, advice, None, "backward" if is_backward else "forward"
        match = takeover.switch, takeover.name, tuple(x.shape), x.dtype
        decisions.append(Decision._make((*place, *match, *outcome)))

    return offers.observed(note)
