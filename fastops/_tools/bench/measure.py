"""Builds the variants of one case, checks their results, and times them."""

import functools
import importlib.util
import math
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor

from ..._eager.mode import eager
from .. import timing
from ..profiling import compile_variant, eager_variant, footprint, kernels_run
from .case import Case

COMPILED_SIDES = "compile", "compile+fastops"
EAGER_SIDES = "eager", "eager+fastops"

Variant = Callable[..., Any]  # gives a tensor, or a tuple of gradients

# By element size, relative to the norm of the right answer. Twice stock's error passes too.
_TOLERANCES = {2: 4e-3, 4: 1e-6, 8: 1e-14}


class _OfPrograms(TypedDict, total=False):
    device_us: dict[str, float]
    compile_us: dict[str, float]
    errors: dict[str, float]
    matmul_flops: dict[str, int]


class Result(_OfPrograms):
    name: str
    group: str
    clock: str
    us: dict[str, float]
    kernels: list[str]  # that the rules put into the compiled graph
    peak_bytes: dict[str, int]  # of programs, and of heads on a GPU


def _with_backward(forward: Variant) -> Variant:
    def variant(*inputs: Tensor) -> tuple[Tensor, ...]:
        trained = [tensor for tensor in inputs if tensor.requires_grad]
        result = forward(*inputs[:-1])
        result = result[0] if isinstance(result, tuple) else result  # the rest is only returned
        return torch.autograd.grad(result, trained, inputs[-1])

    return variant


def _onnx_variant(operator: str, attributes: dict[str, int], x: Tensor) -> Variant:
    import onnxruntime
    from onnx import TensorProto, helper

    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape)] for name in "xy"]
    graph = helper.make_graph([helper.make_node(operator, ["x"], ["y"], **attributes)], "op", *ends)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its idle threads would otherwise spin through the turns of the other variants.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def build_variants(case: Case, inputs: Sequence[Tensor]) -> dict[str, Variant]:
    variants = {
        "eager": case.stock,
        "compile": compile_variant(case.stock, with_rules=False),
        "compile+fastops": compile_variant(case.stock, with_rules=True),
    }
    if case.explicit:
        variants["explicit"] = case.explicit
    variants |= case.rivals
    has_onnx = all(map(importlib.util.find_spec, ("onnx", "onnxruntime")))
    if case.onnx and inputs[0].is_cpu and has_onnx:
        variants["onnxruntime"] = _onnx_variant(*case.onnx, inputs[0])
    return {
        name: _with_backward(variant) if case.trains else variant
        for name, variant in variants.items()
    }


def _check(case: Case, variants: dict[str, Variant], inputs: Sequence[Tensor]) -> None:
    stock = "compile" if "compile" in variants else "eager"

    def seeded(name: str, *args: Tensor) -> Tensor:
        torch.manual_seed(0)
        result = variants[name](*args)
        return torch.cat([t.flatten() for t in result]) if case.trains else result

    if case.is_random:
        expected = seeded(stock, *inputs).double()
    else:
        # A large head's logits in float64 would not fit on a GPU.
        wide = torch.float32 if inputs[0].itemsize == 2 and not case.floor_bytes else torch.float64
        expected = seeded("eager", *(t.to(wide) if t.is_floating_point() else t for t in inputs))
    errors = {
        name: ((seeded(name, *inputs) - expected).norm() / expected.norm()).item()
        for name in variants.keys() - ({"eager"} - {stock} if case.is_random else set())
    }
    stock_error = max(errors.pop("eager", 0), errors.pop("compile", 0))
    for name, error in errors.items():
        allowed = max(_TOLERANCES[inputs[0].element_size()], 2 * stock_error)
        # A rival may trade accuracy for memory, but must compute the same thing.
        if not error <= allowed * (20 if name in case.rivals else 1):
            raise AssertionError(f"{case.name}: {name} is wrong, by a relative {error:.1e}")


def _copies(case: Case, device: str, count: int) -> dict[str, timing.Calls]:
    """Two plain copies into mapped memory. Which of them is quicker varies with the size."""
    buffers = [
        torch.randn(2, math.ceil(case.floor_bytes / 512) * 64, device=device) for _ in range(count)
    ]
    return {
        "copy": [functools.partial(b[1].copy_, b[0]) for b in buffers],
        "negate": [functools.partial(torch.neg, b[0], out=b[1]) for b in buffers],
    }


def measure_eager_mode(case: Case, device: str) -> Result:
    """In wall time on any device, since the host's share is what the mode risks."""
    inputs, function = case.inputs(), _with_backward(case.stock) if case.trains else case.stock
    variants = {name: eager_variant(function, bool(on)) for on, name in enumerate(EAGER_SIDES)}
    with eager(False):
        _check(case, variants, inputs)
        calls = {name: [functools.partial(variants[name], *inputs)] for name in variants}
        us = timing.wall_times(calls, device == "cuda", lambda name: eager(name != "eager"))
        found = {name: footprint(calls[name][0]) for name in variants}
    return Result(
        name=case.name,
        group=case.group,
        clock="wall",
        us={name: round(time, 2) for name, time in us.items()},
        kernels=found[EAGER_SIDES[1]].kernels,
        peak_bytes={name: one.peak_bytes for name, one in found.items()},
    )


def measure(case: Case, device: str) -> Result:
    torch.compiler.reset()
    on_device = device == "cuda" and not case.wall_time
    count = 1
    if on_device:
        cache = torch.cuda.get_device_properties().L2_cache_size
        count = min(math.ceil(4 * cache / case.floor_bytes), 64)
    sets = [case.inputs() for _ in range(count)]
    variants = build_variants(case, sets[0])
    _check(case, variants, sets[0])

    kernels = {name: kernels_run(variant, *sets[0]) for name, variant in variants.items()}
    if kernels["eager"] or kernels["compile"] or not kernels.get("explicit", True):
        raise AssertionError(f"{case.name}: the variants ran the wrong kernels: {kernels}")

    calls: dict[str, timing.Calls] = {
        name: [functools.partial(variant, *inputs) for inputs in sets]
        for name, variant in variants.items()
    }
    peaks = {}
    if case.floor_bytes:
        calls |= _copies(case, device, count)
        waits = device == "cuda" and case.group != "call"
        us = timing.device_times(calls) if on_device else timing.wall_times(calls, waits)
        us["floor"] = min(us.pop("copy"), us.pop("negate"))
    elif device == "cuda":
        us = timing.queued_times({name: calls[name][0] for name in variants}, 4)
        peaks = {name: footprint(calls[name][0]).peak_bytes for name in variants}
    else:
        us = timing.wall_times(calls)
    return Result(
        name=case.name,
        group=case.group,
        clock="device" if on_device else "wall",
        us={name: round(time, 2) for name, time in us.items()},
        kernels=kernels["compile+fastops"],
        peak_bytes=peaks,
    )
