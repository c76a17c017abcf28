"""Fine-tunes distilgpt2 on Python's reference manual, on the CPU, without and with fastops.

python examples/finetune.py [steps]
"""

import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForCausalLM, AutoTokenizer

import fastops

MODEL = "distilbert/distilgpt2"
BATCH, LENGTH = 8, 128


class Run(NamedTuple):
    losses: list[float]
    seconds: float  # for a step
    peak_mib: int  # of the whole process
    ran_fastops: bool


def train(steps: int, with_fastops: bool) -> Run:
    if not with_fastops:
        fastops.disable()
    torch.manual_seed(0)
    text = AutoTokenizer.from_pretrained(MODEL)("\n".join(topics.values()), verbose=False)
    passages = torch.tensor(text.input_ids).unfold(0, LENGTH, LENGTH)
    model = AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False).eval()  # no dropout
    model.loss_function = model.loss_function  # or GPT-2 logs a warning, which breaks the graph
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    # It returns the loss alone, so nothing needs the logits.
    loss_of = torch.compile(lambda tokens: model(input_ids=tokens, labels=tokens).loss)

    losses, seconds = [], []
    for _ in range(steps):
        tokens = passages[torch.randint(len(passages), (BATCH,))]
        start = time.perf_counter()
        loss = loss_of(tokens)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())

    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as recording:
        loss_of(tokens)
    ran_fastops = any(event.name.startswith("fastops::") for event in recording.events())
    return Run(losses, statistics.median(seconds[1:]), peak_mib, ran_fastops)


def main(steps: int) -> None:
    if steps < 2:
        sys.exit("It takes at least two steps, since the first one compiles.")
    runs = []
    for with_fastops in (False, True):  # each in a process of its own, for its peak memory
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            runs.append(process.submit(train, steps, with_fastops).result())
    stock, ours = runs

    print(f"{'':16}{'stock':>10}{'fastops':>10}")
    for step, losses in enumerate(zip(stock.losses, ours.losses, strict=True), 1):
        print(f"{f'loss {step}':16}{losses[0]:10.5f}{losses[1]:10.5f}")
    print(f"{'seconds a step':16}{stock.seconds:10.2f}{ours.seconds:10.2f}")
    print(f"{'peak MiB':16}{stock.peak_mib:10}{ours.peak_mib:10}")
    if stock.ran_fastops or not ours.ran_fastops:
        sys.exit("The fastops kernels must run in the second training, and only there.")
    torch.testing.assert_close(ours.losses, stock.losses, rtol=1e-3, atol=0)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10)
