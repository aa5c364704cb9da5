"""How often `compare --fail-if-worse` fails equal systems over 20 metrics, and finds a true drop.

Each trial writes two folders and calls `reports.compare`. `python -m benchmarks.gate 200` makes 200
trials of each case. All draws are seeded.
"""

import dataclasses
import json
import pathlib
import sys
import tempfile
from collections.abc import Sequence

import numpy as np
import scipy.special

from t5x_metrics import reports
from t5x_metrics._src.scoring import stored
from t5x_metrics._src.scoring.grouping import Grouping

METRICS = 20
TRIALS = 1000
_RIGHT = 0.7  # The share of right answers.
# From a standard normal variable, and a drop in the metric, to an example's value.
KINDS = {
    "right or wrong": lambda z, drop: 1.0 * (z < scipy.special.ndtri(_RIGHT - drop)),
    "normal": lambda z, drop: z - drop,
    "log-normal": lambda z, drop: np.exp(z) - drop,
    "a grade of 1 to 5": lambda z, drop: np.clip(np.round(4 + z), 1, 5) - drop,
}


@dataclasses.dataclass
class Case:
    """The metrics take the kinds in turn, and every other four are better lower.

    Attributes:
      sizes: of the clusters.
      correlation: between any two metrics, of each normal term.
    """

    sizes: Sequence[int]
    correlation: float = 0.0
    kinds: Sequence[str] = tuple(KINDS)

    def write(self, rng, folders, drop):
        """Two systems that are equal, but for the second's `drop` on the first metric."""
        ids = np.repeat(np.arange(len(self.sizes)), self.sizes)
        is_clustered = len(ids) > len(self.sizes)

        def normal(rows):
            common, own = rng.normal(size=(rows, 1)), rng.normal(size=(rows, METRICS))
            return np.sqrt(self.correlation) * common + np.sqrt(1 - self.correlation) * own

        def term():
            own = normal(len(ids))
            return 0.8 * own + 0.6 * normal(len(self.sizes))[ids] if is_clustered else own

        ease = term()
        for folder, own_drop in zip(folders, [0, drop], strict=True):
            columns, declared = {}, {}
            for number, z in enumerate((0.8 * ease + 0.6 * term()).T):
                values = KINDS[self.kinds[number % len(self.kinds)]](z, 0 if number else own_drop)
                columns[f"m{number}"] = values.tolist()
                declared[f"m{number}"] = stored.Stored(better=["higher", "lower"][number // 4 % 2])
            grouping = Grouping(cluster_by="passage" if is_clustered else None)
            _write(folder, ids.tolist(), columns, stored.to_fields(declared) | grouping.to_fields())


def _write(folder, passages, columns, fields):
    rows = (
        {
            "record_digest": str(number),
            "columns": {"passage": passage},
            "metrics": {tag: values[number] for tag, values in columns.items()},
        }
        for number, passage in enumerate(passages)
    )
    means = {tag: sum(values) / len(values) for tag, values in columns.items()}
    logs = folder / "inference_eval"
    logs.mkdir(parents=True, exist_ok=True)
    (logs / "dev-000000.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    (logs / "dev-metrics.jsonl").write_text(json.dumps({"step": 0, **means, **fields}) + "\n")


def simulate(case, trials, drop=0.0):
    """In percent, how often the gate fails and some plain p would, and the median `could_hide`."""
    rng, failed, plain, hidden = np.random.default_rng(0), [], [], []
    with tempfile.TemporaryDirectory() as root:
        folders = [pathlib.Path(root, name) for name in "ab"]
        for _ in range(trials):
            case.write(rng, folders, drop)
            try:
                comparison = reports.compare(*folders, fail_if_worse=True)
            except reports.WorseError as error:
                comparison = error.comparison
            results = comparison["results"]
            adverse = [x for x in results if (x["difference"] < 0) == (x["better"] == "higher")]
            failed.append(not comparison["gate"]["passed"])
            plain.append(any(each["p_value"] < 0.05 for each in adverse))
            hidden.append(results[0]["could_hide"])
    return 100 * np.mean(failed), 100 * np.mean(plain), float(np.median(hidden))


CASES = {
    "12 examples": Case([1] * 12),
    "30 examples": Case([1] * 30),
    "200 examples": Case([1] * 200),
    "200, correlated at 0.9": Case([1] * 200, 0.9),
    "200, all normal": Case([1] * 200, kinds=["normal"]),
    "12 clusters of 5": Case([5] * 12),
    "40 clusters of 1 to 8": Case([1, 2, 3, 6, 8] * 8),
}


def main(trials=TRIALS):
    titles = ["fails", "by plain p", "could hide", "finds that", "finds half"]
    print(f"{'percent of trials':26}" + "".join(f"{title:>12}" for title in titles))
    for title, case in CASES.items():
        *rates, hidden = simulate(case, trials)
        cells = [*(f"{rate:.1f}" for rate in rates), f"{hidden:.3f}"]
        if hidden < _RIGHT and not case.correlation:
            cells += [f"{simulate(case, trials // 5, x)[0]:.0f}" for x in (hidden, hidden / 2)]
        print(f"{title:26}" + "".join(f"{cell:>12}" for cell in cells), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
