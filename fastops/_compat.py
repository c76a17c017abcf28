"""Every private name of torch or Triton that this package uses.

Those that the operators need have a slower stand-in, so the operators outlive a move. The rest are
looked up when the compiler or a tool first asks for them.
"""

import functools
import pkgutil
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import DispatchKey, DispatchKeySet
from torch.autograd import forward_ad

# By our name for each.
DEFERRED = {
    "AsyncCompile": "torch._inductor.async_compile:AsyncCompile",
    "autograd_config": "torch._functorch.config",
    "compile_threads": "torch._inductor.async_compile:get_compile_threads",
    "current_graph_task": "torch:_C._current_graph_task_id",
    "CustomGraphPass": "torch._inductor.custom_graph_pass:CustomGraphPass",
    "CustomPartitionerFn": "torch._inductor.custom_graph_pass:CustomPartitionerFn",
    "dispatch_table": "torch:_C._dispatch_dump_table",
    "dynamo_cache_entries": "torch._dynamo.eval_frame:_debug_get_cache_entry_list",
    "dynamo_config": "torch._dynamo.config",
    "dynamo_input_codes": "torch._dynamo.convert_frame:input_codes",
    "dynamo_translator": "torch._dynamo.symbolic_convert:InstructionTranslator",
    "dynamo_pgo": "torch._dynamo.pgo",
    "FakeTensor": "torch._subclasses:FakeTensor",
    "fresh_cache": "torch._inductor.utils:fresh_cache",
    "get_donated_idxs": "torch._inductor.utils:get_donated_idxs",
    "get_plain_tensors": "torch._subclasses.fake_tensor:get_plain_tensors",
    "has_storage": "torch:_C._has_storage",
    "inductor_config": "torch._inductor.config",
    "InductorBackend": "torch:_TorchCompileInductorWrapper",
    "is_fake": "torch._subclasses.fake_tensor:is_fake",
    "is_wrapper_subclass": "torch.utils._python_dispatch:is_traceable_wrapper_subclass",
    "make_wrapper_subclass": "torch:Tensor._make_wrapper_subclass",
    "min_cut_partition": "torch._functorch.partitioners:min_cut_rematerialization_partition",
    "no_subclass_functions": "torch:_C.DisableTorchFunctionSubclass",
    "pytree": "torch.utils._pytree",
    "retains_graph": "torch:_C._autograd._get_current_graph_task_keep_graph",
    "RuntimeSchemaInfo": "torch.distributed.tensor._op_schema:RuntimeSchemaInfo",
    "saved_tensor_hooks": "torch:_C._autograd._top_saved_tensors_default_hooks",
    "set_version_counters": "torch:_C._autograd._unsafe_set_version_counter",
    "sharding_propagator": "torch.distributed.tensor:DTensor._op_dispatcher.sharding_propagator",
    "stable_topological_sort": "torch._inductor.pattern_matcher:stable_topological_sort",
    "triton_cache_dir": "torch._inductor.runtime.cache_dir_utils:triton_cache_dir",
    "virtualized": "torch._inductor.virtualized:V",
}
# The function that Inductor calls once the user's options are in force, and its module.
COMPILE_MODULE, COMPILE_FUNCTION = "torch._inductor.compile_fx", "_compile_fx_main"
TORCH_FUNCTION_MODULES = "torch", "torch._tensor", "torch.nn.functional"
# Where `triton.runtime.driver` keeps it. To read `active` instead would look for a GPU.
ACTIVE_DRIVER = "_active"


@functools.cache
def _deferred(name: str) -> Any:
    return pkgutil.resolve_name(DEFERRED[name])


def __getattr__(name: str) -> Any:
    if name not in DEFERRED:
        raise AttributeError(name)
    return _deferred(name)


def _private(name: str, stand_in: Any) -> Any:
    try:
        return pkgutil.resolve_name(f"torch:_C.{name}")
    except AttributeError:
        warnings.warn(f"fastops: torch._C.{name} has moved, so ops may be slower", stacklevel=2)
        return stand_in


record_function = _private("_profiler._RecordFunctionFast", torch.profiler.record_function)
any_requires_grad = _private(
    "_any_requires_grad", lambda *args: any(getattr(arg, "requires_grad", False) for arg in args)
)
current_cuda_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_raw_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda i: torch.cuda.current_stream(i).cuda_stream
)
is_jit_tracing = getattr(torch._C, "_is_tracing", torch.jit.is_tracing)
# Where these are missing, a mode or a transform may be active, and torch's own ops are safe.
dispatch_modes = _private("_len_torch_dispatch_stack", lambda: 1)
_has_functorch_transforms = _private("_are_functorch_transforms_active", lambda: True)
_AFTER_AUTOGRAD = _private("_after_autograd_keyset", None)
_below_autograd = _private("_AutoDispatchBelowAutograd", None)


