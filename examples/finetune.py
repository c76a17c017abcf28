"""Fine-tunes distilgpt2 on Python's reference manual, without and with `fastops.fuse_head`.

It uses the Trainer, with LoRA and gradient checkpointing. `--bf16` is slow on most CPUs.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics
from typing import NamedTuple

import peft
import torch
import transformers
from torch.profiler import ProfilerActivity, profile

import fastops

MODEL, LENGTH = "distilbert/distilgpt2", 128


class Run(NamedTuple):
    losses: list[float]
    seconds: float  # for a step
    peak_mib: int  # of the GPU, or else of the whole process
    ran_fastops: bool


def train(options: argparse.Namespace, with_fastops: bool) -> Run:
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    text = tokenizer("\n".join(topics.values()), verbose=False)
    passages = torch.tensor(text.input_ids).unfold(0, LENGTH, LENGTH)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False)
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            use_cpu=not torch.cuda.is_available(),
            max_steps=options.steps,
            per_device_train_batch_size=options.batch,
            learning_rate=3e-3,
            bf16=options.bf16,
            gradient_checkpointing=True,
            logging_steps=1,
            save_strategy="no",
        )
        examples = [{"input_ids": row, "labels": row} for row in passages]
        model = peft.get_peft_model(model, adapters)
        trainer = transformers.Trainer(model, arguments, train_dataset=examples)
        if with_fastops:
            fastops.fuse_head(trainer)
        seconds = trainer.train().metrics["train_runtime"] / options.steps

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else peak
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as recording:
        model(input_ids=(tokens := passages[: options.batch].to(model.device)), labels=tokens)
    ran_fastops = any(event.name.startswith("fastops::") for event in recording.events())
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return Run(losses, seconds, peak >> 20, ran_fastops)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", type=int, nargs="?", default=10)
    parser.add_argument("--batch", type=int, default=8, help="passages in a step")
    parser.add_argument("--bf16", action="store_true")
    options, runs = parser.parse_args(), []
    for with_fastops in (False, True):  # each in a process of its own, for its peak memory
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            runs.append(process.submit(train, options, with_fastops).result())
    stock, ours = runs

    print(f"{'':16}{'stock':>10}{'fastops':>10}")
    for step, losses in enumerate(zip(stock.losses, ours.losses, strict=True), 1):
        print(f"{f'loss {step}':16}{losses[0]:10.5f}{losses[1]:10.5f}")
    print(f"{'seconds a step':16}{stock.seconds:10.2f}{ours.seconds:10.2f}")
    print(f"{'peak MiB':16}{stock.peak_mib:10}{ours.peak_mib:10}")
    if stock.ran_fastops or not ours.ran_fastops:
        sys.exit("The fastops kernels must run in the second training, and only there.")
    rtol = 2**-7 if options.bf16 else 1e-3
    torch.testing.assert_close(ours.losses, stock.losses, rtol=rtol, atol=0)


if __name__ == "__main__":
    main()
