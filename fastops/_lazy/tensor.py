"""Tensors that are computed when they are first read, and the gradients of lazy logits."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat

aten = torch.ops.aten

# These read a tensor without an op.
_OF_MEMORY = {
    "tolist",
    "numpy",
    "__array__",
    "data_ptr",
    "__repr__",
    "__reduce_ex__",
    "__deepcopy__",
}


class Lazy(Tensor):
    """It has the metadata of `like`, and no memory until some op needs its values."""

    _compute: Callable[[], Tensor]

    def __new__(cls, like: Tensor, device: torch.device, compute: Callable[[], Tensor]) -> Any:
        layout = {"strides": like.stride(), "dtype": like.dtype, "device": device}
        tensor = _compat.make_wrapper_subclass(cls, like.shape, **layout)
        tensor._compute = compute
        return tensor

    @functools.cached_property
    def values_(self) -> Tensor:
        """Without a link to autograd."""
        with torch.no_grad():
            return self._compute().detach()

    @property
    def is_computed(self) -> bool:
        return "values_" in vars(self)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Below autograd, which has recorded the op already."""
        given = _compat.pytree.tree_map_only(Lazy, lambda t: t.values_, (args, kwargs or {}))
        result = op(*given[0], **given[1])
        return args[0] if args and result is given[0][0] else result


class Deferred(Lazy):
    """The gradient of lazy logits, with those of their layer's tensors that it would give.

    It passes back through hooks and autograd's nodes like any other. If it reaches the layer
    unread, the layer takes those gradients, and so it is never computed.
    """

    call: object  # of the layer
    of_layer: Sequence[Tensor | None]

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function.__name__ in _OF_MEMORY:
            return function(args[0].values_, *args[1:], **kwargs or {})
        return _compat.without_subclass(function, args, kwargs)

    @staticmethod
    def of(
        like: Tensor,
        device: torch.device,
        compute: Callable[[], Tensor],
        call: object,
        of_layer: Sequence[Any],
    ) -> "Deferred":
        gradient = Deferred(like, device, compute)
        gradient.call, gradient.of_layer = call, of_layer
        return gradient

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        a: Any
        b: Any
        a, b = (*args, None, None)[:2]
        is_sum = op is aten.add.Tensor and not kwargs and isinstance(a, Deferred)
        if is_sum and is_unread(a, a.call) and is_unread(b, a.call):
            sums = [x if x is None else x + y for x, y in zip(a.of_layer, b.of_layer, strict=True)]
            return cls.of(a, a.device, lambda: a.values_ + b.values_, a.call, sums)
        return super().__torch_dispatch__(op, types, args, kwargs)


def is_unread(gradient: Any, call: object) -> bool:
    return isinstance(gradient, Deferred) and gradient.call is call and not gradient.is_computed


def values_of(tensor: Tensor) -> Tensor:
    return tensor.values_ if isinstance(tensor, Lazy) else tensor
