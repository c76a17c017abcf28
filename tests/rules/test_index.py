"""The rules for adding by index."""

import logging
import math

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

import fastops

from ..helpers import assert_same, dtype_id
from .graphs import check, compile_and_run, evaluate

SUM = ["_index_to_csr", "_segment_reduce"]
UNSORTED_SUM = ["_scatter_add"]


def leaf(*shape, device="cpu", dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device=device, requires_grad=True)


def indices(rows, *shape, device="cpu"):
    return torch.randint(rows, shape, device=device)


def scatter(messages, dst, rows):
    index = dst.view(-1, *[1] * (messages.dim() - 1)).expand_as(messages)
    return messages.new_zeros(rows, *messages.shape[1:]).scatter_add_(0, index, messages)


def test_the_gradient_of_index_select(device):
    x, index = leaf(3, 9, 6, device=device), indices(9, 20, device=device)
    assert_expected_inline(
        check(lambda x, index: x.index_select(1, index), x, index).text.split("--\n")[1],
        """\
fastops._index_to_csr(int64, 9, True, None)
<built-in function getitem>(int, 0)
<built-in function getitem>(int, 1)
fastops._segment_reduce([float32], [], edge 0, 1, int64, int64, sum, float32, None)""",
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_id)
def test_every_spelling(device, dtype):
    def function(x, y, i, j):
        rows = j.view(-1, 1)
        return (
            x.index_select(-1, i[0] % 6),
            y[i],
            torch.zeros_like(x).index_add(0, j, y.flip(0), alpha=2),
            x.clone().index_add_(0, j, y.cos()),
            x.scatter_add(0, rows.repeat(1, 6), y.sin()),
            x.detach().scatter_reduce(0, rows.expand(-1, 6), y.detach(), "sum"),
            x.T.scatter_add(1, j.expand(6, -1), y.T),
        )

    x, y = (leaf(n, 6, dtype=dtype, device=device) for n in (9, 12))
    compiled = check(
        function, x, y, indices(12, 2, 5, device=device), indices(9, 12, device=device)
    )
    assert compiled.kernels.count("_segment_reduce") == 7
    assert not any(name in compiled.text for name in ("scatter", "index_put", "index_add"))


@pytest.mark.parametrize("options", [{}, {"padding_idx": 2, "scale_grad_by_freq": True}], ids=str)
def test_an_embedding_with_tied_weights(device, options):
    def function(weight, tokens):
        return F.linear(F.embedding(tokens, weight, **options), weight)

    inputs = leaf(5, 8, device=device), indices(5, 4, 7, device=device).int()
    if (
        options and device == "cuda"
    ):  # whose eager gradient counts frequencies wrongly for few tokens
        inputs = inputs[0], indices(5, 4, 800, device=device)
    assert check(function, *inputs).kernels == SUM


def test_padding_gets_no_gradient(device):
    weight, tokens = leaf(5, 8, device=device), torch.tensor([[2, 1, 2]], device=device)
    compiled = compile_and_run(
        lambda w, t: F.embedding(t, w, 2) / (t != 2)[..., None], weight, tokens
    )
    assert compiled.kernels == SUM
    assert compiled.results[1].any(1).tolist() == [False, True, False, False, False]


def test_negative_indices_wrap_where_stocks_do(device):
    x, index = leaf(9, 6, device=device), indices(18, 2, 20, device=device) - 9

    def function(x, index):
        return x[index[0]], torch.zeros_like(x).index_put((index[1],), x[index[0]], True)

    assert check(function, x, index).kernels.count("_segment_reduce") == 3


def test_negative_indices_raise_where_stocks_do():
    with pytest.raises(IndexError, match="index -1"):
        compile_and_run(lambda m, dst: scatter(m, dst, 4), leaf(2, 6), torch.tensor([0, -1]))


