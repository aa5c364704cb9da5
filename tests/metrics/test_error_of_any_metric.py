"""The error of any metric is the textbook's, for any split, or there is none, with the cause."""

import functools
import pickle

import clu.metrics
import flax.serialization
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
import sklearn.metrics

import t5x_metrics as tm
from t5x_metrics._src.metrics import replicates
from t5x_metrics._src.metrics.base import direction_in
from tests import toy

ROWS = 96
RNG = np.random.default_rng(0)
IDS = np.arange(ROWS)
X, NOISE = RNG.normal(size=(2, ROWS)).astype(np.float32)
WEIGHTS = RNG.uniform(0.5, 2, ROWS).astype(np.float32)
LABELS = RNG.integers(3, size=ROWS)
PREDICTIONS = np.where(RNG.random(ROWS) < 0.6, LABELS, RNG.integers(3, size=ROWS))
CLASSES = {"labels": LABELS, "predictions": PREDICTIONS}
NUMBERS = {"labels": X + 1000, "predictions": X + NOISE / 2 + 1000, "weights": WEIGHTS}
Matrix = tm.with_error(tm.ConfusionMatrix.with_classes(3))


class Variation(tm.Metric):
    """The coefficient of variation, as a user would write it."""

    count: jax.Array
    total: jax.Array
    squares: jax.Array

    @classmethod
    def from_model_output(cls, values, mask=None, weights=None, **_):
        values, weights = tm.weigh(values, mask, weights)
        return cls(weights.sum(), (weights * values).sum(), (weights * values**2).sum())

    def compute(self):
        return (self.squares * self.count / self.total**2 - 1) ** 0.5


@flax.struct.dataclass
class Dice(clu.metrics.Metric):
    """With no mask and no `empty`, and with integers, Python's arithmetic and a text."""

    both: jax.Array
    sizes: jax.Array

    @classmethod
    def from_model_output(cls, *, predictions, labels):
        return cls((predictions & labels).sum(), jnp.stack([predictions.sum(), labels.sum()]))

    def merge(self, other):
        return Dice(self.both + other.both, self.sizes + other.sizes)

    def compute(self):
        return {"dice": 2 * int(self.both) / int(self.sizes.sum()), "of": "pixels"}


@pytest.fixture(autouse=True)
def warns_anew(monkeypatch):
    monkeypatch.setattr(replicates, "_warn_once", replicates._warn_once.__wrapped__)


@functools.cache
def compiled(cls):
    return jax.jit(cls.from_model_output)


def rows_of(outputs, rows):
    return {name: array[rows] for name, array in outputs.items()}


def accumulated(steps):
    return functools.reduce(tm.Accumulator.add, steps, tm.Accumulator.create(steps[0]))


def delta_method(statistic):
    """Of a function of one weight for each row, by differences in float64."""
    steps = 1e-5 * np.eye(ROWS)
    slopes = np.array([statistic(1 + step) - statistic(1 - step) for step in steps]) / 2e-5
    return np.sqrt((slopes**2).sum(axis=0) * ROWS / (ROWS - 1))


def jackknife(statistic, ids):
    """Of a function of the rows that are kept."""
    groups = np.asarray(replicates.deal(ids, 1, 64))
    return np.sqrt(63 * np.var([statistic(groups != group) for group in range(64)], axis=0))


@pytest.mark.slow
def test_a_matrix_gives_its_error_from_its_counts_alone():
    metric = compiled(Matrix)(**CLASSES)
    assert sum(x.size for x in jax.tree.leaves(metric)) == 3 * 3 + 1
    result, plain = metric.compute(), metric.metric.compute()
    assert jax.tree.map(np.shape, result) == dict.fromkeys(result, jax.tree.map(np.shape, plain))

    def class_f1(weights):
        matrix = np.bincount(3 * LABELS + PREDICTIONS, weights).reshape(3, 3)
        return 2 * matrix.diagonal() / (matrix.sum(axis=0) + matrix.sum(axis=1))

    assert result["value"]["f1"] == pytest.approx(
        sklearn.metrics.f1_score(LABELS, PREDICTIONS, average="macro")
    )
    assert result["stderr"]["class_f1"] == pytest.approx(delta_method(class_f1), rel=1e-4)
    expected = delta_method(lambda weights: class_f1(weights).mean())
    assert result["stderr"]["f1"] == pytest.approx(expected, rel=1e-4)
    low, high = metric.interval()
    assert (high["f1"] - low["f1"]) / 2 == pytest.approx(1.98525 * expected, rel=1e-4)


