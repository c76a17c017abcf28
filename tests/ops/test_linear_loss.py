"""linear_cross_entropy, beyond the contract."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

import fastops
from fastops._ops.loss import chunks
from fastops._tools.profiling import kernels_run

from ..conftest import needs_gpu
from ..helpers import DTYPES, assert_same, dtype_id


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "_LEAST", dict.fromkeys(["cpu", "cuda"], (1, 1)))
    monkeypatch.setattr(chunks, "_MOST_ROWS", 128)


def sample(rows, width, classes, dtype=torch.float32, device="cpu"):
    x, matrix, bias = (
        torch.randn(shape, device=device) for shape in [(rows, width), (classes, width), (classes,)]
    )
    target = torch.randint(classes, (rows,), device=device)
    return x.to(dtype), (matrix / math.sqrt(width)).to(dtype), bias.to(dtype), target


def ours(x, matrix, bias, target, **options):
    return fastops.linear_cross_entropy(x, matrix, target, linear_bias=bias, **options)


def stock(x, matrix, bias, target, softcap=None, weight=None, **options):
    logits = F.linear(x, matrix, bias).to(torch.promote_types(x.dtype, torch.float32))
    logits = logits if softcap is None else (logits / softcap).tanh() * softcap
    weight = weight if weight is None else weight.to(logits.dtype)
    target = target.to(logits.dtype) if target.is_floating_point() else target
    return F.cross_entropy(logits, target, weight, **options).to(x.dtype)


def with_gradients(function, *args, grad_output=1.0, dtype=None, **options):
    leaves = [t.detach().to(dtype).requires_grad_() for t in args[:3] if t is not None]
    loss = function(*leaves, *args[len(leaves) :], **options)
    return loss.detach(), *torch.autograd.grad(loss, leaves, torch.ones_like(loss) * grad_output)


def errors(results, exact):
    pairs = zip(results, exact, strict=True)
    return [((actual - expected).norm() / expected.norm()).item() for actual, expected in pairs]


def check(args, **options):
    """The loss and each gradient, within twice stock's error against float64."""
    dtype = args[0].dtype
    exact = with_gradients(stock, *args, dtype=torch.float64, **options)
    results = with_gradients(ours, *args, **options)
    assert {t.dtype for t in results} == {dtype}
    theirs = errors(with_gradients(stock, *args, **options), exact)
    # Stock is exact in float64, and may be lucky with a single number.
    least = [2, *[0 if dtype.itemsize == 2 else 2 if dtype.itemsize == 4 else 8] * 3]
    for error, stock_error, ulps in zip(errors(results, exact), theirs, least, strict=False):
        assert error <= max(2 * stock_error, ulps * torch.finfo(dtype).eps)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_id)
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_every_option(backend, dtype, reduction):
    backend.require(dtype)
    if backend.name == "interpreter" and reduction != "mean":
        pytest.skip("too slow, and the kernel is the same")
    rows = 9 if backend.name == "interpreter" else 300
    x, matrix, bias, target = sample(rows, 24, 131, dtype, backend.device)
    grad_output = (torch.arange(rows).cos() if reduction == "none" else torch.tensor(0.3)).to(x)
    options = {"reduction": reduction, "grad_output": grad_output}
    check((x, matrix, None, target), **options)
    target[::3] = -100
    options |= {"weight": bias.abs(), "label_smoothing": 0.1, "softcap": 3.0}
    check((x, matrix, bias, target), **options)


@pytest.mark.parametrize("classes", [20001, 90000])
def test_long_rows(backend, classes):
    args = sample(5, 8, classes, torch.float16, backend.device)
    check(args, grad_output=1024.0)
    check(args, grad_output=1024.0, softcap=2.0, label_smoothing=0.2)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("rows", [512, 20000])
def test_bfloat16_gradients_do_not_worsen_with_more_tokens(device, rows):
    check(sample(rows, 32, 1000, torch.bfloat16, device))


