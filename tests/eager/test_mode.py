"""The ways to turn eager mode on, what it takes by default, and the tools under it."""

import itertools
import textwrap

import pytest
import torch
import torch.nn.functional as F

import fastops
from fastops._eager import mode, offers
from fastops._tools.profiling import kernels_run
from inductor_patterns.cost import hardware

from ..conftest import needs_gpu
from ..helpers import run_python


def large():
    return torch.randn(64, 48, 1024)


def test_as_a_call_and_as_a_context():
    def is_taken():
        return bool(kernels_run(large().logsumexp, 1))

    assert not is_taken()
    with pytest.raises(KeyError), fastops.eager():  # noqa: PT012
        with fastops.eager(False):
            assert not is_taken()
        assert is_taken()
        raise KeyError
    assert not is_taken()
    fastops.eager()
    assert is_taken()


def test_small_calls_never_reach_python_and_others_once(monkeypatch):
    asked, x = [], large().double()
    monkeypatch.setattr(offers.cost, "reason_to_decline", lambda *args: asked.append(1) or "no")
    monkeypatch.setattr(offers.switches, "is_forced", lambda name: asked.append(0))
    with fastops.eager():
        asked.clear()
        torch.randn(16, 100).softmax(0)
        assert not asked
        x.softmax(0), x.softmax(0), x.softmax(1)
        assert sum(asked) == 2


def test_a_few_rows_of_a_large_table_are_left_to_torch():
    table, index = torch.zeros(200_000, 64), torch.randint(200_000, (1024,))
    with fastops.eager():
        assert not kernels_run(table.index_add_, 0, index, torch.ones(1024, 64))


@pytest.mark.parametrize(
    "call",
    [
        lambda table, index: table[index],
        lambda table, index: table.index_select(0, index.int()),
        lambda table, index: table.view(2, -1, 32).index_add_(
            -2, index, torch.ones(2, len(index), 32)
        ),
        lambda table, index: table.index_put_((index,), torch.ones(len(index), 64), True),
    ],
)
def test_a_table_counts_only_by_the_rows_that_are_indexed(call, monkeypatch):
    asked, table = [], torch.zeros(4096, 64)
    monkeypatch.setattr(offers.cost, "reason_to_decline", lambda *args: asked.append(1) or "no")
    with fastops.eager():
        call(table, torch.arange(511))
        assert not asked
        call(table, torch.arange(512))
        assert asked


def test_rows_that_are_smaller_than_our_notes_on_them_are_left_to_torch():
    x, index = torch.randn(200_000, 4).bfloat16(), torch.randint(4, (200_000,))
    with fastops.eager():
        assert not kernels_run(x.clone().index_put_, (index,), x, True)
        assert "fastops::_cross_entropy_stats" not in kernels_run(F.cross_entropy, x, index)


def test_single_elements_and_few_terms_for_each_row_are_left_to_torch():
    x, index = torch.randn(20_000, 64).bfloat16(), torch.randint(20_000, (20_000, 1)).expand(-1, 64)
    with fastops.eager():
        assert not kernels_run(x[None].norm, 2, 0)
        assert not kernels_run(x.scatter_reduce, 0, index, x, "mean")
        assert not kernels_run(x.clone().scatter_reduce_, 0, index, x, "amax")


def test_a_verdict_covers_nearly_equal_numbers(monkeypatch):
    asked, x = [], large()
    monkeypatch.setattr(offers.cost, "reason_to_decline", lambda *args: asked.append(1) or "no")
    with fastops.eager():
        for step in range(10):
            x.norm(2 + step / 100, 1)
    assert len(asked) == 2  # for 2, and for the others


def test_a_verdict_covers_calls_of_nearly_its_size(monkeypatch):
    asked = []
    monkeypatch.setattr(offers.cost, "reason_to_decline", lambda *args: asked.append(1))
    with fastops.eager():
        for rows in range(1030, 1040):
            assert kernels_run(torch.randn(rows, 64).softmax, 1)
    assert len(asked) == 2  # as replays, and from Python


def test_sizes_that_are_always_refused_are_not_judged_for_ever(monkeypatch):
    asked = []
    monkeypatch.setattr(offers.cost, "reason_to_decline", lambda *args: asked.append(1) or "no")
    with fastops.eager():
        for rows, columns in itertools.product(range(8, 64, 4), repeat=2):
            torch.empty(rows, columns, 50_000 // (rows * columns)).softmax(1)
        assert len(asked) == 8
        large().softmax(1)
        assert len(asked) == 9


@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.parametrize(
    ("name", "key", "comes_first"),
    [
        ("logsumexp", "CPU", False),
        ("logsumexp", "CPU", True),
        ("logsumexp", "BackendSelect", True),
        ("cross_entropy_loss", "CompositeImplicitAutograd", True),
    ],
)
def test_the_kernel_of_another_library_is_respected(name, key, comes_first):
    x, target = large(), torch.randint(48, (64, 1024))
    fastops.eager(not comes_first)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, lambda *args: torch.tensor(42.0), key)
        with fastops.eager():
            assert (x.logsumexp(1) if name == "logsumexp" else F.cross_entropy(x, target)) == 42


