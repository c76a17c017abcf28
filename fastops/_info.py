"""`python -m fastops info`: what a bug report needs."""

import importlib.metadata
import os
import platform

import torch

from inductor_patterns import RULES

from . import __version__, _cpu, _switches


def _gpu(device: int) -> str:
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {gpu.total_memory >> 30} GiB)"


def run() -> None:
    settings = _switches.settings()
    tritons = importlib.metadata.packages_distributions().get("triton", [])
    facts = {
        "fastops": [__version__],
        "torch": [str(torch.__version__)],
        "Triton": [importlib.metadata.version(name) for name in tritons],
        "CUDA": [torch.version.cuda] if torch.version.cuda else [],
        "Python": [platform.python_version()],
        "system": [platform.platform()],
        "CPU": [torch.cpu.get_capabilities()["cpu_name"], f"{torch.get_num_threads()} threads"],
        "instruction set": [f"{_cpu.ISA} (of {', '.join(_cpu.supported_isas())})"],
        "GPU": [_gpu(device) for device in range(torch.cuda.device_count())],
        "rules on": settings.enabled,
        "rules off": [rule for rule in RULES if rule not in settings.enabled],
        "rules forced": settings.forced,
        "environment": [f"{k}={v}" for k, v in os.environ.items() if k.startswith("FASTOPS_")],
    }
    for name, items in facts.items():
        print(f"{name + ':':17}{', '.join(items) or 'none'}")
