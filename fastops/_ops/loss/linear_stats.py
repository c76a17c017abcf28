"""The operators linear_token_stats and linear_divergence, which never hold all the logits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.arguments import check_divisor, guard_or_false, opmath_dtype, shapes_differ
from ..core.registry import Operator
from ..index.segment import check_index
from . import sharded
from .chunks import TOKEN_STATS
from .head import Head, as_matrix, autocast_layer, check_layer
from .sharded import Statistics


class TokenStats(NamedTuple):
    log_probs: Tensor
    entropy: Tensor
    logsumexp: Tensor
    argmax: Tensor


class _OfHead(Operator):
    """An op that gives numbers for each row."""

    autocast_devices = ("CPU", "CUDA")
    is_composite = True

    formula: Callable[..., Any]
    """Takes a `Statistics`, and then the arguments."""

    def run(self, *args: Any) -> Any:
        return self.formula(sharded.on_one_rank, *args)

    def reference(self, *args: Any) -> Any:
        return self.formula(sharded.by_reference, *args)

    fake = run

    def batched(self, *args: Any) -> Any:
        return self.for_each_example(*args)

    def _check_layer(self, x: Tensor, matrix: Tensor, bias: Tensor | None) -> None:
        check_layer(self.name, x, matrix, bias)
        if guard_or_false(matrix.size(0) == 0):
            raise IndexError(f"fastops.{self.name}: linear_weight must have a class, but has none")


def _per_row(line: Tensor, x: Tensor) -> Tensor:
    """In memory of its own, so that a program may edit it."""
    return line.reshape(x.shape[:-1]).clone()


class _LinearTokenStats(_OfHead):
    def __init__(self) -> None:
        super().__init__(
            "linear_token_stats(Tensor x, Tensor linear_weight, Tensor target, "
            "Tensor? linear_bias=None, float temperature=1.0, float? softcap=None, "
            "int ignore_index=-100) -> (Tensor, Tensor, Tensor, Tensor)"
        )

    def check(self, *args: Any) -> tuple[Any, ...]:
        x, matrix, target, bias, temperature, cap, _ = args
        self._check_layer(x, matrix, bias)
        check_index(self.name, "target", target, x.device, vector=False)
        if shapes_differ(target.shape, x.shape[:-1]):
            raise RuntimeError(
                f"fastops.{self.name}: target must have shape {list(x.shape[:-1])}, but has "
                f"{list(target.shape)}"
            )
        check_divisor(self.name, "temperature", temperature)
        if cap is not None:
            check_divisor(self.name, "softcap", cap)
        return args

    def autocast(self, *args: Any) -> tuple[Any, ...]:
        x, matrix, bias = autocast_layer(*args[:2], args[3])
        return x, matrix, args[2], bias, *args[4:]

    def formula(self, statistics: Statistics, *args: Any) -> tuple[Tensor, ...]:
        x, matrix, target, bias, temperature, cap, ignore_index = args
        picks = target.reshape(1, target.numel()).long()
        head = Head(as_matrix(x), matrix, bias, live=picks[0] != ignore_index, picks=picks)
        head = head._replace(slope=1 / (cap or 1), cap=cap or 0.0, scale=1 / temperature)
        table, argmax = statistics(head, TOKEN_STATS, True)
        log_prob, entropy, row_max, log_sum = table.unbind()
        lines = log_prob, entropy, row_max * head.scale + log_sum, argmax * head.live
        return tuple(_per_row(line, x) for line in lines)

    def on_dtensors(self, *args: Any) -> Any:
        shards, (x, matrix, target, bias, *options) = sharded.shards_of(self.check(*args))
        x, target = map(shards.by_rows, (x, target))
        matrix, bias = map(shards.by_classes, (matrix, bias))
        if torch.is_autocast_enabled(x.device.type):
            x, matrix, bias = autocast_layer(x, matrix, bias)
        results = self.formula(shards.statistics, x, matrix, target, bias, *options)
        return tuple(map(shards.as_dtensor, results))


class _LinearDivergence(_OfHead):
    def __init__(self) -> None:
        super().__init__(
            "linear_divergence(Tensor x, Tensor linear_weight, Tensor teacher_input, "
            "Tensor teacher_weight, float beta=0.0, float temperature=1.0) -> Tensor"
        )

    def check(self, *args: Any) -> tuple[Any, ...]:
        x, matrix, teacher_x, teacher_matrix, beta, temperature = args
        self._check_layer(x, matrix, None)
        check_layer(self.name, teacher_x, teacher_matrix, None, "teacher_")
        ours, theirs = ([*a.shape[:-1], b.size(0)] for a, b in (args[:2], args[2:4]))
        is_alike = opmath_dtype(x.dtype) == opmath_dtype(teacher_x.dtype)
        if shapes_differ(ours, theirs) or not is_alike or x.device != teacher_x.device:
            raise RuntimeError(
                f"fastops.{self.name}: the teacher's logits must be like the student's, "
                f"{x.dtype}{ours} on {x.device}, but are {teacher_x.dtype}{theirs} on "
                f"{teacher_x.device}"
            )
        if not 0 <= beta <= 1:
            raise ValueError(f"fastops.{self.name}: beta must be from 0 to 1, but is {beta}")
        check_divisor(self.name, "temperature", temperature)
        return args

    def autocast(self, *args: Any) -> tuple[Any, ...]:
        return *autocast_layer(*args[:4]), *args[4:]

    def formula(self, statistics: Statistics, *args: Any) -> Tensor:
        x, matrix, teacher_x, teacher_matrix, beta, temperature = args
        head = Head(as_matrix(x), matrix, None, as_matrix(teacher_x), teacher_matrix)
        head = head._replace(scale=1 / temperature)
        if beta in (0, 1):
            return _per_row(statistics(head, "reverse_kl" if beta else "kl", False)[0], x)
        share = x.new_full((head.x.size(0),), beta, dtype=opmath_dtype(x.dtype))
        table, _ = statistics(head._replace(share=share), "mixture_kl teacher_mixture_kl", False)
        return _per_row((1 - beta) * table[0] + beta * table[1], x)

    def on_dtensors(self, *args: Any) -> Any:
        shards, given = sharded.shards_of(self.check(*args))
        parts = shards.by_rows, shards.by_classes
        layers = [part(tensor) for part, tensor in zip(parts * 2, given[:4], strict=True)]
        if torch.is_autocast_enabled(layers[0].device.type):
            layers = autocast_layer(*layers)
        return shards.as_dtensor(self.formula(shards.statistics, *layers, *args[4:]))


_linear_token_stats, _linear_divergence = _LinearTokenStats(), _LinearDivergence()


def linear_token_stats(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> TokenStats:
    """What a loss needs of each row of `F.linear(input, linear_weight, linear_bias)`.

    The logits are made a chunk at a time, and again in the backward.

    Args:
        input: `[..., features]`, in any float dtype.
        linear_weight: `[classes, features]` as in `nn.Linear`, in the same dtype.
        target: int32 or int64 classes, of shape `[...]`.
        linear_bias: `[classes]`, in the same dtype.
        temperature: It divides the logits, after any cap.
        softcap: If given, the logits become `softcap * tanh(logits / softcap)`.
        ignore_index: A row with this target costs little, and gives 0 for everything.

    Returns:
        `log_probs` of the targets, `entropy` and `logsumexp`, which have gradients and are float32
        or wider, and `argmax`. Each has the shape of `target`.

    Raises:
        IndexError for a class out of range, which on CUDA is a device-side assertion. ValueError
        for `temperature` and `softcap`, and RuntimeError for shapes and dtypes.

    >>> hidden, matrix = torch.randn(2, 8), torch.zeros(4, 8)
    >>> fastops.linear_token_stats(hidden, matrix, torch.tensor([3, -100])).entropy
    tensor([1.3863, 0.0000])
    """
    options = temperature, softcap, ignore_index
    return TokenStats(*_linear_token_stats(input, linear_weight, target, linear_bias, *options))


def linear_divergence(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
) -> Tensor:
    """How far a student's softmax is from a teacher's in each row, without either's logits.

    Args:
        input: The student's `[..., features]`, in any float dtype.
        linear_weight: Its `[classes, features]` as in `nn.Linear`, in the same dtype.
        teacher_input, teacher_weight: The teacher's, with any number of features. They get
            gradients too if they require them, which doubles the backward's time.
        beta: 0 gives KL(teacher, student), and 1 the reverse. In between, the result is
            `beta * KL(teacher, m) + (1 - beta) * KL(student, m)`, where
            `m = beta * teacher + (1 - beta) * student`.
        temperature: It divides both sides' logits. The result is not multiplied by its square.

    Returns:
        A tensor of shape `[...]`, in float32 or wider.

    Raises:
        ValueError for `beta` and `temperature`, and RuntimeError for shapes and dtypes.

    >>> hidden, matrix = torch.ones(1, 1), torch.tensor([[0.0], [1.0]])
    >>> fastops.linear_divergence(hidden, matrix, hidden, 2 * matrix)
    tensor([0.0671])
    """
    layers = input, linear_weight, teacher_input, teacher_weight
    return _linear_divergence(*layers, beta, temperature)
