"""Right values for any size and layout, from our own kernels."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastops._ops.core.registry import OPERATORS
from fastops._tools.profiling import kernels_run

from ..helpers import DTYPES, assert_same, dtype_id
from .ops import OPS, every_op, every_op_of_the_cores, map_inputs, tensors

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=dtype_id)


@pytest.fixture(autouse=True)
def _few_heads_in_the_interpreter(request):
    """Their kernel takes one row at a time, which is slow there. tests/ops has its thresholds."""
    given = getattr(getattr(request.node, "callspec", None), "params", {})
    is_head = "op" in given and given["op"].name.startswith("linear_")
    if is_head and given.get("backend") == "interpreter" and "kernel_runs" not in request.node.name:
        pytest.skip("too slow in the interpreter")


def test_every_public_op_is_under_the_contract():
    assert {op.name for op in OPS} == {op.name for op in OPERATORS if op.name[0] != "_"}


@every_op
def test_our_kernel_runs(op, backend):
    ran = kernels_run(op, *op.sample((9, 10), 1, device=backend.device))
    expected = [f"_{op.name}"] if op.kernels is None else op.kernels
    assert ran == sorted(f"fastops::{kernel}" for kernel in expected)


@every_op
@every_dtype
@pytest.mark.parametrize(("shape", "dim"), [((99, 45), -1), ((35, 1001), 1), ((5, 21, 4, 6), 1)])
def test_dtypes(op, backend, dtype, shape, dim):
    backend.require(dtype)
    op.check(op.sample(shape, dim, dtype, backend.device), dim)


@every_op
@pytest.mark.parametrize("shape", [(), (1,), (0,), (0, 4), (4, 0, 2), (1, 1, 5), (2, 3, 1, 4, 2)])
def test_every_axis_by_both_names(op, backend, shape):
    if (not shape and not op.takes_0d) or (0 in shape[-1:] + shape[1:2] and op.picks):
        pytest.skip("needs an axis")
    rank = max(len(shape), 1)
    for dim in range(-rank, rank):
        op.check(op.sample(shape, dim, device=backend.device), dim)


def _around(*sizes):
    return sorted({size + step for size in sizes for step in (-1, 0, 1)})


@every_op_of_the_cores
@every_dtype
def test_cpu_thresholds(op, dtype):
    # Many rows each: over a few, stock's largest error is a matter of luck.
    for n in [*range(1, 36), *_around(48, 64, 80, 128, 256, 1024, 2048, 4096, 8192)]:
        args = op.sample((131 + 30000 // n, n), 1, dtype)
        result = op.check(args, 1)
        # A row alone takes other paths, to the same bits.
        assert_same(op(*map_inputs(lambda t: t[-1:], args)), result[-1:])
    for n in (2, *_around(8, 256, 512)):
        for inner in _around(4, 16, 64, 256):
            op.check(op.sample((1 + 1000 // inner, n, inner), 1, dtype), 1)
    for inner in _around(1024):
        op.check(op.sample((3, inner), 0, dtype), 0)


@every_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_id)
@pytest.mark.parametrize(("shape", "dim"), [((1, 512), 1), ((1, 4099), 1), ((1, 9, 1031), 1)])
def test_cpu_non_temporal_stores(op, dtype, shape, dim):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        outer = (7 << 20) // dtype.itemsize // math.prod(shape)
        op.check(op.sample((outer, *shape[1:]), dim, dtype), dim)
    finally:
        torch.set_num_threads(threads)


# Both sides of each switch of the launch tables; `None` stands for many rows.
_TILINGS = [
    *((None, n) for n in (2, 7, 8, 127, 129, 16384, 16385, 24577, 40961, 81921)),
    *((1, n) for n in (32768, 32769, 2**18 + 1)),
    *((1, n, 24) for n in (8, 9, 32, 33, 65, 257, 513, 1024, 1025)),
    (None, 1025, 32),
    (9, 9000, 3),
    (2, 130, 7),
    (1, 1032, 67),
    (1, 5000, 32),
]


@every_op_of_the_cores
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=dtype_id)
@pytest.mark.parametrize("shape", _TILINGS, ids=str)
def test_tilings(op, backend, shape, dtype):
    if backend.name == "interpreter" and dtype == torch.float16 and shape[1] > 16384:
        pytest.skip("too slow, and float32 takes the same paths")
    shape = [size or backend.many for size in shape]
    op.check(op.sample(shape, 1, dtype, backend.device), 1)


def _surrounded(x, padding, step=1):
    """A view with the values of `x`, and NaN wherever a kernel must not look."""
    buffer = x.new_full(
        [size * step + 2 * pad for size, pad in zip(x.shape, padding, strict=True)], math.nan
    )
    view = buffer[
        tuple(slice(p, p + s * step, step) for s, p in zip(x.shape, padding, strict=True))
    ]
    return view.copy_(x)


LAYOUTS = {
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT.contiguous().mT,
    "reversed": lambda x: x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
    "sliced": lambda x: _surrounded(x, (0, 0, 0, 3)),
    "cropped": lambda x: _surrounded(x, (1, 1, 1, 1)),
    "stepped": lambda x: _surrounded(x, (0, 0, 0, 0), step=2),
    "offset": lambda x: _surrounded(x.flatten(), (1,)).view(x.shape),
    "expanded_first": lambda x: x[:1].expand(x.shape),
    "expanded_last": lambda x: x[..., :1].expand(x.shape),
    "negated_lazily": lambda x: torch._neg_view(-x),
}


@every_op
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dim", [1, 3])
def test_layouts_are_read_and_never_written(op, backend, layout, dim):
    dense = op.sample((2, 5, 3, 36), dim, device=backend.device)
    first_only = (LAYOUTS[layout](dense[0]), *dense[1:])
    for args in (map_inputs(LAYOUTS[layout], dense), first_only):
        before = [t.clone() for t in tensors(args)]
        op.check(args, dim)
        assert_same(tensors(args), before)


@every_op
@pytest.mark.parametrize("n", [150, 1001, 40001])
def test_misaligned_rows_do_not_leak_into_each_other(op, backend, n):
    args = op.sample((8, n), 1, torch.float16, backend.device)
    if backend.name == "interpreter" and n > 1001 and not (op.kernels is None or op.is_dense):
        pytest.skip("too slow")
    if backend.name == "interpreter" and n > 1001:
        args = map_inputs(lambda t: t[:3], args)
    args[0][::2] = math.nan
    result = op.check(args, 1)
    assert op.axis_at is None or result[1::2].isfinite().all()


@every_op
@pytest.mark.parametrize("layout", ["transposed", "sliced", "offset", "expanded_last"])
def test_upstream_gradients_of_any_layout(op, backend, layout):
    args = op.sample((2, 5, 3, 36), 1, torch.float64, backend.device, requires_grad=True)
    result = op(*args)
    grad_output = torch.randn_like(result)
    grad_output = LAYOUTS[layout](grad_output.view(*[1] * (4 - result.dim()), *result.shape)).view(
        result.shape
    )
    before = [t.detach().clone() for t in (*tensors(args), result, grad_output)]
    first, second = (
        torch.autograd.grad(result, tensors(args), grad_output, retain_graph=True) for _ in range(2)
    )
    torch.testing.assert_close(
        first, torch.autograd.grad(op.stock(*args), tensors(args), grad_output)
    )
    assert_same(first, second)
    assert_same([*tensors(args), result, grad_output], before)


@every_op
@pytest.mark.parametrize(("shape", "dim"), [((3, 70001), 1), ((3000, 20), 0), ((90, 700), 1)])
def test_same_bits_on_every_run_and_thread_count(op, device, shape, dim):
    args = op.sample(shape, dim, device=device)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 5, 5):
            torch.set_num_threads(count)
            results.append(op(*args))
    finally:
        torch.set_num_threads(threads)
    assert_same(results[1:], results[:1] * 3)


@every_op
@given(data=st.data())
def test_random_shapes_strides_and_non_finite_values(op, data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 7, 16, 33]), min_size=1, max_size=4))
    dim = data.draw(st.integers(0, len(shape) - 1))
    order = data.draw(st.permutations(range(len(shape))))
    torch.manual_seed(0)
    args = op.sample(shape, dim, data.draw(st.sampled_from(DTYPES)))
    for special in data.draw(
        st.lists(st.sampled_from([math.inf, -math.inf, math.nan]), max_size=2)
    ):
        # Infinite gradients give NaN or inf by the order of operations, in stock too.
        if len(tensors(args)) == 1 or math.isnan(special):
            args[0].view(-1)[data.draw(st.integers(0, math.prod(shape) - 1))] = special
    back = [order.index(axis) for axis in range(len(shape))]
    op.check(map_inputs(lambda t: t.permute(order).contiguous().permute(back), args), dim)
