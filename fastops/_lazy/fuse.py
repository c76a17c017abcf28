"""Finds the head of a model, and has it return lazy logits."""

import functools
import uuid
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

T = TypeVar("T")

_CLASSES_PER_FEATURE = 2  # with fewer, lazy logits hold as much as real ones


def _head_of(model: nn.Module) -> nn.Module | None:
    """Through any wrappers, such as those of peft, DDP and torch.compile."""
    getters = (getattr(module, "get_output_embeddings", None) for module in model.modules())
    heads = (getter() for getter in getters if getter)
    return (
        model if isinstance(model, nn.Linear) else next((h for h in heads if h is not None), None)
    )


def _check_use(key: str, model: nn.Module, *_: object) -> None:
    """A forward hook."""
    if torch.compiler.is_compiling():
        return
    from .notes import used, warn_once

    layers = (_head_of(model) or model).modules()
    if used.isdisjoint(getattr(layer, "key_", None) for layer in layers):
        warn_once(key, "the model reads its head's weight itself, or has been given a new head")


def _fuse(model: nn.Module) -> str | None:
    """Returns why it could not."""
    from .linear import FusedLinear, mix_in  # which imports Dynamo

    if (head := _head_of(model)) is None:
        return "`get_output_embeddings()` gives no head, so pass the last nn.Linear itself"
    # An adapter may hold the head twice, and smaller layers beside it.
    layers = [module for module in head.modules() if isinstance(module, nn.Linear)]
    shapes = [(layer.out_features, layer.in_features) for layer in layers]
    classes, features = max(shapes, default=(0, 0))
    if classes < _CLASSES_PER_FEATURE * features:
        return f"its {classes} classes are too few for fusing to save memory"
    key = uuid.uuid4().hex
    for layer, shape in zip(layers, shapes, strict=True):
        if shape == (classes, features) and type(layer).forward is nn.Linear.forward:
            mix_in(FusedLinear, layer)
            vars(layer)["key_"] = key
    if not any(isinstance(layer, FusedLinear) and "forward" not in vars(layer) for layer in layers):
        return f"the head is a {type(head).__name__} that does not run the forward of nn.Linear"
    if model is not head:
        model.register_forward_hook(functools.partial(_check_use, key))
    return None


def _fusing(model_init: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
    return functools.wraps(model_init)(lambda *args: fuse_head(model_init(*args)))


def fuse_head(model: T) -> T:
    """Has a transformers model compute its loss without storing its logits.

    The model's own code still runs, with or without `torch.compile`. Its last linear layer returns
    a tensor that notes the casts, views, scales and caps that follow, and hands a cross entropy to
    `linear_cross_entropy`. Whatever else reads that tensor gets the real logits. If a loss needs
    them, the head warns once and is a plain layer from then on.

    Args:
        model: A module with `get_output_embeddings()`, a `Trainer`, or the head's `nn.Linear`.

    Returns:
        Its argument, which is changed in place. The parameters and the state dict are as before.

    Raises:
        TypeError if it is neither a module nor a trainer.

    >>> head = fastops.fuse_head(torch.nn.Linear(8, 1000))
    >>> loss = torch.nn.functional.cross_entropy(head(torch.randn(64, 8)), torch.arange(64))
    """
    trainer: Any = None if isinstance(model, nn.Module) else model
    module = model if trainer is None else getattr(trainer, "model", None)
    if not isinstance(module, nn.Module):
        raise TypeError(
            "fastops.fuse_head: model must be a module or a Trainer, but is a "
            f"{type(model).__name__}"
        )
    if getattr(trainer, "model_init", None):
        trainer.model_init = _fusing(trainer.model_init)
    if why := _fuse(module):
        warnings.warn(f"fastops.fuse_head: the head is left as it is, since {why}", stacklevel=2)
    return model
