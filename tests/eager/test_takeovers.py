"""With every takeover forced, nothing but the last bits differs from torch."""

import concurrent.futures
import math

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastops
from fastops._eager.takeover import TAKEOVERS
from fastops._tools.profiling import footprint, kernels_run

from ..conftest import TRITON_BACKEND, needs_gpu
from ..helpers import dtype_id


def _index(x, rows=4):
    return torch.arange(len(x), device=x.device).square() % rows


def _spread(x):
    return _index(x)[:, None].expand_as(x)


def _reduced(reduce, includes):
    return lambda x: x[:4].cos().scatter_reduce(0, _spread(x), x, reduce, include_self=includes)


def _weighted_loss(x):
    weight = torch.arange(x.size(1), dtype=x.dtype, device=x.device)
    target = _index(x)[None]
    return F.cross_entropy(x.T.contiguous()[None], target, weight, None, 0, label_smoothing=0.2)


# Each takes a matrix of at least four rows and columns, and has the name of its takeover.
PROGRAMS = [
    ("softmax", lambda x: x.softmax(0)),
    ("log_softmax", lambda x: x.T.log_softmax(-1)),
    ("logsumexp", lambda x: x.logsumexp(0)),
    ("p_norm", lambda x: x.norm(3, 1, keepdim=True)),
    ("p_norm", lambda x: x.T.norm(math.inf, 1)),
    ("sum", lambda x: x.view(1, *x.shape).sum((0, 1))),
    ("sum", lambda x: x[:4].view(1, 2, 2, -1).permute(0, 3, 1, 2).sum((0, 2, 3))),
    ("bias_add", lambda x: x[:, :1] + x),
    ("index_add", lambda x: x[:4].cos().index_add(0, _index(x).int(), x)),
    ("index_add", lambda x: x[:4].T.contiguous().cos().index_add_(1, _index(x), x.T)),
    ("scatter_add", lambda x: x[:4].cos().scatter_add_(0, _spread(x), x)),
    ("index_put", lambda x: x[:4].cos().index_put_((_index(x) - 4,), x, accumulate=True)),
    *(("scatter_reduce", _reduced(r, i)) for r in ("amax", "amin", "mean") for i in (False, True)),
    ("scatter_reduce", _reduced("sum", False)),
    ("cross_entropy", lambda x: F.cross_entropy(x, _index(x), ignore_index=1, label_smoothing=0.1)),
    ("cross_entropy", lambda x: F.cross_entropy(x, _index(x), reduction="none")),
    ("cross_entropy", _weighted_loss),
    ("index_select", lambda x: x.index_select(0, _index(x).int())),
    ("gather", lambda x: x.gather(0, _spread(x)[1:])),
    ("index", lambda x: x[_index(x) - 2]),
]
every_program = pytest.mark.parametrize(("name", "program"), PROGRAMS, ids=[p[0] for p in PROGRAMS])


def everything(x):
    return sum(program(x).sin().sum() for _, program in PROGRAMS)


def with_gradient(program, x):
    result = program(x := x.detach().requires_grad_())
    return result, *torch.autograd.grad(result.sin().sum(), x)


@every_program
def test_results_and_two_derivatives(name, program, device, forced):
    x = torch.randn(6, 5, dtype=torch.float64, device=device)
    expected = with_gradient(program, x)
    with forced() as taken:
        assert kernels_run(program, x)
        assert taken[name]
        actual = with_gradient(program, x)
        assert gradgradcheck(program, x.requires_grad_(), fast_mode=True)
    assert_close(actual, expected, check_stride=True)
    assert actual[0]._version == expected[0]._version


