"""`python -m fastops info`: what a bug report needs."""

import importlib.metadata
import os
import platform

import torch

from inductor_patterns.rules import RULE_NAMES

from .. import __version__, _cpu
from .._compile import switches


def device_name(device: str) -> str:
    is_gpu = device == "cuda"
    return torch.cuda.get_device_name() if is_gpu else torch.cpu.get_capabilities()["cpu_name"]


def _gpu(device: int) -> str:
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {gpu.total_memory >> 30} GiB)"


def run() -> None:
    settings = switches.settings()
    tritons = importlib.metadata.packages_distributions().get("triton", [])
    facts = {
        "fastops": [__version__],
        "torch": [str(torch.__version__)],
        "Triton": [importlib.metadata.version(name) for name in tritons],
        "CUDA": [torch.version.cuda] if torch.version.cuda else [],
        "Python": [platform.python_version()],
        "system": [platform.platform()],
        "CPU": [device_name("cpu"), f"{torch.get_num_threads()} threads"],
        "instruction set": [f"{_cpu.ISA} (of {', '.join(_cpu.supported_isas())})"],
        "library": [_cpu.LIBRARY],
        "GPU": [_gpu(device) for device in range(torch.cuda.device_count())],
        "rules on": settings.enabled,
        "rules off": [rule for rule in RULE_NAMES if rule not in settings.enabled],
        "rules forced": settings.forced,
        "environment": [f"{k}={v}" for k, v in os.environ.items() if k.startswith("FASTOPS_")],
    }
    for name, items in facts.items():
        print(f"{name + ':':17}{', '.join(items) or 'none'}")
