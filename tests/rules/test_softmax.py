"""The rules that put our kernels into the joint graph."""

import logging

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import fastops
from fastops._tools.profiling import kernels_run

from ..conftest import needs_gpu
from ..helpers import DTYPES, dtype_id
from .graphs import check, compile_and_run


def logits(device="cpu", dtype=torch.float32, shape=(4, 6, 10), requires_grad=True):
    return torch.randn(shape, dtype=dtype, device=device, requires_grad=requires_grad)


def test_the_logarithm_of_a_subnormal_probability(device):
    def function(x, target):
        p = x.softmax(-1)
        return -p.gather(1, target).log().mean(), p

    x = torch.zeros(512, 1000, device=device).index_fill_(1, torch.tensor([7], device=device), 90)
    compiled = compile_and_run(function, x, torch.zeros(512, 1, dtype=torch.long, device=device))
    assert compiled.kernels == ["_softmax"]
    torch.testing.assert_close(compiled.results[0].item(), 90.0)


def test_torchs_backward_op_alone(device):
    def function(grad, output):
        return torch.ops.aten._log_softmax_backward_data(grad, output, 1, output.dtype)

    grad, x = torch.randn(2, 4, 6, device=device)
    assert check(function, grad, x.log_softmax(1)).kernels == ["_log_softmax_backward"]


def test_a_gradient_by_hand_of_what_are_no_log_probabilities():
    def function(grad, output):
        return grad - output.exp() * grad.sum(-1, keepdim=True)

    compiled = check(function, torch.rand(2, 3), torch.tensor([[0.0, 1, 2], [70, 80, 85]]))
    assert "_log_softmax_backward" not in compiled.kernels


def test_casts_are_absorbed(device):
    assert_expected_inline(
        check(lambda x: x.log_softmax(-2), logits(device, torch.bfloat16)).text,
        """\
fastops._log_softmax(bfloat16, 1, bfloat16, 1.0)
--
fastops._log_softmax_backward(bfloat16, bfloat16, 1, bfloat16, 1.0)""",
    )


def test_widening_is_absorbed(device):
    assert_expected_inline(
        check(lambda x: x.softmax(2, dtype=torch.float32), logits(device, torch.float16)).text,
        """\
fastops._softmax(float16, 2, float32, 1.0)
--
fastops._softmax_backward(float32, float32, 2, float16, 1.0)""",
    )


def test_a_division_becomes_the_temperature(device):
    assert_expected_inline(
        check(lambda x: (x / 0.7).log_softmax(-1), logits(device, torch.bfloat16)).text,
        """\
fastops._log_softmax(bfloat16, 2, bfloat16, 0.7)
--
fastops._log_softmax_backward(bfloat16, bfloat16, 2, bfloat16, 0.7)""",
    )


def test_a_multiplication_becomes_the_temperature(device):
    assert_expected_inline(
        check(lambda x: (0.125 * x).softmax(-1), logits(device)).text,
        """\
fastops._softmax(float32, 2, float32, 8.0)
--
fastops._softmax_backward(float32, float32, 2, float32, 8.0)""",
    )


def test_logsumexp(device):
    assert_expected_inline(
        check(lambda x: x.logsumexp(1), logits(device)).text,
        """\
fastops._logsumexp(float32, 1, float32)
aten.squeeze.dims(float32, [1])
--
aten.unsqueeze(float32, 1)
fastops._logsumexp_gradient(float32, float32, [1])""",
    )


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_id)
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_forward_and_backward_in_every_dtype(device, name, dtype, dynamic):
    function = getattr(torch, name)
    compiled = check(lambda x: function(x, 1), logits(device, dtype), dynamic=dynamic)
    backward = "_logsumexp_gradient" if name == "logsumexp" else f"_{name}_backward"
    assert compiled.kernels == [f"_{name}", backward]


def _by_hand(x, max_dim=1, sum_dim=1, alpha=1):
    terms = torch.sub(x, x.amax(max_dim, keepdim=True), alpha=alpha).exp()
    return terms / terms.sum(sum_dim, keepdim=True)


def _leaking(x):
    terms = (x - x.amax(1, keepdim=True)).exp()
    return terms / terms.sum(1, keepdim=True), terms


def _other_max(x):
    terms = (x - x.flip(0).amax(1, keepdim=True)).exp()
    return terms / terms.sum(1, keepdim=True)


_MATCHES = {
    "by hand": (lambda x: _by_hand(x, -2, 1), ["_softmax"]),
    "by hand on a transpose": (lambda x: _by_hand(x.mT), ["_softmax"]),
    "transposed": (lambda x: x.transpose(0, 2).softmax(-1), ["_softmax"]),
    "size-1 axis": (lambda x: x[:, :1].log_softmax(1), ["_log_softmax"]),
    "narrowed": (lambda x: x.softmax(1, dtype=torch.bfloat16), ["_softmax"]),
    "masked": (lambda x: x.masked_fill(x > 1, -1e9).softmax(-1), ["_softmax"]),
    "chained": (lambda x: x.softmax(0).log_softmax(1), ["_softmax", "_log_softmax"]),
    "edited input": (lambda x: (x.softmax(1), x.mul_(2)), ["_softmax"]),
    "separate axes": (lambda x: x.logsumexp((0, 2)), ["logsumexp"]),
    "all axes": (lambda x: x.logsumexp((), keepdim=True), ["logsumexp"]),
    "another axis": (lambda x: _by_hand(x, 1, 2), []),
    "two axes": (lambda x: _by_hand(x, (1, 2), (1, 2)), []),
    "no axes": (lambda x: _by_hand(x, [], []), []),
    "another constant": (lambda x: _by_hand(x, alpha=2), []),
    "another tensor's max": (_other_max, []),
    "extra user": (_leaking, []),
    "negative scale": (lambda x: (x * -2).softmax(1), []),
    "0-d": (lambda x: x.sum().softmax(0), []),
}


