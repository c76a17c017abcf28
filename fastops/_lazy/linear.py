"""The linear layer that returns lazy logits, where they can save memory."""

import functools
import math
import warnings

import torch
from torch import Tensor, nn

from .. import _compat, _gpu
from .._ops.core.arguments import FLOAT_DTYPES
from .._ops.loss.head import autocast_layer
from .logits import lazy_linear

# An eager loss holds about five times the bytes of its logits, and a fused one copies the weight.
_FEATURES_PER_ROW = 4


class FusedLinear(nn.Linear):
    _is_needed_whole = False  # by the loss, as an earlier step has shown
    _has_warned = False

    def forward(self, input: Tensor) -> Tensor:
        trains = torch.is_grad_enabled()
        is_one_token = input.dim() < 2 or input.size(-2) == 1
        if not trains and (is_one_token or math.prod(input.shape[:-1]) <= self.in_features):
            return super().forward(input)
        if (trains and self._is_needed_whole) or (
            torch.compiler.is_compiling() and _is_one_graph()
        ):
            return super().forward(input)
        return self._lazily(input)

    @torch.compiler.disable
    def _lazily(self, x: Tensor) -> Tensor:
        given = layer = [x, self.weight, self.bias]
        if why := self._why_not(given):
            self._warn(why)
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
        if (rows := math.prod(x.shape[:-1])) * _FEATURES_PER_ROW < self.in_features:
            return f"a batch of {rows} tokens has fewer logits than the head has weights"
        return None

    def _warn(self, why: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"fastops.fuse_head: the logits are stored, since {why}", stacklevel=2)

    def _give_up(self, reader: str) -> None:
        self._is_needed_whole = True
        self._warn(f"the loss reads them with `{reader}`; torch.compile may fuse such a loss")


@torch.compiler.assume_constant_result
def _is_one_graph() -> bool:
    """Lazy logits live outside the graph, so they break it."""
    is_one = torch.compiler.is_exporting() or _compat.forbids_graph_breaks()
    if is_one and not torch.compiler.is_exporting():
        warnings.warn(
            "fastops.fuse_head: under fullgraph=True, logits that the compiled function returns "
            "are stored; return the loss alone",
            stacklevel=1,
        )
    return is_one


@functools.cache
def fused_class(own: type[nn.Linear]) -> type[nn.Linear]:
    """FSDP and parametrizations give a layer a class of their own, which must stay."""
    return FusedLinear if own is nn.Linear else type(own.__name__, (own, FusedLinear), {})
