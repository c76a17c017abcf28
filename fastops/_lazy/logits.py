"""Lazy logits. They note the steps that follow their layer, and hand a loss to the fused ops.

Any other function gets the real logits, made as stock would have made them. From then on they stand
for that tensor, so edits and views behave as they always do.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _compat
from .form import Form, argument
from .graph import Anchor, Call, Layer, Linked, OfLayer, OfLoss, OfStep, Recipe
from .tensor import Lazy

# Functions and properties, by their names.
_OF_METADATA = {
    *("shape", "size", "ndim", "dim", "__len__", "numel", "nelement", "stride", "is_contiguous"),
    *("dtype", "itemsize", "element_size", "nbytes", "is_floating_point", "is_complex"),
    *("device", "get_device", "is_cuda", "is_cpu", "is_meta", "is_mps", "is_xpu", "is_xla"),
    *("layout", "is_sparse", "is_nested", "is_quantized"),
    *("requires_grad", "is_leaf", "grad_fn", "output_nr", "_base", "_version"),
}
_OF_AUTOGRAD = {"register_hook", "retain_grad", "retains_grad", "grad"}
_RESHAPES = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("contiguous", "clone", "detach"),
}
_PERMUTATIONS = {"transpose", "permute", "movedim", "swapaxes", "mT"}
_CASTS = {"float", "to", "type"}


def _name(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name


def _is_torchs(function: Any) -> bool:
    return getattr(function, "__module__", None) in (None, *_compat.TORCH_FUNCTION_MODULES)


def _like(
    like: Tensor, dtype: torch.dtype, layout: torch.memory_format = torch.preserve_format
) -> Tensor:
    """On the meta device, `empty_like` is written in Python, and takes 0.1 ms."""
    if like.is_contiguous():
        return like.new_empty(like.shape, dtype=dtype)
    return torch.empty_like(like, dtype=dtype, memory_format=layout)


class LazyLogits(Lazy):
    _layer: Layer
    _recipe: Recipe
    _form: Form
    # A view keeps its base, and how it was taken.
    _view_of: "tuple[LazyLogits, Callable[[Tensor], Tensor]] | None" = None
    _sums: tuple[bool, Tensor] | None = None  # of log-probs, with the grad mode that made them

    @staticmethod
    def of(layer: Layer, recipe: Recipe, form: Form) -> "LazyLogits":
        logits = LazyLogits(recipe.like, layer[0].device, functools.partial(recipe.compute, layer))
        logits._layer, logits._recipe, logits._form = layer, recipe, form
        return logits

    @property
    def is_computed(self) -> bool:
        return self._view_of[0].is_computed if self._view_of else super().is_computed

    @property
    def _may_follow(self) -> bool:
        # A reentrant checkpoint gives a gradient to logits that were made without one.
        return not self.is_computed and (self._recipe.call.trains or not self.requires_grad)

    @functools.cached_property
    def real_(self) -> Tensor:
        """The plain tensor that it stands for, even if the first to ask has gradients off."""
        with torch.inference_mode(False), torch.enable_grad():
            # Another's autograd function may have returned the view, and so must get its gradient.
            if self._view_of and (self.grad_fn is None or hasattr(self.grad_fn, "before")):
                real = self._view_of[1](self._view_of[0].real_)
                return real if self.requires_grad else real.detach()
            return Linked.apply(self, self.values_)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = _name(function), kwargs or {}
        self = args[0] if args else kwargs.get("input")
        is_own = isinstance(self, LazyLogits)
        if name in _OF_AUTOGRAD and not (is_own and self._view_of):
            args, kwargs = _compat.pytree.tree_map_only(LazyLogits, _in_the_graph, (args, kwargs))
            return _compat.without_subclass(function, args, kwargs)
        if is_own and name in _OF_METADATA and "real_" not in vars(self):
            return _compat.without_subclass(function, args, kwargs)
        if is_own and _is_torchs(function) and "out" not in kwargs:
            with _compat.no_subclass_functions():  # or each read of the metadata would come here
                result = self._follow(name, function, args, kwargs) if self._may_follow else None
            if result is not None:
                return result

        def real(logits: LazyLogits) -> Tensor:
            logits._recipe.call.note(f"`{name}` reads them; torch.compile may fuse such a loss")
            return logits.real_

        args, kwargs = _compat.pytree.tree_map_only(LazyLogits, real, (args, kwargs))
        return function(*args, **kwargs)

    def _follow(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        """None if that needs the real logits."""
        rest, options = args[1:], {key: item for key, item in kwargs.items() if key != "input"}
        device, form, like = self.device.type, self._form, self._recipe.like
        autocast = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

        def step(logits: Tensor) -> Tensor:
            with torch.autocast(device, *autocast):
                return function(logits, *rest, **options)

        if function in (F.cross_entropy, F.nll_loss):
            return self._loss(lambda: [form.loss(function, self, args, kwargs)], step)
        if name in ("gather", "sum", "mean", "argmax"):
            return self._of_rows(name, step, rest, options)
        if name == "__getitem__":
            with torch.enable_grad():
                found = form.indexed(like.shape, rest[0])
            return found and self._moved(step, found)
        if name in ("add", "__add__", "__radd__") and len(rest) == 1 and not options:
            return self._shifted(rest[0])
        if any(isinstance(item, Tensor) for item in (*rest, *options.values())):
            return None
        if name in _RESHAPES:
            after = step(like)
            found = form.reshaped(like.shape, after.shape) if after.dtype == like.dtype else None
            return self if after is like else found and self._moved(step, found)
        if name in _PERMUTATIONS:
            # Each axis is known by its size.
            found = form.permuted([*step(torch.empty([*range(like.dim())], device="meta")).shape])
            return found and self._moved(step, found)
        return self._mapped(name, step, rest, options)

    def _after(self, step: Any, form: Form, like: Tensor) -> "LazyLogits":
        recipe = replace(self._recipe, like=like, steps=(*self._recipe.steps, step))
        logits = functools.partial(LazyLogits.of, self._layer, recipe, form)
        return OfStep.apply(logits, self._recipe, step, self._layer, Anchor.apply(self))

    def _moved(self, step: Any, form: Form) -> "LazyLogits":
        # Whether a step has a gradient shows on a leaf that needs one.
        like, after = self._recipe.like, step(self._recipe.like)
        with torch.set_grad_enabled(step(like.detach().requires_grad_()).grad_fn is not None):
            logits = self._after(step, form, after)
        if after.untyped_storage() is like.untyped_storage():
            logits._view_of = self, step
        return logits

    def _shifted(self, vector: Any) -> "LazyLogits | None":
        """By a bias that does not train, which some models add after their head."""
        if type(vector) is not Tensor or vector.requires_grad or vector.device != self.device:
            return None
        like = self._recipe.like
        dtype = torch.promote_types(like.dtype, vector.dtype)
        with torch.enable_grad():
            found = self._form.shifted(like.shape, vector)
        if found is None or not self._keeps_its_precision(dtype):
            return None
        kept = vector.clone()
        return self._after(lambda z: z + kept, found, _like(like, dtype))

    def _keeps_its_precision(self, dtype: torch.dtype) -> bool:
        return dtype in (self.dtype, torch.promote_types(self._layer[0].dtype, torch.float32))

    def _mapped(self, name: str, step: Any, rest: Any, options: Any) -> "LazyLogits | None":
        form, like, number = (
            self._form,
            self._recipe.like,
            rest[0] if len(rest) == 1 and not options else None,
        )
        if name in _CASTS:
            found: Form | None = form
        elif name in ("mul", "__mul__", "__rmul__", "neg", "__neg__"):
            found = form.scaled(-1 if "neg" in name else number)
        elif name in ("div", "__truediv__"):
            found = form.scaled(type(number) in (int, float) and number and 1 / number)
        elif name == "tanh":
            found = form.capped()
        else:
            found = (
                form.normalised(argument(rest, options, 0, "dim"), like.dim())
                if name == "log_softmax"
                else None
            )
        if found is None:
            return None
        # Only a tensor on the device shows what autocast does. This one has no elements.
        before = torch.empty([0] * like.dim(), dtype=like.dtype, device=self.device)
        if (after := step(before)) is before:
            return self
        is_here = isinstance(after, Tensor) and after.device == self.device
        if not is_here or not self._keeps_its_precision(after.dtype):
            return None
        layout = torch.contiguous_format if name == "log_softmax" else torch.preserve_format
        return self._after(step, found, _like(like, after.dtype, layout))

    def _loss(self, fused: Callable[[], Sequence[Any]], function: Any) -> Any:
        """`fused` makes of the layer's copies what `function` makes of the logits."""
        call, trains = self._recipe.call, torch.is_grad_enabled() and self.requires_grad
        if trains and len(self._form.x) > call.spare_rows:  # each would take its own matmuls
            call.note("more than one loss reads them")
            return None
        with torch.set_grad_enabled(trains):
            results = fused()
        if results[0] is None:
            return None
        if trains:
            call.spare_rows -= len(self._form.x)
            results = OfLoss.apply(results, self._recipe, function, self._layer, Anchor.apply(self))
        return results[0] if len(results) == 1 else results

    def _of_rows(self, name: str, step: Any, rest: Any, options: Any) -> Tensor | None:
        form, like = self._form, self._recipe.like
        if not form.is_along_classes(argument(rest, options, 0, "dim"), like.dim()):
            return None
        kept = [1 if axis == form.axis else size for axis, size in enumerate(like.shape)]
        if name == "gather":
            return self._gathered(argument(rest, options, 1, "index"), kept, step)
        is_known = (form.factor or 1) > 0 if name == "argmax" else form.factor is not None
        if not is_known:
            return None
        one = step(torch.zeros([1] * like.dim(), dtype=like.dtype, device=self.device))
        shape = kept if one.dim() == like.dim() else kept[: form.axis] + kept[form.axis + 1 :]
        if name == "argmax":
            with torch.no_grad():
                return form.statistics("")[1].view(shape)
        if self._sums and self._sums[0] == torch.is_grad_enabled():
            sums = self._sums[1]
        else:
            sums = self._loss(lambda: [form.statistics("sum_log_probs")[0][0]], self._summing)
        if sums is None:
            return None
        return (sums / (like.size(form.axis) if name == "mean" else 1)).view(shape).to(one.dtype)

    @property
    def _summing(self) -> Callable[[Tensor], Tensor]:
        axis, wide = self._form.axis, torch.promote_types(self.dtype, torch.float32)
        return lambda logits: logits.sum(axis, dtype=wide).flatten()

    def _gathered(self, index: Any, shape: list[int], step: Any) -> Tensor | None:
        form, summing, dtype = self._form, self._summing, self.dtype
        fits = type(index) is Tensor and (index.dtype, index.device, [*index.shape]) == (
            torch.int64,
            self.device,
            shape,
        )
        if form.factor is None or not fits:
            return None

        def fused() -> Sequence[Tensor]:
            picked, sums = form.statistics("log_prob sum_log_probs", index.reshape(1, -1))[0]
            return picked.view(shape).to(dtype, copy=True), sums

        # Label smoothing asks for the sums next, and so both take one backward.
        if (found := self._loss(fused, lambda logits: (step(logits), summing(logits)))) is None:
            return None
        self._sums = torch.is_grad_enabled(), found[1]
        return found[0]


def _in_the_graph(logits: LazyLogits) -> Tensor:
    """`requires_grad_()` makes a leaf of the real logits."""
    is_leaf = _compat.without_subclass(getattr, (logits, "is_leaf"), {})
    return vars(logits).get("real_", logits) if is_leaf else logits


def lazy_linear(
    given: Sequence[Any], are_copies: Sequence[bool], trains: bool, give_up: Callable[[str], None]
) -> Tensor:
    """The logits may be read after an optimizer's step, or after FSDP has freed the weight."""
    layer: list[Any] = [
        t
        if t is None
        else t.detach().to(copy=not is_copy).requires_grad_(trains and t.requires_grad)
        for t, is_copy in zip(given, are_copies, strict=True)
    ]
    x, weight, bias = layer
    form = Form(x.reshape(-1, x.size(-1)), weight, bias, x.dim() - 1)
    call = Call(give_up, trains, len(form.x))
    recipe = Recipe(call, x.new_empty(*x.shape[:-1], len(weight), device="meta"))
    return OfLayer.apply(functools.partial(LazyLogits.of, layer, recipe, form), call, *given)
