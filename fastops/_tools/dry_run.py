"""Compiles and runs a user's function, and leaves no trace of it. Imports Dynamo."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from inductor_patterns.core.report import Decision, collecting

from .. import _compat
from .._compat import pytree
from .._eager import mode
from .profiling import own_backend
from .snapshot import Snapshot, tensors_with_gradients


class _Activation(torch.autograd.Function):
    """The same memory. Unlike a leaf or its views, it may be edited in place."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _refuse_backward(grads: Any) -> None:
    raise ValueError(
        "fastops: fn reads a tensor from an earlier forward, whose graph a backward would free; "
        "pass that tensor as an argument, or detach it"
    )


def _is_compiled(function: Any) -> bool:
    is_wrapper = hasattr(function, "_torchdynamo_orig_callable")
    return is_wrapper or getattr(function, "_compiled_call_impl", None) is not None


class DryRun:
    """Within `with`, what the call changes can be rewound to the start."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self.decisions: list[Decision] = []
        self.graphs = 0
        self.is_eager = mode.is_on() and not _is_compiled(function)
        self._function, self._arguments = function, (args, kwargs)
        # An argument is cut from the graph that led to it, which a backward would free.
        tensors = (t for t in pytree.tree_leaves(self._arguments) if isinstance(t, Tensor))
        self._cut = {id(t): t.detach().requires_grad_() for t in tensors if not t.is_leaf}

    def __enter__(self) -> "DryRun":
        trained = tensors_with_gradients()
        self.leaves = [tensor for tensor in trained if tensor.is_leaf]
        self._snapshot = Snapshot((self._function, self._arguments), self.leaves)
        with contextlib.ExitStack() as undo:
            undo.enter_context(_apart_from_other_compiles())
            undo.callback(self._snapshot.restore)
            undo.callback(mode.eager, mode.is_on())
            for node in filter(None, (tensor.grad_fn for tensor in trained)):
                undo.enter_context(node.register_prehook(_refuse_backward))
            self.rewind()
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._undo.close()
        finally:
            vars(self).clear()  # Dynamo keeps the backend, and so this object

    def variant(self, with_fastops: bool) -> Callable[[], Any]:
        """Call `switch` before it."""
        return self._call_as_it_is if self.is_eager else self._compile(with_fastops)

    def _call_as_it_is(self) -> Any:
        args, kwargs = self._fresh_arguments()
        return self._function(*args, **kwargs)

    def _compile(self, with_rules: bool) -> Callable[[], Any]:
        inductor = own_backend(with_rules)

        def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
            self.graphs += 1
            # What the snapshot did not reach, such as the globals of a module's methods.
            for tensor in (*inputs, *graph.parameters(), *graph.buffers()):
                self._snapshot.add_tensor(tensor)
            with collecting(self.decisions) if with_rules else contextlib.nullcontext():
                return inductor(graph, inputs)

        # Compiling it again would drop its own `dynamic`.
        compiled = self._function if _is_compiled(self._function) else torch.compile(self._function)

        def call() -> Any:
            args, kwargs = self._fresh_arguments()
            # The stance also reaches what the user has compiled inside the function.
            with torch.compiler.set_stance(force_backend=backend):
                return compiled(*args, **kwargs)

        return call

    def switch(self, with_fastops: bool) -> None:
        if self.is_eager:
            mode.eager(with_fastops)

    def rewind(self) -> None:
        self._snapshot.rewind()

    def _fresh_arguments(self) -> Any:
        if not self._cut:
            return self._arguments
        fresh = {key: _Activation.apply(leaf) for key, leaf in self._cut.items()}
        return pytree.tree_map_only(Tensor, lambda t: fresh.get(id(t), t), self._arguments)


def _cache_entries() -> Iterator[Any]:
    for code in filter(None, (reference() for reference in _compat.dynamo_input_codes.seen)):
        yield from _compat.dynamo_cache_entries(code)


@contextlib.contextmanager
def _apart_from_other_compiles() -> Iterator[None]:
    """Dynamo keeps, for each function, which sizes have varied and how often it was compiled."""
    theirs = {entry.guard_manager for entry in _cache_entries()}
    limit = _compat.dynamo_config.accumulated_recompile_limit
    try:
        with (
            mock.patch.object(_compat.dynamo_pgo, "_CODE_STATE", None),
            _compat.dynamo_config.patch(recompile_limit=limit, error_on_recompile=False),
        ):
            yield
    finally:
        # Dynamo can only drop all of a function's entries, the user's too, and its
        # `isolate_recompiles` does not reach what the user has compiled inside the function. But an
        # entry that is tied to another object does not count towards the user's recompile limit.
        for entry in _cache_entries():
            if entry.guard_manager not in theirs:
                entry.guard_manager.id_matched_objs["a dry run of fastops"] = weakref.ref(DryRun)
