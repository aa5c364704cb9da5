import numpy as np
import pytest
import sacrebleu
import scipy.stats
from sacrebleu.significance import PairedTest

from t5x_metrics._src.scoring import bootstrap, table
from tests.text import simulation
from tests.text.rows import rows_of


@pytest.mark.slow
def test_intervals_hold_the_truth_95_times_in_100():
    held, given = simulation.coverage("accuracy", simulation.labels, 100, trials=200)
    assert given == 1
    assert 0.91 <= held <= 0.98


def test_a_means_interval_is_students_and_is_seeded():
    values = np.random.default_rng(0).normal(size=500)
    found = bootstrap.interval(bootstrap.mean_of(values), 500)
    expected = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    assert found == pytest.approx(expected, abs=0.2 * scipy.stats.sem(values))
    assert found == bootstrap.interval(bootstrap.mean_of(values), 500)


def test_a_differences_interval_is_the_paired_one():
    rng = np.random.default_rng(0)
    a = rng.normal(0, 10, 300)
    b = a + rng.normal(1, 1, 300)
    found = bootstrap.paired_interval(bootstrap.mean_of([*a, *b]), 300)
    expected = scipy.stats.ttest_rel(b, a).confidence_interval()
    assert found == pytest.approx(expected, abs=0.2 * scipy.stats.sem(b - a))


@pytest.mark.parametrize(("only_a", "only_b"), [(0, 0), (0, 3), (7, 17), (17, 7)])
def test_the_p_value_of_accuracy_is_mcnemars_exact_one(only_a, only_b):
    pairs = np.array([(1, 0)] * only_a + [(0, 1)] * only_b + [(1, 1), (0, 0)] * 11)
    found = bootstrap.paired_p_value(bootstrap.mean_of(100 * pairs.T.ravel()), len(pairs))
    expected = scipy.stats.binomtest(only_a, only_a + only_b).pvalue if only_b else 1
    assert found == pytest.approx(expected, abs=0.01)


def test_bleu_against_sacrebleus_paired_tests():
    targets, a, b = simulation.sentences(np.random.default_rng(3), 200)

    def theirs(kind):
        metrics = {"BLEU": sacrebleu.BLEU(tokenize="intl", references=[targets])}
        return PairedTest([("a", a), ("b", b)], metrics, None, kind, n_jobs=1)()[1]["BLEU"][1]

    bleu = table.find("bleu").measure
    p_value = bootstrap.paired_p_value(bleu(targets * 2, a + b), 200)
    assert 0.01 < p_value < 0.9
    assert p_value == pytest.approx(theirs("ar").p_value, abs=0.02)
    low, high = bootstrap.interval(bleu(targets, b), 200)
    assert (high - low) / 2 == pytest.approx(theirs("bs").ci, rel=0.1)


@pytest.mark.parametrize(
    ("name", "targets", "predictions", "has_one"),
    [
        ("accuracy", "a" * 50, "a" * 50, False),
        ("accuracy", "a", "b", False),
        ("log_likelihood", "a" * 7, [-0.1] * 7, False),  # Only rounding varies.
        ("log_likelihood", "abc", [-1, -2, -np.inf], False),
        ("pearson", "12345678", "11111112", False),  # A third of the resamples are constant.
        ("pearson", "12345678", "11112222", True),  # One in 128 is.
    ],
)
def test_no_interval_where_it_would_mislead(name, targets, predictions, has_one):
    found = bootstrap.interval(
        table.find(name).measure(rows_of(targets, predictions)), len(targets)
    )
    assert np.isfinite(found).tolist() == [has_one] * 2
