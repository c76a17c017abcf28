"""How the rules get into torch.compile, and how they are switched."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass, CustomPartitionerFn
from torch._inductor.utils import fresh_cache

import fastops
from fastops._compile import passes
from fastops._tools.profiling import kernels_run
from inductor_patterns.core import report
from inductor_patterns.rules import RULE_NAMES

from ..helpers import run_python


def log_softmax(x):
    return x.log_softmax(-1)


def fired(**settings):
    """The kernels that a fresh compile of a training step runs."""
    torch.compiler.reset()
    compiled = torch.compile(log_softmax, **settings)
    x = torch.randn(256, 4000, requires_grad=True)
    grad_output = torch.randn_like(x)

    def step():
        return torch.autograd.grad(compiled(x), x, grad_output)

    torch.testing.assert_close(step(), torch.autograd.grad(x.log_softmax(-1), x, grad_output))
    return [name.removeprefix("fastops::") for name in kernels_run(step)]


BOTH = ["_log_softmax", "_log_softmax_backward"]


def test_import_is_light():
    run_python("""
        import sys, torch
        before = set(sys.modules)
        import fastops
        fastops.log_softmax(torch.randn(3, requires_grad=True), 0).sum().backward()
        heavy = ("torch._inductor", "torch._dynamo", "triton", "sympy")
        assert not [name for name in set(sys.modules) - before if name.startswith(heavy)]
        assert not torch.cuda.is_initialized()
    """)


_PROGRAM = """
    import torch
    {setup}
    compiled = torch.compile(lambda x: x.softmax(0).log(), {settings})
    result = compiled(torch.tensor([0.0, 200, 1]))
    from fastops._tools.profiling import kernels_run
    print(result.tolist(), kernels_run(compiled, torch.randn(3)))
