"""The linear layer that returns lazy logits, where they can save memory."""

import functools
import math
import warnings
import weakref

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _compat, _gpu
from .._ops.core.arguments import FLOAT_DTYPES
from .._ops.loss.head import autocast_layer
from .logits import lazy_linear

# A fused loss holds about three tensors of the weight's size. Stock's holds three of the logits'
# size, or if it is compiled, one of each size.
_ROWS_PER_FEATURE = {"eager": 1.25, "compiled": 2}

_warned: weakref.WeakSet[nn.Module] = weakref.WeakSet()
used: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # the heads that have been called


class FusedLinear(nn.Linear):
    _is_read_in_inference = False  # as an earlier call has shown

    def forward(self, input: Tensor) -> Tensor:
        _note_use(self)
        if torch.compiler.is_exporting() or isinstance(input, torch.fx.Proxy):
            return super().forward(input)
        layer = [input, self.weight, self.bias]
        trains = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in layer)
        return self._lazily(layer, trains) if self._may_gain(input, trains) else F.linear(*layer)

    def _may_gain(self, x: Tensor, trains: bool) -> bool:
        if self._is_read_in_inference and not trains:
            return False
        is_compiled = torch.compiler.is_compiling()
        least = _ROWS_PER_FEATURE["compiled" if is_compiled else "eager"] * self.in_features
        if math.prod(x.shape[:-1]) < least:
            if trains:
                warn_once(self, "the batch has too few tokens for fusing to save memory")
            return False
        is_generating = not trains and (x.dim() < 2 or x.size(-2) == 1)
        return not is_generating and not (is_compiled and _is_one_graph(self))

    @torch.compiler.disable
    def _lazily(self, given: list[Tensor], trains: bool) -> Tensor:
        x, weight, _ = layer = given
        if why := self._why_not(given):
            warn_once(self, why)
        elif torch.is_autocast_enabled(x.device.type):
            layer = autocast_layer(*given)
        # Torch is to say what is wrong with operands that do not fit.
        kinds = {(t.dtype, t.device) for t in layer if t is not None}
        if why or len(kinds) > 1 or x.shape[-1:] != weight.shape[1:]:
            return F.linear(*given)
        are_copies = [new is not old for new, old in zip(layer, given, strict=True)]
        warns = trains or (self.training and torch.is_grad_enabled())
        give_up = functools.partial(self._give_up, trains, warns)
        return lazy_linear(layer, are_copies, trains, give_up)

    def _why_not(self, layer: list[Tensor]) -> str | None:
        x = layer[0]
        for tensor in layer:
            if tensor is not None and (
                type(tensor) not in (Tensor, nn.Parameter) or tensor.is_nested
            ):
                return f"the head was given a {type(tensor).__name__} that is not a plain tensor"
        has_kernels = x.is_cpu or (x.is_cuda and _gpu.has_kernels(x.get_device()))
        if not has_kernels or x.dtype not in FLOAT_DTYPES:
            return f"fastops has no kernels for {x.dtype} on {x.device}"
        if _compat.needs_torch_ops() or _compat.is_jit_tracing():
            return "the model runs under torch.func, forward-mode AD or torch.jit.trace"
        # Its second run must save what its first did, and would repeat all of a fused loss.
        if _compat.is_checkpointing():
            return "the head runs under a checkpoint, which frees them already"
        return None

    def _give_up(self, trains: bool, warns: bool, cause: str) -> None:
        if not trains:
            self._is_read_in_inference = True
        elif not isinstance(self, StoringLinear):
            mix_in(StoringLinear, self)
        if warns:
            warn_once(self, cause)


class StoringLinear(FusedLinear):
    """One whose loss needs the logits. Only a new class has Dynamo mend its caller's graph."""

    def _may_gain(self, x: Tensor, trains: bool) -> bool:
        return False


# Dynamo runs these while it traces, and leaves them out of the graph.
@torch.compiler.assume_constant_result
def _note_use(layer: nn.Module) -> None:
    used.add(layer)


@torch.compiler.assume_constant_result
def warn_once(layer: nn.Module, why: str) -> None:
    if layer not in _warned:
        _warned.add(layer)
        warnings.warn(f"fastops.fuse_head: the logits are stored, since {why}", stacklevel=2)


@torch.compiler.assume_constant_result
def _is_one_graph(layer: nn.Module) -> bool:
    """Lazy logits live outside the graph, so they would break it."""
    if _compat.traces_a_subgraph():
        warn_once(layer, "the head is compiled under a checkpoint, or in a branch")
        return True
    if is_one := _compat.forbids_graph_breaks():
        warn_once(
            layer, "fullgraph=True is set, unless the compiled function returns only the loss"
        )
    return is_one


def mix_in(new: type, layer: object) -> None:
    """FSDP and parametrizations give a layer a class of their own, which must stay."""
    own: type = type(layer)
    layer.__class__ = _mixed(new, own)


@functools.cache
def _mixed(new: type, own: type) -> type:
    return new if issubclass(new, own) else type(own.__name__, (own, new), {})
