"""Runs measurements in processes of their own, which compile side by side and time alone."""

import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

# Compiles, and returns the function that times.
Prepare = Callable[[], Callable[[], Any]]


def _work(prepare: Prepare, parent: Any) -> None:
    try:
        measure = prepare()
        torch.cuda.empty_cache()  # the others need the GPU's memory meanwhile
        parent.send(None)
        parent.recv()
        result = measure()
        torch.cuda.empty_cache()
        parent.send(result)
        parent.poll(None)  # ending a process is work, which must wait until all have been timed
    except Exception:
        traceback.print_exc()


def _ask(child: Any) -> Any:
    child.recv()
    child.send("your turn")
    return child.recv()


def keep_freed_memory(largest: int) -> None:
    """In the processes of the first `run`, malloc then reuses blocks up to that size unfaulted."""
    os.environ |= {"MALLOC_MMAP_THRESHOLD_": str(largest), "MALLOC_TRIM_THRESHOLD_": str(4 << 30)}


def run(tasks: Sequence[Prepare], jobs: int) -> Iterator[Any]:
    """Each task's result, or None if it failed. A CUDA error so ends only one of them."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fastops"])  # unlike some libraries, it does not start CUDA
    for first in range(0, len(tasks), jobs):
        children = []
        for task in tasks[first : first + jobs]:
            ours, theirs = context.Pipe()
            process = context.Process(target=_work, args=(task, theirs))
            process.start()
            theirs.close()
            children.append((process, ours))
        for _, child in children:
            child.poll(None)
        for number, (_, child) in enumerate(children, first + 1):
            print(f"[{number}/{len(tasks)}]", file=sys.stderr, flush=True)
            try:
                yield _ask(child)
            except EOFError:
                yield None
        for _, child in children:
            child.close()
        for process, _ in children:
            process.join()