@pytest.mark.slow
def test_an_aurocs_error_is_delongs_and_needs_no_state():
    logits, noise = np.random.default_rng(0).normal(size=(2, 600))  # Counts share directions.
    labels = logits + noise > 1
    cls = tm.with_error(tm.BinaryClassification.with_bins(1024))
    metric = compiled(cls)(logits=logits, labels=labels)
    assert [x.size for x in jax.tree.leaves(metric.error)] == [1]
    stderr = metric.compute()["stderr"]
    wins = logits[labels, None] > logits[None, ~labels]
    delong = sum(wins.mean(axis).var(ddof=1) / wins.shape[1 - axis] for axis in (0, 1)) ** 0.5
    assert stderr["auroc"] == pytest.approx(delong, rel=0.01)
    losses = np.logaddexp(0, np.where(labels, -logits, logits))
    assert stderr["log_loss"] == pytest.approx(scipy.stats.sem(losses), rel=0.01)


@pytest.mark.slow
def test_r2_needs_no_ids_for_any_split_under_a_large_mean():
    labels, predictions = np.float64(NUMBERS["labels"]), np.float64(NUMBERS["predictions"])

    def r2(factors):
        weights = factors * WEIGHTS
        spread = (labels - np.average(labels, weights=weights)) ** 2
        return 1 - weights @ (labels - predictions) ** 2 / (weights @ spread)

    cls = tm.with_error(tm.Regression)
    spoiled = {name: np.full(32, np.nan, np.float32) for name in NUMBERS}
    steps = [compiled(cls)(**spoiled, mask=np.zeros(32, bool))]
    for rows in np.split(np.argsort(X), 3):  # The batches' means differ.
        steps.append(compiled(cls)(**rows_of(NUMBERS, rows), mask=np.ones(32, bool)))
    for order in (steps, steps[::-1]):
        stderr = accumulated(order).compute()["stderr"]
        assert stderr["r2"] == pytest.approx(delta_method(r2), rel=1e-3)


@pytest.mark.slow
def test_a_label_of_zero_spoils_no_other_error():
    labels, errors = np.float32(IDS[:32]), 1e5 * NOISE[:32]  # The square of its `mape` overflows.
    outputs = {"labels": labels, "predictions": labels + errors, "weights": np.ones(32, "float32")}
    metric = compiled(tm.with_error(tm.Regression))(**outputs, mask=np.ones(32, bool))
    expected = np.tile(np.float64(errors) ** 2, 2).std(ddof=1) / 8
    assert accumulated([metric] * 2).compute()["stderr"]["mse"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_a_query_and_an_image_are_each_one_example():
    scores, relevance = RNG.normal(size=(12, 5)), RNG.integers(3, size=(12, 5))
    metric = compiled(tm.with_error(tm.Ranking))(scores=scores, relevance=relevance)
    each = [sklearn.metrics.ndcg_score([x], [y]) for x, y in zip(relevance, scores, strict=True)]
    assert metric.compute()["stderr"]["ndcg"] == pytest.approx(scipy.stats.sem(each), rel=1e-4)

    noise = RNG.random((12, 2, 2, 1))
    cls = tm.with_error(tm.ImageQuality.with_range(1, ssim=False))
    stderr = compiled(cls)(predictions=noise, labels=0 * noise).compute()["stderr"]
    each = -10 * np.log10((noise**2).mean(axis=(1, 2, 3)))
    assert stderr["psnr"] == pytest.approx(scipy.stats.sem(each), rel=1e-4)


@pytest.mark.slow
def test_a_users_metric_gets_the_same_error_for_any_split_and_after_a_checkpoint():
    cls, outputs = tm.with_error(Variation), {"values": X + 5, "example_ids": IDS}
    values = np.float64(X + 5)
    expected = {
        "value": values.std() / values.mean(),
        "stderr": jackknife(lambda kept: values[kept].std() / values[kept].mean(), IDS),
    }
    first, second = (
        compiled(cls)(**rows_of(outputs, x)) for x in np.split(RNG.permutation(IDS), 2)
    )
    acc = accumulated([first])
    restored = acc.reset().set_state(jax.device_get(acc.get_state()))
    stored = flax.serialization.from_bytes(cls.empty(), flax.serialization.to_bytes(first))
    for metric in (
        restored.add(second),
        pickle.loads(pickle.dumps(second)).merge(stored),
        cls.empty().merge(first).merge(second),
    ):
        assert metric.compute() == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cls", "outputs"),
    [(tm.Std, {"values": X}), (Variation, {"values": X + 5, "mask": X < 1, "example_ids": IDS})],
)
def test_devices_change_no_error(cls, outputs):
    cls = tm.with_error(cls)
    expected = pytest.approx(compiled(cls)(**outputs).compute(), rel=1e-3)
    mesh = jax.make_mesh((4,), ("data",))

    def step(own):
        return tm.all_reduce(cls.from_model_output(**own), "data")

    placed = jax.device_put(outputs, jax.NamedSharding(mesh, jax.P("data")))
    with jax.set_mesh(mesh):
        mapped = jax.jit(jax.shard_map(step, out_specs=jax.P()))(placed)
        explicit = compiled(cls)(**placed)
    assert mapped.compute() == expected
    assert explicit.compute() == expected


