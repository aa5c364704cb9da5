"""The form of a prediction: the answer that EXTRACT finds in it, and whether it is JSON."""

import itertools
import json
import re
from typing import Any

from t5x_metrics._src.scoring.text_metric import SAMPLES, Invalid, Row, Target, TextMetric, mean

_DEEPEST = 200  # Python's own limit would depend on the caller's stack.
_TEXT_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"?|([][{}])', re.DOTALL)

NO_MATCH = Invalid(
    tag="invalid_extractions",
    warning="%d prediction(s) have no match of EXTRACT%s. Each counts as wrong.",
    row_statistics=lambda row: [row["matched"]],
    find=lambda matched, labels: matched[:, 0] == 0,
    needs="matched",
)


def _is_json(text: str) -> bool:
    """By the standard, which has no NaN.

    >>> _is_json('{"a": [1, "]"]}'), _is_json("[NaN]"), _is_json("[" * 999 + "]" * 999)
    (True, False, False)
    """
    steps = (1 if each in "[{" else -1 for each in _TEXT_OR_BRACKET.findall(text) if each)
    if max(itertools.accumulate(steps), default=0) > _DEEPEST:
        return False
    try:  # `int` refuses NaN and Infinity, and would refuse a number of many digits too.
        json.loads(text, parse_constant=int, parse_int=str)
    except ValueError:
        return False
    return True


JSON_VALID = TextMetric(
    needs="prediction",
    row_statistics=lambda row: [100 * _is_json(row["prediction"])],
    reducer=mean,
    higher_is_better=True,
    is_proportion=True,
    needs_target=False,
)


class Extractor:
    """Takes a pattern's last match: the first of its groups that took part, or else all of it.

    Without a pattern it changes nothing.

    >>> Extractor("A: (.*)")({"target": "2 + 2 = 4. A: 4", "prediction": "A: 5\\nNo, A: 4"})
    {'target': '4', 'prediction': '4', 'output': 'A: 5\\nNo, A: 4', 'matched': True}
    """

    def __init__(self, pattern: str | None) -> None:
        self.pattern = pattern
        try:
            self._pattern = None if pattern is None else re.compile(pattern)
        except (re.error, TypeError) as error:
            raise ValueError(
                f"EXTRACT must be a regular expression such as 'Answer: (.*)', not {pattern!r}: "
                f"{error}."
            ) from None

    def __call__(self, row: Row) -> dict[str, Any]:
        """The row as it is scored. `output` keeps the whole prediction."""
        extracted = dict(row)
        if self._pattern is None:
            return extracted
        if "target" in row:
            extracted["target"] = self.target(row["target"])
        if SAMPLES in row:
            extracted[SAMPLES] = [self(sample) for sample in row[SAMPLES]]
        if "prediction" in row:
            answer = self._last_match(row["prediction"])
            extracted.setdefault("output", row["prediction"])
            extracted["prediction"] = answer or ""
            extracted["matched"] = answer is not None
        return extracted

    def target(self, target: Target) -> Target:
        """A target that has no match is the answer itself."""
        if not isinstance(target, str):
            return [self._answer_in(reference) for reference in target]
        return self._answer_in(target)

    def _answer_in(self, target: str) -> str:
        answer = self._last_match(target)
        return target if answer is None else answer

    def _last_match(self, text: str) -> str | None:
        # A pattern such as `\d*` also matches the nothing at the text's end.
        matches = [m for m in self._pattern.finditer(text) if m[0]] if self._pattern else []
        if not matches:
            return None
        groups = [group for group in matches[-1].groups() if group is not None]
        return (groups[0] if groups else matches[-1][0]).strip()
