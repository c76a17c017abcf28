"""Compiles every Triton kernel for a GPU that is absent, by launching it on CPU tensors.

Run as a module on a compute capability, such as 89, it describes each binary in JSON.
"""

import contextlib
import json
import re
import sys
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver, jit

from fastops import _compat
from fastops._ops.loss import chunks
from fastops._ops.loss.stats import Numbers
from fastops._triton import launcher, scale
from fastops._triton.logits import head as own_head
from fastops._triton.ops import bias, index, loss, norm, softmax

f32, bf16, f16 = torch.float32, torch.bfloat16, torch.float16


def floats(*shape, dtype=f32):
    return torch.empty(shape, dtype=dtype)


def ints(*shape):
    return torch.empty(shape, dtype=torch.int64)


def segments(x, dim, rows, edges=None, reduce="sum"):
    """With `edges`, of gathered and weighted slices."""
    messages = [x], [], "edge 0"
    if edges:
        weight = floats(edges, 1).expand(-1, x.size(1))
        messages = [x, weight], [ints(edges + 1)[1:]], "gather 0 0;edge 1;mul 0 1"
    csr = ints(rows + 1), ints(edges or x.size(dim))
    index.segment_reduce(*messages, dim, *csr, reduce, x.dtype, None)


def every_instruction(nodes, edges):
    x, heads = floats(nodes, 4, 32, dtype=bf16), floats(edges, 4, 1).expand(-1, -1, 32)
    lines = ["wrap 0 0", "gather 1 1", "edge 2", "shared 3", "edge 4", "const 0.5", "where 4 3 5"]
    for op in ("abs", "exp", "log", "sqrt", "tanh", "float16", "bfloat16"):
        lines.append(f"{op} {len(lines) - 1}")
    for i, op in enumerate(("lt", "le", "eq", "add", "sub", "mul", "div", "max", "min")):
        lines.append(f"{op} {len(lines) - 1} {i % 3}")
    operands = [x, x, heads, x[:1], floats(edges, 128, dtype=torch.bool)]
    return operands, [ints(edges), ints(edges).int()], ";".join(lines), 0


