"""Which way a metric is better is declared or given, and never read from its name."""

import itertools

import clu.metrics
import clu.values
import jax.numpy as jnp
import pytest

import t5x_metrics as tm
from t5x_metrics._src.metrics.base import direction_in
from t5x_metrics._src.runs.named_steps import best_checkpoint
from tests import logs
from tests.toy import Scale, batch_of, sgd

Reward = tm.Average.with_direction("higher")


class ErrorRate(tm.Accuracy):
    def compute(self):
        return 1 - super().compute()


class Spread(tm.Metric):
    better = {"width": "lower"}  # noqa: RUF012


@pytest.mark.parametrize(
    ("cls", "higher", "lower", "neither"),
    [
        (tm.TopKAccuracy.with_k(2).from_output("x"), ["m"], [], ["m2"]),
        (clu.metrics.Accuracy, ["m"], [], []),
        (tm.Perplexity, [], ["m"], []),
        (tm.BitsPerByte, [], ["m"], []),
        (tm.Average, [], [], ["m"]),
        (ErrorRate, [], [], ["m"]),
        (Spread, [], ["m/width"], ["m/count"]),
        (tm.Calibration, [], ["m/ece"], ["m/bin_accuracy/1.00"]),
        (tm.ConfusionMatrix, ["m/f1", "m/class_recall/loss"], [], []),
        (tm.BinaryClassification.with_bins(8), ["m/auroc"], ["m/log_loss"], ["m/auroc_bound"]),
        (tm.Regression, ["m/r2", "m/output_pearson/error"], ["m/rmse"], []),
        (tm.with_error(Reward), ["m"], [], ["m/stderr"]),
        (tm.by_group(tm.Regression, ["mse", "a/b"]), ["m/mse/r2"], ["m/a/b/mae"], ["m/c/r2"]),
    ],
)
def test_what_a_class_declares(cls, higher, lower, neither):
    metrics = {"m": object.__new__(cls)}  # Its state does not matter.
    for direction, tags in {"higher": higher, "lower": lower, None: neither}.items():
        assert [direction_in(metrics, tag) for tag in tags] == [direction] * len(tags)


def test_a_collection_and_a_wrong_direction():
    collection = clu.metrics.Collection.create(error=Reward, accuracy=tm.Average).empty()
    found = [direction_in({"c": collection}, tag) for tag in ("c/error", "c/accuracy")]
    assert found == ["higher", None]
    with pytest.raises(ValueError, match="`better` must be 'higher' or 'lower'"):
        tm.Average.with_direction("max")


def scores_of_steps(cls, tag):
    """After steps 1, 2 and 3, `w` is 2, 3 and 4, and the metric 10, 90 and 50."""

    def metrics(w, batch, rng):
        return {tag: cls.from_model_output(jnp.array([0, 0, 10, 90, 50, 40])[w.astype(int)])}

    return sgd(Scale(metrics), 1.0)


def train(trainer, steps, **options):
    options = {"eval_period": 1, "eval_batches": {"dev": [batch_of(1)]}, "writers": []} | options
    return tm.train(trainer, itertools.repeat(batch_of(-1)), steps, keep_checkpoints=1, **options)


class Answers:
    task_names = ("dev",)
    directions = {"dev": {"f1/<=5": "higher"}}  # noqa: RUF012

    def __call__(self, train_state, step, on_batch):
        return {"dev": {"f1/<=5/topic=loss": clu.values.Scalar([10, 90, 50][step - 1])}}


@pytest.mark.parametrize(
    ("options", "argument"),
    [
        ({"keep_best": ("dev", "exact_match")}, "keep_best_mode"),
        ({"keep_best": ("train", "exact_match")}, "keep_best_mode"),
        ({"keep_best": ("eval", "accuracy"), "inference_eval": lambda _: {}}, "keep_best_mode"),
        ({"keep_best": ("dev", "f1/<=5/gap"), "inference_eval": Answers()}, "keep_best_mode"),
        (
            {"actions": {"TRAIN_EVAL": [tm.EarlyStoppingAction(("dev", "exact_match"))]}},
            "EarlyStoppingAction.mode",
        ),
    ],
)
def test_without_a_direction_a_mode_is_demanded_before_training(options, argument, tmp_path):
    trainer = scores_of_steps(tm.Average, "exact_match")
    with pytest.raises(ValueError, match=f"set `{argument}` to 'max' or 'min'"):
        train(trainer, 3, model_dir=tmp_path / "run", **options)
    assert not trainer.has_state
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_declared_direction_ranks_and_stops_whatever_the_name(tmp_path, caplog):
    stop = tm.EarlyStoppingAction(("dev", "error"), patience=1, against="best")
    options = {"keep_best": ("dev", "error"), "actions": {"TRAIN_EVAL": [stop]}}
    result = train(scores_of_steps(Reward, "error"), 4, model_dir=tmp_path, **options)
    assert result.stopped_by == "EarlyStoppingAction"
    assert logs.saved_steps(tmp_path) == [2, 3]
    assert not caplog.messages


@pytest.mark.slow
def test_a_slice_has_the_direction_that_its_evaluator_declares(tmp_path):
    options = {"keep_best": ("dev", "f1/<=5/topic=loss"), "inference_eval": Answers()}
    train(sgd(Scale()), 3, model_dir=tmp_path, **options)
    assert logs.saved_steps(tmp_path) == [2, 3]


@pytest.mark.slow
def test_a_given_mode_wins_and_its_scores_still_rank_under_the_other(tmp_path, caplog):
    options = {"model_dir": tmp_path, "keep_best": ("dev", "score")}
    train(scores_of_steps(Reward, "score"), 2, keep_best_mode="min", **options)
    assert logs.saved_steps(tmp_path) == [1, 2]
    assert "Did you mean 'max'?" in caplog.text
    train(scores_of_steps(Reward, "score"), 4, **options)
    assert logs.saved_steps(tmp_path) == [1, 2, 4]  # What was once the best is not deleted.
    assert best_checkpoint(tmp_path) == (2, "max dev/score")
