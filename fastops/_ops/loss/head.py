"""The statistics of a linear layer's logits as an op with gradients, under the public heads."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import DispatchKeySet, Tensor

from ... import _compat
from ..core.arguments import HALF_DTYPES, check_float, shapes_differ
from ..core.registry import Operator, define_composite
from .chunks import TOKEN_STATS, head_stats
from .reference import reference_stats
from .stats import GRADIENT_NEEDS, Numbers, empty_stats

# A compiled graph would drop a `clone`, and save the original.
_copy = define_composite("_copy(Tensor x) -> Tensor", torch.clone, torch.empty_like)
torch.library.register_autograd(_copy, lambda ctx, grad: grad)

# What a statistic is called when the student and the teacher change places.
_MIRRORED = {
    "teacher_log_sum": "soft_log_sum",
    "teacher_entropy": "soft_entropy",
    "kl": "reverse_kl",
    "reverse_kl": "kl",
    "teacher_mixture_kl": "mixture_kl",
}


class Head(NamedTuple):
    """A linear layer on a matrix of rows, with what its logits are compared to.

    All but the last three are tensors, as stats.py describes them, or None.
    """

    x: Any
    matrix: Any
    bias: Any = None
    teacher_x: Any = None
    teacher_matrix: Any = None
    weights: Any = None  # `[rows, classes]`
    share: Any = None
    live: Any = None
    picks: Any = None
    slope: float = 1.0
    cap: float = 0.0
    scale: float = 1.0

    @property
    def numbers(self) -> Numbers:
        return Numbers(self.slope, self.cap, 1.0, 0.0, *[self.scale] * 3)

    def run(
        self,
        names: str,
        finds_argmax: bool = False,
        grad_names: str = "",
        grads: Tensor | None = None,
        needs_grad: Sequence[bool] = (False,) * 3,
        known: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """The table, the argmax, and the gradients of the layer's three tensors."""
        other = self.weights if self.teacher_x is None else self.teacher_x
        layers = *self[:3], other, self.teacher_matrix, None
        rows = self.numbers, None, self.share, self.live, known
        picks, spikes = (
            self.picks if "log_prob" in n.split() else None for n in (names, grad_names)
        )
        wanted = names, picks, finds_argmax
        return head_stats(*layers, *rows, *wanted, grad_names, grads, spikes, needs_grad)

    def gradients(
        self,
        names: Sequence[str],
        grad: Tensor,
        needs_grad: Sequence[bool],
        known: Tensor | None = None,
    ) -> list[Any]:
        """Of the layer's tensors, given that of a table. It makes the logits again."""
        lines = [i for i, name in enumerate(names) if name in GRADIENT_NEEDS]
        if not lines or not any(needs_grad):
            return [None] * 3
        grads = grad if len(lines) == len(names) else torch.stack([grad[i] for i in lines])
        grad_names = " ".join(names[i] for i in lines)
        found = self.run("", False, grad_names, grads, needs_grad, known)[2:]
        return [
            g.to(self.x.dtype) if needs else None
            for g, needs in zip(found, needs_grad, strict=True)
        ]

    def safe_from_edits(self) -> "Head":
        """With copies of what `F.linear` does not save, which a program is free to edit."""

        def kept(tensor: Any, partner: Any = None) -> Any:
            is_saved = partner is not None and partner.requires_grad
            return tensor if tensor is None or is_saved else _copy(tensor)

        with torch.enable_grad():  # second derivatives pass through the copies
            return self._replace(
                x=kept(self.x, self.matrix), matrix=kept(self.matrix, self.x), bias=kept(self.bias)
            )


TENSORS = Head._fields.index("slope")


def trains(tensors: Sequence[Tensor | None]) -> list[bool]:
    return [tensor is not None and tensor.requires_grad for tensor in tensors]


