"""Which C++ library is loaded, and the kernels' tests on each other one that is installed."""

from pathlib import Path

import pytest
import torch

from fastops import _cpu

from .helpers import run_python

_TESTS = Path(__file__).parent
_OTHERS = sorted({*_cpu.supported_isas()} & {*_cpu.installed_libraries()} - {_cpu.ISA})


@pytest.mark.parametrize("isa", _OTHERS)
def test_the_other_instruction_sets(isa):
    loaded = run_python("import fastops; print(fastops._cpu.LIBRARY)", FASTOPS_CPU_ISA=isa).stdout
    assert Path(loaded.strip()).stem == isa
    suites = _TESTS / "contract" / "test_values.py", _TESTS / "ops"
    selection = "not interpreter and not cuda and not 2_to_the_31"
    run_python("-m", "pytest", "-q", "-x", *suites, "-k", selection, FASTOPS_CPU_ISA=isa)


_AVX2 = ["avx2", "fma3", "f16c"]
_AVX512 = [*_AVX2, "avx512_f", "avx512_bw", "avx512_dq", "avx512_vl"]
_ALL = ["baseline", "avx2", "avx512"]


@pytest.fixture
def choose(monkeypatch):
    def on(features, installed, torchs="AVX512", forced=""):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features, True))
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: torchs)
        monkeypatch.setattr(_cpu, "installed_libraries", lambda: dict.fromkeys(installed, ""))
        monkeypatch.setenv("FASTOPS_CPU_ISA", forced)
        return _cpu._choose()[0]

    return on


def test_the_widest_library_that_the_processor_runs_is_chosen(choose):
    assert choose(_AVX512, _ALL) == "avx512"
    assert choose(_AVX512, ["avx2"]) == "avx2"
    assert choose(_AVX512, _ALL, torchs="DEFAULT") == "baseline"
    assert choose(_AVX512, _ALL, forced=" AVX2") == "avx2"
    # Torch believes ATEN_CPU_CAPABILITY whatever the processor has.
    assert choose(_AVX512[:-1], _ALL, torchs="AVX512") == "avx2"
    assert choose(_AVX2[:-1], _ALL, torchs="AVX2") == "baseline"
    assert choose(["neon"], ["baseline"], torchs="SVE256") == "baseline"


def test_a_library_that_cannot_serve_is_named(choose):
    with pytest.raises(ImportError, match=r"built for avx512, .* baseline or avx2 .*ISAS=all"):
        choose(_AVX2, ["avx512"])
    with pytest.raises(ImportError, match="built for avx2, but needs baseline"):
        choose(_AVX2, ["avx2"], forced="baseline")
    for name in ("avx512", "avx3"):
        with pytest.raises(
            ValueError, match=f"{name}' is not an instruction set of this processor"
        ):
            choose(_AVX2, _ALL, forced=name)
