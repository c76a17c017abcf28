"""The operators on DTensors: each rank runs our kernels on its own shard.

An operator labels its axes, as einsum does. Axes with one label are sharded alike, one with None is
gathered first, and the ranks' results are summed over a label that the result lacks.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ... import _compat
from ..._imports import when_imported

Labels = Sequence[int | str | None]
# Of the tensor arguments, by position, and of the result. Other tensors are gathered.
Axes = tuple[dict[int, Labels], Labels]

_DTENSOR = "torch.distributed.tensor"


def _strategies(
    results: int, axes: Callable[..., Axes], *args: Any
) -> list[tuple[list[Any], list[Any]]]:
    from torch.distributed.tensor import Partial, Replicate, Shard

    def placement(label: Any, labels: Labels, otherwise: Any) -> Any:
        return (
            Replicate()
            if label is None
            else Shard(labels.index(label))
            if label in labels
            else otherwise
        )

    inputs, result = axes(*args)
    return [
        (
            [placement(label, result, Partial())] * results,
            [
                placement(label, inputs.get(i, []), Replicate()) if hasattr(arg, "ndim") else None
                for i, arg in enumerate(args)
            ],
        )
        for label in dict.fromkeys([None, *(label for own in inputs.values() for label in own)])
    ]


def _register_all(dtensor: Any) -> None:
    from torch.distributed.tensor.experimental import register_sharding

    try:
        # Torch's cache of strategies would leave out a list of axes, and whatever precedes an int.
        key, keys = _compat.RuntimeSchemaInfo(1), _compat.sharding_propagator.op_to_schema_info
    except (AttributeError, ImportError):
        return  # DTensor then refuses our ops by name
    while _pending:
        op, strategies = _pending.pop()
        register_sharding(op)(strategies)
        keys[op] = key


_pending: list[tuple[Any, Callable[..., Any]]] = []
when_imported(_DTENSOR, _register_all)


def register(op: Any, results: int, axes: Callable[..., Axes]) -> None:
    _pending.append((op, functools.partial(_strategies, results, axes)))
    if _DTENSOR in sys.modules:
        _register_all(sys.modules[_DTENSOR])


def is_dtensor(arg: Any) -> bool:
    return type(arg).__name__ == "DTensor"  # by name, which imports nothing


def gathered(arg: Any, **options: Any) -> Any:
    return arg.full_tensor(**options) if is_dtensor(arg) else arg


def completed(tensor: Any) -> Any:
    """With the ranks' partial results combined."""
    from torch.distributed.tensor import Replicate

    placements = [Replicate() if p.is_partial() else p for p in tensor.placements]
    # In two steps, since torch cannot turn a partial sum of gradients into a partial mean.
    return tensor.redistribute(placements=placements).redistribute(placements=placements)


def as_dtensors(args: Sequence[Any]) -> list[Any]:
    """A plain tensor is taken to be the same on every rank."""
    from torch.distributed.tensor import DTensor

    mesh = next(filter(is_dtensor, args)).device_mesh
    args = [completed(arg) if is_dtensor(arg) else arg for arg in args]
    return [
        DTensor.from_local(a, mesh) if isinstance(a, Tensor) and not is_dtensor(a) else a
        for a in args
    ]


def on_local_rows(
    op: Callable[..., Tensor], args: Sequence[Any], class_dim: int, target_at: int, sums: bool
) -> Tensor:
    """For a loss, which runs with its gradients on each rank's own rows.

    `register_sharding` would not do: it acts below autograd, where a loss is already several
    kernels that flatten the rows.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    args = as_dtensors(args)
    x, target = args[0], args[target_at]
    of_x: list[Any] = [
        p if p.is_shard() and p.dim != class_dim else Replicate() for p in x.placements
    ]
    of_rows = [Shard(p.dim - (p.dim > class_dim)) if p.is_shard() else p for p in of_x]
    of_sums = [Partial() if p.is_shard() else p for p in of_x]

    def local(position: int, arg: Any) -> Any:
        if position in (0, target_at):
            return arg.redistribute(
                placements=of_x if arg.is_floating_point() else of_rows
            ).to_local()
        return gathered(arg, grad_placements=of_sums)

    result = op(*(local(*pair) for pair in enumerate(args))).contiguous()
    if sums:
        return completed(DTensor.from_local(result, x.device_mesh, of_sums))
    like = target.select(class_dim, 0) if target.is_floating_point() else target
    strides = result.new_empty(like.shape, device="meta").stride()
    return DTensor.from_local(result, x.device_mesh, of_rows, shape=like.shape, stride=strides)
