"""Compiles and runs a user's function, and leaves no trace of it. Imports Dynamo."""

import contextlib
import gc
import random
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._dynamo import convert_frame, pgo
from torch._dynamo.eval_frame import _debug_get_cache_entry_list
from torch._subclasses.fake_tensor import get_plain_tensors, is_fake
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from inductor_patterns.decisions import Decision, collecting

from . import _compiler, _switches


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _trained_leaves() -> list[Tensor]:
    """Those of the whole process: a function may reach any, and before any graph has seen it."""
    # `isinstance` would wake lazy proxies.
    tensors = (found for found in gc.get_objects() if issubclass(type(found), Tensor))
    return [t for t in tensors if t.is_leaf and t.requires_grad and not is_fake(t)]


def _has_values(tensor: Any) -> bool:
    is_dense = isinstance(tensor, Tensor) and tensor.layout is torch.strided
    if not is_dense or tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return False
    return tensor.untyped_storage().size() > 0  # FSDP frees the storage of its parameters


class Trial:
    """Within `with`, tensors that graphs read and the random state can be rewound to the start."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self.decisions: list[Decision] = []
        self.leaves = _trained_leaves()
        self._call = function, args, kwargs
        self._values = WeakIdKeyDictionary()  # so that tensors between graphs can die
        self._random = random.getstate(), torch.get_rng_state()
        self._cuda_random = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        self._undo = contextlib.ExitStack()
        for root in tree_leaves((function, getattr(function, "__self__", None), args, kwargs)):
            is_module = isinstance(root, torch.nn.Module)
            self._keep([*root.parameters(), *root.buffers()] if is_module else root)

    def __enter__(self) -> "Trial":
        self._undo.enter_context(_apart_from_other_compiles())
        self._undo.callback(self.rewind)
        for leaf in self.leaves:
            self._undo.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None if leaf.grad is None else leaf.grad.clone()
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    def compile(self, with_rules: bool) -> Callable[[], Any]:
        """The call, under a backend that is new to Dynamo, which so reuses no code for it."""

        def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
            self._keep(inputs)
            with collecting(self.decisions) if with_rules else _switches.all_disabled():
                return _compiler.backend(graph, inputs)

        function, args, kwargs = self._call
        compiled = torch.compile(function)

        def call() -> Any:
            # The stance also reaches what the user has compiled inside the function.
            with torch.compiler.set_stance(force_backend=backend):
                return compiled(*args, **kwargs)

        return call

    def rewind(self) -> None:
        for tensor, (values, version) in self._values.items():
            if _has_values(tensor) and not _is_unchanged(tensor, values):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.detach().copy_(values)
            if version is not None:  # or a backward that is still to come would raise
                torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))
        random.setstate(self._random[0])
        torch.set_rng_state(self._random[1])
        torch.cuda.set_rng_state_all(self._cuda_random)

    def _keep(self, tree: Any) -> None:
        for whole in tensors_in(tree):
            for tensor in filter(_has_values, get_plain_tensors(whole, out=[])):
                if isinstance(tensor, Tensor) and tensor not in self._values:
                    version = None if tensor.is_inference() else tensor._version
                    self._values[tensor] = tensor.detach().to("cpu", copy=True), version


def _is_unchanged(tensor: Tensor, values: Tensor) -> bool:
    """Bit for bit. The memory of a tensor that is only read may be mapped read-only."""
    now, before = (t.detach().cpu().contiguous().view(-1) for t in (tensor, values))
    return torch.equal(now.view(torch.uint8), before.view(torch.uint8))


def _cache_entries() -> Iterator[Any]:
    for code in filter(None, (reference() for reference in convert_frame.input_codes.seen)):
        yield from _debug_get_cache_entry_list(code)


@contextlib.contextmanager
def _apart_from_other_compiles() -> Iterator[None]:
    """Dynamo keeps, for each function, which sizes have varied and how often it was compiled."""
    theirs = {entry.guard_manager for entry in _cache_entries()}
    limit = torch._dynamo.config.accumulated_recompile_limit
    try:
        with (
            mock.patch.object(pgo, "_CODE_STATE", None),
            torch._dynamo.config.patch(recompile_limit=limit, error_on_recompile=False),
        ):
            yield
    finally:
        # An entry cannot be removed. But one that is tied to another object does not count.
        for entry in _cache_entries():
            if entry.guard_manager not in theirs:
                entry.guard_manager.id_matched_objs["a trial of fastops"] = weakref.ref(Trial)
