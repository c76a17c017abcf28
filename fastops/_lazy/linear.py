"""The linear layer that returns lazy logits, where they can save memory."""

import functools
import math
import warnings
import weakref

import torch
from torch import Tensor, nn

from .. import _compat, _gpu
from .._ops.core.arguments import FLOAT_DTYPES
from .._ops.loss.head import autocast_layer
from .logits import lazy_linear

# A fused loss holds about two more tensors of the weight's size than stock's does. That holds four
# of the logits' size, or one if it is compiled.
_ROWS_PER_FEATURE = {"eager": 0.5, "compiled": 2}

_warned: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class FusedLinear(nn.Linear):
    _is_needed_whole = False  # by the loss, as an earlier step has shown

    def forward(self, input: Tensor) -> Tensor:
        trains, is_compiled = torch.is_grad_enabled(), torch.compiler.is_compiling()
        least = _ROWS_PER_FEATURE["compiled" if is_compiled else "eager"] * self.in_features
        is_small = math.prod(input.shape[:-1]) < least
        is_one_token = input.dim() < 2 or input.size(-2) == 1
        if self._is_needed_whole if trains else is_small or is_one_token:
            return super().forward(input)
        if is_small:
            _warn_once(self, "the batch has too few tokens for fusing to save memory")
        elif not is_compiled or not _is_one_graph(self):
            return self._lazily(input)
        return super().forward(input)

    @torch.compiler.disable
    def _lazily(self, x: Tensor) -> Tensor:
        given = layer = [x, self.weight, self.bias]
        if why := self._why_not(given):
            _warn_once(self, why)
        elif torch.is_autocast_enabled(x.device.type):
            layer = autocast_layer(*given)
        # Torch is to say what is wrong with operands that do not fit.
        kinds = {(t.dtype, t.device) for t in layer if t is not None}
        if why or len(kinds) > 1 or x.shape[-1:] != self.weight.shape[1:]:
            return nn.Linear.forward(self, x)
        are_copies = [new is not old for new, old in zip(layer, given, strict=True)]
        return lazy_linear(layer, are_copies, self._give_up)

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
        return None

    def _give_up(self, reader: str) -> None:
        self._is_needed_whole = True
        _warn_once(self, f"the loss reads them with `{reader}`; torch.compile may fuse such a loss")


# Dynamo runs these two while it traces, and leaves them out of the graph.
@torch.compiler.assume_constant_result
def _warn_once(layer: nn.Module, why: str) -> None:
    if layer not in _warned:
        _warned.add(layer)
        warnings.warn(f"fastops.fuse_head: the logits are stored, since {why}", stacklevel=2)


@torch.compiler.assume_constant_result
def _is_one_graph(layer: nn.Module) -> bool:
    """Lazy logits live outside the graph, so they would break it."""
    if torch.compiler.is_exporting():
        return True
    if is_one := _compat.forbids_graph_breaks():
        _warn_once(
            layer, "fullgraph=True is set, unless the compiled function returns only the loss"
        )
    return is_one


@functools.cache
def fused_class(own: type[nn.Linear]) -> type[nn.Linear]:
    """FSDP and parametrizations give a layer a class of their own, which must stay."""
    return FusedLinear if own is nn.Linear else type(own.__name__, (own, FusedLinear), {})
