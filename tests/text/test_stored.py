"""Values that rows hold, against lm-eval's own aggregations."""

import json

import numpy as np
import pytest

from t5x_metrics._src.scoring import stored, table
from t5x_metrics._src.scoring.scorer import Scorer
from tests.tiny_text import pairs

RNG = np.random.default_rng(0)
LOSSES = list(zip((-RNG.random(30) * 9).tolist(), RNG.integers(1, 9, 30).tolist(), strict=True))
TEXTS = [(text, f"{text[4:]} {more}") for text, more in pairs(30)]
ITEMS = {
    "mean": RNG.normal(size=30).tolist(),
    "perplexity": [loss for loss, _ in LOSSES],
    "brier_score": [(n % 3, RNG.dirichlet([1, 1, 1]).tolist()) for n in range(30)],
    "f1": RNG.integers(2, size=(30, 2)).tolist(),
    "matthews_corrcoef": RNG.integers(3, size=(30, 2)).tolist(),
    **dict.fromkeys(["weighted_perplexity", "bits_per_byte"], LOSSES),
    **dict.fromkeys(["bleu", "chrf", "chrf++", "ter"], TEXTS),
}


@pytest.mark.parametrize("name", ITEMS)
def test_an_aggregation_equals_lm_evals_and_is_found_again_from_the_folder(name):
    pytest.importorskip("lm_eval.api.metrics", reason="The extra `benchmarks` is not installed")
    from lm_eval.api.registry import get_aggregation

    rows = [{"metrics": {"own": item}} for item in ITEMS[name]]
    scorer = Scorer((), stored={"own": stored.Stored(name, "lower")})
    found = {tag: x.value for tag, x in scorer.score(rows).items()}
    assert found["own"] == pytest.approx(get_aggregation(name)(ITEMS[name]))
    assert found["own/ci95_low"] < found["own"] < found["own/ci95_high"]
    declared = stored.from_fields(json.loads(json.dumps(scorer.to_fields())))
    assert table.find("own", declared).measure(rows)(np.ones(30)) == found["own"]
    assert table.direction("own", declared) == "lower"
