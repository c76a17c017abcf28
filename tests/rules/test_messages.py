"""The rules that compute messages inside the segment kernels."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import fastops
from fastops._tools.profiling import footprint

from ..helpers import assert_same, dtype_id
from .graphs import check, compile_and_run, evaluate
from .test_index import indices, leaf, scatter

NODES, EDGES = 9, 400


def graph(device, dtype=torch.float32, width=(6,)):
    x, edge = (leaf(n, *width, device=device, dtype=dtype) for n in (NODES, EDGES))
    return x, edge, indices(NODES - 1, 2, EDGES, device=device)


def reduce_by(messages, dst, reduce, base=None):
    """As PyTorch Geometric spells it, unless there is a base."""
    index = dst.view(-1, *[1] * (messages.dim() - 1)).expand_as(messages)
    start = messages.new_zeros(NODES, *messages.shape[1:]) if base is None else base
    return start.scatter_reduce(0, index, messages, reduce, include_self=base is not None)


def edge_softmax(logits, dst):
    exps = (logits - reduce_by(logits.detach(), dst, "amax")[dst]).exp()
    return exps / (scatter(exps, dst, NODES) + 1e-16)[dst]


def leaves_no_scatter(compiled):
    return not any(
        f"aten.{name}" in compiled.text for name in ("scatter", "index_put", "index_add")
    )


_FUNCTIONS = {
    **{
        name: getattr(F, name) for name in ("relu", "leaky_relu", "elu", "silu", "softplus", "mish")
    },
    **{name: getattr(torch, name) for name in ("sigmoid", "tanh", "abs", "expm1", "square")},
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "clamp": lambda x: x.clamp(-0.5, 1),
    "roots": lambda x: (x * x + 1).sqrt() + (x * x + 2).rsqrt() - (x * x + 1).reciprocal(),
    "logarithms": lambda x: (x * x + 0.1).log() + (x * x).log1p() + (x * x + 1) ** -2 + x**3,
    "logic": lambda x: torch.where((x > 0) & ~(x >= 1) | x.isnan(), -x, x.sign() * 3),
    "alpha": lambda x: torch.sub(x, x.exp(), alpha=0.25) + (1 - x) / 3,
}


@pytest.mark.parametrize("name", _FUNCTIONS)
def test_a_known_function_is_computed_in_the_kernel(device, name):
    def layer(x, edges):
        return scatter(_FUNCTIONS[name](x[edges[0]] - x[edges[1]]), edges[1], NODES)

    compiled = check(layer, *graph(device)[::2], truth=torch.float64)
    assert compiled.kernels.count("_segment_reduce") == 3
    assert "aten.index" not in compiled.text


def test_an_unknown_function_ends_the_expression(device):
    def layer(x, edge, edges):
        return scatter(x[edges[0]] * edge[:, :1].erf() + x.erf()[edges[1]], edges[1], NODES)

    x, edge, edges = graph(device)
    compiled = check(layer, x.detach(), edge.detach(), edges)
    assert compiled.kernels == ["_index_to_csr", "_segment_reduce"]
    assert compiled.text.count("aten.erf") == 2
    assert not any(f"aten.{name}" in compiled.text for name in ("index", "mul", "add"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=dtype_id)
@pytest.mark.parametrize("has_base", [False, True])
@pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "amin"])
def test_every_reduction(device, reduce, has_base, dtype):
    def layer(x, edge, edges):
        return reduce_by(x[edges[0]] * edge, edges[1], reduce, x * 2 if has_base else None)

    compiled = check(layer, *graph(device, dtype))
    assert "aten.mul" not in "".join(compiled.graphs[0]) or has_base
    assert "scatter_reduce" not in compiled.text


@pytest.mark.parametrize("reduce", ["mean", "amax"])
@pytest.mark.filterwarnings("ignore:index_reduce")
def test_index_reduce_keeps_the_rows_that_it_leaves_out(device, reduce):
    def layer(x, edge, edges):
        return x.index_reduce(0, edges[1], edge.relu() + x[edges[0]], reduce, include_self=False)

    compiled = check(layer, *graph(device))
    assert "index_reduce" not in compiled.text


@pytest.mark.codegen
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_id)
def test_a_maximum_finds_its_ties_wherever_the_gradient_is_computed(device, dtype):
    """The gradient of the weights is a sum of Inductor's, which rounds the messages otherwise."""

    def layer(x, weight, bias, edges):
        messages = (x[edges[0]] * weight + bias).tanh() * 3
        return [reduce_by(messages, edges[1], reduce) for reduce in ("amax", "amin")]

    x, _, edges = graph(device, dtype)
    weight, bias = leaf(EDGES, 1, dtype=dtype, device=device), torch.zeros_like(x[0]) + 0.1
    fastops.enable(force=True)
    inputs = [t.detach().mul(0.1).requires_grad_() for t in (x, weight, bias)]
    results = torch.compile(layer)(*inputs, edges)
    gradients = torch.autograd.grad(sum(result.sum() for result in results), inputs)
    assert all(gradient.isfinite().all() for gradient in gradients)
    # Each maximum hands its whole gradient to its winners.
    slopes = sum(3 - result[: NODES - 1].float() ** 2 / 3 for result in results).sum(0)
    torch.testing.assert_close(
        gradients[2].float(), slopes, rtol=8 * torch.finfo(dtype).eps, atol=0
    )


