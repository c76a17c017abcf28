"""The Inductor rules of fastops. Internal: switch them with `fastops.enable` and `disable`.

This module imports nothing of Inductor, so that the rules can be named before any compile.
"""

import warnings
from typing import NamedTuple

# Each rule's name, and the module whose `REWRITES` holds it, in the order of applying.
RULES = {
    "linear_cross_entropy": "loss",
    "cross_entropy": "loss",
    "log_of_softmax": "log_of_softmax",
    "gather_scatter": "index",
    "index_add": "index",
    "log_softmax": "softmax",
    "softmax": "softmax",
    "logsumexp": "softmax",
    "normalize": "norm",
    "p_norm": "norm",
    "bias_grad": "bias",  # last, or it would take the sums of the others
}

# An `ignore_index` that ignores nothing. The operators use it too.
NO_INDEX = -(2**62)


class Settings(NamedTuple):
    enabled: tuple[str, ...]
    forced: tuple[str, ...]
    has_subclass: bool = False  # an input is of a subclass that torch will not hand to our kernels


_warned: set[str] = set()


def warn_once(problem: str, error: Exception) -> None:
    if problem not in _warned:
        _warned.add(problem)
        warnings.warn(f"fastops: {problem} ({error!r})", RuntimeWarning, stacklevel=2)
