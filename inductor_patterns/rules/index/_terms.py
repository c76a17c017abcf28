"""Elementwise expressions in the instructions of the segment kernels, and ATen's ops in those."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ...core.nodes import HALF_DTYPES, aten, value


class Frame(NamedTuple):
    """The shape of the messages. A reshape changes it, but not the order of the elements."""

    shape: Sequence[Any]
    dim: int
    end: int  # the axes from `dim` to before this one number the entries

    @property
    def entries(self) -> Any:
        return math.prod(self.shape[self.dim : self.end])


@dataclass(frozen=True, eq=False)
class Load:
    """A tensor or a number that broadcasts to the frame, or with `index`, a tensor's slices."""

    node: Node
    frame: Frame
    index: Node | None = None
    wraps: bool = False


@dataclass(frozen=True, eq=False)
class Step:
    op: str
    args: tuple["Term", ...]


Term = Load | Step | float


def parts(term: Term, seen: set[Term] | None = None) -> Iterator[Load | Step]:
    """Each one once, after those that it reads."""
    seen = set() if seen is None else seen
    if isinstance(term, Load | Step) and term not in seen:
        seen.add(term)
        for arg in term.args if isinstance(term, Step) else ():
            yield from parts(arg, seen)
        yield term


def loads(term: Term) -> list[Load]:
    return [part for part in parts(term) if isinstance(part, Load)]


def is_stored(term: Term) -> bool:
    """Whether the kernel would only read it."""
    return isinstance(term, Load) and term.index is None


def _instruction(op: str) -> Callable[..., Term]:
    return lambda *args: Step(op, args)


absolute, exp, log, sqrt, tanh = map(_instruction, ("abs", "exp", "log", "sqrt", "tanh"))
add, sub, mul, div = map(_instruction, ("add", "sub", "mul", "div"))
maximum, minimum, where = map(_instruction, ("max", "min", "where"))
lt, le, eq = map(_instruction, ("lt", "le", "eq"))


def _rounding(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def rounded(term: Term, dtype: torch.dtype) -> Term:
    is_stored_so = isinstance(term, Load) and getattr(value(term.node), "dtype", None) == dtype
    is_exact = dtype not in HALF_DTYPES or is_stored_so or term in (0, 1, -1)
    return term if is_exact else Step(_rounding(dtype), (term,))


def unrounded(term: Term, dtype: torch.dtype) -> Term:
    """Without a last rounding to `dtype`."""
    return term.args[0] if isinstance(term, Step) and term.op == _rounding(dtype) else term


def scaled(term: Term, factor: Term) -> Term:
    return term if factor == 1 else mul(term, factor)


def negation(flag: Term) -> Term:
    return eq(flag, 0.0)


def is_true(x: Term) -> Term:
    return where(x, 1.0, 0.0)


def _both(a: Term, b: Term) -> Term:
    return where(a, is_true(b), 0.0)


def _either(a: Term, b: Term) -> Term:
    return where(a, 1.0, is_true(b))


def _log1p(x: Term) -> Term:
    # The quotient makes up for the rounding of 1 + x (Kahan).
    above = add(x, 1.0)
    kept = sub(above, 1.0)
    return where(negation(kept), x, mul(log(above), where(eq(kept, x), 1.0, div(x, kept))))


def _expm1(x: Term) -> Term:
    power = exp(x)
    less = sub(power, 1.0)
    near_zero = where(negation(less), x, mul(less, div(x, log(power))))
    return where(lt(absolute(x), 1.0), near_zero, less)


def _power(x: Term, p: Term) -> Term | None:
    """For a small multiple of a half."""
    if not isinstance(p, float) or not 0 < abs(p) <= 4 or 2 * p % 1:
        return None
    product = functools.reduce(mul, [x] * int(abs(p)) + [sqrt(x)] * (p % 1 > 0))
    return product if p > 0 else div(1.0, product)


# Each gives None for arguments that it does not know.
ARITHMETIC: dict[Any, Callable[..., Term | None]] = {
    aten.add: lambda a, b, alpha=1: add(a, scaled(b, alpha)),
    aten.sub: lambda a, b, alpha=1: sub(a, scaled(b, alpha)),
    aten.mul: mul,
    aten.div: div,
    aten.neg: lambda x: mul(x, -1.0),
    aten.abs: absolute,
    aten.sign: lambda x: sub(lt(0.0, x), lt(x, 0.0)),
    aten.reciprocal: lambda x: div(1.0, x),
    aten.sqrt: sqrt,
    aten.rsqrt: lambda x: div(1.0, sqrt(x)),
    aten.pow: _power,
    aten.exp: exp,
    aten.expm1: _expm1,
    aten.log: log,
    aten.log1p: _log1p,
    aten.tanh: tanh,
    aten.sigmoid: lambda x: div(1.0, add(exp(mul(x, -1.0)), 1.0)),
    aten.relu: lambda x: maximum(x, 0.0),
    aten.maximum: maximum,
    aten.minimum: minimum,
    aten.clamp_min: maximum,
    aten.clamp_max: minimum,
    aten.where: where,
}
COMPARISONS: dict[Any, Callable[..., Term]] = {
    aten.eq: eq,
    aten.ne: lambda a, b: negation(eq(a, b)),
    aten.lt: lt,
    aten.le: le,
    aten.gt: lambda a, b: lt(b, a),
    aten.ge: lambda a, b: le(b, a),
}
# For a result that is bool.
LOGIC: dict[Any, Callable[..., Term]] = {
    aten.logical_not: negation,
    aten.bitwise_not: negation,
    aten.logical_and: _both,
    aten.bitwise_and: _both,
    aten.logical_or: _either,
    aten.bitwise_or: _either,
    aten.isnan: lambda x: negation(eq(x, x)),
    aten.where: where,
}
