"""Differences of two systems, against SciPy, sacreBLEU and simulation."""

import itertools

import numpy as np
import pytest
import sacrebleu
import scipy.stats
from sacrebleu.significance import PairedTest

from benchmarks import intervals as simulation
from benchmarks import made_up
from t5x_metrics._src.scoring import paired, table
from t5x_metrics._src.scoring.resampling import Clusters
from tests.text.rows import rows_of


def difference(a, b, name="log_likelihood", clusters=None):
    """Takes a value for each example, or for each seed and example."""
    a, b = (list(np.atleast_2d(side).astype(float)[..., None]) for side in (a, b))
    keys = np.arange(len(a[0])) if clusters is None else clusters
    return paired.difference(table.find(name), a, b, Clusters(keys))


def test_a_mean_gets_the_paired_t_interval_and_that_tests_power():
    rng = np.random.default_rng(0)
    a = rng.normal(0, 10, 300)
    b = a + rng.normal(0.1, 1, 300)
    found, expected = difference(a, b), scipy.stats.ttest_rel(b, a)
    assert found.interval == pytest.approx(expected.confidence_interval())
    assert found.p_value == pytest.approx(expected.pvalue)
    shifted = scipy.stats.nct(299, found.detectable / scipy.stats.sem(b - a))
    assert shifted.sf(scipy.stats.t(299).ppf(0.975)) == pytest.approx(0.8, abs=0.002)


@pytest.mark.parametrize(("only_a", "only_b"), [(0, 0), (0, 3), (7, 17), (17, 7)])
def test_the_p_value_of_accuracy_is_mcnemars_exact_one(only_a, only_b):
    a, b = 100 * np.transpose([(1, 0)] * only_a + [(0, 1)] * only_b + [(1, 1), (0, 0)] * 11)
    found = difference(a, b, "accuracy")
    expected = scipy.stats.binomtest(only_a, only_a + only_b).pvalue if only_b else 1
    assert found.p_value == pytest.approx(expected)
    assert found.interval.has_width


def test_the_interval_of_accuracy_is_dirichlets():
    a, b = 100 * np.transpose([(1, 0)] * 4 + [(0, 1)] * 15 + [(1, 1)] * 31)
    rng = np.random.default_rng(0)
    worse, better = (rng.dirichlet(x, 200_000) @ [100, -100, 0] for x in ([15, 5, 31], [16, 4, 31]))
    expected = np.quantile(worse, 0.025), np.quantile(better, 0.975)
    assert difference(a, b, "accuracy").interval == pytest.approx(expected, abs=0.15)
    unseen = 100 * scipy.stats.binomtest(0, 50).proportion_ci().high
    assert difference(a, a, "accuracy").interval == pytest.approx((-unseen, unseen))


def assert_agreement(found):
    low, high = found.interval
    assert (found.p_value < 0.05) == (low > 0 or high < 0), found


def test_an_accuracys_interval_agrees_with_its_test_on_every_count():
    for gains, losses in itertools.product(range(13), range(4)):
        for ties in {0 if gains else 1, 30}:
            a, b = 100 * np.transpose([(0, 1)] * gains + [(1, 0)] * losses + [(0, 0)] * ties)
            assert_agreement(difference(a, b, "accuracy"))


