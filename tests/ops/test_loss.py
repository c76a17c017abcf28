"""cross_entropy and token_log_probs, beyond the contract."""

import math

import pytest
import torch
import torch.nn.functional as F

import fastops

from ..conftest import needs_gpu
from ..contract.test_values import LAYOUTS
from ..helpers import DTYPES, assert_accurate, assert_same, dtype_id, row_scale, run_python

INF, NAN = math.inf, math.nan


def sample(shape, dtype=torch.float32, device="cpu"):
    x = 3 * torch.randn(shape, dtype=dtype, device=device)
    target = torch.randint(shape[1], (shape[0], *shape[2:]), device=device)
    target.view(-1)[1::3] = -100
    return x, target


def with_gradient(function, x, *args, grad_output=None, **options):
    x = x.detach().requires_grad_()
    result = function(x, *args, **options)
    grad_output = torch.ones_like(result) if grad_output is None else grad_output.to(result.dtype)
    return result.detach(), *torch.autograd.grad(result, x, grad_output)


def check(x, target, weight=None, **options):
    """The loss and its gradient, against float64."""
    each = options.get("reduction") == "none"
    grad_output = (torch.rand(target.shape if each else (), device=x.device) + 0.5).to(x.dtype)
    options |= {"grad_output": grad_output}
    before = x.clone()
    ours = with_gradient(fastops.cross_entropy, x, target, weight, **options)
    stock = with_gradient(F.cross_entropy, x.contiguous(), target, weight, **options)
    wide_weight = None if weight is None else weight.double()
    exact = with_gradient(F.cross_entropy, x.double(), target, wide_weight, **options)
    assert_same(x, before)
    assert [t.dtype for t in ours] == [x.dtype] * 2
    assert_accurate(ours[0], exact[0], exact[0].abs().clamp(min=1), stock[0], x.numel())
    # The gradient of a likely target is a difference of two numbers near 1.
    assert_accurate(ours[1], exact[1], row_scale(exact[1], None), stock[1], x.size(1))
    assert not ours[1].movedim(1, -1)[target == -100].any()


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_id)
@pytest.mark.parametrize("shape", [(70, 10), (9, 1001), (3, 21, 4, 6)], ids=str)
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_every_option(backend, dtype, shape, reduction):
    backend.require(dtype)
    x, target = sample(shape, dtype, backend.device)
    weight = torch.rand(2 * shape[1], dtype=dtype, device=backend.device)[::2]
    check(x, target, reduction=reduction)
    check(x, target, weight, reduction=reduction)
    check(x, target, reduction=reduction, label_smoothing=0.1)
    check(x, target.clamp(min=0), weight, ignore_index=0, reduction=reduction, label_smoothing=0.3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=dtype_id)
@pytest.mark.parametrize(
    "shape",
    [
        *((40, n) for n in (1, 2, 8, 9, 80, 81, 127, 129)),
        *((5, n) for n in (4096, 4097, 16385, 24577, 40961, 81928)),
        *((2, n, 24) for n in (2, 32, 33, 65, 257, 1025)),
        (2, 3, 1031),
        (36, 700, 3),
    ],
    ids=str,
)
def test_both_sides_of_every_switch(backend, shape, dtype):
    x, target = sample(shape, dtype, backend.device)
    target.view(-1)[0], target.view(-1)[2] = 0, shape[1] - 1
    check(x, target, reduction="none")
    check(
        x, target, torch.rand_like(x[0].movedim(0, -1).reshape(-1)[: shape[1]]), label_smoothing=0.2
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients_for_any_layout(backend, layout):
    x, target = sample((2, 5, 3, 36), device=backend.device)
    check(LAYOUTS[layout](x), target.mT.contiguous().mT, reduction="none", label_smoothing=0.1)


def test_a_transposed_view_is_not_copied_nor_is_its_gradient(device):
    x, target = sample((3, 50, 7), device=device)
    view = x.mT.contiguous().mT
    with torch.profiler.profile(record_shapes=True, acc_events=True) as recording:
        _, gradient = with_gradient(fastops.cross_entropy, view, target)
    copied = [e.input_shapes[0] for e in recording.events() if e.name == "aten::copy_"]
    assert all(math.prod(shape) < x.numel() for shape in copied)
    assert gradient.stride() == view.stride()


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("length", [3, 5001])
@pytest.mark.parametrize(
    "row",
    [[-INF, 0, 0], [0, -INF, 0], [-INF] * 3, [INF, 1, 1], [1, INF, 1], [1, NAN, INF], [3e8] * 3],
    ids=str,
)
def test_non_finite_logits_as_torch(backend, row, length, smoothing):
    x = F.pad(torch.tensor([row], device=backend.device), (0, length - 3), value=row[-1])
    args = x, torch.zeros(1, dtype=torch.long, device=backend.device)
    ours = with_gradient(fastops.cross_entropy, *args, label_smoothing=smoothing)
    exact = with_gradient(F.cross_entropy, x.double(), args[1], label_smoothing=smoothing)
    torch.testing.assert_close(ours, exact, equal_nan=True, check_dtype=False)


@pytest.mark.parametrize("shape", [(6, 4), (6, 5001), (6, 40, 8)], ids=str)
@pytest.mark.parametrize("filler", [NAN, INF, -INF])
def test_ignored_rows_reach_nothing(backend, shape, filler):
    x, target = sample(shape, device=backend.device)
    ignored = target == -100
    options = {"reduction": "none", "label_smoothing": 0.1}
    expected = with_gradient(fastops.cross_entropy, x, target, **options)
    x.movedim(1, -1)[ignored] = filler
    grad_output = torch.where(ignored, filler, 1.0)
    assert_same(
        with_gradient(fastops.cross_entropy, x, target, grad_output=grad_output, **options),
        expected,
    )


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("case", ["all ignored", "no rows", "zero weights"])
def test_nothing_to_average_as_torch(backend, case, reduction):
    x = torch.randn(0 if case == "no rows" else 4, 3, device=backend.device)
    target = torch.full(x.shape[:1], -100 if case == "all ignored" else 1, device=backend.device)
    args = x, target, x.new_tensor([1, 0, 1]) if case == "zero weights" else None
    ours, stock = (
        with_gradient(f, *args, reduction=reduction)
        for f in (fastops.cross_entropy, F.cross_entropy)
    )
    assert_same(ours, stock)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((40000, 8), torch.float16), ((8192, 8), torch.bfloat16), ((2, 70000), torch.float16)],
)
def test_16_bit_sums_neither_overflow_nor_drift(device, shape, dtype):
    x = torch.zeros(shape, dtype=dtype, device=device)
    assert fastops.cross_entropy(x, x[:, 0].long()) == x.new_tensor(math.log(shape[1]))


