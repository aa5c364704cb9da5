"""Each use of T5X's private parts, against T5X itself. docs/t5x.md says what that needs."""

import threading

import clu.values
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import t5x_metrics as tm
from t5x_metrics import t5x_plugin
from t5x_metrics._src.interop.t5x import internals
from t5x_metrics._src.interop.t5x.hooks import adapt_actions
from tests import logs, toy

t5x = pytest.importorskip("t5x", reason="T5X is not installed")


def scores(value):
    return {"dev": {"loss": clu.values.Scalar(value)}}


def adapted(action):
    (hook,) = adapt_actions({t5x.trainer.ActionMode.TRAIN_EVAL: [action]})[tm.ActionMode.TRAIN_EVAL]
    return hook


def test_a_models_loss_factor_is_read_and_switched_off():
    class Uniform(t5x.models.DecoderOnlyModel):
        def _compute_logits(self, *args, **kwargs):
            return jnp.zeros((1, 2, 4))

    model = Uniform(None, None, None, loss_normalizing_factor=64.0)
    batch = {"decoder_target_tokens": np.ones((1, 2), int), "decoder_loss_weights": np.ones((1, 2))}
    summing = t5x_plugin.adapt_model(model)
    assert summing.loss_normalizer(batch) == 64
    assert summing.loss_fn({}, batch, None)[0] == pytest.approx(2 * np.log(4))
    assert model.loss_fn({}, batch, None)[0] == pytest.approx(2 * np.log(4) / 64)


def test_early_stopping_is_known_by_its_metric_and_carries_its_history_over():
    first, second = (
        adapted(t5x.trainer.EarlyStoppingAction(("dev", "loss"), "min", patience=2)) for _ in "ab"
    )
    assert (first.watches, first.detects_divergence) == (("dev", "loss"), False)
    assert not first.run(None, scores(1.0))
    second.set_state(first.get_state())
    assert second.run(None, scores(2.0))


def test_terminate_on_nan_is_known_by_its_metric():
    hook = adapted(t5x.trainer.TerminateOnNanAction("dev"))
    assert (hook.watches, hook.detects_divergence) == (("dev", "loss"), True)


@pytest.fixture
def arguments(tmp_path):
    optimizer = t5x.optimizers.sgd(1.0).create({"w": jnp.ones(())})
    return {
        "model": toy.Scale(),
        "train_state": t5x.train_state.FlaxOptimTrainState(optimizer),
        "partitioner": t5x.partitioning.PjitPartitioner(num_partitions=1),
        "eval_names": ["dev"],
        "summary_dir": str(tmp_path),
        "train_state_axes": jax.sharding.PartitionSpec(),
        "rng": jax.random.PRNGKey(3),
        "learning_rate_fn": lambda step: 0.5,
        "num_microbatches": 2,
        "weight_metrics_computer": t5x.trainer.WeightMetricsComputer(),
    }


def test_a_trainers_parts_are_what_it_was_given(arguments):
    with t5x.trainer.Trainer(**arguments) as trainer:
        parts = internals.parts_of(trainer)
        same = "model partitioner learning_rate_fn num_microbatches weight_metrics_computer"
        for name in same.split():
            assert getattr(parts, name) is arguments[name], name
        assert parts.state_axes is arguments["train_state_axes"]
        np.testing.assert_array_equal(parts.rng_at(5), jax.random.fold_in(arguments["rng"], 5))
        reader = threading.Thread(target=lambda: trainer.train_state)
        with parts.state_lock:
            reader.start()
            reader.join(0.2)
            assert reader.is_alive()
        reader.join()


def test_t5x_compiles_our_eval_step_and_logs_through_our_writers(arguments, tmp_path):
    batch = toy.batch_of(1, 2, 3, 4)
    with t5x_plugin.Trainer(**arguments) as trainer:
        trainer.compile_eval({"dev": batch})
        step = internals.eval_step_of(trainer, "dev")
        assert isinstance(step, jax.stages.Compiled)
        trainer.eval({"dev": iter([batch])})
    (row,) = logs.rows(tmp_path, "training_eval/dev")
    assert row["loss"] == 10  # The model has no `eval_fn`, which T5X's own step would need.
    assert row["timing/compilation_seconds"] > 0
