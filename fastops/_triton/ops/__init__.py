"""The kernels of each family. Kernel `_name` of a family is `name` in that family's module."""

import importlib
import sys
from types import ModuleType

from triton import JITFunction


def load(family: str) -> ModuleType:
    module = importlib.import_module(f"{__name__}.{family}")
    # Triton 3.6 keys a function by the constants of only those callees that it has hashed before.
    # So all are hashed in the order of their definition, and any process finds another's binaries.
    for name, loaded in [*sys.modules.items()]:
        if name.startswith("fastops._triton."):
            for function in vars(loaded).values():
                if isinstance(function, JITFunction):
                    hash(function)
    return module
