"""Each private name of torch and Triton exists, is in a compat file, and can be done without."""

import importlib
import re
import types
from pathlib import Path

import pytest

from fastops import _compat

from .helpers import run_python

_ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("name", _compat.DEFERRED)
def test_a_deferred_name_is_there(name):
    assert getattr(_compat, name) is not None


def test_the_other_names_are_there():
    run_python("-W", "error:fastops", "-c", "import fastops, inductor_patterns.core.compat")
    assert hasattr(importlib.import_module(_compat.COMPILE_MODULE), _compat.COMPILE_FUNCTION)


def test_no_other_file_names_a_private_module():
    private = re.compile(r"\b(torch|triton)(\.\w+)*\._(?!_)")
    sources = [*_ROOT.glob("fastops/**/*.py"), *_ROOT.glob("inductor_patterns/**/*.py")]
    texts = {path.name: re.sub(r"torch\.ops\.\S+", "", path.read_text()) for path in sources}
    naming = {name for name, text in texts.items() if private.search(text)}
    assert naming == {"_compat.py", "compat.py"}


@pytest.mark.parametrize(
    "names",
    [
        ["_profiler._RecordFunctionFast", "_any_requires_grad", "_len_torch_dispatch_stack"],
        ["_are_functorch_transforms_active"],
        ["_after_autograd_keyset"],
        ["_AutoDispatchBelowAutograd"],
    ],
    ids=lambda names: names[0],
)
def test_the_ops_outlive_a_move(names):
    """Torch needs the names itself, so they are back once fastops has looked for them."""
    result = run_python(f"""
        import contextlib, pytest, torch
        with pytest.MonkeyPatch.context() as patch:
            for name in {names}:
                owner, _, last = name.rpartition(".")
                patch.delattr(getattr(torch._C, owner, torch._C), last)
            import fastops
        from tests.contract.ops import OPS, tensors
        for op in OPS:
            args = op.sample((3, 5), 1, torch.float64, requires_grad=True)
            results = op(*args), op.stock(*args)
            torch.testing.assert_close(*results)
            grads = (torch.autograd.grad(r.sin().sum(), tensors(args)) for r in results)
            torch.testing.assert_close(*grads)
    """)
    assert all(f"torch._C.{name} has moved" in result.stderr for name in names)


def test_the_quick_launch_passes_what_tritons_own_does():
    """It uses a private calling convention, which only a GPU would otherwise check."""
    compiler = pytest.importorskip("triton.compiler")
    calls = []
    kernel = types.SimpleNamespace(
        run=lambda *args: calls.append(list(args)),
        function="function",
        packed_metadata="metadata",
        launch_metadata=lambda *args: None,
        _init_handles=lambda: None,
    )
    compiler.CompiledKernel.__getitem__(kernel, (5, 1, 1))("a", "b", stream=7)
    _compat.bind_triton_kernel(kernel)(5, 7, "a", "b")
    tritons, ours = calls
    tritons[7:9] = None, None  # the profiling hooks
    assert ours == tritons

    del kernel.packed_metadata
    assert _compat.bind_triton_kernel(kernel) is None