def cross_entropy(x, smoothing=0.0):
    targets = ints(x.numel() // x.size(1)), floats(x.size(1)), -100, smoothing, 1.0
    _, stats = loss.cross_entropy_stats(x, 1, *targets)
    loss.cross_entropy_backward(x, 1, *targets, stats, floats(stats.size(1)), floats(1))


def logits(x, names, grad_names, cap=0.0, reduces=True):
    rows, numbers = len(x), (1.0, cap, 1.0, cap, 1.0, 0.5, 0.5)
    stats, grads = (floats(len(text.split()), rows) for text in (names, grad_names))
    live, labels = floats(rows, dtype=torch.bool), ints(1, rows)
    common = x, x, x.size(1), numbers, floats(4), floats(rows), live
    wanted = names, labels, stats, ints(rows), reduces
    loss.logit_pass_(*common, *wanted, grad_names, grads, labels, x, True)


def head(width, names, needs_grad, rows=1024, sum_dtype=bf16):
    """On Hopper alone. Without `names`, the statistics are known."""
    x, labels = floats(rows, width, dtype=bf16), ints(1, rows)
    grad_names = "log_prob" if names else "log_prob entropy log_sum"
    of_gradient = floats(len(grad_names.split()), rows), labels, floats(4, rows)
    given = chunks._Rows(x, None, None, floats(rows, dtype=torch.bool), labels, *of_gradient)
    layers = [floats(5001, width, dtype=bf16), floats(5001, dtype=bf16)], []
    request = chunks._Request(Numbers(), None, names, False, grad_names, needs_grad)
    results = floats(len(names.split()), rows), ints(0)
    with mock.patch.object(
        own_head.index, "index_to_csr", lambda i, n, *_: (ints(n + 1), torch.arange(len(i)))
    ):
        own_head.run(given, layers, request, chunks._Plan(512, sum_dtype), *results)


HOPPER_CALLS = {
    "matmuls, exps": lambda: head(896, "log_prob", [True, True, False]),
    "matmuls, exps alone": lambda: head(768, "log_prob", [False] * 3),
    "matmuls, logits": lambda: head(2048, "log_prob entropy", [True] * 3),
    "matmuls, gradient": lambda: head(896, "", [True, True, False]),
    "matmuls, many chunks": lambda: [
        head(n, "log_prob", [False, True, False], sum_dtype=f32) for n in (896, 1024)
    ],
}

_OF_TEACHER = "log_prob entropy sum_log_probs soft_entropy kl reverse_kl mixture_kl"


CALLS = {
    "softmax, split": lambda: softmax.softmax(floats(8, 128256), 1, f32, 1.0),
    "log_softmax, peeled": lambda: softmax.log_softmax(floats(512, 2001, dtype=bf16), 1, bf16, 1.0),
    "softmax_backward, short": lambda: softmax.softmax_backward(
        x := floats(999, 6), x, 1, f32, 1.0
    ),
    "logsumexp, float16": lambda: softmax.logsumexp(floats(64, 4096, dtype=f16), 0, f16),
    "sum, streamed": lambda: bias.sum(floats(65536, 768), 0, f32),
    "bias_add": lambda: bias.bias_add(floats(512, 768, dtype=bf16), floats(768, dtype=bf16)),
    "p_norm": lambda: norm.p_norm(floats(512, 65536), 1, f32, 2.0),
    "cross entropy, 2 classes": lambda: cross_entropy(floats(4096, 2), 0.1),
    "logits, a teacher": lambda: logits(floats(9, 4099, dtype=bf16), *[_OF_TEACHER] * 2, 30.0),
    "logits, weights": lambda: logits(floats(9, 50000), *["log_prob weighted_log_probs"] * 2),
    "logits, gradient": lambda: logits(floats(9, 512), "max log_sum", "log_prob", reduces=False),
    "scaled rows": lambda: scale.scale_rows_(floats(512, 50257, dtype=bf16), floats(512, 1)),
    "short sort": lambda: index.index_to_csr(ints(16384), 10**6, False, None),
    "long sort": lambda: index.index_to_csr(ints(70000), 999, True, -1),
    "segments": lambda: segments(floats(20000, 128), 0, 20000, 200000),
    "segments, sparse": lambda: segments(floats(4096, 768, dtype=bf16), 0, 50257),
    "segments, any program": lambda: index.segment_reduce(
        *every_instruction(20000, 200000), ints(20001), ints(200000), "max", bf16, None
    ),
    "segments of vectors": lambda: index.segment_reduce(
        [floats(9999), floats(99)],
        [],
        "edge 0;row 1;eq 0 1",
        0,
        ints(100),
        ints(9999),
        "sum",
        f32,
        None,
    ),
    "edge_map": lambda: index.edge_map(*every_instruction(20000, 200000), f32, torch.bool),
    "edge_dot": lambda: index.edge_dot(x := floats(99, 4, 32), i := ints(999), x, i),
}


@contextlib.contextmanager
def pretending(capability, launches):
    """Nothing runs. Each trip through Triton's JIT adds the compiled kernel to `launches`."""
    target = GPUTarget("cuda", capability, 32)
    fake = mock.Mock(get_current_device=lambda: capability, get_current_target=lambda: target)
    run = jit.JITFunction.run

    def compile_only(kernel, *args, **options):
        launches.append(run(kernel, *args, **options | {"warmup": True}))
        return mock.Mock()

    with (
        mock.patch.object(driver, "_active", fake),
        mock.patch.object(jit.JITFunction, "run", compile_only),
        mock.patch.object(
            launcher, "hardware", return_value=launcher.Hardware(80, capability >= 90)
        ),
        mock.patch.object(torch.Tensor, "get_device", return_value=capability),
        mock.patch.object(torch.cuda, "device", return_value=contextlib.nullcontext()),
        mock.patch.multiple(
            launcher._compat, current_raw_stream=lambda _: 0, current_cuda_device=lambda: capability
        ),
    ):
        yield


def describe(kernel):
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "float64": len(re.findall(r"\b(?:add|sub|mul|fma|div|rcp)(?:\.\w+)*\.f64\b", ptx)),
        "can_replay": _compat.describe_triton_kernel(kernel) is not None,
        "waits": "griddepcontrol" in ptx,
    }


if __name__ == "__main__":
    found = {}
    for name, call in (HOPPER_CALLS if sys.argv[1] == "90" else CALLS).items():
        with pretending(int(sys.argv[1]), launches := []):
            call()
        found[name] = [*map(describe, launches)]
    print(json.dumps(found))
