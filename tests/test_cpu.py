from pathlib import Path

import pytest

from fastops import _cpu

from .helpers import run_python

_TESTS = Path(__file__).parent


@pytest.mark.parametrize("isa", [isa for isa in _cpu.supported_isas() if isa != _cpu.ISA])
def test_the_other_instruction_sets(isa):
    loaded = run_python("import fastops; print(fastops._cpu.LIBRARY)", FASTOPS_CPU_ISA=isa).stdout
    assert Path(loaded.strip()).stem == isa
    suites = _TESTS / "contract" / "test_values.py", _TESTS / "ops"
    selection = "not interpreter and not cuda and not 2_to_the_31"
    run_python("-m", "pytest", "-q", "-x", *suites, "-k", selection, FASTOPS_CPU_ISA=isa)


def test_an_unknown_instruction_set():
    result = run_python("import fastops", check=False, FASTOPS_CPU_ISA="avx3")
    assert "FASTOPS_CPU_ISA='avx3' is not an instruction set of this processor" in result.stderr