@pytest.mark.parametrize(
    ("name", "make"),
    [
        *[(name, made_up.labels) for name in ("accuracy", "f1", "matthews")],
        ("spearman", made_up.numbers),
        *[(name, made_up.sentences) for name in ("squad_f1", "bleu", "wer")],
        *[(name, made_up.scores) for name in ("log_likelihood", "perplexity")],
        ("example_perplexity", made_up.long_tailed_scores),
    ],
)
def test_an_interval_leaves_out_0_just_when_its_test_is_significant(name, make):
    """B goes from A's outputs to much better ones, a row at a time."""
    metric, (targets, own, _) = table.find(name), make(np.random.default_rng(0), 36)
    best = own / 3 if metric.needs == "score" else targets
    rows = (
        [
            {"target": t, metric.needs: o, "scored_tokens": 4}
            for t, o in zip(targets, x, strict=True)
        ]
        for x in (own, best)
    )
    a, better = (np.array([*map(metric.row_statistics, x)], float) for x in rows)
    verdicts = set()
    for changed, size, seeds in itertools.product([1, 4, 7, 12, 20, 36], [1, 3], [1, 2]):
        b = [np.concatenate([better[: changed - i], a[changed - i :]]) for i in range(seeds)]
        found = paired.difference(metric, [a], b, Clusters(np.arange(36) // size))
        assert_agreement(found)
        verdicts.add(found.p_value < 0.05)
    assert verdicts == {False, True}


def test_perplexities_are_tested_by_their_losses():
    rng = np.random.default_rng(0)
    a = -rng.exponential(4, 48)
    b = a * rng.normal(0.92, 0.15, 48)
    metric = table.find("example_perplexity")
    sides = ([np.stack([scores, np.ones(48)], 1)] for scores in (a, b))
    found = paired.difference(metric, *sides, Clusters(np.arange(48)))
    assert 0.01 < found.p_value < 0.05
    assert found.p_value == pytest.approx(scipy.stats.ttest_rel(a, b).pvalue)
    assert found.interval.low < np.exp(-b.mean()) - np.exp(-a.mean()) < found.interval.high < 0


@pytest.mark.parametrize("size", [2, 5])
def test_fewer_than_six_examples_show_nothing(size):
    found = difference(np.zeros(size), np.linspace(1, 1.001, size))
    assert (found.p_value, found.interval.is_defined) == (2 / 2**size, False)


def test_a_clear_difference_has_no_floor_and_errs_on_the_safe_side():
    gains = np.repeat([-1, 1], [10, 60]) + np.linspace(0, 1e-6, 70)  # Too uneven to be counted.
    found = difference(np.zeros(70), gains)
    assert scipy.stats.binomtest(10, 70).pvalue < found.p_value < 1e-7


def test_the_p_value_of_clusters_is_near_that_of_swapping_them_whole():
    rng = np.random.default_rng(0)
    gains = rng.normal(0.5, 1, (9, 1)) + rng.normal(0, 0.1, (9, 6))
    found = difference(np.zeros(54), gains.ravel(), clusters=np.arange(54) // 6)
    exact = scipy.stats.permutation_test([gains.sum(axis=1)], np.sum, permutation_type="samples")
    assert found.p_value == pytest.approx(exact.pvalue, abs=0.01)


@pytest.mark.slow
def test_bleus_p_value_is_sacrebleus():
    targets, *outputs = made_up.sentences(np.random.default_rng(3), 200)
    metrics = {"BLEU": sacrebleu.BLEU(tokenize="intl", references=[targets])}
    test = PairedTest(list(zip("ab", outputs, strict=True)), metrics, None, "ar", n_jobs=1)
    bleu = table.find("bleu")
    a, b = (np.array([*map(bleu.row_statistics, rows_of(targets, x))], float) for x in outputs)
    p_value = paired.difference(bleu, [a], [b], Clusters(np.arange(200))).p_value
    assert 0.01 < p_value < 0.9
    assert p_value == pytest.approx(test()[1]["BLEU"][1].p_value, abs=0.02)


def test_where_only_seeds_vary_the_test_is_welchs():
    a, b = np.array([1.0, 2.0, 4.0]), np.array([5.0, 5.5, 7.0, 6.0])
    ease = np.random.default_rng(0).normal(size=50)
    found = difference(a[:, None] + ease, b[:, None] + ease)
    expected = scipy.stats.ttest_ind(b, a, equal_var=False)
    assert found.interval == pytest.approx(expected.confidence_interval())
    assert found.p_value == pytest.approx(expected.pvalue)


def test_where_seeds_agree_the_test_is_the_paired_t():
    a, b = np.random.default_rng(0).normal(size=(2, 50))
    assert difference([a, a], [b, b]).p_value == pytest.approx(scipy.stats.ttest_rel(a, b).pvalue)


def test_holm_rejects_what_stepping_down_does():
    p_values = np.random.default_rng(0).random(12) ** 4
    adjusted = np.array(paired.holm(p_values))
    for level in (0.001, 0.05, 0.5):
        left = sorted(p_values)
        while left[0] <= level / len(left):
            left.pop(0)
        assert sorted(p_values[adjusted > level]) == left


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "seeds", "seed_spread"),
    [("30 clusters of 1 to 55", (1, 1), 0), ("50 clusters of 5", (3, 3), 0.15)],
)
def test_equal_systems_seldom_differ(sizes, seeds, seed_spread):
    world = simulation.World(simulation.SIZES[sizes], seed_spread)
    found = simulation.differences(world, 0, 1500, seeds)
    assert 2 <= simulation.share_significant(found) <= 6


@pytest.mark.slow
@pytest.mark.parametrize(("seeds", "most"), [((5, 5), 97), ((3, 3), 98)])
def test_the_interval_with_seeds_holds_the_difference(seeds, most):
    """The aim is 93 to 97%. Three seeds a side miss it on the safe side, with 97.5%."""
    world = simulation.World(simulation.SIZES["50 clusters of 5"], 0.15)
    found = [each.interval for each in simulation.differences(world, 5, 1500, seeds)]
    assert 93 <= simulation.share_holding(found, 5) <= most


@pytest.mark.slow
def test_the_detectable_difference_is_found_four_times_in_five_with_seeds():
    world = simulation.World([1] * 1000, seed_spread=0.1)
    equal = simulation.differences(world, 0, 300, (3, 3))
    detectable = np.median([each.detectable for each in equal])
    found = simulation.differences(world, detectable, 500, (3, 3))
    assert simulation.share_significant(found) == pytest.approx(80, abs=5)
