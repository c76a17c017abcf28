"""Scores text with distilgpt2, whose log-probabilities are written as log(softmax(logits)).

python examples/perplexity.py ["text to score"]
"""

import logging
import math
import sys

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForCausalLM, AutoTokenizer

import fastops  # noqa: F401 - the import is all it takes

MODEL = "distilbert/distilgpt2"
# The opening of Lincoln's Gettysburg Address.
TEXT = (
    "Four score and seven years ago our fathers brought forth on this continent, a new nation, "
    "conceived in Liberty, and dedicated to the proposition that all men are created equal. Now we "
    "are engaged in a great civil war, testing whether that nation, or any nation so conceived and "
    "so dedicated, can long endure. We are met on a great battle-field of that war. We have come "
    "to dedicate a portion of that field, as a final resting place for those who here gave their "
    "lives that that nation might live. It is altogether fitting and proper that we should do this."
)


def log_probabilities(logits: Tensor) -> Tensor:
    return torch.log(torch.softmax(logits, -1))


def perplexity(log_probs: Tensor, tokens: Tensor) -> float:
    return math.exp(-log_probs[:-1].gather(1, tokens[1:, None]).double().mean().item())


@torch.no_grad()
def main(text: str) -> None:
    logging.basicConfig(stream=sys.stdout, format="%(name)s: %(message)s")
    logging.getLogger("fastops").setLevel(logging.INFO)

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer(text, truncation=True).input_ids)
    if len(tokens) < 2:
        sys.exit("The text must have at least two tokens.")
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    logits = model(tokens[None]).logits[0]

    compiled = torch.compile(log_probabilities)
    compiled(logits)
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as recording:
        ours = perplexity(compiled(logits), tokens)
    if not any(event.name.startswith("fastops::") for event in recording.events()):
        sys.exit("No fastops kernel ran.")

    exact = perplexity(model.double()(tokens[None]).logits[0].log_softmax(-1), tokens)
    print(f"perplexity of {len(tokens)} tokens")
    print(f"  fastops: {ours:.6f}")
    print(f"  float64: {exact:.6f}")
    print(f"  relative difference: {abs(ours / exact - 1):.1e}")
    if not math.isclose(ours, exact, rel_tol=1e-4):
        sys.exit("The perplexities differ by more than 1e-4.")


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]) or TEXT)
