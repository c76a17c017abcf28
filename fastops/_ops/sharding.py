"""The operators on DTensors: each rank runs our kernels on its own shard.

Axes have labels, as in einsum. Those with one label are sharded alike, one with None is gathered
first, and the ranks' results are summed over a label that the result lacks.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import make_contiguous_strides_for
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .arguments import math_dtype, wrap_dims

Labels = Sequence[int | str | None]
# Of the tensor arguments, by position, and of the result. Other tensors are gathered.
Axes = tuple[dict[int, Labels], Labels]


def _lanes(op: str, x: Tensor, *dims: int) -> list[int | None]:
    mixed = wrap_dims(op, dims, x.dim())
    return [None if axis in mixed else axis for axis in range(x.dim())]


def _along(op: str, x: Tensor, *dims: int) -> Axes:
    return {0: _lanes(op, x, *dims)}, _lanes(op, x, *dims)


def _reduction(op: str, x: Tensor, dims: Sequence[int] | None, keepdim: bool) -> Axes:
    lanes = _lanes(op, x, *(dims or ()))
    return {0: lanes}, [label for label in lanes if keepdim or label is not None]


def _bias(op: str, x: Tensor, dim: int, adds: bool) -> Axes:
    every, bias = list(range(x.dim())), wrap_dims(op, [dim], x.dim())
    return ({0: every, 1: bias}, every) if adds else ({0: every}, bias)


def _index_select(op: str, x: Tensor, dim: int, index: Tensor) -> Axes:
    lanes = _lanes(op, x, dim)
    return {0: lanes, 2: ["index"]}, ["index" if label is None else label for label in lanes]


def _index_select_backward(op: str, grad: Tensor, sizes: Any, dim: int, index: Tensor) -> Axes:
    labels = ["index" if label is None else None for label in _lanes(op, grad, dim)]
    return {0: labels, 3: ["index"]}, [None] * grad.dim()


def _embedding_backward(op: str, grad: Tensor, indices: Tensor, *options: Any) -> Axes:
    needs_counts = options[-1]
    tokens = [None if needs_counts else axis for axis in range(indices.dim())]
    return {0: [*tokens, "features"], 1: tokens}, [None, "features"]


def _gather_scatter(op: str, x: Tensor, *rest: Any) -> Axes:
    return {1: ["edges"], 2: ["edges"], 4: ["edges"]}, [None] * x.dim()


def _loss(op: str, x: Tensor, dim: int, target: Tensor, at: int, reduction: str) -> Axes:
    with_classes = _lanes(op, x, dim)
    lanes = [label for label in with_classes if label is not None]
    targets: Labels = with_classes if target.is_floating_point() else lanes
    return {0: with_classes, at: targets}, lanes if reduction == "none" else []


def _token_log_probs(op: str, logits: Tensor, index: Tensor, *options: Any) -> Axes:
    lanes = _lanes(op, logits, -1)
    return {0: lanes, 1: lanes}, lanes[: index.dim()]


_AXES: dict[str, Callable[..., Axes]] = {
    "softmax": lambda op, x, dim, *_: _along(op, x, dim),
    "log_softmax": lambda op, x, dim, *_: _along(op, x, dim),
    "normalize": lambda op, x, p, dims, eps: _along(op, x, *dims),
    "logsumexp": _reduction,
    "p_norm": lambda op, x, p, dims, keepdim, dtype: _reduction(op, x, dims, keepdim),
    "bias_add": lambda op, x, bias, dim: _bias(op, x, dim, adds=True),
    "bias_grad": lambda op, grad, dim: _bias(op, grad, dim, adds=False),
    "index_select": _index_select,
    "index_select_backward": _index_select_backward,
    "embedding_backward": _embedding_backward,
    "gather_scatter": _gather_scatter,
    "cross_entropy": lambda op, *a: _loss(op, a[0], min(a[0].dim() - 1, 1), a[1], 1, a[4]),
    "linear_cross_entropy": lambda op, *a: _loss(op, a[0], -1, a[2], 2, a[6]),
    "token_log_probs": _token_log_probs,
}
# Where a loss has its target, and its weight, which `ignore_index` and `reduction` follow.
_LOSSES = {"cross_entropy": (1, 2), "linear_cross_entropy": (2, 4)}


def _placements(labels: Labels, sharded: Labels, otherwise: Placement) -> list[Placement]:
    return [
        Replicate()
        if label is None
        else Shard(labels.index(label))
        if label in labels
        else otherwise
        for label in sharded
    ]


def _shard(tensor: Tensor, mesh: DeviceMesh, labels: Labels, sharded: Labels) -> Tensor:
    if not isinstance(tensor, DTensor):  # taken to be the same on every rank
        tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
    # In two steps, since torch cannot turn a partial sum of gradients into a partial mean.
    complete = [Replicate() if p.is_partial() else p for p in tensor.placements]
    placed = tensor.redistribute(mesh, complete).redistribute(
        mesh, _placements(labels, sharded, Replicate())
    )
    return placed.to_local(grad_placements=_placements(labels, sharded, Partial()))


def _on_shards(name: str, op: Callable[..., Tensor], args: Sequence[Any]) -> DTensor:
    inputs, result = _AXES[name](name, *args)
    mesh = next(arg.device_mesh for arg in args if isinstance(arg, DTensor))
    sharded: list[int | str | None] = [None] * mesh.ndim  # a label for each axis of the mesh
    sizes = {}
    for position, labels in inputs.items():
        for mesh_axis, placement in enumerate(getattr(args[position], "placements", ())):
            is_labelled = placement.is_shard() and placement.dim < len(labels)
            if is_labelled and sharded[mesh_axis] is None and labels[placement.dim] is not None:
                sharded[mesh_axis] = labels[placement.dim]
                sizes[labels[placement.dim]] = args[position].size(placement.dim)

    shards = [
        _shard(arg, mesh, inputs.get(position, []), sharded) if isinstance(arg, Tensor) else arg
        for position, arg in enumerate(args)
    ]
    local = op(*shards).contiguous()
    shape = torch.Size([sizes.get(label, local.size(axis)) for axis, label in enumerate(result)])
    layout: Any = {"shape": shape, "stride": make_contiguous_strides_for(shape)}
    whole = DTensor.from_local(local, mesh, _placements(result, sharded, Partial()), **layout)
    return whole.redistribute(mesh, _placements(result, sharded, Replicate()))


def _mean(name: str, op: Callable[..., Tensor], args: Sequence[Any]) -> Tensor:
    """The ranks may hold unlike numbers of targets that count, so their means will not do."""
    x, (target_at, weight_at) = args[0], _LOSSES[name]
    dtype, sums = math_dtype(x.dtype), list(args)
    sums[weight_at + 2], sums[-1] = "sum", dtype
    total = _on_shards(name, op, sums)

    target, weight, ignore_index = args[target_at], *args[weight_at : weight_at + 2]
    if target.is_floating_point():
        class_axis = min(x.dim() - 1, 1) if name == "cross_entropy" else -1
        divisor = target.numel() // target.size(class_axis)
    else:
        target, weight = (
            t.full_tensor() if isinstance(t, DTensor) else t for t in (target, weight)
        )
        counts = target.long() != ignore_index
        terms = counts if weight is None else weight[target.long().where(counts, 0)] * counts
        divisor = terms.sum(dtype=dtype)
    is_autocast = torch.is_autocast_enabled(x.device.type)
    default = dtype if is_autocast else torch.promote_types(x.dtype, target.dtype)
    return (total / divisor).to(args[-1] or default)


def run(name: str, op: Callable[..., Tensor], args: Sequence[Any]) -> Tensor:
    is_mean = name in _LOSSES and args[_LOSSES[name][1] + 2] == "mean"
    return (_mean if is_mean else _on_shards)(name, op, args)
