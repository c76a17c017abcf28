"""A 16-bit sum by index that is too small for a kernel is widened, and left to Inductor."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

import fastops
from fastops._tools.profiling import footprint

from ..helpers import assert_same, dtype_id

pytestmark = pytest.mark.codegen


@pytest.fixture(autouse=True)
def _no_kernel_pays(monkeypatch):
    from inductor_patterns.core import reasons
    from inductor_patterns.rules.index import _cost

    monkeypatch.setattr(_cost, "estimate", lambda *_: reasons.TOO_SMALL)
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield


def _spellings(base, index, values):
    rows = index.remainder(len(base))
    return (
        base.index_put((index,), values, accumulate=True),
        base.index_add(0, rows, values, alpha=2),
        base.T.index_add(1, rows, values.T),
        base.scatter_add(0, rows[:, None].expand_as(values), values),
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=dtype_id)
@pytest.mark.parametrize(("rows", "terms"), [(5, 9000), (999, 200), (20000, 9000)])
def test_each_row_is_rounded_once(device, rows, terms, dtype):
    base = torch.randint(-9, 9, (rows, 3), device=device).to(dtype)
    index = torch.tensor([1, -1, rows - 1, 1 - rows, 2], device=device).repeat(terms // 5)
    values = torch.randint(4, (terms, 3), device=device).to(dtype)
    compiled = torch.compile(_spellings)
    exact = _spellings(base.double(), index, values.double())
    assert_same(compiled(base, index, values), tuple(t.to(dtype) for t in exact))
    assert not footprint(compiled, base, index, values).kernels


@pytest.mark.parametrize("rows", [4, 5000])
def test_padding_gets_no_gradient(device, rows):
    table = torch.ones(rows, 2, dtype=torch.bfloat16, device=device, requires_grad=True)
    tokens = torch.tensor([[1, 3]], device=device).repeat(512, 1)
    looked_up = torch.compile(lambda: F.embedding(tokens, table, padding_idx=3)[:, :, 1:] * 1)()
    looked_up.backward(torch.where(tokens == 3, torch.nan, 1)[..., None].to(table))
    assert table.grad[:4].tolist() == [[0, 0], [0, 512], [0, 0], [0, 0]]


def test_the_forward_saves_no_wide_zeros_for_the_backward(device):
    def layers(x, source, target):
        for _ in range(2):
            x = torch.zeros_like(x).index_add(0, target, x.index_select(0, source))
        return x

    x = torch.ones(1000, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
    result = torch.compile(layers)(x, *torch.randint(1000, (2, 900), device=device))
    assert max(tensor.nbytes for tensor in result.grad_fn.saved_tensors) < x.nbytes


def test_sums_that_are_added_share_an_accumulator(device):
    def step(x, edges):
        pairs = zip(edges[::2], edges[1::2], strict=True)
        return sum((x[a] * x[b]).sum(-1, dtype=torch.float32).sum() for a, b in pairs) + x.sum()

    x = torch.ones(1000, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
    edges, compiled = torch.randint(4, (4, 2000), device=device), torch.compile(step)

    def gradient():
        return torch.autograd.grad(compiled(x, edges), x)[0]

    counts = 1 + edges.flatten().bincount(minlength=1000)
    torch.testing.assert_close(gradient(), counts[:, None].expand_as(x).to(x), rtol=2**-7, atol=0)
    assert footprint(gradient).peak_bytes < 4 * x.nbytes


def add(bank, index, values):
    bank.index_put_((index,), values, accumulate=True)


def test_a_few_rows_are_added_in_place(device):
    bank, values = (torch.ones(n, 64, dtype=torch.bfloat16, device=device) for n in (10**5, 32))
    inputs, compiled = (bank, torch.arange(32, device=device) // 2, values), torch.compile(add)
    compiled(*inputs)
    assert_same(bank[:17, 0], bank.new_tensor([3] * 16 + [1]))
    assert footprint(compiled, *inputs).peak_bytes < bank.nbytes / 100
    assert [d.fired for d in fastops.explain(add, *inputs)] == [True]


def ones_at_row_0(terms, rows, device):
    bank, values = (torch.ones(n, 4, dtype=torch.bfloat16, device=device) for n in (rows, terms))
    return bank - 1, torch.zeros(terms, dtype=torch.long, device=device), values


def test_the_sum_stays_wide_once_its_sizes_have_become_dynamic(device):
    compiled = torch.compile(add)
    for terms in (512, 1024, 2048):
        inputs = ones_at_row_0(terms, 8, device)
        compiled(*inputs)
        assert inputs[0][0].tolist() == [terms] * 4


@pytest.mark.parametrize("dynamic", [False, True])
def test_pairs_of_indices_are_compared_only_if_they_stay_few(device, dynamic):
    compiled = torch.compile(add, dynamic=dynamic)
    _, (code,) = run_and_get_code(compiled, *ones_at_row_0(32, 1000, device))
    assert ("searchsorted" in code or "bucketize" in code) == dynamic


def test_a_small_first_batch_does_not_cost_a_wide_row_for_each_later_term(device):
    compiled = torch.compile(add, dynamic=True)
    for terms in (32, 2**16):
        inputs = ones_at_row_0(terms, 100, device)
        compiled(*inputs)
        assert inputs[0][0].tolist() == [terms] * 4
    assert footprint(compiled, *inputs).peak_bytes < inputs[2].nbytes / 100


def test_one_graph_serves_the_whole_of_a_declared_range(device):
    compiled = torch.compile(add)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for terms in (32, 2**15):
            inputs = ones_at_row_0(terms, 1000, device)
            for batch in inputs[1:]:
                torch._dynamo.mark_dynamic(batch, 0, min=2, max=2**16)
            compiled(*inputs)
            assert inputs[0][0].tolist() == [terms] * 4
