"""Inductor's workers compile a graph's Triton kernels, so that no first launch has to."""

import pytest

from ..conftest import needs_gpu
from ..helpers import run_python

pytest.importorskip("triton")

_LISTEN = """
        import torch, triton
        import fastops

        hits = {}
        def listen(metadata, cache_hit, **_):
            hits[metadata["name"]] = hits.get(metadata["name"], True) and cache_hit
        triton.knobs.compilation.listener = listen
"""


def run_with_workers(source, cache):
    settings = {"TORCHINDUCTOR_COMPILE_THREADS": "2", "TRITON_INTERPRET": "0"}
    run_python(_LISTEN + source, TRITON_CACHE_DIR=str(cache), **settings)


@pytest.mark.slow
def test_a_launch_finds_what_a_worker_has_compiled(tmp_path):
    source = """
        from unittest import mock
        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental.proxy_tensor import make_fx
        from fastops._compile import precompile
        from fastops._ops.core.registry import TRITON_KERNELS
        from fastops._triton import launcher
        from tests.kernels import pretending

        def inputs(device):
            x = torch.empty(900, 8, device=device)
            misaligned = torch.empty(7201, device=device).as_strided((900, 8), (8, 1), 1)
            return x, misaligned, torch.empty(70000, dtype=torch.int64, device=device)

        def step(kernel, x, misaligned, index):
            csr = kernel("_index_to_csr")(index, x.size(0), False, None)
            messages = [x], [index], "gather 0 0", 0
            sums = kernel("_segment_reduce")(*messages, *csr, "sum", x.dtype, None)
            return sums, kernel("_softmax")(misaligned, 1, x.dtype, 1.0)

        def traced(*tensors):
            return step(lambda name: getattr(torch.ops.fastops, name).default, *tensors)

        with FakeTensorMode():
            graph = make_fx(traced)(*inputs("cuda")).graph
        with (
            mock.patch.object(launcher, "hardware", return_value=launcher.Hardware(80, True)),
            mock.patch.object(fastops._gpu, "capability", return_value=(9, 0)),
        ):
            jobs = precompile.start(graph)
            assert precompile.start(graph) == jobs
        assert [job.result() for job in jobs] == [None] * 3 and not hits

        with pretending(90, []):
            step(TRITON_KERNELS.get, *inputs("cpu"))
        names = "_write_rows", "_search_runs", "reduce_segments", "merge_chunks", "reduce_rows"
        assert hits == dict.fromkeys(names, True), hits
    """
    run_with_workers(source, tmp_path)


@needs_gpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_training_step_on_the_gpu_compiles_none_of_ours_itself(tmp_path, dynamic):
    source = f"""
        def layer(x, edges):
            return torch.zeros_like(x).index_add(0, edges[1], x[edges[0]].tanh())

        fastops.enable(force=True)
        x = torch.randn(9000, 64, device="cuda", requires_grad=True)
        edges = torch.randint(9000, (2, 70000), device="cuda")
        compiled = torch.compile(layer, dynamic={dynamic}, options={{"fx_graph_cache": False}})
        compiled(x, edges).sum().backward()
        assert hits["_write_rows"] and hits["reduce_segments"] and hits["merge_chunks"], hits
    """
    run_with_workers(source, tmp_path)
