"""Torch's own samples and error inputs, from the installed torch."""

import functools
import random

import pytest
import torch

import fastops
from fastops._tools.profiling import kernels_run

from ..helpers import DTYPES, dtype_id
from ..rules.graphs import compile_and_run, evaluate

# In float64 the reference is torch's own result, whose error grows with the input's magnitude.
_FLOAT64_EPS = 1e-13


@functools.cache
def opinfos(name):
    # Importing takes seconds, and would freeze the flags of `torch.backends`.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db

    return [info for info in op_db if info.name == name]


def _vector_norm(x, ord=2, dim=None, keepdim=False, *, dtype=None):
    return fastops.p_norm(x, ord, dim, keepdim, dtype)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, indices, padding_idx, scale_grad_by_freq):
        ctx.arguments = indices, len(weight), padding_idx, scale_grad_by_freq
        return weight[indices.flatten()].view(*indices.shape, weight.size(1))

    @staticmethod
    def backward(ctx, grad):
        return fastops.embedding_backward(grad, *ctx.arguments), None, None, None


def _embedding(weight, indices, padding_idx=None, scale_grad_by_freq=False, **renorm_or_sparse):
    padding_idx = -1 if padding_idx is None else padding_idx % len(weight)
    return _Embedding.apply(weight, indices, padding_idx, scale_grad_by_freq)


OURS = {
    "log_softmax": fastops.log_softmax,
    "softmax": fastops.softmax,
    "logsumexp": fastops.logsumexp,
    "linalg.vector_norm": _vector_norm,
    "nn.functional.normalize": fastops.normalize,
    "index_select": fastops.index_select,
    "nn.functional.embedding": _embedding,
    "nn.functional.cross_entropy": fastops.cross_entropy,
}
every_name = pytest.mark.parametrize("name", OURS)


def _samples(name, device, dtype):
    """Pairs of torch's function and a sample."""
    return [
        # Importing torch_geometric replaces the function by one that refuses 0-d tensors.
        (torch.Tensor.index_select if name == "index_select" else info.op, sample)
        for info in opinfos(name)
        for sample in info.sample_inputs(device, dtype, requires_grad=True)
        # These edit the weight, or make a sparse gradient: neither is our op's business.
        if not sample.kwargs.get("max_norm") and not sample.kwargs.get("sparse")
    ]


def _bound(function, sample):
    return lambda x: function(x, *sample.args, **sample.kwargs)


def _widened(item):
    if isinstance(item, torch.Tensor) and item.is_floating_point():
        return item.detach().double()
    return item


def _exact(stock, sample, narrow):
    """Torch's results in float64, as the dtypes of `narrow` would hold them."""
    x = sample.input.detach().double().requires_grad_()
    if name := sample.kwargs.get("dtype"):
        x = x.detach().to(name).double().requires_grad_()
    kwargs = {key: _widened(item) for key, item in sample.kwargs.items() if key != "dtype"}
    result = stock(x, *map(_widened, sample.args), **kwargs)
    grad_output = torch.arange(result.numel()).view(result.shape).cos().to(narrow[0])
    (grad,) = torch.autograd.grad(result, x, grad_output.double(), materialize_grads=True)
    return result.detach(), grad


def _assert_near(actual, exact, eps):
    scale = exact.nan_to_num(0, 0, 0).abs().amax().clamp(min=1) if exact.numel() else 1
    torch.testing.assert_close(
        actual.double(), exact, rtol=0, atol=8 * eps * float(scale), equal_nan=True
    )


@every_name
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_id)
def test_samples(name, device, dtype):
    samples = _samples(name, device, dtype)
    for stock, sample in samples:
        results = evaluate(_bound(OURS[name], sample), sample.input)
        expected = _bound(stock, sample)(sample.input)
        assert (results[0].dtype, results[0].shape) == (expected.dtype, expected.shape), sample
        eps = max(_FLOAT64_EPS, *(torch.finfo(result.dtype).eps for result in results))
        for actual, exact in zip(results, _exact(stock, sample, results), strict=True):
            _assert_near(actual, exact, eps)
    assert kernels_run(lambda: [evaluate(_bound(OURS[name], s), s.input) for _, s in samples])


@pytest.mark.parametrize("name", [name for name in OURS if name != "nn.functional.embedding"])
def test_error_inputs(name):
    errors = [e for i in opinfos(name) if i.error_inputs_func for e in i.error_inputs("cpu")]
    errors = [error for error in errors if "out" not in error.sample_input.kwargs]
    if not errors:
        pytest.skip("torch has none")
    for error in errors:
        with pytest.raises(error.error_type, match="fastops"):
            _bound(OURS[name], error.sample_input)(error.sample_input.input)


@every_name
def test_samples_through_the_rules(name, device):
    """All in one graph, since each compile takes seconds. Some samples cancel in float32."""
    samples = [pair for pair in _samples(name, device, torch.float64) if pair[1].input.numel() > 1]
    samples = [pair for pair in samples if pair[1].kwargs.get("ord") != 0]  # it has no gradient
    chosen = random.Random(0).sample(samples, min(len(samples), 6))
    functions = [_bound(stock, sample) for stock, sample in chosen]

    def together(*inputs):
        return tuple(function(x) for function, x in zip(functions, inputs, strict=True))

    compiled = compile_and_run(together, *(sample.input for _, sample in chosen))
    assert compiled.kernels
    results, gradients = compiled.results[: len(chosen)], compiled.results[len(chosen) :]
    for (stock, sample), *pair in zip(chosen, results, gradients, strict=True):
        for actual, exact in zip(pair, _exact(stock, sample, pair), strict=True):
            _assert_near(actual, exact, _FLOAT64_EPS)
