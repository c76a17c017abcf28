"""The switches that say which rules later compiles apply."""

import contextlib
import os
from collections.abc import Iterator, Sequence

from inductor_patterns import Settings
from inductor_patterns.rules import RULE_NAMES

_enabled = set(RULE_NAMES)
_forced: set[str] = set()


def _resolve(names: Sequence[str], source: str) -> set[str]:
    for name in names:
        if not isinstance(name, str):
            raise TypeError(
                f"{source}: each rule's name is an argument of its own, as in {source}(*names), "
                f"but one argument is {name!r}"
            )
        if name != "all" and name not in RULE_NAMES:
            raise ValueError(
                f"{source}: unknown rule {name!r}; the rules are {', '.join(RULE_NAMES)}"
            )
    return set(RULE_NAMES if "all" in names else names)


def enable(*rules: str, force: bool = False) -> None:
    """Switches the named rules on for later compiles; with no name, all of them.

    Args:
        rules: Names, such as "softmax". `python -m fastops info` lists them.
        force: Whether they rewrite every valid match, even where that is slower. That is for tests.

    Raises:
        ValueError for an unknown name, and TypeError for one that is no string.

    >>> fastops.enable("softmax", "logsumexp")
    """
    names = _resolve(rules or ["all"], "fastops.enable")
    _enabled.update(names)
    (_forced.update if force else _forced.difference_update)(names)


def disable(*rules: str) -> None:
    """Switches the named rules off for later compiles; with no name, all of them.

    Args:
        rules: Names, as for `enable`. Call `torch.compiler.reset()` to drop code compiled earlier.

    Raises:
        ValueError for an unknown name, and TypeError for one that is no string.

    >>> fastops.disable("index_add")
    """
    _enabled.difference_update(_resolve(rules or ["all"], "fastops.disable"))


@contextlib.contextmanager
def all_disabled() -> Iterator[None]:
    before = set(_enabled)
    disable()
    try:
        yield
    finally:
        _enabled.update(before)


def settings() -> Settings:
    enabled = tuple(name for name in RULE_NAMES if name in _enabled)
    return Settings(enabled, tuple(name for name in enabled if name in _forced))


def _from_environment(variable: str) -> set[str]:
    return _resolve(os.environ.get(variable, "").replace(",", " ").split(), variable)


_enabled -= _from_environment("FASTOPS_DISABLE")
_forced |= _from_environment("FASTOPS_FORCE")
