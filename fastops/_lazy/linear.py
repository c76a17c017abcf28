"""The linear layer that returns lazy logits, where they can save memory."""

import copyreg
import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _compat, _gpu
from .._ops.core.arguments import FLOAT_DTYPES
from .._ops.loss.head import autocast_layer
from .._ops.loss.head import trains as needs_grad
from .logits import lazy_linear
from .notes import is_exporting, is_one_graph, note_use, warn_once

# A fused loss holds about three tensors of the weight's size, or one if that is frozen. Stock's
# holds three of the logits' size, or if it is compiled, one of each size.
_ROWS_PER_FEATURE = {"frozen": 0.5, "eager": 1.25, "compiled": 2}


class FusedLinear(nn.Linear):
    key_: str  # by which the notes know it
    _is_read = False  # its logits, in an earlier call

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # TorchScript compiles nothing under this very test
            note_use(self.key_)
            if not (is_exporting() or isinstance(input, torch.fx.Proxy)):
                layer = [input, self.weight, self.bias]
                trains = torch.is_grad_enabled() and any(needs_grad(layer))
                if self._may_gain(layer, trains):
                    return self._lazily(layer, trains)
                return F.linear(*layer)
        return F.linear(input, self.weight, self.bias)

    def _may_gain(self, layer: list[Tensor], trains: bool) -> bool:
        if self._is_read and not trains:
            return False
        (x, weight, _), is_compiled = layer, torch.compiler.is_compiling()
        kind = "compiled" if is_compiled else "eager" if weight.requires_grad else "frozen"
        if math.prod(x.shape[:-1]) < _ROWS_PER_FEATURE[kind] * self.in_features:
            if trains:
                warn_once(self.key_, "the batch has too few tokens for fusing to save memory")
            return False
        is_generating = not trains and (x.dim() < 2 or x.size(-2) == 1)
        return not is_generating and not (is_compiled and is_one_graph(self.key_))

    @torch.compiler.disable
    def _lazily(self, given: list[Tensor], trains: bool) -> Tensor:
        x, weight, _ = layer = given
        if why := self._why_not(given):
            warn_once(self.key_, why)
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
        self._is_read = True
        if trains and not isinstance(self, StoringLinear):
            mix_in(StoringLinear, self)
        if warns:
            warn_once(self.key_, cause)


class StoringLinear(FusedLinear):
    """One whose loss needs the logits. Only a new class has Dynamo mend its caller's graph."""

    def _may_gain(self, layer: list[Tensor], trains: bool) -> bool:
        return False


def mix_in(new: type, layer: object) -> None:
    """FSDP and parametrizations give a layer a class of their own, which must stay."""
    own: type = vars(type(layer)).get("own_class_", type(layer))
    layer.__class__ = _mixed(new, own)


@functools.cache
def _mixed(new: type, own: type) -> type:
    if issubclass(new, own):
        return new
    mixed: Any = type(own.__name__, (own, new), {"own_class_": own})
    # Pickle could not find it by its name.
    copyreg.pickle(mixed, lambda layer: (_empty, (new, own), layer.__getstate__()))
    return mixed


def _empty(new: type, own: type) -> object:
    return object.__new__(_mixed(new, own))
