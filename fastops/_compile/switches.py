"""The switches that say which rules later compiles apply, and what eager mode takes over."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence

from inductor_patterns import Settings
from inductor_patterns.rules import RULE_NAMES

# Inductor needs no help with a bias add, so only eager mode has that one.
NAMES = (*RULE_NAMES, "bias_add")

listeners: list[Callable[[], None]] = []  # each is called after a change
_enabled = set(NAMES)
_forced: set[str] = set()


def _resolve(names: Sequence[str], source: str) -> set[str]:
    for name in names:
        if not isinstance(name, str):
            raise TypeError(
                f"{source}: each rule's name is an argument of its own, as in {source}(*names), "
                f"but one argument is {name!r}"
            )
        if name != "all" and name not in NAMES:
            raise ValueError(f"{source}: unknown rule {name!r}; the rules are {', '.join(NAMES)}")
    return set(NAMES if "all" in names else names)


def _notify() -> None:
    for listener in listeners:
        listener()


def enable(*rules: str, force: bool = False) -> None:
    """Switches the named rules on, for later compiles and eager mode; with no name, all of them.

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
    _notify()


def disable(*rules: str) -> None:
    """Switches the named rules off, for later compiles and eager mode; with no name, all of them.

    Args:
        rules: Names, as for `enable`. Call `torch.compiler.reset()` to drop code compiled earlier.

    Raises:
        ValueError for an unknown name, and TypeError for one that is no string.

    >>> fastops.disable("index_add")
    """
    _enabled.difference_update(_resolve(rules or ["all"], "fastops.disable"))
    _notify()


@contextlib.contextmanager
def all_disabled() -> Iterator[None]:
    before = set(_enabled)
    disable()
    try:
        yield
    finally:
        _enabled.update(before)
        _notify()


def is_enabled(name: str) -> bool:
    return name in _enabled


def is_forced(name: str) -> bool:
    return name in _forced


def settings() -> Settings:
    enabled = tuple(name for name in RULE_NAMES if name in _enabled)
    return Settings(enabled, tuple(name for name in enabled if name in _forced))


def _from_environment(variable: str) -> set[str]:
    return _resolve(os.environ.get(variable, "").replace(",", " ").split(), variable)


_enabled -= _from_environment("FASTOPS_DISABLE")
_forced |= _from_environment("FASTOPS_FORCE")