def test_a_float32_loss_of_16_bit_logits(device):
    x, target = sample((50, 1001), torch.bfloat16, device)
    with torch.autocast(device, torch.bfloat16):
        loss = fastops.cross_entropy(x, target, x.new_ones(1001).float(), reduction="none")
    exact, stock = (F.cross_entropy(t, target, reduction="none") for t in (x.double(), x.float()))
    assert loss.dtype == torch.float32
    assert_accurate(loss, exact, exact.clamp(min=1), stock)


def test_other_targets_as_torch(device):
    x, target = sample((4, 5, 3), device=device)
    weight = torch.rand(5, device=device)
    for args in [(x, x.cos(), weight), (x[0, :, 0], target[0, 0])]:
        ours, stock = (with_gradient(f, *args) for f in (fastops.cross_entropy, F.cross_entropy))
        torch.testing.assert_close(ours, stock)
    mask = target.where(target >= 0, 255)
    assert_same(fastops.cross_entropy(x, mask.byte(), None, 255), fastops.cross_entropy(x, target))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_reductions_among_torchs_machinery(device, reduction):
    x, target = sample((5, 4, 2), torch.float64, device)
    weight = torch.rand(4, dtype=torch.float64, device=device)
    args = x.requires_grad_(), target, weight, -100, reduction, 0.1
    torch.library.opcheck(torch.ops.fastops.cross_entropy, args)
    assert torch.autograd.gradcheck(fastops.cross_entropy, args, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(fastops.cross_entropy, args)
    batch = torch.stack([x, x.cos()]), torch.stack([target, target.flip(0)])
    for weights in (None, weight):
        ours, stock = (
            torch.vmap(f, (0, 0, None))(*batch, weights, reduction=reduction)
            for f in (fastops.cross_entropy, F.cross_entropy)
        )
        torch.testing.assert_close(ours, stock)


def test_the_mean_has_the_same_bits_for_any_number_of_threads():
    x, target = sample((200000, 3))
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            results.append(with_gradient(fastops.cross_entropy, x, target, x[0].abs()))
    finally:
        torch.set_num_threads(threads)
    assert_same(results[1:], results[:1] * 2)


def test_the_loss_may_be_edited_but_not_the_logits():
    x, target = sample((3, 4))
    logits = x.requires_grad_().clone()
    for reduction in ("none", "mean", "sum"):
        fastops.cross_entropy(logits, target, reduction=reduction).mul_(2).sum().backward()
    loss = fastops.cross_entropy(logits, target)
    logits.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("temperature", [0.3, 1.0, 7.0])
@pytest.mark.parametrize("picks", [(), (1,), (3,)], ids=str)
def test_token_log_probs(backend, temperature, picks):
    x = 3 * torch.randn(2, 5, 301, device=backend.device)
    index = torch.randint(301, (2, 5, *picks), device=backend.device)
    grad_output = torch.randn(index.shape, device=backend.device)

    def stock(x):
        return (x / temperature).log_softmax(-1).gather(-1, index.view(2, 5, -1)).view(index.shape)

    ours = with_gradient(
        fastops.token_log_probs, x, index.int(), temperature, grad_output=grad_output
    )
    torchs, exact = (with_gradient(stock, t, grad_output=grad_output) for t in (x, x.double()))
    for actual, expected, theirs in zip(ours, exact, torchs, strict=True):
        assert_accurate(actual, expected, row_scale(expected, None), theirs)


def test_the_last_rows_of_more_than_2_to_the_31_logits(device):
    if device == "cpu":
        pytest.skip("the contract's test holds the memory")
    x = torch.zeros(2**15 + 8, 2**16, dtype=torch.bfloat16, device=device)
    target = torch.full(x.shape[:1], -100, device=device)
    x[-4:], target[-4:] = sample((4, 2**16), x.dtype, device)
    loss, gradient = with_gradient(fastops.cross_entropy, x, target)
    assert_same((loss, gradient[-4:]), with_gradient(fastops.cross_entropy, x[-4:], target[-4:]))


def test_a_float32_result_of_bfloat16_logits(device):
    x, _ = sample((40, 1000), torch.bfloat16, device)
    target = torch.randint(1000, (40,), device=device)
    exact, wide = x.double().log_softmax(1)[range(40), target].float(), {"dtype": torch.float32}
    eye, each = torch.eye(1000).to(x), {"reduction": "none"}
    torch.testing.assert_close(fastops.token_log_probs(x, target, **wide), exact)
    torch.testing.assert_close(fastops.cross_entropy(x, target, **each, **wide), -exact)
    torch.testing.assert_close(fastops.linear_cross_entropy(x, eye, target, **each, **wide), -exact)


_USES = [
    "fastops.cross_entropy(x, bad)",
    "fastops.token_log_probs(x, bad)",
    "fastops.linear_cross_entropy(x, torch.eye(5, device=x.device), bad)",
]


@pytest.mark.parametrize("use", _USES)
@pytest.mark.parametrize("value", [-1, 5, 2**40])
def test_a_bad_target_is_named_on_the_cpu(use, value):
    names = {"torch": torch, "fastops": fastops, "x": torch.zeros(2, 5)}
    with pytest.raises(IndexError, match=f"target {value} .* 5 classes"):
        eval(use, names | {"bad": torch.tensor([0, value])})


@needs_gpu
@pytest.mark.parametrize(("use", "value"), [*zip(_USES, [2**40, -100, 5], strict=True)])
def test_a_bad_target_is_a_device_side_assertion_on_the_gpu(use, value):
    program = f"""
        import torch, fastops
        x, bad = torch.zeros(2, 5, device="cuda"), torch.tensor([0, {value}], device="cuda")
        {use}
        torch.cuda.synchronize()
    """
    assert "device-side assert" in run_python(program, check=False).stderr


_X, _T = torch.zeros(3, 4), torch.tensor([0, 1, 1])
_loss, _log_probs = fastops.cross_entropy, fastops.token_log_probs


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: _loss(_X.long(), _T), NotImplementedError, "input .* torch.int64"),
        (lambda: _loss(_X[0, 0], _T[0]), IndexError, "input .* 0-d"),
        (lambda: _loss(_X, _T.int()), RuntimeError, "target .* torch.int32"),
        (lambda: _loss(_X, _T.float()), RuntimeError, r"target .* torch.float32\[3\]"),
        (lambda: _loss(_X, _T[:2]), ValueError, r"target .* has \[2\]"),
        (lambda: _loss(_X, _T[:, None]), RuntimeError, r"target .* has \[3, 1\]"),
        (lambda: _loss(_X, _T.to("meta")), RuntimeError, "target .* on meta"),
        (lambda: _loss(_X, _T, _X[:, 0]), RuntimeError, r"weight .* torch.float32\[3\]"),
        (lambda: _loss(_X, _T, _X[0].double()), RuntimeError, "weight .* torch.float64"),
        (lambda: _loss(_X, _T, _X[0].requires_grad_()), RuntimeError, "weight .* gradient"),
        (lambda: _loss(_X, _T, reduction="max"), ValueError, "reduction .* 'max'"),
        (lambda: _loss(_X, _T, label_smoothing=1.5), RuntimeError, "label_smoothing .* 1.5"),
        (lambda: _loss(_X, _T, label_smoothing=-1), RuntimeError, "label_smoothing .* -1"),
        (lambda: _loss(_X, _X, ignore_index=0), RuntimeError, "ignore_index"),
        (lambda: _loss(_X, _T, None, False), TypeError, "ignore_index must be an int, .* False"),
        (lambda: _loss(_X, _T, None, None), TypeError, "ignore_index must be an int, .* None"),
        (lambda: _loss(_X, _T, dtype="float32"), TypeError, "dtype .* 'float32'"),
        (lambda: _log_probs(_X, _T.float()), RuntimeError, "index .* torch.float32"),
        (lambda: _log_probs(_X, _T[:2]), RuntimeError, r"index .* has \[2\]"),
        (lambda: _log_probs(_X, _T, 0), ValueError, "temperature .* 0"),
        (lambda: _log_probs(_X, _T, _X[0, 0]), TypeError, "temperature .* tensor"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
