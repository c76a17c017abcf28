"""Builds and loads gate.cpp.

Only torch's unstable C++ interface can redispatch and record ops. So unlike the kernels, the gate
is compiled for the torch that runs it, once, when eager mode is first used.
"""

import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch

_SOURCE = Path(__file__).with_suffix(".cpp")


def _build(library: Path) -> None:
    from torch.utils import cpp_extension

    compiler, (libraries, *_) = cpp_extension.get_cxx_compiler(), cpp_extension.library_paths()
    options = ["-std=c++20", "-O2", "-shared", "-fPIC", f"-L{libraries}"]
    options += ["-lc10", "-ltorch_cpu", "-ldl"]
    if not torch.version.debug:  # a RecordFunction must have the same fields as in torch's build
        options.append("-DNDEBUG")
    options += [f"-isystem{path}" for path in cpp_extension.include_paths()]
    library.parent.mkdir(parents=True, exist_ok=True)
    # The ranks of one job may all build it at once, and none may load half a file.
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        built = Path(folder, library.name)
        command = [compiler, str(_SOURCE), *options, "-o", str(built)]
        try:
            subprocess.run(command, capture_output=True, text=True, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise RuntimeError(
                f"fastops.eager: it needs a C++20 compiler once, and {compiler!r} failed; name "
                f"another in CXX\n{getattr(error, 'stderr', error)}"
            ) from None
        built.replace(library)


@functools.cache
def load() -> Any:
    """Returns the namespace of its ops."""
    cache = os.environ.get("TORCH_EXTENSIONS_DIR") or Path.home() / ".cache" / "torch_extensions"
    versions = f"{torch.__version__} {torch.version.git_version} {os.uname().machine}"
    sources = b"".join(map(Path.read_bytes, [_SOURCE, *sorted(_SOURCE.parent.glob("*.h"))]))
    digest = hashlib.sha256(versions.encode() + sources).hexdigest()
    library = Path(cache, "fastops", f"gate_{digest[:16]}.so")
    if not library.exists():
        _build(library)
    torch.ops.load_library(library)
    return torch.ops.fastops_gate
