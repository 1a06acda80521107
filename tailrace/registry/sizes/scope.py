"""Symbols: the sizes of one compilation, what is known of them, and the guards that it has taken."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tailrace.registry.sizes import polynomials
from tailrace.registry.sizes.algebra import FUNCTIONS, Condition, Int, Size, Undecided
from tailrace.registry.sizes.polynomials import Terms

PROOF_STEPS = 200  # that may be spent on one question


class Guard(NamedTuple):
    condition: Condition
    cause: str  # the node that asked


class Symbols:
    def __init__(self) -> None:
        self.sizes: list[Size] = []  # by number
        self.results: dict[tuple[Any, Int, Int], Any] = {}  # of operators
        # By the numbers of sizes. Without them, an unrolled recurrence would nest its sizes ever deeper.
        self.broadcasts: dict[frozenset[int], Size] = {}
        self.broadcast_parts: dict[int, frozenset[int]] = {}
        self.guards: list[Guard] = []
        self.cause = ""  # of the guards that are taken now
        self.assumed: list[Condition] = []  # about unbacked sizes: a run checks them before it gets here
        self._interned: dict[Any, Size] = {}
        self._proved: dict[Size, bool] = {}
        self._steps = 0

    def symbol(
        self, name: str, low: int, high: int, hint: int, example: int | None = None, most: Int = None
    ) -> Size:
        size = self._new(None, "symbol", () if most is None else (most,), low, high, hint, example)
        size.name, size.symbols = name, frozenset([size])
        return size

    def polynomial(self, terms: Terms) -> Int:
        if not terms or (len(terms) == 1 and () in terms):
            return terms.get((), 0)
        key = frozenset(terms.items())
        if (found := self._interned.get(key)) is not None:
            return found
        factors = [
            (coefficient, [self.sizes[i] for i in monomial]) for monomial, coefficient in terms.items()
        ]
        atoms = [atom for _, some in factors for atom in some]
        low = high = hint = 0
        for coefficient, some in factors:
            ends: Sequence[int] = [coefficient]
            for atom in some:
                ends = [end * bound for end in (min(ends), max(ends)) for bound in (atom.low, atom.high)]
            low, high = low + min(ends), high + max(ends)
            hint += coefficient * math.prod([atom.hint for atom in some])
        example = None
        if all(atom.example is not None for atom in atoms):
            example = sum(n * math.prod([atom.example or 0 for atom in some]) for n, some in factors)
        size = self._new(terms, None, (), low, high, hint, example)
        size.symbols = frozenset().union(*[atom.symbols for atom in atoms])
        return size

    def atom(self, function: str, a: Int, b: Int) -> Int:
        if (found := self._interned.get(key := (function, a, b))) is not None:
            return found
        (*one, hint, example), (*other, other_hint, other_example) = map(_facts, (a, b))
        low, high = _range(function, one, other)
        if low == high:
            return low
        compute = FUNCTIONS[function]
        value = None if example is None or other_example is None else compute(example, other_example)
        size = self._interned[key] = self._new(
            None, function, (a, b), low, high, compute(hint, other_hint), value
        )
        size.symbols = frozenset().union(*[n.symbols for n in (a, b) if type(n) is Size])
        return size

    def _new(
        self,
        terms: Terms | None,
        function: str | None,
        arguments: tuple[Int, ...],
        low: int,
        high: int,
        hint: int,
        example: int | None,
    ) -> Size:
        size = Size()
        size.scope, size.number, size.function, size.arguments = self, len(self.sizes), function, arguments
        size.terms, size.low, size.high = terms or {(size.number,): 1}, low, high
        size.hint, size.example = hint, example
        self.sizes.append(size)
        self._interned[frozenset(size.terms.items())] = size
        return size

    def close(self) -> None:
        """Unties the sizes, which refer to each other, so that they need no cycle collector."""
        for size in self.sizes:
            size.symbols = frozenset()
        vars(self).clear()

    def guard(self, condition: Condition) -> bool:
        for truth, claim in ((True, condition), (False, condition.negated())):
            if self.knows(claim):
                return truth
        size = condition.size
        if size.example is None:
            raise Undecided(size, condition)
        truth = condition.holds_at(size.example)
        held = condition if truth else condition.negated()
        if not any(_implies(known, held) for known, _ in self.guards):
            self.guards.append(Guard(held, self.cause))
        if held.inside:
            size.low, size.high = max(size.low, held.low), min(size.high, held.high)
        return truth

    def knows(self, claim: Condition) -> bool:
        return any(_implies(known, claim) for known in self.assumed) or self.proves(claim)

    def follows(self, claim: Condition, premise: Condition | bool) -> bool:
        return self.knows(claim) or (isinstance(premise, Condition) and _implies(premise, claim))

    def proves(self, condition: Condition) -> bool:
        size, low, high, inside = condition
        if not inside:
            return self.is_nonnegative(size - high - 1) or self.is_nonnegative(low - size - 1)
        above = size.low >= low or self.is_nonnegative(size - low)
        return above and (size.high <= high or self.is_nonnegative(high - size))

    def is_nonnegative(self, n: Int) -> bool:
        self._steps = PROOF_STEPS
        return self._prove(n)

    def _prove(self, n: Int) -> bool:
        """Puts a bound in place of the latest atom, on the side where the whole is least."""
        if type(n) is not Size:
            return n >= 0
        core, constant = n.core
        if n.low >= 0 or core.low + constant >= 0:
            return True
        self._steps -= 1
        if n.hint < 0 or self._steps < 0:
            return False
        if n not in self._proved:
            self._proved[n] = False
            atom = self.sizes[max(monomial[0] for monomial in n.terms if monomial)]
            slope, rest = map(self.polynomial, polynomials.divide(n.terms, atom.terms))
            rising = self._prove(slope)
            self._proved[n] = (rising or self._prove(-slope)) and self._prove_at_bound(
                atom, slope, rest, rising
            )
        return self._proved[n]

    def _prove_at_bound(self, atom: Size, slope: Int, rest: Int, rising: bool) -> bool:
        def holds_at(value: Int) -> bool:
            return self._prove(slope * value + rest)

        function, arguments = atom.function, atom.arguments
        if function in ("min", "max"):
            return (any if (function == "max") == rising else all)(map(holds_at, arguments))
        if function == "div" and type(by := arguments[1]) is int:
            if self._prove(slope * (arguments[0] - (by - 1) * rising) + by * rest + by - 1):
                return True
        elif function == "mod" and not rising:
            if self._prove(arguments[1] - 1) and holds_at(arguments[1] - 1):
                return True
        elif function == "symbol" and not rising and any(map(holds_at, arguments)):
            return True
        return holds_at(atom.low if rising else atom.high)


def _facts(n: Int) -> tuple[Any, ...]:
    return (n.low, n.high, n.hint, n.example) if type(n) is Size else (n,) * 4


def _range(function: str, a: Sequence[int], b: Sequence[int]) -> tuple[int, int]:
    if function == "mod":
        return min(b[0] + 1, 0), max(b[1] - 1, 0)
    if function == "div" and b[0] <= 0:
        most = max(map(abs, a))
        return (0 if a[0] >= 0 <= b[0] else -most), most
    corners = [FUNCTIONS[function](x, y) for x in a for y in b]
    return min(corners), max(corners)


def _implies(known: Condition, claim: Condition) -> bool:
    if known.size is not claim.size:
        return False
    if known.inside and claim.inside:
        return claim.low <= known.low and known.high <= claim.high
    if known.inside:
        return not known.holds_at(claim.low)
    return not claim.inside and known.low == claim.low
