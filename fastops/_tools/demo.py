"""`python -m fastops`: one plain PyTorch model, compiled with and without the rules."""

import logging
import sys

import torch
from torch import Tensor, nn

from . import timing
from .info import device_name
from .profiling import compile_variant, kernels_run

_VOCABULARY, _WIDTH = 50257, 64


class _NextToken(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_VOCABULARY, _WIDTH)
        self.head = nn.Linear(_WIDTH, _VOCABULARY, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        logits = self.head(torch.tanh(self.embedding(tokens)))
        return torch.log(torch.softmax(logits, -1))


@torch.no_grad()
def run() -> None:
    gpu = torch.cuda.is_available()
    device = "cuda" if gpu else "cpu"
    torch.manual_seed(0)
    model = _NextToken().to(device)
    tokens = torch.randint(_VOCABULARY, (4096 if gpu else 128,), device=device)
    print(f"Compiling log(softmax(head(embedding))) for {len(tokens)} tokens", end=" ")
    print(f"on {device_name(device)}, with and without fastops.")

    log = logging.getLogger("fastops")
    log.setLevel(logging.INFO)
    log.addHandler(logging.StreamHandler(sys.stdout))
    stock, ours = (compile_variant(lambda tokens: model(tokens), rules) for rules in (False, True))
    print("\nRules:")
    results = {"stock": stock(tokens), "fastops": ours(tokens)}
    kernels = kernels_run(ours, tokens)
    if kernels_run(stock, tokens) or not kernels:
        sys.exit("Expected a fastops kernel in one variant only. Is FASTOPS_DISABLE set?")
    print(f"Kernels in the compiled graph: {', '.join(kernels)}")

    times = timing.wall_times(
        {"stock": [lambda: stock(tokens)], "fastops": [lambda: ours(tokens)]}, wait=gpu
    )
    expected = model.double()(tokens)
    print(f"\n{'':22}{'time':>10}{'largest error against float64':>32}")
    for name, result in results.items():
        error = (result - expected).abs().max().item()
        print(f"{'torch.compile, ' + name:22}{times[name] / 1e3:>7.2f} ms{error:>32.1e}")
    torch.testing.assert_close(results["fastops"], expected.float())
    print(f"\nThe result is right, and {times['stock'] / times['fastops']:.2f}x as fast.")
