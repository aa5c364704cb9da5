"""Intervals of one system, against SciPy, sacreBLEU, textbook formulas and simulation."""

import functools

import numpy as np
import pytest
import sacrebleu
import scipy.stats

from benchmarks import intervals as simulation
from benchmarks import made_up
from t5x_metrics._src.scoring import table
from t5x_metrics._src.scoring.estimates import from_tags
from t5x_metrics._src.scoring.intervals import proportion_interval
from t5x_metrics._src.scoring.resampling import Clusters, jackknife
from t5x_metrics._src.scoring.scorer import Scorer
from tests.text.rows import log_likelihood_interval, rows_of


def estimates(metrics, rows, **grouping):
    summary = Scorer(metrics, **grouping).score(rows)
    return from_tags({tag: scalar.value for tag, scalar in summary.items()})


def scored(scores, clusters=None):
    clusters = range(len(scores)) if clusters is None else np.asarray(clusters).tolist()
    pairs = zip(scores, clusters, strict=True)
    return [{"target": "", "score": score, "columns": {"c": c}} for score, c in pairs]


@pytest.mark.parametrize(("right", "size"), [(0, 1), (0, 20), (20, 20), (7, 20), (742, 1319)])
def test_an_accuracys_interval_is_wilsons(right, size):
    rows = rows_of("a" * size, "a" * right + "b" * (size - right))
    expected = np.array(scipy.stats.binomtest(right, size).proportion_ci(method="wilson"))
    if size == 1:  # One wrong answer is very few cases.
        expected[1] = 0.975
    assert estimates("accuracy", rows)["accuracy"].interval == pytest.approx(tuple(100 * expected))


def test_a_side_with_few_cases_is_clopper_and_pearsons():
    test = scipy.stats.binomtest(2, 100)
    expected = test.proportion_ci(method="exact").low, test.proportion_ci(method="wilson").high
    assert proportion_interval(0.02, 100) == pytest.approx(expected)


@pytest.mark.parametrize("size", [5, 20, 100])
def test_a_proportions_interval_holds_at_every_rate(size):
    by_rate = simulation.exact_coverage(size, np.linspace(0, 1, 201))
    assert 93 <= by_rate[40:161].mean() <= 97
    assert by_rate[[0, 1, 2, -3, -2, -1]].min() >= 95
    assert by_rate.min() > 91  # Counts are whole, so single rates dip.


@pytest.mark.parametrize("size", [2, 20, 500])
def test_a_log_likelihoods_interval_is_students_on_a_log_scale(size):
    scores = -np.random.default_rng(0).exponential(3, size)
    found = estimates(["log_likelihood", "example_perplexity"], scored(scores))
    expected = log_likelihood_interval(scores)
    assert found["log_likelihood"].interval == pytest.approx(expected)
    assert np.log(found["example_perplexity"].interval[::-1]) == pytest.approx(-np.array(expected))


def test_even_clusters_give_students_interval_of_their_means():
    rng = np.random.default_rng(0)
    scores = rng.normal(-1000, 3, (8, 1)) + rng.normal(0, 1, (8, 5))  # Far from the bound, 0.
    rows = scored(scores.T.ravel(), np.tile(np.arange(8), 5))
    found = estimates("log_likelihood", rows, cluster_by="c")["log_likelihood"]
    expected = scipy.stats.ttest_1samp(scores.mean(axis=1), 0).confidence_interval()
    assert found.interval == pytest.approx(expected, abs=0.01)


def test_uneven_clusters_have_bell_and_mccaffreys_degrees_of_freedom():
    ids = np.repeat(np.arange(5), [1, 2, 4, 8, 15])
    residual_maker = np.eye(30) - 1 / 30
    sums = [residual_maker @ (ids == i) / np.sqrt(1 - np.mean(ids == i)) for i in range(5)]
    eigenvalues = np.linalg.eigvalsh(np.inner(sums, sums))
    expected = eigenvalues.sum() ** 2 / (eigenvalues**2).sum()
    assert Clusters(ids).degrees_of_freedom() == pytest.approx(expected)