@needs_gpu
@pytest.mark.parametrize(("width", "classes"), [(768, 50257), (896, 151936), (4096, 128256)])
def test_accuracy_and_memory_at_full_size(width, classes):
    x, matrix, _, target = sample(8192, width, classes, torch.bfloat16, "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ours(x.requires_grad_(), matrix.requires_grad_(), None, target)
    assert torch.cuda.max_memory_allocated() - before < 2 * matrix.nbytes + 8192 * classes
    check((x, matrix, None, target))
    torch.cuda.empty_cache()


def test_float16_keeps_small_gradients_for_the_loss_scale(device):
    x, matrix, bias, target = sample(64, 16, 500, torch.float16, device)
    bias[400:] = -16
    target %= 400
    args = x, matrix, bias, target
    rare = [
        with_gradients(f, *args, grad_output=2.0**15, dtype=dtype)[2][400:]
        for f, dtype in [(ours, None), (stock, None), (stock, torch.float64)]
    ]
    error, stock_error = errors(rare[:2], rare[2:] * 2)
    assert error <= stock_error


def test_float16_sums_do_not_overflow(device):
    x, matrix, bias, target = sample(3000, 8, 4, torch.float16, device)
    check((x.abs() * 30, matrix / 30, bias, target * 0), weight=bias.abs() * 100)


def test_ignored_rows_reach_nothing(device):
    x, matrix, bias, target = args = sample(9, 8, 21, device=device)
    target[::2] = -100
    expected = with_gradients(ours, *args)
    x[::2] = math.nan
    assert_same(with_gradients(ours, *args), expected)
    assert not expected[1][::2].any()
    for rows in (slice(None, None, 2), slice(0)):
        loss, *gradients = with_gradients(ours, x[rows], matrix, bias, target[rows])
        assert loss.isnan()
        assert not any(gradient.any() for gradient in gradients)


def _assert_as_stock(args, **options):
    results, expected = (with_gradients(f, *args, **options) for f in (ours, stock))
    # Where stock has an infinite gradient, which is rare, we have NaN.
    expected = [t.nan_to_num(math.nan, math.nan, math.nan) for t in expected]
    torch.testing.assert_close(list(results), expected, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=dtype_id)
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("grad_output", [0, math.inf, -math.inf, math.nan])
def test_a_factor_that_is_zero_or_not_finite(device, dtype, reduction, grad_output):
    *_, target = args = sample(9, 8, 21, dtype, device)
    for ignored in (slice(None, None, 2), slice(None)):
        target[ignored] = -100
        _assert_as_stock(args, grad_output=grad_output, reduction=reduction)


def test_ignored_rows_beside_classes_without_weight(device):
    *_, target = args = sample(9, 8, 21, device=device)
    target[::2] = -100
    _assert_as_stock(args, weight=torch.zeros(21, device=device))


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("trained", [0, 1], ids=["input", "weight"])
def test_what_a_linear_layer_does_not_save_may_be_edited(device, trained, reduction, compiles):
    *tensors, target = sample(9, 8, 21, device=device)

    def derivatives(function):
        x, matrix, bias = args = [t.clone() for t in tensors]
        leaf = args[trained].requires_grad_()
        loss = function(x, matrix, bias, target, reduction=reduction).sum()
        leaf.detach().zero_(), bias.zero_()
        (gradient,) = torch.autograd.grad(loss, leaf, create_graph=not compiles)
        return gradient, compiles or torch.autograd.grad(gradient.square().sum(), leaf)

    function = torch.compile(ours) if compiles else ours
    torch.testing.assert_close(derivatives(function), derivatives(stock))


def test_what_torchs_namesake_takes(device):
    x, matrix, bias, target = sample(6, 3, 20, device=device)
    target[0] = -100
    assert_same(ours(x, matrix, bias, target, ignore_index=None), ours(x, matrix, bias, target))
    sets = torch.randint(5, (6, 4), device=device)
    expected = F.cross_entropy(F.linear(x, matrix, bias).view(6, 5, 4), sets)
    torch.testing.assert_close(ours(x, matrix.view(5, 4, 3), bias.view(5, 4), sets), expected)


def _matmuls_and_largest_tensor(function):
    with profile(
        activities=[ProfilerActivity.CPU], record_shapes=True, acc_events=True
    ) as recording:
        function()
    events = recording.events()
    rows = sum(
        math.prod(e.input_shapes[1]) * e.input_shapes[2][1]
        if e.name.startswith("aten::addmm")
        else math.prod(e.input_shapes[0]) * e.input_shapes[1][0]
        if "linear" in e.name
        else math.prod(e.input_shapes[0]) * e.input_shapes[1][1] * (e.name == "aten::mm")
        for e in events
        if e.name in ("aten::mm", "aten::addmm", "aten::addmm_", "mkldnn::_linear_pointwise")
    )
    return rows, max(math.prod(shape) for e in events for shape in e.input_shapes)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    ("trained", "reduction", "matmuls"),
    [
        ((0, 1), "mean", 3),
        ((0,), "sum", 2),
        ((1,), "mean", 2),
        ((), "mean", 1),
        ((0, 1), "none", 4),
    ],
)
def test_only_the_matmuls_that_are_needed_and_never_all_the_logits(
    device, trained, reduction, matmuls
):
    args = sample(512, 8, 256, device=device)
    leaves = [args[i].requires_grad_() for i in trained or (0, 1)]

    def step():
        with torch.set_grad_enabled(bool(trained)):
            loss = ours(*args, reduction=reduction).sum()
        return trained and torch.autograd.grad(loss, leaves)

    assert _matmuls_and_largest_tensor(step) == (matmuls * 512 * 8 * 256, 128 * 256)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_among_torchs_machinery(device, reduction):
    x, matrix, bias, target = sample(6, 3, 5, torch.float64, device)
    target[1] = -100
    leaves = [t.requires_grad_() for t in (x.view(2, 3, 3), matrix, bias)]

    def function(x, matrix, bias):
        return ours(x, matrix, bias, target.view(2, 3), reduction=reduction, softcap=2.0)

    raw = *leaves[:2], target.view(2, 3), bias, None, -100, reduction
    torch.library.opcheck(torch.ops.fastops.linear_cross_entropy, raw)
    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, leaves)
    loss = function(*leaves).sum()
    assert_same(*(torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(2)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=dtype_id)
def test_autocast(device, dtype):
    args = sample(40, 16, 33, device=device)
    with torch.autocast(device, dtype):
        results, theirs = (with_gradients(f, *args, grad_output=256.0) for f in (ours, stock))
    assert {t.dtype for t in results} == {torch.float32}
    assert max(errors(results, theirs)) < torch.finfo(dtype).eps


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_id)
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_probabilities_are_fused(device, dtype, reduction):
    x, matrix, bias, _ = sample(300, 8, 600, dtype, device)
    args = x, matrix, bias, torch.rand(300, 600, device=device).softmax(1).to(dtype)
    assert "fastops::_head_stats" in kernels_run(ours, *args)
    for options in ({}, {"label_smoothing": 0.1}, {"label_smoothing": 0.1, "weight": bias.abs()}):
        check(args, reduction=reduction, **options)

    def on_logits(x, matrix, bias, target):
        return fastops.cross_entropy(F.linear(x, matrix, bias), target, reduction=reduction)

    assert "fastops::_logit_gradient" in kernels_run(with_gradients, on_logits, *args)
    exact = with_gradients(stock, *args, dtype=torch.float64, reduction=reduction)
    assert max(errors(with_gradients(on_logits, *args), exact)) < 8 * torch.finfo(dtype).eps


