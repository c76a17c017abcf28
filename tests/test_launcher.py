import types

import pytest


def test_the_quick_launch_passes_what_tritons_own_does():
    """It uses a private calling convention, which only a GPU would otherwise check."""
    compiler = pytest.importorskip("triton.compiler")
    from fastops._cuda.launcher import _bind

    calls = []
    kernel = types.SimpleNamespace(
        run=lambda *args: calls.append(list(args)),
        function="function",
        packed_metadata="metadata",
        launch_metadata=lambda *args: None,
        _init_handles=lambda: None,
    )
    compiler.CompiledKernel.__getitem__(kernel, (5, 1, 1))("a", "b", stream=7)
    _bind(kernel, (5, 1, 1))(7, "a", "b")
    tritons, ours = calls
    tritons[7:9] = None, None  # the profiling hooks
    assert ours == tritons
