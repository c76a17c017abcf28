"""Writes a region's polynomials in the statistics that fastops/_ops/loss/stats.py defines."""

import math
from typing import NamedTuple

from ._algebra import Atom, Kind, Monomial, Poly, Unsupported
from ._softmax import Algebra


class Keys(NamedTuple):
    """How one side's logits become the kernels' keys, which are `unit` times the atom."""

    logits: Atom
    unit: Poly

    @staticmethod
    def of(probs: Atom) -> "Keys":
        """A scale that is constant and positive is left to the kernels, which apply it exactly."""
        logits, scale = probs.parts
        return Keys(logits, scale / abs(scale.only_term()[1]))

    def scale(self, whole: Poly) -> float:
        if (ratio := (whole / self.unit).constant) is None or not 1e-30 < ratio < 1e30:
            raise Unsupported
        return ratio

    @property
    def slope_and_cap(self) -> tuple[Poly, Poly]:
        slope = self.logits.parts[1]
        return (self.unit, Poly()) if slope is None else (slope, self.unit)


class Statistics:
    """For one choice of the distributions p, s and q. It notes any weights and mixture it meets."""

    def __init__(self, algebra: Algebra, p: Atom, s: Atom, q: Atom | None) -> None:
        self._algebra, self._p, self._s, self._q = algebra, p, s, q
        self.student, self.teacher = Keys.of(p), Keys.of(q) if q else None
        scales = self.student.scale(p.parts[1]), self.student.scale(s.parts[1])
        self.scales = *scales, self.teacher.scale(q.parts[1]) if q and self.teacher else 1.0
        self.weights: Monomial | None = None
        self._mixture: Atom | None = None
        self.share: float | None = None

    def _stat(self, name: str, one_hot: Atom | None = None) -> Poly:
        return self._algebra(Kind.STAT, name, one_hot)

    def _of(self, probs: Atom | None, name: str) -> Poly:
        prefix = {self._q: "teacher_", self._s: "soft_", self._p: ""}.get(probs)
        if prefix is None or probs is None:
            raise Unsupported
        return self._stat(prefix + name)

    def _max(self, logits: Atom, scale: Poly) -> Poly:
        for keys, name in ((self.student, "max"), (self.teacher, "teacher_max")):
            if keys and keys.logits is logits:
                return self._stat(name) * keys.scale(scale)
        raise Unsupported

    def _logsumexp(self, probs: Atom) -> Poly:
        return self._max(*probs.parts) + self._of(probs, "log_sum")

    def _note_weights(self, weights: Monomial) -> Poly:
        """Returns their sum."""
        if self._q or self.weights not in (None, weights):
            raise Unsupported
        self.weights = weights
        return self._algebra(Kind.SUM_OF_WEIGHTS, Poly.of(weights))

    def _note_mixture(self, mixture: Atom) -> float:
        """Returns the logarithm of its sum."""
        first, second, ratio = mixture.parts
        if {first, second} != {self._s, self._q} or self._mixture not in (None, mixture):
            raise Unsupported
        self._mixture = mixture
        self.share = (ratio.constant if second is self._q else 1) / (1 + ratio.constant)
        return math.log1p(ratio.constant)

    def _sum(self, monomial: Monomial) -> Poly:
        """A sum over the classes of logits or of a mixture's logarithm, with some weight."""
        summed = [(a, power) for a, power in monomial if a.kind in (Kind.LOGITS, Kind.LOG_MIXTURE)]
        if len(summed) != 1 or summed[0][1] != 1:
            raise Unsupported
        ((x, _),), weights = summed, tuple(factor for factor in monomial if factor not in summed)
        weight = weights[0][0] if len(weights) == 1 and weights[0][1] == 1 else None
        if x.kind is Kind.LOG_MIXTURE:
            name = {self._s: "mixture_kl", self._q: "teacher_mixture_kl"}.get(weight)
            log_sum = self._note_mixture(x.parts[0])
            if name is None:
                raise Unsupported
            return -self._of(weight, "entropy") - self._stat(name) + log_sum

        # The weights' sum, and that of the weights times the logarithm of these probabilities.
        total, probs = Poly.of(1), self._p
        if not weights:
            total, logs = self._algebra.classes, self._stat("sum_log_probs")
        elif all(atom.kind is Kind.WEIGHTS for atom, _ in weights):
            total, probs, logs = (
                self._note_weights(weights),
                self._s,
                self._stat("weighted_log_probs"),
            )
        elif weight and weight.kind is Kind.ONE_HOT:
            logs = self._stat("log_prob", weight)
        elif weight and weight.kind is Kind.PROBS and weight.parts[0] is x:
            probs, logs = weight, -self._of(weight, "entropy")
        elif weight and self._q and weight in (self._q, self._s):
            probs, name = (self._s, "kl") if weight is self._q else (self._q, "reverse_kl")
            logs = -self._of(weight, "entropy") - self._stat(name)
        else:
            raise Unsupported
        if probs.parts[0] is not x:
            raise Unsupported
        return (logs + total * self._logsumexp(probs)) / probs.parts[1]

    def _value(self, atom: Atom) -> Poly:
        if atom.kind is Kind.LOGSUMEXP:
            return self._logsumexp(atom.parts[0])
        if atom.kind is Kind.MAX:
            return self._max(*atom.parts)
        if atom.kind is Kind.SUM:
            return self._sum(atom.parts[0].only_term()[0])
        return self._algebra.exp(self(atom.parts[0])) if atom.kind is Kind.EXP else Poly.of(atom)

    def _of_keys(self, atom: Atom) -> Poly:
        """As `_value`, but with the logits' own sums taken from the keys."""
        atoms = atom.parts[0].atoms() if atom.kind is Kind.SUM else []
        others = [other for other in atoms if other is not self.student.logits]
        is_own = atoms and not atom.parts[0] - math.prod(others, start=Poly.of(self.student.logits))
        if not is_own or [other.kind for other in others] not in ([], [Kind.ONE_HOT]):
            return self._value(atom)
        return (
            self._stat("key", *others) if others else self._stat("sum_keys")
        ) / self.student.unit

    def __call__(self, poly: Poly) -> Poly:
        """In the form in which the most cancels, and so the fewest digits are lost."""
        forms = poly.substituted(self._value), poly.substituted(self._of_keys)
        return min(forms, key=lambda form: len(form.terms))

    def _derivative(self, monomial: Monomial) -> tuple[Atom, Poly]:
        """The statistic that accounts for this product, and its derivative by the logits' atom."""
        p, s, atoms = self._p, self._s, [atom for atom, _ in monomial]
        kinds = sorted((atom.kind for atom in atoms), key=lambda kind: kind.value)
        probs = next((a for a in atoms if a.kind is Kind.PROBS), p)

        def log(of: Atom) -> Poly:
            return self(self._algebra.log_of(of))

        if not atoms:
            stat, derivative = self._stat("sum_log_probs"), Poly.of(1) - self._algebra.classes * p
        elif set(kinds) == {Kind.WEIGHTS}:
            stat, probs = self._stat("weighted_log_probs"), s
            derivative = Poly.of(monomial) - self._note_weights(monomial) * s
        elif kinds == [Kind.ONE_HOT]:
            stat, derivative = self._stat("log_prob", atoms[0]), Poly.of(atoms[0]) - p
        elif atoms == [self._q]:
            stat, probs, derivative = self._stat("kl"), s, Poly.of(s) - self._q
        elif probs not in (p, s):
            raise Unsupported
        elif kinds == [Kind.PROBS]:
            stat, derivative = self._of(probs, "log_sum"), Poly.of(probs)
        elif kinds == [Kind.PROBS, Kind.LOG_MIXTURE]:
            log_mixture = next(atom for atom in atoms if atom is not probs)
            stat, log_sum = self._stat("mixture_kl"), self._note_mixture(log_mixture.parts[0])
            derivative = (log(s) - log_mixture + log_sum - stat) * s
        elif self.student.logits in atoms:
            stat = self._of(probs, "entropy")
            derivative = -(log(probs) + stat) * probs
        elif self._q:
            stat = self._stat("reverse_kl")
            derivative = (log(s) - log(self._q) - stat) * s
        else:
            raise Unsupported
        return stat.atoms()[0], derivative * probs.parts[1]

    def _turn(self, monomial: Monomial) -> int:
        """A derivative brings in only products that come later."""
        atoms = {atom for atom, _ in monomial}
        is_own = atoms <= {self._p, self._s, self.student.logits}
        return (3 - len(atoms)) if atoms and is_own else 0

    def gradients(self, of_logits: Poly) -> dict[Atom, Poly]:
        """Those of the statistics, which give this gradient of the root."""
        left, found = self(of_logits), {}
        if (slope := self.student.logits.parts[1]) is not None:
            left = left / self._algebra(Kind.TANH_SLOPE, self.student.logits) / slope
        while groups := left.by_class():
            monomial = min(groups, key=self._turn)
            stat, derivative = self._derivative(monomial)
            if stat in found or monomial not in derivative.by_class():
                raise Unsupported
            found[stat] = groups[monomial] / derivative.by_class()[monomial]
            left -= derivative * found[stat]
        return found
