"""AUROC and average precision on scores that fixed bins get wrong."""

import functools

import jax
import numpy as np
import pytest
import scipy.special
import sklearn.metrics as sk

import t5x_metrics as tm

pytestmark = pytest.mark.slow
REFERENCES = {"auroc": sk.roc_auc_score, "average_precision": sk.average_precision_score}
Coarse = tm.BinaryClassification.with_bins(32)
LOGITS = {
    "1e-6": lambda x: 1e-6 * x,
    "1e6": lambda x: 1e6 * x,
    "20 ± 0.5": lambda x: 20 + 0.5 * x,
    "all scales at once": lambda x: np.sign(x) * 10 ** (3 * np.abs(x) - 6),
    "outliers": lambda x: np.where(x < -3, -1e9, np.where(x > 5, np.inf, 20 + 0.5 * x)),
    "ties": lambda x: x.round(),
    "ties among others": lambda x: np.where(abs(x - 1) < 0.3, 1, x),
}
PROBABILITIES = {
    "near 1": lambda x: scipy.special.expit(9 + 1.5 * x),
    "near 0": lambda x: scipy.special.expit(-30 + 5 * x),
    "near a half": lambda x: scipy.special.expit(1e-6 * x),
    "saturated": lambda x: scipy.special.expit(20 * x),
}


@functools.cache
def compiled(cls):
    return jax.jit(lambda acc, outputs: acc.add(cls.from_model_output(**outputs)))


def accumulate(cls, steps, **outputs):
    batches = [{key: x[i::steps] for key, x in outputs.items()} for i in range(steps)]
    empty = tm.Accumulator.create(jax.eval_shape(cls.from_model_output, **batches[0]))
    return functools.reduce(compiled(cls), batches, empty).compute()


@pytest.mark.parametrize(("rate", "shift"), [(0.5, 1.0), (0.01, 2.5), (0.0002, 3.5)])
@pytest.mark.parametrize("name", LOGITS | PROBABILITIES)
def test_both_hold_to_a_thousandth_and_say_so(name, rate, shift):
    rng = np.random.default_rng(0)
    labels = rng.random(60_000) < rate
    scores = (LOGITS | PROBABILITIES)[name](rng.normal(size=len(labels)) + shift * labels)
    scores = scores.astype(np.float32)
    kind = "logits" if name in LOGITS else "probabilities"
    results = accumulate(tm.BinaryClassification, 3, labels=labels, **{kind: scores})
    for key, reference in REFERENCES.items():
        error = abs(results[key] - reference(labels, np.nan_to_num(scores, posinf=1e30)))
        assert error - 1e-7 <= results[f"{key}_bound"] < 1e-3


@pytest.mark.parametrize("seed", range(8))
def test_too_few_bins_give_a_true_bound_and_the_same_value_in_any_order(seed):
    rng = np.random.default_rng(seed)
    logits = rng.standard_cauchy(600).round(seed + 1).astype(np.float32) + seed % 3 * 20
    # Labels that turn on the order inside the bins, which the state cannot see.
    labels = logits % 2.0 ** (seed % 4 - 2) < 2.0 ** (seed % 4 - 3)
    outputs = {"logits": logits, "labels": labels, "weights": rng.random(600, np.float32)}
    results = accumulate(Coarse, 6, **outputs)
    for key, reference in REFERENCES.items():
        right = reference(labels, logits, sample_weight=outputs["weights"])
        assert abs(results[key] - right) <= results[f"{key}_bound"]
    order = logits.argsort().reshape(6, -1).T.ravel()  # Each step has a range of its own.
    for steps in (1, 6):
        other = accumulate(Coarse, steps, **{key: x[order] for key, x in outputs.items()})
        assert other == pytest.approx(results, rel=1e-5)


def test_a_bound_above_a_thousandth_is_warned_of_once(caplog):
    logits = np.arange(100, dtype=np.float32)
    metric = tm.BinaryClassification.with_bins(9).from_model_output(
        logits=logits, labels=logits % 2
    )
    assert metric.compute()["auroc_bound"] == metric.compute()["auroc_bound"] > 1e-3
    assert len(caplog.messages) == 2
    assert "`auroc` of BinaryClassification may be off" in caplog.messages[0]
    assert "with_bins(36)" in caplog.messages[0]


@pytest.mark.usefixtures("optimised")
def test_a_bin_goes_on_counting_beyond_float32():
    def step(labels, weights):
        return Coarse.from_model_output(logits=[1.0, 0.0], labels=labels, weights=weights)

    @jax.jit
    def run():
        first = step([1, 0], [2.0**24, 2.0**24])
        light = step([1, 1], [1.0, 0.0])
        acc = tm.Accumulator.create(first).add(step([1, 1], [0.0, 2.0**24])).add(first)
        return jax.lax.fori_loop(0, 10**5, lambda _, acc: acc.add(light), acc)

    above = (2**24 + 10**5) / (2**25 + 10**5)
    assert run().compute()["auroc"] == pytest.approx(above + (1 - above) / 2, abs=1e-7)


def test_logits_and_probabilities_are_not_ranked_together():
    outputs = {"labels": [0, 1]}
    logits = Coarse.from_model_output(logits=[-1.0, 1.0], **outputs)
    probabilities = Coarse.from_model_output(probabilities=[0.0, 0.75], **outputs)
    expected = sk.log_loss([0, 1], np.float32([0.0, 0.75])), sk.brier_score_loss([0, 1], [0, 0.75])
    results = probabilities.compute()
    assert (results["log_loss"], results["brier"]) == pytest.approx(expected)
    mixed = logits.merge(probabilities).compute()
    assert (mixed["accuracy"], np.isnan(mixed["auroc"])) == (1, True)


