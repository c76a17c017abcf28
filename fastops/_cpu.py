"""Loads the C++ kernels: the widest library that is installed, and that this processor can run."""

import importlib.util
import os

import torch

# Narrowest first, with the features that csrc/CMakeLists.txt compiles each for.
_FEATURES = {
    "baseline": (),
    "avx2": ("avx2", "fma3", "f16c"),
    "avx512": ("avx512_f", "avx512_bw", "avx512_dq", "avx512_vl", "fma3", "f16c"),
}


def supported_isas() -> list[str]:
    present = torch.cpu.get_capabilities()
    return [isa for isa, features in _FEATURES.items() if all(map(present.get, features))]


def installed_libraries() -> dict[str, str]:
    if importlib.util.find_spec("_fastops_cpu") is None:
        raise ImportError("fastops's CPU kernels are not built: install the project with pip")
    specs = {isa: importlib.util.find_spec(f"_fastops_cpu.{isa}") for isa in _FEATURES}
    return {isa: spec.origin for isa, spec in specs.items() if spec and spec.origin}


def _choose() -> tuple[str, str]:
    supported, libraries = supported_isas(), installed_libraries()
    forced = os.environ.get("FASTOPS_CPU_ISA", "").strip().lower()
    if forced and forced not in supported:
        raise ValueError(
            f"FASTOPS_CPU_ISA={os.environ['FASTOPS_CPU_ISA']!r} is not an instruction set of "
            f"this processor; choose from {', '.join(supported)}"
        )
    wanted = [forced] if forced else supported
    if not (usable := [isa for isa in wanted if isa in libraries]):
        raise ImportError(
            f"fastops was built for {', '.join(libraries)}, but needs {' or '.join(wanted)} here; "
            "add -Ccmake.define.FASTOPS_ISAS=all to its `pip install`"
        )
    # ATEN_CPU_CAPABILITY may hold torch to a narrower set, and then holds us to it too.
    torchs = torch.backends.cpu.get_cpu_capability().lower().replace("default", "baseline")
    isa = torchs if torchs in usable else usable[-1]
    return isa, libraries[isa]


ISA, LIBRARY = _choose()
torch.ops.load_library(LIBRARY)