def test_gather_scale_and_scatter(device):
    def function(x, weight, edges):
        return scatter(weight.view(-1, 1) * x.index_select(0, edges[0]), edges[1], 7)

    inputs = leaf(9, 6, device=device), leaf(20, device=device), indices(7, 2, 20, device=device)
    assert_expected_inline(
        check(function, *(t.detach() for t in inputs)).text,
        """\
aten.select.int(int64, 0, 1)
fastops._index_to_csr(int64, 7, False, None)
<built-in function getitem>(int, 0)
<built-in function getitem>(int, 1)
aten.reshape(float32, [-1, 1])
aten.expand(float32, [-1, 6])
aten.select.int(int64, 0, 0)
fastops._segment_reduce([float32, float32], [int64], edge 1;wrap 0 0;mul 0 1, 0, int64, int64, sum, float32, None)""",  # noqa: E501
    )
    assert check(function, *inputs).kernels == SUM * 2


@pytest.mark.parametrize(
    "message",
    [
        lambda x, w: x * w[:, :1, None],
        lambda x, w: w[..., None].expand_as(x) * x * 0.5,
        lambda x, w: (x.bfloat16() * w[..., None]) * w[:, 1:, None],
    ],
    ids=["edge", "head", "two"],
)
def test_weights(caplog, message):
    def function(x, w, edges):
        return scatter(message(x[edges[0]], w), edges[1], 7)

    with caplog.at_level(logging.INFO, "fastops"):
        inputs = leaf(9, 2, 5), leaf(20, 2), indices(7, 2, 20)
        check(function, *inputs, eps=torch.finfo(torch.bfloat16).eps)
    assert sum("gather_scatter fired" in line for line in caplog.messages) == 2


def test_other_scatters_are_left_alone():
    def function(x, y, index, each):
        rows = index.view(-1, 1).expand(-1, 6)
        return (
            x.scatter_add(0, each, y),
            x.scatter_add(0, rows[:, :3], y),
            x.scatter_add(0, rows[:4], y),
            x.scatter_reduce(0, rows, y, "prod"),
            x.index_put((index, index % 6), y[:, 0], True),
            x.index_put((index[:1],), y[:1]),
            x.long().index_add(0, index, y.long()).float(),
        )

    inputs = torch.randn(9, 6), torch.randn(20, 6), indices(9, 20), indices(9, 20, 6)
    assert not check(function, *inputs).kernels


def test_counting_needs_only_the_groups(device):
    def degrees(x, dst):
        return x.new_zeros(3).scatter_add_(0, dst, x.new_ones(len(dst)))

    x, dst = torch.zeros(1, device=device).bfloat16(), torch.ones(4096, device=device).long()
    compiled = compile_and_run(degrees, x, dst)
    assert compiled.kernels == ["_index_to_csr"]
    assert compiled.results[0].tolist() == [0, 4096, 0]


@pytest.mark.codegen
def test_16_bit_sums_are_taken_at_any_size(device):
    x, index = (
        leaf(3, 2, dtype=torch.bfloat16, device=device),
        torch.ones(4096, device=device).long(),
    )
    torch.compile(lambda x: x[index].float().sum())(x).backward()
    assert x.grad[:, 0].tolist() == [0, 4096, 0]


@torch._inductor.config.patch({"cpp.threads": 2})
def test_default_settings(device):
    def kernels(n, width):
        inputs = leaf(5000, width, device=device), indices(5000, n, device=device)
        return check(lambda x, index: x[index], *inputs, force=False).kernels

    large = 60000, 2048 if device == "cuda" else 32
    expected = SUM if device == "cuda" else UNSORTED_SUM  # sorted indices would raise the peak
    assert kernels(*large) == expected
    assert not kernels(10, 32)
    torch.use_deterministic_algorithms(True)
    try:
        assert kernels(*large) == expected
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(("threads", "kernels"), [(2, SUM), (16, [])])
def test_few_threads_take_long_over_few_atomics(threads, kernels):
    inputs = leaf(500, 256), indices(500, 200)
    with torch._inductor.config.patch({"cpp.threads": threads}):
        assert check(lambda x, index: x[index], *inputs, force=False).kernels == kernels