@pytest.mark.parametrize("name", _MATCHES)
def test_matches_and_near_misses(device, name):
    function, kernels = _MATCHES[name]
    assert check(function, logits(device, requires_grad=False)).kernels == kernels


@pytest.mark.parametrize(
    "function",
    [
        lambda g, y: g - y[:, :1].exp() * g.sum(1, keepdim=True),
        lambda g, y: g - y.exp() * y.sum(1, keepdim=True),
        lambda g, y: g - y.double().exp() * g.sum(1, keepdim=True),
        lambda g, y: g - y.exp() * g.sum(1, keepdim=True, dtype=torch.float64),
        lambda g, y: g[:, :1] * (g - y.logsumexp(1, keepdim=True)).exp(),
        lambda g, y: g * (y - y.logsumexp(1, keepdim=True)).exp(),
        lambda g, y: g[:, 0].unsqueeze(1) * (y - y.logsumexp(2).unsqueeze(1)).exp(),
    ],
)
def test_near_misses_of_the_backward(function):
    grad, output = torch.randn(2, 4, 6, 6)
    assert not any("backward" in kernel for kernel in check(function, grad, output).kernels)


def test_a_transposed_gradient_keeps_its_strides(device):
    compiled = check(lambda x: x.log_softmax(1).mT.contiguous(), logits(device))
    assert compiled.kernels == ["_log_softmax", "_log_softmax_backward"]


def test_checkpointed_regions_are_recomputed(device):
    def region(x):
        return checkpoint(lambda t: t.softmax(1).sin(), x, use_reentrant=False)

    assert check(region, logits(device)).kernels == ["_softmax", "_softmax", "_softmax_backward"]


def test_attention_fusion_survives(device):
    def attention(q, k, v):
        return torch.matmul(q, k.transpose(-2, -1)).div(4.0).softmax(dim=-1).matmul(v)

    dtype = torch.float16 if device == "cuda" else torch.float32  # as stock fuses it
    compiled = check(attention, *torch.randn(3, 2, 4, 32, 16, dtype=dtype, device=device))
    assert "scaled_dot_product" in compiled.text
    assert not compiled.kernels


def test_sizes_that_depend_on_the_data(device):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        x = logits(device, shape=(4, 9), requires_grad=False)
        for force, kernels in [(False, []), (True, ["_softmax"])]:
            assert check(lambda x: x[x[:, 0] > -9].softmax(1), x, force=force).kernels == kernels


_WORTHWHILE = {"cpu": (256, 4001), "cuda": (1024, 50257)}


def test_large_ops_fire_by_default(device):
    x = logits(device, shape=_WORTHWHILE[device])
    compiled = check(lambda x: torch.log_softmax(x, -1), x, force=False)
    assert compiled.kernels == ["_log_softmax", "_log_softmax_backward"]


def test_no_recompile_on_either_side_of_a_threshold(device):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(lambda x: x.log_softmax(-1), backend=counter, dynamic=True)
    for shape in (_WORTHWHILE[device], (3, 5), (70, 64)):
        x = logits(device, shape=shape, requires_grad=False)
        torch.testing.assert_close(compiled(x), x.log_softmax(-1))
        assert kernels_run(compiled, x)
    assert counter.frame_count == 1


def test_small_ops_are_declined_with_the_reason(caplog):
    with caplog.at_level(logging.INFO, "fastops"):
        assert not check(lambda x: x.softmax(2), logits(requires_grad=False), force=False).kernels
    (message,) = caplog.messages
    assert (
        "softmax declined on float32[4, 6, 10] in the forward: too small to repay a separate call"
        in message
    )


def test_a_result_that_inductor_need_not_store_is_declined(device):
    x = logits(device, shape=_WORTHWHILE[device])
    target = torch.zeros(len(x), dtype=torch.long, device=device)
    fastops.disable("cross_entropy")
    assert not check(lambda x: F.cross_entropy(x, target), x, force=False).kernels


@needs_gpu
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x.softmax(-1), (65536, 512)),
        (lambda x: x.masked_fill(x > 1, -1e4).softmax(-1), (1024, 32000)),
        (lambda x: F.dropout(x.softmax(-1), 0.1), (1024, 32000)),
    ],
)
def test_the_gpu_keeps_what_inductor_does_well(function, shape):
    assert not compile_and_run(function, logits("cuda", shape=shape), force=False).kernels


@needs_gpu
def test_channels_last_is_read_where_it_lies():
    x = logits("cuda", torch.bfloat16, (8, 21, 256, 256), requires_grad=False)
    x = x.contiguous(memory_format=torch.channels_last)
    compiled = check(lambda x: x.log_softmax(1), x)
    assert compiled.text == "fastops._log_softmax(bfloat16, 1, bfloat16, 1.0)"


@needs_gpu
def test_cuda_graph_trees():
    fastops.enable(force=True)
    compiled = torch.compile(lambda x: x.log_softmax(-1), mode="reduce-overhead")
    for _ in range(4):
        x = logits("cuda", shape=(2, 50000), requires_grad=False)
        torch.testing.assert_close(compiled(x), x.log_softmax(-1))
