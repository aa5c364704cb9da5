import itertools

import pytest

import t5x_metrics as tm
from t5x_metrics._src.loop.hooks.directions import known_mode
from tests import logs
from tests.toy import Scale, batch_of, sgd


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        ("max", "accuracy f1/error bleu rougeL log_likelihood top5_accuracy accuracy/ci95_low"),
        ("min", "loss wer z_loss per_task/loss/de perplexity error_rate"),
        (None, "score negative_log_likelihood one_minus_accuracy accuracy_gap dice_loss glossary"),
    ],
)
def test_what_a_name_tells(mode, names):
    assert {name: known_mode(name) for name in names.split()} == dict.fromkeys(names.split(), mode)


def test_early_stopping_against_a_known_direction_warns(caplog):
    tm.EarlyStoppingAction(("dev", "accuracy"), "max")
    tm.EarlyStoppingAction(("dev", "score"), "min")
    assert not caplog.messages
    tm.EarlyStoppingAction(("dev", "wer"), "max")
    assert "Did you mean 'min'?" in caplog.text


def train_ranked(folder, steps, metric, **options):
    """The metric is highest at step 2, and lowest at the last."""
    model = Scale(lambda w, batch, rng: {metric: tm.LastValue(value=-abs(w - 3))})
    options |= {"eval_period": 1, "eval_batches": {"dev": [batch_of(1)]}, "writers": []}
    options |= {"model_dir": folder, "keep_checkpoints": 1, "keep_best": ("dev", metric)}
    tm.train(sgd(model, 1.0), itertools.repeat(batch_of(-1)), steps, **options)
    return logs.saved_steps(folder)


@pytest.mark.slow
@pytest.mark.parametrize(("metric", "kept"), [("accuracy", [2, 4]), ("score", [4])])
def test_the_default_is_the_metrics_own_direction(metric, kept, tmp_path, caplog):
    assert train_ranked(tmp_path, 4, metric) == kept
    assert ("its name does not tell" in caplog.text) == (metric == "score")


@pytest.mark.slow
def test_scores_that_were_stored_under_the_other_mode_still_rank(tmp_path, caplog):
    assert train_ranked(tmp_path, 2, "accuracy", keep_best_mode="min") == [1, 2]
    assert "Did you mean 'max'?" in caplog.text
    assert train_ranked(tmp_path, 4, "accuracy") == [2, 4]