def needs_torch_ops() -> bool:
    """Under forward-mode AD and `torch.func`, which cannot differentiate our kernels."""
    has_tangents = getattr(forward_ad, "_current_level", 0) >= 0
    can_redispatch = _AFTER_AUTOGRAD is not None and _below_autograd is not None
    return has_tangents or _has_functorch_transforms() or not can_redispatch


def without_wrapper(op: Any) -> Any:
    return getattr(op, "_op", op)


@functools.cache
def is_backend_next(raw_keyset: int) -> bool:
    """Whether nothing but the CPU or CUDA kernel is left to dispatch to after autograd."""
    remaining = DispatchKeySet.from_raw_repr(raw_keyset) & _AFTER_AUTOGRAD
    return remaining.highestPriorityTypeId() in (DispatchKey.CPU, DispatchKey.CUDA)


def redispatch_below_autograd(op: Any, keyset: DispatchKeySet, *args: Any) -> Any:
    with _below_autograd():
        return op.redispatch(keyset & _AFTER_AUTOGRAD, *args)


def without_subclass(function: Any, args: Any, kwargs: Any) -> Any:
    with _deferred("no_subclass_functions")():
        return function(*args, **kwargs or {})


def forbids_graph_breaks() -> bool:
    """While Dynamo traces."""
    return _deferred("dynamo_translator").current_tx().one_graph


def traces_a_subgraph() -> bool:
    """Such as a checkpoint's, all of which Dynamo leaves uncompiled if it has a graph break."""
    return _deferred("dynamo_translator").current_tx().output.current_tracer.parent is not None


def schema_of(op: Any) -> str:
    return str(op._schema)


def kernel_origins(op: Any) -> dict[str, str]:
    """For each dispatch key, a line that names the file which registered its kernel."""
    return dict(line.split(": ", 1) for line in _deferred("dispatch_table")(op.name()).splitlines())


def is_in_backward() -> bool:
    return _deferred("current_graph_task")() != -1


def packs_saved_tensors() -> bool:
    return bool(_deferred("saved_tensor_hooks")(True))


def is_checkpointing() -> bool:
    """In the forward of a checkpoint that is not reentrant, or in its second run."""
    hooks = _deferred("saved_tensor_hooks")(True)
    return bool(hooks) and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


class TritonBinary(NamedTuple):
    function: int  # the driver's handle
    warps: int
    shared_bytes: int
    types: tuple[Any, ...]  # of the arguments, such as "*fp32", "i64", "constexpr" or a tuple


def triton_parameters(kernel: Any) -> list[tuple[bool, bool]]:
    """Whether each is a `constexpr`, and whether Triton specialises on it."""
    unspecialised, annotations = getattr(kernel, "do_not_specialize", ()), kernel.fn.__annotations__
    return [
        (getattr(annotations.get(name), "__name__", "") == "constexpr", name not in unspecialised)
        for name in kernel.arg_names
    ]


@functools.lru_cache(maxsize=4096)
def describe_triton_kernel(kernel: Any) -> TritonBinary | None:
    """None unless a plain launch will do, with its arguments and two null pointers."""
    if kernel is None:  # under the interpreter
        return None
    metadata, types = kernel.metadata, tuple(kernel.src.signature.values())
    passed = [kind for kind in _deferred("pytree").tree_leaves(types) if kind != "constexpr"]
    declared = kernel.asm["ptx"].partition(".entry")[2].partition(")")[0].count(".param")
    needs_scratch = metadata.global_scratch_size or metadata.profile_scratch_size
    if declared != len(passed) + 2 or needs_scratch:
        return None
    return TritonBinary(kernel.function, metadata.num_warps, metadata.shared, types)


def bind_triton_kernel(kernel: Any) -> Callable[..., None] | None:
    """Launches a compiled kernel, without the profiling hooks that are a third of the cost.

    None leaves each launch to the JIT, as it must under the interpreter, which compiles nothing.
    """
    try:
        run, function, metadata = kernel.run, kernel.function, kernel.packed_metadata
    except AttributeError:
        return None
    return lambda programs, stream, *args: run(
        programs, 1, 1, stream, function, metadata, None, None, None, *args
    )
