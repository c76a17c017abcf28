"""The decisions for a GPU, made on fake tensors so that they are checked without one."""

import logging

import pytest
import torch
from torch._decomp import get_decompositions
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from fastops import _switches
from inductor_patterns.rule import Stage, apply_rules

aten = torch.ops.aten


def softmax(x):
    return aten._softmax.default(x, -1, False)


def _embedding_gradient(x):
    index = x.new_zeros(len(x), dtype=torch.int64)
    return aten.index_put.default(
        torch.full((50257, x.size(1)), 0.0, device="cuda"), [index], x, True
    )


@pytest.mark.parametrize(
    ("function", "shape", "decision"),
    [
        (softmax, (2048, 50257), "fired"),
        (softmax, (65536, 512), "Inductor's own kernel is as fast"),
        (softmax, (8, 128256), "too small"),
        (lambda x: softmax(x.sin()), (2048, 32000), "what computes its input"),
        (lambda x: softmax(x).sin(), (2048, 32000), "into what follows"),
        (lambda x: softmax(x).mm(x.t()), (2048, 32000), "fired"),
        (lambda x: softmax(x).mm(x.t()), (2048, 50257), "needs its rows padded"),
        (lambda x: x.sum(0), (3584, 768), "Inductor's own kernel is as fast"),
        (lambda x: x.sum(0), (2**20, 10), "fired"),
        (lambda x: x.sum(0) * x.sin(), (2**20, 10), "shares its pass"),
        (lambda x: x.pow(2).sum(0).sqrt(), (2**22, 4), "fired"),
        (_embedding_gradient, (16384, 768), "atomics are as fast"),
        (lambda x: _embedding_gradient(x).bfloat16(), (16384, 768), "fired"),
    ],
)
def test_decision(caplog, function, shape, decision):
    with FakeTensorMode():
        x = torch.empty(shape, dtype=torch.float32, device="cuda")
        graph = make_fx(function, get_decompositions([aten._softmax, aten._to_copy]))(x).graph
    with caplog.at_level(logging.INFO, "fastops"):
        apply_rules(graph, Stage.JOINT, _switches.settings())
    assert decision in caplog.messages[0]
    assert any("fastops" in str(node.target) for node in graph.nodes) == (decision == "fired")
