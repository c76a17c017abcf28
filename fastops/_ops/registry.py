"""Registers kernels and operators with torch's dispatcher.

A kernel is a private op that only computes; compiled graphs call it directly. An operator is
what users call: it checks its arguments, carries the derivatives, and calls kernels.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._C._profiler import _RecordFunctionFast
from torch.autograd import forward_ad

from .arguments import math_dtype

_LIBRARY = torch.library.Library("fastops", "DEF")

_PLAIN = (Tensor, torch.nn.Parameter)
_AUTOCAST = DispatchKeySet(DispatchKey.AutocastCPU) | DispatchKeySet(DispatchKey.AutocastCUDA)

# The Triton implementation of each kernel, by the kernel's name.
TRITON_KERNELS: dict[str, Callable[..., Any]] = {}


def _define(schema: str, *tags: torch.Tag) -> tuple[str, Any]:
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    return name, getattr(torch.ops.fastops, name).default


def define_kernel(family: str, schema: str, fake: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the function by which `Operator.run` calls the kernel.

    Kernel `_name` is registered for the CPU by `csrc`, and is `_cuda.family.name` on CUDA.
    """
    # Kernels take any strides, so Inductor need not restore those of eager mode.
    name, op = _define(schema, torch.Tag.flexible_layout)

    @functools.cache
    def load() -> Callable[..., Any]:
        return getattr(importlib.import_module(f"fastops._cuda.{family}"), name.removeprefix("_"))

    def on_cuda(x: Tensor, *args: Any) -> Any:
        # A launch takes bare pointers, and would read those of another device.
        device = x.get_device()
        for arg in args:
            if isinstance(arg, Tensor) and arg.get_device() != device:
                raise RuntimeError(f"fastops: tensors are on both {x.device} and {arg.device}")
        return load()(x, *args)

    TRITON_KERNELS[name] = on_cuda
    _LIBRARY.impl(name, on_cuda, "CUDA")
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    label = f"fastops::{name}"

    # A trip through the dispatcher and back to Python costs as much as a kernel launch.
    def call(x: Tensor, *args: Any) -> Any:
        if x.is_cuda and type(x) in _PLAIN:
            with _RecordFunctionFast(label):
                return on_cuda(x, *args)
        return op._op(x, *args)

    return call


