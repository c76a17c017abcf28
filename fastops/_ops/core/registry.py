"""Registers kernels and operators with torch's dispatcher.

A kernel is a private op that only computes; compiled graphs call it directly. An operator is
what users call: it checks its arguments, carries the derivatives, and calls kernels.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import DispatchKeySet, Tensor

from ... import _compat, _gpu
from . import sharding
from .arguments import Parameter, opmath_dtype

_LIBRARY = torch.library.Library("fastops", "DEF")

# The Triton implementation of each kernel, by the kernel's name.
TRITON_KERNELS: dict[str, Callable[..., Any]] = {}
OPERATORS: list["Operator"] = []


def _define(schema: str, *tags: torch.Tag) -> tuple[str, Any]:
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    return name, getattr(torch.ops.fastops, name).default


def _first_tensor(argument: Tensor | list[Tensor]) -> Tensor:
    return argument[0] if isinstance(argument, list) else argument


def define_cpu_kernel(schema: str, fake: Callable[..., Any]) -> Any:
    """For one that has no counterpart on a GPU. Returns its op."""
    # Kernels take any strides, so Inductor need not restore those of eager mode.
    _, op = _define(schema, torch.Tag.flexible_layout)
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    return op


def define_kernel(family: str, schema: str, fake: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the function by which `Operator.run` calls the kernel.

    Kernel `_name` is registered for the CPU by `csrc/ops`, and is `_triton.ops.family.name` on
    CUDA.
    """
    name, op = schema.partition("(")[0], define_cpu_kernel(schema, fake)

    @functools.cache
    def load() -> Callable[..., Any]:
        from ..._triton import ops  # a machine with no GPU may have no Triton

        return getattr(ops.load(family), name[1:])

    def on_cuda(*args: Any) -> Any:
        # A launch takes bare pointers, and would read those of another device.
        device = (x := _first_tensor(args[0])).get_device()
        for arg in args:
            for item in arg if type(arg) is list else (arg,):
                if isinstance(item, Tensor) and item.get_device() != device:
                    raise RuntimeError(f"fastops: tensors are on both {x.device} and {item.device}")
        if x.is_cuda and not _gpu.has_kernels(device):
            raise NotImplementedError(f"fastops: {name} cannot run on {x.device}")
        return load()(*args)

    TRITON_KERNELS[name] = on_cuda
    _LIBRARY.impl(name, on_cuda, "CUDA")
    label, on_cpu = f"fastops::{name}", _compat.without_wrapper(op)

    # A trip through the dispatcher and back to Python costs as much as a kernel launch.
    def call(*args: Any) -> Any:
        if (x := _first_tensor(args[0])).is_cuda and type(x) in (Tensor, torch.nn.Parameter):
            with _compat.record_function(label):
                return on_cuda(*args)
        return on_cpu(*args)

    return call


def define_in_place(family: str, schema: str) -> None:
    """Given the schema of kernel `_name`, defines `_name_`, which overwrites its first argument."""
    name, arguments = schema.removesuffix(" -> Tensor").split("(Tensor ", 1)
    define_kernel(family, f"{name}_(Tensor(a!) {arguments} -> ()", lambda *_: None)


def define_composite(
    schema: str, run: Callable[..., Any], fake: Any = None, *tags: torch.Tag
) -> Any:
    """A private op made of others. Only with a `fake` does it stay one node in a compiled graph."""
    name, op = _define(schema, *tags)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd" if fake else "CompositeImplicitAutograd")
    if fake:
        torch.library.register_fake(op, fake, lib=_LIBRARY)
    return op


def _places(types: tuple[type, ...], kind: Any) -> list[int]:
    return [place for place, own in enumerate(types) if issubclass(own, kind)]


class _RefuseTangents(torch.autograd.Function):
    """While a graph is traced, nothing else tells of forward-mode AD."""

    @staticmethod
    def forward(ctx: Any, op: Any, keyset: DispatchKeySet, *args: Any) -> Tensor:
        return _compat.redispatch_below_autograd(op, keyset, *args)