def test_a_means_shortcut_equals_leaving_each_cluster_out():
    rng = np.random.default_rng(0)
    mean, clusters = (
        table.find("squad_f1").reducer(rng.random((50, 1))),
        Clusters(rng.poisson(3, 50)),
    )
    by_calls = jackknife(lambda counts: mean(counts), clusters)
    assert jackknife(mean, clusters).moves == pytest.approx(by_calls.moves)


def test_copies_in_one_cluster_add_no_certainty():
    targets, predictions, _ = made_up.labels(np.random.default_rng(0), 600)
    rows = [row | {"columns": {"c": i}} for i, row in enumerate(rows_of(targets, predictions))]
    once = estimates(["accuracy", "f1"], rows)
    copied = estimates(["accuracy", "f1"], rows * 4, cluster_by="c")
    for name in ("accuracy", "f1"):
        assert np.ptp(copied[name].interval) == pytest.approx(np.ptp(once[name].interval), rel=0.1)


def test_bleus_interval_is_as_wide_as_sacrebleus():
    targets, _, outputs = made_up.sentences(np.random.default_rng(3), 200)
    theirs = sacrebleu.BLEU(tokenize="intl").corpus_score(outputs, [targets], n_bootstrap=1000)
    half = float(theirs.format(width=4).partition("± ")[2].partition(")")[0])
    interval = estimates("bleu", rows_of(targets, outputs))["bleu"].interval
    assert np.ptp(interval) / 2 == pytest.approx(half, rel=0.1)


@pytest.mark.parametrize(
    ("name", "rows", "has_one"),
    [
        ("squad_f1", rows_of("x" * 50, "x" * 50), True),  # It has bounds.
        ("f1", rows_of("ab" * 25, "ab" * 25), False),
        ("log_likelihood", scored([-0.1] * 7), False),  # Only rounding varies.
        ("log_likelihood", scored([-1, -2, -np.inf]), False),
        ("log_likelihood", scored([-1]), False),
        ("pearson", rows_of("12345678", "11111112"), False),  # It rests on one example.
        ("pearson", rows_of("12345678", "11112222"), True),
    ],
)
def test_no_interval_where_it_would_mislead(name, rows, has_one):
    assert np.isfinite(estimates(name, rows)[name].interval).tolist() == [has_one] * 2


@pytest.mark.slow
@pytest.mark.parametrize("sizes", ["50 clusters of 5", "30 clusters of 1 to 55"])
def test_clustered_intervals_hold_the_truth(sizes):
    world = simulation.World(simulation.SIZES[sizes])
    assert 93 <= simulation.accuracy_coverage(world, 80, trials=1000) <= 97
    assert simulation.accuracy_coverage(world, 99, trials=300) >= 95


@pytest.mark.slow
def test_the_interval_of_f1_holds_with_many_rare_labels():
    make = functools.partial(made_up.labels, classes=77)
    assert 93 <= simulation.metric_coverage("f1", make, 200, 400) <= 97


@pytest.mark.slow
@pytest.mark.parametrize(("size", "most_copies"), [(20, 1), (40, 5)])
def test_the_interval_of_skewed_scores_holds_on_few_of_them(size, most_copies):
    held = simulation.metric_coverage("perplexity", made_up.scores, size, 2000, most_copies)
    assert 93 <= held <= 97


@pytest.mark.parametrize("clusters", [3, 7])
def test_an_own_functions_interval_stays_within_what_it_can_return(clusters):
    def right(targets, scores):
        return {"right": scores.mean()}

    right.intervals = True
    rows = scored([0] + [1] * 20, np.arange(21) % clusters)
    interval = estimates([right], rows, cluster_by="c")["right"].interval
    assert 0 < interval.low < interval.high <= 1 if clusters > 5 else not interval.is_defined


def test_an_own_function_may_change_its_arguments():
    def doubled(targets, scores):
        scores *= 2
        return {"doubled": scores.mean()}

    found = estimates([doubled], scored([1.0, 3.0] * 4, [0, 1] * 4), slice_by="c")
    assert [found[f"doubled{part}"].value for part in ("", "/c=0", "/c=1")] == [4, 2, 6]