def define_composite(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """A private op that calls kernels, and is one node in a compiled graph."""
    name, op = _define(schema)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    return op


def define_decomposed(schema: str, run: Callable[..., Any]) -> None:
    """A private op of which a compiled graph holds only what `run` calls."""
    _LIBRARY.impl(_define(schema)[0], run, "CompositeImplicitAutograd")


@functools.cache
def _backend_is_next(raw_keyset: int) -> bool:
    """Whether nothing but the CPU or CUDA kernel is left to dispatch to after autograd."""
    remaining = DispatchKeySet.from_raw_repr(raw_keyset) & torch._C._after_autograd_keyset
    return remaining.highestPriorityTypeId() in (DispatchKey.CPU, DispatchKey.CUDA)


def _is_transformed() -> bool:
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def _needs_no_dispatch(x: Tensor) -> bool:
    """Whether the dispatcher would hand `x` to the CPU or CUDA kernel, and do nothing else."""
    return (
        type(x) is Tensor
        and (x.is_cpu or (x.is_cuda and not torch.is_autocast_enabled() and not x.is_neg()))
        and x.layout is torch.strided
        and not (x.requires_grad and torch.is_grad_enabled())
        and not _is_transformed()
        # Whatever watches the dispatcher must see the public op.
        and not torch.overrides.has_torch_function_unary(x)
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._is_tracing()
    )


class _RefuseTangents(torch.autograd.Function):
    """While a graph is traced, nothing else tells of forward-mode AD."""

    @staticmethod
    def forward(ctx: Any, call: Callable[..., Tensor], *args: Any) -> Tensor:
        return call(*args)


class Operator:
    """An op whose first argument is a tensor and whose result is one. Constructing registers it.

    Every method after `check` receives the arguments that `check` returns.
    """

    def __init__(self, schema: str) -> None:
        self.name, self.op = _define(schema)
        self._defaults = tuple(argument.default_value for argument in self.op._schema.arguments)
        for key in ("CPU", "CUDA"):
            _LIBRARY.impl(self.name, self._on_backend, key)
        _LIBRARY.impl(self.name, self._on_other_backends, "CompositeExplicitAutograd")
        _LIBRARY.impl(self.name, self._on_autograd, "Autograd", with_keyset=True)
        for autocast in self.autocast_keys:
            _LIBRARY.impl(self.name, self._on_autocast, autocast.name)
        torch.library.register_fake(self.op, self._on_fake, lib=_LIBRARY)
        torch.library.register_vmap(self.op, self._on_vmap, lib=_LIBRARY)
        self._function = self._autograd_function()

    check: Callable[..., tuple[Any, ...]]
    """Raises for bad arguments; returns them all, normalised. Takes the schema's defaults."""

    run: Callable[..., Tensor]
    """Computes the result with our kernels."""

    reference: Callable[..., Tensor]
    """Computes the result with torch's ops, for other devices, complex input and `torch.func`."""

    batched: Callable[..., Tensor]
    """The vmap rule. Takes unchecked arguments, every tensor with the batch as its first axis."""

    widens_under_autocast = False
    autocast_keys: tuple[DispatchKey, ...] = (DispatchKey.AutocastCUDA,)

    def with_defaults(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The dispatcher leaves out the last arguments where they have their default values."""
        return args + self._defaults[len(args) :]

    def has_kernel(self, *args: Any) -> bool:
        """If not, `reference` runs. Takes unchecked arguments."""
        return not args[0].is_complex()

    def fake(self, *args: Any) -> Tensor:
        return self.run(*args)

    def autocast(self, *args: Any) -> tuple[Any, ...]:
        """The arguments under autocast. Takes them unchecked."""
        x, *options = args
        return (x.to(math_dtype(x.dtype)), *options) if self.widens_under_autocast else args

    def record(self, ctx: Any, keyset: DispatchKeySet, *args: Any) -> Tensor:
        """The forward, when a backward may follow."""
        result = (
            self.run(*args) if _backend_is_next(keyset.raw_repr()) else self._pass_on(keyset, *args)
        )
        self.save(ctx, result, *args)
        return result

    def save(self, ctx: Any, result: Tensor, *args: Any) -> None:
        ctx.save_for_backward(*(a for a in args if isinstance(a, Tensor)))
        ctx.options = [a for a in args if not isinstance(a, Tensor)]

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """The gradients of the leading tensor arguments; by default, those of `reference`."""
        # `torch.func.vjp` would refuse to run under saved-tensor hooks.
        with torch.enable_grad():
            # Aliases stop the gradient at each argument, though one may depend on another.
            inputs = [
                t.view_as(t) if t.requires_grad else t.detach().requires_grad_()
                for t in ctx.saved_tensors
            ]
            result = self.reference(*inputs, *ctx.options)
        return torch.autograd.grad(
            result, inputs, grad, create_graph=torch.is_grad_enabled(), materialize_grads=True
        )

    def __call__(self, x: Tensor, *options: Any) -> Tensor:
        """`dispatch`, if x alone can need it: it would be half of a small call."""
        if not torch.compiler.is_compiling() and _needs_no_dispatch(x):
            return self._on_backend(x, *options)
        return self.dispatch(x, *options)

    def dispatch(self, *args: Any) -> Tensor:
        """What a public function calls."""
        # By name, since importing the class takes a second.
        if "DTensor" in [type(arg).__name__ for arg in args]:
            from . import sharding

            return sharding.run(self.name, self.op, args)
        return self.op(*args)

    def _on_backend(self, *args: Any) -> Tensor:
        return (self.run if self.has_kernel(*args) else self.reference)(*self.check(*args))

    def _on_other_backends(self, *args: Any) -> Tensor:
        for layout in {a.layout for a in args if isinstance(a, Tensor)} - {torch.strided}:
            raise NotImplementedError(f"fastops.{self.name}: inputs must be dense, not {layout}")
        return self.reference(*self.check(*args))

    def _on_fake(self, *args: Any) -> Tensor:
        return (self.fake if self.has_kernel(*args) else self.reference)(*self.check(*args))

    def _on_autocast(self, *args: Any) -> Tensor:
        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
            return self.op(*self.autocast(*args))

    def _on_vmap(self, info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Tensor, int]:
        def batch_first(arg: Any, dim: Any) -> Any:
            if not isinstance(arg, Tensor):
                return arg
            return arg.expand(info.batch_size, *arg.shape) if dim is None else arg.movedim(dim, 0)

        return self.batched(*map(batch_first, args, in_dims)), 0

    def _on_autograd(self, keyset: DispatchKeySet, *args: Any) -> Tensor:
        # `torch.library.register_autograd` would drop tangents silently, fail under
        # `torch.func.grad`, and cost several microseconds when there is nothing to record.
        if _is_transformed() or not self.has_kernel(*args):
            return self.reference(*self.check(*args))
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*args):
            return self._function.apply(keyset, *self.check(*args))
        if _backend_is_next(keyset.raw_repr()):
            return self.run(*self.check(*args))
        return _RefuseTangents.apply(self._pass_on, keyset, *args)

    def _pass_on(self, keyset: DispatchKeySet, *args: Any) -> Tensor:
        with torch._C._AutoDispatchBelowAutograd():
            return self.op.redispatch(keyset & torch._C._after_autograd_keyset, *args)

    def _autograd_function(self) -> Any:
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
            grads = (None, *self.backward(ctx, grad))
            return grads + (None,) * (len(ctx.needs_input_grad) - len(grads))

        methods = {"forward": staticmethod(self.record), "backward": staticmethod(backward)}
        name = "Fastops" + self.name.title().replace("_", "")
        return type(name, (torch.autograd.Function,), methods)