@pytest.mark.slow
def test_a_result_that_the_default_bins_cannot_resolve_is_nan():
    """Two classes that a narrow cluster parts, below a wide spread of scores."""
    cluster, spread = 1000 + np.arange(20_000) / 2**14, 2000 + 100 * np.arange(12_000)
    scores = np.float32([*cluster, *spread])
    labels = np.r_[np.arange(20_000) >= 10_000, np.zeros(12_000, bool)]
    results = tm.BinaryClassification.from_model_output(logits=scores, labels=labels).compute()
    assert results["auroc_bound"] > 0.01
    assert np.isnan(results["auroc"])
    assert results["recall"] == 1


def test_bins_that_are_merged_in_pieces_are_those_of_all_scores_at_once():
    """Each side has more bins in use than a CPU inserts at a time."""
    cls = tm.BinaryClassification.with_labels(2).with_bins(700)
    rng = np.random.default_rng(0)
    logits, labels = rng.standard_cauchy((2400, 2)).astype(np.float32), rng.random((2400, 2)) < 0.2
    logits[:, 1] = np.sort(logits[:, 1])  # Each step has a range of its own.
    results = accumulate(cls, 3, logits=logits, labels=labels)
    logits, labels = (x.reshape(3, -1, 2).swapaxes(0, 1).reshape(-1, 2) for x in (logits, labels))
    other = accumulate(cls, 3, logits=logits, labels=labels)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5), results, other)
    for average in ("micro", "macro"):
        error = results[f"{average}_auroc"] - sk.roc_auc_score(labels, logits, average=average)
        assert abs(error) <= results[f"{average}_auroc_bound"] < 0.01


@pytest.mark.parametrize("bins", [32, 8192])
def test_each_point_of_the_curves_is_exact(bins):
    rng = np.random.default_rng(0)
    labels = rng.random(600) < 0.3
    logits = np.float32(rng.normal(size=600) + labels).round(2)
    cls = tm.BinaryClassification.with_bins(bins)
    curves = cls.from_model_output(logits=logits, labels=labels).curves()
    false, true, thresholds = sk.roc_curve(labels, logits, drop_intermediate=False)
    kept = np.isin(thresholds, curves["threshold"])
    assert kept.all() if bins > 600 else 8 < kept.sum() == len(curves["threshold"])
    np.testing.assert_allclose(curves["false_positive_rate"], false[kept])
    np.testing.assert_allclose(curves["true_positive_rate"], true[kept])
    precision, recall, _ = sk.precision_recall_curve(labels, logits)
    np.testing.assert_allclose(curves["precision"], precision[::-1][kept])
    np.testing.assert_allclose(curves["recall"], recall[::-1][kept])


def test_curves_and_thresholds_refuse_what_they_cannot_mean():
    with pytest.raises(ValueError, match="`probability` must lie between 0 and 1"):
        Coarse.with_threshold(2.0)
    with pytest.raises(ValueError, match="Cannot merge"):
        Coarse.with_threshold(0.3).empty().merge(Coarse.empty())
    with pytest.raises(
        ValueError, match=r"`label` must be an index below 2, or one of \['a', 'b'\]"
    ):
        Coarse.with_labels(["a", "b"]).empty().curves("c")
    with pytest.raises(ValueError, match="Stacked state has no one curve"):
        jax.vmap(Coarse.empty, axis_size=2)().curves()
    with pytest.raises(ValueError, match="`num_classes` must be from 2 to 4,096"):
        tm.OneVsRest.with_classes(32_000)


def test_classes_are_ranked_where_their_probabilities_round_to_one():
    logits = np.float32([[40, 0, -np.inf], [30, 0, 1], [0, 50, 0], [0, np.inf, 0]])
    cls = tm.OneVsRest.with_classes(["a", "b", "c"]).with_bins(8)
    metric = cls.from_model_output(logits=logits, labels=[0, 2, 0, 1])
    assert metric.compute()["class_auroc"].tolist() == [0.75, 1, 1]
    assert metric.curves("a")["recall"].tolist() == [0, 0.5, 0.5, 1, 1]
    values = metric.compute_value().value
    for key in ("auroc", "average_precision"):
        plot = values[key].plot
        assert sk.auc(plot["x"], plot["y"]) == pytest.approx(values[key], abs=2e-3)


def test_a_merge_in_pieces_keeps_the_types_that_a_loop_in_shard_map_carries():
    cls = tm.BinaryClassification.with_bins(512)

    def measure(logits):
        return cls.from_model_output(logits=logits, labels=logits > 1)

    def on_a_device(logits):
        def add(metric, part):
            return metric.merge(measure(part)), None

        merged, _ = jax.lax.scan(add, measure(logits[0]), logits[1:])
        return tm.all_reduce(cls.empty().merge(merged), "devices")

    mesh = jax.sharding.Mesh(jax.devices()[:1], ["devices"])
    mapped = jax.shard_map(on_a_device, mesh=mesh, in_specs=jax.P("devices"), out_specs=jax.P())
    merged = jax.eval_shape(mapped, np.zeros((3, 4), np.float32))
    assert jax.tree.map(np.shape, merged) == jax.tree.map(np.shape, cls.empty())
