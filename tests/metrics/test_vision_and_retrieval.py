"""What the harness in test_against_references.py does not reach in these metrics."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import sklearn.metrics

import t5x_metrics as tm
from tests.metrics import references
from tests.metrics.test_catalogue import logged, over_steps

Images, Features = tm.ImageQuality.with_range(255), tm.FrechetDistance.with_features(2)
GREY = {"predictions": np.ones((2, 11, 11, 1)), "labels": np.ones((2, 11, 11, 1))}
LISTS = {"scores": [[1.0, 2.0], [2.0, 1.0]], "relevance": [[0, 1], [0, 1]]}


@functools.cache
def compiled(cls):
    return jax.jit(lambda outputs: cls.from_model_output(**outputs).compute())


def value(cls, **outputs):
    return jax.device_get(compiled(cls)(outputs))


@pytest.mark.parametrize("cls", [tm.Accuracy, tm.Perplexity, tm.ConfusionMatrix, tm.Calibration])
def test_one_hot_labels_are_their_indices_and_other_rows_are_no_class(cls):
    logits, labels = np.random.default_rng(0).normal(size=(2, 2, 3)), np.array([[0, 2], [1, 2]])
    mask, one_hot = np.array([[0, 1], [1, 1]], bool), np.eye(3)[labels]
    measure = jax.jit(functools.partial(cls.from_model_output, logits=logits, ignore_index=-1))
    expected = measure(labels=labels, mask=mask)
    for row in ([0, 0, 0], [1, 1, 0], [0.9, 0.05, 0.05], [0, 2, 0], [1, np.nan, 0]):
        one_hot[0, 0] = row
        jax.tree.map(np.testing.assert_array_equal, measure(labels=one_hot, mask=mask), expected)
        assert np.isnan(jax.tree.leaves(measure(labels=one_hot, mask=mask | True))[0]).all()


def test_one_hot_labels_beside_predictions():
    results = value(
        tm.ConfusionMatrix.with_classes(2),
        predictions=np.uint8([[1, 1], [0, 1]]),
        labels=np.eye(2, dtype=bool)[[[1, 0], [0, 1]]],
    )
    assert results["matrix"].tolist() == [[1, 1], [0, 2]]


def test_the_likeliest_class_is_argmaxs_and_passes_under_a_gradient():
    logits = np.random.default_rng(0).integers(-2, 2, (50, 40)).astype(np.float32)
    logits[0], logits[1, 7:], logits[2] = -np.inf, np.inf, 0.0

    def loss(x):
        return x[3].sum(), tm.ConfusionMatrix.from_model_output(logits=x, labels=logits.argmax(1))

    _, metric = jax.jit(jax.grad(loss, has_aux=True))(logits)
    assert np.trace(metric.matrix) == 50


def test_kappa_keeps_its_digits_where_nearly_all_is_background():
    matrix = np.float32([[10**7, 3], [5, 11]])
    expected = sklearn.metrics.cohen_kappa_score(
        [0, 0, 1, 1], [0, 1, 0, 1], sample_weight=np.float64(matrix).ravel()
    )
    assert jax.jit(tm.ConfusionMatrix.compute)(tm.ConfusionMatrix(matrix))["kappa"] == (
        pytest.approx(expected, rel=1e-6)
    )


def test_a_subclass_logs_one_number_or_keys_of_its_own():
    class Worst(tm.ConfusionMatrix):
        def compute(self):
            return super().compute()["class_recall"].min()

    class Both(tm.ConfusionMatrix):
        def compute(self):
            return {"class_count": len(self.matrix), "iou": super().compute()["iou"]}

    class Error(tm.Calibration):
        def compute(self):
            return super().compute()["ece"]

    outputs = {"logits": np.log([[3, 1], [3, 1], [1, 3]]), "labels": np.array([0, 1, 1])}
    classes = {"worst": Worst.with_classes(["a", "b"]), "both": Both, "error": Error}
    metrics = jax.jit(lambda: {k: cls.from_model_output(**outputs) for k, cls in classes.items()})()
    expected = {"worst": 0.5, "both/class_count": 2, "both/iou": 0.5, "error": 1 / 12}
    assert logged(metrics) == pytest.approx(expected, rel=1e-5)
    assert logged(metrics)["worst"].plot["rows"] == [[1, 0], [1, 1]]


@pytest.mark.slow
@pytest.mark.parametrize(("k", "dtype"), [(3, bool), (9, np.float32), (None, np.int32)])
def test_ranking_with_ties_and_masked_items_is_the_mean_over_all_orders(k, dtype):
    cls = tm.Ranking.with_k(k) if k else tm.Ranking
    rng = np.random.default_rng(0)
    for _ in range(6):
        scores = rng.choice([-np.inf, -0.0, 0.0, 1.0, 2.5, np.inf], size=(8, 6))
        relevance = rng.choice([0, 0, 1, 2.5], size=scores.shape).astype(dtype)
        mask = rng.random(scores.shape) < 0.7
        mask[0], relevance[1] = False, 0
        lists = [(s[m], np.float64(r[m])) for s, r, m in zip(scores, relevance, mask, strict=True)]
        expected = references.ranking(*zip(*(x for x in lists if len(x[0])), strict=True), None, k)
        results = value(cls, scores=np.where(mask, scores, np.nan), relevance=relevance, mask=mask)
        assert results == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("score", "grade"), [(np.nan, 1.0), (0.0, np.nan), (0.0, -1.0)])
def test_a_score_or_relevance_that_means_nothing_gives_nan_even_below_the_top(score, grade):
    outputs = {"scores": np.array([[5, score]]), "relevance": np.array([[1, grade]])}
    assert np.isnan(list(value(tm.Ranking.with_k(1), **outputs).values())).all()


@pytest.mark.thorough
def test_ranking_is_ranxs(monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    ranx = pytest.importorskip("ranx")
    rng = np.random.default_rng(0)
    scores, relevance = rng.normal(size=(40, 30)), rng.integers(-20, 4, (40, 30)).clip(0)
    relevance[0] = 0

    def by_id(rows):
        return {f"q{q}": {f"d{i}": x for i, x in enumerate(row)} for q, row in enumerate(rows)}

    qrels, run = ranx.Qrels(by_id(relevance.tolist())), ranx.Run(by_id(scores.tolist()))
    for k in (1, 5, 50, None):
        cls = tm.Ranking.with_k(k) if k else tm.Ranking
        for name, result in value(cls, scores=scores, relevance=relevance).items():
            expected = ranx.evaluate(qrels, run, f"{name}@{k}" if k else name)
            assert result == pytest.approx(expected, abs=1e-6), (name, k)


def smooth_images():
    """Nearly flat, where a variance is small beside the square of the mean."""
    rng = np.random.default_rng(0)
    labels = np.linspace(200, 250, 24)[:, None, None] + rng.normal(size=(2, 24, 20, 3))
    return labels + 3 * rng.normal(size=labels.shape).clip(-1, 0.5), labels


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "offset"), [(np.uint8, 0), (jnp.bfloat16, 0), (np.float32, 1e5)])
def test_images_of_any_type_and_offset(dtype, offset):
    predictions, labels = ((images + offset).astype(dtype) for images in smooth_images())
    expected = references.image_quality(predictions, labels, None, 255)
    assert value(Images, predictions=predictions, labels=labels) == pytest.approx(expected, 1e-5)
    assert value(Images, predictions=labels, labels=labels) == {"psnr": np.inf, "ssim": 1}


@pytest.mark.slow
def test_masked_padding_gives_the_results_of_the_images_without_it():
    predictions, labels = smooth_images()
    cut = [[images[0, :15, :12], images[1]] for images in (predictions, labels)]
    expected = references.image_quality(*cut, [1, 3], 255)
    mask = np.ones(labels.shape[:3], bool)
    mask[0, 15:] = mask[0, :, 12:] = False
    predictions[~mask] = np.nan
    outputs = {"predictions": predictions, "labels": labels, "weights": np.array([1, 3])}
    assert value(Images, **outputs, mask=mask) == pytest.approx(expected, 1e-5)
    alone = value(Images.with_range(255, ssim=False), **outputs, mask=mask)
    assert alone == pytest.approx({"psnr": expected["psnr"]}, 1e-5)


def features(rng, count, size, mean):
    """Correlated, on scales from 0.01 to 1, and one is constant."""
    mixing = np.random.default_rng(0).normal(size=(size, size)) / size**0.5
    scales = np.append(np.logspace(-2, 0, size - 1), 0)
    return np.float32(mean + rng.normal(size=(count, size)) @ mixing * scales)


def test_the_frechet_reference_is_the_usual_formula():
    first, second = np.random.default_rng(0).lognormal(size=(2, 30, 4))
    covariances = np.cov(first.T), np.cov(second.T)
    root = scipy.linalg.sqrtm(np.matmul(*covariances))
    usual = np.sum((first.mean(0) - second.mean(0)) ** 2) + np.trace(sum(covariances) - 2 * root)
    assert references.frechet(first, second) == pytest.approx(usual)


@pytest.mark.slow
@pytest.mark.parametrize("size", [300, pytest.param(2048, marks=pytest.mark.thorough)])
def test_frechet_distance_of_fewer_examples_than_features_around_a_large_mean(size):
    rng, cls = np.random.default_rng(1), tm.FrechetDistance.with_features(size)
    few, many = features(rng, 50, size, mean=1000), features(rng, 500, size, mean=1000)
    running, measure = tm.Running(cls), jax.jit(cls.from_model_output)
    real = functools.reduce(cls.merge, [measure(labels=part) for part in np.split(many, 10)])
    for other in (few, many[:50]):
        metric = real.merge(measure(predictions=other))
        assert metric.compute() == pytest.approx(references.frechet(other, many), rel=1e-5)
    assert 0 <= measure(labels=few).merge(measure(predictions=few)).compute() < 1e-9
    assert np.isnan(real.compute()) and np.isnan(running.compute())


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_frechet_distance_holds_over_a_long_run():
    rng, drift = np.random.default_rng(0), np.linspace(-1, 1, 200_000)[:, None, None]
    labels, predictions = np.float32(2000 + drift + rng.normal(size=(2, len(drift), 2, 2)))
    predictions[..., 1] += np.float32(0.1) * (predictions[..., 0] - 2000)
    expected = references.frechet(predictions.reshape(-1, 2), labels.reshape(-1, 2))
    result = over_steps(Features, predictions=predictions, labels=labels)
    assert result == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("cls", "outputs"),
    [(Images, GREY), (Features, {"labels": np.ones((4, 2))}), (tm.Ranking, LISTS)],
)
def test_no_product_is_left_to_an_accelerators_default_precision(cls, outputs):
    def step():
        return cls.empty().merge(cls.from_model_output(**outputs))

    lines = jax.jit(step, keep_unused=True).lower().as_text().splitlines()
    products = [line for line in lines if "dot_general" in line or "convolution" in line]
    assert all("HIGHEST" in line for line in products)
    assert products or cls is not Features


@pytest.mark.parametrize(
    ("cls", "outputs", "message"),
    [
        (tm.Accuracy, {"logits": [1.0, 2.0], "labels": [0, 1]}, "do not fit"),
        (tm.Ranking, LISTS | {"relevance": [1, 1]}, "one_hot"),
        (tm.Ranking, LISTS | {"weights": np.ones((2, 2))}, "each of the 2 queries"),
        (tm.Ranking, LISTS | {"k": 1}, "with_k"),
        (tm.ImageQuality, GREY, "with_range"),
        (Images, dict.fromkeys(GREY, np.ones((2, 11, 11))), "last axis of size 1"),
        (Images, dict.fromkeys(GREY, np.ones((2, 3, 11, 11))), "channels last"),
        (Images, GREY | {"weights": np.ones((2, 11, 11))}, "each of the 2 images"),
        (Images, GREY | {"max_val": 1}, "with_range"),
        (tm.FrechetDistance, {"labels": np.ones((4, 2))}, "with_features"),
        (Features, {}, "or both"),
        (Features, {"labels": np.ones((2, 4))}, r"\[examples, 2\]"),
        (Features, {"labels": np.ones((4, 2)), "real": False}, "generated ones"),
        (Features, {"labels": np.ones((4, 2)), "mask": np.ones((4, 2))}, "`mask` has shape"),
    ],
)
def test_mistakes_are_named(cls, outputs, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: cls.from_model_output(**outputs))


@pytest.mark.slow
def test_on_an_explicitly_sharded_mesh():
    def measure(x):
        images = jnp.tile(x[..., None, None], (1, 6, 11, 1))
        return [
            tm.Ranking.with_k(1).from_model_output(scores=x, relevance=x > 0, mask=x < 1),
            Images.from_model_output(predictions=images, labels=images**2, mask=x[:, 0] < 0),
            Features.from_model_output(predictions=x, labels=x**2, mask=x[:, 0] < 1),
            tm.Accuracy.from_model_output(logits=x, labels=x == x.max(axis=1, keepdims=True)),
        ]

    x = np.random.default_rng(0).normal(size=(8, 2)).astype(np.float32)
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("d",)), jax.P("d"))
    with jax.set_mesh(sharding.mesh):
        split = jax.jit(measure)(jax.device_put(x, sharding))
    close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6)
    jax.tree.map(close, split, jax.jit(measure)(x))


def test_other_settings_are_refused_and_do_not_merge():
    for make in (tm.Ranking.with_k, tm.ImageQuality.with_range, tm.FrechetDistance.with_features):
        with pytest.raises(ValueError, match="must be a"):
            make(0)
        with pytest.raises(ValueError, match="Cannot merge"):
            jax.eval_shape(lambda make=make: make(1).empty().merge(make(2).empty()))
