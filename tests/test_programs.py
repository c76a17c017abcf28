"""The benchmark's programs at their small sizes, by what can be counted exactly."""

import pytest

from fastops._tools.bench import programs
from fastops._tools.bench.programs.variants import Variants

pytestmark = [pytest.mark.codegen, pytest.mark.slow]

# Where the rules must go on saving memory, the share of stock's that they may take.
_GAINS = {"SAGEConv": 0.6, "GCNConv": 0.5, "GATConv, 4 heads": 0.5, "cross entropy": 0.5}
_GAINS |= dict.fromkeys(["label smoothing by hand", "GRPO", "distillation by Jensen-Shannon"], 0.5)


@pytest.mark.parametrize("name", programs.load())
def test_no_more_memory_and_no_more_matmuls_than_stock(name):
    found = Variants(programs.load()[name], "cpu").footprints()
    stock, ours = (found[side] for side in Variants.sides)
    assert not stock.kernels
    assert ours.matmul_flops <= stock.matmul_flops
    # A sum that must be widened needs room for its rows in float32.
    assert ours.peak_bytes <= max(_GAINS.get(name, 1.02) * stock.peak_bytes, 64 << 10)
