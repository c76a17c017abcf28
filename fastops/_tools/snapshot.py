"""Saves the state that a user's function can reach, so that a run of it can be undone.

A subprocess would be simpler, but CUDA does not survive a fork, and closures cannot be pickled.
"""

import gc
import random
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from .._compat import get_plain_tensors, is_fake, set_version_counters

# Behind these lies the rest of the process, or more data than a step reads.
_NOT_ENTERED = type, ModuleType, FrameType, torch.utils.data.Dataset


def _is(found: Any, *types: Any) -> bool:
    return issubclass(type(found), types)  # `isinstance` would wake lazy proxies


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _reachable(root: Any) -> list[Any]:
    """Through containers, attributes, closures, and the globals that a function names."""
    seen, pending = {}, [root]
    while pending:
        found = pending.pop()
        if id(found) in seen or _is(found, *_NOT_ENTERED):
            continue
        seen[id(found)] = found
        if _is(found, FunctionType):
            pending += found.__closure__, found.__defaults__, found.__kwdefaults__
            pending += map(found.__globals__.get, _names(found.__code__))
        else:
            pending += gc.get_referents(found)
    return [*seen.values()]


def tensors_with_gradients() -> list[Tensor]:
    """Of the whole process, but for views of them, whose history may raise once it is stale.

    Only the heap has them all: a function may reach a parameter through any imported module, and
    clear its gradient outside every graph, and torch has no hook that sees each gradient being
    changed.
    """
    tensors = (found for found in gc.get_objects() if _is(found, Tensor))
    trained = (t for t in tensors if t.requires_grad and not is_fake(t))
    return [
        t
        for t in trained
        if nn.parameter.is_lazy(t) or t._base is None or not t._base.requires_grad
    ]


def _has_values(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    if not is_dense or tensor.is_meta or tensor.is_quantized or nn.parameter.is_lazy(tensor):
        return False
    return tensor.untyped_storage().size() > 0  # FSDP frees the storage of its parameters


class _Saved(NamedTuple):
    memory: Tensor  # an alias, in case the tensor is given another shape or other `data`
    values: Tensor
    version: int | None

    def restore(self, tensor: Tensor) -> None:
        with torch.inference_mode(tensor.is_inference()):
            if _has_values(tensor) and _has_values(self.memory):
                if _place(tensor) != _place(self.memory):
                    tensor.data = self.memory
                # The memory of a tensor that is only read may be mapped read-only.
                if not torch.equal(_bytes(tensor), _bytes(self.values)):
                    tensor.detach().copy_(self.values)
        if self.version is not None:  # or a backward that is still to come would raise
            set_version_counters((tensor,), (self.version,))


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _bytes(tensor: Tensor) -> Tensor:
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)


def _refill(entries: dict[Any, Any], saved: dict[Any, Any]) -> None:
    entries.clear()
    entries.update(saved)


def _own_tensors(*attributes: dict[str, Any]) -> list[int]:
    return [id(item) for entries in attributes for item in entries.values() if _is(item, Tensor)]


def _restore_module(module: nn.Module, attributes: dict[str, Any], buffers: dict[str, Any]) -> None:
    if hasattr(type(module), "reshard"):  # FSDP2 shows whole parameters until a backward has run
        module.reshard()  # type: ignore[operator]
    # Other attributes may describe a tensor that was replaced. Otherwise they must stay, since a
    # lazy module or DDP sets itself up in its first call.
    if _own_tensors(vars(module), module._buffers) != _own_tensors(attributes, buffers):
        _refill(vars(module), attributes)
        _refill(module._buffers, buffers)


class Snapshot:
    """Of what `root` can reach, and of the gradients of `leaves`."""

    def __init__(self, root: Any, leaves: list[Tensor]) -> None:
        self._tensors = WeakIdKeyDictionary()  # so that tensors between graphs can die
        self._steps: list[Callable[[], object]] = [partial(random.setstate, random.getstate())]
        generators = [torch.default_generator]
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # another stream may still be filling a batch
            generators += torch.cuda.default_generators
        for found in _reachable((root, generators)):
            self._add(found)

        self._gradients = [(leaf, leaf.grad) for leaf in leaves]
        for leaf, grad in self._gradients:
            if any(tensor in self._tensors for tensor in _plain_tensors(leaf)):
                self.add_tensor(grad)

    def add_tensor(self, whole: Any) -> None:
        for tensor in _plain_tensors(whole):
            if tensor not in self._tensors:
                values = tensor.detach().to("cpu", copy=True)
                version = None if tensor.is_inference() else tensor._version
                self._tensors[tensor] = _Saved(tensor.detach(), values, version)

    def rewind(self) -> None:
        """Leaves out of a run's reach the gradients whose values were not saved."""
        self.restore()
        for leaf, grad in self._gradients:
            if not any(tensor in self._tensors for tensor in _plain_tensors(grad)):
                leaf.grad = None

    def restore(self) -> None:
        for step in self._steps:
            step()
        for tensor, saved in self._tensors.items():
            saved.restore(tensor)
        for leaf, grad in self._gradients:
            if leaf.grad is not grad:
                leaf.grad = grad

    def _add(self, found: Any) -> None:
        if _is(found, Tensor):
            self.add_tensor(found)
        elif _is(found, torch.Generator):
            self._steps.append(partial(found.set_state, found.get_state()))
        elif _is(found, nn.Module):
            self._steps.append(partial(_restore_module, found, {**vars(found)}, {**found._buffers}))
        elif _is(found, Optimizer):
            self._add_entries(found.state, *found.state.values(), *found.param_groups)
        elif _is(found, torch.optim.lr_scheduler.LRScheduler, torch.GradScaler):
            self._add_entries(vars(found))

    def _add_entries(self, *dictionaries: dict[Any, Any]) -> None:
        self._steps += (partial(_refill, entries, {**entries}) for entries in dictionaries)


def _plain_tensors(whole: Any) -> list[Tensor]:
    if not isinstance(whole, Tensor) or is_fake(whole):
        return []
    parts = get_plain_tensors(whole, out=[])
    return [part for part in parts if isinstance(part, Tensor) and _has_values(part)]
