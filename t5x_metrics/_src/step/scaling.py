"""How a value changes when its batch is repeated, and how each operation passes that on.

This is dimensional analysis, with the number of rows as the unit. A sum over rows has degree 1:
it doubles when the batch does. So does `len(x)`, and their quotient, a mean, has degree 0.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self


class Place(NamedTuple):
    """Where in a trace a value is computed."""

    equations: tuple[int, ...]  # The calls that lead there, and then the equation itself.
    output: int


@dataclasses.dataclass(frozen=True)
class Scaling:
    """What is known of a value. The default is a constant.

    Attributes:
      low: the lowest degree among the terms that it adds up.
      high: the highest.
      of_params: it depends on the parameters.
      of_rows: it depends on single rows of the batch.
      of_totals: it depends on something that was reduced over the rows.
      nonlinear: it is no weighted sum of totals, as a root of a mean is not.
      rescaled: a total in it was multiplied or divided by a constant.
      counts: what it was divided by that was counted in the batch. `None` has no known place.
      place: if it is such a count, where that is taken, before any guard against zero.
    """

    low: float = 0.0
    high: float = 0.0
    of_params: bool = False
    of_rows: bool = False
    of_totals: bool = False
    nonlinear: bool = False
    rescaled: bool = False
    counts: frozenset[Place | None] = frozenset()
    place: Place | None = None

    def replace(self, **changes: object) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def has_degree(self, degree: float, tolerance: float = 1e-3) -> bool:
        return max(abs(self.low - degree), abs(self.high - degree)) < tolerance

    @property
    def of_batch(self) -> bool:
        return self.of_rows or self.of_totals

    @property
    def is_total(self) -> bool:
        """It depends on the batch only through reductions over the rows."""
        return self.of_totals and not self.of_rows

    @property
    def is_constant(self) -> bool:
        return not (self.of_batch or self.of_params) and self.has_degree(0)

    @property
    def is_mean(self) -> bool:
        """A loss that only picks rows out, as `x[0]` does, is written for batches of one."""
        only_picks_rows = self.of_rows and not self.of_totals
        return self.has_degree(0, tolerance=0.25) and not only_picks_rows


def depending_on(value: Scaling, others: Sequence[Scaling]) -> Scaling:
    """`value`, chosen or indexed by `others`."""
    every = [value, *others]
    of_rows = any(x.of_rows for x in every)
    return value.replace(
        of_params=any(x.of_params for x in every),
        of_rows=of_rows,
        of_totals=any(x.of_totals for x in every),
        # Statistics that go back into the rows, as in BatchNorm, leave a sum a sum.
        nonlinear=value.nonlinear and not of_rows,
    )


def join(operands: Sequence[Scaling]) -> Scaling:
    """Of a sum, a choice or a rearrangement. Constants, such as an epsilon, do not count."""
    terms = [x for x in operands if not x.is_constant]
    if len(terms) <= 1:
        return terms[0] if terms else Scaling()
    result = _mixed(terms)
    if result.counts and any(x.is_total and not x.counts for x in terms):
        result = result.replace(counts=result.counts | {None})  # No one count weighs all terms.
    return result.replace(low=min(x.low for x in terms), high=max(x.high for x in terms))


def product(left: Scaling, right: Scaling) -> Scaling:
    result = _mixed([left, right])
    totals = [x for x in (left, right) if x.is_total]
    return result.replace(
        low=left.low + right.low,
        high=left.high + right.high,
        nonlinear=result.nonlinear or len(totals) == 2,
        rescaled=result.rescaled or len(totals) == 1,
        place=totals[0].place if len(totals) == 1 else None,
    )


def quotient(numerator: Scaling, denominator: Scaling) -> Scaling:
    inverse = denominator.replace(
        low=-denominator.high,
        high=-denominator.low,
        nonlinear=denominator.is_total,
        counts=frozenset(),
        place=None,
    )
    # Rows divided by their deviation or maximum are standardised inputs, and no mean.
    standardises = denominator.nonlinear and not numerator.is_total
    if denominator.is_total and not denominator.of_params and not standardises:
        inverse = inverse.replace(counts=frozenset([denominator.place]))
    return product(numerator, inverse)


def power(base: Scaling, exponent: float) -> Scaling:
    if exponent == 1:
        return base
    if exponent == -1:
        return quotient(Scaling(), base)
    low, high = sorted([base.low * exponent, base.high * exponent])
    return function_of([base]).replace(low=low, high=high)


def function_of(operands: Sequence[Scaling]) -> Scaling:
    """Of a function that no degree passes through, such as a logarithm or a comparison."""
    result = depending_on(Scaling(), operands)
    return result.replace(nonlinear=result.is_total)


def over_rows(value: Scaling, degree: float) -> Scaling:
    """Of `value`, reduced over an axis whose length has this degree."""
    return value.replace(
        low=value.low + degree,
        high=value.high + degree,
        of_rows=False,
        of_totals=value.of_batch,
        place=None,
    )


def _mixed(operands: Sequence[Scaling]) -> Scaling:
    carried = Scaling(
        nonlinear=any(x.nonlinear for x in operands),
        rescaled=any(x.rescaled for x in operands),
        counts=frozenset().union(*(x.counts for x in operands)),
    )
    return depending_on(carried, operands)