class _LinearStats(Operator):
    """It takes the fields of a `Head`, which a public op has checked."""

    autocast_devices = ()

    def __init__(self) -> None:
        super().__init__(
            "_linear_stats(Tensor x, Tensor matrix, Tensor? bias, Tensor? teacher_x, "
            "Tensor? teacher_matrix, Tensor? weights, Tensor? share, Tensor? live, Tensor? picks, "
            "float slope, float cap, float scale, str names, bool finds_argmax) -> (Tensor, Tensor)"
        )

    def fake(self, x: Tensor, *args: Any) -> Any:
        return empty_stats(x, *args[-2:])

    def run(self, *args: Any) -> Any:
        return Head(*args[:-2]).run(*args[-2:])[:2]

    def reference(self, *args: Any) -> Any:
        head, names, finds_argmax = Head(*args[:-2]), *args[-2:]
        x, picks, other = head.x, head.picks, head.weights
        if head.live is not None:  # or a NaN in another row would reach the gradients
            x, picks = x.where(head.live[:, None], 0), picks if picks is None else picks * head.live
        if head.teacher_x is not None:
            other = F.linear(head.teacher_x, head.teacher_matrix)
        logits = F.linear(x, head.matrix, head.bias)
        table, argmax = reference_stats(logits, other, head.numbers, head.share, names, picks)
        if head.live is not None:
            table, argmax = table.where(head.live, 0), argmax * head.live
        return table, argmax if finds_argmax else argmax.new_empty(0)

    def batched(self, *args: Any) -> Any:
        return self.for_each_example(*args)

    def record(self, ctx: Any, keyset: DispatchKeySet, *args: Any) -> Any:
        ctx.options, ctx.needs_grad = args[TENSORS:], trains(args[:5])
        ctx.save_for_backward(*Head(*args[:-2]).safe_from_edits()[:TENSORS])
        table, argmax = self.run(*args)
        # A compiled graph or a hook may hand the backward an input that is rounded otherwise, and a
        # copy of the matrix may take other matmuls. The statistics would then not fit its logits.
        is_plain = _compat.is_backend_next(keyset.raw_repr()) and not _compat.packs_saved_tensors()
        is_known = is_plain and ctx.needs_grad[0] and args[-2] == TOKEN_STATS
        ctx.known = table.clone() if is_known else None
        return table, argmax

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        args = *ctx.saved_tensors, *ctx.options
        if torch.is_grad_enabled():
            return self.reference_backward(grad, *args)
        head, names = Head(*args[:-2]), args[-2].split()
        gradients = head.gradients(names, grad, ctx.needs_grad[:3], ctx.known)
        if any(ctx.needs_grad[3:]):
            share = None if head.share is None else 1 - head.share
            swapped = Head(*head[3:5], None, *head[:2], share=share, scale=head.scale)
            mirrored = [_MIRRORED.get(name, "") for name in names]
            gradients += swapped.gradients(mirrored, grad, [*ctx.needs_grad[3:], False])[:2]
        return tuple(gradients)


linear_stats = _LinearStats()


def check_layer(op: str, x: Tensor, matrix: Tensor, bias: Tensor | None, prefix: str = "") -> None:
    """`prefix` is that of a teacher's arguments."""
    of_x, of_matrix = (
        (f"{prefix}input", f"{prefix}weight") if prefix else ("the input", "linear_weight")
    )
    check_float(op, f"the dtype of {of_x}", x.dtype)
    if x.dim() == 0 or matrix.dim() != 2:
        raise RuntimeError(
            f"fastops.{op}: {of_x} must have an axis of features and {of_matrix} two axes, but "
            f"they have {list(x.shape)} and {list(matrix.shape)}"
        )
    features = x.shape[-1:]
    if shapes_differ(matrix.shape[1:], features) and not shapes_differ(matrix.shape[:1], features):
        raise RuntimeError(
            f"fastops.{op}: {of_matrix} must be [classes, features], as in nn.Linear, but is "
            f"{matrix.dtype}{list(matrix.shape)} for {x.size(-1)} features, which looks "
            "transposed; pass its .T"
        )
    parameters = (
        (of_matrix, matrix, [matrix.size(0), *features]),
        ("linear_bias", bias, [matrix.size(0)]),
    )
    for name, tensor, shape in parameters:
        if tensor is None:
            continue
        if shapes_differ(tensor.shape, shape) or (tensor.dtype, tensor.device) != (
            x.dtype,
            x.device,
        ):
            raise RuntimeError(
                f"fastops.{op}: {name} must be {x.dtype}{shape} on {x.device}, but is "
                f"{tensor.dtype}{list(tensor.shape)} on {tensor.device}"
            )


def autocast_layer(*tensors: Any) -> list[Any]:
    """As autocast hands them to `F.linear`."""
    low = torch.get_autocast_dtype(tensors[0].device.type)
    eligible = torch.float32, *HALF_DTYPES
    return [t.to(low) if t is not None and t.dtype in eligible else t for t in tensors]


def as_matrix(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.size(-1))
