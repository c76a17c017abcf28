"""Torch's own samples and error inputs, with every takeover forced."""

import pytest
import torch

from ..conformance.test_opinfo import opinfos
from ..helpers import DTYPES, dtype_id

# By the name of each OpInfo, the takeovers that its samples reach.
_NAMES = {
    "softmax": {"softmax", "softmax_backward"},
    "log_softmax": {"log_softmax", "log_softmax_backward"},
    "logsumexp": {"logsumexp"},
    "linalg.vector_norm": {"p_norm"},
    "norm": {"p_norm"},
    "nn.functional.normalize": {"p_norm", "sum"},
    "sum": {"sum"},
    "add": {"bias_add"},
    "index_add": {"index_add"},
    "index_select": {"index_select", "index_add"},
    "gather": {"gather"},
    "__getitem__": {"index"},
    "scatter_add": {"scatter_add"},
    "scatter_reduce": {"scatter_reduce"},
    "index_put": {"index_put"},
    "nn.functional.embedding": {"embedding_backward"},
    "nn.functional.cross_entropy": {"cross_entropy"},
}


def _with_kin(name, sample):
    """Where torch has no sample that a takeover accepts, each gives one that is nearer to that."""
    yield sample
    x, args, kwargs = sample.input, [*sample.args], dict(sample.kwargs)
    kwargs.pop("alpha", None)
    if name == "add" and x.dim() > 1 and x.numel():
        args = [x.detach().flatten()[: x.size(-1)].requires_grad_()]
    elif name in ("index_select", "__getitem__") and x.dim() > 1:  # to rows of whole words
        index = torch.tensor([1, 0, 1], device=x.device)
        x = torch.cat([x, x], 1).detach().requires_grad_()
        args = [0, index][name == "__getitem__" :]
    elif name == "gather" and x.dim() == 2 and args[1].numel():
        # Torch's own CPU kernel misreads an expanded index of int32.
        x = x.detach().repeat(1, 2).requires_grad_()
        args = [0, (args[1][:, :1].long() % len(x)).expand(-1, x.size(1))]
    elif name.startswith("scatter") and x.dim() > 1 and args[1].numel():
        dim, index = args[0] % x.dim(), args[1]
        vector = index[tuple(slice(None if axis == dim else 1) for axis in range(x.dim()))]
        shape = [*x.shape[:dim], index.size(dim), *x.shape[dim + 1 :]]
        args[1:3] = vector.expand(shape), torch.randn(shape).to(x.detach()).requires_grad_()
    elif name != "index_add":
        return
    yield type(sample)(x, args=tuple(args), kwargs=kwargs)


def _run(info, sample, dtype=None):
    """The result and the gradients, from copies of the operands."""
    leaves = []

    def copy(item):
        if not (isinstance(item, torch.Tensor) and item.is_floating_point()):
            return item
        own = item.detach().to(dtype or item.dtype, copy=True).requires_grad_(item.requires_grad)
        leaves.extend([own] * own.requires_grad)
        return own

    kwargs = {key: copy(item) for key, item in sample.kwargs.items()}
    if dtype and kwargs.get("dtype"):
        kwargs["dtype"] = dtype
    result = info.op(copy(sample.input), *map(copy, sample.args), **kwargs)
    if not result.requires_grad:
        return [result]
    grad = (torch.arange(result.numel()) % 7 / 4 - 0.5).view(result.shape).to(result)
    try:
        return [result, *torch.autograd.grad(result, leaves, grad, materialize_grads=True)]
    except NotImplementedError:
        return [result]


def _layout(x):
    return x.dtype, x.shape, x.stride() if x.numel() > 1 else (), x._version, x._is_view()


def _error(x, exact):
    gaps = (x.double() - exact).abs().nan_to_num(0, 0)
    return gaps.max().item() if x.numel() else 0


@pytest.mark.parametrize("name", _NAMES)
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_id)
def test_samples(name, device, dtype, forced):
    cases = [
        (info, sample)
        for info in opinfos(name)
        if info.supports_dtype(dtype, device) and info.variant_test_name not in ("prod", "nuc")
        for given in info.sample_inputs(device, dtype, requires_grad=True)
        for sample in _with_kin(name, given)
        # These edit the weight, or make a sparse gradient.
        if not sample.kwargs.get("max_norm") and not sample.kwargs.get("sparse")
        if sample.input.dim() or name != "index_select"  # which PyTorch Geometric's import breaks
    ]
    with forced() as taken:
        ours = [_run(*case) for case in cases]
    assert set(+taken) >= _NAMES[name]
    for case, results in zip(cases, ours, strict=True):
        found = zip(results, _run(*case), _run(*case, torch.float64), strict=False)
        for actual, stock, exact in found:
            assert _layout(actual) == _layout(stock), case[1]
            assert torch.equal(actual.isnan(), stock.isnan()) or not exact.isnan().any(), case[1]
            scale = exact.nan_to_num(0, 0, 0).abs().sum().item() / max(exact.numel(), 1) ** 0.5
            least = 8 * max(torch.finfo(dtype).eps, 1e-14) * max(scale, 1)
            assert _error(actual, exact) <= max(2 * _error(stock, exact), least), case[1]


def test_error_inputs(forced):
    infos = [info for name in _NAMES for info in opinfos(name) if info.error_inputs_func]
    errors = [(info, error) for info in infos for error in info.error_inputs("cpu")]
    assert errors
    with forced():
        for info, error in errors:
            sample = error.sample_input
            with pytest.raises(error.error_type, match=error.error_regex):
                info.op(sample.input, *sample.args, **sample.kwargs)
