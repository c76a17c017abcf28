"""Runs a script as Python would, and imports fastops as soon as that has imported torch.

`run.py` starts this file as a program. It must not import torch itself, nor so its own package.
"""

import atexit
import importlib
import importlib.machinery
import os
import runpy
import sys
import types
from pathlib import Path


def _summarise() -> None:
    offers = sys.modules.get("fastops._eager.offers")
    counts = offers.taken().most_common() if offers else []
    calls = ", ".join(f"{name} {count}" for name, count in counts)
    print(f"fastops took over {f'these calls: {calls}' if calls else 'no call'}", file=sys.stderr)


def _main() -> None:
    del sys.argv[0]
    path = os.path.abspath(sys.argv[0])
    try:
        source = Path(path).read_bytes()
    except OSError as error:
        print(f"fastops run: can't open file {path!r}: {error.strerror}", file=sys.stderr)
        sys.exit(2)
    when_imported = runpy.run_path(str(Path(__file__).parents[1] / "_imports.py"))["when_imported"]
    when_imported("torch", lambda _: importlib.import_module("fastops"))
    atexit.register(_summarise)

    # Unlike runpy's, this module stays `__main__` for pickle, threads and exit handlers.
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    script.__file__, script.__loader__ = (
        path,
        importlib.machinery.SourceFileLoader("__main__", path),
    )
    if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):  # unless Python left it out
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    try:
        exec(compile(source, path, "exec"), vars(script))
    except Exception as error:
        frames = error.__traceback__ and error.__traceback__.tb_next  # without this one
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)


if __name__ == "__main__":
    _main()
