"""Offsets beyond 32 bits. One test takes every op, so that only one process holds the memory."""

import os

import pytest
import torch

import fastops

from ..helpers import assert_same
from .ops import OPS, map_inputs


def _check_rows_by_index(x):
    rows, last = len(x), x[-2:].normal_()
    ends = torch.tensor([rows - 2, rows - 1], device=x.device)
    assert_same(fastops.gather_scatter(x, ends, ends.flip(0), rows)[-2:], last.flip(0))
    x[:-2] = 0
    index = torch.arange(rows, device=x.device) // (rows - 1)
    assert_same(fastops.index_select_backward(x, (2, 1024), 0, index), last)


@pytest.mark.slow
def test_the_last_rows_of_more_than_2_to_the_31_elements(device):
    if device == "cpu":
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    else:
        memory = torch.cuda.mem_get_info()[0]
    if memory < 20 << 30:
        pytest.skip("needs 20 GiB")
    buffers = torch.empty(2, 2**31 + 2**22, dtype=torch.bfloat16, device=device)
    for shape in [(2**21 + 8, 1024), (2**10 + 2, 16, 2**17)]:
        buffers.zero_()
        for op in (op for op in OPS if op.kernels is None or op.is_dense):
            last = op.sample((1, *shape[1:]), 1, torch.bfloat16, device)
            free = iter(buffers)

            def embed(tail, shape=shape, free=free):
                whole = next(free)[: torch.Size(shape).numel()].view(shape)
                whole[-1:] = tail
                return whole

            expected = op.check(last, 1)
            torch.testing.assert_close(op(*map_inputs(embed, last))[-len(expected) :], expected)

        if shape[-1] == 1024:
            _check_rows_by_index(buffers[0, : 1024 * shape[0]].view(shape))