_WINNERS = {
    "direct": lambda m, largest: m == largest(m),
    "masked": lambda m, largest: m == largest(m.masked_fill(m < -0.99, -9)),
    "negated": lambda m, largest: m == -largest(-m),
    "subtracted": lambda m, largest: m - largest(m) == 0,
    "widened": lambda m, largest: m.double() == largest(m).double(),
}


@pytest.mark.codegen
@pytest.mark.parametrize("name", [*_WINNERS, "returned"])
def test_a_program_finds_the_winners_of_a_maximum(device, name):
    def winners(x, edge, edges):
        def largest(messages):
            return reduce_by(messages, edges[1], "amax")[edges[1]]

        messages = (x[edges[0]] * edge / 8).tanh()
        return (
            (messages, largest(messages))
            if name == "returned"
            else _WINNERS[name](messages, largest)
        )

    inputs = [t.detach() for t in graph(device)]
    fastops.enable(force=True)
    found, expected = (f(*inputs) for f in (torch.compile(winners), winners))
    assert_same(*(torch.eq(*r) if name == "returned" else r for r in (found, expected)))


def test_a_softmax_over_each_feature_stores_no_message(device):
    def layer(x, edges):
        messages = x[edges[0]].relu() + 1e-7
        return scatter(messages * edge_softmax(messages * 2, edges[1]), edges[1], NODES)

    assert "aten.index" not in check(layer, *graph(device)[::2]).text


@pytest.mark.codegen
def test_inductors_own_maximum_is_compared_with_its_own_messages(device):
    def layer(x, edge, edges):
        largest = (x[edges[0]].exp() * x[edges[1]] + x[edges[0]].tanh()).amax(1, keepdim=True)
        return scatter(largest * edge, edges[1], NODES)

    check(layer, *graph(device))


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_attention_with_heads(device, dropout):
    def layer(x, vector, edges):
        source, target = edges
        logits = (F.leaky_relu(x[source] + x[target]) * vector).sum(-1)
        weights = F.dropout(edge_softmax(logits, target), dropout)
        return scatter((x[source] * weights[..., None]).flatten(1), target, NODES)

    x, _, edges = graph(device, width=(3, 8))
    inputs = x, leaf(1, 3, 8, device=device), edges
    with torch._inductor.config.patch(fallback_random=True):
        torch.manual_seed(1)
        compiled = compile_and_run(layer, *inputs)
        torch.manual_seed(1)
    torch.testing.assert_close(compiled.results, evaluate(layer, *inputs), rtol=1e-3, atol=1e-3)
    assert compiled.kernels.count("_index_to_csr") == 2
    assert leaves_no_scatter(compiled)
    assert "None, sum, float32, None)" in compiled.text  # the vector's gradient needs no `perm`


@pytest.mark.codegen
@pytest.mark.parametrize("selects", [False, True], ids=["all edges", "some"])
def test_no_message_is_stored_or_saved(firing, selects):
    def layer(x, edges):
        source, target = edges[:, edges[0] != edges[1]] if selects else edges
        h = x.tanh()
        weights = edge_softmax((h[source] * h[target]).sum(1, keepdim=True), target)
        gated = (h[source] + h[target]).sigmoid() * h[source]
        return scatter(gated * weights, target, NODES) + reduce_by(h[source], target, "amax")

    x, edges = leaf(NODES, 256, device=firing), indices(NODES, 2, 8000, device=firing)
    compiled = torch.compile(layer, fullgraph=True)
    torch.testing.assert_close(
        *(evaluate(f, x, edges) for f in (compiled, layer)), rtol=1e-3, atol=1e-3
    )
    assert footprint(evaluate, compiled, x, edges).peak_bytes < 8000 * 256