class Spread(toy.Scale):
    def loss_fn(self, params, batch, dropout_rng, example_ids):
        metric = tm.with_error(Variation).from_model_output(batch["x"], example_ids=example_ids)
        return (params["w"] * batch["x"]).sum(), {"spread": metric}


@pytest.mark.slow
def test_the_trainer_supplies_ids_for_microbatches_and_any_evaluation_batch():
    values = np.float64(X + 5)
    expected = jackknife(lambda kept: values[kept].std() / values[kept].mean(), IDS)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        trainer = toy.sgd(Spread(), num_microbatches=3)
        trained = toy.run(trainer, {"x": X + 5})
        evaluated = trainer.evaluate([{"x": x} for x in np.split(X + 5, 3)])
    assert trained["spread/stderr"] == pytest.approx(expected, rel=1e-3)
    assert evaluated["spread/stderr"].value == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_the_pixels_of_an_image_are_one_example():
    def copied(array):  # Eight pixels that are all alike hold no more than one.
        return np.repeat(array[:, None], 8, axis=1)

    def accuracy(kept):
        return np.mean((LABELS == PREDICTIONS)[kept])

    images = jax.tree.map(copied, CLASSES)
    flat = jax.tree.map(np.ravel, images | {"example_ids": copied(IDS)})
    for outputs in (images | {"example_ids": IDS}, flat):
        stderr = compiled(Matrix)(**outputs).compute()["stderr"]
        assert stderr["accuracy"] == pytest.approx(jackknife(accuracy, IDS))


@pytest.mark.slow
def test_packed_examples_count_one_by_one():
    values = np.repeat(X + 5, 2).reshape(8, -1)
    segments = np.tile(np.repeat(np.arange(1, 13), 2), (8, 1))
    padding = [(0, 0), (0, 3)]
    metric = compiled(tm.with_error(Variation))(
        np.pad(values, padding, constant_values=np.nan),
        segment_ids=np.pad(segments, padding),
        example_ids=IDS[:8],
    )
    assert metric.error.examples == ROWS

    def variation(weights):
        mean = np.average(X + 5.0, weights=weights)
        return np.average((X + 5.0 - mean) ** 2, weights=weights) ** 0.5 / mean

    assert metric.compute()["value"] == pytest.approx(variation(np.ones(ROWS)), rel=1e-4)
    assert metric.compute()["stderr"] == pytest.approx(delta_method(variation), rel=0.2)


@pytest.mark.slow
def test_a_metric_without_a_mask_is_split_by_its_rows():
    labels, predictions = RNG.random((2, ROWS, 5)) < 0.5

    def dice(kept):
        return sklearn.metrics.f1_score(labels[kept].ravel(), predictions[kept].ravel())

    metric = compiled(tm.with_error(Dice))(labels=labels, predictions=predictions, example_ids=IDS)
    assert metric.compute() == {
        "value": {"dice": pytest.approx(dice(IDS)), "of": "pixels"},
        "stderr": {"dice": pytest.approx(jackknife(dice, IDS)), "of": None},
    }


