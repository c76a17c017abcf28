"""What can be checked without a GPU of that kind: that kernels compile, or are never reached."""

import json

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import fastops
from fastops import _gpu
from fastops._compile import passes, switches

from .helpers import run_python

pytest.importorskip("triton")

# The most shared memory that a program can have, in KiB.
_SHARED = {75: 64, 80: 163, 89: 99, 120: 99}


@pytest.mark.slow
@pytest.mark.parametrize("capability", _SHARED)
def test_every_kernel_compiles(capability):
    calls = json.loads(run_python("-m", "tests.kernels", capability, TRITON_INTERPRET="0").stdout)
    kernels = [kernel for launches in calls.values() for kernel in launches]
    assert {kernel["name"] for kernel in kernels} == {
        *("reduce_rows", "map_elements", "reduce_segments", "merge_chunks", "_dot_rows"),
        *("_write_rows", "_count_smaller", "_search_runs", "map_edges", "pass_over_logits"),
        "_scale_rows",
    }
    assert max(kernel["shared"] for kernel in kernels) <= _SHARED[capability] << 10
    assert not any(kernel["float64"] for kernel in kernels)
    assert all(kernel["can_replay"] for kernel in kernels)
    assert any(kernel["waits"] for kernel in kernels) == (capability >= 90)


def test_a_new_count_costs_no_plan_and_no_trip_through_the_jit():
    source = """
        from fastops._triton.reduce import plan as dense
        from fastops._triton.segment import plan as segment
        from tests.kernels import *

        def step(nodes, edges):
            index.index_to_csr(ints(edges + 1)[edges % 2 :][:edges], nodes, False, None)
            segments(x := floats(nodes, 64), 0, nodes, edges)
            index.edge_dot(x.view(nodes, 2, 32), ints(edges), x.view(nodes, 2, 32), ints(edges))
            cross_entropy(floats(nodes, 47))
            bias.sum(x, 0, f32)

        def work():
            return len(launches), segment._plan.cache_info().misses, dense._plan.cache_info().misses

        with pretending(90, launches := []):
            step(20001, 120001)
            jit_runs, segment_plans, dense_plans = work()
            for nodes, edges in [(20000, 120000), (19999, 119998), (20480, 131072)]:
                step(nodes, edges)
            # Only a sum down all the rows is planned for their number.
            assert work() == (jit_runs, segment_plans, dense_plans + 3), (work(), jit_runs)
    """
    run_python(source, TRITON_INTERPRET="0")


@pytest.fixture(params=["rocm", "volta"])
def _gpu_without_kernels(request, monkeypatch):
    if request.param == "rocm":
        monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setattr(_gpu, "capability", lambda _: (9, 4) if request.param == "rocm" else (7, 0))


@pytest.mark.usefixtures("_gpu_without_kernels")
def test_other_gpus_get_torchs_ops():
    def program(x, target):
        return fastops.cross_entropy(fastops.softmax(x, 1), target)

    with FakeTensorMode():
        x, target = torch.empty(4, 9, device="cuda"), torch.empty(4, device="cuda").long()
        targets = {str(node.target) for node in make_fx(program)(x, target).graph.nodes}
    assert "aten._softmax.default" in targets
    assert not any("fastops" in target for target in targets)
    chained = passes.chained_passes(switches.settings(), [x])
    assert chained["joint_custom_post_pass"].settings.gpu_lacks_kernels


@pytest.mark.slow
def test_the_matmuls_fit_in_hoppers_shared_memory():
    calls = json.loads(run_python("-m", "tests.kernels", 90, TRITON_INTERPRET="0").stdout)
    shared = {
        kernel["name"]: kernel["shared"] for launches in calls.values() for kernel in launches
    }
    kinds = "logits", "exps", "gradient", "for_input"
    assert {f"_multiply_{kind}" for kind in kinds} < shared.keys()
    assert max(kernel["shared"] for launches in calls.values() for kernel in launches) <= 227 << 10