@needs_gpu
@pytest.mark.parametrize("has_a_hub", [False, True])
def test_a_16_bit_count_is_taken_over_where_atomics_would_queue(has_a_hub):
    if not (hardware.TABLES / f"eager_{hardware.table_name(torch.device(0))}.json").exists():
        pytest.skip("this GPU has not been measured")
    index = torch.randint(100_000, (1_000_000,), device="cuda")
    index[: 8192 * has_a_hub] = 7
    ones = torch.ones_like(index, dtype=torch.bfloat16)
    with fastops.eager():
        assert bool(kernels_run(ones.new_zeros(100_000).scatter_add_, 0, index, ones)) == has_a_hub


def step(x, target):
    return F.cross_entropy(x, target) + x[0].softmax(0)[0, 0]


def test_explain():
    x, target = large().requires_grad_(), torch.randint(48, (64, 1024))
    x.grad = before = torch.ones_like(x)
    with fastops.eager():
        report = fastops.explain(step, x, target)
        small = fastops.explain(step, x[:2, :, :2].contiguous(), target[:2, :2])
    first = report[0]
    assert (first.match, first.fired, first.shape) == ("cross_entropy", True, x.shape)
    assert (first.file, first.line) == (__file__, step.__code__.co_firstlineno + 1)
    assert ("softmax_backward", "backward") in {(d.match, d.direction) for d in report}
    assert {d.reason for d in small} == {"too small to repay a separate call"}
    assert x.grad is before
    assert before.eq(1).all()


def test_compare():
    x, target = large().requires_grad_(), torch.randint(48, (64, 1024))
    with fastops.eager():
        result = fastops.compare(step, x, target)
        assert mode.is_on()
    assert not result.stock.kernels
    assert "fastops::_cross_entropy_backward" in result.fastops.kernels
    assert result.gradients.largest < 1e-5 * result.gradients.scale


def test_the_benchmark():
    from fastops._tools.bench import cli, programs, report
    from fastops._tools.bench.programs.variants import EagerVariants

    case = next(c for c in cli.FAMILIES["norm"]("cpu") if c.name == "p_norm 1000x1000 f32 d0 p3")
    result = cli.measure_eager_mode(case, "cpu")
    assert result["kernels"] == ["fastops::_p_norm"]
    assert "eager gain" in report.table([result])
    stock, ours = EagerVariants(programs.load()["cross entropy"], "cpu").footprints().values()
    assert not stock.kernels
    assert ours.peak_bytes < stock.peak_bytes


def test_a_setting_that_is_neither_on_nor_off(monkeypatch):
    monkeypatch.setenv("FASTOPS_EAGER", "maybe")
    with pytest.raises(ValueError, match="FASTOPS_EAGER must be 0 or 1"):
        mode.follow_environment()


def test_without_a_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", str(tmp_path / "none"))
    monkeypatch.setattr(offers.gate, "load", offers.gate.load.__wrapped__)
    with pytest.raises(RuntimeError, match="needs a C\\+\\+20 compiler"):
        fastops.eager()
    assert not mode.is_on()


@pytest.mark.slow
@pytest.mark.parametrize("first", ["torch.nn", "fastops"])
def test_run_behaves_as_python_does(tmp_path, first):
    (tmp_path / "neighbour.py").write_text("SIZE = 1024")
    source = f"""
        import atexit, os, pickle, sys
        os.environ["OMP_NUM_THREADS"] = "1"
        import {first}, torch, neighbour

        class Result: pass
        atexit.register(lambda: print(len(pickle.dumps(Result()))))
        print(__name__, __file__, sys.argv, sys.path[0])
        print(sys.dont_write_bytecode, torch.get_num_threads())
        torch.randn(256, 4, neighbour.SIZE, 4).logsumexp(3)
        raise KeyError("the end")
    """
    (script := tmp_path / "a script.py").write_text(textwrap.dedent(source))
    arguments = script, "--help", "--", "a b"
    plain = run_python("-B", *arguments, check=False)
    ours = run_python("-B", "-m", "fastops", "run", *arguments, check=False)
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout)
    assert ours.stderr == f"{plain.stderr}fastops took over these calls: logsumexp 1\n"
