"""The rule for `nn.EmbeddingBag`."""

import pytest
import torch
import torch.nn.functional as F

import fastops

from ..helpers import dtype_id
from .graphs import check, compile_and_run, evaluate
from .test_index import indices, leaf


def bags(device, dtype=torch.float32):
    """With an empty bag first, in the middle and last."""
    offsets = torch.tensor([0, 0, 7, 7, 8, 50], device=device)
    return leaf(11, 6, device=device, dtype=dtype), indices(11, 50, device=device), offsets


@pytest.mark.parametrize("padding", [None, 3])
@pytest.mark.parametrize("has_last_offset", [False, True])
@pytest.mark.parametrize("mode", ["sum", "mean", "weighted"])
def test_values_and_gradients(device, mode, has_last_offset, padding):
    def pool(table, tokens, offsets, *weights):
        options = {"include_last_offset": has_last_offset, "padding_idx": padding}
        if weights:
            return F.embedding_bag(
                tokens, table, offsets, mode="sum", per_sample_weights=weights[0], **options
            )
        return F.embedding_bag(tokens, table, offsets, mode=mode, **options)

    compiled = check(pool, *bags(device), *[leaf(50, device=device)] * (mode == "weighted"))
    assert "embedding_bag" not in compiled.text
    assert compiled.kernels.count("_index_to_csr") == 2  # of the indices, and of the offsets


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=dtype_id)
def test_bags_of_one_length_and_narrow_indices(device, dtype):
    table, tokens, _ = bags(device, dtype)
    for trains in (False, True):
        inputs = tokens.view(5, 10).int(), table.detach().requires_grad_(trains)
        assert "embedding_bag" not in check(F.embedding_bag, *inputs).text


def test_a_last_offset_before_the_end_as_in_aten():
    def pool(table):
        offsets = torch.tensor([0, 2, 4])
        return F.embedding_bag(torch.arange(6), table, offsets, include_last_offset=True)

    assert "embedding_bag" not in check(pool, leaf(6, 3)).text


def test_a_padding_row_reaches_nothing(device):
    table, tokens, offsets = bags(device)
    table = table.detach().index_fill(0, tokens[:1], torch.nan).requires_grad_()
    padding = tokens[0].item()
    compiled = compile_and_run(
        lambda t: F.embedding_bag(tokens, t, offsets, padding_idx=padding), table
    )
    assert all(result.isfinite().all() for result in compiled.results)


@pytest.mark.parametrize("options", [{"mode": "max"}, {"scale_grad_by_freq": True}], ids=str)
def test_other_modes_stay_with_aten(device, options):
    table, tokens, offsets = bags(device)
    assert not check(lambda t: F.embedding_bag(tokens, t, offsets, **options), table).kernels


@pytest.mark.parametrize(("token", "offsets"), [(11, [0]), (-1, [0]), (0, [1]), (0, [0, 3])])
def test_bad_bags_raise_on_the_cpu(token, offsets):
    inputs = torch.tensor([token, 0]), torch.ones(11, 2), torch.tensor(offsets)
    with pytest.raises((IndexError, RuntimeError), match="fastops: "):
        compile_and_run(F.embedding_bag, *inputs)


@torch._dynamo.config.patch(error_on_recompile=True)
def test_the_numbers_of_bags_and_tokens_may_vary(device):
    fastops.enable(force=True)
    compiled = torch.compile(lambda *inputs: F.embedding_bag(*inputs), dynamic=True)
    for count, step in [(50, 7), (301, 13)]:
        offsets = torch.arange(0, count, step, device=device).clone()
        inputs = indices(11, count, device=device), leaf(11, 6, device=device), offsets
        torch.testing.assert_close(evaluate(compiled, *inputs), evaluate(F.embedding_bag, *inputs))