@torch._inductor.config.patch({"cpp.threads": 1})
def test_one_threads_plain_adds_are_left_while_they_hit_the_cache():
    def kernels(rows, width):
        inputs = leaf(rows, width), indices(rows, 60000)
        return check(lambda x, index: x[index], *inputs, force=False).kernels

    assert not kernels(5000, 32)
    assert kernels(100000, 128) == UNSORTED_SUM


def test_an_input_that_is_added_to_in_place(device):
    def function(x, index, y):
        return x.index_add_(0, index, y).sum()

    x, y, index = (torch.ones(shape, device=device) for shape in [(5, 3), (4, 3), (4,)])
    fastops.enable(force=True)
    assert torch.compile(function)(x, index.long(), y) == 27
    assert_same(x[:, 0], x.new_tensor([1, 5, 1, 1, 1]))


def test_odd_factors_and_ranks():
    def function(x, weight, one, vector):
        def messages(factor):
            return torch.zeros_like(x).index_add(0, one, x[one] * factor)

        infinite = messages(math.inf).detach().isinf().float()
        lone = vector.scatter_add(0, one[0], vector[0])
        return messages(weight), messages(len(x)), infinite, messages(math.inf)[0].detach(), lone

    inputs = leaf(5, 1, 3, 4), leaf(3, 1), torch.tensor([2]), torch.randn(5)
    assert "_segment_reduce" in check(function, *inputs, dynamic=True).kernels


def test_empty_rows_keep_the_sign_of_their_zero(device):
    def function(x, base, src, dst):
        zeros = torch.zeros_like(x)
        return (
            zeros.index_add(0, dst, -2 * x[src]),
            zeros.index_add(0, dst, x[:3], alpha=-1),
            zeros[:, 0].index_add(0, dst, x.new_full((3,), -1.0)),
            base.index_add(0, dst, x[src]),
            base[:, 0].index_add(0, dst, x.new_ones(3)),
            # Triton makes a constant -0 into +0, under stock too.
            torch.full_like(x, 0.0 if x.is_cuda else -0.0).index_add(0, dst, x[src]),
        )

    x, edges = torch.randn(9, 6, device=device), indices(9, 2, 3, device=device)
    inputs = x, -torch.zeros_like(x), *edges
    compiled = check(function, *inputs)
    assert compiled.kernels.count("_segment_reduce") == 4
    assert_same(*([t.signbit() for t in run] for run in (compiled.results, function(*inputs))))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="stock drops the pair of casts")
@torch._inductor.config.patch(emulate_precision_casts=True)
def test_a_rounding_that_is_asked_for_is_kept(device):
    def function(x, src, dst):
        return torch.zeros_like(x).index_add(0, dst, x[src].bfloat16().float())

    x, edges = torch.randn(9, 6, device=device), indices(9, 2, 20, device=device)
    assert check(function, x, *edges).kernels == SUM


def test_no_edges_left_beside_dynamic_sizes():
    def function(x, weight, edges, kept):
        src, dst = edges[:, kept]
        return scatter(x[src] * weight[kept], dst, len(x)), x[kept[: len(x)]][:, edges % 3]

    fastops.enable(force=True)
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for kept in (torch.arange(9) % 2 == 0, torch.zeros(9, dtype=torch.bool)):
        inputs = leaf(5, 3, 4), leaf(9, 3, 1), indices(5, 2, 9), kept
        torch.testing.assert_close(evaluate(compiled, *inputs), evaluate(function, *inputs))


@torch._dynamo.config.patch(error_on_recompile=True)
def test_sizes_that_change_or_depend_on_the_data(device):
    def function(x, weight, edges):
        kept = edges[0] != edges[1]
        src, dst = edges[:, kept]
        return scatter(x[src] * weight[kept, None], dst, len(x)), x[edges]

    fastops.enable(force=True)
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for rows, n, spread in [(9, 20, 9), (70, 5000, 70), (5, 8, 1)]:
        x, weight = leaf(rows, 6, device=device), torch.randn(n, device=device)
        inputs = x, weight, indices(spread, 2, n, device=device)
        torch.testing.assert_close(evaluate(compiled, *inputs), evaluate(function, *inputs))
