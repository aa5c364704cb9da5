"""A plain function as `inference_eval`."""

import itertools

import pytest

import t5x_metrics as tm
from tests import logs, toy

ONE = toy.batch_of(1)


def train(function, steps=1, **options):
    options.setdefault("writers", [])
    trainer = toy.sgd(toy.Scale(), 1.0)
    return tm.train(trainer, itertools.repeat(ONE), steps, inference_eval=function, **options)


def by_task(train_state, step=0):
    distance = tm.Average.from_model_output(abs(train_state.params["w"] + 1))
    return {"dev": {"error": distance, "at": step}}


@pytest.mark.slow
def test_its_values_are_logged_ranked_and_watched(tmp_path):
    stop = tm.EarlyStoppingAction(("dev", "error"), "min", patience=2)
    result = train(
        by_task,
        20,
        model_dir=tmp_path,
        eval_period=1,
        eval_batches={"dev": [ONE]},
        keep_best=("dev", "error"),
        keep_best_mode="min",
        keep_checkpoints=1,
        actions={"INFER_EVAL": [stop]},
        writers=[tm.JsonlWriter],
    )
    rows = logs.rows(tmp_path, "inference_eval/dev")
    assert [(row["at"], row["error"]) for row in rows[:3]] == [(1, 1), (2, 0), (3, 1)]
    assert result.stopped_by == "EarlyStoppingAction"
    assert logs.saved_steps(tmp_path) == [2, int(result.train_state.step)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda *, state: {}, {}, r"must take `\(train_state\)`"),
        (lambda state: 0.5, {}, "returned a float"),
        (lambda state, step, on_batch: {"../up": {"a": 1}}, {}, "cannot name an evaluation task"),
        (
            by_task,
            {"keep_best": ("deb", "error"), "keep_best_mode": "min"},
            "task 'deb'.*Did you mean 'dev'",
        ),
    ],
)
def test_mistakes_are_named(function, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train(function, **options)
