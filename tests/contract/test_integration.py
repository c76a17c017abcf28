"""Each op among torch's other machinery."""

import contextlib
import io

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from fastops._tools.profiling import kernels_run

from ..conftest import needs_gpu
from ..helpers import DTYPES, assert_same, dtype_id
from .ops import every_op, map_inputs, map_tensors, tensors, values
from .test_values import LAYOUTS

pytestmark = every_op


def _of_tensors(function, args):
    """`function` with the options of `args` bound."""
    options = args[len(tensors(args)) :]
    return lambda *inputs: function(*inputs, *options)


@pytest.mark.parametrize("layout", ["offset", "channels_last"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_id)
def test_opcheck(op, device, dtype, layout):
    args = map_inputs(LAYOUTS[layout], op.sample((2, 5, 3, 4), 1, dtype, device))
    torch.library.opcheck(
        op.raw, op.spell(*map_tensors(lambda t: t.detach().requires_grad_(), args)), op.keywords
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_fake_results_match_real_ones(op, device, layout):
    args = map_inputs(LAYOUTS[layout], op.sample((2, 5, 1, 4), 1, device=device))
    real = op(*args)
    with FakeTensorMode() as mode:
        fake = op(*map_tensors(mode.from_tensor, args))
    assert (fake.shape, fake.stride(), fake.dtype) == (real.shape, real.stride(), real.dtype)


@pytest.mark.parametrize(("shape", "dim"), [((3, 4), 0), ((2, 5), -1), ((), 0)])
def test_first_and_second_derivatives(op, device, shape, dim):
    if not shape and not op.takes_0d:
        pytest.skip("needs an axis")
    args = op.sample(shape, dim, torch.float64, device, requires_grad=True)
    function = _of_tensors(op, args)
    assert torch.autograd.gradcheck(
        function, tensors(args), check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(function, tensors(args), check_fwd_over_rev=True)


def test_second_derivatives_under_saved_tensor_hooks(op):
    args = op.sample((3, 4), 1, torch.float64, requires_grad=True)

    def second(function):
        with torch.autograd.graph.save_on_cpu():
            loss = function(*args).sin().sum()
            first, *_ = torch.autograd.grad(loss, tensors(args), create_graph=True)
            return torch.autograd.grad(first.sin().sum(), tensors(args))

    torch.testing.assert_close(second(op), second(op.stock))


def _grad(function):
    return torch.func.grad(lambda *inputs: function(*inputs).sin().sum())


def _batch(inputs):
    return [torch.stack([x, x.flip(0)], 1) for x in inputs]


_TRANSFORMS = {
    "grad": lambda f, xs: _grad(f)(*xs),
    "jvp": lambda f, xs: torch.func.jvp(f, xs, tuple(x.cos() for x in xs)),
    "jvp_of_jvp": lambda f, xs: torch.func.jacfwd(torch.func.jacfwd(f))(*xs),
    "hessian": lambda f, xs: torch.func.hessian(f)(*xs),
    "vmap": lambda f, xs: torch.vmap(f, 1)(*_batch(xs)),
    "vmap_of_one_input": lambda f, xs: torch.vmap(lambda x: f(x, *xs[1:]))(xs[0].expand(2, 3, 4)),
    "vmap_of_grad": lambda f, xs: torch.vmap(_grad(f), 1)(*_batch(xs)),
    "grad_of_vmap": lambda f, xs: _grad(torch.vmap(f, 1))(*_batch(xs)),
    "jacrev": lambda f, xs: torch.func.jacrev(f)(*xs),
}


@pytest.mark.parametrize("transform", _TRANSFORMS)
@pytest.mark.parametrize("raw", [False, True], ids=["function", "raw"])
def test_torch_func(op, device, transform, raw):
    args = op.sample((3, 4), -1, torch.float64, device)
    actual, expected = (
        _TRANSFORMS[transform](_of_tensors(f, args), tuple(tensors(args)))
        for f in (op.call_raw if raw else op, op.stock)
    )
    torch.testing.assert_close(actual, expected)


def test_vmap_over_0d_examples(op, device):
    if not op.takes_0d:
        pytest.skip("needs an axis")
    args = op.sample((3, 1), -1, device=device)
    examples = [t.flatten() for t in tensors(args)]
    expected = torch.stack(list(map(_of_tensors(op.stock, args), *examples)))
    torch.testing.assert_close(torch.vmap(_of_tensors(op, args))(*examples), expected)


def test_vmap_runs_our_kernel(op, device):
    args = op.sample((9, 10), -1, device=device)
    batched = torch.vmap(_of_tensors(op, args), 1)
    assert kernels_run(batched, *_batch(tensors(args))) == kernels_run(op, *args)


def test_compiled_forward_mode_is_right_or_raises(op):
    args = op.sample((3, 4), -1)

    def tangent(function):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(args[0], args[0].cos())
            return forward_ad.unpack_dual(function(dual, *args[1:])).tangent

    try:
        actual = torch.compile(tangent, backend="aot_eager")(op.call_raw)
    except torch._dynamo.exc.TorchDynamoException as error:
        # A failed compile leaves torch inside the dual level, where later tests would find it.
        with contextlib.suppress(RuntimeError):
            torch._C._exit_dual_level(level=0)
        actual = str(error)
    if isinstance(actual, str):
        assert "implement the jvp function" in actual  # the refusal of `_RefuseTangents`
    else:
        torch.testing.assert_close(actual, tangent(op.stock))


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_id)
def test_autocast_as_torch(op, device, dtype):
    args = op.sample((3, 40), 1, dtype, device)
    with torch.autocast(device, torch.bfloat16):
        actual, expected = op(*args), op.stock(*args)
    loose = {"atol": 0.1, "rtol": 0.02} if expected.element_size() == 2 else {}
    torch.testing.assert_close(actual, expected, **loose)


@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_dynamic_full_graph(op, device):
    function = _of_tensors(op, op.sample((2, 2), 1, device=device))
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for shape in [(5, 9), (6, 300)]:
        inputs = tensors(op.sample(shape, 1, device=device, requires_grad=True))
        actual, expected = compiled(*inputs), function(*inputs)
        assert_same(actual, expected)
        grad_output = torch.randn_like(actual)
        torch.testing.assert_close(
            torch.autograd.grad(actual, inputs, grad_output),
            torch.autograd.grad(expected, inputs, grad_output),
        )


@pytest.mark.parametrize("strict", [False, True])
def test_export_names_the_public_op(op, device, strict):
    args = op.sample((5, 9), 1, device=device)
    function = _of_tensors(op, args)

    class Model(torch.nn.Module):
        def forward(self, inputs):
            return function(*inputs)

    rows = [{0: torch.export.Dim("rows")} if t.dim() == 2 else None for t in tensors(args)]
    program = torch.export.export(Model(), (tensors(args),), dynamic_shapes=(rows,), strict=strict)
    file = io.BytesIO()
    torch.export.save(program.run_decompositions(), file)
    loaded = torch.export.load(file)
    assert op.raw in [node.target for node in loaded.graph.nodes]
    other = tensors(op.sample((7, 9), 1, device=device))
    assert_same(loaded.module()(other), function(*other))


def test_tracers_see_the_public_op(op):
    args = op.sample((3, 4), 1)
    graph = make_fx(_of_tensors(op, args))(*tensors(args)).graph
    calls = [node.target for node in graph.nodes if hasattr(node.target, "namespace")]
    assert [call for call in calls if call.namespace == "fastops"] == calls[-1:] == [op.raw]


def test_meta_tensors(op):
    args = op.sample((3, 4), 1)
    assert op(*map_tensors(lambda t: t.to("meta"), args)).shape == op(*args).shape


def test_other_devices_get_torchs_ops(op):
    args = op.sample((3, 4), 1)
    other_device = torch._C.DispatchKeySet(torch._C.DispatchKey.XLA)

    def call():
        return values(op.raw.redispatch(other_device, *op.spell(*args), **op.keywords))

    assert not kernels_run(call)
    torch.testing.assert_close(call(), op.stock(*args))


def test_inference_mode(op, device):
    args = op.sample((3, 4), 1, device=device)
    with torch.inference_mode():
        op.check(map_tensors(torch.clone, args), 1)


@pytest.mark.parametrize("dim", [2, -3])
def test_a_bad_axis_raises_before_any_kernel(op, device, dim):
    if op.axis_at is None:
        pytest.skip("takes no axis")
    bad = list(op.sample((3, 4), 1, device=device))
    bad[op.axis_at] = dim

    def call():
        with pytest.raises(IndexError, match=f"dim .* is {dim}"):
            op(*bad)

    assert not kernels_run(call)


_GPU_SHAPES = pytest.mark.parametrize("shape", [(64, 100), (2, 50000)], ids=["whole", "split"])


@needs_gpu
@_GPU_SHAPES
def test_cuda_graph_capture(op, shape):
    args = op.sample(shape, 1, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = op(*args)
    args[0].normal_()
    graph.replay()
    assert_same(result, op(*args))


@needs_gpu
@_GPU_SHAPES
def test_side_stream_without_host_sync(op, shape):
    args = op.sample(shape, 1, device="cuda")
    expected, values = op(*args), args[0].clone()
    args[0].zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        args[0].copy_(values)
        torch.cuda.set_sync_debug_mode("error")
        try:
            actual = op(*args)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_same(actual, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current(op):
    for device in ("cuda:0", "cuda:1", "cuda:1", "cuda:0"):
        assert op.check(op.sample((3, 40), 1, device=device), 1).device == torch.device(device)


# Numbers for each element of a group: where its winner stands, or its max and its sum.
_GROUP_STATISTICS = {"scatter_max": 1, "scatter_min": 1, "scatter_softmax": 2}
# They number their rows across three axes, and so copy a layout that keeps those apart.
_FLATTENING = ("embedding_backward", "token_log_probs")


@needs_gpu
@pytest.mark.parametrize("layout", ["channels_last", "offset"])
@pytest.mark.parametrize("dim", [1, 3])
def test_no_memory_beyond_the_results_and_statistics(op, layout, dim):
    if op.name.startswith("linear_"):
        pytest.skip("it holds a chunk of logits, which its own tests bound")
    x, *options = op.sample((4, 20, 8, 4096), dim, device="cuda")
    args = op.spell(LAYOUTS[layout](x), *options)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    results = tree_leaves(op.raw(*args, **op.keywords))
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before

    rows = results[0].numel() if op.picks else x.numel() // x.size(dim)
    allowed = sum(result.nbytes for result in results) + 8 * rows + (2 << 20)
    if op.name in _GROUP_STATISTICS:
        allowed += _GROUP_STATISTICS[op.name] * rows * args[-1] * x.itemsize
    if op.name in _FLATTENING and layout == "channels_last":
        allowed += x.nbytes
    assert peak <= allowed
