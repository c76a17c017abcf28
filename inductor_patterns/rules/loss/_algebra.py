"""Polynomials, in which a loss's tensors are written so that its spelling drops out.

A tensor of the logits' shape is a sum of products of *atoms*. The first few kinds differ from class
to class, and the rest only from row to row, if at all.
"""

import enum
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

# Coefficients that cancel this far differed only by rounding.
_NOISE = 1e-13


class Unsupported(Exception):
    """The algebra cannot express this."""


class Kind(enum.Enum):
    """Each comment names the atom's parts. A *leaf* is a node that the algebra leaves as it is."""

    LOGITS = enum.auto()  # their root node, and None, or the slope under which they are a tanh
    PROBS = enum.auto()  # logits, and a scale
    NONZERO = enum.auto()  # probabilities; it is 1 where they are not 0
    TANH_SLOPE = enum.auto()  # logits that are a tanh; it is 1 minus their square
    MIXTURE = enum.auto()  # p, q and a ratio; it is p + ratio * q
    LOG_MIXTURE = enum.auto()  # a mixture
    ONE_HOT = enum.auto()  # a leaf of indices, and what becomes of one that is out of range
    WEIGHTS = enum.auto()  # a leaf

    VALUE = enum.auto()  # a leaf
    SIGN = enum.auto()  # a leaf that is 1 or -1
    MASK = enum.auto()  # a leaf, and whether it is negated
    IN_RANGE = enum.auto()  # a leaf of indices
    KEPT = enum.auto()  # slices; it is 1 in the rows that they keep
    SUM_OF_WEIGHTS = enum.auto()  # a product of weights
    WEIGHT_AT = enum.auto()  # weights, and a one-hot
    EXP = enum.auto()  # a polynomial
    MAX = enum.auto()  # logits, and a scale
    LOGSUMEXP = enum.auto()  # probabilities
    SUM = enum.auto()  # a product of class-wise atoms, summed over the classes
    STAT = enum.auto()  # the name of a line in the kernels' table, and any one-hot


CLASS_WISE = frozenset(kind for kind in Kind if kind.value < Kind.VALUE.value)
# A product with one of these is 0 wherever that is, even if another factor is not finite.
MASKS = frozenset({Kind.MASK, Kind.IN_RANGE, Kind.KEPT})
_IDEMPOTENT = MASKS | {Kind.ONE_HOT, Kind.NONZERO}


@dataclass(frozen=True, eq=False)
class Atom:
    kind: Kind
    parts: tuple[Any, ...]
    order: int = field(default_factory=itertools.count().__next__)  # so that graphs are repeatable


Monomial = tuple[tuple[Atom, int], ...]  # with the power of each


def _product(factors: Iterable[tuple[Atom, int]]) -> Monomial:
    powers: dict[Atom, int] = {}
    for atom, power in factors:
        total = powers.get(atom, 0) + power
        powers[atom] = (
            1 if atom.kind in _IDEMPOTENT else total % 2 if atom.kind is Kind.SIGN else total
        )
    kept = (
        (atom, power)
        for atom, power in powers.items()
        if power and not (atom.kind is Kind.NONZERO and powers.get(atom.parts[0], 0) > 0)
    )
    return tuple(sorted(kept, key=lambda factor: factor[0].order))


class Poly:
    def __init__(self, terms: Iterable[tuple[Monomial, float]] = ()) -> None:
        self.terms: dict[Monomial, float] = {}
        for monomial, number in terms:
            total = self.terms.pop(monomial, 0.0) + number
            if not abs(total) <= _NOISE * abs(number) or abs(total) == float("inf"):
                self.terms[monomial] = total

    @staticmethod
    def of(item: "Poly | Atom | Monomial | float") -> "Poly":
        if isinstance(item, Poly):
            return item
        if isinstance(item, Atom | tuple):
            return Poly([(((item, 1),) if isinstance(item, Atom) else item, 1.0)])
        return Poly([((), float(item))])

    def __add__(self, other: Any) -> "Poly":
        return Poly([*self.terms.items(), *Poly.of(other).terms.items()])

    def __neg__(self) -> "Poly":
        return self * -1

    def __sub__(self, other: Any) -> "Poly":
        return self + -Poly.of(other)

    def __mul__(self, other: Any) -> "Poly":
        pairs = itertools.product(self.terms.items(), Poly.of(other).terms.items())
        return Poly((_product((*a, *b)), x * y) for (a, x), (b, y) in pairs)

    def __truediv__(self, other: Any) -> "Poly":
        monomial, number = Poly.of(other).only_term()
        if any(atom.kind in _IDEMPOTENT for atom, _ in monomial):
            raise Unsupported
        return self * Poly([(tuple((atom, -power) for atom, power in monomial), 1 / number)])

    def __pow__(self, power: int) -> "Poly":
        result = Poly.of(1)
        for _ in range(abs(power)):
            result = result * self if power > 0 else result / self
        return result

    def __bool__(self) -> bool:
        return bool(self.terms)

    def only_term(self) -> tuple[Monomial, float]:
        if len(self.terms) != 1:
            raise Unsupported
        return next(iter(self.terms.items()))

    @property
    def constant(self) -> float | None:
        return self.terms.get((), 0.0) if set(self.terms) <= {()} else None

    @property
    def is_number(self) -> bool:
        """Whether it is the same in every row."""
        kinds = Kind.VALUE, Kind.SIGN, Kind.MASK
        return all(atom.kind in kinds and atom.parts[0].is_number for atom in self.atoms())

    @property
    def key(self) -> Hashable:
        """Equal for polynomials that differ only by rounding."""
        return frozenset((monomial, f"{number:.11e}") for monomial, number in self.terms.items())

    def atoms(self, *kinds: Kind) -> list[Atom]:
        """Of those kinds or of all, and also those under an exponential."""
        return [*dict.fromkeys(a for a in self._atoms() if not kinds or a.kind in kinds)]

    def _atoms(self) -> Iterator[Atom]:
        for atom, _ in itertools.chain.from_iterable(self.terms):
            yield atom
            yield from atom.parts[0].atoms() if atom.kind is Kind.EXP else ()

    def split(self, belongs: Callable[[Atom], bool]) -> dict[Monomial, "Poly"]:
        """The coefficient of each product of the atoms that belong."""
        groups: dict[Monomial, Poly] = {}
        for monomial, number in self.terms.items():
            own, rest = (
                tuple(f for f in monomial if belongs(f[0]) == side) for side in (True, False)
            )
            groups[own] = groups.get(own, Poly()) + Poly([(rest, number)])
        return groups

    def without(self, factor: "Poly") -> "Poly":
        """Each term must have that product. Unlike a division, this can take out a mask."""
        own = {atom for atom, _ in factor.only_term()[0]}
        return self.split(own.__contains__)[factor.only_term()[0]]

    def by_class(self) -> dict[Monomial, "Poly"]:
        return self.split(lambda atom: atom.kind in CLASS_WISE)

    def substituted(self, value_of: Callable[[Atom], Any]) -> "Poly":
        total = Poly()
        for monomial, number in self.terms.items():
            product = Poly.of(number)
            for atom, power in monomial:
                product *= Poly.of(value_of(atom)) ** power
            total += product
        return total

    def with_(self, atom: Atom, value: "Poly") -> "Poly":
        return self.substituted(lambda own: value if own is atom else own)