class Operator:
    """An op whose first argument is a tensor. Constructing registers it.

    Its result is a tensor, or a tuple of them. Only the first has a gradient, unless the op
    `is_composite`.

    `has_kernel`, `autocast`, `batched`, `axes` and `check` take all the arguments of the schema.
    The other methods take those that `check` returns.
    """

    run: Callable[..., Tensor]
    """Computes the result with our kernels."""

    fake: Callable[..., Tensor]
    """An empty tensor like the result."""

    reference: Callable[..., Tensor]
    """Computes the result with torch's ops, for other devices, complex input and `torch.func`."""

    batched: Callable[..., Tensor]
    """The vmap rule. Every tensor has the batch as its first axis."""

    axes: Callable[..., sharding.Axes]
    """Labels the axes for DTensor, as sharding.py describes."""

    autocast_devices: tuple[str, ...] = ("CUDA",)
    widens_under_autocast = False
    is_composite = False  # `run` is made of ops that have gradients, so it needs no `backward`

    def __init__(self, schema: str, *tags: torch.Tag) -> None:
        self.name, self.op = _define(schema, *tags)
        arguments, results = (parsed := torch.parse_schema(schema)).arguments, len(parsed.returns)
        self.names = [argument.name for argument in arguments]
        self._defaults = tuple(argument.default_value for argument in arguments)
        self._parameters = tuple(Parameter(self.name, argument) for argument in arguments)
        # For each mixture of types that needs no converting, where its tensors and its lists are.
        self._plain_signatures = {
            types: (_places(types, Tensor), _places(types, (list, tuple)))
            for types in itertools.product(*(p.plain_types for p in self._parameters))
        }
        for key in ("CPU", "CUDA"):
            _LIBRARY.impl(self.name, self._on_backend, key)
        _LIBRARY.impl(self.name, self._on_other_backends, "CompositeExplicitAutograd")
        _LIBRARY.impl(self.name, self._on_autograd, "Autograd", with_keyset=True)
        for device in self.autocast_devices:
            on_autocast = functools.partial(self._on_autocast, device.lower())
            _LIBRARY.impl(self.name, on_autocast, f"Autocast{device}")
        torch.library.register_fake(self.op, self._on_fake, lib=_LIBRARY)
        torch.library.register_vmap(self.op, self._on_vmap, lib=_LIBRARY)
        if hasattr(self, "axes"):
            sharding.register(self.op, results, lambda *args: self.axes(*self._complete(args)))
        self._function = self._autograd_function()
        OPERATORS.append(self)

    def check(self, *args: Any) -> tuple[Any, ...]:
        """Raises for bad arguments, and returns them normalised."""
        return args

    def has_kernel(self, *args: Any) -> bool:
        """If not, `reference` runs."""
        return not args[0].is_complex()

    def autocast(self, x: Tensor, *args: Any) -> tuple[Any, ...]:
        """The arguments under autocast. An op with a `dtype` widens by that, and makes no copy."""
        if not self.widens_under_autocast:
            return x, *args
        if "dtype" not in self.names:
            return x.to(opmath_dtype(x.dtype)), *args
        at = self.names.index("dtype") - 1
        return x, *args[:at], args[at] or opmath_dtype(x.dtype), *args[at + 1 :]

    def record(self, ctx: Any, keyset: DispatchKeySet, *args: Any) -> Tensor:
        """The forward, when a backward may follow."""
        if _compat.is_backend_next(keyset.raw_repr()):
            result = self.run(*args)
        else:
            result = _compat.redispatch_below_autograd(self.op, keyset, *args)
        self.save(ctx, result, *args)
        return result

    def save(self, ctx: Any, result: Tensor, *args: Any) -> None:
        ctx.save_for_backward(*(a for a in args if isinstance(a, Tensor)))
        ctx.options = [a for a in args if not isinstance(a, Tensor)]

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """The gradients of the leading tensor arguments; by default, those of `reference`."""
        return self.reference_backward(grad, *ctx.saved_tensors, *ctx.options)

    def reference_backward(self, grad: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
        """`torch.func.vjp` would refuse to run under saved-tensor hooks."""
        trains = [isinstance(arg, Tensor) and arg.requires_grad for arg in args]
        with torch.enable_grad():
            # Aliases stop the gradient at each argument, though one may depend on another.
            inputs = [a.view_as(a) if t else a for a, t in zip(args, trains, strict=True)]
            result = self.reference(*inputs)
        result = result[0] if isinstance(result, tuple) else result
        if not result.requires_grad:
            return tuple(
                torch.zeros_like(a) if t else None for a, t in zip(args, trains, strict=True)
            )
        leaves = [a for a, t in zip(inputs, trains, strict=True) if t]
        options = {"create_graph": torch.is_grad_enabled(), "materialize_grads": True}
        grads = iter(torch.autograd.grad(result, leaves, grad, **options))
        return tuple(next(grads) if t else None for t in trains)

    def for_each_example(self, *args: Any) -> Any:
        """A vmap rule for an op that cannot take the batch in one call."""
        results = [
            self.op(*(a[i] if isinstance(a, Tensor) else a for a in args))
            for i in range(len(args[0]))
        ]
        if isinstance(results[0], Tensor):
            return torch.stack(results)
        return tuple(map(torch.stack, zip(*results, strict=True)))

    def __call__(self, *args: Any) -> Any:
        """What a public function calls. The dispatcher would be half the cost of a small call."""
        if not torch.compiler.is_compiling() and self._can_skip_dispatcher(args):
            return (self.run if self._runs_kernel(args) else self.reference)(*self.check(*args))
        args = tuple(map(Parameter.convert, self._parameters, args))
        return self.on_dtensors(*args) if any(map(sharding.is_dtensor, args)) else self.op(*args)

    def _can_skip_dispatcher(self, args: tuple[Any, ...]) -> bool:
        """Whether it would only hand the arguments, as they are, to the CPU or CUDA kernel."""
        tensors, lists = self._plain_signatures.get(tuple(map(type, args)), ((), ()))
        for place in tensors:
            x = args[place]
            trains = x.requires_grad and torch.is_grad_enabled()
            if trains or x.is_neg() or x.layout is not torch.strided:
                return False
        if not tensors or (lists and {type(item) for at in lists for item in args[at]} - {int}):
            return False
        x, casts_on_cpu = args[0], "CPU" in self.autocast_devices
        is_on_cpu = x.is_cpu and not (casts_on_cpu and torch.is_autocast_enabled("cpu"))
        return (
            (is_on_cpu or (x.is_cuda and not torch.is_autocast_enabled()))
            and not _compat.needs_torch_ops()
            # Whatever watches the dispatcher must see the public op.
            and not (
                torch.overrides.has_torch_function_unary(x)
                or _compat.dispatch_modes()
                or _compat.is_jit_tracing()
            )
        )

    def on_dtensors(self, *args: Any) -> Any:
        result = self.op(*sharding.as_dtensors(args))
        return result if isinstance(result, tuple) else sharding.completed(result)

    def _runs_kernel(self, args: tuple[Any, ...]) -> bool:
        x = args[0]
        return self.has_kernel(*args) and (not x.is_cuda or _gpu.has_kernels(x.get_device()))

    def _complete(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The dispatcher leaves out the last arguments where they have their default values."""
        return args + self._defaults[len(args) :]

    def _on_backend(self, *args: Any) -> Tensor:
        args = self._complete(args)
        return (self.run if self._runs_kernel(args) else self.reference)(*self.check(*args))

    def _on_other_backends(self, *args: Any) -> Tensor:
        for layout in {a.layout for a in args if isinstance(a, Tensor)} - {torch.strided}:
            raise NotImplementedError(f"fastops.{self.name}: inputs must be dense, not {layout}")
        return self.reference(*self.check(*self._complete(args)))

    def _on_fake(self, *args: Any) -> Tensor:
        args = self._complete(args)
        return (self.fake if self._runs_kernel(args) else self.reference)(*self.check(*args))

    def _on_autocast(self, device: str, *args: Any) -> Tensor:
        torch.set_autocast_enabled(device, False)
        try:
            return self.op(*self.autocast(*self._complete(args)))
        finally:
            torch.set_autocast_enabled(device, True)

    def _on_vmap(self, info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Tensor, int]:
        def batch_first(arg: Any, dim: Any) -> Any:
            if not isinstance(arg, Tensor):
                return arg
            return arg.expand(info.batch_size, *arg.shape) if dim is None else arg.movedim(dim, 0)

        return self.batched(*self._complete(tuple(map(batch_first, args, in_dims)))), 0

    def _on_autograd(self, keyset: DispatchKeySet, *args: Any) -> Tensor:
        # `torch.library.register_autograd` would drop tangents silently, fail under
        # `torch.func.grad`, and cost several microseconds when there is nothing to record.
        args = self._complete(args)
        if _compat.needs_torch_ops() or not self._runs_kernel(args):
            return self.reference(*self.check(*args))
        if torch.is_grad_enabled() and _compat.any_requires_grad(*args):
            run = self.run if self.is_composite else functools.partial(self._function.apply, keyset)
            return run(*self.check(*args))
        if _compat.is_backend_next(keyset.raw_repr()):
            return self.run(*self.check(*args))
        return _RefuseTangents.apply(self.op, keyset, *args)

    def _autograd_function(self) -> Any:
        def backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
            grads = (None, *self.backward(ctx, grad))
            return grads + (None,) * (len(ctx.needs_input_grad) - len(grads))

        methods = {"forward": staticmethod(self.record), "backward": staticmethod(backward)}
        name = "Fastops" + self.name.title().replace("_", "")
        return type(name, (torch.autograd.Function,), methods)
