"""Under dynamic shapes, the first batch does not decide for good."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

import fastops
from fastops._tools.profiling import kernels_run


def log_probs(x):
    return x.log_softmax(-1)


def fires_at(function, sizes, **options):
    """Whether a kernel ran on each batch, and how often the function was compiled."""
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(function, backend=counter, **options)
    return [bool(kernels_run(compiled, x)) for x in sizes], counter.frame_count


def batches(*rows):
    return [torch.randn(n, 200) for n in rows]


def test_a_small_step_is_compiled_again_once_a_batch_is_large():
    with fresh_cache():  # an earlier run's graph for large batches would serve the small ones
        found = fires_at(log_probs, batches(4, 7, 9000, 20000, 3), dynamic=True)
    assert found == ([False, False, True, True, True], 2)


def test_a_step_that_can_afford_the_call_fires_at_once():
    matrix = torch.randn(200, 200)
    heavy = torch.randn(1024, 1024)
    found = fires_at(
        lambda x: (log_probs(x @ matrix), heavy @ heavy), batches(4, 9000), dynamic=True
    )
    assert found == ([True, True], 1)


@pytest.mark.parametrize(("most", "fires"), [(8, False), (10**5, True)])
def test_a_range_that_the_user_gave_is_not_narrowed(most, fires):
    sizes = batches(4, min(most, 9000))
    torch._dynamo.mark_dynamic(sizes[0], 0, min=2, max=most)
    with fresh_cache():  # torch would apply the range of a cached graph
        assert fires_at(log_probs, sizes) == ([fires, fires], 1)


def test_no_recompile_is_planned_where_it_would_raise():
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert fires_at(log_probs, batches(4, 9000), dynamic=True) == ([True, True], 1)


def cached(rows):
    torch.compiler.reset()
    counters.clear()
    kernels = kernels_run(torch.compile(log_probs, dynamic=True), *batches(rows))
    return bool(kernels), counters["aot_autograd"]["autograd_cache_hit"]


def test_the_cache_serves_other_sizes_until_the_decision_would_change():
    with fresh_cache():
        found = [cached(rows) for rows in (3, 5, 9000, 70000)]
    assert found == [(False, 0), (False, 1), (True, 0), (True, 1)]


def test_with_the_rules_off_it_serves_every_size():
    fastops.disable()
    with fresh_cache():
        assert [cached(rows) for rows in (100, 130, 9000)] == [(False, 0), (False, 1), (False, 1)]
