import types

import jax.numpy as jnp
import numpy as np
import pytest
import seqio
import tensorflow as tf

import t5x_metrics as tm
from t5x_metrics import tasks
from tests import logs, tiny_tasks, toy

STATE = tm.TrainState(step=0, params={})
WORDS = tiny_tasks.SPLITS["validation"]


class Echo:
    """Predicts its input without the first token, and scores minus the target's length."""

    output_vocabulary = tiny_tasks.VOCABULARY

    def predict_batch(self, params, batch):
        room = batch["decoder_input_tokens"].shape[1]
        return jnp.pad(batch["encoder_input_tokens"][:, 1:], [(0, 0), (0, room)])[:, :room]

    def predict_batch_with_aux(self, params, batch):
        return self.predict_batch(params, batch), {"scores": self.score_batch(params, batch)}

    def score_batch(self, params, batch):
        return -batch["decoder_loss_weights"].sum(axis=1).astype(float)


def evaluate(evaluator, step=0):
    return {task: toy.plain(values) for task, values in evaluator(STATE, step).items()}


@pytest.mark.parametrize(("batch_size", "devices"), [(1, 1), (3, 4), (32, 2)])
def test_every_example_once_and_in_order_at_any_batch_size(tmp_path, batch_size, devices):
    options = {"batch_size": batch_size, "partitioner": toy.mesh(devices)}
    evaluator = tasks.TaskEvaluator("tiny", Echo(), tmp_path, **options)
    scores = [-len(word) - 1 for word in WORDS]
    mean = pytest.approx(np.mean(scores))
    assert evaluate(evaluator, 7) == {
        "copy": {"exact": 100, "mean_score": mean},
        "upper": {"exact": 0, "mean_score": mean},
    }
    rows = logs.read_jsonl(tmp_path / "inference_eval/copy-000007.jsonl")
    assert [(row["prediction"], row["score"]) for row in rows] == list(
        zip(WORDS, scores, strict=True)
    )
    targets = [row for b in evaluator.loss_batches["copy"]() for row in b["decoder_target_tokens"]]
    assert list(map(tiny_tasks.VOCABULARY.decode, targets)) == WORDS


def test_a_capped_mixture_gives_the_same_examples_each_time(tmp_path):
    evaluator = tasks.TaskEvaluator("tiny", Echo(), tmp_path, batch_size=2, max_examples=3)
    assert evaluate(evaluator, 1) == evaluate(evaluator, 2) == evaluate(evaluator, 2)
    first, second = (
        logs.read_jsonl(tmp_path / f"inference_eval/upper-00000{s}.jsonl") for s in (1, 2)
    )
    assert first == second
    assert [row["prediction"] for row in first] == WORDS[:3]
    assert [
        row["step"] for row in logs.read_jsonl(tmp_path / "inference_eval/copy-metrics.jsonl")
    ] == [1, 2]
    assert sum(len(b["decoder_target_tokens"]) for b in evaluator.loss_batches["copy"]()) == 3


def test_aux_values_postprocessors_texts_and_nan(tmp_path):
    def metrics(targets, predictions, aux_values):
        text = seqio.metrics.Text(predictions[0])
        return {"lowest": min(aux_values["scores"]), "first": text, "undefined": float("nan")}

    options = {"metric_fns": [metrics], "postprocess_fn": lambda text, **_: text + "!"}
    task = tiny_tasks.make_task("own", "=", tf.identity, **options)
    values = evaluate(tasks.TaskEvaluator(task, Echo(), tmp_path, batch_size=4))["own"]
    assert (values["lowest"], values["first"]) == (-5, WORDS[0] + "!")
    assert logs.read_jsonl(tmp_path / "inference_eval/own-metrics.jsonl")[0]["undefined"] == "NaN"


def test_a_prediction_may_be_longer_than_every_target(tmp_path):
    (tmp_path / "dev.csv").write_text("inputs,targets\n>yes indeed,yes\n>no,no\n")
    metrics = ["accuracy", "bleu", "log_likelihood"]
    task = tasks.file_task(tiny_tasks.VOCABULARY, eval_file=tmp_path / "dev.csv", metrics=metrics)
    values = evaluate(tasks.TaskEvaluator(task, Echo()))["dev"]
    assert values == {"accuracy": 50, "bleu": 0, "log_likelihood": -3.5}


def test_mistakes():
    with pytest.raises(ValueError, match=r"no split 'test', only \['train', 'validation'\]"):
        tasks.TaskEvaluator("tiny", Echo(), split="test")
    with pytest.raises(ValueError, match="need `score_batch`"):
        tasks.TaskEvaluator("tiny", types.SimpleNamespace(predict_batch=None))
