import os
import warnings
from dataclasses import dataclass

import hypothesis
import pytest
import torch

import fastops
from fastops._ops.registry import TRITON_KERNELS

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


@dataclass(frozen=True)
class Backend:
    name: str
    device: str
    many: int  # enough lanes that they are not split among workers

    def require(self, dtype):
        if self.name == "interpreter" and dtype == torch.bfloat16:
            pytest.skip("Triton's interpreter does not round bfloat16 as a GPU does")


def _patch_the_language_once_a_launch(monkeypatch):
    """The interpreter does so at each call of a device function, which is most of its time."""
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)


@pytest.fixture(params=["cpu", "cuda" if HAS_GPU else "interpreter"])
def backend(request, monkeypatch):
    """Each implementation of the kernels. Without a GPU, Triton's take over the CPU tensors."""
    if request.param != "interpreter":
        yield Backend(request.param, request.param, many=8 if request.param == "cpu" else 70)
        return
    pytest.importorskip("triton")
    from fastops._cuda import grouping, launcher, segment_plan

    _patch_the_language_once_a_launch(monkeypatch)
    monkeypatch.setattr(launcher, "hardware", lambda device: launcher.Hardware(4, False))
    # The interpreter's time goes by the number of programs, so these get larger tiles.
    choose = segment_plan.choose

    def choose_larger(work):
        tile = choose(work)
        more = 1 if tile.sparse else 8
        return tile._replace(
            rows=more * tile.rows, span=more * tile.span, columns=4 * tile.columns, pieces=4
        )

    monkeypatch.setattr(segment_plan, "choose", choose_larger)
    monkeypatch.setattr(grouping, "_QUERIES", 512)
    with torch.library._scoped_library("fastops", "IMPL") as library, warnings.catch_warnings():
        # Torch warns of the override, and NumPy of every NaN.
        warnings.simplefilter("ignore")
        for name, kernel in TRITON_KERNELS.items():
            library.impl(name, kernel, "CPU", allow_override=True)
        yield Backend("interpreter", "cpu", many=2)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
    fastops.enable()
    if HAS_GPU:
        torch.cuda.empty_cache()  # the workers of xdist share one GPU
