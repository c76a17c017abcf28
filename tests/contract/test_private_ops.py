"""A direct call of any registered op, with any one argument spoiled, raises or returns."""

import contextlib
import re

import pytest
import torch

import fastops  # noqa: F401

from ..conftest import needs_gpu
from ..helpers import run_python
from .ops import REDUCTIONS

ops = torch.ops.fastops


def _valid_calls(device):
    x, rows = torch.rand(4, 6, device=device) + 1, torch.ones(4, 1, device=device)
    index, wide = torch.tensor([0, 2, 2, 1], device=device), torch.float32
    cube, stats, vector = x.view(4, 2, 3), torch.ones(2, 4, device=device), rows[:, 0]
    targets = index, x[0], -100, 0.1, 1.0
    logits = x, x.cos(), 6, [1.0] * 7, vector, vector / 2, index > 0
    names, table = "log_prob mixture_kl", torch.ones(2, 4, device=device)
    grads = names, table, index[None]
    known, _ = ops._logit_stats(*logits, names, index[None], False, names)
    rowptr, perm = ops._index_to_csr(index, 3, False, None)
    program = "gather 0 0;edge 1;mul 0 1"
    return {
        "_softmax": (x, 1, wide, 1.0),
        "_log_softmax": (x, 1, wide, 1.0),
        "_softmax_backward": (x, x, 1, wide, 1.0),
        "_log_softmax_backward": (x, x, 1, wide, 1.0),
        "_softmax_": (x.clone(), 1, wide, 1.0),
        "_log_softmax_": (x.clone(), 1, wide, 1.0),
        "_softmax_backward_": (x.clone(), x, 1, wide, 1.0),
        "_log_softmax_backward_": (x.clone(), x, 1, wide, 1.0),
        **{f"_{op.name}": (x, 1, wide) for op in REDUCTIONS},
        "_logsumexp_backward": (x, rows, 1),
        "_logsumexp_gradient": (x, rows, [1]),
        "_p_norm": (x, 1, wide, 2.0),
        "_p_norm_backward": (x, rows, rows, 2.0),
        "_p_norm_backward_recompute": (x, rows, 2.0, 1),
        "_p_norm_gradient": (x, rows, rows, 2.0, [1]),
        "_normalize": (x, 2.0, 1, 1e-12),
        "_normalize_backward": (x, x, rows, 2.0, 1, 1e-12),
        "_normalize_gradient": (x, x, 2.0, [1], 1e-12),
        "_bias_add": (x, x[0]),
        "_sum": (x, 0, wide),
        "_bias_grad_as": (x, 1, wide),
        "_index_to_csr": (index, 3, False, None),
        "_segment_reduce": (
            *([x, x, x[:3], x[:1]], [index], f"{program};row 2;shared 3;where 2 3 4", 0),
            *(rowptr, perm, "sum", wide, x[:3]),
        ),
        "_segment_reduce_": ([x, x], [index], program, 0, rowptr, perm, "sum", wide, x[:3].clone()),
        "_scatter_reduce": (
            *([x, x, x[:3]], [index], f"{program};row 2;add 2 3", 0),
            *(index, 3, "mean", wide),
        ),
        "_scatter_add": ([x, x], [index], program, 0, index - 3, 3, True, wide, x[:3]),
        "_edge_map": ([x, x], [index], program, 0, wide, wide),
        "_scatter_gradient": (x, index, 0, 3, x[:3], x[:3], True),
        "_scatter_softmax_gradient": (x, index, 0, 3, x),
        "_edge_dot": (cube, index, cube, index),
        "_edge_weight_gradient": (cube, index, cube, index),
        "_cross_entropy_stats": (x, 1, *targets),
        "_cross_entropy_backward": (x, 1, *targets, stats, vector, vector[0]),
        "_cross_entropy_backward_": (x.clone(), 1, *targets, stats, vector, vector[0]),
        "_logit_pass_": (
            *(*logits, names, index[None], table.clone(), index.clone(), True),
            *(*grads, x.clone(), True),
        ),
        "_logit_stats": (*logits, names, index[None], True, grads[0]),
        "_logit_gradient": (*logits, names, known, *grads),
        "_logit_gradient_": (x.clone(), *logits[1:], names, known, *grads),
        "_head_stats": (
            *(x, x.T @ x, x[0], x, x.T @ x, x[1], *logits[3:], None, names, index[None], True),
            *(*grads, [True] * 3),
        ),
        "_linear_stats": (
            *(x, x.T @ x, x[0], x, x.T @ x, None, vector / 2, index > 0, index[None]),
            *(1.0, 2.0, 1.0, names, True),
        ),
        "_copy": (x,),
    }


