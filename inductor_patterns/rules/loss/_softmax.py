"""What exp, log, division and a sum over the classes make of the polynomials of a loss."""

import math
from functools import partial
from typing import Any

from ._algebra import CLASS_WISE, Atom, Kind, Monomial, Poly, Unsupported

_LARGEST_EXPONENT = 80


class Algebra:
    """Holds the atoms of one region, so that equal ones are the same object."""

    def __init__(self, eps: float) -> None:
        self._atoms: dict[Any, Atom] = {}
        self._eps = eps  # of the graph's arithmetic, in which its constants were rounded
        self.classes = Poly()  # their number

    def atom(self, kind: Kind, *parts: Any) -> Atom:
        key = kind, *(part.key if isinstance(part, Poly) else part for part in parts)
        if key not in self._atoms:
            self._atoms[key] = Atom(kind, parts)
        return self._atoms[key]

    def __call__(self, kind: Kind, *parts: Any) -> Poly:
        return Poly.of(self.atom(kind, *parts))

    def log_of(self, probs: Atom) -> Poly:
        logits, scale = probs.parts
        return scale * logits - self(Kind.LOGSUMEXP, probs)

    def affine(self, poly: Poly) -> tuple[Atom, Poly, Poly]:
        """As logits times a scale, plus something for each row."""
        groups = poly.by_class()
        rest = groups.pop((), Poly())
        if len(groups) != 1:
            raise Unsupported
        ((monomial, scale),) = groups.items()
        if len(monomial) != 1 or monomial[0][0].kind is not Kind.LOGITS or monomial[0][1] != 1:
            raise Unsupported
        scale.only_term()
        if not scale.is_number or scale.atoms(Kind.MASK):
            raise Unsupported
        return monomial[0][0], scale, rest

    def probs_under(self, log_probs: Poly) -> Atom:
        """Those of which it is the logarithm."""
        probs = self.atom(Kind.PROBS, *self.affine(log_probs)[:2])
        if log_probs - self.log_of(probs):
            raise Unsupported
        return probs

    def exp(self, poly: Poly) -> Poly:
        groups = poly.by_class()
        result, rest = Poly.of(1), groups.pop((), Poly())
        for monomial, factor in groups.items():
            if monomial[0][0].kind is Kind.LOG_MIXTURE:
                if monomial[1:] or monomial[0][1] != 1 or factor.constant not in (1, -1):
                    raise Unsupported
                result *= Poly.of(monomial[0][0].parts[0]) ** int(factor.constant)
                continue
            logits, scale, _ = self.affine(factor * monomial)
            # Under a ratio, such as exp(log q - log p), one side's probabilities divide.
            divides = (Kind.PROBS, logits, (-scale).key) in self._atoms and len(groups) > 1
            power = -1 if divides else 1
            probs = self.atom(Kind.PROBS, logits, scale * power)
            result *= Poly.of(probs) ** power
            rest += self(Kind.LOGSUMEXP, probs) * power
        if abs(shift := rest.terms.get((), 0.0)) < _LARGEST_EXPONENT:
            result, rest = result * math.exp(shift), rest - shift
        return result * self(Kind.EXP, rest) if rest else result

    def _as_product(self, poly: Poly) -> Poly:
        """With a sum of two distributions made one atom."""
        if len(poly.terms) != 2:
            return poly
        first, second = (Poly([term]) for term in poly.terms.items())
        monomial, ratio = (second / first).only_term()
        if [(a.kind, abs(power)) for a, power in monomial] != [(Kind.PROBS, 1)] * 2 or ratio <= 0:
            raise Unsupported
        (p, power), (q, other_power) = monomial
        if power == other_power:
            raise Unsupported
        base, ratio = (first, ratio) if power < 0 else (second, 1 / ratio)
        return base / p * self(Kind.MIXTURE, p, q, Poly.of(ratio))

    def divide(self, above: Poly, below: Poly) -> Poly:
        below = self._as_product(below)
        if below.atoms(*CLASS_WISE - {Kind.PROBS, Kind.MIXTURE}):
            raise Unsupported
        return above / below

    def log(self, poly: Poly) -> Poly:
        monomial, number = self._as_product(poly).only_term()
        if not 0 < number < math.inf:
            raise Unsupported
        result = Poly.of(math.log(number))
        for atom, power in monomial:
            if atom.kind is Kind.PROBS:
                result += self.log_of(atom) * power
            elif atom.kind is Kind.MIXTURE:
                result += self(Kind.LOG_MIXTURE, atom) * power
            elif atom.kind is Kind.EXP:
                result += atom.parts[0] * power
            else:
                raise Unsupported
        return result

    def _without(self, mixture: Atom, poly: Poly) -> Poly:
        """In the gradient of a Jensen-Shannon divergence, p / (p + q) meets p + q."""
        (p, q, ratio), total = mixture.parts, Poly()
        for power, factor in poly.split(lambda atom: atom is mixture).items():
            is_below = bool(power) and power[0][1] < 0
            total += (
                factor.with_(q, (Poly.of(mixture) - p) / ratio) if is_below else factor
            ) * power
        noise = 4 * self._eps * max(map(abs, poly.terms.values()))
        terms = (
            (monomial, number)
            for monomial, number in total.terms.items()
            if dict(monomial).get(mixture, 0) >= 0 or abs(number) > noise
        )
        return Poly(terms).with_(mixture, ratio * q + p)

    def _at(self, atom: Atom, one_hot: Atom) -> Any:
        """The value of a class-wise atom at one class."""
        if atom is one_hot or atom.kind is Kind.TANH_SLOPE:
            return atom
        if atom.kind is Kind.LOGITS:
            return self(Kind.SUM, Poly.of(atom) * one_hot)
        if atom.kind is Kind.PROBS:
            return self.exp(self.log_of(atom).substituted(lambda a: self._at(a, one_hot)))
        if atom.kind is Kind.WEIGHTS:
            return self(Kind.WEIGHT_AT, atom, one_hot)
        if atom.kind in CLASS_WISE:
            raise Unsupported
        return atom

    def simplified(self, poly: Poly) -> Poly:
        """No mixture is left as a factor, and none but a row's numbers multiply a one-hot."""
        total = Poly()
        for mixture in poly.atoms(Kind.MIXTURE):
            poly = self._without(mixture, poly)
        for monomial, factor in poly.by_class().items():
            term = Poly.of(monomial)
            for one_hot in term.atoms(Kind.ONE_HOT)[:1]:
                term = term.substituted(partial(self._at, one_hot=one_hot))
            total += term * factor
        return total

    def _sum_of(self, monomial: Monomial) -> Poly:
        kinds = [atom.kind for atom, _ in monomial]
        if not kinds:
            return self.classes
        if kinds in ([Kind.ONE_HOT], [Kind.PROBS]) and monomial[0][1] == 1:
            return Poly.of(1)
        is_given = set(kinds) == {Kind.WEIGHTS}
        return self(Kind.SUM_OF_WEIGHTS if is_given else Kind.SUM, Poly.of(monomial))

    def sum(self, poly: Poly) -> Poly:
        groups = self.simplified(poly).by_class().items()
        return sum((self._sum_of(monomial) * factor for monomial, factor in groups), Poly())
