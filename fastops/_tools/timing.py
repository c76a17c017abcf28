"""Times the variants of a program, as medians in microseconds.

They take turns, so that a drifting machine treats them alike.
"""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

Calls = Sequence[Callable[[], Any]]  # one variant, on each of several sets of inputs
Rounds = dict[str, list[float]]  # for each variant, the median of each of its turns
Switch = Callable[[str], object]  # readies the process for a variant's turn, and is not timed

_ROUNDS = 9
_SECONDS_PER_TURN = 0.02
# The first calls of a turn find the caches full of the last variant's data, or of the switch's.
_COLD_CALLS = 2


def _take_turns(
    turns: Mapping[str, Callable[[], list[float]]],
    switch: Switch | None = None,
    count: int = _ROUNDS,
) -> Rounds:
    rounds: Rounds = {name: [] for name in turns}
    for _ in range(count):
        for name, turn in turns.items():
            if switch:
                switch(name)
            rounds[name].append(statistics.median(turn()))
    return rounds


def medians(rounds: Rounds) -> dict[str, float]:
    return {name: statistics.median(times) for name, times in rounds.items()}


def wall_times(
    variants: Mapping[str, Calls], wait: bool = False, switch: Switch | None = None
) -> dict[str, float]:
    return medians(wall_rounds(variants, wait, switch=switch))


def wall_rounds(
    variants: Mapping[str, Calls],
    wait: bool = False,
    calls_per_turn: int | None = None,
    switch: Switch | None = None,
) -> Rounds:
    """Each call by the host's clock, with its allocations. `wait` includes the GPU's work."""

    def timed(call: Callable[[], Any]) -> float:
        start = time.perf_counter()
        call()
        if wait:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6

    def turn(call: Callable[[], Any]) -> Callable[[], list[float]]:
        if calls_per_turn:
            return lambda: [timed(call) for _ in range(calls_per_turn)]
        # Calls this long neither find a cache warm nor need many samples.
        if min(timed(call), timed(call)) > 3 * _SECONDS_PER_TURN * 1e6:
            # A switch allocates, and for some calls after it malloc maps fresh pages.
            return lambda: [timed(call) for _ in range(1 + 3 * bool(switch))][-1:]
        # The allocator needs some calls to settle on memory that is already mapped.
        settled = min(timed(call) for _ in range(10))
        count = min(max(3, math.ceil(_SECONDS_PER_TURN * 1e6 / settled)), 1000)
        return lambda: [timed(call) for _ in range(_COLD_CALLS + count)][_COLD_CALLS:]

    return _take_turns({name: turn(calls[0]) for name, calls in variants.items()}, switch)


def queued_times(
    variants: Mapping[str, Callable[[], Any]], calls: int, switch: Switch | None = None
) -> dict[str, float]:
    """Several calls on a GPU for one wait. As in training, the host may run ahead."""

    def repeated(call: Callable[[], Any]) -> Calls:
        def turn() -> None:
            for _ in range(calls):
                call()

        return [turn]

    def settle(name: str) -> None:
        if switch:
            switch(name)
            for _ in range(_COLD_CALLS):
                variants[name]()
            torch.cuda.synchronize()

    rounds = wall_rounds({name: repeated(call) for name, call in variants.items()}, True, 1, settle)
    return {name: time / calls for name, time in medians(rounds).items()}


def device_times(variants: Mapping[str, Calls], rounds: int = _ROUNDS) -> dict[str, float]:
    """Each variant as one CUDA graph over all its inputs, so that no launch cost is counted."""

    def turn(calls: Calls) -> Callable[[], list[float]]:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            calls[0]()
        with torch.cuda.graph(graph, stream=stream):
            # Holding the results gives each call an output of its own.
            results = [call() for call in calls]
        del results

        def replay() -> list[float]:
            events = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
            for event in events:
                graph.replay()
                event.record()
            torch.cuda.synchronize()
            return [a.elapsed_time(b) * 1e3 / len(calls) for a, b in itertools.pairwise(events)]

        return replay

    turns = {name: turn(calls) for name, calls in variants.items()}
    return medians(_take_turns(turns, count=rounds))


def busy_time(call: Callable[[], Any], calls: int = 5) -> float:
    """How long the GPU works on a call that no CUDA graph can hold. Overlaps count once."""
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as recording:
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
    spans = [e.time_range for e in recording.events() if e.device_type == DeviceType.CUDA]
    busy, until = 0.0, -math.inf
    for span in sorted(spans, key=lambda span: span.start):
        busy += max(span.end - max(span.start, until), 0)
        until = max(until, span.end)
    return busy / calls