def test_probabilities_of_a_wider_dtype_or_that_train(device):
    x, matrix, bias, _ = sample(6, 3, 5, device=device)
    args = x, matrix, bias, torch.rand(6, 5, device=device, requires_grad=True)
    torch.testing.assert_close(*(torch.autograd.grad(f(*args), args[3]) for f in (ours, stock)))
    wide = args[3].double()
    assert ours(*args[:3], wide).dtype == fastops.cross_entropy(args[3], wide).dtype == wide.dtype


_X, _W, _B, _T = sample(3, 4, 5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ours(_X, _W.T, _B, _T), RuntimeError, r"linear_weight .*\[4, 5\] .* transposed"),
        (lambda: ours(_X, _W.half(), _B, _T), RuntimeError, "linear_weight .* torch.float16"),
        (lambda: ours(_X, _W[0], _B, _T), RuntimeError, r"linear_weight .* \[4\]"),
        (lambda: ours(_X, _W, _B[:2], _T), RuntimeError, r"linear_bias .* torch.float32\[2\]"),
        (lambda: ours(_X, _W, _B, _T[:2]), ValueError, r"target .* has \[2\]"),
        (lambda: ours(_X, _W, _B, _T, softcap=0), ValueError, "softcap .* 0"),
        (lambda: ours(_X, _W, _B, _T, weight=_B[:2]), RuntimeError, r"weight .*\[2\]"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