class ByLastAxis(tm.Metric):
    total: jax.Array
    count: jax.Array

    @classmethod
    def from_model_output(cls, values, mask=1.0):
        mask = jnp.ones_like(values) * jnp.atleast_2d(jnp.float32(mask))
        return cls((values * mask).sum(), mask.sum())

    def compute(self):
        return self.total / self.count


class MeanOfMeans(ByLastAxis):
    @classmethod
    def from_model_output(cls, values):
        return cls(values.mean(), jnp.float32(1))


@pytest.mark.slow
def test_a_mask_that_would_fall_on_columns_is_not_used_and_rows_are_checked():
    square = jnp.array([[1.0, 1.0], [3.0, 3.0]])
    result = compiled(tm.with_error(ByLastAxis))(square).compute()
    assert result == pytest.approx({"value": 2, "stderr": 1})
    with pytest.raises(ValueError, match="not the sum of those of its 2 rows"):
        tm.with_error(MeanOfMeans).from_model_output(square)


class ColumnMeans(tm.Average):
    @classmethod
    def from_model_output(cls, values, mask=None):
        values, weights = tm.weigh(values, mask)
        return cls(values.sum(axis=0), weights.sum(axis=0))


@pytest.mark.parametrize(
    ("cls", "outputs"),
    [
        (tm.with_error(Variation), {"values": X}),
        (tm.with_error(ColumnMeans), {"values": X.reshape(-1, 4)}),
        (Matrix, CLASSES | {"weights": WEIGHTS}),
        (Matrix, CLASSES | {"sample_weight": WEIGHTS}),
        (Matrix, {name: x.reshape(-1, 4) for name, x in CLASSES.items()}),
        (Matrix, {"logits": np.zeros((8, 4, 3)), "labels": np.zeros((8, 4), int)}),
        (tm.with_error(tm.ConfusionMatrix.with_classes(3).from_fun(dict)), CLASSES),
        (
            tm.with_error(tm.BinaryClassification.with_bins(8)),
            {"logits": np.zeros((8, 4, 1)), "labels": np.zeros((8, 4), int)},
        ),
    ],
)
def test_where_the_state_does_not_suffice_ids_are_asked_for(cls, outputs):
    with pytest.raises(ValueError, match="needs `example_ids`"):
        jax.eval_shape(lambda: cls.from_model_output(**outputs))


def test_bad_ids_and_settings_are_refused():
    for ids in (X, 3, IDS.reshape(2, -1), IDS[:5]):
        with pytest.raises(ValueError, match="`example_ids`"):
            jax.eval_shape(functools.partial(Matrix.from_model_output, **CLASSES, example_ids=ids))
    for num_groups in (8, 48):
        with pytest.raises(ValueError, match="num_groups"):
            tm.with_error(Variation, num_groups=num_groups)
    with pytest.raises(ValueError, match="computed on the host"):
        jax.eval_shape(lambda: Matrix.from_model_output(**CLASSES).compute())


@pytest.mark.slow
def test_ids_come_with_every_batch_or_with_none():
    with_ids, without = compiled(Matrix)(**CLASSES, example_ids=IDS), compiled(Matrix)(**CLASSES)
    merged = Matrix.empty().merge(with_ids)
    assert merged.compute()["stderr"]["f1"] == with_ids.compute()["stderr"]["f1"] > 0
    with pytest.raises(ValueError, match="with every batch or with none"):
        with_ids.merge(without)


def test_ids_are_dealt_by_their_value_alone():
    deal = functools.partial(replicates.deal, places=1, groups=64)
    assert deal(IDS - 5).tolist() == deal(np.int32(IDS - 5)).tolist()
    assert len(set(deal(IDS << 32).tolist())) > 40
    assert deal(IDS)[:6].tolist() == [33, 24, 16, 43, 2, 16]  # Stored windows depend on it.


@pytest.mark.slow
@pytest.mark.parametrize(("distinct", "is_known"), [(1, False), (8, False), (24, True)])
def test_ids_that_repeat_are_told_of(caplog, distinct, is_known):
    metric = compiled(tm.with_error(Variation))(values=X + 5, example_ids=IDS % distinct)
    assert np.isfinite(metric.compute()["stderr"]) == is_known
    assert "`example_ids` of Variation repeat" in caplog.text