def _spoiled(argument):
    if isinstance(argument, torch.Tensor):
        flat = argument.flatten()
        yield from (flat[:0], flat[0], flat[:1], argument[None], flat.repeat(9), argument.cpu())
        yield from (argument.to(dtype) for dtype in (torch.uint8, torch.float16))
        if argument.dim():
            yield from (argument[..., :0], argument[..., :1].expand_as(argument))
        if argument.dtype in (torch.int32, torch.int64) and argument.is_cpu:  # a GPU would assert
            yield from (argument + 2**40, argument - 2**40, argument.flip(0))
    elif isinstance(argument, torch.dtype):
        yield from (torch.int8, torch.bool, torch.float64)
    elif isinstance(argument, str):
        yield from ("max", "logsumexp", "none of them")
    elif isinstance(argument, list) and isinstance(argument[0], torch.Tensor):
        yield from ([], argument[:-1], argument * 2)
        for i, item in enumerate(argument):
            yield from ([*argument[:i], spoiled, *argument[i + 1 :]] for spoiled in _spoiled(item))
    elif isinstance(argument, list):
        yield from ([], [7] * len(argument), [-7] * len(argument), [0] * len(argument))
    elif type(argument) is int:
        yield from (-1, -7, 2**40)


def spoil_every_call(device):
    for name, args in _valid_calls(device).items():
        if name in ("_scatter_reduce", "_scatter_add") and device != "cpu":
            continue
        op = getattr(ops, name)
        op(*args)
        for position, argument in enumerate(args):
            for spoiled in _spoiled(argument):
                print(name, position, spoiled, flush=True)
                with contextlib.suppress(Exception):
                    op(*args[:position], spoiled, *args[position + 1 :])
                op(*args)
                getattr(torch, device).synchronize()  # which fails after an illegal access


def test_every_private_op_is_tried():
    registered = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    private = {name for space, _, name in registered if space == "fastops" and name[0] == "_"}
    assert private == set(_valid_calls("cpu"))


def test_the_process_survives(device):
    run_python(f"import {__name__} as module; module.spoil_every_call({device!r})")


_BAD_CSRS = {
    "an empty rowptr": ([], [0, 1]),
    "a rowptr that falls": ([0, 2, 1], [0, 1]),
    "a rowptr beyond perm": ([0, 3], [0, 1]),
    "a position out of range": ([0, 2], [0, 2]),
    "a position out of range among many": ([0, 99], [*range(98), -1]),
}


def sum_a_bad_csr(name, device):
    indices = _BAD_CSRS[name]
    rowptr, perm = (torch.tensor(values, dtype=torch.long, device=device) for values in indices)
    x = torch.ones(len(perm), 4, device=device)
    return ops._segment_reduce([x], [], "edge 0", 0, rowptr, perm, "sum", x.dtype, None).tolist()


@pytest.mark.parametrize("name", _BAD_CSRS)
def test_a_bad_csr_is_named_on_the_cpu(name):
    with pytest.raises(RuntimeError, match=r"fastops: .*(rowptr|perm)"):
        sum_a_bad_csr(name, "cpu")


@needs_gpu
@pytest.mark.parametrize("name", _BAD_CSRS)
def test_a_bad_csr_raises_on_the_gpu(name):
    program = f"import {__name__} as module; module.sum_a_bad_csr({name!r}, 'cuda')"
    result = run_python(program, check=False)
    assert result.returncode == 1
    assert re.search("fastops: |illegal memory access", result.stdout + result.stderr)
