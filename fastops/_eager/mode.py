"""`fastops.eager`, which turns eager mode on and off."""

import os

from .._compile import switches

_is_on = _has_been_on = False


def is_on() -> bool:
    return _is_on


def _turn(on: bool) -> None:
    global _is_on, _has_been_on
    if on != _is_on:
        from . import offers  # which imports Dynamo

        offers.open_gates() if on else offers.close_gates()
        _is_on, _has_been_on = on, True


def refresh() -> None:
    """After a change to what the gates follow."""
    if _has_been_on:
        from . import offers

        offers.forget()
        if _is_on:
            offers.open_gates()


class Restorer:
    """As a context manager, it leaves the mode as it was before."""

    def __init__(self, was_on: bool) -> None:
        self._was_on = was_on

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        _turn(self._was_on)


def eager(enabled: bool = True) -> Restorer:
    """Has fastops take over calls of torch's own ops, without `torch.compile`, where that pays.

    It acts at once and on all threads, so call it while no other thread runs torch. The first use
    with each version of torch compiles a small library, which takes about 20 seconds.

    Args:
        enabled: False gives every op back to torch.

    Returns:
        A context manager, which at its end puts back the earlier state.

    Raises:
        RuntimeError if there is no C++20 compiler for that library.

    >>> with fastops.eager():
    ...     torch.zeros(8, 4096, 64).softmax(1).sum().item()
    512.0
    """
    was_on = _is_on
    _turn(bool(enabled))
    return Restorer(was_on)


def follow_environment() -> None:
    setting = os.environ.get("FASTOPS_EAGER", "").strip()
    if setting not in ("", "0", "1"):
        raise ValueError(f"FASTOPS_EAGER must be 0 or 1, but is {setting!r}")
    _turn(setting == "1")


switches.listeners.append(refresh)