def test_a_mask_is_saved_where_it_is_smaller_than_what_it_is_made_from(device):
    def layer(x, edge, edges):
        return scatter((x[edges[0]] + edge).relu(), edges[1], NODES)

    x, edge, edges = graph(device)
    compiled = check(layer, x, edge.detach(), edges)
    assert "_segment_reduce([bool, float32]" in "".join(compiled.graphs[1])
    assert ("_edge_map" in compiled.kernels) == (device == "cpu")


def test_a_mixture_of_experts_combines_and_takes_its_gradient(device):
    def combine(outputs, gates, slots):
        return (outputs[slots] * gates[..., None]).sum(1)

    inputs = (
        leaf(30, 8, device=device),
        leaf(10, 3, device=device),
        indices(30, 10, 3, device=device),
    )
    assert "gather 0 0" in check(combine, *inputs).text


def test_sums_over_pairs_or_down_many_columns_are_left(device):
    def sums(a, weight, x):
        return (a[:, :, None] - a[:, None, :]).square().sum(0), (weight * x).sum(0)

    shapes = (4096, 16), (64, 128, 1), (64, 128, 256)
    inputs = [torch.randn(shape, device=device) for shape in shapes]
    assert "_segment_reduce" not in check(sums, *inputs, force=False).kernels


def test_values_that_broadcast(device):
    def function(x, edges):
        return x.index_put((edges,), x[0], True), x.index_put((edges,), x[:2, None], True)

    x, _, edges = graph(device, torch.bfloat16)
    assert leaves_no_scatter(check(function, x.detach(), edges))


@torch._dynamo.config.patch(error_on_recompile=True)
def test_sizes_and_numbers_may_vary(device):
    def layer(x, weight, edges):
        messages = x[edges[0]].unflatten(1, (2, -1)) * weight[..., None] / math.sqrt(x.size(1))
        return scatter((messages.flatten(1) + x[0]) * len(x), edges[1], len(x))

    fastops.enable(force=True)
    compiled = torch.compile(layer, dynamic=True, fullgraph=True)
    for nodes, count, width in [(9, 50, 12), (31, 700, 20)]:
        x, weight = leaf(nodes, width, device=device), leaf(count, 2, device=device)
        inputs = x, weight, indices(nodes, 2, count, device=device)
        expected = evaluate(layer, *inputs)
        torch.testing.assert_close(evaluate(compiled, *inputs), expected, rtol=1e-3, atol=1e-3)


def test_more_indices_and_operands_than_a_kernel_takes(device):
    def layer(x, edges):
        total = sum((x * i)[index] for i, index in enumerate(edges[1:]))
        return scatter(total, edges[0], NODES)

    compiled = check(layer, leaf(NODES, 4, device=device), indices(NODES, 15, 30, device=device))
    assert leaves_no_scatter(compiled)


@pytest.mark.codegen
def test_the_same_bits_on_every_run(firing):
    def layer(x, edges):
        source, target = edges
        weights = edge_softmax(x[source, :2] + x[target, :2], target)
        return scatter(x[source] * weights[:, :1], target, NODES)

    x, edges = leaf(NODES, 64, device=firing).detach(), indices(NODES, 2, 30000, device=firing)
    compiled = torch.compile(layer)
    assert_same(*(compiled(x, edges) for _ in range(2)))


_UNARY = [torch.relu, torch.tanh, torch.sigmoid, torch.neg, torch.sin, lambda x: x.flip(1)]
_BINARY = [torch.add, torch.sub, torch.mul, torch.maximum, lambda a, b: a.where(b > 0, 0.5)]
_EXPRESSIONS = st.recursive(
    st.integers(0, 4),
    lambda inner: (
        st.tuples(st.sampled_from(_UNARY), inner)
        | st.tuples(st.sampled_from(_BINARY), inner, inner)
    ),
    max_leaves=6,
)


@settings(max_examples=10)
@given(expression=_EXPRESSIONS, reduce=st.sampled_from(["sum", "mean", "amax"]))
def test_a_layer_that_nobody_has_written(device, expression, reduce):
    def layer(x, edge, edges):
        def value(part):
            if isinstance(part, int):
                return (x[edges[0]], x[edges[1]], edge, edge[:, :1], x[:1])[part]
            return part[0](*map(value, part[1:]))

        return reduce_by(value(expression) * x[edges[0]] + edge, edges[1], reduce)

    torch.manual_seed(0)
    assert "_segment_reduce" in check(layer, *graph(device, torch.float64)).kernels
