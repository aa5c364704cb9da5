"""A value with its interval, and the tags under which the two are logged.

Logs, hooks and `TrainResult.metrics` hold an interval as two more tags, `x/ci95_low` and
`x/ci95_high`. That format is released, and only this module writes or parses it. The same goes for
a slice's tag, `x/<column>=<value>`.
"""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

_LOW, _HIGH = "/ci95_low", "/ci95_high"
_ERROR = "/stderr"
NORMAL = 1.959963984540054  # The standard errors that a normal 95% interval reaches each way.
TOKEN_LOSS = "loss_per_nonpadding_target_token"
EXAMPLES = "examples"  # In place of a metric in a slice's tag, for its count.
_EVALUATED, _AVAILABLE = f"{EXAMPLES}/evaluated", f"{EXAMPLES}/available"
_READS_AS_SUFFIX = re.compile(r"/(ci95_low|ci95_high|stderr)/*\Z")
_SLICE = re.compile(r"/[^/=]*=.*", re.DOTALL)


class Interval(NamedTuple):
    """A 95% interval. Both ends are NaN where the examples give none."""

    low: float = math.nan
    high: float = math.nan

    @property
    def is_defined(self) -> bool:
        return not math.isnan(self.low)

    @property
    def has_width(self) -> bool:
        return self.high - self.low > 1e-12 * max(abs(self.low), abs(self.high))


@dataclasses.dataclass(frozen=True, slots=True, repr=False)
class Estimate:
    """A metric's value, with its 95% interval from `low` to `high`.

    Attributes:
      interval: `None` where none was sought, as for a count.
      examples: how many the value covers, or `None` where that was not recorded.

    >>> Estimate(80.0, Interval(71.1, 86.7), 100)
    Estimate(value=80.0, low=71.1, high=86.7, examples=100)
    """

    value: float
    interval: Interval | None = None
    examples: int | None = None

    @property
    def low(self) -> float:
        """NaN where there is no interval."""
        return math.nan if self.interval is None else self.interval.low

    @property
    def high(self) -> float:
        """NaN where there is no interval."""
        return math.nan if self.interval is None else self.interval.high

    def __float__(self) -> float:
        return float(self.value)

    def __repr__(self) -> str:
        fields = (f"{name}={getattr(self, name)}" for name in ("value", "low", "high", "examples"))
        return f"Estimate({', '.join(fields)})"


class Coverage(NamedTuple):
    """How many examples a result covers, and how many its task has, unless too many to count.

    >>> print(Coverage(32, 3080), Coverage(32, 3080).to_tags())
    32 of 3080 {'examples/evaluated': 32, 'examples/available': 3080}
    """

    evaluated: int
    available: int | None

    def __str__(self) -> str:
        return f"{self.evaluated} of {self.available or 'more'}"

    def to_tags(self) -> dict[str, int]:
        counts = {_EVALUATED: self.evaluated, _AVAILABLE: self.available}
        return {tag: count for tag, count in counts.items() if count is not None}

    @classmethod
    def from_tags(cls, values: Mapping[str, Any]) -> "Coverage | None":
        """There is none for a user's own batches, nor in what releases 0.1 and 0.2 logged."""
        if _EVALUATED not in values:
            return None
        available = int(values[_AVAILABLE]) if _AVAILABLE in values else None
        return cls(int(values[_EVALUATED]), available)


class Slice(NamedTuple):
    """The examples that have one value in a column."""

    column: str
    value: str

    def __str__(self) -> str:
        return f"{self.column}={self.value}"

    def tag(self, metric: str) -> str:
        """A value that would read as another slice's interval gets one more slash.

        >>> Slice("url", "a/b").tag("f1"), Slice("url", "a/ci95_low").tag("f1")
        ('f1/url=a/b', 'f1/url=a/ci95_low/')
        """
        tag = f"{metric}/{self}".encode(errors="backslashreplace").decode()
        return f"{tag}/" if _READS_AS_SUFFIX.search(tag) else tag


def without_slice(tag: str) -> str:
    """The metric in a tag, as far as its spelling tells.

    >>> without_slice("bleu/zh/topic=loss/gain"), without_slice("bleu/zh")
    ('bleu/zh', 'bleu/zh')
    """
    return _SLICE.sub("", tag)


def split_slices(
    estimates: Mapping[str, Estimate],
) -> tuple[dict[str, Estimate], dict[str, dict[str, Estimate]]]:
    """Returns those of all examples, and each slice's. Only a slice has a count, unlike a label.

    >>> whole, slices = split_slices(from_tags({"f1/<=5": 7, "f1/<=5/a=b": 6, "examples/a=b": 9}))
    >>> list(whole), list(slices["a=b"])
    (['f1/<=5'], ['f1/<=5', 'examples'])
    """
    counts = [tag for tag in estimates if tag.startswith(f"{EXAMPLES}/") and "=" in tag]
    slices: dict[str, dict[str, Estimate]] = {tag.partition("/")[2]: {} for tag in counts}
    whole = {}
    for tag, estimate in estimates.items():
        splits = ((tag[: slash.start()], tag[slash.end() :]) for slash in re.finditer("/", tag))
        for metric, rest in splits:
            if rest in slices:
                slices[rest][metric] = estimate
                break
        else:
            whole[tag] = estimate
    return whole, slices


def to_tags(estimates: Mapping[str, Estimate]) -> dict[str, float]:
    """Spells estimates as they are logged.

    >>> to_tags({"f1": Estimate(80, Interval(70, 88)), "count": Estimate(3)})
    {'f1': 80, 'f1/ci95_low': 70, 'f1/ci95_high': 88, 'count': 3}
    """
    values = {}
    for tag, estimate in estimates.items():
        values[tag] = estimate.value
        if estimate.interval is not None:
            values[tag + _LOW], values[tag + _HIGH] = estimate.interval
    return values


def from_tags(values: Mapping[str, Any]) -> dict[str, Estimate]:
    """The reverse of `to_tags`. An end without its value or its other end is a plain value.

    The coverage is no estimate, and is left out.
    """
    estimates = {
        tag: Estimate(value) for tag, value in values.items() if tag not in (_EVALUATED, _AVAILABLE)
    }
    for tag, value in values.items():
        low, high = tag + _LOW, tag + _HIGH
        if low in values and high in values and not tag.endswith((_LOW, _HIGH)):
            interval = Interval(values[low], values[high])
            # NaN equals only the same object, which the default is.
            estimates[tag] = Estimate(value, interval if interval.is_defined else Interval())
            del estimates[low], estimates[high]
    return estimates


def from_tags_with_errors(values: Mapping[str, Any]) -> dict[str, Estimate]:
    """Also takes in `x/stderr`, of `x` or of the `x/value` of `with_error`.

    It gives the interval where none was logged. An error of 0 would claim certainty: it gives none.

    >>> from_tags_with_errors({"x": 0, "x/stderr": 1})
    {'x': Estimate(value=0, low=-1.959963984540054, high=1.959963984540054, examples=None)}
    """
    estimates = from_tags(values)
    for tag, estimate in list(estimates.items()):
        error = estimates.pop(tag.removesuffix("/value") + _ERROR, None)
        if error is not None and estimate.interval is None:
            value, reach = estimate.value, NORMAL * error.value
            ends = value - reach, value + reach
            estimates[tag] = Estimate(value, Interval(*ends) if reach > 0 else Interval())
    return estimates
