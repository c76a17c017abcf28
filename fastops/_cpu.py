"""Loads the C++ kernels built for this processor's instruction set."""

import importlib.util
import os

import torch

# Narrowest first, under the names that torch gives them.
_ISAS = {"DEFAULT": "baseline", "AVX2": "avx2", "AVX512": "avx512"}


def supported_isas() -> list[str]:
    names = list(_ISAS.values())
    widest = _ISAS.get(torch.backends.cpu.get_cpu_capability(), "baseline")
    return names[: names.index(widest) + 1]


def _load() -> tuple[str, str]:
    supported = supported_isas()
    isa = os.environ.get("FASTOPS_CPU_ISA", "").strip().lower() or supported[-1]
    if isa not in supported:
        raise ValueError(
            f"FASTOPS_CPU_ISA={os.environ['FASTOPS_CPU_ISA']!r} is not an instruction set of "
            f"this processor; choose from {', '.join(supported)}"
        )
    spec = importlib.util.find_spec("_fastops_cpu") and importlib.util.find_spec(
        f"_fastops_cpu.{isa}"
    )
    if spec is None or spec.origin is None:
        raise ImportError("fastops's CPU kernels are not built: install the project with pip")
    torch.ops.load_library(spec.origin)
    return isa, spec.origin


ISA, LIBRARY = _load()
