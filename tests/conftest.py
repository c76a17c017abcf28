import os
import warnings
from dataclasses import dataclass

import hypothesis
import pytest
import torch

import fastops
from fastops._ops.core.registry import TRITON_KERNELS

HAS_GPU = torch.cuda.is_available()
TRITON_BACKEND = "cuda" if HAS_GPU else "interpreter"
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


def pytest_addoption(parser):
    parser.addoption("--codegen", action="store_true", help="as if every test were marked codegen")
    parser.addoption(
        "--every-layer", action="store_true", help="of PyTorch Geometric, not a sample"
    )


@dataclass(frozen=True)
class Backend:
    name: str
    device: str
    many: int  # enough rows that they are not split among workers

    def require(self, dtype):
        if self.name == "interpreter" and dtype == torch.bfloat16:
            pytest.skip("Triton's interpreter does not round bfloat16 as a GPU does")


@pytest.fixture(params=["cpu", TRITON_BACKEND])
def backend(request, monkeypatch):
    """Each implementation of the kernels. Without a GPU, Triton's take over the CPU tensors."""
    if request.param != "interpreter":
        yield Backend(request.param, request.param, many=8 if request.param == "cpu" else 70)
        return
    pytest.importorskip("triton")
    from . import interpreter

    interpreter.set_up(monkeypatch)
    with torch.library._scoped_library("fastops", "IMPL") as library, warnings.catch_warnings():
        # Torch warns of the override, and NumPy of every NaN.
        warnings.simplefilter("ignore")
        for name, kernel in TRITON_KERNELS.items():
            library.impl(name, kernel, "CPU", allow_override=True)
        yield Backend("interpreter", "cpu", many=2)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture
def firing(device, _fresh_state):
    """The device, for programs sized for the CPU's rules. A GPU's are forced to fire on them."""
    fastops.enable(force=device == "cuda")
    return device


@pytest.fixture(autouse=True)
def _without_cpp_codegen(request):
    """Has Inductor call ATen for what the rules leave, since g++ is most of a compile's time.

    Everything else in the compile is real. A test that depends on Inductor's fusion, or on its
    reuse of buffers, is marked `codegen`.
    """
    from torch._inductor import config as inductor_config  # which imports Triton

    wanted = request.config.option.codegen or request.node.get_closest_marker("codegen")
    with inductor_config.patch(fallback_by_default=not (wanted or HAS_GPU)):
        yield


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
    fastops.enable()
    if HAS_GPU:
        torch.cuda.empty_cache()  # the workers of xdist share one GPU