"""


@pytest.mark.parametrize(
    ("setup", "settings"),
    [
        ("import fastops", ""),
        ("import torch._inductor.compile_fx, fastops", ""),
        ("", "backend='fastops', mode='max-autotune-no-cudagraphs'"),
    ],
)
def test_each_way_in(setup, settings):
    program = _PROGRAM.format(setup=setup, settings=settings)
    output = run_python(program, FASTOPS_FORCE="all").stdout
    assert output == "[-200.0, 0.0, -199.0] ['fastops::_log_softmax']\n"


@pytest.mark.parametrize(
    ("disabled", "enabled"),
    [
        ("all", ()),
        (" softmax, logsumexp", tuple(r for r in RULE_NAMES if r not in ("softmax", "logsumexp"))),
    ],
)
def test_disabling_from_the_environment(disabled, enabled):
    program = "from fastops._compile import switches; print(switches.settings().enabled)"
    assert run_python(program, FASTOPS_DISABLE=disabled).stdout == f"{enabled}\n"


def test_unknown_names():
    result = run_python("import fastops", check=False, FASTOPS_DISABLE="softmax,sofmax")
    assert "FASTOPS_DISABLE: unknown rule 'sofmax'; the rules are bias_grad" in result.stderr
    with pytest.raises(ValueError, match="unknown rule 'sofmax'"):
        fastops.disable("log_softmax", "sofmax")
    with pytest.raises(TypeError, match=r"an argument of its own, .* is \['softmax'\]"):
        fastops.disable(["softmax"])
    assert fired() == BOTH


def test_the_version():
    assert f"## {fastops.__version__}\n" in (Path(__file__).parents[2] / "CHANGELOG.md").read_text()


class _Subclass(torch.Tensor):
    pass


@pytest.mark.codegen
def test_a_plain_subclass_gets_no_kernel_but_is_stable():
    fastops.enable(force=True)
    x = torch.tensor([[0.0, 200, 1]]).as_subclass(_Subclass)
    compiled = torch.compile(lambda x: (x.softmax(-1), x.softmax(-1).log(), x.logsumexp(-1)))
    assert compiled(x)[1].tolist() == [[-200, 0, -199]]
    assert not kernels_run(compiled, x)


def _cache_hits():
    hits = counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"]
    counters.clear()
    return hits


def test_caches_hit_and_are_never_stale(monkeypatch):
    with fresh_cache():
        for expected_hits in [(0, 0), (1, 2)]:
            counters.clear()
            fastops.enable()
            assert (fired(), _cache_hits()) == (BOTH, expected_hits)
            fastops.disable("log_softmax")
            assert (fired(), _cache_hits()) == ([], expected_hits)
        fastops.enable()
        monkeypatch.setattr(passes, "_code_digest", lambda: "the next release")
        assert (fired(), _cache_hits()) == (BOTH, (0, 0))


@pytest.mark.slow
def test_caches_hit_in_another_process(tmp_path):
    program = _PROGRAM.format(setup="import fastops", settings="")
    program += "    print(torch._dynamo.utils.counters['aot_autograd']['autograd_cache_hit'])"
    environment = {"FASTOPS_FORCE": "all", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    outputs = [run_python(program, **environment).stdout.split()[-2:] for _ in range(2)]
    assert outputs == [["['fastops::_log_softmax']", hits] for hits in "01"]


class _UsersPass(CustomGraphPass):
    calls = 0

    def __init__(self, version):
        self.version = version

    def __call__(self, graph):
        _UsersPass.calls += 1
        assert not any("fastops" in str(node.target) for node in graph.nodes)

    def uuid(self):
        return self.version


@pytest.mark.parametrize("hook", ["pre_grad_custom_pass", "joint_custom_post_pass"])
def test_a_users_pass_runs_first_and_is_in_the_cache_key(hook):
    with fresh_cache():
        _UsersPass.calls = 0
        assert fired(options={hook: _UsersPass("1")}) == BOTH
        with config.patch({hook: _UsersPass("2")}):
            counters.clear()
            assert (fired(), _UsersPass.calls, _cache_hits()[0]) == (BOTH, 2, 0)
            assert (fired(), _cache_hits()[0]) == (BOTH, 1)
        assert getattr(config, hook) is None


class _UsersPartitioner(CustomPartitionerFn):
    graphs = 0

    def __call__(self, joint, inputs, **options):
        _UsersPartitioner.graphs += 1
        return min_cut_rematerialization_partition(joint, inputs, **options)

    def uuid(self):
        return "theirs"


def test_a_users_partitioner_is_used():
    options = {"custom_partitioner_fn": _UsersPartitioner(), "fx_graph_cache": False}
    assert fired(options=options) == BOTH
    assert _UsersPartitioner.graphs > 0


def test_a_users_plain_function_runs_on_every_compile():
    graphs = []
    for _ in range(2):
        assert fired(options={"joint_custom_post_pass": lambda g: graphs.append(g)}) == BOTH
    assert len(graphs) == 2


def test_another_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(fired).result() == BOTH


def _fail(*args):
    raise KeyError("moved")


@pytest.mark.parametrize(
    ("broken", "warning"),
    [
        ("inductor_patterns.cost.dense.estimate", "the rule log_softmax failed"),
        ("inductor_patterns.core.compat.detect_fake_mode", "the rule log_softmax failed"),
        ("fastops._compile.passes.chained_passes", "torch's internals have moved"),
    ],
)
def test_a_failure_warns_once_and_compiles_as_stock(monkeypatch, broken, warning):
    monkeypatch.setattr(broken, _fail)
    monkeypatch.setattr(report, "_warned", set())
    with pytest.warns(RuntimeWarning, match=warning) as caught:
        assert [fired(options={"fx_graph_cache": False}) for _ in range(2)] == [[], []]
    assert sum("fastops" in str(w.message) for w in caught) == 1


def test_a_missing_hook_warns():
    run_python("""
        import warnings, torch._inductor.compile_fx
        del torch._inductor.compile_fx._compile_fx_main
        with warnings.catch_warnings(record=True) as caught:
            import fastops
        assert "internals have moved" in str(caught[0].message)
    """)


@pytest.mark.slow
@pytest.mark.codegen
def test_aotinductor_packages_do_not_depend_on_us(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x):
            return x.log_softmax(-1)

    fastops.enable(force=True)
    path = os.fspath(tmp_path / "model.pt2")
    program = torch.export.export(Model(), (torch.randn(4, 9),))
    torch._inductor.aoti_compile_and_package(program, package_path=path)
    run_python(f"""
        import sys, torch, torch._inductor.codecache
        x = torch.randn(4, 9)
        model = torch._inductor.aoti_load_package({path!r})
        torch.testing.assert_close(model(x), x.log_softmax(-1))
        assert "fastops" not in sys.modules
    """)