@pytest.mark.slow
def test_padding_may_repeat_an_id(caplog):
    mask = IDS < 48
    metric = compiled(tm.with_error(Variation))(values=X + 5, mask=mask, example_ids=IDS * mask)
    assert metric.compute()["stderr"] > 0
    assert not caplog.text


class Odd(tm.Metric):
    largest: jax.Array = tm.merged_by(jnp.maximum, empty=0)
    calls: jax.Array = 0

    @classmethod
    def from_model_output(cls, values, mask=None):
        return cls(tm.weigh(values, mask)[0].max(), jnp.float32(1))

    def compute(self):
        return {"largest": self.largest, "calls": self.calls, "positive": self.largest > 0}


@pytest.mark.slow
def test_a_result_that_can_have_no_error_gets_nan_and_the_cause(caplog):
    metric = compiled(tm.with_error(Odd))(X, example_ids=IDS)
    assert np.isnan(list(metric.compute()["stderr"].values())).all()
    for cause in ("is an extreme", "depends on their order or split", "does not vary"):
        assert cause in caplog.text


class MeanOfBatchF1(tm.Average):
    @classmethod
    def from_model_output(cls, *, predictions, labels, mask=True):
        both, sizes = ((x * mask).sum() for x in (2 * predictions * labels, predictions + labels))
        return cls(jnp.float32(both) / jnp.float32(jnp.maximum(sizes, 1)), jnp.float32(1))


def test_a_mean_over_batches_does_not_get_the_error_of_its_examples(caplog):
    outputs = {name: np.float32(array[:8] > 0) for name, array in CLASSES.items()}
    metric = compiled(tm.with_error(MeanOfBatchF1))(**outputs, mask=np.ones(8, np.float32))
    assert np.isnan(jax.jit(type(metric).compute)(metric)["stderr"])
    result = accumulated([metric]).compute()
    assert 0 < result["value"] <= 1
    assert np.isnan(result["stderr"])
    assert "depends on their order or split" in caplog.text


def test_a_batch_of_no_rows_adds_nothing():
    outputs = rows_of(CLASSES | {"example_ids": IDS}, slice(0))
    assert not any(map(np.any, jax.tree.leaves(compiled(Matrix)(**outputs))))


@pytest.mark.slow
def test_each_logged_number_has_its_error_beside_it_by_group_too():
    named = tm.ConfusionMatrix.with_classes(["a", "b", "c"])
    cls = tm.by_group(tm.with_error(named), ["odd", "even"])
    metrics = {"m": compiled(cls)(**CLASSES, groups=IDS % 2)}
    logged = {tag: x.value for tag, x in accumulated([metrics]).compute_values().items()}
    own = compiled(tm.by_group(named, ["odd", "even"]))(**CLASSES, groups=IDS % 2)
    tags = set(accumulated([{"m": own}]).compute_values())
    ends = {f"{tag}/ci95_{end}" for tag in tags if tag.count("/") == 2 for end in ("low", "high")}
    assert set(logged) == tags | ends | {f"{tag}/stderr" for tag in tags}
    assert set(tm.Accumulator.create(metrics).compute_values()) == set(logged)
    hits = (LABELS == PREDICTIONS)[1::2]
    assert logged["m/even/accuracy/stderr"] == pytest.approx(hits.std(ddof=1) / 48**0.5, rel=1e-4)
    student = scipy.stats.t.interval(0.95, 47, hits.mean(), scipy.stats.sem(hits))
    logged_ends = [logged[f"m/even/accuracy/ci95_{end}"] for end in ("low", "high")]
    assert logged_ends == pytest.approx(student, rel=1e-4)
    assert direction_in(metrics, "m/odd/f1") == "higher"
    assert direction_in(metrics, "m/odd/f1/stderr") is None


@pytest.mark.slow
def test_the_error_covers_the_truth():
    trials, rows, sigma = 400, 500, 0.2
    values = np.random.default_rng(1).lognormal(0, sigma, (trials, rows)).astype("float32")
    measure = functools.partial(compiled(tm.with_error(Variation)), example_ids=np.arange(rows))
    result = jax.jit(jax.vmap(measure))(values).compute()
    covered = abs(result["value"] - np.expm1(sigma**2) ** 0.5) < 1.96 * result["stderr"]
    assert 0.93 <= covered.mean() <= 0.97
