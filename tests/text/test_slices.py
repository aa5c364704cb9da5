import numpy as np
import pytest
import scipy.stats
from sklearn import metrics as sklearn

from benchmarks import made_up
from t5x_metrics._src.scoring import grouping
from t5x_metrics._src.scoring.estimates import Estimate, without_slice
from t5x_metrics._src.scoring.scorer import Scorer
from tests.text.rows import rows_of
from tests.text.test_intervals import estimates

TARGETS, PREDICTIONS, _ = np.array(made_up.labels(np.random.default_rng(0), 120, right=0.6))
TOPICS = np.random.default_rng(1).choice(["law", "a=b/c", ""], 120)
ROWS = [
    row | {"columns": {"topic": str(TOPICS[i]), "level": 9 + i % 2, "passage": i // 4}}
    for i, row in enumerate(rows_of(TARGETS.tolist(), PREDICTIONS.tolist()))
]


def exact(targets, predictions):
    return {"exact": 100 * np.mean(np.array(targets) == np.array(predictions))}


exact.intervals = True


def test_each_slice_has_its_metrics_interval_and_count():
    found = estimates(["accuracy", "f1"], ROWS, slice_by=["topic", "level"])
    for topic in set(TOPICS):
        targets, predictions = TARGETS[topic == TOPICS], PREDICTIONS[topic == TOPICS]
        f1 = sklearn.f1_score(targets, predictions, labels=np.unique(targets), average="macro")
        assert found[f"f1/topic={topic}"].value == pytest.approx(100 * f1)
        assert found[f"examples/topic={topic}"] == Estimate(len(targets), interval=None)
        test = scipy.stats.binomtest(sum(targets == predictions), len(targets))
        wilson = [100 * end for end in test.proportion_ci(method="wilson")]
        assert list(found[f"accuracy/topic={topic}"].interval) == pytest.approx(wilson)
    assert [tag for tag in found if tag.startswith("f1/level")] == ["f1/level=9", "f1/level=10"]
    assert estimates(["accuracy", "f1"], ROWS).items() <= found.items()


def test_a_slice_is_clustered_as_it_would_be_alone():
    found = estimates("accuracy", ROWS, slice_by="topic", cluster_by="passage")
    law = [row for row in ROWS if row["columns"]["topic"] == "law"]
    alone = estimates("accuracy", law, cluster_by="passage")
    assert (
        found["accuracy/topic=law"] == alone["accuracy"] != estimates("accuracy", law)["accuracy"]
    )


def test_an_own_function_is_sliced_and_clustered():
    found = estimates(["accuracy", exact], ROWS * 4, slice_by="level", cluster_by="passage")
    for suffix in ("", "/level=9"):
        ours, own = found[f"accuracy{suffix}"], found[f"exact{suffix}"]
        assert own.value == pytest.approx(ours.value)
        assert np.ptp(own.interval) == pytest.approx(np.ptp(ours.interval), rel=0.15)


def test_a_value_is_never_read_as_part_of_the_tag():
    values = ["a", "a/ci95_low", "a/ci95_high", "a/stderr", "loss", "\ud800"]
    rows = [ROWS[0] | {"columns": {"c": value}} for value in values]
    tags = [tag for tag in estimates("accuracy", rows, slice_by="c") if tag.startswith("accuracy/")]
    assert len(tags) == len(values)
    assert {without_slice(tag) for tag in tags} == {"accuracy"}
    assert "".join(tags).encode()


def test_of_too_many_values_the_commonest_get_a_slice(monkeypatch, caplog):
    monkeypatch.setattr(grouping, "_MOST_SLICES", 1)
    found = estimates("accuracy", [*ROWS, ROWS[1]], slice_by="level")
    assert list(found) == ["accuracy", "accuracy/level=10", "examples/level=10"]
    assert "'level' has 2 values" in caplog.text


def test_mistakes():
    with pytest.raises(ValueError, match=r"CLUSTER_BY names the column 'x'.*It has: 'topic'"):
        Scorer("accuracy", cluster_by="x").score(ROWS)
    with pytest.raises(ValueError, match="SLICE_BY must be a list of column names"):
        Scorer("accuracy", slice_by=[1])