def _tangent(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(everything(forward_ad.make_dual(x, x.cos()))).tangent


def _tangent_of_a_gradient(x):
    with forward_ad.dual_level():
        scale = forward_ad.make_dual(x.new_ones(()), x.new_ones(()))
        _, gradient = with_gradient(lambda x: scale * F.cross_entropy(x, _index(x)), x)
        return forward_ad.unpack_dual(gradient).tangent


def _hooked(x):
    loss = F.cross_entropy(x, _index(x))
    loss.grad_fn.register_prehook(lambda grads: (2 * grads[0],))
    return loss


def _under(context):
    def run(x):
        with context(x):
            return [program(x) for _, program in PROGRAMS]

    return run


class _Subclass(torch.Tensor):
    pass


@torch.compiler.disable(recursive=False)
def _uncompiled(x):
    """Dynamo would still compile any Python that its ops run."""
    return x.softmax(0).logsumexp(1)


SETTINGS = {
    "autocast": _under(lambda x: torch.autocast(x.device.type)),
    "inference mode": _under(lambda x: torch.inference_mode()),
    "a default device": lambda x: _under(lambda x: torch.device(x.device))(x),
    "a subclass": lambda x: with_gradient(everything, x.as_subclass(_Subclass)),
    "forward mode": _tangent,
    "forward over reverse": _tangent_of_a_gradient,
    "a hook on a node": lambda x: with_gradient(_hooked, x),
    "func.grad": torch.func.grad(everything),
    "func.vmap": lambda x: torch.vmap(everything)(torch.stack([x, -x])),
    "func.hessian": torch.func.hessian(lambda x: F.cross_entropy(x.softmax(0), _index(x))),
    "batched gradients": lambda x: torch.autograd.functional.jacobian(
        lambda x: F.cross_entropy(x, _index(x), reduction="none"), x, vectorize=True
    ),
    "a graph break": torch.compile(lambda x: _uncompiled(x.cos())),
    "a checkpoint": lambda x: with_gradient(
        lambda x: checkpoint(everything, x, use_reentrant=False), x
    ),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("setting", SETTINGS)
def test_with_the_rest_of_torch(setting, device, forced):
    x = torch.randn(6, 5, device=device)
    expected = SETTINGS[setting](x)
    with forced() as taken:
        actual = SETTINGS[setting](x)
    assert +taken
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_tracing_sees_torchs_ops(forced):
    class Model(torch.nn.Module):
        def forward(self, x):
            return everything(x)

    def graphs():
        exported = torch.export.export(Model(), (x,))
        modules = [exported.graph_module, exported.run_decompositions({}).graph_module]
        for mode in ("real", "symbolic"):
            modules.append(make_fx(lambda x: with_gradient(everything, x), tracing_mode=mode)(x))
        return [module.print_readable(False, include_stride=True) for module in modules]

    x = torch.randn(6, 5)
    expected = graphs()
    with forced():
        assert graphs() == expected
        assert_close(with_gradient(torch.compile(everything), x), with_gradient(everything, x))


def test_other_layouts_and_devices_reach_their_own_kernels(forced):
    def results():
        sparse, nested = x.to_sparse(), torch.nested.as_nested_tensor([x, x[:2]])
        gathered = sparse.index_select(0, _index(x)) + sparse
        return gathered, nested.softmax(2).unbind(), with_gradient(everything, x.to("meta"))

    x = torch.randn(6, 5)
    expected = results()
    with forced():
        assert_close(results(), expected)


def test_threads(device, forced):
    inputs = torch.randn(8, 6, 5, dtype=torch.float64, device=device)
    expected = [with_gradient(everything, x) for x in inputs]
    with forced(), concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_close([*pool.map(with_gradient, [everything] * 8, inputs)], expected)


def test_turning_it_off_restores_the_dispatcher(forced):
    def tables():
        return [torch._C._dispatch_dump(takeover.op.name()) for takeover in TAKEOVERS]

    before = tables()
    with forced():
        assert all(a != b for a, b in zip(tables(), before, strict=True))
    assert tables() == before


def test_a_backward_after_the_mode_has_ended(device, forced):
    x = torch.randn(6, 5, device=device, requires_grad=True)
    with forced():
        loss = everything(x) + checkpoint(everything, x, use_reentrant=False)
    assert_close(
        torch.autograd.grad(loss / 2, x),
        torch.autograd.grad(everything(x), x),
        rtol=1e-4,
        atol=1e-4,
    )


def test_logits_may_be_edited_after_their_loss(device, forced):
    def program(x):
        loss = F.cross_entropy(logits := x * 2, _index(x))
        logits.detach().zero_()
        return loss

    x = torch.randn(6, 5, device=device)
    expected = with_gradient(program, x)
    with forced():
        assert_close(with_gradient(program, x), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=dtype_id)
@pytest.mark.parametrize("autocasts", [False, True])
def test_a_scaled_loss_of_16_bit_logits(dtype, autocasts, device, forced):
    def step(x):
        with torch.autocast(device, dtype, autocasts):
            loss = F.cross_entropy(x := x.detach().requires_grad_(), _index(x))
        return loss, *torch.autograd.grad(loss, x, torch.full_like(loss, 1024))

    x = torch.randn(4096, 300, device=device).to(dtype)
    exact, stock = step(x.double()), step(x)
    with forced() as taken:
        ours = step(x)
    assert taken["cross_entropy"]
    assert [t.dtype for t in ours] == [t.dtype for t in stock]
    eps = torch.finfo(dtype).eps
    assert_close(ours, exact, check_dtype=False, rtol=eps, atol=2.0**-24)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=dtype_id)
def test_the_curvature_at_an_unlikely_target(dtype, device, forced):
    def curvature(x):
        loss = F.cross_entropy(x := x.detach().requires_grad_(), _index(x), reduction="sum")
        (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(gradient, x, F.one_hot(_index(x), x.size(1)).to(x))[0].amax(1)

    x = torch.randn(8, 1000, device=device).to(dtype)
    with forced():
        ours = curvature(x)
    assert_close(ours.double(), curvature(x.double()), rtol=torch.finfo(dtype).eps, atol=0)


def test_a_retained_graph_gives_the_same_gradient_again(device, forced):
    x = torch.randn(6, 5, device=device, requires_grad=True)
    (expected,) = torch.autograd.grad(3 * F.cross_entropy(x, _index(x)), x)
    with forced():
        loss = 3 * F.cross_entropy(x, _index(x))
        for retains in (True, True, False):
            assert_close(torch.autograd.grad(loss, x, retain_graph=retains)[0].neg_(), -expected)


def test_ignored_rows_get_no_gradient_even_from_nan(device, forced):
    x = torch.randn(6, 5, device=device, requires_grad=True)
    with forced():
        F.cross_entropy(x, torch.full_like(_index(x), -100)).square().backward()
    assert x.grad.eq(0).all()


@pytest.mark.parametrize("backend", [TRITON_BACKEND], indirect=True)
@pytest.mark.parametrize("shape", [(1500, 3), (3, 9001)])
def test_scaling_rows(backend, shape):
    from fastops._triton.scale import scale_rows_

    x = torch.randn(shape, device=backend.device)
    factors = torch.arange(len(x)).to(x)[:, None] % 3
    assert torch.equal(scale_rows_(x.clone(), factors), x * factors)


@needs_gpu
def test_cuda_graphs(forced):
    x, graph = torch.randn(6, 5, device="cuda"), torch.cuda.CUDAGraph()
    with forced() as taken:
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            with_gradient(everything, x)
        taken.clear()
        with torch.cuda.graph(graph, stream=stream):
            results = with_gradient(everything, x)
    assert {name for name, _ in PROGRAMS} <= set(+taken)
    x.normal_()
    graph.replay()
    assert_close(results, with_gradient(everything, x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=dtype_id)
@pytest.mark.parametrize("retains", [False, True])
def test_cross_entropy_takes_two_thirds_of_the_memory(dtype, retains, device, forced):
    def step():
        torch.autograd.grad(F.cross_entropy(x, _index(x)) / 4, x, retain_graph=retains)

    x = torch.randn(256, 4000, dtype=dtype, device=device, requires_grad=True)
    stock = footprint(step).peak_bytes
    with forced():
        assert footprint(step).peak_bytes < 0.68 * stock


def test_rows_that_no_index_names_keep_their_bits(device, forced):
    base = torch.tensor([[-0.0], [math.nan], [1.0]], device=device)
    index, terms = torch.tensor([2, 2], device=device), torch.ones(2, 1, device=device)
    with forced():
        added = base.index_add(0, index, terms)
        reduced = base.scatter_reduce(0, index[:, None], terms, "amax", include_self=False)
    for result in (added, reduced):
        assert torch.equal(result[:2].view(torch.int32), base[:2].view(torch.int32))


def test_gathered_rows_keep_their_bits(device, forced):
    bits = torch.arange(-(2**15), 2**15, device=device).short().view(-1, 8)
    index = torch.randperm(len(bits), device=device)
    with forced() as taken:
        for dtype in (torch.float16, torch.bfloat16, torch.float32):
            assert torch.equal(bits.view(dtype)[index].view(torch.int16), bits[index])
    assert taken["index"] == 3


def test_the_memory_format_of_single_pixels(forced):
    def strides():
        return x[_index(x)].stride(), (x + x[0]).stride()

    x = torch.randn(6, 4, 1, 1).to(memory_format=torch.channels_last)
    expected = strides()
    with forced():
        assert strides() == expected


_ONES, _BAD = torch.ones(3, 4), torch.tensor([0, 9, 1])
MISTAKES = {
    "index_add": lambda x: x.index_add_(0, _BAD, _ONES),
    "a negative index": lambda x: x.index_add(0, -_BAD % 3 - 1, _ONES),
    "scatter_reduce": lambda x: x.scatter_reduce(0, _BAD[:, None].expand(3, 4), _ONES, "amax"),
    "index_put": lambda x: x.index_put((_BAD,), _ONES, accumulate=True),
    "index_select": lambda x: x.index_select(0, _BAD),
    "index": lambda x: x[-_BAD],
    "overlap": lambda x: x.index_add_(0, _BAD % 3, x),
    "a target": lambda x: F.cross_entropy(x, _BAD),
    "an axis": lambda x: x.softmax(2),
    "an axis twice": lambda x: x.sum((0, -2)),
    "a bias": lambda x: x + _ONES[:, 0],
    "a leaf in place": lambda x: x.requires_grad_().index_add_(0, _BAD % 3, _ONES),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_errors_are_torchs(mistake, forced):
    def outcome():
        x = torch.ones(3, 4)
        with pytest.raises((IndexError, RuntimeError)) as raised:
            MISTAKES[mistake](x)
        return raised.type, str(raised.value), raised.value.__context__, x.tolist()

    expected = outcome()
    with forced():
        assert outcome() == expected


def test_a_bad_index_does_not_switch_the_takeover_off(forced):
    with forced() as taken:
        with pytest.raises((IndexError, RuntimeError)):
            _ONES.index_add(0, _BAD, _ONES)
        _ONES.index_add(0, _BAD % 3, _ONES)
    assert taken["index_add"] == 1


def test_the_switches_apply_at_once(forced):
    x = torch.randn(6, 5)
    with forced() as taken:
        fastops.disable("softmax", "bias_add")
        x.softmax(0), x + x[0], x.logsumexp(0)
        assert +taken == {"logsumexp": 1}
        fastops.enable("softmax", force=True)
        x.softmax(0)
        assert taken["softmax"] == 1
